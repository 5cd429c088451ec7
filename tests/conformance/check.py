#!/usr/bin/env python3
"""Compare `headrace logits` with the reference logits of each case folder.

check.py flash-split flash-merged --limit float32 -- headrace logits --precision float32
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

# Per-position KL divergence from the reference: (median, 95th percentile, maximum).
PERCENTILES = [50, 95, 100]
LIMITS = {"float32": (1e-8, 1e-7, 1e-6), "16bit": (2e-3, 8e-3, 0.2), "int8": (0.03, 0.25, 4.0)}


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def divergence(reference: np.ndarray, logits: np.ndarray) -> np.ndarray:
    assert logits.shape == reference.shape, f"shape {logits.shape}, expected {reference.shape}"
    p, q = log_softmax(reference), log_softmax(logits)
    return (np.exp(p) * (p - q)).sum(-1)


def logits_of(case: Path, command: list[str]) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "logits.npy")
        model = min(case.glob("*.gguf"))
        subprocess.run([*command, model, "--tokens", case / "tokens.json", "--out", out], check=True)
        return np.load(out)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", type=Path, nargs="+")
    parser.add_argument("--limit", choices=LIMITS, required=True)
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args, command = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :] or ["headrace", "logits"]
    failed = 0
    for case in args.cases:
        kl = divergence(np.load(case / "logits.npy"), logits_of(case, command))
        figures = np.percentile(kl, PERCENTILES)
        passed = bool(np.isfinite(kl).all() and (figures <= LIMITS[args.limit]).all())
        failed += not passed
        shown = "KL median {:.1e}, p95 {:.1e}, max {:.1e}".format(*figures)
        print(f"{case.name}: {shown}: {'ok' if passed else 'FAILS'}")
    print(f"{len(args.cases) - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
