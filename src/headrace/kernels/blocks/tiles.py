"""Shapes of the tensor-core kernels' launches, fitted to a card's shared memory. It mirrors tile.cuh."""

from dataclasses import dataclass
from functools import cache, cached_property
from math import gcd

from headrace.device.launcher import Card
from headrace.formats.blocks import BlockType
from headrace.formats.dequantize import codebook
from headrace.kernels.blocks.gpu import has_grid
from headrace.sizes import cdiv

STEP = 128  # columns
MAX_MATVEC_WARPS = 12
USUAL_TURNS = 2  # a warp's start costs half a slice
WANTED_WARPS = 80  # for each processor, from one launch
RESIDENT_WARPS = 32  # which caps their registers, so that one block's loads overlap another's decoding
QUANTIZED_BYTES = 80  # of 32 inputs of the integer products
WHOLE_ROW = 768  # columns of a down matrix that are staged in one slice
GROUPED_WARPS = 8  # for each processor: two for each scheduler, so that one decodes while the other multiplies
MAX_PROJECTED_ROWS = 336  # whose sums for 16 tokens fit in a warp's registers
GEFORCE_PROJECTED_ROWS = 112  # the same for 32 tokens, where the operands pass through registers too


@dataclass(frozen=True)
class GroupedShape:
    warps: int
    tokens: int
    shared: int  # dynamic, in bytes
    blocks: int  # that run together on a processor


@dataclass(frozen=True)
class MatvecShape:
    warps: int  # for each matrix
    threads: int
    buffers: int  # of a warp's slices
    shared: int
    resident: int  # blocks on a processor, which caps their registers


@dataclass(frozen=True)
class RoutedShape:
    blocks: tuple[BlockType, ...]
    warps: int
    own: int  # a lane's rows of each matrix
    slice: int  # in columns
    buffers: int
    tokens: int
    resident: int  # blocks on a processor, which caps their registers

    @property
    def rows(self) -> int:
        return 4 * self.warps * self.own

    @cached_property
    def shared(self) -> int:
        books = sum(books_bytes(block) // (1 + has_grid(block)) for block in set(self.blocks))
        weights = self.rows * sum(self._pitch(block) for block in self.blocks)
        return books + self.buffers * (weights + self.tokens * self.slice // 32 * QUANTIZED_BYTES)

    @property
    def constants(self) -> dict[str, int]:
        sizes = {"WARPS": self.warps, "OWN": self.own, "SLICE": self.slice, "BUFFERS": self.buffers}
        return sizes | {"TOKENS": self.tokens, "BLOCKS": self.resident}

    def _pitch(self, block: BlockType) -> int:
        chunks = _chunks(block, self.slice)
        return 16 * (chunks | 1 if _alignment(block) >= 8 else (chunks + 1) // 4 * 4 + 2)


def slice_of(*blocks: BlockType) -> int:
    return max(STEP, *(block.values for block in blocks))


def _alignment(block: BlockType) -> int:
    return gcd(block.nbytes(max(32, block.values)), 16)


def _chunks(block: BlockType, columns: int) -> int:
    """The runs of 16 bytes that so many columns of a row can touch."""
    return (block.nbytes(columns) + 16 - _alignment(block) + 15) // 16


def tile_bytes(block: BlockType, columns: int) -> int:
    return 16 * 16 * (_chunks(block, columns) | 1)


def books_bytes(*blocks: BlockType) -> int:
    return sum(book.size for block in set(blocks) if (book := codebook(block)) is not None and book.size > 16)


Groups = tuple[tuple[BlockType, ...], ...]  # the products of one launch: a type each, or two for a gated one


def _turn_bytes(blocks: tuple[BlockType, ...], warps: int) -> int:
    team = warps if all(block.size >= block.values for block in blocks) else 1
    return len(blocks) * warps // team * max(tile_bytes(block, team * slice_of(*blocks)) for block in blocks)


def shape_of(groups: Groups, warps: int, buffers: int) -> MatvecShape:
    threads = 32 * warps * len(groups[0])
    shared = max(books_bytes(*blocks) + buffers * _turn_bytes(blocks, warps) for blocks in groups)
    return MatvecShape(warps, threads, buffers, shared, max(1, 32 * RESIDENT_WARPS // threads))


@cache
def matvec_shape(card: Card, groups: Groups, columns: int, tiles: int) -> MatvecShape:
    slices = cdiv(columns, slice_of(*groups[0]))
    wanted = max(cdiv(WANTED_WARPS * card.processors, tiles * len(groups[0])), slices // USUAL_TURNS)
    shapes = (
        shape_of(groups, cdiv(slices, turns), buffers)
        for turns in range(cdiv(slices, min(wanted, MAX_MATVEC_WARPS)), slices + 1)
        for buffers in (turns, min(turns, 2))
    )
    limit = min(card.shared_bytes, 80 * 1024)
    return next(shape for shape in shapes if shape.shared + 16 * shape.threads * len(groups) <= limit)


def row_threads(width: int) -> int:
    """For a block that takes one row, four values a thread."""
    return min(640, 32 * cdiv(width, 128))


def project_shape(rows: int, columns: int) -> tuple[int, int, int]:
    """For a float32 product alone: its threads, the runs of eight weights that each holds, and its resident blocks."""
    return 32 * cdiv(columns, 256), 8 if rows >= 1024 and columns <= 4096 else 4, 2 if columns <= 2560 else 1


@cache
def routed_shape(card: Card, blocks: tuple[BlockType, ...], rows: int, columns: int, tokens: int) -> RoutedShape:
    """`blocks` has two types for a gated product. No shape changes a bit of the result."""
    owns, tokens = [own for own in (4, 2, 1) if rows % (16 * own) == 0], 1 if tokens == 1 else 4
    shapes = []
    if len(blocks) == 1 and columns <= WHOLE_ROW:
        shapes += [RoutedShape(blocks, 4, own, 256 * cdiv(columns, 256), 1, tokens, 4) for own in owns[:2]]
    own = 1 if len(blocks) == 2 else min(2, owns[0])
    for size in (512, 256):
        slices = cdiv(columns, size)
        counts = range(slices, min(slices, 2) - 1, -1)
        shapes += [RoutedShape(blocks, 4, own, size, buffers, tokens, 6) for buffers in counts]
    limit = max(32 * 1024, card.shared_bytes // 5)
    return next((shape for shape in shapes if shape.shared <= limit), shapes[-1])


@cache
def grouped_shape(card: Card, first: BlockType, second: BlockType, few_tokens: bool) -> GroupedShape:
    """As many tokens at a time as leave room for enough warps. No shape changes a bit of the result.

    With `few_tokens` for each expert the kernel waits for memory, so it takes small blocks and many of them.
    """
    stage, shapes = sum(tile_bytes(block, slice_of(first, second)) for block in (first, second)), []
    wanted = GROUPED_WARPS * (2 if few_tokens else 1)
    for tokens in (32,) if few_tokens else (128, 64, 32):
        for warps in (4, 8, 2, 1):
            shared = books_bytes(first, second) + 2 * warps * stage + 4 * tokens * STEP
            blocks = min(card.blocks_that_fit(shared + 8 * tokens + 128), wanted // warps)
            shapes.append(GroupedShape(warps, tokens, shared, blocks))
    return max(shapes, key=lambda shape: shape.warps * shape.blocks)


def project_tiles(card: Card, rows: int, parts: int, split_weights: bool, is_short: bool) -> dict[str, int]:
    """For `split.project`. A program takes many rows, so that an input is loaded and split few times.

    A sub-chunk that `is_short` would then leave most processors idle. Other cards' registers hold a large tile only
    from sm_80 on, and for weights that have no remainder.
    """
    tile_rows, columns, warps, warp_tokens = 64, 32, 4, 16
    if card.arch == 90 and is_short:
        tile_rows, columns = min(64, 16 * cdiv(rows, 16)), 128
    elif card.arch == 90:
        count = max(cdiv(rows, MAX_PROJECTED_ROWS), 2 // parts)
        tile_rows = 16 * cdiv(rows, 16 * count)
        columns = 128 if tile_rows <= 64 else 32 if split_weights else 64
        warps = 8 if count * parts >= 4 and tile_rows > 64 else 4  # a sub-chunk should fill the processors
    elif card.arch >= 80 and not (is_short or split_weights):
        tile_rows, warp_tokens = 16 * cdiv(rows, 16 * cdiv(rows, GEFORCE_PROJECTED_ROWS)), 32
    sizes = {"TILE_TOKENS": warp_tokens * warps, "TILE_ROWS": tile_rows, "TILE_COLUMNS": columns}
    return sizes | {"num_warps": warps, "num_stages": 3}
