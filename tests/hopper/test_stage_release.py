"""Reads machine code: a consumer frees a stage only when its loads of what TMA wrote there have landed.

ptxas does not make an arrival wait for them. One that overtakes a load spoils a result so seldom that no run on a GPU
can be trusted to show it.
"""

import re

import pytest
import torch

pytest.importorskip("cuda.bindings")
pytest.importorskip("triton")

from mixmul.hopper import configs, gemm, traits
from mixmul.triton.machine import cuobjdump
from mixmul.tuning.problem import Problem

NO_SCOREBOARD = 7


def instructions(cubin):
    """Each one's address and text, the scoreboard that its result clears, and the mask of those that it waits for."""
    text = cuobjdump(cubin, "-sass")
    found = re.findall(r"/\*([0-9a-f]{4,5})\*/\s+(?:@\S+ )?(.*?);\s*/\* 0x\w{16} \*/\s*/\* 0x(\w{16})", text)
    return [(int(at, 16), code, int(high, 16) >> 46 & 7, int(high, 16) >> 52 & 63) for at, code, high in found]


def main_loops(code):
    """The loops that multiply and free a stage, and hold no other such loop."""
    backward = [(int(text.split()[-1], 16), at) for at, text, *_ in code if text.startswith("BRA")]
    bodies = [[each for each in code if first <= each[0] <= last] for first, last in backward]
    bodies = [body for body in bodies if not any("EXIT" in each[1] for each in body)]  # A wait's retry lies far away.
    loops = [body for body in bodies if all(any(word in each[1] for each in body) for word in ("MMA", "SYNCS.ARRIVE"))]
    return [loop for loop in loops if not any(set(other) < set(loop) for other in loops)]


def in_flight_at_last_arrival(loop):
    """Loads from shared memory land in order, so a wait for one is a wait for those before it."""
    loads, found = [], None
    for _, text, scoreboard, waits in loop:
        landed = [i for i, (_, board) in enumerate(loads) if board != NO_SCOREBOARD and waits >> board & 1]
        loads = loads[max(landed, default=-1) + 1 :] + [(text, scoreboard)] * text.startswith("LDS")
        if text.startswith("SYNCS.ARRIVE"):
            found = [load for load, _ in loads]
    return found


# In these kernels every such load before the last release reads a stage that has been freed by then.
@pytest.mark.parametrize(
    ("op", "weights", "inputs", "config"),
    [
        ("gemm", "int4_1x128", "fp8_row", traits.Config(8, 64, 1, 0)),
        ("gemm", "int4_1x128_bf16", "fp8_row", traits.Config(64, 64, 1, 0, split_k=2, store_buffers=1)),
        ("gemm", "int4_1x64", None, traits.Config(8, 64, 1, 0)),
        ("down", "nvfp4", None, traits.Config(64, 256, 2, 0, store_buffers=1)),
        ("gemm", "fp8_128x128", "fp8_1x128", traits.Config(64, 64, 1, 0, store_buffers=1, swap_ab=False)),
    ],
)
def test_no_load_is_in_flight_when_its_stage_is_freed(op, weights, inputs, config):
    problem = Problem(op, weights, inputs, "hopper8" if inputs else "hopper16", 64, 2048, 4096, 1 + (op == "down"))
    config = configs.fill(traits.traits_of(problem), config)
    kernel = gemm.kernel(problem, config, None if inputs else torch.bfloat16, torch.bfloat16)
    loops = main_loops(instructions(kernel.binary().cubin))
    assert loops
    assert [in_flight_at_last_arrival(loop) for loop in loops] == [[]] * len(loops)
