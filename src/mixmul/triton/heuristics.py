"""The configs of a GEMM on each card, and a heuristic that orders them."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from mixmul.formats import FORMATS
from mixmul.triton import releases
from mixmul.triton.cards import Card, card_named
from mixmul.triton.gluon.tiles import offered
from mixmul.triton.traits import KernelTraits, input_coding, is_by_warp, one_scale, traits_for
from mixmul.triton.weights.layouts import LAYOUTS
from mixmul.triton.weights.packings import packing_of
from mixmul.tuning.problem import HANDICAP, Device, Problem

_DENSE = "gemm", "bmm"


class Config(NamedTuple):
    tile_m: int
    subtile_n: int
    subtiles: int
    swap_ab: bool  # the weights are the instruction's first operand
    warps: int
    stages: int
    split_k: int = 1
    group_m: int = 8  # rows of tiles that are visited together
    mfma_size: int = 0  # AMD: the MFMA's rows, 16 or 32
    waves_per_eu: int = 0  # waves that must fit on a SIMD together, which caps registers; 0 leaves it to the compiler
    stacked: bool = False  # `kernels.stacked` runs the tile, as an upper and a lower half
    persistent: bool = False  # and each of its programs goes through many tiles in one loop
    store_by_descriptor: bool = False  # the result of `gemm` and `bmm`, if its rows allow it
    cluster: int = 0  # if set, the kernel in `gluon` runs the tile, in clusters of so many workgroups along N
    warps_m: int = 1  # and its waves form a grid with so many rows

    @property
    def invariant(self) -> bool:
        """Whether it sums as the other invariant configs do: all of K in order, in instructions of the same depth."""
        return self.split_k == 1 and self.mfma_size != 32 and self.tile_m >= 16


def configs(problem: Problem, device: Device) -> list[Config]:
    """The legal configs, the cheapest first."""
    card = card_named(device.target)
    traits = traits_for(card, problem)
    tiles = _amd_tiles(card, traits) if card.amd else _nvidia_tiles(card, traits, problem)
    tiles = [tile for tile in tiles if not _spills(tile, card, traits, problem)]
    block_fp8 = traits.method == "direct" and traits.x_stage == traits.w_stage == "k_block"
    if card.target == "sm_90" and block_fp8 and problem.op in _DENSE and problem.m > 128:
        tiles += [Config(128, 128, 1, False, 4, 3, group_m=32, stacked=True, persistent=one) for one in (False, True)]
    if problem.gated:
        tiles = [tile for tile in tiles if tile.subtiles == 2]
        pairing = LAYOUTS[problem.layout].pairing if traits.packed else "halves"
        if traits.w_stage == "k_block" and not one_scale(traits, pairing, problem.n // 2, 128):
            # A large tile has no registers for a scale to each column. A narrower one may not need them.
            tiles = [tile._replace(subtile_n=64) if tile.tile_m >= 64 and not tile.swap_ab else tile for tile in tiles]
    tiles = list(dict.fromkeys(fitted for tile in tiles if (fitted := _fitted(tile, card, traits))))
    legal = [tile._replace(split_k=splits) for tile in tiles for splits in _splits(problem, tile, device)]
    legal += [Config(swap_ab=False, mfma_size=16, **fields) for fields in offered(problem, card, traits)]
    legal = [config for config in legal if config.invariant or not problem.batch_invariant]
    legal.sort(key=lambda config: _cost(problem, config, device, traits) * (1 if config.invariant else HANDICAP))
    # No card has run the Gluon kernel. It is left to the tuner, which checks a config before it times it.
    default = next(config for config in legal if not config.cluster)
    legal.sort(key=lambda config: config != default)
    if problem.op in _DENSE and card.target != "sm_90":
        legal = [_stored_by_descriptor(config, card) for config in legal]
    if problem.op in _DENSE and card.target == "sm_90":  # Here that is about as fast, so only a table chooses it.
        large = [tile for tile in legal if tile.tile_m == 128 and tile.split_k == 1]
        legal += [tile._replace(store_by_descriptor=True) for tile in large if not tile.persistent]  # that would spill
    return legal


def _stored_by_descriptor(config: Config, card: Card) -> Config:
    suits = config.tile_m >= 64 and config.split_k == 1 and card.target in releases.DESCRIPTORS
    return config._replace(store_by_descriptor=suits)


def for_tokens(config: Config, problem: Problem, card: Card, dtype: torch.dtype) -> Config:
    """The config as it runs. float16 tokens meet MX weights in two parts, and both must fit in registers."""
    spec = FORMATS[problem.weight_format]
    if dtype != torch.float16 or problem.input_format or not (spec.e8m0 and packing_of(spec).folded):
        return config
    rows = 32 if card.target in ("sm_80", "sm_86", "sm_89", "gfx942") else 64
    # Triton 3.6 crashes while it pipelines two of Blackwell's instructions that share such tokens.
    stages = 1 if card.target == "sm_100" and config.subtiles == 2 else config.stages
    config = config._replace(tile_m=16, waves_per_eu=0) if config.tile_m == 8 else config
    return config._replace(tile_m=min(config.tile_m, rows // config.subtiles), stages=stages)


def by_descriptor(problem: Problem, config: Config, card: Card) -> bool:
    """Whether operands are loaded by tensor descriptor, where they allow it. That gains only with many rows."""
    x = input_coding(card, problem.weight_format, problem.input_format, problem.layout)
    if x and x.form == "wide" and x.block and not x.folded:
        return False  # dequantised weights and the tokens' scales already take every register
    return config.tile_m >= 64 and card.target in releases.DESCRIPTORS


def crowded(config: Config, traits: KernelTraits) -> bool:
    """Whether two sums of 64 registers a thread leave room for only one partial sum, and ptxas does not see it."""
    scaled = traits.method == "direct" and traits.promote
    scaled &= "k_block" in (traits.x_stage, traits.w_stage) or traits.w_rows == 0
    return scaled and config.subtiles == 2 and config.tile_m * config.subtile_n >= 64 * 32 * config.warps


def _spills(tile: Config, card: Card, traits: KernelTraits, problem: Problem) -> bool:
    """Whether Triton finds too few registers for the main loop of a tile that suits other formats."""
    shape, hopper = tile[:3], card.target == "sm_90"
    if card.amd:
        byte_scales = problem.weight_format == "fp8_128x128_e8m0" or problem.input_format == "fp8_1x128_e8m0"
        tight = traits.w_element == "e4m3" if card.only_scaled else traits.w_block == 128 and card.target != "gfx950"
        return shape == (128, 128, 2) and byte_scales and tight
    plain = traits.method == "dequantized" and not traits.packed  # an address for each row
    tight = card.target.startswith("sm_8") or traits.x_stage == "k_block"
    if plain and (shape == (32, 128, 2) or (shape == (64, 128, 2) and tight)):
        return True
    # With the weights first, a thread holds the scales of many tokens, for this K block and the next.
    tight = shape == (128, 128, 1) if hopper else shape == (32, 128, 2) and tile.warps == 4
    return tile.swap_ab and traits.x_stage == "k_block" and tight


def _nvidia_tiles(card: Card, traits: KernelTraits, problem: Problem) -> list[Config]:
    """Large tiles are listed only where they keep their sums in registers."""
    hopper = card.target == "sm_90"
    tiles = [Config(16, 64, 1, True, 4, 6), Config(16, 64, 2, True, 4, 4), Config(16, 128, 1, True, 4, 4)]
    tiles += [Config(16, 128, 2, True, 4, 3), Config(32, 128, 1, True, 4, 4), Config(32, 128, 2, True, 4, 3)]
    if traits.method == "direct":
        tiles += [Config(64, 128, 1, False, 4, 3, waves_per_eu=3 * hopper), Config(128, 128, 1, False, 8, 4)]
        if hopper:
            return [*tiles, Config(64, 128, 2, False, 4, 2), Config(128, 128, 2, False, 8, 4)]
        roomy = card.tensor_memory and traits.w_element != "int8" and not traits.promote  # sums stay in tensor memory
        return [*tiles, Config(128 if roomy else 64, 128, 2, False, 8, 4)]
    tiles += [Config(64, 128, 1, True, 8, 3)]
    if traits.words and traits.run and is_by_warp(card, 8):  # Dequantising bounds these, so many warps share an SM.
        # The tokens' scales take registers. So does an epilogue that rounds to four bits, with Triton 3.8.
        rounds = problem.gated and not hopper and problem.input_format and FORMATS[problem.input_format].bits == 4
        waves = 5 if traits.x_stage == "k_block" or rounds else 6
        tiles += [Config(8, 128 // subtiles, subtiles, True, 4, 4, waves_per_eu=waves) for subtiles in (1, 2)]
    if card.target.startswith("sm_8") and traits.promote:
        tiles += [Config(32, 128, 2, True, 8, 3)]
    if hopper or not traits.promote:
        tiles += [Config(64, 128, 2, True, 8, 3), Config(128, 128, 1, True, 8, 3, waves_per_eu=2)]
    if (hopper or (traits.method == "scaled" and card.tensor_memory)) and not traits.promote:
        tiles += [Config(128, 128, 2, True, 8, 3)]
    return [tile for tile in tiles if tile.subtile_n == 128 or not (traits.method == "scaled" and card.tensor_memory)]


def _amd_tiles(card: Card, traits: KernelTraits) -> list[Config]:
    if card.only_scaled and traits.method != "scaled" and not releases.UNSCALED_WMMA:  # the vector units' tiles
        return [Config(16, 32, subtiles, False, min(traits.w_bytes // 16, 4), 2) for subtiles in (1, 2)]
    if traits.w_bytes <= 32:  # a row's K block is one or two lanes' loads
        return [Config(m, 128, subtiles, False, 2, 2, mfma_size=16) for m in (16, 32) for subtiles in (1, 2)]
    # With 16 or 32 rows, each wave has columns of its own, so that weights can go straight to its registers.
    shapes = [(16, 64, 1, 4), (16, 64, 2, 4), (16, 128, 2, 4), (32, 128, 1, 4), (32, 128, 2, 4), (64, 128, 1, 4)]
    shapes += [(64, 128, 2, 8), (128, 128, 1, 8)] + [(128, 128, 2, 8)] * (traits.method != "dequantized")
    tiles = [Config(m, n, subtiles, False, warps, 2, mfma_size=16) for m, n, subtiles, warps in shapes]
    if card.wave == 64:
        tiles += [tile._replace(mfma_size=32) for tile in tiles if tile.tile_m == 128 and tile.subtiles == 1]
        tiles += [tile._replace(waves_per_eu=4) for tile in tiles if tile.subtile_n == 64 and tile.subtiles == 1]
    # Where stages go straight to LDS, larger tiles have registers for a third too, but for the largest.
    most = 128 if card.target in releases.LOADS_TO_LDS else 32
    deeper = [tile for tile in tiles if 32 <= tile.tile_m <= most and tile[:3] != (128, 128, 2)]
    return tiles + [tile._replace(stages=3) for tile in deeper]


def _fitted(tile: Config, card: Card, traits: KernelTraits) -> Config | None:
    """The tile with as many of its stages as shared memory holds."""
    in_registers = card.amd and card.target not in releases.LOADS_TO_LDS
    room = (card.shared - 2048) // _stage_bytes(tile, traits) + in_registers
    return tile._replace(stages=min(tile.stages, room)) if room >= 2 else None


def _splits(problem: Problem, tile: Config, device: Device) -> list[int]:
    """Splits are whole blocks of 128, so none shares a scale with another. They are for grids that leave room."""
    if problem.op in ("gate_up", "down") or tile.stacked or _tiles(problem, tile) >= 2 * device.sms:
        return [1]
    return [splits for splits in (1, 2, 3, 4, 8) if splits <= -(-problem.k // 128)]


def _stage_bytes(config: Config, traits: KernelTraits) -> int:
    token = traits.tile_k * {"float": 16, "e2m1": 4}.get(traits.x_element, 8) // 8
    return config.tile_m * token + config.subtiles * config.subtile_n * traits.w_bytes


def _tiles(problem: Problem, config: Config) -> float:
    """The tiles that have rows, if rows go to groups at random."""
    across = -(-problem.n // (config.subtiles * config.subtile_n))
    if problem.op in _DENSE:
        return problem.groups * -(-problem.m // config.tile_m) * across
    each = problem.m / problem.groups
    if each > 4 * config.tile_m:
        return across * problem.groups * (each / config.tile_m + 0.5)
    # A group's rows are about normal, with their mean as variance. It has one more tile for each height they pass.
    more = sum(math.erfc((full * config.tile_m + 0.5 - each) / math.sqrt(2 * each)) / 2 for full in range(1, 8))
    return across * (_active(problem) + problem.groups * more)


def _active(problem: Problem) -> float:
    if problem.op in _DENSE:
        return problem.groups
    return problem.groups * (1 - (1 - 1 / problem.groups) ** problem.m)


def _cost(problem: Problem, config: Config, device: Device, traits: KernelTraits) -> float:
    """Microseconds, enough to rank tiles until `mixmul tune` has run. The rates are an H200's, scaled to the card's."""
    card, columns = card_named(device.target), config.subtiles * config.subtile_n
    k_blocks, tiles = -(-problem.k // traits.tile_k) / config.split_k, _tiles(problem, config) * config.split_k
    weights, area = columns * max(traits.tile_k, traits.w_bytes), config.tile_m * columns
    h200 = card_named("sm_90")
    memory = 4e6 * card.bandwidth / h200.bandwidth  # bytes a microsecond
    macs = weights * config.tile_m * (h200.matrix_rate / h200.sms) / (card.matrix_rate / card.sms)
    macs /= 2 if traits.x_element == "e2m1" else 1
    # A K block's share of a busy SM, and its time alone there, when latency is not hidden.
    if traits.method == "dequantized":
        busy = weights / 50e3 + macs / 2.6e6 + 0.04
        alone = max(busy * 8 / config.warps, 0.4)
    else:
        busy = max(_stage_bytes(config, traits) / 80e3, macs / 3.7e6) + 0.02
        alone = max(busy, 0.4 + weights / 100e3)
        busy *= 1.15 if config.stages == 2 and not card.amd else 1  # one K block in flight does not cover the latency
        busy *= (1.0 if config.persistent else 0.9) if config.stacked else 1
    together = max(min(card.shared // (config.stages * _stage_bytes(config, traits)), 32768 // area, 4), 1)
    rounds = -(-tiles // device.sms)
    # A tile's start and its stores. Where tiles share an SM or a loop, the next tile hides part of them.
    exposed = (0.5 if config.persistent else 0.65) if config.stacked else 1
    work = rounds * k_blocks * busy + (1 + (rounds - 1) * exposed) * area / 8e3
    latency = -(-tiles // (device.sms * together)) * (k_blocks * alone + 2.0)
    stream = _active(problem) * problem.n * k_blocks * config.split_k * traits.w_bytes / memory
    cost = max(work, latency, stream) + 0.1 * (work + latency)
    if config.split_k > 1:
        cost += 3.0 + tiles * area * 8 / memory
    hidden = input_coding(card, problem.weight_format, problem.input_format, problem.layout)
    if problem.op == "gate_up" and hidden is not None and hidden.block and not hidden.fits(config.subtile_n):
        cost += 2.0 + problem.m * problem.n * 2.5 / (0.75 * memory)  # it is quantised by a kernel of its own
    return cost
