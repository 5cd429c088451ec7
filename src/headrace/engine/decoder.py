"""The host's side of decode: it writes a step's rows, replays a graph, and reads the samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from headrace.engine.forward import Forward
from headrace.engine.machine import Machine
from headrace.engine.resident import ROW_WORDS
from headrace.engine.sequence import History
from headrace.kernels.cpu.tape import Tape
from headrace.kernels.operands import MAX_STEP_ROWS, Residual, aligned
from headrace.kernels.streams import HostBuffer
from headrace.settings import MAX_DRAFTS


@dataclass(frozen=True)
class Sampled:
    """For one sequence: the token after each accepted row, and those rows' logits, which last until the next step."""

    tokens: list[int]
    all_logits: Tensor
    first_row: int

    def logits(self, index: int) -> Tensor:
        return self.all_logits[self.first_row + index]


class Decoder:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.ops, resident = machine, machine.decode_ops, machine.resident
        self.forward = Forward(resident, self.ops, machine.dispatch)
        sizes = [len(resident.inputs), 2 * MAX_STEP_ROWS, MAX_DRAFTS * MAX_STEP_ROWS]
        self._buffer = HostBuffer.for_device(4 * sum(sizes), machine.stream)
        self._inputs, self._outputs, self._drafts = self._buffer.mapped.view(torch.int32).split(sizes)
        inputs, outputs, drafts = (part.numpy() for part in self._buffer.host.view(torch.int32).split(sizes))
        self._rows, self._ngrams = inputs[:ROW_WORDS].reshape(3, -1), inputs[ROW_WORDS:].view(np.uint8)
        self._results, self._guesses = outputs.reshape(2, -1), drafts.reshape(MAX_DRAFTS, -1)
        choices = machine.choices
        self._steps: dict[int, Callable[[], Tensor]] = {
            count: partial(self._step, count) for count in range(1, choices.step_rows + 1)
        }
        self._drafters: dict[int, Callable[[], Tensor]] = {
            count: partial(self.forward.draft, count) for count in range(1, choices.settings.parallel + 1)
        }
        self.uses_graphs = machine.steps_without_host and choices.device.type == "cuda"
        if self.uses_graphs:
            self._capture(self._steps)
            self._capture(self._drafters if machine.network.mtp else {})
        elif isinstance(tape := self.ops.call, Tape):
            for functions in self._steps, self._drafters:
                functions.update({count: tape.replayed(function) for count, function in functions.items()})

    def _capture(self, functions: dict[int, Callable[[], Tensor]]) -> None:
        def replay(graph: torch.cuda.CUDAGraph, logits: Tensor) -> Tensor:
            graph.replay()
            return logits

        for count, function in functions.items():
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(capture_error_mode="relaxed")
            with self.ops.scratch.scope():
                functions[count] = partial(replay, graph, function())
            graph.capture_end()

    def _upload(self, count: int) -> None:
        words = ROW_WORDS + aligned(count * self.machine.network.ngram_bytes, 16) // 4
        self.ops.dense.move(self.machine.resident.inputs[:words], self._inputs[:words])

    def _download(self) -> None:
        self.ops.dense.move(self._outputs, self.machine.resident.outputs.flatten())

    def _step(self, count: int) -> Tensor:
        self._upload(count)
        logits = self.forward.step(count)
        self._download()
        return logits

    def first(self, history: History, residual: Residual) -> Sampled:
        """Sample after a prompt, whose last row is `residual`."""
        self._rows[:, 0] = history.tokens[-1], history.slot, history.length - 1
        self._upload(0)
        with self.ops.scratch.scope():
            logits = self.forward.sample(residual)
        self._download()
        self.machine.stream.synchronize()
        return Sampled([int(self._results[0, 0])], logits, 0)

    def step(self, runs: Sequence[tuple[History, list[int]]], meanwhile: Callable[[], None]) -> list[Sampled]:
        """Run each history's next token and its drafts, and advance `seen` over the accepted ones."""
        table, size, firsts = self.machine.network.ngram_table, self.machine.network.ngram_bytes, [0]
        for history, drafts in runs:
            first, end, seen = firsts[-1], firsts[-1] + 1 + len(drafts), history.seen
            self.machine.context.grow(history.slot, seen + end - first)
            self._rows[0, first:end] = [history.tokens[seen], *drafts]
            self._rows[1, first:end] = history.slot
            self._rows[2, first:end] = range(seen, seen + end - first)
            if table is not None:
                before = history.tokens[max(0, seen - table.reach) : seen].tolist()
                rows = self._ngrams[first * size : end * size].reshape(-1, table.row_bytes)
                table.read(self._rows[0, first:end], before, rows)
            firsts.append(end)
        self.machine.lane.before_step()
        with self.ops.scratch.scope():
            logits = self._steps[firsts[-1]]()
        meanwhile()
        self.machine.stream.synchronize()
        (samples, accepted), results = self._results.tolist(), []
        for (history, _), first, end in zip(runs, firsts, firsts[1:], strict=False):
            kept = sum(accepted[first:end])
            history.seen += kept
            results.append(Sampled(samples[first : first + kept], logits, first))
        return results

    def draft(self, histories: Sequence[History], depth: int, meanwhile: Callable[[], None]) -> list[list[int]]:
        """The MTP head's guesses at the tokens after each history's next one."""
        for row, history in enumerate(histories):
            self.machine.context.grow(history.slot, history.seen + depth)
            self._rows[:, row] = history.tokens[history.seen], history.slot, history.seen
        self.machine.lane.settle()
        self._upload(0)
        tokens = self.machine.resident.inputs[:MAX_STEP_ROWS]
        for guesses in self._drafts.view(MAX_DRAFTS, -1)[:depth]:
            with self.ops.scratch.scope():
                self._drafters[len(histories)]()
            self.ops.dense.move(guesses, tokens)
        meanwhile()
        self.machine.stream.synchronize()
        return self._guesses[:depth, : len(histories)].T.tolist()
