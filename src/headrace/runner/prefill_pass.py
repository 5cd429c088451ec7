"""A prefill pass's arithmetic: all its tokens go through a layer before the next, so an expert crosses the link once.

Dense steps run over sub-chunks, which keeps their scratch small.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.device.memory import aligned
from headrace.device.timeline import Mark
from headrace.experts.dispatch import Dispatcher
from headrace.kernels.operands import Mixture, Residual, Routing, Rows, Span
from headrace.layers.batch import Batch, Stateful
from headrace.layers.layer import Layer, MoeLayer, Routed
from headrace.models.network import Network
from headrace.runner.forward import Forward, SubChunk

MTP_ROWS = 1024  # at a time, since the head's input is as wide as all the streams twice over
SCORED_ROWS = 64  # of logits at a time

Reached = Callable[[Sequence[Stateful], int], None]  # says that these blocks' state stands at that position


def _input_columns(bounds: Sequence[int]) -> list[slice]:
    """Each sub-chunk's columns of a pass's inputs. They start aligned, so that no cut compiles anything new."""
    columns, start = [], 0
    for first, end in pairwise(bounds):
        columns.append(slice(start, start + end - first))
        start += aligned(end - first, 4)
    return columns


class PrefillPass(Forward):
    """`bounds` are the positions at which its sub-chunks begin and end. The caller fills `inputs` and `ngrams`."""

    def __init__(
        self, network: Network, dispatcher: Dispatcher, slot: int, bounds: Sequence[int], mark: Mark, reached: Reached
    ) -> None:
        super().__init__(network, dispatcher.local.lane.prefill_ops)
        self.dispatcher, self.mark, self._reached, self.bounds = dispatcher, mark, reached, bounds
        count, empty, self.columns = bounds[-1] - bounds[0], self.ops.scratch.empty, _input_columns(bounds)
        for peer in dispatcher.peers:
            peer.begin_pass(count)
        self.inputs = empty(3, aligned(self.columns[-1].stop, 4), dtype=torch.int32)  # tokens, slots and positions
        self.ngrams = empty(aligned(count * network.ngram_bytes), dtype=torch.uint8)
        self.residual = network.residual(self.ops, count)
        self.x = empty(count, network.width, dtype=self.ops.experts.row_type)
        shape = count, network.experts_per_token
        self.routing = Routing(empty(*shape, dtype=torch.int32), empty(*shape))
        self._predicted = Routing(empty(*shape, dtype=torch.int32), empty(*shape))
        self._weights = empty(count, network.streams)
        self._gates = empty(count)
        self.chunks: list[SubChunk] = []
        for (first, end), own in zip(pairwise(bounds), self.columns, strict=True):
            (tokens, slots, positions), rows = self.inputs[:, own], slice(first - bounds[0], end - bounds[0])
            batch = Batch(self.ops, Rows(slots, positions, Span(slot, first)), mark=mark)
            ngrams = self._ngram_rows(self.ngrams, rows)
            self.chunks.append(
                SubChunk(batch=batch, rows=rows, tokens=tokens, residual=self.residual[rows], ngrams=ngrams)
            )

    @property
    def unbroken_rows(self) -> slice:
        """The longest run of rows, from the first, with no padding in it."""
        return slice(0, len(self.x))

    def enter(self, inbox: Residual | None) -> None:
        """Fill the residual from the stage before, or else from the embedding."""
        self.mark("embedding" if inbox is None else "hand-offs")
        if inbox is not None:
            return self.move(self.residual, inbox)
        for chunk in self.chunks:
            self.network.embedding(chunk.batch, chunk.tokens, chunk.residual)

    def follow(self) -> None:
        """Fill the MTP head's cache, if there is one."""
        if (mtp := self.network.mtp) is None:
            return
        self.mark("MTP head")
        for chunk, end in zip(self.chunks, self.bounds[1:], strict=True):
            rows, span = chunk.batch.rows, chunk.batch.rows.span
            assert span is not None
            for first in range(0, len(rows), MTP_ROWS):
                part = slice(first, first + MTP_ROWS)
                batch = Batch(
                    self.ops, Rows(rows.slots[part], rows.positions[part], Span(span.slot, span.start + first))
                )
                mtp.follow(batch, chunk.tokens[part], chunk.residual[part])
            self._reached((mtp,), end)

    def logits(self, first: int) -> Tensor:
        """The logits of SCORED_ROWS rows from that one on."""
        return self.network.head(Batch(self.ops, self.chunks[0].batch.rows), self.residual[first : first + SCORED_ROWS])

    def _transient(self) -> AbstractContextManager[None]:
        return self.ops.scratch.scope()

    def _mixed(self, layer: Layer, chunk: SubChunk) -> None:
        self._reached(layer.blocks, self.bounds[0] + chunk.rows.stop)

    def _route(self, index: int, layer: MoeLayer, chunk: SubChunk) -> Routed:
        """What the layer's second half needs is moved out of the sub-chunk's scratch."""

        def kept(buffer: Tensor, values: Tensor) -> Tensor:
            if values.dim() > 1:
                self.ops.dense.move(buffer[chunk.rows], values)
            else:
                self.ops.call(Tensor.copy_, buffer[chunk.rows], values)  # a column of the router's logits
            return buffer[chunk.rows]

        with self._transient():
            routed = layer.route(chunk.batch, chunk.residual, self.routing[chunk.rows])
            weights = kept(self._weights, routed.weights) if isinstance(routed.weights, Tensor) else routed.weights
            routed = Routed(
                kept(self.x, routed.x), weights, None if routed.gate is None else kept(self._gates, routed.gate)
            )
        self.dispatcher.offer(index, self.x, self.routing, chunk.rows)
        return routed

    def _experts(self, index: int, routed: Sequence[Routed]) -> Mixture:
        return self.dispatcher.prefill(index, self.x, self.routing, self.mark, self.predict)

    def predict(self, index: int) -> NDArray[np.int32]:
        """What a later layer's router makes of the first sub-chunk as it is now. It changes no result."""
        chunk = self.chunks[0]
        with self._transient():
            self.network.moe_layers[index].route(chunk.batch, chunk.residual, out := self._predicted[chunk.rows])
        return out.experts.cpu().numpy()
