"""Runs the kernels on the CPU, in Triton's interpreter, and prints how far each case is from the reference.

It is a program because the interpreter is chosen as the kernels are imported. Triton's has no bfloat16 arithmetic,
rounds FP8 loosely, and runs no PTX, scaled instruction or linked function, so those are supplied here.
"""

import json
import os
import re
import sys

os.environ["TRITON_INTERPRET"] = "1"

import ml_dtypes
import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from mixmul import formats, reference
from mixmul.activations import ACTIVATIONS
from mixmul.formats.qtensor import as_bytes
from mixmul.triton import backend, cards, jit
from mixmul.triton.kernels import dequantize
from mixmul.tuning.backend import Layer
from mixmul.tuning.choice import forced
from mixmul.tuning.problem import Numerics, Problem

NARROW = {"bf16": ml_dtypes.bfloat16, "fp8e4nv": ml_dtypes.float8_e4m3fn}


def values(handle):
    name = handle.dtype.scalar.name
    return handle.data.view(NARROW[name]).astype(np.float32) if name in NARROW else handle.data


def cast(self, source, to, rounding=None):
    stored = interpreter._get_np_dtype(to)
    return interpreter.TensorHandle(values(source).astype(NARROW.get(to.scalar.name, stored)).view(stored), to.scalar)


def dot(self, a, b, total, *options):
    product = values(a).astype(total.data.dtype) @ values(b).astype(total.data.dtype)
    return interpreter.TensorHandle(product + total.data, total.dtype.scalar)


def as_tensor(array, dtype):
    return tl.tensor(interpreter.TensorHandle(array, dtype), tl.block_type(dtype, list(array.shape)))


def e2m1(pairs):
    codes = np.stack([pairs & 15, pairs >> 4 & 15], -1).astype(np.uint8)
    return codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)


def dot_scaled(a, a_scales, a_element, b, b_scales, b_element, total):
    def operand(items, scales, element):
        elements = e2m1(items).reshape(len(items), -1) if element == "e2m1" else items.view(NARROW["fp8e4nv"])
        if scales.dtype == tl.uint8:
            scales = scales.handle.data.view(ml_dtypes.float8_e8m0fnu)
        else:  # The instruction's e4m3 scales have no sign.
            scales = np.where(scales.handle.data < 128, values(scales.handle), np.nan)
        return elements.astype(np.float64) * scales.astype(np.float64).repeat(128 // scales.shape[1], 1)

    product = operand(a.handle.data, a_scales, a_element) @ operand(b.handle.data.T, b_scales, b_element).T
    return as_tensor((total.handle.data + product).astype(np.float32), tl.float32)


def linked(name, word, byte, scale):
    """The functions of gfx950.ll."""
    word, byte, scale = np.broadcast_arrays(*(arg.handle.data for arg in (word, byte, scale)))
    if name == "mixmul_mxfp4_pair":
        scale = (scale.view(np.int32) >> 23).astype(np.uint8).view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    pairs = (e2m1(word >> 8 * byte) * scale[..., None]).astype(ml_dtypes.bfloat16, order="C")
    return as_tensor(pairs.view(np.int32)[..., 0], tl.int32)


def fma_bf16x2(*words):
    a, b, c = (np.ascontiguousarray(word).view(ml_dtypes.bfloat16).astype(np.float64) for word in words)
    return (a * b + c).astype(ml_dtypes.bfloat16).view(np.uint32)


def permute(low, high, selectors):
    """Each nibble chooses one of eight bytes, or with its top bit, copies of that byte's sign."""
    source, nibbles = np.stack([low, high], -1).view(np.int8), selectors[:, None] >> np.arange(0, 16, 4) & 15
    chosen = np.take_along_axis(source, nibbles & 7, 1)
    return np.where(nibbles & 8, chosen >> 7, chosen).view(np.uint32)[:, 0]


PTX = {
    "mov.b32": lambda low, high=None: low.copy() if high is None else low | high << 16,
    "mov.b16": np.copy,
    "and.b32": np.bitwise_and,
    "shl.b32": np.left_shift,
    "mad.lo.u32": lambda a, b, c: a * b + c,
    "prmt.b32": permute,
    "lop3.b32": lambda a, b, c, table: {0xEA: a & b | c}[table[0]],
    "max.bf16x2": lambda *words: np.fmax(*(word.copy().view(ml_dtypes.bfloat16) for word in words)).view(np.uint32),
    "fma.rn.bf16x2": fma_bf16x2,
    "sub.f16x2": lambda *words: np.subtract(*(word.copy().view(np.float16) for word in words)).view(np.uint32),
}


def inline_asm(asm, constraints, args, dtype, pure, pack):
    if not asm:
        return args[0]
    inputs, outputs = np.broadcast_arrays(*(arg.handle.data for arg in args)), constraints.count("=")
    words = [data.flatten().view(f"u{data.itemsize * pack}").astype(np.uint32) for data in inputs]
    registers = {f"${outputs + index}": word for index, word in enumerate(words)}
    for name, operands in re.findall(r"(?<![.\w])(\w+\.[\w.]+) ([^;]*);", getattr(asm, "value", asm)):
        target, *sources = re.findall(r"[$\w]+", operands)
        sources = [np.full_like(words[0], int(s, 16)) if s.startswith("0x") else registers[s] for s in sources]
        registers[target] = PTX[name](*sources)
    result = np.stack([registers[f"${index}"] for index in range(outputs)], -1)
    result = result.astype(np.uint16 if "=h" in constraints else np.uint32).view(interpreter._get_np_dtype(dtype))
    return as_tensor(result.reshape(inputs[0].shape), dtype)


def counted(*bounds, **options):
    """As in a compiled kernel, a loop's variable is a tensor."""
    numbers = (bound.handle.data.item() if isinstance(bound, tl.tensor) else bound for bound in bounds)
    return (tl.full((), index, tl.int32) for index in range(*numbers))


for name in [name for name in sys.modules if name.startswith("mixmul.triton.kernels.")]:
    sys.modules[name].range = counted
patch_core = interpreter._patch_lang_core
interpreter._patch_lang_core = lambda lang, scope: (patch_core(lang, scope), scope.set_attr(lang, "range", counted))
interpreter.InterpreterBuilder.cast_impl = interpreter.InterpreterBuilder.create_fp_to_fp = cast
interpreter.InterpreterBuilder.create_dot = dot
convert = interpreter._implicit_cvt
interpreter._implicit_cvt = lambda arg: arg if isinstance(arg, bool) else convert(arg)
interpreter.InterpretedFunction.cache_key = ""
tl.inline_asm_elementwise, tl.dot_scaled, dequantize._linked = inline_asm, dot_scaled, linked
tl.constexpr.__getattr__ = lambda self, name: getattr(self.value, name)
tl.condition = lambda value, **options: value
np.seterr(all="ignore")


def weight(format, zeros, *shape):
    """Its magnitudes differ from one 16 elements to the next, so that a scale in the wrong place shows."""
    sizes = torch.rand(*shape[:-1], -(-shape[-1] // 16)).repeat_interleave(16, -1)[..., : shape[-1]] + 0.1
    w = formats.quantize(torch.randn(shape) * sizes / 8, format)
    if zeros:
        w.extra = torch.randint(16, w.scale.shape[::-1], dtype=torch.uint8).permute(*reversed(range(w.ndim)))
    elif w.extra is not None and w.ndim == 3:
        w.extra = w.by_row().extra * (1 + torch.rand(*shape[:-1], 1))
    if format == "nvfp4":
        w.scale.view(torch.uint8)[..., ::3] |= 0x80  # A weight's scale may be negative.
    return w


def every_scale(format, device):
    """The share of wrong values among those of every code under every scale, but for products that overflow."""
    spec, codes = formats.FORMATS[format], formats.codec.pack_nibbles(torch.arange(32) % 16)
    w = formats.QTensor.empty((256, 32), format)
    w.data[:], w.scale.view(torch.uint8)[:] = codes, torch.arange(256)[:, None]
    if spec.e8m0:
        w.scale[253:255] = 127
    else:
        w.extra.fill_(1)
    return max(wrong_share(w, device), wrong_share(w, device, 8))  # Few tokens have a loop for small scales.


def wrong_share(w, device, tokens=32):
    want, got = w.dequantize().T, torch.empty(32, 256)
    laid_out = w.in_layout(backend.layout(w.format, None, device, None))
    for x, rows in zip(torch.eye(32, dtype=torch.bfloat16).split(tokens), got.split(tokens), strict=True):
        backend.gemm(x, laid_out, None, rows, Numerics(None))
    return 1 - float(torch.isclose(got, want, 0, 0, equal_nan=True).float().mean())


def every_byte(format, device):
    """Likewise of every e4m3, each in a row of its own and in every place of a word."""
    w = formats.quantize(torch.zeros(256, 32), format)
    w.data.view(torch.uint8)[:], w.scale[:] = torch.arange(256)[:, None], 130 if w.spec.e8m0 else 8
    return wrong_share(w, device)


def quantized_bits(format):
    """Whether any bit differs from the format's own, over many binades and with numbers that are not finite."""
    x = torch.randn(5, 2080) * 2.0 ** torch.randint(-24, 0, (5, 130)).repeat_interleave(16, 1)
    x[1], x[2], x[3], x[4, 7], x[4, 99] = 0, x[2] * 1e-36, x[3] * 1e37, torch.inf, torch.nan
    got, want = backend.quantize(x, format), formats.quantize(x, format)
    numbers = want.dequantize()[:, ::2].isfinite()
    got.data, want.data = got.data * numbers, want.data * numbers
    return float(any(not as_bytes(a).equal(as_bytes(b)) for a, b in zip(got.parts, want.parts, strict=True)))


def error(target, op, weight_format, input_format, options):
    """The error's norm over the result's. Every tile at an edge is partial, and but for "whole" the last K block."""
    torch.manual_seed(0)
    device, numerics, zeros = cards.typical(target), Numerics(input_format), "zeros" in options
    # The interpreter has no e4m3fnuz. A card may also pose as another.
    launcher = jit.Launcher(device, "gfx1250" if target == "gfx942" else "sm_90" if "posed" in options else target)
    backend.launcher = lambda tensor: launcher
    if op == "quantize":
        return quantized_bits(input_format)
    if op in ("every_scale", "every_byte"):
        return (every_scale if op == "every_scale" else every_byte)(weight_format, device)
    spec = formats.FORMATS[weight_format]
    dtype = spec.activation_dtype(torch.float16 if "float16" in options else torch.bfloat16)
    m, n, k, groups = 130 if "stacked" in options else 5, 160, 160 if spec.k_multiple == 32 else 176, 2
    k = 256 if "whole" in options else k

    def laid_out(w, pairing=None):
        layout = backend.layout(w.format, None if "dealt" in options else input_format, device, pairing)
        assert pairing or backend.reads(layout, w.format, input_format, device)
        return w if "plain" in options else w.in_layout(layout)

    def chosen(*problems):
        """The widest tile among the configs that the case asks for."""
        height = 64 if "tall" in options else 8 if "short" in options else 16
        kind = 2 if "split" in options else 1, "stacked" in options, "persistent" in options
        lists = [
            [c for c in backend.configs(p, device) if (c.split_k, c.stacked, c.persistent) == kind] for p in problems
        ]
        if "stored" in options:
            lists = [[c for c in each if c.store_by_descriptor] for each in lists]
        best = [min(each, key=lambda c: (abs(c.tile_m - height), -c.subtiles, -c.subtile_n)) for each in lists]
        return forced(**{p.op: config for p, config in zip(problems, best, strict=True)})

    x = torch.randn((m, groups, k) if op == "bmm" else (m, k)).to(dtype)
    x = formats.quantize(x, input_format) if "quantized" in options else x
    if op in ACTIVATIONS:
        activation = ACTIVATIONS[op].with_parameters(1.5, 0.75, 0.25)
        pairing = ("interleaved" if "interleaved" in options else "halves") if activation.gated else None
        rows = n * (1 + activation.gated)
        up, down = weight(weight_format, zeros, groups, rows, k), weight(weight_format, zeros, groups, k, n)
        biases, ids, shares = (
            (torch.randn(groups, rows), torch.randn(groups, k)),
            torch.randint(2, (m, 2)),
            torch.rand(m, 2),
        )
        layer = Layer(laid_out(up, pairing), laid_out(down), *biases, pairing, activation, numerics)
        want = reference.experts(x, ids, shares, up, down, *biases, "interleaved" in options, input_format, activation)
        with chosen(*layer.problems(2 * m)):
            backend.experts(layer, x, ids, shares, None, None, None, 2 * m, got := torch.full_like(want, torch.nan))
    else:
        w = weight(weight_format, zeros, *(groups, n, k)[op == "gemm" :])
        rest = {"gemm": [torch.randn(n)], "bmm": [], "grouped_gemm": [torch.tensor([2, 3])]}[op]
        want, w = getattr(reference, op)(x, w, *rest, input_format), laid_out(w)
        got = torch.full_like(want, torch.nan)
        with chosen(Problem.of(op, w, m, numerics)):
            getattr(backend, op)(x, w, *rest, got, numerics, *[m] * (op == "grouped_gemm"))
    return float((got - want).norm() / want.norm())


if __name__ == "__main__":
    print(json.dumps([error(*case) for case in json.load(sys.stdin)]))
