"""Which part of the experts a peer should take, from each lane's link, arithmetic and cache."""

from dataclasses import dataclass
from math import log2

from headrace.engine.forecast import CACHE_LEVERAGE, ON_CARD
from headrace.engine.rates import Rates

STEPS = 16  # a share is a number of sixteenths
TOKENS = 8192  # of the prompt that the share is chosen for
LINK_STEP = 6.5e9  # PCIe links carry about this many bytes a second, times a power of two
# Estimates of what a round between the lanes adds to a decode step's layer. With a CPU peer there is no graph.
CARD_ROUND_S, CPU_ROUND_S = 20e-6, 600e-6


@dataclass(frozen=True, kw_only=True)
class Load:
    layers: int
    expert_bytes: int
    routed: float  # the part of the experts that one token uses
    token_flop: float  # in its routed experts
    wire_bytes: int  # that a token sends through each link in one layer, each way


@dataclass(frozen=True)
class Capacity:
    rates: Rates
    prompt_cache_bytes: int  # while a pass has its loan
    decode_cache_bytes: int

    @property
    def link_bytes_s(self) -> float:
        return _coarse(self.rates.link_bytes_s or self.rates.memory_bytes_s, LINK_STEP)

    def prompt_s(self, load: Load, part: float, handed_bytes: int) -> float:
        copying = (max(0, part * load.expert_bytes - self.prompt_cache_bytes) + handed_bytes) / self.link_bytes_s
        return max(copying, part * TOKENS * load.token_flop / (ON_CARD.experts * _coarse(self.rates.matrix_flop_s)))

    def fetch_s(self, load: Load, part: float) -> float:
        """For a decode step's misses."""
        cached = min(1, self.decode_cache_bytes / (part * load.expert_bytes)) if part else 1
        return (1 - cached) / (1 + CACHE_LEVERAGE * cached) * part * load.routed * load.expert_bytes / self.link_bytes_s

    def read_s(self, load: Load, part: float) -> float:
        return part * load.routed * load.expert_bytes / (ON_CARD.decode * _coarse(self.rates.memory_bytes_s))


def _coarse(rate: float, step: float = 1.0) -> float:
    """To a power of two, so that the noise of a measurement does not move the share, and with it the bits."""
    return step * 2.0 ** round(log2(rate / step))


def choose_share(load: Load, primary: Capacity, peer: Capacity) -> float:
    """The fastest for a prompt, among the shares that do not slow decode. It is 0 if the peer is of no use."""
    round_s = CARD_ROUND_S if peer.rates.link_bytes_s else CPU_ROUND_S

    def prompt_s(share: float) -> float:
        handed = TOKENS * load.layers * load.wire_bytes * (share > 0)
        return max(primary.prompt_s(load, 1 - share, handed), peer.prompt_s(load, share, handed))

    def decode_s(share: float) -> float:
        """Misses are too few in a layer for the two links to be busy at once."""
        fetching = primary.fetch_s(load, 1 - share) + peer.fetch_s(load, share)
        reading = max(primary.read_s(load, 1 - share), peer.read_s(load, share))
        return fetching + reading + load.layers * round_s * (share > 0)

    return min((step / STEPS for step in range(STEPS) if decode_s(step / STEPS) <= decode_s(0)), key=prompt_s)
