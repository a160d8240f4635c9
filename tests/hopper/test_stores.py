"""Configs that differ in how their results leave give the bits of the ordinary one, for every kind of `out`."""

import pytest
import torch

pytest.importorskip("cuda.bindings")

from support import BF16, F16, F32, FP8, MXFP4, Rig, assert_same_bits

import mixmul
from mixmul.hopper.configs import fill
from mixmul.hopper.traits import Config, traits_of
from mixmul.testing import memory
from mixmul.testing.trial import legal_configs
from mixmul.tuning.choice import forced
from mixmul.tuning.problem import Problem


def config_with(rig, problem, **fields):
    return next(c for c in legal_configs(rig.backend, problem, rig.device) if c._asdict().items() >= fields.items())


def written(device, shape, dtype, call, **configs):
    out = memory.Guarded(shape, dtype, device)
    with forced(**configs):
        call(out.tensor)
    assert not out.damage()
    return out.tensor


# With 200 channels, every sliver but the first lies past the end. 459 leaves rows that are not aligned.
@pytest.mark.parametrize(
    ("tile_m", "tile_n", "split_k", "sizes", "dtype"),
    [
        (64, 80, 1, (200, 712), BF16),
        (128, 80, 2, (472,), F16),
        (192, 96, 1, (712,), BF16),
        (128, 160, 1, (1112,), BF16),
        (128, 144, 1, (459,), F32),
    ],
    ids=str,
)
def test_a_tile_with_a_sliver(hopper, tile_m, tile_n, split_k, sizes, dtype):
    rig = Rig("hopper", hopper)
    for n in sizes:
        # Sums of these are exact in any order, and every block has a scale of its own.
        weight = rig.maker.weights(FP8, n, 416)
        x, bias = rig.maker.tokens(200, 416, "fp8_1x128"), rig.maker.integers(-8, 8, n, dtype=torch.int32).float()
        linear, tokens = mixmul.Linear(weight, bias), mixmul.quantize(x, "fp8_1x128")
        problem = Problem("gemm", FP8, "fp8_1x128", linear.weight.layout, 200, n, 416)
        config = config_with(rig, problem, tile_m=tile_m, tile_n=tile_n, split_k=split_k)
        got = written(hopper, (200, n), dtype, lambda out: linear(tokens, out=out), gemm=config)  # noqa: B023
        assert torch.equal(got, (x.float() @ weight.dequantize().T + bias).to(dtype))


@pytest.mark.parametrize(
    ("format", "fields"),
    [
        (FP8, {"fragment_order": True, "fused_sum": False}),
        (FP8, {"fragment_order": True, "fused_sum": True}),
        (MXFP4, {"tile_m": 64, "fused_sum": True}),
    ],
    ids=str,
)
def test_the_final_sum(hopper, format, fields):
    rig, tokens, top_k, experts, hidden = Rig("hopper", hopper), 110, 3, 4, 544
    layer = mixmul.Experts(*rig.random_layer(format, experts, hidden, 256), None, rig.randn(experts, hidden, dtype=F32))
    problem = layer.layer.problems(tokens * top_k)[1]
    config = config_with(rig, problem, **fields)
    ordinary = fill(traits_of(problem), Config(*config[:6], 1, config.swap_ab))

    x, weights = rig.randn(tokens, hidden), rig.randn(tokens, top_k, dtype=F32)
    ids = rig.maker.integers(0, experts, tokens, top_k, dtype=torch.int32)
    ids.view(-1)[5::11], weights.view(-1)[5::11] = -1, torch.nan
    ids[7], weights[7] = -1, torch.nan
    turned = rig.tensor([2, -1, 0, 1])
    for live, add, expert_map, step in [
        (tokens, None, None, 1),
        (93, rig.randn(tokens, hidden), turned, 1),
        (tokens, rig.randn(tokens, hidden, dtype=F32), None, 2),
        (0, None, None, 1),
    ]:
        arguments = x, ids, weights, add, expert_map, rig.tensor(live), tokens * top_k

        def call(out):
            layer(*arguments, out[:, ::step])  # noqa: B023

        got, want = (written(hopper, (tokens, step * hidden), BF16, call, down=each) for each in (config, ordinary))
        assert_same_bits(got[:live], want[:live])
        assert got[:live, ::step].isfinite().all()
