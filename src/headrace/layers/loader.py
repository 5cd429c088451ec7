"""Gives layers their weights and state, in the lane's memory."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from headrace.device.memory import Stack
from headrace.errors import ModelFileError
from headrace.formats.blocks import BLOCK_TYPES
from headrace.formats.checkpoint import Checkpoint, StoredTensor
from headrace.formats.dequantize import dequantize
from headrace.kernels.operands import PAGE_TOKENS, Matrix, Packed, Pages
from headrace.sizes import cdiv

CacheType = Literal["fp32", "fp16", "int8"]
NVFP4 = BLOCK_TYPES["NVFP4"]


@dataclass(frozen=True, kw_only=True)
class Loader:
    """Over meta memory it reads no tensor, which checks a file and sizes a model from its headers alone."""

    checkpoint: Checkpoint
    memory: Stack
    in_place: bool  # matrices stay in the file's mapping where they can, as the CPU wants
    slots: int
    context: int
    run_rows: int  # the most rows that one sequence has in a decode step
    cache_type: CacheType
    place_on_host: Callable[[StoredTensor], Tensor]  # its bytes, where kernels can reach them
    layers: slice = field(default_factory=lambda: slice(None))  # the lane's part of a layer split
    placed: bool = True  # whether what is loaded through this belongs to the lane; the rest is only checked
    prefix: str = ""
    lags: Tensor | None = None  # those of `Axes`, if the model sees images
    uploads: list[tuple[StoredTensor, Tensor]] = field(default_factory=list)  # left for the engine to copy in bulk

    @property
    def device(self) -> torch.device:
        return self._memory.device

    @cached_property
    def _memory(self) -> Stack:
        return self.memory if self.placed else Stack.measuring()

    @property
    def width(self) -> int:
        return self.checkpoint.integer("embedding_length")

    @property
    def epsilon(self) -> float:
        return self.checkpoint.number("attention.layer_norm_rms_epsilon")

    def at(self, prefix: str) -> "Loader":
        return replace(self, prefix=self.prefix + prefix)

    def has(self, name: str) -> bool:
        return self.prefix + name in self.checkpoint.tensors

    def stored(self, name: str, *shape: int) -> StoredTensor:
        """Axes of length 1 may be there or not."""
        tensor = self.checkpoint.tensor(self.prefix + name)
        if [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
            raise ModelFileError(
                f"{self.checkpoint.path}: tensor {tensor.name} has shape {tensor.shape}, but the file's metadata "
                f"call for {shape}. Download or convert the model again."
            )
        return tensor

    def matrix(self, columns: int, rows: Mapping[str, int], merged: str | None = None) -> Matrix:
        """The named tensors (without ".weight") stacked, or `merged` if the file has them stacked already."""
        if merged is not None and self.has(f"{merged}.weight"):
            rows = {merged: sum(rows.values())}
        tensors = [self._scaled(name, count, columns) for name, count in rows.items()]
        return self._placed_matrix(tensors, columns)

    def by_head(self, name: str, heads: int, rows: int, columns: int) -> Packed:
        """A matrix for each head, stacked."""
        return self._placed_matrix([self.stored(f"{name}.weight", heads, rows, columns)], columns).parts[0]

    def _placed_matrix(self, tensors: list[StoredTensor], columns: int) -> Matrix:
        if self.in_place and self.device.type == "cpu":
            return Matrix(tuple(self.mapped(tensor, columns) for tensor in tensors))
        parts = []
        for (block, _), run in groupby(tensors, lambda tensor: (tensor.type, tensor.type == NVFP4 and tensor.name)):
            members = list(run)
            data = self._memory.empty(sum(tensor.nbytes for tensor in members), dtype=torch.uint8)
            if self.placed:
                self.uploads.extend(zip(members, data.split([tensor.nbytes for tensor in members]), strict=True))
            parts.append(Packed(data.view(-1, block.nbytes(columns)), block))
        return Matrix(tuple(parts))

    def _scaled(self, name: str, rows: int, columns: int) -> StoredTensor:
        """An NVFP4 matrix may have a factor of its own, so it shares its part with no neighbour."""
        tensor = self.stored(f"{name}.weight", rows, columns)
        if tensor.type != NVFP4 or not self.has(f"{name}.scale"):
            return tensor
        scale = self.stored(f"{name}.scale", 1)
        factor = 1.0 if self.memory.device.type == "meta" else dequantize(scale.read(), scale.type).item()
        return replace(tensor, type=replace(NVFP4, factor=factor))

    def host_table(self, name: str, rows: int) -> Packed:
        """A matrix of which a step reads a few rows, and which therefore stays in host memory."""
        tensor = self._scaled(name, rows, self.width)
        if self.in_place and self.memory.device.type == "cpu":
            return self.mapped(tensor, self.width)
        return Packed(self.place_on_host(tensor).view(rows, -1), tensor.type)

    @staticmethod
    def mapped(tensor: StoredTensor, columns: int) -> Packed:
        return Packed(torch.from_numpy(tensor.read()).view(-1, tensor.type.nbytes(columns)), tensor.type)

    def floats(self, name: str, *shape: int) -> Tensor:
        """A small tensor, under its whole name, as float32."""
        tensor = self.stored(name, *shape)
        if self.device.type == "meta":
            return self._memory.empty(*shape)
        return self.constant(torch.from_numpy(np.array(dequantize(tensor.read(), tensor.type))).view(shape))

    def constant(self, values: Tensor) -> Tensor:
        out = self._memory.empty(*values.shape, dtype=values.dtype)
        return out if out.is_meta else out.copy_(values)

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        out = self._memory.empty(*shape, dtype=dtype)
        return out if out.is_meta else out.zero_()

    def recurrent(self, *shape: int) -> Tensor:
        return self.zeros(self.slots, *shape)

    def tail(self, reach: int, width: int) -> Tensor:
        """[slots, length, width], where position p lies at p % length.

        It is long enough that a step's rows, rejected drafts included, never overwrite the `reach` positions before
        them. So it needs no commit.
        """
        return self.recurrent(reach + self.run_rows, width)

    def pages(self, nbytes: int, offloadable: bool = False, lookahead: int = 0) -> Pages:
        table = self.zeros(self.slots, cdiv(self.context, PAGE_TOKENS), dtype=torch.int64)
        return Pages(table, nbytes, offloadable, lookahead)
