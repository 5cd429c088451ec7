"""The lanes of a layer split. Each has all the experts of its own layers, and helps the other while it is idle."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from headrace.experts.dispatch import Mark
from headrace.experts.lane import CachingLane, Loan
from headrace.experts.mail import Post
from headrace.experts.peer import PassPrimary, PeerLane
from headrace.kernels.operands import Mixture, Routing
from headrace.kernels.ops import Ops


class HelpedLane(PassPrimary):
    """A lone lane, but in a pass that asks for help. Its peer has no cache, and borrows from the idle lane's pool."""

    _lender: CachingLane | None = None
    is_helped = False

    def accept_help(self, lender: CachingLane, peer: PeerLane, post: Post) -> None:
        self._lender = lender
        self._pair(peer, post)

    def _can_help(self, tokens: int) -> bool:
        if self._lender is None or tokens > len(self.post.x):
            return False
        return self.peer.loan_for(tokens).nbytes <= self._lender.ceiling

    def begin_pass(self, loan: Loan, layers: int, choices: int, shared: bool) -> Tensor:
        self.is_helped = loan.helped and self._can_help(loan.tokens)
        self._pass_owned = self.post.terms.kept if self.is_helped else range(self.layers[0].count)
        if not self.is_helped:
            return CachingLane.begin_pass(self, loan, layers, choices, shared)
        assert self._lender is not None
        with self._lender.stream.current():
            room = self._lender.begin_pass(Loan(0, self.peer.loan_for(loan.tokens).nbytes, 0), 0, choices, False)
        self.peer.pool, self.peer.ceiling = room, len(room)
        return super().begin_pass(loan, layers, choices, shared)

    def end_pass(self, recent: NDArray[np.int32] | None, tokens: int) -> None:
        if not self.is_helped:
            return CachingLane.end_pass(self, recent, tokens)
        assert self._lender is not None
        self.is_helped = False
        super().end_pass(recent, tokens)
        with self._lender.stream.current():
            self._lender.end_pass(None, 0)

    def offer(self, ops: Ops, layer: int, x: Tensor, routing: Routing, rows: slice) -> None:
        if self.is_helped:
            super().offer(ops, layer, x, routing, rows)

    def run(self, ops: Ops, layer: int, x: Tensor, routing: Routing, mark: Mark) -> Mixture:
        return (PassPrimary if self.is_helped else CachingLane).run(self, ops, layer, x, routing, mark)
