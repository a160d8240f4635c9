"""torch.compile(fullgraph=True), with QTensors going in and out and token counts that change."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import mixmul

E, H = 4, 128


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def weight(*shape, device):
    return mixmul.quantize(torch.randn(shape, device=device) / 8, "fp8_128x128")


def tokens(count, device):
    return torch.randn(count, H, device=device, dtype=torch.bfloat16)


def assert_same(ours, expected):
    for a, b in zip(ours, expected, strict=True):
        assert type(a) is type(b)
        assert a.shape == b.shape
        assert torch.equal(a.dequantize(), b.dequantize()) if isinstance(a, mixmul.QTensor) else torch.equal(a, b)


def test_every_op_in_one_graph_for_all_token_counts(device):
    w, linear = mixmul.preshuffle(weight(E, H, H, device=device)), mixmul.Linear(weight(E, H, device=device))
    experts = mixmul.Experts(weight(E, 2 * H, H, device=device), w, down_bias=torch.randn(E, H, device=device))
    cos, sin = torch.randn(2, 9, 16, device=device)

    def model(x, o, positions, counts, w):
        q = mixmul.quantize(x, "fp8_1x128")
        y = experts(q, *mixmul.route(linear(x), 2), add=x, expected_rows=x.shape[0], out=torch.empty_like(x))
        turned = mixmul.inverse_rope_quantize(o, positions, cos, sin, E)
        return q, y, turned, mixmul.bmm(turned, w), mixmul.grouped_gemm(y, w, counts)

    compiled = torch.compile(model, fullgraph=True, backend=(counter := CompileCounterWithBackend("inductor")))
    for count in (5, 7, 33):
        x, o = tokens(count, device), tokens(count * E, device).view(count, E, H)
        positions, counts = torch.arange(count, device=device) % 9, torch.tensor([1, 0, count - 3, 2], device=device)
        for t in (x, o, positions):
            torch._dynamo.mark_dynamic(t, 0)
        assert_same(compiled(x, o, positions, counts, w), model(x, o, positions, counts, w))
    assert counter.frame_count == 1


@pytest.mark.parametrize("dynamic", [None, True])
def test_quantised_arguments_and_out(dynamic, device):
    w = weight(H, H, device=device)

    def model(q, w, out):
        return mixmul.gemm(q, w, out=out), mixmul.gemm(mixmul.QTensor(q.data, q.scale, q.format), w)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend=counter)
    for count in (5, 7, 9, 33):
        q, out = mixmul.quantize(tokens(count, device), "fp8_1x128"), torch.zeros(count, H, device=device)
        expected = model(q, w, torch.empty_like(out))
        assert_same((*compiled(q, w, out), out), (*expected, expected[0]))
    assert counter.frame_count <= 2


def test_tokens_take_their_global_scales_along(backend, device):
    if backend == "hopper":
        pytest.skip("Hopper leaves these tokens to Triton")
    gate_up, down = (mixmul.quantize(torch.randn(E, n, H, device=device) / 8, "nvfp4") for n in (2 * H, H))
    experts, w = mixmul.Experts(gate_up, down, input_format="nvfp4_row"), down[0]

    def model(x):
        q, batches = mixmul.quantize(x, "nvfp4_row"), mixmul.quantize(x.view(2, -1, H), "nvfp4_row")
        return q, experts(q, *mixmul.route(x[:, :E], 2)), mixmul.gemm(batches, w).flatten(0, 1)

    x = tokens(6, device) * torch.arange(1, 7, device=device)[:, None]
    expected = model(x)
    assert_same(torch.compile(model, fullgraph=True, backend="aot_eager")(x), expected)
    assert expected[2].equal(mixmul.gemm(x, w, input_format="nvfp4_row"))


def test_a_compiled_module_sees_new_weights_and_refuses_backward():
    linear, other = (mixmul.Linear(weight(H, H, device="cpu")) for _ in range(2))
    compiled, x = torch.compile(linear, fullgraph=True, backend="aot_eager"), torch.randn(2, 3, H, requires_grad=True)
    assert torch.equal(compiled(x), linear(x))
    linear.load_state_dict(other.state_dict(), assign=True)
    y = compiled(x)
    assert torch.equal(y, other(x))
    with pytest.raises(RuntimeError, match="no gradient"):
        y.sum().backward()
