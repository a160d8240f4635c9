"""Launches csrc/quantize.cu: `quantize`, `inverse_rope_quantize`, and the MoE layer's quantising and sorting."""

from __future__ import annotations

from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mixmul.formats import FORMATS, Format, QTensor
from mixmul.hopper import tensors
from mixmul.hopper.jit.kernel import Kernel, instance
from mixmul.hopper.jit.launch import Launch, Plan
from mixmul.hopper.tensors import TYPES, Arguments, Scratch, Signature, Tokens
from mixmul.hopper.traits import mma_input

THREADS = 256
LINES = 2  # that each eight lanes load before they quantise any
MOST_CTAS = 1 << 20  # Beyond it, CTAs take more than one turn.


class Rotation(NamedTuple):
    rotation: str  # as csrc/quantize.cu names the ways
    table: str  # the type of cos and sin
    head: int
    turned: int


STILL = Rotation("NONE", "F32", 1, 0)


@cache
def kernel(
    format: str, source: torch.dtype, sort: bool = False, rotation: Rotation = STILL, decodes: bool = False
) -> Kernel:
    spec = FORMATS[format]
    parameters = {
        "source": "E4M3" if source == torch.float8_e4m3fn else TYPES[source],
        "element": spec.element.upper(),
        "e8m0_scales": spec.e8m0,
        "decodes": decodes,
        "block_k": spec.block_k or 0,
        "one_row": spec.block_rows == 1,
        **rotation._asdict(),
        "sort": sort,
        "lines": LINES,
        "ctas_per_sm": 4 if sort or source == torch.float32 or rotation != STILL or spec.block_rows != 1 else 5,
    }
    name = "mixmul_sort_quantize" if sort else "mixmul_quantize" if rotation == STILL else "mixmul_rope_quantize"
    return instance(name, "quantize.cu", parameters, THREADS)


def ctas_for(format: str, lines: int, k: int) -> int:
    """The CTAs that do all in one turn. `lines` counts the rows of scales."""
    spec = FORMATS[format]
    if spec.block_rows == 1 and spec.block_k:
        return -(-lines // (4 * LINES)) * -(-k // (4 * THREADS))
    return lines * -(-k // (spec.block_k or k))


def _scale_strides(spec: Format, rows: int, groups: int | None = None) -> tuple[int, ...]:
    """For tokens [rows, K] or [rows, groups, K]. A GEMM reads one K block's scales of many rows at once, in fours.

    Those of `bmm` lie in one group. Other shapes keep the order in which `gemm` can take both axes as rows.
    """
    if not spec.block_k:
        return (1, 1) if groups is None else (groups, 1, 1)
    column = -(-rows // 4) * 4
    if groups is None:
        return 1, column
    if 1 < groups <= 16 and rows >= 128:
        return 1, column, groups * column
    return groups, 1, -(-groups * rows // 4) * 4


def take(scratch: Scratch, format: str, *shape: int, gathered: bool = False) -> Tokens:
    """Room for tokens [rows, K] or [rows, groups, K], as a GEMM reads them.

    If they are `gathered`, each row's scales lie together.
    """
    spec, (rows, *groups, k) = FORMATS[format], shape
    if mma_input(format) is None:
        return Tokens(scratch.take(torch.bfloat16, *shape))
    strides = () if gathered else _scale_strides(spec, rows, *groups)
    data = scratch.take(spec.data_dtype, rows, *groups, -(-k // 16) * 16)
    return Tokens(data, scratch.take(spec.scale_dtype, *spec.scale_shape(shape), strides=strides))


def is_ready(format: str | None, x: Tokens) -> bool:
    """Whether these tokens are quantised as the tensor core reads them. Blocks of 32 must be decoded first."""
    return x.scale is not None and mma_input(format) is not None


def unready_types(format: str | None, dtype: torch.dtype) -> list[torch.dtype]:
    return [dtype] if format is None or mma_input(format) else [dtype, FORMATS[format].data_dtype]


def arguments(format: str, x: Tokens, out: Tokens, shape: tuple[int, ...]) -> Arguments:
    """A shape of three axes is [rows, groups, K] if each row has its own scales, else [groups, rows, K]."""
    block_rows = FORMATS[format].block_rows
    row_axis = int(len(shape) == 3 and block_rows != 1)
    group_axis = 1 - row_axis
    groups = shape[group_axis] if len(shape) == 3 else 1
    return {
        "x": x.data.address,
        "x_group": x.data.byte_stride(group_axis) * (groups > 1),
        "x_row": x.data.byte_stride(row_axis),
        "out": out.data.address,
        "out_group": out.data.byte_stride(group_axis) * (groups > 1),
        "out_row": out.data.byte_stride(row_axis),
        "scales": tensors.scales(out.scale or x.scale, group_axis),
        "groups": groups,
        "rows": shape[row_axis],
        "k": shape[-1],
        "block_rows": block_rows or shape[row_axis],
    }


def launch(
    format: str, x: Tokens, out: Tokens, shape: tuple[int, ...], rope: Rotation = STILL, **others: Any
) -> Launch:
    given = arguments(format, x, out, shape)
    ctas = ctas_for(format, given["groups"] * -(-given["rows"] // given["block_rows"]), shape[-1])
    return Launch(kernel(format, x.data.dtype, False, rope, out.scale is None), min(ctas, MOST_CTAS), **given, **others)


def quantize(x: Tensor, format: str, rope: Rotation = STILL, *tables: Tensor) -> QTensor:
    """With `rope`, `tables` are the positions, cos and sin."""
    spec, shape, k = FORMATS[format], x.shape, x.shape[-1]
    if x.ndim != 3:
        x = x.reshape(-1, k) if spec.block_rows == 1 else x.reshape(-1, *shape[-2:])
    x = tensors.aligned(x, k, 16)
    data = x.new_empty((*x.shape[:-1], -(-k // 16) * 2 * spec.bits), dtype=spec.data_dtype)
    sizes = spec.scale_shape(x.shape)
    if spec.block_k == 128 and spec.block_rows == 1:
        strides = _scale_strides(spec, *x.shape[:-1])
        scale = x.new_empty(sizes[-1] * strides[-1], dtype=spec.scale_dtype).as_strided(sizes, strides)
    else:
        scale = x.new_empty(sizes, dtype=spec.scale_dtype)
    addresses, signature = tensors.inspect((x, data, scale, *tables))
    _plan(format, x.get_device(), x.shape, signature, rope, len(tables[1]) if tables else 0).run(addresses, x.device)
    if k % 16:
        data = data.view(torch.uint8)[..., :k].contiguous().view(data.dtype)
    if x.shape != shape:
        data, scale = data.view(spec.data_shape(shape)), scale.view(spec.scale_shape(shape))
    return QTensor.wrap(data, scale, format, shape)


@lru_cache(4096)
def _plan(format: str, device: int, shape: torch.Size, signature: Signature, rope: Rotation, table_rows: int) -> Plan:
    x, data, scale, *tables = tensors.placeholders(signature)
    rotation = {name: tensors.array(t) for name, t in zip(("positions", "cos", "sin"), tables, strict=False)}
    only = launch(format, Tokens(x), Tokens(data, scale), shape, rope, rotation={**rotation, "table_rows": table_rows})
    return Plan(device, [only])


def inverse_rope_quantize(o: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, groups: int, format: str) -> QTensor:
    positions, cos, sin = tensors.dense(positions), tensors.dense(cos), tensors.dense(sin)
    head, turned = o.shape[2], 2 * cos.shape[1]
    whole = (head | turned | cos.data_ptr() | sin.data_ptr()) % 16 == 0 and cos.dtype == sin.dtype and turned > 0
    rope = Rotation("WHOLE_PAIRS" if whole else "ANY_PAIRS", TYPES[cos.dtype], head, turned)
    return quantize(o.reshape(len(o), groups, -1), format, rope, positions, cos, sin)
