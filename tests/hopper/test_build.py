"""Building the kernels, which needs NVRTC and no GPU."""

import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import torch

pytest.importorskip("cuda.bindings")

from mixmul.formats import FORMATS, PAIRS, PLAIN
from mixmul.hopper import backend, moe_decode, quantize, route, router, traits
from mixmul.hopper.jit import compiler, kernel
from mixmul.tuning.backend import Gate
from mixmul.tuning.problem import Device, Problem, buckets

H200 = Device("NVIDIA H200", "sm_90", 132)
SERVED = [(w, x) for w, inputs in PAIRS.items() for x in inputs if backend.serves(w, x)]
MAIN = [("fp8_128x128", "fp8_1x128"), ("mxfp4", "fp8_1x128_e8m0")]


def problem_of(op, pair, m, n=2048, k=4096, fast=False, plain=False):
    layout = PLAIN if plain else backend.layout(*pair, H200, "halves" if op == "gate_up" else None)
    return Problem(op, *pair, layout, m, n, k, 1 if op == "gemm" else 16, fast)


def every_config(op, pair, **options):
    problems = [problem_of(op, pair, m, **options) for m in buckets(8192)]
    return list({config: (p, config) for p in reversed(problems) for config in backend.configs(p, H200)}.values())


def assert_builds_well(jobs, dtype=torch.bfloat16):
    with ThreadPoolExecutor() as pool:
        built = list(pool.map(lambda job: backend.build(*job, H200, dtype), jobs))
    assert [(job, each) for job, kernels in zip(jobs, built, strict=True) for each in kernels if each.spills] == []
    logs = {
        k.name: binary.log for k in kernel._kernels.values() for binary in k._binaries.values() if "C75" in binary.log
    }
    assert logs == {}  # ptxas says so when it has to serialise MMAs, or ignores setmaxnreg


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs no GPU, and would only take its time")
class TestRegisters:
    @pytest.mark.sweep
    @pytest.mark.parametrize("op", ["gemm", "gate_up", "down"])
    @pytest.mark.parametrize("pair", MAIN, ids=str)
    def test_every_config_of_the_main_formats(self, op, pair):
        assert_builds_well(every_config(op, pair))

    @pytest.mark.sweep
    def test_a_config_of_every_other_kind(self):
        draw = random.Random(0)
        jobs = [draw.choice(every_config(draw.choice(["gemm", "gate_up", "down"]), pair)) for pair in SERVED]
        plain = [*MAIN, ("int4_1x32", None), ("int4_1x32_bf16", None), ("int4_1x32_f16", None)]
        jobs += [draw.choice(every_config("gemm", pair, plain=True)) for pair in plain]
        jobs += [every_config("gemm", ("fp8_row", "fp8_row"), fast=True)[0], every_config("gate_up", MAIN[0], n=704)[0]]
        assert_builds_well(jobs[::2], torch.float16)
        assert_builds_well(jobs[1::2], torch.float32)

    @pytest.mark.parametrize(("pair", "experts"), list(zip(MAIN, (256, 128), strict=True)), ids=str)
    def test_a_whole_block(self, pair, experts):
        problem = problem_of("gate_up", pair, 8)
        config = next(c for c in backend.configs(problem, H200) if isinstance(c, traits.DecodeConfig))
        gate = Gate(torch.empty(experts, 4096, dtype=torch.bfloat16), None, None, torch.float32, False, 8)
        kernels = moe_decode.kernels(problem, config, torch.bfloat16, route.lane_experts(experts))
        kernels += [each for tokens in (1, 64, 2048) for each in router.kernels(gate, tokens, torch.bfloat16)]
        assert [each.built().spills for each in kernels] == [0] * len(kernels)

    def test_quantizers(self):
        rope = quantize.kernel(
            "fp8_1x128_e8m0", torch.bfloat16, False, quantize.Rotation("WHOLE_PAIRS", "F32", 512, 64)
        )
        kernels = [rope, *(quantize.kernel(format, torch.bfloat16) for format in FORMATS if not FORMATS[format].half)]
        assert [each.built().spills for each in kernels] == [0] * len(kernels)


def test_every_problem_has_a_config_that_fits():
    draw = random.Random(1)
    for _ in range(400):
        m, n, k = (round(2 ** draw.uniform(0, 18)) for _ in range(3))
        op, pair = draw.choice(["gemm", "bmm", "grouped_gemm", "gate_up", "down"]), draw.choice(SERVED)
        problem = problem_of(op, pair, m, 2 * n, k, draw.random() < 0.3)
        configs = backend.configs(problem, H200)
        assert configs, problem
        for config in (config for config in configs if isinstance(config, traits.Config)):
            assert traits.shared_bytes(traits.traits_of(problem), config) <= traits.SHARED_LIMIT
            assert config.split_k <= -(-k // traits.traits_of(problem).k_block)  # so that each CTA has a K block


SOURCE = 'extern "C" __global__ void kernel(int* out) { *out = 7; }'


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MIXMUL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_the_cache_is_used_and_keyed_by_source_flags_and_compiler(cache, monkeypatch):
    first = compiler.compiled(SOURCE)
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "_run_nvrtc", None)
        assert compiler.compiled(SOURCE) == first and first.registers > 0
    assert compiler.compiled(SOURCE.replace("7", "8")).cubin != first.cubin
    monkeypatch.setattr(compiler, "FLAGS", (*compiler.FLAGS, "-lineinfo"))
    compiler.compiled(SOURCE)
    monkeypatch.setattr(compiler, "version", lambda: (12, 0))
    compiler.compiled(SOURCE)
    assert len(list(cache.rglob("*.bin"))) == 4


def test_eight_processes_share_an_empty_cache(cache):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["mixmul"])
    setting = "MIXMUL_CACHE", str(cache)
    with ProcessPoolExecutor(8, context, exec, ("import os; os.environ[{!r}] = {!r}".format(*setting),)) as pool:
        cubins = {binary.cubin for binary in pool.map(compiler.compiled, [SOURCE] * 32)}
    assert cubins == {compiler.compiled(SOURCE).cubin}
    assert len(list((cache / "hopper").iterdir())) == 1


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_file_cut_short_is_built_again(cache, kept):
    whole = compiler.compiled(SOURCE).cubin
    (file,) = cache.rglob("*.bin")
    size = file.stat().st_size
    file.write_bytes(file.read_bytes()[: int(size * kept)])
    assert compiler.compiled(SOURCE).cubin == whole
    assert file.stat().st_size > size * kept


def test_a_cache_that_cannot_be_written(cache):
    cache.write_text("a file in the folder's place, which stops even root")
    assert compiler.compiled(SOURCE).cubin.startswith(b"\x7fELF")


def test_a_build_that_fails_shows_the_log(cache):
    with pytest.raises(RuntimeError, match="undefined"):
        compiler.compiled(SOURCE.replace("7", "seven"))


def test_kernels_that_differ_only_in_generated_text_are_not_taken_for_one_another():
    weights = "fp8_row", "int8_row"  # With 16-bit tokens, only their dequantising functions differ.
    first, second = (
        moe_decode.kernels(problem_of("gate_up", (w, None), 8), traits.DecodeConfig(4, 2), torch.bfloat16)
        for w in weights
    )
    assert not set(first) & set(second)


def test_a_layer_is_built_with_the_top_k_of_few_tokens_and_of_many():
    problem = problem_of("down", MAIN[0], 8)
    rule = route.Rule(problem.groups, 2, "softmax", 1, 1, True, 1.0)
    built = backend.build(problem, backend.configs(problem, H200)[0], H200, torch.bfloat16)
    routes = [each for each in built if each.name == "mixmul_route"]
    assert sorted(routes) == sorted(rule.kernel(tokens, False).built() for tokens in (1, 32768))
