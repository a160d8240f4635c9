"""Floats to elements and scales and back, in plain PyTorch. Every backend's quantiser makes these bits."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from mixmul.formats.format import Format

SMALLEST_SCALE = 2.0**-126  # the least normal float32, so that its reciprocal is finite


def encode(x: Tensor, spec: Format) -> tuple[Tensor, Tensor]:
    """The contiguous data and scales of a non-empty float tensor [..., N, K]."""
    blocks = _blocked(x.float(), spec)
    amax = blocks.abs().amax(dim=(-3, -1), keepdim=True)
    # By a tensor: on a GPU, torch divides by a Python number by multiplying with its rounded reciprocal.
    scale = (amax / torch.full_like(amax, spec.largest)).clamp_min(SMALLEST_SCALE)
    stored = scale = torch.where(amax.isfinite(), scale, torch.nan)
    if spec.e8m0:
        stored = encode_e8m0(scale)
        scale = decode_e8m0(stored)
    elif spec.half:  # rounded up, so that no element passes the largest
        near = scale.to(spec.half)
        stored = (near.view(torch.int16) + (near < scale)).view(spec.half)
        stored = stored.masked_fill(~stored.isfinite(), torch.nan)
        scale = stored.float()
    scaled = blocks * scale.reciprocal() if spec.element == "e4m3" else blocks / scale
    # Clamped before the cast, which in some versions of torch turns an overflow into NaN.
    scaled = scaled.nan_to_num_(0.0).clamp_(-spec.largest, spec.largest)
    data = _encode_elements(_unblocked(scaled, x.shape[-2], x.shape[-1]), spec)
    return data.contiguous(), stored[..., 0, :, 0].contiguous()


def decode(data: Tensor, scale: Tensor, spec: Format, dtype: torch.dtype = torch.float32) -> Tensor:
    """The values of non-empty plain data and scales, in float32 or float64."""
    elements = decode_elements(data, spec).to(dtype)
    factors = (decode_e8m0(scale) if spec.e8m0 else scale).to(dtype)
    return _unblocked(_blocked(elements, spec).mul_(factors[..., None, :, None]), *elements.shape[-2:])


def encode_e8m0(scale: Tensor) -> Tensor:
    """The byte of the power of two at or above each positive float32, and 255 for NaN."""
    exponent = (scale.view(torch.int32) + 0x7FFFFF) >> 23
    return torch.where(scale.isnan(), 255, torch.where(scale <= 2.0**-127, 0, exponent)).to(torch.uint8)


def decode_e8m0(byte: Tensor) -> Tensor:
    """2^(byte − 127) in float32, where byte 0 is subnormal; NaN for 255."""
    bits = byte.int() << 23
    return torch.where((byte == 0) | (byte == 255), bits | 0x400000, bits).view(torch.float32)


def decode_elements(data: Tensor, spec: Format) -> Tensor:
    """The unscaled elements of plain data, as a new float32 tensor [..., N, K]."""
    if spec.element == "int8":
        return data.float()
    # A table of what each byte holds is several times faster on a CPU than decoding every element.
    byte = torch.arange(256, device=data.device)
    if spec.element == "e4m3":
        table = byte.to(torch.uint8).view(torch.float8_e4m3fn).float()
    else:
        nibbles = torch.stack([byte & 15, byte >> 4], dim=1)
        pairs = _decode_e2m1(nibbles) if spec.element == "e2m1" else nibbles - 8.0
        table = pairs.float().view(torch.int64).flatten()
    found = table.index_select(0, data.view(torch.uint8).flatten().int())
    return found.view(torch.float32).view(*data.shape[:-1], data.shape[-1] * (8 // spec.bits))


def _encode_elements(x: Tensor, spec: Format) -> Tensor:
    if spec.element == "e4m3":
        return x.to(torch.float8_e4m3fn)
    if spec.element == "int8":
        return x.round().to(torch.int8)
    nibbles = (_encode_e2m1(x) if spec.element == "e2m1" else x.round() + 8).to(torch.uint8)
    return nibbles[..., 0::2] | (nibbles[..., 1::2] << 4)


def _encode_e2m1(x: Tensor) -> Tensor:
    # The magnitudes are 0.5 apart up to 2, 1 apart up to 4, then 2 apart. Each run starts on an even code, so
    # rounding to even within it is rounding to the even code; the lowest of the three lines is the one that holds.
    size = x.abs()
    return torch.minimum(torch.minimum((size * 2).round(), size.round() + 2), (size / 2).round() + 4) + 8 * x.signbit()


def _decode_e2m1(code: Tensor) -> Tensor:
    size = (code & 7).float()
    size = torch.maximum(torch.maximum(size / 2, size - 2), size * 2 - 8)
    return torch.where(code < 8, size, -size)


def _blocked(x: Tensor, spec: Format) -> Tensor:
    """[..., N, K] as [..., row blocks, rows, K blocks, columns], with partial blocks padded by zeros."""
    n, k = x.shape[-2:]
    rows, columns = min(spec.block_rows or n, n), min(spec.block_k or k, k)
    if n % rows or k % columns:
        x = pad(x, (0, -k % columns, 0, -n % rows))
    return x.unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows))


def _unblocked(blocks: Tensor, n: int, k: int) -> Tensor:
    return blocks.flatten(-2).flatten(-3, -2)[..., :n, :k]
