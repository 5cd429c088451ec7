"""The operations with their native CPU kernels."""

from dataclasses import replace
from typing import Literal

from headrace.kernels.cpu.attention import NativeAttention
from headrace.kernels.cpu.build import InstructionSet
from headrace.kernels.cpu.delta import NativeDelta
from headrace.kernels.cpu.dense import NativeDense
from headrace.kernels.cpu.experts import NativeExperts
from headrace.kernels.cpu.library import best_library
from headrace.kernels.cpu.residual import NativeStreams
from headrace.kernels.ops import Ops
from headrace.system import usable_cores


def kernel_name() -> InstructionSet | Literal["pytorch"]:
    library = best_library()
    return library.instructions if library else "pytorch"


def native_ops(reference: Ops) -> Ops:
    """`reference` with its groups replaced by native ones, or as it is where they cannot be built."""
    if (library := best_library()) is None:
        return reference
    common = library, usable_cores(), reference.scratch
    dense = NativeDense(*common, reference.dense.rounding)
    return replace(
        reference,
        dense=dense,
        streams=NativeStreams(*common, dense, reference.streams.rounding),
        experts=NativeExperts(*common, dense),
        attention=NativeAttention(*common),
        delta=NativeDelta(*common),
    )
