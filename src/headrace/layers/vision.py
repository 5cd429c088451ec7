"""The image encoder: a vision transformer over one image's patches, and a merger that makes tokens of them.

Patches are listed by token, and in reading order within a token. The residual is float32 whatever the type of the
products' inputs, since a trained encoder's last blocks write values near float16's limit.
"""

from collections.abc import Callable, Iterator, Mapping
from math import prod

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from headrace.device.memory import Stack, aligned
from headrace.formats.mmproj import EncoderFile, Part
from headrace.sizes import cdiv

SLAB_TOKENS = 1024  # at a time. Only a slab's norm and attention take memory outside the scratch.
ROPE_BASE = 1e4
# cuDNN's attention is left out, since it compiles a plan for each new size of image.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

Bytes = Mapping[str, Tensor]  # one part's weights as the file holds them, on the device
Weights = Mapping[str, Tensor]


class Encoding:
    """One image of so many rows and columns of tokens. It takes all its scratch when it is made."""

    def __init__(self, file: EncoderFile, rows: int, columns: int, scratch: Stack, dtype: torch.dtype) -> None:
        self._file, self._grid, self._dtype = file, (rows, columns), dtype
        group, width, empty = file.merge**2, file.width, scratch.empty
        patches, slab = rows * columns * group, min(rows * columns, SLAB_TOKENS) * group
        self._slabs = [slice(first, min(first + slab, patches)) for first in range(0, patches, slab)]
        self._pixels = empty(rows, file.merge, file.patch, columns, file.merge, file.patch, 3, dtype=torch.uint8)
        self._patches = empty(patches, 3, file.patch**2, dtype=torch.uint8)
        self._x = empty(patches, width)
        self._qkv = empty(patches, 3, file.heads, 2, width // file.heads // 2, dtype=dtype)
        self._cos, self._sin = (empty(patches, 1, 1, width // file.heads // 2, dtype=dtype) for _ in range(2))
        self._normed = empty(slab, width, dtype=dtype)
        self._wide = empty(slab * max(file.hidden, width, 3 * file.patch**2, file.table_side**2), dtype=dtype)
        self._product = empty(slab * max(width, cdiv(file.out_width, group)))
        sizes = (
            sum(aligned(self._type_of(name).itemsize * prod(part[name].shape)) for name in part) for part in file.parts
        )
        self._converted = empty(max(sizes), dtype=torch.uint8)

    def run(self, pixels: Tensor, stored: Iterator[Bytes], out: Tensor, call: Callable[..., object]) -> Iterator[None]:
        """Fills `out`, [tokens, the model's width], and yields after each slab's work. `call` is that of `Ops`.

        `pixels` and `out` are on the host. Each of the `stored` parts is needed only until the next is asked for.
        """
        self._call = call
        parts = (self._convert(*pair) for pair in zip(self._file.parts, stored, strict=True))
        self._pixels.copy_(pixels.view(self._pixels.shape))
        places = self._places()
        self._find_turns(places)
        self._embed(places, next(parts))
        for _ in self._file.parts[1:-2]:
            yield from self._block(next(parts))
        self._merge(parts, out)

    def _type_of(self, name: str) -> torch.dtype:
        return torch.float32 if "ln" in name.partition(".")[0] else self._dtype

    def _convert(self, part: Part, stored: Bytes) -> Weights:
        memory, weights = Stack(self._converted), {}
        for name, tensor in part.items():
            data, dtype = stored[name], self._type_of(name)
            if _FLOATS.get(tensor.type.name) == dtype:
                weights[name] = data.view(dtype).view(tensor.shape)
                continue
            values = weights[name] = memory.empty(*tensor.shape, dtype=dtype)
            if tensor.type.name == "Q8_0":  # blocks of a float16 scale and 32 codes
                codes, scales = data.view(torch.int8).view(-1, 34)[:, 2:], data.view(torch.float16).view(-1, 17)[:, :1]
                values.view(-1, 32).copy_(codes).mul_(scales)
            else:
                values.view(-1).copy_(data.view(_FLOATS[tensor.type.name]))
        return weights

    def _places(self) -> Tensor:
        """float32 [patches, 2]: each patch's row and column."""
        merge = self._file.merge
        rows, columns = (torch.arange(count * merge, dtype=torch.float32).view(count, merge) for count in self._grid)
        both = torch.broadcast_tensors(rows[:, None, :, None], columns[None, :, None, :])
        return torch.stack(both, -1).view(-1, 2).to(self._x.device)

    def _find_turns(self, places: Tensor) -> None:
        """The first half of a head's pairs turns by the row, and the second by the column."""
        count = self._cos.shape[-1] // 2
        frequencies = (1.0 / ROPE_BASE ** (torch.arange(count, dtype=torch.float32) / count)).to(places.device)
        for rows in self._slabs:
            angles = (places[rows, :, None] * frequencies).view(self._cos[rows].shape)
            self._cos[rows], self._sin[rows] = angles.cos(), angles.sin()

    def _embed(self, places: Tensor, weights: Weights) -> None:
        """A still image is both frames of the patches' kernel. The table of positions is read bilinearly."""
        file, device, side = self._file, places.device, self._file.table_side
        by_token = self._pixels.permute(0, 3, 1, 4, 6, 2, 5)
        self._patches.view(by_token.shape).copy_(by_token)
        steps = torch.tensor([(side - 1) / max(1, count * file.merge - 1) for count in self._grid]).to(device)
        knots = torch.arange(side, dtype=torch.float32).to(device)
        mean, deviation = (255 * torch.tensor([file.mean, file.deviation])[..., None]).to(device)
        for rows in self._slabs:
            x, patches = self._x[rows], self._patches[rows]
            values = self._taken(self._wide, *patches.shape).copy_(patches).sub_(mean).div_(deviation).flatten(1)
            x.copy_(weights["patch_embd.bias"])
            for name in ("patch_embd.weight", "patch_embd.weight.1"):
                x.add_(self._times(values, weights[name].flatten(1)))
            near = (1 - ((places[rows] * steps)[..., None] - knots).abs()).clamp(min=0).to(self._dtype)
            shares = torch.mul(near[:, 0, :, None], near[:, 1, None], out=self._taken(self._wide, len(x), side, side))
            x.add_(self._times(shares.flatten(1), weights["position_embd.weight"].T))

    def _block(self, weights: Weights) -> Iterator[None]:
        for rows in self._slabs:
            qkv = self._qkv[rows]
            self._linear(self._norm(rows, weights, "ln1"), weights, "attn_qkv", qkv.flatten(1))
            self._turn(qkv[:, :2], self._cos[rows], self._sin[rows])
        queries, keys, values = self._qkv.flatten(3).permute(1, 2, 0, 3)[:, None]
        for rows in self._slabs:
            with sdpa_kernel(_ATTENTION):
                mixed = functional.scaled_dot_product_attention(queries[:, :, rows], keys, values)
            self._add(rows, mixed[0].transpose(0, 1).flatten(1), weights, "attn_out")
            del mixed
            hidden = self._taken(self._wide, rows.stop - rows.start, self._file.hidden)
            self._linear(self._norm(rows, weights, "ln2"), weights, "ffn_up", hidden)
            self._add(rows, torch.ops.aten.gelu_(hidden, approximate="tanh"), weights, "ffn_down")
            yield

    def _turn(self, heads: Tensor, cos: Tensor, sin: Tensor) -> None:
        first, second = heads.unbind(3)
        kept = torch.mul(first, sin, out=self._taken(self._wide, *first.shape))
        first.mul_(cos).addcmul_(second, sin, value=-1)
        torch.addcmul(kept, second, cos, out=second)

    def _merge(self, parts: Iterator[Weights], out: Tensor) -> None:
        group, weights = self._file.merge**2, next(parts)
        hidden = self._taken(self._qkv, len(out), group * self._file.width)
        tokens = [slice(rows.start // group, rows.stop // group) for rows in self._slabs]
        for rows, own in zip(self._slabs, tokens, strict=True):
            joined = self._norm(rows, weights, "post_ln").view(hidden[own].shape)
            torch.ops.aten.gelu_(self._linear(joined, weights, "mm.0", hidden[own]))
        weights = next(parts)
        for own in tokens:
            result = self._taken(self._product.view(self._dtype), *out[own].shape)
            out[own].copy_(self._linear(hidden[own], weights, "mm.2", result))

    def _norm(self, rows: slice, weights: Weights, name: str) -> Tensor:
        x, scale, bias = self._x[rows], weights[f"{name}.weight"], weights[f"{name}.bias"]
        return self._normed[: len(x)].copy_(functional.layer_norm(x, x.shape[1:], scale, bias, self._file.epsilon))

    def _add(self, rows: slice, x: Tensor, weights: Weights, name: str) -> None:
        self._x[rows].add_(self._times(x, weights[f"{name}.weight"])).add_(weights[f"{name}.bias"])

    def _times(self, x: Tensor, matrix: Tensor) -> Tensor:
        """The product in float32, which lasts until the next."""
        out = self._taken(self._product, len(x), len(matrix))
        self._call(torch.mm, x, matrix.T, out=out, **({} if x.dtype == out.dtype else {"out_dtype": out.dtype}))
        return out

    @staticmethod
    def _linear(x: Tensor, weights: Weights, name: str, out: Tensor) -> Tensor:
        return torch.addmm(weights[f"{name}.bias"], x, weights[f"{name}.weight"].T, out=out)

    @staticmethod
    def _taken(buffer: Tensor, *shape: int) -> Tensor:
        return buffer.view(-1)[: prod(shape)].view(shape)
