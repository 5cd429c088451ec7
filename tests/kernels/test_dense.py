from dataclasses import replace

import pytest
import torch

from headrace.formats.blocks import BLOCK_TYPES
from headrace.kernels.dense.reference import Dense
from headrace.kernels.operands import Activation, Matrix, Packed
from tests.kernels.compare import relative_error
from tests.kernels.operands import SCALE_BYTES, card_ops, matrix_on, normal, packed, with_every_scale

REAL_WIDTHS = [
    (kind, width) for kind, block in BLOCK_TYPES.items() for width in (2560, 640) if not width % block.values
]


def test_q2_0_follows_its_definition():
    block = torch.tensor([[0x00, 0x40, 0b11100100, *[0b01010101] * 14, 0b00000011]], dtype=torch.uint8)  # scale 2
    expected = [-2, 0, 2, 4, *[0] * 56, 4, -2, -2, -2]
    assert Dense().expand(Packed(block, BLOCK_TYPES["Q2_0"])).tolist() == [expected]


def test_q1_0_follows_its_definition():
    block = torch.tensor([[0x00, 0x40, 0b00000101, *[0] * 14, 0b10000000]], dtype=torch.uint8)  # scale 2
    assert Dense().expand(Packed(block, BLOCK_TYPES["Q1_0"])).tolist() == [[2, -2, 2, *[-2] * 124, 2]]


@pytest.mark.parametrize("kind", SCALE_BYTES)
def test_every_scale_of_the_small_floats(launcher, scratch, kind):
    weights = with_every_scale(packed(kind, 256, 64))
    actual = card_ops(launcher, scratch, "float32").dense.expand(Packed(weights.data.to(launcher.device), weights.type))
    assert torch.equal(actual.cpu(), Dense().expand(weights))


@pytest.mark.parametrize(("kind", "std"), [("MXFP4", 1e-5), ("MXFP4", 3000), ("NVFP4", 600)])
def test_small_floats_reach_the_tensor_cores_exactly_at_any_size(launcher, scratch, kind, std):
    weights, x = Matrix((packed(kind, 21, 320, std=std),)), normal(11, 320).half()
    dense = card_ops(launcher, scratch, "decode").dense
    actual = dense.linear(x.to(launcher.device), matrix_on(launcher.device, weights))
    assert relative_error(actual, Dense().linear(x.float(), weights)) < 1e-5


@pytest.mark.parametrize(("kind", "width"), REAL_WIDTHS)
def test_triton_decoders_match_the_gguf_package(launcher, scratch, kind, width):
    weights = packed(kind, 3, width)
    actual = card_ops(launcher, scratch, "float32").dense.expand(Packed(weights.data.to(launcher.device), weights.type))
    torch.testing.assert_close(actual.cpu(), Dense().expand(weights), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(("kind", "width"), REAL_WIDTHS)
def test_cuda_decoders_match_the_gguf_package(launcher, scratch, kind, width):
    weights = packed(kind, 3, width)
    dense = card_ops(launcher, scratch, "prompt").dense
    terms = dense.bf16_parts(Packed(weights.data.to(launcher.device), weights.type))[: 1 + (kind != "BF16")]
    actual = sum(term.view(torch.bfloat16).float() for term in terms)
    torch.testing.assert_close(actual.cpu(), Dense().expand(weights), rtol=2e-5, atol=1e-8)


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_decode_products_at_awkward_sizes(launcher, scratch, kind):
    columns = {256: 768, 128: 384, 64: 320}.get(BLOCK_TYPES[kind].values, 160)
    weights, x = Matrix((packed(kind, 21, columns),)), normal(11, columns)
    actual = card_ops(launcher, scratch, "decode").dense.linear(
        x.to(launcher.device), matrix_on(launcher.device, weights)
    )
    assert relative_error(actual, Dense().linear(x, weights)) < 2e-3


@pytest.mark.parametrize("path", ["prompt", "decode"])
@pytest.mark.parametrize("kinds", [("IQ3_S", "IQ3_S"), ("Q8_0", "IQ2_XS"), ("Q8_0", "Q8_0"), ("BF16", "Q8_0")])
def test_stacked_and_gated_products_of_long_rows(launcher, scratch, path, kinds):
    parts = [packed(kind, 32, 7424, seed) for seed, kind in enumerate(kinds)]
    if kinds[0] == kinds[1]:
        parts = [Packed(torch.cat([part.data for part in parts]), parts[0].type)]
    weights, x, dense = Matrix(tuple(parts)), normal(3, 7424), card_ops(launcher, scratch, path).dense
    for name in ("linear", "gated"):
        actual = getattr(dense, name)(x.to(launcher.device), matrix_on(launcher.device, weights))
        assert relative_error(actual, getattr(Dense(), name)(x, weights)) < 2e-3


@pytest.mark.parametrize("kind", ["BF16", "F32", "Q8_0"])
@pytest.mark.parametrize(
    ("path", "split", "low", "high"),
    [("prompt", "all", 0, 5e-5), ("prompt", "off", 1e-3, 3e-3), ("decode", "all", 0, 1e-6)],
)
def test_precise_projections_against_float64(launcher, scratch, kind, path, split, low, high):
    weights, x = Matrix((packed(kind, 130, 2560), packed("F32", 1, 2560, seed=1))), normal(13, 2560)
    expected = x.double() @ torch.cat([Dense().expand(part) for part in weights.parts]).double().T
    dense = card_ops(launcher, scratch, path, split).dense
    assert (
        low
        <= relative_error(dense.precise(x.to(launcher.device), matrix_on(launcher.device, weights)), expected)
        < high
    )


@pytest.mark.parametrize(("kind", "rows"), [("BF16", 5), ("F32", 470), ("BF16", 513), ("Q8_0", 1333)])
@pytest.mark.parametrize(("arch", "short_rows"), [(86, 0), (90, 0), (90, 131)])
def test_precise_projections_in_wide_tiles(launcher, scratch, kind, rows, arch, short_rows, monkeypatch):
    monkeypatch.setattr("headrace.kernels.dense.gpu.SHORT_ROWS", short_rows)
    if launcher.device.type == "cpu":
        monkeypatch.setattr(launcher, "card", replace(launcher.card, arch=arch))
    weights, x = Matrix((packed(kind, rows, 96),)), normal(131, 96)
    dense = card_ops(launcher, scratch, "prompt").dense
    actual = dense.precise(x.to(launcher.device), matrix_on(launcher.device, weights))
    assert relative_error(actual, Dense().linear(x, weights)) < 5e-5


def test_a_split_keeps_nan(launcher, scratch):
    x, weights = normal(2, 96), matrix_on(launcher.device, Matrix((packed("BF16", 3, 96),)))
    x.view(torch.int32)[1, 5] = 0x7FFFFFFF  # a card's own NaN, which rounding by integers would carry into the sign
    actual = card_ops(launcher, scratch, "prompt").dense.precise(x.to(launcher.device), weights)
    assert actual.isnan().tolist() == [[False] * 3, [True] * 3]


def test_projections_of_several_types_share_a_launch(launcher, scratch):
    weights = Matrix((packed("IQ3_S", 21, 768), packed("Q8_0", 50, 768)))
    precise = Matrix((packed("BF16", 7, 768), packed("F32", 1, 768)))
    dense, x = card_ops(launcher, scratch, "decode").dense, normal(11, 768)

    def run(rows):
        on_card = [matrix_on(launcher.device, each) for each in (weights, precise)]
        return dense.projections(Activation(rows := rows.to(launcher.device), rows.half()), *on_card)

    for actual, alone, matrix, limit in zip(run(x), run(x[9:10]), (weights, precise), (2e-3, 1e-6), strict=True):
        assert relative_error(actual, Dense().linear(x, matrix)) < limit and torch.equal(actual[9], alone[0])


def test_a_decode_row_does_not_depend_on_its_neighbours(launcher, scratch):
    dense, x = card_ops(launcher, scratch, "decode").dense, normal(11, 768).to(launcher.device)
    weights = matrix_on(launcher.device, Matrix((packed("IQ4_XS", 21, 768),)))
    for product in (dense.linear, dense.precise):
        assert torch.equal(product(x, weights)[9], product(x[9:10], weights)[0])


@pytest.mark.parametrize("path", ["prompt", "decode"])
def test_inputs_past_float16_saturate(launcher, scratch, path):
    weights, x = Matrix((packed("Q8_0", 21, 160),)), normal(2, 160) * 1e5
    actual = card_ops(launcher, scratch, path).dense.linear(x.to(launcher.device), matrix_on(launcher.device, weights))
    assert relative_error(actual, Dense().linear(x.clamp(-65504, 65504), weights)) < 2e-3


@pytest.mark.parametrize(("kind", "width"), [("IQ4_NL", 160), ("Q2_0", 128), ("F16", 64), ("MXFP4", 96)])
def test_embedding_rows(launcher, scratch, kind, width):
    table, ids = packed(kind, 9, width), torch.tensor([8, 0, 3, 8], dtype=torch.int32)
    dense = card_ops(launcher, scratch, "decode").dense
    actual = dense.embed(Packed(table.data.to(launcher.device), table.type), ids.to(launcher.device))
    assert relative_error(actual, Dense().expand(table)[ids]) < 1e-7
