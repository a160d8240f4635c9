"""The decode kernel: how its work is shared out, and on a GPU its results."""

import random

import pytest
import torch

pytest.importorskip("cuda.bindings")

import mixmul
from mixmul.formats import FORMATS, PAIRS, quantize
from mixmul.hopper import backend, moe_decode
from mixmul.hopper.configs import is_invariant
from mixmul.hopper.traits import SHARED_HALF, SHARED_LIMIT, Config, DecodeConfig, traits_of
from mixmul.testing import Trial, exact, memory
from mixmul.tuning.choice import forced
from mixmul.tuning.problem import Device, Problem

H200, GPU = Device("NVIDIA H200", "sm_90", 132), torch.device("cuda")
FP8, E8M0 = ("fp8_128x128", "fp8_1x128"), ("fp8_128x128_e8m0", "fp8_1x128_e8m0")
MXFP4, WEIGHT_ONLY = ("mxfp4", "fp8_1x128_e8m0"), ("mxfp4", None)
SERVED = [(w, x) for w, inputs in PAIRS.items() for x in inputs if backend.serves(w, x)]


def problems(pair, pairs, experts, hidden, inner, pairing="halves", **options):
    layouts = [backend.layout(*pair, H200, each) for each in (pairing, None)]
    options["activation"] = "swiglu" if pairing else "relu2"
    return (
        Problem("gate_up", *pair, layouts[0], pairs, (1 + bool(pairing)) * inner, hidden, experts, **options),
        Problem("down", *pair, layouts[1], pairs, hidden, inner, experts, **options),
    )


def config_of(pair, **options):
    legal = backend.configs(problems(pair, 1, 1, 128, 128, **options)[0], H200)
    (config,) = (config for config in legal if isinstance(config, DecodeConfig))
    return config


INVARIANT = [pair for pair in SERVED if is_invariant(traits_of(problems(pair, 1, 1, 128, 128)[0]), config_of(pair))]


def test_every_cta_has_work_and_no_more_than_it_holds():
    draw, fitted = random.Random(0), 0
    for _ in range(2000):
        count, slots, sms = draw.randint(1, 64), draw.randint(1, 33), draw.choice([78, 114, 132])
        hidden, inner = (round(2 ** draw.uniform(0, 14.5)) for _ in range(2))
        pair, pairing = draw.choice(SERVED), draw.choice(["halves", None])
        zeros = FORMATS[pair[0]].extra == "zero" and draw.random() < 0.5
        for problem in problems(pair, count, 16, hidden, inner, pairing, zeros=zeros):
            if not (work := moe_decode.Work.of(problem, slots)).fits:
                continue
            fitted, shares = fitted + 1, work.shares(count, sms)
            strips = len(range(0, work.units, shares)) * (1 + problem.gated)
            size, places = work.shared_memory(config_of(pair, zeros=zeros), shares, biased=True)
            assert 1 <= shares <= work.units
            assert strips <= moe_decode.MOST_STRIPS
            assert strips * work.windows <= moe_decode.MOST_ITEMS
            assert places["planes"] >= 16  # four for each warpgroup, which wide rows need
            assert places["parts_at"] + 256 * places["planes"] <= size <= SHARED_LIMIT
    assert fitted > 2000


@pytest.mark.parametrize(
    ("pair", "layer"),
    [(FP8, (8, 2048, 768)), (FP8, (9, 7168, 256)), (MXFP4, (4, 2880, 2880)), (MXFP4, (6, 4096, 2048))],
    ids=str,
)
def test_down_can_start_beside_gate_up_in_the_main_models(pair, layer):
    slots, *sizes = layer
    for problem, count in zip(problems(pair, slots, 128, *sizes), (slots, 1), strict=True):
        work = moe_decode.Work.of(problem, slots)
        assert work.shared_memory(config_of(pair), work.shares(count, 132), biased=True)[0] == SHARED_HALF


def test_it_is_invariant_with_8_bit_tokens_unless_they_accumulate_fast():
    assert [(w, x) for w, x in SERVED if x not in (None, "mxfp8")] == INVARIANT
    fast, _ = problems(("fp8_row", "fp8_row"), 8, 128, 2048, 768, fast_accumulate=True, batch_invariant=True)
    assert all(isinstance(config, Config) for config in backend.configs(fast, H200))


@pytest.mark.gpu
class TestResults:
    @pytest.fixture(autouse=True)
    def decoded(self, monkeypatch):
        if torch.version.hip or torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("needs a Hopper GPU")
        plans, plan = [], moe_decode.launches
        monkeypatch.setattr(moe_decode, "launches", lambda *arguments: plans.append(arguments) or plan(*arguments))
        backend.moe._plan.cache_clear()
        yield
        assert plans

    def verify(self, pair, tokens, top_k, experts, hidden, inner, pairing, dtypes=(torch.bfloat16,), **options):
        problem, _ = problems(pair, tokens * top_k, experts, hidden, inner, pairing, **options)
        failure = Trial(problem, "hopper", GPU, top_k=top_k).verify(config_of(pair, **options), dtypes, launches=6)
        assert not failure, str(failure)

    @pytest.mark.parametrize("pair", SERVED, ids=str)
    def test_every_pair_of_formats(self, pair):
        self.verify(pair, 2, 3, 8, 1184, 480, "halves")

    @pytest.mark.parametrize(
        "pair",
        [
            *((name, None) for name in ("int4_1x32", "int4_1x32_bf16", "int4_1x64_f16", "int4_1x128", "int4_row")),
            ("int4_1x128_f16", "fp8_row"),
            ("int4_row", "fp8_1x128"),
        ],
        ids=str,
    )
    def test_zero_points(self, pair):
        self.verify(pair, 2, 3, 8, 1184, 480, "interleaved", zeros=True)

    @pytest.mark.parametrize("pair", [FP8, ("fp8_row", "fp8_row"), ("nvfp4", None), ("bfloat16", None)], ids=str)
    def test_an_activation_with_no_gate(self, pair):
        self.verify(pair, 2, 5, 8, 1184, 736, None)

    @pytest.mark.parametrize("pair", [("int4_1x32_bf16", None), ("bfloat16", None), FP8], ids=str)
    def test_the_longest_tokens(self, pair):
        self.verify(pair, 1, 8, 12, 7168, 2048, "halves")

    @staticmethod
    def random_case(pair, tokens, top_k, experts, hidden, inner, wide=False):
        torch.manual_seed(0)
        shapes = (experts, 2 * inner, hidden), (experts, hidden, inner)
        matrices = [quantize(torch.randn(shape, device=GPU) / shape[2] ** 0.5, pair[0]) for shape in shapes]
        for w in matrices if wide else ():
            w.scale[1:, 5::237, 1] -= 20
        biases = (torch.randn(shape[:2], device=GPU) for shape in shapes)
        x, add = torch.randn(2, tokens, hidden, device=GPU).bfloat16()
        weights, ids = torch.rand(tokens, experts, device=GPU).topk(top_k)
        return mixmul.Experts(*matrices, *biases, input_format=pair[1], batch_invariant=True), x, ids, weights, add

    def assert_has_the_tiled_bits(self, pair, experts, *arguments, dtypes=(torch.bfloat16,), **options):
        first, second = (
            next(c for c in backend.configs(problem, H200) if isinstance(c, Config))
            for problem in experts.layer.problems(16)
        )
        for dtype in dtypes:
            got, want = torch.zeros(2, *arguments[0].shape, dtype=dtype, device=GPU)
            memory.poison_free_memory(GPU)
            with forced(gate_up=config_of(pair)):
                experts(*arguments, **options, out=got)
            with forced(gate_up=first, down=second):
                experts(*arguments, **options, out=want)
            live = int(options.get("count", len(got)))
            assert want.isfinite().all()
            assert torch.equal(got[:live], want[:live]), f"{(got != want).float().mean():.2%} differ"

    @pytest.mark.parametrize(
        "pair",
        [
            *(FP8, E8M0, MXFP4, ("fp8_128x128", "fp8_row"), ("fp8_row", "fp8_row"), ("fp8_tensor", "fp8_1x128")),
            *(("int8_row", "int8_row"), ("mxfp4", "fp8_row"), ("int4_row", "fp8_row")),
            *(("int4_1x128_bf16", "fp8_row"), ("int4_1x128", "fp8_1x128")),
        ],
        ids=str,
    )
    def test_random_data_gets_the_bits_of_the_tiled_layer(self, pair):
        self.assert_has_the_tiled_bits(pair, *self.random_case(pair, 2, 5, 8, 2336, 736))

    @pytest.mark.parametrize("pair", [FP8, MXFP4], ids=str)
    def test_so_does_a_layer_of_several_rounds(self, pair):
        case = self.random_case(pair, 3, 6, 6, 4096, 3072, wide=pair == MXFP4)
        self.assert_has_the_tiled_bits(pair, *case, dtypes=(torch.bfloat16, torch.float32))

    @pytest.mark.parametrize("pair", [FP8, MXFP4], ids=str)
    @pytest.mark.parametrize("tokens", [1, 5, 16])
    def test_any_number_of_live_pairs(self, pair, tokens):
        """One in eight is expected."""
        experts, x, ids, weights, add = self.random_case(pair, tokens, 8, 8, 4096, 1056)
        for local in 0, 1, 3, 8:
            expert_map = torch.full((64,), -1, device=GPU)
            expert_map[:local] = torch.arange(local).flip(0)
            options = {"expert_map": expert_map, "count": torch.tensor(max(tokens - local % 2, 1), device=GPU)}
            self.assert_has_the_tiled_bits(pair, experts, x, ids, weights, add, **options)

    @pytest.mark.parametrize("pair", [FP8, E8M0, MXFP4, WEIGHT_ONLY], ids=str)
    @pytest.mark.parametrize(
        "layer",
        [
            (1, 8, 24, 2048, 768, "halves"),
            (1, 4, 12, 2880, 1440, "interleaved"),
            (3, 6, 16, 4192, 736, "halves"),
            (16, 1, 8, 160, 32, "interleaved"),
            (4, 16, 40, 1184, 480, "halves"),
            (2, 2, 4, 8192, 4096, "halves"),
        ],
        ids=str,
    )
    def test_exact(self, pair, layer):
        self.verify(pair, *layer, dtypes=(torch.bfloat16, torch.float32))

    @pytest.mark.parametrize("sizes", [(2, 1, "interleaved"), (37, 5, "interleaved"), (131, 264, "halves")], ids=str)
    def test_sizes_that_no_strip_divides(self, sizes):
        self.verify(FP8, 7, 2, 3, *sizes)

    @pytest.mark.parametrize("pair", [MXFP4, WEIGHT_ONLY], ids=str)
    def test_rows_of_a_wide_range(self, pair):
        layer, tokens = exact.Maker(GPU).layer(*pair, 4, 1184, 480)
        x, ids, weights = tokens(2), torch.tensor([[0, 1], [2, 3]], device=GPU), torch.ones(2, 2, device=GPU)
        x[:, 32:64], layer.gate_up_bias[:, 32:64] = 0, -1000  # so the second block of both products meets only zeros
        for w in (layer.gate_up, layer.down):
            w.scale[1:3, 5::237, 1] += 20
        experts = mixmul.Experts(*layer[:4], activation=layer.activation, input_format=pair[1])
        with forced(gate_up=config_of(pair)):
            got = experts(x, ids, weights, out=torch.full(x.shape, torch.nan, device=GPU))
        assert torch.equal(got, exact.layer_result(layer, x, ids, weights)[0])

    def test_an_expert_past_2_32_bytes(self):
        """Only the last of 260 experts holds anything."""
        last, tokens = exact.Maker(GPU).layer(*FP8, 1, 4096, 2048)
        x, ids, weights = tokens(1), torch.zeros(1, 1, dtype=torch.int32, device=GPU), torch.ones(1, 1, device=GPU)

        def after_many(t):
            many = t.new_empty(260, *t.shape[1:])
            many[-1] = t[0]
            return many

        packed = [w.in_layout(p.layout) for w, p in zip(last[:2], problems(FP8, 1, 1, 4096, 2048), strict=True)]
        stacks = [
            mixmul.QTensor.wrap(after_many(w.data), after_many(w.scale), w.format, (260, *w.shape[1:]), w.layout)
            for w in packed
        ]
        layer, got = type(last)(*stacks, *map(after_many, last[2:4]), *last[4:]), torch.empty(x.shape, device=GPU)
        with forced(gate_up=config_of(FP8)):
            backend.experts(layer, x, ids + 259, weights, None, None, None, 1, got)
        assert torch.equal(got, exact.layer_result(last, x, ids, weights)[0])
