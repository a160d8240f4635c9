"""The dense, batched and grouped GEMMs."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mixmul.formats import QTensor
from mixmul.formats.sharding import with_row_scales
from mixmul.ops import checks, dispatch, gradients, library, operands, overlap, repeats
from mixmul.tuning.problem import Numerics, Op


def gemm(
    x: Tensor | QTensor,
    w: QTensor,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    input_format: str | None = "auto",
    fast_accumulate: bool = False,
    batch_invariant: bool = False,
) -> Tensor:
    """x [..., K] times the transpose of w [N, K], plus bias [N]: [..., N].

    A float x is quantised to `input_format`; a QTensor is used as it is. The result has out's dtype, or `out_dtype`,
    or a float x's, else bfloat16. `fast_accumulate` lets FP8 sums stay in the tensor core's short accumulator.
    With `batch_invariant`, a row's result has the same bits whatever the other rows, their number and its place.
    """
    return checked_gemm("gemm", x, w, bias, out, out_dtype, Numerics(input_format, fast_accumulate, batch_invariant))


def bmm(
    x: Tensor | QTensor,
    w: QTensor,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    input_format: str | None = "auto",
    fast_accumulate: bool = False,
    batch_invariant: bool = False,
) -> Tensor:
    """For each group g, x[:, g] of [M, G, K] times the transpose of w[g] of [G, N, K]: [M, G, N]. Options as `gemm`."""
    return checked_gemm("bmm", x, w, None, out, out_dtype, Numerics(input_format, fast_accumulate, batch_invariant))


def grouped_gemm(
    x: Tensor | QTensor,
    w: QTensor,
    counts: Tensor,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    input_format: str | None = "auto",
    fast_accumulate: bool = False,
    batch_invariant: bool = False,
    expected_rows: int | None = None,
) -> Tensor:
    """The first counts[0] rows of x [R, K] times w[0] of [E, N, K], the next counts[1] times w[1], and so on: [R, N].

    `counts` stays on the device. The result's rows past their sum are unspecified. `expected_rows` is a guess at that
    sum, which only chooses the config. Other options as `gemm`.
    """
    numerics = Numerics(input_format, fast_accumulate, batch_invariant)
    return checked_gemm("grouped_gemm", x, w, counts, out, out_dtype, numerics, expected_rows)


def check_operands(
    x: Tensor | QTensor, w: QTensor, axes: int, numerics: Numerics
) -> tuple[Tensor | QTensor, tuple[int, ...], Numerics, torch.device]:
    """The checks that all GEMMs share. Returns x, its shape, the numerics with "auto" resolved, and the device."""
    checks.weight("w", w)
    if len(w.shape) != axes:
        raise checks.misshapen("w", w.shape, "[N, K]" if axes == 2 else "[groups, N, K]")
    input_format, fast, invariant = numerics
    checks.flag("fast_accumulate", fast)
    checks.flag("batch_invariant", invariant)
    if isinstance(x, QTensor) and x.format == "fp8_tensor" and input_format in ("auto", "fp8_tensor", "fp8_row"):
        x, input_format = with_row_scales(x), "auto"
    device = w.data.device
    shape, input_format = checks.activations(x, w.format, input_format, device, "w")
    return x, shape, Numerics(input_format, fast, invariant), device


def result_shape(op: Op, shape: tuple[int, ...], w: QTensor, extra: Any, device: torch.device) -> tuple[int, ...]:
    """The checks in which the GEMMs differ. `shape` is that of x."""
    *groups, n, k = w.shape
    if op == "gemm":
        if not shape or shape[-1] != k:
            raise checks.misshapen("x", shape, f"[..., {k}] for w of shape {list(w.shape)}")
        if extra is not None:
            checks.tensor("bias", extra, checks.ANY_FLOAT, (n,), device, "w")
    elif op == "bmm":
        if len(shape) != 3 or shape[1] != groups[0] or shape[2] != k:
            raise checks.misshapen("x", shape, f"[M, {groups[0]}, {k}] for w of shape {list(w.shape)}")
        return shape[0], groups[0], n
    else:
        if len(shape) != 2 or shape[1] != k:
            raise checks.misshapen("x", shape, f"[R, {k}] for w of shape {list(w.shape)}")
        checks.tensor("counts", extra, checks.INTEGERS, (groups[0],), device, "w")
    return (shape[0], n) if len(shape) == 2 else (*shape[:-1], n)


def checked_gemm(
    op: Op,
    x: Tensor | QTensor,
    w: QTensor,
    extra: Tensor | None,  # gemm's bias, or grouped_gemm's counts
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    numerics: Numerics,
    expected_rows: int | None = None,
) -> Tensor:
    checks.is_quantized("w", w)
    options = op, w.form, out_dtype, numerics, *map(type, numerics), expected_rows, type(expected_rows)  # 1 equals True
    repeat, key, addresses = repeats.find((w.data, w.scale, w.extra), x, (extra, out), options)
    if repeat is None:
        x, shape, numerics, device = check_operands(x, w, 2 if op == "gemm" else 3, numerics)
        shape = result_shape(op, shape, w, extra, device)
        if expected_rows is not None:
            checks.integer("expected_rows", expected_rows, 0)
        if out is not None:
            checks.tensor("out", out, checks.FLOATS, shape, device, "w")
        dtype = checks.result_dtype(x, out, out_dtype)
    if out is not None:
        overlap.claim(out, x=x, w=w, **{"bias" if op == "gemm" else "counts": extra})
    if repeat is not None:
        return repeat.run(addresses, out)

    def traced() -> Tensor:
        options = op, w.format, w.layout, *numerics, expected_rows
        return _traced(*operands.split(x), shape, dtype, w.shape, w.data, w.scale, w.extra, extra, *options)

    cut, launch = gradients.Cut(out, x, extra), partial(_launch, op, x, w, extra, numerics, expected_rows)
    return repeats.first_call(key, addresses, cut, out, (shape, dtype, device), traced, launch)


def _launch(
    op: str,
    x: Tensor | QTensor,
    w: QTensor,
    extra: Tensor | None,
    numerics: Numerics,
    expected_rows: int | None,
    out: Tensor,
) -> repeats.Done | None:
    if 0 in (shape := out.shape) or out.is_meta:
        return None
    if 0 in w.shape:
        out[...] = extra if op == "gemm" and extra is not None else 0
        return None
    target = dispatch.gemm_target(w, numerics.input_format)
    x, w = operands.narrowed(x, w, numerics.input_format), operands.dense_weight(w)
    if op == "bmm":
        launched = target.call(target.backend.bmm, x, w, out, numerics)
    elif op == "grouped_gemm":
        guess = shape[0] if expected_rows is None else max(min(expected_rows, shape[0]), 1)
        launched = target.call(target.backend.grouped_gemm, x, w, extra, out, numerics, guess)
    elif len(shape) == 2:
        launched = target.call(target.backend.gemm, x, w, extra, out, numerics)
    else:
        rows = math.prod(shape[:-1])
        flat = out.reshape(rows, shape[-1])
        x = operands.as_rows(x, rows, w.shape[1])
        launched = target.call(target.backend.gemm, x, w, extra, flat, numerics)
        if flat.data_ptr() != out.data_ptr():  # the strides of out allow no view
            out.copy_(flat.view(shape))
    return target, launched


@library.custom_op(
    "gemm",
    "(Tensor x, Tensor[] x_scales, SymInt[] shape, ScalarType dtype, SymInt[] w_shape, Tensor w, Tensor w_scale, "
    "Tensor? w_extra, Tensor? extra, str op, str w_format, str w_layout, str? input_format, bool fast, bool invariant, "
    "SymInt? expected_rows) -> Tensor",
    fake=lambda x, x_scales, shape, dtype, *_: x.new_empty(shape, dtype=dtype),
)
def _traced(
    x: Tensor, x_scales: list[Tensor], shape: list[int], dtype: torch.dtype, w_shape: list[int], *others: Any
) -> Tensor:
    parts, extra, options = others[:3], others[3], others[4:]
    op, format, layout, input_format, fast, invariant, expected_rows = options
    rows = operands.joined(x, x_scales, input_format)

    def launch(out: Tensor) -> repeats.Done | None:
        w = QTensor.from_parts(parts, format, w_shape, layout)
        return _launch(op, rows, w, extra, Numerics(input_format, fast, invariant), expected_rows, out)

    return repeats.in_graph(parts, rows, (extra,), (options, *w_shape), shape, dtype, launch)
