"""How many tokens to draft, and drafts from text that repeats."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

SHORTEST_MATCH, LONGEST_MATCH = 4, 12
PROBE_STEPS = 16  # between steps that try another number of drafts
IDLE_PROBE_STEPS = 128  # between single drafts, while drafting does not pay
MEMORY = 0.98  # of acceptance, per drafted token


@dataclass
class Acceptance:
    """How often one source's draft is right, given that those before it were."""

    right: float = 5.6
    tried: float = 8.0
    idle_steps: int = 0

    @property
    def rate(self) -> float:
        return self.right / self.tried

    def observe(self, drafted: int, accepted: int) -> None:
        # A probe is rare, so it outweighs what went before.
        tried, memory = min(drafted, accepted + 1), 0.5 if self.idle_steps >= IDLE_PROBE_STEPS else MEMORY
        self.right, self.tried = self.right * memory**tried + accepted, self.tried * memory**tried + tried
        self.idle_steps = 0


class DraftCost:
    """A step with d drafts a sequence takes level * (1 + slope * d).

    The level follows the last few steps, and the slope is learnt only from steps that differ from their neighbours.
    So a slow stretch, as after a prompt, does not make drafts look dear for long.
    """

    def __init__(self) -> None:
        self.slope, self.steps = 0.3, 0
        self._level: float | None = None
        self._usual, self._is_settled = 0.0, False

    def restart(self) -> None:
        """The work has changed. The next step may refill the cache, so only the one after it gives the new level."""
        self._level, self._is_settled = None, False

    def observe(self, drafts: float, seconds: float) -> None:
        self.steps += 1
        factor = 1 + self.slope * drafts
        if self._level is None:
            self._level = seconds / factor if self._is_settled else None
            self._usual, self._is_settled = drafts, True
            return
        error = min(max(seconds / (self._level * factor) - 1, -0.5), 0.5)
        difference = drafts - self._usual
        self.slope = max(0.02, self.slope + 0.3 * error * factor * difference / (1 + difference**2))
        self._level *= 1 + 0.2 * error
        self._usual += 0.2 * difference

    def best(self, acceptance: Acceptance, most: int) -> int:
        """The number of drafts that gives the most tokens a second, or now and then its neighbour."""
        if most <= 0:
            return 0
        speeds = [sum(acceptance.rate**i for i in range(d + 1)) / (1 + self.slope * d) for d in range(most + 1)]
        best = speeds.index(max(speeds))
        if best == 0:
            acceptance.idle_steps += 1
            return int(acceptance.idle_steps >= IDLE_PROBE_STEPS)
        if self.steps % PROBE_STEPS == PROBE_STEPS - 1:
            return best + 1 if best < most and self.steps // PROBE_STEPS % 2 else best - 1
        return best


def repeated(tokens: NDArray[np.int32], most: int) -> list[int]:
    """What followed the latest of the longest earlier occurrences of the last few tokens."""
    ends, length = np.flatnonzero(tokens[:-1] == tokens[-1]), 1
    while len(ends) and length < LONGEST_MATCH:
        longer = ends[ends >= length]
        longer = longer[tokens[longer - length] == tokens[-1 - length]]
        if not len(longer):
            break
        ends, length = longer, length + 1
    return np.resize(tokens[ends[-1] + 1 :][:most], most).tolist() if length >= SHORTEST_MATCH else []
