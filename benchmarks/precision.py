"""The figures of docs/precision.md: `headrace compare`'s measures for each setting, against one run of decode.

    python benchmarks/precision.py flat.gguf --lengths 1024 2048 4096 32768
    python benchmarks/precision.py ibm-granite/granite-3.1-1b-a400m-instruct --text --lengths 1024 2048

Experts are compared at all positions up to a length, and logits at the last 256 of them.
"""

import argparse
import json
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import asdict, replace
from multiprocessing import get_context
from pydoc_data.topics import topics

import numpy as np

from headrace.cli.divergence import Tally
from headrace.engine.engine import Engine
from headrace.formats.checkpoint import Checkpoint
from headrace.formats.open import open_checkpoint
from headrace.formats.tokenizer import load_tokenizer
from headrace.models import vocab_size
from headrace.settings import Settings

WINDOW = 256

Trace = tuple[list[np.ndarray], np.ndarray]  # the logits of each length's window, and the experts of every position


def tokens_for(checkpoint: Checkpoint, count: int, text: bool) -> list[int]:
    """Python's own reference manual, or for the stand-in a run of ids."""
    if not text:
        return [(5000 + index) % vocab_size(checkpoint) for index in range(count)]
    return load_tokenizer(checkpoint).encode("\n".join(topics[name] for name in sorted(topics)), special=False)[:count]


def trace(checkpoint: Checkpoint, settings: Settings, tokens: list[int], path: str, lengths: list[int]) -> Trace:
    windows = [range(length - WINDOW, length) for length in lengths]
    with closing(Engine(checkpoint, settings)) as engine:
        runs = list(engine.trace(tokens, path, windows))
    logits = np.concatenate([run.logits for run in runs])
    return np.split(logits, len(windows)), np.concatenate([run.experts for run in runs])


def rows(checkpoint: Checkpoint, base: Settings, tokens: list[int], lengths: list[int]) -> Iterator[dict[str, object]]:
    def compared(label: dict[str, str], reference: Trace, other: Trace) -> Iterator[dict[str, object]]:
        for index, length in enumerate(lengths):
            tally = Tally()
            tally.add_logits(reference[0][index], other[0][index])
            tally.add_experts(reference[1][:length], other[1][:length])
            yield label | {"length": length} | asdict(tally.report())

    def prompt(**changes: str) -> Trace:
        return trace(checkpoint, replace(base, **changes), tokens, "prompt", lengths)

    with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # decode takes longer than all the others
        decode = pool.submit(trace, checkpoint, base, tokens, "decode", lengths)
        prompts = {split: prompt(split_activations=split) for split in ("off", "routing", "all")}
        yield from compared({"kv": "int8"}, prompts["all"], prompt(split_activations="all", kv="int8"))
        for split, other in prompts.items():
            yield from compared({"split_activations": split}, decode.result(), other)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--lengths", type=int, nargs="+", default=[1024, 2048, 4096, 32768])
    parser.add_argument("--text", action="store_true", help="read real text")
    parser.add_argument("--precision", default="auto")
    args = parser.parse_args()
    checkpoint, lengths = open_checkpoint(args.model), sorted(args.lengths)
    settings = Settings(context=lengths[-1], spec=0, cpu_share=0, precision=args.precision)
    for row in rows(checkpoint, settings, tokens_for(checkpoint, lengths[-1], args.text), lengths):
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
