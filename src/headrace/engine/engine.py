"""The engine: a loaded model, and the thread that runs requests on it."""

import gc
import logging
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from typing import Literal

import torch

from headrace.device.hardware import Hardware
from headrace.device.memory import release_card_caches
from headrace.engine.disk_cache import DiskCache
from headrace.engine.disk_folder import MODELS, DiskFolder
from headrace.engine.fingerprint import fingerprint
from headrace.engine.prefix_cache import PrefixCache
from headrace.engine.request_state import RequestState
from headrace.engine.scheduler import Scheduler
from headrace.engine.scoring import Scored, by_decode, by_prefill
from headrace.engine.snapshots import KeptSnapshots
from headrace.errors import ContextOverflowError, HeadraceError, ModelFileError, UnavailableError
from headrace.formats.checkpoint import Checkpoint
from headrace.formats.digests import content_digests, file_version, tensor_files
from headrace.formats.quantize import fill
from headrace.formats.watch import FileWatch
from headrace.images import Image, NoImages
from headrace.kernels.cpu_ops import pytorch_on_this_thread
from headrace.planner.planner import make_plan
from headrace.request import Event, Job, Request, Sampling, Status, check_tokens
from headrace.runner.load import Progress
from headrace.runner.runner import ModelRunner
from headrace.runner.sequence import SequenceState
from headrace.settings import Settings
from headrace.system import trim_heap

THREAD_NAME = "engine"
IDLE_S = 0.2  # after so long without a request, the expert caches take back what prefills borrowed

ScorePath = Literal["prompt", "decode"]

log = logging.getLogger("headrace")


class Engine:
    """A `request.EngineClient`. `hardware` lets tests and benchmarks imitate another machine.

    It takes the prefix cache that an earlier engine has left in `kept`, and leaves its own there when it closes.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: Settings,
        progress: Progress | None = None,
        hardware: Hardware | None = None,
        kept: KeptSnapshots | None = None,
    ) -> None:
        hardware = hardware or Hardware()
        self.plan = make_plan(checkpoint, settings, hardware, reused_bytes=kept.nbytes if kept else 0)
        config, self._primary = self.plan.config, self.plan.lanes[0].spec
        self.context, self.parallel = config.context, config.settings.parallel
        self.vocab_size = self.plan.stages[-1].network.vocab
        on_cpu = [stage for stage in self.plan.stages if self.plan.lanes[stage.spec.lane].spec.card is None]
        self._mapped_bytes = sum(each.dense_bytes + each.expert_bytes * (not config.caches_experts) for each in on_cpu)
        self._kept, self._hardware = kept, hardware
        self._turn = threading.Lock()  # held by whoever uses the runner
        self._wake = threading.Condition()
        self._closed = False
        self._fault: str | None = None
        self._has_crashed = False  # the fault may be the card's, which then cannot be waited for
        self._progress_at = time.monotonic()
        try:
            self._load(checkpoint, hardware, progress or (lambda stage, done, total: None))
            self._start_thread()
        except (HeadraceError, torch.OutOfMemoryError, MemoryError) as error:  # the caller may try again
            _clear_frames(error)
            self._free()
            raise

    def _load(self, source: Checkpoint, hardware: Hardware, progress: Progress) -> None:
        config = self.plan.config
        with pytorch_on_this_thread():  # on a busy machine, its workers make this many times slower
            fill(config.checkpoint, partial(progress, "Quantizing"))
        self.files = FileWatch([config.checkpoint, *config.companions])
        paths, disk = tensor_files([source, *config.companions]), None
        if config.settings.disk_cache:
            folder = DiskFolder(config.settings.disk_cache_dir, config.settings.disk_cache)
            digests = content_digests(paths, folder.path / MODELS, partial(progress, "Hashing the model, once"))
            disk = DiskCache(folder, fingerprint(self.plan, digests))
        self._fingerprint = fingerprint(self.plan, list(map(file_version, paths))) if self._kept else None
        self.runner = ModelRunner(self.plan, hardware, progress)
        self.timeline = self.runner.model.timeline
        with self._using_runner():
            self._scheduler = Scheduler(self.runner, self.files, PrefixCache(self.runner, self.files, disk))
            if self._kept is not None:
                if self._kept.fingerprint == self._fingerprint:
                    self._scheduler.prefixes.adopt(self._kept.snapshots)
                self._kept.snapshots = []  # before the experts need their RAM
            self.runner.load_experts(progress)

    def _start_thread(self) -> None:
        ready: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=(ready,), name=THREAD_NAME, daemon=True)
        self._thread.start()
        try:
            ready.result()
        except BaseException:
            self._closed = True
            self._thread.join()
            raise

    def _run(self, ready: Future[None]) -> None:
        """The first products are on this thread too: each thread that makes any keeps a cuBLAS handle on the card."""
        try:
            with self._using_runner():
                if self._primary.device.type == "cuda" and self._primary.fused:
                    self._warm_up()
                self.runner.capture_passes(self._hardware)
                self.runner.reclaim()
                self.runner.synchronize()
        except BaseException as error:
            ready.set_exception(error)
        else:
            ready.set_result(None)
            self._work()

    @contextmanager
    def _using_runner(self) -> Iterator[None]:
        threads = 1 if self._primary.native else self.plan.config.settings.threads
        with self._turn, self.runner.stream.current(), pytorch_on_this_thread(threads) if threads else nullcontext():
            yield

    def _warm_up(self) -> None:
        """cuBLAS and PyTorch load their kernels on first use."""
        tokens = [0] * min(self.context, self.plan.config.sub_chunk, 256)
        with self._scratch_sequence(tokens) as sequence, self.runner.prefill(sequence, len(tokens)) as prefill:
            list(prefill.layers((), lambda blocks, position: None, shared=False))
        for counts in self.runner.model.use_counts:
            counts.restore()

    def submit(self, request: Request, deliver: Callable[[Event], None]) -> Job:
        length = len(request.prompt)
        if length >= self.context:
            raise ContextOverflowError(length, self.context)
        check_tokens(request.prompt, self.vocab_size)
        check_tokens(list(request.sampling.logit_bias) or [0], self.vocab_size, "logit_bias token")
        if request.max_tokens is not None and request.max_tokens < 1:
            raise HeadraceError(f"max_tokens is {request.max_tokens}, but must be at least 1")
        if not 0 <= request.replayed < length:
            raise HeadraceError(f"replayed is {request.replayed}, but the prompt has {length} tokens")
        self._check_images(request.images, length - request.replayed)
        limit = min(self.context, length + (request.max_tokens or self.context))
        state = RequestState(request, deliver, SequenceState(request.prompt, limit, request.images), limit)
        with self._wake:
            self._check_open()
            if not self._scheduler.has_work:
                self._progress_at = time.monotonic()
            self._scheduler.waiting.append(state)
            self._wake.notify()
        return state

    def _check_images(self, images: Sequence[Image], length: int) -> None:
        config, end = self.plan.config, 0
        if images and isinstance(config.images, NoImages):
            raise config.images.refusal()
        for image in images:
            if not (end <= image.start and (end := image.end) <= length and 0 < image.tokens <= config.image_tokens):
                raise HeadraceError(
                    f"images must lie in the prompt in order, in 1 to {config.image_tokens} tokens each"
                )

    def _check_open(self) -> None:
        if self._fault:
            raise UnavailableError(f"the engine has stopped: {self._fault}")
        if self._closed:
            raise UnavailableError("the model is closed")

    def _work(self) -> None:
        scheduler = self._scheduler
        try:
            while not self._closed:
                with self._wake:
                    busy = self._wake.wait_for(lambda: self._closed or scheduler.has_work, IDLE_S)
                with self._using_runner():
                    while scheduler.has_work and not self._closed:
                        scheduler.turn()
                        self._progress_at = time.monotonic()
                    if not busy:
                        self.files.poll()
                        self._while_idle()
            with self._using_runner():
                for state in [*scheduler.running, *scheduler.waiting]:
                    scheduler.finish(state, "cancelled")
                self._save_use_counts()
        except Exception as error:
            self._has_crashed = not isinstance(error, ModelFileError)
            log.error("The engine has stopped: %s", error, exc_info=self._has_crashed)
            with self._wake:
                self._fault = str(error).splitlines()[0] if str(error) else type(error).__name__
            for state in [*scheduler.running, *scheduler.waiting]:
                scheduler.report(state, "error", error)
        scheduler.flush()

    def _while_idle(self) -> None:
        try:
            self.runner.while_idle()
        except ModelFileError as error:  # the disk may be back when a request needs it
            log.warning("The expert cache could not be filled: %s", error)
        self._save_use_counts()

    def _save_use_counts(self) -> None:
        for counts in self.runner.model.use_counts:
            counts.save()

    def score(
        self,
        tokens: Sequence[int],
        *,
        path: ScorePath = "prompt",
        last: int | None = None,
        images: Sequence[Image] = (),
    ) -> Iterator[Scored]:
        """The logits and experts of the last positions, or of all."""
        wanted = range(len(tokens))[-(last or len(tokens)) :]
        with closing(self.trace(tokens, path, [wanted], images)) as runs:
            yield from (Scored(run.logits, run.experts[-len(run.logits) :]) for run in runs if len(run.logits))

    def trace(
        self, tokens: Sequence[int], path: ScorePath, wanted: Sequence[range], images: Sequence[Image] = ()
    ) -> Generator[Scored]:
        """The experts of all positions, and the logits of those wanted.

        Runs on the caller's thread once no request is under way. Requests wait until it is exhausted or closed.
        """
        self._check_open()
        check_tokens(tokens, self.vocab_size)
        if len(tokens) > self.context:
            raise ContextOverflowError(len(tokens), self.context)
        self._check_images(images, len(tokens))
        with self._using_runner(), self._scratch_sequence(tokens, images) as sequence:
            self.files.check()
            yield from (by_prefill if path == "prompt" else by_decode)(self.runner, sequence, wanted)
            self.files.check()

    @contextmanager
    def _scratch_sequence(self, tokens: Sequence[int], images: Sequence[Image] = ()) -> Iterator[SequenceState]:
        sequence = SequenceState(tokens, len(tokens), images)
        sequence.slot = 0
        self.runner.free(0)
        self.runner.set_sampling(0, Sampling(temperature=0), 0)
        self.runner.set_positions(sequence)
        self.runner.clear(0)
        try:
            yield sequence
        finally:
            self.runner.free(0)

    def record_timeline(self) -> None:
        self.timeline.recording = True

    def status(self) -> Status:
        scheduler, runner = self._scheduler, self.runner
        return Status(
            fault=self._fault,
            stalled_s=time.monotonic() - self._progress_at if scheduler.has_work else 0.0,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            host_bytes=self._mapped_bytes
            + sum(shard.link.store.nbytes for shard in runner.model.streaming_shards.values()),
            prefix_cache_bytes=scheduler.prefixes.nbytes,
            lanes=runner.lane_statuses(),
            mapped_bytes=self._mapped_bytes,
        )

    def placement(self) -> Sequence[bytes]:
        return self.runner.placement()

    def close(self) -> None:
        """Cancels the requests under way, finishes the disk cache's writes, and frees the memory."""
        with self._wake:
            if self._closed:
                return
            self._closed = True
            self._wake.notify()
        self._thread.join()
        self._free()

    def _free(self) -> None:
        """Also after a load that has failed part of the way."""
        cards = {lane.spec.device for lane in self.plan.lanes if lane.spec.device.type == "cuda"}
        if not self._has_crashed:
            if hasattr(self, "runner"):
                self.runner.finish_copies()
            for card in cards:
                torch.cuda.synchronize(card)
            if hasattr(self, "_scheduler"):
                self._close_prefix_cache()
        for name in ("_scheduler", "runner", "files"):
            vars(self).pop(name, None)
        gc.collect()
        trim_heap()
        if cards and not self._has_crashed:
            release_card_caches(is_idle=all(thread.name != THREAD_NAME for thread in threading.enumerate()))
            for card in cards if self._kept else ():  # a server, whose process has no other use for its cards
                self._hardware.rest(card)

    def _close_prefix_cache(self) -> None:
        snapshots = self._scheduler.prefixes.close()
        if self._kept is not None:
            self._kept.fingerprint, self._kept.snapshots = self._fingerprint, snapshots


def _clear_frames(error: BaseException | None) -> None:
    """A traceback keeps its frames' variables, and with them the memory that they refer to."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
