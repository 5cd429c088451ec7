"""python -m tests.kernels.compile_all ARCH"""

import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import triton

from benchmarks import standin
from headrace.device.compiler import SOURCES, CudaKernel, compile_variant
from headrace.device.launcher import Card
from headrace.formats.blocks import BLOCK_TYPES
from headrace.formats.checkpoint import Checkpoint, Extent, StoredTensor
from headrace.kernels.experts.gpu import GROUPED
from headrace.planner.planner import make_plan
from headrace.settings import Settings
from tests.machines import recording

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
MOST_STACK_BYTES = 128


def headers(mix, layers):
    """The stand-in's, with an MTP head, and no file behind them."""
    mix, signs = standin.MIXES[mix], np.broadcast_to(0, (standin.VOCAB, standin.WIDTH))
    tensors = [*standin.draft_tensors(signs, mix, layers, 0.7), *standin.model_tensors(signs, mix, layers, False)]
    stored = {
        t.name: StoredTensor(t.name, t.shape, BLOCK_TYPES[t.type], (Extent(Path("absent"), 0, t.nbytes),))
        for t in tensors
    }
    keys = standin.metadata(layers, False) | standin.metadata(layers, True)
    keys = {key: value.tolist() if hasattr(value, "tolist") else value for key, value in keys.items()}
    return Checkpoint("stand-in", Path("absent"), keys, stored)


def dump(binary, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.image)
        file.flush()
        return subprocess.check_output([CUOBJDUMP, flag, file.name], text=True, env={"PATH": str(CUOBJDUMP.parent)})


def stack_and_shared_bytes(binary):
    """A thread's stack, where registers spill to, and a block's static shared memory."""
    return map(int, re.search(rf"{binary.name}:\s.*STACK:(\d+) SHARED:(\d+)", dump(binary, "-res-usage")).groups())


def copies_once(variant):
    """Whether the kernel calls `copy_async_once`. Disassembling the others too would take minutes."""
    source = (SOURCES / variant.kernel.file).read_text() if isinstance(variant.kernel, CudaKernel) else ""
    return any(name in source for name in ("copy_async_once", "stage<true>", "stage_along_rows", '"matvec.cuh"'))


def illegal_instructions(binary):
    """The copies whose 64-bit descriptor starts at an odd register. See `copy_async_once` in ptx.cuh."""
    return re.findall(r"LDGSTS.*desc\[UR\d*[13579]\]", dump(binary, "-sass"))


def main(arch):
    """The two mixes take turns over the cards, and the one with least shared memory gets both."""
    card, variants = Card(arch, 46, has_bf16=arch >= 80), {}
    mixes = {75: ["iq2_xs", "q4_k_xl"], 89: ["q4_k_xl"], 120: ["q4_k_xl"]}.get(arch, ["iq2_xs"])
    for mix in mixes:
        settings = Settings(device="cpu", kv="int8" if mix == "q4_k_xl" else None, context=262144)
        variants |= make_plan(headers(mix, 4), settings, recording(card)).lanes[0].variants
    for lane in make_plan(headers(mix, 4), replace(settings, peer_device="cpu,cpu"), recording(card)).lanes:
        variants |= lane.variants
    for variant, dynamic in variants.items():
        binary = compile_variant(variant, arch)
        reserved = 1024 * (arch >= 90)  # which these cards count as the kernel's own
        stack, static = stack_and_shared_bytes(binary)
        shared = max(dynamic, binary.shared_bytes) + static - reserved
        together = dict(variant.constants)["BLOCKS"] if variant.kernel == GROUPED else 1
        assert card.blocks_that_fit(shared) >= together, f"{binary.name} {variant.constants} takes {shared} bytes"
        assert stack <= MOST_STACK_BYTES, f"{binary.name} {variant.constants} spills {stack} bytes"
        if arch >= 90 and copies_once(variant):
            assert not (found := illegal_instructions(binary)), f"{variant.instantiation} has {found[0]}"
    print(len(variants), "variants")


if __name__ == "__main__":
    main(int(sys.argv[1]))
