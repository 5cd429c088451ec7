"""Conversations with the real engine, on a tiny recurrent model: how much of each turn is read again."""

import logging
import random
from contextlib import closing

import numpy as np
import pytest

from headrace.engine.engine import Engine
from headrace.formats.open import open_checkpoint
from headrace.formats.tokenizer import load_tokenizer
from headrace.request import Token
from headrace.server.options import Limits
from headrace.settings import Settings
from tests.chat.models import FLASH, schema_of
from tests.server.harness import CHAT, COMPLETIONS, events_in, hello, serving, streamed_text, tool_for, wait_for
from tests.tiny import END_OF_TEXT, IM_END, write_flash

pytestmark = pytest.mark.xdist_group("prefix cache")

CONTEXT, SLACK = 8192, 64
ENDLESS = {END_OF_TEXT: -100, IM_END: -100}
TOOLS = [tool_for(CHAT, "f", schema_of("z", "a", z={"type": "string", "pattern": "^[a-z]{3}$"}, a="boolean"))]


class Recorded:
    """The engine, with a note of each request and the tokens it gave."""

    def __init__(self, engine):
        self._engine, self.jobs = engine, []

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def submit(self, request, deliver):
        self.jobs.append((request, tokens := []))

        def note(event):
            if isinstance(event, Token):
                tokens.append(event)
            deliver(event)

        return self._engine.submit(request, note)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "tiny.gguf"
    return open_checkpoint(write_flash(path, context=CONTEXT, metadata={"tokenizer.chat_template": FLASH}))


@pytest.fixture(scope="module")
def site(checkpoint):
    with (
        closing(Engine(checkpoint, Settings(context=CONTEXT, prefix_cache=256 << 20))) as engine,
        serving(Recorded(engine), load_tokenizer(checkpoint), limits=Limits(slice_s=0.05)) as site,
    ):
        yield site


def words(seed, length):
    return "".join(random.Random(seed).choices("abcdefgh ", k=length))


def user(text):
    return {"role": "user", "content": text}


def turn(site, messages, **fields):
    """The reply, the prompt's length, and how many of its tokens were read."""
    body = {"messages": messages, "max_tokens": 6, "temperature": 0, "reasoning_effort": "none"} | fields
    reply = site.ask(CHAT, body)
    length, details = reply["usage"]["prompt_tokens"], reply["usage"]["prompt_tokens_details"]
    return reply["choices"][0]["message"], length, length - details["cached_tokens"]


def test_twenty_agent_turns_read_only_what_is_new_and_match_a_cold_run(site, checkpoint):
    think_close = load_tokenizer(checkpoint).markers["</think>"]
    fields = {"tools": TOOLS, "reasoning_effort": "low", "logprobs": True, "top_logprobs": 20, "temperature": 1}
    calling = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 200}
    calling["logit_bias"] = {think_close: 8}
    messages, known, start = [{"role": "system", "content": words(0, 200)}, user("Begin.")], 0, len(site.engine.jobs)
    for number in range(20):
        choice = calling if number % 4 != 3 else {"max_tokens": 12, "logit_bias": ENDLESS}
        reply, length, read = turn(site, messages, **fields | choice, seed=number)
        assert read <= length - known + SLACK
        assert length - read >= known - 1  # the last token of a reply need not have been read
        known = length + len(site.engine.jobs[-1][1])
        follows = {"role": "tool", "content": words(number, 30)} if "tool_calls" in reply else user(words(number, 30))
        messages += [reply, follows]
    assert sum(message["role"] == "tool" for message in messages) >= 12

    jobs = site.engine.jobs[start:]
    with closing(Engine(checkpoint, Settings(context=CONTEXT))) as cold:  # each prompt is a prefix of the last
        ids = list(jobs[-1][0].prompt)
        logits = np.concatenate(
            [np.array(run.logits, np.float64) for run in cold.score(ids, path="prompt", last=len(ids))]
        )
    divergences = []
    for request, tokens in jobs:
        row = logits[len(request.prompt) - 1]
        expected = np.exp(row - np.logaddexp.reduce(row))[[token for token, _ in tokens[0].top]]
        found = np.exp([logprob for _, logprob in tokens[0].top])
        expected, found = (np.append(top, max(1 - top.sum(), 1e-9)) for top in (expected, found))  # all others as one
        divergences.append(np.sum(expected * np.log(expected / found)))
    assert all(np.percentile(divergences, [50, 95, 100]) <= [2e-3, 8e-3, 0.2])  # the conformance limit for 16 bits


def test_append_regenerate_edit_and_a_side_request_reread_only_the_tail(site, caplog):
    caplog.set_level(logging.INFO, "headrace")
    system = {"role": "system", "content": words(1, 300)}
    history = [system, user(words(2, 900)), {"role": "assistant", "content": words(3, 100)}, user(words(4, 100))]
    reply, length, read = turn(site, history)
    assert read == length
    assert turn(site, [user(words(5, 200))])[2] >= 200
    assert turn(site, [*history, reply, user("One more line.")])[2] <= SLACK
    assert turn(site, history)[2] <= SLACK
    assert turn(site, [*history[:-1], user(words(6, 100))])[2] <= 100 + SLACK
    assert turn(site, [system, user(words(7, 100))])[2] <= 100 + SLACK
    assert "the text matches up to" in caplog.text


def test_an_unrelated_chat_leaves_no_trace(site):
    def probe():
        turn(site, [user(words(8, 80))], logprobs=True, logit_bias=ENDLESS)
        return site.engine.jobs[-1][1]

    before = probe()
    turn(site, [user(words(8, 80) + " zorblat")])
    after = probe()
    assert [token.id for token in after] == [token.id for token in before]
    assert [token.logprob for token in after] == pytest.approx([token.logprob for token in before], abs=0.05)


def test_a_prompt_that_was_read_before_a_disconnect_is_kept(site):
    messages, count = [user(words(9, 500))], len(site.engine.jobs)
    with site.send(CHAT, hello(CHAT, messages=messages, logit_bias=ENDLESS)):
        wait_for(lambda: site.engine.jobs[count:] and site.engine.jobs[count][1])
    assert turn(site, messages)[2] <= SLACK
    assert len(site.engine.jobs[count][1]) < CONTEXT // 2


def test_paused_work_goes_on_from_its_snapshot(site, caplog):
    caplog.set_level(logging.INFO, "headrace")
    body = hello(COMPLETIONS, words(10, 300), max_tokens=CONTEXT, logit_bias={ord("a"): 100}, stream=True)
    count = len(site.engine.jobs)
    with site.http.stream("POST", COMPLETIONS, json=body) as response:
        events = events_in(response.iter_lines())
        first = next(events)
        turn(site, [user("Yes or no?")])
        wait_for(lambda: site.engine.jobs[count + 2 :] and site.engine.jobs[count + 2][1])
        assert set(streamed_text([first, next(events)])) == {"a"}
    (request, tokens), _, (resumed, _) = site.engine.jobs[count:]
    assert resumed.prompt == [*request.prompt, *(token.id for token in tokens)]
    assert f"reusing {len(resumed.prompt) - 1} of" in caplog.text
