"""The operations that layers call. Each group is a reference class, or a subclass that replaces it with kernels."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from headrace.kernels.memory import Heap, Stack
from headrace.kernels.reference.attention import Attention
from headrace.kernels.reference.delta import Delta
from headrace.kernels.reference.dense import Dense, Rounding
from headrace.kernels.reference.experts import Experts
from headrace.kernels.reference.ngram import Ngram
from headrace.kernels.reference.residual import Streams
from headrace.kernels.reference.sampling import Sampler
from headrace.settings import Split

T = TypeVar("T")


def in_order(work: Callable[[], T]) -> Callable[[], T]:
    result = work()
    return lambda: result


@dataclass(frozen=True, kw_only=True)
class Ops:
    """Kernels take their results from `scratch`, so a result lasts until the caller's scope ends."""

    scratch: Stack
    dense: Dense
    streams: Streams
    experts: Experts
    attention: Attention
    delta: Delta
    ngram: Ngram
    sampler: Sampler
    call: Callable[..., object] = operator.call  # for a PyTorch operation in place, which a rehearsal must skip
    # Starts work that may run beside what follows, and so must free no scratch. What it returns waits for the result.
    beside: Callable[[Callable[[], Any]], Callable[[], Any]] = in_order


@dataclass(frozen=True)
class Roundings:
    """What the prompt path does to the inputs of the projections that feed choices."""

    routing: Rounding = Rounding.NONE
    mixers: Rounding = Rounding.NONE

    @classmethod
    def named(cls, split: Split) -> "Roundings":
        routing = Rounding.BF16 if split == "off" else Rounding.SPLIT
        return cls(routing, Rounding.SPLIT if split == "all" else Rounding.BF16)


def reference_ops(dense: Dense, experts: Experts, mixers: Rounding, device: torch.device) -> Ops:
    return Ops(
        scratch=Heap(device),
        dense=dense,
        streams=Streams(dense, mixers),
        experts=experts,
        attention=Attention(),
        delta=Delta(),
        ngram=Ngram(),
        sampler=Sampler(),
    )
