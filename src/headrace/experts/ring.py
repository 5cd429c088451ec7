"""The ring, through which a copy stream feeds uncached experts to the kernels."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from headrace.device.streams import Event, Stream
from headrace.experts.link import Link
from headrace.kernels.operands import LayerSlots
from headrace.sizes import cdiv

MAX_BATCH_BYTES = 192 << 20  # larger batches save launches, but make the last one of a layer wait longer

_NOTHING = Future[Event]()
_NOTHING.set_result(Event())


@dataclass(eq=False)
class ExpertBatch:
    """The experts that one launch computes. Those not cached lie side by side in the ring."""

    layer: int
    span: range
    streamed: NDArray[np.int64]
    start: int
    end: int
    arrived: Future[Event] | None = None
    released: Event | None = None

    @classmethod
    def at_hand(cls, layer: LayerSlots) -> "ExpertBatch":
        return cls(layer.layer, layer.owned, np.zeros(0, np.int64), 0, 0, _NOTHING)


class Ring:
    """Batches are planned, copied, computed and released in one order."""

    def __init__(self, link: Link, memory: Tensor) -> None:
        self.link = link
        self.address = self._next = memory.data_ptr()
        self.nbytes = len(memory)
        self._unsent: deque[ExpertBatch] = deque()
        self._sent: deque[ExpertBatch] = deque()

    def plan(self, layer: LayerSlots, needed: NDArray[np.bool_], addresses: NDArray[np.int64]) -> list[ExpertBatch]:
        """Find room for each needed expert whose address is 0, and write its address there."""
        size, owned = layer.layout.nbytes, layer.owned
        missing = owned.start + np.flatnonzero((needed & (addresses == 0))[owned.start : owned.stop])
        if not len(missing):
            return [ExpertBatch.at_hand(layer)]
        assert size <= self.nbytes
        most = max(1, min(self.nbytes // 3, MAX_BATCH_BYTES) // size)
        parts, batches = np.array_split(missing, cdiv(len(missing), most)), []
        bounds = [owned.start, *(int(part[0]) for part in parts[1:]), owned.stop]
        for index, part in enumerate(parts):
            if self._next + len(part) * size > self.address + self.nbytes:
                self._next = self.address
            start, self._next = self._next, self._next + len(part) * size
            addresses[part] = np.arange(start, self._next, size)
            batches.append(ExpertBatch(layer.layer, range(*bounds[index : index + 2]), part, start, self._next))
        self._unsent += batches
        return batches

    def feed(self) -> None:
        """Start every copy whose room has been released."""
        while self._unsent:
            batch = self._unsent[0]
            overlaps = [i for i, old in enumerate(self._sent) if old.start < batch.end and batch.start < old.end]
            if overlaps:
                if (released := self._sent[overlaps[-1]].released) is None:
                    return
                self.link.wait(released)
                for _ in range(overlaps[-1] + 1):
                    self._sent.popleft()
            batch.arrived = self.link.send(batch.start, batch.layer, batch.streamed)
            self._sent.append(self._unsent.popleft())

    @contextmanager
    def reading(self, batch: ExpertBatch, stream: Stream, release: bool) -> Iterator[None]:
        """What is launched inside waits for the batch. With `release`, later batches then take its room."""
        assert batch.arrived is not None
        stream.wait(batch.arrived.result())
        yield
        if release:
            batch.released = stream.record()
            self.feed()
