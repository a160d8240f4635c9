"""Small ragged cases in which every buffer is an allocation of its exact size, for a memory checker:

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 python -m pytest -m sanitize -k hopper
"""

import pytest
import torch
from support import F32, FP8, MXFP4, assert_close, assert_same_bits, auto

import mixmul
from mixmul import reference

pytestmark = pytest.mark.sanitize


@pytest.mark.parametrize("m", [127, 257])
def test_no_row_scale_is_read_past_the_end(rig, m):
    scales = torch.arange(1.0, m + 1, device=rig.device)[:, None]
    scaled, ones = rig.ones((m, 128), "fp8_row", scales).clone(), rig.ones((72, 128), "fp8_row").clone()
    assert_close(mixmul.gemm(scaled, ones, out_dtype=F32), 128 * scales)
    assert_close(mixmul.gemm(ones, scaled, out_dtype=F32), 128 * scales.T)


@pytest.mark.parametrize("format", ["fp8_1x128", "fp8_1x128_e8m0"])
def test_no_block_scale_is_read_past_a_padded_column(rig, format):
    """As DeepGEMM lays them out: columns start on multiples of four, and the last one ends the storage."""
    m, k = 261, 384
    scales = 2.0 ** (torch.arange(3 * m, device=rig.device).view(m, 3) % 7)
    x = rig.ones((m, k), format, scales).clone()
    padded = torch.empty_strided((m, 3), (1, 264), dtype=x.scale.dtype, device=rig.device).copy_(x.scale)
    w = mixmul.preshuffle(rig.ones((200, k), format.replace("_1x", "_128x")))
    got = mixmul.gemm(mixmul.QTensor(x.data, padded, format), w, out_dtype=F32)
    assert_close(got, 128 * scales.sum(1, keepdim=True))


@pytest.mark.parametrize("format", [FP8, MXFP4])
@pytest.mark.parametrize(
    ("op", "m", "n", "k", "groups"),
    [
        ("gemm", 3, 72, 2080, 1),
        ("gemm", 257, 201, 160, 1),
        ("gemm", 260, 200, 1184, 1),
        ("bmm", 17, 72, 160, 3),
        ("grouped_gemm", 131, 136, 160, 5),
        ("gate_up", 3, 192, 160, 5),
        ("down", 262, 160, 96, 5),
    ],
)
def test_ragged(rig, format, op, m, n, k, groups):
    trial = rig.trial(op, (format, auto(format)), m, n, k, groups, guard=0)
    rig.verify(trial, None if rig.every_config else trial.configs()[:1])


@pytest.mark.parametrize("format", ["fp8_row", "fp8_1x128", "fp8_1x128_e8m0"])
def test_quantize(rig, format):
    x = rig.randn(5, 131)
    assert_same_bits(mixmul.quantize(x, format).dequantize(), mixmul.formats.quantize(x, format).dequantize())


def test_inverse_rope_quantize(rig):
    arguments = rig.randn(3, 2, 512), rig.tensor([4, 0, 2]), *(rig.maker.integers(-2, 2, 5, 32) for _ in "cs"), 2
    got, want = mixmul.inverse_rope_quantize(*arguments), reference.inverse_rope_quantize(*arguments)
    assert_same_bits(got.dequantize(), want.dequantize())


def test_route(rig):
    logits = rig.maker.integers(-3, 3, 5, 37)
    assert_close(mixmul.route(logits, 3)[0], reference.route(logits, 3)[0])
