"""Hopper's kernels give exact results in the simulator, and the simulator catches faults that are planted in them.

Compiling sets the pace, so cases share kernels where they can.
"""

import shutil

import pytest
import torch

pytest.importorskip("cuda.bindings")

from simulator import KernelFault, simulated
from support import BF16, F32, Rig
from test_block import Exact

import mixmul
from mixmul.hopper.jit.kernel import Kernel
from mixmul.hopper.traits import Config, DecodeConfig
from mixmul.testing import Trial
from mixmul.tuning.choice import forced

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
sweep = pytest.mark.sweep

CPU = torch.device("cpu")
FP8, MXFP4, W4A8 = ("fp8_128x128", "fp8_1x128"), ("mxfp4", "fp8_1x128_e8m0"), ("int4_1x128", "fp8_row")
BF16_ONLY, NVFP4 = ("bfloat16", None), ("nvfp4", None)


class Case:
    """A problem, and the first of its legal configs that has these fields."""

    def __init__(self, op, pair, *sizes, plain=False, top_k=None, **fields):
        self.op, self.pair, self.sizes, self.plain, self.top_k, self.fields = op, pair, sizes, plain, top_k, fields

    def __str__(self):
        fields = (f"{name}={value}" for name, value in self.fields.items())
        return "-".join(map(str, (self.op, *self.pair, *["plain"] * self.plain, *self.sizes, *fields)))

    def failure(self, dtype=BF16, launches=2):
        trial = Rig("hopper", CPU).trial(self.op, self.pair, *self.sizes, top_k=self.top_k)
        if self.plain:
            trial = Trial(trial.problem._replace(layout="plain"), "hopper", CPU)
        legal = (c for c in trial.configs() if c._asdict().items() >= self.fields.items())
        return trial.verify(next(legal), (dtype,), launches)

    def check(self, dtype=BF16, launches=2):
        """Returns the kernels of the last call."""
        with simulated(sms=6) as gpu:
            failure = self.failure(dtype, launches)
        assert not failure, "\n".join([str(failure), *gpu.notes])
        return gpu.programs


# Some CTAs get a second tile, and their K blocks go round the pipeline more than once.
NARROW = {"tile_m": 8, "tile_n": 64, "split_k": 1}
PROMOTING = Case("gemm", FP8, 5, 456, 2208, **NARROW)
SCALED_SUMS = Case("gemm", W4A8, 3, 456, 2208, **NARROW)
BY_WARP = Case("gemm", NVFP4, 5, 456, 2208, **NARROW)
THROUGH = Case("gemm", BF16_ONLY, 5, 456, 2208, **NARROW)
SPLIT = Case("gemm", FP8, 5, 456, 2208, tile_m=8, tile_n=64, split_k=2)
# Three chunks of tokens for pairs of CTAs, so that one gets a tile of no rows.
NO_ROWS = Case("gemm", FP8, 132, 136, 1184, tile_m=64, tile_n=64, multicast=2)
DECODE = Case("gate_up", FP8, 6, 320, 1184, 5, top_k=3, warpgroups=4)
LAYER = Case("gate_up", FP8, 60, 320, 672, 5, top_k=3, tile_m=16)
HEAD_START = Case("gate_up", FP8, 40, 1280, 288, 4, top_k=2, tile_m=16)  # whose down claims its tiles
FUSED_SUM = Case("down", FP8, 150, 800, 160, 4, top_k=3, tile_m=64, fused_sum=True)


@pytest.mark.parametrize(
    ("case", "call"),
    [
        (PROMOTING, "multiply_promoting<W>("),
        (SCALED_SUMS, "multiply_dequantizing_promoting<W>("),
        *(
            pytest.param(*each, marks=sweep)
            for each in [
                (THROUGH, "multiply_through<W>("),
                (BY_WARP, "multiply_dequantizing_by_warp<W>("),
                (Case("gemm", ("int8_row", "int8_row"), 50, 264, 1184, tile_m=32, split_k=1), "multiply_through<W>("),
                (Case("gemm", NVFP4, 77, 456, 1184, tile_m=64, tile_n=128, split_k=1), "multiply_dequantizing<W>("),
                (Case("gemm", MXFP4, 400, 264, 672, tile_m=128, tile_n=256), "multiply_dequantizing_promoting<W>("),
                (Case("gemm", MXFP4, 5, 456, 2208, plain=True, **NARROW), "multiply_by_group<W>("),
                (Case("gemm", ("int4_1x32", None), 20, 456, 1184, tile_m=32, split_k=1), "multiply_by_group<W>("),
                (Case("gemm", FP8, 300, 392, 672, tile_m=128, tile_n=192, split_k=1), "factors[i / 32]"),  # unswapped
            ]
        ),
    ],
    ids=str,
)
def test_main_loop(case, call):
    assert case.check()[-1].listing.comes_from(call)


@sweep
@pytest.mark.parametrize(
    "case",
    [
        SPLIT,
        Case("gemm", MXFP4, 50, 136, 1184, tile_m=32, split_k=4),
        Case("gemm", FP8, 200, 136, 1184, tile_m=128, tile_n=64, split_k=2),
        NO_ROWS,
        Case("gemm", BF16_ONLY, 300, 328, 416, tile_m=128, tile_n=256, multicast=2),
        Case("gemm", FP8, 2404, 136, 160, tile_m=128, tile_n=256, multicast=2),  # a whole band, and a short one
        Case("bmm", FP8, 5, 136, 672, 3, **NARROW),
        Case("bmm", FP8, 132, 72, 288, 2, **NO_ROWS.fields),
    ],
    ids=str,
)
def test_clusters_and_batches(case):
    case.check()


@sweep
@pytest.mark.parametrize(
    "case",
    [
        Case("gemm", FP8, 100, 616, 416, tile_m=64, tile_n=80),
        Case("gemm", FP8, 299, 456, 1184, tile_m=128, tile_n=144),
        Case("gemm", FP8, 190, 456, 416, tile_m=192),
    ],
    ids=str,
)
def test_tiles_that_share_a_panel_or_have_three_warpgroups(case):
    case.check()


@sweep
@pytest.mark.parametrize("format", ["fp8_1x128", "fp8_1x128_e8m0"])
@pytest.mark.parametrize(("k_blocks", "column"), [(1, 128), (2, 128), (5, 128), (5, 0)])
def test_a_bulk_copy_of_scales_stays_within_their_storage(format, k_blocks, column):
    """Columns start on multiples of four, and the last, which may be the only one, ends the storage within a four."""
    rig, m, k = Rig("hopper", CPU), 125, 128 * k_blocks
    scales = 2.0 ** (torch.arange(m)[:, None] % 5 + torch.arange(k_blocks) * (column > 0))
    with simulated(sms=6):
        x = rig.ones((m, k), format, scales)
        padded = torch.empty_strided((m, k_blocks), (1, column), dtype=x.scale.dtype)
        for block in range(k_blocks):
            padded[:, block] = x.scale[:, block]
        w = mixmul.preshuffle(rig.ones((72, k), format.replace("_1x", "_128x")))
        with forced(gemm=Config(128, 64, 2, 4, swap_ab=False)):
            got = mixmul.gemm(mixmul.QTensor(x.data, padded, format), w, out_dtype=F32)
    assert got.equal(128 * scales.sum(1, keepdim=True).expand_as(got))


@sweep
def test_mxfp8_tokens_are_decoded_by_a_launch():
    assert kinds(Case("gemm", ("mxfp4", "mxfp8"), 5, 136, 416, **NARROW).check()) == "quantize dense"


@sweep
def test_a_float32_result_is_stored_from_registers():
    NO_ROWS.check(F32)


@sweep
@pytest.mark.parametrize(
    "case",
    [
        Case("grouped_gemm", FP8, 60, 328, 416, 40, tile_m=8, tile_n=192, split_k=2),
        Case("grouped_gemm", FP8, 400, 328, 416, 4, tile_n=128, swap_ab=False),
        Case("grouped_gemm", FP8, 500, 328, 416, 5, tile_n=256, swap_ab=False),  # with whole tiles and short ones
        Case("grouped_gemm", MXFP4, 150, 328, 416, 4, tile_m=64),
    ],
    ids=str,
)
def test_groups(case):
    case.check()


def kinds(programs):
    return " ".join(program.name.removeprefix("mixmul_").split("_e")[0] for program in programs)


@pytest.mark.parametrize(
    ("case", "launches"),
    [
        (DECODE, "decode_gate_up decode_down"),
        *(
            pytest.param(*each, marks=sweep)
            for each in [
                (Case("gate_up", MXFP4, 3, 320, 1184, 5, top_k=3, warpgroups=4), "decode_gate_up decode_down"),
                (Case("gate_up", NVFP4, 6, 320, 672, 5, top_k=3, warpgroups=4), "decode_gate_up decode_down"),
                (Case("gate_up", FP8, 3, 320, 1184, 5, top_k=3, tile_m=8, split_k=2), "gate_up grouped moe_finalize"),
                (LAYER, "sort_quantize gate_up grouped moe_finalize"),
                (HEAD_START, "sort_quantize gate_up grouped moe_finalize"),
                (
                    Case("gate_up", MXFP4, 200, 320, 672, 4, top_k=2, tile_m=64, split_k=2),
                    "sort_quantize gate_up grouped moe_finalize",
                ),
                (
                    Case("gate_up", FP8, 400, 512, 288, 4, top_k=2, swap_ab=False),
                    "sort_quantize gate_up grouped moe_finalize",
                ),
                (
                    Case("gate_up", ("fp8_row", "fp8_row"), 60, 320, 288, 5, top_k=3, tile_m=16),
                    "sort_quantize gate_up sort_quantize grouped moe_finalize",
                ),
            ]
        ),
    ],
    ids=str,
)
def test_layer(case, launches):
    assert kinds(case.check()) == launches


@sweep
@pytest.mark.parametrize(
    ("case", "last"),
    [
        (FUSED_SUM, "grouped"),
        (Case("down", FP8, 400, 544, 288, 4, top_k=4, fragment_order=True, fused_sum=False), "moe_finalize"),
        (Case("down", FP8, 400, 544, 288, 4, top_k=4, fragment_order=True, fused_sum=True), "grouped"),
    ],
    ids=str,
)
def test_other_ways_to_the_final_sum(case, last):
    assert kinds(case.check()).endswith(last)


@sweep
@pytest.mark.parametrize(
    ("tokens", "config", "last"),
    [(1, DecodeConfig(4, 2), "decode_down"), (3, DecodeConfig(4, 2), "decode_down"), (30, None, "moe_finalize")],
)
def test_block(tokens, config, last):
    with simulated() as gpu, forced(**{"gate_up": config} if config else {}):
        case = Exact(Rig("hopper", CPU), tokens, gated=True)
        case.check(case.block(case.x))
    assert kinds(gpu.programs).endswith(last)


# ---- Planted faults. Each of these cases passes above.
def planted(case, old, new, caught):
    """`old` in the kernels' source becomes `new`, and the failure must match `caught`."""
    return pytest.param(case, old, new, caught, marks=[sweep] * (case not in (PROMOTING, SCALED_SUMS)))


FAULTS = {
    "a stage is read before it is full": planted(
        PROMOTING, "memory.full[pipe.index].wait(pipe.phase);", "", "wrong|changed under the wgmma|mbarrier|deadlock"
    ),
    "a stage is never freed": planted(
        PROMOTING, "return arrive_as_warp(memory.empty[stage]);", "return;", r"deadlock[\s\S]*await_stage"
    ),
    # This one happened on a GPU.
    "a stage is freed before its scales are loaded": planted(
        SCALED_SUMS, "stage += loaded * (gridDim.y - 1);", "", r"wrong[\s\S]*TMA overtook the load"
    ),
    "a stage is freed before its panels are loaded": planted(
        BY_WARP, "stage += loaded * (gridDim.y - 1);", "", r"wrong[\s\S]*TMA overtook the load"
    ),
    "a stage is freed before its MMAs end": planted(
        THROUGH, "mma_wait<1>();\n    if (k > 0)", "if (k > 0)", "changed under the wgmma"
    ),
    "gathered tokens have no proxy fence": planted(
        LAYER, "cp_async_wait<0>();\n      fence_proxy_async();", "cp_async_wait<0>();", "no proxy fence"
    ),
    "partial sums are sent too soon": planted(
        SPLIT, "shared.partials_empty.wait(parity);", "", "wrong|mbarrier|deadlock"
    ),
    "a tile of no rows is loaded as a short one": planted(
        NO_ROWS, "MULTICAST > 1 && tile.rows == 0", "false", "deadlock"
    ),
    "down does not wait for gate_up": planted(DECODE, "await_previous_kernel();\n  token.load", "token.load", "wrong"),
    "down starts before its first groups are stored": planted(
        HEAD_START, "await_count(args.head_start.stored_ctas, args.head_start.ctas);", "", "wrong"
    ),
    "gate_up counts tiles that it has not stored": planted(
        HEAD_START,
        "shared.retired[slot.index].wait(slot.phase ^ 1);\n  if (lane() == 0) count",
        "if (lane() == 0) count",
        "wrong",
    ),
    "down does not wait for its later groups": planted(HEAD_START, "      await_the_rest(args);", "", "wrong"),
    "rows are summed before they are stored": planted(
        FUSED_SUM, "await_count(args.stored_tiles + tile.panel / PANELS, tiles);", "", "wrong"
    ),
    "stored rows are not released": planted(FUSED_SUM, "red.release.gpu", "red.relaxed.gpu", "wrong"),
}


@pytest.mark.parametrize(("case", "old", "new", "caught"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_caught(monkeypatch, case, old, new, caught):
    source = Kernel._source
    monkeypatch.setattr(Kernel, "_source", lambda kernel, bounds: source(kernel, bounds).replace(old, new))
    with pytest.raises((AssertionError, KernelFault), match=caught):
        case.check(launches=8)
