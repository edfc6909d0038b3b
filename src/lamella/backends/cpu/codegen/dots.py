"""Dot products within lanes: each 32-bit lane holds two or four narrow factors."""

import numpy as np

from lamella.backends.cpu.codegen.values import F32, I32, Value
from lamella.graph import DType

_I16, _U32 = np.dtype(np.int16), np.dtype(np.uint32)


def dot_integers(total: Value, a: Value, b: Value) -> Value:
    """Add the products of neighbouring elements to each lane of `total`, exactly.

    Without an instruction for four bytes, their pairs' sums must be known to fit 16 bits.
    """
    code, bits = total.code, total.width * 32
    target, group = code.target, a.width // total.width

    def call(name: str, *operands: Value) -> Value:
        return code.value(code.call_text(name, total.type, operands), I32, total.width)

    if group == 4 and target.has("avx512vnni", "avxvnni"):
        return call(f"llvm.x86.avx512.vpdpbusd.{bits}", total, a, b)
    if group == 4 and target.has("dotprod"):
        return call("llvm.aarch64.neon.sdot.v4i32.v16i8", total, a, b)
    if group == 4 and not target.extensions and target.multiplies_byte_pairs:
        return _dot_through_pairs(total, a, b)
    if group == 2 and bits == 512 and target.has("avx512bw"):
        return total + call("llvm.x86.avx512.pmaddw.d.512", a, b)
    if group == 2 and bits == 256 and target.has("avx2"):
        return total + call("llvm.x86.avx2.pmadd.wd", a, b)
    products = a.cast(I32) * b.cast(I32)
    first, *others = (products.shuffle(range(n, a.width, group)) for n in range(group))
    return total + sum(others, first)


def _dot_through_pairs(total: Value, a: Value, b: Value) -> Value:
    code, width = total.code, 2 * total.width
    name = "avx512.pmaddubs.w.512" if width == 32 else "avx2.pmadd.ub.sw"
    pairs = code.call_text(f"llvm.x86.{name}", f"<{width} x i16>", [a, b])
    return dot_integers(total, code.value(pairs, _I16, width), code.constant(1, _I16, width))


def dot_bfloats(total: Value, a: Value, b: Value) -> Value:
    """The same for pairs of bfloat16, given as uint16, with float32 sums."""
    code, width = total.code, total.width
    if code.target.has("avx512bf16", "bf16"):
        pairs = f"<{2 * width} x bfloat>"
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        name = name if width == 16 else "llvm.aarch64.neon.bfdot.v4f32.v8bf16"
        a, b = (code.value(f"bitcast {x} to {pairs}", x.dtype) for x in (a, b))
        code.declare(name, total.type, [total.type, pairs, pairs])
        call = f"call {total.type} @{name}({total}, {pairs} {a.text}, {pairs} {b.text})"
        return code.value(call, F32, width)
    a, b = regrouped(a, _U32), regrouped(b, _U32)
    total = (a & 0xFFFF0000).bits(F32).fma((b & 0xFFFF0000).bits(F32), total)
    return (a << 16).bits(F32).fma((b << 16).bits(F32), total)


def regrouped(x: Value, dtype: DType) -> Value:
    """The same bits as a vector of wider or narrower elements."""
    return x.convert("bitcast", dtype, x.width * x.dtype.itemsize // dtype.itemsize)
