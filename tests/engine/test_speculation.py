import numpy as np
import pytest

from headrace.engine.speculation import Acceptance, DraftCost, repeated


def speed(right, slope, steps=600, slow_steps=0):
    """Tokens per unit of time under the policy, on a made-up machine with noisy steps."""
    rng, cost, acceptance, tokens, seconds = np.random.default_rng(0), DraftCost(), Acceptance(), 0, 0.0
    for step in range(steps):
        drafts = cost.best(acceptance, 3)
        accepted = int(np.cumprod(rng.random(drafts) < right).sum())
        taken = (1 + slope * drafts) * rng.uniform(0.85, 1.15)
        cost.observe(drafts, taken * (1 + 2 * drafts if step < slow_steps else 1))
        if drafts:
            acceptance.observe(drafts, accepted)
        if step >= 4 * slow_steps:
            tokens, seconds = tokens + 1 + accepted, seconds + taken
    return tokens / seconds


def best_speed(right, slope):
    return max(sum(right**i for i in range(drafts + 1)) / (1 + slope * drafts) for drafts in range(4))


@pytest.mark.parametrize(("right", "slope"), [(0.7, 0.15), (0.7, 0.55), (0.95, 0.3), (0.3, 0.9), (0, 0.3), (0, 0.6)])
def test_the_number_of_drafts_nears_the_best(right, slope):
    assert speed(right, slope) > (0.97 if right == 0 else 0.92) * best_speed(right, slope)


def test_a_cost_from_a_slow_stretch_is_measured_again():
    assert speed(0.7, 0.15, steps=1500, slow_steps=100) > 0.92 * best_speed(0.7, 0.15)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("abcdXY_zbcdQR_abcd", "XY_"),
        ("abcdXYZ_abcdQRS.abcd", "QRS"),
        ("bcdXYZ_abcd", ""),
        ("abababab", "aba"),
        ("a", ""),
    ],
)
def test_drafts_follow_the_latest_of_the_longest_matches(text, expected):
    assert bytes(repeated(np.array(list(text.encode()), np.int32), 3)) == expected.encode()


def test_the_slow_step_after_a_prompt_does_not_move_the_cost():
    cost = DraftCost()
    for drafts, seconds in (3, 50.0), (3, 1.9), (0, 1.0), (2, 1.6):
        cost.observe(drafts, seconds)
    assert cost.slope == pytest.approx(0.3)
