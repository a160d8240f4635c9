"""Quantised weights as a module's buffers, kept in the layout of their device's kernels."""

from __future__ import annotations

from collections.abc import Callable, Container
from contextlib import suppress
from operator import is_
from typing import Any, Self

import torch
from torch import Tensor
from torch.compiler import is_compiling

from mixmul import ops
from mixmul.formats import QTensor, paired_input
from mixmul.formats.qtensor import Kinds
from mixmul.nn.module import Gemm, Module, Need
from mixmul.ops import checks, dispatch
from mixmul.tuning.backend import Pairing
from mixmul.tuning.problem import Numerics, Op, Problem, buckets


class QuantizedModule(Module):
    """Holds weight NAME in the buffers _NAME_data, _scale and _extra, and in `state_dict` as plain NAME_data and so on.

    The names differ so that a tool which fills buffers by key cannot put plain bytes where a kernel expects its own.
    """

    def __init__(
        self, weight_format: str, input_format: str | None, fast_accumulate: bool, batch_invariant: bool = False
    ) -> None:
        super().__init__()
        checks.flag("fast_accumulate", fast_accumulate)
        checks.flag("batch_invariant", batch_invariant)
        self._format, self._input_format = weight_format, paired_input(weight_format, input_format)
        self._follows_x, self._fast, self._invariant = input_format == "auto", fast_accumulate, batch_invariant
        self._forms: dict[str, tuple[tuple[int, ...], str, Pairing | None]] = {}  # shape, layout, pairing
        self._kinds: dict[str, Kinds] = {}
        self._seen: list[Tensor | None] = []  # the buffers as `_settle` left them

    @property
    def input_format(self) -> str | None:
        return self._input_format

    @property
    def fast_accumulate(self) -> bool:
        return self._fast

    @property
    def batch_invariant(self) -> bool:
        return self._invariant

    def _settle(self) -> None:
        """Checks the buffers, lays the weights out for the device that they are on, and remembers what a call needs."""
        for name, (_, _, pairing) in self._forms.items():
            checks.weight(name, w := self._weight(name))
            self._hold(name, w, pairing)
        self._seen, self._ready = list(self._buffers.values()), self._constants()

    def _constants(self) -> Any:
        """What its op takes of it."""
        return self._weight("weight")

    def _needs(self, max_tokens: int, dtype: torch.dtype) -> list[Need]:
        w, numerics = self._weight("weight"), Numerics(self._input_format, self._fast, self._invariant)
        if w.data.is_meta or 0 in w.shape:
            return []
        target = dispatch.gemm_target(w, self._input_format)
        op: Op = "gemm" if w.ndim == 2 else "bmm"
        return [Gemm(target, Problem.of(op, w, m, numerics), dtype) for m in buckets(max_tokens)]

    def _current(self) -> Any:
        """`_constants`, which an eager call makes anew only if a buffer has been replaced."""
        if is_compiling():
            return self._constants()
        if self._moved():
            self._settle()
        return self._ready

    def _moved(self) -> bool:
        """Whether something has replaced a buffer since `_settle`."""
        return not all(map(is_, self._buffers.values(), self._seen))

    def _weight(self, name: str) -> QTensor:
        shape, layout, _ = self._forms[name]
        held: Any = self._buffers
        w = QTensor.wrap(held[f"_{name}_data"], held[f"_{name}_scale"], self._format, shape, layout)
        w.extra, w.kinds = held[f"_{name}_extra"], self._kinds.get(name)
        return w

    def _hold(self, name: str, w: QTensor, pairing: Pairing | None, copy: bool = False) -> None:
        """With `copy`, no memory of `w` is kept. Laying it out has often made that copy already."""
        given = {part.untyped_storage().data_ptr() for part in w.parts if copy}
        laid = ops.laid_out(w, self._input_format, pairing)
        checks.scale_range(name, w, laid.layout)
        w = laid.by_row().map(Tensor.contiguous)
        w = w.map(lambda part: part.clone() if given and part.untyped_storage().data_ptr() in given else part)
        self._forms[name] = tuple(w.shape), w.layout, pairing
        self._kinds[name] = tuple((part.dtype, tuple(part.shape)) for part in w.parts)
        self.register_buffer(f"_{name}_data", w.data, persistent=False)
        self.register_buffer(f"_{name}_scale", w.scale, persistent=False)
        self.register_buffer(f"_{name}_extra", w.extra, persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = {name: self._weight(name).scale for name in self._forms}
        super()._apply(fn, recurse)
        for name, old in before.items():
            new = self._weight(name).scale
            if new is old or new.is_meta or not new.dtype == old.dtype == torch.bfloat16:
                continue
            if old.is_meta or not new.view(torch.int16).to(old.device).equal(old.view(torch.int16)):
                # It was not moved. What `to_empty` leaves there must not fail the check of its range.
                new.masked_fill_(new.abs() >= checks.SCALE_LIMIT, 0)
        self._settle()
        return self

    def _keys(self, prefix: str, name: str, state: Container[str] = ()) -> list[str]:
        """Zero points in `state` count even if the module has none: the weight is wrong without them."""
        w = self._weight(name)
        wanted = w.has_zeros or w.spec.extra == "global_scale" or f"{prefix}{name}_{w.spec.extra}" in state
        extra = [w.spec.extra] if wanted else []
        return [f"{prefix}{name}_{part}" for part in ("data", "scale", *extra)]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name in self._forms:
            for key, part in zip(self._keys(prefix, name), self._weight(name).plain().parts, strict=True):
                destination[key] = part.detach().contiguous()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(  # type: ignore[override]
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        ours = {name: self._keys(prefix, name, state) for name in self._forms}
        others = {key: value for key, value in state.items() if not any(key in keys for keys in ours.values())}
        super()._load_from_state_dict(others, prefix, metadata, strict, missing, unexpected, errors)
        for name, keys in ours.items():
            if absent := [key for key in keys if key not in state]:
                missing.extend(absent)
                continue
            try:
                w = QTensor(format=self._format, **{key.removeprefix(f"{prefix}{name}_"): state[key] for key in keys})
                self._load(name, w, metadata.get("assign_to_params_buffers", False))
            except (TypeError, ValueError) as error:
                errors.append(f"{prefix}{name}: {error}")
        if self._moved():
            with suppress(ValueError):  # a partial load can leave it on two devices, which the next call reports
                self._settle()

    def _load(self, name: str, w: QTensor, assign: bool) -> None:
        shape, _, pairing = self._forms[name]
        if w.shape != shape:
            raise checks.misshapen("data", w.shape, f"{list(shape)}, counted in elements")
        if assign:
            self._hold(name, w, pairing)
        else:
            self._overwrite(name, w)

    def _check_loadable(self, name: str, w: QTensor) -> None:
        held = self._weight(name)
        if w.format != held.format:
            raise ValueError(f"{name} has format {w.format!r}; it must have the module's, {held.format!r}")
        if w.has_zeros and not held.has_zeros:
            raise ValueError(f"{name} has zero points, but the module was made without")
        if held.data.is_meta and not w.data.is_meta:
            raise ValueError(
                "the module is on the meta device; call to_empty first, or load a state dict with assign=True"
            )
        checks.scale_range(name, w, held.layout)

    def _overwrite(self, name: str, w: QTensor, first: int = 0) -> None:
        """Writes `w` over a weight, from `first` on its first axis: in place, so that a CUDA graph reads it."""
        self._check_loadable(name, w)
        held = self._weight(name)
        w = (w.with_zeros() if held.has_zeros and not w.has_zeros else w).to(held.device).in_layout(held.layout)
        for old, new in zip(held.parts, w.by_row().parts, strict=True):
            old[first : first + len(new)] = new

    def __getstate__(self) -> dict[str, Any]:
        # Weights go as QTensors, which know how to pickle FP8.
        buffers = {name: None if name.startswith("_") else held for name, held in self._buffers.items()}
        weights = {name: self._weight(name) for name in self._forms}
        return super().__getstate__() | {"_buffers": buffers, "_weights": weights, "_seen": [], "_ready": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        weights = state.pop("_weights")
        super().__setstate__({"_invariant": False} | state | {"_kinds": {}})  # Version 0.1.0 had neither.
        for name, w in weights.items():
            self._buffers[f"_{name}_data"], self._buffers[f"_{name}_scale"] = w.data, w.scale
            self._buffers[f"_{name}_extra"] = w.extra
        self._settle()
