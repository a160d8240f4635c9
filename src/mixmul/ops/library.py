"""The custom ops that stand for mixmul's in a compiled graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("mixmul", "FRAGMENT")
Function = Callable[..., Any]


def custom_op(name: str, schema: str, fake: Function) -> Callable[[Function], Function]:
    """Makes a function the op mixmul::NAME. It must change no argument, and be called with autograd cut off.

    `torch.library.custom_op` would check that on every call, which keeps the host as busy as the launch does.
    """

    def register(function: Function) -> Function:
        _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"mixmul::{name}", fake, lib=_LIBRARY)
        return getattr(torch.ops.mixmul, name).default

    return register
