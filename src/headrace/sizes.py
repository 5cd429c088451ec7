"""Byte counts as people type and read them. G, GB and GiB all mean 2^30, as they do on a card's box."""

import re
from decimal import Decimal

from headrace.errors import HeadraceError

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
# A comma is a decimal point, unless three digits follow it: 1,024 could be either.
_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]*|,[0-9]{1,2})?|\.[0-9]+)\s*(b|[kmgt]i?b?)?", re.IGNORECASE | re.ASCII)


def cdiv(count: int, size: int) -> int:
    """The quotient, rounded up. Triton's own takes microseconds, which add up in a short pass."""
    return -(-count // size)


def parse_size(text: str) -> int:
    if not (match := _SIZE.fullmatch(" ".join(text.split()))):
        raise HeadraceError(f"{text!r} is not a size: write it like 12GiB, 11.5G or 512MiB")
    number, unit = Decimal(match[1].replace(",", ".")), match[2]
    if unit is None and (0 < number < 1024 or number % 1):  # hardly meant as bytes
        raise HeadraceError(f"{text!r} needs a unit: write {number}GiB, {number}MiB or {number}B")
    return int(number * 1024 ** "bkmgt".index((unit or "b")[0].lower()))


def format_size(nbytes: float) -> str:
    power = next((power for power in range(len(_UNITS)) if abs(nbytes) < 1023.95 * 1024**power), len(_UNITS) - 1)
    return f"{nbytes / 1024**power:.{1 if power else 0}f} {_UNITS[power]}"
