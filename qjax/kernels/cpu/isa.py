"""Instruction sets: a vector width, a register count, and multiply-accumulate steps."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from qjax.kernels.cpu import abi, host, neon
from qjax.kernels.cpu.ir import Value, join


@dataclasses.dataclass(frozen=True)
class Dot:
    """One step of a reduction: `multiply(total, x, weights)` on whole vectors.

    `x` holds one pixel's next `depth` channels, repeated, and `weights` the same channels of
    consecutive features.

    Attributes:
        x: The type to which inputs are converted.
        weights: The type of the weights.
        total: The accumulators' type. If it is narrow, they are widened before they can overflow.
        accumulates: Whether `multiply` returns the new total, not just what to add to it.
        cycles: The step's reciprocal throughput.
        is_symmetric: Whether the most negative weight of its type is ruled out.
    """

    x: Any
    weights: Any
    total: Any
    depth: int
    multiply: Callable[[Value, Value, Value], Value]
    accumulates: bool = False
    cycles: float = 0.6
    is_symmetric: bool = False


def _clip(x: Value, dtype: np.dtype) -> Value:
    limits = np.iinfo(dtype.name)
    return x.maximum(limits.min).minimum(limits.max).astype(dtype)


def _narrow(x: Value, dtype: np.dtype) -> Value:
    return _clip(x, dtype) if x.lanes % 8 else neon.narrow(x, dtype)


def _pack(size: int, name: str, x: Value, dtype: np.dtype) -> Value:
    """Saturates by x86's packs, with one lane permutation at the end; LLVM emits one per pack."""
    if dtype.itemsize > 1 or x.lanes % size:
        return _clip(x, dtype)
    call, lanes, results = x.code.call, size // 4, []
    for a, b, c, d in (part.split(lanes) for part in x.split(size)):
        words = (call(name.format("ssdw"), np.int16, size // 2, *pair) for pair in ((a, b), (c, d)))
        packed = call(name.format("uswb" if dtype.kind == "u" else "sswb"), dtype, size, *words)
        order = np.arange(lanes).reshape(-1, 4).T.ravel().tolist()
        results.append(packed.view(np.int32).pinned("v").shuffle(order))
    return join(results).view(dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class InstructionSet:
    """What the generator knows about a family of CPUs.

    Attributes:
        features: The LLVM features that it needs, and the only ones that its code uses.
        shuffle_bytes: Looks up indices below 16 in a table that fills each 16 bytes of a vector.
        register: A vector register, as inline assembly names it.
        saturate: Narrows int32 to a type of 8 or 16 bits.
        permute_bytes: Looks up indices below 128 in a table of two vectors, if it can.
        rounds_down: Whether it has AVX-512's embedded rounding modes.
        counts_bits: Whether one instruction counts the set bits of each 32-bit lane.
        repeat: Broadcasts a scalar to a vector, for a multiply step.
        multiply_q31: Computes `kernels.multiply_q31`, if it has a better way than x86's.
    """

    name: str
    features: tuple[str, ...]
    vector_bytes: int
    registers: int
    dots: tuple[Dot, ...]
    shuffle_bytes: str
    register: str = "v"
    saturate: Callable[[Value, np.dtype], Value] = _clip
    permute_bytes: str | None = None
    rounds_down: bool = False
    counts_bits: bool = False
    repeat: Callable[[Value, int], Value] = Value.resize
    multiply_q31: Callable[[Value, Value, Value], Value] | None = None

    @property
    def lanes(self) -> int:
        """32-bit lanes in a vector."""
        return self.vector_bytes // 4

    def add_pairs(self, words: Value, even: int, odd: int) -> Value:
        """Sums each two 16-bit lanes into 32 bits, with those factors."""
        dot = next(dot for dot in self.dots if dot.x == np.int16)
        zero = words.code.constant(0, np.int32, self.lanes)
        return dot.multiply(zero, words, zero.like(even | odd << 16).view(np.int16))


def product(name: str) -> Callable[..., Value]:
    """A `Dot.multiply` that calls an LLVM intrinsic of two operands."""
    return lambda total, x, weights: total.code.call(name, total.dtype, total.lanes, x, weights)


def _fused(x: Any, weights: Any, name: str) -> Dot:
    def multiply(total: Value, *pair: Value) -> Value:
        return total.code.call(
            name, np.int32, total.lanes, total, *(each.view(np.int32) for each in pair)
        )

    return Dot(x, weights, np.int32, 4 // np.dtype(x).itemsize, multiply, True, 0.5)


def _x86(word_pairs: str, byte_pairs: str) -> tuple[Dot, ...]:
    return (
        Dot(np.int16, np.int16, np.int32, 2, product(f"llvm.x86.{word_pairs}")),
        # `vpmaddubsw` saturates, so it serves only formats whose products are small.
        Dot(np.uint8, np.int8, np.int16, 4, product(f"llvm.x86.{byte_pairs}")),
    )


def _vnni(bits: int) -> tuple[Dot, ...]:
    # Newer LLVMs declare narrower operands than int32, and upgrade these calls.
    return (
        _fused(np.int16, np.int16, f"llvm.x86.avx512.vpdpwssd.{bits}"),
        _fused(np.uint8, np.int8, f"llvm.x86.avx512.vpdpbusd.{bits}"),
    )


FLOAT_DOT = Dot(
    np.float32, np.float32, np.float32, 1, lambda t, x, w: x.intrinsic("fma", w, t), True, 0.5
)

_AVX2 = ("avx2", "fma", "popcnt", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_AVX2_DOTS = _x86("avx2.pmadd.wd", "avx2.pmadd.ub.sw")
_AVX512_DOTS = _x86("avx512.pmaddw.d.512", "avx512.pmaddubs.w.512")
_VNNI_256, _VNNI_512 = _vnni(256), _vnni(512)
_NEON_WORDS = Dot(np.int16, np.int16, np.int32, 2, neon.multiply_words, cycles=2.5)
_NEON_BYTES = Dot(np.int8, np.int8, np.int32, 4, neon.multiply_bytes, True, 2.5, is_symmetric=True)
_SDOT = Dot(np.int8, np.int8, np.int32, 4, neon.sdot, True, 0.5)
SMMLA = Dot(np.int8, np.int8, np.int32, 8, neon.smmla, True, 0.5)
_SHUFFLE_256, _SHUFFLE_512 = "llvm.x86.avx2.pshuf.b", "llvm.x86.avx512.pshuf.b.512"
_TABLE_128 = "llvm.aarch64.neon.tbl1.v16i8"

_PACK_256 = functools.partial(_pack, 32, "llvm.x86.avx2.pack{}")
_PACK_512 = functools.partial(_pack, 64, "llvm.x86.avx512.pack{}.512")


def _extend(base: InstructionSet, name: str, *features: str, **changes: Any) -> InstructionSet:
    return dataclasses.replace(base, name=name, features=(*base.features, *features), **changes)


_X86_256 = InstructionSet("avx2", _AVX2, 32, 16, _AVX2_DOTS, _SHUFFLE_256, saturate=_PACK_256)
_X86_512 = InstructionSet(
    "avx512", _AVX512, 64, 32, _AVX512_DOTS, _SHUFFLE_512, saturate=_PACK_512, rounds_down=True
)
_CASCADE_LAKE = _extend(_X86_512, "avx512-vnni", "avx512vnni", dots=_VNNI_512)
_ICE_LAKE = _extend(
    _CASCADE_LAKE,
    "avx512-vbmi",
    "avx512vbmi",
    "avx512vpopcntdq",
    permute_bytes="llvm.x86.avx512.vpermi2var.qi.512",
    counts_bits=True,
)
_NEON = InstructionSet(
    "neon",
    ("neon",),
    16,
    32,
    (_NEON_WORDS, _NEON_BYTES),
    _TABLE_128,
    "w",
    _narrow,
    multiply_q31=neon.multiply_q31,
)
_NEON_DOT = _extend(_NEON, "neon-dot", "dotprod", dots=(_NEON_WORDS, _SDOT), repeat=neon.repeat)

# The best comes first.
INSTRUCTION_SETS = (
    _ICE_LAKE,
    _CASCADE_LAKE,
    _extend(_X86_256, "avx-vnni", "avxvnni", dots=_VNNI_256),
    _X86_512,
    _X86_256,
    _extend(_NEON_DOT, "neon-i8mm", "i8mm"),
    _NEON_DOT,
    _NEON,
)


@functools.cache
def supported() -> tuple[InstructionSet, ...]:
    """The instruction sets that this CPU runs, or none if XLA could not call their kernels."""
    present = host.features() if abi.version() else set()
    return tuple(each for each in INSTRUCTION_SETS if present.issuperset(each.features))
