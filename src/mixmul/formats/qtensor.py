"""A quantised tensor: its data, its scales, and the format and layout that say how to read them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mixmul.formats import stored
from mixmul.formats.format import Format
from mixmul.formats.pieces import Index, pieces
from mixmul.formats.registry import FORMATS, format_named

PLAIN = "plain"
LAYOUTS: dict[str, Layout] = {}
# Bytes that are laid out at a time: enough to be worth the launches, and few enough for a card that is nearly full.
LEAST_PACKED, MOST_PACKED = 1 << 20, 1 << 24
Kinds = tuple[tuple[torch.dtype, tuple[int, ...]], ...]  # the type and shape of each part


class QTensor:
    """A tensor [..., N, K] whose values are `data` times the `scale` of their block.

    The constructor takes a checkpoint's tensors as they are, and never requantises. `data` becomes float8_e4m3fn,
    int8 or, for four bits, uint8, without a copy; `scale` takes the format's type. `shape` is logical. `extra` is
    INT4's `zero` or NVFP4's `global_scale`.
    """

    __slots__ = ("data", "extra", "format", "kinds", "layout", "scale", "shape")
    data: Tensor
    scale: Tensor
    extra: Tensor | None
    format: str
    shape: torch.Size
    layout: str
    kinds: Kinds | None  # From a module: what its parts must be, so that a swap of their `.data` is noticed.

    def __init__(
        self, data: Tensor, scale: Tensor, format: str, zero: Tensor | None = None, global_scale: Tensor | None = None
    ) -> None:
        spec, extra = format_named(format), None
        self.data, self.shape = stored.read_data(data, spec)
        self.scale = stored.read_scale(scale, spec, self.shape, data.device)
        spec.check_scale(self.scale)
        for name, given in (("zero", zero), ("global_scale", global_scale)):
            if given is not None:
                if name != spec.extra:
                    raise ValueError(f"{name} is given, but {format} has none")
                extra = stored.beside_data(name, given, data.device)
        self.extra = spec.read_extra(extra, self.shape)
        self.format, self.layout, self.kinds = format, PLAIN, None

    @staticmethod
    def wrap(
        data: Tensor, scale: Tensor, format: str, shape: Sequence[int], layout: str = PLAIN, extra: Tensor | None = None
    ) -> QTensor:
        """Puts together tensors that are known to be right, with no checks."""
        q = object.__new__(QTensor if layout == PLAIN else Preshuffled)
        q.data, q.scale, q.extra, q.format, q.shape, q.layout = data, scale, extra, format, torch.Size(shape), layout
        q.kinds = None
        return q

    @staticmethod
    def from_parts(parts: Sequence[Tensor], format: str, shape: Sequence[int], layout: str = PLAIN) -> QTensor:
        return QTensor.wrap(parts[0], parts[1], format, shape, layout, *parts[2:])

    @staticmethod
    def empty(
        shape: Sequence[int], format: str, device: torch.device | str | None = None, zero: bool = False
    ) -> QTensor:
        """A plain, contiguous tensor whose data is uninitialised. With `zero`, INT4 has zero points."""
        spec = format_named(format)
        spec.check_shape("shape", shape)
        if zero and spec.extra != "zero":
            raise ValueError(f"zero is True, but {format} has no zero points")
        data = torch.empty(spec.data_shape(shape), dtype=spec.data_dtype, device=device)
        make = data.new_zeros if spec.scale_dtype == torch.bfloat16 else data.new_empty  # Loading checks their range.
        scale = make(spec.scale_shape(shape), dtype=spec.scale_dtype)
        return QTensor.wrap(data, scale, format, shape, PLAIN, spec.empty_extra(data, shape, zero))

    @property
    def parts(self) -> tuple[Tensor, ...]:
        """Every tensor that it holds: the data, the scales, and `extra` if there is one."""
        return (self.data, self.scale) if self.extra is None else (self.data, self.scale, self.extra)

    @property
    def form(self) -> tuple[str, str, torch.Size]:
        """How its parts are to be read."""
        return self.format, self.layout, self.shape

    @property
    def has_zeros(self) -> bool:
        return self.extra is not None and self.spec.extra == "zero"

    @property
    def zero(self) -> Tensor | None:
        return self.plain().extra if self.has_zeros else None

    @property
    def global_scale(self) -> Tensor | None:
        return self.plain().extra if self.spec.extra == "global_scale" else None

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
        return sum(part.nbytes for part in self.parts)

    def plain(self) -> QTensor:
        """The same values in the plain layout."""
        return self

    def map(self, function: Callable[[Tensor], Tensor]) -> QTensor:
        """With a function, which keeps shapes and types, applied to each part."""
        return QTensor.from_parts([function(part) for part in self.parts], self.format, self.shape, self.layout)

    def by_row(self) -> QTensor:
        """The same tensor, with a global scale for each row if it has one for each matrix."""
        if self.extra is None or self.layout != PLAIN:
            return self
        extra = self.spec.extra_by_row(self.extra, self.shape)
        return QTensor.wrap(self.data, self.scale, self.format, self.shape, PLAIN, extra)

    def with_zeros(self) -> QTensor:
        """The same INT4 tensor, plain, with its zero points written out even if they are all 8."""
        w = self.plain()
        extra = w.extra if w.has_zeros else w.spec.empty_extra(w.data, w.shape, zero=True)
        return QTensor.wrap(w.data, w.scale, w.format, w.shape, PLAIN, extra)

    def decoded_pieces(self, dtype: torch.dtype) -> Iterator[tuple[Index, Tensor]]:
        """The values in float32 or float64, a piece at a time, each with its index."""
        data, *scales = self.plain().by_row().parts
        for rows, blocks in pieces(self.shape, self.spec, self.device):
            yield rows, self.spec.decode(dtype, data[rows], *(part[blocks] for part in scales))

    def in_layout(self, layout: str) -> QTensor:
        """The same values in a named layout; itself, if it is in that one."""
        if layout == self.layout:
            return self
        if layout == PLAIN:
            return self.plain()
        w = self.plain().by_row()
        if w.ndim == 2 or 0 in w.shape:
            return QTensor.from_parts(LAYOUTS[layout].pack(w), w.format, w.shape, layout)
        return stacked(w.__getitem__, w.shape, w.format, layout)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values, computed in float32 (in float64 if that is asked for) and rounded to `dtype`."""
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise TypeError(f"dtype is {dtype!r}; it must be a float type")
        out = torch.empty(self.shape, dtype=dtype, device=self.device)
        for rows, values in self.decoded_pieces(torch.float64 if dtype == torch.float64 else torch.float32):
            out[rows] = values
        return out

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> QTensor:
        """The same bytes, in the same layout, on another device."""
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"device is {device!r}; a QTensor moves only between devices (see dequantize)")
        return self.map(lambda part: part.to(device, non_blocking=non_blocking))

    def clone(self) -> QTensor:
        return self.map(Tensor.clone)

    def __getitem__(self, index: int | slice | Tensor) -> QTensor:
        """Part of the first axis, in the plain layout: some experts, or some rows if rows do not share scales."""
        if not isinstance(index, (int, slice, Tensor)):
            raise TypeError(f"index is {index!r}; a QTensor takes an int, a slice or a tensor, for its first axis")
        if self.ndim == 2 and self.spec.block_rows != 1:
            raise ValueError(f"index would split the rows of a {self.format} matrix, which share scales")
        q = self.plain() if self.ndim > 2 else self.plain().by_row()
        parts = [as_bytes(part)[index].view(part.dtype) for part in q.parts]
        if parts[0].ndim < 2:
            raise ValueError(f"index {index!r} leaves one axis; a quantised tensor needs [..., N, K]")
        return QTensor.from_parts(parts, self.format, (*parts[0].shape[:-1], self.shape[-1]))

    def __getstate__(self) -> dict[str, Any]:
        parts = [(as_bytes(part), part.dtype) for part in self.parts]
        return {"parts": parts, "format": self.format, "shape": tuple(self.shape), "layout": self.layout}

    def __setstate__(self, state: dict[str, Any] | tuple[Any, ...]) -> None:
        if isinstance(state, tuple):  # as version 0.1.0 wrote it
            data, dtype, scale, format, shape, layout = state
            if layout != PLAIN:
                data, scale = (LAYOUTS[layout].migrated(part, torch.Size(shape)) for part in (data, scale))
            state = {"parts": [(data, dtype), (scale, scale.dtype)], "format": format, "shape": shape, "layout": layout}
        self.data, self.scale, *extra = (part.view(dtype) for part, dtype in state["parts"])
        self.extra, self.kinds = extra[0] if extra else None, None
        self.format, self.shape, self.layout = state["format"], torch.Size(state["shape"]), state["layout"]

    def __repr__(self) -> str:
        layout = "" if self.layout == PLAIN else f", layout={self.layout!r}"
        return f"{type(self).__name__}({list(self.shape)}, {self.format!r}, device='{self.device}'{layout})"


class Layout(ABC):
    """An order of a weight's bytes that a kernel reads faster, with its inverse. Making one registers it by name."""

    def __init__(self, name: str) -> None:
        self.name = name
        LAYOUTS[name] = self

    @abstractmethod
    def pack(self, w: QTensor) -> tuple[Tensor, ...]:
        """The `parts` of a plain weight [..., N, K] in this layout, on the weight's device.

        A weight with zero points keeps a third part, if only an empty one, which says so. All are contiguous and keep
        the leading axes, and no matrix's bytes depend on another's.
        """

    @abstractmethod
    def unpack(self, w: QTensor) -> tuple[Tensor, ...]:
        """The plain `parts` of a weight that is in this layout."""

    def migrated(self, stored: Tensor, shape: torch.Size) -> Tensor:
        """The data or scales of a weight of this shape that any release pickled, as they are laid out today."""
        return stored


class Preshuffled(QTensor):
    """A weight whose `data` and `scale` are in a kernel's own order. `mixmul.preshuffle` makes one."""

    __slots__ = ()

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("a Preshuffled weight comes from mixmul.preshuffle(QTensor(data, scale, format))")

    def plain(self) -> QTensor:
        if self.data.is_meta:
            return QTensor.empty(self.shape, self.format, "meta", self.has_zeros)
        return QTensor.from_parts(LAYOUTS[self.layout].unpack(self), self.format, self.shape)


torch.serialization.add_safe_globals([QTensor, Preshuffled])


def as_bytes(part: Tensor) -> Tensor:
    """Some versions of torch cannot index or unpickle FP8 tensors."""
    return part.view(torch.uint8) if part.dtype.itemsize == 1 else part


def stacked(read: Callable[[slice], QTensor], shape: Sequence[int], format: str, layout: str) -> QTensor:
    """A stack of weights in a layout. `read` gives a part of its first axis, plain.

    A layout's temporaries are up to five times what it is given, so a part is at most an eighth of the stack.
    """

    def packed(first: int) -> tuple[Tensor, ...]:
        some = read(slice(first, min(first + step, count))).by_row()
        return some.parts if layout == PLAIN else LAYOUTS[layout].pack(some)

    count, nbytes = shape[0], max(QTensor.empty(shape, format, "meta").nbytes, 1)
    step = max(min(max(nbytes // 8, LEAST_PACKED), MOST_PACKED) * count // nbytes, 1)
    parts = [_lengthened(part, count) if step < count else part for part in packed(0)]
    for first in range(step, count, step):
        for whole, part in zip(parts, packed(first), strict=True):
            whole[first : first + step] = part
    return QTensor.from_parts(parts, format, shape, layout)


def _lengthened(start: Tensor, count: int) -> Tensor:
    whole = start.new_empty(count, *start.shape[1:])
    whole[: len(start)] = start
    return whole


def quantize(x: Tensor, format: str) -> QTensor:
    """A float tensor [..., N, K] in a format, by plain PyTorch."""
    q = QTensor.empty(x.shape, format, x.device)
    spec, x = q.spec, x.detach()
    q.extra = spec.choose_extra(x)
    extra = q.by_row().parts[2:]
    if x.numel() == 0:
        q.scale.fill_(1)
    for rows, scales in pieces(x.shape, spec, x.device):
        q.data[rows], q.scale[scales] = spec.encode(x[rows], *(part[scales] for part in extra))
    return q
