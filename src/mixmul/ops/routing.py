"""`route`: which experts a token goes to, from its logits."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from mixmul import reference
from mixmul.ops import checks, dispatch, gradients, library
from mixmul.tuning.backend import RouteOptions

_LARGEST_FLOAT = torch.finfo(torch.float32).max


def route(
    logits: Tensor,
    k: int,
    score: str = "softmax",
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    renormalize: bool = True,
    scale: float = 1.0,
    ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The int32 ids, best first, and float32 weights [..., k] of the experts chosen by logits [..., E].

    Scores are the "softmax", "sigmoid" or "sqrtsoftplus" of the logits. `bias` [E] affects selection only. Only the
    best `top_groups` of `groups` contiguous groups are eligible, ranked by the sum of their best two biased scores,
    or by their best score with no bias. Weights are the unbiased scores, renormalised, then scaled. `ids` fixes the
    choice. Ties go to the lower id.
    """
    checks.tensor("logits", logits, checks.FLOATS)
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise checks.misshapen("logits", logits.shape, "[..., E], with an expert or more")
    options = k, score, bias, groups, top_groups, renormalize, scale
    check_options(options, logits.shape[-1], logits, "logits", chooses=ids is None)
    if ids is not None:
        checks.tensor("ids", ids, checks.INTEGERS, (*logits.shape[:-1], k), logits.device, "logits")
    with gradients.Cut(None, logits) as cut:
        options = *options[:-1], float(scale)
        ids, weights = _traced_route(logits, ids, *options) if is_compiling() else launch(logits, ids, options)
    return ids, cut.tied(weights)


def check_options(options: RouteOptions, size: int, beside: Tensor, name: str, chooses: bool) -> None:
    """For `size` experts, on the device of `beside`, which is called `name`."""
    k, score, bias, groups, top_groups, renormalize, scale = options
    if not isinstance(score, str) or score not in reference.SCORES:
        raise ValueError(f"score is {score!r}; it must be one of {', '.join(reference.SCORES)}")
    checks.integer("groups", groups, 1)
    if size % groups:
        raise ValueError(f"groups is {groups}; it must divide the {size} experts")
    checks.integer("top_groups", top_groups, 1, groups)
    checks.integer("k", k, 0, size // groups * top_groups if chooses else None)
    checks.flag("renormalize", renormalize)
    if not isinstance(scale, (int, float)):
        raise TypeError(f"scale is a {type(scale).__name__}; it must be a number")
    if not -_LARGEST_FLOAT <= scale <= _LARGEST_FLOAT:
        raise ValueError(f"scale is {scale}; it must be finite in float32")
    if bias is not None:
        checks.tensor("bias", bias, checks.ANY_FLOAT, (size,), beside.device, name)


def launch(logits: Tensor, ids: Tensor | None, options: RouteOptions) -> tuple[Tensor, Tensor]:
    k = options[0]
    if k == 0 or logits.numel() == 0 or logits.is_meta:
        return unrouted(logits, k)
    shape, target = (*logits.shape[:-1], k), dispatch.target(logits.device)
    if logits.ndim != 2:
        logits, ids = logits.reshape(-1, logits.shape[-1]), None if ids is None else ids.reshape(-1, k)
    ids, weights = target.call(target.backend.route, logits, *options, ids)
    return (ids, weights) if len(shape) == 2 else (ids.reshape(shape), weights.reshape(shape))


def unrouted(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    ids = logits.new_empty((*logits.shape[:-1], k), dtype=torch.int32)
    return ids, torch.empty_like(ids, dtype=torch.float32)


@library.custom_op(
    "route",
    "(Tensor logits, Tensor? ids, SymInt k, str score, Tensor? bias, SymInt groups, SymInt top_groups, "
    "bool renormalize, float scale) -> (Tensor, Tensor)",
    fake=lambda logits, ids, k, *_: unrouted(logits, k),
)
def _traced_route(logits: Tensor, ids: Tensor | None, *options: Any) -> tuple[Tensor, Tensor]:
    ids, weights = launch(logits, ids, options)
    return ids.contiguous(), weights.contiguous()
