"""Closing an engine and opening another: nothing is left behind but the conversations."""

import os
import re
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest
import torch

from headrace.device.streams import card_stream
from headrace.engine.engine import Engine
from headrace.engine.snapshots import KeptSnapshots
from headrace.errors import HeadraceError
from headrace.formats.open import open_checkpoint
from headrace.runner.runner import ModelRunner
from headrace.settings import Settings
from tests.engine.support import ON_CARD, generate, random_tokens
from tests.machines import this_machine, with_card
from tests.tiny import write_flash

BACKENDS = pytest.mark.parametrize("backend", ["native", ON_CARD])
FIRST, OTHER, MORE = random_tokens(300), random_tokens(40, 1), random_tokens(20, 2)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_flash(tmp_path_factory.mktemp("flash") / "flash.gguf", layers=2, attention_interval=2, mtp="own")


def loader(model, backend="native"):
    hardware, device = with_card() if backend == "kernels" else (this_machine(), "cpu")
    checkpoint, kept = open_checkpoint(model), KeptSnapshots()

    def load(progress=None, **settings):
        settings = {"device": device, "prefix_cache": 8 << 20, "expert_cache": 1 << 20} | settings
        return closing(Engine(checkpoint, Settings(**settings), progress, hardware, kept))

    return load, kept, hardware


def go_on(engine, history):
    return generate(engine, history + MORE, 4, top_logprobs=3)


@BACKENDS
def test_a_conversation_goes_on_after_an_unload_and_a_failed_load_with_the_same_bits(model, backend):
    def fail(stage, done, total):
        if "experts" in stage:
            raise HeadraceError("the card is taken")

    with loader(model, backend)[0]() as engine:
        history = FIRST + generate(engine, FIRST, 6).tokens
        unbroken = go_on(engine, history)
    load, kept, hardware = loader(model, backend)
    with load() as engine:
        generate(engine, FIRST, 6)
        nbytes = engine.status().prefix_cache_bytes
    with pytest.raises(HeadraceError, match="taken") as failure:
        load(fail)
    assert kept.nbytes == nbytes > 0 and hardware.pinner.nbytes == 0, failure
    with load(context=512) as engine:
        assert kept.nbytes == 0 and engine.status().prefix_cache_bytes == nbytes
        reply = go_on(engine, history)
    assert (reply.scored, reply.finish.cached_tokens) == (unbroken.scored, len(history) - 1)


def test_a_load_that_fails_on_the_engines_thread_leaves_nothing_behind(model, monkeypatch):
    def fail(runner, hardware):
        threads.append(threading.current_thread())
        raise HeadraceError("the card is full")

    threads, (load, _, hardware) = [], loader(model)
    monkeypatch.setattr(ModelRunner, "capture_passes", fail)
    with pytest.raises(HeadraceError, match="full") as failure:
        load()
    assert hardware.pinner.nbytes == 0 and [thread.is_alive() for thread in threads] == [False], failure


@pytest.mark.gpu
def test_a_stream_is_used_again_only_once_it_is_dropped():
    card = torch.device("cuda", 0)
    streams = [card_stream(card) for _ in range(40)]
    handles = {stream.cuda_stream for stream in streams}
    assert len(handles) == 40
    streams.clear()
    assert card_stream(card).cuda_stream in handles and card_stream(card, urgent=True).priority == -1


def test_a_smaller_cache_takes_the_worthiest_and_other_settings_take_none(model):
    load, _, _ = loader(model)
    with load() as engine:
        generate(engine, FIRST, 1)
        one = engine.status().prefix_cache_bytes
        generate(engine, OTHER, 1)
    with load(prefix_cache=one) as engine:
        assert go_on(engine, FIRST).finish.cached_tokens == len(FIRST)
    with load(split_activations="off") as engine:
        assert engine.status().prefix_cache_bytes == 0


@BACKENDS
def test_a_closed_engine_holds_no_thread_file_or_memory(model, backend, tmp_path):
    load, _, hardware = loader(model, backend)

    def held():
        card = torch.cuda.memory_reserved() if backend == "kernels" else 0
        mapped = len(re.findall(re.escape(str(model.parent)), Path("/proc/self/maps").read_text()))
        return len(os.listdir("/proc/self/fd")), mapped, card, hardware.pinner.nbytes  # noqa: PTH208

    closed, levels, threads = [], [], set(threading.enumerate())
    for _ in range(2):
        with load(disk_cache=16 << 20, disk_cache_dir=tmp_path) as engine:
            generate(engine, OTHER, 4)
        closed.append(engine)
        deadline = time.monotonic() + 30  # a pool's threads end by themselves, once it is gone
        while set(threading.enumerate()) - threads and time.monotonic() < deadline:
            time.sleep(0.01)
        assert not set(threading.enumerate()) - threads
        levels.append(held())
    assert levels[0] == levels[1] and hardware.pinner.nbytes == 0
