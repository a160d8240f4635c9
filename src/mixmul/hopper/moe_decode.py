"""Launches csrc/decode/kernel.cu: the MoE layer for a few tokens, each with CTAs of its own."""

from __future__ import annotations

from functools import cache
from itertools import accumulate
from typing import NamedTuple

import torch

from mixmul.formats import FORMATS
from mixmul.hopper import gemm, quantize, tensors
from mixmul.hopper.jit.kernel import Kernel, instance
from mixmul.hopper.jit.launch import Launch
from mixmul.hopper.moe_call import Call, intermediate_type
from mixmul.hopper.route import lane_experts
from mixmul.hopper.tensors import TYPES, Arguments, Placeholder, Scratch, Tokens
from mixmul.hopper.traits import (
    SHARED_HALF,
    SHARED_LIMIT,
    DecodeConfig,
    KernelTraits,
    dequant_parameters,
    generated,
    traits_of,
)
from mixmul.tuning.problem import Problem, describe

# What a CTA has threads for. The lists of slots and of pairs are in csrc/decode/share.cuh.
MOST_ITEMS, MOST_STRIPS, MOST_CELLS, MOST_SLOTS, LISTED_PAIRS = 112, 64, 2048, 32, 128
STREAMED_STRIPS = 24  # Past this, weights that only the memory bounds go quicker with two CTAs on an SM.
PLANE_BYTES, FEWEST_PLANES = 256, 32
_TRAITS = "gate_up", "gated", "activation", "k_block", "panel_bytes", "square_blocks", "row_scales", "block_scales"


def _fixed_bytes(traits: KernelTraits, config: DecodeConfig) -> int:
    """At least the size of `Shared`, which checks it."""
    return -(-4 * config.warpgroups * config.depth * traits.decode_slot_bytes // 1024) * 1024 + 2048


def _item_bytes(traits: KernelTraits) -> int:
    lists = 1 + (traits.dequantizes and traits.weight_scale != "NO_TYPE") + traits.zeros
    return lists * (32 if traits.gate_up else 64) + 32 * traits.square_blocks + 16 * traits.wide_rows


def _passes(traits: KernelTraits) -> int:
    """Each stages 8192 elements of the token. A float32 x leaves no registers for a third."""
    return 2 if traits.gate_up else 3


@cache
def kernel(
    traits: KernelTraits,
    input_format: str | None,
    config: DecodeConfig,
    source: torch.dtype | None,
    out: torch.dtype,
    spreads: bool,
    routes: int,
) -> Kernel:
    """`source` is the type of x, unless it is quantised already. With `routes` experts in each lane, it finds the top k
    itself."""
    element, spec = TYPES[source] if source else traits.input, FORMATS[input_format] if input_format else None
    operand = "BF16" if spec else element  # if the tensor core reads 16 bits
    parameters = {
        **{name: getattr(traits, name) for name in _TRAITS},
        **dequant_parameters(traits, operand),
        **config._asdict(),
        "source": element,
        "input": traits.input or operand,
        "input_block": (spec and spec.block_k) or 0,
        "input_e8m0": spec is not None and spec.e8m0,
        "out": TYPES[out],
        "spreads": spreads,
        "passes": _passes(traits),
        "fixed_bytes": _fixed_bytes(traits, config),
        "item_bytes": _item_bytes(traits),
        "lane_experts": routes,
        "partials": routes > 0,
    }
    return instance(
        f"mixmul_decode_{'gate_up' if traits.gate_up else 'down'}_{traits.weight.lower()}",
        "decode/kernel.cu",
        parameters,
        threads=128 * config.warpgroups,
        shared=SHARED_LIMIT,
        generated=generated(traits, operand, {8}, from_registers=True),
        instruction="HMMA" if traits.dequantizes and not traits.input else traits.instruction,
    )


class Work(NamedTuple):
    """One GEMM as the kernel divides it: for one pair of gate_up, or for one token of down with all its `slots`."""

    problem: Problem
    traits: KernelTraits
    slots: int

    @staticmethod
    def of(problem: Problem, slots: int) -> Work:
        return Work(problem, traits_of(problem), 1 if problem.op == "gate_up" else slots)

    @property
    def units(self) -> int:
        """Strips, each with the strip of its up rows. Those of gate_up are padded to 16 rows, as down reads them."""
        channels = self.problem.n >> self.traits.gated
        return 2 * -(-channels // 16) if self.traits.gate_up else -(-channels // 8)

    @property
    def k_blocks(self) -> int:
        return -(-self.problem.k // self.traits.k_block)

    @property
    def windows(self) -> int:
        return -(-self.slots * self.k_blocks // 8)

    @property
    def expert_bytes(self) -> int:
        return gemm.expert_bytes(self.problem)

    @property
    def fits(self) -> bool:
        """Whether a CTA's threads hold the token, and 32 bits count an expert's bytes."""
        elements = self.slots * self.k_blocks * self.traits.k_block
        return self.slots <= MOST_SLOTS and elements <= 8192 * _passes(self.traits) and self.expert_bytes < 1 << 32

    @property
    def fewest_shares(self) -> int:
        most = MOST_STRIPS if self.traits.weight_bits == 4 else STREAMED_STRIPS
        strips = min(most, MOST_ITEMS // self.windows, MOST_CELLS // (8 * self.slots))
        return -(-self.units // (strips >> self.traits.gated))

    def shares(self, count: int, sms: int) -> int:
        """The CTAs for each of `count` such works, which together fill the GPU a whole number of times."""
        return min(-(-self.fewest_shares * count // sms) * sms // count, self.units)

    def shared_memory(
        self, config: DecodeConfig, shares: int, biased: bool, half: int = SHARED_HALF
    ) -> tuple[int, Arguments]:
        """The bytes that a CTA needs, and where its arrays start. It takes half of an SM's if it can."""
        traits = self.traits
        strips = -(-self.units // shares) << traits.gated
        per_cell = 32 * strips * self.slots
        sizes = {
            "items_at": (strips * self.windows + config.depth * config.warpgroups) * _item_bytes(traits),
            "totals_at": per_cell,
            "factors_at": per_cell * (traits.row_scales or traits.row_factors),
            "biases_at": per_cell * biased,
            "parts_at": 0,
        }
        after_token = _fixed_bytes(traits, config) + self.windows * 8 * traits.token_bytes
        starts = dict(zip(sizes, accumulate(sizes.values(), initial=after_token), strict=False))
        size = half if starts["parts_at"] + FEWEST_PLANES * PLANE_BYTES <= half else SHARED_LIMIT
        return size, starts | {"planes": (size - starts["parts_at"]) // PLANE_BYTES}


def serves(call: Call) -> bool:
    readable = call.x.scale is None or quantize.is_ready(call.first.input_format, call.x)
    fits = all(Work.of(problem, call.slots).fits for problem in (call.first, call.second))
    return readable and fits and call.pairs <= LISTED_PAIRS


def launches(call: Call, config: DecodeConfig, scratch: Scratch, router: Arguments | None = None) -> list[Launch]:
    """With a `router`, the kernels choose the experts themselves, from the previous launch's logits."""
    first, second = Work.of(call.first, call.slots), Work.of(call.second, call.slots)
    sms, width = describe(call.device).sms, -(-call.second.k // 16) * 16
    hidden = scratch.take(intermediate_type(call.first, call.x.data.dtype), call.tokens * call.slots, width)

    shares = first.shares(call.pairs, sms)
    routed = call.pairs * shares
    if call.first.m < call.pairs:  # The CTAs take jobs in turn, however many there are.
        shares = first.fewest_shares
        routed = min(-(-shares * call.first.m // sms), 2) * sms
    shared_shares = first.shares(call.tokens, sms)
    ctas = routed + call.tokens * shared_shares * (call.slots - call.top_k)
    # CTAs that start while another kernel runs pile up on its idle SMs, two to each. So either only one of gate_up's
    # fits an SM, beside one of down's, or down has enough for every SM to get two.
    uneven, each = 1024 * (ctas <= sms), second.shares(call.tokens, sms)
    if routed > sms and second.shared_memory(config, each, call.down.bias is not None)[0] == SHARED_HALF:
        each = second.shares(call.tokens, 2 * sms)
    gate_up = {"shares": shares, "shared_shares": shared_shares, "routed_ctas": routed, **call.gating}
    gate_up["shared_panels"] = router and call.shared_panels
    down = {"shares": each, **call.final_sum}
    return [
        _launch(call, config, router, first, call.x, hidden, ctas, min(shares, shared_shares), uneven, gate_up),
        _launch(call, config, router, second, Tokens(hidden), call.out, call.tokens * each, each, -uneven, down),
    ]


def _launch(
    call: Call,
    config: DecodeConfig,
    router: Arguments | None,
    work: Work,
    x: Tokens,
    out: Placeholder,
    ctas: int,
    fewest_shares: int,
    over_half: int,
    others: Arguments,
) -> Launch:
    problem, index = work.problem, work.problem.op == "down"
    w, spreads = (call.gate_up, call.down)[index], not index and problem.m < call.pairs
    size, places = work.shared_memory(config, fewest_shares, w.bias is not None, SHARED_HALF + over_half)
    each = lane_experts(router["experts"]) if router else 0
    return Launch(
        kernel(work.traits, problem.input_format, config, x.float_type, out.dtype, spreads, each),
        ctas,
        size,
        **places,
        routed=_weights(work, w),
        shared_expert=call.shared and _weights(work, call.shared[index]),
        shared_index=call.shared_index,
        expert_words=work.expert_bytes // 4,
        x=x.data.address,
        x_row=x.data.byte_stride(0),
        x_scales=gemm.token_scales(problem, x),
        routing=call.routing,
        router=router,
        out=out.address,
        out_row=out.strides[0],
        out_column=out.strides[1],
        n=problem.n >> problem.gated,
        k=problem.k,
        k_blocks={"value": work.k_blocks, "inverse": -(-(1 << 20) // work.k_blocks)},
        units=work.units,
        slots=call.slots,
        **others,
    )


def _weights(work: Work, w: gemm.Weight) -> Arguments:
    by_row = work.traits.row_factors or FORMATS[work.problem.weight_format].block_rows is not None
    return {"panels": w.data.address, "scales": tensors.scales(w.scale, 0, by_row), "bias": w.bias and w.bias.address}


def kernels(problem: Problem, config: DecodeConfig, dtype: torch.dtype, routes: int = 0) -> list[Kernel]:
    """Those of both GEMMs, for the problem of gate_up."""
    traits, format, half = traits_of(problem), problem.input_format, intermediate_type(problem, dtype)
    sources = [half] if format is None else [dtype] if routes else [dtype, None if traits.input else half]
    return [
        *(
            kernel(traits, format, config, source, half, spreads, routes)
            for source in dict.fromkeys(sources)
            for spreads in (False, True)
        ),
        kernel(traits_of(problem._replace(op="down")), format, config, half, dtype, False, routes),
    ]
