"""Experts change their homes as use changes, so that the coldest lie in the slowest tier.

Two experts of one size trade homes. The hotter is always in the cache, and is held there meanwhile. So all copies take
the link's idle direction, none reads the file, and no step waits for them.
"""

from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from headrace.device.streams import Event
from headrace.experts.cache import lowest
from headrace.experts.link import Link
from headrace.experts.pool import Pool
from headrace.experts.store import Places, Tier
from headrace.sizes import cdiv

ROUND_BYTES = 192 << 20  # the most that enters a tier in one round
MARGIN = 2.0  # an expert must be so many times as much used as the one whose home it takes
RECENT = 2.0**-4  # the score of an expert that was used once, four half-lives ago
# A round slows the steps beside it, so most trades wait until the engine is idle. Two kinds cannot:
# those that spare a read of the file, and those that keep the cache from evicting experts that are in use.
URGENT_STEPS, CALM_STEPS = 16, 128  # between two rounds

Choice = tuple[NDArray[np.int64], ...]  # experts that become residents for free, and the hot and the cold that trade


@dataclass(frozen=True)
class Trades:
    hot: NDArray[np.int64]
    cold: NDArray[np.int64]
    hot_places: Places  # the homes that they have left
    cold_places: Places
    written: Future[Event]


class Migration:
    """It keeps the residents at the number that the cache has when it is made."""

    def __init__(self, pool: Pool, link: Link) -> None:
        self._pool, self._cache, self._link, self._store = pool, pool.cache, link, link.store
        self._classes = [(each, int(pool.cache.is_resident[each].sum())) for each in pool.cache.by_size.values()]
        self._is_all_pinned = link.store.pinned_bytes == link.store.nbytes  # other copies hold up the driver
        self._trades: Trades | None = None
        self._steps = 0  # until the next round
        self._chosen: Choice | None = None
        self._is_due, self._is_settled = False, True
        pool.finish_copies = self._finish

    def before_step(self) -> None:
        """A round takes two steps: its trades are chosen while the first runs, and begin before the second."""
        self._steps -= 1
        self._is_settled = False
        if self._chosen is not None:
            self._begin()
        elif self._steps <= 0 and self._can_choose():
            self._take_stock()
            self._is_due = True

    def meanwhile(self) -> None:
        if self._is_due:
            self._chosen, self._is_due = self._choose(is_idle=False), False

    def while_idle(self) -> None:
        if not self._is_settled and self._can_choose():
            with self._pool.stream.current():
                self._take_stock()
                self._chosen = self._choose(is_idle=True)
                self._begin()
            self._is_settled = self._trades is None

    def _can_choose(self) -> bool:
        written = self._trades.written if self._trades else None
        return not self._pool.is_lent and (not written or (written.done() and written.result().is_complete))

    def _take_stock(self) -> None:
        if self._trades is None:
            return self._cache.refresh()
        with self._cache.editing():
            self._finish()

    def _begin(self) -> None:
        """Some of the hot experts may have been evicted since they were chosen."""
        assert self._chosen is not None
        cache, store, (regained, hot, cold), self._chosen = self._cache, self._store, self._chosen, None
        if not len(regained) + len(hot):
            return
        with cache.editing():
            hot, cold = hot[cache.slots[hot] >= 0], cold[cache.slots[hot] >= 0]
            cache.keep(np.append(hot, regained[cache.slots[regained] >= 0]))
            # A resident that has kept its unpinned place needs no other, and nor does an expert that has one.
            is_free = cache.is_resident[cold] & (store.tiers[np.stack([hot, cold])] == Tier.UNPINNED).all(0)
            cache.let_go(cold[is_free])
        hot, cold = hot[~is_free], cold[~is_free]
        if len(hot):
            hot_places, cold_places = store.vacate(hot), store.vacate(cold)
            cold_sources = np.where(cache.is_resident[cold], cache.addresses[cache.slots[cold]], cold_places[0])
            to = np.append(hot_places[0], cold_places[0])  # a cold one leaves its place before a hot one takes it
            sources, sizes = np.append(cold_sources, cache.addresses[cache.slots[hot]]), np.tile(store.sizes[hot], 2)
            self._pool.publish_homes()
            self._link.wait(self._pool.stream.record())
            copies = np.stack([to, sources, sizes], axis=1)[to != 0].tolist()
            written = self._link.write_back(copies, self._is_all_pinned)
            self._trades = Trades(hot, cold, hot_places, cold_places, written)

    def _finish(self) -> None:
        """Also before the pool changes hands, which outdates what was chosen."""
        self._chosen = None
        if (trades := self._trades) is not None:
            self._trades = None
            trades.written.result().synchronize()
            self._store.occupy(trades.hot, trades.cold_places)
            self._store.occupy(trades.cold, trades.hot_places)
            self._cache.let_go(np.where(self._cache.is_resident[trades.cold], trades.cold, trades.hot))
            self._pool.publish_homes()

    def _choose(self, is_idle: bool) -> Choice:
        cache, pairs, regained, self._steps = self._cache, [], [np.zeros(0, np.int64)], CALM_STEPS
        cache.count_uses()
        tiers, total = np.where(cache.is_resident, Tier.CARD, self._store.tiers), sum(len(e) for e, _ in self._classes)
        for experts, residents in self._classes:
            own, scores, uses = tiers[experts], cache.scores[experts], cache.uses[experts]
            cached = cache.slots[experts] >= 0
            most = cdiv(ROUND_BYTES * len(experts), total * int(self._store.sizes[experts[0]]))
            if lacking := residents - int((own == Tier.CARD).sum()):  # a long pass or context has taken their room
                best = np.flatnonzero(cached & (own > Tier.PINNED))
                best = best[lowest(-(own[best] + uses[best] / (1 + uses[best])), min(lacking, len(best)))]
                regained.append(experts[best])
                own[best] = -1
            is_crowded = (scores[cached & (own != Tier.CARD)] < RECENT * cache.gain).sum() < most
            for tier in Tier.CARD, Tier.PINNED, Tier.UNPINNED:
                is_urgent = is_crowded if tier == Tier.CARD else (own == Tier.FILE).any()
                # One from the file goes to RAM first. Otherwise a resident, still warm, would go to the file.
                is_hot = cached & (own > tier) & ((own < Tier.FILE) | (tier > Tier.CARD or not self._store.nbytes))
                if not (is_idle or self._is_all_pinned or (own == Tier.FILE).any()):  # only trades without a copy
                    is_hot &= (own == Tier.UNPINNED) & (tier == Tier.CARD)
                hot, cold = np.flatnonzero(is_hot), np.flatnonzero(own == tier)
                count = min(most if is_urgent or is_idle else cdiv(most, 8), len(hot), len(cold))
                worth = scores if tier == Tier.CARD and is_crowded and not is_idle else uses
                hot, cold = hot[lowest(-worth[hot], count)], cold[lowest(worth[cold], count)]
                gains = worth[hot] > MARGIN * worth[cold]
                own[hot[gains]] = own[cold[gains]] = -1
                pairs.append(experts[np.stack([hot[gains], cold[gains]])])
                if is_urgent and gains.any():
                    self._steps = URGENT_STEPS
        return np.concatenate(regained), *np.concatenate(pairs, axis=1)
