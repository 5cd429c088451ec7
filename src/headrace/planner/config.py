"""Fills in the settings' defaults, for one model on one machine."""

import torch

from headrace.device.hardware import Hardware
from headrace.errors import HeadraceError, ModelFileError
from headrace.formats import mmproj
from headrace.formats.checkpoint import Checkpoint
from headrace.formats.companions import encoder_headers, mtp_headers
from headrace.formats.open import open_checkpoint
from headrace.formats.quantize import quantized
from headrace.images import ImageSizing, NoImages
from headrace.kernels.ops import Roundings
from headrace.layers.rope import longest_context, stretched
from headrace.models import check_architecture, has_mtp
from headrace.models.network import is_dense
from headrace.runner.plan import EngineConfig
from headrace.settings import Default, Settings
from headrace.sizes import cdiv

DEFAULT_CONTEXT = 65536
OLDEST_ARCH = 75
# Each is the rows of a sub-chunk and the most tokens of a pass. No budget moves the grid of sub-chunks, or so the bits.
KERNEL_SIZES, FLOAT32_SIZES, CPU_SIZES = (4096, 32768), (256, 2048), (512, 512)


def context_of(checkpoint: Checkpoint, settings: Settings) -> int:
    check_architecture(checkpoint)
    if not (trained := longest_context(stretched(checkpoint, settings.rope_scale))):
        raise ModelFileError(f"{checkpoint.path} gives the model a context of 0 tokens")
    if isinstance(settings.context, Default):
        return min(trained, int(settings.context))
    if settings.context is not None and settings.context > trained:
        limit = f"--rope-scale {settings.rope_scale:g} gives" if settings.rope_scale else "the model was trained for"
        raise HeadraceError(
            f"--context is {settings.context}, but {limit} at most {trained} tokens: lower it, or raise --rope-scale"
        )
    return settings.context or min(trained, DEFAULT_CONTEXT)


def primary_device(settings: Settings, hardware: Hardware) -> torch.device:
    """`auto` is the card with the most free memory, of those that can run the kernels and are not named as peers."""
    if settings.device != "auto":
        return device_named(settings.device, "--device", hardware)
    if not (cards := hardware.cards()):
        return torch.device("cpu")
    peers = [device_named(name, "--peer-device", hardware) for name in settings.peer_devices]
    best = max(
        cards,
        key=lambda card: (_arch(card, hardware) >= OLDEST_ARCH, card not in peers, hardware.idle_bytes(card) or 0),
    )
    return device_named(str(best), "--device", hardware)


def device_named(name: str, flag: str, hardware: Hardware) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    index, cards = int(name.partition(":")[2] or 0), hardware.cards()
    if index >= len(cards):
        found = f"{len(cards)} NVIDIA card{'s' * (len(cards) != 1)}" if cards else "no NVIDIA card"
        raise HeadraceError(f"{flag} is {name}, but PyTorch finds {found}: run `headrace doctor`, or use the CPU")
    if (arch := _arch(cards[index], hardware)) < OLDEST_ARCH:
        raise HeadraceError(f"cuda:{index} is an sm_{arch} card, and headrace needs sm_{OLDEST_ARCH}: use {flag} cpu")
    return cards[index]


def _arch(device: torch.device, hardware: Hardware) -> int:
    card = hardware.card(device)
    return card.arch if card else 0


def configure(checkpoint: Checkpoint, mtp: Checkpoint | None, settings: Settings, has_card: bool) -> EngineConfig:
    context, exact = context_of(checkpoint, settings), settings.precision == "float32"
    sub_chunk, longest = CPU_SIZES if not has_card else FLOAT32_SIZES if exact else KERNEL_SIZES
    dense = is_dense(checkpoint)
    longest = settings.chunk or (sub_chunk if dense else longest)  # only experts gain from a longer pass
    sub_chunk = min(sub_chunk, longest)
    split = settings.split_activations or ("all" if has_card and not exact else None)
    asked = settings.expert_cache, settings.ring, settings.peer_device, settings.layer_split
    checkpoint = stretched(checkpoint, settings.rope_scale)
    return EngineConfig(
        checkpoint=quantized(checkpoint, settings.quantize) if settings.quantize else checkpoint,
        mtp=mtp and stretched(mtp, settings.rope_scale),
        settings=settings,
        context=context,
        sub_chunk=sub_chunk,
        longest_pass=min(longest // sub_chunk, cdiv(context, sub_chunk)) * sub_chunk,
        cache_type=settings.kv or ("fp32" if exact else "fp16"),
        roundings=Roundings.named(split) if split else Roundings(),
        caches_experts=not dense and (has_card or any(value is not None for value in asked)),
    )


def mtp_of(checkpoint: Checkpoint, settings: Settings) -> Checkpoint | None:
    if settings.mtp is not None and not has_mtp(checkpoint):
        raise HeadraceError(f"headrace runs no MTP head for {checkpoint.architecture} models: leave out --mtp")
    if not settings.spec or not has_mtp(checkpoint):
        return None
    if settings.mtp is not None:
        return open_checkpoint(settings.mtp)
    inside = any(name.endswith(".nextn.eh_proj.weight") for name in checkpoint.tensors)
    return checkpoint if inside else mtp_headers(checkpoint)


def vision_of(checkpoint: Checkpoint, settings: Settings) -> mmproj.EncoderFile | NoImages:
    """A file that is named must fit the model. One that is only found beside it may not stop it."""
    if checkpoint.architecture not in mmproj.ARCHITECTURES:
        reason = f"headrace runs no image encoder for {checkpoint.architecture} models"
        if settings.mmproj is not None:
            raise HeadraceError(f"{reason}: leave out --mmproj")
        return NoImages(reason)
    if settings.no_mmproj:
        return NoImages("--no-mmproj is set")
    if settings.mmproj is not None:
        return mmproj.read_encoder(open_checkpoint(settings.mmproj), checkpoint, settings.image_tokens)
    try:
        file = encoder_headers(checkpoint)
    except ModelFileError as error:
        return NoImages(str(error))
    if file is None:
        return NoImages("no mmproj-*.gguf lies beside the model: put its encoder there, or give --mmproj FILE")
    return mmproj.read_encoder(file, checkpoint, settings.image_tokens)


def images_of(checkpoint: Checkpoint, settings: Settings) -> ImageSizing | NoImages:
    vision = vision_of(checkpoint, settings)
    return vision if isinstance(vision, NoImages) else vision.sizing
