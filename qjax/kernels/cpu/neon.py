"""Arm's multiply steps, and the instructions that LLVM does not find for requantizing."""

import numpy as np

from qjax.kernels.cpu.ir import Value, join, llvm_type


def _call(name: str, dtype: type | np.dtype, lanes: int, *operands: Value) -> Value:
    suffix = f"v{lanes}i{8 * np.dtype(dtype).itemsize}"
    return operands[0].code.call(f"llvm.aarch64.neon.{name}.{suffix}", dtype, lanes, *operands)


def repeat(word: Value, lanes: int) -> Value:
    """Broadcasts lane 0, which is free in a multiply by element. `ld1r` takes a vector unit."""
    blank = f"{llvm_type(word.dtype, lanes)} poison"
    vector = word.code.emit(f"insertelement {blank}, {word}, i32 0", word.dtype, lanes)
    return vector.pinned("w").shuffle([0] * lanes)


def smmla(total: Value, x: Value, weights: Value) -> Value:
    return total.code.call("llvm.aarch64.neon.smmla.v4i32.v16i8", np.int32, 4, total, x, weights)


def sdot(total: Value, x: Value, weights: Value) -> Value:
    """`x` comes last, since only that operand can be indexed by element."""
    return total.code.call("llvm.aarch64.neon.sdot.v4i32.v16i8", np.int32, 4, total, weights, x)


def multiply_words(total: Value, x: Value, weights: Value) -> Value:
    products = x.astype(np.int32) * weights.astype(np.int32)
    even, odd = (products.shuffle(range(n, products.lanes, 2)) for n in (0, 1))
    return even + odd


def multiply_bytes(total: Value, x: Value, weights: Value) -> Value:
    """Emulates `sdot`. Two products are added in 16 bits, so no weight may be -128."""
    low, high = (
        _call("smull", np.int16, 8, *pair)
        for pair in zip(x.split(8), weights.split(8), strict=True)
    )
    pairs = _call("addp", np.int16, 8, low, high)
    return total + total.code.call("llvm.aarch64.neon.saddlp.v4i32.v8i16", np.int32, 4, pairs)


def multiply_q31(a: Value, b: Value, addend: Value) -> Value:
    """`(a * b + addend) >> 31`. One instruction does it for the two usual addends."""
    name = {a.like(0).name: "sqdmulh", a.like(2**30).name: "sqrdmulh"}.get(addend.name)
    if name is None or a.lanes % 4:
        a, b, addend = (each.astype(np.int64) for each in (a, b, addend))
        return (a * b + addend >> 31).astype(np.int32)
    pairs = zip(a.split(4), b.split(4), strict=True)
    return join([_call(name, np.int32, 4, *pair) for pair in pairs])


def narrow(x: Value, dtype: np.dtype) -> Value:
    """Saturates signed integers to a narrower type, halving their width at each step."""
    half, lanes = np.dtype(f"i{x.dtype.itemsize // 2}"), 16 // x.dtype.itemsize
    is_last = half.itemsize == dtype.itemsize
    name = "sqxtun" if is_last and dtype.kind == "u" else "sqxtn"
    result = join([_call(name, half, lanes, part) for part in x.split(lanes)])
    return result.view(dtype) if is_last else narrow(result, dtype)
