"""Which backend serves a call, and in which layout it wants a weight. Nothing else makes that choice."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, TypeVar, cast

import torch

# Imported here and not with their backends, so that an unpickled weight finds its layout by name.
import mixmul.hopper.weights.panels
import mixmul.triton.weights.layouts  # noqa: F401
from mixmul.formats import PLAIN, QTensor, paired_input
from mixmul.ops import checks
from mixmul.tuning.backend import Backend, Layer, Pairing
from mixmul.tuning.problem import CPU, Device, describe

_MODULES = {"hopper": "mixmul.hopper.backend", "triton": "mixmul.triton.backend", "torch": "mixmul.ops.torch_backend"}
_forced: ContextVar[str | None] = ContextVar("backend", default=None)
forced_backend = _forced.get
T = TypeVar("T")


class Target(NamedTuple):
    """A backend on one device."""

    name: str
    backend: Backend
    card: Device
    gpu: int | None  # the index of the GPU that must be current

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        if self.gpu is None or self.gpu == torch.cuda.current_device():
            return function(*arguments)
        with torch.cuda.device(self.gpu):
            return function(*arguments)


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Within the block, this thread's ops run on "hopper", "triton" or "torch", or raise if that one cannot."""
    backend_named(name)
    token = _forced.set(name)
    try:
        yield
    finally:
        _forced.reset(token)


def backend_named(name: str) -> Backend:
    if not isinstance(name, str) or name not in _MODULES:
        raise ValueError(f"backend is {name!r}; it must be one of {', '.join(_MODULES)}")
    try:
        return cast(Backend, import_module(_MODULES[name]))
    except ModuleNotFoundError as error:
        package = "cuda-bindings" if str(error.name).split(".")[0] == "cuda" else error.name
        raise ValueError(f"backend {name!r} needs the package {package}, which is not installed") from error


def backend_for(device: torch.device, weight_format: str | None, input_format: str | None) -> tuple[str, Backend]:
    """The name and the module of the backend for a pair of formats; for ops with no weight, both are None."""
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return target(device, weight_format, input_format)[:2]


def name_for(card: Device, weight_format: str | None, input_format: str | None, forced: str | None = None) -> str:
    """The backend for a pair of formats on a kind of GPU, which need not be present. Unforced, never the reference."""

    def serves(name: str) -> bool:
        return weight_format is None or backend_named(name).serves(weight_format, input_format)

    if forced == "hopper" and card.target != "sm_90":
        raise ValueError(f"the GPU is {card.name} ({card.target}); backend 'hopper' needs sm_90")
    name = forced or ("hopper" if card.target == "sm_90" and serves("hopper") else "triton")
    if not serves(name):
        raise ValueError(f"backend {name!r} has no kernel for {weight_format} weights and input_format {input_format}")
    return name


def target(device: torch.device, weight_format: str | None = None, input_format: str | None = None) -> Target:
    return _target(_forced.get(), device, weight_format, input_format)


def loading_target(device: torch.device, weight_format: str | None = None, input_format: str | None = None) -> Target:
    """The target that quantises or lays out. Weights are often made on the CPU, whichever backend they are for."""
    return _target(None if device.type == "cpu" else _forced.get(), device, weight_format, input_format)


def gemm_target(w: QTensor, input_format: str | None) -> Target:
    """The target for a GEMM with `w`, which must be able to read its layout."""
    return _gemm_target(_forced.get(), w.device, w.format, input_format, w.layout)


def layer_target(layer: Layer) -> Target:
    """The target for a MoE layer, whose weights must be in the layouts that it names."""
    w, down = layer[:2]
    return _layer_target(_forced.get(), w.device, w.format, layer.input_format, layer.pairing, w.layout, down.layout)


def preshuffle(w: QTensor, input_format: str | None = "auto") -> QTensor:
    """`w` in the order that its device's kernel reads; `plain()` restores it. For loading: it may synchronise."""
    checks.weight("w", w)
    laid = laid_out(w, paired_input(w.format, input_format))
    checks.scale_range("w", w, laid.layout)
    return laid


def laid_out(w: QTensor, input_format: str | None, pairing: Pairing | None = None) -> QTensor:
    """`w` in the layout that its backend names. `pairing` is given for a gate_up weight."""
    if w.data.is_meta or 0 in w.shape:
        return w.plain()
    return w.in_layout(layout_on(w.device, w.format, input_format, pairing))


def layout_on(device: torch.device, weight_format: str, input_format: str | None, pairing: Pairing | None) -> str:
    chosen = loading_target(device, weight_format, input_format)
    return chosen.backend.layout(weight_format, input_format, chosen.card, pairing)


@cache
def _target(forced: str | None, device: torch.device, weight_format: str | None, input_format: str | None) -> Target:
    if device.type != "cuda":
        if forced not in (None, "torch"):
            raise ValueError(f"the tensors are on {device}; backend {forced!r} needs them on a GPU")
        if forced is None and device.type != "cpu":
            raise ValueError(f"the tensors are on {device}; there are kernels for CUDA and ROCm GPUs, and a CPU path")
        return Target("torch", backend_named("torch"), CPU, None)
    card = describe(device.index)
    name = name_for(card, weight_format, input_format, forced)
    return Target(name, backend_named(name), card, device.index)


@cache
def _gemm_target(
    forced: str | None, device: torch.device, weight_format: str, input_format: str | None, layout: str
) -> Target:
    chosen = _target(forced, device, weight_format, input_format)
    if layout == PLAIN or chosen.backend.reads(layout, weight_format, input_format, chosen.card):
        return chosen
    # A weight keeps its layout when it is pickled, and Triton may have served its format then.
    if forced is None and layout.startswith("triton"):
        other = _target("triton", device, weight_format, input_format)
        if other.backend.reads(layout, weight_format, input_format, other.card):
            return other
    raise ValueError(
        f"w has layout {layout!r}, which backend {chosen.name!r} cannot read with input_format {input_format!r}; "
        f"pass w.plain() or preshuffle(w, {input_format!r})"
    )


@cache
def _layer_target(
    forced: str | None,
    device: torch.device,
    weight_format: str,
    input_format: str | None,
    pairing: Pairing | None,
    *layouts: str,
) -> Target:
    chosen = _target(forced, device, weight_format, input_format)
    needed = tuple(chosen.backend.layout(weight_format, input_format, chosen.card, p) for p in (pairing, None))
    if layouts != needed and chosen.name != "torch":
        raise ValueError(
            f"gate_up and down have the layouts {layouts}; backend {chosen.name!r} needs {needed} for input_format "
            f"{input_format!r}. Make the Experts with that input_format, and under that backend"
        )
    return chosen
