"""A lane: one device, with the kernels and the memory that its stage or its shard uses."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from headrace.device.hardware import Meter
from headrace.device.memory import Stack
from headrace.device.streams import Stream
from headrace.kernels.gpu_ops import CardKernels
from headrace.kernels.operands import Mixture, Routing
from headrace.kernels.ops import Ops
from headrace.kernels.transfer.reference import Transfer


@dataclass(frozen=True, kw_only=True, eq=False)
class Lane:
    """Two lanes may share a device. Launch a lane's work with its `stream` current."""

    stream: Stream
    static: Stack  # the part of the arena that never changes hands
    step_ring: Tensor  # takes the experts that find no slot, where the host runs decode's look-ups
    pool_memory: Tensor
    kernels: CardKernels | None
    prefill_ops: Ops
    decode_ops: Ops
    transfer: Transfer
    meter: Meter


def new_mixture(ops: Ops, x: Tensor, routing: Routing) -> Mixture:
    rows = ops.scratch.empty(*routing.experts.shape, x.shape[1], dtype=ops.experts.row_type)
    return Mixture(rows, routing.weights)


def tokens_of(chosen: NDArray[np.int32], experts: int) -> NDArray[np.int64]:
    """How many tokens have chosen each expert. Padding counts for none."""
    return np.bincount(np.minimum(chosen.ravel(), experts), minlength=experts + 1)[:experts]
