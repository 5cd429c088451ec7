"""How the engine has routed experts computed, whatever the number of lanes."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from headrace.kernels.operands import Mixture, Routing
from headrace.kernels.ops import Ops

Mark = Callable[[str], None]


class Dispatch(Protocol):
    def decode(self, ops: Ops, layer: int, x: Tensor, routing: Routing) -> Mixture: ...

    def offer(self, ops: Ops, layer: int, x: Tensor, routing: Routing, rows: slice) -> None:
        """These rows of a pass are routed. `x` and `routing` cover the whole pass."""

    def run(self, ops: Ops, layer: int, x: Tensor, routing: Routing, mark: Mark) -> Mixture:
        """A pass's experts for one layer, after all its rows were offered."""


def new_mixture(ops: Ops, x: Tensor, routing: Routing) -> Mixture:
    rows = ops.scratch.empty(*routing.experts.shape, x.shape[1], dtype=ops.experts.row_type)
    return Mixture(rows, routing.weights)
