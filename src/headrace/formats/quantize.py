"""Quantizing a safetensors model as it is loaded.

The blocks go to a file that exists only in RAM, so that everything which reads extents reads them too.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import BinaryIO

import torch
from torch import Tensor

from headrace.errors import HeadraceError
from headrace.formats.blocks import BF16, BLOCK_TYPES, F16, F32, BlockType
from headrace.formats.checkpoint import Checkpoint, Extent, StoredTensor
from headrace.system import memory_file

Q4_0, Q8_0 = BLOCK_TYPES["Q4_0"], BLOCK_TYPES["Q8_0"]
SLAB_VALUES = 1 << 18  # quantized at a time, in the cache
_DTYPES = {F32: torch.float32, F16: torch.float16, BF16: torch.bfloat16}


@dataclass(frozen=True)
class _MemoryExtent(Extent):
    file: BinaryIO = field(compare=False)  # the bytes last as long as an extent names them
    source: StoredTensor = field(compare=False)


def quantized(checkpoint: Checkpoint, name: str) -> Checkpoint:
    """`name` is q8_0 or q4_0. Only the headers change here, so that a plan can be made: `fill` writes the blocks."""
    if checkpoint.path.is_file() or checkpoint.path.suffix.lower() == ".gguf":
        raise HeadraceError(
            f"--quantize is for safetensors models, but {checkpoint.path} is a GGUF file: leave the flag out"
        )
    (file, path), tensors, offset = memory_file(), dict(checkpoint.tensors), 0
    for key, source in checkpoint.tensors.items():
        if block := _type_for(source, BLOCK_TYPES[name.upper()]):
            extent = _MemoryExtent(path, offset, replace(source, type=block).nbytes, file, source)
            tensors[key] = replace(source, type=block, extents=(extent,))
            offset += extent.nbytes
    return replace(checkpoint, tensors=tensors)


def quantized_bytes(checkpoint: Checkpoint) -> int:
    """The RAM that `fill` takes."""
    return sum(extent.nbytes for extent, _ in _in_memory(checkpoint))


def fill(checkpoint: Checkpoint, progress: Callable[[int, int], None]) -> None:
    total = quantized_bytes(checkpoint)
    for extent, block in _in_memory(checkpoint):
        extent.file.seek(extent.offset)
        for values in _slabs(extent.source):
            extent.file.write(encode(values, block).numpy().data)
        extent.file.flush()
        progress(extent.offset + extent.nbytes, total)


def _in_memory(checkpoint: Checkpoint) -> Iterator[tuple[_MemoryExtent, BlockType]]:
    for tensor in checkpoint.tensors.values():
        yield from ((extent, tensor.type) for extent in tensor.extents if isinstance(extent, _MemoryExtent))


def _type_for(tensor: StoredTensor, wanted: BlockType) -> BlockType | None:
    """Routers make choices and stay as they are. The vocabulary's tables lose the most from four bits."""
    if len(tensor.shape) < 2 or tensor.shape[-1] % wanted.values or "ffn_gate_inp" in tensor.name:
        return None
    return wanted if tensor.name.startswith("blk.") else Q8_0


def _slabs(tensor: StoredTensor) -> Iterator[Tensor]:
    for extent in tensor.extents:
        for data in torch.from_numpy(extent.read()).split(SLAB_VALUES * tensor.type.size):
            yield data.clone().view(_DTYPES[tensor.type]).float()  # the copy is aligned


def encode(values: Tensor, block: BlockType) -> Tensor:
    """float32 to uint8 [blocks, bytes]. Q4_0's one extra level, -8, goes to the side with the larger extreme."""
    values = values.view(-1, block.values)
    low, high = values.amin(1, keepdim=True), values.amax(1, keepdim=True)
    extreme = torch.where(high > -low, high, low)
    scales = (extreme.abs() / 127 if block == Q8_0 else extreme / -8).half()
    codes = (values * scales.float().reciprocal().nan_to_num(0, 0, 0)).round_()
    if block == Q8_0:
        packed = codes.clamp_(-127, 127).to(torch.int8).view(torch.uint8)
    else:
        front, back = codes.clamp_(-8, 7).add_(8).chunk(2, dim=1)
        packed = front.add(back, alpha=16).to(torch.uint8)
    return torch.cat([scales.view(torch.uint8), packed], dim=1)
