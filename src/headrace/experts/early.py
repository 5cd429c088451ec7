"""Copies from a prediction, which keep the link busy while a short pass waits for its next router."""

from concurrent.futures import Future

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from headrace.device.streams import Event, Stream
from headrace.experts.link import Link
from headrace.kernels.operands import LayerSlots

LEAST_TOKENS = 2  # that an expert must be predicted to get. One with fewer often gets none, and is cheap on the CPU.
EARLY_PART = 0.75  # of what the link carried for the layer before, so that the CPU is not left without work


class EarlyCopies:
    """The layers take turns with the two halves of `memory`.

    A half needs no event to free it: the host has seen the next layer's routing before it is filled again.
    """

    def __init__(self, link: Link, memory: Tensor) -> None:
        self._link, self._address, self._half_bytes = link, memory.data_ptr(), len(memory) // 512 * 256
        self._sent: dict[int, tuple[NDArray[np.int64], Future[Event]]] = {}  # by layer
        self._most = 0

    def send(self, layer: LayerSlots, predicted: NDArray[np.integer], addresses: NDArray[np.int64]) -> None:
        """Copy the uncached experts that are `predicted` to get the most tokens, and write their addresses."""
        size, owned = layer.layout.nbytes, slice(layer.owned.start, layer.owned.stop)
        likely = owned.start + np.flatnonzero(((predicted >= LEAST_TOKENS) & (addresses == 0))[owned])
        count = min(self._most, self._half_bytes // size)
        if len(experts := np.sort(likely[np.argsort(-predicted[likely], kind="stable")[:count]])):
            start = self._address + layer.layer % 2 * self._half_bytes
            addresses[experts] = start + size * np.arange(len(experts))
            self._sent[layer.layer] = experts, self._link.send(start, layer.layer, experts)

    def observe(self, layer: int, tokens: NDArray[np.integer], late: int) -> None:
        """The router has given each expert so many tokens, and so many experts cross only now."""
        used = np.count_nonzero(tokens[self._sent[layer][0]]) if layer in self._sent else 0
        self._most = int(np.ceil(EARLY_PART * (used + late)))

    def await_on(self, stream: Stream, layer: int) -> None:
        if layer in self._sent:
            stream.wait(self._sent[layer][1].result())
