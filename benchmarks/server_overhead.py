"""What the server costs: per token, before the first token, and to turn a long conversation into token ids.

The engine is a stand-in that spends 1/300 s on a token. Only the model's tokenizer and chat template are used.
"""

import argparse
import json
import threading
import time
import urllib.request
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import headrace
from headrace.chat.conversation import Call, Conversation, Message, Tool
from headrace.chat.template import ChatTemplate
from headrace.formats.open import open_checkpoint
from headrace.formats.tokenizer import load_tokenizer
from headrace.request import Finish, Request, Token
from headrace.server.app import Server
from headrace.server.options import ServerOptions
from headrace.settings import DEFAULT_MODEL

TOKEN_S = 1 / 300
HOST_SHARE = 0.1  # of a token's time, in which the engine's thread holds the interpreter lock
TOKENS = 600
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}


class PacedEngine:
    context, parallel = 1 << 18, 1

    def __init__(self, vocab_size, ids):
        self.vocab_size, self.ids = vocab_size, ids

    def submit(self, request, deliver):
        self.submitted_at = time.monotonic()
        threading.Thread(target=self.generate, args=(request, deliver)).start()
        return SimpleNamespace(cancel=lambda: None)

    def generate(self, request, deliver):
        start, cpu = time.monotonic(), time.process_time() - time.thread_time()
        for token in islice(cycle(self.ids), request.max_tokens):
            busy_until = time.monotonic() + TOKEN_S * HOST_SHARE
            while time.monotonic() < busy_until:
                pass
            time.sleep(TOKEN_S * (1 - HOST_SHARE))
            self.delivered_at = time.monotonic()
            deliver(Token(token))
        self.token_s = (time.monotonic() - start) / request.max_tokens
        self.others_cpu_s = (time.process_time() - time.thread_time() - cpu) / request.max_tokens
        deliver(Finish(reason="length"))

    def status(self):
        return SimpleNamespace(fault=None)


def post(url, body):
    """When the request was sent, and when its first event came. It runs in a process of its own, as a client does."""
    request = urllib.request.Request(url, json.dumps(body | {"stream": True}).encode())
    request.add_header("Content-Type", "application/json")
    sent_at = time.monotonic()
    with urllib.request.urlopen(request) as response:
        response.readline()
        first_at = time.monotonic()
        response.read()
    return sent_at, first_at


def serving_costs(tokenizer, text, repeat):
    engine = PacedEngine(tokenizer.vocab_size, tokenizer.encode(text[:20000], special=False))
    options = ServerOptions(port=0)
    server, listener = Server(engine, tokenizer, options), options.listen()
    threading.Thread(target=server.run, args=([listener],), daemon=True).start()
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
    messages, function = [{"role": "user", "content": "Hello"}], {"name": "read", "parameters": SCHEMA}
    bodies = {
        "completions": {"prompt": "Hello", "max_tokens": TOKENS},
        "chat/completions": {"messages": messages, "tools": [{"function": function}], "max_tokens": TOKENS},
        "responses": {"input": messages, "tools": [function], "max_output_tokens": TOKENS},
        "messages": {"messages": messages, "tools": [{"name": "read", "input_schema": SCHEMA}], "max_tokens": TOKENS},
    }
    with ProcessPoolExecutor(1, get_context("spawn")) as client:
        for route, body in bodies.items():
            ratios, shares = [], []
            for _ in range(repeat):
                engine.generate(Request(prompt=[0], max_tokens=TOKENS), lambda event: None)
                alone_s = engine.token_s
                client.submit(post, f"{url}/{route}", body).result()
                ratios.append(engine.token_s / alone_s - 1)
                shares.append(engine.others_cpu_s / TOKEN_S)
            print(f"{route}: {median(ratios):+.1%} time per token; the server's CPU time is {median(shares):.1%} of it")
        waits, body = [], {"prompt": list(islice(cycle(engine.ids), 32768)), "max_tokens": 1}
        for _ in range(4 * repeat):
            sent_at, first_at = client.submit(post, f"{url}/completions", body).result()
            waits.append(engine.submitted_at - sent_at + first_at - engine.delivered_at)
        print(f"32,768 ids: {1000 * median(waits):.1f} ms added to the first token")


def rendering_cost(tokenizer, text, repeat):
    """An agent's history, in which each tool result is 2,000 characters of source code."""
    template, tools = ChatTemplate(tokenizer), [Tool(f"read{n}", "Reads a file. " * 20, SCHEMA) for n in range(20)]
    rounds, pieces = [], cycle(text[start : start + 2000] for start in range(0, len(text), 2000))
    while len(template.prompt(Conversation([Message("user", "Go"), *rounds], tools)).ids) < 100_500:
        call = Call(str(len(rounds)), "read0", {"path": f"file{len(rounds)}.py"})
        rounds += [Message("assistant", "", "The next file.", [call]), Message("tool", next(pieces), call_id=call.id)]
    times = {"new": [], "one turn longer": []}
    for number in range(repeat):
        messages = [Message("system", f"Agent {number}"), Message("user", "Go"), *rounds]
        for name, history in zip(times, (messages[:-2], messages), strict=True):
            start = time.perf_counter()
            ids = template.prompt(Conversation(history, tools)).ids
            times[name].append(time.perf_counter() - start)
    for name, seconds in times.items():
        print(f"a conversation of {len(ids):,} tokens, {name}: {median(seconds):.3f} s to render and tokenize")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--repeat", type=int, default=5)
    arguments = parser.parse_args()
    tokenizer = load_tokenizer(open_checkpoint(arguments.model))
    text = "".join(path.read_text() for path in sorted(Path(headrace.__file__).parent.rglob("*.py")))
    rendering_cost(tokenizer, text, arguments.repeat)
    serving_costs(tokenizer, text, arguments.repeat)


if __name__ == "__main__":
    main()
