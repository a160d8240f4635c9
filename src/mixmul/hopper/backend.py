"""The Hopper backend, as `tuning.backend.Backend` describes it."""

from __future__ import annotations

import torch
from torch import Tensor

from mixmul.formats import FORMATS, PLAIN, QTensor
from mixmul.hopper import gemm as gemms
from mixmul.hopper import moe
from mixmul.hopper import route as top_k
from mixmul.hopper.block import build_fused, fused_moe
from mixmul.hopper.configs import configs
from mixmul.hopper.moe import run as experts
from mixmul.hopper.quantize import inverse_rope_quantize, quantize
from mixmul.hopper.route import route
from mixmul.hopper.router import fused_router
from mixmul.hopper.traits import Config, DecodeConfig, mma_input
from mixmul.hopper.weights import panels
from mixmul.tuning.backend import Built, Launched, Pairing
from mixmul.tuning.problem import Device, Numerics, Problem

__all__ = [
    "build_fused",
    "configs",
    "experts",
    "fused_moe",
    "fused_router",
    "inverse_rope_quantize",
    "quantize",
    "route",
]


def serves(weight_format: str, input_format: str | None) -> bool:
    return FORMATS[weight_format].served_by("hopper", input_format)


def layout(weight_format: str, input_format: str | None, device: Device, pairing: Pairing | None) -> str:
    return panels.name_of(8 if mma_input(input_format) else 16, pairing)


def reads(name: str, weight_format: str, input_format: str | None, device: Device) -> bool:
    return name in (PLAIN, layout(weight_format, input_format, device, None))


def build(problem: Problem, config: Config | DecodeConfig, device: Device, dtype: torch.dtype) -> list[Built]:
    if problem.op in ("gate_up", "down") or isinstance(config, DecodeConfig):
        each = top_k.lane_experts(problem.groups)
        routes = [top_k.kernel(each, False, by_warp) for by_warp in {False, each > 0}]
        return [*moe.build(problem, config, device, dtype), *(kernel.built() for kernel in routes)]
    return gemms.build(problem, config, dtype)


def gemm(x: Tensor | QTensor, w: QTensor, bias: Tensor | None, out: Tensor, numerics: Numerics) -> Launched:
    return gemms.run("gemm", x, w, bias, out, numerics, out.shape[0])


def bmm(x: Tensor | QTensor, w: QTensor, out: Tensor, numerics: Numerics) -> Launched:
    return gemms.run("bmm", x, w, None, out, numerics, out.shape[0])


def grouped_gemm(
    x: Tensor | QTensor,
    w: QTensor,
    counts: Tensor,
    out: Tensor,
    numerics: Numerics,
    expected_rows: int,
) -> Launched:
    return gemms.run("grouped_gemm", x, w, counts, out, numerics, expected_rows)
