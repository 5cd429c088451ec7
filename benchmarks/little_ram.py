"""Logits and peak memory with `--ram` at half the experts' size, beside a run without the cap.

    python benchmarks/little_ram.py MODEL.gguf [--device cpu --expert-cache 256M ...]

Put the model on a disk. The memory is what cannot be paged out to the file: anonymous and shared, pinned included.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

HEADRACE = [sys.executable, "-m", "headrace"]


def peak_bytes(command: list[str]) -> int:
    peak = 0
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            sizes = re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = max(peak, 1024 * sum(map(int, sizes)))
            time.sleep(0.01)
    if process.returncode:
        sys.exit(process.returncode)
    return peak


def main() -> None:
    model = sys.argv[1:]
    cap = json.loads(subprocess.check_output([*HEADRACE, "plan", *model, "--json"]))["expert_bytes"] // 2
    with tempfile.TemporaryDirectory() as folder:
        (tokens := Path(folder, "ids.json")).write_text(json.dumps(list(range(5000, 5600))))
        out = Path(folder, "logits.npy")
        for path in ("prompt", "decode"):
            command = [*HEADRACE, "logits", *model, "--tokens", str(tokens), "--out", str(out), "--path", path]
            free, expected = peak_bytes([*command, "--last", "16"]), np.load(out)
            capped = peak_bytes([*command, "--last", "16", "--ram", str(cap)])
            sizes = {"ram_mib": cap >> 20, "peak_mib": capped >> 20, "peak_without_cap_mib": free >> 20}
            print(json.dumps({"path": path, **sizes, "same_bits": np.array_equal(np.load(out), expected)}), flush=True)


if __name__ == "__main__":
    main()
