"""The cost model: about how long a config takes, from the bytes that it moves and the instructions that it issues.

The rates are fitted to pick the best of the candidates' times on an H200, as `mixmul tune --dump` writes them.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

from mixmul.hopper.variant import SHARED_HALF, Config, Family, share, shared_bytes, token_boxes
from mixmul.plan.problem import Device, Problem


class Rates(NamedTuple):
    """Nanoseconds, and bytes a nanosecond."""

    launch: float = 1100
    unhidden_start: float = 2500  # if the block cannot start beside the kernel before
    cluster_block: float = 50  # for each block of a cluster past the first
    dram: float = 4600
    by_token_dram: float = 4200
    by_token_widening: float = 1.8  # for a step of a panel, to 16 bits
    l2: float = 15000
    latency: float = 910  # of a load: the ring must hold that much
    # A step of one warpgroup that has the processor to itself: fixed, for each column, and for each panel to widen.
    step: float = 140
    lone_column: float = 0.64
    lone_many_rows: float = 160
    lone_widening: float = 81
    # What each panel adds to a step when all warpgroups are busy.
    column: float = 0.48
    promoted_column: float = 0.052
    scaled_column: float = 0.39
    many_rows_column: float = 0.82
    shared_panel: float = 40
    widening: float = 64
    # The end of a tile.
    tile: float = 240
    stored_value: float = 9.1
    split: float = 46
    split_value: float = 15
    # Clusters of more than two blocks land unevenly, and start late when they nearly fill the GPU.
    crowded_cluster: float = 1.7
    tight_start: float = 950
    one_processor: float = 82  # the bytes that one block can draw from memory
    extra_round: float = 0.21  # that a varying number of tiles needs


RATES = Rates()


@lru_cache(1024)
def _spread(rows: float, tokens: int, grain: int) -> tuple[float, float, float]:
    """For a group whose row count is Poisson with this mean: whether it is used, its chunks, and their columns."""
    reach, used, chunks, columns = 4 * math.sqrt(rows) + 4, 0.0, 0.0, 0.0
    for n in range(max(int(rows - reach), 1), int(rows + reach)):
        chance, pieces = math.exp(n * math.log(rows) - rows - math.lgamma(n + 1)), -(-n // tokens)
        used, chunks = used + chance, chunks + chance * pieces
        columns += chance * (-(-n // grain) * grain + (pieces - 1) * grain / 4)
    return used, chunks, columns / chunks


def _longest(*times: float) -> float:
    """The maximum, rounded off: things that take about as long do not overlap perfectly."""
    return sum(time**4 for time in times) ** 0.25


def nanoseconds(problem: Problem, family: Family, config: Config, device: Device, r: Rates = RATES) -> float:
    slowness = 1 if "H200" in device.name else 1.43  # of the memory
    if config.by_token:  # Each pair reads its expert, even one that another pair reads too.
        panels = problem.m * problem.n / 64 * -(-problem.k // 128)
        return panels * max(family.panel_bytes * slowness / r.by_token_dram, r.by_token_widening * (not family.input))
    c, cluster, size = config, config.split * config.multicast, 1 if family.input else 2
    used, chunks, width = 1.0, float(-(-problem.m // (c.tokens * c.multicast)) * c.multicast), float(c.tokens)
    if family.grouped:
        used, chunks, width = _spread(problem.m / problem.groups, c.tokens, 64 if c.many_rows else min(c.tokens, 16))
    tiles, steps = problem.groups * chunks * -(-problem.n // (64 * c.panels)), -(-problem.k // 128)

    # Clusters stay within groups of about 16 processors, so large ones leave some unused.
    half = c.lean and shared_bytes(family, c) <= SHARED_HALF
    slots = device.processors * c.resident // cluster
    if cluster > 2:
        slots = min(slots, device.processors // 17 * (18 * (1 + half) // cluster) + 1)
    rounds = float(math.ceil(tiles / slots))
    if family.grouped and problem.m > 8:  # The number of tiles varies with the routing, and they differ in length.
        rounds = (rounds + _longest(1, tiles / slots + r.extra_round)) / 2
    blocks = tiles / math.ceil(tiles / slots) * cluster
    crowding = float(min(math.ceil(blocks / device.processors), 2))
    tight = cluster > 2 and blocks > 0.8 * device.processors  # Two launches of such clusters do not fit side by side.
    if half and cluster > 2:
        crowding *= r.crowded_cluster

    # A step: bound by one warpgroup's chain of waits, by all of them together, or by the loads.
    widening = family.four_bits * size * (1.5 if family.weight == "INT4" or family.plain else 1)
    chain = r.step + c.blocks * (
        r.lone_many_rows * c.width / 128 if c.many_rows else r.lone_column * size * width + r.lone_widening * widening
    )
    column = r.column * size + r.promoted_column * family.promote + r.scaled_column * family.step_scales
    panel = width * r.many_rows_column if c.many_rows else width * column + (r.widening * widening or r.shared_panel)
    step = _longest(chain, crowding * c.panels * panel, r.latency / (c.stages - 1))

    values = c.blocks * (c.width / 2 if c.many_rows else min(share(c), width) / 2)
    ending = r.tile + r.stored_value * values * (1 + family.gated)
    ending += (c.split > 1) * (r.split + r.split_value * c.blocks * c.tokens / 2)
    work = rounds * (-(-steps // c.split) * step + ending)
    weights = problem.groups * used * problem.n / 64 * steps * family.panel_bytes
    dram = weights * _longest(slowness / r.dram, 1 / (blocks * r.one_processor))
    token_bytes = 128 * size * (c.tokens if token_boxes(family, c) else width)
    l2 = tiles * steps * (c.panels * family.panel_bytes / c.multicast + token_bytes) / r.l2
    start = r.launch + r.unhidden_start * (not half) + r.tight_start * tight + r.cluster_block * (cluster - 1)
    return start + _longest(work, l2, dram + ending)
