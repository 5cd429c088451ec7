"""The block types in Triton, one float32 value a lane. They are exact, and serve wherever float32 is asked for."""

import triton
import triton.language as tl


@triton.jit
def _byte(at: tl.tensor) -> tl.tensor:
    return tl.load(at).to(tl.int32)


@triton.jit
def _two(at: tl.tensor) -> tl.tensor:
    return _byte(at) | _byte(at + 1) << 8


@triton.jit
def _as_half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _nibble(at: tl.tensor, i: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Value i, where each RUN bytes hold RUN values in their low nibbles and the next RUN in their high ones."""
    return _byte(at + i // (2 * RUN) * RUN + i % RUN) >> i // RUN % 2 * 4 & 15


@triton.jit
def _crumb(at: tl.tensor, i: tl.tensor) -> tl.tensor:
    """Value i, where each 32 bytes hold four runs of 32 two-bit values."""
    return _byte(at + i // 128 * 32 + i % 32) >> i // 32 % 4 * 2 & 3


@triton.jit
def _bit(at: tl.tensor, i: tl.tensor) -> tl.tensor:
    return _byte(at + i // 8) >> i % 8 & 1


@triton.jit
def _even_sign(seven: tl.tensor, i: tl.tensor) -> tl.tensor:
    """Sign i % 8 of seven stored ones and an eighth that makes their count even."""
    seven &= 127
    parity = seven ^ seven >> 4
    parity ^= parity >> 2
    return 1 - 2 * ((seven | (parity ^ parity >> 1) << 7) >> i % 8 & 1)


@triton.jit
def _small_block(b: tl.tensor, i: tl.tensor, book: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    scale = _as_half(_two(b))
    if TYPE == "Q2_0":
        value = scale * ((_byte(b + 2 + i // 4) >> i % 4 * 2 & 3) - 1)
    elif TYPE == "Q4_0":
        value = scale * (_nibble(b + 2, i, 16) - 8)
    elif TYPE == "Q5_0":
        value = scale * ((_nibble(b + 6, i, 16) | _bit(b + 2, i) << 4) - 16)
    elif TYPE == "Q5_1":
        value = scale * (_nibble(b + 8, i, 16) | _bit(b + 4, i) << 4) + _as_half(_two(b + 2))
    elif TYPE == "Q8_0":
        value = scale * ((_byte(b + 2 + i) ^ 128) - 128)
    else:
        tl.static_assert(TYPE == "IQ4_NL")
        value = scale * tl.load(book + _nibble(b + 2, i, 16))
    return value


@triton.jit
def _k_block(b: tl.tensor, i: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    sub = i // 32
    if TYPE == "Q3_K":
        scale = _nibble(b + 96, i // 16, 8) | (_byte(b + 104 + i // 16 % 4) >> i // 64 * 2 & 3) << 4
        code = _crumb(b + 32, i) | (_byte(b + i % 32) >> sub & 1) << 2
        value = _as_half(_two(b + 108)) * (scale - 32) * (code - 4)
    elif TYPE == "Q6_K":
        code = _nibble(b, i, 64) | _crumb(b + 128, i) << 4
        value = _as_half(_two(b + 208)) * ((_byte(b + 192 + i // 16) ^ 128) - 128) * (code - 32)
    else:
        scale, minimum, rest = _byte(b + 4 + sub % 4), _byte(b + 8 + sub % 4), _byte(b + 12 + sub % 4)
        scale = tl.where(sub < 4, scale & 63, rest & 15 | scale >> 6 << 4)
        minimum = tl.where(sub < 4, minimum & 63, rest >> 4 | minimum >> 6 << 4)
        if TYPE == "Q4_K":
            code = _nibble(b + 16, i, 32)
        else:
            code = _nibble(b + 48, i, 32) | (_byte(b + 16 + i % 32) >> sub & 1) << 4
        value = _as_half(_two(b)) * scale * code - _as_half(_two(b + 2)) * minimum
    return value


@triton.jit
def _codebook_block(b: tl.tensor, i: tl.tensor, book: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    sub, eight, d = i // 32, i // 8, _as_half(_two(b))
    if TYPE == "IQ1_M":
        d = _as_half(_byte(b + 49) >> 4 | _byte(b + 51) & 240 | _byte(b + 53) >> 4 << 8 | _byte(b + 55) >> 4 << 12)
        high = _nibble(b + 32, eight, 1)
        level = tl.load(book + (_byte(b + eight) | (high & 7) << 8) * 8 + i % 8) + tl.where(high < 8, 0.125, -0.125)
        scale = 2 * (_two(b + 48 + i // 64 * 2) >> i // 16 % 4 * 3 & 7) + 1
    elif TYPE == "IQ2_XXS" or TYPE == "IQ3_XXS":
        if TYPE == "IQ2_XXS":
            at, d = b + 6 + 8 * sub, d * 0.125
            level = tl.load(book + _byte(b + 2 + 8 * sub + eight % 4) * 8 + i % 8)
        else:
            at, d = b + 66 + 4 * sub, d * 0.25
            level = tl.load(book + _byte(b + 2 + i // 4) * 4 + i % 4)
        rest = _two(at) | _two(at + 2) << 16
        level, scale = level * _even_sign(rest >> eight % 4 * 7, i), 2 * (rest >> 28 & 15) + 1
    elif TYPE == "IQ2_XS":
        code, d = _two(b + 2 + 2 * eight), d * 0.125
        level = tl.load(book + (code & 511) * 8 + i % 8) * _even_sign(code >> 9, i)
        scale = 2 * _nibble(b + 66, i // 16, 1) + 1
    elif TYPE == "IQ2_S":
        code, d = _byte(b + 2 + eight) | (_byte(b + 66 + sub) >> eight % 4 * 2 & 3) << 8, d * 0.125
        level = tl.load(book + code * 8 + i % 8) * (1 - 2 * _bit(b + 34, i))
        scale = 2 * _nibble(b + 74, i // 16, 1) + 1
    elif TYPE == "IQ3_S":
        code = _byte(b + 2 + i // 4) | _bit(b + 66, i // 4) << 8
        level, scale = tl.load(book + code * 4 + i % 4) * (1 - 2 * _bit(b + 74, i)), 2 * _nibble(b + 106, sub, 1) + 1
    else:
        tl.static_assert(TYPE == "IQ4_XS")
        level = tl.load(book + _nibble(b + 8, i, 16))
        scale = (_nibble(b + 4, sub, 1) | (_two(b + 2) >> 2 * sub & 3) << 4) - 32
    return d * scale * level


@triton.jit
def decode(
    matrix: tl.tensor, index: tl.tensor, book: tl.tensor, TYPE: tl.constexpr, VALUES: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """The values `index` (int32, counted through all rows, and all in range) of the bytes at `matrix`."""
    b, i = matrix + index // VALUES * SIZE, index % VALUES
    if TYPE == "F32":
        value = tl.load(matrix.to(tl.pointer_type(tl.float32)) + index)
    elif TYPE == "F16":
        value = _as_half(_two(b))
    elif TYPE == "BF16":
        value = (_two(b) << 16).to(tl.float32, bitcast=True)
    elif VALUES < 256:
        value = _small_block(b, i, book, TYPE)
    elif TYPE == "Q3_K" or TYPE == "Q4_K" or TYPE == "Q5_K" or TYPE == "Q6_K":
        value = _k_block(b, i, TYPE)
    else:
        value = _codebook_block(b, i, book, TYPE)
    return value
