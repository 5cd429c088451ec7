"""What the operations take. T counts rows (tokens), N the model's width, S its residual streams."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.device.memory import Stack, aligned
from headrace.formats.blocks import BlockType

PAGE_TOKENS = 256
PATIENCE_MS = 1500  # that a kernel waits for the host: under the 2 s after which Windows resets a display's card
MAX_STEP_ROWS = 16  # in one decode step, over all its sequences
PADDED_ROWS = (MAX_STEP_ROWS, 128, 256, 384)  # the sizes of short sub-chunks, for their graphs
SHORT_TOKENS = 1280  # the most of a short sub-chunk
FEW_TOKENS = 8  # an expert with no more in a short sub-chunk gets decode's arithmetic for them, which the CPU has too
NO_EXPERT = 1 << 20  # what padding is routed to


def padded_rows(count: int) -> int:
    return next((size for size in PADDED_ROWS if size >= count), count)


@dataclass(frozen=True, eq=False)
class Packed:
    """Rows of one block type, as the file holds them."""

    data: Tensor  # uint8 [rows, bytes a row]
    type: BlockType

    @cached_property
    def rows(self) -> int:
        return self.data.shape[0]

    @cached_property
    def columns(self) -> int:
        return self.data.shape[1] // self.type.size * self.type.values


@dataclass(frozen=True, eq=False)
class Matrix:
    """Projections of one input, stacked. Neighbours of one type share a part."""

    parts: tuple[Packed, ...]

    @cached_property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    @property
    def columns(self) -> int:
        return self.parts[0].columns

    @cached_property
    def spans(self) -> tuple[tuple[int, Packed], ...]:
        """Each part with its first row."""
        return tuple((sum(p.rows for p in self.parts[:i]), part) for i, part in enumerate(self.parts))


@dataclass(frozen=True)
class Activation:
    """A block's input, [T, N]."""

    full: Tensor  # float32, for the projections that feed choices
    half: Tensor  # for all others: float16 on a card's default path, else the same tensor


@dataclass(frozen=True)
class Residual:
    streams: Tensor  # float32 [T, S, N]
    inverse_rms: Tensor  # float32 [T, S], kept up to date by whatever changes the streams, but in a card's decode
    epsilon: float

    def __getitem__(self, rows: slice) -> "Residual":
        return Residual(self.streams[rows], self.inverse_rms[rows], self.epsilon)


@dataclass(frozen=True)
class Span:
    """Consecutive positions of one sequence."""

    slot: int
    start: int


@dataclass(frozen=True)
class Rows:
    """Whose token each row is. One sequence's rows are adjacent and in order, and are called a run.

    A prompt's rows are one run, which the host knows as `span`. A decode step has no span: its graph is replayed
    for any sequences, so only the card may read the tensors. There a run's first row is final, and the others are
    drafts that may be rejected.
    """

    slots: Tensor  # int32 [T]
    positions: Tensor  # int32 [T]: in the KV cache
    span: Span | None = None

    def __len__(self) -> int:
        return self.slots.shape[0]

    def runs(self) -> list[tuple[slice, Span]]:
        """For the references and the CPU: reads the tensors."""
        if self.span is not None:
            return [(slice(0, len(self)), self.span)]
        slots, positions = self.slots.tolist(), self.positions.tolist()
        firsts = [i for i, slot in enumerate(slots) if i == 0 or slot != slots[i - 1]]
        ends = [*firsts[1:], len(slots)]
        return [(slice(i, end), Span(slots[i], positions[i])) for i, end in zip(firsts, ends, strict=True)]


@dataclass(eq=False)
class Pages:
    """What one layer keeps for every token, in pages of PAGE_TOKENS tokens. A new page may hold anything, NaN too."""

    table: Tensor  # int64 [slots, pages]: each page's address. The engine may swap it for a prompt pass.
    nbytes: int  # of a page
    offloadable: bool  # few of its rows are read a step, so it may lie in mapped host memory
    lookahead: int = 0  # a page's contents depend on so many tokens after it


@dataclass(frozen=True)
class BlobLayout:
    """An expert's three matrices. In a blob each starts on an aligned offset."""

    width: int
    hidden: int
    gate: BlockType
    up: BlockType
    down: BlockType

    @cached_property
    def sizes(self) -> tuple[int, int, int]:
        values = self.width * self.hidden
        return self.gate.nbytes(values), self.up.nbytes(values), self.down.nbytes(values)

    @cached_property
    def offsets(self) -> tuple[int, int, int]:
        gate, up, _ = map(aligned, self.sizes)
        return 0, gate, gate + up

    @cached_property
    def nbytes(self) -> int:
        return sum(map(aligned, self.sizes))


class Gating(IntEnum):
    """How an expert's gate and up become its hidden values. The kernels number these alike."""

    SILU = 0  # silu(gate) * up
    GELU = 1  # the same with GELU, in its tanh form
    CLAMPED = 2  # gpt-oss's: with the gate at most 7 and up within ±7, gate * sigmoid(1.702 * gate) * (up + 1)


class Affine(NamedTuple):
    """The product with one of each expert's matrices is multiplied by a scale, and then a bias is added."""

    scales: Tensor | None = None  # float32 [experts]
    biases: Tensor | None = None  # float32 [experts, rows]


@dataclass(frozen=True, eq=False)
class ExpertTerms:
    """What a layer's experts compute with besides their blobs. It is small, and stays on each device that has some."""

    gating: Gating = Gating.SILU
    affines: tuple[Affine, ...] = (Affine(),) * 3  # of gate, up and down


PLAIN = ExpertTerms()


@dataclass(frozen=True, eq=False)
class BiasedRule:
    """Experts are chosen by sigmoid(logit) + bias. Their weights go by the sigmoids alone, and add up to `total`."""

    bias: Tensor
    total: float


@dataclass(frozen=True)
class Routing:
    """Each token's K experts, best first. Token t's j-th choice is pair t * K + j."""

    experts: Tensor  # int32 [T, K]
    weights: Tensor  # float32 [T, K]
    logits: Tensor | None = None  # if set, the others are yet to be written from these: see `Experts.settled`
    rule: BiasedRule | None = None  # for those logits, in the place of a softmax

    def __getitem__(self, rows: slice) -> "Routing":
        assert self.logits is None
        return Routing(self.experts[rows], self.weights[rows])


@dataclass(frozen=True)
class Groups:
    """Pairs sorted by expert. Expert e has pairs[starts[e]:starts[e + 1]], in no particular order."""

    pairs: Tensor  # int32 [T * K]
    starts: Tensor  # int32 [experts + 1]
    short: Sequence[slice] = ()  # the tokens of each short sub-chunk


@dataclass(frozen=True)
class Mixture:
    """A weighted sum that is not yet taken, so that the kernel which adds it to the residual can take it."""

    rows: Tensor  # [T, K, N]
    weights: Tensor  # float32 [T, K]

    def __getitem__(self, rows: slice) -> "Mixture":
        return Mixture(self.rows[rows], self.weights[rows])


FREE, RESERVED = -1, -2  # a cache slot without an expert: empty, or given up to context or scratch
IN_RAM = 1 << 32


@dataclass(frozen=True)
class SlotTable:
    """A lane's expert cache, as kernels read and change it. Experts are numbered through all layers."""

    slots: Tensor  # int32 [experts]: where each is cached, or FREE
    owners: Tensor  # int32 [slots]: whom each holds, or FREE or RESERVED
    scores: Tensor  # float32 [experts]: the sum of the gains at each use
    gain: Tensor  # float32 [1]. It grows with every step, which ages the scores without touching them.
    addresses: Tensor  # int64 [slots]
    # int64 [experts]: each one's blob in pinned host memory, or else -1 - its number, less IN_RAM if it is there
    host_addresses: Tensor
    tallies: Tensor  # int64 [layers, 2]: look-ups and misses, without those that the CPU takes


@dataclass(frozen=True)
class LayerSlots:
    """One layer's part of a slot table."""

    layer: int
    experts: int
    layout: BlobLayout
    owned: range  # the experts that this lane computes
    slots: range  # those of the layout's size, which all such layers share

    @property
    def base(self) -> int:
        return self.layer * self.experts


@dataclass(frozen=True)
class BlobSources:
    """Where the host finds each expert's blob. Experts are numbered through all layers."""

    experts: int  # of a layer
    homes: NDArray[np.int64]  # [experts]: the blob's address in RAM, or 0 if only its file has it
    pieces: NDArray[np.int64]  # [experts, 3, 2]: each matrix's open file, and its offset there
    matrices: NDArray[np.int64]  # [layers, 2, 3]: the matrices' offsets in a blob, and their sizes
    blob_bytes: NDArray[np.int64]  # [layers]
    paths: Mapping[int, Path]  # of the open files
    bytes_read: NDArray[np.int64]  # [1]: from the files


@dataclass(frozen=True)
class MissShape:
    """The most that one layer of a step can post."""

    rows: int
    choices: int
    width: int
    blob_bytes: int  # in all


@dataclass(frozen=True)
class MissBuffer:
    """Pinned memory through which a decode step has experts staged, and hands others to the CPU."""

    POSTED: ClassVar = 0  # these are as in misses.cuh
    STAGED: ClassVar = 1
    ANSWERED: ClassVar = 2
    STALLED: ClassVar = 3
    OPEN: ClassVar = 4
    PLACES: ClassVar = 7
    FAILED_FILE: ClassVar = 8
    ERROR: ClassVar = 9
    CPU_COST: ClassVar = 10
    NO_SHARE: ClassVar = NO_EXPERT

    words: Tensor  # int32: the hand-shake
    posted: Tensor  # int32 [places]: the experts to stage
    blobs: Tensor  # uint8: their blobs, side by side
    handed: Tensor  # int32 [T, K]: each pair's expert if the CPU has it, and else the layer's count of experts
    x: Tensor  # float16 [T, N]
    rows: Tensor  # float16 [T, K, N]
    first: int = NO_SHARE  # of a layer's experts that are the CPU's when they miss; or -1, for a split by costs

    @classmethod
    def place(cls, memory: Stack, shape: MissShape) -> "MissBuffer":
        rows, choices, width = shape.rows, shape.choices, shape.width
        return cls(
            words=memory.empty(16, dtype=torch.int32),
            posted=memory.empty(rows * choices, dtype=torch.int32),
            blobs=memory.empty(shape.blob_bytes, dtype=torch.uint8),
            handed=memory.empty(rows, choices, dtype=torch.int32),
            x=memory.empty(rows, width, dtype=torch.float16),
            rows=memory.empty(rows, choices, width, dtype=torch.float16),
        )
