"""A quantised tensor: its data, its scales, and the format and layout that say how to read them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mixmul.formats import codec, stored
from mixmul.formats.format import FORMATS, Format, format_named
from mixmul.formats.layout import LAYOUTS, PLAIN

# Elements that are converted at a time. Float temporaries stay in a CPU's cache, and small beside a GPU's memory.
CPU_PIECE, GPU_PIECE = 1 << 19, 1 << 25
# Bytes that are laid out at a time: enough to be worth the launches, and few enough for a card that is nearly full.
LEAST_PACKED, MOST_PACKED = 1 << 20, 1 << 24


class QTensor:
    """A tensor [..., N, K] whose values are `data` times the `scale` of their block.

    The constructor takes a checkpoint's tensors as they are, and never requantises. `data` becomes float8_e4m3fn,
    int8 or, for four bits, uint8, without a copy; `scale` takes the format's type. `shape` is logical.
    """

    __slots__ = ("data", "format", "layout", "scale", "shape")
    data: Tensor
    scale: Tensor
    format: str
    shape: torch.Size
    layout: str

    def __init__(self, data: Tensor, scale: Tensor, format: str) -> None:
        spec = format_named(format)
        self.data, self.shape = stored.read_data(data, spec)
        self.scale = stored.read_scale(scale, spec, self.shape, data.device)
        self.format = format
        self.layout = PLAIN

    @staticmethod
    def wrap(data: Tensor, scale: Tensor, format: str, shape: Sequence[int], layout: str = PLAIN) -> QTensor:
        """Puts together tensors that are known to be right, with no checks."""
        q = object.__new__(QTensor if layout == PLAIN else Preshuffled)
        q.data, q.scale, q.format, q.shape, q.layout = data, scale, format, torch.Size(shape), layout
        return q

    @staticmethod
    def empty(shape: Sequence[int], format: str, device: torch.device | str | None = None) -> QTensor:
        """A plain, contiguous, uninitialised tensor."""
        spec = format_named(format)
        spec.check_shape("shape", shape)
        data = torch.empty(spec.data_shape(shape), dtype=spec.data_dtype, device=device)
        return QTensor.wrap(data, data.new_empty(spec.scale_shape(shape), dtype=spec.scale_dtype), format, shape)

    @property
    def spec(self) -> Format:
        return FORMATS[self.format]

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.scale.nbytes

    def plain(self) -> QTensor:
        """The same values in the plain layout."""
        return self

    def in_layout(self, layout: str) -> QTensor:
        """The same values in a named layout; itself, if it is in that one."""
        if layout == self.layout:
            return self
        if layout == PLAIN:
            return self.plain()
        w = self.plain()
        if w.ndim == 2 or 0 in w.shape:
            return QTensor.wrap(*LAYOUTS[layout].pack(w), w.format, w.shape, layout)
        return stacked(w.__getitem__, w.shape, w.format, layout)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values, computed in float32 (in float64 if that is asked for) and rounded to `dtype`."""
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise TypeError(f"dtype is {dtype!r}; it must be a float type")
        q, spec = self.plain(), self.spec
        exact = torch.float64 if dtype == torch.float64 else torch.float32
        out = torch.empty(self.shape, dtype=dtype, device=self.device)
        for rows, scales in pieces(self.shape, spec, self.device):
            out[rows] = codec.decode(q.data[rows], q.scale[scales], spec, exact)
        return out

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> QTensor:
        """The same bytes, in the same layout, on another device."""
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"device is {device!r}; a QTensor moves only between devices (see dequantize)")
        data, scale = self.data.to(device, non_blocking=non_blocking), self.scale.to(device, non_blocking=non_blocking)
        return QTensor.wrap(data, scale, self.format, self.shape, self.layout)

    def clone(self) -> QTensor:
        return QTensor.wrap(self.data.clone(), self.scale.clone(), self.format, self.shape, self.layout)

    def __getitem__(self, index: int | slice | Tensor) -> QTensor:
        """Part of the first axis, in the plain layout: some experts, or some rows if rows do not share scales."""
        if not isinstance(index, (int, slice, Tensor)):
            raise TypeError(f"index is {index!r}; a QTensor takes an int, a slice or a tensor, for its first axis")
        if self.ndim == 2 and self.spec.block_rows != 1:
            raise ValueError(f"index would split the rows of a {self.format} matrix, which share scales")
        q = self.plain()
        data = q.data.view(torch.uint8)[index].view(q.data.dtype)
        if data.ndim < 2:
            raise ValueError(f"index {index!r} leaves one axis; a quantised tensor needs [..., N, K]")
        return QTensor.wrap(data, q.scale[index], self.format, (*data.shape[:-1], self.shape[-1]))

    def __getstate__(self) -> tuple[Any, ...]:
        # As bytes, because torch 2.13 cannot unpickle FP8 tensors.
        data = self.data.view(torch.uint8) if self.data.dtype.itemsize == 1 else self.data
        return data, self.data.dtype, self.scale, self.format, tuple(self.shape), self.layout

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        data, dtype, scale, self.format, shape, self.layout = state
        self.shape = torch.Size(shape)
        if self.layout != PLAIN:
            data, scale = (LAYOUTS[self.layout].migrated(part, self.shape) for part in (data, scale))
        self.data, self.scale = data.view(dtype), scale

    def __repr__(self) -> str:
        layout = "" if self.layout == PLAIN else f", layout={self.layout!r}"
        return f"{type(self).__name__}({list(self.shape)}, {self.format!r}, device='{self.device}'{layout})"


class Preshuffled(QTensor):
    """A weight whose `data` and `scale` are in a kernel's own order. `mixmul.preshuffle` makes one."""

    __slots__ = ()

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("a Preshuffled weight comes from mixmul.preshuffle(QTensor(data, scale, format))")

    def plain(self) -> QTensor:
        if self.data.is_meta:
            return QTensor.empty(self.shape, self.format, "meta")
        return QTensor.wrap(*LAYOUTS[self.layout].unpack(self), self.format, self.shape)


torch.serialization.add_safe_globals([QTensor, Preshuffled])


def stacked(read: Callable[[slice], QTensor], shape: Sequence[int], format: str, layout: str) -> QTensor:
    """A stack of weights in a layout. `read` gives a part of its first axis, plain.

    A layout's temporaries are up to five times what it is given, so a part is at most an eighth of the stack.
    """

    def packed(first: int) -> tuple[Tensor, Tensor]:
        part = read(slice(first, min(first + step, count)))
        return (part.data, part.scale) if layout == PLAIN else LAYOUTS[layout].pack(part)

    count, nbytes = shape[0], max(QTensor.empty(shape, format, "meta").nbytes, 1)
    step = max(min(max(nbytes // 8, LEAST_PACKED), MOST_PACKED) * count // nbytes, 1)
    data, scale = packed(0)
    if step < count:
        data, scale = _lengthened(data, count), _lengthened(scale, count)
    for first in range(step, count, step):
        data[first : first + step], scale[first : first + step] = packed(first)
    return QTensor.wrap(data, scale, format, shape, layout)


def _lengthened(start: Tensor, count: int) -> Tensor:
    whole = start.new_empty(count, *start.shape[1:])
    whole[: len(start)] = start
    return whole


def quantize(x: Tensor, format: str) -> QTensor:
    """A float tensor [..., N, K] in a format, by plain PyTorch."""
    q = QTensor.empty(x.shape, format, x.device)
    spec, x = q.spec, x.detach()
    if x.numel() == 0:
        q.scale.fill_(1 if spec.e8m0 else codec.SMALLEST_SCALE)
    for rows, scales in pieces(x.shape, spec, x.device):
        q.data[rows], q.scale[scales] = codec.encode(x[rows], spec)
    return q


Index = tuple[int | slice, ...]


def pieces(shape: Sequence[int], spec: Format, device: torch.device) -> Iterator[tuple[Index, Index]]:
    """Cuts [..., N, K] into pieces of whole blocks and whole rows. Yields each one's index in the data and scales."""
    limit, size = CPU_PIECE if device.type == "cpu" else GPU_PIECE, math.prod(shape)
    if size == 0 or device.type == "meta":
        return
    if torch.compiler.is_compiling() or size <= limit or (len(shape) == 2 and spec.block_rows is None):
        yield (), ()
    elif len(shape) > 2 and size // shape[0] > limit:
        for i in range(shape[0]):
            yield from (((i, *rows), (i, *scales)) for rows, scales in pieces(shape[1:], spec, device))
    else:
        block = (spec.block_rows or 1) if len(shape) == 2 else 1
        step = max(limit // (size // shape[0] * block), 1)
        for i in range(0, -(-shape[0] // block), step):
            yield (slice(i * block, (i + step) * block),), (slice(i, i + step),)
