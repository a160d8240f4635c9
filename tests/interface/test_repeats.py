"""A repeated call skips its checks and its planning, and must launch just what a first call would.

The Hopper backend runs here on CPU tensors, against a driver that only records what it is given.
"""

import copy
import ctypes
import gc
import pickle
import random
import weakref
from array import array
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("cuda.bindings")

import mixmul
from mixmul import QTensor
from mixmul.formats import PAIRS
from mixmul.hopper import backend, block, gemm, moe, quantize, tensors
from mixmul.hopper.jit import kernel as runtime
from mixmul.hopper.jit.launch import _filled
from mixmul.ops import checks, dispatch
from mixmul.tuning import choice
from mixmul.tuning.problem import Device, describe

CARD = Device("Recording card", "sm_90", 132)
BF16, FP8 = torch.bfloat16, "fp8_128x128"
UNCOUNTED = checks.activations  # torch.compile cannot trace the fixture's


@pytest.fixture
def gpu(monkeypatch):
    """`gpu.run(call)` gives its launches. It allocates from the same places each time, so that they can be compared."""
    gpu = SimpleNamespace(launches=[], stream=0, checked=0, used=0)
    arena, empty, real_target, real_check = (
        torch.empty(1 << 25, dtype=torch.uint8),
        torch.empty,
        dispatch._target,
        checks.activations,
    )

    def allocate(*shape, dtype=None, device=None):
        made = empty(*shape, dtype=dtype, device="meta")
        start, gpu.used = gpu.used, gpu.used + -(-made.nbytes // 512) * 512
        return arena[start : start + made.nbytes].view(made.dtype).view(made.shape)

    def launch(config, function, arguments, extra):
        first = ctypes.c_uint64.from_address(arguments).value
        gpu.launches.append((function, config, array("Q", ctypes.string_at(first, arguments - first))))
        return (0,)

    def run(call, start=0):
        gpu.launches, gpu.checked, gpu.used = [], 0, start
        with monkeypatch.context() as patch:
            patch.setattr(torch, "empty", allocate)
            gpu.result = call()
        return gpu.launches

    def check(*arguments):
        gpu.checked += 1
        return real_check(*arguments)

    def target(forced, *others):
        return real_target(forced, *others) if forced else dispatch.Target("hopper", backend, CARD, None)

    def forget():
        choice.reload()
        for cached in describe, dispatch._gemm_target, dispatch._layer_target, _filled:
            cached.cache_clear()
        for cached in gemm._plan, moe._plan, block._plan, quantize._plan:
            cached.cache_clear()

    gpu.run, gpu.forget = run, forget
    monkeypatch.setattr(checks, "activations", check)
    monkeypatch.setattr(choice, "_asked", set())
    monkeypatch.setattr(dispatch, "_target", target)
    monkeypatch.setattr(dispatch, "loading_target", lambda *_: target(None))
    card = SimpleNamespace(name=CARD.name, major=9, minor=0, gcnArchName=CARD.target, multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(runtime.Kernel, "_load", lambda kernel, _: (kernel, runtime.bounded))
    monkeypatch.setattr(runtime, "build", lambda _: None)
    monkeypatch.setattr(runtime.Kernel, "clusters", property(lambda _: 16))
    monkeypatch.setattr(runtime, "bounded", False)
    monkeypatch.setattr(runtime, "_config", lambda *config: config)
    monkeypatch.setattr(runtime, "tensor_map", lambda at, *rest: array("Q", [at, hash(rest) % 2**64] + [0] * 14))
    monkeypatch.setattr(runtime, "driver", SimpleNamespace(cuLaunchKernelEx=launch))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: gpu.stream, raising=False)
    forget()
    yield gpu
    forget()


def weight(*shape, format=FP8):
    return QTensor.empty(shape, format)


def layer(format=FP8, biased=True, **options):
    biases = (torch.zeros(8, 256), torch.zeros(8, 256)) if biased else ()
    return mixmul.Experts(weight(8, 256, 256, format=format), weight(8, 256, 128, format=format), *biases, **options)


def routed(tokens=4):
    ids = torch.zeros(tokens, 2, dtype=torch.int32)
    return {"x": torch.zeros(tokens, 256, dtype=BF16), "ids": ids, "weights": torch.ones(tokens, 2)}


def shifted(t):
    return torch.zeros(t.numel() + 1, dtype=t.dtype)[1:].view(t.shape)


def padded(t):
    return torch.zeros(*t.shape[:-1], t.shape[-1] + 16, dtype=t.dtype)[..., :-16]


def spread(t):
    return torch.zeros(*t.shape, 2, dtype=t.dtype)[..., 0]


def retyped(t):
    return t.to({BF16: torch.float32, torch.float32: torch.float16, torch.int32: torch.int64}.get(t.dtype, t.dtype))


def assert_as_if_first(gpu, call):
    """Returns whether the call was a repeat."""
    got, repeated, result = gpu.run(call), not gpu.checked, gpu.result
    kept = dict(choice.repeats)
    gpu.forget()
    want = gpu.run(call)
    choice.repeats.update(kept)
    assert (result.shape, result.dtype) == (gpu.result.shape, gpu.result.dtype)
    assert [launch[:2] for launch in got] == [launch[:2] for launch in want] != []
    assert got == want or not repeated  # Copies lie somewhere else each time.
    return repeated


def varied(value, how):
    if isinstance(value, QTensor):
        return QTensor.wrap(how[0](value.data), how[1](value.scale), value.format, value.shape, value.layout)
    return how[0](value) if isinstance(value, torch.Tensor) else value


def calls():
    w, grouped, x = weight(256, 256), weight(2, 256, 256), torch.zeros(32, 256, dtype=BF16)
    quantised, bias = weight(128, 256, format="fp8_1x128"), torch.zeros(256)
    everything = {"add": x[:4], "expert_map": torch.arange(8).int(), "count": torch.ones(1).int(), "out": x[:4].clone()}
    return [
        (mixmul.gemm, {"x": x, "w": w, "bias": bias}),
        (mixmul.gemm, {"x": x[:2], "w": mixmul.preshuffle(w), "out": x[:2].clone()}),
        (mixmul.gemm, {"x": x.view(2, 16, 256), "w": w, "out": x.view(2, 16, 256).clone()}),
        (mixmul.gemm, {"x": quantised, "w": w, "out_dtype": torch.float32}),
        (mixmul.gemm, {"x": weight(8, 256, format="fp8_tensor"), "w": w}),
        (mixmul.gemm, {"x": x, "w": weight(256, 256, format="mxfp4"), "input_format": None}),
        (mixmul.bmm, {"x": x.view(16, 2, 256), "w": grouped}),
        (mixmul.grouped_gemm, {"x": x, "w": grouped, "counts": torch.ones(2).int()}),
        (layer(), routed(1)),
        (layer("fp8_row"), routed() | everything),
        (layer("mxfp4", input_format=None), routed()),
        (layer(), routed() | {"x": weight(4, 256, format="fp8_1x128_e8m0")}),
    ]


@pytest.mark.parametrize("case", range(12))
def test_a_repeat_launches_what_a_first_call_would_however_its_tensors_lie(gpu, case):
    (op, arguments), draw = calls()[case], random.Random(case)
    gpu.run(lambda: op(**arguments), start=1 << 20)
    fresh = {name: varied(value, [torch.clone] * 2) for name, value in arguments.items()}
    assert assert_as_if_first(gpu, lambda: op(**fresh))
    for name, value in arguments.items():
        for change in shifted, padded, spread, retyped:
            if (name == "w" and value.layout != "plain") or (change is retyped and isinstance(value, QTensor)):
                continue
            for how in [(change, torch.clone), (torch.clone, change)][: 1 + isinstance(value, QTensor)] * 2:
                changed = arguments | {name: varied(value, how)}
                gpu.stream = draw.randrange(2)
                assert_as_if_first(gpu, lambda changed=changed: op(**changed))


def graph_of(call):
    """The graph that torch.compile makes of a call, as a function."""
    graphs = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checks, "activations", UNCOUNTED)
        torch.compiler.reset()
        torch.compile(call, fullgraph=True, backend=lambda *graph: graphs.append(graph) or graph[0])()
    ((graph, inputs),) = graphs
    return lambda: graph(*inputs)


def test_a_graph_repeats_what_an_eager_call_launches(gpu, monkeypatch):
    """One memory serves all the cases, so each must be told from those before it."""
    x, router = routed()["x"], partial(mixmul.Router, torch.zeros(8, 256, dtype=BF16))
    shared = mixmul.Experts(weight(1, 256, 256), weight(1, 256, 128), torch.zeros(1, 256), torch.zeros(1, 256))
    blocks = [(router(2), layer()), (router(3), layer()), (router(2), layer(), shared, x[0].clone())]
    cases = [*calls(), *((mixmul.MoE(*parts), {"x": x}) for parts in blocks)]
    cases += [(layer(activation=mixmul.SwiGLU(alpha)), routed()) for alpha in (1.0, 2.0)]
    cases += [(mixmul.Linear(weight(256, 256), input_format=each), {"x": x}) for each in ("fp8_1x128", "fp8_row")]
    plans = []
    monkeypatch.setattr(tensors, "inspect", lambda *given, real=tensors.inspect: plans.append(0) or real(*given))
    for op, arguments in cases:
        call = partial(op, **{name: value for name, value in arguments.items() if name != "out"})
        graph = graph_of(lambda call=call: call())
        plans.clear()
        repeated = gpu.run(graph)
        assert not plans and repeated == gpu.run(call) != []


def test_a_graph_does_not_vouch_for_an_eager_call(gpu):
    module, arguments = layer(), routed()
    graph_of(lambda: module(**arguments))
    gpu.run(lambda: module(**arguments))
    assert gpu.checked


def test_options_and_sizes_are_told_apart(gpu):
    x, w, counts = torch.zeros(512, 256, dtype=BF16), weight(2, 256, 256), torch.ones(2).int()
    options = [{}, {"expected_rows": 1}, {"out_dtype": torch.float16}, {"input_format": "fp8_row"}]
    for given in [*options, {"fast_accumulate": True}]:
        assert not assert_as_if_first(gpu, lambda given=given: mixmul.grouped_gemm(x, w, counts, **given))
    activations = [mixmul.SwiGLU(2.0), mixmul.SwiGLU(limit=2.0), mixmul.SwiGLU(up_offset=2.0)]
    options = [{}, {"biased": False}, {"interleaved": True}, {"fast_accumulate": True}, {"input_format": "fp8_row"}]
    for given in options + [{"activation": activation} for activation in activations]:
        for arguments in routed(), routed(5), routed() | {"expected_rows": 1}:
            module = layer(**given)
            assert not assert_as_if_first(gpu, lambda module=module, arguments=arguments: module(**arguments))


@pytest.mark.parametrize("format", ["fp8_1x128", "fp8_1x128_e8m0", "fp8_row"])
@pytest.mark.parametrize("lead", [(128,), (33,), (128, 3), (33, 3)])
def test_a_gemm_quantises_as_the_quantiser_does(gpu, format, lead):
    x, w = padded(torch.zeros(*lead, 400, dtype=BF16)), weight(*lead[1:], 256, 400)
    op, out = mixmul.gemm if len(lead) == 1 else mixmul.bmm, torch.zeros(*lead, 256, dtype=BF16)
    together = gpu.run(lambda: op(x, w, out=out, input_format=format))
    (alone,), q = gpu.run(lambda: quantize.quantize(x, format)), gpu.result
    apart = [alone, *gpu.run(lambda: op(q, w, out=out))]
    data, scale = (together[0][2][alone[2].index(part.data_ptr())] for part in q.parts)
    assert scale >= data + q.data.nbytes
    moved = {q.data.data_ptr(): data, q.scale.data_ptr(): scale}
    assert together == [(*launch[:2], array("Q", [moved.get(word, word) for word in launch[2]])) for launch in apart]
    gpu.run(lambda: op(x, w, out=out, input_format=format))
    assert data + gpu.used >= scale + q.scale.nbytes


def test_bad_input_raises_after_a_good_call_like_it(gpu):
    module, good, w = layer(), routed() | {"expected_rows": 1}, weight(256, 256)
    x, meta = good["x"], good["ids"].to("meta")
    module(**good), module(**good, out=x.clone())
    mixmul.gemm(x, w), mixmul.gemm(x, w, out=x.clone())
    gpu.launches.clear()
    for name, value in [
        *(("expected_rows", bad) for bad in (True, 1.0, -1, [1])),
        *(("ids", bad) for bad in (meta, good["ids"].float(), good["ids"][:3], good["ids"].numpy(), None)),
        ("x", x[:, :128]),
        ("out", x),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"^{name} "):
            module(**good | {name: value})
    for name, value in ("fast_accumulate", 0), ("input_format", []), ("out_dtype", []), ("out", x), ("w", x):
        with pytest.raises((TypeError, ValueError), match=f"^{name} "):
            mixmul.gemm(**{"x": x, "w": w, name: value})
    assert gpu.launches == []


def test_autograd_still_hears_of_a_repeat(gpu):
    module, arguments, out = layer(), routed(), torch.zeros(4, 256, dtype=BF16)
    linear = mixmul.Linear(weight(256, 256))
    for call in lambda x, **more: module(**arguments | {"x": x}, **more), linear:
        x, version = arguments["x"].clone(), out._version
        call(x), call(x, out=out), call(x, out=out)
        assert out._version == version + 2
        x.requires_grad_()
        for _ in range(2):
            with pytest.raises(RuntimeError, match="no gradient"):
                call(x).sum().backward()


def test_whatever_is_forced_or_forgotten_takes_effect(gpu):
    x, w = torch.zeros(4, 256, dtype=BF16), weight(256, 256)

    def call():
        return gpu.run(lambda: mixmul.gemm(x, w))

    usual, chosen = call(), choice.recent()
    assert call() == usual and choice.recent() == chosen != {}
    (problem,) = choice._asked
    call()
    with choice.forced(gemm=next(c for c in backend.configs(problem, CARD) if c != chosen["gemm"])):
        assert call() != usual
    with mixmul.backend("torch"):
        assert call() == []
    with runtime.bounded_waits():
        assert [bounded for (_, bounded), *_ in call()] == [True]
    assert call() == usual and not gpu.checked
    choice.reload()
    assert call() == usual and gpu.checked


def test_a_module_launches_with_the_buffers_that_it_has_now(gpu):
    module, arguments = layer(), routed()
    state, kept = layer().state_dict(), []

    def swap(name, change):
        getattr(module, name).data = change(getattr(module, name))

    for change in [
        lambda: setattr(module, "down_bias", torch.ones(8, 256)),
        lambda: swap("_gate_up_data", torch.clone),
        lambda: swap("_down_scale", spread),
        lambda: swap("gate_up_bias", torch.Tensor.half),
        lambda: module.load_state_dict(state, assign=True),
        lambda: setattr(module, "down_bias", None),
    ]:
        before = gpu.run(lambda: module(**arguments))
        kept += [buffer.data for buffer in module.buffers()]  # so that no new tensor gets an old one's address
        change()
        assert_as_if_first(gpu, lambda: module(**arguments))
        assert gpu.launches != before
    for twin in copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        assert assert_as_if_first(gpu, lambda twin=twin: twin(**arguments))
        assert any(twin.down.data.data_ptr() in words for *_, words in gpu.launches)


@pytest.mark.parametrize("change", [torch.Tensor.bfloat16, spread, lambda t: t[:4], lambda t: t[:, :1]])
@pytest.mark.parametrize("format", [FP8, "mxfp4"])
def test_a_buffer_whose_data_is_swapped_is_followed_or_refused(gpu, format, change):
    """A kernel never gets the address of a tensor that is not what its plan was made for."""
    for name, held in layer(format).named_buffers():
        module, arguments = layer(format), routed()
        gpu.run(lambda module=module, arguments=arguments: module(**arguments))
        swapped = getattr(module, name)
        swapped.data = change(swapped)
        same = (swapped.shape, swapped.dtype) == (held.shape, held.dtype)
        if swapped.shape == held.shape and (same or "bias" in name):
            launches = gpu.run(lambda module=module, arguments=arguments: module(**arguments))
            if not (same and swapped.is_contiguous()):
                assert launches and not any(swapped.data_ptr() in words for *_, words in launches), name
        else:
            with pytest.raises((TypeError, ValueError), match="^" + name.strip("_").split("_")[0]):
                module(**arguments)


def test_a_weight_whose_scales_are_swapped_is_refused(gpu):
    x, w = torch.zeros(4, 256, dtype=BF16), weight(256, 256)
    linear = mixmul.Linear(w)
    mixmul.gemm(x, w), linear(x)
    w.scale.data, linear._weight_scale.data = w.scale.bfloat16(), linear._weight_scale.bfloat16()
    for call in lambda: mixmul.gemm(x, w), lambda: linear(x):
        with pytest.raises(TypeError, match=r"w's scale has dtype torch\.bfloat16"):
            call()


def test_no_tensor_is_kept_and_few_calls_are(gpu, monkeypatch):
    monkeypatch.setattr(choice, "_REPEATED", 4)
    module, arguments = layer(), routed()
    for tokens in range(1, 10):
        module(**routed(tokens))
    tensors = [*module.buffers(), *arguments.values(), module(**arguments), module(**arguments)]
    alive = [weakref.ref(t.untyped_storage()) for t in tensors]
    del module, arguments, tensors
    gc.collect()
    assert 0 < len(choice.repeats) <= 4 and not any(ref() is not None for ref in alive)


def test_threads_keep_their_own_addresses(gpu):
    w = weight(256, 256)
    pairs = [(torch.zeros(4, 256, dtype=BF16), torch.zeros(4, 256, dtype=BF16)) for _ in range(8)]
    alone = [gpu.run(lambda x=x, out=out: mixmul.gemm(x, w, out=out))[0] for x, out in pairs]
    gpu.launches = []
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda pair: mixmul.gemm(pair[0], w, out=pair[1]), pairs * 200))
    assert [gpu.launches.count(launch) for launch in alone] == [200] * 8


@pytest.mark.parametrize("format", PAIRS)
def test_every_pair_that_hopper_serves_is_planned(gpu, format):
    """Planning names each member of a kernel's `Args`, and raises for one that the kernel lacks."""
    served = [each for each in PAIRS[format] if backend.serves(format, each)]
    zero, ids = mixmul.FORMATS[format].extra == "zero", torch.zeros(40, 2, dtype=torch.int32)
    for input_format in served:
        x, counts = torch.zeros(40, 256, dtype=BF16), torch.tensor([30, 10])
        stack, made = QTensor.empty((2, 256, 256), format, zero=zero), mixmul.quantize(x, format)
        for prepare in QTensor.plain, partial(mixmul.preshuffle, input_format=input_format):
            calls = (
                partial(mixmul.gemm, x, prepare(made)),
                partial(mixmul.bmm, x.view(20, 2, 256), prepare(stack)),
                partial(mixmul.grouped_gemm, x, prepare(stack), counts),
            )
            assert all(gpu.run(partial(call, input_format=input_format)) for call in calls)
        experts = mixmul.Experts(stack, stack, input_format=input_format, activation=mixmul.ReLU2())
        assert len(gpu.run(partial(experts, x, ids, torch.ones(40, 2)))) in (4, 5)
