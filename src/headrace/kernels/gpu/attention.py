"""Attention on the card: prepare and store the rows, let the indexer choose blocks, attend."""

from dataclasses import dataclass
from math import e, log2

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from headrace.errors import HeadraceError
from headrace.kernels.gpu.attention_flash import attend_tiles
from headrace.kernels.gpu.compiler import CudaKernel
from headrace.kernels.gpu.launcher import Launcher
from headrace.kernels.memory import Stack
from headrace.kernels.operands import PAGE_TOKENS, Rows, aligned
from headrace.kernels.reference.attention import Attention, Heads, Indexer

PREPARE_HEADS = CudaKernel("attention_prepare.cu", "prepare_heads")
SCORE_BLOCKS = CudaKernel("attention_select.cu", "score_blocks")
CHOOSE_BLOCKS = CudaKernel("attention_select.cu", "choose_blocks")
ATTEND_ROW = CudaKernel("attention_gather.cu", "attend_row")
ATTEND_NEIGHBOURS = CudaKernel("attention_shared.cu", "attend_neighbours")
JOIN_SPLITS = CudaKernel("attention_gather.cu", "join_splits")

MAX_WIDTH = 256  # of a head whose sums fit in a warp's registers
TILE = 16  # keys, and heads, that a warp of attend_row takes at a time
SLAB_SCORES = 1 << 25  # held at a time


@dataclass(frozen=True)
class Batch:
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

    def __getitem__(self, rows: slice) -> "Batch":
        return Batch(*(tensor[rows] for tensor in vars(self).values()))


class CardAttention(Attention):
    """The steps that prompts and decode share."""

    warps = 4
    run = 1
    choosers = 1024

    def __init__(self, launcher: Launcher, scratch: Stack) -> None:
        self.launcher = launcher
        self.scratch = scratch

    def store(self, heads: Heads, rows: Rows, keys_values: Tensor, raw_keys: Tensor | None) -> None:
        self._prepare(heads, rows, keys_values, raw_keys)

    def attend(self, heads: Heads, rows: Rows, projected: Tensor, indexed: Tensor | None) -> Tensor:
        count, indexer, empty = len(rows), heads.indexer, self.scratch.empty
        out = empty(count, heads.count * heads.layout.width, dtype=torch.float16)
        with self.scratch.scope():
            split_halves = cdiv(indexer.heads, 4) * cdiv(indexer.width, 32) * 256 if indexer else 0
            queries, split_queries = empty(*out.shape, dtype=out.dtype), empty(count, split_halves, dtype=out.dtype)
            chosen = empty(count, indexer.budget + 1 if indexer else 0, dtype=torch.int32)
            batch = Batch(rows.slots, rows.positions, projected, queries, split_queries, chosen, out)
            raw_keys = indexed[:, -indexer.width :] if indexer and indexed is not None else None
            self._prepare(heads, rows, projected[:, heads.query_columns :], raw_keys, batch, indexed)
            self._attend(heads, rows, batch)
        return out

    def _attend(self, heads: Heads, rows: Rows, batch: Batch) -> None:
        raise NotImplementedError

    def _prepare(
        self,
        heads: Heads,
        rows: Rows,
        keys_values: Tensor,
        raw_keys: Tensor | None,
        batch: Batch | None = None,
        indexed: Tensor | None = None,
    ) -> None:
        _check(heads)
        indexer, table = heads.indexer, heads.pages.table
        jobs = 2 * heads.layout.heads + bool(indexer)
        if batch is not None:
            jobs += heads.count + (indexer.heads if indexer else 0)
        keeper = min(len(rows) - 1, (-1 - rows.span.start) % indexer.ratio) if indexer and rows.span else -1
        assert not indexer or indexer.pages.table.stride(0) == table.stride(0)
        self.launcher.cuda(
            PREPARE_HEADS, (len(rows), cdiv(jobs, 4)), 128,
            *((None,) * 3 if batch is None else (batch.queries, batch.split_queries, batch.projected)),
            keys_values, keys_values.stride(0), indexed, raw_keys, 0 if raw_keys is None else raw_keys.stride(0),
            rows.slots, rows.positions, table, indexer.pages.table if indexer else None, table.stride(0),
            *((indexer.tail, indexer.tail.shape[1]) if indexer else (None, 0)), keeper, jobs,
            heads.frequencies, heads.query_norm, heads.key_norm,
            *((indexer.query_norm, indexer.key_norm) if indexer else (None, None)), heads.epsilon,
            **_shape(heads), PAIRS=heads.frequencies.shape[0], ADJACENT=heads.adjacent_pairs,
            INDEX_HEADS=indexer.heads if indexer else 0, INDEX_WIDTH=indexer.width if indexer else 0,
            RATIO=indexer.ratio if indexer else 0,
        )  # fmt: skip

    def _choose(self, indexer: Indexer, batch: Batch, end: int, masks: Tensor | None = None) -> None:
        """No row lies at or past the position `end`."""
        stride, table = aligned(end // indexer.ratio + 1, 128), indexer.pages.table
        scores = self.scratch.empty(min(len(batch) * stride, max(SLAB_SCORES, stride)))
        slab = scores.shape[0] // stride
        for first in range(0, len(batch), slab):
            some = batch if slab >= len(batch) else batch[first : first + slab]
            self.launcher.cuda(
                SCORE_BLOCKS, (stride // 128, cdiv(len(some), self.run)), 128,
                scores, stride, some.split_queries, some.slots, some.positions, table, table.stride(0), len(some),
                self.run, indexer.budget, HEADS=indexer.heads, WIDTH=indexer.width, RATIO=indexer.ratio,
            )  # fmt: skip
            self.launcher.cuda(
                CHOOSE_BLOCKS, (len(some),), self.choosers,
                some.chosen, *((None, 0) if masks is None else (masks[first:], masks.shape[1])), scores, stride,
                some.positions, indexer.budget, shared=stride // 4, RATIO=indexer.ratio, THREADS=self.choosers,
            )  # fmt: skip

    def _warps(self, heads: Heads) -> int:
        return min(self.warps, ((self.launcher.card.shared_bytes - 1024) // _tile_bytes(heads) - 1) // 2)

    def _gather(self, heads: Heads, batch: Batch, parts: Tensor | None = None, logs: Tensor | None = None) -> None:
        indexer, table, warps = heads.indexer, heads.pages.table, self._warps(heads)
        self.launcher.cuda(
            ATTEND_ROW, (len(batch), _head_groups(heads), 1 if logs is None else logs.shape[1]), 32 * warps,
            batch.out, parts, logs, batch.queries, batch.projected, batch.projected.stride(0), batch.slots,
            batch.positions, table, table.stride(0), batch.chosen, indexer.budget if indexer else 0,
            heads.scale * log2(e), shared=(1 + 2 * warps) * _tile_bytes(heads),
            **_shape(heads), RATIO=indexer.ratio if indexer else 0, WARPS=warps, SPLIT=logs is not None,
        )  # fmt: skip


class PromptAttention(CardAttention):
    run = 64
    choosers = 256
    reach = 6
    neighbours = True
    tiles: dict[str, int] | None = None

    def _attend(self, heads: Heads, rows: Rows, batch: Batch) -> None:
        assert rows.span
        indexer, start, end = heads.indexer, rows.span.start, rows.span.start + len(rows)
        tiled_end = min(end, self._tiled_end(heads))
        masks = batch.chosen
        if indexer:
            masks = self.scratch.empty(len(rows), end // indexer.ratio // 32 + 1, dtype=torch.int32)
            self._choose(indexer, batch, end, masks)
        tiled = max(0, tiled_end - start)
        # A kernel with no rows is still launched, so that a rehearsal at any position meets both.
        if self._tiled_end(heads):
            layout, table, tiles = heads.layout, heads.pages.table, self._tiles(heads)
            self.launcher.triton(
                attend_tiles, (layout.heads * cdiv(tiled * heads.count // layout.heads, tiles["QUERIES"]),),
                batch.out, batch.queries, batch.projected, table, masks, rows.span.slot * table.stride(0),
                masks.shape[1], start, tiled, heads.scale * log2(e),
                HEADS=heads.count, KV_HEADS=layout.heads, WIDTH=layout.width, PADDED=next_power_of_2(layout.width),
                GROUP=layout.group if layout.dtype == torch.int8 else 0, GATED=heads.gated,
                RATIO=indexer.ratio if indexer else 0, PAGE_TOKENS=PAGE_TOKENS, **tiles,
            )  # fmt: skip
        if indexer and (shared := self._ring_bytes(heads, indexer)):
            count = len(rows) - tiled if len(rows) - tiled >= 3 * self.launcher.card.processors else 0
            some, layout = batch[tiled:], heads.layout
            self.launcher.cuda(
                ATTEND_NEIGHBOURS, (cdiv(count, 8), layout.heads), 256,
                some.out, some.queries, some.projected, some.projected.stride(0), heads.pages.table[rows.span.slot],
                masks[tiled:], masks.shape[1], start + tiled, count, indexer.budget, heads.scale * log2(e),
                shared=shared, HEADS=heads.count, KV_HEADS=layout.heads, WIDTH=layout.width, GATED=heads.gated,
            )  # fmt: skip
            tiled += count
        if indexer or tiled < len(rows):
            self._gather(heads, batch[tiled:])

    def _ring_bytes(self, heads: Heads, indexer: Indexer) -> int:
        """The shared memory of attend_neighbours, or 0 where it cannot run."""
        layout = heads.layout
        nbytes = 192 * (4 * layout.width + 16) + 32 * (indexer.budget + 1)
        takes = indexer.ratio == 4 and layout.dtype == torch.float16 and layout.width % 32 == 0 and self.neighbours
        fits = _head_groups(heads) == layout.heads and nbytes + 1024 <= self.launcher.card.shared_bytes
        return nbytes if takes and fits else 0

    def _tiled_end(self, heads: Heads) -> int:
        """The position from which gathering a row's own keys beats masking the tiles of all of them."""
        indexer = heads.indexer
        if self.launcher.card.arch < 80 or (indexer and indexer.ratio not in (2, 4, 8, 16, 32)):
            return 0
        return self.reach * indexer.budget * indexer.ratio if indexer else heads.pages.table.shape[1] * PAGE_TOKENS

    def _tiles(self, heads: Heads) -> dict[str, int]:
        if self.tiles:
            return self.tiles
        roomy, wide = self.launcher.card.shared_bytes > 200 << 10, heads.layout.width > 128
        if wide and not roomy:
            return {"QUERIES": 64, "KEYS": 32, "num_warps": 4, "num_stages": 2}
        return {"QUERIES": 128, "KEYS": 64, "num_warps": 8, "num_stages": 3}


class DecodeAttention(CardAttention):
    def _attend(self, heads: Heads, rows: Rows, batch: Batch) -> None:
        indexer, width = heads.indexer, heads.layout.width
        splits = min(64, cdiv(2 * self.launcher.card.processors, _head_groups(heads)))
        if indexer:
            self._choose(indexer, batch, indexer.pages.table.shape[1] * PAGE_TOKENS)
            splits = min(splits, cdiv((indexer.budget + 1) * indexer.ratio - 1, TILE * self._warps(heads)))
        pairs = len(rows) * heads.count
        parts, logs = self.scratch.empty(pairs, splits, width), self.scratch.empty(pairs, splits)
        self._gather(heads, batch, parts, logs)
        self.launcher.cuda(
            JOIN_SPLITS, (pairs, width // 16), 32, batch.out, parts, logs, batch.projected, batch.projected.stride(0),
            HEADS=heads.count, WIDTH=width, GATED=heads.gated, SPLITS=splits,
        )  # fmt: skip


def _check(heads: Heads) -> None:
    assert heads.layout.dtype != torch.float32, "a float32 cache is for the reference"
    widths = {"attention.key_length": (heads.layout.width, 16)}
    if heads.indexer:
        widths["attention.indexer.key_length"] = (heads.indexer.width, 8)
    for key, (width, multiple) in widths.items():
        if width % multiple or width > MAX_WIDTH:
            raise HeadraceError(
                f"the model's {key} is {width}, but the GPU kernels take multiples of {multiple} up to {MAX_WIDTH}: "
                "use --precision float32 or --device cpu"
            )


def _shape(heads: Heads) -> dict[str, int]:
    layout = heads.layout
    int8 = layout.dtype == torch.int8
    return {"HEADS": heads.count, "KV_HEADS": layout.heads, "WIDTH": layout.width, "INT8": int8, "GATED": heads.gated}


def _head_groups(heads: Heads) -> int:
    return heads.layout.heads * cdiv(heads.count // heads.layout.heads, TILE)


def _tile_bytes(heads: Heads) -> int:
    return 2 * TILE * (heads.layout.width + 8)
