"""One K block of a GEMM's operands: their addresses, their elements and their scales. T is a `traits.Tile`.

Rows past the end of an operand repeat its last row, and are dropped when the result is stored, so only a partial last K
block needs a mask.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mixmul.triton.kernels.elements import from_fnuz, to_fnuz


class Strided(NamedTuple):
    """A tensor [rows, groups, columns], whose columns are contiguous."""

    data: Any
    row: Any
    group: Any


class Weights(NamedTuple):
    """Weights [groups, N, K] and their strides, in items."""

    data: Any
    scale: Any
    group: int
    row: int  # in the plain layout; in the others, the padded rows of all subtiles together
    scale_group: int
    scale_row: int
    scale_k: int
    zero: Any  # with the scales' strides, or None
    row_scale: Strided | None  # what the epilogue multiplies by


class Call(NamedTuple):
    """The arguments of `kernels.gemm.gemm`."""

    x: Strided
    scales: Strided
    scale_k: Any
    w: Weights
    out: Strided
    epilogue: Any
    groups: Any
    m: Any
    n: Any
    k: Any
    group_m: Any
    descriptors: Any  # of the tokens, the weights and the result


class Rows(NamedTuple):
    """Where some rows start, as pointers, and their strides along K."""

    data: Any
    scale: Any
    scale_k: Any
    data_k: Any = 0
    zero: Any = 0
    described: Any = 0  # with a tensor descriptor: that, the group, the first row, and the rows to the next K block
    global_scale: Any = 0  # of each NVFP4 token


@triton.jit
def hinted(offset: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """Strides that may hold a token count are not specialised on. The host says whether all are multiples of 16."""
    return offset // 16 * 16 if ALIGNED else offset


@triton.jit
def logical_rows(columns: tl.tensor, n: tl.tensor, SUBTILE: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    """The rows of the plain weight that make these columns of a subtile."""
    if T.pairing == "interleaved":
        columns = 2 * columns + SUBTILE
    elif T.pairing == "halves":
        columns += SUBTILE * n
    return columns


@triton.jit
def token_rows(
    call: Call,
    data: tl.tensor,
    scales: tl.tensor,
    group: tl.tensor,
    top: tl.tensor,
    T: tl.constexpr,
    global_scales: tl.tensor = 0,
) -> Rows:
    described = (call.descriptors[0], group.to(tl.int32), top, 0) if T.x_described else 0
    return Rows(data, scales, call.scale_k, 0, 0, described, global_scales)


@triton.jit
def weight_rows(call: Call, group: tl.tensor, left: tl.tensor, SUBTILE: tl.constexpr, T: tl.constexpr) -> Rows:
    """The rows of one subtile of the tile that starts at column `left` of the result."""
    w, n = call.w, call.n
    data, offset = w.data + group * w.group, group * w.scale_group
    first = left + SUBTILE * (T.tile_n - T.subtile_n)
    first = tl.minimum(first, (n - 1) // T.subtile_n * T.subtile_n)  # a second subtile may lie wholly past n
    rows = logical_rows(tl.minimum(first + tl.arange(0, T.subtile_n), n - 1), n, SUBTILE, T).to(tl.int64)
    ITEMS: tl.constexpr = 8 * T.w_bytes // w.data.dtype.element_ty.primitive_bitwidth
    if T.packed:
        start = (first + (0 if T.pairing is None else SUBTILE * (w.row // 2))).to(tl.int64)
        data, data_k = data + start * ITEMS, tl.cast(w.row, tl.int64) * ITEMS
    else:
        data, data_k = data + rows * w.row, ITEMS
    if T.packed_scales:
        offset += start * (T.tile_k // T.w_block)
    elif T.w_rows == 128 and T.one_scale:
        offset += (logical_rows(first, n, SUBTILE, T) // 128).to(tl.int64) * w.scale_row
    elif T.w_rows:
        offset += rows // T.w_rows * w.scale_row
    scale = w.scale + offset
    if T.packed_scales and T.w_stage == "k_block":
        scale += tl.arange(0, T.subtile_n)
    described = (call.descriptors[1], group.to(tl.int32), start.to(tl.int32), w.row) if T.w_described else 0
    return Rows(data, scale, w.scale_k, data_k, w.zero + offset if T.zeros else 0, described)


@triton.jit
def _load_plain(starts: tl.tensor, k_block: tl.tensor, k: tl.tensor, ITEMS: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    """[rows, ITEMS] of plain rows, where ITEMS items hold a K block."""
    items = tl.arange(0, ITEMS)[None, :]
    at = starts[:, None] + items + k_block * ITEMS
    if T.ragged:
        return tl.load(at, items < k // (T.tile_k // ITEMS) - k_block * ITEMS, tl.zeros(at.shape, at.dtype.element_ty))
    else:
        return tl.load(at)


@triton.jit
def _load_described(rows: Rows, k_block: tl.tensor, column: tl.tensor) -> tl.tensor:
    """A block of a descriptor [groups, rows, items]. What lies outside it reads as zero."""
    descriptor, group, top, rows_k = rows.described
    block = descriptor.load([tl.minimum(group, descriptor.shape[0] - 1), top + k_block * rows_k, column])
    return block.reshape(block.shape[1], block.shape[2])


@triton.jit
def _as(pointer: tl.tensor, ITEM: tl.constexpr) -> tl.tensor:
    return pointer.to(tl.pointer_type(ITEM), bitcast=True)


@triton.jit
def load_tokens(x: Rows, k_block: tl.tensor, k: tl.tensor, T: tl.constexpr) -> tl.tensor:
    ITEMS: tl.constexpr = T.x_items
    if T.x_described:
        tokens = _load_described(x, k_block, k_block * ITEMS)
    else:
        tokens = _load_plain(x.data, k_block, k, ITEMS, T)
    return _fnuz_operand(tokens, T) if T.fnuz and T.x_element == "e4m3" else tokens


@triton.jit
def _fnuz_operand(byte: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """On gfx942 these are half the values, which the epilogue makes up for. A GPU that poses as it decodes them."""
    return byte.to(tl.float8e4b8, bitcast=True) if T.isa == "gfx942" else from_fnuz(byte)


@triton.jit
def load_weights(w: Rows, k_block: tl.tensor, k: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """[subtile_n, items of a K block]."""
    FNUZ: tl.constexpr = tl.float8e4b8 if T.isa == "gfx942" else tl.uint8
    ITEM: tl.constexpr = tl.int32 if T.words else FNUZ if T.fnuz and T.packed else w.data.dtype.element_ty
    ITEMS: tl.constexpr = 8 * T.w_bytes // ITEM.primitive_bitwidth
    if T.packed:
        at = _as(w.data + k_block * w.data_k, ITEM)
        if T.w_described:
            items = _load_described(w, k_block, 0)
        elif T.fragments:
            items = tl.load(at + tl.arange(0, T.subtile_n // 16)[:, None] * (16 * ITEMS) + tl.arange(0, 16 * ITEMS))
        else:
            items = tl.load(at + (tl.arange(0, T.subtile_n)[:, None] * ITEMS + tl.arange(0, ITEMS)))
        if T.fragments:
            # In memory order, then views. From those the AMD compiler sees that each lane can load its own operand.
            CHUNK: tl.constexpr = 128 // ITEM.primitive_bitwidth
            items = items.reshape(T.subtile_n // 16, ITEMS // CHUNK, 16, CHUNK).permute(0, 2, 1, 3)
            items = items.reshape(T.subtile_n, ITEMS)
    else:
        items = _load_plain(_as(w.data, ITEM), k_block, k, ITEMS, T)
    if T.fnuz:
        items = _fnuz_operand(items if T.packed else to_fnuz(items), T)
    return items


@triton.jit
def k_block_scale(rows: Rows, k_block: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """As stored: a vector with one for each row, or a scalar."""
    return tl.load(rows.scale + k_block.to(tl.int64) * rows.scale_k, exists)


@triton.jit
def zero_points(w: Rows, k_block: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """[subtile_n, 1]: each row's, in a K block."""
    if not T.zeros:
        return tl.full((T.subtile_n, 1), 8, tl.int32)
    elif T.packed_scales:  # as words, since NVIDIA's compiler prefetches nothing smaller
        rows, at = tl.arange(0, T.subtile_n)[:, None], _as(w.zero + k_block.to(tl.int64) * w.scale_k, tl.int32)
        return (tl.load(at + rows // 4) >> (rows % 4 * 8)) & 255
    else:
        return tl.load(w.zero[:, None] + (k_block.to(tl.int64) * w.scale_k if T.w_block else 0)).to(tl.int32)


@triton.jit
def element_scales(rows: Rows, k_block: tl.tensor, k: tl.tensor, WEIGHTS: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    """[rows, 4]: the scales of each 32 elements of the weights or the tokens. That is one byte, or for NVFP4 two."""
    COUNT: tl.constexpr = T.subtile_n if WEIGHTS else T.tile_m
    blocks = tl.arange(0, 4)[None, :]
    if (T.w_stage if WEIGHTS else T.x_stage) != "elements":
        return tl.full((COUNT, 4), 127, tl.int32)
    elif (T.w_block if WEIGHTS else T.x_block) == 128:  # by arithmetic: Triton 3.6 crashes on a broadcast for gfx950
        words = (tl.zeros((COUNT,), tl.int32) + k_block_scale(rows, k_block, True)) * 0x01010101
        return (words[:, None] >> (8 * blocks)) & 255
    elif WEIGHTS and T.w_block == 16:
        if T.packed:
            at = _as(rows.scale + k_block.to(tl.int64) * rows.scale_k, tl.int32)
            return tl.load(at + 2 * tl.arange(0, COUNT)[:, None] + blocks // 2) >> (blocks % 2 * 16)
        else:
            even = 2 * blocks + 8 * k_block
            return _plain_scales(rows, even, k // 16) | (_plain_scales(rows, even + 1, k // 16) << 8)
    elif WEIGHTS and T.packed:
        at = _as(rows.scale + k_block.to(tl.int64) * rows.scale_k, tl.int32) + tl.arange(0, COUNT)
        # NVIDIA's compiler repeats, many times over, a load that has fewer items than there are threads.
        words = tl.load(at[:, None].broadcast_to(COUNT, 4)) if T.nvidia else tl.load(at)[:, None]
        return words if T.scale_words else (words >> (8 * blocks)) & 255
    else:
        return _plain_scales(rows, blocks + 4 * k_block, k // 32)


@triton.jit
def scales_are_small(subtiles: tl.tuple, first: tl.tensor, end: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Whether all preshuffled e8m0 scales of these K blocks are under 2, so that no byte has its top bit."""
    SHAPE: tl.constexpr = (32, T.subtile_n)  # so many K blocks at a time
    bits = tl.zeros(SHAPE, tl.int32)
    for base in range(first, end, 32):
        k_blocks = tl.minimum(base + tl.arange(0, 32), end - 1).to(tl.int64)[:, None]
        for p in tl.static_range(tl.constexpr(T.subtiles)):
            starts = _as(subtiles[p].scale + k_blocks * subtiles[p].scale_k, tl.int32)
            bits |= tl.load(starts + tl.arange(0, T.subtile_n))
    return tl.max((bits & -0x7F7F7F80 != 0).to(tl.int32)) == 0  # 0x80808080


@triton.jit
def nvfp4_scales(rows: Rows, k_block: tl.tensor, k: tl.tensor, WEIGHTS: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    """[rows, 8]: the bytes of the weights' or the tokens' scales, for the scaled instruction."""
    blocks = tl.arange(0, 8)[None, :]
    if WEIGHTS and T.packed:
        at = rows.scale + k_block.to(tl.int64) * rows.scale_k
        return tl.load(at + 8 * tl.arange(0, T.subtile_n)[:, None] + blocks)
    elif WEIGHTS or T.ragged:
        return _plain_scales(rows, blocks + 8 * k_block, k // 16) & 0x7F
    else:  # as words, which the compiler prefetches
        words = tl.load(_as(rows.scale, tl.int32)[:, None] + 2 * k_block + tl.arange(0, 2)) & 0x7F7F7F7F
        return (words[:, :, None] >> (8 * tl.arange(0, 4))).reshape(T.tile_m, 8)


@triton.jit
def _plain_scales(rows: Rows, blocks: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.load(rows.scale[:, None] + blocks.to(tl.int64) * rows.scale_k, blocks < count, 0).to(tl.int32)
