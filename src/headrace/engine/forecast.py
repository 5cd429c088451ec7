"""The speeds to expect of a plan, from the bytes and arithmetic in the model's headers and the machine's rates."""

from dataclasses import dataclass
from math import prod

from headrace.engine.plan import Plan
from headrace.engine.rates import Rates
from headrace.models.network import output_tensor


@dataclass(frozen=True)
class Efficiency:
    """How near the kernels come to the measured rates."""

    dense: float  # share of the matrix rate, on a prompt
    experts: float
    attention: float
    residual_trips: float  # times that a layer moves a token's residual through memory, with all else like it
    decode: float  # share of the memory rate
    layer_s: float  # for a layer's launches in a decode step
    pass_layer_s: float = 0.0  # the least that the host takes to launch a layer of a prompt


# From the stand-in on an H100.
ON_CARD = Efficiency(
    dense=0.7, experts=0.3, attention=0.1, residual_trips=25, decode=0.5, layer_s=30e-6, pass_layer_s=1.7e-3
)
# From Granite on one AVX-512 core, where the C kernels outrun the PyTorch product that is measured.
ON_CPU = Efficiency(dense=1.7, experts=1.7, attention=1.7, residual_trips=0, decode=0.7, layer_s=200e-6)
OVERLAP = 0.85  # of the shorter of copying and computing, hidden behind the longer
# Routing follows the topic, so experts repeat far more than chance would have it.
HALF_ROUTED_PAIRS = 4.5  # (token, expert) pairs an expert, at which a pass uses half the experts
CACHE_LEVERAGE = 15.0  # gives 71% hits with 13% of the experts cached, and 93% with 46%


class Forecast:
    """For one request without drafts, at the default precision, with every expert in RAM."""

    def __init__(self, plan: Plan, rates: Rates) -> None:
        self._plan, self._rates = plan, rates
        self._efficiency = ON_CPU if plan.choices.card is None else ON_CARD
        checkpoint, network = plan.choices.checkpoint, plan.network
        layers = tuple(f"blk.{index}." for index in range(len(network.layers)))
        tensors = [tensor for name, tensor in checkpoint.tensors.items() if name.startswith(layers)]
        dense = [tensor for tensor in tensors if "_exps." not in tensor.name]
        experts = [tensor for tensor in tensors if "_exps." in tensor.name]
        self._routed = network.choices / network.experts[0].count
        self._dense_bytes = output_tensor(checkpoint).nbytes + sum(tensor.nbytes for tensor in dense)
        self._expert_bytes = sum(tensor.nbytes for tensor in experts)
        self._dense_flop = 2 * sum(prod(tensor.shape) for tensor in dense)
        self._expert_flop = 2 * self._routed * sum(prod(tensor.shape) for tensor in experts)
        self._key_flop = 4 * sum(tensor.shape[-1] for tensor in dense if ".attn_output." in tensor.name)
        self._most_keys = checkpoint.integer("attention.indexer.top_k", plan.context)

    def prompt_tok_s(self, tokens: int) -> float:
        seconds, start = 0.0, 0
        while start < tokens:
            loan = self._plan.next_pass(start, tokens, 0)
            pairs = loan.tokens * self._routed
            routed_bytes = self._expert_bytes * pairs / (pairs + HALF_ROUTED_PAIRS)
            computing = loan.tokens * self._token_seconds(start + loan.tokens / 2)
            launching = len(self._plan.network.layers) * self._efficiency.pass_layer_s
            computing = max(computing, launching, (self._dense_bytes + routed_bytes) / self._memory_rate)
            copying = self._link_seconds(routed_bytes * (1 - self._cached_share(start + loan.tokens, loan.nbytes)))
            seconds += computing + copying - OVERLAP * min(computing, copying)
            start += loan.tokens
        return tokens / seconds

    def decode_tok_s(self, position: int) -> float:
        share, routed_bytes = self._cached_share(position, 0), self._expert_bytes * self._routed
        misses = (1 - share) / (1 + CACHE_LEVERAGE * share)
        seconds = (self._dense_bytes + routed_bytes) / self._memory_rate + self._link_seconds(misses * routed_bytes)
        return 1 / (seconds + len(self._plan.network.layers) * self._efficiency.layer_s)

    @property
    def _memory_rate(self) -> float:
        return self._rates.memory_bytes_s * self._efficiency.decode

    def _token_seconds(self, position: float) -> float:
        network, efficiency = self._plan.network, self._efficiency
        flop = self._dense_flop / efficiency.dense + self._expert_flop / efficiency.experts
        flop += self._key_flop * min(position, self._most_keys) / efficiency.attention
        moved = len(network.layers) * efficiency.residual_trips * 4 * network.streams * network.width
        return flop / self._rates.matrix_flop_s + moved / self._rates.memory_bytes_s

    def _link_seconds(self, nbytes: float) -> float:
        return nbytes / self._rates.link_bytes_s if self._rates.link_bytes_s else 0.0

    def _cached_share(self, position: int, lent_bytes: int) -> float:
        """The context and a prompt pass take their room from the cache."""
        plan = self._plan
        room = min(plan.cache_bytes, plan.pool_bytes - plan.pages.pool_bytes(position) - lent_bytes)
        return max(0, room) / plan.expert_bytes
