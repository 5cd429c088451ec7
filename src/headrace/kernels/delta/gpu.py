"""Gated DeltaNet on the card."""

import torch
from torch import Tensor

from headrace.device.compiler import CudaKernel
from headrace.device.launcher import Launcher
from headrace.device.memory import Stack, aligned
from headrace.errors import HeadraceError
from headrace.kernels.delta.reference import Commit, Delta, Recurrence
from headrace.kernels.operands import Rows
from headrace.sizes import cdiv

PREPARE = CudaKernel("delta/prefill.cu", "delta_prepare")
SCAN = CudaKernel("delta/prefill.cu", "delta_scan")
GATE = CudaKernel("delta/prefill.cu", "delta_gate")
STEP = CudaKernel("delta/decode.cu", "delta_step")
COMMIT = CudaKernel("delta/decode.cu", "delta_commit")

CHUNK = 16
TILE_BYTES = 512
MIXING_BYTES = 2 * TILE_BYTES + 4 * CHUNK
PREPARE_THREADS = 320
BATCH = 4  # large enough that two of the scan's blocks do not fit on one processor, where they would slow each other
SCAN_WARPS = 4
GATE_THREADS = 256


def _shape(layer: Recurrence) -> dict[str, int]:
    if layer.head_width % 16 or layer.head_width > 256 or layer.taps.shape[1] > CHUNK:
        raise HeadraceError(
            f"the GPU's delta net needs an ssm.state_size that is a multiple of 16, up to 256, and an ssm.conv_kernel "
            f"of up to {CHUNK}, but the model has {layer.head_width} and {layer.taps.shape[1]}: use --precision float32"
        )
    return {"KEY_HEADS": layer.key_heads, "HEADS": layer.heads, "D": layer.head_width}


class PrefillDelta(Delta):
    def __init__(self, launcher: Launcher, scratch: Stack) -> None:
        self.launcher, self.scratch = launcher, scratch

    def recur(self, projected: Tensor, rates: Tensor, layer: Recurrence, rows: Rows) -> tuple[Tensor, None]:
        assert rows.span is not None and projected.is_contiguous() and rates.is_contiguous()
        cuda, shape, slot = self.launcher.cuda, _shape(layer), rows.span.slot
        count, heads, width = len(rows), layer.heads, layer.head_width
        chunks, tiles = cdiv(count, CHUNK), width // 16
        out = self.scratch.empty(chunks * CHUNK, heads * width, dtype=torch.float16)
        with self.scratch.scope():
            keys = self.scratch.empty(chunks, layer.key_heads, 3 * tiles * TILE_BYTES, dtype=torch.uint8)
            values = self.scratch.empty(chunks, heads, tiles * TILE_BYTES + MIXING_BYTES, dtype=torch.uint8)
            pairs = layer.channels // layer.key_heads // 2
            threads = aligned(max(min(pairs, PREPARE_THREADS), heads // layer.key_heads * CHUNK), 32)
            cuda(
                PREPARE, (layer.key_heads, chunks), threads,
                projected, rates, layer.taps, layer.decay, layer.decay_bias, layer.tail[slot], keys, values,
                count, rows.span.start,
                **shape, TAPS=layer.taps.shape[1], LENGTH=layer.tail.shape[1], THREADS=threads, GROUPED=layer.grouped,
            )  # fmt: skip
            warps = max(n for n in range(1, SCAN_WARPS + 1) if tiles % n == 0)
            stage_bytes = (3 * tiles + warps) * TILE_BYTES + MIXING_BYTES
            batch = min(BATCH, self.launcher.card.shared_bytes // (2 * stage_bytes))
            cuda(
                SCAN, (tiles // warps, heads), 32 * warps, keys, values, layer.matrices[slot], out, count,
                shared=2 * batch * stage_bytes, **shape, WARPS=warps, BATCH=batch, GROUPED=layer.grouped,
            )  # fmt: skip
        lanes = 1 << (width // 8 - 1).bit_length()
        cuda(
            GATE, (cdiv(count * heads * lanes, GATE_THREADS),), GATE_THREADS, projected, layer.norm, out, count,
            layer.epsilon, **shape, LANES=lanes, SILU=layer.gate == "silu",
        )  # fmt: skip
        return out[:count], None


class DecodeDelta(Delta):
    def __init__(self, launcher: Launcher, scratch: Stack) -> None:
        self.launcher, self.scratch = launcher, scratch

    def recur(self, projected: Tensor, rates: Tensor, layer: Recurrence, rows: Rows) -> tuple[Tensor, Commit]:
        assert projected.is_contiguous() and rates.is_contiguous()
        count, heads, width = len(rows), layer.heads, layer.head_width
        out = self.scratch.empty(count, heads * width, dtype=torch.float16)
        changes = self.scratch.empty(count, heads, 2 * width + 4)
        self.launcher.cuda(
            STEP, (heads, count), 4 * width,
            projected, rates, rows.slots, rows.positions, layer.taps, layer.decay, layer.decay_bias, layer.norm,
            layer.tail, layer.matrices, changes, out, count, layer.epsilon,
            **_shape(layer), TAPS=layer.taps.shape[1], LENGTH=layer.tail.shape[1], SILU=layer.gate == "silu",
            GROUPED=layer.grouped,
        )  # fmt: skip

        def commit(accepted: Tensor) -> None:
            arguments = accepted, rows.slots, changes, layer.matrices, count
            self.launcher.cuda(COMMIT, (width // 16, heads), 4 * width, *arguments, HEADS=heads, D=width)

        return out, commit
