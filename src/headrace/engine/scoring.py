"""Logits for given tokens, through the prompt path or through decode."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.engine.decoder import Decoder
from headrace.engine.prompt_pass import SCORED_ROWS
from headrace.engine.reader import Reader
from headrace.engine.scheduler import NOT_FINITE_MESSAGE
from headrace.engine.sequence import History
from headrace.errors import HeadraceError


@dataclass(frozen=True)
class Scored:
    """A run of consecutive positions."""

    logits: NDArray[np.float32]  # [those of the positions that were wanted, vocabulary]
    experts: NDArray[np.int16]  # [positions, layers, K]


def _scored(logits: Tensor, experts: Tensor) -> Scored:
    values = logits.to("cpu", copy=True).numpy()
    if not np.isfinite(values).all():
        raise HeadraceError(NOT_FINITE_MESSAGE)
    return Scored(values, experts.cpu().numpy().astype(np.int16))


def by_prompt(reader: Reader, history: History, wanted: Sequence[range]) -> Generator[Scored]:
    """The head takes rows on a grid, so that their bits do not depend on which are wanted."""
    nothing = torch.empty(0, reader.network.vocab)
    while (start := history.seen) < history.length:
        loan = reader.next_loan(history, history.length, keep_rows=True)
        with reader.open(history, loan, (), shared=False) as reading:
            chosen = [experts() for experts in reading.layers(lambda blocks, at: None)]
            run = reading.run
            for index, experts in enumerate(torch.stack(chosen, dim=1).split(SCORED_ROWS)):
                first = index * SCORED_ROWS
                rows = [row for row in range(len(experts)) if any(start + first + row in span for span in wanted)]
                with run.ops.scratch.scope():
                    yield _scored(run.logits(first).cpu()[rows] if rows else nothing, experts)


def by_decode(decoder: Decoder, history: History, wanted: Sequence[range]) -> Generator[Scored]:
    while (position := history.seen) < history.length:
        (sampled,) = decoder.step([(history, [])], lambda: None)
        logits = sampled.logits(0)[None][: any(position in span for span in wanted)]
        yield _scored(logits, decoder.chosen()[None])
