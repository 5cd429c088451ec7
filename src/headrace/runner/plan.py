"""The plan: which device does what, in how much memory. It is frozen data, made by the planner. Sizes are in bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace

import torch

from headrace.device.compiler import Variant
from headrace.device.launcher import Card
from headrace.experts.cache import slack_bytes
from headrace.experts.transfer import WireFormat
from headrace.formats.checkpoint import Checkpoint
from headrace.formats.mmproj import EncoderFile
from headrace.images import ImageSizing, NoImages
from headrace.kernels.operands import MAX_STEP_ROWS, MissShape
from headrace.kernels.ops import Roundings
from headrace.layers.loader import CacheType
from headrace.models.network import Network
from headrace.runner.kv_cache import PageLayout
from headrace.settings import PeerRoute, Settings
from headrace.sizes import cdiv

HOME_PASS_TOKENS = 8192  # residents leave room for a pass of this length
HELPED_CHUNKS = 2  # a prompt of so many sub-chunks is not pipelined, and the idle stages help with it instead


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """The settings with every default filled in, for one model on one machine."""

    checkpoint: Checkpoint
    mtp: Checkpoint | None
    settings: Settings
    context: int
    sub_chunk: int
    longest_pass: int
    cache_type: CacheType
    roundings: Roundings
    caches_experts: bool  # or else there are none, or the CPU reads them in the file's mapping
    vision: EncoderFile | NoImages = field(default_factory=NoImages)

    @property
    def encoder(self) -> EncoderFile | None:
        return self.vision if isinstance(self.vision, EncoderFile) else None

    @property
    def companions(self) -> list[Checkpoint]:
        """The files beside the model's own."""
        return list(filter(None, (self.mtp, self.encoder.checkpoint if self.encoder else None)))

    @property
    def images(self) -> ImageSizing | NoImages:
        return self.vision.sizing if isinstance(self.vision, EncoderFile) else self.vision

    @property
    def image_tokens(self) -> int:
        """The most of one image."""
        return min(self.encoder.sizing.most_tokens, self.context) if self.encoder else 0

    @property
    def step_rows(self) -> int:
        return min(MAX_STEP_ROWS, self.settings.parallel * (self.settings.spec + 1))

    @property
    def helped_tokens(self) -> int:
        return min(self.longest_pass, HELPED_CHUNKS * self.sub_chunk)


@dataclass(frozen=True, kw_only=True)
class LaneSpec:
    device: torch.device
    card: Card | None
    fused: bool  # everything runs in the card's own kernels, with scratch from the arena
    native: bool  # the CPU's own kernels run
    budget: int | None  # None where nothing limits it, as on the CPU
    is_capped: bool  # the user gave the budget


@dataclass(frozen=True)
class ShardSpec:
    lane: int
    experts: range  # of each layer
    is_helper: bool = False  # on another stage's lane: it has no cache, and works only while that stage is idle


@dataclass(frozen=True, kw_only=True)
class StageSpec:
    layers: range
    shards: tuple[ShardSpec, ...]  # the first is on the stage's own lane
    wire: WireFormat
    mailbox_tokens: int

    @property
    def lane(self) -> int:
        return self.shards[0].lane


@dataclass(frozen=True, kw_only=True)
class Topology:
    """Lane 0 is the primary, which has the last stage. Each lane has exactly one shard that is no helper."""

    lanes: tuple[LaneSpec, ...]
    stages: tuple[StageSpec, ...]
    route: PeerRoute
    pass_seconds: tuple[tuple[float, ...], ...] = ()  # if measured: each stage's, for passes of 1, 2... sub-chunks


@dataclass(frozen=True)
class Workspace:
    """What a shard's lane lends to a pass of up to so many tokens."""

    tokens: int
    scratch_bytes: int
    ring_bytes: int
    least_ring_bytes: int

    @property
    def nbytes(self) -> int:
        return self.scratch_bytes + self.ring_bytes

    @property
    def least_bytes(self) -> int:
        return self.scratch_bytes + self.least_ring_bytes

    def within(self, room: int) -> "Workspace":
        return replace(self, ring_bytes=min(self.ring_bytes, (room - self.scratch_bytes) // 256 * 256))


@dataclass(frozen=True, kw_only=True)
class StagePlan:
    spec: StageSpec
    network: Network  # on meta memory
    pages: PageLayout
    dense_bytes: int
    table_bytes: int  # of the embedding, if it lies in host memory
    workspaces: tuple[tuple[Workspace, ...], ...]  # by shard, and then by rising length

    @property
    def expert_bytes(self) -> int:
        return sum(layer.nbytes for layer in self.network.experts)

    def miss_shape(self, config: EngineConfig) -> MissShape:
        """The MTP head's blobs may be far larger, but it has only a row for each request."""
        network = self.network
        rows = [config.step_rows] * len(network.moe_layers) + [config.settings.parallel]
        sizes = [count * layer.layout.nbytes for count, layer in zip(rows, network.experts, strict=False)]
        nbytes = max(sizes, default=0)
        return MissShape(config.step_rows, network.experts_per_token, network.width, nbytes * network.experts_per_token)

    def workspace(self, shard: int, tokens: int, end: int) -> Workspace:
        """For a pass that ends at position `end`. The stage's own scratch ends with room for pages from the host."""
        found = next(each for each in self.workspaces[shard] if each.tokens >= tokens)
        return found if shard else replace(found, scratch_bytes=found.scratch_bytes + self.pages.staging_bytes(end))


@dataclass(frozen=True, kw_only=True)
class LanePlan:
    """A lane's arena has four parts: the static one, decode's scratch, the step ring, and the pool."""

    spec: LaneSpec
    variants: Mapping[Variant, int]  # the kernels that it launches, with their shared memory
    overhead_bytes: int  # taken on the card outside the arena
    static_bytes: int
    step_bytes: int
    step_ring_bytes: int
    pool_bytes: int
    cache_offset: int  # in the pool
    cache_bytes: int
    cached_experts: int
    expert_bytes: int  # of its shard
    resident_room: int  # the most that residents may take

    @property
    def arena_parts(self) -> list[int]:
        return [self.static_bytes, self.step_bytes, self.step_ring_bytes, self.pool_bytes]

    @property
    def nbytes(self) -> int:
        return self.overhead_bytes + sum(self.arena_parts)


@dataclass(frozen=True, kw_only=True)
class Homes:
    """How much of a shard's experts lie where. Whether those in RAM can be pinned shows only as they load."""

    card_bytes: int
    ram_bytes: int
    file_bytes: int

    @property
    def may_lose_residents(self) -> bool:
        """Residents give way to a KV cache that outgrows the room planned for it, unless the card has all of them."""
        return self.card_bytes > 0 and self.ram_bytes + self.file_bytes > 0


@dataclass(frozen=True, kw_only=True)
class HostPlan:
    nbytes: int
    prefix_cache_bytes: int
    buffer_bytes: int  # pinned before any expert
    homes: tuple[Homes, ...]  # by lane
    shared_links: Mapping[int, float]  # the lanes whose misses the CPU shares, with their links' bytes a second

    @property
    def all_homes(self) -> Homes:
        return Homes(**{each.name: sum(getattr(own, each.name) for own in self.homes) for each in fields(Homes)})


@dataclass(frozen=True, kw_only=True)
class Plan:
    config: EngineConfig
    topology: Topology
    stages: tuple[StagePlan, ...]
    lanes: tuple[LanePlan, ...]
    host: HostPlan
    given_up: tuple[str, ...] = ()  # the defaults that were lowered to make the model fit

    @property
    def expert_bytes(self) -> int:
        return sum(stage.expert_bytes for stage in self.stages)

    @property
    def cached_share(self) -> float:
        count = sum(layer.count for stage in self.stages for layer in stage.network.experts)
        return sum(lane.cached_experts for lane in self.lanes) / count if count else 1.0

    def passes(self, start: int, end: int, other_bytes: Sequence[int], most: int) -> list[int]:
        """The positions that bound a prompt's next passes, at `most` so many, which are as few and even as fit.

        `other_bytes` is each stage's KV cache of other sequences. Sub-chunks are counted from `start`.
        """
        grid = self.config.sub_chunk
        chunks = cdiv(end - start, grid)
        for count in range(cdiv(chunks, self._best_chunks(end - start)), chunks + 1):
            size = cdiv(chunks, count)
            bounds = sorted({start, *(min(end, start + (index + 1) * size * grid) for index in range(most))})
            tokens = min(size * grid, bounds[-1] - start)
            if all(
                self._fits(stage, tokens, bounds[-1], other)
                for stage, other in zip(self.stages, other_bytes, strict=True)
            ):
                break
        return bounds

    def _best_chunks(self, tokens: int) -> int:
        """The sub-chunks of a pass. In a pipeline short passes overlap more, but each streams the experts again."""
        config, seconds = self.config, self.topology.pass_seconds
        if len(self.stages) == 1:
            return config.longest_pass // config.sub_chunk
        if tokens <= config.helped_tokens or not seconds:
            return config.helped_tokens // config.sub_chunk
        totals = [
            (cdiv(tokens, chunks * config.sub_chunk) - 1) * max(each) + sum(each)
            for chunks, each in enumerate(seconds, 1)
        ]
        return 1 + totals.index(min(totals))

    def _fits(self, stage: StagePlan, tokens: int, end: int, other_bytes: int) -> bool:
        """A pass may send residents back to their file only if it reads other experts from there anyway."""
        for index, shard in enumerate(stage.spec.shards):
            homes, taken = self.host.homes[shard.lane], stage.workspace(index, tokens, end).least_bytes
            taken += (other_bytes + stage.pages.pool_bytes(end)) * (index == 0)
            if homes.may_lose_residents and not homes.file_bytes and tokens > HOME_PASS_TOKENS:
                taken += homes.card_bytes + slack_bytes([layer.layout for layer in stage.network.experts])
            if not shard.is_helper and taken > self.lanes[shard.lane].pool_bytes:
                return False
        return True
