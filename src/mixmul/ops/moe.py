"""The MoE layer: one pass from a call's arguments to its backend."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from mixmul import reference
from mixmul.formats import QTensor
from mixmul.ops import checks, dispatch, gradients, library, operands, overlap, repeats
from mixmul.tuning.backend import Layer


def experts(
    layer: Layer,
    x: Tensor | QTensor,
    ids: Tensor,
    weights: Tensor,
    add: Tensor | None = None,
    expert_map: Tensor | None = None,
    count: Tensor | None = None,
    expected_rows: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The call of `nn.Experts`, which documents it."""
    given, options = (ids, weights, add, expert_map, count), (layer.options, expected_rows, type(expected_rows))
    repeat, key, addresses = repeats.find(layer.tensors, x, (*given, out), options)
    if repeat is None:
        tokens = check_call(layer, x, add, expert_map, count, out)
        _check_routing(layer, tokens, ids, weights, expected_rows)
        dtype = checks.result_dtype(x, out, None)
    if out is not None:
        overlap.claim(out, x=x, ids=ids, weights=weights, add=add, expert_map=expert_map, count=count, **layer.named())
    if repeat is not None:
        return repeat.run(addresses, out)

    def traced() -> Tensor:
        x_format = x.format if isinstance(x, QTensor) else None
        return _traced(*operands.split(x), x_format, dtype, expected_rows, *operands.flat_layer(layer), *given)

    cut, like = gradients.Cut(out, x, weights, add), (x.shape, dtype, ids.device)
    return repeats.first_call(key, addresses, cut, out, like, traced, partial(_launch, layer, x, given, expected_rows))


def _check_routing(layer: Layer, tokens: int, ids: Tensor, weights: Tensor, expected_rows: int | None) -> None:
    device = layer.down.device
    checks.tensor("ids", ids, checks.INTEGERS, None, device, "gate_up")
    if ids.ndim != 2 or ids.shape[0] != tokens:
        raise checks.misshapen("ids", ids.shape, f"[{tokens}, k] for x of shape {[tokens, layer.down.shape[1]]}")
    checks.tensor("weights", weights, checks.ANY_FLOAT, ids.shape, device, "gate_up")
    if expected_rows is not None:
        checks.integer("expected_rows", expected_rows, 0)


def check_call(
    layer: Layer,
    x: Tensor | QTensor,
    add: Tensor | None,
    expert_map: Tensor | None,
    count: Tensor | None,
    out: Tensor | None,
) -> int:
    """Checks all but the routing, and returns the number of tokens."""
    gate_up, input_format = layer.gate_up, layer.numerics.input_format
    check_constants(*layer[:4], layer.activation.gated)
    shape, _ = checks.activations(x, gate_up.format, input_format, device := gate_up.device, "gate_up")
    if len(shape) != 2 or shape[1] != gate_up.shape[2]:
        raise checks.misshapen("x", shape, f"[T, {gate_up.shape[2]}] for gate_up of shape {list(gate_up.shape)}")
    if add is not None:
        checks.tensor("add", add, checks.ANY_FLOAT, shape, device, "gate_up")
    if expert_map is not None:
        checks.tensor("expert_map", expert_map, checks.INTEGERS, None, device, "gate_up")
        if expert_map.ndim != 1:
            raise checks.misshapen("expert_map", expert_map.shape, "[ids], a local expert or -1 for each id")
    if count is not None:
        checks.tensor("count", count, checks.INTEGERS, None, device, "gate_up")
        if count.numel() != 1:
            raise checks.misshapen("count", count.shape, "a scalar")
    if out is not None:
        checks.tensor("out", out, checks.FLOATS, shape, device, "gate_up")
    return shape[0]


def check_constants(
    gate_up: QTensor, down: QTensor, gate_up_bias: Tensor | None, down_bias: Tensor | None, gated: bool
) -> None:
    checks.weight("gate_up", gate_up)
    checks.weight("down", down)
    if gate_up.ndim != 3 or gate_up.shape[1] % (1 + gated):
        raise checks.misshapen("gate_up", gate_up.shape, "[E, 2I, H]" if gated else "[E, I, H]")
    local, rows, hidden = gate_up.shape
    if down.shape != (needed := (local, hidden, rows // (1 + gated))):
        raise checks.misshapen("down", down.shape, f"{list(needed)} for gate_up of shape {list(gate_up.shape)}")
    if down.format != gate_up.format:
        raise ValueError(f"down has format {down.format!r}; it must have that of gate_up, {gate_up.format!r}")
    if down.device != gate_up.device:
        raise checks.apart("down", down.device, "gate_up", gate_up.device)
    for name, bias, width in (("gate_up_bias", gate_up_bias, rows), ("down_bias", down_bias, hidden)):
        if bias is not None:
            checks.tensor(name, bias, checks.ANY_FLOAT, (local, width), gate_up.device, "gate_up")


def _launch(
    layer: Layer, x: Tensor | QTensor, given: tuple[Any, ...], expected_rows: int | None, out: Tensor
) -> repeats.Done | None:
    ids, weights, add, expert_map, count = given
    if out.is_meta:
        return None
    if not (rows := rows_for(layer, ids.shape[0], ids.shape[1], expert_map, expected_rows)):
        out.copy_(_without_gemms(layer, ids, weights, add, expert_map, count))
        return None
    target, x = dispatch.layer_target(layer), operands.narrowed(x, layer.down, layer.input_format)
    return target, target.call(target.backend.experts, operands.dense_layer(layer), x, *given, rows, out)


def rows_for(layer: Layer, tokens: int, k: int, expert_map: Tensor | None, expected_rows: int | None = None) -> int:
    """The (token, expert) pairs that configs are chosen for, within what `warmup` builds. 0 if a size is zero."""
    pairs, local = tokens * k, layer.down.shape[0]
    known = local if expert_map is None else expert_map.numel()
    if pairs == 0 or known == 0 or 0 in layer.down.shape:
        return 0
    return max(min(pairs * local // known if expected_rows is None else expected_rows, pairs, tokens * local), 1)


def _without_gemms(
    layer: Layer, ids: Tensor, weights: Tensor, add: Tensor | None, expert_map: Tensor | None, count: Tensor | None
) -> Tensor:
    """The layer's result when a size is zero: only `down_bias` and `add` are left."""
    local, hidden, _ = layer.down.shape
    total = weights.new_zeros((ids.shape[0], hidden), dtype=torch.float32)
    if layer.down_bias is not None and local:
        live = reference.live_ids(ids, local, expert_map, count)
        total += torch.where(live[..., None] >= 0, weights[..., None] * layer.down_bias[live], 0.0).sum(dim=1)
    return total if add is None else total + add


@library.custom_op(
    "experts",
    "(Tensor x, Tensor[] x_scales, str? x_format, ScalarType dtype, SymInt? expected_rows, "
    f"{operands.layer_schema('layer')}, Tensor ids, Tensor weights, Tensor? add, Tensor? expert_map, Tensor? count) "
    "-> Tensor",
    fake=lambda x, x_scales, x_format, dtype, *_: x.new_empty(
        operands.joined(x, x_scales, x_format).shape, dtype=dtype
    ),
)
def _traced(
    x: Tensor, x_scales: list[Tensor], x_format: str | None, dtype: torch.dtype, expected_rows: int | None, *others: Any
) -> Tensor:
    rows, (tensors, *form), given = operands.joined(x, x_scales, x_format), others[:4], others[4:]

    def launch(out: Tensor) -> repeats.Done | None:
        return _launch(operands.layer_from(tensors, *form), rows, given, expected_rows, out)

    return repeats.in_graph(tensors, rows, given, (expected_rows, operands.layer_key(*form)), rows.shape, dtype, launch)
