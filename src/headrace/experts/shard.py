"""A shard: a range of each layer's experts, computed on one lane."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import takewhile

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.device.streams import HostBuffer
from headrace.device.timeline import Mark
from headrace.experts.cpu_passes import CpuInPasses
from headrace.experts.early import EarlyCopies
from headrace.experts.lane import Lane, new_mixture, tokens_of
from headrace.experts.link import Link
from headrace.experts.migration import Migration
from headrace.experts.misses import StepMisses
from headrace.experts.pool import Pool
from headrace.experts.ring import ExpertBatch, Ring
from headrace.experts.stored import StoredExperts
from headrace.kernels.experts.gpu import DecodeExperts
from headrace.kernels.experts.reference import admit
from headrace.kernels.operands import SHORT_TOKENS, Groups, LayerSlots, Mixture, Routing
from headrace.kernels.ops import Ops

# These two count the tokens that a pass routes to an expert, on average. Below the first, so few experts are used that
# only predicted ones are copied ahead of the router. From the second, all are. Between them, enough run ahead to keep
# the link busy during the dense steps, and the others cross only if they are routed.
SOME_AHEAD_PAIRS, ALL_AHEAD_PAIRS = 24, 200
EARLY_BLOBS = 6  # a ring of at least so many gives half of its room to predicted experts
OPENER_TOKENS = 16  # those that open a chat's reply are a sub-chunk, which is not worth launches of its own


def is_short(tokens: int, routed_share: float) -> bool:
    """Whether a sub-chunk leaves so many experts with few tokens that the CPU can spare the link a good part.

    That decides bits, so it may depend on nothing that memory, a pause or a hit in the prefix cache could change.
    """
    return OPENER_TOKENS < tokens <= SHORT_TOKENS and tokens * routed_share < SOME_AHEAD_PAIRS


class Shard:
    """A shard whose experts are always at hand, in the file's own mapping. That is the CPU's default.

    In a pass, a layer's experts are computed in batches, as they arrive. Here they are all one batch.
    """

    looks_up_on_card = False
    misses: StepMisses | None = None  # set where a step's kernels may need the host for an expert that they miss
    cpu_in_passes: CpuInPasses | None = None
    short: Sequence[slice] = ()  # the rows of the pass's short sub-chunks

    def __init__(self, lane: Lane, layers: list[StoredExperts]) -> None:
        self.lane = lane
        self.layers = layers
        self.terms = [layer.place_terms(lane.static) for layer in layers]
        self._maps: list[NDArray[np.uint8]] = []  # the tables point into these
        self._tables: dict[int, Tensor] = {}

    def begin_pass(self, ring: Tensor, layers: int, experts: range, pairs: float) -> None:
        """A pass will compute `experts` in the first `layers`, and route so many tokens to each on average."""

    def end_pass(self, recent: NDArray[np.int32] | None, tokens: int) -> None:
        """`recent` is the routing of the last tokens, [layers, tokens, K], or None if the pass was given up."""

    def group(self, layer: int, routing: Routing, rows: slice = slice(None)) -> Groups:
        """For `multiply`, on these whole sub-chunks of the pass."""
        first, end, _ = rows.indices(len(routing.experts))
        short = [slice(each.start - first, each.stop - first) for each in self.short if first <= each.start < end]
        return replace(self.lane.prefill_ops.experts.group(routing[rows], self.layers[layer].count), short=short)

    def waits_for_router(self, layer: int) -> bool:
        return False

    def send_routed(self, layer: int, chosen: NDArray[np.int32], x: Tensor | None) -> None:
        """Start the work that waited for the layer's router. `x` is the experts' input, if it is on this lane yet."""

    def wants_prediction(self, layer: int) -> bool:
        return False

    def send_predicted(self, layer: int, predicted: NDArray[np.int32]) -> None:
        """Start copies for a layer whose router is expected to choose so, once those of the layer before are sent."""

    def batches_sent(self, layer: int) -> tuple[int, bool]:
        """How many of the layer's batches are on their way, and whether those are all."""
        return 1, True

    def multiply(
        self, layer: int, x: Tensor, groups: Groups, out: Tensor, mark: Mark, batches: slice, release: bool
    ) -> None:
        """Compute these batches of a pass. With `release`, no later call reads them."""
        mark("experts")
        self._multiply(self.lane.prefill_ops, layer, x, groups, out)

    def before_step(self) -> None:
        pass

    def meanwhile(self) -> None:
        """Called once a step is launched, for the host's work that need not delay it."""

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Surrounds a step or its drafts, from their launch until they have ended."""
        with self.misses.serving() if self.misses else nullcontext():
            yield

    def decode(self, layer: int, x: Tensor, routing: Routing) -> Mixture:
        ops = self.lane.decode_ops
        mixture, routing = new_mixture(ops, x, routing), ops.experts.settled(routing)
        self._multiply(ops, layer, x, ops.experts.group(routing, self.layers[layer].count), mixture.rows)
        return mixture

    def _multiply(self, ops: Ops, layer: int, x: Tensor, groups: Groups, out: Tensor) -> None:
        stored = self.layers[layer]
        if layer not in self._tables:
            pieces = [piece for expert in range(stored.count) for piece in stored.pieces(expert)]
            maps = {extent: extent.read() for extent in {extent for extent, _ in pieces}}
            self._maps += maps.values()
            self._tables[layer] = torch.tensor([maps[extent].ctypes.data + at for extent, at in pieces]).view(-1, 3)
        ops.experts.multiply(x, groups, stored.layout, self._tables[layer], range(stored.count), out, self.terms[layer])


class StreamingShard(Shard):
    """A shard whose experts cross a link. Without a `pool` it has no cache, and serves only passes."""

    def __init__(self, lane: Lane, link: Link, pool: Pool | None, looks_up_on_card: bool) -> None:
        super().__init__(lane, list(link.store.layers))
        self.link = link
        self.pool = pool
        self.looks_up_on_card = looks_up_on_card
        self.migration: Migration | None = None
        self._ring = Ring(link, lane.step_ring)  # each pass has its own
        self._early: EarlyCopies | None = None
        self._addresses = np.zeros((len(self.layers), self.layers[0].count), np.int64)
        self._batches: dict[int, list[ExpertBatch]] = {}
        self._pass: list[LayerSlots] = []
        self._is_whole: list[bool] = []  # by layer: whether the pass found all its experts cached
        self._ahead = 0.0  # the part of a layer's copies that do not wait for its router
        # The host may be many layers ahead of the card, so each layer has a table for passes and one for steps.
        self._pinned_tables = HostBuffer.for_device(2 * self._addresses.nbytes * 4, lane.stream)

    def begin_pass(self, ring: Tensor, layers: int, experts: range, pairs: float) -> None:
        self.link.wait(self.lane.stream.record())
        is_roomy = len(ring) >= EARLY_BLOBS * max(each.layout.nbytes for each in self.layers)
        early_bytes = len(ring) // 512 * 256 * (pairs < SOME_AHEAD_PAIRS and is_roomy)
        self._ring = Ring(self.link, ring[early_bytes:])
        self._early = EarlyCopies(self.link, ring[:early_bytes]) if early_bytes else None
        self._addresses = np.zeros_like(self._addresses) if self.pool is None else self.pool.addresses.copy()
        self._is_whole = list(np.min(self._addresses[:, experts.start : experts.stop] != 0, axis=1, initial=True))
        self._pass = [
            LayerSlots(i, each.count, each.layout, experts, range(0)) for i, each in enumerate(self.layers[:layers])
        ]
        ahead = pairs / ALL_AHEAD_PAIRS * (1 + self.link.runs_ahead)  # waiting costs more where staging must follow
        self._ahead = min(1.0, ahead) if pairs >= SOME_AHEAD_PAIRS else 0.0
        self._send_ahead(0)

    def _send_ahead(self, first: int) -> None:
        """Start the copies from that layer on, up to the first that must wait for a router."""
        for layer in self._pass[first:]:
            addresses, owned = self._addresses[layer.layer], layer.owned
            if self._is_whole[layer.layer]:
                self._batches[layer.layer] = [ExpertBatch.at_hand(layer)]
                continue
            missing = owned.start + np.flatnonzero(addresses[owned.start : owned.stop] == 0)
            early = int(self._ahead * len(missing))
            span = range(owned.start, int(missing[early]) if early < len(missing) else owned.stop)
            every = np.ones(layer.experts, bool)
            self._batches[layer.layer] = self._ring.plan(replace(layer, owned=span), every, addresses) if early else []
            self._ring.feed()
            if span != owned:
                return

    def end_pass(self, recent: NDArray[np.int32] | None, tokens: int) -> None:
        self.lane.stream.wait(self.link.record())
        self._batches = {}
        if self.cpu_in_passes:
            self.cpu_in_passes.end_pass()
        if self.pool is not None:
            self.pool.cache.age(tokens)
            if recent is not None:
                with self.pool.cache.editing():
                    self.pool.cache.credit(recent)

    def _unplanned(self, layer: int) -> range:
        batches, owned = self._batches[layer], self._pass[layer].owned
        return range(batches[-1].span.stop if batches else owned.start, owned.stop)

    def waits_for_router(self, layer: int) -> bool:
        return bool(self._unplanned(layer))

    def send_routed(self, layer: int, chosen: NDArray[np.int32], x: Tensor | None) -> None:
        if not (rest := self._unplanned(layer)):
            return
        tokens, addresses = tokens_of(chosen, self.layers[layer].count), self._addresses[layer]
        missed, span = np.zeros(len(tokens), bool), slice(rest.start, rest.stop)
        missed[span] = (tokens[span] > 0) & (addresses[span] == 0)
        if self.cpu_in_passes and self.short and not self._ahead:
            missed &= ~self.cpu_in_passes.take(layer, chosen, self.short[0], tokens, missed)
            if x is not None:  # the link still has the predicted experts to carry
                self.cpu_in_passes.start(layer, x)
        self._batches[layer] += self._ring.plan(replace(self._pass[layer], owned=rest), missed, addresses)
        self._ring.feed()
        self._send_ahead(layer + 1)
        if self._early:
            self._early.observe(layer, tokens, int(missed.sum()))

    def wants_prediction(self, layer: int) -> bool:
        return self._early is not None and layer < len(self._pass) and not self._is_whole[layer]

    def send_predicted(self, layer: int, predicted: NDArray[np.int32]) -> None:
        assert self._early is not None
        self._early.send(self._pass[layer], tokens_of(predicted, self.layers[layer].count), self._addresses[layer])

    def batches_sent(self, layer: int) -> tuple[int, bool]:
        sent = len(list(takewhile(lambda batch: batch.arrived is not None, self._batches[layer])))
        return sent, sent == len(self._batches[layer]) and not self._unplanned(layer)

    def multiply(
        self, layer: int, x: Tensor, groups: Groups, out: Tensor, mark: Mark, batches: slice, release: bool
    ) -> None:
        ops, cpu, layout = self.lane.prefill_ops, self.cpu_in_passes, self.layers[layer].layout
        table = self._table(ops, 0, layer, self._addresses[layer])
        with cpu.beside(layer, x, out, mark) if cpu else nullcontext():
            if self._early:
                mark("wait for copies")
                self._early.await_on(self.lane.stream, layer)
            for batch in self._batches[layer][batches]:
                mark("wait for copies")
                with self._ring.reading(batch, self.lane.stream, release):
                    mark("experts")
                    ops.experts.multiply(x, groups, layout, table, batch.span, out, self.terms[layer])

    @property
    def is_resident(self) -> bool:
        return self.pool is not None and bool(self.pool.cache.is_resident.all())

    def multiply_cached(self, layer: int, x: Tensor, routing: Routing, short: Sequence[slice]) -> None:
        """A pass's experts for a layer, into the next mixture in scratch. It needs no host, so a graph can hold it."""
        ops, stored = self.lane.prefill_ops, self.layers[layer]
        out, groups = new_mixture(ops, x, routing).rows, replace(ops.experts.group(routing, stored.count), short=short)
        table = self._uploaded_table(ops, 0, layer)
        ops.experts.multiply(x, groups, stored.layout, table, range(stored.count), out, self.terms[layer])

    def publish_cached(self, layer: int) -> bool:
        """Tell `multiply_cached` where the layer's experts lie in this pass. False if any is not cached."""
        assert self.pool is not None
        if is_whole := bool(self.pool.addresses[layer].all()):
            self._write_table(0, layer, self.pool.addresses[layer])
        return is_whole

    def before_step(self) -> None:
        assert self.pool is not None
        self.pool.reclaim()
        self.pool.cache.age()
        if self.migration is not None:
            self.migration.before_step()

    def meanwhile(self) -> None:
        if self.migration is not None:
            self.migration.meanwhile()

    def decode(self, layer: int, x: Tensor, routing: Routing) -> Mixture:
        return (self._decode_on_card if self.looks_up_on_card else self._decode_by_host)(layer, x, routing)

    def _decode_on_card(self, layer: int, x: Tensor, routing: Routing) -> Mixture:
        ops = self.lane.decode_ops
        assert self.pool is not None and isinstance(ops.experts, DecodeExperts)
        cache, mixture = self.pool.cache, new_mixture(ops, x, routing)
        host = self.misses.mapped if self.misses else None
        with self.lane.meter.carrying("fetches", "in", cache.table.tallies[layer, 1], self.layers[layer].layout.nbytes):
            ops.experts.fetch_and_multiply(
                x, routing, cache.table, cache.layers[layer], mixture.rows, host, self.terms[layer]
            )
        return mixture

    def _decode_by_host(self, layer: int, x: Tensor, routing: Routing) -> Mixture:
        assert self.pool is not None
        routing = self.lane.decode_ops.experts.settled(routing)
        ops, cache, chosen = self.lane.decode_ops, self.pool.cache, routing.experts.cpu()
        own, mixture = cache.layers[layer], new_mixture(ops, x, routing)
        fetched = admit(cache.host, own, chosen)
        slots, addresses = cache.slots[own.base : own.base + own.experts], np.zeros(own.experts, np.int64)
        addresses[slots >= 0] = cache.addresses[slots[slots >= 0]]
        self.pool.fetch([(int(addresses[expert]), layer, expert) for expert in fetched])
        self.link.wait(self.lane.stream.record())
        ring = Ring(self.link, self.lane.step_ring)
        batches = ring.plan(own, np.isin(np.arange(own.experts), chosen.numpy()), addresses)
        ring.feed()
        groups, table = ops.experts.group(routing, own.experts), self._table(ops, 1, layer, addresses)
        for batch in batches:
            with ring.reading(batch, self.lane.stream, release=True):
                ops.experts.multiply(x, groups, own.layout, table, batch.span, mixture.rows, self.terms[layer])
        return mixture

    def _table(self, ops: Ops, use: int, layer: int, addresses: NDArray[np.int64]) -> Tensor:
        """The addresses of a layer's matrices, on the device.

        A peer may rewrite its pinned table while a kernel reads it, but only the rows of experts that it does not use.
        """
        self._write_table(use, layer, addresses)
        return self._uploaded_table(ops, use, layer)

    def _write_table(self, use: int, layer: int, addresses: NDArray[np.int64]) -> None:
        matrices = addresses[:, None] + self.layers[layer].layout.offsets
        self._pinned_tables.host.numpy().view(np.int64)[self._table_part(use, layer)] = matrices.ravel()

    def _uploaded_table(self, ops: Ops, use: int, layer: int) -> Tensor:
        table = ops.scratch.empty(self.layers[layer].count, 3, dtype=torch.int64)
        ops.dense.move(table, self._pinned_tables.mapped.view(torch.int64)[self._table_part(use, layer)].view(-1, 3))
        return table

    def _table_part(self, use: int, layer: int) -> slice:
        count = self.layers[layer].count
        start = (use * len(self.layers) + layer) * count * 4  # a multiple of 16 bytes
        return slice(start, start + 3 * count)
