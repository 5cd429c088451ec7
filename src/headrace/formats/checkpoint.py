"""A model's files as the engine sees them: GGUF's keys and tensor names, whatever the format on disk."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

from headrace.formats.blocks import BlockType


@dataclass(frozen=True)
class Extent:
    path: Path
    offset: int
    nbytes: int


@dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: tuple[int, ...]  # in PyTorch's order: the last axis is a row
    type: BlockType
    extents: tuple[Extent, ...]  # its bytes, in order: one run, or one per index of the first axis

    @property
    def nbytes(self) -> int:
        return self.type.nbytes(prod(self.shape))


@dataclass(frozen=True)
class Checkpoint:
    name: str  # for display
    path: Path  # the file (the first shard) or folder that messages name
    metadata: Mapping[str, Any]  # numbers, strings, and lists of them, as plain Python values
    tensors: Mapping[str, StoredTensor]
