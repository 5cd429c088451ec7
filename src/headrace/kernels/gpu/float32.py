"""Packed weights in float32 on a card: Triton kernels that round nothing."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import silu

from headrace.formats.blocks import BLOCK_TYPES, BlockType
from headrace.formats.dequantize import codebook
from headrace.kernels.gpu.blocks import decode
from headrace.kernels.gpu.compiler import CudaKernel
from headrace.kernels.gpu.launcher import Launcher
from headrace.kernels.memory import Stack
from headrace.kernels.operands import BlobLayout, Groups, Packed
from headrace.kernels.reference.dense import Dense, Rounding
from headrace.kernels.reference.experts import Experts

GATHER = CudaKernel("rows.cu", "gather")
MOVE = CudaKernel("rows.cu", "move")
MOVE_BLOCKS = 32  # enough to fill a link, and few enough to leave the card to other streams

Codebooks = dict[BlockType, Tensor]


def place_codebooks(memory: Stack) -> Codebooks:
    """int8. A type without a codebook gets a few bytes that nothing reads."""
    books = {}
    for block in BLOCK_TYPES.values():
        book = codebook(block)
        books[block] = memory.empty(16 if book is None else book.size, dtype=torch.int8)
        if book is not None and not books[block].is_meta:
            books[block].copy_(torch.from_numpy(book).flatten())
    return books


def _constants(block: BlockType) -> dict[str, Any]:
    return {"TYPE": block.name, "VALUES": block.values, "SIZE": block.size}


@triton.jit
def _expand(
    data: tl.tensor,
    book: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    TYPE: tl.constexpr,
    VALUES: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    index = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + index, decode(data, tl.minimum(index, count - 1), book, TYPE, VALUES, SIZE), index < count)


@triton.jit
def _grouped(
    x: tl.tensor,
    pairs: tl.tensor,
    starts: tl.tensor,
    table: tl.tensor,
    book: tl.tensor,
    out: tl.tensor,
    begin: tl.tensor,
    part: tl.tensor,
    pairs_per_input: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TYPE: tl.constexpr,
    VALUES: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """out[pair] = matrix `part` of the pair's expert, times its input. Grid: experts, tiles of rows."""
    expert = begin + tl.program_id(0)
    row = tl.program_id(1) * 64 + tl.arange(0, 64)
    start, end = tl.load(starts + expert), tl.load(starts + expert + 1)
    while start < end:
        matrix = tl.load(table + 3 * expert + part).to(tl.pointer_type(tl.uint8))
        at = start + tl.arange(0, 32)
        pair = tl.load(pairs + at, at < end, 0).to(tl.int64)
        total = tl.zeros((32, 64), tl.float32)
        for first in range(0, COLUMNS, 32):
            column = first + tl.arange(0, 32)
            inputs = tl.load(x + (pair // pairs_per_input * COLUMNS)[:, None] + column, column[None, :] < COLUMNS, 0.0)
            index = tl.minimum(row, ROWS - 1)[None, :] * COLUMNS + tl.minimum(column, COLUMNS - 1)[:, None]
            total = tl.dot(inputs, decode(matrix, index, book, TYPE, VALUES, SIZE), total, input_precision="ieee")
        tl.store(out + pair[:, None] * ROWS + row, total, (at < end)[:, None] & (row < ROWS)[None, :])
        start += 32


class Float32Dense(Dense):
    def __init__(self, launcher: Launcher, scratch: Stack, books: Codebooks, rounding: Rounding) -> None:
        super().__init__(rounding)
        self.launcher, self.scratch, self.books = launcher, scratch, books

    def move(self, to: Tensor, source: Tensor) -> None:
        edges = (to.nbytes, to.storage_offset() * to.itemsize, source.storage_offset() * source.itemsize)
        word, size = ("u32", 4) if any(edge % 16 for edge in edges) else ("uint4", 16)
        grid = (min(MOVE_BLOCKS * (1 if to.device != source.device else 32), triton.cdiv(to.nbytes, 512 * size)),)
        self.launcher.cuda(MOVE, grid, 512, to, source, to.nbytes // size, Word=word)

    def expand(self, weights: Packed) -> Tensor:
        out = self.scratch.empty(weights.rows, weights.columns)
        grid = (triton.cdiv(out.numel(), 1024),)
        book = self.books[weights.type]
        self.launcher.triton(_expand, grid, weights.data, book, out, out.numel(), **_constants(weights.type))
        return out

    def embed(self, table: Packed, ids: Tensor) -> Tensor:
        nbytes = table.data.shape[1]
        rows = self.scratch.empty(len(ids), nbytes, dtype=torch.uint8)
        word, size = next(word for word in (("uint4", 16), ("u32", 4), ("u16", 2)) if nbytes % word[1] == 0)
        self.launcher.cuda(GATHER, (len(ids),), 256, table.data, ids, rows, nbytes // size, Word=word)
        return self.expand(Packed(rows, table.type))


class Float32Experts(Experts):
    dense: Float32Dense

    def multiply(self, x: Tensor, groups: Groups, layout: BlobLayout, table: Tensor, span: range, out: Tensor) -> None:
        def product(inputs: Tensor, part: int, block: BlockType, result: Tensor) -> Tensor:
            rows, book = result.shape[-1], self.dense.books[block]
            self.dense.launcher.triton(
                _grouped,
                (len(span), triton.cdiv(rows, 64)),
                *(inputs, groups.pairs, groups.starts, table, book, result),
                *(span.start, part, len(groups.pairs) // len(inputs)),
                ROWS=rows,
                COLUMNS=inputs.shape[1],
                **_constants(block),
                num_stages=1,
            )
            return result

        gate = product(x, 0, layout.gate, x.new_empty(len(groups.pairs), layout.hidden))
        product(silu(gate) * product(x, 1, layout.up, torch.empty_like(gate)), 2, layout.down, out)
