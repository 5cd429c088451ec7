"""`headrace plan`."""

import json
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from headrace.cli.flags import AsJson, ModelName, serving_flags, with_flags
from headrace.settings import DEFAULT_MODEL, Settings
from headrace.sizes import format_size

if TYPE_CHECKING:
    from headrace.engine.plan import Plan

PROMPT_LENGTHS = (512, 2048, 8192, 32768)
OWN_FIGURES, SUMMED_FIGURES = ("card", "cache", "host", "prefix_cache"), ("dense", "expert", "pinned", "disk")


@with_flags(settings=serving_flags)
def plan(model: ModelName = DEFAULT_MODEL, as_json: AsJson = False, *, settings: Settings) -> None:
    """Show where a model would go, and how fast it should run.

    Only its headers are read, so nothing is loaded or downloaded. The defaults are those of serve.
    """
    from headrace.api import open_model
    from headrace.engine.plan import make_plan

    made = make_plan(open_model(model, download=False), settings)
    lone = replace(settings, peer_device=None, layer_split=None, quantize=None)
    alone = make_plan(made.choices.checkpoint, lone) if made.choices.has_two_lanes else made
    figures = _memory(made) | _speeds(alone)
    print(json.dumps(figures) if as_json else "\n".join([made.summary(), *_describe(made, figures)]))


def _memory(made: "Plan") -> dict[str, Any]:
    from headrace.engine.pair_plan import PairPlan

    checkpoint = made.choices.checkpoint
    figures: dict[str, Any] = {"model": checkpoint.name, "architecture": checkpoint.architecture}
    figures["device"] = str(made.choices.device)
    if isinstance(made, PairPlan) and (peer := made.peer):
        sizes = {"budget_bytes": peer.budget_bytes, "cache_bytes": peer.cache_bytes}
        figures["peer"] = {"device": str(made.peer_device), "share": len(peer.owned) / peer.owned.stop, **sizes}
    for front in made.stages[:-1]:
        sizes = {"budget_bytes": front.card_bytes, "cache_bytes": front.cache_bytes}
        figures["peer"] = {"device": str(front.choices.device), "layers": len(front.network.layers), **sizes}
    return figures | {
        "context": made.context,
        "downloaded": checkpoint.path.exists(),
        "file_bytes": sum(tensor.nbytes for tensor in checkpoint.tensors.values()),
        **{f"{name}_bytes": getattr(made, f"{name}_bytes") for name in OWN_FIGURES},
        **{f"{name}_bytes": made.total(f"{name}_bytes") for name in SUMMED_FIGURES},
        "cached_share": made.cached_share,
    }


def _speeds(made: "Plan") -> dict[str, Any]:
    from headrace.engine.forecast import Forecast
    from headrace.engine.rates import measure_rates

    rates, speeds = measure_rates(made.choices.device), []
    if made.choices.settings.precision == "auto":
        forecast = Forecast(made, rates)
        for length in sorted({min(length, made.context) for length in PROMPT_LENGTHS}):
            prompt, decode = round(forecast.prompt_tok_s(length)), round(forecast.decode_tok_s(length), 1)
            speeds.append({"prompt": length, "prompt_tok_s": prompt, "decode_tok_s": decode})
    return {"rates": asdict(rates), "speeds": speeds}


def _describe(made: "Plan", figures: dict[str, Any]) -> list[str]:
    rates = figures["rates"]
    link = f"link {rates['link_bytes_s'] / 1e9:.1f} GB/s, " if rates["link_bytes_s"] else ""
    state = "on this machine" if figures["downloaded"] else "to download"
    lines = [
        f"  files: {format_size(figures['file_bytes'])} {state}, "
        f"of which {format_size(figures['disk_bytes'])} are read as the model runs",
        f"  measured: {link}memory {rates['memory_bytes_s'] / 1e9:.0f} GB/s, "
        f"matrix products {rates['matrix_flop_s'] / 1e12:.3g} TFLOP/s",
    ]
    if not figures["speeds"]:
        return lines
    lacking = figures["expert_bytes"] - figures["pinned_bytes"]
    slowed = made.choices.card is not None and lacking > 0
    case = "without drafts" + " or the peer" * ("peer" in figures) + " or the CPU" * (made.cpu_share is not None)
    case += ", were every expert in RAM" * slowed
    lines.append(f"Expected {case} (`headrace bench` measures it):")
    lines.append("  prompt  prompt, tok/s  decode, tok/s")
    lines += [f"{row['prompt']:8}{row['prompt_tok_s']:15}{row['decode_tok_s']:15.0f}" for row in figures["speeds"]]
    if slowed:
        lines.append(
            f"For that, free {format_size(lacking)} more of RAM, raise --ram, or choose a smaller quantization."
        )
    return lines
