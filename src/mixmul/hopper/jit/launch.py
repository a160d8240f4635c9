"""Launches that are planned once for tensors of some types and strides, then only given each call's addresses."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch

from mixmul.hopper.jit import kernel as driver
from mixmul.hopper.jit.arguments import flattened
from mixmul.tuning.backend import Addresses

SCRATCH = -1  # the index of a plan's scratch, whose address follows those of the call's tensors


@dataclass(frozen=True)
class Address:
    """So many bytes into the call's tensor of this index."""

    index: int
    offset: int = 0

    def __add__(self, more: int) -> Address:
        return Address(self.index, self.offset + more)


class TensorMap(NamedTuple):
    """A TMA descriptor that waits for its address. The fields are the arguments of `kernel.tensor_map`."""

    address: Address
    itemsize: int
    shape: tuple[int, int, int]
    strides: tuple[int, int]
    box: tuple[int, int]


class Launch:
    """A kernel's launch, complete but for addresses. `arguments` are the members of its `Args`.

    It may take less `shared` memory than its kernel allows.
    """

    def __init__(self, kernel: driver.Kernel, ctas: int, shared: int = 0, /, **arguments: Any) -> None:
        self.kernel, self.ctas, self._shared = kernel, ctas, shared or kernel.shared
        self._words = array("Q", bytes(kernel.args.size + 8))  # the last is for `Kernel.ready`
        self._pointers, self._maps = [], []
        for path, value in flattened(arguments):
            word = kernel.args.fields[path].offset // 8
            if isinstance(value, Address):
                self._pointers.append((word, value.index, value.offset))
            elif isinstance(value, TensorMap):
                self._maps.append((slice(word, word + 16), value.address, value[1:]))
            else:
                kernel.args.write(self._words, path, value)

    def ready(self, device: int, addresses: Addresses, stream: int) -> driver.Ready:
        words = self._words[:]
        for word, index, offset in self._pointers:
            words[word] = addresses[index] + offset
        for span, at, rest in self._maps:
            words[span] = driver.tensor_map(addresses[at.index] + at.offset, *rest)
        return self.kernel.ready(device, self.ctas, self._shared, words, stream)


class Plan:
    """The launches of a call, in order, and the bytes of scratch that they need."""

    def __init__(self, device: int, launches: Sequence[Launch], scratch: int = 0) -> None:
        self.device, self.launches, self.scratch = device, launches, scratch

    @cached_property
    def built(self) -> Sequence[Launch]:
        """The launches, once their kernels are compiled."""
        driver.build(launch.kernel for launch in self.launches)
        return self.launches

    def run(self, addresses: Addresses, device: torch.device) -> None:
        if self.scratch:
            scratch = torch.empty(self.scratch, dtype=torch.uint8, device=device)
            addresses += (scratch.data_ptr(),)
        stream = torch._C._cuda_getCurrentRawStream(self.device)
        driver.start(self.device, _filled(self, addresses, stream, driver.bounded))


@lru_cache(4096)
def _filled(plan: Plan, addresses: Addresses, stream: int, bounded: bool) -> list[driver.Ready]:
    """Torch's allocator hands a loop the same few addresses. Nothing writes to the result, so threads can share it."""
    return [launch.ready(plan.device, addresses, stream) for launch in plan.built]
