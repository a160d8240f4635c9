"""Each kind of weight and each activation, with the configs that users get in decode and in prefill."""

import pytest
import torch
from support import BF16, F16, F32, FP8, MXFP4, assert_close, auto

import mixmul
from mixmul import QTensor, formats
from mixmul.activations import ACTIVATIONS
from mixmul.testing import exact, memory

# A weight format, an input format and whether there are zero points: one for each way to dequantise and to scale.
# test_configs.py has every other pair, on one config.
KINDS = [
    ("nvfp4", None, False),
    ("nvfp4", "nvfp4_row", False),
    (MXFP4, None, False),
    ("int4_1x32_bf16", None, False),
    ("int4_1x64", None, True),
    ("int4_1x128_f16", None, True),
    ("int4_1x128_bf16", "fp8_1x128", True),
    ("int4_row", "fp8_row", False),
    ("int8_1x128_bf16", None, False),
    (FP8, None, False),
    ("fp8_row", "fp8_row", False),
    ("mxfp8", "mxfp8", False),
    ("bfloat16", None, False),
]
kinds = pytest.mark.parametrize(("format", "input_format", "zeros"), KINDS)
NEW_ACTIVATIONS = [name for name in ACTIVATIONS if name != "swiglu"]


def check_chosen(rig, trial):
    rig.verify(trial, trial.configs()[:1], (BF16,))


@kinds
@pytest.mark.parametrize("m", [3, 700])
def test_gemm(rig, format, input_format, zeros, m):
    sizes = rig.size((m, 2120, 2080), (min(m, 9), 72, 160))
    check_chosen(rig, rig.trial("gemm", (format, input_format), *sizes, zeros=zeros))


@kinds
@pytest.mark.parametrize("tokens", [1, 9, 700])
def test_layer(rig, format, input_format, zeros, tokens):
    sizes = rig.size((4 * tokens, 1472, 1184, 12), (4 * min(tokens, 11), 320, 160, 5))
    check_chosen(rig, rig.trial("gate_up", (format, input_format), *sizes, zeros=zeros, top_k=4))


@pytest.mark.parametrize("tokens", [1, 700])
@pytest.mark.parametrize("activation", NEW_ACTIVATIONS)
def test_activation_is_exact(rig, activation, tokens):
    sizes = rig.size((4 * tokens, 1472, 1184, 12), (4 * min(tokens, 11), 320, 160, 5))
    check_chosen(rig, rig.trial("gate_up", (FP8, auto(FP8)), *sizes, activation=activation, top_k=4))


@pytest.mark.parametrize(
    ("activation", "tokens"),
    [
        *((each, 1) for each in (mixmul.SwiGLU(1.702, 3.0, 1.0), mixmul.ClampedSwiGLU(3.0), mixmul.GeGLU("tanh"))),
        *((each, tokens) for each in (mixmul.GeGLU("none"), mixmul.ReLU2()) for tokens in (1, 70)),
        (mixmul.GeGLU("tanh"), 70),
    ],
    ids=str,
)
def test_activation_point_by_point(rig, activation, tokens):
    """Biases are the arguments, and `down` copies. The bound tells GELU from its approximation, 4e-4 apart at −3."""
    rig.need(MXFP4, None)
    gate = torch.linspace(-8, 8, 256, device=rig.device)
    up = gate.roll(77) / 2 if activation.gated else gate
    bias = torch.cat([gate, up] if activation.gated else [up])[None]
    weights = rig.stored(torch.zeros(1, bias.shape[1], 256), MXFP4), rig.stored(torch.eye(256)[None], MXFP4)
    experts = mixmul.Experts(*weights, bias, input_format=None, activation=activation)
    got = experts(rig.randn(tokens, 256), rig.tensor([[0]] * tokens), rig.tensor([[1.0]] * tokens))
    want = activation(gate.double(), up.double()).expand(tokens, -1)
    torch.testing.assert_close(got.double(), want, rtol=2**-7, atol=2e-5)


@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize(("format", "zeros"), [("int4_1x128_f16", True), ("nvfp4", False), ("float16", False)])
def test_layer_with_float16_tokens(rig, format, zeros, tokens):
    rig.need(format, None)
    layer, make = rig.maker.layer(format, None, 5, 288, 160, zeros=zeros)
    x, (ids, weights) = make(tokens).half(), rig.routing(tokens, 3, 5)
    experts = mixmul.Experts(*layer[:4], activation=layer.activation)
    rig.poisoned(lambda out: experts(x, ids, weights, out=out), exact.layer_result(layer, x, ids, weights)[0])


def any_scales(rig, format, n, k):
    """Random codes and zero points, under scales with every bit in use: for NVFP4, each e4m3 up to the largest."""
    w = QTensor.empty((n, k), format, rig.device, zero=mixmul.FORMATS[format].extra == "zero")
    w.data.view(torch.uint8).copy_(rig.maker.integers(0, 255, *w.data.shape))
    if format == "nvfp4":
        w.scale.view(torch.uint8).copy_(rig.maker.integers(0, 0x7E, *w.scale.shape))
        w.extra.copy_(rig.maker.uniform(n, 1) + 0.5)
    else:
        w.scale.copy_(rig.randn(*w.scale.shape, dtype=F32) / 64)  # GPTQ has negative ones
    if w.has_zeros:
        w.extra.copy_(rig.maker.integers(0, 15, *w.scale.shape))
    return w


@pytest.mark.parametrize(
    ("format", "dtype"),
    [
        *(("nvfp4", dtype) for dtype in (BF16, F16)),
        *(("int4_1x128_f16", dtype) for dtype in (BF16, F16)),
        *(("int4_1x32_bf16", dtype) for dtype in (BF16, F16)),
        ("int4_1x64", BF16),
        ("int4_row_f16", F16),
        ("int8_1x128_bf16", BF16),
        ("int8_1x128_f16", BF16),
    ],
    ids=str,
)
def test_a_weight_is_rounded_only_to_the_type_of_both_its_scales_and_the_tokens(rig, format, dtype):
    """The identity times a weight is that weight."""
    rig.need(format, None)
    w = any_scales(rig, format, 136, 288)
    got = mixmul.gemm(torch.eye(288, dtype=dtype, device=rig.device), mixmul.preshuffle(w), out_dtype=F32).T
    want = w.dequantize()
    if dtype == w.spec.half:
        want = torch.where(got == want.to(dtype), got, want)
    assert_close(got, want, rtol=2**-22)


@pytest.mark.parametrize("tokens", [1, 128])
@pytest.mark.parametrize(("format", "lowest"), [("int4_1x32_bf16", -8), ("int8_1x128_bf16", -128)])
def test_every_code_under_the_smallest_and_the_largest_bfloat16_scales(rig, format, lowest, tokens):
    rig.need(format, None)
    codes = (torch.arange(256)[:, None] + torch.arange(128)) % (-2 * lowest) + lowest
    for scale in 2.0**-86, -(2.0**34), 0.0:
        w = rig.stored(codes, format, scale)
        got = mixmul.gemm(torch.eye(tokens, 128, dtype=BF16, device=rig.device), mixmul.preshuffle(w), out_dtype=F32)
        assert_close(got.T, scale * codes[:, :tokens].float())


@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize("each", ["matrix", "row"])
def test_global_scales_of_a_matrix_and_of_a_row(rig, each, tokens):
    """By row, gate and up have scales 1 and 3. The gates are 32 or more, where the sigmoid is 1."""
    rig.need("nvfp4", None)
    gate_up = rig.stored(rig.bands([32, 1] * 2, 128, 128).view(2, 256, 128), "nvfp4")
    down = rig.stored(rig.bands([1, 1], 128, 128), "nvfp4")
    scales = rig.tensor([[1.0, 3.0], [2.0, 6.0]] if each == "row" else [[1.0, 1.0], [3.0, 3.0]])
    given = scales.repeat_interleave(128, 1)[..., None] if each == "row" else scales[:, 0]
    gate_up = QTensor(gate_up.data, gate_up.scale, "nvfp4", global_scale=memory.surround(given))
    down = QTensor(down.data, down.scale, "nvfp4", global_scale=rig.tensor([0.5, 0.25]))
    x, ids = torch.ones(tokens, 128, dtype=BF16, device=rig.device), torch.arange(1, tokens + 1, device=rig.device) % 2
    want = (32 * scales.prod(1) * down.global_scale)[ids, None]
    assert_close(mixmul.Experts(gate_up, down)(x, ids[:, None], rig.tensor([[1.0]] * tokens)), want)
    if tokens == 1:
        assert_close(mixmul.gemm(x, down[1]), 0.25)


@pytest.mark.parametrize(("format", "input_format"), [(FP8, auto(FP8)), (MXFP4, None), ("fp8_row", "fp8_row")])
def test_one_channel_of_the_intermediate_at_1e5(rig, format, input_format):
    """Beyond float16, and far above its neighbours."""
    rig.need(format, input_format)
    bias = torch.ones(1, 512, device=rig.device)
    bias[0, 5], bias[0, 256 + 5] = 400, 250
    weights = *(formats.quantize(w, format) for w in (torch.zeros(1, 512, 256), torch.eye(256)[None])), bias
    weights = [w.to(rig.device) for w in weights]
    inputs = rig.randn(1, 256), rig.tensor([[0]]), rig.tensor([[1.0]])
    want = mixmul.reference.experts(*inputs, *weights, input_format=input_format)
    assert 9e4 < want[0, 5] < 11e4
    assert_close(mixmul.Experts(*weights, input_format=input_format)(*inputs), want, rtol=2**-7)
