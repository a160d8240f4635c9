"""Inputs of kinds that have broken other libraries. Sizes are scaled down on the CPU."""

import pytest
import torch
from support import BF16, F32, FP8, MXFP4, assert_close, auto, bits, main_formats, rope_inputs

import mixmul
from mixmul import QTensor
from mixmul.formats import PAIRS
from mixmul.testing import exact, memory
from mixmul.testing.trial import card
from mixmul.triton.cards import posed

MOST_STAGES = 12
# Ones do not quantise exactly where the scale is a float, 1/448: a few float32 roundings remain.
ROUNDINGS = 1e-6


@main_formats
@pytest.mark.parametrize("k_blocks", range(1, MOST_STAGES + 3))
def test_no_race_at_any_depth_of_the_pipeline(rig, format, k_blocks):
    """With MXFP4 this also catches a register operand that is reused before its MMA has read it."""
    trial = rig.trial("gemm", (format, auto(format)), *rig.size((4096, 7168), (9, 40)), 128 * k_blocks)
    configs = [config for config in rig.configs(trial.problem) if k_blocks <= getattr(config, "stages", k_blocks) + 2]
    rig.verify(trial, configs, launches=rig.size(10, 1))
    rig.verify(trial.at(16), launches=rig.size(2, 1))


@main_formats
@pytest.mark.parametrize(
    ("op", "m", "n", "k", "groups"),
    [
        ("gemm", 32768, 7168, 1792, 1),
        ("gemm", 3456, 7168, 4224, 1),
        ("bmm", 2048, 1024, 256, 16),
        ("grouped_gemm", 8192, 4096, 384, 32),
        ("gate_up", 16384, 2048, 384, 32),
        ("down", 16384, 4096, 256, 32),
    ],
)
def test_no_race_over_many_waves(rig, format, op, m, n, k, groups):
    m, n, groups = rig.size((m, n, groups), (16, 64, min(groups, 3)))
    rig.verify(rig.trial(op, (format, auto(format)), m, n, k, groups), launches=rig.size(10, 1))


@main_formats
@pytest.mark.parametrize("used", [range(3), range(3, 6), range(2, 4)], ids=str)
def test_down_reads_no_row_before_gate_up_has_stored_it(rig, format, used):
    """It may start on the first half of the experts while gate_up still runs. Here either half can be empty."""
    layer, tokens = rig.maker.layer(format, auto(format), 6, rig.size(2080, 160), 640)
    experts = mixmul.Experts(*layer[:4], activation=layer.activation)
    for count in rig.size((40, 1500), (5,)):
        x, (ids, weights) = tokens(count), rig.routing(count, 2, len(used))
        ids += used.start
        rig.layer(experts, x, ids, weights, exact.layer_result(layer, x, ids, weights)[0])


@pytest.mark.parametrize("k_blocks", [1, 2, 3, 5, 27])
@pytest.mark.parametrize("format", ["fp8_row", "int8_row", FP8, "fp8_128x128_e8m0"])
def test_no_race_when_results_leave_during_the_next_tile(rig, format, k_blocks):
    """With fewer K blocks than a result has pieces, and with more. The last tiles of rows and columns are half idle."""
    m, n = rig.size((4000, 3112), (9, 40))
    trial = rig.trial("gemm", (format, auto(format)), m, n, 128 * k_blocks, fast=format == "fp8_row")
    rig.verify(trial, trial.configs() if rig.name == "hopper" else None, (BF16,), launches=rig.size(20, 1))


@pytest.mark.parametrize("op", ["gemm", "bmm", "grouped_gemm"])
@pytest.mark.parametrize("format", ["fp8_row", FP8])
def test_short_accumulator(rig, op, format):
    real = card(rig.device)
    if format == "fp8_row" and (real.target, posed(real).target) == ("sm_90", "sm_100"):
        pytest.skip("Blackwell's plan leaves the sum to its instruction, and Hopper's stands in with fewer bits")
    rows = torch.ones(64, 4096)
    rows[:, 0], rows[:, 1:128] = 256, 0
    x = rig.stored(rows[:, None] if op == "bmm" else rows, auto(format))
    w = rig.stored(rows if op == "gemm" else rows[None], format)
    rig.gemm(op, x, w, 69504, *[rig.tensor([64])] * (op == "grouped_gemm"))


def assert_all(out, value):
    """With no temporary of out's size."""
    assert_close(out.amin(-1), value)
    assert_close(out.amax(-1), value)


def test_row_offset_past_2_31(rig, huge):
    m, n = rig.size((65537, 32768), (257, 256))
    x, w = rig.ones((m, 128), auto(FP8)), mixmul.preshuffle(rig.ones((n, 128), FP8))
    out = torch.empty(m, n, dtype=BF16, device=rig.device)
    rig.on_configs("gemm", w, x.format, m, lambda: assert_all(mixmul.gemm(x, w, out=out.fill_(torch.nan)), 128))


def test_input_offset_past_2_31(rig, huge):
    m, k = rig.size((65537, 32768), (17, 256))
    x = torch.full((m, k), 7, dtype=BF16, device=rig.device)
    x[-1] = 14
    want = rig.tensor([7.0 * k] * (m - 1) + [14.0 * k])
    assert_all(mixmul.gemm(x, rig.ones((64, k), FP8), out_dtype=F32), want)


def test_strides_past_2_31(rig, huge):
    """The CPU can afford this one, because pages that are never touched cost nothing."""
    stride = (1 << 30) + 1024
    room = torch.empty(2 * stride + 1024, dtype=BF16, device=rig.device)
    x, out = (room.as_strided((3, 128), (stride, 1), start) for start in (0, 512))
    x[:] = rig.tensor([[7], [14], [28]])
    w, want = rig.ones((128, 128), FP8), rig.tensor([[7], [14], [28]]) * 128
    assert_close(mixmul.gemm(x, w), want)
    assert_close(mixmul.gemm(x.contiguous(), w, out=out.fill_(torch.nan)), want)


@main_formats
def test_expert_offset_past_2_31(rig, huge, format):
    experts, size = rig.size((129 if format == FP8 else 257, 4096), (5, 128))
    w = rig.ones((experts, size, size), format)
    bits(w.data)[:-1] = 0
    counts = rig.tensor([0] * (experts - 1) + [1])
    rig.gemm("grouped_gemm", rig.ones((1, size), auto(format)), w, size, counts)


@pytest.mark.parametrize(("experts", "pairs", "hidden", "inner"), [(160, 1024, 4096, 4096), (16, 320000, 7168, 128)])
def test_layer_offsets_past_2_31(rig, huge, experts, pairs, hidden, inner):
    """First in both weights, then in the rows of the (token, expert) pairs."""
    experts, pairs, hidden, inner = rig.size((experts, pairs, hidden, inner), (11, 16, 64, 32))
    trial = rig.trial("down", (FP8, auto(FP8)), pairs, hidden, inner, experts, top_k=8)
    rig.verify(trial, trial.configs()[:1], (BF16,), launches=1)


def test_groups_past_65535(rig, huge):
    groups = rig.size(65536, 300)
    rig.gemm("bmm", rig.ones((1, groups, 128), auto(FP8)), rig.ones((groups, 16, 128), FP8), 128)


def test_tokens_past_65535(rig):
    tokens = rig.size(70001, 301)
    best = torch.arange(tokens, device=rig.device) % 4
    ids, weights = mixmul.route(torch.nn.functional.one_hot(best, 4).float(), 1)
    x = torch.ones(tokens, 160, device=rig.device)
    assert_close(rig.toy_layer(FP8, 4)(x, ids, weights), best[:, None] + 1, ROUNDINGS)


# One size of group stands for all that have 16-bit scales.
ZERO_BLOCK_FORMATS = [name for name in PAIRS if "1x32" in name or not mixmul.FORMATS[name].half]


@pytest.mark.parametrize(("format", "input_format"), [*((f, auto(f)) for f in ZERO_BLOCK_FORMATS), (MXFP4, MXFP4)])
def test_zero_blocks(rig, format, input_format):
    rows = rig.tensor([[0.0] * 256, [0.0] * 128 + [1.0] * 128, [1.0] * 256], BF16)
    # The first 128 rows are a zero block of 128 × 128 as well.
    unit = 7 if mixmul.FORMATS[format].half else 1  # 16 bits do not hold a seventh
    w = mixmul.quantize(unit * torch.cat([rows[:1].expand(127, -1), rows]), format)
    for q in (w, mixmul.quantize(rows, input_format or format)):
        assert (q.scale < 255).all() if q.spec.e8m0 else ((q.scale.float() > 0) & q.scale.float().isfinite()).all()
    want = unit * rig.tensor([[0] * 130, [0] * 128 + [128, 128], [0] * 128 + [128, 256]])
    rig.gemm("gemm", rows, w, want, rtol=ROUNDINGS, input_format=input_format)


@pytest.mark.parametrize("format", [FP8, MXFP4, "fp8_row", "int8_row", "mxfp8"])
def test_zero_blocks_between_the_two_gemms(rig, format):
    rig.need(format, auto(format))
    gate_up = rig.bands([32, 1], 256, 128)
    gate_up[1, :128] = 0
    down = rig.ones((1, 128, 256), format, 1 / 32)
    experts = mixmul.Experts(rig.stored(gate_up.view(1, 512, 128), format), down)
    x = rig.tensor([[0.0] * 128, [1.0] * 128], BF16)
    rig.layer(experts, x, rig.tensor([[0], [0]]), rig.tensor([[1.0], [1.0]]), [[0], [128]], rtol=ROUNDINGS)


@pytest.mark.parametrize("input_format", [auto(MXFP4), None])
@pytest.mark.parametrize("k", [32, 96, 2880])
def test_no_scale_is_read_past_k(rig, k, input_format):
    w = rig.ones((72, k), MXFP4)
    spaced = memory.Guarded(w.scale.shape, torch.uint8, rig.device, (k // 32 + 6, 1)).tensor.copy_(w.scale)
    x = rig.ones((5, k), input_format) if input_format else torch.ones(5, k, dtype=BF16, device=rig.device)
    for weight in (w, QTensor(w.data, spaced, MXFP4)):
        rig.gemm("gemm", x, weight, k, input_format=input_format)


@pytest.mark.parametrize("op", ["gemm", "bmm", "grouped_gemm"])
@pytest.mark.parametrize(("small", "large"), [(-20, 0), (-100, 100)])
def test_wide_range_of_scales(rig, op, small, large):
    """Blocks 1 and 6 have the small scale, in a few rows; x is zero under every other block."""
    m, n, k = 19, 520, 384
    x = torch.zeros(m, k // 32, 32)
    x[:, [1, 6]] = 1
    scale = torch.ones(n, k // 32)
    wide = [3, 70, 519]
    scale[wide] = 2.0**large
    scale[wide, 1], scale[wide, 6] = 2.0**small, 2.0 ** (small + 1)
    x = rig.stored(x.view(m, 1, k) if op == "bmm" else x.view(m, k), auto(MXFP4))
    w = rig.stored(torch.full((n, k) if op == "gemm" else (1, n, k), 1.5), MXFP4, scale)
    rig.gemm(op, x, w, 48 * (scale[:, 1] + scale[:, 6]), *[rig.tensor([m])] * (op == "grouped_gemm"))


def test_one_large_mxfp4_scale_anywhere_in_a_tile(rig):
    """The first 256 rows have only scales under 2. Each later 256 have one more, where one of the tokens meets it."""
    k, columns = 4384, [0, 2100, 4096, 4383]
    scale = (2.0 ** -(torch.arange(256 * 5) % 126))[:, None].repeat(1, k // 32)
    for row, column, large in zip([256, 577, 900, 1279], columns, [2, 4, 8, 2.0**100], strict=True):
        scale[row, column // 32] = large
    w = mixmul.preshuffle(rig.stored(torch.full((len(scale), k), -1.5), MXFP4, scale), input_format=None)
    x = rig.tensor(torch.arange(k) == torch.tensor(columns)[:, None], BF16)
    assert_close(mixmul.gemm(x, w, input_format=None, out_dtype=F32), -1.5 * scale[:, [c // 32 for c in columns]].T)


def test_wide_range_of_scales_in_a_layer(rig):
    layer, tokens = rig.maker.layer(MXFP4, auto(MXFP4), 4, 288, 160)
    x, (ids, weights) = tokens(21), rig.routing(21, 2, 4)
    x[:, 32:64], layer.gate_up_bias[:, 32:64] = 0, -1000  # so the second block of both GEMMs meets only zeros
    for w in (layer.gate_up, layer.down):
        w.scale[1:3, 5::37, 1] += 20
    want, _ = exact.layer_result(layer, x, ids, weights)
    rig.layer(mixmul.Experts(*layer[:4], activation=layer.activation), x, ids, weights, want)


def test_zero_mxfp4_blocks_with_extreme_scales(rig):
    elements, scale = torch.ones(136, 8, 32), torch.ones(136, 8)
    elements[:, 1::2], scale[:, 1], scale[:, 3], scale[::2, 5] = 0, 2.0**-127, 2.0**-126, 2.0**100
    rig.gemm("gemm", rig.ones((5, 256), auto(MXFP4)), rig.stored(elements.flatten(1), MXFP4, scale), 128)


@main_formats
def test_nan_spoils_its_own_row_or_column_only(rig, format):
    x, w = torch.full((5, 256), 7, dtype=BF16, device=rig.device), rig.ones((384, 256), format)
    x[1, 200], x[3, 0] = torch.nan, torch.inf
    w.scale[1, 1] = 255 if w.spec.e8m0 else torch.nan
    want = mixmul.reference.gemm(x, w)
    assert 0 < want.isnan().sum() < want.numel()
    for weight in (w, mixmul.preshuffle(w)):
        assert_close(mixmul.gemm(x, weight, out_dtype=F32).nan_to_num(-1), want.nan_to_num(-1))


@main_formats
@pytest.mark.parametrize("m", [1, 16])
def test_split_k_keeps_each_block_with_its_scale(rig, format, m):
    """The splits of K are config values, so forcing every config tries every legal split."""
    powers = rig.tensor([1.0, 2, 4, 8, 16])
    x, w = rig.ones((m, 640), auto(format)), rig.ones((128, 640), format)
    scaled = rig.ones((128, 640), format, powers.repeat_interleave(128 // w.spec.block_k))
    rig.gemm("gemm", x, scaled, 3968)
    rig.gemm("gemm", rig.ones((m, 640), auto(format), powers), w, 3968)


@pytest.mark.parametrize("m", [3, 200])
def test_partial_last_block_of_rows(rig, m):
    w = rig.ones((576, 128), FP8, [[1], [2], [3], [4], [5]])
    rig.gemm("gemm", rig.ones((m, 128), auto(FP8)), w, 128 * (torch.arange(576) // 128 + 1), dtypes=(F32, BF16))


@main_formats
@pytest.mark.parametrize("quantized", [False, True])
def test_nothing_to_do(rig, format, quantized):
    def x(*shape):
        values = torch.ones(shape, dtype=BF16, device=rig.device)
        return mixmul.quantize(values, auto(format)) if quantized else values

    def w(*shape):
        return mixmul.preshuffle(mixmul.quantize(torch.ones(shape, device=rig.device), format))

    assert mixmul.gemm(x(0, 128), w(64, 128)).shape == (0, 64)
    assert mixmul.gemm(x(3, 128), w(0, 128)).shape == (3, 0)
    assert mixmul.bmm(x(3, 0, 128), w(0, 64, 128)).shape == (3, 0, 64)
    assert mixmul.bmm(x(0, 2, 128), w(2, 64, 128)).shape == (0, 2, 64)
    assert mixmul.grouped_gemm(x(0, 128), w(2, 64, 128), rig.tensor([0, 0])).shape == (0, 64)
    ids, weights = mixmul.route(torch.ones(0, 4, device=rig.device), 2)
    assert rig.toy_layer(format, 4)(x(0, 160), ids, weights).shape == (0, 160)

    bias, zeros = torch.arange(64.0, device=rig.device), torch.zeros(3, 2, 64, device=rig.device)
    rig.poisoned(lambda out: mixmul.gemm(x(3, 0), w(64, 0), out=out), zeros[:, 0])
    rig.poisoned(lambda out: mixmul.gemm(x(3, 0), w(64, 0), bias, out=out), zeros[:, 0] + bias)
    rig.poisoned(lambda out: mixmul.bmm(x(3, 2, 0), w(2, 64, 0), out=out), zeros)
    rig.poisoned(lambda out: mixmul.grouped_gemm(x(3, 0), w(2, 64, 0), rig.tensor([1, 2]), out=out), zeros[:, 0])


@main_formats
def test_empty_experts(rig, format):
    x, w, counts = rig.ones((130, 160), auto(format)), rig.toy_weights(format, 6, 160, 160), [0, 1, 0, 0, 129, 0]
    exact.poison_experts(w, rig.tensor(counts) == 0)
    rig.gemm("grouped_gemm", x, w, [[2]] + [[5]] * 129, rig.tensor(counts, torch.int32))
    rig.gemm("grouped_gemm", x, w, torch.empty(0, 1), rig.tensor([0] * 6))


@main_formats
def test_counts_that_are_negative_or_too_large(rig, format):
    x, w = rig.ones((20, 160), auto(format)), rig.toy_weights(format, 4, 160, 160)
    for counts in (rig.tensor([3, -5, 1 << 40, 7]), rig.tensor([3, -5, 2**31 - 1, 2**31 - 1], torch.int32)):
        rig.gemm("grouped_gemm", x, w, [[1]] * 3 + [[3]] * 17, counts)


@main_formats
@pytest.mark.parametrize("skipped", [-1, 4, -(2**31), (1 << 32) + 1])
def test_skipped_slots(rig, format, skipped):
    x = rig.tensor([[1.0] * 160, [torch.nan] * 160], BF16)
    ids = rig.tensor([[0, skipped], [skipped, skipped]], torch.int32 if skipped < 2**31 else torch.int64)
    weights = rig.tensor([[0.5, torch.nan], [1, 1]])
    rig.layer(rig.toy_layer(format, 4), x, ids, weights, [[0.5], [0]], rtol=ROUNDINGS)


@main_formats
@pytest.mark.parametrize("guess", [16, 8192])
def test_no_tile_spills_into_a_neighbour(rig, format, guess):
    """The widest tiles are those that are legal for many rows."""
    x, w = rig.ones((16, 160), auto(format)), mixmul.preshuffle(rig.toy_weights(format, 2, 160, 160))
    counts, want = rig.tensor([8, 8]), rig.tensor([[1.0] * 160] * 8 + [[2.0] * 160] * 8)

    def check():
        for dtype in (F32, BF16):
            rig.poisoned(lambda out: mixmul.grouped_gemm(x, w, counts, out=out, expected_rows=guess), want, dtype)

    rig.on_configs("grouped_gemm", w, x.format, guess, check)


@main_formats
@pytest.mark.parametrize("order", [(1, 0, 2), (2, 1, 0)])
def test_strided_out(rig, format, order):
    """Views of [G, M, N] and of [N, G, M] storage."""
    m, groups, n, k = 37, 3, 136, 256
    x, w = rig.maker.tokens(m * groups, k, auto(format)).view(m, groups, k), rig.maker.weights(format, groups, n, k)
    want = torch.einsum("mgk,gnk->mgn", x.float(), w.dequantize()).permute(order)
    w = mixmul.preshuffle(w)

    def check():
        for dtype in (F32, BF16):
            rig.poisoned(lambda out: mixmul.bmm(x, w, out=out.permute(order)), want, dtype)

    rig.on_configs("bmm", w, auto(format), m, check)


@main_formats
@pytest.mark.parametrize("tokens", [1, 700])
def test_no_fast_path_ignores_the_limit(rig, format, tokens):
    tokens = rig.size(tokens, min(tokens, 5))
    gate_up, down = rig.stored(rig.bands([20, 20], 256, 128), format), rig.stored(rig.bands([1, 1], 128, 128), format)
    experts = mixmul.Experts(gate_up, down, activation=mixmul.SwiGLU(limit=10))
    x, (ids, weights) = rig.ones((tokens, 128), auto(format)), rig.routing(tokens, 1, 2)
    rig.layer(experts, x, ids, weights, 100 * weights, rtol=2**-4)  # half a step of FP8


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(
    ("format", "values", "want"),
    [
        (MXFP4, [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], [6, 0, 1, 1, 2, 2, 4, 4]),
        ("int8_row", [127, 0.6, -0.6, 1.5, 2.5], [127, 1, -1, 2, 2]),
        ("int4_1x32", [7, 0.5, -0.6, 1.5, 2.5, -6.5], [7, 0, -1, 2, 2, -6]),
        ("fp8_1x128", [448, 17, 19, -100, 2**-10, 3 * 2**-10], [448, 16, 20, -96, 0, 2**-8]),
    ],
)
def test_rounding_to_nearest_even(rig, format, values, want, dtype):
    x = rig.tensor([values + [0] * (32 - len(values))], dtype)
    assert_close(mixmul.quantize(x, format).dequantize()[0, : len(want)], rig.tensor(want))


@pytest.mark.parametrize("tokens", [1, 5, 131])
def test_bmm_reads_the_scales_as_inverse_rope_writes_them(rig, tokens):
    _, positions, cos, sin = rope_inputs(rig, tokens, 4, 512, 64)
    o = rig.maker.tokens(tokens * 4, 512, "fp8_1x128_e8m0").view(tokens, 4, 512)
    w = rig.maker.weights(FP8 + "_e8m0", 2, 136, 1024)
    arguments = o, positions, cos.round(), sin.round(), 2
    memory.poison_free_memory(rig.device)
    got = mixmul.bmm(mixmul.inverse_rope_quantize(*arguments), mixmul.preshuffle(w), out_dtype=F32)
    assert_close(got, mixmul.reference.bmm(mixmul.reference.inverse_rope_quantize(*arguments), w))


def test_wrong_device(rig):
    other = torch.device("cpu" if rig.gpu else "meta")
    x, w, many = rig.randn(2, 160), rig.ones((8, 160), FP8), rig.ones((2, 8, 160), FP8)
    experts, (ids, weights) = rig.toy_layer(FP8, 4), rig.routing(2, 2, 4)
    calls = [
        lambda: mixmul.gemm(x.to(other), w),
        lambda: mixmul.gemm(x, w, torch.ones(8, device=other)),
        lambda: mixmul.gemm(x, w, out=torch.ones(2, 8, device=other)),
        lambda: mixmul.bmm(x[None], many.to(other)),
        lambda: mixmul.grouped_gemm(x, many, torch.tensor([1, 1], device=other)),
        lambda: mixmul.route(x, 2, bias=torch.ones(160, device=other)),
        lambda: experts(x, ids.to(other), weights),
        lambda: experts(x, ids, weights, count=torch.tensor(1, device=other)),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=f"(?=.*{other})(?=.*{rig.device})"):
            call()
