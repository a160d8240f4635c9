"""Measures one model in vLLM on one GPU, as it is or with mixmul. `vllm_compare.py` starts these and takes turns.

It prints a JSON line whenever it knows more, and before each part that needs the GPU to itself it waits for a line.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import sys
import tempfile
import time
import traceback
from collections import defaultdict
from importlib import import_module

# Without these vLLM reports its usage, and probes outside addresses. They must be set before it is imported.
OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1"}
OFFLINE |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
SETTINGS = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # one process: the same batches on every run, and a model to inspect
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # greedy sampling does not use it
    "VLLM_DEEP_GEMM_WARMUP": "skip",  # build only the kernels that are used
    "VLLM_USE_DEEP_GEMM_E8M0": "0",  # keep the checkpoint's scales; it also lets stock fuse SwiGLU with quantising
}
VARIANTS = "stock", "cutlass", "mixmul", "invariant", "float32"  # cutlass is stock without DeepGEMM
CLASSES = {"qwen3_moe": "qwen3_moe", "gpt_oss": "gpt_oss", "deepseek_v3": "deepseek_v2"}
BATCHES, PROMPT, PREFILL = (1, 16, 64), 64, 4096
SHORT = 1000  # The host sets such a prompt's pace. As in a server, each has a length that none had before.
ROUNDS = 3  # The host's speed drifts, so each job is timed in several turns, between those of the others.


def prompts(config, count, length):
    seeded = random.Random(0)
    return [[seeded.randrange(min(100_000, config.vocab_size)) for _ in range(length)] for _ in range(count)]


def float32_logprobs(config, device):
    """What transformers makes of the decoded weights. They are made on the GPU, but run on the CPU."""
    import torch
    import transformers
    from vllm_models import tensors

    del config.quantization_config
    torch.set_num_threads(4)
    state = {name: tensor.cpu() for name, tensor in tensors(config, device, decoded=True)}
    model = getattr(transformers, config.architectures[0])
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    model = model.from_pretrained(None, config=config, state_dict=state, **options)
    tokens = torch.tensor(prompts(config, BATCHES[1], PROMPT))
    with torch.no_grad():
        return model(tokens).logits[:, :-1].log_softmax(-1).gather(2, tokens[:, 1:, None]).flatten().tolist()


class Engine:
    def __init__(self, args, config):
        import torch
        from vllm import LLM, ModelRegistry
        from vllm.model_executor.model_loader import register_model_loader
        from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
        from vllm_models import nbytes, tensors

        @register_model_loader("seeded")
        class Seeded(DummyModelLoader):
            def load_weights(loader, model, model_config):
                if args.device == "cuda" and not args.alone:  # Other jobs need the rest of the card.
                    total = torch.cuda.get_device_properties().total_memory
                    torch.cuda.set_per_process_memory_fraction(min((nbytes(floats) + 9e9) / total, 1.0))
                began = time.perf_counter()
                model.load_weights(tensors(floats, args.device))
                self.reserved = round(torch.cuda.max_memory_reserved() / 2**30, 1) if args.device == "cuda" else 0
                self.load_s = round(time.perf_counter() - began, 1)

        self.args, self.config, self.LLM = args, config, LLM
        self.samples, self.new_lengths = defaultdict(list), itertools.count(SHORT)
        self.folder = os.path.join(os.environ.setdefault("VLLM_CACHE_ROOT", tempfile.mkdtemp()), "model")
        floats = type(config).from_dict({k: v for k, v in config.to_dict().items() if k != "quantization_config"})
        module = import_module(f"vllm.model_executor.models.{CLASSES[config.model_type]}")
        ModelRegistry.register_model(config.architectures[0], getattr(module, config.architectures[0]))  # no subprocess

    def start(self):
        self.config.save_pretrained(self.folder)
        options = {"load_format": "seeded", "skip_tokenizer_init": True, "enable_prefix_caching": False}
        options |= {"max_model_len": PREFILL + 64, "max_num_batched_tokens": PREFILL, "max_num_seqs": max(BATCHES)}
        options |= {"compilation_config": {"cudagraph_capture_sizes": list(BATCHES)}}
        if self.args.variant in ("mixmul", "invariant"):
            options["quantization"] = "mixmul"
        if self.args.variant == "invariant" and self.config.model_type != "deepseek_v3":
            options["attention_config"] = {"backend": "FLASH_ATTN"}  # vLLM wants it named
        if not self.args.alone:  # Both pass checks of free memory that trip on a shared GPU.
            options |= {"kv_cache_memory_bytes": self.config.num_hidden_layers << 25, "gpu_memory_utilization": 0.01}
        self.llm = self.LLM(self.folder, **options | self.args.engine)

    def methods(self):
        """What vLLM chose, read from the running model."""

        def name(method):
            chosen = getattr(method, "experts_cls", None) or type(getattr(method, "fp8_linear", method))
            return getattr(method, "served", None) or chosen.__name__

        (model,) = self.llm.apply_model(lambda model: model)
        return sorted({str(name(m.quant_method)) for m in model.modules() if getattr(m, "quant_method", None)})

    def generate(self, batch, tokens, **options):
        from vllm import SamplingParams

        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **options)
        return self.llm.generate([{"prompt_token_ids": ids} for ids in batch], params, use_tqdm=False)

    def seconds(self, count, length, tokens):
        batch = prompts(self.config, count, length)
        began = time.perf_counter()
        self.generate(batch, tokens)
        return time.perf_counter() - began

    def speeds(self, repeats, steps):
        """Tokens a second, from these runs and those before.

        Decoding is the difference between the quickest long run and short one, so it holds no prefill. A prefill is the
        median: the quickest would be whichever began on a rested card, before its power limit lowered the clock.
        """
        found, samples = {}, self.samples
        for size in BATCHES:
            for tokens in 4, 4 + steps:
                samples[size, tokens] += [self.seconds(size, PROMPT, tokens) for _ in range(repeats)]
            found[f"decode_{size}"] = size * steps / (min(samples[size, 4 + steps]) - min(samples[size, 4]))
        for name, lengths in (f"prefill_{SHORT}", self.new_lengths), (f"prefill_{PREFILL}", itertools.repeat(PREFILL)):
            samples[name] += [n / self.seconds(1, n, 1) for n in itertools.islice(lengths, 6 * repeats)]
            found[name] = statistics.median(samples[name])
        return {name: round(speed, 1) for name, speed in found.items()}

    def memory(self):
        """What vLLM takes from the KV cache's share: all that torch holds beside that cache, and a prefill's peak."""
        import torch

        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        self.seconds(1, PREFILL, 1)
        cache = self.llm.llm_engine.vllm_config.cache_config.kv_cache_memory_bytes
        found = {"held": held - cache, "prefill": torch.cuda.max_memory_allocated() - held}
        return {name: round(size / 2**30, 2) for name, size in found.items()}

    def profiles(self):
        """For one step of each kind: each kernel's launches and microseconds, the longest first."""
        from torch.profiler import ProfilerActivity, profile

        found = {}
        for name, count, length, steps in *((f"decode_{n}", n, 1, 4) for n in BATCHES), ("prefill", 1, PREFILL, 1):
            with profile(activities=[ProfilerActivity.CUDA]) as profiled:
                self.generate(prompts(self.config, count, length), steps)
            kernels = [(e.key, e.count / steps, e.self_device_time_total / steps) for e in profiled.key_averages()]
            found[name] = sorted((kernel for kernel in kernels if kernel[2]), key=lambda kernel: -kernel[2])
        return found

    def logprobs(self, batch):
        results = self.generate(batch, 1, prompt_logprobs=0)
        pairs = (pair for r in results for pair in zip(r.prompt_token_ids[1:], r.prompt_logprobs[1:], strict=True))
        return [found[token].logprob for token, found in pairs]

    def drift(self, tokens=16):
        """Mean gaps in log-probability: from decoding to prefilling the same tokens, and from alone to among 4096."""
        ids, *others = prompts(self.config, PREFILL // PROMPT, PROMPT)
        made = self.generate([ids[:-tokens]], tokens, logprobs=0)[0].outputs[0]
        ids[-tokens:] = made.token_ids
        decoded = [found[token].logprob for token, found in zip(made.token_ids, made.logprobs, strict=True)]
        alone = self.logprobs([ids])
        among = self.logprobs([*others[:9], ids, *others[9:]])[9 * len(alone) : 10 * len(alone)]
        return {"decoding": gap(decoded, alone[-tokens:]), "batched": gap(alone, among)}


def gap(a, b):
    return round(sum(abs(x - y) for x, y in zip(a, b, strict=True)) / len(a), 5)


def attempt(function, *arguments):
    """For what is not worth losing the timings over."""
    try:
        return function(*arguments)
    except Exception:
        traceback.print_exc()


def await_turn(tell):
    tell(waiting=True)
    sys.stdin.readline()


def measure(args, tell):
    began = time.perf_counter()
    from transformers import AutoConfig
    from vllm_models import MODELS

    layers = {"num_hidden_layers": args.layers} if args.layers else {}
    config = AutoConfig.for_model(**MODELS[args.model] | layers | args.config | {"dtype": "bfloat16"})
    if args.variant == "float32":
        return tell(logprobs=float32_logprobs(config, args.device))
    engine = Engine(args, config)
    imports = time.perf_counter() - began
    if args.warm:
        await_turn(tell)
    began = time.perf_counter()
    engine.start()
    engine.generate(prompts(config, 1, PROMPT), 2)
    times = {"import": round(imports, 1), "start": round(time.perf_counter() - began, 1), "of it load": engine.load_s}
    if args.warm:
        cache = engine.llm.llm_engine.vllm_config.cache_config
        return tell(warm_s=times, **{"kv_tokens": cache.num_gpu_blocks * cache.block_size} if args.alone else {})
    tell(cold_s=times, loading_gib=engine.reserved, methods=attempt(engine.methods))
    if args.agreement:
        tell(logprobs=engine.logprobs(prompts(config, BATCHES[1], PROMPT)))
        return tell(drift=engine.drift())
    engine.speeds(1, 4)  # builds every kernel of stock's
    engine.samples.clear()
    for _ in range(ROUNDS):
        await_turn(tell)
        tell(speeds=engine.speeds(2, args.steps))
    await_turn(tell)
    tell(memory_gib=attempt(engine.memory))
    tell(profiles=attempt(engine.profiles))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=("qwen", "gpt-oss", "deepseek"))
    parser.add_argument("variant", choices=VARIANTS)
    parser.add_argument("--layers", type=int, help="by default all, or 16 of DeepSeek's")
    parser.add_argument("--steps", type=int, default=64, help="of decoding, to time")
    parser.add_argument("--agreement", action="store_true", help="give log-probabilities, and time nothing")
    parser.add_argument("--warm", action="store_true", help="measure only the start")
    parser.add_argument("--alone", action="store_true", help="let vLLM give the rest of the card to the KV cache")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--config", type=json.loads, default={}, help="JSON: changes to the model's config")
    parser.add_argument("--engine", type=json.loads, default={}, help="JSON: arguments of vllm.LLM")
    args = parser.parse_args()
    os.environ.update(OFFLINE | SETTINGS, VLLM_BATCH_INVARIANT=str(int(args.variant == "invariant")))
    if args.variant == "cutlass":
        os.environ["VLLM_USE_DEEP_GEMM"] = "0"
    out = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to stdout
    measure(args, lambda **found: print(json.dumps(found), file=out, flush=True))


if __name__ == "__main__":
    try:
        main()
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # vLLM's teardown is slow, and can hang after an error
