"""From a problem and a config to one instance of the GEMM kernel: its parameters, shared memory and registers."""

from __future__ import annotations

from typing import NamedTuple

import torch

from mixmul.formats import FORMATS, PLAIN, Format
from mixmul.hopper.jit import compiler
from mixmul.hopper.jit.mma import mma_functions
from mixmul.hopper.tensors import TYPES
from mixmul.hopper.weights import packing_of, panels
from mixmul.tuning.problem import Problem

SHARED_LIMIT = 232448  # bytes for one CTA
SHARED_HALF = 115712  # bytes for each of two
_SCALE_TYPES = TYPES | {torch.uint8: "E8M0", torch.float8_e4m3fn: "E4M3"}


class Config(NamedTuple):
    tile_m: int  # tokens
    tile_n: int  # weight rows
    warpgroups: int  # that multiply
    stages: int
    split_k: int = 1  # CTAs of a cluster that share K
    multicast: int = 1  # CTAs of a cluster that share weights
    store_buffers: int = 0  # staging pieces for each warpgroup; with none, results are stored from registers
    swap_ab: bool = True  # weights are the MMA's rows, and tokens its columns
    ctas_per_sm: int = 1
    # Only for down:
    fragment_order: bool = False  # its rows leave straight from registers, and the final sum puts them in order
    fused_sum: bool = False  # it also does the final sum, while its rows are in L2

    @property
    def panels(self) -> int:
        """Of 64 weight rows."""
        return self.tile_n // 64

    @property
    def sliver(self) -> int:
        """The rest, which lets tiles fill a wave."""
        return self.tile_n % 64

    @property
    def mma_tiles(self) -> int:
        """For each warpgroup."""
        return self.panels // self.warpgroups if self.swap_ab else 1 + self.panels // 4

    @property
    def mma_n(self) -> int:
        return self.tile_m if self.swap_ab else self.tile_n // self.mma_tiles

    @property
    def producer_groups(self) -> int:
        """Warpgroups that load. A lone panel's K blocks are too short for three token warps to keep up."""
        return 2 if self.panels == 1 and self.tile_m <= 32 and self.stages >= 7 else 1

    @property
    def half_sm(self) -> bool:
        """Whether it takes only half of an SM's registers. A pair that shares weights keeps two SMs to itself."""
        return self.mma_n * self.mma_tiles <= (64, 32, 8)[self.warpgroups - 1] and self.multicast == 1

    @property
    def share(self) -> int:
        """The tokens of a tile that each CTA of a split finishes."""
        return -(-self.tile_m // 8 // self.split_k) * 8

    @property
    def band(self) -> int:
        """Chunks of tokens that meet the same weights in turn."""
        return -(-2048 // (self.tile_m * self.multicast))

    @property
    def tma_store_rows(self) -> int:
        return min(self.share & -self.share, 64)

    @property
    def tile_slots(self) -> int:
        """Tiles that the producers may know ahead. Narrow tiles can be as short as a K block or two."""
        return 2 if self.tile_m > 32 and self.swap_ab else 4


class DecodeConfig(NamedTuple):
    """Chosen for gate_up, it has csrc/decode/kernel.cu run both GEMMs of the layer."""

    warpgroups: int
    depth: int  # of each warp's ring


class KernelTraits(NamedTuple):
    """What a problem, whatever its size, asks of the kernel. csrc/gemm/parameters.cuh describes the fields."""

    weight: str
    input: str  # or "" for 16 bits
    plain: bool
    grouped: bool
    gate_up: bool
    gated: bool
    activation: str
    requantize: bool
    block_scales: bool
    square_blocks: bool
    straddling: bool
    promote: bool
    panel_bytes: int
    input_e8m0: bool
    row_scales: bool
    # For csrc/dequant/fragments.cuh
    dequantizer: str
    weight_bits: int
    group_k: int
    weight_scale: str
    zeros: bool
    folds: tuple[str, ...]  # for these types of tokens
    row_factors: bool
    wide_rows: bool

    @property
    def dequantizes(self) -> bool:
        return self.dequantizer != "none"

    @property
    def by_group(self) -> bool:
        """Whether no type of tokens spares it the main loop by groups."""
        return (
            self.dequantizes
            and self.weight_scale != "NO_TYPE"
            and (self.input or "BF16") not in self.folds
            and "F16" not in self.folds
        )

    @property
    def k_block(self) -> int:
        """Elements of K in one stage of the pipeline."""
        return 64 if self.weight_bits == 16 else 128

    @property
    def token_bytes(self) -> int:
        """Of one token in a K block."""
        return self.k_block * (1 if self.input else 2)

    @property
    def decode_slot_bytes(self) -> int:
        """SLOT_BYTES in csrc/decode/share.cuh: a quarter of a panel's codes, and half of what follows them."""
        return self.panel_bytes // 2 - 256 * min(self.weight_bits, 8)

    @property
    def instruction(self) -> str:
        return {"E4M3": "QGMMA", "INT8": "IGMMA", "": "HGMMA"}[self.input]


def mma_input(input_format: str | None) -> Format | None:
    """The format in which the tensor core reads the tokens, or None for 16 bits.

    Hopper's MMA takes no scale for every 32. Such tokens are rounded to their format, and kept in bfloat16, exactly.
    """
    return None if input_format is None or FORMATS[input_format].block_k == 32 else FORMATS[input_format]


def traits_of(problem: Problem) -> KernelTraits:
    w, x = FORMATS[problem.weight_format], mma_input(problem.input_format)
    plain, gate_up, input_bits = problem.layout == PLAIN, problem.op == "gate_up", 8 if x else 16
    dequantizes, packing = panels.dequantizes(w, input_bits), packing_of(w)
    fragments, squares = dequantizes and not plain, w.block_rows == 128 and not dequantizes
    block_scales = squares or (x is not None and x.block_k == 128)
    # An int32 holds 2^17 products of bytes. Longer sums move to float32.
    promote = x is not None and (
        problem.k >= 1 << 17 if x.element == "int8" else block_scales or not problem.fast_accumulate
    )
    halves = problem.gated and panels.PANELS[problem.layout].pairing == "halves"
    return KernelTraits(
        weight=w.element.upper(),
        input=x.element.upper() if x else "",
        plain=plain,
        grouped=problem.op not in ("gemm", "bmm"),
        gate_up=gate_up,
        gated=problem.gated,
        activation=problem.activation if gate_up else "swiglu",
        requantize=gate_up and x is not None and x.block_k == 128,
        block_scales=block_scales,
        square_blocks=squares,
        straddling=halves and squares and problem.n % 128 != 0,
        promote=promote,
        panel_bytes=1024 * min(w.bits, 8) if plain else panels.panel_bytes(w, input_bits, problem.zeros),
        input_e8m0=x is not None and x.e8m0,
        row_scales=plain and w.extra == "global_scale" if dequantizes else w.bits == 8 and not squares,
        dequantizer=w.backends["hopper"].dequantize if dequantizes else "none",
        weight_bits=w.bits,
        group_k=w.block_k or 128,
        weight_scale="NO_TYPE" if fragments and w.block_k is None else _SCALE_TYPES[w.scale_dtype],
        zeros=problem.zeros,
        folds=packing.folds(w) if fragments else (),
        row_factors=fragments and packing.has_factors(w),
        wide_rows=fragments and packing.wide_rows,
    )


def store_warps(traits: KernelTraits, c: Config) -> int:
    """Producer warps that store a large dense tile's result instead."""
    large = c.share * c.tile_n > 128 * 128 and c.warpgroups < 3  # Three would leave no warp for the tokens.
    return c.warpgroups if large and not traits.grouped and c.store_buffers > 0 else 0


def tma_tokens(traits: KernelTraits, c: Config) -> bool:
    """Unless the kernel quantises them. Scattered tokens are gathered instead, and so are a group's few."""
    return not traits.grouped or (not traits.gate_up and c.tile_m > 48)


def shared_bytes(traits: KernelTraits, c: Config) -> int:
    """At least the size of `Shared` in csrc/gemm/pipeline.cuh, which checks it."""
    slots = -(-c.tile_m // 16) * 16 if c.swap_ab else c.tile_m + 4
    sets = traits.block_scales * (c.panels * (1 + traits.straddling) if traits.square_blocks and c.swap_ab else 1)
    stage = c.tile_m * traits.token_bytes + c.tile_n * traits.panel_bytes // 64 + 4 * sets * slots + 16
    staging = c.warpgroups * c.store_buffers * min(-(-c.share // 16) * 16, 64) * 128
    partials = (c.split_k - 1) * c.share * c.tile_n * 4
    tile_info = 32 + c.swap_ab * (512 * c.panels + 4 * c.tile_m) + 4 * c.tile_m * traits.grouped
    barriers = 80 + 16 * store_warps(traits, c) * c.store_buffers
    size = c.stages * stage + staging + partials + c.tile_slots * tile_info + barriers
    # CTAs that start while the kernel before is running pile up on its idle SMs, as many as fit.
    return max(size, SHARED_HALF + 128) if traits.grouped and c.ctas_per_sm == 1 else size


def mma_widths(traits: KernelTraits, c: Config) -> set[int]:
    """A grouped tile runs the narrowest main loop that holds its tokens, and the loop by groups takes slices."""
    if not c.swap_ab:
        return {c.mma_n}
    return {
        c.tile_m,
        *(range(16, c.tile_m, 16) if traits.grouped else ()),
        *(w for w in (16, 32, 64) if traits.dequantizes and w < c.tile_m),
    }


def registers(c: Config, fused: bool) -> tuple[int, int]:
    """For each producer and each consumer thread. With 0 for the first, all keep what they were launched with."""
    groups = c.warpgroups + c.producer_groups
    even = min(512 // (1 + c.half_sm) // groups // 8 * 8, 248)
    if groups == 2 or (c.producer_groups == 2 and c.tile_m <= 16) or (c.warpgroups == 3 and c.tile_m <= 64):
        return 0, even
    if c.warpgroups == 3:
        return 32, 160
    producer = 64 if fused else 48 if c.half_sm else 40 if c.mma_n * c.mma_tiles > 128 else 72
    return producer, (even * groups - producer * c.producer_groups) // c.warpgroups // 8 * 8


def dequant_parameters(traits: KernelTraits, source: str) -> dict[str, object]:
    """Those of csrc/dequant/fragments.cuh."""
    names = "dequantizes", "plain", "weight_bits", "group_k", "weight_scale", "zeros", "row_factors", "wide_rows"
    return {name: getattr(traits, name) for name in names} | {"folds": (traits.input or source) in traits.folds}


def generated(traits: KernelTraits, source: str, widths: set[int], from_registers: bool) -> dict[str, str]:
    """The text of a kernel's `#include <mma>` and `#include <dequantizer>`."""
    mma = mma_functions(traits.input or source, widths, from_registers)
    return {"mma": mma, "dequantizer": compiler.text_of(f"dequant/{traits.dequantizer}.cuh")}


def parameters(traits: KernelTraits, c: Config, source: str, fusion: str) -> dict[str, object]:
    """Those of csrc/gemm/parameters.cuh that the traits and the config decide."""
    producer, consumer = registers(c, fusion != "READY")
    derived = "panels", "sliver", "mma_tiles", "producer_groups", "half_sm", "band", "tma_store_rows", "tile_slots"
    return {
        **{name: value for name, value in traits._asdict().items() if name != "dequantizer"},
        **dequant_parameters(traits, source),
        "k_block": traits.k_block,
        **{name: getattr(c, name) for name in (*c._fields, *derived) if name != "ctas_per_sm"},
        "input": traits.input or source,
        "source": source,
        "fusion": fusion,
        "store_warps": store_warps(traits, c),
        "tma_tokens": tma_tokens(traits, c) and fusion == "READY",
        "tma_store": not traits.grouped and c.store_buffers > 0,
        "producer_registers": producer,
        "consumer_registers": consumer,
        "shared_bytes": shared_bytes(traits, c),
    }
