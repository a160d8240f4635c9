"""The whole MoE block: by a backend's fused kernels, or as a router, a shared expert and the routed experts."""

from __future__ import annotations

from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from mixmul.ops import checks, dispatch, gradients, library, moe, operands, overlap, repeats
from mixmul.ops import router as routers
from mixmul.tuning.backend import Block, Fusing, Gate


def block(
    constants: Block,
    x: Tensor,
    ids: Tensor | None = None,
    add: Tensor | None = None,
    expert_map: Tensor | None = None,
    count: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The call of `nn.MoE`, which documents it."""
    given = ids, add, expert_map, count
    repeat, key, addresses = repeats.find(constants.tensors, x, (*given, out), constants.options)
    if repeat is None:
        check_constants(constants)
        routers.check(constants.router, x, ids)
        moe.check_call(constants.experts, x, add, expert_map, count, out)
    if out is not None:
        overlap.claim(out, x=x, ids=ids, add=add, expert_map=expert_map, count=count, **constants.named())
    if repeat is not None:
        return repeat.run(addresses, out)

    def traced() -> Tensor:
        return _traced(x, checks.result_dtype(x, out, None), *given, *_flat(constants))

    cut, like = gradients.Cut(out, x, add), (x.shape, x.dtype, x.device)
    return repeats.first_call(key, addresses, cut, out, like, traced, partial(_launch, constants, x, given))


def check_constants(constants: Block) -> None:
    """That the parts fit together."""
    router, experts, shared, shared_gate = constants
    hidden, device = experts.down.shape[1], experts.down.device
    checks.tensor("the router's weight", router.weight, checks.FLOATS, None, device, "experts")
    if router.weight.shape[1:] != (hidden,):
        raise checks.misshapen("the router's weight", router.weight.shape, f"[E, {hidden}], as wide as the experts")
    if shared is not None:
        moe.check_constants(*shared[:4], shared.activation.gated)
        if shared.down.shape[:2] != (1, hidden):
            raise checks.misshapen("shared.down", shared.down.shape, f"[1, {hidden}, I]: one expert, of the same width")
        if shared.down.device != device:
            raise checks.apart("shared", shared.down.device, "experts", device)
    if shared_gate is not None:
        if shared is None:
            raise ValueError("shared_gate is given, but there is no shared expert")
        checks.tensor("shared_gate", shared_gate, checks.FLOATS, (hidden,), device, "experts")


def fusing_target(constants: Block) -> dispatch.Target | None:
    """The target that serves all of the block's experts, if it has fused kernels and no size is zero."""
    layers = [layer for layer in constants[1:3] if layer is not None]
    if any(layer.down.data.is_meta or 0 in layer.down.shape for layer in layers):
        return None
    first, *others = map(dispatch.layer_target, layers)
    return first if hasattr(first.backend, "fused_moe") and others in ([], [first]) else None


def _launch(constants: Block, x: Tensor, given: tuple[Any, ...], out: Tensor) -> repeats.Done | None:
    ids, add, expert_map, count = given
    router, experts, shared, _ = constants
    target, rows = fusing_target(constants), moe.rows_for(experts, len(x), router.k, expert_map)
    if target is not None and rows:
        dense = constants._replace(
            experts=operands.dense_layer(experts), shared=shared and operands.dense_layer(shared)
        )
        launched = target.call(cast(Fusing, target.backend).fused_moe, dense, x, *given, rows, out)
        if launched is not NotImplemented:
            return target, launched

    if shared is not None:
        if (gate := constants.shared_router) is None:
            first, weight = x.new_zeros((len(x), 1), dtype=torch.int32), x.new_ones((len(x), 1), dtype=torch.float32)
        else:
            first, weight = routers.router(gate, x)
        add = moe.experts(shared, x, first, weight, add, None, count, None, out.new_empty(out.shape))
        _launch(Block(router, experts, None, None), x, (ids, add, expert_map, count), out)  # which may still be fused
    else:
        moe.experts(experts, x, *routers.router(router, x, ids), add, expert_map, count, None, out)
    return None


def _flat(constants: Block) -> tuple[Any, ...]:
    router, experts, shared, shared_gate = constants
    layers = *operands.flat_layer(experts), *operands.flat_layer(experts if shared is None else shared)
    return shared is not None, shared_gate, *layers, *router


@library.custom_op(
    "moe",
    "(Tensor x, ScalarType dtype, Tensor? ids, Tensor? add, Tensor? expert_map, Tensor? count, bool has_shared, "
    f"Tensor? shared_gate, {operands.layer_schema('experts')}, {operands.layer_schema('shared')}, "
    f"{operands.GATE_SCHEMA}) -> Tensor",
    fake=lambda x, dtype, *_: x.new_empty(x.shape, dtype=dtype),
)
def _traced(x: Tensor, dtype: torch.dtype, *others: Any) -> Tensor:
    given, (has_shared, shared_gate, *flat) = others[:4], others[4:]
    experts, shared, router = flat[:4], flat[4:8], Gate(*flat[8:])

    def launch(out: Tensor) -> repeats.Done | None:
        layers = operands.layer_from(*experts), operands.layer_from(*shared) if has_shared else None
        return _launch(Block(router, *layers, shared_gate), x, given, out)

    tensors = *router.tensors, *experts[0], *(shared[0] if has_shared else [None] * 8), shared_gate  # as `Block`'s
    options = router.options, operands.layer_key(*experts[1:]), operands.layer_key(*shared[1:])
    return repeats.in_graph(tensors, x, given, options, x.shape, dtype, launch)
