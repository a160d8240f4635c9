"""A router: from tokens to their experts, by a backend's fused kernel or as a GEMM and `route`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.functional import linear

from mixmul.formats import QTensor
from mixmul.ops import checks, dispatch, gradients, library, operands, repeats, routing
from mixmul.ops.gemm import gemm
from mixmul.tuning.backend import Gate

_BFLOAT16_TERMS = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}  # whose sum is a value of this type, exactly


def router(gate: Gate, x: Tensor, ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The call of `nn.Router`, which documents it."""
    repeat, key, addresses = repeats.find(gate.tensors, x, (ids,), gate.options)
    if repeat is not None:
        chosen, weights = routing.unrouted(x, gate.k)
        return chosen, repeat.run((*addresses, chosen.data_ptr(), weights.data_ptr()), weights)

    check(gate, x, ids)
    with gradients.Cut(None, x) as cut:
        if is_compiling():
            chosen, weights = _traced(x, ids, *gate)
        else:
            chosen, weights, done = launch(gate, x, ids)
            if done and not cut.inputs:
                repeats.remember(key, (*addresses, chosen.data_ptr(), 0), done, weights)
    return chosen, cut.tied(weights)


def check_constants(gate: Gate, chooses: bool = False) -> None:
    checks.tensor("weight", weight := gate.weight, checks.FLOATS)
    if weight.ndim != 2 or weight.shape[0] == 0:
        raise checks.misshapen("weight", weight.shape, "[E, H], with an expert or more")
    if gate.logit_bias is not None:
        checks.tensor("logit_bias", gate.logit_bias, checks.ANY_FLOAT, weight.shape[:1], weight.device, "weight")
    checks.float_type("logits_dtype", gate.logits_dtype)
    checks.flag("batch_invariant", gate.batch_invariant)
    options = gate.k, gate.score, gate.bias, gate.groups, gate.top_groups, gate.renormalize, gate.scale
    routing.check_options(options, weight.shape[0], weight, "weight", chooses)


def check(gate: Gate, x: Tensor, ids: Tensor | None) -> None:
    check_constants(gate, chooses=ids is None)
    weight = gate.weight
    checks.tensor("x", x, checks.FLOATS, None, weight.device, "the router's weight")
    if x.ndim == 0 or x.shape[-1] != weight.shape[1]:
        raise checks.misshapen("x", x.shape, f"[..., {weight.shape[1]}] for a router of shape {list(weight.shape)}")
    if ids is not None:
        checks.tensor("ids", ids, checks.INTEGERS, (*x.shape[:-1], gate.k), weight.device, "the router's weight")


def launch(gate: Gate, x: Tensor, ids: Tensor | None) -> tuple[Tensor, Tensor, repeats.Done | None]:
    if x.is_meta:
        return *routing.unrouted(x, gate.k), None
    target = dispatch.target(x.device)
    if gate.k and x.numel() and (fused := getattr(target.backend, "fused_router", None)):
        chosen, weights = routing.unrouted(x, gate.k)
        rows = (None if t is None else t.reshape(-1, t.shape[-1]) for t in (x, ids, chosen, weights))
        if (launched := target.call(fused, gate, *rows)) is not NotImplemented:
            return chosen, weights, (target, launched)
    return *routing.launch(logits(gate, x), ids, gate.routing), None


def logits(gate: Gate, x: Tensor) -> Tensor:
    """Summed in float32 and rounded once. cuBLAS may round 16-bit partial sums, and its order follows the batch."""
    weight, bias = gate.weight, gate.logit_bias
    if x.dtype != weight.dtype or x.dtype == torch.float32:
        if not gate.batch_invariant:
            with torch.autocast(x.device.type, enabled=False):
                return linear(x.float(), weight.float(), None if bias is None else bias.float()).to(gate.logits_dtype)
        # Every term of x meets every term of the weight, side by side along K.
        x_terms, weight_terms = _in_bfloat16(x), _in_bfloat16(weight)
        x = torch.cat([term for term in x_terms for _ in weight_terms], dim=-1)
        weight = torch.cat(weight_terms * len(x_terms), dim=-1)
    return gemm(
        x, operands.unquantized(weight), bias, out_dtype=gate.logits_dtype, batch_invariant=gate.batch_invariant
    )


def gemm_weight(gate: Gate, dtype: torch.dtype) -> QTensor | None:
    """A stand-in, on the meta device, for the weight that `logits` gives `gemm` with tokens of `dtype`."""
    (experts, hidden), own = gate.weight.shape, gate.weight.dtype
    if dtype == own != torch.float32:
        return QTensor.empty((experts, hidden), operands.UNQUANTIZED[own], "meta")
    terms = _BFLOAT16_TERMS[dtype] * _BFLOAT16_TERMS[own]
    return QTensor.empty((experts, terms * hidden), "bfloat16", "meta") if gate.batch_invariant else None


def _in_bfloat16(t: Tensor) -> list[Tensor]:
    terms, rest = [t.bfloat16()], t
    for _ in range(1, _BFLOAT16_TERMS[t.dtype]):
        rest = rest.float() - terms[-1]
        terms.append(rest.bfloat16())
    return terms


@library.custom_op(
    "router",
    f"(Tensor x, Tensor? ids, {operands.GATE_SCHEMA}) -> (Tensor, Tensor)",
    fake=lambda x, ids, *gate: routing.unrouted(x, Gate(*gate).k),
)
def _traced(x: Tensor, ids: Tensor | None, *gate: Any) -> tuple[Tensor, Tensor]:
    chosen, weights, _ = launch(Gate(*gate), x, ids)
    return chosen.contiguous(), weights.contiguous()
