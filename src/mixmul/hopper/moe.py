"""The MoE layer as a list of stages: sort and quantise, gate_up with the activation, down, and the weighted sum."""

from __future__ import annotations

from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from mixmul.formats import FORMATS, QTensor
from mixmul.hopper import gemm, moe_decode, quantize, tensors
from mixmul.hopper.configs import configs, tiled
from mixmul.hopper.jit.kernel import Kernel, instance
from mixmul.hopper.jit.launch import Address, Launch, Plan
from mixmul.hopper.moe_call import Call, intermediate_type, row_type, weights_of
from mixmul.hopper.tensors import TYPES, Arguments, Placeholder, Scratch, Signature, Tokens
from mixmul.hopper.traits import Config, DecodeConfig, mma_input
from mixmul.tuning.backend import Built, Launched, Layer
from mixmul.tuning.choice import choose, overrides
from mixmul.tuning.problem import Device, Problem, describe

PAIRS_PER_SORTER, MOST_SORTERS = 2048, 32
MOST_FUSED_SLOTS = 32
CTAS_PER_SM = 16  # for the kernels that loop over live tokens, of which there may be very few
# The counters that the sort clears. With a fused sum there is a count of stored tiles for each column.
NEXT_GATE_UP_TILE, NEXT_DOWN_TILE, STORED_CTAS, STORED_TILES = range(4)


class Buffers:
    """What the stages hand to one another, in one scratch allocation."""

    def __init__(self, call: Call, first: Config, second: Config, scratch: Scratch, tallies: Arguments | None) -> None:
        format, hidden = call.first.input_format, call.second.n
        inner = -(-call.second.k // 128) * 128  # gate_up writes whole tiles

        self.sorted, self.tallies = is_sorted(call, first), tallies
        second = _for_call(second, call, self.sorted)
        self.configs = {"gate_up": first, "down": second}
        columns = -(-hidden // second.tile_n)
        self.counter_count = STORED_TILES + second.fused_sum * columns
        self.counters = scratch.take(torch.int32, self.counter_count)
        self.counts, self.order = scratch.take(torch.int32, call.first.groups), scratch.take(torch.int32, call.pairs)

        self.x = call.x  # as gate_up reads it
        if (
            format
            and not quantize.is_ready(format, call.x)
            and (self.sorted or not gemm.fuses_quantizing(call.first, first))
        ):
            self.x = quantize.take(scratch, format, call.tokens, hidden, gathered=True)

        # The activation's result, as gate_up writes it and as down reads it. With a scale for every 128, gate_up
        # quantises it; with one a token, a launch between the two does.
        if format is not None:
            self.activated = self.intermediate = quantize.take(scratch, format, call.pairs, inner)
        if format is None or FORMATS[format].block_k != 128:
            half = intermediate_type(call.first, call.x.data.dtype)
            self.activated = Tokens(scratch.take(half, call.pairs, inner))
        if format is None:
            self.intermediate = self.activated

        # `HeadStart` in csrc/gemm/pipeline.cuh. It gains nothing if tiles are dealt out.
        self.head_start: Arguments = {}
        if self.sorted and self.intermediate is self.activated and _claims(call.second, second):
            self.head_start = {"groups": call.first.groups // 2, "stored_ctas": self.counter(STORED_CTAS)}

        grain = second.tile_n if second.fused_sum else 32 if second.fragment_order else 8
        self.rows = scratch.take(row_type(call.out.dtype), call.pairs, -(-hidden // grain) * grain)  # down's result

    def counter(self, index: int) -> Address:
        return self.counters.address + 4 * index


def _for_call(second: Config, call: Call, sorted: bool) -> Config:
    """A fused sum reads skipped pairs' rows too, so there must be few. And a token's rows must fit in a stage."""
    fuses = sorted and 4 * call.second.m >= 3 * call.pairs and call.top_k <= MOST_FUSED_SLOTS
    return gemm.for_result(second if fuses else second._replace(fused_sum=False), row_type(call.out.dtype))


def is_sorted(call: Call, gate_up: Config) -> bool:
    """Very few tokens seldom share a routed expert, and the sort's launch costs more than reading one twice. But
    unsorted, a shared expert has tiles for each token, and those can cost a whole round."""
    if 8 * (call.tokens - 1) * call.top_k > call.first.groups:
        return True
    columns = -(-call.first.n // gate_up.tile_n)
    clusters = describe(call.device).sms * gate_up.ctas_per_sm // gate_up.split_k
    repeats = call.tokens - 1 if call.shared else 0
    return -(-(call.pairs - repeats) * columns // clusters) < -(-call.pairs * columns // clusters)


def sort_and_quantize(call: Call, b: Buffers) -> Launch | None:
    """The leading CTAs sort the pairs by expert, and the others quantise the tokens."""
    format = call.first.input_format if b.x is not call.x else None
    sorters = min(-(-call.pairs // PAIRS_PER_SORTER), MOST_SORTERS) if b.sorted else 0
    if not format and not sorters:
        return None
    shape = call.tokens, call.first.k
    return Launch(
        sorter(format, call.x.data.dtype),
        sorters + (min(quantize.ctas_for(format, *shape), _most_ctas(call)) if format else 0),
        **quantize.arguments(format, call.x, b.x, shape) if format else {},
        routing=call.routing,
        counts=b.counts.address,
        order=b.order.address,
        counters=b.counters.address,
        counter_count=b.counter_count,
        sorters=sorters,
        tallies=b.tallies,
    )


def gate_up(call: Call, b: Buffers) -> Launch:
    """Gathers each expert's tokens, multiplies, and applies the activation. The result is in sorted order."""
    out = b.activated.data._replace(dtype=intermediate_type(call.first, call.x.data.dtype))
    others = {**_grouping(call, b, call.first), **call.gating, "out_scales": tensors.scales(b.activated.scale, 1)}
    others["head_start"] = b.head_start
    return gemm.launch(call.first, b.configs["gate_up"], call.device, call.gate_up, b.x, out, call.pairs, **others)


def requantize(call: Call, b: Buffers) -> Launch | None:
    format = call.first.input_format
    if format is None or b.intermediate is b.activated:
        return None

    def by_token(t: Any) -> Placeholder:
        """The sorted rows that are live are at most top_k for each live token, so they go as that many groups."""
        return t and t._replace(strides=(t.strides[0] * call.top_k, *t.strides))

    shape = call.tokens, call.top_k, call.second.k
    arguments = quantize.arguments(
        format, Tokens(by_token(b.activated.data)), Tokens(*map(by_token, b.intermediate)), shape
    )
    ctas = min(call.pairs, _most_ctas(call))
    return Launch(sorter(format, b.activated.data.dtype), ctas, **arguments, routing=call.routing)


def down(call: Call, b: Buffers, gate_up_ctas: int) -> Launch:
    """Multiplies the sorted rows, and scatters them to a row for each pair."""
    config, others = b.configs["down"], _grouping(call, b, call.second)
    others["head_start"] = b.head_start and b.head_start | {"ctas": gate_up_ctas}
    if config.fused_sum:
        others |= {"sum": _final_sum(call), "stored_tiles": b.counter(STORED_TILES)}
    return gemm.launch(
        call.second, config, call.device, call.down, b.intermediate, b.rows, call.pairs, **others, settled=1
    )


def finalize(call: Call, b: Buffers) -> Launch | None:
    """Each token's weighted sum of its rows: a warp for 256 channels."""
    if b.configs["down"].fused_sum:
        return None
    return Launch(
        finalizer(call.out.dtype, b.configs["down"].fragment_order),
        min(-(-call.tokens * -(-call.second.n // 256) // 4), 2 * _most_ctas(call)),
        rows=b.rows.address,
        chunks=b.rows.strides[0] // 8,
        routing=call.routing,
        sum=_final_sum(call),
    )


def _final_sum(call: Call) -> Arguments:
    """`FinalSum` in csrc/moe/final_sum.cuh."""
    out, width = call.out, call.second.n
    return call.final_sum | {
        "out": out.address,
        "out_row": out.strides[0],
        "out_column": out.strides[1],
        "width": width,
        "aligned": call.aligned and width % 8 == 0 and tensors.rows_are_aligned(out.strides, out.dtype),
    }


def _grouping(call: Call, b: Buffers, problem: Problem) -> Arguments:
    index = problem.op == "down"
    shared = call.shared and gemm.last_group(problem, (call.gate_up, call.down)[index], call.shared[index])
    routing = {"routing": call.routing, "shared_expert": shared}
    if not b.sorted:
        return {**routing, "counts": None}
    counter = b.counter((NEXT_GATE_UP_TILE, NEXT_DOWN_TILE)[index])
    next_tile = counter if _claims(problem, b.configs[problem.op]) else None
    return {**routing, "counts": tensors.array(b.counts), "order": b.order.address, "next_tile": next_tile}


def _claims(problem: Problem, config: Config) -> bool:
    """Whether CTAs claim tiles as they go, which evens out their work. A short tile cannot hide the claim."""
    return problem.k > 512 or config.tile_m > 32


def _most_ctas(call: Call) -> int:
    return CTAS_PER_SM * describe(call.device).sms


def sorter(input_format: str | None, source: torch.dtype | None) -> Kernel:
    """If there is nothing to quantise, any instance sorts."""
    if input_format is None or source is None:
        return quantize.kernel("fp8_1x128", torch.bfloat16, sort=True)
    return quantize.kernel(input_format, source, sort=True, decodes=mma_input(input_format) is None)


@cache
def finalizer(out: torch.dtype, fragment_order: bool) -> Kernel:
    parameters = {"row": TYPES[row_type(out)], "out": TYPES[out], "fragment_order": fragment_order}
    return instance("mixmul_moe_finalize", "moe/finalize.cu", parameters, 128)


def run(
    layer: Layer,
    x: Tensor | QTensor,
    ids: Tensor,
    weights: Tensor,
    add: Tensor | None,
    expert_map: Tensor | None,
    count: Tensor | None,
    expected_rows: int,
    out: Tensor,
) -> Launched:
    # Every copy that an odd argument needs is made here: no foreign launch may come between ours.
    data, scale = gemm.parts_of(x)
    given = (
        *(*layer.tensors, tensors.aligned(data, x.shape[1], 16), tensors.near(scale)),
        *(ids.contiguous(), *map(tensors.dense, (weights, add, expert_map)), count, out),
    )
    addresses, signature = tensors.inspect(given)
    constants, chosen = prepare(layer, ids.shape[1], expert_map, expected_rows, out, addresses[-4])
    plan = _plan(constants, signature, *chosen)
    plan.run(addresses, out.device)
    return Launched(plan.run, addresses)


def prepare(
    layer: Layer, top_k: int, expert_map: Tensor | None, expected_rows: int, out: Tensor, add_address: int
) -> tuple[tuple[Any, ...], tuple[Config | DecodeConfig, Config]]:
    """The leading fields of `Call`, and the configs of the two GEMMs."""
    device, (first, second) = out.get_device(), layer.problems(expected_rows)
    first_config, second_config = (choose("hopper", configs, p, describe(device)) for p in (first, second))
    if "down" in (overrides() or ()):  # What is forced must run.
        first_config = tiled(first, first_config, describe(device))
    map_size, aligned = 0 if expert_map is None else len(expert_map), (add_address | out.data_ptr()) % 16 == 0
    constants = first, second, layer.pairing, layer.activation, device, len(out), top_k, map_size, aligned
    return constants, (first_config, second_config)


@lru_cache(4096)
def _plan(constants: tuple[Any, ...], signature: Signature, first: Config | DecodeConfig, second: Config) -> Plan:
    given = tensors.placeholders(signature)
    parts, (x, x_scale, *others) = given[:8], given[8:]
    call = Call._make((*constants, *weights_of(parts), Tokens(x, x_scale), *others, None))
    scratch = Scratch()
    if isinstance(first, DecodeConfig) and moe_decode.serves(call):
        return Plan(call.device, moe_decode.launches(call, first, scratch), scratch.size)
    first = tiled(call.first, first, describe(call.device))
    return Plan(call.device, tiled_launches(call, first, second, scratch), scratch.size)


def tiled_launches(
    call: Call, first: Config, second: Config, scratch: Scratch, tallies: Arguments | None = None
) -> list[Launch]:
    """`tallies` are those of a block's top-k, if it leaves any for the sort."""
    b = Buffers(call, first, second, scratch, tallies)
    up = gate_up(call, b)
    stages = sort_and_quantize(call, b), up, requantize(call, b), down(call, b, up.ctas), finalize(call, b)
    return [launch for launch in stages if launch]


def build(problem: Problem, config: Config | DecodeConfig, device: Device, dtype: torch.dtype) -> list[Built]:
    """The kernels that `run` can launch for one of its GEMMs, and those before or after it."""
    if isinstance(config, DecodeConfig):
        built = [kernel.built() for kernel in moe_decode.kernels(problem, config, dtype)]
        return built + build(problem, tiled(problem, config, device), device, dtype)
    format, half, rows = problem.input_format, intermediate_type(problem, dtype), row_type(dtype)
    source = None if mma_input(format) else half
    if problem.op == "down":
        config = gemm.for_result(config, rows)
        kernels = [gemm.kernel(problem, each, source, rows) for each in {config, config._replace(fused_sum=False)}]
        kernels.append(finalizer(dtype, config.fragment_order))
    else:
        sources = [None, dtype] if gemm.fuses_quantizing(problem, config) else [source]
        kernels = [gemm.kernel(problem, config, each, half) for each in sources]
        kernels += dict.fromkeys(sorter(format, each) for each in (None, half, *quantize.unready_types(format, dtype)))
    return [kernel.built() for kernel in kernels]
