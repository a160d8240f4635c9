"""Real vLLM on the CPU, with `--quantization mixmul`, against transformers."""

import os

os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_CPU_OMP_THREADS_BIND="nobind", VLLM_ENABLE_V1_MULTIPROCESSING="0")
os.environ.update(VLLM_ALLOW_INSECURE_SERIALIZATION="1", VLLM_CPU_CI_ENV="1")

import json
import logging
import multiprocessing
import socket
import subprocess
import sys
import time
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import cpu_vllm
import hard_cases
import openai
import pytest
import torch
import vllm
from checkpoints import PROMPTS, SCHEMES, Checkpoint, reference
from vllm import LLM, EngineArgs, ModelRegistry, SamplingParams
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.plugins import load_general_plugins
from vllm.v1.executor import multiproc_executor

from mixmul.integrations.vllm import config as plugin

if vllm.__version__.startswith("0.26"):  # which has no latent attention for a CPU
    os.environ["VLLM_MLA_DISABLE"] = "1"
torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
load_general_plugins()
multiproc_executor.get_mp_context = lambda: multiprocessing.get_context("fork")
CLASSES = {"qwen3_moe": "Qwen3Moe", "deepseek_v2": "DeepseekV3", "gpt_oss": "GptOss"}
CLASSES |= {"mixtral": "Mixtral", "llama4": "Llama4"}
if find_spec("vllm.model_executor.models.qwen2_moe"):  # 0.36 runs transformers' own model
    CLASSES["qwen2_moe"] = "Qwen2Moe"
for module, name in CLASSES.items():
    # vLLM would otherwise start a process to inspect each class.
    model = getattr(import_module(f"vllm.model_executor.models.{module}"), f"{name}ForCausalLM")
    ModelRegistry.register_model(model.__name__, model)
    getattr(import_module("transformers"), model.__name__)
for module in "vllm.v1.worker.cpu_worker", "vllm.v1.engine.core", "mixmul.integrations.vllm.layers":
    import_module(module)

BY_TENSOR = {"tensor_parallel_size": 2}
BY_EXPERT = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
RANKS = {"alone": {}, "by-tensor": BY_TENSOR, "by-expert": BY_EXPERT}
ATTENTION = {"qkv_proj", "o_proj"}
MODELS = [("qwen3_moe", "fp8-block", set()), ("deepseek_v3", "fp8-block", set()), ("gpt_oss", "mxfp4", ATTENTION)]
ON_A_CPU = {
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"ir_op_priority": {"rms_norm": ["native"], "fused_add_rms_norm": ["native"]}},
    "kv_cache_memory_bytes": 1 << 25,
    "gpu_memory_utilization": 0.01,
    "max_num_batched_tokens": 256,
    "max_num_seqs": 4,
}


def start(checkpoint, compiled=False, **options):
    torch.compiler.set_stance("default" if compiled else "force_eager")
    settings = dict(quantization="mixmul", skip_tokenizer_init=True, enforce_eager=not compiled, max_model_len=128)
    return LLM(checkpoint.path, **ON_A_CPU | settings | {"enable_prefix_caching": False} | options)


def answers(llm, prompts=PROMPTS):
    """For each prompt, with what is decoded after it: the tokens, and the log-probability of all but the first."""
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    found = []
    for result in llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False):
        tokens = [*result.prompt_token_ids, *result.outputs[0].token_ids]
        tables = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
        found.append((tokens, [table[token].logprob for token, table in zip(tokens[1:], tables, strict=True)]))
    return found


def sources(model):
    """Of the layers that mixmul serves, by name."""
    methods = {name: getattr(layer, "quant_method", None) for name, layer in model.named_modules()}
    return {name: method.served.source for name, method in methods.items() if hasattr(method, "served")}


def notes(model):
    return {model.get_submodule(name).quant_method.served.note for name in sources(model)} - {""}


def block_tensor_types(model):
    blocks = (getattr(model.get_submodule(name).quant_method, "block", None) for name in sources(model))
    return {type(held) for block in blocks if block for held in block.block.tensors if held is not None}


def addresses(model):
    return {name: held.data_ptr() for name, held in model.named_parameters() if "mixmul_" in name}


def leaves_left(model):
    """The last names of the linears and experts that mixmul does not serve."""
    layers = {name for name, layer in model.named_modules() if isinstance(layer, LinearBase | RoutedExperts)}
    return {name.rpartition(".")[2] for name in layers - sources(model).keys()} - {"gate", "router"}


def check(llm, checkpoint, left=frozenset()):
    assert llm.apply_model(leaves_left)[0] == left
    gap = checkpoint.gap(answers(llm))
    print(f"GAP {gap:.4f}")
    assert gap < checkpoint.tolerance


def model_of(llm):
    return llm.apply_model(lambda model: model)[0]


def logged():
    """The lines from now on. A handler would not last, since vLLM sets its loggers up as it starts."""
    lines = []
    logging.Logger.handle = lambda _, record: lines.append(record.getMessage())
    return lines


@pytest.mark.parametrize("scheme", [name for name in SCHEMES if name != "mxfp4"])
def test_each_scheme(tmp_path, scheme):
    checkpoint = Checkpoint(tmp_path, "qwen3_moe", scheme)
    llm = start(checkpoint)
    check(llm, checkpoint, ATTENTION if scheme == "floats" else set())

    model = model_of(llm)
    runner = model.model.layers[1].mlp.experts
    layer = runner.routed_experts
    hard_cases.check_experts(
        checkpoint,
        layer.quant_method.served.module,
        lambda x, ids, weights: layer.quant_method.apply(layer, x, weights, ids, None, None),
        model.load_weights,
        runner.get_expert_weights(),
    )


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize(("kind", "scheme", "left"), MODELS)
def test_each_model(tmp_path, kind, scheme, left, ranks):
    """DeepSeek-V3's routed experts are scaled by 2.5, once, and its shared expert is not."""
    checkpoint = Checkpoint(tmp_path, kind, scheme)
    llm = start(checkpoint, **RANKS[ranks])
    check(llm, checkpoint, left)
    # Two ranks cut DeepSeek's shared expert inside a block, so it stays two linears.
    fused = {"qwen3_moe": "router", "gpt_oss": "top-k"}.get(kind, "router" + " and shared expert" * (ranks == "alone"))
    assert llm.apply_model(notes)[0] == {f" with {fused}"}
    assert llm.apply_model(block_tensor_types)[0] <= {torch.Tensor, torch.nn.Parameter}  # so that calls are remembered


@pytest.mark.parametrize(("ranks", "scheme"), [("by-tensor", "compressed-int4-zeros"), ("by-expert", "modelopt-nvfp4")])
def test_the_shared_expert_counts_once(tmp_path, ranks, scheme):
    checkpoint = Checkpoint(tmp_path, "deepseek_v3", scheme, change=hard_cases.zero_routed_experts)
    check(start(checkpoint, **RANKS[ranks]), checkpoint)


@pytest.mark.parametrize(
    ("kind", "scheme", "ranks"),
    [("mixtral", "gptq", "alone"), ("qwen2_moe", "gptq", "alone"), ("llama4_text", "floats", "by-expert")],
)
def test_other_layouts_of_a_block(tmp_path, kind, scheme, ranks):
    """Other names; a gated shared expert, and routers that the config does not list; weights on an expert's input."""
    checkpoint = Checkpoint(tmp_path, kind, scheme)
    left = {"shared_expert_gate"} if kind == "qwen2_moe" and kind in CLASSES else set()  # else no layer of vLLM's
    left |= ATTENTION | {"gate_up_proj", "down_proj"} if scheme == "floats" else set()
    check(start(checkpoint, **RANKS[ranks]), checkpoint, left)


def placement(worker):
    (state,) = worker.model_runner.eplb_state.model_states.values()
    return state.physical_to_logical_map.tolist()


@pytest.mark.skipif(not find_spec("vllm.v1.worker.cpu_model_runner"), reason="this CPU runner cannot rebalance")
def test_redundant_experts_are_rebalanced(tmp_path):
    cpu_vllm.allow_rebalancing()
    checkpoint = Checkpoint(tmp_path, "deepseek_v3", "compressed-int4-zeros")
    balancing = dict(
        num_redundant_experts=2, window_size=2, step_interval=3, use_async=False, communicator="torch_gloo"
    )
    llm = start(checkpoint, **BY_EXPERT, enable_eplb=True, eplb_config=balancing)
    before = llm.collective_rpc(placement)
    check(llm, checkpoint)
    assert llm.collective_rpc(placement) != before
    check(llm, checkpoint)


@pytest.mark.parametrize("by_expert", [False, True])
def test_data_parallelism(tmp_path, by_expert):
    checkpoint, port = Checkpoint(tmp_path, "deepseek_v3", "compressed-int4"), str(free_port())
    context = multiprocessing.get_context("fork")
    results, done = context.SimpleQueue(), context.Barrier(2)

    def serve(rank):
        os.environ.update(VLLM_DP_RANK=rank, VLLM_DP_RANK_LOCAL=rank, VLLM_DP_SIZE="2", VLLM_DP_MASTER_PORT=port)
        os.environ.update(VLLM_DP_MASTER_IP="127.0.0.1")
        try:
            llm = start(checkpoint, enable_expert_parallel=by_expert)
            results.put(answers(llm, PROMPTS[:2] if rank == "0" else PROMPTS[2:]))
        except BaseException:
            results.put(None)
            raise
        done.wait()

    for rank in "01":
        context.Process(target=serve, args=(rank,)).start()
    for _ in range(2):
        assert (found := results.get()) and checkpoint.gap(found) < checkpoint.tolerance


@pytest.mark.parametrize(
    ("kind", "formats", "ranks", "left"),
    [
        ("deepseek_v3", {"experts": "mxfp4", "linears": "fp8_128x128"}, "by-tensor", {"kv_b_proj"}),
        ("gpt_oss", {"experts": "mxfp4"}, "alone", ATTENTION),
    ],
)
def test_floats_are_quantised_as_they_load(tmp_path, kind, formats, ranks, left):
    checkpoint = Checkpoint(tmp_path, kind, "floats", **formats)
    check(start(checkpoint, hf_overrides={"mixmul": formats}, **RANKS[ranks]), checkpoint, left)


@pytest.mark.parametrize(("kind", "scheme", "left"), MODELS)
def test_weights_reload_in_place(tmp_path, kind, scheme, left):
    """One of the models runs under torch.compile."""
    first, second = (Checkpoint(tmp_path / str(seed), kind, scheme, seed) for seed in range(2))
    llm, lines = start(first, compiled=kind == "qwen3_moe"), logged()
    check(llm, first, left)
    before = llm.apply_model(addresses)
    for name, held in model_of(llm).named_parameters():
        if "mixmul_" in name:  # as the deepest sleep leaves them
            held.data.fill_(0xFF)
    llm.collective_rpc("reload_weights", kwargs={"weights_path": second.path})
    check(llm, second, left)
    assert before[0] and llm.apply_model(addresses) == before
    assert any("Reloading" in line for line in lines)
    assert not [line for line in lines if "Failed to load" in line and ("Linear" in line or "Experts" in line)]


def test_there_is_one_copy_of_the_weights_and_one_line_in_the_log(tmp_path):
    checkpoint, lines = Checkpoint(tmp_path, "qwen3_moe", "fp8-block"), logged()
    model = model_of(start(checkpoint))
    held = sum(t.nbytes for t in (*model.model.layers.parameters(), *model.model.layers.buffers()) if t.itemsize == 1)
    stored = sum(t.nbytes for key, t in checkpoint.stored.items() if "_proj" in key)
    assert stored <= held < 1.01 * stored
    (line,) = [line for line in lines if "mixmul serves" in line]
    assert "2 MoE layers (fp8_128x128 × fp8_1x128) with router, 4 linears" in line
    assert "model.layers.0.mlp.gate and 1 more, because the weights are in floats" in line


def test_the_key_of_compiled_graphs_has_the_formats(tmp_path):
    llm = start(Checkpoint(tmp_path, "qwen3_moe", "fp8-block"))
    config = llm.llm_engine.vllm_config
    key_of = getattr(config, "compute_hash", None) or config.compile_factors  # its name in 0.36
    key, traced = str(key_of()), config.additional_config.pop("mixmul")
    assert "fp8_1x128" in str(traced) and str(key_of()) != key


def test_the_engines_switch_makes_layers_batch_invariant(tmp_path):
    """Only mixmul is shown the switch, since vLLM's own part in it needs a GPU."""
    assert vllm.envs.VLLM_BATCH_INVARIANT is False
    import_module("mixmul.integrations.vllm.layers").envs = SimpleNamespace(VLLM_BATCH_INVARIANT=True)
    model = model_of(start(Checkpoint(tmp_path, "qwen3_moe", "fp8-block")))
    methods = [model.get_submodule(name).quant_method for name in sources(model)]
    assert len(methods) == 6 and all(method.served.module.batch_invariant for method in methods)


def test_dummy_weights(tmp_path):
    llm = start(Checkpoint(tmp_path, "deepseek_v3", "fp8-block"), load_format="dummy")
    assert not llm.apply_model(leaves_left)[0]
    assert all(torch.tensor(found).isfinite().all() for _, found in answers(llm))


def test_without_the_flag_mixmul_serves_nothing(tmp_path):
    checkpoint = Checkpoint(tmp_path, "qwen3_moe", "fp8-block")
    config = EngineArgs(checkpoint.path, skip_tokenizer_init=True, max_model_len=128).create_engine_config()
    assert type(config.quant_config).__name__ == "Fp8Config"


def test_lora_on_experts_is_left_to_vllm(tmp_path):
    """Its own method for them needs a GPU, so that is stood in for."""

    def stock(self, layer, prefix):
        if prefix.endswith("experts"):
            raise LookupError(f"{prefix} came to vLLM")

    import_module("vllm.model_executor.layers.quantization.fp8").Fp8Config.get_quant_method = stock
    with pytest.raises(LookupError, match=r"layers\.0\.mlp\.experts came to vLLM"):
        start(Checkpoint(tmp_path, "qwen3_moe", "fp8-block"), enable_lora=True)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("model.layers.1.mlp.experts.2.up_proj.weight_scale_inv", r"expert 2\]\.w3\.weight was given weight, but not"),
        ("model.layers.1.self_attn.k_proj.", "no weights for output 256 of model.layers.1.self_attn.qkv_proj"),
    ],
)
def test_a_checkpoint_that_lacks_a_tensor_stops_the_start(tmp_path, key, message):
    checkpoint = Checkpoint(tmp_path, "qwen3_moe", "fp8-block")
    checkpoint.stored = {name: tensor for name, tensor in checkpoint.stored.items() if not name.startswith(key)}
    checkpoint.write()
    with pytest.raises(ValueError, match=message):
        start(checkpoint)


def test_bad_options_and_other_hooks_stop_the_start(tmp_path):
    checkpoint = Checkpoint(tmp_path, "qwen3_moe", "floats")
    for options, message in ({"expert": "mxfp4"}, "unknown field `expert`"), ({"experts": "fp4"}, "need one of"):
        with pytest.raises(ValueError, match=message):
            start(checkpoint, hf_overrides={"mixmul": options})
    plugin._HOOKS["vllm.model_executor.layers.linear:LinearMethodBase.apply"] = ["tokens"]
    with pytest.raises(RuntimeError, match=r"does not take tokens\. It is tested with vLLM 0\.26"):
        start(checkpoint)


def free_port():
    """The first of several, since vLLM also takes the next ones. They lie below those that connections are given."""
    for first in range(20000 + os.getpid() % 500 * 20, 32000, 20):
        with suppress(OSError):
            for port in range(first, first + 20):
                socket.create_server(("127.0.0.1", port)).close()
            return first


@pytest.mark.hub
def test_granite_answers_the_openai_client(tmp_path):
    name, port = "ibm-granite/granite-3.1-1b-a400m-instruct", free_port()
    options = ON_A_CPU | {"host": "127.0.0.1", "port": port, "max_model_len": 256, "quantization": "mixmul"}
    options |= {"hf_overrides": {"mixmul": {"experts": "fp8_128x128", "linears": "fp8_128x128"}}}
    flags = [f"--{k.replace('_', '-')}={json.dumps(v) if isinstance(v, dict) else v}" for k, v in options.items()]
    env = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "TORCHDYNAMO_DISABLE": "1", "OMP_NUM_THREADS": "2"}
    command = [Path(sys.executable).with_name("vllm"), "serve", name, "--enforce-eager", *flags]
    with (tmp_path / "log").open("w") as log:
        server = subprocess.Popen(command, env=env, stdout=log, stderr=log)
    while "Application startup complete" not in (said := (tmp_path / "log").read_text()):
        assert server.poll() is None, said[-4000:]
        time.sleep(1)
    assert "mixmul serves 24 MoE layers (fp8_128x128 × fp8_1x128) with top-k, 48 linears" in said

    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
    question = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "What is the capital of France?"},
    ]
    answer = client.chat.completions.create(model=name, messages=question, temperature=0, max_tokens=10)
    print("GAP", answer.choices[0].message.content)
    assert "Paris" in answer.choices[0].message.content


def test_the_tolerance_tells_the_faults_apart(tmp_path):
    checkpoint = Checkpoint(tmp_path, "deepseek_v3", "fp8-block")
    right = [(tokens, checkpoint.logprobs(tokens).tolist()) for tokens in PROMPTS]
    mlp = reference(checkpoint.folder).model.layers[1].mlp
    for down, factor in (
        (mlp.experts.down_proj, 2.5),
        (mlp.experts.down_proj, 0.4),
        (mlp.shared_experts.down_proj.weight, 2),
    ):
        down.data *= factor
        print("GAP", checkpoint.gap(right))
        assert checkpoint.gap(right) > 2.5 * checkpoint.tolerance
        down.data /= factor


def test_vllms_limit_on_splitting_is_raised_past_the_size_of_a_block():
    """A stand-in for CUDA's allocator says what vLLM has set."""
    asked, settings = [], {"max_split_size": 20 << 20, "PYTORCH_CUDA_ALLOC_CONF": "a:1,max_split_size_mb:20"}
    torch.cuda.is_initialized, torch.cuda.get_allocator_backend = lambda: True, lambda: "native"
    torch.cuda.memory._snapshot = lambda: {"allocator_settings": settings}
    torch._C._accelerator_setAllocatorSettings = asked.append
    for settings["max_split_size"] in 20 << 20, -1:
        import_module("mixmul.integrations.vllm.layers")._let_temporaries_be_reused()
    assert asked == ["a:1,max_split_size_mb:21"]
