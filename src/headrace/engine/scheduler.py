"""The scheduler: it prefills one prompt at a time, and between its layers the other requests decode together."""

import logging
import secrets
import time
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from headrace.engine.drafting import Drafter
from headrace.engine.prefix_cache import PrefixCache
from headrace.engine.request_state import RequestState
from headrace.errors import HeadraceError, ModelFileError
from headrace.formats.watch import FileWatch
from headrace.kernels.sampling.reference import NOT_FINITE, NOTHING_ALLOWED
from headrace.layers.batch import Stateful
from headrace.request import MIN_SNAPSHOT_GAP, Echo, Event, Finish, Progress, Reason, Token
from headrace.runner.decode import Sampled
from headrace.runner.prefill_pass import SCORED_ROWS, PrefillPass
from headrace.runner.runner import ModelRunner
from headrace.sizes import cdiv

SNAPSHOT_INTERVAL = 16384
PREFILL_SLICE_S = 0.04  # a prefill runs so long between the other requests' steps, in whole layers
MAX_OVERTAKES = 3  # a prompt waits for so many passes of shorter ones before it gets its own
NOT_FINITE_MESSAGE = "the model gave logits that are not finite: its file is probably damaged, so download it again"

Pass = Generator[None, None, Reason | None]  # yields after each layer, and returns why the request ends, if it does

log = logging.getLogger("headrace")


class Scheduler:
    """All but appending to `waiting` happens on one thread."""

    def __init__(self, runner: ModelRunner, files: FileWatch, prefixes: PrefixCache) -> None:
        self.runner = runner
        self.files = files
        self.drafter, self.prefixes = Drafter(runner), prefixes
        self.waiting: deque[RequestState] = deque()
        self.running: list[RequestState] = []
        self._pass: tuple[RequestState, Pass] | None = None
        self._outbox: deque[tuple[RequestState, Event]] = deque()

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self.running)

    @property
    def _is_decoding(self) -> bool:
        return any(not state.is_prefilling for state in self.running)

    def turn(self) -> None:
        """Some layers of the current pass, then one decode step."""
        self.files.poll()
        for state in [*self.waiting, *self.running]:
            if state.cancelled:
                self.finish(state, "cancelled")
        if self._pass is None:
            self._admit()
            if prefilling := [state for state in self.running if state.is_prefilling]:
                chosen = _next_prefill(prefilling)
                self._pass = chosen, self._prefill(chosen)
        if self._pass is not None:
            self._advance(*self._pass)
        batch = [each for each in self.running if not each.is_prefilling and self.runner.can_step(each.sequence)]
        if batch:
            try:
                self._decode(batch[: 1 if self._pass and not self.runner.can_start_pages(len(batch)) else None])
            except Exception as error:
                self._fail(batch, error)
        if not batch or self._pass or not self.runner.uses_graphs or any(each.finished for each in batch):
            self.flush()

    def flush(self) -> None:
        """Events wait until the card has its next work, since delivering them wakes other threads."""
        while self._outbox:
            state, event = self._outbox.popleft()
            try:
                state.deliver(event)
            except Exception:
                log.exception("A request's receiver failed.")
                state.cancel()

    def _admit(self) -> None:
        """A request starts once its longest possible context has room, so that it cannot run out on the way."""
        while self.waiting and len(self.running) < self.runner.config.settings.parallel:
            state = self.waiting[0]
            if self.running and not self.runner.has_room([self._reach(each) for each in (*self.running, state)]):
                return
            taken = {other.sequence.slot for other in self.running}
            state.sequence.slot = min(set(range(len(taken) + 1)) - taken)
            self.running.append(state)
            self.waiting.popleft()
            try:
                self._start(state)
            except Exception as error:
                self._fail([state], error)

    def _reach(self, state: RequestState) -> int:
        return min(state.limit + self.runner.config.settings.spec, self.runner.config.context)

    def _start(self, state: RequestState) -> None:
        sequence, sampling = state.sequence, state.request.sampling
        self.files.check()
        state.started_at = time.perf_counter()
        seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        self.runner.set_sampling(sequence.slot, sampling, seed)
        self.runner.set_positions(sequence)
        state.is_miscounted = state.request.replayed > 0
        if state.request.echoes:
            self.runner.clear(sequence.slot)
        else:
            self.prefixes.restore(sequence, state.request.snapshot_at if sequence.length == state.prompt_length else ())
        state.cached_tokens = sequence.computed_tokens
        self._outbox.append((state, Progress(sequence.computed_tokens, sequence.computed_tokens)))
        if sequence.computed_tokens >= state.prompt_length:
            state.first_token_at = time.perf_counter()

    def _advance(self, state: RequestState, layers: Pass) -> None:
        until = time.perf_counter() + PREFILL_SLICE_S
        try:
            next(layers)
            while self._is_decoding:
                self.runner.synchronize()
                if time.perf_counter() >= until:
                    break
                next(layers)
        except StopIteration as stop:
            self._pass = None
            if stop.value is not None:
                self.finish(state, stop.value)
        except Exception as error:
            self._pass = None
            self._fail([state], error)

    def _prefill(self, state: RequestState) -> Pass:
        """One pass. After the last, the first token is sampled."""
        sequence, keys, ending = state.sequence, state.sequence.keys, None
        yield from self.runner.encode_images(sequence, shared=self._is_decoding)
        prefill = self.runner.prefill(sequence, state.prompt_length, one_pass=state.request.echoes)
        start, end = sequence.computed_tokens, prefill.end
        grid = self.runner.config.sub_chunk
        # A snapshot needs a sub-chunk to end there, and only requested ones add an end. They add it even if no snapshot
        # is kept, since the ends decide the bits. A cache hit off the grid has moved them already.
        earliest = state.cached_tokens + MIN_SNAPSHOT_GAP if state.cached_tokens % grid else 0
        cuts = {at for at in state.request.snapshot_at if start < at <= end and at >= earliest}
        interval = cdiv(SNAPSHOT_INTERVAL, grid) * grid
        regular = range(start // interval * interval + interval + start % grid, end, interval)
        wanted = cuts | {at for at in (*regular, end) if at < sequence.length}
        snapshots = {at: snapshot for at in sorted(wanted) if (snapshot := self.prefixes.begin(keys[:at]))}

        def reached(blocks: Sequence[Stateful], position: int) -> None:
            if position in snapshots:
                self.prefixes.capture(snapshots[position], blocks, sequence.slot)

        try:
            with prefill, closing(prefill.layers(cuts, reached, shared=self._is_decoding)) as layers:
                for _ in layers:
                    yield
                if state.request.echoes:
                    yield from self._echo(state, prefill.last_pass, start, end)
                self._outbox.append((state, Progress(state.cached_tokens, end)))
                if end == sequence.length:
                    self._recount(state)
                    sampled = self.runner.sample_after(sequence, prefill, *state.masks(()))
                    state.first_token_at = time.perf_counter()
                    ending = self._emit(state, sampled)
                    self.flush()
                elif end == state.prompt_length:
                    state.first_token_at = time.perf_counter()
        finally:
            for snapshot in snapshots.values():
                self.prefixes.end(snapshot, sequence.slot if sequence.computed_tokens == end else None)
        return ending

    def _echo(self, state: RequestState, run: PrefillPass, start: int, end: int) -> Generator[None]:
        """Scores the prompt's tokens that follow a pass's positions, and yields to the other requests as it goes."""
        following, top = state.request.prompt[start + 1 : end + 1], state.request.top_logprobs or 0
        for first in range(0, len(following), SCORED_ROWS):
            with run.ops.scratch.scope():
                logits = run.logits(first).cpu().numpy()
                if not np.isfinite(logits).all():
                    raise ModelFileError(NOT_FINITE_MESSAGE)
                pairs = zip(following[first:], logits, strict=False)
                self._outbox.append((state, Echo([_scored(token, row, top) for token, row in pairs])))
            yield

    def _decode(self, batch: list[RequestState]) -> None:
        failures: dict[RequestState, Exception] = {}

        def find_masks() -> list[bytes | None]:
            """The step is under way, so a request whose grammar fails stays in it."""
            masks: list[bytes | None] = []
            for state, own in zip(batch, drafts, strict=True):
                try:
                    masks += state.masks(own)
                except Exception as error:
                    failures[state] = error
                    masks += [None] * (1 + len(own))
            return masks

        for state in batch:
            self._recount(state)
        replaying, sequences = [state for state in batch if state.is_replaying], [state.sequence for state in batch]
        began = time.perf_counter()
        with self.runner.stepping(sequences):
            drafts = self.drafter.propose(batch)
            results = self.runner.decode(list(zip(sequences, drafts, strict=True)), self.flush, find_masks)
        self.drafter.observe(drafts, [len(result.tokens) - 1 for result in results], time.perf_counter() - began)
        for state, sampled in zip(batch, results, strict=True):
            try:
                if state in failures:
                    raise failures[state]
                if state not in replaying and (ending := self._emit(state, sampled)):
                    self.finish(state, ending)
            except Exception as error:
                self._fail([state], error)

    def _recount(self, state: RequestState) -> None:
        if state.is_miscounted and not state.is_replaying:
            self.runner.recount(state.sequence.slot, state.sequence.tokens[state.prompt_length :])
            state.is_miscounted = False

    def _emit(self, state: RequestState, sampled: Sampled) -> Reason | None:
        request, sequence = state.request, state.sequence
        for index, token in enumerate(sampled.tokens):
            if token == NOT_FINITE:
                raise ModelFileError(NOT_FINITE_MESSAGE)
            if token == NOTHING_ALLOWED:
                if request.constraint is not None:
                    request.constraint.allowed()  # which names the cause, if the grammar failed while it looked ahead
                raise HeadraceError("the grammar allows no token here")
            if token in request.stop_tokens:  # never drafted, so it is the step's last sample and has not been run
                if request.steering is None or (other := request.steering.instead_of_stop()) is None:
                    self.files.check()
                    if request.echoes:
                        self._outbox.append((state, _scored(token, sampled.logits(index), request.top_logprobs or 0)))
                    return "stop"
                token = other
                state.is_miscounted = True
            sequence.append(token)
            top = request.top_logprobs
            self._outbox.append((state, Token(token) if top is None else _scored(token, sampled.logits(index), top)))
            for constraint in (request.steering, request.constraint):
                if constraint is not None:
                    constraint.advance(token)
        if sequence.length < state.limit:
            return None
        self.files.check()
        return "length"

    def _fail(self, states: Sequence[RequestState], error: Exception) -> None:
        """Raises if the card itself has failed."""
        if not isinstance(error, HeadraceError):
            log.error("A request failed.", exc_info=error)
        self.runner.synchronize()
        for state in states:
            self.finish(state, "error", error)

    def finish(self, state: RequestState, reason: Reason, error: Exception | None = None) -> None:
        if state.finished:
            return
        interrupted = self._pass is not None and self._pass[0] is state
        if self._pass is not None and interrupted:
            self._pass[1].close()
            self._pass = None
        if state in self.running:
            sequence = state.sequence
            if is_saved := error is None and not interrupted and sequence.computed_tokens > 0:
                self.prefixes.save(sequence)
            # The next request takes slot 0, and most likely goes on from here.
            stays = is_saved and self.running == [state] and sequence.slot == 0 and self.prefixes.store.capacity
            self.runner.free(sequence.slot, sequence if stays else None)
        self.report(state, reason, error)

    def report(self, state: RequestState, reason: Reason, error: Exception | None) -> None:
        """Ends a request without touching the card."""
        state.finished, now = True, time.perf_counter()
        (self.running if state in self.running else self.waiting).remove(state)
        first_token_at = state.first_token_at or now
        finish = Finish(
            reason=reason,
            error=error,
            cached_tokens=state.cached_tokens,
            prompt_s=first_token_at - state.started_at,
            decode_s=now - first_token_at,
            drafted=state.drafted,
            accepted=state.accepted,
        )
        self._outbox.append((state, finish))


def _next_prefill(states: Sequence[RequestState]) -> RequestState:
    """The prompt that gets the next pass: the shortest, unless one has been overtaken too often."""
    chosen = max(states, key=lambda state: state.overtaken)
    if chosen.overtaken < MAX_OVERTAKES:
        chosen = min(states, key=lambda state: state.prompt_length - state.sequence.computed_tokens)
    for state in states:
        state.overtaken = 0 if state is chosen else state.overtaken + 1
    return chosen


def _scored(token: int, logits: NDArray[np.float32], top: int) -> Token:
    """Log-probabilities are the model's own, before any sampling setting."""
    values = logits - logits.max()
    values -= np.log(np.exp(values).sum())
    best = np.argpartition(-values, min(top, len(values) - 1))[:top]
    ranked = sorted(((int(i), float(values[i])) for i in best), key=lambda item: (-item[1], item[0]))
    return Token(token, float(values[token]), tuple(ranked))
