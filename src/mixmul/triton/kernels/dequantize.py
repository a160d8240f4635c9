"""Weights as 16-bit floats, exactly: a function for each format, by the name in its `Support`, and their frame.

Each takes elements, and the scales or zero points to fold in, which broadcast against them. It may return another float
than DTYPE. Four-bit elements come as int32 words of eight, with a last axis of 1. They return with two axes in its
place, [j, half], where a word's nibble is j + 4 · half.
"""

from typing import Any

import triton
import triton.language as tl
from triton.language import core

from mixmul.triton.kernels.elements import as_float, exact_bfloat16, from_e2m1, from_e4m3, from_e8m0

# A pair of bfloat16 that `_tiny_e2m1` has made, times 2^126 and then times a 16-bit scale.
_SCALED_PAIR = tl.constexpr("""{
    .reg .b32 zero, unit, scale; mov.b32 zero, 0x80008000; mov.b32 unit, 0x7E807E80; mov.b32 scale, {$2, $2};
    fma.rn.bf16x2 $0, $1, unit, zero; fma.rn.bf16x2 $0, $0, scale, zero;
}""")
# The same for scales under 2, which have room for the 2^126 in their exponents.
_SMALL_E8M0_PAIR = tl.constexpr("{ .reg .b32 a; prmt.b32 a, $1, 0x0, $2; mad.lo.u32 $0, a, 0x80, 0x3F003F00; }")
_SMALL_SCALED_PAIR = tl.constexpr("""{
    .reg .b32 zero, scale; mov.b32 zero, 0x80008000; mov.b32 scale, {$2, $2}; fma.rn.bf16x2 $0, $1, scale, zero;
}""")
# Two e8m0 bytes in the places of bfloat16's exponents. Byte 0 must become 2^-127, and 255, which is infinity, NaN.
_E8M0_PAIR = tl.constexpr("""{
    .reg .b32 zero, least; mov.b32 zero, 0x80008000; mov.b32 least, 0x00400040;
    max.bf16x2 $0, $1, least; fma.rn.bf16x2 $0, $0, zero, $0;
}""")
# For a card without FP8, two of a word's e4m3 as bfloat16. Moved to its places, a byte reads as the value times 2^-120.
# The byte of NaN becomes 480, which alone overflows when multiplied by `limit`, and infinity times 0 is NaN again.
_TWO_E4M3 = """
    prmt.b32 a, {word}, 0x0, {bytes}; shl.b32 a, a, 0x4; and.b32 a, a, 0x87F087F0; fma.rn.bf16x2 a, a, unit, zero;
    fma.rn.bf16x2 b, a, limit, zero; fma.rn.bf16x2 {out}, b, zero, a;"""
_E4M3_FRAME = """{{
    .reg .b32 a, b, zero, unit, limit; mov.b32 zero, 0x80008000; mov.b32 unit, 0x7B807B80; mov.b32 limit, 0x7B107B10;{}
}}"""
_E4M3_PAIR = tl.constexpr(_E4M3_FRAME.format(_TWO_E4M3.format(out="$0", word="$1", bytes="0x9180")))
_FOUR_E4M3 = tl.constexpr(
    _E4M3_FRAME.format(
        _TWO_E4M3.format(out="$0", word="$2", bytes="0x9180") + _TWO_E4M3.format(out="$1", word="$2", bytes="0xB3A2")
    )
)
_PAIR_PRODUCT = tl.constexpr("{ .reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, $1, $2, zero; }")
# Nibbles 0 and 4 in the last bits of two floats whose unit is 1, which are 128 or 1024, less a pair of such floats.
# ptxas would spend two instructions on the mask and the base. Before Hopper, bfloat16 has no subtraction.
_INT4_BF16 = tl.constexpr("""{
    .reg .b32 a, minus; mov.b32 minus, 0xBF80BF80;
    lop3.b32 a, $1, 0x000F000F, 0x43004300, 0xEA; fma.rn.bf16x2 $0, $2, minus, a;
}""")
_INT4_F16 = tl.constexpr("{ .reg .b32 a; lop3.b32 a, $1, 0x000F000F, 0x64006400, 0xEA; sub.f16x2 $0, a, $2; }")


@triton.jit
def cast(codes: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    return codes


@triton.jit
def e4m3(codes: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    if not codes.dtype.is_floating():  # Ampere has only their bytes
        codes = tl.inline_asm_elementwise(_FOUR_E4M3, "=&r,=&r,r", [codes], tl.bfloat16, True, 4)
    return codes


@triton.jit
def int8(codes: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    """By arithmetic, since NVIDIA converts integers at an eighth of its speed."""
    return as_float(codes.to(tl.int32) + 0x4B400000) - 12582912.0


@triton.jit
def int4(codes: tl.tensor, zeros: tl.tensor, DTYPE: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    """Put in the last bits of a float whose unit is 1, a code and its zero point subtract exactly."""
    if T.nvidia:
        BASE: tl.constexpr = 0x43004300 if tl.bfloat16 == DTYPE else 0x64006400
        operands = codes >> (4 * tl.arange(0, 4)), (zeros * 0x10001) | BASE
        ASM: tl.constexpr = _INT4_BF16 if tl.bfloat16 == DTYPE else _INT4_F16
        return _halves(tl.inline_asm_elementwise(ASM, "=r,r,r", operands, tl.int32, True, 1), DTYPE)
    else:
        return as_float((_both(codes, T) & 15) | 0x4B000000) - as_float(zeros | 0x4B000000)[:, :, :, :, None]


@triton.jit
def mxfp8(codes: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    values = e4m3(codes, scales, DTYPE, T)
    if values.dtype == tl.bfloat16:  # Ampere's come in pairs
        operands = values, exact_bfloat16(from_e8m0(scales))
        return tl.inline_asm_elementwise(_PAIR_PRODUCT, "=r,r,r", operands, tl.bfloat16, True, 2)
    else:
        return values.to(tl.float32) * from_e8m0(scales)


@triton.jit
def mxfp4(codes: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    if T.nvidia:
        # Four scales that come as one word are converted two at a time: bytes 0 and 2, then 1 and 3.
        block = tl.arange(0, 4)[:, None] if T.scale_words else 0
        if T.small_scales:
            two = tl.inline_asm_elementwise(
                _SMALL_E8M0_PAIR, "=r,r,r", [scales, 0x4240 + block % 2 * 0x101], tl.int32, True, 1
            )
        else:
            two = tl.where(block % 2 == 0, scales << 7, scales >> 1) & 0x7F807F80
            two = tl.inline_asm_elementwise(_E8M0_PAIR, "=r,r", [two], tl.int32, True, 1)
        return _e2m1_pairs(codes, two >> (block // 2 * 16), T)
    elif T.isa == "gfx950":
        return _converted(codes, as_float(scales << 23), "mixmul_mxfp4_pair")
    else:
        return from_e2m1(_both(codes, T)) * from_e8m0(scales)[:, :, :, :, None]


@triton.jit
def nvfp4(codes: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    """An element times its scale has six bits and lies within 2^±12, so either 16-bit type holds it."""
    # Each 32 elements come with two scales. Their runs of 8 are counted by j, or else by the lane.
    run = tl.arange(0, 4)
    second = (run if T.run == 2 else run[:, None, None] if T.run else run[:, None]) // 2
    if T.nvidia:
        two = tl.inline_asm_elementwise(_E4M3_PAIR, "=&r,r", [scales], tl.int32, True, 1)
        return _e2m1_pairs(codes, two >> (16 * second), T)
    elif T.isa == "gfx950":
        return _converted(codes, from_e4m3(scales >> (8 * second)), "mixmul_nvfp4_pair")
    else:
        return from_e2m1(_both(codes, T)) * _last_axis(from_e4m3(scales >> (8 * second)), T)


@triton.jit
def _tiny_e2m1(words: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Each word's four pairs of e2m1, moved to a bfloat16's sign and low exponent bits: the values times 2^-126."""
    j = tl.arange(0, 4)
    if T.run == 2:  # Three pairs lie there but for a shift. A multiplication collects the fourth from the bits between.
        bits = tl.where(j < 3, words << (3 * j), ((words >> 7) & 0x00D800D8) * 0x821)
    else:
        bits = ((words >> (4 * j)) & 0x000F000F) * 0x1040
    return bits & -0x7E3F7E40  # 0x81C081C0


@triton.jit
def _e2m1_pairs(words: tl.tensor, scales: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """The low half of each int32 of `scales` is a bfloat16."""
    operands = _tiny_e2m1(words, T), scales.to(tl.int16)
    ASM: tl.constexpr = _SMALL_SCALED_PAIR if T.small_scales else _SCALED_PAIR
    return _halves(tl.inline_asm_elementwise(ASM, "=r,r,h", operands, tl.int32, True, 1), tl.bfloat16)


@core.extern
def _linked(name: tl.constexpr, word: tl.tensor, byte: tl.tensor, scale: tl.tensor, _semantic: Any = None) -> tl.tensor:
    signatures = {(tl.int32, tl.int32, tl.float32): (name.value, tl.int32)}
    return core.extern_elementwise("", "", [word, byte, scale], signatures, is_pure=True, _semantic=_semantic)


@triton.jit
def _converted(words: tl.tensor, scales: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    """By a function of gfx950.ll, which takes a byte, so two neighbours, at a time."""
    words, byte = tl.broadcast(words, tl.arange(0, 4))
    values = _halves(_linked(FUNCTION, words, byte, scales), tl.bfloat16)
    return values.reshape(words.shape[0], 4, 4, 2, 4).permute(0, 1, 2, 4, 3)


@triton.jit
def _halves(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(DTYPE, bitcast=True)


@triton.jit
def _last_axis(x: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """x[..., None], spelt so that dequantised weights need no trip through shared memory.

    NVIDIA's compiler carries the operand's layout back through a new axis, to the packed words. AMD's carries the
    load's layout forward through a reshape, and `fragments` has made that the operand's.
    """
    return tl.expand_dims(x, -1) if T.nvidia and T.run == 2 else x.reshape(x.shape + (1,))  # noqa: RUF005


@triton.jit
def _both(codes: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return _last_axis(codes >> (4 * tl.arange(0, 4)), T) >> (16 * tl.arange(0, 2))


@triton.jit
def dequantized(items: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    """A K block [subtile_n, tile_k], in the order of K. `KBlocks` says how a layout with a `run` is dealt."""
    N: tl.constexpr = T.subtile_n
    BLOCKS: tl.constexpr = T.tile_k // 32
    if not T.words:
        if T.run:
            items = items.reshape(N, 2, 4, 16 // T.run, T.run).permute(0, 1, 3, 2, 4).reshape(items.shape)
        items = items.reshape(N, BLOCKS, 32) if T.w_stage == "elements" else items
        values = T.dequantize(items, scales[:, :, None], DTYPE, T)
    elif T.run == 0:  # [row, block, lane, j, half], where a word's nibble is j + 4 · half
        codes = _last_axis(items.reshape(N, BLOCKS, 4), T)
        values = T.dequantize(codes, scales[:, :, None, None], DTYPE, T).permute(0, 1, 2, 4, 3)
    else:  # [row, lane, block, j, half]
        codes = _last_axis(items.reshape(N, 4, BLOCKS), T)
        scales = scales[:, :, None, None] if T.scale_words else scales[:, None, :, None]
        values = T.dequantize(codes, scales, DTYPE, T)
        values = values.permute(0, 2, 3, 1, 4) if T.run == 2 else values.permute(0, 2, 1, 4, 3)
    values = values.reshape(N, T.tile_k)
    return exact_bfloat16(values.to(tl.float32)) if tl.bfloat16 == DTYPE and values.dtype != DTYPE else values.to(DTYPE)
