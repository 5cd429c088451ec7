"""A draft is verified, so its logits need be right only for the likeliest tokens.

The output matrix has a sketch of one bit a weight. Tokens are dealt into groups in turn, so that neighbours, which are
often alike, do not compete. In each group the few that the sketch scores highest get their real logits.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.device.memory import Stack
from headrace.kernels.dense.reference import Dense
from headrace.kernels.operands import Matrix
from headrace.sizes import cdiv

GROUP, KEPT = 64, 4  # tokens, and those of them that get their logits
UNLIKELY = -1e30  # the logit of the others


@dataclass(frozen=True, eq=False)
class Sketch:
    """Each row of a matrix as its signs times one scale. shortlist.cu has the order of the bits."""

    signs: Tensor  # int32 [groups, columns / 128, 4 * GROUP]
    scales: Tensor  # float32 [groups, GROUP]

    @classmethod
    def allocate(cls, memory: Stack, weights: Matrix) -> "Sketch":
        groups = cdiv(weights.rows, GROUP)
        signs = memory.empty(groups, cdiv(weights.columns, 128), 4 * GROUP, dtype=torch.int32)
        return cls(signs, memory.empty(groups, GROUP))


class Shortlist:
    """The reference keeps every token."""

    def sketch(self, weights: Matrix, out: Sketch) -> None:
        """Call it once, when the weights are loaded."""

    def logits(self, dense: Dense, x: Tensor, weights: Matrix, sketch: Sketch) -> Tensor:
        """As `dense.linear`, but that some may be UNLIKELY."""
        return dense.linear(x, weights)
