"""Dense products on a card: float16 inputs and float32 sums, but for the projections that feed choices."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from headrace.device.compiler import CudaKernel
from headrace.device.launcher import Argument, Launcher
from headrace.device.memory import Stack
from headrace.formats.blocks import BF16
from headrace.kernels.blocks.gpu import Codebooks
from headrace.kernels.blocks.tiles import MatvecShape, matvec_shape, project_shape, project_tiles
from headrace.kernels.dense import split
from headrace.kernels.dense.reference import Dense, Rounding
from headrace.kernels.operands import MAX_STEP_ROWS, Activation, Matrix, Packed, padded_rows
from headrace.sizes import cdiv

EXPAND = CudaKernel("dense/rows.cu", "expand")
EXPAND_EXACTLY = CudaKernel("dense/rows.cu", "expand_exactly")
GATHER = CudaKernel("dense/rows.cu", "gather")
MOVE = CudaKernel("dense/rows.cu", "move")
NARROW = CudaKernel("dense/rows.cu", "narrow")
TOGETHER = CudaKernel("dense/together.cu", "together")

BESIDE_EIGHTS = 4  # runs of eight weights for a thread of a float32 product that shares a launch
MOVE_BLOCKS = 32  # enough to fill a link, and few enough to leave the card to other streams
SHORT_ROWS = 1280  # of a sub-chunk that takes small tiles
EXPANDED_VALUES = 48 << 20  # at a time, which bounds scratch


class Float32Dense(Dense):
    """The reference products, on weights that the card's decoders expand exactly."""

    def __init__(self, launcher: Launcher, scratch: Stack, books: Codebooks, rounding: Rounding) -> None:
        super().__init__(rounding)
        self.launcher, self.scratch, self.books = launcher, scratch, books

    def move(self, to: Tensor, source: Tensor) -> None:
        edges = (to.nbytes, to.storage_offset() * to.itemsize, source.storage_offset() * source.itemsize)
        word, size = ("u32", 4) if any(edge % 16 for edge in edges) else ("uint4", 16)
        grid = (min(MOVE_BLOCKS * (1 if to.device != source.device else 32), cdiv(to.nbytes, 512 * size)),)
        self.launcher.cuda(MOVE, grid, 512, to, source, to.nbytes // size, Word=word)

    def expand(self, weights: Packed) -> Tensor:
        out = self.scratch.empty(weights.rows, weights.columns)
        args = weights.data, self.books[weights.type], out, out.numel(), weights.type.factor
        self.launcher.cuda(EXPAND_EXACTLY, (cdiv(out.numel(), 8 * 128),), 128, *args, F=weights.type.name)
        return out

    def embed(self, table: Packed, ids: Tensor) -> Tensor:
        nbytes = table.data.shape[1]
        rows = self.scratch.empty(len(ids), nbytes, dtype=torch.uint8)
        word, size = next(word for word in (("uint4", 16), ("u32", 4), ("u16", 2), ("u8", 1)) if nbytes % word[1] == 0)
        self.launcher.cuda(GATHER, (len(ids),), 256, table.data, ids, rows, nbytes // size, Word=word)
        return self.expand(Packed(rows, table.type))


class CardDense(Float32Dense):
    def narrowed(self, x: Tensor, gated: bool = False) -> Tensor:
        """To saturated float16."""
        if x.dtype == torch.float16:
            return x
        out = self.scratch.empty(len(x), x.shape[1] // (1 + gated), dtype=torch.float16)
        self.launcher.cuda(NARROW, (len(x),), 256, x, out, out.shape[1], GATED=gated)
        return out


class PrefillDense(CardDense):
    """Expands a matrix in scratch, and multiplies at the card's full rate."""

    def linear(self, x: Tensor, weights: Matrix) -> Tensor:
        """cuBLAS chooses its order of sums by the shape. So rows are padded as for a graph, and get the same bits."""
        count, padded = len(x), padded_rows(len(x))
        if count <= MAX_STEP_ROWS:
            return DecodeDense(self.launcher, self.scratch, self.books, self.rounding).linear(x, weights)
        out = self.scratch.empty(padded, weights.rows)
        slab = EXPANDED_VALUES // weights.columns // 256 * 256
        with self.scratch.scope():
            x = self.narrowed(x)
            if count < padded:
                rows, x = x, self.scratch.empty(padded, x.shape[1], dtype=x.dtype)
                self.move(x[:count], rows)
            for start, part in weights.spans:
                for first in range(0, part.rows, slab):
                    with self.scratch.scope():
                        matrix, _ = self._expanded(Packed(part.data[first : first + slab], part.type), False)
                        columns = out[:, start + first : start + first + len(matrix)]
                        self.launcher.call(torch.mm, x, matrix.T, out_dtype=torch.float32, out=columns)
        return out[:count]

    def gated(self, x: Tensor, weights: Matrix) -> Tensor:
        return self.narrowed(self.linear(x, weights), gated=True)

    def precise(self, x: Tensor, weights: Matrix) -> Tensor:
        return self.project(x, weights, 1, None, self.rounding)

    def project(self, x: Tensor, weights: Matrix, parts: int, gamma: Tensor | None, rounding: Rounding) -> Tensor:
        """[T * parts, rows]: the products of x * gamma with the weights, over each equal part of the columns."""
        out = self.scratch.empty(len(x) * parts, weights.rows)
        card = self.launcher.card
        for start, part in weights.spans:
            tiles = project_tiles(card, part.rows, parts, part.type != BF16, len(x) <= SHORT_ROWS)
            programs = cdiv(len(x), tiles["TILE_TOKENS"]) * parts * cdiv(part.rows, tiles["TILE_ROWS"])
            with self.scratch.scope():
                self.launcher.triton(
                    split.project,
                    (programs,),
                    *(x, x if gamma is None else gamma, *self.bf16_parts(part), out[:, start:], len(x)),
                    ROWS=part.rows,
                    COLUMNS=weights.columns // parts,
                    PARTS=parts,
                    OUT_STRIDE=weights.rows,
                    SCALED=gamma is not None,
                    SPLIT_X=rounding is not Rounding.BF16,
                    SPLIT_WEIGHTS=part.type != BF16,
                    NATIVE=card.has_bf16,
                    **tiles,
                )
        return out

    def bf16_parts(self, weights: Packed) -> tuple[Tensor, Tensor]:
        """The bits of two BF16 matrices that add up to the weights. For BF16 weights the second is not to be read."""
        if weights.type == BF16:
            return weights.data.view(torch.int16), weights.data.view(torch.int16)
        return self._expanded(weights, True)

    def _expanded(self, weights: Packed, in_two: bool) -> tuple[Tensor, Tensor]:
        out = self.scratch.empty(weights.rows, weights.columns, dtype=torch.int16 if in_two else torch.float16)
        remainder = self.scratch.empty(*out.shape, dtype=out.dtype) if in_two else out
        eights = out.numel() // 8
        args = (weights.data, self.books[weights.type], out, remainder, eights, weights.type.factor)
        self.launcher.cuda(EXPAND, (cdiv(eights, 256),), 256, *args, F=weights.type.name, SPLIT=in_two)
        return out, remainder


@dataclass(frozen=True)
class Job:
    """One product of a launch of `together`."""

    struct: str
    blocks: int
    fields: tuple[Argument, ...]
    shared: int


class StreamNorm(NamedTuple):
    gamma: Tensor  # [S, N]
    inverse_rms: Tensor  # [T, S], which the product writes
    epsilon: float


class DecodeDense(CardDense):
    """Decodes the weights inside the product."""

    def linear(self, x: Tensor, weights: Matrix) -> Tensor:
        return self.projections(Activation(x, x), weights, None)[0]

    def projections(self, x: Activation, weights: Matrix, precise: Matrix | None) -> tuple[Tensor, Tensor | None]:
        out, half = self.scratch.empty(len(x.half), weights.rows), self.narrowed(x.half)
        largest = max(weights.parts, key=lambda part: part.data.numel())
        groups = tuple((part.type,) for part in weights.parts)
        shape = matvec_shape(self.launcher.card, groups, weights.columns, cdiv(weights.rows, 16))
        spans = sorted(weights.spans, key=lambda span: span[1] is largest)  # the others must not wait for its blocks
        jobs = [self._matvec(half, (part,), out[:, start:], shape) for start, part in spans]
        choices, first = (
            (None, []) if precise is None else self._projects(x.full, precise, shape.threads, BESIDE_EIGHTS)
        )
        self._launch(first + jobs, len(out), shape.threads, shape.resident)
        return out, choices

    def gated(self, x: Tensor, weights: Matrix) -> Tensor:
        parts = weights.parts
        if len(parts) == 1:
            parts = tuple(Packed(data, parts[0].type) for data in parts[0].data.chunk(2))
        out = self.scratch.empty(len(x), weights.rows // 2, dtype=torch.float16)
        groups = (tuple(part.type for part in parts),)
        shape = matvec_shape(self.launcher.card, groups, weights.columns, cdiv(parts[0].rows, 16))
        self._launch([self._matvec(self.narrowed(x), parts, out, shape)], len(out), shape.threads, shape.resident)
        return out

    def precise(self, x: Tensor, weights: Matrix) -> Tensor:
        return self.project(x, weights)

    def project(self, x: Tensor, weights: Matrix, norm: StreamNorm | None = None) -> Tensor:
        """As a prompt's, with a part for each stream that is normed."""
        parts = len(norm.gamma) if norm else 1
        threads, eights, resident = project_shape(weights.rows * parts, weights.columns // parts)
        out, jobs = self._projects(x, weights, threads, eights, norm)
        self._launch(jobs, len(x), threads, resident, runs=1)
        return out

    def _projects(
        self, x: Tensor, weights: Matrix, threads: int, eights: int, norm: StreamNorm | None = None
    ) -> tuple[Tensor, list[Job]]:
        """A thread holds about so many `eights` of weights."""
        parts, (gamma, *kept) = len(norm.gamma) if norm else 1, norm or (None, None, 0.0)
        out, columns = self.scratch.empty(len(x) * parts, weights.rows), weights.columns // parts
        rows = max(1, eights // triton.next_power_of_2(cdiv(columns, 8 * threads)))
        return out, [
            Job(
                f"Project<{part.type.name}, {columns}, {parts}, {rows}, {int(norm is not None)}>",
                cdiv(part.rows, rows) * parts,
                (
                    x,
                    part.data,
                    self.books[part.type],
                    gamma,
                    out[:, start:],
                    *kept,
                    part.rows,
                    weights.rows,
                    part.type.factor,
                ),
                MAX_STEP_ROWS * (rows + 1) * threads // 8,
            )
            for start, part in weights.spans
        ]

    def _matvec(self, x: Tensor, parts: tuple[Packed, ...], out: Tensor, shape: MatvecShape) -> Job:
        first, second = parts[0], parts[-1]
        books = self.books[first.type], self.books[second.type]
        types, word = f"{first.type.name}, {second.type.name}", "float" if out.dtype == torch.float32 else "u16"
        return Job(
            f"Matvec<{types}, {len(parts) - 1}, {first.columns}, {shape.buffers}, {word}>",
            cdiv(first.rows, 16),
            (x, first.data, second.data, *books, out, first.rows, out.stride(0), first.type.factor, second.type.factor),
            shape.shared,
        )

    def _launch(self, jobs: list[Job], tokens: int, threads: int, resident: int, runs: int = 0) -> None:
        self.launcher.cuda(
            TOGETHER,
            (sum(job.blocks for job in jobs), runs or cdiv(tokens, 8)),
            threads,
            tokens,
            *(argument for job in jobs for argument in (job.blocks, *job.fields)),
            shared=max(job.shared for job in jobs),
            THREADS=threads,
            BLOCKS=resident,
            JOBS=", ".join(job.struct for job in jobs),
        )
