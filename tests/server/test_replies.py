"""Replies as the official clients read them, and as they send them back."""

import json
import threading

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from headrace.request import Progress
from tests.chat.models import GRANITE, QWEN, json_call, make_tokenizer, schema_of, xml_call
from tests.server.harness import (
    CHAT,
    CHAT_ROUTES,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    ROUTES,
    Scripted,
    hello,
    serving,
    streamed_text,
    text_in,
    tool_for,
    wait_for,
)

SCHEMA = schema_of(z="string", a="integer")
USER = {"role": "user", "content": "hi"}
LONG = "line\n" * 100
CALLS = [{"z": "007", "a": 1}, {"z": LONG}]
# Spaced and tokenized otherwise than the template and the tokenizer would do it.
FULL = [Progress(5, 5), "Plan.</think>\nLooking.", "\n\n", xml_call("f", z="007", a=" 1"), xml_call("f", z=LONG)]


def assert_full_hit(engine):
    first, second = engine.jobs
    generated = [*first.request.prompt, *first.sent]
    assert second.request.prompt[: len(generated)] == generated


@pytest.mark.parametrize("stream", [False, True])
def test_chat_completions_round_trip(site, engine, stream):
    engine.say(*FULL)
    client, fields = site.openai.chat.completions, {"model": "m", "tools": [tool_for(CHAT, "f", SCHEMA)]}
    if stream:
        fields["tools"][0]["function"]["strict"] = True  # the client's helper insists
        with client.stream(messages=[USER], stream_options={"include_usage": True}, **fields) as events:
            reply = events.get_final_completion()
    else:
        reply = client.create(messages=[USER], **fields)
    message, usage = reply.choices[0].message, reply.usage
    assert (message.reasoning_content, message.content, reply.choices[0].finish_reason) == (
        "Plan.",
        "Looking.",
        "tool_calls",
    )
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == CALLS
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(engine.request.prompt), len(engine.jobs[0].sent))
    assert (usage.prompt_tokens_details.cached_tokens, usage.completion_tokens_details.reasoning_tokens) == (5, 6)
    results = [{"role": "tool", "tool_call_id": call.id, "content": "done"} for call in message.tool_calls]
    client.create(messages=[USER, message.to_dict(), *results], **fields)
    assert_full_hit(engine)


@pytest.mark.parametrize("stream", [False, True])
def test_responses_round_trip(site, engine, stream):
    engine.say(*FULL)
    client, fields = site.openai.responses, {"model": "m", "tools": [tool_for(RESPONSES, "f", SCHEMA)]}
    if stream:
        with client.stream(input=[USER], **fields) as events:
            reply = events.get_final_response()
    else:
        reply = client.create(input=[USER], **fields)
    reasoning, _, *calls = reply.output
    assert (reasoning.content[0].text, reply.output_text, reply.status) == ("Plan.", "Looking.", "completed")
    assert [json.loads(call.arguments) for call in calls] == CALLS
    assert reply.usage.input_tokens_details.cached_tokens == 5
    assert reply.usage.total_tokens == len(engine.request.prompt) + len(engine.jobs[0].sent)
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "done"} for call in calls]
    client.create(input=[USER, *(item.to_dict() for item in reply.output), *results], **fields)
    assert_full_hit(engine)


@pytest.mark.parametrize("stream", [False, True])
def test_messages_round_trip(site, engine, stream):
    engine.say(*FULL)
    client, tools = site.anthropic.messages, [tool_for(MESSAGES, "f", SCHEMA)]
    fields = {"model": "m", "max_tokens": 2000, "thinking": {"type": "adaptive"}, "tools": tools}
    if stream:
        with client.stream(messages=[USER], **fields) as events:
            reply = events.get_final_message()
    else:
        reply = client.create(messages=[USER], **fields)
    thinking, text, *calls = reply.content
    assert (thinking.thinking, text.text, reply.stop_reason) == ("Plan.", "Looking.", "tool_use") and thinking.signature
    assert [call.input for call in calls] == CALLS
    assert (reply.usage.input_tokens, reply.usage.cache_read_input_tokens) == (len(engine.request.prompt) - 5, 5)
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "done"} for call in calls]
    past = [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    client.create(messages=[USER, *past], **fields)
    assert_full_hit(engine)


def test_bodies_and_events_fit_openais_own_types(site, engine):
    for route, whole, part in [(CHAT, ChatCompletion, ChatCompletionChunk), (RESPONSES, Response, ResponseStreamEvent)]:
        tools = [tool_for(route, "f", SCHEMA)]
        body = hello(route, tools=tools, reasoning=None, reasoning_effort=None, logprobs=True, top_logprobs=2)
        engine.say(*FULL)
        whole.model_validate(site.ask(route, body))
        engine.say(*FULL)
        assert TypeAdapter(list[part]).validate_python(site.stream(route, body))


def test_a_chat_stream_names_each_call_first_and_ends_in_order(site, engine):
    engine.say(xml_call("f", a="1"))
    body = hello(CHAT, tools=[tool_for(CHAT, "f", SCHEMA)], stream=True, stream_options={"include_usage": True})
    *lines, done = site.post(CHAT, body).text.strip().split("\n\n")
    _, named, arguments, finish, usage = (json.loads(line.removeprefix("data: ")) for line in lines)
    first = named["choices"][0]["delta"]["tool_calls"][0]
    assert (first["index"], first["function"]["name"]) == (0, "f") and first["id"]
    assert arguments["choices"][0]["delta"]["tool_calls"] == [{"index": 0, "function": {"arguments": '{"a": 1}'}}]
    assert (finish["choices"][0]["finish_reason"], usage["choices"], done) == ("tool_calls", [], "data: [DONE]")


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (QWEN, "<think>\nHm\n</think>\n\n" + json_call("f", z="é")),
        (GRANITE, '<|tool_call|>[{"name":"f","arguments":{"z":"é"}}]'),
    ],
    ids=["qwen", "granite"],
)
def test_the_other_forms_of_call(source, text):
    with serving(engine := Scripted(make_tokenizer(source))) as site:
        engine.say(text)
        body = {"messages": [USER], "tools": [tool_for(CHAT, "f", SCHEMA)]}
        message = site.ask(CHAT, body)["choices"][0]["message"]
        assert message["tool_calls"][0]["function"] == {"name": "f", "arguments": '{"z": "é"}'}
        site.ask(CHAT, body | {"messages": [USER, message, {"role": "tool", "content": "done"}]})
        assert_full_hit(engine)


def test_namespaced_custom_and_hosted_tools(site, engine, caplog):
    caplog.set_level("INFO", "headrace")
    patch = '*** Begin Patch\n+ "a" < b\n*** End Patch'
    tools = [
        tool_for(RESPONSES, "f", SCHEMA),
        {"type": "namespace", "name": "files", "tools": [tool_for(RESPONSES, "f", schema_of(a="string"))]},
        {"type": "web_search"},
    ]
    custom = {"type": "custom", "name": "apply_patch", "format": {"type": "grammar", "definition": "start: PATCH"}}
    opening = [{"type": "additional_tools", "role": "developer", "tools": [custom]}, USER]
    engine.say(xml_call("f", a="1"), xml_call("files__f", a="1"), xml_call("apply_patch", input=patch))
    events = site.stream(RESPONSES, hello(RESPONSES, input=opening, tools=tools))
    assert "start: PATCH" in engine.prompt and "web_search" not in engine.prompt and "'web_search'" in caplog.text
    plain, spaced, raw = items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert (plain["name"], plain["arguments"], plain.get("namespace")) == ("f", '{"a": 1}', None)
    assert (spaced["name"], spaced["arguments"], spaced["namespace"]) == ("f", '{"a": "1"}', "files")
    assert (raw["type"], raw["name"], raw["input"]) == ("custom_tool_call", "apply_patch", patch)
    results = [{"type": f"{item['type']}_output", "call_id": item["call_id"], "output": item["id"]} for item in items]
    site.ask(RESPONSES, hello(RESPONSES, input=[*opening, *items, *results[::-1]], tools=tools))
    assert_full_hit(engine)
    assert sorted(items, key=lambda item: engine.prompt.index(item["id"])) == items


@pytest.mark.parametrize("route", ROUTES)
def test_characters_that_span_tokens_or_are_cut_by_the_limit(site, engine, route):
    body = hello(route, max_tokens=7, max_output_tokens=7)
    for _ in range(2):
        engine.say([*"🌊".encode(), 0x80, *"🌊".encode()])
    assert text_in(route, site.ask(route, body)) == streamed_text(site.stream(route, body)) == "🌊\ufffd\ufffd"


def test_a_stop_string_ends_the_answer_and_the_work(site, engine):
    never = threading.Event()
    for _ in range(2):
        engine.say("HALT</think>ok HA", "LT x", never)
    choice = site.ask(CHAT, hello(CHAT, stop="HALT", reasoning_effort="low"))["choices"][0]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("ok ", "stop")
    events = site.stream(MESSAGES, hello(MESSAGES, stop_sequences=["HALT"], thinking={"type": "enabled"}))
    assert streamed_text(events) == "ok "
    assert events[-2]["delta"] == {"stop_reason": "stop_sequence", "stop_sequence": "HALT"}
    wait_for(lambda: all(job.cancelled.is_set() for job in engine.jobs))


@pytest.mark.parametrize("limit", [20, 400])
@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_a_call_cut_by_the_output_limit_is_never_passed_as_whole(site, engine, route, limit):
    body = hello(route, tools=[tool_for(route, "f", SCHEMA)], max_tokens=limit, max_output_tokens=limit)
    for _ in range(2):
        engine.say(xml_call("f", z=LONG))
    whole, events = site.ask(route, body), site.stream(route, body)
    if route == CHAT:
        assert whole["choices"][0]["finish_reason"] == events[-1]["choices"][0]["finish_reason"] == "length"
        past = whole["choices"][0]["message"]
        assert "tool_calls" not in past
        back = {"messages": [USER, past, USER]}
    elif route == MESSAGES:
        assert whole["stop_reason"] == events[-2]["delta"]["stop_reason"] == "max_tokens" and whole["content"] == []
        back = {"messages": [USER, {"role": "assistant", "content": whole["content"]}, USER]}
    else:
        assert (whole["status"], whole["output"], events[-1]["type"]) == ("incomplete", [], "response.incomplete")
        assert "response.output_item.done" not in [event["type"] for event in events]
        back = {"input": [USER, *(event["item"] for event in events if "item" in event), USER]}
    assert text_in(route, site.ask(route, body | back)) == "ok"


def test_logprobs(site, engine):
    engine.say("no</think>é")
    reply = site.ask(CHAT, hello(CHAT, logprobs=True, top_logprobs=2, reasoning_effort="low"))
    entries = reply["choices"][0]["logprobs"]["content"]
    assert [entry["bytes"] for entry in entries] == [[0xC3], [0xA9]]
    assert [other["logprob"] for other in entries[0]["top_logprobs"]] == [-0.5, -9999]
    engine.say("ab")
    table = site.ask(COMPLETIONS, hello(COMPLETIONS, logprobs=1))["choices"][0]["logprobs"]
    assert (table["tokens"], table["text_offset"]) == (["a", "b"], [0, 1])
    assert table["top_logprobs"] == [{"a": -0.5}, {"b": -0.5}]
    engine.say("ab")
    events = site.stream(COMPLETIONS, hello(COMPLETIONS, logprobs=0))
    assert [x for e in events if (t := e["choices"][0]["logprobs"]) for x in t["token_logprobs"]] == [-0.5, -0.5]


def test_both_clients_list_the_model(site):
    assert [model.id for model in site.openai.models.list()] == ["tiny"]
    assert [model.display_name for model in site.anthropic.models.list(limit=1000)] == ["tiny"]
