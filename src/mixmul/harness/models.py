"""The shapes of models: a built-in list, and config.json as the hub publishes it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mixmul import files
from mixmul.activations import ACTIVATIONS
from mixmul.formats import format_named, paired_input
from mixmul.formats.schemes import Kind
from mixmul.harness import model_config
from mixmul.integrations.serving.experts import widest_share
from mixmul.tuning.backend import Pairing
from mixmul.tuning.problem import Op, Problem, bucket, buckets

# Names the layout that a weight format gets beside an input format.
LayoutOf = Callable[[str, str | None, Pairing | None], str]


@dataclass(frozen=True)
class Model:
    """One rank's share of a model: its MoE layer, and its other quantised weights as [N, K] or [G, N, K]."""

    name: str
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    weight_format: str = "fp8_128x128"
    input_format: str | None = "auto"
    interleaved: bool = False
    linears: tuple[tuple[int, ...], ...] = ()
    linear_format: str = "fp8_128x128"
    expert_parallel: bool = False
    activation: str = "swiglu"
    zeros: bool = False

    @property
    def layer(self) -> tuple[int, int, int, int]:
        return self.experts, min(self.top_k, self.experts), self.hidden, self.intermediate

    def sharded(self, tp: int = 1, ep: int = 1) -> Model:
        """The largest rank's share, as the engines' plugins deal out blocks of I and whole experts."""
        if ep > self.experts:
            raise ValueError(f"--ep is {ep}; {self.name} has only {self.experts} experts")
        return replace(
            self,
            name=self.name + f"-tp{tp}" * (tp > 1) + f"-ep{ep}" * (ep > 1),
            experts=-(-self.experts // ep),
            intermediate=widest_share(self.weight_format, self.intermediate, tp) if tp > 1 else self.intermediate,
            linears=() if tp > 1 else self.linears,  # How those are cut is the engine's choice.
            expert_parallel=self.expert_parallel or ep > 1,
        )

    def problems(self, tokens: Sequence[int] | int, layout: LayoutOf, fast_accumulate: bool = False) -> list[Problem]:
        """The problems of calls with these token counts; for one number, of calls with any count up to it."""
        e, top_k, h, i = self.layer
        if isinstance(tokens, int):
            # A bucket is reached if it holds a multiple of k. With experts on other ranks too, every one is.
            step = 1 if self.expert_parallel else top_k
            pairs = [m for m in buckets(tokens * top_k) if m >= step and bucket(m - m % step) == m]
        else:
            pairs = sorted({bucket(count * top_k) for count in tokens})
        pair = self.weight_format, paired_input(self.weight_format, self.input_format)
        # Some engines put interleaved gate and up rows in halves as they load them.
        pairings: list[Pairing | None] = ["halves" if ACTIVATIONS[self.activation].gated else None]
        if self.interleaved:
            pairings.append("interleaved")
        layouts, found = dict.fromkeys(layout(*pair, pairing) for pairing in pairings), []
        for m in pairs:
            down = Problem("down", *pair, layout(*pair, None), m, h, i, e, fast_accumulate)
            down = down._replace(zeros=self.zeros, activation=self.activation)
            found += [*map(down.other_gemm, layouts), down]
        for shape in self.linears:
            found += gemm_problems(shape, tokens, self.linear_format, "auto", layout, fast_accumulate)
        return found


def gemm_problems(
    shape: Sequence[int],
    tokens: Sequence[int] | int,
    weight_format: str,
    input_format: str | None,
    layout: LayoutOf,
    fast_accumulate: bool = False,
) -> list[Problem]:
    """The problems of a preshuffled weight [N, K] or [G, N, K]. `tokens` is as in `Model.problems`."""
    pair = weight_format, paired_input(weight_format, input_format, "--input-format")
    format_named(weight_format).check_shape("the weight", shape)
    op: Op = "gemm" if len(shape) == 2 else "bmm"
    groups, n, k = (1, *shape)[-3:]
    rows = buckets(tokens) if isinstance(tokens, int) else sorted(set(map(bucket, tokens)))
    return [Problem(op, *pair, layout(*pair, None), m, n, k, groups, fast_accumulate) for m in rows]


# Attention's fused input, its key-value part alone, the two up-projections and the output; then the shared expert.
_DEEPSEEK_V3 = (2112, 7168), (576, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048)
_WHOLE = (
    Model("qwen3-30b", 128, 8, 2048, 768, linears=((5120, 2048), (2048, 4096))),
    Model("qwen3-235b", 128, 8, 4096, 1536),
    Model("deepseek-v3", 256, 8, 7168, 2048, linears=_DEEPSEEK_V3),
    Model(
        "deepseek-v4-flash",
        *(256, 6, 4096, 2048),
        "mxfp4",
        linears=((8, 1024, 4096), (4, 1024, 4096), (2, 1024, 4096)),  # The output projection at TP 1, 2 and 4.
        linear_format="fp8_128x128_e8m0",
    ),
    Model("gpt-oss-120b", 128, 4, 2880, 2880, "mxfp4", interleaved=True),
    Model("gpt-oss-20b", 32, 4, 2880, 2880, "mxfp4", interleaved=True),
    Model("kimi-k2", 384, 8, 7168, 2048),
    Model("mixtral-8x7b", 8, 2, 4096, 14336),
    Model("granite-1b", 32, 8, 1024, 512),
)
MODELS = {model.name: model for model in _WHOLE}
MODELS |= {model.name: model for model in (MODELS["deepseek-v3"].sharded(tp=8), MODELS["kimi-k2"].sharded(ep=8))}


def find(name: str, tp: int = 1, ep: int = 1, weight_format: str | None = None, input_format: str | None = "") -> Model:
    """A built-in model, or that of a config.json or its folder. No format, or an empty one, means the model's own."""
    path = Path(name)
    if name.lower() in MODELS:
        model = MODELS[name.lower()]
        model = replace(model, weight_format=weight_format or model.weight_format)
    elif name and path.exists():
        model = from_config(path / "config.json" if path.is_dir() else path, weight_format)
    else:
        raise ValueError(f"the model is {name!r}; it must be a config.json, its folder, or one of {', '.join(MODELS)}")
    wanted = model.input_format if input_format == "" else input_format
    resolved = paired_input(model.weight_format, wanted, "--input-format")
    for size in model.hidden, model.intermediate:
        format_named(model.weight_format).check_shape(model.name, (1, size))
    return replace(model, input_format=resolved).sharded(tp, ep)


def from_config(path: Path, weight_format: str | None = None) -> Model:
    """The MoE layer that a config.json describes, in the checkpoint's format unless one is given.

    A float checkpoint gets block FP8.
    """
    config: dict[str, Any] = files.read(path)
    found = model_config.read_experts(path, config)
    kind = None if weight_format else model_config.read_kind(path, config, found)
    format, input_format, zeros = kind or Kind(weight_format or "fp8_128x128", "auto")
    if kind:  # Gate and up have a scale each, so the layer holds them by row.
        format = format_named(format).row_format or format
    name = path.resolve().parent.name if path.name == "config.json" else path.stem
    sizes = found.experts, found.top_k, found.hidden, found.intermediate
    interleaved = found.model_type == "gpt_oss"
    return Model(name, *sizes, format, input_format, interleaved, activation=found.activation, zeros=zeros)
