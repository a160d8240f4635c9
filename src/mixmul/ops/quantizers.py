"""The ops that make a QTensor. They cut the autograd graph, as `detach` does."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from mixmul import formats
from mixmul.formats import QTensor, format_named
from mixmul.ops import checks, dispatch, library

ROPE_FORMATS = ("fp8_1x128_e8m0", "fp8_1x128", "mxfp8")


def quantize(x: Tensor, format: str) -> QTensor:
    """A float tensor [..., N, K] in a format. The same bits on every backend; the scales may have any strides."""
    checks.tensor("x", x, checks.ANY_FLOAT)
    format_named(format).check_shape("x", x.shape)
    if x.requires_grad:
        x = x.detach()
    if is_compiling():
        return QTensor.from_parts(_traced_quantize(x, format), format, x.shape)
    return _quantize(x, format)


def inverse_rope_quantize(
    o: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, groups: int, format: str = "fp8_1x128_e8m0"
) -> QTensor:
    """Attention's output o [M, heads, D] as the x [M, groups, heads / groups · D] of `bmm`.

    cos and sin are [positions, R/2]. In each head the last R channels turn in adjacent pairs,
    (a, b) → (a·cos + b·sin, b·cos − a·sin), in float32, and are rounded once, to the format.
    """
    checks.tensor("o", o, checks.FLOATS)
    if o.ndim != 3:
        raise checks.misshapen("o", o.shape, "[M, heads, D]")
    (tokens, heads, width), device = o.shape, o.device
    checks.tensor("positions", positions, checks.INTEGERS, (tokens,), device, "o")
    checks.tensor("cos", cos, checks.FLOATS, None, device, "o")
    if cos.ndim != 2 or cos.shape[0] == 0 or 2 * cos.shape[1] > width:
        raise checks.misshapen("cos", cos.shape, f"[positions, R/2], with a position or more and R at most {width}")
    checks.tensor("sin", sin, checks.FLOATS, cos.shape, device, "o")
    checks.integer("groups", groups, 1)
    if heads % groups:
        raise ValueError(f"groups is {groups}; it must divide the {heads} heads of o")
    if format not in ROPE_FORMATS:
        raise ValueError(f"format is {format!r}; it must be one of {', '.join(ROPE_FORMATS)}")
    format_named(format).check_shape("a group of o", (tokens, heads // groups * width))
    if o.requires_grad or cos.requires_grad or sin.requires_grad:
        o, cos, sin = o.detach(), cos.detach(), sin.detach()
    if is_compiling():
        parts = _traced_inverse_rope(o, positions, cos, sin, groups, format)
        return QTensor.from_parts(parts, format, _grouped_shape(o, groups))
    return _inverse_rope(o, positions, cos, sin, groups, format)


def _quantize(x: Tensor, format: str) -> QTensor:
    target = dispatch.loading_target(x.device) if x.numel() and x.dtype != torch.float64 and not x.is_meta else None
    if target is None or target.name not in format_named(format).quantizers:
        return formats.quantize(x, format)
    return target.call(target.backend.quantize, x, format)


def _inverse_rope(o: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, groups: int, format: str) -> QTensor:
    if o.numel() == 0 or cos.numel() == 0 or o.is_meta:
        return _quantize(o.reshape(_grouped_shape(o, groups)), format)
    target = dispatch.target(o.device)
    return target.call(target.backend.inverse_rope_quantize, o, positions, cos, sin, groups, format)


def _grouped_shape(o: Tensor, groups: int) -> tuple[int, int, int]:
    return o.shape[0], groups, o.shape[1] // groups * o.shape[2]


def _contiguous(q: QTensor) -> list[Tensor]:
    """The compiler must know the strides before a backend is chosen."""
    return [part.contiguous() for part in q.parts]


def _empty_parts(x: Tensor, format: str) -> list[Tensor]:
    data, scale, *extra = QTensor.empty(x.shape, format, x.device).parts
    if format == "nvfp4":  # It gets a global scale for each matrix.
        extra = [extra[0].new_empty(x.shape[:-2])]
    return [data, scale, *extra]


@library.custom_op("quantize", "(Tensor x, str format) -> Tensor[]", fake=_empty_parts)
def _traced_quantize(x: Tensor, format: str) -> list[Tensor]:
    return _contiguous(_quantize(x, format))


@library.custom_op(
    "inverse_rope_quantize",
    "(Tensor o, Tensor positions, Tensor cos, Tensor sin, SymInt groups, str format) -> Tensor[]",
    fake=lambda o, positions, cos, sin, groups, format: _empty_parts(o.new_empty(_grouped_shape(o, groups)), format),
)
def _traced_inverse_rope(*arguments: Any) -> list[Tensor]:
    return _contiguous(_inverse_rope(*arguments))
