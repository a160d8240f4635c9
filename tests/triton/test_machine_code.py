"""Compiles the default configs for every target, with no GPU, and reads the machine code."""

import inspect
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from mixmul.triton import aot, backend, machine
from mixmul.triton.cards import CARDS, TARGETS, typical
from mixmul.triton.kernels import epilogue, operands
from mixmul.triton.releases import DESCRIPTORS, HOPPER_BY_WARP, LOADS_TO_LDS, RELEASE
from mixmul.tuning.problem import Problem

# name: op, weight, input, rows, groups
CASES = {
    "row": ("gemm", "fp8_row", "fp8_row", 4096, 1),
    "block": ("gemm", "fp8_128x128", "fp8_1x128", 4096, 1),
    "block_decode": ("gate_up", "fp8_128x128", "fp8_1x128", 128, 128),
    "int8": ("bmm", "int8_row", "int8_row", 16, 2),
    "a8w8": ("gemm", "mxfp8", "mxfp8", 4096, 1),
    "a8w4": ("down", "mxfp4", "fp8_1x128_e8m0", 128, 128),
    "a4w4": ("gate_up", "mxfp4", "mxfp4", 128, 128),
    "int4": ("grouped_gemm", "int4_1x32", None, 128, 128),
    "w4a8": ("down", "int4_1x128_f16", "fp8_1x128", 32768, 128),
    "nvfp4": ("gate_up", "nvfp4", None, 128, 128),
    "bf16": ("gemm", "bfloat16", None, 4096, 1),
    "nvfp4_row": ("gemm", "nvfp4", "nvfp4_row", 4096, 1),
    "nvfp4_row_decode": ("gate_up", "nvfp4", "nvfp4_row", 128, 128),
    "mxfp4": ("gate_up", "mxfp4", None, 128, 128),
}
KINDS = {"row": "fp8", "block": "fp8", "block_decode": "fp8", "int8": "int8"}
KINDS |= dict.fromkeys(["int4", "w4a8", "nvfp4", "bf16", "mxfp4"], "bf16")
KINDS |= dict.fromkeys(["nvfp4_row", "nvfp4_row_decode"], "nvfp4")  # the rest are "mx"
# Some cases have instructions of their own on a few targets only. For most, sm_120 has those of sm_89.
ONLY = {"nvfp4_row": ("sm_100", "sm_120"), "nvfp4_row_decode": ("sm_90", "sm_100", "sm_120"), "mxfp4": ("gfx950",)}
SM_120 = "block", "a8w8", "a4w4", "nvfp4_row", "nvfp4_row_decode"
INSTRUCTIONS = {
    "gfx942": {
        "fp8": "v_mfma_f32_16x16x32_fp8_fp8",
        "int8": "v_mfma_i32_16x16x32_i8",
        "mx": "v_mfma_f32_16x16x16_bf16",
        "bf16": "v_mfma_f32_16x16x16_bf16",
    },
    "gfx950": {
        "fp8": "v_mfma_f32_16x16x128_f8f6f4",
        "int8": "v_mfma_i32_16x16x64_i8",
        "mx": "v_mfma_scale_f32_16x16x128_f8f6f4",
        "bf16": "v_mfma_f32_16x16x32_bf16",
    },
    # Triton 3.6 reaches only the scaled WMMA.
    "gfx1250": {
        "fp8": "v_wmma_scale_f32_16x16x128_f8f6f4",
        "int8": "v_wmma_i32_16x16x64_iu8" if RELEASE >= (3, 7) else "",
        "mx": "v_wmma_scale_f32_16x16x128_f8f6f4",
        "bf16": "v_wmma_f32_16x16x32_bf16" if RELEASE >= (3, 7) else "",
    },
    "sm_80": dict.fromkeys(["fp8", "mx", "bf16"], "mma.sync.*bf16.*") | {"int8": "mma.sync.*s8.*"},
    "sm_89": {
        "fp8": "mma.sync.*e4m3.*",
        "int8": "mma.sync.*s8.*",
        "mx": "mma.sync.*bf16.*",
        "bf16": "mma.sync.*bf16.*",
    },
    "sm_90": {"fp8": "wgmma.*e4m3", "int8": "wgmma.*s8"} | dict.fromkeys(["mx", "bf16", "nvfp4"], "wgmma.*bf16"),
    "sm_100": {
        "fp8": "tcgen05.*kind::f8f6f4",
        "int8": "tcgen05.*kind::i8" if RELEASE >= (3, 8) else "mma.sync.*s8.*",
        "mx": "tcgen05.*kind::mx.*block_scale.*",
        "bf16": "tcgen05.*kind::f16",
        "nvfp4": "tcgen05.*kind::mxf4nvf4.block_scale.(scale_vec::4X|block16)",
    },
    "sm_120": {
        "fp8": "mma.sync.*e4m3.*",
        "mx": "mma.sync.*block_scale.*ue8m0",
        "nvfp4": "mma.sync.*kind::mxf4nvf4.block_scale.scale_vec::4X.*ue4m3",
    },
}
# The most that a main loop has with any release: instructions for each matrix instruction, and barriers.
LOOPS = {
    "gfx942": {"block": (3.7, 2), "a8w4": (35, 2)},
    "gfx950": {"block": (16.5, 2), "a8w4": (33, 2)},
    "gfx1250": {"block": (24, 4), "a8w4": (41, 6)},
    "sm_80": {"block": (12.5, 3), "a8w4": (19.5, 3)},
    "sm_89": {"block": (5.7, 3), "a8w4": (19.5, 3)},
    "sm_90": {"block": (40, 7), "a8w4": (24.5, 2)},
    "sm_100": {"block": (43, 5), "a8w4": (40, 10)},
    "sm_120": {"block": (5.1, 4)},
}
MATRIX, BARRIER = r"\w+MMA|v_mfma|v_wmma", r"BAR\.|s_barrier(_wait|$)"
LOAD = re.compile(r"(?:global|buffer|flat)_load_\w+|ld\.global[\w.:]*|cp\.async\.c[ag].*|load <\d+ x i8>")


def on(targets, *cases):
    """Parameters for these targets, each with those of `cases` that it builds. A plain run has only Hopper."""
    rows = [(target, case) for target in targets for case in cases if builds(target, case)] if cases else zip(targets)
    runs = [pytest.param(*row, marks=[pytest.mark.sweep] * (row[0] != "sm_90")) for row in rows]
    return pytest.mark.parametrize(("target", "case") if cases else ("target",), runs)


def builds(target, case):
    return case in SM_120 if target == "sm_120" else target in ONLY.get(case, TARGETS)


def problem_for(target, op, weight, inputs, m, groups, k=4096):
    layout = backend.layout(weight, inputs, typical(target), "halves" if op == "gate_up" else None)
    return Problem(op, weight, inputs, layout, m, 4096, k, groups, zeros=weight == "int4_1x128_f16")


def build(target, *case, k=4096, dtype=torch.bfloat16, eight=False):
    """With the first config that has eight tokens in a tile, or the first that has more."""
    problem, device = problem_for(target, *case, k), typical(target)
    config = next(config for config in backend.configs(problem, device) if (config.tile_m == 8) == eight)
    built = aot.gemm_kernels(problem, config, device, dtype)
    return {kernel.name: kernel for kernel in built}


def build_case(target, case):
    if case == "others":
        return aot.other_kernels(typical(target))
    if case == "float16":
        return build(target, "gate_up", "mxfp4", None, 65536, 8, dtype=torch.float16)
    return build(target, *CASES[case])


@cache
def fill_cache(target):
    """Triton 3.6 chooses AMD's FP8 conversions once in a process. So another one compiles, for one target."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, __file__, target], env=environment, check=True)


@cache
def kernels(target, case):
    if CARDS[target].amd:
        fill_cache(target)
    return build_case(target, case)


def machine_lines(kernel):
    """Each line of AMD's assembly, with the file and line of the source that it is from."""
    listing, place = machine.listing(kernel), None
    files = dict(re.findall(r'^\s*\.file\s+(\d+) .*"([^"]*)"$', listing, re.MULTILINE))
    for line in listing.splitlines():
        if found := re.match(r"\s*\.loc\s+(\d+) (\d+)", line):
            place = Path(files[found[1]]).name, int(found[2])
        yield place, line


def llvm_lines(kernel):
    """Likewise of LLVM's IR, which holds NVIDIA's loads as PTX. In the PTX itself, Triton 3.8's lines are shifted."""
    notes = dict(re.findall(r"^(!\d+) = (.*)", kernel.asm["llir"], re.MULTILINE))
    for line, note in re.findall(r"^(  .*), !dbg (!\d+)", kernel.asm["llir"], re.MULTILINE):
        number, scope = re.search(r"line: (\d+).*scope: (!\d+)", notes[note]).groups()
        file = notes[re.search(r"file: (!\d+)", notes[scope])[1]]
        yield (Path(re.search(r'filename: "(.*?)"', file)[1]).name, int(number)), line


def places(function, text="tl.load"):
    (source, first), name = inspect.getsourcelines(function.fn), Path(inspect.getfile(function.fn)).name
    return {(name, first + index) for index, line in enumerate(source) if text in line}


def loads(kernel, function, text, lines=None):
    """The global loads that come from the lines of `function` that hold `text`."""
    lines, wanted = lines or (machine_lines if "amdgcn" in kernel.asm else llvm_lines), places(function, text)
    found = [load[0] for place, line in lines(kernel) if place in wanted and (load := LOAD.search(line))]
    assert found, f"no load comes from {text!r} in {function.__name__}"
    return found


def by_descriptor_alone(kernel):
    """Whether both operands come by TMA or TDM, prefetched, and neither by pointers."""
    pointers = {place for function in (operands.load_weights, operands._load_plain) for place in places(function)}
    copies = re.findall(r"cp\.async\.bulk\.tensor|tensor_load_to_lds", machine.listing(kernel))
    return len(copies) >= 4 and not any(place in pointers for place, _ in llvm_lines(kernel))


def main_loop(kernel):
    """The instructions of the shortest loop that has a matrix instruction."""
    if "amdgcn" in kernel.asm:
        lines = re.findall(r"^(?:(\.LBB\w+):|\t([a-z][^;\n]*))", machine.listing(kernel), re.MULTILINE)
    else:
        lines = re.findall(r"/\*0*(\w+)\*/ +(?:@\S+ )?(.*?) *;", machine.cuobjdump(kernel.asm["cubin"], "-sass"))
    labels, loops = {}, []
    for index, (label, text) in enumerate(lines):
        labels[label] = index
        if (jump := re.match(r"(?:s_c?branch\w* |BRA.* 0x)(\S+)", text)) and jump[1] in labels:
            loops.append([text.strip() for _, text in lines[labels[jump[1]] : index + 1] if text])
    return min((loop for loop in loops if count(MATRIX, loop)), key=len)


def count(pattern, lines):
    return sum(re.match(pattern, line) is not None for line in lines)


def width(load):
    """In bytes."""
    if load.startswith("cp.async"):
        return int(re.search(r"\], (0x\w+)", load)[1], 16)
    if load.startswith("load <"):
        return int(re.search(r"\d+", load)[0])
    if load.startswith("ld.global"):
        count, bits = re.search(r"(?:\.v(\d))?\.[bfu](\d+)$", load).groups()
        return int(count or 1) * int(bits) // 8
    sizes = {"dwordx4": 16, "b128": 16, "dwordx2": 8, "b64": 8, "dword": 4, "b32": 4}
    return sizes.get(load.rsplit("_", 1)[1], 1)


@on(TARGETS, *CASES)
def test_instruction_and_limits(target, case):
    built = {name: machine.built(kernel) for name, kernel in kernels(target, case).items()}
    assert re.fullmatch(INSTRUCTIONS[target][KINDS.get(case, "mx")], built["gemm"].instruction)
    assert (getattr(kernels(target, case)["gemm"].metadata, "tmem_size", 0) or 0) <= 512  # columns
    for kernel in built.values():
        assert kernel.spills == 0, kernel
        assert 0 < kernel.registers <= CARDS[target].registers, kernel
        assert kernel.shared <= CARDS[target].shared, kernel


@on(TARGETS, *CASES)
def test_weights_load_16_bytes_at_a_time_or_by_descriptor(target, case):
    if target in DESCRIPTORS and case in ("row", "block", "a8w8", "bf16", "nvfp4_row"):  # many rows
        assert by_descriptor_alone(kernels(target, case)["gemm"])
        return
    # Here Triton 3.8 moves other loads among the weights', with no lines of their own.
    lines = llvm_lines if (target, case) == ("gfx1250", "block_decode") and RELEASE >= (3, 8) else None
    widths = {width(load) for load in loads(kernels(target, case)["gemm"], operands.load_weights, "tl.load", lines)}
    # Beside FP8, Blackwell's instruction wants each 8 bytes of e2m1 padded to 16 in shared memory.
    assert widths == {8 if (target, case) == ("sm_100", "a8w4") else 16}


@on([target for target in TARGETS if CARDS[target].fp8], "row")
def test_row_scales_load_as_vectors(target, case):
    # Either the workgroup reads a subtile's scales with one instruction, or each thread reads its own side by side.
    # NVIDIA's mma.sync and wgmma give a thread only two neighbouring columns.
    found = loads(kernels(target, case)["gemm"], epilogue.scaled, "w.row_scale.row")
    assert len(found) <= 2 or min(map(width, found)) >= (8 if target in ("sm_89", "sm_90") else 16)


@on([target for target in TARGETS if CARDS[target].amd], "block_decode", "a8w4", "a4w4", "mxfp4")
def test_few_rows_keep_weights_out_of_lds(target, case):
    kernel = kernels(target, case)["gemm"]
    buffers = re.findall(r"ttg\.local_alloc.*-> !ttg\.memdesc<([\dx]+)x[a-z]", kernel.asm["ttgir"])
    assert buffers
    assert all(re.fullmatch(r"([12]x)?16x(128|64|4)", shape) for shape in buffers), buffers  # stages of 16 tokens


@on(TARGETS, "block", "a8w4")
def test_a_main_loop_has_its_share_of_matrix_instructions_and_few_barriers(target, case):
    loop, (each, barriers) = main_loop(kernels(target, case)["gemm"]), LOOPS[target][case]
    assert len(loop) <= each * count(MATRIX, loop)
    assert 0 < count(BARRIER, loop) <= barriers


@on([target for target in LOADS_TO_LDS if target not in DESCRIPTORS], "row", "block", "a8w8", "bf16")
def test_both_operands_of_many_rows_load_straight_to_lds(target, case):
    loop = main_loop(kernels(target, case)["gemm"])
    assert count(r"buffer_load_dwordx4 .* lds|global_load_lds_dwordx4", loop) == count(r"\w+_load\w*_dwordx4", loop) > 0


@pytest.mark.sweep
def test_hoppers_configs_that_store_by_descriptor_fit():
    problem, device = problem_for("sm_90", *CASES["block"]), typical("sm_90")
    for config in backend.configs(problem, device)[-3:]:
        (kernel,) = (k for k in backend.build(problem, config, device, torch.bfloat16) if k.name == "gemm")
        sharing = 2 if config.stacked else 1
        assert kernel.spills == 0 and sharing * (kernel.shared + 1024) <= 228 << 10, config


@on(["gfx950"], "mxfp4", "nvfp4")
def test_e2m1_is_converted_by_the_scaled_instructions(target, case):
    """Each makes two elements, and a wave's MFMA takes eight of each lane's."""
    listing = machine.listing(kernels(target, case)["gemm"])
    assert len(re.findall(r"v_cvt_scalef32_pk_\w+_fp4", listing)) == 4 * listing.count("v_mfma") > 0


@on([target for target in DESCRIPTORS if target != "sm_90"], "block", "a8w8", "bf16", "nvfp4_row")
def test_results_of_many_rows_are_stored_by_descriptor(target, case):
    listing = machine.listing(kernels(target, case)["gemm"])
    assert re.search(r"cp\.async\.bulk\.tensor\.3d\.global|tensor_store_from_lds", listing)
    assert not re.search(r"st\.global|(global|buffer|flat)_store", listing)


@on(["sm_89", "sm_90"])
def test_short_fp8_sums_start_afresh_every_step(target):
    code = kernels(target, "row")["gemm"].asm["ttgir"]
    sums = re.findall(r"(?:warp_group_dot|tt\.dot) %[\w#]+, %[\w#]+, (%[\w#]+)", code)
    assert sums
    for start in sums:
        assert re.search(rf"{start} = arith\.constant dense<0\.0+e\+00>", code)


@pytest.mark.parametrize("case", ["a8w8", "a8w4", "a4w4", "int4", "w4a8", "nvfp4", "float16"])
def test_no_wgmma_reads_registers_while_the_next_k_block_is_dequantised(case):
    code = kernels("sm_90", case)["gemm"].asm["ttgir"]
    after_the_last = code[code.rindex("ttng.warp_group_dot ") :]
    assert "pendings = 0" in after_the_last[: after_the_last.index("scf.yield")]


@on(["sm_80", "sm_89"] + ["sm_90"] * HOPPER_BY_WARP, "a8w4", "a4w4", "nvfp4", "int4", "w4a8")
def test_several_tiles_of_eight_tokens_share_an_sm_and_load_widely(target, case):
    kernel = build(target, *CASES[case], eight=True)["gemm"]
    built, loop = machine.built(kernel), main_loop(kernel)
    assert re.fullmatch("mma.sync.*bf16.*", built.instruction)
    sharing = 5 if case == "w4a8" or (case == "a4w4" and target != "sm_90") else 6
    assert sharing * 128 * built.registers <= 1 << 16 and built.spills == 0 and built.shared <= 37 << 10
    assert {width(load) for load in loads(kernel, operands.load_weights, "tl.load")} == {16}
    assert 0 < count(BARRIER, loop) <= 3
    if case == "a8w4":  # With small scales, one product makes a pair of weights, and an instruction takes four pairs.
        assert count("HMUL2|HFMA2.BF16", loop) == 4 * count("HMMA", loop)


@on(TARGETS, "others")
def test_other_kernels_fit(target, case):
    built = [machine.built(kernel) for kernel in kernels(target, case)]
    assert {"route", "quantize_blocks"} <= {kernel.name for kernel in built}
    assert [kernel for kernel in built if kernel.spills] == []


@on(TARGETS, "float16")
def test_float16_tokens_in_two_parts_compile_and_fit(target, case):
    built = machine.built(kernels(target, case)["gemm"])
    assert re.fullmatch(INSTRUCTIONS[target]["bf16"], built.instruction)
    assert built.spills == 0 and built.shared <= CARDS[target].shared


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("k", [256, 4096])
def test_two_stacked_tiles_share_an_sm_and_prefetch(k, dtype):
    kernel = build("sm_90", *CASES["block"], k=k, dtype=dtype)["gemm"]
    built = machine.built(kernel)
    assert "stacked.py" in kernel.asm["ttgir"] and built.spills == 0
    assert 2 * (built.shared + 1024) <= 228 << 10  # the system takes a KiB of each
    assert by_descriptor_alone(kernel)
    if k == 256:  # the loop is persistent, and the compiler prefetches the scales too
        assert all(load.startswith("cp.async") for load in loads(kernel, operands.k_block_scale, "tl.load"))


if __name__ == "__main__":
    for name in *CASES, "float16", "others":
        if builds(sys.argv[1], name):
            build_case(sys.argv[1], name)
