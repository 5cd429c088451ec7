"""The model runner: everything that the scheduler asks of a loaded model."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack

import numpy as np
import torch
from numpy.typing import NDArray

from headrace.device.hardware import Hardware
from headrace.device.streams import Stream
from headrace.layers.batch import Stateful
from headrace.request import LaneStatus, Sampling
from headrace.runner.decode import DecodeRunner, Run, Sampled
from headrace.runner.encoder import ImageEncoder
from headrace.runner.homes import load_experts, pin_buffers
from headrace.runner.load import LoadedModel, Progress
from headrace.runner.masks import Masks
from headrace.runner.pipeline import MOST_PASSES, Pipeline
from headrace.runner.plan import Plan
from headrace.runner.prefill import PrefillRunner
from headrace.runner.sequence import SequenceState, SlotContents

Extent = tuple[Stream, int, int]  # part of a sequence's state: the stream that orders its use, its address and size


class ModelRunner:
    """Call it from one thread at a time, with `stream` current. That is the last stage's, which samples."""

    def __init__(self, plan: Plan, hardware: Hardware, progress: Progress) -> None:
        self.plan, self.config = plan, plan.config
        self.model = LoadedModel(plan, hardware, progress)
        self.stages = self.model.stages
        self.stream = self.stages[-1].stream
        self._sampler = self.stages[-1].buffers.sampler
        self._prefills = [PrefillRunner(stage, plan.config) for stage in self.stages]
        self._decoders: list[DecodeRunner] = []
        for stage in reversed(self.stages):
            last = self._decoders[-1] if self._decoders else None
            with stage.stream.current():
                self._decoders.insert(0, DecodeRunner(stage, plan.config, last))
        lane, self._lagging = plan.stages[0].spec.lane, set[int]()  # the slots whose lags are not all 0
        first = plan.lanes[lane].spec, self.stages[0], self.model.pools[lane]
        self._encoder = ImageEncoder(self.config, *first, hardware) if self.config.encoder else None
        pin_buffers(self.model, hardware)
        self.uses_graphs = self._decoders[-1].uses_graphs
        self.blocks = [block for stage in self.stages for block in stage.network.blocks]
        self.contents = [SlotContents() for _ in range(plan.config.settings.parallel)]
        self._streams = {id(block): stage.stream for stage in self.stages for block in stage.network.blocks}

    def load_experts(self, progress: Progress) -> None:
        """The last step of a start. They take what the driver will still pin, so all other buffers must exist."""
        load_experts(self.model, progress)
        for decoder in reversed(self._decoders):
            with decoder.stage.stream.current():
                decoder.capture()

    def capture_passes(self, hardware: Hardware) -> None:
        """Call it after a first pass. With further lanes, a pass is bound by their links and not by its launches."""
        if len(self.plan.lanes) == 1:
            self._prefills[0].capture(hardware)

    def has_room(self, lengths: Sequence[int]) -> bool:
        """Whether a further sequence and those running can all grow to these lengths, the new one's being the last."""
        for stage in self.stages:
            cache = stage.kv_cache
            least = stage.plan.workspace(0, self.config.sub_chunk, self.config.context).least_bytes
            promised = [cache.layout.pool_bytes(length) for length in lengths]
            if max(sum(promised), cache.nbytes + promised[-1]) + least > len(cache.pool.memory):
                return False
        return True

    def can_step(self, sequence: SequenceState) -> bool:
        """False only while a prefill has borrowed the room that its KV cache would grow into."""
        length = sequence.computed_tokens + self.config.settings.spec + 1
        return all(stage.kv_cache.can_grow(sequence.slot, length) for stage in self.stages)

    def can_start_pages(self, count: int) -> bool:
        return all(stage.kv_cache.can_start_pages(count) for stage in self.stages)

    def set_sampling(self, slot: int, sampling: Sampling, seed: int) -> None:
        self._sampler.start(slot, sampling, seed)

    def set_positions(self, sequence: SequenceState) -> None:
        """They follow from the prompt alone, so no snapshot holds them."""
        if sequence.images or sequence.slot in self._lagging:
            (self._lagging.add if sequence.images else self._lagging.remove)(sequence.slot)
            for stage in self.stages:
                lags = stage.buffers.lags
                assert lags is not None
                with stage.stream.current():
                    lags[sequence.slot].copy_(torch.from_numpy(sequence.lags(lags.shape[1])))

    def encode_images(self, sequence: SequenceState, shared: bool) -> Generator[None]:
        """Those that the sequence's next prefill needs."""
        if self._encoder is not None:
            yield from self._encoder.encode(sequence, shared)

    def recount(self, slot: int, generated: NDArray[np.int32]) -> None:
        self._sampler.recount(slot, generated)

    def clear(self, slot: int) -> None:
        for stage in self.stages:
            with stage.stream.current():
                for tensor in stage.network.recurrent:
                    tensor[slot].zero_()

    def grow(self, slot: int, length: int) -> None:
        for stage in self.stages:
            stage.kv_cache.grow(slot, length)

    def truncate(self, slot: int, length: int) -> None:
        for stage in self.stages:
            stage.kv_cache.truncate(slot, length)

    def free(self, slot: int, ended: SequenceState | None = None) -> None:
        """The `ended` sequence stays for the slot's next one, unless its pages would waste room."""
        if ended is not None and all(stage.kv_cache.is_compact(slot) for stage in self.stages):
            self.contents[slot].tokens = ended.keys[: ended.computed_tokens]
        else:
            self.contents[slot] = SlotContents()
        self.truncate(slot, len(self.contents[slot].tokens))
        for pool in self.model.pools.values():  # for `lane_statuses`, which must not touch a card
            with pool.stream.current():
                pool.cache.refresh()
            pool.cache.count_uses()

    def page_extents(self, slot: int, page: int) -> Iterator[Extent]:
        return ((stage.stream, *extent) for stage in self.stages for extent in stage.kv_cache.extents(slot, page))

    def state_extents(self, slot: int, block: Stateful) -> Iterator[Extent]:
        return ((self._streams[id(block)], tensor[slot].data_ptr(), tensor[slot].nbytes) for tensor in block.recurrent)

    def prefill(self, sequence: SequenceState, end: int, one_pass: bool = False) -> Pipeline:
        """The sequence's next tokens, up to position `end` at most. Nothing runs until its `layers` are asked for."""
        start, caches = sequence.computed_tokens, [stage.kv_cache for stage in self.stages]
        if any(image not in sequence.image_rows for image in sequence.images_in(start, end)):
            end = min(end, start + self.config.longest_pass)
        others = [cache.nbytes - cache.layout.pool_bytes(start) for cache in caches]
        bounds = self.plan.passes(start, end, others, 1 if one_pass or len(self.stages) == 1 else MOST_PASSES)
        return Pipeline(self._prefills, self.model.pools, sequence, bounds)

    def sample_after(self, sequence: SequenceState, prefill: Pipeline, mask: bytes | None) -> Sampled:
        for stage in self.stages[:-1]:  # their upkeep may still be reading the last step's results
            stage.stream.synchronize()
        return self._decoders[-1].sample(sequence, prefill.last_pass.residual[-1:], mask)

    def stepping(self, sequences: Sequence[SequenceState]) -> ExitStack:
        """Surrounds `draft` and `decode`, so that little of the host's work lies between the two."""
        with ExitStack() as step:
            for decoder in self._decoders:
                with decoder.stage.stream.current():
                    decoder.begin(sequences, step)
            return step.pop_all()

    def decode(
        self, runs: Sequence[Run], meanwhile: Callable[[], None], find_masks: Callable[[], Masks] = list
    ) -> list[Sampled]:
        """Run each sequence's next token and its drafts, and count the accepted ones as computed.

        On a card both functions are called while the step runs.
        """
        *earlier, last = self._decoders
        for decoder, later in zip(earlier, self.stages[1:], strict=True):
            with decoder.stage.stream.current():
                decoder.launch(runs, find_masks)
            later.stream.wait(decoder.stage.stream.record())
        logits = last.launch(runs, find_masks)
        ended = self.stream.record()
        last.keep_accepted()
        meanwhile()
        ended.synchronize()
        for decoder in earlier:
            with decoder.stage.stream.current():
                decoder.keep_accepted()
        results = last.results(logits)
        for (sequence, _), sampled in zip(runs, results, strict=True):
            sequence.computed_tokens += len(sampled.tokens)
        return results

    def draft(self, sequences: Sequence[SequenceState], depth: int) -> list[list[int]]:
        return self._decoders[-1].draft(sequences, depth)

    def last_routing(self) -> NDArray[np.int32]:
        """[layers with experts, K]: those of the last step's first row."""
        parts = []
        for stage in self.stages:
            with stage.stream.current():
                parts.append(stage.buffers.chosen[: len(stage.network.moe_layers), 0].cpu().numpy())
        return np.concatenate([part for part in parts if len(part)] or parts)

    def reclaim(self) -> None:
        """Give the expert caches back what prefills borrowed."""
        for pool in self.model.pools.values():
            if pool.has_unused_room:
                pool.reclaim()
                self.stream.wait(pool.stream.record())

    def while_idle(self) -> None:
        """Upkeep that is not worth a request's time."""
        self.reclaim()
        for shard in self.model.streaming_shards.values():
            if shard.migration is not None:
                shard.migration.while_idle()

    def finish_copies(self) -> None:
        """A link's thread may still be copying from an arena that is about to be freed."""
        for pool in self.model.pools.values():
            with pool.stream.current(), pool.cache.editing():
                pool.finish_copies()

    def synchronize(self) -> None:
        for lane in self.model.lanes:
            lane.stream.synchronize()

    def placement(self) -> list[bytes]:
        """By layer and expert, 1 + the lane that has it cached, or 0."""
        rows = []
        for stage in self.stages:
            lanes = [shard.lane for shard in stage.plan.spec.shards if not shard.is_helper]
            holders = np.max([(self.model.pools[lane].cache.slots >= 0) * (1 + lane) for lane in lanes], axis=0)
            rows += [
                row.tobytes()
                for row in holders.astype(np.uint8).reshape(len(stage.network.experts), stage.network.expert_count)
            ]
        return rows

    def lane_statuses(self) -> list[LaneStatus]:
        stages, statuses = {stage.plan.spec.lane: stage for stage in self.stages}, []
        for index, plan in enumerate(self.plan.lanes):
            stage, pool, shard = stages.get(index), self.model.pools[index], self.model.shards[index]
            dense, tallies = stage.plan.dense_bytes if stage else 0, pool.cache.host.tallies.numpy()
            lookups, misses = tallies.sum(0).tolist()
            fetched = int(tallies[:, 1] @ [layer.layout.nbytes for layer in shard.layers]) * shard.looks_up_on_card
            statuses.append(
                LaneStatus(
                    device=str(plan.spec.device),
                    budget_bytes=plan.nbytes + dense * (plan.spec.card is None),
                    dense_bytes=dense,
                    context_bytes=stage.kv_cache.nbytes if stage else 0,
                    cache_bytes=pool.cache.nbytes,
                    link_bytes=pool.link.nbytes + fetched if pool.link else 0,
                    lookups=lookups + (int(shard.misses.computed[0]) if shard.misses else 0),
                    hits=lookups - misses,
                    file_bytes=pool.link.store.file_bytes if pool.link else 0,
                )
            )
        return statuses
