"""The sets of operations that a card runs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.kernels.gpu.attention import DecodeAttention, PromptAttention
from headrace.kernels.gpu.delta import DecodeDelta, PromptDelta
from headrace.kernels.gpu.dense import DecodeDense, PromptDense
from headrace.kernels.gpu.experts import CardExperts, DecodeExperts
from headrace.kernels.gpu.float32 import Codebooks, Float32Dense, Float32Experts, place_codebooks
from headrace.kernels.gpu.launcher import Launcher
from headrace.kernels.gpu.ngram import GpuNgram
from headrace.kernels.gpu.residual import DecodeStreams, PromptStreams
from headrace.kernels.gpu.sampling import GpuSampler
from headrace.kernels.memory import Heap, Stack
from headrace.kernels.ops import Ops, Roundings, reference_ops
from headrace.kernels.reference.dense import Rounding


@dataclass(frozen=True)
class CardKernels:
    """A launcher with the tables that its card's kernels read."""

    launcher: Launcher
    books: Codebooks
    tickets: Tensor

    @classmethod
    def place(cls, launcher: Launcher, memory: Stack) -> "CardKernels":
        tickets = memory.empty(1, dtype=torch.int32)
        launcher.call(Tensor.zero_, tickets)
        return cls(launcher, place_codebooks(memory), tickets)

    def prompt_ops(self, scratch: Stack, roundings: Roundings) -> Ops:
        dense = PromptDense(self.launcher, scratch, self.books, roundings.routing)
        return Ops(
            scratch=scratch,
            dense=dense,
            streams=PromptStreams(dense, roundings.mixers),
            experts=CardExperts(dense, self.tickets),
            attention=PromptAttention(self.launcher, scratch),
            delta=PromptDelta(self.launcher, scratch),
            ngram=GpuNgram(self.launcher, scratch),
            sampler=GpuSampler(self.launcher, scratch),
            call=self.launcher.call,
        )

    def decode_ops(self, scratch: Stack) -> Ops:
        dense = DecodeDense(self.launcher, scratch, self.books, Rounding.NONE)
        return Ops(
            scratch=scratch,
            dense=dense,
            streams=DecodeStreams(dense, Rounding.NONE),
            experts=DecodeExperts(dense, self.tickets),
            attention=DecodeAttention(self.launcher, scratch),
            delta=DecodeDelta(self.launcher, scratch),
            ngram=GpuNgram(self.launcher, scratch),
            sampler=GpuSampler(self.launcher, scratch),
            call=self.launcher.call,
            beside=self.launcher.beside,
        )

    def float32_ops(self, roundings: Roundings) -> Ops:
        """The references, but for reading packed weights. Their temporaries come from PyTorch."""
        device = self.tickets.device
        dense = Float32Dense(self.launcher, Heap(device), self.books, roundings.routing)
        return reference_ops(dense, Float32Experts(dense), roundings.mixers, device)
