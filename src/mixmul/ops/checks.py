"""Checks of single arguments. They run on every call, so a message is built only when one fails."""

from __future__ import annotations

import torch
from torch import Tensor

from mixmul.formats import PLAIN, QTensor, paired_input

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
ANY_FLOAT = (*FLOATS, torch.float64)
INTEGERS = (torch.int32, torch.int64)
SCALE_LIMIT = 2.0**35  # of a bfloat16 group scale in Hopper's `scaled_codes`


def tensor(
    name: str,
    value: Tensor,
    dtypes: tuple[torch.dtype, ...],
    shape: tuple[int, ...] | None = None,
    device: torch.device | None = None,
    beside: str = "",
) -> None:
    """`value` is a tensor of one of these types; if given, of this shape, and on the device of `beside`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a tensor")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}; it must be {_either(dtypes)}")
    if device is not None and value.device != device:
        raise apart(name, value.device, beside, device)
    if shape is not None and value.shape != shape:
        raise misshapen(name, value.shape, str(list(shape)))


def is_quantized(name: str, w: QTensor) -> None:
    if not isinstance(w, QTensor):
        raise TypeError(f"{name} is a {type(w).__name__}; it must be a QTensor (see mixmul.quantize)")


def weight(name: str, w: QTensor) -> None:
    """A QTensor whose parts still have the types and shapes that it was made with."""
    is_quantized(name, w)
    kinds, spec, device = w.kinds, w.spec, w.device
    if kinds is None and w.layout == PLAIN:
        kinds = (spec.data_dtype, spec.data_shape(w.shape)), (spec.scale_dtype, spec.scale_shape(w.shape))
    for label, part, (dtype, shape) in zip(("data", "scale", spec.extra), w.parts, kinds or (), strict=False):
        if part.dtype != dtype or part.shape != shape or part.device != device:
            tensor(f"{name}'s {label}", part, (dtype,), shape, device, "its data")


def scale_range(name: str, w: QTensor, layout: str) -> None:
    """Whether `w` may be loaded into `layout`. It synchronises."""
    limited = (
        w.spec.scale_dtype == torch.bfloat16 and w.spec.block_k and not w.has_zeros and layout.startswith("hopper16")
    )
    if not limited or w.layout == layout or w.scale.is_meta:
        return
    scale = w.plain().scale
    if (scale.isfinite() & (scale.abs() >= SCALE_LIMIT)).any():
        raise ValueError(
            f"{name} has a scale of 2^35 or more, which Hopper's kernels cannot apply to {w.format}; "
            'load and run it under mixmul.backend("triton")'
        )


def activations(
    x: Tensor | QTensor, weight_format: str, input_format: str | None, device: torch.device, beside: str
) -> tuple[tuple[int, ...], str | None]:
    """Checks x against a weight. Returns its shape, and the format in which it meets that weight."""
    if not isinstance(x, QTensor):
        tensor("x", x, FLOATS, None, device, beside)
        return x.shape, paired_input(weight_format, input_format)
    if x.layout != PLAIN:
        raise ValueError(f"x has layout {x.layout!r}; only weights may be preshuffled, so pass x.plain()")
    if input_format != "auto" and input_format != x.format:
        raise ValueError(f"x has format {x.format!r}, but input_format is {input_format!r}; they must agree")
    data = x.data
    if data.device != device:
        raise apart("x", data.device, beside, device)
    # From the data, whose sizes torch.compile can keep symbolic.
    shape = (*data.shape[:-1], data.shape[-1] * 2) if data.dtype == torch.uint8 else data.shape
    return shape, paired_input(weight_format, x.format, "the format of x")


def result_dtype(x: Tensor | QTensor, out: Tensor | None, out_dtype: torch.dtype | None) -> torch.dtype:
    """That of `out`, which is already checked; or `out_dtype`; or a float x's; or bfloat16."""
    if out_dtype is None:
        return out.dtype if out is not None else torch.bfloat16 if isinstance(x, QTensor) else x.dtype
    float_type("out_dtype", out_dtype)
    if out is not None and out.dtype != out_dtype:
        raise TypeError(f"out has dtype {out.dtype}, but out_dtype is {out_dtype}; they must agree")
    return out_dtype


def float_type(name: str, value: torch.dtype) -> None:
    if value not in FLOATS:
        raise TypeError(f"{name} is {value!r}; it must be {_either(FLOATS)}")


def integer(name: str, value: int, least: int, most: int | None = None) -> None:
    if not isinstance(value, (int, torch.SymInt)) or isinstance(value, bool):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be an int")
    if value < least or (most is not None and value > most):
        raise ValueError(
            f"{name} is {value}; it must be at least {least}" + ("" if most is None else f", at most {most}")
        )


def flag(name: str, value: bool) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; it must be True or False")


def misshapen(name: str, shape: tuple[int, ...], needed: str) -> ValueError:
    return ValueError(f"{name} has shape {list(shape)}; it must be {needed}")


def apart(name: str, device: torch.device, other: str, other_device: torch.device) -> ValueError:
    return ValueError(f"{name} is on {device} but {other} is on {other_device}; they must be on one device")


def _either(dtypes: tuple[torch.dtype, ...]) -> str:
    return " or ".join(str(dtype) for dtype in dtypes)
