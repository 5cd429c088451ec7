"""The KV cache: the sequences' pages. They take the top of the lane's pool as they grow, and give it back."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate, count

import numpy as np
import torch
from torch import Tensor

from headrace.device.memory import aligned
from headrace.device.streams import HostBuffer
from headrace.experts.pool import Pool
from headrace.kernels.operands import PAGE_TOKENS, Pages
from headrace.sizes import cdiv


def pages_for(tokens: int) -> int:
    return cdiv(tokens, PAGE_TOKENS)


class PageLayout:
    """A page of all layers has a far part, which may lie in host memory, and a near part, which may not.

    The pool is handed out in equal units. One holds a far part, or the near parts of several pages.
    """

    def __init__(self, pages: Sequence[Pages], resident_tokens: int | None) -> None:
        self.pages = pages
        self.resident_pages = None if resident_tokens is None else resident_tokens // PAGE_TOKENS
        self.is_far = [page.offloadable and resident_tokens is not None for page in pages]
        sizes = [
            [aligned(page.nbytes) * (far == side) for page, far in zip(pages, self.is_far, strict=True)]
            for side in (False, True)
        ]
        self.offsets = [[0, *accumulate(side)] for side in sizes]
        self.near_bytes, self.far_bytes = (side[-1] for side in self.offsets)
        self.unit_bytes = max(self.near_bytes, self.far_bytes, aligned(1))
        self.near_per_unit = self.unit_bytes // max(self.near_bytes, 1)

    def pool_bytes(self, tokens: int) -> int:
        pages = pages_for(tokens)
        far_units = min(pages, self.resident_pages or 0) if self.far_bytes else 0
        return (cdiv(pages, self.near_per_unit) + far_units) * self.unit_bytes

    def host_pages(self, tokens: int) -> int:
        return max(0, pages_for(tokens) - (self.resident_pages or 0)) if self.far_bytes else 0

    def staging_bytes(self, tokens: int) -> int:
        """What a pass needs to bring one layer's pages from the host."""
        largest = max((page.nbytes for page in self.pages), default=0)
        return aligned(self.host_pages(tokens) * aligned(largest))


@dataclass
class _Held:
    units: list[int] = field(default_factory=list)
    near: list[int] = field(default_factory=list)  # addresses, by page
    far: list[int] = field(default_factory=list)


class KVCache:
    def __init__(self, layout: PageLayout, pool: Pool, slots: int, length: int) -> None:
        self.layout, self.pool = layout, pool
        self._held = [_Held() for _ in range(slots)]
        self._slot_host_bytes = layout.host_pages(length) * layout.far_bytes
        self._host = HostBuffer.for_device(slots * self._slot_host_bytes, pool.stream)

    @property
    def nbytes(self) -> int:
        return len(self.pool.memory) - self.pool.ceiling

    @property
    def host_bytes(self) -> int:
        return len(self._host.bytes)

    def can_grow(self, slot: int, length: int) -> bool:
        """False only while a pass has borrowed the room."""
        more = self.layout.pool_bytes(length) - len(self._held[slot].units) * self.layout.unit_bytes
        return more <= 0 or self.pool.lowest_ceiling <= self.pool.ceiling - more

    def can_start_pages(self, count: int) -> bool:
        return self.pool.ceiling - self.pool.lowest_ceiling >= 2 * self.layout.unit_bytes * count

    def grow(self, slot: int, length: int) -> None:
        layout, held = self.layout, self._held[slot]
        first, end = len(held.near), pages_for(length)
        if end <= first:
            return
        taken = {unit for other in self._held for unit in other.units}
        free = (unit for unit in count() if unit not in taken)

        def new_unit() -> int:
            held.units.append(next(free))
            return self.pool.memory.data_ptr() + len(self.pool.memory) - (held.units[-1] + 1) * layout.unit_bytes

        for page in range(first, end):
            held.near.append(held.near[-1] + layout.near_bytes if page % layout.near_per_unit else new_unit())
            if layout.far_bytes:
                beyond = page - (layout.resident_pages or 0)
                on_host = self._host.mapped.data_ptr() + slot * self._slot_host_bytes + beyond * layout.far_bytes
                held.far.append(on_host if beyond >= 0 else new_unit())
        self._update_ceiling()
        for index, (pages, far) in enumerate(zip(layout.pages, layout.is_far, strict=True)):
            starts = np.array((held.far if far else held.near)[first:end], np.int64) + layout.offsets[far][index]
            self.pool.stream.copy(pages.table[slot, first:end].data_ptr(), starts.ctypes.data, starts.nbytes)

    def truncate(self, slot: int, length: int) -> None:
        """Free the pages that so many tokens do not need."""
        held, pages = self._held[slot], pages_for(length)
        if pages < len(held.near):
            del (
                held.units[self.layout.pool_bytes(length) // self.layout.unit_bytes :],
                held.near[pages:],
                held.far[pages:],
            )
            self._update_ceiling()

    def is_compact(self, slot: int) -> bool:
        """Whether the slot's pages are all that the cache holds, with no gaps among them."""
        return self.nbytes == len(self._held[slot].units) * self.layout.unit_bytes

    def _update_ceiling(self) -> None:
        units = max((max(held.units, default=-1) for held in self._held), default=-1) + 1
        self.pool.set_ceiling(len(self.pool.memory) - units * self.layout.unit_bytes)

    def extents(self, slot: int, page: int) -> list[tuple[int, int]]:
        """A page's (address, bytes), for the copy engine."""
        held, layout = self._held[slot], self.layout
        far = [(self._copyable(held.far[page]), layout.far_bytes)] if layout.far_bytes else []
        return [(held.near[page], layout.near_bytes)] * bool(layout.near_bytes) + far

    def _copyable(self, address: int) -> int:
        offset = address - self._host.mapped.data_ptr()
        return self._host.host.data_ptr() + offset if 0 <= offset < self.host_bytes else address

    @contextmanager
    def staged(self, pages: Sequence[Pages], slot: int, written: range, room: Tensor) -> Iterator[None]:
        """A prompt reads each key many times, so a layer's pages come from the host for it, and return after."""
        layout, stream = self.layout, self.pool.stream
        indices = [index for index in map(layout.pages.index, pages) if layout.is_far[index]]
        if not indices or not layout.host_pages(written.stop):
            yield
            return
        (index,), span = indices, range(layout.resident_pages or 0, pages_for(written.stop))
        table, size = layout.pages[index].table[slot, span.start : span.stop], layout.pages[index].nbytes
        homes = [self._held[slot].far[page] + layout.offsets[True][index] for page in span]
        places = [room.data_ptr() + aligned(size) * i for i in range(len(span))]
        table.copy_(torch.tensor(places))
        for page, home, place in zip(span, homes, places, strict=True):
            if page * PAGE_TOKENS < written.start:
                stream.copy(place, self._copyable(home), size)
        try:
            yield
        finally:
            for page, home, place in zip(span, homes, places, strict=True):
                if page >= written.start // PAGE_TOKENS:
                    stream.copy(self._copyable(home), place, size)
            table.copy_(torch.tensor(homes))
