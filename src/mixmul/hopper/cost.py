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
    """Nanoseconds, and bytes a nanosecond. Only the order of the estimates matters, so these are not the card's own."""

    # The start, and what adds to it if the block cannot start beside the kernel before, if its own blocks leave no room
    # for the next kernel's, if a second group of loaders has only a few steps, or if it shares a processor in a layer.
    launch: float = 3110
    unhidden_start: float = 293
    crowded_start: float = 603
    short_loaders: float = 126
    resident_start: float = 520
    cluster_block: float = 172  # for each block of a cluster past the first
    tight_start: float = 3320  # for clusters of more than two blocks that nearly fill the GPU
    # Memory
    dram: float = 4840
    l2: float = 10400
    processor_dram: float = 53.9
    processor_l2: float = 69.8
    dram_latency: float = 641
    latency: float = 1690  # of a load from L2: the ring must hold that much
    reread: float = 2.42  # what each further narrow chunk of tokens adds to the weights' time
    wide_reread: float = 1.03  # what all further wide ones add
    idle_processor: float = 1.2  # Blocks that take several narrow tiles, and leave processors idle, land unevenly.
    piling: float = 0.382  # So do the next kernel's, if they have room to go two to an idle processor.
    # A step of one warpgroup that has the processor to itself: fixed, for each column, and for each panel to widen.
    step: float = 246
    lone_column: float = 1.71
    lone_many_rows: float = 41.8
    lone_widening: float = 158
    # What each panel adds to a step when all warpgroups are busy.
    column: float = 2.47
    scaled_column: float = 0.235
    many_rows_column: float = 1.89
    ahead_column: float = 1.15  # the same, with two steps in flight
    shared_panel: float = 7.19
    widening: float = 40.5
    multicast_step: float = 95.9  # in a small tile
    large_multicast_step: float = 9.61
    # The end of a tile.
    tile: float = 65.7
    stored_value: float = 14.5
    split: float = 412
    split_value: float = 23.7
    extra_round: float = 0.659  # that a varying number of tiles needs
    # A layer that goes by token: a step of a panel to widen, and what a repeated expert costs again in down.
    by_token_widening: float = 1.07
    by_token_repeat: float = 0.667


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


def _by_token(problem: Problem, family: Family, dram: float, r: Rates) -> float:
    """Each pair reads its expert, even one that another pair reads too. It saves launches, so it is given no start."""
    repeated = problem.m - problem.groups * (1 - (1 - 1 / problem.groups) ** problem.m)
    panels = (problem.m + r.by_token_repeat * repeated) * problem.n / 64
    steps, padded = -(-problem.k // 128), -(-problem.k // 1024) * 8  # An MMA takes eight steps.
    return panels * max(steps * family.panel_bytes / dram, padded * r.by_token_widening * family.four_bits)


def nanoseconds(problem: Problem, family: Family, config: Config, device: Device, r: Rates = RATES) -> float:
    dram_rate = r.dram / (1 if "H200" in device.name else 1.43)
    if config.by_token:
        return _by_token(problem, family, dram_rate, r)
    c, cluster, size = config, config.split * config.multicast, 1 if family.input else 2
    used, chunks, width = 1.0, float(-(-problem.m // (c.tokens * c.multicast))), float(c.tokens)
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

    # A step: bound by one warpgroup's chain of waits, by all of them together, or by the loads.
    widening = family.four_bits * size * (1.5 if family.weight == "INT4" or family.plain else 1)
    chain = r.step + c.blocks * (
        r.lone_many_rows * c.width / 128 if c.many_rows else r.lone_column * size * width + r.lone_widening * widening
    )
    column = r.column * size + r.scaled_column * family.step_scales
    panel = (
        width * (r.ahead_column if c.panels <= 2 else r.many_rows_column)
        if c.many_rows
        else width * column + (r.widening * widening if widening else r.shared_panel)
    )
    token_bytes = 128 * size * (c.tokens if token_boxes(family, c) else width)
    fetching = crowding * (c.panels * family.panel_bytes + token_bytes) / r.processor_l2
    step = _longest(chain, crowding * c.panels * panel, r.latency / (c.stages - 1), fetching)
    step += (c.multicast - 1) * (r.multicast_step if c.panels <= 2 else r.large_multicast_step)

    values = c.blocks * (c.width / 2 if c.many_rows else min(share(c), width) / 2)
    ending = r.tile + r.stored_value * values * (1 + family.gated)
    ending += (c.split > 1) * (r.split + r.split_value * c.blocks * c.tokens / 2)
    work = rounds * (-(-steps // c.split) * step + ending)

    weights = problem.groups * used * problem.n / 64 * steps * family.panel_bytes
    if c.tokens <= 32 and not family.grouped:
        weights *= 1 + r.reread * (chunks - 1) + r.idle_processor * (rounds > 1) * (1 - blocks / device.processors)
    elif not family.grouped:
        weights *= 1 + r.wide_reread * (min(chunks, 2) - 1)
    in_flight = c.stages * c.panels * family.panel_bytes
    dram = weights * _longest(1 / dram_rate, 1 / (blocks * r.processor_dram), r.dram_latency / (blocks * in_flight))
    dram *= 1 + r.piling * (half and cluster == 1 and c.panels == 2 and 0.5 < blocks / device.processors < 0.9)
    l2 = tiles * steps * (c.panels * family.panel_bytes + c.multicast * token_bytes) / r.l2

    start = r.launch + r.unhidden_start * (not half) + r.tight_start * tight + r.cluster_block * (cluster - 1)
    start += r.crowded_start * (half and blocks > device.processors) + r.resident_start * (half and family.grouped)
    start += r.short_loaders * (c.loaders > 1 and steps <= 8 * c.split)
    return start + _longest(work, l2, dram + ending)
