"""How a card multiplies a pair of formats. These values are compiled into the kernels."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

from mixmul.formats import FORMATS, PLAIN, Format
from mixmul.formats.mx import EvenScales
from mixmul.triton import releases
from mixmul.triton.cards import CARDS, Card
from mixmul.triton.weights.layouts import LAYOUTS, KBlocks
from mixmul.triton.weights.packings import packing_of, tile_k_of
from mixmul.tuning.backend import Pairing
from mixmul.tuning.problem import Problem

# "direct": the operands go to the matrix instruction as they are. "scaled": so do 4-bit ones, and their scales.
# "dequantized": the weights become 16-bit floats in registers, exactly.
Method = Literal["direct", "scaled", "dequantized"]
# Where a scale is applied: to the whole sum, to each K block's sum, or to the elements before they are multiplied.
Stage = Literal["none", "end", "k_block", "elements"]
# Activations as the format stores them; as e4m3fnuz; or as bfloat16, with an e8m0 or e4m3 scale multiplied in.
Form = Literal["stored", "fnuz", "wide"]
_INT32_SAFE_K = (1 << 17) - 1  # K · 128² stays below 2³¹


@dataclass(frozen=True)
class Coding:
    """What a quantising kernel writes."""

    element: str
    block: int  # elements that share a scale; 0 for the whole row
    e8m0: bool
    even: bool  # the scale's rule is `formats.mx.EvenScales`
    two_level: bool  # NVFP4: the scales are e4m3, under a global scale for each row
    largest: float
    form: Form
    fp8: bool  # as in `Card`

    @property
    def folded(self) -> bool:
        """Whether the scale is in the elements, and not stored."""
        return self.form == "wide" and (self.e8m0 or self.two_level)

    @property
    def by_row(self) -> bool:
        """Whether a scale depends on the whole row."""
        return self.two_level or not self.block

    def fits(self, columns: int) -> bool:
        """Whether so many columns can be quantised by themselves."""
        return not self.by_row and self.block <= columns

    @property
    def per_item(self) -> int:
        return 2 if self.element == "e2m1" and self.form != "wide" else 1


@dataclass(frozen=True)
class KernelTraits:
    """The main loop of a GEMM. Pairs of formats with the same traits share their kernels."""

    method: Method
    tile_k: int
    ragged: bool  # the last K block is partial
    promote: bool  # each K block is summed apart, then added in float32
    x_element: str  # "e4m3", "int8", "e2m1", or "float" for 16 bits
    x_stage: Stage
    x_block: int  # with the stage "elements": 16, 32, or 128 for a scale that is repeated
    x_global: bool  # each token has a global scale too
    w_element: str
    w_bytes: int  # of a row, in a K block
    w_stage: Stage
    w_block: int
    w_rows: int  # rows that share a scale; 0 for all
    w_e8m0: bool
    zeros: bool  # the weights have zero points, which lie as their scales do
    fnuz: bool  # the instruction takes e4m3fnuz
    packed: bool  # the weight is in a `KBlocks` layout, with these properties:
    fragments: bool
    run: int

    @property
    def packed_scales(self) -> bool:
        """Whether the weights' scales are stored by K block."""
        return self.packed and self.w_rows == 1 and self.w_block > 0

    @property
    def x_items(self) -> int:
        """Of a token, in a K block."""
        return self.tile_k // 2 if self.x_element == "e2m1" else self.tile_k

    @property
    def words(self) -> bool:
        """Whether the weights are loaded as 32-bit words of eight elements."""
        return self.method == "dequantized" and self.w_bytes < self.tile_k


@dataclass(frozen=True)
class Tile(KernelTraits):
    """All that a GEMM's kernel is compiled for. Device code calls it T."""

    tile_m: int
    subtile_n: int
    subtiles: int
    swap_ab: bool
    stages: int
    stacked: bool
    persistent: bool
    dequantize: Any  # a function of `kernels.dequantize`
    activation: Any  # for a layer's first GEMM, a function of `kernels.activations`
    sources: tuple[str, ...]  # their hashes and a linked file's, which Triton's cache on disk knows only by name
    pairing: Pairing | None  # set if the activation has a gate
    hidden: Coding | None  # how the epilogue quantises, if it does
    one_scale: bool  # no subtile crosses a block of 128 rows
    x_aligned: bool
    out_aligned: bool
    x_described: bool  # the operand is loaded by a tensor descriptor
    w_described: bool
    out_described: bool  # and the result is stored by one
    split_k: bool
    in_turn: bool  # the subtiles' partial sums must share their registers
    dies: int
    isa: str
    small_scales: bool = False  # the kernel has found all of this tile's e8m0 scales under 2

    @property
    def with_small_scales(self) -> Tile:
        return replace(self, small_scales=True)

    @property
    def tile_n(self) -> int:
        """Columns of the result."""
        return self.subtile_n if self.pairing else self.subtiles * self.subtile_n

    @property
    def nvidia(self) -> bool:
        return self.isa.startswith("sm_")

    @property
    def tensor_memory(self) -> bool:
        return CARDS[self.isa].tensor_memory

    @property
    def in_fours(self) -> bool:
        """Whether the instruction is mma.sync, and wants a dequantised operand in another order than the layout's."""
        return (
            is_by_warp(CARDS[self.isa], self.tile_m) and self.run == 2 and (releases.NIBBLES_IN_FOURS or not self.words)
        )

    @property
    def seeks_small_scales(self) -> bool:
        """Dequantising bounds a tile of few tokens, and MXFP4's usual scales give the same bits with less of it."""
        return self.scale_words and self.tile_m == 8

    @property
    def has_nvfp4(self) -> bool:
        return CARDS[self.isa].nvfp4

    @property
    def scale_words(self) -> bool:
        """Whether a K block's four e8m0 scales reach the dequantising function as one word."""
        return self.nvidia and self.run == 2 and self.words and self.w_e8m0


def is_by_warp(card: Card, tile_m: int) -> bool:
    """Whether a tile of so many tokens is multiplied by mma.sync."""
    if card.target == "sm_90":
        return tile_m < 16 and releases.HOPPER_BY_WARP
    return not (card.amd or card.tensor_memory)


@cache
def coding(card: Card, format: str, form: Form = "stored") -> Coding:
    spec = FORMATS[format]
    rule = spec.e8m0, isinstance(spec, EvenScales), spec.extra == "global_scale"
    return Coding(spec.element, spec.block_k or 0, *rule, spec.largest, form, card.fp8)


def method_for(card: Card, weight_format: str, input_format: str | None, layout: str = PLAIN) -> Method:
    """The card's best, unless the layout is one for dequantising."""
    w, x = FORMATS[weight_format], FORMATS[input_format] if input_format else None
    instruction = packing_of(w).instruction
    if layout in LAYOUTS and LAYOUTS[layout].run:
        return "dequantized"
    if x and instruction == "scaled" and card.scaled and (card.mixed or x.element == w.element):
        return "scaled"
    if x and instruction == "nvfp4" and card.nvfp4:
        return "scaled"
    if instruction == "16-bit":
        return "direct"
    if not x or instruction != "8-bit" or x.element != w.element or (w.element == "e4m3" and not card.fp8):
        return "dequantized"
    if card.only_scaled and w.element == "e4m3":
        return "scaled"  # the instruction is given ones in place of float scales
    return "scaled" if card.scaled and w.e8m0 and x.e8m0 else "direct"


@cache
def input_coding(card: Card, weight_format: str, input_format: str | None, layout: str = PLAIN) -> Coding | None:
    """The form in which the GEMM reads its activations; None for 16-bit ones as they are."""
    if input_format is None:
        return None
    if method_for(card, weight_format, input_format, layout) == "dequantized":
        return coding(card, input_format, "wide")
    return coding(card, input_format, "fnuz" if card.fnuz and FORMATS[input_format].element == "e4m3" else "stored")


@cache
def layout_for(card: Card, weight_format: str, input_format: str | None, pairing: Pairing | None) -> str:
    run = (8 if card.amd else 2) if method_for(card, weight_format, input_format) == "dequantized" else 0
    return KBlocks.name_of(card.amd, run, card.fnuz and FORMATS[weight_format].element == "e4m3", pairing)


def traits_for(card: Card, p: Problem) -> KernelTraits:
    w, x = FORMATS[p.weight_format], FORMATS[p.input_format] if p.input_format else None
    method, tile_k = method_for(card, p.weight_format, p.input_format, p.layout), tile_k_of(w)
    layout = LAYOUTS.get(p.layout)
    w_stage = _stage(w, in_elements=packing_of(w).folded or (w.e8m0 and method == "scaled"))
    x_stage = _stage(x, in_elements=(x.e8m0 or x.block_k == 16) and method != "direct") if x else "none"
    if method == "dequantized" and x_stage == "elements":
        x_stage = "none"  # they arrive multiplied in
    overflows = p.k > _INT32_SAFE_K if w.element == "int8" else card.short_sums and not p.fast_accumulate
    return KernelTraits(
        method=method,
        tile_k=tile_k,
        ragged=p.k % tile_k != 0,
        promote="k_block" in (w_stage, x_stage) or (method == "direct" and x is not None and overflows),
        x_element=x.element if x and method != "dequantized" else "float",
        x_stage=x_stage,
        x_block=x.block_k or 0 if x and x_stage == "elements" else 0,
        x_global=x is not None and x.extra == "global_scale",
        w_element=w.element,
        w_bytes=tile_k * w.bits // 8,
        w_stage=w_stage,
        w_block=w.block_k or 0,
        w_rows=w.block_rows or 0,
        w_e8m0=w.e8m0,
        zeros=p.zeros,
        fnuz=card.fnuz and w.element == "e4m3",
        packed=layout is not None,
        fragments=layout is not None and layout.fragments,
        run=layout.run if layout else 0,
    )


def one_scale(traits: KernelTraits, pairing: Pairing | None, n: int, subtile_n: int) -> bool:
    """False if a subtile of a result with n columns may have weights in two blocks of 128 rows."""
    if traits.w_rows != 128 or pairing is None:
        return True
    return n % subtile_n == 0 if pairing == "halves" else subtile_n <= 64


def _stage(spec: Format, in_elements: bool) -> Stage:
    return "elements" if in_elements else "k_block" if spec.block_k else "end"
