"""One layer, cut where the routed experts come in, so that a prompt pass can run those once for all its tokens."""

from dataclasses import dataclass

from torch import Tensor

from headrace.kernels.operands import Mixture, Packed, Residual, Routing
from headrace.layers.attention import SelfAttention
from headrace.layers.junction import Junction
from headrace.layers.moe import MixtureOfExperts
from headrace.layers.ngram import NgramEmbedding
from headrace.layers.step import Stateful, Step, TokenMixer

ADDING = "outputs and residual"


@dataclass(frozen=True)
class Routed:
    """What a layer's second half needs from its first."""

    x: Tensor  # the experts' input
    weights: Tensor | float  # by stream
    gate: Tensor | None  # the shared expert's


@dataclass(frozen=True, kw_only=True)
class Layer:
    before_mixer: Junction
    mixer: TokenMixer
    before_experts: Junction
    moe: MixtureOfExperts
    ngram: NgramEmbedding | None = None

    @property
    def blocks(self) -> tuple[Stateful, ...]:
        return (self.mixer, self.ngram) if self.ngram else (self.mixer,)

    def embed_ngrams(self, step: Step, residual: Residual, rows: Packed | None) -> None:
        if self.ngram is not None:
            assert rows is not None
            step.mark("n-gram embedding")
            with step.ops.scratch.scope():
                self.ngram(step, residual, rows)

    def mix_tokens(self, step: Step, residual: Residual) -> None:
        x, weights = self.before_mixer(step, residual)
        step.mark("attention" if isinstance(self.mixer, SelfAttention) else "delta net")
        mixed = self.mixer(step, x)
        step.mark(ADDING)
        step.ops.streams.add_product(residual, mixed, self.mixer.output, weights)

    def route(self, step: Step, residual: Residual, routing: Routing) -> Routed:
        x, weights = self.before_experts(step, residual)
        return Routed(x.half, weights, self.moe.route(step, x, routing))

    def finish(self, step: Step, residual: Residual, routed: Routed, shared: Tensor | None, mixture: Mixture) -> None:
        """`shared` is from `moe.begin_shared`."""
        step.mark(ADDING)
        if shared is None or self.moe.shared is None:
            step.ops.streams.add(residual, None, routed.weights, mixture)
        else:
            step.ops.streams.add_product(residual, shared, self.moe.shared.down, routed.weights, mixture, routed.gate)
