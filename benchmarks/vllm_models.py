"""Published models' shapes with seeded random weights, as a stream of checkpoint tensors that is made on the GPU."""

import zlib

import torch
from transformers import AutoModelForCausalLM

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MODELS = {
    "qwen": {  # Qwen3-30B-A3B-FP8
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        **{"num_hidden_layers": 48, "hidden_size": 2048, "moe_intermediate_size": 768, "vocab_size": 151936},
        **{"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "rope_theta": 1e6},
        **{"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True, "max_position_embeddings": 40960},
        "quantization_config": FP8 | {"modules_to_not_convert": [f"model.layers.{i}.mlp.gate" for i in range(48)]},
    },
    "gpt-oss": {  # gpt-oss-20b. The rest is transformers' default.
        "model_type": "gpt_oss",
        "architectures": ["GptOssForCausalLM"],
        **{"num_hidden_layers": 24, "num_local_experts": 32, "swiglu_limit": 7.0},
        "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
    },
    "deepseek": {  # One rank's share of DeepSeek-V3 over eight. The rest is transformers' default.
        "model_type": "deepseek_v3",
        "architectures": ["DeepseekV3ForCausalLM"],
        **{"moe_intermediate_size": 256, "intermediate_size": 2304, "vocab_size": 16160},
        **{"num_attention_heads": 16, "num_key_value_heads": 16},
        **{"num_hidden_layers": 16, "first_k_dense_replace": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"},
        **{"max_position_embeddings": 8192, "quantization_config": FP8},
    },
}
DOUBLED, HALVED = "down_proj", "o_proj"  # gains that keep activations near 1, and the tokens spread over the experts


def shapes(config):
    with torch.device("meta"):
        return {name: t.shape for name, t in AutoModelForCausalLM.from_config(config).state_dict().items()}


def nbytes(config):
    """Roughly, of the checkpoint."""
    quantised, size = ("experts", 0.54) if config.model_type == "gpt_oss" else ("_proj", 1)
    return sum(shape.numel() * (size if quantised in name else 2) for name, shape in shapes(config).items())


def tensors(config, device, decoded=False):
    """The checkpoint, in which each tensor depends only on its name. With `decoded`, its values in float32."""
    for name, shape in shapes(config).items():
        seeded = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        if config.model_type == "gpt_oss" and name.endswith("_proj"):
            yield from _mxfp4(name, shape, seeded, decoded)
        elif config.model_type != "gpt_oss" and "_proj" in name:
            for each, size in _matrices(name, shape):
                yield from _fp8(each, size, seeded, decoded)
        else:
            spread = 1 if "embed" in name else 0.01 if len(shape) == 1 or "bias" in name else shape[-1] ** -0.5
            w = torch.empty(shape, device=device).normal_("norm" in name, spread, generator=seeded).bfloat16()
            yield name, w.float() if decoded else w


def _matrices(name, shape):
    """transformers stacks experts, and checkpoints do not."""
    if len(shape) == 2:
        return [(name, shape)]
    stem, _, leaf = name.rpartition(".")
    leaves = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
    size = shape[1] // len(leaves), shape[2]
    return [(f"{stem}.{expert}.{each}.weight", size) for expert in range(shape[0]) for each in leaves]


def _fp8(name, shape, seeded, decoded):
    (n, k), device = shape, seeded.device
    mean = (2 if DOUBLED in name else 0.5 if HALVED in name else 1) / 64 / k**0.5
    data = torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(0, 64, generator=seeded)
    data = data.clamp_(-448, 448).to(torch.float8_e4m3fn)
    scale = torch.empty(-(-n // 128), -(-k // 128), dtype=torch.float32, device=device)
    scale.uniform_(0.75 * mean, 1.25 * mean, generator=seeded)
    if decoded:
        yield name, data.float() * scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:n, :k]
    else:
        yield from ((name, data), (f"{name}_scale_inv", scale))


def _mxfp4(name, shape, seeded, decoded):
    (experts, k, n), options = shape, {"dtype": torch.uint8, "device": seeded.device, "generator": seeded}
    blocks = torch.randint(256, (experts, n, k // 32, 16), **options)
    scales = torch.randint(119, 121, (experts, n, k // 32), **options)
    if decoded:
        from mixmul import QTensor

        yield name, QTensor(blocks.flatten(-2), scales, "mxfp4").dequantize().mT
    else:
        yield from ((f"{name}_blocks", blocks), (f"{name}_scales", scales))
