"""The shortlist on the card."""

import torch
from torch import Tensor

from headrace.device.compiler import CudaKernel
from headrace.kernels.dense.gpu import CardDense
from headrace.kernels.dense.reference import Dense
from headrace.kernels.operands import Matrix
from headrace.kernels.shortlist.reference import GROUP, Shortlist, Sketch
from headrace.sizes import cdiv

SKETCH = CudaKernel("shortlist/shortlist.cu", "sketch_rows")
SHORTLIST = CudaKernel("shortlist/shortlist.cu", "shortlist")

WARPS = 4


class CardShortlist(Shortlist):
    def __init__(self, dense: CardDense) -> None:
        self._dense = dense

    def sketch(self, weights: Matrix, out: Sketch) -> None:
        self._launch(SKETCH, (len(out.scales) * GROUP // WARPS,), weights, out)

    def logits(self, dense: Dense, x: Tensor, weights: Matrix, sketch: Sketch) -> Tensor:
        assert x.dtype == torch.float16 and x.is_contiguous()
        out = self._dense.scratch.empty(len(x), weights.rows)
        grid = cdiv(len(sketch.scales), WARPS), cdiv(len(x), 8)
        self._launch(SHORTLIST, grid, weights, sketch, x, len(x), out, weights.parts[0].type.factor)
        return out

    def _launch(
        self, kernel: CudaKernel, grid: tuple[int, ...], weights: Matrix, sketch: Sketch, *more: Tensor | float
    ) -> None:
        (part,) = weights.parts
        self._dense.launcher.cuda(
            kernel, grid, 32 * WARPS, part.data, self._dense.books[part.type], sketch.signs, sketch.scales, *more,
            F=part.type.name, V=part.rows, COLUMNS=part.columns,
        )  # fmt: skip
