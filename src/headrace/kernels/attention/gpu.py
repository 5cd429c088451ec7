"""Attention on the card: prepare and store the rows, let the indexer choose blocks, attend."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import e, log2
from typing import ClassVar

import torch
from torch import Tensor
from triton import next_power_of_2

from headrace.device.compiler import CudaKernel
from headrace.device.launcher import Launcher
from headrace.device.memory import Stack, aligned
from headrace.errors import HeadraceError
from headrace.kernels.attention.flash import MOST_SPLITS, WAVES, attend_tiles, join_tiles
from headrace.kernels.attention.reference import Attention, Heads, Indexer
from headrace.kernels.operands import PAGE_TOKENS, Pages, Rows
from headrace.sizes import cdiv

PREPARE_HEADS = CudaKernel("attention/prepare.cu", "prepare_heads")
SCORE_BLOCKS = CudaKernel("attention/select.cu", "score_blocks")
CHOOSE_BLOCKS = CudaKernel("attention/select.cu", "choose_blocks")
ATTEND_ROW = CudaKernel("attention/gather.cu", "attend_row")
JOIN_SPLITS = CudaKernel("attention/gather.cu", "join_splits")
ATTEND_WIDE = CudaKernel("attention/wide.cu", "attend_wide")
JOIN_WIDE = CudaKernel("attention/wide.cu", "join_wide")
COPY_WINDOW = CudaKernel("attention/window.cu", "copy_window")

MAX_WIDTH = 256  # of a head whose sums fit in a warp's registers
MAX_WIDE_WIDTH = 576  # of one whose sums fit in four warps'
WIDE_QUERIES = 48  # that a block of attend_wide has the registers for
TILE = 16  # keys, and heads, that a warp of attend_row takes at a time
MAX_SPLITS = 64  # of a decode row's keys
JOINED = 16  # rows and heads that a program of join_tiles takes
SLAB_SCORES = 1 << 25  # held at a time


@dataclass(frozen=True)
class PreparedRows:
    """Prepared rows, as the kernels that attend take them."""

    slots: Tensor
    positions: Tensor
    projected: Tensor
    queries: Tensor  # float16 [T, heads * width]
    split_queries: Tensor  # the indexer's, as `SplitQueries` in attention.cuh lays them out
    chosen: Tensor  # int32 [T, budget + 1]
    out: Tensor

    def __len__(self) -> int:
        return self.slots.shape[0]

    def __getitem__(self, rows: slice) -> "PreparedRows":
        return PreparedRows(*(tensor[rows] for tensor in vars(self).values()))


class CardAttention(Attention):
    """The steps that prompts and decode share."""

    scored_together: ClassVar[int]  # rows for which a warp keeps its pooled keys
    choosing_threads: ClassVar[int]  # for one row
    gathering_warps: ClassVar[int]  # for one row, where shared memory allows

    def __init__(self, launcher: Launcher, scratch: Stack) -> None:
        self.launcher = launcher
        self.scratch = scratch

    def store(self, heads: Heads, rows: Rows, keys_values: Tensor, raw_keys: Tensor | None) -> None:
        with self.scratch.scope(), self._with_room(heads, rows) as roomy:
            self._prepare(roomy, rows, keys_values, raw_keys)

    def attend(self, heads: Heads, rows: Rows, projected: Tensor, indexed: Tensor | None) -> Tensor:
        count, indexer, empty = len(rows), heads.indexer, self.scratch.empty
        out = empty(count, heads.count * heads.layout.value_width, dtype=torch.float16)
        with self.scratch.scope(), self._with_room(heads, rows) as heads:
            split_halves = cdiv(indexer.heads, 4) * cdiv(indexer.width, 32) * 256 if indexer else 0
            queries = empty(count, heads.count * heads.layout.width, dtype=out.dtype)
            split_queries = empty(count, split_halves, dtype=out.dtype)
            chosen = empty(count, indexer.budget + 1 if indexer else 0, dtype=torch.int32)
            prepared = PreparedRows(rows.slots, rows.positions, projected, queries, split_queries, chosen, out)
            raw_keys = indexed[:, -indexer.width :] if indexer and indexed is not None else None
            self._prepare(heads, rows, projected[:, heads.query_columns :], raw_keys, prepared, indexed)
            self._attend(heads, rows, prepared)
        return out

    def _attend(self, heads: Heads, rows: Rows, prepared: PreparedRows) -> None:
        raise NotImplementedError

    @contextmanager
    def _with_room(self, heads: Heads, rows: Rows) -> Iterator[Heads]:
        """The heads, with pages that can take all these rows at once."""
        _check(heads)
        if heads.window is None or rows.span is None:
            yield heads
            return
        layout, table, own = heads.layout, heads.pages.table, heads.window.ring.shape[1]
        longer = self.scratch.empty(own + cdiv(len(rows), PAGE_TOKENS), layout.nbytes, dtype=torch.uint8)
        longer_table = self.scratch.empty(table.shape[1], dtype=torch.int64)

        def copy(back: bool) -> None:
            self.launcher.cuda(
                COPY_WINDOW, (own * PAGE_TOKENS * layout.heads // 8,), 256,
                table, table.shape[1], longer, longer_table, *longer.shape, rows.slots, rows.positions, len(rows),
                int(back), KV_HEADS=layout.heads, WIDTH=layout.width, INT8=layout.dtype == torch.int8,
            )  # fmt: skip

        copy(back=False)
        yield replace(heads, pages=Pages(longer_table.expand_as(table), layout.nbytes, offloadable=False))
        copy(back=True)

    def _prepare(
        self,
        heads: Heads,
        rows: Rows,
        keys_values: Tensor,
        raw_keys: Tensor | None,
        prepared: PreparedRows | None = None,
        indexed: Tensor | None = None,
    ) -> None:
        indexer, table = heads.indexer, heads.pages.table
        jobs = heads.layout.parts * heads.layout.heads + bool(indexer)
        if prepared is not None:
            jobs += heads.count + (indexer.heads if indexer else 0)
        assert not indexer or indexer.pages.table.stride(0) == table.stride(0)
        self.launcher.cuda(
            PREPARE_HEADS, (len(rows), cdiv(jobs, 4)), 128,
            *((prepared.out, prepared.queries, prepared.split_queries, prepared.projected) if prepared else [None] * 4),
            keys_values, keys_values.stride(0), indexed, raw_keys, 0 if raw_keys is None else raw_keys.stride(0),
            rows.slots, rows.positions, table, indexer.pages.table if indexer else None, table.stride(0),
            *((indexer.tail, indexer.tail.shape[1]) if indexer else (None, 0)), int(rows.span is not None), jobs,
            heads.frequencies, heads.query_norm, heads.key_norm,
            *((indexer.query_norm, indexer.key_norm) if indexer else (None, None)), heads.epsilon,
            *((heads.axes.lags, heads.axes.rows, heads.axes.columns) if heads.axes else (None, 0, 0)),
            **_shape(heads), GATED=heads.gated, LATENT=heads.layout.latent, NORMS_VALUES=heads.norms_values,
            PAIRS=heads.frequencies.shape[0], ADJACENT=heads.adjacent_pairs,
            INDEX_HEADS=indexer.heads if indexer else 0, INDEX_WIDTH=indexer.width if indexer else 0,
            RATIO=indexer.ratio if indexer else 0,
        )  # fmt: skip

    def _choose(self, indexer: Indexer, prepared: PreparedRows, end: int, masks: Tensor | None = None) -> None:
        """No row lies at or past the position `end`."""
        stride, table = aligned(end // indexer.ratio + 1, 128), indexer.pages.table
        scores = self.scratch.empty(min(len(prepared) * stride, max(SLAB_SCORES, stride)))
        slab = scores.shape[0] // stride
        for first in range(0, len(prepared), slab):
            some = prepared if slab >= len(prepared) else prepared[first : first + slab]
            self.launcher.cuda(
                SCORE_BLOCKS, (stride // 128, cdiv(len(some), self.scored_together)), 128,
                scores, stride, some.split_queries, some.slots, some.positions, table, table.stride(0), len(some),
                self.scored_together, indexer.budget, HEADS=indexer.heads, WIDTH=indexer.width, RATIO=indexer.ratio,
            )  # fmt: skip
            self.launcher.cuda(
                CHOOSE_BLOCKS, (len(some),), self.choosing_threads,
                some.chosen, *((None, 0) if masks is None else (masks[first:], masks.shape[1])), scores, stride,
                some.positions, indexer.budget, shared=stride // 4,
                RATIO=indexer.ratio, THREADS=self.choosing_threads,
            )  # fmt: skip

    def _warps(self, heads: Heads) -> int:
        return min(self.gathering_warps, ((self.launcher.card.shared_bytes - 1024) // _tile_bytes(heads) - 1) // 2)

    def _gather(
        self, heads: Heads, prepared: PreparedRows, first: int, parts: Tensor | None = None, logs: Tensor | None = None
    ) -> None:
        """For the rows from the position `first` on."""
        indexer, table, warps = heads.indexer, heads.pages.table, self._warps(heads)
        self.launcher.cuda(
            ATTEND_ROW, (len(prepared), _head_groups(heads), 1 if logs is None else logs.shape[1]), 32 * warps,
            prepared.out, parts, logs, prepared.queries, prepared.projected, prepared.projected.stride(0),
            prepared.slots, prepared.positions, first, table, table.stride(0), prepared.chosen,
            indexer.budget if indexer else 0, heads.sinks, heads.scale * log2(e),
            shared=(1 + 2 * warps) * _tile_bytes(heads), **_shape(heads), GATED=heads.gated,
            RATIO=indexer.ratio if indexer else 0, WINDOW=_window(heads), WARPS=warps, SPLIT=logs is not None,
        )  # fmt: skip

    def _attend_wide(
        self, heads: Heads, prepared: PreparedRows, blocks: int, places: int, queries: int, parts: Tensor, logs: Tensor
    ) -> None:
        layout, table = heads.layout, heads.pages.table
        sizes = {
            (keys, buffers): keys * (16 * queries + 2 * buffers * (layout.parts * layout.width + 8))
            for keys, buffers in ((32, 2), (16, 2), (16, 1))
        }
        keys, buffers = next(tile for tile, nbytes in sizes.items() if nbytes <= self.launcher.card.shared_bytes)
        self.launcher.cuda(
            ATTEND_WIDE, (blocks,), 8 * queries,
            prepared.out, parts, logs, prepared.queries, prepared.slots, prepared.positions, len(prepared), places,
            table, table.stride(0), heads.scale * log2(e), shared=sizes[keys, buffers], **_shape(heads),
            LATENT=layout.latent, QUERIES=queries, KEYS=keys, BUFFERS=buffers,
            PROMPT=isinstance(self, PrefillAttention),
        )  # fmt: skip


@dataclass(frozen=True)
class Tiling:
    queries: int
    keys: int
    warps: int
    stages: int
    together: int = 1  # programs that a processor holds at once


class PrefillAttention(CardAttention):
    """Early rows go through all the keys before them in tiles, and later ones gather their own.

    Only the card reads the slot and the positions, so a graph can be replayed for any. The host takes the span's end
    as a bound on them. Rows that repeat the position before them are padding: they store nothing, and give zeros.
    """

    scored_together = 32
    choosing_threads = 256
    gathering_warps = 2

    def _attend(self, heads: Heads, rows: Rows, prepared: PreparedRows) -> None:
        assert rows.span
        if _is_wide(heads):
            self._attend_wide_tiles(heads, prepared)
            return
        indexer, end, tiling = heads.indexer, rows.span.start + len(rows), self._tiling(heads)
        crossover = self._crossover(heads) if tiling else 0
        words = cdiv(min(end, crossover) + 1, 32 * indexer.ratio) if indexer else 0
        masks = self.scratch.empty(len(rows), words, dtype=torch.int32)
        if indexer:
            with self.scratch.scope():
                self._choose(indexer, prepared, end, masks)
        if tiling:
            self._attend_tiles(heads, prepared, masks, crossover, tiling)
        if indexer or not tiling:
            self._gather(heads, prepared, crossover)

    def _attend_wide_tiles(self, heads: Heads, prepared: PreparedRows) -> None:
        layout, places = heads.layout, 2 * self.launcher.card.processors
        tiles = layout.heads * cdiv(len(prepared) * heads.count // layout.heads, WIDE_QUERIES)
        parts, logs = (
            self.scratch.empty(places, WIDE_QUERIES, layout.value_width),
            self.scratch.empty(places, WIDE_QUERIES),
        )
        self._attend_wide(heads, prepared, max(tiles, places), places, WIDE_QUERIES, parts, logs)
        self.launcher.cuda(
            JOIN_WIDE, (min(len(prepared) * heads.count, places // 2 * WIDE_QUERIES),), 128,
            prepared.out, parts, logs, prepared.positions, len(prepared), places,
            HEADS=heads.count, KV_HEADS=layout.heads, VALUES=layout.value_width, QUERIES=WIDE_QUERIES,
        )  # fmt: skip

    def _attend_tiles(self, heads: Heads, prepared: PreparedRows, masks: Tensor, limit: int, tiling: Tiling) -> None:
        layout, table, padded = heads.layout, heads.pages.table, next_power_of_2(heads.layout.width)
        tiles = layout.heads * cdiv(len(prepared) * heads.count // layout.heads, tiling.queries)
        wave = self.launcher.card.processors * tiling.together
        places = min(tiles * MOST_SPLITS.value, WAVES.value * wave)
        parts = self.scratch.empty(places, tiling.queries, padded, dtype=torch.float16)
        logs = self.scratch.empty(places, tiling.queries)
        common = prepared.out, parts, logs, prepared.projected, prepared.positions, len(prepared), limit, wave
        shape = {"HEADS": heads.count, "KV_HEADS": layout.heads, "WIDTH": layout.width, "PADDED": padded}
        shape |= {"GATED": heads.gated, "QUERIES": tiling.queries, "WINDOW": _window(heads)}
        self.launcher.triton(
            attend_tiles, (max(tiles, places),), *common,
            prepared.queries, prepared.slots, table, table.stride(0), masks, masks.shape[1],
            logs if heads.sinks is None else heads.sinks, heads.scale * log2(e),
            **shape, SINKS=heads.sinks is not None, GROUP=layout.group if layout.dtype == torch.int8 else 0,
            RATIO=heads.indexer.ratio if heads.indexer else 0, PAGE_TOKENS=PAGE_TOKENS, KEYS=tiling.keys,
            num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip
        grid = min(tiles, places // 2), tiling.queries // JOINED
        self.launcher.triton(join_tiles, grid, *common, **shape, JOINED=JOINED)

    def _crossover(self, heads: Heads) -> int:
        """The position from which rows gather.

        On an H100 a key in a tile costs a row a 7th of a gathered one (a 4th with int8). In sm_86's smaller tiles,
        run on an H100, it costs half.
        """
        if heads.indexer is None:
            return heads.pages.table.shape[1] * PAGE_TOKENS
        cheaper = 2 if self.launcher.card.arch != 90 else 4 if heads.layout.dtype == torch.int8 else 7
        return cheaper * heads.indexer.budget * heads.indexer.ratio

    def _tiling(self, heads: Heads) -> Tiling | None:
        """None for sm_75, where Triton has no tensor cores, and for blocks whose mask does not line up with tiles."""
        card = self.launcher.card
        if card.arch < 80 or (heads.indexer and heads.indexer.ratio not in (2, 4, 8, 16, 32)):
            return None
        if heads.layout.width <= 128:
            return Tiling(64, 64, 4, 3, together=2 if card.arch == 90 else 1)
        warps = 8 if heads.layout.dtype == torch.int8 else 4  # four would spill the int8 pages' scales
        return Tiling(128, 64, 8, 2) if card.arch == 90 else Tiling(64, 32, warps, 2)


class DecodeAttention(CardAttention):
    """A row's keys are split in a way that depends on the model and the card alone, and so do its bits."""

    scored_together = 1
    choosing_threads = 1024
    gathering_warps = 4

    def _attend(self, heads: Heads, rows: Rows, prepared: PreparedRows) -> None:
        indexer, width, pairs = heads.indexer, heads.layout.value_width, len(rows) * heads.count
        if indexer:
            self._choose(indexer, prepared, indexer.pages.table.shape[1] * PAGE_TOKENS)
        splits = self._splits(heads)
        parts, logs = self.scratch.empty(pairs, splits, width), self.scratch.empty(pairs, splits)
        if _is_wide(heads):
            queries = min(WIDE_QUERIES, aligned(heads.count // heads.layout.heads, TILE))
            blocks = len(rows) * _head_groups(heads, queries) * splits
            self._attend_wide(heads, prepared, blocks, splits, queries, parts, logs)
        else:
            self._gather(heads, prepared, 0, parts, logs)
        self.launcher.cuda(
            JOIN_SPLITS, (pairs, width // 16), 32, prepared.out, parts, logs, prepared.projected,
            prepared.projected.stride(0), HEADS=heads.count, WIDTH=width, GATED=heads.gated, SPLITS=splits,
        )  # fmt: skip

    def _splits(self, heads: Heads) -> int:
        processors, indexer = self.launcher.card.processors, heads.indexer
        if _is_wide(heads):
            return max(1, min(2 * MAX_SPLITS, processors // _head_groups(heads, WIDE_QUERIES)))
        splits = max(1, min(MAX_SPLITS, processors // _head_groups(heads)))
        keys = (indexer.budget + 1) * indexer.ratio - 1 if indexer else _window(heads)
        return min(splits, cdiv(keys, TILE * self._warps(heads))) if keys else splits


def _check(heads: Heads) -> None:
    assert heads.layout.dtype != torch.float32, "a float32 cache is for the reference"
    is_plain = not (heads.gated or heads.indexer or heads.window) and heads.sinks is None
    widths = {"attention.key_length": (heads.layout.width, 16, MAX_WIDE_WIDTH if is_plain else MAX_WIDTH)}
    widths["attention.kv_lora_rank"] = (heads.layout.latent, 16, MAX_WIDE_WIDTH)
    if heads.indexer:
        widths["attention.indexer.key_length"] = (heads.indexer.width, 8, MAX_WIDTH)
    for key, (width, multiple, most) in widths.items():
        if width % multiple or width > most:
            raise HeadraceError(
                f"the model's {key} is {width}, but the GPU kernels take multiples of {multiple} up to {most}: "
                "use --precision float32 or --device cpu"
            )


def _is_wide(heads: Heads) -> bool:
    return heads.layout.latent > 0 or heads.layout.width > MAX_WIDTH


def _window(heads: Heads) -> int:
    return heads.window.tokens if heads.window else 0


def _shape(heads: Heads) -> dict[str, int]:
    layout = heads.layout
    return {"HEADS": heads.count, "KV_HEADS": layout.heads, "WIDTH": layout.width, "INT8": layout.dtype == torch.int8}


def _head_groups(heads: Heads, together: int = TILE) -> int:
    return heads.layout.heads * cdiv(heads.count // heads.layout.heads, together)


def _tile_bytes(heads: Heads) -> int:
    return 2 * TILE * (heads.layout.width + 8)
