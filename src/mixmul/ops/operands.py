"""Operands as the backends take them, and as the plain tensors and numbers that a custom op takes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mixmul.activations import ACTIVATIONS
from mixmul.formats import FORMATS, PLAIN, QTensor
from mixmul.tuning.backend import Layer
from mixmul.tuning.problem import Numerics

UNQUANTIZED = {torch.bfloat16: "bfloat16", torch.float16: "float16"}


def unquantized(w: Any) -> QTensor:
    """A 16-bit tensor as the QTensor of its type. Anything else is left to the checks."""
    if not isinstance(w, Tensor) or w.dtype not in UNQUANTIZED or w.ndim < 2:
        return w
    return QTensor.wrap(
        w.detach(), w.new_ones((*w.shape[:-2], 1, 1), dtype=torch.float32), UNQUANTIZED[w.dtype], w.shape
    )


def narrowed(x: Tensor | QTensor, w: QTensor, input_format: str | None) -> Tensor | QTensor:
    """`input_format=None` means 16 bits, so it rounds float32."""
    return x.to(w.spec.activation_dtype(x.dtype)) if input_format is None and isinstance(x, Tensor) else x


def dense_weight(w: QTensor) -> QTensor:
    """A layout's parts are contiguous, unless something has swapped their `.data`."""
    return w if w.layout == PLAIN or all(map(Tensor.is_contiguous, w.parts)) else w.map(Tensor.contiguous)


def dense_layer(layer: Layer) -> Layer:
    """The same for a layer, whose biases are also float32."""
    gate_up_bias, down_bias = (None if bias is None else bias.float().contiguous() for bias in layer[2:4])
    return Layer(dense_weight(layer.gate_up), dense_weight(layer.down), gate_up_bias, down_bias, *layer[4:])


def as_rows(x: Tensor | QTensor, rows: int, k: int) -> Tensor | QTensor:
    """[..., K] as [rows, K]: a view where the strides allow one. Rows of a QTensor must not share scales."""
    if not isinstance(x, QTensor):
        return x.reshape(rows, k)
    return QTensor.from_parts([part.flatten(0, -2) for part in x.parts], x.format, (rows, k))


def split(x: Tensor | QTensor) -> tuple[Tensor, list[Tensor]]:
    """The data, and the scales if it has any."""
    return (x.data, list(x.parts[1:])) if isinstance(x, QTensor) else (x, [])


def joined(data: Tensor, scales: list[Tensor], format: str | None) -> Tensor | QTensor:
    if not scales or format is None:
        return data
    return QTensor.from_parts([data, *scales], format, (*data.shape[:-1], data.shape[-1] * FORMATS[format].per_item))


def layer_schema(name: str) -> str:
    return f"Tensor?[] {name}_tensors, str {name}_names, SymInt[] {name}_sizes, float[] {name}_parameters"


def flat_layer(layer: Layer) -> tuple[list[Tensor | None], str, list[int], list[float]]:
    gate_up, down, _, _, pairing, activation, (input_format, fast, invariant) = layer
    names = f"{down.format},{gate_up.layout},{down.layout},{activation.name},{pairing or ''},{input_format or ''}"
    tensors = [gate_up.data, gate_up.scale, gate_up.extra, down.data, down.scale, down.extra, *layer[2:4]]
    return tensors, names, [*down.shape, int(fast), int(invariant)], list(activation.parameters)


def layer_key(names: str, sizes: list[int], parameters: list[float]) -> tuple[object, ...]:
    """All of a flat layer but its tensors, in a form that can be hashed."""
    return names, *sizes, *parameters


def layer_from(tensors: list[Any], names: str, sizes: list[int], parameters: list[float]) -> Layer:
    format, gate_up_layout, down_layout, activation_name, *optional = names.split(",")
    pairing: Any = optional[0] or None
    (local, hidden, inner, fast, invariant), activation = sizes, ACTIVATIONS[activation_name]
    gate_up = QTensor.from_parts(tensors[:3], format, (local, (1 + activation.gated) * inner, hidden), gate_up_layout)
    down = QTensor.from_parts(tensors[3:6], format, (local, hidden, inner), down_layout)
    numerics = Numerics(optional[1] or None, bool(fast), bool(invariant))
    return Layer(gate_up, down, tensors[6], tensors[7], pairing, activation.with_parameters(*parameters), numerics)


GATE_SCHEMA = (
    "Tensor weight, Tensor? logit_bias, Tensor? bias, ScalarType logits_dtype, bool batch_invariant, SymInt k, "
    "str score, SymInt groups, SymInt top_groups, bool renormalize, float scale"
)  # the fields of a `Gate`
