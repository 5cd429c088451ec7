"""The CPU computes a card's missed experts. Without a card, the emulator runs its side of the hand-shake."""

import numpy as np
import pytest

from headrace.device.hardware import Hardware
from headrace.errors import UnavailableError
from headrace.experts.cpu_passes import COST_STEP, MOST_COST, PassSplit
from headrace.experts.store import Tier
from headrace.planner.summary import summarize
from tests import tiny
from tests.engine.support import CONFORMANCE, engine_for, generate, logits_of, random_tokens
from tests.engine.test_tiers import small_sizes as small_sizes
from tests.engine.test_tiers import tiered, tiers_of

pytestmark = pytest.mark.xdist_group("cpu share")

SMALL = {"context": 256, "spec": 0}
TOKENS, MIXED = random_tokens(3), random_tokens(13)  # in the second, some experts have few tokens and some many


@pytest.fixture(autouse=True)
def slow_link(monkeypatch):
    monkeypatch.setattr(Hardware, "link_bytes_s", lambda self, device, lane=0: 1e3)


@pytest.fixture(scope="module", autouse=True)
def short_openers():
    """The emulator is too slow for sub-chunks that are short by the usual measure."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("headrace.experts.shard.OPENER_TOKENS", 2)
        yield


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.write_flash(tmp_path_factory.mktemp("share") / "m.gguf", layers=2, experts=6, experts_used=4)


@pytest.fixture(scope="module")
def expected(model):
    with engine_for(model, "kernels", **SMALL, cpu_share=0) as engine:
        return {"prompt": logits_of(engine, MIXED), "decode": logits_of(engine, TOKENS, "decode")}


def computed(engine):
    return [int(shard.misses.computed[0]) for shard in engine.runner.model.shards.values()]


def computed_in_passes(engine):
    return [shard.cpu_in_passes.computed for shard in engine.runner.model.shards.values()]


def test_by_default_the_cpu_shares_the_misses_and_changes_no_bit(model, expected):
    with tiered(model, "kernels", 0.3, 0.6, 0.3, cpu_share=None) as engine:
        assert {Tier.PINNED, Tier.UNPINNED, Tier.FILE} <= set(tiers_of(engine))
        assert np.array_equal(logits_of(engine, TOKENS, "decode"), expected["decode"])
        (status,), (count,) = engine.status().lanes, computed(engine)
        assert status.lookups == len(TOKENS) * 2 * 4 and 0 < count <= status.lookups - status.hits
        assert np.array_equal(logits_of(engine, MIXED), expected["prompt"]) and all(computed_in_passes(engine))
        assert "compute some of the missed experts, with the card's bits" in summarize(engine.plan)


@pytest.mark.parametrize("second", [{"layer_split": 1}, {"peer_return": "rows", "peer_share": 0.5}])
def test_it_helps_each_of_two_cards(model, expected, launcher, second):
    with engine_for(model, "kernels", **SMALL, **second, peer_device=str(launcher.device), expert_cache=0) as engine:
        assert np.array_equal(logits_of(engine, MIXED), expected["prompt"]) and computed_in_passes(engine)[-1]
        assert np.array_equal(logits_of(engine, TOKENS[:2], "decode"), expected["decode"][:2]) and all(computed(engine))


def test_a_whole_share_leaves_the_link_only_the_experts_with_many_tokens(model, expected):
    with engine_for(model, "kernels", **SMALL, cpu_share=1.0, expert_cache=0) as engine:
        before, (earlier,) = engine.status().lanes[0].link_bytes, computed_in_passes(engine)
        (run,) = engine.score(MIXED)
        assert np.array_equal(run.logits, expected["prompt"])
        assert np.array_equal(logits_of(engine, TOKENS[:1], "decode"), expected["decode"][:1])
        tokens = np.array([np.bincount(layer.ravel(), minlength=6) for layer in run.experts.swapaxes(0, 1)])
        sizes = [layer.layout.nbytes for layer in engine.runner.model.shards[0].layers]
        assert 0 < engine.status().lanes[0].link_bytes - before == (tokens > 8).sum(1) @ sizes
        assert 0 < computed_in_passes(engine)[0] - earlier == ((tokens > 0) & (tokens <= 8)).sum()
        assert computed(engine) == [2 * 4]
        assert "compute up to 100% of the missed experts (as asked)" in summarize(engine.plan)


def test_it_helps_a_card_that_follows_one_with_no_experts(launcher):
    results = []
    for settings in {"cpu_share": 0}, {"cpu_share": 1.0, "layer_split": 1, "peer_device": str(launcher.device)}:
        with engine_for(CONFORMANCE / "deepseek2", "kernels", **SMALL, **settings, expert_cache=0) as engine:
            results.append([*logits_of(engine, TOKENS), *logits_of(engine, TOKENS[:1], "decode")])
            helped = engine.runner.model.shards[0].cpu_in_passes
    assert np.array_equal(*results) and helped.computed


@pytest.mark.parametrize("is_recurrent", [True, False])
def test_a_request_that_is_sent_again_has_the_same_bits(model, is_recurrent):
    """The second time, its last sub-chunk has a pass of its own, in which the CPU takes other experts."""
    model = model if is_recurrent else CONFORMANCE / "deepseek2"
    with engine_for(model, "kernels", **SMALL, cpu_share=1.0, expert_cache=0, prefix_cache=1 << 22) as engine:
        first, again = (generate(engine, MIXED, 1, top_logprobs=3, snapshot_at=[9]) for _ in range(2))
    assert (first.finish.cached_tokens, again.finish.cached_tokens) == (0, 9) and first.scored == again.scored


@pytest.mark.parametrize("true_cost", [0.2, 1.0, 3.0])
def test_a_passs_split_finds_the_speeds_within_one_prompt(true_cost):
    split, tokens, ends = PassSplit(None), np.ones(120, int), []
    for _ in range(48):
        count = split.count(tokens, 150)
        ends.append(max(count * true_cost, 150 - count))
        split.observe(cpu_was_last=count * true_cost > 150 - count)
    best = min(max(count * true_cost, 150 - count) for count in range(121))
    assert max(ends[20:]) < COST_STEP * best


def test_a_passs_split_does_not_drift_while_it_learns_nothing():
    split = PassSplit(None)
    for _ in range(100):
        assert split.count(np.ones(3, int), 150) == 3
        split.observe(cpu_was_last=False)
    assert split.cpu_cost == 1
    for _ in range(100):
        split.observe(cpu_was_last=True)
    assert split.cpu_cost == MOST_COST and split.count(np.ones(50, int), 50) > 0


def test_a_stalled_cpu_fails_the_request_and_not_the_next(model, expected, monkeypatch):
    with engine_for(model, "kernels", **SMALL, cpu_share=1.0, expert_cache=0) as engine:
        misses = engine.runner.model.shards[0].misses
        with monkeypatch.context() as patch, pytest.raises(UnavailableError, match="use --cpu-share 0"):
            patch.setattr("headrace.kernels.experts.gpu.PATIENCE_MS", 100)  # a card's graphs keep the usual
            patch.setattr(misses, "serve", lambda: None)
            logits_of(engine, TOKENS[:1], "decode")
        assert np.array_equal(logits_of(engine, TOKENS[:1], "decode"), expected["decode"][:1])
        assert misses.served.result(timeout=10) is None  # between steps nothing spins


@pytest.mark.gpu
def test_drafts_and_parallel_rows_keep_their_bits(tmp_path):
    model, tokens, results = tiny.write_flash(tmp_path / "m.gguf", mtp="inside"), random_tokens(120), []
    for settings in {"spec": 0}, {"spec": 2, "expert_cache": 200_000}:
        with engine_for(model, "kernels", context=256, **settings) as engine:
            results.append(generate(engine, tokens, 32, top_logprobs=2))
            assert not settings["spec"] or (results[-1].finish.drafted and all(computed(engine)))
    assert results[0].scored == results[1].scored


def test_a_card_that_holds_all_its_experts_needs_no_thread(model):
    with engine_for(model, "kernels", **SMALL) as engine:
        assert not engine.plan.host.shared_links and "missed" not in summarize(engine.plan)


def test_without_a_card_the_summary_says_that_it_is_unused(model):
    with engine_for(model, "native", **SMALL, cpu_share=0.5) as engine:
        assert "--cpu-share is unused" in summarize(engine.plan)
