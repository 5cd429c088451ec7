"""Choosing tokens from logits. V is the number of logits.

A draw takes the largest of score + temperature * Gumbel noise. The noise is a hash of the seed, the position and the
token, so the text does not depend on how its rows were grouped into steps.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.device.memory import Stack, aligned
from headrace.errors import HeadraceError
from headrace.kernels.operands import MAX_STEP_ROWS, Rows
from headrace.request import Sampling

NOT_FINITE = -1  # in place of a token: the logits hold NaN or infinity
NOTHING_ALLOWED = -2
LARGEST_BIAS = 1e30  # so that no penalty makes a score infinite

# sampling.cu has the same record.
SETTINGS = np.dtype(
    [("seed", "u4", 2), ("top_k", "i4")]
    + [(name, "f4") for name in ("top_p", "log_min_p", "temperature", "presence", "frequency", "repetition")]
)

Scores = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class SamplerState:
    """What each slot's request samples with. A slot holds anything until it is started."""

    settings: Tensor  # uint8 [slots, bytes of SETTINGS]
    bias: Tensor  # float32 [slots, V]
    counts: Tensor  # int32 [slots, V]: how often each token has been generated
    allowed: Tensor  # uint8 [MAX_STEP_ROWS, V / 8, rounded up to 16]: for each row of a step, a bit a token

    @classmethod
    def allocate(cls, memory: Stack, slots: int, vocab: int) -> "SamplerState":
        return cls(
            memory.empty(slots, SETTINGS.itemsize, dtype=torch.uint8),
            memory.empty(slots, vocab),
            memory.empty(slots, vocab, dtype=torch.int32),
            memory.empty(MAX_STEP_ROWS, aligned(vocab, 128) // 8, dtype=torch.uint8),
        )

    def start(self, slot: int, sampling: Sampling, seed: int) -> None:
        """A new request. The seed's lowest 64 bits count."""
        vocab = self.bias.shape[1]
        bias = np.zeros(vocab, np.float32)
        for token, value in sampling.logit_bias.items():
            if not 0 <= token < vocab:
                raise HeadraceError(f"logit_bias names the token {token}, but the model has only {vocab} tokens")
            bias[token] = min(max(value, -LARGEST_BIAS), LARGEST_BIAS)
        log_min_p = math.log(sampling.min_p) if sampling.min_p else -math.inf
        filters = sampling.top_k if sampling.top_k < vocab else 0, sampling.top_p, log_min_p
        penalties = sampling.presence_penalty, sampling.frequency_penalty, sampling.repetition_penalty
        record = (divmod(int(seed) % 2**64, 2**32), *filters, sampling.temperature, *penalties)
        self.settings[slot].copy_(torch.from_numpy(np.array([record], SETTINGS).view(np.uint8)))
        if sampling.logit_bias:
            self.bias[slot].copy_(torch.from_numpy(bias))
        else:
            self.bias[slot].zero_()
        self.counts[slot].zero_()

    def recount(self, slot: int, generated: NDArray[np.int32]) -> None:
        """The penalties count these tokens, in the place of those that were sampled."""
        self.counts[slot].copy_(torch.from_numpy(np.bincount(generated, minlength=self.bias.shape[1]).astype(np.int32)))


class Sampler:
    def sample(self, logits: Tensor, rows: Rows, tokens: Tensor, state: SamplerState, out: Tensor) -> None:
        """The token after each row of float32 [T, V], or NOT_FINITE, or NOTHING_ALLOWED, into int32 [T].

        `tokens` are the rows' inputs: a row is penalised for its run's drafts up to its own.
        """
        out.copy_(_sampled(logits, rows, tokens, state, state.allowed))

    def accept(self, rows: Rows, tokens: Tensor, sampled: Tensor, state: SamplerState, out: Tensor) -> None:
        """Into int32 [T], 1 for each row up to its run's first wrong draft. Their samples count as generated."""
        inputs, samples, accepted = tokens.tolist(), sampled.tolist(), [0] * len(rows)
        for run, span in rows.runs():
            for row in range(run.start, run.stop):
                if row > run.start and inputs[row] != samples[row - 1]:
                    break
                accepted[row] = 1
                if samples[row] >= 0:
                    state.counts[span.slot, samples[row]] += 1
        out.copy_(torch.tensor(accepted, dtype=torch.int32))

    def guess(self, logits: Tensor, rows: Rows, tokens: Tensor, state: SamplerState, guesses: Tensor) -> None:
        """Drafts for runs of one row. Each row moves one position on, and its token becomes the draft.

        A draft is drawn with the noise that the model's own token will get, so the two agree as far as their logits do.
        No mask applies, and damaged logits give the token 0. `guesses` (int32 [T, N]) gets it at position % N.
        """
        tokens.copy_(_sampled(logits, rows, tokens, state, None).clamp(min=0))
        guesses[torch.arange(len(rows)), rows.positions.cpu() % guesses.shape[1]] = tokens.cpu()
        rows.positions.add_(1)


def _sampled(logits: Tensor, rows: Rows, tokens: Tensor, state: SamplerState, allowed: Tensor | None) -> Tensor:
    inputs, chosen = tokens.tolist(), []
    for run, span in rows.runs():
        settings = _host(state.settings[span.slot]).view(SETTINGS)[0]
        for row in range(run.start, run.stop):
            if not np.isfinite(scores := _host(logits[row])).all():
                chosen.append(NOT_FINITE)
                continue
            adjusted = _adjusted(scores, inputs[run.start + 1 : row + 1], settings, state, span.slot)
            if allowed is not None and (mask := allowed[row].cpu().numpy()).min() < 0xFF:
                adjusted[np.unpackbits(mask, count=len(adjusted), bitorder="little") == 0] = -np.inf
            chosen.append(_draw(adjusted, settings, span.start + row - run.start))
    return torch.tensor(chosen, dtype=torch.int32)


def _host(tensor: Tensor) -> NDArray[np.generic]:
    return tensor.cpu().numpy()


def _adjusted(
    logits: NDArray[np.generic], drafts: list[int], settings: np.void, state: SamplerState, slot: int
) -> Scores:
    scores: Scores = np.add(logits, _host(state.bias[slot]))
    if settings["presence"] or settings["frequency"] or settings["repetition"] != 1:
        counts = _host(state.counts[slot]).astype(np.float32)
        np.add.at(counts, drafts, 1)
        seen = np.flatnonzero(counts > 0)
        damped = np.where(
            scores[seen] > 0, scores[seen] / settings["repetition"], scores[seen] * settings["repetition"]
        )
        scores[seen] = damped - (settings["presence"] + settings["frequency"] * counts[seen])
    return scores


def _draw(scores: Scores, settings: np.void, position: int) -> int:
    best = int(scores.argmax())
    if scores[best] == -np.inf:
        return NOTHING_ALLOWED
    if settings["temperature"] == 0:
        return best
    kept = scores >= scores[best] + settings["log_min_p"]
    if settings["top_k"] or settings["top_p"] < 1:
        kept &= _leaders(scores, settings["top_k"], settings["top_p"])
    tokens = np.flatnonzero(kept)
    noise = _gumbel(tokens.astype(np.uint32), settings["seed"], position)
    return int(tokens[(scores[tokens] + settings["temperature"] * noise).argmax()])


def _leaders(scores: Scores, top_k: int, top_p: float) -> NDArray[np.bool_]:
    """Which tokens are among the best `top_k`, and then among the fewest that hold `top_p` of those tokens' mass."""
    ranked = np.sort(np.partition(scores, -top_k)[-top_k:] if top_k else scores)[::-1]
    if top_p < 1:
        mass = np.exp(ranked - ranked[0]).cumsum(dtype=np.float64)
        ranked = ranked[: np.searchsorted(mass, top_p * mass[-1]) + 1]
    kept = scores > ranked[-1]
    kept[np.flatnonzero(scores == ranked[-1])[: len(ranked) - np.count_nonzero(kept)]] = True
    return kept


def _gumbel(tokens: NDArray[np.uint32], seed: NDArray[np.uint32], position: int) -> Scores:
    keys = _scramble(_scramble(seed + np.uint32(position) * np.array([1, 3], np.uint32)) + seed[::-1])
    bits = _scramble(_scramble(tokens ^ keys[0]) + keys[1])
    # The winners come from near 0, where float32 keeps all 32 bits.
    uniform = np.minimum((bits.astype(np.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -np.log(-np.log1p(-uniform))


def _scramble(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """MurmurHash3's finaliser."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return np.bitwise_xor(x, x >> 16)
