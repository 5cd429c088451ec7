"""Where snapshots' bytes lie: in equal blocks of host RAM. A state is laid out by layer, whatever card has it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, permutations

import numpy as np
from numpy.typing import NDArray

from headrace.device.streams import HostBuffer
from headrace.layers.batch import Stateful
from headrace.runner.runner import Extent, ModelRunner
from headrace.sizes import cdiv
from headrace.system import discard_pages


@dataclass(eq=False)
class Block:
    """A page of all layers, or part of a recurrent state. Once it has no users, its memory may be another block's."""

    data: NDArray[np.uint8]
    users: int = 1
    digest: str | None = None  # of `data`, once the disk cache has seen it


@dataclass(eq=False)
class Snapshot:
    tokens: NDArray[np.int32]
    state: list[Block]
    pages: list[Block] = field(default_factory=list)
    worth: int = 0

    @property
    def blocks(self) -> list[Block]:
        return self.state + self.pages


@dataclass
class KeptSnapshots:
    """A closed engine's prefix cache, in unpinned RAM. The next engine empties it, and uses what it can."""

    fingerprint: str | None = None
    snapshots: list[Snapshot] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return sum(block.data.nbytes for block in {block for each in self.snapshots for block in each.blocks})


class SnapshotStore:
    """All copies go through the compute streams, which order a block's reuse after its last read."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        layouts = [stage.pages for stage in runner.plan.stages]
        self.block_bytes = max(sum(layout.near_bytes + layout.far_bytes for layout in layouts), 1 << 16)
        self.capacity = runner.plan.host.prefix_cache_bytes // self.block_bytes
        self._memory = HostBuffer(self.capacity * self.block_bytes, huge_pages=runner.stream.cuda is not None)
        self._memory.pin(runner.stream)  # where the driver refuses, the copies are only slower
        whole = np.frombuffer(self._memory.bytes, np.uint8, self.capacity * self.block_bytes)
        self._free = list(whole.reshape(self.capacity, self.block_bytes))[::-1]
        sizes = [sum(size for _, _, size in runner.state_extents(0, each)) for each in runner.blocks]
        *offsets, state_bytes = [0, *accumulate(sizes)]
        self._offsets = dict(zip(map(id, runner.blocks), offsets, strict=True))
        self.state_blocks = cdiv(state_bytes, self.block_bytes)

    @property
    def free_blocks(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[Block]:
        for stage, other in permutations(self._runner.stages, 2):
            stage.stream.wait(other.stream.record())
        return [Block(self._free.pop()) for _ in range(count)]

    def share(self, blocks: Sequence[Block]) -> None:
        for block in blocks:
            block.users += 1

    def drop(self, blocks: Sequence[Block]) -> None:
        for block in blocks:
            block.users -= 1
            if not block.users:
                self._free.append(block.data)

    def close(self) -> None:
        """The blocks in use stay valid, and only they still take RAM. No copy may be under way."""
        self._memory.unpin()
        for data in self._free:
            discard_pages(data.ctypes.data, data.nbytes)

    def copy_page(self, block: Block, slot: int, page: int, restore: bool) -> None:
        self._copy([block], 0, self._runner.page_extents(slot, page), restore)

    def copy_state(self, blocks: list[Block], slot: int, layers: Sequence[Stateful], restore: bool) -> None:
        for layer in layers:
            self._copy(blocks, self._offsets[id(layer)], self._runner.state_extents(slot, layer), restore)

    def _copy(self, blocks: list[Block], at: int, extents: Iterator[Extent], restore: bool) -> None:
        """The extents lie one after another, from byte `at` of the blocks."""
        for stream, live, left in extents:
            while left:
                index, offset = divmod(at, self.block_bytes)
                nbytes = min(left, self.block_bytes - offset)
                stored = blocks[index].data.ctypes.data + offset
                stream.copy(*((live, stored) if restore else (stored, live)), nbytes)
                at, live, left = at + nbytes, live + nbytes, left - nbytes
