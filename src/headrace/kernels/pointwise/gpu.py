"""The pointwise steps on a card."""

import torch
from torch import Tensor

from headrace.device.compiler import CudaKernel
from headrace.device.launcher import Launcher
from headrace.device.memory import Stack
from headrace.kernels.operands import Residual
from headrace.kernels.pointwise.reference import Branches, Pointwise
from headrace.sizes import cdiv

ADD_BIAS = CudaKernel("pointwise/pointwise.cu", "add_bias")
SOFT_CAP = CudaKernel("pointwise/pointwise.cu", "soft_cap")
GELU_GATED = CudaKernel("pointwise/pointwise.cu", "gelu_gated")
NORM_ROWS = CudaKernel("pointwise/pointwise.cu", "norm_rows")
ADD_NORMED = CudaKernel("pointwise/pointwise.cu", "add_normed")

THREADS = 256


class CardPointwise(Pointwise):
    def __init__(self, launcher: Launcher, scratch: Stack) -> None:
        self.launcher, self.scratch = launcher, scratch

    def add_bias(self, x: Tensor, bias: Tensor) -> None:
        assert x.is_contiguous()
        self.launcher.cuda(ADD_BIAS, (len(x), cdiv(len(bias), THREADS)), THREADS, x, bias, len(bias))

    def soft_cap(self, x: Tensor, cap: float) -> None:
        assert x.is_contiguous()
        self.launcher.cuda(SOFT_CAP, (cdiv(x.numel(), THREADS),), THREADS, x, x.numel(), cap)

    def norm(self, x: Tensor, gamma: Tensor, epsilon: float) -> Tensor:
        out = self.scratch.empty(*x.shape, dtype=torch.float16)
        self.launcher.cuda(NORM_ROWS, (len(x),), THREADS, x, x.stride(0), gamma, out, epsilon, WIDTH=x.shape[1])
        return out

    def gelu_gated(self, x: Tensor) -> Tensor:
        out = self.scratch.empty(len(x), columns := x.shape[1] // 2, dtype=torch.float16)
        self.launcher.cuda(GELU_GATED, (len(x), cdiv(columns, THREADS)), THREADS, x, out, columns)
        return out

    def add_normed(self, residual: Residual, y: Tensor, gamma: Tensor, branches: Branches | None = None) -> None:
        self.launcher.cuda(
            ADD_NORMED, (len(y),), THREADS, residual.streams, residual.inverse_rms, y, gamma,
            *(branches.tensors if branches else [None] * 5), residual.epsilon,
            WIDTH=y.shape[1], CHOICES=branches.mixture.rows.shape[1] if branches else 0,
        )  # fmt: skip
