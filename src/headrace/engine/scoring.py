"""Logits for given tokens, through the prompt path or through decode."""

from collections.abc import Generator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.engine.decoder import Decoder
from headrace.engine.reader import Reader
from headrace.engine.scheduler import NOT_FINITE_MESSAGE
from headrace.engine.sequence import History
from headrace.errors import HeadraceError


@dataclass(frozen=True)
class Scored:
    """A run of consecutive positions."""

    logits: NDArray[np.float32]  # [positions, vocabulary]
    experts: NDArray[np.int16]  # [positions, layers, K]


def _scored(logits: Tensor, experts: Tensor) -> Scored:
    values = logits.to("cpu", copy=True).numpy()
    if not np.isfinite(values).all():
        raise HeadraceError(NOT_FINITE_MESSAGE)
    return Scored(values, experts.cpu().numpy().astype(np.int16))


def by_prompt(reader: Reader, history: History, first: int) -> Generator[Scored]:
    while (start := history.seen) < history.length:
        with reader.open(history, reader.next_loan(history, history.length), (), shared=False) as reading:
            run, row = reading.run, max(0, first - start)
            chosen = [run.routing.experts[row:].to("cpu", copy=True) for _ in reading.layers(lambda blocks, at: None)]
            experts, done = torch.stack(chosen, dim=1), 0
            for logits in run.logits(row) if len(experts) else ():
                yield _scored(logits, experts[done : done + len(logits)])
                done += len(logits)


def by_decode(decoder: Decoder, history: History, first: int) -> Generator[Scored]:
    machine = decoder.machine
    while history.seen < history.length:
        (sampled,) = decoder.step([(history, [])], lambda: None)
        if history.seen > first:
            yield _scored(sampled.logits(0)[None], machine.resident.chosen[None, : len(machine.network.layers), 0])
