"""A call's tensors as a plan sees them, and as the structs of csrc/numbers.cuh take them.

To keep host time low, a plan is made once for each signature (the tensors' types and strides), from placeholders.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from mixmul.hopper.jit.launch import SCRATCH, Address
from mixmul.tuning.backend import Addresses

TYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16", torch.int32: "I32", torch.int64: "I64"}

Arguments = dict[str, Any]
Signature = tuple[tuple[torch.dtype, tuple[int, ...]] | None, ...]
MaybeTensor = TypeVar("MaybeTensor", Tensor, Tensor | None)


class Placeholder(NamedTuple):
    """A tensor of a call, before its address is known."""

    address: Address
    dtype: torch.dtype
    strides: tuple[int, ...]

    def stride(self) -> tuple[int, ...]:
        return self.strides

    def byte_stride(self, axis: int) -> int:
        return self.strides[axis] * self.dtype.itemsize


class Tokens(NamedTuple):
    """Activations [rows, K] or [rows, groups, K], with their scales if they are quantised."""

    data: Placeholder
    scale: Placeholder | None = None

    @property
    def float_type(self) -> torch.dtype | None:
        return None if self.scale else self.data.dtype


class Scratch:
    """Lays a plan's buffers out in one allocation."""

    size = 0

    def take(self, dtype: torch.dtype, *shape: int, strides: Sequence[int] = ()) -> Placeholder:
        address = Address(SCRATCH, self.size)
        strides = strides or [math.prod(shape[i + 1 :]) for i in range(len(shape))]
        self.size += -(-max(map(operator.mul, shape, strides)) * dtype.itemsize // 256) * 256
        return Placeholder(address, dtype, tuple(strides))


def inspect(tensors: Sequence[Tensor | None]) -> tuple[Addresses, Signature]:
    """Their addresses, and their signature."""
    addresses = tuple([0 if t is None else t.data_ptr() for t in tensors])
    return addresses, tuple([None if t is None else (t.dtype, t.stride()) for t in tensors])


def placeholders(signature: Signature) -> list[Any]:
    """One for each tensor, and None for each that is absent."""
    return [each and Placeholder(Address(index), *each) for index, each in enumerate(signature)]


def array(t: Placeholder | None) -> Arguments | None:
    return t and {"data": t.address, "type": TYPES[t.dtype]}


def divisor(value: int) -> Arguments:
    """`Divisor` in csrc/gemm/divisor.cuh. Rounded up, the reciprocal errs too little to change a quotient."""
    shift = 31 + (value - 1).bit_length()
    return {"value": value, "multiplier": -(-(1 << shift) // value), "shift": shift}


def scales(t: Placeholder | None, group_axis: int, by_row: bool = True, by_k: bool = True) -> Arguments | None:
    """Scales of [rows, K], or of three axes of which `group_axis` (0 or 1) counts the groups."""
    if t is None:
        return None
    *lead, k = t.strides
    group, row = (0, lead[0]) if len(lead) == 1 else (lead[group_axis], lead[1 - group_axis])
    return {"data": t.address, "group_stride": group, "row_stride": row * by_row, "k_stride": k * by_k}


# ---- What the kernels can read as it lies. Anything else is copied, and the caller keeps the copy until the launch.
def is_dense(vector: Placeholder | None) -> bool:
    return vector is None or (vector.dtype in TYPES and vector.strides == (1,))


def dense(t: MaybeTensor) -> MaybeTensor:
    """`t` as an `Array` can hold it."""
    return t if t is None else (t if t.dtype in TYPES else t.float()).contiguous()


def is_near(scale: Tensor | Placeholder | None) -> bool:
    """Whether the strides of scales, in bytes, fit the 32 bits that the kernels multiply them in."""
    return scale is None or max(scale.stride(), default=0) < 1 << 30


def near(scale: MaybeTensor) -> MaybeTensor:
    return scale if scale is None or is_near(scale) else scale.clone(memory_format=torch.contiguous_format)


@lru_cache(4096)
def rows_are_aligned(strides: tuple[int, ...], dtype: torch.dtype) -> bool:
    """Whether rows are contiguous and a multiple of 16 bytes apart, as TMA and vector loads need."""
    size = dtype.itemsize
    return strides[-1] == 1 and all(0 < stride * size < 1 << 32 and stride * size % 16 == 0 for stride in strides[:-1])


def aligned(t: Tensor, length: int, multiple: int = 1) -> Tensor:
    """`t`, or a copy of it, whose rows of `length` are aligned, and zero from there to a multiple."""
    if length % multiple == 0 and t.data_ptr() % 16 == 0 and rows_are_aligned(t.stride(), t.dtype):
        return t
    bits = t.view(torch.uint8) if t.itemsize == 1 else t
    copy = bits.new_zeros(*t.shape[:-1], -(-length // 16) * 16)[..., :length]
    return copy.copy_(bits).view(t.dtype)
