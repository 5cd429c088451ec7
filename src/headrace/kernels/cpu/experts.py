"""Routing and the routed experts in C."""

import ctypes

import torch
from torch import Tensor

from headrace.formats.blocks import F16, F32
from headrace.kernels.cpu.library import Library, Workspace, address, strided
from headrace.kernels.memory import Stack
from headrace.kernels.operands import BlobLayout, Groups, Routing
from headrace.kernels.reference.dense import Dense
from headrace.kernels.reference.experts import Experts

INPUT_TYPES = {torch.float32: F32.id, torch.float16: F16.id}


class NativeExperts(Experts):
    def __init__(self, library: Library, threads: int, scratch: Stack, dense: Dense) -> None:
        super().__init__(dense)
        self._c, self._threads, self._scratch = library.functions, threads, scratch
        self._workspace, self._call = Workspace(), library.structure("ExpertCall")

    def route(self, logits: Tensor, out: Routing) -> None:
        count, experts = logits.shape
        choices = out.experts.shape[1]
        assert choices <= experts and out.experts.shape[0] == count
        self._c.route(
            *strided(logits), count, experts, choices, address(out.experts, torch.int32), address(out.weights)
        )

    def group(self, routing: Routing, experts: int) -> Groups:
        count = routing.experts.numel()
        pairs = self._scratch.empty(count, dtype=torch.int32)
        starts = self._scratch.empty(experts + 1, dtype=torch.int32)
        self._c.group(address(routing.experts, torch.int32), count, experts, pairs.data_ptr(), starts.data_ptr())
        return Groups(pairs, starts)

    def multiply(self, x: Tensor, groups: Groups, layout: BlobLayout, table: Tensor, span: range, out: Tensor) -> None:
        x, workspace = x.contiguous(), self._workspace(self.workspace_bytes(layout))
        self._c.multiply_experts(ctypes.byref(self.call(x, groups, layout, table, span, out, workspace)))

    @property
    def function(self) -> int:
        """The address of `void multiply_experts(const ExpertCall *)`, for a caller outside Python."""
        return ctypes.cast(self._c.multiply_experts, ctypes.c_void_p).value or 0

    def workspace_bytes(self, layout: BlobLayout) -> int:
        return self._c.expert_workspace(layout.width, layout.hidden)

    def call(
        self, x: Tensor, groups: Groups, layout: BlobLayout, table: Tensor, span: range, out: Tensor, workspace: int
    ) -> ctypes.Structure:
        """The argument that makes `function` do this `multiply`. It holds only addresses, so it can be reused."""
        assert span.step == 1 and workspace % 64 == 0
        return self._call(
            *(self._threads, layout.width, layout.hidden, layout.gate.id, layout.up.id, layout.down.id),
            *(address(table, torch.int64), address(groups.pairs, torch.int32), address(groups.starts, torch.int32)),
            *(span.start, span.stop, out.shape[1], address(x, x.dtype), INPUT_TYPES[x.dtype], address(out), workspace),
        )
