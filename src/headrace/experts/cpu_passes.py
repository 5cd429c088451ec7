"""The CPU's part in a short pass: it computes missed experts with few tokens, while the link brings the others."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.device.memory import Heap, Stack
from headrace.device.streams import CPU, Event, HostBuffer, Stream
from headrace.device.timeline import Mark
from headrace.experts.lane import Lane, tokens_of
from headrace.experts.store import HostStore
from headrace.kernels.dense.reference import Dense, Rounding
from headrace.kernels.experts.cpu import NativeExperts
from headrace.kernels.library import Library
from headrace.kernels.operands import FEW_TOKENS, SHORT_TOKENS, Groups, Routing

COST_STEP = 1.12  # by which each layer corrects the CPU's cost
MOST_COST = 8.0  # so that a CPU that was busy is soon tried again


def _place(memory: Stack, choices: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """The inputs, the results, and each pair's expert."""
    return (
        memory.empty(SHORT_TOKENS, width, dtype=torch.float16),
        memory.empty(SHORT_TOKENS, choices, width, dtype=torch.float16),
        memory.empty(SHORT_TOKENS, choices, dtype=torch.int32),
    )


def pass_buffer_bytes(choices: int, width: int) -> int:
    _place(memory := Stack.measuring(), choices, width)
    return memory.used


class PassSplit:
    """How many of a layer's missed experts the CPU takes: a fixed `part`, or as many as end together with the card.

    No speed is assumed. After each layer, the side that ended last gets a little less.
    """

    def __init__(self, part: float | None) -> None:
        self._part = part
        self.cpu_cost = 1.0  # of an expert with one token, in fetches
        self._could_take_more = False

    def count(self, tokens: NDArray[np.integer], missed: int) -> int:
        """`tokens` are those of each expert that the CPU could take, the fewest first."""
        if self._part is not None:
            return min(len(tokens), int(np.ceil(self._part * missed)))
        work = np.cumsum(0.75 * -(-tokens // 4) + 0.25 * tokens)  # a row is decoded once for four tokens
        count = int(np.count_nonzero(self.cpu_cost * work <= missed - np.arange(len(tokens))))
        self._could_take_more = count < len(tokens)
        return count

    def observe(self, cpu_was_last: bool) -> None:
        if cpu_was_last:
            self.cpu_cost = min(self.cpu_cost * COST_STEP, MOST_COST)
        elif self._could_take_more:
            self.cpu_cost /= COST_STEP


@dataclass
class _Job:
    """The CPU's work on one layer. `call` points into `operands`."""

    call: ctypes.Structure
    operands: tuple[Groups, Tensor]
    ended: Event
    card_ended: Event | None = None


class CpuInPasses:
    """For one shard. Its results have the bits that the card would give.

    It works in the order of a `stream` of its own, so that Python launches the next layer meanwhile.
    """

    def __init__(
        self,
        lane: Lane,
        stream: Stream,
        store: HostStore,
        choices: int,
        part: float | None,
        library: Library,
        threads: int,
    ) -> None:
        self._stream = stream
        self._job: _Job | None = None
        self._lane, self._store, self._library, self.split = lane, store, library, PassSplit(part)
        layouts = [layer.layout for layer in store.layers]
        self._memory = HostBuffer.for_device(pass_buffer_bytes(choices, layouts[0].width), lane.stream)
        self._host, self._mapped = (
            _place(Stack(side), choices, layouts[0].width) for side in (self._memory.host, self._memory.mapped)
        )
        self._experts = NativeExperts(library, threads, Heap(CPU), Dense(Rounding.NONE))
        self._workspace = torch.empty(max(map(self._experts.workspace_bytes, layouts)), dtype=torch.uint8)
        self._taken: tuple[slice, NDArray[np.int32]] | None = None  # rows, and their pairs' experts or else the count
        self.computed = 0  # experts so far

    def take(
        self, layer: int, chosen: NDArray[np.int32], rows: slice, tokens: NDArray[np.int64], missed: NDArray[np.bool_]
    ) -> NDArray[np.bool_]:
        """Choose among the `missed` experts whose `tokens` are few, and all in these `rows`, a short sub-chunk."""
        chosen, taken = chosen[rows], np.zeros_like(missed)
        self._await_job()
        is_few = (tokens <= FEW_TOKENS) & (tokens == tokens_of(chosen, len(tokens)))
        offered = np.flatnonzero(missed & is_few & (self._homes(layer) != 0))
        offered = offered[np.argsort(tokens[offered], kind="stable")]
        taken[offered[: self.split.count(tokens[offered], int(missed.sum()))]] = True
        self._taken = (rows, np.where(taken[chosen], chosen, len(taken))) if taken.any() else None
        self.computed += int(taken.sum())
        return taken

    def end_pass(self) -> None:
        """After it, experts may change their homes. A pass that fails may have left a choice behind."""
        self._taken = None
        self._await_job()

    def _await_job(self) -> None:
        if (job := self._job) is not None:
            job.ended.synchronize()
            if job.card_ended is not None:
                job.card_ended.synchronize()
                self.split.observe(cpu_was_last=job.ended.seconds_since(job.card_ended) > 0)
            self._job = None

    def start(self, layer: int, x: Tensor) -> None:
        """The taken experts, unless they are under way. The lane's stream must be current, and have `x`."""
        if self._taken is not None and self._job is None:
            rows, given = self._taken
            self._lane.prefill_ops.dense.move(self._mapped[0][: len(given)], x[rows])
            self._stream.wait(self._lane.stream.record())
            self._job = self._queued(layer, given)

    @contextmanager
    def beside(self, layer: int, x: Tensor, out: Tensor, mark: Mark) -> Iterator[None]:
        """Surrounds the launch of the card's own experts, and then writes the taken ones' rows into `out`."""
        self.start(layer, x)
        if self._taken is None or (job := self._job) is None:
            yield
            return
        (rows, given), self._taken = self._taken, None
        lane, ops, count = self._lane, self._lane.prefill_ops, self._store.count
        yield
        results, experts = (each[: len(given)] for each in self._mapped[1:])
        job.card_ended = lane.stream.record(timed=True)
        mark("wait for the CPU")
        lane.stream.wait(job.ended)
        pairs = np.count_nonzero(given < count)
        with ops.scratch.scope(), lane.meter.carrying("rows", "in", int(pairs), results[0, 0].nbytes, late=True):
            ops.dense.move(on_card := ops.scratch.empty(*given.shape, dtype=torch.int32), experts)
            lane.transfer.pick(results, on_card, range(count), out[rows])

    def _homes(self, layer: int) -> NDArray[np.int64]:
        return self._store.addresses.reshape(-1, self._store.count)[layer]

    def _queued(self, layer: int, given: NDArray[np.int32]) -> _Job:
        (inputs, results, experts), stored = self._host, self._store.layers[layer]
        experts.numpy()[: len(given)] = given
        groups = self._experts.group(Routing(experts[: len(given)], experts[: len(given)]), stored.count + 1)
        table = torch.from_numpy(self._homes(layer)[:, None] + stored.layout.offsets)
        call = self._experts.argument(
            inputs, groups, stored.layout, table, range(stored.count), results, self._workspace, stored.host_terms
        )
        self._stream.call(self._library.cdll.multiply_integers, call)
        return _Job(call, (groups, table), self._stream.record(timed=True))
