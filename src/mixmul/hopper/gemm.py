"""Launches csrc/gemm/kernel.cu: `gemm`, `bmm`, `grouped_gemm`, and the MoE layer's two GEMMs."""

from __future__ import annotations

from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mixmul.formats import FORMATS, QTensor
from mixmul.hopper import quantize, tensors
from mixmul.hopper.configs import configs
from mixmul.hopper.jit.kernel import Kernel, instance
from mixmul.hopper.jit.launch import Launch, Plan, TensorMap
from mixmul.hopper.tensors import TYPES, Arguments, Placeholder, Scratch, Signature, Tokens
from mixmul.hopper.traits import (
    Config,
    KernelTraits,
    generated,
    mma_input,
    mma_widths,
    parameters,
    shared_bytes,
    tma_tokens,
    traits_of,
)
from mixmul.tuning.backend import Built, Launched
from mixmul.tuning.choice import choose
from mixmul.tuning.problem import Numerics, Op, Problem, describe

FUSED_ROWS = 4  # Up to this many rows, finding whole rows' scales in every CTA is quicker than a launch.


class Weight(NamedTuple):
    data: Placeholder
    scale: Placeholder
    extra: Placeholder | None
    bias: Placeholder | None


def kernel(problem: Problem, config: Config, source: torch.dtype | None, out: torch.dtype) -> Kernel:
    """`source` is the type of x, if the kernel reads it as floats."""
    config, fusion = for_tokens(problem, config, source), _fusion(problem, source)
    return _kernel(traits_of(problem), config, TYPES[source or torch.bfloat16], fusion, TYPES[out])


def _fusion(problem: Problem, source: torch.dtype | None) -> str:
    """How the kernel itself quantises its tokens: `FUSION` in csrc/gemm/parameters.cuh."""
    if source is None or (quantized := mma_input(problem.input_format)) is None:
        return "READY"
    return "QUANTIZE_BLOCKS" if quantized.block_k else "QUANTIZE_ROWS"


@cache
def _kernel(traits: KernelTraits, config: Config, source: str, fusion: str, out: str) -> Kernel:
    kind = "gate_up" if traits.gate_up else "grouped" if traits.grouped else "dense"
    return instance(
        f"mixmul_{kind}_{traits.weight.lower()}_{config.tile_m}x{config.tile_n}",
        "gemm/kernel.cu",
        parameters(traits, config, source, fusion) | {"out": out},
        threads=128 * (config.warpgroups + config.producer_groups),
        shared=shared_bytes(traits, config),
        cluster=config.split_k * config.multicast,
        generated=generated(traits, source, mma_widths(traits, config), traits.dequantizes),
        instruction=traits.instruction,
    )


def for_result(config: Config, dtype: torch.dtype, aligned: bool = True) -> Config:
    """Only aligned rows of 16 bits can be staged. Any other result is stored from registers."""
    if dtype.itemsize == 2 and aligned:
        return config
    return config._replace(store_buffers=0, fragment_order=False, fused_sum=False)


def for_tokens(problem: Problem, config: Config, source: torch.dtype | None) -> Config:
    """The widest tiles have no registers for scales that are not of the tokens' type, and so cannot be folded."""
    folds = traits_of(problem).folds
    crowded = source and len(folds) == 1 and TYPES[source] not in folds and config.mma_n * config.mma_tiles > 256
    return config._replace(tile_m=128) if crowded else config


def fuses_quantizing(problem: Problem, config: Config) -> bool:
    """Whether the kernel can quantise a float x itself."""
    if (quantized := mma_input(problem.input_format)) is None or config.tile_m > 8 or problem.k % 16:
        return False
    if quantized.block_k:
        return problem.op != "grouped_gemm" and (problem.op == "gate_up" or problem.m <= 8)
    return problem.op == "gemm" and problem.m <= FUSED_ROWS


def launch(
    problem: Problem, config: Config, device: int, w: Weight, x: Tokens, out: Placeholder, m: int, **others: Any
) -> Launch:
    """One GEMM of m rows. `others` are further members of `Args`: how the rows are grouped, and the activation."""
    traits, groups, k = traits_of(problem), problem.groups, problem.k
    config = for_tokens(problem, config, x.float_type)
    n, maps = problem.n >> traits.gated, {}
    # In a matrix, the stride that stands for the groups' is the rows'.
    x_strides, out_strides = ((t.byte_stride(0), t.byte_stride(-2)) for t in (x.data, out))
    if traits.plain:
        width, strides = traits.panel_bytes // 64, (w.data.byte_stride(-2), w.data.byte_stride(0))
        maps["weight_map"] = TensorMap(
            w.data.address, 1, (k * traits.weight_bits // 8, n, groups), strides, (width, 64)
        )
    if tma_tokens(traits, config) and _fusion(problem, x.float_type) == "READY":
        shape = k * x.data.dtype.itemsize, m, 1 if traits.grouped else groups
        maps["token_map"] = TensorMap(x.data.address, 1, shape, (*x_strides,), (128, config.tile_m))
        if not traits.grouped and m % config.tile_m:
            maps["tail_map"] = maps["token_map"]._replace(box=(128, m % config.tile_m))
    if config.store_buffers and not traits.grouped:
        maps["out_map"] = TensorMap(out.address, 2, (n, m, groups), out_strides, (64, config.tma_store_rows))

    chosen = kernel(problem, config, x.float_type, out.dtype)
    clusters = describe(device).sms * config.ctas_per_sm // chosen.cluster
    if chosen.cluster > 1:
        clusters = min(clusters, chosen.clusters)
    columns = -(-(n << traits.gated) // config.tile_n)
    if traits.grouped:  # Its tiles at most. Without counts, each row is a group.
        tiles = columns * (min(m, groups + m // config.tile_m) if others["counts"] else m)
    else:  # A last, nearly empty round could not keep the memory busy, so as few CTAs as need the same rounds.
        others["grid"] = tile_grid(config, groups, m, columns)
        tiles = others["grid"]["tiles"]
        clusters = -(-tiles // -(-tiles // clusters))
    if config.fused_sum:
        others["stage_tokens"] = config.panels * traits.panel_bytes // (2 * config.tile_n) // others["routing"]["top_k"]
    return Launch(
        chosen,
        min(tiles, clusters) * chosen.cluster,
        **maps,
        panels=w.data.address,
        **_weight_scales(problem, traits, w),
        bias=tensors.array(w.bias),
        groups=groups,
        m=m,
        n=n,
        k=k,
        columns=tensors.divisor(columns),
        x=x.data.address,
        x_row=x_strides[0],
        x_group=x_strides[1],
        token_scales=token_scales(problem, x),
        out=out.address,
        out_row=out.strides[0],
        out_group=out.strides[-2],
        out_column=out.strides[-1],
        **others,
    )


def tile_grid(config: Config, groups: int, m: int, columns: int) -> Arguments:
    """`TileGrid` in csrc/gemm/pipeline.cuh."""
    chunks = -(-m // (config.tile_m * config.multicast))
    return {
        "tiles": groups * chunks * columns,
        "whole_bands": chunks // config.band,
        "group_tiles": tensors.divisor(chunks * columns),
        "band_tiles": tensors.divisor(min(config.band, chunks) * columns),
        "last_band": tensors.divisor(chunks % config.band or 1),
    }


def _weight_scales(problem: Problem, traits: KernelTraits, w: Weight) -> Arguments:
    spec = FORMATS[problem.weight_format]
    by_row, by_k = spec.block_rows is not None, spec.block_k is not None
    if traits.plain and traits.dequantizes:
        found = {"weight_scales": tensors.scales(w.scale, 0, by_row, by_k), "block_rows": spec.block_rows or 1}
        if traits.zeros or w.extra is None:
            return found | {"zeros": tensors.scales(w.extra, 0, by_row, by_k)}
        strides = w.extra.strides  # of a global scale for each row, or for each matrix
        by_row = len(strides) == len(w.scale.strides)
        return found | {
            "row_scales": tensors.scales(w.extra._replace(strides=strides if by_row else (*strides, 0, 0)), 0)
        }
    if traits.square_blocks:
        return {"weight_scales": tensors.scales(w.scale, 0)}
    return {
        "row_scales": tensors.scales(w.scale, 0, by_row or traits.row_factors)
        if traits.row_scales or traits.row_factors
        else None
    }


def expert_bytes(problem: Problem) -> int:
    """Of one group's panels."""
    traits = traits_of(problem)
    panels = -(-(problem.n >> traits.gated) // 64) << traits.gated
    return panels * -(-problem.k // traits.k_block) * traits.panel_bytes


def last_group(problem: Problem, others: Weight, w: Weight) -> Arguments:
    """`SharedExpert` in csrc/gemm/pipeline.cuh, for a weight of one group that follows the `others`."""
    back = 1 - problem.groups
    return {
        "panels": w.data.address + back * expert_bytes(problem),
        "scales": w.scale.address + back * others.scale.byte_stride(0),
        "bias": w.bias and w.bias.address + back * 4 * problem.n,
    }


def token_scales(problem: Problem, x: Tokens) -> Arguments | None:
    by_k = problem.input_format is not None and FORMATS[problem.input_format].block_k is not None
    return tensors.scales(x.scale, 1, by_k=by_k)


def parts_of(x: Tensor | QTensor) -> tuple[Tensor, Tensor | None]:
    return (x.data, x.scale) if isinstance(x, QTensor) else (x, None)


def run(
    op: Op, x: Tensor | QTensor, w: QTensor, extra: Tensor | None, out: Tensor, numerics: Numerics, expected_rows: int
) -> Launched:
    """x is [M, K], or [M, G, K] for "bmm"; `out` likewise. `extra` is the bias, or the counts of "grouped_gemm"."""
    device, m = out.get_device(), x.shape[0]
    problem = Problem.of(op, w, expected_rows, numerics)
    config = choose("hopper", configs, problem, describe(device))
    data, scale = parts_of(x)
    addresses, signature = tensors.inspect((w.data, w.scale, w.extra, data, scale, extra, out))
    if (w.data.data_ptr() | data.data_ptr()) % 16 or not _readable(problem, m, signature):
        if scale is None and (quantized := mma_input(problem.input_format)) and not fuses_quantizing(problem, config):
            data, scale = quantize.quantize(data, quantized.name).parts
        copies = (
            *(tensors.aligned(w.data, w.data.shape[-1]), tensors.near(w.scale), tensors.near(w.extra)),
            *(tensors.aligned(data, problem.k, 16), tensors.near(scale), tensors.dense(extra), out),
        )
        addresses, signature = tensors.inspect(copies)
    plan = _plan(problem, config, device, m, signature, addresses[-1] % 16 == 0, addresses[-3] % 16 == 0)
    plan.run(addresses, out.device)
    return Launched(plan.run, addresses)


@lru_cache(4096)
def _readable(problem: Problem, m: int, signature: Signature) -> bool:
    """Whether the kernels can read tensors of these strides as they lie."""
    w, w_scale, w_extra, x, x_scale, extra, _ = tensors.placeholders(signature)
    rows = problem.k % 16 == 0 and all(tensors.rows_are_aligned(t.strides, t.dtype) for t in (x, w))
    near = all(map(tensors.is_near, (x_scale, w_scale, w_extra))) and m * problem.groups < 1 << 30  # also in scratch
    return rows and near and tensors.is_dense(extra)


@lru_cache(4096)
def _plan(
    problem: Problem, config: Config, device: int, m: int, signature: Signature, out_aligned: bool, scales_aligned: bool
) -> Plan:
    w, w_scale, w_extra, data, scale, extra, out = tensors.placeholders(signature)
    bias, counts = (None, extra) if problem.op == "grouped_gemm" else (extra, None)
    x, launches, scratch = Tokens(data, scale), [], Scratch()
    if (format := problem.input_format) and not (quantize.is_ready(format, x) or fuses_quantizing(problem, config)):
        shape = (m, problem.groups, problem.k) if problem.op == "bmm" else (m, problem.k)
        x = quantize.take(scratch, format, *shape)
        launches.append(quantize.launch(format, Tokens(data, scale), x, shape))
    aligned = out_aligned and problem.n % 8 == 0 and tensors.rows_are_aligned(out.strides, out.dtype)
    in_fours = scales_aligned and _in_fours(token_scales(problem, x), problem.groups)
    weight, config = Weight(w, w_scale, w_extra, bias), for_result(config, out.dtype, aligned)
    launches.append(
        launch(problem, config, device, weight, x, out, m, counts=tensors.array(counts), scales_in_fours=in_fours)
    )
    return Plan(device, launches, scratch.size)


def _in_fours(scales: Arguments | None, groups: int) -> bool:
    """Whether each K block's token scales lie together in aligned fours, as the quantiser leaves them."""
    if scales is None or scales["row_stride"] != 1 or scales["k_stride"] == 0:
        return False
    return (scales["k_stride"] | scales["group_stride"] * (groups > 1)) % 4 == 0


def build(problem: Problem, config: Config, dtype: torch.dtype) -> list[Built]:
    """The kernels that `run` can launch, for a float x and for a quantised one."""
    config = for_result(config, dtype, problem.n % 8 == 0)
    if problem.input_format is None:
        return [kernel(problem, config, FORMATS[problem.weight_format].activation_dtype(dtype), dtype).built()]
    ready = None if mma_input(problem.input_format) else torch.bfloat16
    sources = [ready, dtype] if fuses_quantizing(problem, config) else [ready]
    kernels = [kernel(problem, config, source, dtype) for source in sources]
    unready = quantize.unready_types(problem.input_format, dtype)
    kernels += [quantize.kernel(problem.input_format, source, decodes=bool(ready)) for source in unready]
    return [each.built() for each in dict.fromkeys(kernels)]
