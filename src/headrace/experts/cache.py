"""The expert cache: slots in the arena, in one size for each blob layout, shared by the layers.

An expert's score is its count of uses, each weighing half as much after HALF_LIFE steps. It is kept while the expert
is out of the cache too. The lowest score goes first. A resident, whose home is the card, is never evicted:
its slot is reserved.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from headrace.device.memory import Stack
from headrace.kernels.operands import FREE, RESERVED, BlobLayout, LayerSlots, SlotTable
from headrace.sizes import cdiv

HALF_LIFE = 32
LONG_HALF_LIFE = 8192  # of the use counts, which decide an expert's tier and a new start's cache
GROWTH = 2 ** (1 / HALF_LIFE)
MAX_GAIN = 2.0**60  # then all scores are scaled down
SHARED_PART = 0.25  # of the slots, left to the requests that decode during a prompt pass

Copy = tuple[int, int, int]  # a slot's address, and the layer and the expert that it is to hold
Move = tuple[int, int, int]  # a resident's new and old address, and its size


def lowest(values: NDArray[np.floating], count: int) -> NDArray[np.int64]:
    """Their indices, the lowest first."""
    indices = np.argpartition(values, count - 1)[:count] if count else np.zeros(0, np.int64)
    return indices[np.argsort(values[indices])]


def allocate_slot_table(memory: Stack, layers: int, experts: int) -> SlotTable:
    """With room for a slot for every expert."""
    count = layers * experts
    return SlotTable(
        slots=memory.empty(count, dtype=torch.int32),
        owners=memory.empty(count, dtype=torch.int32),
        scores=memory.empty(count),
        gain=memory.empty(1),
        addresses=memory.empty(count, dtype=torch.int64),
        host_addresses=memory.empty(count, dtype=torch.int64),
        tallies=memory.empty(layers, 2, dtype=torch.int64),
    )


def lay_slots(
    layouts: Sequence[BlobLayout], experts: int, owned: range, nbytes: int
) -> tuple[list[LayerSlots], NDArray[np.int64], NDArray[np.int64]]:
    """Each layer's slots, and each slot's offset and size.

    The sizes are interleaved, so that any run of the memory serves all layers in proportion.
    """
    if not layouts:
        return [], np.zeros(0, np.int64), np.zeros(0, np.int64)
    counts = {size: layers * len(owned) for size, layers in Counter(layout.nbytes for layout in layouts).items()}
    sizes = np.repeat(list(counts), list(counts.values()))
    order = np.argsort(np.concatenate([(np.arange(n) + 0.5) / max(n, 1) for n in counts.values()]), kind="stable")
    offsets = np.empty_like(sizes)
    offsets[order] = np.cumsum(sizes[order]) - sizes[order]
    fits = offsets + sizes <= nbytes
    offsets, sizes = offsets[fits], sizes[fits]
    kept = [int((sizes == size).sum()) for size in counts]
    spans = {size: range(end - n, end) for size, n, end in zip(counts, kept, np.cumsum(kept), strict=True)}
    by_layer = [LayerSlots(index, experts, layout, owned, spans[layout.nbytes]) for index, layout in enumerate(layouts)]
    return by_layer, offsets, sizes


def slack_bytes(layouts: Sequence[BlobLayout]) -> int:
    """A run of slots this much longer than another has at least as many of each size."""
    counts = Counter(layout.nbytes for layout in layouts)
    return 3 * cdiv(sum(layout.nbytes for layout in layouts), min(counts.values(), default=1))


class ExpertCache:
    """A lane's cached experts. Kernels change `table` in decode. The host changes its own copy, inside `editing`.

    Where the host runs decode's look-ups too, the two are one.
    """

    def __init__(
        self, table: SlotTable, layouts: Sequence[BlobLayout], owned: range, address: int, nbytes: int
    ) -> None:
        self.table = self.host = table
        if table.slots.device.type != "cpu":
            self.host = SlotTable(*(torch.empty_like(getattr(table, f.name), device="cpu") for f in fields(table)))
        self.layers, offsets, self.sizes = lay_slots(layouts, len(table.slots) // max(1, len(layouts)), owned, nbytes)
        self.addresses = address + offsets
        self.slots, self.scores = self.host.slots.numpy(), self.host.scores.numpy()
        self.owners = self.host.owners.numpy()[: len(offsets)]
        self.is_resident = np.zeros(len(self.slots), bool)
        self.uses = np.zeros(len(self.slots), np.float32)
        self.gain, self._uncounted = 1.0, 0
        self._held = np.zeros(0, np.int64), np.zeros(0, np.int32)
        self.slots[:], self.owners[:], self.scores[:] = FREE, FREE, 0
        self.host.addresses.numpy()[: len(offsets)] = self.addresses
        self.host.gain.fill_(self.gain)
        self.host.tallies.zero_()
        self._copy(self.table, self.host, [field.name for field in fields(table)])

    @staticmethod
    def _copy(
        to: SlotTable, source: SlotTable, names: Sequence[str] = ("slots", "owners", "scores", "tallies")
    ) -> None:
        if to is not source:
            for name in names:
                getattr(to, name).copy_(getattr(source, name))

    def refresh(self) -> None:
        self._copy(self.host, self.table)

    @contextmanager
    def editing(self) -> Iterator[None]:
        self.refresh()
        try:
            yield
        finally:
            self._copy(self.table, self.host)

    def age(self, steps: int = 1) -> None:
        self._uncounted += min(steps, 4 * HALF_LIFE)
        self.gain *= GROWTH ** min(steps, 30 * HALF_LIFE)
        if self.gain > MAX_GAIN:
            self.table.scores.mul_(1 / self.gain)
            self.gain = 1.0
        self.table.gain.fill_(self.gain)

    def count_uses(self) -> None:
        """Take the host's scores as a sample of the steps since the last call."""
        steps, self._uncounted = self._uncounted, 0
        self.uses *= 0.5 ** (steps / LONG_HALF_LIFE)
        self.uses += self.scores * (min(steps, 4 * HALF_LIFE) / HALF_LIFE / self.gain)

    def start_from(self, uses: NDArray[np.float32]) -> None:
        """The scores get their order, but stay below any new use."""
        self.uses[:], self._uncounted = uses, 0
        self.scores[:] = uses * (0.01 * self.gain / max(1.0, uses.max()))

    def keep(self, experts: NDArray[np.int64]) -> None:
        """Make residents of cached experts."""
        self.is_resident[experts], self.owners[self.slots[experts]] = True, RESERVED

    def let_go(self, experts: NDArray[np.int64]) -> None:
        self.is_resident[experts], self.owners[self.slots[experts]] = False, experts

    def evict_all(self) -> None:
        self._evict(np.flatnonzero(self.owners >= 0))

    def _evict(self, slots: NDArray[np.int64]) -> None:
        evicted = self.owners[slots]
        self.slots[evicted[evicted >= 0]], self.owners[slots] = FREE, FREE

    def confine(self, low: int, high: int) -> list[Move]:
        """Give up the slots that reach outside these addresses, and take back those inside.

        Residents move inside. One that finds no slot is left to its file.
        """
        outside = (self.addresses < low) | (self.addresses + self.sizes > high)
        held, _ = self._held
        assert not outside[held].any(), "a pass relies on these slots"
        self._evict(np.flatnonzero(outside | (self.owners == RESERVED)))
        self.owners[outside] = self.owners[held] = self.owners[self.slots[self.is_resident]] = RESERVED
        moves = self.move_residents(outside)
        homeless = self._residents_in(outside, np.arange(len(self.slots)))
        self.is_resident[homeless], self.slots[homeless] = False, FREE
        self.owners[outside] = RESERVED
        return moves

    def move_residents(self, unwanted: NDArray[np.bool_]) -> list[Move]:
        """From these slots to those of the worst other experts, for as many as there are."""
        moves: list[Move] = []
        for span, experts in self.by_size.items():
            if len(movers := self._residents_in(unwanted, experts)):
                slots = span.start + np.flatnonzero(((self.owners != RESERVED) & ~unwanted)[span.start : span.stop])
                count = min(len(movers), len(slots))
                movers, new = movers[lowest(-self.scores[movers], count)], slots[lowest(self._worth(slots), count)]
                old = self.slots[movers]
                self._evict(new)
                self.owners[old], self.owners[new], self.slots[movers] = FREE, RESERVED, new
                moves += np.stack([self.addresses[new], self.addresses[old], self.sizes[new]], axis=1).tolist()
        return moves

    def _residents_in(self, slots: NDArray[np.bool_], among: NDArray[np.int64]) -> NDArray[np.int64]:
        residents = among[self.is_resident[among]]
        return residents[slots[self.slots[residents]]]

    def _worth(self, slots: NDArray[np.int64]) -> NDArray[np.float32]:
        return np.where(self.owners[slots] == FREE, -1, self.scores[self.owners[slots]])

    def snapshot(self, shared: bool) -> NDArray[np.int64]:
        """[layers, experts]: the addresses that a pass may rely on, else 0.

        If the cache is `shared` with decode steps, those are held against eviction until `release`.
        """
        used = np.flatnonzero(self.owners >= 0)
        if shared and (self.slots >= 0).sum() < sum(len(layer.owned) for layer in self.layers):
            used = used[np.argsort(self.addresses[used])[: int((1 - SHARED_PART) * len(used))]]
        addresses = np.zeros(len(self.slots), np.int64)
        addresses[self.owners[used]] = self.addresses[used]
        addresses[self.is_resident] = self.addresses[self.slots[self.is_resident]]
        if shared:
            self._held = used, self.owners[used]
            self.owners[used] = RESERVED
        return addresses.reshape(len(self.layers), -1 if self.layers else 0)

    def release(self) -> None:
        held, experts = self._held
        self.owners[held] = experts
        self._held = held[:0], experts[:0]

    def credit(self, chosen: NDArray[np.integer]) -> None:
        """Count the uses by a prompt's last tokens, [layers, tokens, K], as if they had just been decoded."""
        layers, tokens, _ = chosen.shape
        experts = chosen + np.array([layer.base for layer in self.layers[:layers]])[:, None, None]
        weights = np.broadcast_to(self.gain * GROWTH ** np.arange(1.0 - tokens, 1)[:, None], chosen.shape)
        self.scores += np.bincount(experts.ravel(), weights.ravel(), len(self.scores)).astype(np.float32)

    def fill(self, among: NDArray[np.int64] | None = None) -> list[Copy]:
        """Give the free slots to the best experts outside. Returns the copies to make."""
        copies: list[Copy] = []
        for span in self.by_size:
            free = span.start + np.flatnonzero(self.owners[span.start : span.stop] == FREE)
            if len(free):
                experts = self._outside(span) if among is None else np.intersect1d(self._outside(span), among)
                experts = experts[np.argsort(-self.scores[experts], kind="stable")[: len(free)]]
                free = free[: len(experts)]
                self.owners[free], self.slots[experts] = experts, free
                layers, indices = divmod(experts, self.layers[0].experts)
                copies += zip(self.addresses[free].tolist(), layers.tolist(), indices.tolist(), strict=True)
        return copies

    def _outside(self, span: range) -> NDArray[np.int64]:
        """The uncached experts that fit these slots."""
        return self.by_size[span][self.slots[self.by_size[span]] == FREE]

    @cached_property
    def by_size(self) -> dict[range, NDArray[np.int64]]:
        """The slots of each size, with its experts. The layers take turns, so each keeps long runs to stream."""
        bases = {
            span: [layer.base for layer in self.layers if layer.slots == span]
            for span in dict.fromkeys(layer.slots for layer in self.layers)
        }
        owned = np.array(self.layers[0].owned if self.layers else (), np.int64)[:, None]
        return {span: (owned + np.array(layers)).ravel() for span, layers in bases.items()}

    @property
    def held_end(self) -> int:
        """The end of the last slot that a pass may rely on."""
        slots = np.append(self._held[0], self.slots[self.is_resident])
        return int((self.addresses[slots] + self.sizes[slots]).max(initial=0))

    @property
    def resident_bytes(self) -> int:
        return int(self.sizes[self.slots[self.is_resident]].sum())

    @property
    def nbytes(self) -> int:
        return int(self.sizes[self.owners != RESERVED].sum() + self.sizes[self._held[0]].sum()) + self.resident_bytes
