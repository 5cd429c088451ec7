from dataclasses import replace

import pytest
import torch

from headrace.device.hardware import Hardware
from headrace.device.memory import Stack
from headrace.device.streams import HostBuffer
from headrace.experts.cache import ExpertCache, allocate_slot_table
from headrace.formats.blocks import BLOCK_TYPES
from headrace.kernels.dense.reference import Dense
from headrace.kernels.experts import integer
from headrace.kernels.experts.reference import Experts, admit
from headrace.kernels.operands import PLAIN, BiasedRule, BlobLayout, Gating, Packed, Routing
from tests.kernels.compare import relative_error
from tests.kernels.operands import card_ops, normal, packed, terms_of

REFERENCE = Experts(Dense())
CASES = [
    (256, 96, "IQ2_S", "IQ2_S", "Q5_1"),
    (256, 64, "IQ1_M", "Q8_0", "Q2_0"),
    (160, 32, "BF16", "BF16", "IQ4_NL"),
    *(
        pytest.param((2560, 640, gate, gate, down), marks=pytest.mark.gpu)
        for gate, down in [
            ("IQ2_S", "Q2_0"),
            ("IQ2_XXS", "IQ4_NL"),
            ("IQ1_M", "Q5_0"),
            ("Q4_K", "Q5_1"),
            ("Q5_K", "Q8_0"),
        ]
    ),
    *(
        pytest.param((1024, 512, gate, gate, down), marks=pytest.mark.gpu)
        for gate, down in [
            ("IQ2_XS", "Q6_K"),
            ("IQ3_XXS", "Q3_K"),
            ("IQ3_S", "Q4_0"),
            ("IQ4_XS", "F16"),
            ("F32", "F32"),
            ("Q2_K", "Q4_1"),
            ("IQ1_S", "Q1_0"),
            ("NVFP4", "NVFP4"),
            ("TQ1_0", "TQ2_0"),
        ]
    ),
    pytest.param((2880, 2880, "MXFP4", "MXFP4", "MXFP4"), marks=pytest.mark.gpu),
]
EVERY_TYPE = [
    (2816, 96, "IQ2_XS", "Q6_K", "Q4_0"),
    (768, 320, "IQ2_XXS", "IQ3_XXS", "Q2_0"),
    (256, 256, "IQ3_S", "Q3_K", "Q5_K"),
    (512, 32, "IQ4_XS", "Q4_K", "F16"),
    (288, 32, "F32", "Q5_0", "Q8_0"),
    (352, 96, "MXFP4", "Q4_1", "MXFP4"),
    (512, 64, "Q2_K", "IQ1_S", "NVFP4"),
    (256, 128, "TQ1_0", "TQ2_0", "Q1_0"),
]  # that the first three CASES lack


def layout_of(case):
    return BlobLayout(*case[:2], *(BLOCK_TYPES[kind] for kind in case[2:]))


def blobs_of(layout, count, gap=0):
    """[count, bytes], with NaN in every byte that is not a weight."""
    blobs = torch.full((count, layout.nbytes + gap), 0xFF, dtype=torch.uint8)
    shapes = [(layout.hidden, layout.width)] * 2 + [(layout.width, layout.hidden)]
    for part, block in enumerate((layout.gate, layout.up, layout.down)):
        data = packed(block.name, count * shapes[part][0], shapes[part][1], part).data
        blobs[:, layout.offsets[part] :][:, : layout.sizes[part]] = data.view(count, -1)
    return blobs


def table_of(blobs, layout):
    return torch.tensor([[blob.data_ptr() + offset for offset in layout.offsets] for blob in blobs])


def routing_of(experts, logits, choices):
    count = len(logits)
    routing = Routing(logits.new_empty(count, choices, dtype=torch.int32), logits.new_empty(count, choices))
    experts.route(logits, routing)
    return routing


def product(experts, x, logits, layout, table, spans, terms=PLAIN, short=()):
    groups = replace(experts.group(routing_of(experts, logits, 2), len(table)), short=short)
    out = torch.full((len(x), 2, layout.width), torch.nan, dtype=experts.row_type, device=x.device)
    for span in spans:
        experts.multiply(x.to(experts.row_type), groups, layout, table.to(x.device), span, out, terms)
    return out


@pytest.mark.parametrize("levels", [2, 40])
@pytest.mark.parametrize(("count", "choices"), [(6, 6), (512, 10), (70, 32), (2048, 3)])
def test_routing_breaks_ties_by_the_lower_index(launcher, scratch, count, choices, levels):
    logits = (normal(9, count + 1) * levels).round() / levels
    experts = card_ops(launcher, scratch, "prompt").experts
    actual = routing_of(experts, logits.to(launcher.device)[:, :count], choices)
    expected = routing_of(REFERENCE, logits[:, :count], choices)
    assert torch.equal(actual.experts.cpu(), expected.experts)
    assert relative_error(actual.weights, expected.weights) < 1e-6
    groups, expected_groups = experts.group(actual, count), REFERENCE.group(expected, count)
    assert torch.equal(groups.starts.cpu(), expected_groups.starts)
    assert sorted(groups.pairs.tolist()) == list(range(9 * choices))
    assert (expected.experts.flatten()[groups.pairs.cpu()].diff() >= 0).all()


@pytest.mark.parametrize(("path", "tokens", "limit"), [("prompt", 150, 2e-3), ("float32", 37, 2e-6)])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_product_in_place_equals_that_over_gathered_copies(launcher, scratch, path, tokens, limit, case):
    layout, device = layout_of(case), launcher.device
    x, logits = normal(tokens, layout.width), normal(tokens, 5, seed=1) + torch.tensor([0, 3, -99, 0.5, -1])
    gathered = blobs_of(layout, 5)
    expected = product(REFERENCE, x, logits, layout, table_of(gathered, layout), [range(5)])
    experts, x, logits = card_ops(launcher, scratch, path).experts, x.to(device), logits.to(device)
    gathered, scattered = gathered.to(device), blobs_of(layout, 5, gap=4096).flip(0).to(device)
    table = table_of(scattered, layout).flip(0)
    table[2] = 0  # no token chose it
    in_place = product(experts, x, logits, layout, table, [range(1), range(1, 3), range(3, 5)])
    assert relative_error(in_place, expected) < limit
    assert torch.equal(in_place, product(experts, x, logits, layout, table_of(gathered, layout), [range(5)]))
    if path == "prompt":  # so few tokens take another shape
        assert torch.equal(in_place[:35], product(experts, x[:35], logits[:35], layout, table, [range(5)]))


@pytest.mark.parametrize(
    ("case", "slots"), [*((case, 4) for case in CASES[:3]), (CASES[0], 0), (CASES[0], 1), (CASES[0], 12)]
)
def test_decode_fetches_and_evicts_as_the_reference_does(launcher, scratch, case, slots):
    check_decode(launcher, scratch, layout_of(case), slots)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES[3:], ids=str)
def test_decode_at_the_real_widths(launcher, scratch, case):
    check_decode(launcher, scratch, layout_of(case), 4)


def check_integer_bits(launcher, scratch, layout, tokens, gating=None):
    """Every token has the first two of three experts, so that a task has several."""
    blobs, device = blobs_of(layout, 3), launcher.device
    x = (normal(tokens, layout.width) * normal(tokens, layout.width, seed=1).exp()).half()
    x[:, 16:32] = 0
    experts, logits = card_ops(launcher, scratch, "decode").experts, torch.tensor([[2.0, 1, 0]] * tokens)
    on_card = blobs.to(device)
    terms, placed = (PLAIN if gating is None else terms_of(gating, layout, 3, each) for each in ("cpu", device))
    actual = product(
        experts, x.to(device), logits.to(device), layout, table_of(on_card, layout), [range(3)], placed
    ).cpu()
    parts = (layout.gate, layout.up, layout.down), (layout.hidden, layout.hidden, layout.width)
    for choice, blob in enumerate(blobs[:2]):
        matrices = [
            Packed(blob[at:][:size].view(rows, -1), block)
            for block, rows, at, size in zip(*parts, layout.offsets, layout.sizes, strict=True)
        ]
        assert torch.equal(actual[:, choice], torch.from_numpy(integer.expert(x.numpy(), *matrices, terms, choice)))
    expected = product(REFERENCE, x, logits, layout, table_of(blobs, layout), [range(3)], terms)
    assert relative_error(actual, expected) < 4e-4


@pytest.mark.parametrize("case", CASES, ids=str)
def test_in_a_short_sub_chunk_experts_with_few_tokens_have_decodes_bits(launcher, scratch, case):
    """In the first, expert 0 has 8 tokens and expert 1 has 9. Expert 5 is the CPU's, and 3 has other tokens too."""
    layout, device = layout_of(case), launcher.device
    first = torch.arange(6).repeat_interleave(torch.tensor([8, 9, 0, 1, 5, 3])).view(2, -1).T
    chosen, short = (
        torch.cat([torch.tensor([[0, 3]]), first, torch.tensor([[1, 2]] * 2)]),
        [slice(1, 14), slice(14, 16)],
    )
    x, logits = normal(16, layout.width).to(device), torch.zeros(16, 6).scatter(1, chosen, 1).to(device)
    table = table_of(blobs := blobs_of(layout, 6).to(device), layout)
    prompt, decode = (card_ops(launcher, scratch, path).experts for path in ("prompt", "decode"))
    many, expected = (product(experts, x, logits, layout, table, [range(6)]).cpu() for experts in (prompt, decode))
    assert (many != expected).any(2).all()
    expected[0], expected[1:14][first == 1] = many[0], many[1:14][first == 1]
    table[5] -= blobs[5].data_ptr()
    actual = product(prompt, x, logits, layout, table, [range(2), range(2, 6)], short=short).cpu()
    assert torch.equal(actual[chosen < 5], expected[chosen < 5]) and actual[chosen == 5].isnan().all()


@pytest.mark.parametrize("gating", [Gating.GELU, Gating.CLAMPED])
def test_scales_biases_and_other_gatings_on_every_path(launcher, scratch, gating):
    layout, device = layout_of((160, 96, "MXFP4", "MXFP4", "MXFP4")), launcher.device
    check_integer_bits(launcher, scratch, layout, 5, gating)
    x, logits, blobs = normal(9, 160), normal(9, 3, seed=1), blobs_of(layout, 3)
    expected = product(REFERENCE, x, logits, layout, table_of(blobs, layout), [range(3)], terms_of(gating, layout, 3))
    x, logits, blobs, terms = x.to(device), logits.to(device), blobs.to(device), terms_of(gating, layout, 3, device)
    for path, limit in ("prompt", 1e-3), ("float32", 2e-6):
        experts = card_ops(launcher, scratch, path).experts
        actual = product(experts, x, logits, layout, table_of(blobs, layout), [range(3)], terms)
        assert relative_error(actual, expected) < limit


def test_a_bias_moves_the_choice_of_experts_and_not_their_weights(launcher, scratch):
    logits, bias, results = normal(9, 71), normal(70, seed=1) / 4, []
    for experts, device in (REFERENCE, "cpu"), (card_ops(launcher, scratch, "decode").experts, launcher.device):
        empty = torch.empty(9, 4, device=device)
        results.append(
            experts.settled(Routing(empty.int(), empty, logits.to(device)[:, 1:], BiasedRule(bias.to(device), 1.8)))
        )
    expected, actual = results
    assert (
        torch.equal(actual.experts.cpu(), expected.experts) and relative_error(actual.weights, expected.weights) < 1e-6
    )
    assert not torch.equal(expected.experts, routing_of(REFERENCE, logits[:, 1:], 4).experts)


@pytest.mark.parametrize("case", EVERY_TYPE, ids=str)
def test_decode_has_the_bits_of_the_integer_arithmetic(launcher, scratch, case):
    check_integer_bits(launcher, scratch, layout_of(case), 5)


@pytest.mark.parametrize("tokens", [1, 11])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_bits_are_those_for_any_number_of_rows(launcher, scratch, case, tokens):
    check_integer_bits(launcher, scratch, layout_of(case), tokens)


@pytest.mark.parametrize("case", [(2304, 32, "Q4_K", "IQ3_S", "Q5_1"), (64, 608, "Q5_0", "Q5_0", "Q5_0")], ids=str)
def test_the_bits_are_those_for_rows_longer_than_the_buffers_or_staged_whole(launcher, scratch, case):
    check_integer_bits(launcher, scratch, layout_of(case), 3)


def check_decode(launcher, scratch, layout, slots):
    """Two layers of six experts share the slots."""
    device, experts = launcher.device, card_ops(launcher, scratch, "decode").experts
    home = HostBuffer.for_device(12 * layout.nbytes, Hardware().stream(device))
    blobs = home.host.view(12, -1).copy_(blobs_of(layout, 12))
    pool, table = scratch.empty(slots * layout.nbytes, dtype=torch.uint8), allocate_slot_table(scratch, 2, 6)
    cache = ExpertCache(table, [layout] * 2, range(6), pool.data_ptr(), len(pool))
    table.host_addresses.copy_(home.mapped.data_ptr() + layout.nbytes * torch.arange(12))
    model = ExpertCache(
        allocate_slot_table(Stack(torch.empty(4096, dtype=torch.uint8)), 2, 6), [layout] * 2, range(6), 0, len(pool)
    )
    for step, count in enumerate([1, 1, 2, 1, 11, 1]):
        layer, x = step % 2, normal(count, layout.width, seed=step)
        logits = normal(count, 6, seed=step) + torch.tensor([0, 0, 0, 9 * (count > 8), 0, 0])
        routing = expected_routing = routing_of(experts, logits.to(device), 2)
        if step % 3:
            routing = Routing(torch.zeros_like(routing.experts), torch.zeros_like(routing.weights), logits.to(device))
        out = torch.full((count, 2, layout.width), torch.nan, dtype=torch.float16, device=device)
        for each in (cache, model):
            each.age()
        experts.fetch_and_multiply(x.to(device).half(), routing, table, cache.layers[layer], out)
        expected = product(REFERENCE, x, logits, layout, table_of(blobs[6 * layer :][:6], layout), [range(6)])
        assert relative_error(out, expected) < 2e-3
        assert torch.equal(routing.experts, expected_routing.experts)
        assert torch.equal(routing.weights, expected_routing.weights)
        admit(model.table, model.layers[layer], routing.experts.cpu())
        assert torch.equal(table.tallies.cpu(), model.table.tallies)
        assert torch.equal(table.slots.cpu(), model.table.slots)
        torch.testing.assert_close(table.scores.cpu(), model.table.scores)


@pytest.mark.parametrize("case", [(1024, 512, "Q8_0", "Q8_0", "Q8_0"), CASES[3]], ids=str)
def test_a_step_has_the_same_bits_when_the_host_runs_its_look_ups(launcher, scratch, case):
    """As with experts left in their file. The rows are long enough for the kernels to differ in the order of sums."""
    layout, device, experts = layout_of(case), launcher.device, card_ops(launcher, scratch, "decode").experts
    blobs, table = blobs_of(layout, 4).to(device), allocate_slot_table(scratch, 1, 4)
    x, logits = normal(11, layout.width).to(device), (normal(11, 4) + torch.tensor([0, 9, -99, 0])).to(device)
    cache = ExpertCache(table, [layout], range(4), blobs.data_ptr(), blobs.nbytes)
    with cache.editing():
        cache.fill()
    out = torch.full((11, 2, layout.width), torch.nan, dtype=torch.float16, device=device)
    experts.fetch_and_multiply(x.half(), routing_of(experts, logits, 2), table, cache.layers[0], out)
    assert torch.equal(out, product(experts, x, logits, layout, table_of(blobs, layout), [range(1, 4), range(1)]))
