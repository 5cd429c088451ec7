"""The operations that layers call. Each group is a reference class, or a subclass that replaces it with kernels."""

from dataclasses import dataclass

from headrace.kernels.memory import Stack
from headrace.kernels.reference.attention import Attention
from headrace.kernels.reference.delta import Delta
from headrace.kernels.reference.dense import Dense
from headrace.kernels.reference.experts import Experts
from headrace.kernels.reference.ngram import Ngram
from headrace.kernels.reference.residual import Streams
from headrace.kernels.reference.sampling import Sampler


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
