"""The residual streams on a card."""

import torch
import triton
from torch import Tensor

from headrace.device.compiler import CudaKernel
from headrace.device.launcher import Argument
from headrace.formats.blocks import BF16
from headrace.kernels.blocks.tiles import matvec_shape, row_threads
from headrace.kernels.dense.gpu import CardDense, DecodeDense, PrefillDense, StreamNorm
from headrace.kernels.dense.reference import Rounding
from headrace.kernels.operands import Activation, Matrix, Mixture, Residual, Rows
from headrace.kernels.residual import split
from headrace.kernels.residual.reference import HyperWeights, ResidualOps
from headrace.sizes import cdiv

ADD = CudaKernel("residual/residual.cu", "add")
ADD_PRODUCT = CudaKernel("residual/add_product.cu", "add_product")
NORM = CudaKernel("residual/residual.cu", "norm")
REMEMBER = CudaKernel("residual/residual.cu", "remember")
JOIN_PREVIOUS = CudaKernel("residual/residual.cu", "join_previous")
BLEND = CudaKernel("residual/blend.cu", "blend")

BLEND_TILES = {"TILE_TOKENS": 128, "TILE_CHANNELS": 32, "TILE_RANK": 64, "num_warps": 8, "num_stages": 2}
# Two blocks a processor: one multiplies while the other reads the streams. More than 4 streams do not fit in that.
BLEND_TILES["maxnreg"] = 128
SMALL_BLEND_TILES = {"TILE_TOKENS": 64, "TILE_CHANNELS": 16, "TILE_RANK": 32, "num_warps": 4, "num_stages": 2}
GEFORCE_BLEND_TILES = SMALL_BLEND_TILES | {"TILE_TOKENS": 128, "num_stages": 3}


def _own_or_common(weights: Tensor | float) -> tuple[Tensor | None, float]:
    return (weights, 1.0) if isinstance(weights, Tensor) else (None, float(weights))


def _mixture_arguments(mixture: Mixture | None, gate: Tensor | None) -> tuple[Argument, ...]:
    rows, weights = (None, None) if mixture is None else (mixture.rows, mixture.weights)
    return rows, weights, gate, 0 if gate is None else gate.stride(0)


class CardResidualOps(ResidualOps):
    def __init__(self, dense: CardDense, rounding: Rounding) -> None:
        super().__init__(dense, rounding)
        self.launcher, self.scratch, self.books = dense.launcher, dense.scratch, dense.books

    def assign(self, residual: Residual, values: Tensor, scale: float = 1.0) -> None:
        self._add(residual, values, scale, None, None, keep=False)

    def add(
        self,
        residual: Residual,
        y: Tensor | None,
        weights: Tensor | float,
        mixture: Mixture | None = None,
        gate: Tensor | None = None,
    ) -> None:
        self._add(residual, y, weights, mixture, gate, keep=True)

    def _add(
        self,
        residual: Residual,
        y: Tensor | None,
        weights: Tensor | float,
        mixture: Mixture | None,
        gate: Tensor | None,
        keep: bool,
    ) -> None:
        count, streams, width = residual.streams.shape
        own, scale = _own_or_common(weights)
        self.launcher.cuda(
            ADD,
            (count,),
            row_threads(width),
            *(residual.streams, residual.inverse_rms, y, own, *_mixture_arguments(mixture, gate)),
            *(1 if y is None else y.numel() // (count * width), int(keep), scale, residual.epsilon),
            WIDTH=width,
            STREAMS=streams,
            CHOICES=0 if mixture is None else mixture.rows.shape[1],
        )

    def norm(self, residual: Residual, gamma: Tensor) -> Activation:
        count, streams, width = residual.streams.shape
        x = self._activation(count * streams, width)
        args = (residual.streams, gamma, x.full, x.half, streams, residual.epsilon)
        self.launcher.cuda(NORM, (count * streams,), row_threads(width), *args, WIDTH=width, THREADS=row_threads(width))
        return x

    def mix(self, residual: Residual, mixer: HyperWeights) -> tuple[Activation, Tensor]:
        """A stream's RMS scales its part of the first product afterwards, so the normed streams are never stored."""
        count, _, width = residual.streams.shape
        x, injection = self._activation(count, width), self.scratch.empty(count, mixer.down.rows - mixer.up.columns)
        with self.scratch.scope():
            self._mix(residual, mixer, x, injection)
        return x, injection

    def remember(self, tail: Tensor, rows: Rows, values: Tensor) -> None:
        args = (tail, rows.slots, rows.positions, values, *tail.shape[1:])
        self.launcher.cuda(REMEMBER, (len(rows),), row_threads(tail.shape[2]), *args)

    def join_previous(self, first: Tensor, values: Tensor, tail: Tensor, rows: Rows) -> Tensor:
        count, width = first.shape
        out = self.scratch.empty(values.numel() // width, 2 * width, dtype=torch.float16)
        args = (first, values, tail, rows.slots, rows.positions, out, tail.shape[1], width)
        self.launcher.cuda(JOIN_PREVIOUS, (count, len(out) // count), row_threads(width), *args)
        return out

    def _mix(self, residual: Residual, mixer: HyperWeights, x: Activation, injection: Tensor) -> None:
        raise NotImplementedError

    def _activation(self, count: int, width: int) -> Activation:
        return Activation(self.scratch.empty(count, width), self.scratch.empty(count, width, dtype=torch.float16))


class PrefillResidualOps(CardResidualOps):
    dense: PrefillDense

    def _mix(self, residual: Residual, mixer: HyperWeights, x: Activation, injection: Tensor) -> None:
        count, streams, width = residual.streams.shape
        (up,), outputs, card = mixer.up.parts, mixer.down.rows, self.launcher.card
        parts = self.dense.project(residual.streams, mixer.down, streams, mixer.norm, self.rounding)
        low = self.scratch.empty(count, 2, up.columns, dtype=torch.int16)
        sizes = {"STREAMS": streams, "RANK": up.columns, "NATIVE": card.has_bf16}
        args = (parts, residual.inverse_rms, low, injection if injection.numel() else parts)
        self.launcher.triton(
            split.bottleneck, (count,), *args, **sizes, OUTPUTS=outputs, TILE=triton.next_power_of_2(outputs)
        )
        tiles = SMALL_BLEND_TILES
        if card.arch >= 80 and streams <= 4:
            tiles = BLEND_TILES if card.arch == 90 else GEFORCE_BLEND_TILES
        self.launcher.triton(
            split.blend,
            (cdiv(count, tiles["TILE_TOKENS"]) * cdiv(width, tiles["TILE_CHANNELS"]),),
            *(low, *self.dense.bf16_parts(up), residual.streams, residual.inverse_rms, mixer.norm),
            *(x.full, x.half, count),
            **sizes,
            WIDTH=width,
            SPLIT_X=self.rounding is not Rounding.BF16,
            SPLIT_WEIGHTS=up.type != BF16,
            TILE_STREAMS=triton.next_power_of_2(streams),
            **tiles,
        )


class DecodeResidualOps(CardResidualOps):
    """Many blocks add to a stream, so `inverse_rms` is not kept up: whatever reads a stream here measures it."""

    dense: DecodeDense

    def add_product(
        self,
        residual: Residual,
        x: Tensor,
        matrix: Matrix,
        weights: Tensor | float,
        mixture: Mixture | None = None,
        gate: Tensor | None = None,
    ) -> None:
        (count, streams, width), (part,) = residual.streams.shape, matrix.parts
        tiles, (own, scale) = cdiv(width, 16), _own_or_common(weights)
        shape = matvec_shape(self.launcher.card, ((part.type,),), part.columns, tiles)
        self.launcher.cuda(
            ADD_PRODUCT,
            (tiles, cdiv(count, 8)),
            shape.threads,
            *(self.dense.narrowed(x), part.data, self.books[part.type], residual.streams, own),
            *(*_mixture_arguments(mixture, gate), scale, count, width, part.type.factor),
            shared=shape.shared,
            A=part.type.name,
            COLUMNS=part.columns,
            WARPS=shape.warps,
            BUFFERS=shape.buffers,
            BLOCKS=shape.resident,
            STREAMS=streams,
            CHOICES=0 if mixture is None else mixture.rows.shape[1],
        )

    def _mix(self, residual: Residual, mixer: HyperWeights, x: Activation, injection: Tensor) -> None:
        count, streams, width = residual.streams.shape
        (up,) = mixer.up.parts
        warps, channels, resident = 10, 1, 2  # a block's warps, the channels of each, and the blocks on a processor
        norm = StreamNorm(mixer.norm, residual.inverse_rms, residual.epsilon)
        parts = self.dense.project(residual.streams, mixer.down, norm)
        self.launcher.cuda(
            BLEND,
            (cdiv(width, warps * channels) + 1,),
            32 * warps,
            *(parts, residual.streams, residual.inverse_rms, mixer.norm, up.data, self.books[up.type]),
            *(x.full, x.half, injection, count, up.type.factor),
            shared=4 * count * up.columns,
            F=up.type.name,
            WIDTH=width,
            STREAMS=streams,
            RANK=up.columns,
            INJECTIONS=injection.shape[1],
            WARPS=warps,
            CHANNELS=channels,
            BLOCKS=resident,
        )
