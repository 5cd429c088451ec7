"""An agent's short turns: replayed from graphs, on pages that have stayed on the card."""

from contextlib import closing

import pytest

from headrace.engine.engine import Engine
from headrace.engine.snapshots import SnapshotStore
from headrace.experts.shard import StreamingShard
from headrace.formats.open import open_checkpoint
from headrace.runner.padded_pass import PaddedPass
from headrace.settings import Settings
from tests.engine.support import engine_for, generate, logits_of, random_tokens
from tests.machines import with_card
from tests.tiny import write_flash

CACHED = {"context": 1024, "prefix_cache": 1 << 25}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_flash(tmp_path_factory.mktemp("flash") / "flash.gguf", mtp="own")


def conversation(engine, turns, new=3):
    """Each turn is its tokens, and how many of them follow a snapshot. The last turn is then sent again."""
    history, replies = [], []
    for count, opener in turns:
        prompt = history + random_tokens(count, seed=len(history))
        fields = {"top_logprobs": 3, "snapshot_at": [len(prompt) - opener] * bool(opener)}
        replies.append(generate(engine, prompt, new, **fields))
        history = prompt + replies[-1].tokens
    replies.append(generate(engine, prompt, new, **fields))
    return [(reply.finish.cached_tokens, reply.scored) for reply in replies]


@pytest.mark.parametrize("settings", [{}, pytest.param({"expert_cache": 100_000}, marks=pytest.mark.gpu)])
def test_a_pass_from_graphs_has_the_bits_of_one_that_is_launched(model, tmp_path, monkeypatch, settings):
    (hardware, device), turns = with_card(), [(130, 0), (5, 0), (127, 0), (300, 16), (127, 1), (37, 3)]
    if device == "cpu":  # the emulator is slow
        model = write_flash(tmp_path / "small.gguf", layers=2, attention_interval=2)
        turns, hardware.graph_maker = [(19, 2)], lambda device: hardware.shared_launcher.graph_type()
        for module in "kernels.operands", "runner.padded_pass":
            monkeypatch.setattr(f"headrace.{module}.PADDED_ROWS", (16, 32))
    replays, begin = [], PaddedPass.begin
    monkeypatch.setattr(PaddedPass, "begin", lambda *args: replays.append(begin(*args)))
    published, publish = [], StreamingShard.publish_cached
    monkeypatch.setattr(
        StreamingShard, "publish_cached", lambda *args: published.append(publish(*args)) or published[-1]
    )
    is_resident, results, settings = not settings, [], Settings(device=device, spec=1, parallel=1, **CACHED, **settings)
    for _ in range(2):
        with closing(Engine(open_checkpoint(model), settings, hardware=hardware)) as engine:
            results.append(conversation(engine, turns, new=1 if device == "cpu" else 3))
        hardware.graph_maker = lambda device: None
    assert len(replays) == len(turns) + 1 and results[0] == results[1]
    assert any(published) == is_resident
    assert results[0][-1][1] == results[0][-2][1] and results[0][-1][0] > results[0][-2][0]


def test_a_further_turn_copies_no_page_back_and_gives_the_same_bits(model, monkeypatch):
    restored, copy = [], SnapshotStore.copy_page

    def watched(store, block, slot, page, restore):
        restored.extend([page] * restore)
        copy(store, block, slot, page, restore)

    monkeypatch.setattr(SnapshotStore, "copy_page", watched)
    turns = [(500, 4), (40, 4), (230, 4)]
    with engine_for(model, "native", **CACHED) as engine:
        stayed = conversation(engine, turns)
    assert restored == [3]  # the page in which the last turn was taken back
    with engine_for(model, "native", **CACHED) as engine:
        free = engine.runner.free
        engine.runner.free = lambda slot, ended=None: free(slot)
        assert conversation(engine, turns) == stayed
    assert len(restored) > 8


@pytest.mark.parametrize("between", ["another prompt", "a shorter start", "scoring"])
def test_pages_that_were_written_since_are_copied_back(model, between):
    first, results = random_tokens(600), []
    for interrupts in False, True:
        with engine_for(model, "native", **CACHED) as engine:
            history = first + generate(engine, first, 2, snapshot_at=[300]).tokens
            if interrupts and between == "scoring":
                logits_of(engine, random_tokens(600, seed=1), last=1)
            elif interrupts:
                generate(engine, first[: 300 * (between == "a shorter start")] + random_tokens(400, seed=1), 2)
            reply = generate(engine, [*history, 5, 6], 3, top_logprobs=3)
            results.append((reply.finish.cached_tokens, reply.scored))
    assert results[0] == results[1] and results[0][0] == 601


def test_a_conversation_that_has_outgrown_the_prefix_cache_goes_on_in_its_slot(model):
    results = []
    for nbytes in 1 << 25, 1 << 19:
        with engine_for(model, "native", context=1024, prefix_cache=nbytes) as engine:
            results.append(conversation(engine, [(600, 0), (40, 0), (200, 0)])[:-1])
    assert engine.plan.host.prefix_cache_bytes < engine.plan.stages[0].pages.pool_bytes(600)
    assert results[0] == results[1] and [cached for cached, _ in results[0]] == [0, 602, 645]
