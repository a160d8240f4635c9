"""Launches csrc/quantize.cu: `quantize`, `inverse_rope_quantize`, and the MoE layer's quantising and sorting."""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from mixmul.formats import FORMATS, Format, QTensor
from mixmul.hopper import fields, runtime
from mixmul.hopper.fields import ARRAY, NO_ROUTING, ROUTING, SCALES, TYPE_NAMES, Fields

# `Args`: x, result, sizes, rotation, sort.
FIELDS = f"Qqq Qqq{SCALES} iiii {ARRAY * 3}q {ROUTING}QQQii"
NO_ROTATION, NO_SORT = (0,) * 7, (*NO_ROUTING, 0, 0, 0, 0, 0)
THREADS = 256
LINES = 2  # that each eight lanes load before they quantise any
MOST_BLOCKS = 1 << 20  # Beyond it, blocks take more than one turn.


class Rotation(NamedTuple):
    rotation: str  # as csrc/quantize.cu names the ways
    table: str  # the type of cos and sin
    head: int
    turned: int


STILL = Rotation("NONE", "F32", 1, 0)


@cache
def kernel(format: str, source: torch.dtype, sort: bool = False, rotation: Rotation = STILL) -> runtime.Kernel:
    spec = FORMATS[format]
    constants = {
        "SOURCE": TYPE_NAMES[source],
        "ELEMENT": spec.element.upper(),
        "E8M0": spec.e8m0,
        "BLOCK_K": spec.block_k or 0,
        "ONE_ROW": spec.block_rows == 1,
        **{name.upper(): value for name, value in rotation._asdict().items()},
        "SORT": sort,
        "LINES": LINES,
        "RESIDENT": 4 if sort or source == torch.float32 or rotation != STILL or spec.block_rows != 1 else 5,
    }
    name = "mixmul_sort_quantize" if sort else "mixmul_quantize" if rotation == STILL else "mixmul_rope_quantize"
    return runtime.kernel(name, "quantize.cu", constants, FIELDS, THREADS)


def blocks_for(format: str, lines: int, k: int) -> int:
    """The blocks that do all in one turn. `lines` counts the rows of scales."""
    spec = FORMATS[format]
    if spec.block_rows == 1 and spec.block_k:
        return -(-lines // (4 * LINES)) * -(-k // (4 * THREADS))
    return lines * -(-k // (spec.block_k or k))


def token_scale_strides(spec: Format, groups: int, rows: int) -> tuple[int, int, int]:
    """Of groups, rows and steps. A product reads one step's scales of many rows at once.

    Those of `bmm` lie in one group. Other shapes keep the order in which `gemm` can take both axes as rows.
    """
    if not spec.block_k:
        return 1, groups, 1
    return (rows, 1, groups * rows) if 1 < groups <= 16 and rows >= 128 else (1, groups, groups * rows)


def quantize(x: Tensor, format: str, rope: tuple[runtime.Kernel, Fields] | None = None) -> QTensor:
    """`rope` is a kernel that also rotates, and its `Rotation`."""
    spec, shape = FORMATS[format], x.shape
    k, scale_shape = shape[-1], spec.scale_shape(shape)
    by_rows = spec.block_rows == 1
    # The kernel sees [groups, rows, k]. Where rows stand alone, a middle axis is taken as it lies.
    if x.ndim != 3:
        x = x.reshape(-1, 1, k) if by_rows else x.reshape(-1, *shape[-2:])
    x = fields.aligned(x, k, 16)
    group_axis = int(by_rows)
    groups, rows = x.shape[group_axis], x.shape[1 - group_axis]
    width = -(-k // 16) * 2 * spec.bits
    data = x.new_empty((*shape[:-1], width), dtype=spec.data_dtype)
    steps, size, strides = scale_shape[-1], x.itemsize, x.stride()
    group_rows, row_rows = (1, groups) if by_rows else (rows, 1)
    if spec.block_k == 128 and by_rows:
        scale_strides = token_scale_strides(spec, groups, rows)
        scale = x.new_empty((steps, *shape[:-1]), dtype=spec.scale_dtype).movedim(0, -1)
        if len(shape) == 3:
            scale = scale.as_strided(scale_shape, (scale_strides[1], *scale_strides[::2]))
    else:
        scale = x.new_empty(scale_shape, dtype=spec.scale_dtype)
        scale_strides = steps if by_rows else scale_shape[-2] * steps, row_rows * steps, 1
    quantizer, rotation = rope or (kernel(format, x.dtype), NO_ROTATION)
    quantizer.launch(
        x.get_device(), min(blocks_for(format, math.prod(scale_shape[:-1]), k), MOST_BLOCKS), quantizer.pack((
        x.data_ptr(), strides[group_axis] * size, strides[1 - group_axis] * size,
        data.data_ptr(), group_rows * width, row_rows * width,
        scale.data_ptr(), *scale_strides,
        groups, rows, k, spec.block_rows or rows, *rotation, *NO_SORT,
    )))  # fmt: skip
    if k % 16:
        data = data.view(torch.uint8)[..., :k].contiguous().view(data.dtype)
    return QTensor.wrap(data, scale, format, shape)


def inverse_rope_quantize(o: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, groups: int, format: str) -> QTensor:
    positions, cos, sin = fields.dense(positions), fields.dense(cos), fields.dense(sin)
    head, turned = o.shape[2], 2 * cos.shape[1]
    whole = (head | turned | cos.data_ptr() | sin.data_ptr()) % 16 == 0 and cos.dtype == sin.dtype and turned > 0
    rotator = kernel(
        format, o.dtype, False, Rotation("WHOLE_PAIRS" if whole else "ANY_PAIRS", TYPE_NAMES[cos.dtype], head, turned)
    )
    rotation = (*fields.array(positions), *fields.array(cos), *fields.array(sin), len(cos))
    return quantize(o.reshape(len(o), groups, -1), format, rope=(rotator, rotation))
