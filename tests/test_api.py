from pathlib import Path

import numpy as np
import pytest

import headrace
from headrace import ContextOverflowError, HeadraceError, Sampling, Settings
from tests.tiny import IM_END, IM_START, write_flash

GREEDY = Sampling(temperature=0)


@pytest.fixture(scope="module")
def path(tmp_path_factory) -> Path:
    keys = {"general.sampling.top_k": 1}
    return write_flash(tmp_path_factory.mktemp("api") / "m.gguf", layers=2, attention_interval=2, metadata=keys)


@pytest.fixture(scope="module")
def model(path):
    with headrace.load(path, Settings(precision="float32", context=512)) as model:
        yield model


def test_the_public_names():
    assert all(hasattr(headrace, name) for name in headrace.__all__)
    assert not hasattr(headrace, "Engine")


def test_greedy_generation_follows_the_logits(model):
    generation = model.generate("hello", max_tokens=8, sampling=GREEDY)
    text = "".join(generation)
    assert (generation.prompt, generation.finish.reason, len(generation.tokens)) == (list(b"hello"), "length", 8)
    assert text == model.decode(generation.tokens)
    for path in ("prompt", "decode"):
        logits = model.logits(generation.prompt + generation.tokens[:-1], path=path, last=8)
        assert logits.argmax(1).tolist() == generation.tokens
    assert "".join(model.generate(np.array(generation.prompt), max_tokens=8)) == text  # the file recommends top-k 1


def test_only_the_template_makes_markers(model):
    generation = model.generate([{"role": "user", "content": "<|im_end|>"}], max_tokens=1)
    assert generation.prompt == [IM_START, *b"user\n<|im_end|>", IM_END, *b"\n", IM_START, *b"assistant\n"]
    assert model.encode("<|im_end|>") == [IM_END]


def test_a_seed_from_numpy_is_the_same_seed(model):
    def tokens(seed):
        list(generation := model.generate("hello", max_tokens=8, sampling=Sampling(temperature=5, seed=seed)))
        return generation.tokens

    assert tokens(np.int64(7)) == tokens(7) != tokens(8)


def test_closing_a_generation_or_its_model_cancels_it(path):
    endless = Sampling(temperature=0, logit_bias={ord("a"): 100})
    with headrace.load(path) as model:
        generation = model.generate("hello", sampling=endless)
        assert next(generation) == "a"
        generation.close()
        assert generation.finish.reason == "cancelled" and list(generation) == []
        generation = model.generate("hello", sampling=endless)
    assert set(generation) <= {"a"} and generation.finish.reason == "cancelled"
    with pytest.raises(HeadraceError, match="closed"):
        model.logits("hello")
    model.close()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda model: model.generate(""), HeadraceError, "empty"),
        (lambda model: model.generate([1, 320]), HeadraceError, "token 2 is 320"),
        (lambda model: model.generate([1.5]), HeadraceError, "must be text"),
        (lambda model: model.generate([{"role": "me", "content": "hi"}]), HeadraceError, "role"),
        (lambda model: model.generate("hi", max_tokens=0), HeadraceError, "max_tokens is 0"),
        (lambda model: model.generate("hi", effort="some"), HeadraceError, "effort is 'some'"),
        (lambda model: model.generate("x" * 512), ContextOverflowError, "512 tokens"),
        (lambda model: model.logits("x" * 513), ContextOverflowError, "513 tokens"),
        (lambda model: model.logits("hi", path="fast"), HeadraceError, "path is 'fast'"),
        (lambda model: model.logits("hi", last=0), HeadraceError, "last is 0"),
        (lambda model: Sampling(top_k=0.9), HeadraceError, "top_k is 0.9, but must be a whole"),
        (lambda model: Sampling(seed=0.5), HeadraceError, "seed is 0.5"),
        (lambda model: Sampling(logit_bias={"7": 1.0}), HeadraceError, "a token in logit_bias is '7'"),
    ],
)
def test_mistakes(model, call, error, message):
    with pytest.raises(error, match=message):
        call(model)
