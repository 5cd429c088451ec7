"""A short pass, replayed from graphs. Python would take several times as long to launch it as a card takes to run it.

Each sub-chunk is padded to one of a few sizes. The steps that depend on the real rows run between the graphs: the
routed experts, and those that keep a recurrent state. Attention finds the real rows by their positions. On a card that
holds every expert, those have graphs too, in which the padding is routed to none.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, compress

import torch
from torch import Tensor

from headrace.device.streams import Graphs
from headrace.experts.dispatch import Dispatcher
from headrace.experts.lane import new_mixture
from headrace.experts.shard import StreamingShard, is_short
from headrace.kernels.delta.reference import Delta, Recurrence
from headrace.kernels.ngram.reference import Injection, Ngram
from headrace.kernels.operands import NO_EXPERT, PADDED_ROWS, Mixture, Residual, Rows, Span
from headrace.kernels.ops import Ops
from headrace.layers.batch import Batch
from headrace.layers.layer import Layer, Routed
from headrace.models.network import Network
from headrace.runner.forward import SubChunk
from headrace.runner.prefill_pass import PrefillPass, Reached

PASS_GRAPH_BYTES = 256 << 20  # for all sizes: about 20 MiB for each of Flash-Next's sub-chunks, and cuBLAS's workspace

Sizes = tuple[int, ...]  # of a pass's sub-chunks, with their padding


def captured_sizes(most: int) -> list[Sizes]:
    """A chat's turn has two sub-chunks, since a snapshot is taken before the few tokens that open the reply.

    The shortest come first, since they gain most.
    """
    smallest, *larger = PADDED_ROWS
    every = sorted((*zip(PADDED_ROWS), *((size, smallest) for size in larger)))
    return [sizes for sizes in every if sum(sizes) <= most]


class _Recurrent(Delta, Ngram):
    """Under capture, these operations are left to each replay, which gives them one sub-chunk's real rows."""

    def __init__(self, ops: Ops, real: Callable[[], Rows], later: Callable[[Callable[[], object]], None]) -> None:
        self._ops, self._real, self._later = ops, real, later

    def recur(self, projected: Tensor, rates: Tensor, layer: Recurrence, rows: Rows) -> tuple[Tensor, None]:
        def work() -> None:
            count = len(real := self._real())
            result, _ = self._ops.delta.recur(projected[:count], rates[:count], layer, real)
            assert result.data_ptr() == out.data_ptr()

        self._later(work)
        out = self._ops.scratch.empty(len(rows), layer.heads * layer.head_width, dtype=torch.float16)
        return out, None

    def inject(self, residual: Residual, projected: Tensor, layer: Injection, rows: Rows) -> None:
        def work() -> None:
            count = len(real := self._real())
            self._ops.ngram.inject(residual[:count], projected[:count], layer, real)

        self._later(work)


class PaddedPass(PrefillPass):
    """It is captured once, on scratch that each replay must find at the same address."""

    def __init__(
        self, network: Network, dispatcher: Dispatcher, sizes: Sizes, context: int, graphs: Callable[[], Graphs]
    ) -> None:
        bounds = list(accumulate(sizes, initial=context - sum(sizes)))  # attention's grids then cover any position
        super().__init__(network, dispatcher, 0, bounds, lambda phase: None, lambda blocks, position: None)
        self._padded, self._all_routing, self._all_rows = self.chunks, self.routing, self.residual
        self._held_bytes, self._layers = self.ops.scratch.used, {}
        self._scratch_at_experts: dict[int, int] = {}
        captured = [self._for_capture(number) for number in range(len(sizes))]
        for layer in network.layers:
            self._graphs = self._layers[id(layer)] = graphs()
            with self._graphs:
                super().run_layer(layer, captured)
        self._is_short = [is_short(size - 1, network.routed_share) for size in sizes]  # as most passes of these sizes
        self._expert_graphs: dict[int, Graphs] = {}
        if isinstance(shard := dispatcher.local, StreamingShard) and shard.is_resident:
            self._capture_experts(shard, graphs)

    def _capture_experts(self, shard: StreamingShard, graphs: Callable[[], Graphs]) -> None:
        short = [chunk.rows for chunk in compress(self._padded, self._is_short)]
        for index, used in self._scratch_at_experts.items():
            with self.ops.scratch.scope(), graphs() as self._expert_graphs[index]:
                self.ops.scratch.used = used
                shard.multiply_cached(index, self.x, self._all_routing, short)

    def _for_capture(self, number: int) -> SubChunk:
        chunk, steps = self._padded[number], _Recurrent(self.ops, lambda: self.chunks[number].batch.rows, self._later)
        return replace(chunk, batch=Batch(replace(self.ops, delta=steps, ngram=steps), chunk.batch.rows))

    def _later(self, work: Callable[[], object]) -> None:
        """Each replay does this here, with the scratch as it is now."""
        scratch, used = self.ops.scratch, self.ops.scratch.used

        def action() -> None:
            with scratch.scope():
                scratch.used = used
                work()

        with self._graphs.cut() as actions:
            actions.append(action)

    def begin(self, slot: int, bounds: Sequence[int], reached: Reached) -> None:
        """From here on, `chunks` are the real rows of a pass with these bounds."""
        self.bounds, self._reached, self.chunks = bounds, reached, []
        for chunk, first, end in zip(self._padded, bounds, bounds[1:], strict=False):
            count, rows = end - first, chunk.batch.rows
            self.chunks.append(
                replace(
                    chunk,
                    batch=Batch(self.ops, Rows(rows.slots[:count], rows.positions[:count], Span(slot, first))),
                    rows=slice(chunk.rows.start, chunk.rows.start + count),
                    tokens=chunk.tokens[:count],
                    residual=chunk.residual[:count],
                )
            )
        end = self.chunks[-1].rows.stop
        self.residual, self.routing = self._all_rows[:end], self._all_routing[:end]
        self.ops.scratch.used = self._held_bytes
        are_short = [is_short(len(chunk.tokens), self.network.routed_share) for chunk in self.chunks]
        self._replays_experts = bool(self._expert_graphs) and are_short == self._is_short

    @property
    def unbroken_rows(self) -> slice:
        return self.chunks[0].rows

    def run_layer(self, layer: Layer, chunks: Sequence[SubChunk]) -> None:
        self._layers[id(layer)].replay()
        self._reached(layer.blocks, self.bounds[-1])

    def _mixed(self, layer: Layer, chunk: SubChunk) -> None:
        if chunk.rows != self._padded[-1].rows:
            self._later(lambda: self._reached(layer.blocks, self.bounds[1]))

    def _experts(self, index: int, routed: Sequence[Routed]) -> Mixture:
        self._later(partial(self._real_experts, index))
        self._scratch_at_experts[index] = self.ops.scratch.used
        return new_mixture(self.ops, self.x, self.routing)

    def _real_experts(self, index: int) -> None:
        if len(self.chunks) > 1:
            self.routing.experts[self.chunks[0].rows.stop : self.chunks[1].rows.start] = NO_EXPERT
        shard, end = self.dispatcher.local, self.chunks[-1].rows.stop
        if self._replays_experts and isinstance(shard, StreamingShard) and shard.publish_cached(index):
            self._all_routing.experts[end:] = NO_EXPERT
            self._expert_graphs[index].replay()
        else:
            self.dispatcher.prefill(index, self.x[:end], self.routing, self.mark, self.predict)
