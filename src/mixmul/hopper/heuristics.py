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
    # for the next kernel's, or if it shares an SM in a layer.
    launch: float = 3070
    unhidden_start: float = 25
    crowded_start: float = 518
    shared_sm_start: float = 182
    tight_start: float = 350  # for clusters of more than two CTAs that nearly fill the GPU
    # Memory
    dram: float = 6780
    l2: float = 23900
    overlap: float = 1.55  # the power of `_longest` over a whole GEMM
    lockstep: float = 0.135  # CTAs that start together share their reads of L2, so idle SMs relieve it only in part.
    sm_dram: float = 431
    sm_l2: float = 149
    dram_latency: float = 112
    latency: float = 749  # of a load from L2: the pipeline must hold that much
    reread: float = 0.894  # what each further narrow chunk of tokens adds to the weights' time
    wide_reread: float = 0.0408  # what all further wide ones add
    idle_sm: float = 0.125  # CTAs that take several narrow tiles, and leave SMs idle, land unevenly.
    # A K block of one warpgroup that has the SM to itself: fixed, for each column, and for each panel to dequantise.
    k_block: float = 67.6
    lone_column: float = 1.04
    lone_unswapped: float = 6.89
    lone_dequantizing: float = 85.3
    # What each panel adds to a K block when all warpgroups are busy.
    column: float = 1.09
    scaled_column: float = 0.356
    unswapped_column: float = 1.28
    overlapped_column: float = 1.17  # the same, with two K blocks in flight or with three warpgroups
    shared_panel: float = 31.2
    dequantizing: float = 76.1
    # What a sliver adds to a K block, and multicast to one of several panels.
    sliver: float = 8.28
    multicast: float = 51.4
    # The end of a tile.
    tile: float = 633
    stored_value: float = 2.01
    unused_value: float = 28  # of a tile that is wider than its tokens
    last_value: float = 22.8  # Nothing hides the last tile's stores.
    split: float = 315
    split_value: float = 12.3
    unswapped_split: float = 723
    extra_round: float = 0.158  # that a varying number of tiles needs
    # The final sum after down: its bytes a nanosecond as a launch and when fused, and what fusing adds to the start.
    final_sum: float = 1140
    fused_sum: float = 1270
    fused_start: float = 7100
    # The decode kernel: its start, a K block of a panel to dequantise, and what a repeated expert costs again in down.
    decode_start: float = 817
    decode_dequantizing: float = 1.27
    decode_repeat: float = 1.47


RATES = Rates()
# Past so many multiply-adds a GEMM's own power sets the clock, and multicast, which saves reads of L2, takes this share
# of the time. A tuner's rivals share one clock, so no dump shows it.
SUSTAINED, COOLER = 6e11, 0.95


@lru_cache(1024)
def _spread(rows: float, tokens: int, grain: int) -> tuple[float, float, float]:
    """For a group whose row count is Poisson with this mean: whether it is used, its chunks, and their columns."""
    reach, used, chunks, columns = 4 * math.sqrt(rows) + 4, 0.0, 0.0, 0.0
    for n in range(max(int(rows - reach), 1), int(rows + reach)):
        chance, pieces = math.exp(n * math.log(rows) - rows - math.lgamma(n + 1)), -(-n // tokens)
        used, chunks = used + chance, chunks + chance * pieces
        columns += chance * (-(-n // grain) * grain + (pieces - 1) * grain / 4)
    return used, chunks, columns / chunks


def _longest(*times: float, power: float = 4) -> float:
    """The maximum, rounded off: things that take about as long do not overlap perfectly."""
    return sum(time**power for time in times) ** (1 / power)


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
    apart, together = (device.sms // 17 * (18 * each // cluster) + 1 for each in (1, 1 + half))
    if cluster > 2:
        slots = min(slots, together)
    rounds = float(math.ceil(tiles / slots))
    if traits.grouped and problem.m > 8:  # The number of tiles varies with the routing, and they differ in length.
        rounds = (rounds + _longest(1, tiles / slots + r.extra_round)) / 2
    ctas = tiles / math.ceil(tiles / slots) * cluster
    crowding = 1 + (ctas > device.sms or (cluster > 2 and ctas > apart * cluster))
    tight = cluster > 2 and ctas > 0.8 * device.sms  # Two launches of such clusters do not fit side by side.

    # A K block: bound by one warpgroup's chain of waits, by all of them together, or by the loads.
    dequantizing = traits.dequantizes * size * (1.5 if traits.by_group else 1)
    chain = r.k_block + c.mma_tiles * (
        r.lone_unswapped * c.mma_n / 128
        if not c.swap_ab
        else r.lone_column * size * width + r.lone_dequantizing * dequantizing
    )
    column = r.column * size + r.scaled_column * traits.block_scales
    if c.swap_ab:
        panel = width * column + (r.dequantizing * dequantizing if dequantizing else r.shared_panel)
    else:  # A tile with few tokens takes as long, since its loads set the pace.
        panel = c.tile_m * (r.overlapped_column if c.tile_n <= 128 else r.unswapped_column)
    token_bytes = 128 * size * (c.tile_m if tma_tokens(traits, c) else width)
    fetching = crowding * (panels * traits.panel_bytes + token_bytes) / r.sm_l2
    k_block = _longest(chain, crowding * panels * panel, r.latency / (c.stages - 1), fetching)
    k_block += r.multicast * (c.multicast - 1) * (c.panels > 1) + r.sliver * (c.sliver > 0)

    values = c.mma_tiles * (c.mma_n * max(c.warpgroups, 2) / 4 if not c.swap_ab else min(c.share, width) / 2)
    ending = r.tile + (r.stored_value * values + r.unused_value * max(c.share - width, 0)) * (1 + traits.gated)
    if c.split_k > 1:
        ending += (
            r.split + r.split_value * c.mma_tiles * c.tile_m / 2 if c.swap_ab else r.unswapped_split * (panels + 1)
        )
    work = rounds * (-(-k_blocks // c.split_k) * k_block + ending)
    work *= COOLER if c.multicast > 1 and problem.groups * problem.m * problem.n * problem.k > SUSTAINED else 1

    weights = problem.groups * used * problem.n / 64 * k_blocks * traits.panel_bytes
    if c.tile_m <= 32 and not traits.grouped:
        weights *= 1 + r.reread * (chunks - 1) + r.idle_sm * (rounds > 1) * (1 - ctas / device.sms)
    elif not traits.grouped:
        weights *= 1 + r.wide_reread * (min(chunks, 2) - 1)
    in_flight = c.stages * panels * traits.panel_bytes
    dram = weights * _longest(1 / dram_rate, 1 / (ctas * r.sm_dram), r.dram_latency / (ctas * in_flight))
    l2 = tiles * k_blocks * (panels * traits.panel_bytes + c.multicast * token_bytes) / r.l2
    if not traits.grouped and c.tile_m > 32:
        l2 *= max(slots / tiles, 1) ** r.lockstep

    start = r.launch + r.unhidden_start * (not half) + r.tight_start * tight
    start += r.crowded_start * (half and ctas > device.sms) + r.shared_sm_start * (half and traits.grouped)
    start += r.last_value * min(c.share, width) * panels / 4
    rows = 2 * problem.m * problem.n if problem.op == "down" else 0  # bytes, which a fused sum keeps out of memory
    if c.fused_sum:
        return start + r.fused_start + _longest(work + rows / r.fused_sum, l2, dram + ending, power=r.overlap)
    return start + _longest(work, l2, dram + rows / dram_rate + ending, power=r.overlap) + rows / r.final_sum
