"""The dispatcher: it gives a stage's routed rows to its shards, and merges their results in a fixed order.

A layer is a closed round: the stage's stream ends it by waiting for each peer's last reply, which waited for every
hand-off. So the next layer, or a decode step between layers, finds all mailboxes and buffers free.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from headrace.device.streams import Event, Graphs
from headrace.device.timeline import Mark
from headrace.experts.lane import new_mixture
from headrace.experts.peer import Peer
from headrace.experts.shard import Shard
from headrace.kernels.operands import Mixture, Routing
from headrace.kernels.ops import Ops

Predictor = Callable[[int], NDArray[np.int32]]  # a guess at the routing of that layer


class Dispatcher:
    """`local` is the shard on the stage's own lane. It computes each layer's first experts, and the peers the rest."""

    def __init__(self, local: Shard, peers: Sequence[Peer] = ()) -> None:
        self.local = local
        self.peers = peers
        self.shards = [local, *(peer.shard for peer in peers)]
        count = local.layers[0].count if local.layers else 0
        self.experts = range(peers[0].near.experts.start if peers else count)  # the local shard's
        self._last: list[tuple[slice, Event]] = []  # for each peer, the latest sub-chunk and when it was sent
        self._cut: Graphs | None = None

    def offer(self, layer: int, x: Tensor, routing: Routing, rows: slice) -> None:
        """These rows of a pass are routed. `x` and `routing` cover the whole pass."""
        self._last = [(rows, peer.send(x, routing, rows)) for peer in self.peers]
        if rows.stop < len(x):
            for peer, last in zip(self.peers, self._last, strict=True):
                peer.start(layer, *last)

    def prefill(self, layer: int, x: Tensor, routing: Routing, mark: Mark, predict: Predictor) -> Mixture:
        """A pass's experts for one layer, after all its rows were offered."""
        if any(shard.waits_for_router(layer) for shard in self.shards):
            mark("wait for copies")
            chosen = routing.experts.cpu().numpy()
            for shard in self.shards:  # from the stage's own routing, so that no link waits for a hand-off
                shard.send_routed(layer, chosen, x if shard is self.local else None)
        if wanting := [shard for shard in self.shards if shard.wants_prediction(layer + 1)]:
            predicted = predict(layer + 1)
            for shard in wanting:
                shard.send_predicted(layer + 1, predicted)
        own = new_mixture(self.local.lane.prefill_ops, x, routing)  # first in scratch, where a graph expects it
        groups = self.local.group(layer, routing)
        self.local.multiply(layer, x, groups, own.rows, mark, slice(None), release=True)
        if not self.peers:
            return own
        mark("wait for the peer")
        for peer, last in zip(self.peers, self._last, strict=True):
            peer.finish(layer, *last)
        for peer in self.peers:
            self.local.lane.stream.wait(peer.back.record())
        mark("hand-offs")
        return self._merge(self.local.lane.prefill_ops, own, routing, [peer.landed for peer in self.peers])

    def before_step(self) -> None:
        """A graph's kernels for a peer follow the stream that replays it, so that one waits for the peer's own."""
        self.local.before_step()
        for peer in self.peers:
            with peer.stream.current():
                peer.shard.before_step()
            peer.join()

    @contextmanager
    def cutting(self, graphs: Graphs | None) -> Iterator[None]:
        """Inside, the graphs under capture are cut around each layer's peers, which get graphs of their own."""
        self._cut = graphs
        yield
        self._cut = None

    def decode(self, layer: int, x: Tensor, routing: Routing) -> Mixture:
        """Under capture, the events fork the other streams into the graph and join them again."""
        if not self.peers:
            return self.local.decode(layer, x, routing)
        rows, routing = slice(0, len(x)), self.local.lane.decode_ops.experts.settled(routing)
        if self._cut is None:
            sent = [peer.send(x, routing, rows) for peer in self.peers]
            own = self.local.decode(layer, x, routing)
            for peer, event in zip(self.peers, sent, strict=True):
                peer.stream.wait(event)
                with peer.stream.current():
                    peer.step(layer, rows)
                peer.join()
        else:
            for peer in self.peers:
                peer.near.send(x, routing, rows)
            with self._cut.cut() as actions:
                actions += [peer.captured_step(layer, rows) for peer in self.peers]
            own = self.local.decode(layer, x, routing)
            with self._cut.cut() as actions:
                actions += [peer.join for peer in self.peers]
        return self._merge(self.local.lane.decode_ops, own, routing, [peer.near.replies for peer in self.peers])

    def _merge(self, ops: Ops, own: Mixture, routing: Routing, replies: list[Tensor]) -> Mixture:
        """Sums are added in float32, by peer. A float16 mixture takes the total in two parts, so it rounds nothing."""
        transfer, (count, _, width) = self.local.lane.transfer, own.rows.shape
        with ExitStack() as reading:
            for peer, reply in zip(self.peers, replies, strict=True):
                if reply is peer.near.replies:
                    reading.enter_context(peer.near.reading_replies(slice(0, count)))
            if not self.peers[0].near.wire.sums:
                for peer, reply in zip(self.peers, replies, strict=True):
                    transfer.pick(reply[:count], routing.experts, peer.near.experts, own.rows)
                return own
            start = replies[0][:count, 0]
            summed = ops.scratch.empty(count * (len(replies) > 1), width)
            for reply in replies[1:]:
                transfer.add(start, reply[:count, 0], summed)
                start = summed
            parts = 4 // own.rows.itemsize
            total = Mixture(
                ops.scratch.empty(count, parts, width, dtype=own.rows.dtype), ops.scratch.empty(count, parts)
            )
            transfer.weigh(own.rows, routing, self.experts, start, total.rows, total.weights)
            return total
