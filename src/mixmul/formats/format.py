"""The table of formats, and which of them may be multiplied together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

_LARGEST = {"e4m3": 448.0, "int8": 127.0, "e2m1": 6.0, "int4": 7.0}
_STORAGE = {"e4m3": torch.float8_e4m3fn, "int8": torch.int8, "e2m1": torch.uint8, "int4": torch.uint8}


@dataclass(frozen=True)
class Format:
    """An element type, and the block of the last two axes that shares a scale. None stands for the whole axis."""

    name: str
    element: Literal["e4m3", "int8", "e2m1", "int4"]
    block_rows: int | None
    block_k: int | None
    e8m0: bool = False
    half: torch.dtype | None = None  # a 16-bit type. Scales are float32 unless this or `e8m0` is set.

    @property
    def bits(self) -> int:
        return 4 if self.element in ("e2m1", "int4") else 8

    @property
    def largest(self) -> float:
        """The largest magnitude that quantising makes."""
        return _LARGEST[self.element]

    @property
    def data_dtype(self) -> torch.dtype:
        return _STORAGE[self.element]

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.uint8 if self.e8m0 else self.half or torch.float32

    def data_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the plain data of a tensor [..., N, K]."""
        return (*shape[:-1], shape[-1] // (8 // self.bits))

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the plain scales of a tensor [..., N, K]."""
        return (*shape[:-2], _blocks(shape[-2], self.block_rows), _blocks(shape[-1], self.block_k))

    def check_shape(self, argument: str, shape: Sequence[int]) -> None:
        """Raises unless a tensor of this logical shape can have the format."""
        if len(shape) < 2:
            raise ValueError(f"{argument} has shape {list(shape)}; a quantised tensor needs [..., N, K]")
        if self.block_k == 32 and shape[-1] % 32:
            raise ValueError(f"{argument} has K = {shape[-1]}; {self.name} needs a multiple of 32")


def _blocks(size: int, block: int | None) -> int:
    return 1 if block is None else (size + block - 1) // block


FORMATS: dict[str, Format] = {
    spec.name: spec
    for spec in (
        Format("fp8_tensor", "e4m3", None, None),
        Format("fp8_row", "e4m3", 1, None),
        Format("int8_row", "int8", 1, None),
        Format("fp8_1x128", "e4m3", 1, 128),
        Format("fp8_1x128_e8m0", "e4m3", 1, 128, e8m0=True),
        Format("fp8_128x128", "e4m3", 128, 128),
        Format("fp8_128x128_e8m0", "e4m3", 128, 128, e8m0=True),
        Format("mxfp8", "e4m3", 1, 32, e8m0=True),
        Format("mxfp4", "e2m1", 1, 32, e8m0=True),
        Format("int4_1x32", "int4", 1, 32),
        Format("int4_1x32_bf16", "int4", 1, 32, half=torch.bfloat16),
        Format("int4_1x32_f16", "int4", 1, 32, half=torch.float16),
    )
}

# The input formats that each weight format takes. The first is what "auto" means; None is 16-bit activations.
PAIRS: dict[str, tuple[str | None, ...]] = {
    "fp8_tensor": ("fp8_row", "fp8_1x128", "fp8_1x128_e8m0", None),
    "fp8_row": ("fp8_row", "fp8_1x128", "fp8_1x128_e8m0", None),
    "int8_row": ("int8_row", None),
    "fp8_128x128": ("fp8_1x128", "fp8_1x128_e8m0", "fp8_row", None),
    "fp8_128x128_e8m0": ("fp8_1x128_e8m0", "fp8_1x128", "fp8_row", None),
    "mxfp8": ("mxfp8", None),
    "mxfp4": ("fp8_1x128_e8m0", "fp8_1x128", "fp8_row", "mxfp8", "mxfp4", None),
    "int4_1x32": (None,),
    "int4_1x32_bf16": (None,),
    "int4_1x32_f16": (None,),
}


def format_named(name: str) -> Format:
    """The format of this name, or an error that lists the names."""
    if not isinstance(name, str):
        raise TypeError(f"format is {name!r}; it must be one of the names {', '.join(FORMATS)}")
    if name not in FORMATS:
        raise ValueError(f"format is {name!r}; it must be one of {', '.join(FORMATS)}")
    return FORMATS[name]


def paired_input(weight_format: str, input_format: str | None = "auto", argument: str = "input_format") -> str | None:
    """The input format that a weight is multiplied with: "auto" resolved, and an illegal pair refused."""
    legal = PAIRS.get(weight_format)
    if legal is None:
        raise ValueError(f"the weight has format {weight_format!r}; weights need one of {', '.join(PAIRS)}")
    if input_format == "auto":
        return legal[0]
    if input_format not in legal:
        raise ValueError(f"{argument} is {input_format!r}; {weight_format} weights need one of {list(legal)}")
    return input_format
