"""The CPU's side of computing a card's missed experts."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from headrace.kernels.cpu.experts import NativeExperts
from headrace.kernels.cpu.library import Library, address
from headrace.kernels.memory import Heap
from headrace.kernels.operands import BlobLayout, Desk, Groups, Routing
from headrace.kernels.reference.dense import Dense, Rounding


class Clerk:
    """Reads a desk's inputs and writes its rows. Each layer's `count` blobs lie side by side from its start."""

    def __init__(
        self, library: Library, threads: int, desk: Desk, layers: Sequence[tuple[BlobLayout, int]], count: int
    ) -> None:
        self._library, self._desk, self._count = library, desk, count
        self._experts = experts = NativeExperts(library, threads, Heap(desk.x.device), Dense(Rounding.NONE))
        self._layouts = [layout for layout, _ in layers]
        self._tables = [
            start + layout.nbytes * torch.arange(count)[:, None] + torch.tensor(layout.offsets)
            for layout, start in layers
        ]
        self._workspace = torch.empty(max(map(experts.workspace_bytes, self._layouts)), dtype=torch.uint8)
        unset = Groups(desk.experts, desk.experts)  # `serve` groups each post itself
        calls = [self._call(layer, unset) for layer in range(len(layers))]
        self._calls = (type(calls[0]) * len(calls))(*calls)

    def _call(self, layer: int, groups: Groups) -> ctypes.Structure:
        desk, layout, table = self._desk, self._layouts[layer], self._tables[layer]
        return self._experts.argument(desk.x, groups, layout, table, range(self._count), desk.rows, self._workspace)

    def serve(self) -> None:
        """Answer a decode step's posts until the desk is closed, without the GIL."""
        desk = self._desk
        words, handed = address(desk.words, torch.int32), address(desk.experts, torch.int32)
        self._library.cdll.serve_desk(words, handed, self._calls, self._count, address(desk.tallies, torch.int64))

    def multiply(self, layer: int, experts: Tensor) -> None:
        """For the desk's first tokens, whose `experts` are int32 [T, K]. A pair of expert `count` is left out."""
        groups = self._experts.group(Routing(experts, experts), self._count + 1)
        self._library.cdll.multiply_experts(ctypes.byref(self._call(layer, groups)))
