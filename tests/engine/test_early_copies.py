"""A short pass copies the experts that the next layer's router is predicted to choose."""

import numpy as np
import pytest

from headrace.experts.early import EarlyCopies
from headrace.runner.prefill_pass import PrefillPass
from tests import tiny
from tests.engine.support import ON_CARD, engine_for, random_tokens

EXPERTS, TOKENS = 32, random_tokens(20)
STREAMED = {"context": 256, "spec": 0, "expert_cache": 0, "ring": 1 << 21, "cpu_share": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.write_flash(tmp_path_factory.mktemp("early") / "m.gguf", experts=EXPERTS, experts_used=3)


def run(engine):
    """The scores, and the bytes that all links carried for them."""
    before = sum(lane.link_bytes for lane in engine.status().lanes)
    (scored,) = engine.score(TOKENS)
    return scored, sum(lane.link_bytes for lane in engine.status().lanes) - before


@pytest.mark.parametrize("backend", ["native", ON_CARD])
@pytest.mark.parametrize("has_peer", [False, True])
def test_no_prediction_changes_a_bit_and_a_right_one_adds_no_copy(model, monkeypatch, backend, has_peer):
    peer = {"peer_device": "cpu" if backend == "native" else "cuda:0", "peer_share": 0.5} if has_peer else {}
    early, send = [], EarlyCopies.send

    def watched(copies, layer, predicted, addresses):
        before = np.count_nonzero(addresses)
        send(copies, layer, predicted, addresses)
        early.append(np.count_nonzero(addresses) - before)

    def predicting(routing):
        early.clear()
        monkeypatch.setattr(PrefillPass, "predict", lambda self, layer: routing[:, layer])
        return run(engine)

    with engine_for(model, backend, **STREAMED, **peer) as engine:
        monkeypatch.setattr(EarlyCopies, "send", watched)
        usual, _ = run(engine)
        assert any(early)
        without, least_bytes = predicting(usual.experts[:0])
        assert not any(early)
        right, right_bytes = predicting(usual.experts)
        assert all(early) and right_bytes == least_bytes
        wrong, wrong_bytes = predicting(EXPERTS - 1 - usual.experts)
        assert wrong_bytes > least_bytes
    assert all(np.array_equal(each.logits, usual.logits) for each in (without, right, wrong))
