"""A call that is like an earlier one skips its checks, its choice of config and its planning.

Two calls are alike if they have the same key, which holds all that those depend on: the options, and each tensor's
type, shape, strides, device and alignment. Only a call that passed its checks is remembered, and no tensor is kept.
Even a module's weights and biases are looked at each time, because nothing tells it when their `.data` is swapped.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from mixmul.formats import QTensor
from mixmul.ops import dispatch, gradients
from mixmul.tuning import choice
from mixmul.tuning.backend import Addresses, Launched

Key = tuple[Any, ...]
Done = tuple[dispatch.Target, Launched | None]  # who served a call, and what it returned
_ORDINARY = Tensor, torch.nn.Parameter
_UNKNOWN = None, None, ()


class Repeat(NamedTuple):
    """What is left to do of a call."""

    target: dispatch.Target
    launch: Callable[[Addresses, torch.device], None]
    shape: tuple[int, ...]  # of the result
    dtype: torch.dtype
    device: torch.device

    def run(self, addresses: Addresses, out: Tensor | None) -> Tensor:
        target, launch, shape, dtype, device = self
        if out is None:
            out = torch.empty(*shape, dtype=dtype, device=device)
            addresses = (*addresses[:-1], out.data_ptr())
        target.call(launch, addresses, device)
        return out


def find(
    constants: Sequence[Tensor | None], x: Tensor | QTensor, others: Sequence[Tensor | None], options: object
) -> tuple[Repeat | None, Key | None, Addresses]:
    """A call's repeat if there is one, its key if it can have one, and its addresses as `Launched` orders them.

    The arguments may be anything: what is wrong with them is left to the checks. `others` ends with `out`.
    """
    if is_compiling() or choice.overrides():
        return _UNKNOWN
    key: list[object] = [options, dispatch.forced_backend(), torch.is_grad_enabled()]
    if isinstance(x, QTensor):
        key += x.form
        tensors = *constants, x.data, x.scale, *others
    else:
        tensors = *constants, x, None, *others
    addresses: list[int] = []
    try:
        for t in tensors:
            if t is None:
                addresses.append(0)
                key.append(None)
            elif type(t) in _ORDINARY:
                addresses.append(address := t.data_ptr())
                key += t.dtype, t.stride(), address & 15, t.shape, t.device, t.requires_grad
            else:
                return _UNKNOWN
        whole = tuple(key)
        return choice.repeats.get(whole), whole, tuple(addresses)
    except (TypeError, RuntimeError):  # an option that cannot be hashed, or a tensor without strides or memory
        return _UNKNOWN


def first_call(
    key: Key | None,
    addresses: Addresses,
    cut: gradients.Cut,
    out: Tensor | None,
    like: tuple[Sequence[int], torch.dtype, torch.device],
    traced: Callable[[], Tensor],
    launch: Callable[[Tensor], Done | None],
) -> Tensor:
    """The rest of a checked call that has no repeat. Its result is `out`, or has the shape, type and device of `like`.

    Under torch.compile that comes from the custom op in `traced`. Otherwise `launch` writes it, and is remembered.
    """
    with cut:
        if is_compiling():
            out = traced() if out is None else out.copy_(traced())
        else:
            out = torch.empty(*like[0], dtype=like[1], device=like[2]) if out is None else out
            if (done := launch(out)) and not cut.inputs:
                remember(key, addresses, done, out)
    return cut.tied(out)


def in_graph(
    constants: Sequence[Tensor | None],
    x: Tensor | QTensor,
    others: Sequence[Tensor | None],
    options: object,
    shape: Sequence[int],
    dtype: torch.dtype,
    launch: Callable[[Tensor], Done | None],
) -> Tensor:
    """The body of a custom op. Its call was checked only as it was traced, so it must not vouch for an eager one."""
    repeat, key, addresses = find(constants, x, (*others, None), ("in a graph", dtype, options))
    if repeat is not None:
        return repeat.run(addresses, None)
    if done := launch(out := torch.empty(*shape, dtype=dtype, device=x.device)):
        remember(key, addresses, done, out)
    return out


def remember(key: Key | None, addresses: Addresses, done: Done, out: Tensor) -> None:
    """Unless an argument was copied on the way, which shows in its address: the launches alone would not do then."""
    target, launched = done
    if key is not None and launched is not None and launched.addresses == (*addresses[:-1], out.data_ptr()):
        choice.keep(key, Repeat(target, launched.again, tuple(out.shape), out.dtype, out.device))
