"""Sizes the host's memory, and gives every expert a home: on a card, in RAM or in its file. Sizes are in bytes."""

from collections.abc import Sequence

from headrace.device.hardware import Hardware
from headrace.errors import DoesNotFitError, HeadraceError
from headrace.experts.cache import lay_slots
from headrace.experts.cpu_passes import pass_buffer_bytes
from headrace.experts.link import STAGING_BUFFERS, staging_bytes
from headrace.experts.misses import miss_buffer_bytes
from headrace.formats.quantize import quantized_bytes
from headrace.kernels.library import best_library
from headrace.runner import encoder
from headrace.runner.plan import EngineConfig, Homes, HostPlan, LanePlan, StagePlan
from headrace.runner.stage import Handoff
from headrace.settings import Default
from headrace.sizes import format_size
from headrace.system import anonymous_bytes, available_ram

SYSTEM_RESERVE = 2048 << 20  # the available RAM that is left when --ram is not given
PROCESS_GROWTH = 1280 << 20  # the tokenizer, the server, and the driver with its page tables come after the plan


def plan_host(
    config: EngineConfig, stages: Sequence[StagePlan], lanes: Sequence[LanePlan], hardware: Hardware, reused: int
) -> HostPlan:
    settings, quantized = config.settings, quantized_bytes(config.checkpoint)
    if quantized > available_ram():
        raise HeadraceError(
            f"--quantize {settings.quantize} needs {format_size(quantized)} of RAM, but only "
            f"{format_size(available_ram())} is available: use a GGUF file, which is read from the disk"
        )
    shared, network = _shared_links(config, lanes, hardware), stages[-1].network
    buffers = len(shared) * pass_buffer_bytes(network.experts_per_token, network.width)
    buffers += max(stage.table_bytes for stage in stages)
    buffers += sum(_buffer_bytes(config, stage, lanes) for stage in stages)
    buffers += (len(stages) - 1) * Handoff.nbytes(stages[0].network, config.longest_pass)
    staging, images = encoder.host_bytes(config, lanes[stages[0].spec.lane].spec)
    buffers += staging
    fixed = (
        buffers + images + quantized + anonymous_bytes() - reused + PROCESS_GROWTH * (lanes[0].spec.card is not None)
    )
    fixed += sum(lane.cache_offset + lane.cache_bytes for lane in lanes if lane.spec.card is None)
    if settings.ram is not None and fixed > settings.ram:
        raise DoesNotFitError(
            f"--ram is {format_size(settings.ram)}, but headrace needs {format_size(fixed)} with every expert left in "
            "its file: raise --ram"
        )
    left = max(0, (settings.ram or available_ram() + anonymous_bytes() - SYSTEM_RESERVE) - fixed)
    # A card that never has to give up an expert needs no copy in RAM, unless the CPU or a helper is to read it there.
    is_read = {stage.spec.lane for stage in stages if stage.spec.shards[-1].is_helper or settings.cpu_share}
    whole = [lane.resident_room == lane.expert_bytes and index not in is_read for index, lane in enumerate(lanes)]
    wanted = sum(lane.expert_bytes for lane, is_whole in zip(lanes, whole, strict=True) if not is_whole)
    wanted, prefix_cache = wanted * config.caches_experts, int(settings.prefix_cache)
    if isinstance(settings.prefix_cache, Default):
        prefix_cache = min(prefix_cache, max(left - wanted, left // 8))
    elif prefix_cache > left:
        raise DoesNotFitError(
            f"--prefix-cache is {format_size(prefix_cache)}, but only {format_size(left)} of RAM is left for it: lower "
            "it, or raise --ram"
        )
    homes = _homes(stages, lanes, whole, wanted, min(wanted, left - prefix_cache))
    nbytes = fixed + prefix_cache + sum(each.ram_bytes for each in homes)
    return HostPlan(
        nbytes=nbytes,
        prefix_cache_bytes=prefix_cache,
        buffer_bytes=buffers,
        homes=homes,
        shared_links=shared,
    )


def _shared_links(config: EngineConfig, lanes: Sequence[LanePlan], hardware: Hardware) -> dict[int, float]:
    """By default the CPU helps each card that cannot hold its experts. A share that is asked for needs no speeds."""
    share, links = config.settings.cpu_share, {}
    for index, lane in enumerate(lanes):
        if lane.spec.fused and share != 0 and lane.expert_bytes:
            if share:
                links[index] = 0.0
            elif lane.cache_bytes < lane.expert_bytes and (speed := hardware.link_bytes_s(lane.spec.device, index)):
                links[index] = speed
    return links if links and best_library() else {}


def _homes(
    stages: Sequence[StagePlan], lanes: Sequence[LanePlan], whole: Sequence[bool], wanted: int, ram: int
) -> tuple[Homes, ...]:
    """What RAM lacks goes to the cards, in proportion to their room, and the rest stays in the file."""
    room = sum(lane.resident_room for lane, is_whole in zip(lanes, whole, strict=True) if not is_whole)
    on_card = [0] * len(lanes)
    for stage, shard in [(each, shard) for each in stages for shard in each.spec.shards if not shard.is_helper]:
        layouts, own = [layer.layout for layer in stage.network.experts], lanes[shard.lane].resident_room
        if not whole[shard.lane]:
            spare = max((layout.nbytes for layout in layouts), default=0) * (wanted > ram)  # since slots are whole
            own = min(own, (wanted - ram) * own // max(room, 1) + spare)
        on_card[shard.lane] = int(lay_slots(layouts, stage.network.expert_count, shard.experts, own)[2].sum())
    others = [lane.expert_bytes - card for lane, card in zip(lanes, on_card, strict=True)]
    in_ram = [min(own, own * ram // max(1, sum(others))) for own in others]
    return tuple(
        Homes(card_bytes=card, ram_bytes=held, file_bytes=own - held)
        for card, held, own in zip(on_card, in_ram, others, strict=True)
    )


def _buffer_bytes(config: EngineConfig, stage: StagePlan, lanes: Sequence[LanePlan]) -> int:
    """A stage's pages in host memory, its n-gram rows, its mailboxes, and its shards' staging."""
    spec, network = stage.spec, stage.network
    nbytes = config.settings.parallel * stage.pages.host_pages(config.context) * stage.pages.far_bytes
    nbytes += config.longest_pass * network.ngram_bytes
    nbytes += (len(spec.shards) - 1) * sum(spec.wire.mailbox_bytes(spec.mailbox_tokens))
    nbytes += len(spec.shards) * STAGING_BUFFERS * staging_bytes(network.experts) * config.caches_experts
    fused = sum(lanes[shard.lane].spec.fused for shard in spec.shards if not shard.is_helper)
    return nbytes + fused * miss_buffer_bytes(stage.miss_shape(config))
