"""Sampling on the card. What a request asks for is read there, so one graph serves every request."""

import torch
from torch import Tensor

from headrace.device.compiler import CudaKernel
from headrace.device.launcher import Launcher
from headrace.device.memory import Stack
from headrace.kernels.operands import Rows
from headrace.kernels.sampling.reference import Sampler, SamplerState
from headrace.sizes import cdiv

SCORE = CudaKernel("sampling/sampling.cu", "score_tokens")
CHOOSE = CudaKernel("sampling/sampling.cu", "choose_token")
ACCEPT = CudaKernel("sampling/sampling.cu", "accept_rows")
ADVANCE = CudaKernel("sampling/sampling.cu", "advance_rows")

SEGMENT = 256
SUMMARY_BYTES = 24
SCORE_WARPS = 4
CHOOSE_THREADS = 1024


class GpuSampler(Sampler):
    def __init__(self, launcher: Launcher, scratch: Stack) -> None:
        self.launcher, self.scratch = launcher, scratch

    def sample(self, logits: Tensor, rows: Rows, tokens: Tensor, state: SamplerState, out: Tensor) -> None:
        self._sample(logits, rows, tokens, state, state.allowed, out)

    def _sample(
        self, logits: Tensor, rows: Rows, tokens: Tensor, state: SamplerState, allowed: Tensor | None, out: Tensor
    ) -> None:
        assert logits.is_contiguous() and logits.shape[1] == state.bias.shape[1]
        count, vocab = logits.shape
        segments = cdiv(vocab, SEGMENT)
        with self.scratch.scope():
            scores = self.scratch.empty(count, segments, SEGMENT)
            summaries = self.scratch.empty(count, segments, SUMMARY_BYTES, dtype=torch.uint8)
            self.launcher.cuda(
                SCORE, (cdiv(segments, SCORE_WARPS), count), 32 * SCORE_WARPS,
                logits, rows.slots, rows.positions, tokens, state.settings, state.bias, state.counts, allowed,
                scores, summaries, V=vocab,
            )  # fmt: skip
            arguments = rows.slots, rows.positions, state.settings, scores, summaries, out
            self.launcher.cuda(CHOOSE, (count,), CHOOSE_THREADS, *arguments, V=vocab)

    def accept(self, rows: Rows, tokens: Tensor, sampled: Tensor, state: SamplerState, out: Tensor) -> None:
        arguments = rows.slots, tokens, sampled, state.counts, out, len(rows)
        self.launcher.cuda(ACCEPT, (1,), 32, *arguments, V=state.counts.shape[1])

    def guess(self, logits: Tensor, rows: Rows, tokens: Tensor, state: SamplerState, guesses: Tensor) -> None:
        self._sample(logits, rows, tokens, state, None, tokens)
        self.launcher.cuda(ADVANCE, (1,), 32, tokens, rows.positions, guesses, guesses.shape[1], len(rows))
