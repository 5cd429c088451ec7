"""The heads' products on a card, with the same bits in a prompt and in decode."""

import torch
from torch import Tensor

from headrace.device.compiler import CudaKernel
from headrace.kernels.dense.gpu import CardDense
from headrace.kernels.latent.reference import Latent
from headrace.kernels.operands import Packed
from headrace.sizes import cdiv

BY_HEAD = CudaKernel("latent/latent.cu", "by_head")

WARPS, RUN = 4, 256


class CardLatent(Latent):
    dense: CardDense

    def absorb(self, queries: Tensor, weights: Packed, key: Tensor) -> Tensor:
        count, heads, _ = queries.shape
        return self._launch(queries, weights, key, self.dense.scratch.empty(count, (heads + 1) * key.shape[1]))

    def expand(self, mixed: Tensor, weights: Packed) -> Tensor:
        out = self.dense.scratch.empty(len(mixed), weights.rows, dtype=torch.float16)
        return self._launch(mixed.unflatten(1, (-1, weights.columns)), weights, None, out)

    def _launch(self, x: Tensor, weights: Packed, key: Tensor | None, out: Tensor) -> Tensor:
        assert x.is_contiguous() and x.dtype == out.dtype
        count, heads, width = x.shape
        rows, rest = weights.rows // heads, width - weights.columns
        self.dense.launcher.cuda(
            BY_HEAD, (cdiv(rows, 16 * WARPS) + (rest > 0), heads, cdiv(count, RUN)), 32 * WARPS,
            x, weights.data, self.dense.books[weights.type], key, 0 if key is None else key.stride(0), out, count,
            F=weights.type.name, T="u16" if key is None else "float", HEADS=heads, ROWS=rows, COLUMNS=weights.columns,
            REST=rest,
        )  # fmt: skip
        return out
