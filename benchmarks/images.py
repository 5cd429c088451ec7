"""What a 1920 x 1080 screenshot adds to a chat request on the stand-in, and what the encoder costs text.

Writes a random encoder of the real size to --folder, and serves the stand-in with it in this process. Three of the
stand-in's unused tokens become the markers of an image. Run it again with --no-mmproj for the speeds without. Text is
timed first, from a start with no use counts, so that both runs have the same experts cached.

    python -m benchmarks.images STANDIN.gguf --vram 12GiB
"""

import argparse
import base64
import gc
import json
import os
import random
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median

import PIL.Image
from PIL import ImageDraw

from benchmarks import race
from benchmarks.caches import fresh_cache
from headrace.engine.engine import Engine
from headrace.formats.checkpoint import Checkpoint
from headrace.formats.open import open_checkpoint
from headrace.formats.tokenizer import load_tokenizer
from headrace.server.app import Server
from headrace.server.options import ServerOptions, base_url
from headrace.settings import Settings
from headrace.sizes import parse_size
from tests.encoder import REAL_SHAPE, image_keys, saved, write_encoder

FIRST_MARKER = 248053


def screenshot(seed: int, size: tuple[int, int] = (1920, 1080)) -> str:
    """Lines of coloured text, as a PNG with an alpha channel."""
    draw, picture = random.Random(seed), PIL.Image.new("RGBA", size, "#1e1e1e")
    for top in range(0, size[1], 18):
        line = "".join(draw.choices("etaoinshrdlu (){}=.   ", k=draw.randint(20, 200)))
        ImageDraw.Draw(picture).text((10, top), line, fill=draw.choice(["white", "orange", "skyblue"]), font_size=14)
    return "data:image/png;base64," + base64.b64encode(saved(picture, compress_level=3)).decode()


def ask(url: str, picture: str) -> tuple[float, int]:
    """The seconds to the first token, and the prompt's tokens."""
    content = [{"type": "image_url", "image_url": {"url": picture}}]
    body = json.dumps({"messages": [{"role": "user", "content": content}], "max_tokens": 1}).encode()
    request = urllib.request.Request(f"{url}/v1/chat/completions", body, {"Content-Type": "application/json"})
    began = time.perf_counter()
    with urllib.request.urlopen(request, timeout=300) as response:
        reply = json.load(response)
    return time.perf_counter() - began, reply["usage"]["prompt_tokens"]


def compare(url: str, pictures: list[str]) -> dict[str, object]:
    """An image and a text take turns. The text is the stand-in's usual one, so the two may route to other experts."""
    prompts, images, texts = race.Prompts(), [], []
    for picture in pictures:
        seconds, tokens = ask(url, picture)
        reply = race.complete(url, prompts.take(tokens, 1), 1, race.GREEDY)
        images.append(seconds)
        texts.append(reply.first_at - reply.sent_at)
    return {
        "prompt": tokens,
        "first_image_ms": round(1000 * images[0]),
        "image_ms": round(1000 * median(images[1:])),
        "text_ms": round(1000 * median(texts[1:])),
    }


def time_encoder(engine: Engine) -> list[float]:
    """From here on, the list gets the seconds that each prompt spends on encoding."""
    seconds, encode = [], engine.runner.encode_images

    def timed(sequence, shared):
        began = time.perf_counter()
        yield from encode(sequence, shared)
        seconds.extend([time.perf_counter() - began] * bool(sequence.images and not sequence.computed_tokens))

    engine.runner.encode_images = timed
    return seconds


@contextmanager
def serving(engine: Engine, checkpoint: Checkpoint) -> Iterator[str]:
    options = ServerOptions(port=0, images=engine.plan.config.images)
    with options.listen() as listener, Server(engine, load_tokenizer(checkpoint), options).running(listener):
        gc.freeze()  # as `serve` does
        yield base_url(options.host, listener.getsockname()[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--vram", type=parse_size)
    parser.add_argument("--mtp", type=Path)
    parser.add_argument("--no-mmproj", action="store_true")
    parser.add_argument("--folder", help="for the encoder's 0.9 GB")
    parser.add_argument("--cases", default="512:1,8192:256", help="of text alone, as for race.py")
    parser.add_argument("--repeat", type=int, default=5)
    args = parser.parse_args()
    checkpoint = open_checkpoint(args.model)
    checkpoint = replace(checkpoint, metadata={**checkpoint.metadata, **image_keys(checkpoint.metadata, FIRST_MARKER)})
    peaks = {"peak_gpu_mib": 0, "peak_host_mib": 0}
    threading.Thread(target=race.watch_memory, args=(peaks,), daemon=True).start()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder, fresh_cache() as variables:
        os.environ |= variables
        shape = REAL_SHAPE | {"out": checkpoint.integer("embedding_length")}
        mmproj = None if args.no_mmproj else write_encoder(Path(folder, "mmproj-F16.gguf"), **shape)
        settings = Settings(vram=args.vram, mtp=args.mtp, mmproj=mmproj, no_mmproj=args.no_mmproj)
        with closing(Engine(checkpoint, settings)) as engine, serving(engine, checkpoint) as url:
            prompts = race.Prompts()
            race.measure(url, prompts, "600:8", 1, 1)
            print(
                json.dumps({"cache_mib": engine.plan.lanes[0].cache_bytes >> 20, "text_gpu_mib": race.gpu_mib()}),
                flush=True,
            )
            for case in filter(None, args.cases.split(",")):
                print(json.dumps(race.measure(url, prompts, case, 1, args.repeat)), flush=True)
            if mmproj is not None:
                seconds = time_encoder(engine)
                figures = compare(url, [screenshot(seed) for seed in range(1 + args.repeat)])
                print(json.dumps(figures | {"encoder_ms": round(1000 * median(seconds[1:]))}), flush=True)
                ask(url, screenshot(0, (2048, 2048)))
                print(
                    json.dumps({"largest_encoder_ms": round(1000 * seconds[-1]), "image_gpu_mib": race.gpu_mib()}),
                    flush=True,
                )
            print(json.dumps(peaks), flush=True)


if __name__ == "__main__":
    main()
