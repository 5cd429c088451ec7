"""Dense products in C. `linear` rounds its input to 8 bits where the weights are quantized."""

import ctypes
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from headrace.kernels.cpu.library import Library, Workspace, address
from headrace.kernels.memory import Stack
from headrace.kernels.operands import Matrix, Packed
from headrace.kernels.reference.dense import Dense, Rounding


class NativeDense(Dense):
    def __init__(self, library: Library, threads: int, scratch: Stack, rounding: Rounding = Rounding.NONE) -> None:
        super().__init__(rounding)
        self._c, self._threads, self._scratch = library.functions, threads, scratch
        self._workspace = Workspace()
        self._parts: WeakKeyDictionary[Matrix, ctypes.Array[ctypes.c_int64]] = WeakKeyDictionary()

    def expand(self, weights: Packed) -> Tensor:
        return self._expand(weights, None, torch.empty(weights.rows, weights.columns))

    def embed(self, table: Packed, ids: Tensor) -> Tensor:
        listed = ids.tolist()
        assert min(listed) >= 0 and max(listed) < table.rows
        return self._expand(table, ids.int().contiguous(), self._scratch.empty(len(listed), table.columns))

    def linear(self, x: Tensor, weights: Matrix) -> Tensor:
        return self._multiply(x, weights, self._workspace(self._c.linear_workspace(*x.shape)))

    def exact(self, x: Tensor, weights: Matrix) -> Tensor:
        return self._multiply(x, weights, None)

    def gated(self, x: Tensor, weights: Matrix) -> Tensor:
        count, hidden = x.shape[0], weights.rows // 2
        out = self._scratch.empty(count, hidden)
        with self._scratch.scope():
            both = self.linear(x, weights)
            self._c.gate(self._threads, both.data_ptr(), count, hidden, out.data_ptr())
        return out

    def _expand(self, weights: Packed, ids: Tensor | None, out: Tensor) -> Tensor:
        data = weights.data.contiguous()
        self._c.expand(
            address(data, torch.uint8),
            weights.type.id,
            weights.columns,
            address(ids, torch.int32),
            out.shape[0],
            out.data_ptr(),
        )
        return out

    def _multiply(self, x: Tensor, weights: Matrix, workspace: int | None) -> Tensor:
        if (parts := self._parts.get(weights)) is None:
            fields = [n for part in weights.parts for n in (address(part.data, torch.uint8), part.type.id, part.rows)]
            parts = self._parts[weights] = (ctypes.c_int64 * len(fields))(*fields)
        count, columns = x.shape
        assert columns == weights.columns
        x = x.float().contiguous()
        out = self._scratch.empty(count, weights.rows)
        self._c.linear(
            self._threads, parts, len(weights.parts), x.data_ptr(), count, columns, out.data_ptr(), workspace
        )
        return out
