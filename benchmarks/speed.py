"""Every speed figure of docs/performance.md, through race.py on the stand-in. One line of JSON for each case.

    python benchmarks/speed.py /dev/shm/standin [--only NAME ...] [--llama-server PATH] > results.jsonl

The stand-ins are written to the folder one at a time, and need 42 GB there. Each server's log is left there too.
Each race starts with no use counts.
"""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import siblings
import standin
from caches import fresh_cache

PROMPTS = "512:1,3400:1,8192:512,32768:1"
LAYERS = {"iq2_xs": 48, "q4_k_xl": 24}
SIBLING_LAYERS = {"gpt-oss": 20}  # of 36, so that it fits
LLAMA = "-ngl all -fit off -fa on -np 1 -c 34816 -t 16 --cache-ram 0 --port 8080"


@dataclass(frozen=True)
class Race:
    flags: str
    cases: str = "8192:512"
    repeat: int = 1
    profile: str = ""  # the flags of as_pc.py
    cores: int | None = None  # by default all
    clients: int = 1
    context: int = 34816
    mix: str = "iq2_xs"  # or a sibling's architecture
    agent: bool = False
    grammar: bool = False
    warmup: str = "600:8,4096:128"
    cold: bool = False  # with no compiled kernels


RACES = {
    "agent-24GiB-mtp": Race("--vram 24GiB --mtp {folder}/drafts/0.7.gguf", "", agent=True),
    "agent-link-25": Race("--vram 12GiB", agent=True, profile="--link 25"),
    "agent-link-25-mtp": Race("--vram 12GiB --mtp {folder}/drafts/0.7.gguf", "", agent=True, profile="--link 25"),
    "agent-link-25-6-cores": Race("--vram 12GiB", agent=True, profile="--link 25", cores=6),
    "agent-link-12.5": Race("--vram 12GiB", agent=True, profile="--link 12.5"),
    "link-6.7": Race("--vram 12GiB", "512:1,8192:512", profile="--link 6.7"),
    "agent-small-card": Race("--vram 12GiB", "32768:1", agent=True, profile="--link 25 --arch 86 --processors 32"),
    "12GiB-first-start": Race("--vram 12GiB", "512:1", warmup="34120:512", cold=True),  # 98% of the context
    "12GiB": Race("--vram 12GiB", PROMPTS, repeat=3, agent=True),
    "24GiB": Race("--vram 24GiB", PROMPTS),
    "resident": Race("", PROMPTS, repeat=3, agent=True),
    "resident-unsplit": Race("--split-activations off", PROMPTS, repeat=3),
    "12GiB-mtp": Race("--vram 12GiB --mtp {folder}/drafts/0.7.gguf", PROMPTS, repeat=3),
    "24GiB-mtp": Race("--vram 24GiB --mtp {folder}/drafts/0.7.gguf"),
    "resident-mtp": Race("--mtp {folder}/drafts/0.7.gguf", repeat=3, agent=True, grammar=True),
    "resident-wrong-drafts": Race("--mtp {folder}/drafts/0.gguf", repeat=3),
    "12GiB-wrong-drafts": Race("--vram 12GiB --mtp {folder}/drafts/0.gguf", "512:1,3400:1,8192:512", repeat=3),
    "resident-timing": Race("--timing", "32768:1", warmup="32768:1"),
    "resident-four": Race("--parallel 4", "512:512,8192:512", clients=4),
    "12GiB-100K": Race("--vram 12GiB", f"{PROMPTS},100000:512", context=102400),
    "24GiB-262K": Race("--vram 24GiB", "262000:64", context=262144),
    "24GiB-ram-26": Race("--vram 24GiB --ram 26GiB", repeat=3),
    "12GiB-ram-26": Race("--vram 12GiB --ram 26GiB", repeat=3),
    "24GiB-pin-16": Race("--vram 24GiB", repeat=3, profile="--pin-limit 16GiB"),
    "12GiB-pin-1": Race("--vram 12GiB", repeat=3, profile="--pin-limit 1GiB"),
    "12GiB-q4_k_xl": Race("--vram 12GiB", PROMPTS, mix="q4_k_xl"),
    "agent-35B": Race("", mix="qwen35moe", agent=True),
    "agent-35B-8GiB": Race("--vram 8GiB", "", mix="qwen35moe", agent=True),
    "agent-30B": Race("", mix="qwen3moe", agent=True),
    "agent-30B-12GiB": Race("--vram 12GiB", "", mix="qwen3moe", agent=True),
    "agent-27B": Race("", mix="qwen35", agent=True),
    "agent-gpt-oss-12GiB": Race("--vram 12GiB", "", mix="gpt-oss", agent=True),
    "agent-gemma-12GiB": Race("--vram 12GiB", "", mix="gemma4", agent=True),
    "agent-glm-12GiB": Race("--vram 12GiB", "", mix="deepseek2", agent=True),
}
# No one setting gives llama.cpp its best on both prompts and decode.
LLAMA_RACES = {
    "llama-12GiB-prompts": Race("-cmoe -lm none -b 8192 -ub 8192", "512:1,3400:1,8192:1,32768:1"),
    "llama-12GiB-decode": Race("-cmoe -lm none -b 1024 -ub 1024 --moe-cache-mib 6400"),
    "llama-24GiB": Race("-cmoe -lm none -b 8192 -ub 8192 --moe-cache-mib 15500", PROMPTS),
    "llama-resident": Race("-b 8192 -ub 8192", PROMPTS),
    "llama-resident-mtp": Race(
        "-md {folder}/drafts/0.7.gguf --spec-type draft-mtp --spec-draft-n-ubatch 256 --spec-draft-n-max 3"
    ),
    "llama-agent-27B": Race("-b 4096 -ub 4096", "", mix="qwen35", agent=True),
    **{
        f"llama-agent-{name}-12GiB": Race(
            f"-cmoe -lm none -b 2048 -ub 2048 --moe-cache-mib {mib}", "", mix=mix, agent=True
        )
        for name, mix, mib in [("gpt-oss", "gpt-oss", 8400), ("gemma", "gemma4", 7000), ("glm", "deepseek2", 7000)]
    },
}

signs = cache(standin.token_signs)


def write_model(folder: Path, mix: str) -> Path:
    """The drafts have a folder of their own, where headrace does not find them unasked."""
    path = folder / f"{mix}.gguf"
    if not path.exists():
        for other in (*LAYERS, *siblings.KEYS):
            (folder / f"{other}.gguf").unlink(missing_ok=True)
        (folder / "drafts").mkdir(parents=True, exist_ok=True)
        if mix in siblings.KEYS:
            siblings.write(path.with_suffix(".part"), mix, SIBLING_LAYERS.get(mix))
        else:
            layers, types = LAYERS[mix], standin.MIXES[mix]
            tensors = list(standin.model_tensors(signs(), types, layers, False))
            standin.write_gguf(path.with_suffix(".part"), standin.metadata(layers, False), tensors)
            for acceptance in (0, 0.7) if mix == "iq2_xs" else ():
                tensors = list(standin.draft_tensors(signs(), types, layers, acceptance))
                standin.write_gguf(folder / f"drafts/{acceptance}.gguf", standin.metadata(layers, True), tensors)
        path.with_suffix(".part").rename(path)
    return path


def run(name: str, race: Race, folder: Path, server: list[str]) -> bool:
    command = [sys.executable, str(Path(__file__).with_name("race.py")), "--log", str(folder / f"{name}.log")]
    command += [f"--{option}={getattr(race, option)}" for option in ("warmup", "cases", "repeat", "clients")]
    command += ["--agent"] * race.agent + ["--grammar"] * race.grammar
    command += ["--", *server, *(flag.format(folder=folder) for flag in race.flags.split())]
    with (
        fresh_cache(race.cold) as variables,
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | variables) as process,
    ):
        for line in process.stdout or ():
            print(json.dumps({"race": name} | json.loads(line)), file=sys.__stdout__, flush=True)
    return process.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="*", choices=[*RACES, *LLAMA_RACES], metavar="NAME")
    parser.add_argument("--llama-server", help="also race llama.cpp's server")
    args = parser.parse_args()
    sys.stdout = sys.stderr  # the stand-in's writer prints
    races, failed = (LLAMA_RACES if args.llama_server else {}) | RACES, 0
    write_model(args.folder, races[args.only[0]].mix if args.only else "iq2_xs")
    for name in races if args.only is None else args.only:
        race = races[name]
        model = str(write_model(args.folder, race.mix))
        if name in LLAMA_RACES:
            server = [args.llama_server, "-m", model, *LLAMA.split()]
        else:
            module = ["benchmarks.as_pc", *race.profile.split()] if race.profile else ["headrace"]
            server = [sys.executable, "-m", *module, "serve", model, "--context", str(race.context)]
        pinned = ["taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[: race.cores]))]
        failed += not run(name, race, args.folder, pinned * bool(race.cores) + server)
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
