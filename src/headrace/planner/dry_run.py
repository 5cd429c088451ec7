"""A dry run: a stage's real code on meta tensors, which shows its scratch and the kernels that it launches."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import Tensor

from headrace.device.compiler import Variant
from headrace.device.hardware import Hardware, Meter
from headrace.device.launcher import RecordingLauncher
from headrace.device.memory import Stack, aligned
from headrace.device.streams import CPU
from headrace.experts.cache import allocate_slot_table
from headrace.experts.dispatch import Dispatcher
from headrace.experts.lane import Lane
from headrace.experts.peer import Peer
from headrace.experts.shard import Shard
from headrace.experts.stored import StoredExperts
from headrace.experts.transfer import Channel
from headrace.formats.checkpoint import StoredTensor
from headrace.kernels.experts.gpu import DecodeExperts
from headrace.kernels.operands import MAX_STEP_ROWS, SHORT_TOKENS, Groups, LayerSlots, Mixture, Routing
from headrace.kernels.ops import Ops
from headrace.layers.layer import Layer, Routed
from headrace.runner import encoder
from headrace.runner.buffers import place_buffers
from headrace.runner.kv_cache import PageLayout
from headrace.runner.load import open_lane
from headrace.runner.plan import EngineConfig, LaneSpec, StagePlan, StageSpec, Workspace
from headrace.runner.prefill_pass import PrefillPass
from headrace.runner.step import DecodeStep
from headrace.sizes import cdiv

SPARE_BYTES = 8 << 20  # for the padding of sub-chunks, and layers whose types differ from the first one's
# Rings are measured in layers of their shard's experts. With a whole layer, a peer finishes each sub-chunk as it comes.
LEAST_RING, PEER_RING, PEER_RING_OF_LONG_PASS = 0.1, 0.75, 1.5


def on_meta(tensor: StoredTensor) -> Tensor:
    return torch.empty(tensor.nbytes, dtype=torch.uint8, device="meta")


class DryShard(Shard):
    """A shard that launches what a real one may, on experts that are nowhere."""

    def __init__(self, lane: Lane, layers: list[StoredExperts]) -> None:
        super().__init__(lane, layers)
        self._table = allocate_slot_table(lane.static, len(layers), layers[0].count if layers else 0)

    def decode(self, layer: int, x: Tensor, routing: Routing) -> Mixture:
        ops, stored = self.lane.decode_ops, self.layers[layer]
        assert isinstance(ops.experts, DecodeExperts)
        slots = LayerSlots(layer, stored.count, stored.layout, range(0), range(0))
        mixture = super().decode(layer, x, routing)
        ops.experts.fetch_and_multiply(x, routing, self._table, slots, mixture.rows, None, self.terms[layer])
        return mixture

    def group(self, layer: int, routing: Routing, rows: slice = slice(None)) -> Groups:
        """Any pass may have a short sub-chunk, whose experts the CPU may share."""
        groups, ops, count = super().group(layer, routing, rows), self.lane.prefill_ops, len(routing[rows].experts)
        if ops.experts.row_type == torch.float16:
            results = torch.empty(1, 1, self.layers[layer].layout.width, dtype=torch.float16, device="meta")
            self.lane.transfer.pick(results, routing.experts, range(0), results)
        return replace(groups, short=[slice(0, min(count, SHORT_TOKENS))])

    def _multiply(self, ops: Ops, layer: int, x: Tensor, groups: Groups, out: Tensor) -> None:
        stored = self.layers[layer]
        table = ops.scratch.empty(stored.count, 3, dtype=torch.int64)
        ops.experts.multiply(x, groups, stored.layout, table, range(stored.count), out, self.terms[layer])


class DryRun:
    """Each list has an entry for each of the stage's shards."""

    def __init__(self, config: EngineConfig, lanes: Sequence[LaneSpec], spec: StageSpec) -> None:
        self._config, self._spec, self._table_bytes = config, spec, 0
        own, self._specs = lanes[spec.lane], [lanes[shard.lane] for shard in spec.shards]
        # The CPU's operations cannot run on meta tensors, so a peer there is played by a card, and its figures dropped.
        played = [each if each.card else own for each in self._specs]
        self._launchers = [RecordingLauncher(each.card) if each.card else None for each in played]
        self._lanes = [
            open_lane(config, each, Hardware().stream(CPU), launcher, Meter(), [Stack.measuring().memory] * 4)
            for each, launcher in zip(played, self._launchers, strict=True)
        ]
        self._buffers = place_buffers(config, own, spec.layers, self._lanes[0].static, self._place_on_host)
        self._network = self._buffers.network
        shards = [DryShard(lane, self._network.experts) for lane in self._lanes]
        self._dispatcher = Dispatcher(shards[0], [self._peer(index, shards[index]) for index in range(1, len(shards))])
        self.static_bytes, terms = [lane.static.used for lane in self._lanes], Stack.measuring()
        for stored in self._network.experts:
            stored.place_terms(terms)
        self.terms_bytes = terms.used  # which is all the static memory that a helper adds to its lane
        self._chunk_bytes: dict[int, int] = {}
        self._image_bytes = encoder.scratch_bytes(config, own) if own.card and spec.layers.start == 0 else 0
        if own.fused:
            self._run_steps(Dispatcher(shards[0]) if spec.shards[-1].is_helper else self._dispatcher)
            self._run_sub_chunks()
        self.step_bytes = self._of_fused([lane.decode_ops.scratch.peak for lane in self._lanes])
        self.plan = StagePlan(
            spec=spec,
            network=self._network,
            pages=PageLayout(self._network.pages, config.settings.kv_resident),
            dense_bytes=sum(tensor.nbytes for tensor, _ in self._buffers.uploads),
            table_bytes=self._table_bytes * (own.card is not None),
            workspaces=tuple(zip(*map(self._workspaces, self._pass_lengths()), strict=True)),
        )

    def variants(self, shard: int) -> dict[Variant, int]:
        launcher = self._launchers[shard]
        return launcher.variants if launcher and self._specs[shard].card else {}

    def _of_fused(self, sizes: list[int]) -> list[int]:
        return [size * spec.fused for size, spec in zip(sizes, self._specs, strict=True)]

    def _peer(self, index: int, shard: Shard) -> Peer:
        spec, count, boxes = self._spec, self._network.expert_count, [Stack.measuring().memory] * 2
        tokens = max(spec.mailbox_tokens, self._config.longest_pass)
        near, far = (
            Channel(self._lanes[at], spec.wire, spec.shards[index].experts, count, boxes, tokens) for at in (0, index)
        )
        return Peer(shard, near, far, [shard.lane.stream] * 2, lambda phase: None)

    def _place_on_host(self, tensor: StoredTensor) -> Tensor:
        self._table_bytes += tensor.nbytes
        return on_meta(tensor)

    def _run_steps(self, dispatcher: Dispatcher) -> None:
        for count in {1, self._config.step_rows}:
            with self._scopes(decode=True):
                (step := DecodeStep(self._buffers, dispatcher, count)).run(None, None, lambda index: None)
                step.upkeep()
        if self._network.mtp is not None:
            self._network.mtp.prepare(self._lanes[0].decode_ops)
            DecodeStep(self._buffers, dispatcher, self._config.settings.parallel).draft(self._buffers.outputs)
        for lane in self._lanes:
            for words in (1, 4):
                lane.decode_ops.dense.move(self._buffers.inputs[:words], self._buffers.inputs[:words])

    def _scopes(self, decode: bool = False) -> ExitStack:
        stack = ExitStack()
        for lane in self._lanes:
            stack.enter_context((lane.decode_ops if decode else lane.prefill_ops).scratch.scope())
        return stack

    def _pass(self, start: int, tokens: int) -> tuple[PrefillPass, int]:
        """A pass of one sub-chunk, and the scratch that it holds throughout. The peaks start anew."""
        run = PrefillPass(
            self._network, self._dispatcher, 0, [start, start + tokens], lambda phase: None, lambda blocks, at: None
        )
        for lane in self._lanes:
            lane.prefill_ops.scratch.peak = lane.prefill_ops.scratch.used
        return run, run.ops.scratch.used

    def _distinct_layers(self) -> list[Layer]:
        kinds: dict[str, set[tuple[str, str]]] = defaultdict(set)
        for name, tensor in self._config.checkpoint.tensors.items():
            if name.startswith("blk."):
                kinds[name.split(".")[1]].add((name.split(".", 2)[-1], tensor.type.name))
        return list(
            {
                (frozenset(kinds[str(index)]), bool(layer.mixer.pages)): layer
                for index, layer in zip(self._spec.layers, self._network.layers, strict=True)
            }.values()
        )

    def _run_sub_chunks(self) -> None:
        """What one sub-chunk takes above the pass's own buffers, at sizes that go up by fours."""
        context, layers, rows, most = self._config.context, self._distinct_layers(), MAX_STEP_ROWS, 0
        while max(self._chunk_bytes, default=0) < min(self._config.sub_chunk, context):
            rows = min(rows, self._config.sub_chunk, context)
            for start in {0, context - rows}:
                with self._scopes():
                    run, held = self._pass(start, rows)
                    run.enter(None)
                    for layer in layers:
                        run.run_layer(layer, run.chunks)
                    run.follow()
                    run.logits(0)
                    most = max(most, run.ops.scratch.peak - held)
            self._chunk_bytes[rows] = most
            rows *= 4

    def _pass_lengths(self) -> list[int]:
        """They double up to a quarter of a sub-chunk, and then go up by such quarters."""
        grid, longest = self._config.sub_chunk, self._config.longest_pass
        quarters = [cdiv(grid * count, 4) for count in range(1, 4 * longest // grid + 1)]
        return sorted({*(size for size in (64, 128, 256, 512) if size < quarters[0]), *quarters})

    def _workspaces(self, tokens: int) -> list[Workspace]:
        scratch = self._of_fused(self._scratch_bytes(tokens)) if self._specs[0].fused else [0] * len(self._specs)
        if tokens >= self._config.sub_chunk:  # whatever room a sub-chunk is sure of, an image is too
            scratch[0] = max(scratch[0], self._image_bytes)
        is_long, workspaces = tokens > self._config.sub_chunk, []
        for index, nbytes in enumerate(scratch):
            # The stage's ring should hold what the link carries during a layer's dense steps.
            layers = min(0.3 + tokens / 16384, 1.25) if index == 0 else PEER_RING_OF_LONG_PASS if is_long else PEER_RING
            least = layers if index == 0 and is_long else LEAST_RING
            workspaces.append(
                Workspace(tokens, nbytes, self._ring_bytes(index, layers), self._ring_bytes(index, least))
            )
        return workspaces

    def _ring_bytes(self, shard: int, layers: float) -> int:
        if not self._network.moe_layers:
            return 0
        blob = max(layer.moe.stored.layout.nbytes for layer in self._network.moe_layers)
        least = 3 * max(layer.layout.nbytes for layer in self._network.experts)
        nbytes = self._config.settings.ring or max(int(layers * len(self._spec.shards[shard].experts) * blob), least)
        return aligned(nbytes) * self._config.caches_experts

    def _scratch_bytes(self, tokens: int) -> list[int]:
        """The stage's peak is either in a sub-chunk's dense steps, or where the whole pass's experts are added."""
        rows = min(tokens, self._config.sub_chunk)
        chunk_bytes = next(
            (n for size, n in self._chunk_bytes.items() if size >= rows), max(self._chunk_bytes.values())
        )
        with self._scopes():
            run, held = self._pass(0, tokens)
            for layer in self._network.moe_layers[:1]:
                self._dispatcher.offer(0, run.x, run.routing, slice(0, tokens))
                mixture = self._dispatcher.prefill(0, run.x, run.routing, run.mark, run.predict)
                batch, routed = run.chunks[0].batch, Routed(run.x[:rows], 1.0, None)
                layer.finish(
                    batch, run.residual[:rows], routed, layer.moe.begin_shared(batch, routed.x), mixture[:rows]
                )
        peaks = [lane.prefill_ops.scratch.peak for lane in self._lanes]
        return [aligned(max(peaks[0], held + chunk_bytes) + SPARE_BYTES), *peaks[1:]]
