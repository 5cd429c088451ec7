"""Shapes of the tensor-core kernels' launches, fitted to a card's shared memory. It mirrors tile.cuh."""

from dataclasses import dataclass
from functools import cache
from math import gcd

from headrace.formats.blocks import BlockType
from headrace.formats.dequantize import codebook
from headrace.kernels.gpu.launcher import Card

STEP = 128  # columns
MAX_MATVEC_WARPS = 12
RESIDENT_WARPS = 40


@dataclass(frozen=True)
class Shape:
    warps: int
    shared: int  # dynamic, in bytes
    tokens: int = 8

    @property
    def blocks(self) -> int:
        """How many a processor should hold at once. That caps their registers, so that loads overlap decoding."""
        return max(1, RESIDENT_WARPS // self.warps)


def slice_of(*blocks: BlockType) -> int:
    return max(STEP, *(block.values for block in blocks))


def tile_bytes(block: BlockType, columns: int) -> int:
    skew = 16 - gcd(block.nbytes(max(32, block.values)), 16)
    return 16 * 16 * ((block.nbytes(columns) + skew + 15) // 16 | 1)


def books_bytes(*blocks: BlockType) -> int:
    return sum(book.size for block in set(blocks) if (book := codebook(block)) is not None)


@cache
def matvec_shape(card: Card, blocks: tuple[BlockType, ...], columns: int) -> Shape:
    """As many warps as fit and share the row's slices evenly. `blocks` has two types for a gated product."""
    slices = -(-columns // slice_of(*blocks))
    stage = sum(tile_bytes(block, slice_of(*blocks)) for block in blocks)
    shapes = []
    for turns in range(-(-slices // MAX_MATVEC_WARPS), slices + 1):
        warps = -(-slices // turns)
        shapes.append(Shape(warps, books_bytes(*blocks) + min(turns, 2) * warps * stage))
    return next(shape for shape in shapes if shape.shared + 1024 * shape.warps <= min(card.shared_bytes, 96 * 1024))


@cache
def grouped_shape(card: Card, first: BlockType, second: BlockType) -> Shape:
    stage = sum(tile_bytes(block, slice_of(first, second)) for block in (first, second))
    shapes = (
        Shape(warps, books_bytes(first, second) + 2 * warps * stage + 4 * tokens * STEP, tokens)
        for warps, tokens in ((4, 128), (4, 64), (4, 32), (2, 32), (1, 32))
    )
    return next(shape for shape in shapes if shape.shared + 2048 <= card.shared_bytes)
