"""The main loop: each subtile's sum over K, a K block at a time.

Two subtiles share a K block's tokens, and take turns with one partial sum, which is what lets a 128×256 tile fit in
registers. With `T.swap_ab` the weights are the instruction's first operand, so sums are held as [subtile_n, tile_m]: on
NVIDIA that operand has at least 64 rows, and may come from registers.
"""

import triton
import triton.language as tl

from mixmul.triton.kernels.dequantize import dequantized
from mixmul.triton.kernels.elements import as_float, exact_bfloat16, from_e2m1, from_e4m3, pinned, spread
from mixmul.triton.kernels.operands import (
    Rows,
    element_scales,
    k_block_scale,
    load_tokens,
    load_weights,
    nvfp4_scales,
    scales_are_small,
    zero_points,
)


@triton.jit
def _dot(tokens: tl.tensor, weights: tl.tensor, total: tl.tensor, T: tl.constexpr) -> tl.tensor:
    a, b = (weights, tokens.T) if T.swap_ab else (tokens, weights.T)
    return tl.dot(a, b, total, out_dtype=total.dtype)


@triton.jit
def _in_fours(operand: tl.tensor) -> tl.tensor:
    """K in another order, which costs nothing and leaves the sum as it is if both operands get it.

    Triton gives a lane of mma.sync four neighbours of a dequantised operand. The layout deals it two and two.
    """
    ROWS: tl.constexpr = operand.shape[0]
    return operand.reshape(ROWS, operand.shape[1] // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(operand.shape)


@triton.jit
def _instruction_scales(rows: Rows, turn: tl.tuple, WEIGHTS: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    _, _, k_block, k = turn
    if T.w_block == 16:
        scales = nvfp4_scales(rows, k_block, k, WEIGHTS, T)
    else:
        scales = element_scales(rows, k_block, k, WEIGHTS, T)
    if T.tensor_memory and not WEIGHTS:
        # Triton 3.6 cannot let two instructions share scales in tensor memory. This makes a copy of its own.
        scales = tl.inline_asm_elementwise("mov.b16 $0, $1;", "=h,h", [scales.to(tl.int16)], tl.int16, False, 1)
    return scales.to(tl.uint8).to(tl.float8e4nv if T.w_block == 16 else tl.uint8, bitcast=True)


@triton.jit
def _posed_nvfp4(pairs: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """An operand's values, for a GPU that poses as Blackwell. Triton 3.6 stands in only for e8m0 scales."""
    codes = tl.interleave(pairs, pairs >> 4).to(tl.int32).reshape(pairs.shape[0], 8, 16)
    values = from_e2m1(codes) * from_e4m3(scales.to(tl.uint8, bitcast=True).to(tl.int32) & 0x7F)[:, :, None]
    return exact_bfloat16(values).reshape(pairs.shape[0], 128)


@triton.jit
def _multiply(total: tl.tensor, turn: tl.tuple, w: Rows, T: tl.constexpr) -> tl.tensor:
    """`total` plus what the matrix instructions make of a K block."""
    tokens, x, k_block, k = turn
    weights = load_weights(w, k_block, k, T)
    if T.method == "direct":
        total = _dot(tokens, weights, total, T)
    elif T.method == "scaled":
        w_scales, x_scales = _instruction_scales(w, turn, True, T), _instruction_scales(x, turn, False, T)
        W: tl.constexpr = T.w_element
        X: tl.constexpr = T.x_element
        if T.w_block == 16 and not T.has_nvfp4:
            total = _dot(_posed_nvfp4(tokens, x_scales), _posed_nvfp4(weights, w_scales), total, T)
        elif T.swap_ab:
            total = tl.dot_scaled(weights, w_scales, W, tokens.T, x_scales, X, total)
        else:
            total = tl.dot_scaled(tokens, x_scales, X, weights.T, w_scales, W, total)
    else:
        folded = zero_points(w, k_block, T) if T.w_element == "int4" else element_scales(w, k_block, k, True, T)
        weights = dequantized(weights, folded, tokens.dtype, T)
        if T.in_fours:
            tokens, weights = _in_fours(tokens), _in_fours(weights)
        total = _dot(tokens, weights, total, T)
    return total


@triton.jit
def _scales(x: Rows, subtiles: tl.tuple, k_block: tl.tensor, exists: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """The scales of a K block's sums: the tokens', and each subtile's."""
    one = tl.full((), 1.0, tl.float32)
    if T.x_stage == "k_block" and T.tensor_memory and T.swap_ab:
        # Each thread needs all the tokens' scales, and Triton would give it an address and a load for each. If there
        # is an item for every thread, it loads one, and they meet in shared memory.
        x = Rows(x.data, x.scale[:, None].broadcast_to(T.tile_m, 256 // T.tile_m), x.scale_k)
    x_scale = k_block_scale(x, k_block, exists) if T.x_stage == "k_block" else one
    return x_scale, [k_block_scale(w, k_block, exists) if T.w_stage == "k_block" else one for w in subtiles]


@triton.jit
def _in_two_parts(tokens: tl.tensor) -> tl.tensor:
    """Each float16 row as two of bfloat16 that sum to it."""
    high = tokens.to(tl.bfloat16)
    low = tl.where(tl.abs(tokens) == float("inf"), 0.0, tokens.to(tl.float32) - high.to(tl.float32))
    return tl.join(high, low.to(tl.bfloat16)).permute(2, 0, 1).reshape(2 * tokens.shape[0], tokens.shape[1])


@triton.jit
def _parts_summed(total: tl.tensor, T: tl.constexpr) -> tl.tensor:
    total = total if T.swap_ab else total.T
    high, low = total.reshape(T.subtile_n, 2, T.tile_m).permute(0, 2, 1).split()
    return high + low if T.swap_ab else (high + low).T


@triton.jit
def _hidden_zero(x: Rows) -> tl.tensor:
    """A zero that the compilers cannot see through: the sign of a stride."""
    return (x.scale_k >> 63).to(tl.int32)


@triton.jit
def _either(copy: tl.tensor, other: tl.tensor) -> tl.tensor:
    return copy


@triton.jit
def _add(total: tl.tensor, zero: tl.tensor, turn: tl.tuple, w: Rows, scales: tl.tuple, T: tl.constexpr) -> tl.tensor:
    """`total` plus one K block of one subtile, which is summed apart, from `zero`, if it is promoted."""
    if T.promote:
        x_scale = tl.reduce(scales[0], 1, _either) if len(scales[0].shape) == 2 else scales[0]
        scale = spread(x_scale, 0 if T.swap_ab else 1) * spread(scales[1], 1 if T.swap_ab else 0)
        # Not a sum: with a scale of 1, Triton would fold that back into the instruction, whose FP8 sums are short.
        return tl.fma(_multiply(zero, turn, w, T).to(tl.float32), scale, total)
    else:
        return _multiply(total, turn, w, T)


@triton.jit
def _add_k_blocks(
    sums: tl.tuple, operands: tl.tuple, first: tl.tensor, end: tl.tensor, TWO_PARTS: tl.constexpr, T: tl.constexpr
) -> tl.tuple:
    zero, x, subtiles, k = operands
    ahead = _scales(x, subtiles, first, first < end if T.seeks_small_scales else True, T)
    for k_block in range(first, end):
        # The compiler prefetches only what feeds the instruction, so scales are fetched a K block ahead here.
        x_scale, w_scales = ahead
        ahead = _scales(x, subtiles, k_block + 1, k_block + 1 < end, T)
        tokens = load_tokens(x, k_block, k, T)
        turn = _in_two_parts(tokens) if TWO_PARTS else tokens, x, k_block, k
        total = _add(sums[0], zero, turn, subtiles[0], (x_scale, w_scales[0]), T)
        if T.subtiles == 1:
            sums = [total]
        else:
            # In turn, the zeros wait for the first subtile. Else ptxas keeps both partial sums live, and spills.
            start = as_float(total.to(tl.int32, bitcast=True) & _hidden_zero(x)) if T.in_turn else zero
            sums = [total, _add(sums[1], start, turn, subtiles[1], (x_scale, w_scales[1]), T)]
        if T.isa == "sm_90" and (T.method != "direct" or T.fragments or T.fnuz) and not T.promote:
            # wgmma reads converted weights from registers while it runs. Triton would leave it running as the next K
            # block's are written to those registers. A use of the last sum makes it wait.
            sums = [pinned(sums[0])] if T.subtiles == 1 else [sums[0], pinned(sums[1])]
    return sums


@triton.jit
def main_loop(x: Rows, subtiles: tl.tuple, first: tl.tensor, end: tl.tensor, k: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """Each subtile's sum over these K blocks, of which there is at least one."""
    # float16 lacks the range of a weight times its e8m0 scale, and bfloat16 the precision of a float16 token.
    TWO_PARTS: tl.constexpr = T.w_stage == "elements" and T.w_e8m0 and x.data.dtype.element_ty == tl.float16
    ROWS: tl.constexpr = 2 * T.tile_m if TWO_PARTS else T.tile_m
    SHAPE: tl.constexpr = (T.subtile_n, ROWS) if T.swap_ab else (ROWS, T.subtile_n)
    zero = tl.zeros(SHAPE, tl.int32 if T.x_element == "int8" else tl.float32)
    sums = [zero.to(tl.float32) if T.promote else zero for _ in subtiles]
    if T.promote and T.method == "scaled" and T.tensor_memory:
        zero += _hidden_zero(x)  # Triton 3.6 cannot start Blackwell's scaled instruction from a constant
    if T.seeks_small_scales:
        # One loop after the other, of which one is empty. Under an `if`, each would get shared memory of its own.
        middle = tl.where(scales_are_small(subtiles, first, end, T), end, first)
        sums = _add_k_blocks(sums, (zero, x, subtiles, k), first, middle, TWO_PARTS, tl.constexpr(T.with_small_scales))
        first = middle
    sums = _add_k_blocks(sums, (zero, x, subtiles, k), first, end, TWO_PARTS, T)
    return [_parts_summed(total, T) for total in sums] if TWO_PARTS else sums
