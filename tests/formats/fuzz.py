"""Open damaged GGUF files under a memory cap: `python -m tests.formats.fuzz FOLDER [ROUNDS]`.

Prints how many opened and how many were refused. Any error but ModelFileError ends it.
"""

import random
import resource
import sys
from pathlib import Path

import numpy as np

from headrace.errors import ModelFileError
from headrace.formats.open import open_checkpoint
from headrace.formats.tokenizer import default_sampling, load_tokenizer
from tests.tiny import tokenizer_keys, write_gguf

EDGES = [0, 1, 8, 9, 255, 2**16, 2**22, 2**31 - 1, 2**32 - 1, 2**40, 2**60, 2**63, 2**64 - 1]


def damaged(data: bytes, rng: random.Random) -> bytes:
    changed = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at = rng.choice([rng.randrange(len(data)), rng.randrange(400), len(data) - rng.randrange(1, 900)])
        match rng.randrange(8):
            case 0:
                del changed[at:]
            case 1:
                del changed[at : at + rng.randrange(1, 9)]
            case 2 | 3 | 4:
                changed[at : at + 1] = rng.randbytes(1)
            case _:
                width = rng.choice([4, 8])
                changed[at : at + width] = rng.choice(EDGES).to_bytes(8, "little")[:width]
    return bytes(changed)


def main(folder: Path, rounds: int) -> None:
    keys = {"general.architecture": "toy", "general.alignment": 32, "general.sampling.top_k": 20, "toy.ratios": [0, 4]}
    keys |= {"split.no": 0, "split.count": 1, "split.tensors.count": 3} | tokenizer_keys(270)
    keys["tokenizer.ggml.tokens"][-1], keys["tokenizer.ggml.token_type"][-1] = "ab", 1
    keys["tokenizer.ggml.merges"] = ["a b"]
    path = write_gguf(folder / "fuzz.gguf", keys, {name: np.ones((2, 8)) for name in "abc"})
    data, rng, opened = path.read_bytes(), random.Random(0), 0
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (mapped + (256 << 20),) * 2)
    for _ in range(rounds):
        path.write_bytes(damaged(data, rng))
        try:
            checkpoint = open_checkpoint(path)
            assert all(len(tensor.read()) == tensor.nbytes for tensor in checkpoint.tensors.values())
            checkpoint.integers("ratios")
            default_sampling(checkpoint)
            load_tokenizer(checkpoint)
            opened += 1
        except ModelFileError as error:
            assert "fuzz.gguf" in str(error) and len(str(error)) < 2000, error
    print(opened, rounds - opened)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 2000)
