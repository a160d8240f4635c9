"""The heuristic: about how long a config takes, from the bytes that it moves and the instructions that it issues.

`mixmul tune --fit benchmarks/hopper_times.json.gz` fits the rates; docs/tuning.md says how well they choose.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

from mixmul.hopper.traits import SHARED_HALF, Config, DecodeConfig, KernelTraits, shared_bytes, tma_tokens
from mixmul.tuning.problem import Device, Problem


class Rates(NamedTuple):
    """Nanoseconds, and bytes a nanosecond. Only the order of the estimates matters, so these are not the card's own."""

    # The start, and what adds to it if the CTA cannot start beside the kernel before, if its own CTAs leave no room
    # for the next kernel's, if a second group of producers has only a few K blocks, or if it shares an SM in a layer.
    launch: float = 2920
    unhidden_start: float = 169
    crowded_start: float = 2550
    short_producers: float = 45.5
    shared_sm_start: float = 964
    cluster_cta: float = 84.8  # for each CTA of a cluster past the first
    tight_start: float = 2970  # for clusters of more than two CTAs that nearly fill the GPU
    # Memory
    dram: float = 4740
    l2: float = 8230
    lockstep: float = 0.952  # CTAs that start together share their reads of L2, so idle SMs relieve it only in part.
    sm_dram: float = 50.8
    sm_l2: float = 53.2
    dram_latency: float = 462
    latency: float = 1990  # of a load from L2: the pipeline must hold that much
    reread: float = 8.12  # what each further narrow chunk of tokens adds to the weights' time
    wide_reread: float = 0.491  # what all further wide ones add
    idle_sm: float = 2.84  # CTAs that take several narrow tiles, and leave SMs idle, land unevenly.
    piling: float = 0.309  # So do the next kernel's, if they have room to go two to an idle SM.
    # A K block of one warpgroup that has the SM to itself: fixed, for each column, and for each panel to dequantise.
    k_block: float = 221
    lone_column: float = 3.87
    lone_unswapped: float = 16.1
    lone_dequantizing: float = 172
    # What each panel adds to a K block when all warpgroups are busy.
    column: float = 2.6
    scaled_column: float = 0.419
    unswapped_column: float = 2.35
    ahead_column: float = 2.03  # the same, with two K blocks in flight
    triple_column: float = 1.72  # with three warpgroups
    shared_panel: float = 12.8
    dequantizing: float = 26.2
    # What multicast adds to a K block of one panel, of two, and of more; and to the start of the first.
    lone_multicast_k_block: float = 4.35
    multicast_k_block: float = 289
    large_multicast_k_block: float = 52.4
    lone_multicast_start: float = 119
    # The end of a tile.
    tile: float = 95.7
    stored_value: float = 14.7
    split: float = 2030
    split_value: float = 42.3
    unswapped_split: float = 3340
    extra_round: float = 0.434  # that a varying number of tiles needs
    # The final sum after down: its bytes a nanosecond as a launch and when fused, and what fusing adds to the start.
    final_sum: float = 2790
    fused_sum: float = 7730
    fused_start: float = 12400
    # The decode kernel: its start, a K block of a panel to dequantise, and what a repeated expert costs again in down.
    decode_start: float = 460
    decode_dequantizing: float = 1.33
    decode_repeat: float = 1.84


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


def _decode(problem: Problem, traits: KernelTraits, dram: float, r: Rates) -> float:
    """Each pair reads its expert, even one that another pair reads too. It saves launches, so its start is short."""
    if traits.weight_bits == 4:  # Dequantising bounds it, and takes eight K blocks at a time.
        rate = r.decode_dequantizing * (1 if traits.input else 1.55)
        return problem.m * problem.n / 64 * -(-problem.k // 1024) * 8 * rate
    repeated = problem.m - problem.groups * (1 - (1 - 1 / problem.groups) ** problem.m)
    panels = (problem.m + r.decode_repeat * repeated) * problem.n / 64 * -(-problem.k // traits.k_block)
    return panels * traits.panel_bytes / dram


def nanoseconds(
    problem: Problem, traits: KernelTraits, config: Config | DecodeConfig, device: Device, r: Rates = RATES
) -> float:
    dram_rate = r.dram / (1 if "H200" in device.name else 1.43)
    if isinstance(config, DecodeConfig):
        return r.decode_start + _decode(problem, traits, dram_rate, r)
    c, cluster, size = config, config.split_k * config.multicast, traits.token_bytes // 128
    panels = c.tile_n / 64
    used, chunks, width = 1.0, float(-(-problem.m // (c.tile_m * c.multicast))), float(c.tile_m)
    if traits.grouped:
        used, chunks, width = _spread(problem.m / problem.groups, c.tile_m, 64 if not c.swap_ab else min(c.tile_m, 16))
    tiles, k_blocks = problem.groups * chunks * -(-problem.n // c.tile_n), -(-problem.k // traits.k_block)

    # Clusters stay within groups of about 16 SMs, so large ones leave some unused.
    half = c.half_sm and shared_bytes(traits, c) <= SHARED_HALF
    slots = device.sms * c.ctas_per_sm // cluster
    if cluster > 2:
        slots = min(slots, device.sms // 17 * (18 * (1 + half) // cluster) + 1)
    rounds = float(math.ceil(tiles / slots))
    if traits.grouped and problem.m > 8:  # The number of tiles varies with the routing, and they differ in length.
        rounds = (rounds + _longest(1, tiles / slots + r.extra_round)) / 2
    ctas = tiles / math.ceil(tiles / slots) * cluster
    crowding = float(min(math.ceil(ctas / device.sms), 2))
    tight = cluster > 2 and ctas > 0.8 * device.sms  # Two launches of such clusters do not fit side by side.

    # A K block: bound by one warpgroup's chain of waits, by all of them together, or by the loads.
    dequantizing = traits.dequantizes * size * (1.5 if traits.by_group else 1)
    chain = r.k_block + c.mma_tiles * (
        r.lone_unswapped * c.mma_n / 128
        if not c.swap_ab
        else r.lone_column * size * width + r.lone_dequantizing * dequantizing
    )
    column = r.column * size + r.scaled_column * traits.block_scales
    unswapped = r.triple_column if c.warpgroups == 3 else r.ahead_column if c.tile_n <= 128 else r.unswapped_column
    panel = (
        width * unswapped
        if not c.swap_ab
        else width * column + (r.dequantizing * dequantizing if dequantizing else r.shared_panel)
    )
    token_bytes = 128 * size * (c.tile_m if tma_tokens(traits, c) else width)
    fetching = crowding * (panels * traits.panel_bytes + token_bytes) / r.sm_l2
    k_block = _longest(chain, crowding * panels * panel, r.latency / (c.stages - 1), fetching)
    k_block += (c.multicast - 1) * (r.lone_multicast_k_block, r.multicast_k_block, r.large_multicast_k_block)[
        min(c.panels, 3) - 1
    ]

    values = c.mma_tiles * (c.mma_n * max(c.warpgroups, 2) / 4 if not c.swap_ab else min(c.share, width) / 2)
    ending = r.tile + r.stored_value * values * (1 + traits.gated)
    if c.split_k > 1:
        ending += (
            r.split + r.split_value * c.mma_tiles * c.tile_m / 2 if c.swap_ab else r.unswapped_split * (panels + 1)
        )
    work = rounds * (-(-k_blocks // c.split_k) * k_block + ending)

    weights = problem.groups * used * problem.n / 64 * k_blocks * traits.panel_bytes
    if c.tile_m <= 32 and not traits.grouped:
        weights *= 1 + r.reread * (chunks - 1) + r.idle_sm * (rounds > 1) * (1 - ctas / device.sms)
    elif not traits.grouped:
        weights *= 1 + r.wide_reread * (min(chunks, 2) - 1)
    in_flight = c.stages * panels * traits.panel_bytes
    dram = weights * _longest(1 / dram_rate, 1 / (ctas * r.sm_dram), r.dram_latency / (ctas * in_flight))
    dram *= 1 + r.piling * (half and cluster == 1 and c.panels == 2 and 0.5 < ctas / device.sms < 0.9)
    l2 = tiles * k_blocks * (panels * traits.panel_bytes + c.multicast * token_bytes) / r.l2
    if not traits.grouped and c.tile_m > 32:
        l2 *= max(slots / tiles, 1) ** r.lockstep

    start = r.launch + r.unhidden_start * (not half) + r.tight_start * tight + r.cluster_cta * (cluster - 1)
    start += r.crowded_start * (half and ctas > device.sms) + r.shared_sm_start * (half and traits.grouped)
    start += r.short_producers * (c.producer_groups > 1 and k_blocks <= 8 * c.split_k)
    start += r.lone_multicast_start * (c.multicast > c.panels)
    rows = 2 * problem.m * problem.n if problem.op == "down" else 0  # bytes, which a fused sum keeps out of memory
    if c.fused_sum:
        return start + r.fused_start + _longest(work + rows / r.fused_sum, l2, dram + ending)
    return start + _longest(work, l2, dram + rows / dram_rate + ending) + rows / r.final_sum
