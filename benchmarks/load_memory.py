"""The GPU memory that `mixmul.hf.load` takes for checkpoints of real sizes, against their files.

    python benchmarks/load_memory.py [--checkpoint gpt-oss-120b] [--backend triton]

Every tensor has the name and shape that its maker gives it, and holds zeros. The file is sparse, so it takes no disk.
"""

from __future__ import annotations

import copy
import gc
import json
import math
import re
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import typer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from whole_model import MODELS

import mixmul.hf

INT4 = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}}
CHECKPOINTS: dict[str, tuple[PreTrainedConfig, dict[str, Any]]] = {
    "gpt-oss-120b": (AutoConfig.for_model("gpt_oss"), {"quant_method": "mxfp4"}),
    "gpt-oss-20b": (MODELS["gpt-oss-20b"], {"quant_method": "mxfp4"}),
    "qwen3-30b-fp8": (MODELS["qwen3-30b"], {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    "qwen3-30b-int4": (MODELS["qwen3-30b"], {"quant_method": "compressed-tensors", "config_groups": {"all": INT4}}),
}
Entry = tuple[str, str, tuple[int, ...]]  # a tensor's key, safetensors type and shape


def matrix(key: str, n: int, k: int, method: str) -> Iterator[Entry]:
    if method == "fp8":
        yield from ((key, "F8_E4M3", (n, k)), (f"{key}_scale_inv", "BF16", (-(-n // 128), -(-k // 128))))
    else:
        yield from ((f"{key}_packed", "I32", (n, k // 8)), (f"{key}_scale", "F16", (n, k // 32)))


def entries(config: PreTrainedConfig, method: str) -> Iterator[Entry]:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    for key, tensor in model.state_dict().items():
        stem, _, leaf = key.rpartition(".")
        if leaf.endswith("_proj") and method == "mxfp4":
            count, k, n = tensor.shape
            yield from ((f"{key}_blocks", "U8", (count, n, k // 32, 16)), (f"{key}_scales", "U8", (count, n, k // 32)))
        elif leaf.endswith("_proj"):
            (count, n, k), parts = tensor.shape, leaf.split("_")[:-1]
            for expert in range(count):
                for part in parts:
                    yield from matrix(f"{stem}.{expert}.{part}_proj.weight", n // len(parts), k, method)
        elif key.endswith("_proj.weight") and method != "mxfp4":
            yield from matrix(key, *tensor.shape, method)
        else:
            yield key, "BF16", tuple(tensor.shape)


def write(folder: Path, config: PreTrainedConfig, quantization: dict[str, Any]) -> tuple[int, int]:
    """Gives the bytes of all the tensors, and of one layer's."""
    header, size, layer = {}, 0, 0
    for key, dtype, shape in entries(config, quantization["quant_method"]):
        nbytes = math.prod(shape) * int(re.findall(r"\d+", dtype)[0]) // 8
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [size, size + nbytes]}
        size, layer = size + nbytes, layer + nbytes * (".layers.0." in key)
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(file.write(len(text).to_bytes(8, "little") + text) + size)
    config = copy.deepcopy(config)
    config.dtype, config.quantization_config = torch.bfloat16, quantization
    config.save_pretrained(folder)
    return size, layer


def measure(name: str, backend: str | None) -> str:
    gc.collect()  # the model before this one
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with TemporaryDirectory() as folder, mixmul.backend(backend) if backend else nullcontext():
        size, layer = write(Path(folder), *CHECKPOINTS[name])
        model = mixmul.hf.load(folder, device_map="cuda")
    used = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    del model
    beyond = " | ".join(f"{(nbytes - size) / layer:.2f}" for nbytes in used)
    return f"| {name} | {backend or 'default'} | {size / 2**30:.2f} | {layer / 2**30:.2f} | {beyond} |"


def main(checkpoint: list[str] | None = None, backend: str | None = None) -> None:
    for name in set(checkpoint or ()) - CHECKPOINTS.keys():
        raise typer.BadParameter(f"{name!r} is not one of {', '.join(CHECKPOINTS)}")
    print(f"{torch.cuda.get_device_name()}. The last three columns are layers beyond the file's size.")
    print("| Checkpoint | Backend | File, GiB | Layer, GiB | Loaded | Peak | Peak reserved |")
    for name in checkpoint or CHECKPOINTS:
        print(measure(name, backend), flush=True)


if __name__ == "__main__":
    typer.run(main)
