#!/usr/bin/env python3
"""Two lanes on one card with emulated links, against the primary alone. Prints a JSON line for each figure.

    python benchmarks/standin.py /dev/shm/two.gguf --mix q4_k_xl --layers 24
    python -m benchmarks.two_cards /dev/shm/two.gguf

Both lanes share the card's processors and its real link, which must be faster than the two emulated ones together.
"""

import argparse
import json
import queue
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.as_pc import Profile, separate_queues
from headrace.engine.engine import Engine
from headrace.formats.open import open_checkpoint
from headrace.planner.summary import summarize
from headrace.request import Finish, Request, Sampling, Token
from headrace.settings import Settings
from headrace.sizes import parse_size

PARTS = ("prompts", "decode", "long")
RIGS = ("pair", "alone", "split", "rows", "fp32")
UNTIMED_STEPS = 4  # the first takes back the prefill's workspace


class Rig:
    """An engine whose links are emulated."""

    def __init__(self, checkpoint, settings, speeds):
        profile = Profile(speeds)
        self.engine, self.links = Engine(checkpoint, settings, hardware=profile), profile.links

    def switch(self, on):
        for link in self.links:
            link.switch(on)

    def generate(self, first, length, new=1, hold_after=0):
        """The links are held once `hold_after` tokens have come. Returns the finish, and each token's time."""
        engine, events, times, self.is_right = self.engine, queue.Queue(), [], True
        ids = [(first + index) % (engine.vocab_size * 31 // 32) for index in range(length)]
        self.switch(hold_after == 0)
        request = Request(prompt=ids, max_tokens=new, sampling=Sampling(temperature=0))
        engine.submit(request, lambda event: events.put((event, time.perf_counter())))
        while not isinstance((arrival := events.get(timeout=300))[0], Finish):
            if isinstance(arrival[0], Token):
                times.append(arrival[1])
                self.is_right &= arrival[0].id == ids[-1] + len(times)  # the stand-in counts on
                if len(times) == hold_after:
                    self.switch(True)
        self.switch(False)
        if arrival[0].error:
            raise arrival[0].error
        with engine._using_runner():  # each run starts from full caches, as after a pause
            engine.runner.reclaim()
            engine.runner.synchronize()
        return arrival[0], times

    def prompt(self, length):
        before = [link.bytes_in for link in self.links]
        seconds = self.generate(20 * length, length)[0].prompt_s
        busy = [(link.bytes_in - old) / link.bytes_s / seconds for link, old in zip(self.links, before, strict=True)]
        return {"tok_s": round(length / seconds), "links_busy": [round(b, 3) for b in busy], "right": self.is_right}

    def decode(self, length, steps):
        times = self.generate(length, length, steps + 2 * UNTIMED_STEPS + 1, UNTIMED_STEPS)[1]
        return {"tok_s": round(steps / (times[-1] - times[-1 - steps]), 1), "right": self.is_right}

    def timed_prompt(self, length):
        """With the part of the time in which the peer neither computes nor hands off."""
        timeline = self.engine.timeline
        timeline.seconds.clear()
        timeline.recording = True
        figures = self.prompt(length)
        timeline.recording = False
        total = sum(seconds for (track, _), seconds in timeline.seconds.items() if track == "compute")
        working = timeline.seconds["peer", "experts"] + timeline.seconds["peer", "hand-offs"]
        waits = {
            f"{track}: {phase}": round(1e3 * s) for (track, phase), s in timeline.seconds.items() if "wait" in phase
        }
        return figures | {"peer_idle": round(1 - working / total, 3), "ms": waits}


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--vram", type=parse_size, nargs=2, default=[12 << 30, 6 << 30], metavar="SIZE")
    parser.add_argument("--links", type=float, nargs=2, default=[6.7, 25], metavar="GB/S")
    parser.add_argument("--expert-cache", type=parse_size, metavar="SIZE")
    parser.add_argument("--share", type=float, help="the peer's; by default the engine chooses")
    parser.add_argument("--lengths", type=int, nargs=3, default=[3400, 8192, 100_000], metavar="N")
    parser.add_argument("--steps", type=int, default=96, help="of decode")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rigs", nargs="+", choices=RIGS, default=("pair", "alone"))
    return parser.parse_args(argv)


def main(argv=None):
    args = parse(argv)
    (short, middle, long), speeds = args.lengths, [1e9 * speed for speed in args.links]
    checkpoint, context = open_checkpoint(args.model), max(long + 1, short + args.steps + 16)
    alone = Settings(device=args.device, vram=args.vram[0], context=context, spec=0, expert_cache=args.expert_cache)
    pair = replace(alone, peer_device=args.device, peer_vram=args.vram[1], peer_share=args.share)
    rigs = {
        "pair": pair,
        "alone": alone,
        "split": replace(pair, layer_split="auto"),
        "rows": replace(pair, peer_return="rows"),
        "fp32": replace(pair, peer_wire="fp32"),
    }
    for name in args.rigs:
        rig = Rig(checkpoint, rigs[name], speeds)
        rig.generate(0, middle, hold_after=None)  # libraries load their kernels on first use
        figures = {"plan": {"summary": summarize(rig.engine.plan)}}
        if "prompts" in args.parts:
            figures |= {f"prompt of {length}": rig.prompt(length) for length in (middle, short)}
            figures[f"phases of {middle}"] = rig.timed_prompt(middle)
        if "decode" in args.parts:
            figures["decode"] = rig.decode(short, args.steps)
        if "long" in args.parts:
            figures[f"prompt of {long}"] = rig.prompt(long)
        rig.engine.close()
        for figure, values in figures.items():
            print(json.dumps({"figure": f"{name}: {figure}", "emulated": True, **values}), flush=True)


if __name__ == "__main__":
    separate_queues()
    main()
