"""Gives each expert its first home, as the plan says, and sets up what the resulting tiers need."""

import logging
from collections.abc import Callable

import numpy as np

from headrace.device.hardware import Hardware
from headrace.device.streams import HostBuffer
from headrace.experts.cpu_passes import CpuInPasses
from headrace.experts.migration import Migration
from headrace.experts.misses import StepMisses
from headrace.experts.shard import StreamingShard
from headrace.experts.store import Tier
from headrace.kernels.library import best_library
from headrace.kernels.misses.cpu import worker_threads
from headrace.runner.load import LoadedModel, Progress
from headrace.runner.plan import Homes, LanePlan, Plan
from headrace.sizes import format_size
from headrace.system import available_ram

DRIVER_HEADROOM = 128 << 20  # of a pinning cap, left for what the driver itself pins later
KEPT_PART = 0.625  # the most of a cache that is kept for experts that RAM has too

log = logging.getLogger("headrace")


def pin_buffers(model: LoadedModel, hardware: Hardware) -> None:
    """What any tier may need is pinned before the prefix cache and the experts, which can do without."""
    plan, shards = model.plan, model.streaming_shards.values()
    for stage in model.stages:
        for shard in shards:
            if shard in stage.dispatcher.shards and shard.looks_up_on_card and shard.pool is not None:
                shard.misses = StepMisses(shard.link.store, shard.pool, stage.plan.miss_shape(plan.config))
    settings, choices = plan.config.settings, plan.stages[-1].network.experts_per_token  # the first may be dense
    for shard in (model.streaming_shards[lane] for lane in plan.host.shared_links):
        library = best_library()
        assert library is not None
        stream, threads = hardware.stream(shard.lane.stream.device), worker_threads(settings.threads)
        shard.cpu_in_passes = CpuInPasses(
            shard.lane, stream, shard.link.store, choices, settings.cpu_share, library, threads
        )
    for shard in *shards, *model.helpers:
        shard.link.pin_staging()


def load_experts(model: LoadedModel, progress: Progress) -> None:
    plan, shards = model.plan, model.streaming_shards
    if not shards:
        return
    stream, done = model.lanes[0].stream, 0
    total = sum(homes.card_bytes + homes.ram_bytes for homes in plan.host.homes)

    def loaded(nbytes: int) -> None:
        nonlocal done
        progress("Loading experts", done := done + nbytes, total)

    headroom = HostBuffer(min(DRIVER_HEADROOM, total // 64))
    headroom.pin(stream)
    forget = available_ram() < 2 * total  # a page cache under pressure can push other memory into swap
    for lane, shard in shards.items():
        _load(shard, plan.host.homes[lane], forget, loaded)
    headroom.unpin()
    for lane, shard in shards.items():
        _keep_unpinned(shard, plan.lanes[lane], plan.host.homes[lane])
        _set_up(shard, plan, lane)
    for helper in model.helpers:
        if (helper.link.store.tiers != Tier.PINNED).any():
            helper.link.runs_ahead = True
    if unpinned := sum(shard.link.store.nbytes - shard.link.store.pinned_bytes for shard in shards.values()):
        log.warning(
            "The driver pins no more than about %s, so %s of the experts are not pinned, and cost a copy in RAM "
            "on their way to the card. `headrace plan` estimates the speed.",
            *map(format_size, (stream.pinner.nbytes, unpinned)),
        )


def _load(shard: StreamingShard, homes: Homes, forget: bool, loaded: Callable[[int], None]) -> None:
    """The most used experts go to the card, and the next to RAM. With no counts yet, all layers get the same."""
    pool, link = shard.pool, shard.link
    assert pool is not None
    link.forgets = forget
    pool.settle(homes.card_bytes, loaded)
    link.forgets = False
    cache, store = pool.cache, link.store
    experts = np.concatenate(list(cache.by_size.values()))
    experts = experts[~cache.is_resident[experts]]
    experts = experts[np.lexsort((experts % store.count, -cache.uses[experts]))]
    store.load(experts[np.cumsum(store.sizes[experts]) <= homes.ram_bytes], pool.stream, forget, loaded)


def _keep_unpinned(shard: StreamingShard, lane: LanePlan, homes: Homes) -> None:
    """An expert that is not pinned costs more to miss, so the card keeps such ones, if that spares a good part."""
    assert shard.pool is not None
    store, room = shard.link.store, min(lane.resident_room, int(KEPT_PART * lane.cache_bytes)) - homes.card_bytes
    experts = np.flatnonzero(store.tiers == Tier.UNPINNED)
    if len(experts) and 3 * room >= store.sizes[experts].sum():
        experts = experts[np.lexsort((-(experts % store.count), -shard.pool.cache.uses[experts]))]
        shard.pool.prefer(experts[np.cumsum(store.sizes[experts]) <= room])


def _set_up(shard: StreamingShard, plan: Plan, lane: int) -> None:
    pool, link, settings, shared = shard.pool, shard.link, plan.config.settings, plan.host.shared_links
    assert pool is not None
    cache, store = pool.cache, link.store
    tiers = set(np.where(cache.is_resident, Tier.CARD, store.tiers)[np.concatenate(list(cache.by_size.values()))])
    if is_staged := bool(tiers & {Tier.UNPINNED, Tier.FILE}):
        link.runs_ahead = True
    if lane in shared or is_staged or plan.host.homes[lane].may_lose_residents or store.pinned_bytes < store.nbytes:
        store.prepare_to_stage(worker_threads(settings.threads, max(1, len(shared))))
        if shard.misses is not None:
            shard.misses.prepare(settings.cpu_share if lane in shared else 0, shared.get(lane, 0))
    else:
        shard.misses = None
    if len(tiers) > 1:
        shard.migration = Migration(pool, link)
    with pool.stream.current():
        pool.publish_homes()
    store.gatherer.sources.bytes_read[0] = 0
