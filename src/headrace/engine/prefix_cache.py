"""The prefix cache: snapshots of sequences, so that a further turn prefills only what is new.

A recurrent state cannot be rewound, so a snapshot serves only prompts that hold all its tokens. Snapshots share
their pages. The first to go is the one that is cheapest to rebuild, with older uses counting for less.

Tokens here are a sequence's `keys`, which tell one image from another.
"""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from headrace.engine.disk_cache import DiskCache, Entry
from headrace.engine.snapshots import Block, Snapshot, SnapshotStore
from headrace.formats.watch import FileWatch
from headrace.kernels.operands import PAGE_TOKENS
from headrace.layers.batch import Stateful
from headrace.request import MIN_SNAPSHOT_GAP
from headrace.runner.kv_cache import pages_for
from headrace.runner.runner import ModelRunner
from headrace.runner.sequence import SequenceState, SlotContents

MAX_SNAPSHOTS = 256  # every look-up compares tokens with all of them

log = logging.getLogger("headrace")


def shared_length(a: NDArray[np.int32], b: NDArray[np.int32]) -> int:
    differs = a[: len(b)] != b[: len(a)]
    return int(differs.argmax()) if differs.any() else len(differs)


class PrefixCache:
    def __init__(self, runner: ModelRunner, files: FileWatch, disk: DiskCache | None) -> None:
        self._runner, self._files, self._disk = runner, files, disk
        self.store = SnapshotStore(runner)
        self._snapshots: list[Snapshot] = []
        self._inflation = 0
        self._lookahead = max((pages.lookahead for block in runner.blocks for pages in block.pages), default=0)

    @property
    def nbytes(self) -> int:
        return (self.store.capacity - self.store.free_blocks) * self.store.block_bytes

    def restore(self, sequence: SequenceState, cuts: Sequence[int]) -> None:
        """Start the sequence from the longest snapshot that leaves a token to prefill, or else from nothing.

        What has stayed in its slot counts as a snapshot, and serves a conversation that has outgrown the RAM for them.
        A model without recurrent state could go on from any token. It goes on from one of the `cuts` if that is nearly
        as late, so that a prompt that is sent again ends in the same sub-chunk, and has the same bits.
        """
        runner, store, slot, tokens = self._runner, self.store, sequence.slot, sequence.keys[:-1]
        if not store.state_blocks and (late := [at for at in cuts if 0 < sequence.length - at < MIN_SNAPSHOT_GAP]):
            tokens = tokens[: max(late)]
        if self._disk is not None:
            self._load_longer(self._disk, tokens)
        (length, best), stayed = self._longest(tokens), runner.contents[slot]
        pages, in_slot = (
            dict(enumerate(best.pages[: pages_for(length)] if best else [])),
            self._usable_length(tokens, stayed),
        )
        missing = {page: block for page, block in pages.items() if stayed.saved_pages.get(page) is not block}
        if in_slot > length:
            length, best, pages, missing = in_slot, None, {}, {}
        saved = pages or stayed.saved_pages
        runner.contents[slot] = SlotContents(
            saved_pages={at: saved[at] for at in saved if at < self._final_pages(length)}
        )
        sequence.computed_tokens = length
        self._log(sequence, tokens, stayed)
        runner.truncate(slot, length)
        runner.grow(slot, length)
        if not length:
            runner.clear(slot)
        elif best is not None:
            best.worth = self._inflation + len(best.tokens)
            if missing or in_slot < length:
                store.copy_state(best.state, slot, runner.blocks, restore=True)
            for page, block in missing.items():
                store.copy_page(block, slot, page, restore=True)
            self._write_later(best)

    def _log(self, sequence: SequenceState, keys: NDArray[np.int32], stayed: SlotContents) -> None:
        if self.store.capacity:
            known, length = [stayed.tokens, *(old.tokens for old in self._snapshots)], sequence.computed_tokens
            matched = max(shared_length(keys, tokens) for tokens in known)
            why = "" if matched == length else f"; the text matches up to {matched}, where no snapshot was taken"
            log.info("Prefix cache: reusing %d of %d tokens%s.", length, sequence.length, why)

    def _final_pages(self, length: int) -> int:
        """How many pages no token after so many can change."""
        return max(0, length - self._lookahead) // PAGE_TOKENS

    def _usable_length(self, tokens: NDArray[np.int32], old: Snapshot | Entry | SlotContents) -> int:
        length = shared_length(tokens, old.tokens)
        return length if length == len(old.tokens) or not self.store.state_blocks else 0

    def _longest(self, tokens: NDArray[np.int32]) -> tuple[int, Snapshot | None]:
        matches = ((self._usable_length(tokens, old), old) for old in self._snapshots)
        return max(matches, key=lambda match: match[0], default=(0, None))

    def _load_longer(self, disk: DiskCache, tokens: NDArray[np.int32]) -> None:
        """Bring the best of the disk's entries into RAM, if it serves more of these tokens than any snapshot there."""
        matches = [(self._usable_length(tokens, entry), entry) for entry in disk.entries()]
        least, began = self._longest(tokens)[0], time.perf_counter()
        for length, entry in sorted(matches, key=lambda match: -match[0]):
            digests = entry.state + entry.pages[: pages_for(length)]
            if length <= least or len(digests) > self.store.capacity or not disk.has_blocks(digests):
                continue
            if (blocks := self._read(disk, digests)) is not None:
                count = len(entry.state)
                self._snapshots.append(Snapshot(entry.tokens[:length], blocks[:count], blocks[count:]))
                log.info("Disk cache: read %d tokens in %.2f s.", length, time.perf_counter() - began)
                return
            least = self._longest(tokens)[0]

    def _read(self, disk: DiskCache, digests: list[str]) -> list[Block] | None:
        """Blocks that RAM has already are shared."""
        disk.finish_writes()  # of the snapshots that are about to give way
        wanted = set(digests)
        held = {block.digest: block for old in self._snapshots for block in old.blocks if block.digest in wanted}
        missing = [digest for digest in dict.fromkeys(digests) if digest not in held]
        self.store.share(list(held.values()))
        blocks = None
        if (new := self._take(len(missing))) is not None:
            held.update(zip(missing, new, strict=True))
            self._runner.synchronize()  # the streams may still be copying what these blocks held
            if disk.read(missing, new):
                blocks = [held[digest] for digest in digests]
                self.store.share(blocks)
        self.store.drop(list(held.values()))
        return blocks

    def _write_later(self, snapshot: Snapshot) -> None:
        if self._disk is None:
            return
        copied = [(stage.stream, stage.stream.record()) for stage in self._runner.stages]

        def settle() -> None:
            for stream, event in copied:
                with stream.current():
                    event.synchronize()
            self._files.check()

        self._disk.write_later(snapshot, settle)

    def begin(self, tokens: NDArray[np.int32]) -> Snapshot | None:
        """Room for the state after these tokens, unless that is kept already or cannot fit. Then `end` it."""
        if self.store.state_blocks + pages_for(len(tokens)) > self.store.capacity:
            return None
        if any(np.array_equal(tokens, old.tokens) for old in self._snapshots):
            return None
        state = self._take(self.store.state_blocks)
        return None if state is None else Snapshot(tokens.copy(), state)

    def capture(self, snapshot: Snapshot, blocks: Sequence[Stateful], slot: int) -> None:
        """Copy the state of these blocks, which stands at the snapshot's end."""
        self.store.copy_state(snapshot.state, slot, blocks, restore=False)

    def end(self, snapshot: Snapshot, slot: int | None) -> None:
        """Add the slot's pages and keep the snapshot, or without a slot give it up."""
        matches = [(shared_length(snapshot.tokens, old.tokens), old.pages) for old in self._snapshots]
        length, pages = max(matches, key=lambda match: match[0], default=(0, []))
        shared = self._final_pages(length)
        snapshot.pages = pages[:shared]
        self.store.share(snapshot.pages)
        if slot is None or (own := self._take(pages_for(len(snapshot.tokens)) - shared)) is None:
            self.store.drop(snapshot.blocks)
            return
        for page, block in enumerate(own, shared):
            self.store.copy_page(block, slot, page, restore=False)
            self._runner.contents[slot].saved_pages[page] = block
        snapshot.pages += own
        snapshot.worth = self._inflation + len(snapshot.tokens)
        self._snapshots.append(snapshot)
        self._write_later(snapshot)

    def save(self, sequence: SequenceState) -> None:
        if (snapshot := self.begin(sequence.keys[: sequence.computed_tokens])) is not None:
            self.capture(snapshot, self._runner.blocks, sequence.slot)
            self.end(snapshot, sequence.slot)

    def adopt(self, snapshots: Sequence[Snapshot]) -> None:
        """Copy in a closed cache's snapshots, as many of the worthiest as fit."""
        chosen: set[Snapshot] = set()
        copies: dict[Block, Block] = {}
        for old in sorted(snapshots, key=lambda snapshot: -snapshot.worth):
            new = [block for block in dict.fromkeys(old.blocks) if block not in copies]
            if len(new) <= self.store.free_blocks:
                chosen.add(old)
                for block, copy in zip(new, self.store.take(len(new)), strict=True):
                    copy.data[:], copy.digest, copies[block] = block.data, block.digest, copy
        for old in (each for each in snapshots if each in chosen):
            state, pages = ([copies[block] for block in blocks] for blocks in (old.state, old.pages))
            self._snapshots.append(replace(old, state=state, pages=pages))
            self.store.share(state + pages)
        self.store.drop(list(copies.values()))

    def close(self) -> list[Snapshot]:
        """Finish the disk's writes. The snapshots stay valid, for `adopt`. No copy may be under way."""
        if self._disk is not None:
            self._disk.close()
        self.store.close()
        return [replace(old, worth=old.worth - self._inflation) for old in self._snapshots]

    def _take(self, count: int) -> list[Block] | None:
        while self._snapshots and (self.store.free_blocks < count or len(self._snapshots) >= MAX_SNAPSHOTS):
            victim = min(self._snapshots, key=lambda snapshot: snapshot.worth)
            self._inflation = victim.worth
            self._snapshots.remove(victim)
            self.store.drop(victim.blocks)
        return None if self.store.free_blocks < count else self.store.take(count)
