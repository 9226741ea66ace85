"""Each elementwise operation of a `Program` as vector IR, with XLA's corner cases."""

import operator
from collections.abc import Callable, Sequence

import numpy as np

from qjax.kernels.cpu.ir import BOOL, Value
from qjax.kernels.cpu.isa import InstructionSet


def convert(isa: InstructionSet, x: Value, dtype: np.dtype) -> Value:
    """Floats saturate on their way to integers, and NaN becomes zero."""
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype)
    limits = np.iinfo(dtype.name)
    number = x.equals(x).select(x, 0).maximum(limits.min)
    if dtype.itemsize < 4:
        return isa.saturate(number.minimum(limits.max).astype(np.int32), dtype)
    return (number >= limits.max).select(limits.max, number.astype(dtype))


def _extreme(pick: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    def emit(a: Value, b: Value) -> Value:
        if a.is_constant:
            a, b = b, a
        # NaN propagates. LLVM folds the test away when `b` is a constant.
        return b.differs(b).select(b, pick(a, b)) if a.dtype.kind == "f" else pick(a, b)

    return emit


_minimum, _maximum = _extreme(Value.minimum), _extreme(Value.maximum)


def _divide(a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        return a / b
    quotient = _abs(a) // b.equals(0).select(1, _abs(b))
    return b.equals(0).select(-1, ((a ^ b) < 0).select(-quotient, quotient))


def _abs(x: Value) -> Value:
    return x.intrinsic("fabs") if x.dtype.kind == "f" else (x < 0).select(-x, x)


def _shift(kind: str, shift: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    """Shifting by the width or more is defined in XLA, and not in LLVM."""

    def emit(x: Value, amount: Value) -> Value:
        size = x.dtype.itemsize
        bits, amount = x.view(f"{kind}{size}"), amount.view(f"u{size}")
        if kind == "i":
            return shift(bits, amount.minimum(8 * size - 1)).view(x.dtype)
        return (amount < 8 * size).select(shift(bits, amount), 0).view(x.dtype)

    return emit


def _product_bits(a: Value, b: Value, addend: Value, shift: int) -> Value:
    """`(a * b + addend) >> shift` at twice the width, for `addend >= 0`."""
    wide = f"{a.dtype.kind}{2 * a.dtype.itemsize}"
    if a.lanes % 2 or a.dtype.itemsize < 4:
        return ((a.astype(wide) * b.astype(wide) + addend.astype(wide)) >> shift).astype(a.dtype)
    addends = [each.view(wide) & 2**32 - 1 for each in (addend, odd_lanes(addend))]
    return multiply_pairs([(a, b), (odd_lanes(a), odd_lanes(b))], addends, shift)


def multiply_pairs(
    pairs: Sequence[tuple[Value, Value]], addends: Sequence[Value], shift: int
) -> Value:
    """`vpmuldq` multiplies only the even 32-bit lanes, so the odd ones come as a second pair."""
    wide, model = addends[0].dtype, pairs[0][0]
    even, odd = (
        ((x.view(wide) << 32 >> 32) * (y.view(wide) << 32 >> 32) + addend << 32 - shift).view(
            x.dtype
        )
        for (x, y), addend in zip(pairs, addends, strict=True)
    )
    return even.shuffle([(lane | 1) + model.lanes * (lane % 2) for lane in range(model.lanes)], odd)


def odd_lanes(x: Value) -> Value:
    """Copies each odd lane into the even lane before it. A single lane is duplicated."""
    return x.shuffle([min(lane | 1, x.lanes - 1) for lane in range(max(x.lanes, 2))])


def _select(which: Value, *cases: Value) -> Value:
    if which.dtype == BOOL:
        return which.select(cases[-1], cases[0])
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = (which >= number).select(case, result)
    return result


def _round_away(x: Value) -> Value:
    nearly_half = x.like(np.nextafter(np.float32(0.5), np.float32(0)))
    return (x + nearly_half.intrinsic("copysign", x)).intrinsic("trunc")


EMITTERS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "xor")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "eq": Value.equals,
    "ne": Value.differs,
    "div": _divide,
    "min": _minimum,
    "max": _maximum,
    "abs": _abs,
    "clamp": lambda low, x, high: _minimum(_maximum(x, low), high),
    "select_n": _select,
    "floor": lambda x: x.intrinsic("floor"),
    "ceil": lambda x: x.intrinsic("ceil"),
    "round_even": lambda x: x.intrinsic("roundeven"),
    "round_away": _round_away,
    "clz": lambda x: x.intrinsic("ctlz", x.code.constant(False, BOOL)),
    "population_count": lambda x: x.intrinsic("ctpop"),
    "shift_left": _shift("u", operator.lshift),
    "shift_right_logical": _shift("u", operator.rshift),
    "shift_right_arithmetic": _shift("i", operator.rshift),
    "mulhi": lambda a, b: _product_bits(a, b, a.like(0), 8 * a.dtype.itemsize),
    "qjax_multiply_q31": lambda a, b, addend: _product_bits(a, b, addend, 31),
    "qjax_pack": lambda bits: bits.view(np.uint8),
    "qjax_multiply": operator.mul,
    "qjax_divide": lambda a, b: a.astype(np.float32) / b.astype(np.float32),
}
