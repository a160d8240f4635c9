"""Bad input gets an error that names the argument, and nothing is written."""

import itertools
import random

import pytest
import torch

import mixmul
from mixmul import QTensor
from mixmul.ops import dispatch, overlap


def ones(*shape, dtype=torch.float32, device="cpu"):
    return torch.ones(shape, dtype=dtype, device=device)


def ints(*shape, device="cpu"):
    return ones(*shape, dtype=torch.int32, device=device)


def q(*shape, format="fp8_128x128"):
    return mixmul.quantize(ones(*shape), format)


FP8 = ones(8, 64, dtype=torch.float8_e4m3fn)
LAYER = mixmul.Experts(q(2, 64, 64), q(2, 64, 32), input_format="fp8_1x128")
GEMM = dict(
    w=[ones(8, 64), None, q(2, 2, 8, 64)],
    out=[ones(1), [0.0], ints(4, 8)],
    out_dtype=[torch.float64, torch.int32, "float32", torch.bfloat16],
    input_format=["fp9", "int8_row", "mxfp8", "fp8_128x128", "fp8_tensor", 8],
    fast_accumulate=["yes", None],
)
# For each callable: good arguments, and bad values for each of them.
CALLS = {
    "gemm": (
        mixmul.gemm,
        dict(x=ones(4, 64), w=q(8, 64), out=ones(4, 8)),
        GEMM
        | dict(
            x=[
                *(ones(4, 32), ones(), ints(4, 64), ones(4, 64, dtype=torch.float64), FP8, None),
                *(ones(4, 64, device="meta"), q(4, 64), q(4, 64, format="mxfp4"), q(4, 32, format="fp8_row")),
                *(q(4, 64, format="fp8_row").to("meta"), q(4, 64, format="fp8_row").in_layout("triton_rows")),
            ],
            bias=[ones(7), ones(1, 8), ints(8), ones(8, device="meta"), 1.0],
        ),
    ),
    "bmm": (
        mixmul.bmm,
        dict(x=ones(4, 2, 64), w=q(2, 8, 64), out=ones(4, 2, 8)),
        GEMM | dict(x=[ones(2, 4, 64), ones(4, 64), ones(4, 2, 32)], out=[ones(2, 4, 8)]),
    ),
    "grouped_gemm": (
        mixmul.grouped_gemm,
        dict(x=ones(4, 64), w=q(2, 8, 64), counts=ints(2), out=ones(4, 8)),
        GEMM
        | dict(
            x=[ones(4, 2, 64), ones(4, 32)],
            counts=[[2, 2], ones(2), ints(3), ints(2, device="meta")],
            expected_rows=[-1, 2.0, ints(1)],
        ),
    ),
    "experts": (
        LAYER,
        dict(x=ones(4, 64), ids=ints(4, 2), weights=ones(4, 2), out=ones(4, 64)),
        dict(
            x=[ones(4, 32), ones(1, 4, 64), ints(4, 64), q(4, 64, format="fp8_row"), ones(4, 64, device="meta")],
            ids=[ones(4, 2), ints(3, 2), ints(4), ints(4, 2, device="meta"), None],
            weights=[ints(4, 2), ones(4, 1), ones(4, 2, device="meta")],
            add=[ones(64), ints(4, 64), ones(4, 64, device="meta")],
            expert_map=[ones(2), ints(2, 1), ints(2, device="meta")],
            count=[3, ones(1), ints(2), ints(1, device="meta")],
            expected_rows=[-1, 0.5],
            out=[ones(4, 32), ints(4, 64), ones(4, 64, device="meta"), ones(1, 64).expand(4, 64)],
        ),
    ),
    "route": (
        mixmul.route,
        dict(logits=ones(4, 8), k=2, groups=2),
        dict(
            logits=[ints(4, 8), ones(), ones(4, 0), None],
            k=[-1, 5, 2.0, True],
            score=["relu", None],
            bias=[ones(4), ints(8), ones(8, device="meta")],
            groups=[0, 3],
            top_groups=[0, 3],
            renormalize=["no"],
            scale=[ones(1), None, torch.nan, torch.inf],
            ids=[ints(4, 3), ones(4, 2), ints(4, 2, device="meta")],
        ),
    ),
    "quantize": (
        mixmul.quantize,
        dict(x=ones(4, 64), format="mxfp4"),
        dict(x=[ones(64), ones(4, 48), ints(4, 64), FP8, q(4, 64)], format=["nvfp3", None, torch.float8_e4m3fn]),
    ),
    "inverse_rope_quantize": (
        mixmul.inverse_rope_quantize,
        dict(o=ones(4, 2, 64), positions=ints(4), cos=ones(9, 8), sin=ones(9, 8), groups=2, format="mxfp8"),
        dict(
            o=[ones(4, 128), ints(4, 2, 64), ones(4, 2, 48)],
            positions=[ints(3), ones(4), ints(4, device="meta")],
            cos=[ones(9, 33), ones(8), ones(0, 8), ints(9, 8)],
            sin=[ones(9, 4), ones(9, 8, device="meta")],
            groups=[0, 3],
            format=["mxfp4", "fp9"],
        ),
    ),
    "QTensor": (
        QTensor,
        dict(data=FP8, scale=ones(8, 2), format="mxfp8"),
        dict(
            data=[ones(8, 64), FP8.view(torch.uint8), FP8.view(torch.float8_e4m3fnuz), FP8[0], FP8[:, :48], None],
            scale=[
                *(ones(2, 8), ones(8), ints(8, 2), ones(8, 2, device="meta"), 1.0),
                *(ones(8, 2, dtype=torch.float64) * v for v in (3, 0, -1, torch.inf, 2.0**-128, 1 + 2.0**-40)),
            ],
            format=["fp8", None],
        ),
    ),
    "preshuffle": (mixmul.preshuffle, dict(w=q(8, 64)), dict(w=[ones(8, 64)], input_format=["mxfp4"])),
    "Linear": (
        mixmul.Linear,
        dict(w=q(8, 64)),
        dict(w=[ones(8, 64), q(2, 8, 64)], bias=[ones(7), ones(8, device="meta")], input_format=["int8_row"]),
    ),
    "Experts": (
        mixmul.Experts,
        dict(gate_up=q(2, 64, 64), down=q(2, 64, 32)),
        dict(
            gate_up=[ones(2, 64, 64), q(64, 64), q(2, 63, 64)],
            down=[q(2, 32, 64), q(3, 64, 32), q(2, 64, 32, format="mxfp4"), q(2, 64, 32).to("meta")],
            gate_up_bias=[ones(64), ints(2, 64)],
            down_bias=[ones(2, 32), ones(2, 64, device="meta")],
            interleaved=["halves"],
            input_format=["mxfp8"],
            activation=["silu", torch.nn.SiLU()],
        ),
    ),
    "SwiGLU": (mixmul.SwiGLU, {}, dict(alpha=[None, torch.nan], limit=[0, -1, torch.nan, "7"], up_offset=[torch.inf])),
}


@pytest.mark.parametrize(("call", "argument"), [(call, name) for call, row in CALLS.items() for name in row[2]])
def test_the_error_names_the_argument(call, argument):
    function, good, bad = CALLS[call]
    function(**good)
    out = good.get("out", ones(1)).fill_(7)
    for value in bad[argument]:
        with pytest.raises((TypeError, ValueError), match=rf"\b{argument}\b"):
            function(**good | {argument: value})
        assert (out == 7).all()


def test_an_activation_format_is_no_weight():
    with pytest.raises(ValueError, match="weight has format 'fp8_1x128'"):
        mixmul.gemm(ones(4, 64), q(8, 64, format="fp8_1x128"))


def test_a_backend_that_cannot_run_raises():
    with pytest.raises(ValueError, match="backend is 'cuda'"), mixmul.backend("cuda"):
        pass
    for name in ("hopper", "triton"):
        with pytest.raises(ValueError, match=f"backend '{name}' needs"), mixmul.backend(name):
            mixmul.gemm(ones(4, 64), q(8, 64))
    with pytest.raises(ValueError, match="the tensors are on xpu"):
        mixmul.ops.backend_for(torch.device("xpu", 0), "mxfp4", None)


def test_out_may_not_overlap_an_input():
    memory, w, stacked = ones(1024), q(8, 64), q(2, 8, 64)
    out, wide = memory[:32].view(4, 8), memory[:256].view(4, 64)
    x, ids, weights = ones(4, 64), ints(4, 2), ones(4, 2)
    calls = [
        ("x", lambda: mixmul.gemm(memory[31:287].view(4, 64), w, out=out)),
        ("x", lambda: mixmul.gemm(QTensor(FP8[:4], memory[:4], "fp8_row"), w, out=out)),
        ("w", lambda: mixmul.gemm(x, QTensor(memory[:128].view(FP8.dtype).view(8, 64), w.scale, w.format), out=out)),
        ("bias", lambda: mixmul.gemm(x, w, out[3], out=out)),
        ("counts", lambda: mixmul.grouped_gemm(x, stacked, memory[:2].view(torch.int32), out=out)),
        ("x", lambda: LAYER(wide, ids, weights, out=wide)),
        ("add", lambda: LAYER(x, ids, weights, add=wide, out=wide)),
        ("weights", lambda: LAYER(x, ids, wide[:, :2], out=wide)),
    ]
    for name, call in calls:
        with pytest.raises(ValueError, match=f"out overlaps {name};"):
            call()
        assert (memory == 1).all()


def test_out_may_interleave_with_an_input():
    both = ones(4, 72)
    mixmul.gemm(both[:, :64], q(8, 64, format="mxfp4"), out=both[:, 64:])
    assert torch.equal(both, torch.cat([ones(4, 64), 64 * ones(4, 8)], dim=1))


def test_overlap_is_judged_exactly_for_random_views():
    rng, memory, verdicts = random.Random(0), torch.zeros(256), set()

    def view(dtype):
        shape = [rng.randint(1, 3) for _ in range(rng.randint(1, 3))]
        t = memory.view(dtype).as_strided(shape, [rng.randint(0, 9) for _ in shape], rng.randint(0, 30))
        elements = (
            sum(i * s for i, s in zip(at, t.stride(), strict=True)) for at in itertools.product(*map(range, shape))
        )
        return t, [t.data_ptr() + element * t.itemsize + byte for element in elements for byte in range(t.itemsize)]

    for _ in range(1000):
        (out, written), (x, read) = view(torch.float32), view(torch.float16)
        verdict = "must not overlap" if len(set(written)) < len(written) else set(written) & set(read) and "overlaps x"
        verdicts.add(verdict or None)
        if verdict:
            with pytest.raises(ValueError, match=verdict):
                overlap.claim(out, x=x)
        else:
            overlap.claim(out, x=x)
    assert len(verdicts) == 3


@pytest.mark.parametrize("format", ["int4_1x32_bf16", "int8_1x128_bf16"])
def test_a_bfloat16_scale_past_the_limit_is_refused_when_loaded_for_hopper(format, monkeypatch):
    good, bad = q(8, 128, format=format), q(8, 128, format=format)
    good.scale[3], bad.scale[3] = 2.0**34, -(2.0**35)
    elsewhere = mixmul.Linear(bad)
    monkeypatch.setattr(dispatch, "layout_on", lambda *args: "hopper16")
    linear = mixmul.Linear(good)
    state = linear.state_dict() | {"weight_scale": bad.scale}
    for load in mixmul.preshuffle, mixmul.Linear, linear.load_weight:
        with pytest.raises(ValueError, match=r"scale of 2\^35"):
            load(bad)
        with pytest.raises(ValueError, match=r"scale of 2\^35"):
            load(bad.in_layout("triton_rows_run2"))
    with pytest.raises(ValueError, match=r"scale of 2\^35"):
        elsewhere._apply(torch.clone)  # as `cuda` moves it
    assert elsewhere.state_dict()["weight_scale"].equal(bad.scale)
    for assign in False, True:
        with pytest.raises(RuntimeError, match=r"scale of 2\^35"):
            linear.load_state_dict(state, assign=assign)
    assert linear.weight.plain().scale.equal(good.scale)
    # Memory that is yet to be loaded may hold anything.
    for unloaded in mixmul.Linear(QTensor.empty((8, 128), format, "meta")), elsewhere:
        unloaded._apply(lambda part: torch.full_like(part, 0x7070 if part.dtype == torch.int16 else 0, device="cpu"))
        unloaded.load_weight(good)
        assert unloaded.weight.plain().scale.equal(good.scale)
