"""The legal configs of a problem, cheapest first."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import Any

from mixmul.hopper.heuristics import nanoseconds
from mixmul.hopper.traits import SHARED_HALF, SHARED_LIMIT, Config, DecodeConfig, KernelTraits, shared_bytes, traits_of
from mixmul.tuning.problem import HANDICAP, Device, Problem, bucket

MOST_STAGES = 16
MOST_FUSED_K, MOST_FUSED_BYTES = 1024, 26e6  # An H100's L2 holds that much that all its SMs read.
MOST_PAIRS = 64  # for a layer that runs the decode kernel
RING_BYTES = 81920  # of that kernel at most, so that a CTA of down can start beside one of gate_up
# Room that is left beside a CTA of gate_up that takes under half.
OVER_HALF = 125952
Tiles = Iterator[tuple[Config, int]]  # each with the shared memory that it may fill


def configs(problem: Problem, device: Device) -> list[Config | DecodeConfig]:
    traits = traits_of(problem)
    rows = problem.m / min(problem.groups, problem.m) if traits.grouped else problem.m
    legal: list[Config | DecodeConfig]
    most_splits = min(-(-problem.k // traits.k_block), device.sms)
    legal = [c for c in _space(traits) if c.split_k <= most_splits and _suits(c, rows, traits)]
    if problem.op == "down":
        legal = [variant for c in legal if isinstance(c, Config) for variant in _for_down(c, problem, traits)]
    # For the decode kernel, a strip of 8 rows must lie in one scale block.
    if traits.gate_up and problem.m <= MOST_PAIRS and not (traits.straddling and problem.n % 16):
        depth = min(RING_BYTES // (16 * traits.decode_slot_bytes), 4)
        legal.append(DecodeConfig(4, depth))
    legal = [config for config in legal if is_invariant(traits, config) or not problem.batch_invariant]
    return sorted(
        legal, key=lambda c: nanoseconds(problem, traits, c, device) * (1 if is_invariant(traits, c) else HANDICAP)
    )


def is_invariant(traits: KernelTraits, config: Config | DecodeConfig) -> bool:
    """Whether it sums in the one order, K block after K block, that gives a token the same bits in any batch."""
    if isinstance(config, DecodeConfig):  # It cannot follow a float sum that stays in the tensor core.
        return traits.promote or traits.input == "INT8"
    return config.split_k == 1


@lru_cache(4096)
def tiled(problem: Problem, config: Config | DecodeConfig, device: Device) -> Config:
    """`config`, or what runs in its place when the decode kernel cannot serve a call."""
    if isinstance(config, Config):
        return config
    return next(c for c in configs(problem._replace(m=bucket(problem.m)), device) if isinstance(c, Config))


def _for_down(c: Config, problem: Problem, traits: KernelTraits) -> Iterator[Config]:
    """The ways for its rows to reach the final sum."""
    yield (c := c if c.swap_ab else c._replace(store_buffers=0, fragment_order=True))
    # A fused sum reads all of down's input again for each column, so that must stay in L2 too.
    in_l2 = problem.m * (problem.k * traits.token_bytes // traits.k_block + 2 * c.tile_n)
    if c.tile_m >= 64 and c.tile_n == 256 and problem.k <= MOST_FUSED_K and in_l2 <= MOST_FUSED_BYTES:
        yield c._replace(fused_sum=True)


def _suits(config: Config, rows: float, traits: KernelTraits) -> bool:
    """Leaves out tiles that are far too wide or too narrow for the rows of a group."""
    narrowest, widest = (min(rows * 0.7, 64), 5 * rows) if traits.grouped else (min(rows / 4, 128), 1.99 * rows)
    return narrowest <= config.tile_m <= max(widest, 8) and (config.multicast == 1 or rows > config.tile_m)


@lru_cache(None)
def _space(traits: KernelTraits) -> list[Config]:
    tiles = _gate_up_tiles if traits.gate_up else _grouped_tiles if traits.grouped else _dense_tiles
    return [filled for config, room in tiles(traits) if (filled := fill(traits, config, room))]


def fill(traits: KernelTraits, config: Config, room: int = SHARED_LIMIT) -> Config | None:
    """The config with as many stages as fit, if enough do."""
    deeper = (config._replace(stages=stages) for stages in range(MOST_STAGES, 2, -1))
    return next((c for c in deeper if shared_bytes(traits, c) <= room), None)


def _tile(tile_m: int, tile_n: int, warpgroups: int, room: int = SHARED_LIMIT, **options: Any) -> tuple[Config, int]:
    return Config(tile_m, tile_n, warpgroups, 0, store_buffers=1)._replace(**options), room


def _sums_stay(traits: KernelTraits) -> bool:
    """Whether the sums stay in the tensor core, which leaves registers for a wider tile."""
    return not (traits.promote or traits.by_group)


def _gate_up_tiles(traits: KernelTraits) -> Tiles:
    """A tile has the 128 channels that share a scale, so few tokens fill the GPU only by splitting K."""
    n = 128 << traits.gated
    for split in (2, 4) if traits.dequantizes else (2, 3, 4, 6):
        yield _tile(8, n, 2, split_k=split)
    if traits.dequantizes:  # Dequantising is quicker with more warps on an SM.
        for m, split in product((8, 16), (1, 2)):
            yield _tile(m, n, 2, SHARED_HALF, split_k=split, ctas_per_sm=2)
    for m in 32, 64:  # for a rank with few experts
        yield _tile(m, n, 2, split_k=2)
    for m in 8, 16, 32, 48, 64, 96, 128:
        yield _tile(m, n, 2)
    if _sums_stay(traits):
        yield _tile(160, n, 2)
    if traits.gated and traits.square_blocks and traits.requantize and not traits.straddling:
        yield _tile(128, n, 2, swap_ab=False)


def _grouped_tiles(traits: KernelTraits) -> Tiles:
    for split in 1, 2, 4:
        yield _tile(8, 192, 3, OVER_HALF, split_k=split)
    for m, n in ((8, 256), (16, 256)) if traits.dequantizes else ():
        yield _tile(m, n, 2, SHARED_HALF, ctas_per_sm=2)
    yield _tile(8, 128, 2, SHARED_HALF, ctas_per_sm=2)
    if traits.dequantizes:
        yield _tile(8, 384, 3)
    for m in 32, 64:
        yield _tile(m, 192, 3)
    for m in 8, 16, 32, 64, 128:
        yield _tile(m, 256, 2)
    if _sums_stay(traits):
        yield _tile(160, 256, 2)
    if traits.square_blocks:
        for n in 128, 256:
            yield _tile(128, n, 2, swap_ab=False)
    elif traits.dequantizes:
        yield _tile(192 if _sums_stay(traits) else 160, 128, 2)
        if traits.input:
            yield _tile(128, 192, 3)


def _dense_tiles(traits: KernelTraits) -> Tiles:
    """Narrow tiles take half of the shared memory, so that the next launch can start beside them."""
    squares = traits.square_blocks
    for m, warpgroups in product((8, 16), (1, 2)):
        for split in (1, 2, 4) if m == 8 or warpgroups == 1 else (1, 2):
            yield _tile(m, 64 * warpgroups, warpgroups, SHARED_HALF, split_k=split, store_buffers=0)
        if traits.dequantizes and warpgroups == 2:
            yield _tile(m, 192, 3, split_k=5, store_buffers=0)
    yield _tile(8, 64, 1, SHARED_HALF, split_k=8, store_buffers=0)
    for m, split in product((32, 64), (1, 2, 4)):
        yield _tile(m, 64, 1, SHARED_HALF, split_k=split)
    yield _tile(32, 128, 2, SHARED_HALF)
    yield _tile(48, 64, 1, SHARED_HALF)
    for split in () if squares else (1, 2):
        yield _tile(128, 64, 1, split_k=split)
        if split == 1 or traits.dequantizes:
            yield _tile(64, 128, 2, split_k=split)
    yield _tile(128, 128, 2, store_buffers=2, swap_ab=not squares)
    if traits.dequantizes and not traits.plain:
        yield _tile(128, 128, 2, split_k=2)
    for multicast in 1, 2:
        yield _tile(128, 256, 2, multicast=multicast, store_buffers=1 + squares, swap_ab=not squares)
    if squares:
        yield _tile(128, 192, 2, store_buffers=3, swap_ab=False)
        yield _tile(128, 64, 2, swap_ab=False)
        for n in 64, 128:
            yield _tile(128, n, 2, split_k=2, swap_ab=False)
        yield _tile(64, 128, 1, swap_ab=False)
        yield _tile(64, 64, 1, SHARED_HALF, swap_ab=False)
        yield _tile(64, 64, 1, multicast=2, swap_ab=False)
    if squares and not traits.plain:
        for n in 64, 96, 128:
            yield _tile(192, n, 3, store_buffers=n // 64, swap_ab=False)
        for n in 80, 96:
            yield _tile(64, n, 1, swap_ab=False)
            yield _tile(128, n, 2, swap_ab=False)
            yield _tile(128, n + 64, 2, store_buffers=2, swap_ab=False)
        yield _tile(128, 80, 2, split_k=2, swap_ab=False)
    if _sums_stay(traits):  # Dequantising costs the same for any number of tokens, so those tiles are tall too.
        yield _tile(192 if traits.dequantizes and not traits.input else 256, 128, 2)
