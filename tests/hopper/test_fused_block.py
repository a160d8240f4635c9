"""The block as one plan, whose shared expert is one more expert of the layer's launches."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import pad

pytest.importorskip("cuda.bindings")

import mixmul
from mixmul import reference
from mixmul.formats import quantize
from mixmul.hopper import moe
from mixmul.hopper.route import MOST_TOKENS_BY_CTA
from mixmul.hopper.traits import Config
from mixmul.testing import memory
from mixmul.tuning.problem import Device

BF16, TOP_K, MANY = torch.bfloat16, 6, MOST_TOKENS_BY_CTA + 37
GROUPED = {"score": "sigmoid", "groups": 8, "top_groups": 3, "scale": 2.5}


def only_on_gpu(*values):
    """A case for which the simulator's sweep has no time."""
    return pytest.param(*values, marks=pytest.mark.gpu)


def randn(device, *shape):
    return torch.randn(shape, device=device) / shape[-1] ** 0.5


def sizes(device):
    """H and I."""
    return (1184, 256) if device.type == "cuda" else (160, 64)


def modules(device, format, local):
    """The routed experts, the shared one, and a layer of them all."""
    hidden, inner = sizes(device)
    shapes = (local + 1, 2 * inner, hidden), (local + 1, hidden, inner)
    parts = [quantize(randn(device, *shape), format) for shape in shapes]
    parts += [randn(device, *shape[:2]) for shape in shapes]
    spans = slice(local), slice(local, None), slice(None)
    return [mixmul.Experts(*(part[span] for part in parts), batch_invariant=True) for span in spans]


def map_of(device, count, local):
    expert_map = torch.randperm(count, device=device)
    return expert_map.masked_fill(expert_map >= local, -1)


@pytest.mark.parametrize("format", ["fp8_128x128", only_on_gpu("mxfp4"), only_on_gpu("fp8_row")])
@pytest.mark.parametrize("mapped", [False, True])
def test_it_has_the_bits_of_a_layer_with_one_more_expert(hopper, format, mapped):
    count, local, hidden = 160, 20 if mapped else 160, sizes(hopper)[0]
    routed, shared, together = modules(hopper, format, local)
    bias, gate = randn(hopper, count), randn(hopper, hidden).bfloat16()
    router = mixmul.Router(randn(hopper, count, hidden).bfloat16(), TOP_K, bias=bias, batch_invariant=True, **GROUPED)
    gating = mixmul.Router(
        gate[None].expand(count, -1).contiguous(),
        1,
        None,
        torch.float32,
        score="sigmoid",
        renormalize=False,
        batch_invariant=True,
    )
    expert_map = map_of(hopper, count, local) if mapped else None
    for tokens in (1, 2, 5, 16, 70, 300, MANY) if hopper.type == "cuda" else (1, 5):
        x, add = torch.randn(2, tokens, hidden, device=hopper).bfloat16()
        (ids, weights), live = router(x), tokens - tokens // 5
        ids = torch.cat([expert_map[ids] if mapped else ids, torch.full_like(ids[:, :1], local)], dim=1)
        for shared_gate, weight in (None, torch.ones_like(weights[:, :1])), (gate, gating(x)[1]):
            want = together(x, ids, torch.cat([weights, weight], dim=1), add)
            memory.poison_free_memory(hopper)
            block = mixmul.MoE(router, routed, shared, shared_gate)
            got = block(x, None, add, expert_map, torch.tensor(live, device=hopper))
            assert torch.equal(got[:live], want[:live]), f"{tokens} tokens: {(got != want).float().mean():.2%} differ"


@pytest.mark.parametrize(
    ("count", "local", "has_shared", "invariant", "live"),
    [only_on_gpu(24, 24, True, False, MANY), (160, 19, True, False, 100), only_on_gpu(160, 19, False, True, 900)],
)
def test_top_k_counts_many_tokens_pairs_for_the_sort(hopper, count, local, has_shared, invariant, live):
    routed, shared, together = modules(hopper, "fp8_128x128", local)
    x = torch.randn(MANY, sizes(hopper)[0], device=hopper).bfloat16()
    router = mixmul.Router(randn(hopper, count, x.shape[1]).bfloat16(), TOP_K, batch_invariant=invariant, **GROUPED)
    (ids, weights), expert_map = router(x), map_of(hopper, count, local)
    want = together(x, pad(expert_map[ids], (0, 1), value=local if has_shared else -1), pad(weights, (0, 1), value=1.0))
    memory.poison_free_memory(hopper)
    block = mixmul.MoE(router, routed, shared if has_shared else None)
    assert torch.equal(block(x, None, None, expert_map, torch.tensor(live, device=hopper))[:live], want[:live])


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_both_launches_of_one_token_break_ties_as_the_router_does(hopper, score):
    """A CTA of gate_up stops choosing at its own slot, and one of down goes on to the last."""
    routed, hidden = modules(hopper, "fp8_128x128", 160)[0], sizes(hopper)[0]
    weight = randn(hopper, 40, hidden).bfloat16()[torch.randint(40, (160,), device=hopper)]
    router = mixmul.Router(weight, TOP_K, **GROUPED | {"score": score})
    x = torch.randn(3, 1, hidden, device=hopper).bfloat16()
    x[1], x[2, 0, 5] = 0, torch.nan
    for token in x:
        want = routed(token, *router(token))
        assert want.isfinite().all() == token.isfinite().all()
        torch.testing.assert_close(mixmul.MoE(router, routed)(token), want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("tokens", "shared", "wanted"), [(3, True, False), (4, False, False), (4, True, True)])
def test_a_shared_expert_is_sorted_if_that_saves_a_round(monkeypatch, tokens, shared, wanted):
    """In DeepSeek-V3 at TP8, a pair has two tiles, and an H200 takes 66 at a time."""
    monkeypatch.setattr(moe, "describe", lambda index: Device("NVIDIA H200", "sm_90", 132))
    first, top_k = SimpleNamespace(n=512, groups=256 + shared), 8 + shared
    call = SimpleNamespace(first=first, tokens=tokens, top_k=top_k, pairs=tokens * top_k, shared=shared, device=0)
    assert moe.is_sorted(call, Config(8, 256, 2, 6, split_k=2)) == wanted


@pytest.mark.parametrize("count", [only_on_gpu(160), 36])
def test_many_tokens_get_their_logits_from_the_tiled_gemm(hopper, count):
    routed, shared, together = modules(hopper, "fp8_128x128", count)
    arguments = randn(hopper, count, sizes(hopper)[0]).bfloat16(), TOP_K, randn(hopper, count), torch.float32
    router, tokens = mixmul.Router(*arguments), 700 if hopper.type == "cuda" else 130
    x = torch.randn(tokens, sizes(hopper)[0], device=hopper).bfloat16()
    ids, weights = router(x)
    torch.testing.assert_close(weights, reference.router(x, *arguments, ids=ids)[1], rtol=1e-4, atol=0)
    want = together(x, pad(ids, (0, 1), value=count), pad(weights, (0, 1), value=1.0))
    assert torch.equal(mixmul.MoE(router, routed, shared)(x), want)


@pytest.mark.parametrize("count", [24, only_on_gpu(200), only_on_gpu(512)])
@pytest.mark.parametrize("dtypes", [(BF16, BF16), (BF16, torch.float32), (torch.float16,) * 2], ids=str)
def test_the_routers_logits_do_not_depend_on_the_batch(hopper, count, dtypes):
    x, weight = torch.randn(120, 4104, device=hopper).to(dtypes[0]), randn(hopper, count, 4104).to(dtypes[1])
    arguments = weight, TOP_K, randn(hopper, count), torch.float32
    router = mixmul.Router(*arguments, renormalize=False)
    ids, weights = router(x)
    torch.testing.assert_close(
        weights, reference.router(x, *arguments, renormalize=False, ids=ids)[1], rtol=1e-4, atol=0
    )
    for rows in slice(7, 8), slice(100, 116), slice(3, 40):
        assert all(map(torch.equal, router(x[rows]), (ids[rows], weights[rows])))
