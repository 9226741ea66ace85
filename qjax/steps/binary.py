"""Addition, subtraction and multiplication of two tensors of codes, which broadcast."""

import functools
from typing import Any, ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from qjax import kernels, targets
from qjax.arrays import is_traced, namespace, on_host
from qjax.formats import INT32, Int
from qjax.ops.fixed_point import split, times
from qjax.ops.requantize import round_shift
from qjax.qarray import Grid
from qjax.steps import host
from qjax.steps.base import Elementwise, Ruled, Step, static
from qjax.steps.host import UNBOUNDED, Activation
from qjax.steps.rescale import FloatLine, Rescale, as_operand
from qjax.steps.tabulated import Affine, tabulate
from qjax.targets import Target, are_bytes

# XNNPACK takes ratios of scales from an operation's `least_ratio` up to this, which is left out.
RATIO_LIMIT = 256


class Add(Ruled):
    """`a + b`, or `a - b` if `subtract`.

    Example:
        >>> half, one = qjax.Grid(0.5, 0, qjax.Int(8)), qjax.Grid(1.0, 0, qjax.Int(8))
        >>> add = qjax.steps.Add.build("tflite-micro", half, one, one)
        >>> add(np.int8([4, 3]), np.int8([1, 1])).tolist()
        [3, 3]
    """

    subtract: bool = static(default=False)
    activation: Activation = static(default=UNBOUNDED)
    least_ratio: ClassVar[float] = 2**-10

    @classmethod
    def build(
        cls,
        target: str | Target,
        a: Grid,
        b: Grid,
        out: Grid,
        *,
        subtract: bool = False,
        activation: Activation = UNBOUNDED,
    ) -> "Add":
        """Adds codes on grids `a` and `b` to give codes on `out`, within a fused activation."""
        target, sign = _checked(target, a, b, out), -1 if subtract else 1
        if subtract and target.elementwise == "mlas":
            raise target.refusal("subtraction")
        grids, add = (a, b, out), _ADD[target.elementwise]
        if not is_traced(grids) and out.scale <= cls.finest_scale(target, *grids):
            raise target.refusal(f"a sum of scales {a.scale} and {b.scale} at scale {out.scale}")
        if limits_ratios(target, *grids) and is_traced(grids):
            plane = functools.partial(_xnnpack_plane, target, sign, activation)
            return cls(on_host(plane, *grids), subtract, activation)
        if _in_bytes(target, *grids) and not (add is _add_tflite and is_traced(grids)):
            _require_delegated(target, lambda a, b, y: (a / y, b / y), cls.least_ratio, *grids)
            codes = _within(target, activation, functools.partial(add, sign))
            rule = tabulate(codes, grids, lambda a, b, y: (a / y, sign * b / y))
            # TFLite's three roundings are quicker than a gather from all 65,536 results.
            if isinstance(rule, Affine) or add is not _add_tflite:
                return cls(rule, subtract, activation)
        return cls(_ScaledSum.build(target, sign, *grids, activation), subtract, activation)

    @staticmethod
    def finest_scale(target: Target, a: Grid, b: Grid, out: Grid) -> Any:
        """TFLite's kernels abort unless the result's scale is above this."""
        if target.file != "tflite" or limits_ratios(target, a, b, out):
            return 0
        larger = namespace(a, b).maximum(a.scale, b.scale)
        return larger * np.float32(2.0 ** (1 - _headroom(target, a, b, out)))

    @classmethod
    def of_integers(cls, *, subtract: bool = False, format: Int = INT32) -> "Add":
        """The plain sum of two tensors of integers that have one scale and no zero point."""
        signs = (as_operand(1), as_operand(-1 if subtract else 1))
        return cls(Affine(signs, as_operand(0), as_operand(0), format), subtract)


class Mul(Ruled):
    """`a * b`.

    Example:
        >>> half = qjax.Grid(0.5, 0, qjax.Int(8))
        >>> qjax.steps.Mul.build("litert", half, half, half)(np.int8([4, 3]), np.int8([2])).tolist()
        [4, 3]
    """

    activation: Activation = static(default=UNBOUNDED)
    least_ratio: ClassVar[float] = 2**-16

    @classmethod
    def build(
        cls,
        target: str | Target,
        a: Grid,
        b: Grid,
        out: Grid,
        *,
        activation: Activation = UNBOUNDED,
    ) -> "Mul":
        """Multiplies codes on grids `a` and `b` to give codes on `out`."""
        target = _checked(target, a, b, out)
        grids = (a, b, out)
        if target.elementwise == "float":
            return cls(tabulate(_within(target, activation, _multiply_floats), grids), activation)
        output: Step
        if target.elementwise == "mlas":
            output = FloatLine.build(target, _mlas_product_line, grids, activation)
        elif limits_ratios(target, *grids):
            _require_delegated(target, lambda a, b, y: a * b / y, cls.least_ratio, *grids)
            output = Rescale.build(target, "float32", lambda a, b, y: a * b / y, grids, activation)
        else:
            output = Rescale.build(
                target, "double", lambda a, b, y: np.float64(a) * b / y, grids, activation
            )
        zero_points = (as_operand(a.zero_point), as_operand(b.zero_point))
        return cls(_ScaledProduct(zero_points, output), activation)


class Prelu(Ruled):
    """TFLite's `x if x >= 0 else x * slope`, whose second input holds the slopes' codes."""

    @classmethod
    def build(cls, target: str | Target, x: Grid, slopes: Grid, out: Grid) -> "Prelu":
        target = _checked(target, x, slopes, out)
        if target.file != "tflite" or not _in_bytes(target, x, slopes, out):
            raise target.refusal(f"PReLU from {x.format} to {out.format}")
        return cls(tabulate(_prelu, (x, slopes, out)))


class _ScaledProduct(Elementwise):
    zero_points: tuple[Any, Any]
    output: Step

    def apply(self, a: Any, b: Any) -> jax.Array:
        a_zero, b_zero = self.zero_points
        return self.output((a.astype(jnp.int32) - a_zero) * (b.astype(jnp.int32) - b_zero))


class _ScaledSum(Elementwise):
    """TFLite's addition as its source has it, for when no single `Affine` is known to equal it.

    On 16-bit codes, LiteRT's stock kernel rounds each input once, not twice, in whole blocks of 16.
    """

    zero_points: tuple[Any, Any]
    inputs: tuple[tuple[Any, Any], ...]
    output: Rescale
    headroom: int = static()
    sign: int = static()
    has_blocks: bool = static()

    @classmethod
    def build(
        cls, target: Target, sign: int, a: Grid, b: Grid, out: Grid, activation: Activation
    ) -> "_ScaledSum":
        headroom = _headroom(target, a, b, out)

        def ratios(*scales: Any) -> tuple[Any, Any, Any]:
            return _sum_ratios(headroom, *map(np.float32, scales))

        def factors(*scales: Any) -> Any:
            return tuple(tuple(map(as_operand, split(each))) for each in ratios(*scales)[:2])

        return cls(
            (as_operand(a.zero_point), as_operand(b.zero_point)),
            on_host(factors, a.scale, b.scale, out.scale),
            Rescale.build(
                target, "double", lambda *scales: ratios(*scales)[2], (a, b, out), activation
            ),
            headroom,
            sign,
            target.elementwise == "xnnpack" and sign > 0,
        )

    def apply(self, a: Any, b: Any) -> jax.Array:
        def refine(codes: jax.Array, zero_point: Any, multiplier: Any, shift: Any) -> jax.Array:
            fine = jnp.int32(codes) - zero_point << self.headroom
            if not is_traced(multiplier, shift) and (multiplier, shift) == (2**30, 31):
                return fine >> 1
            # A ratio is at most 1/2. Doubling the product leaves round_shift a bit to drop.
            twice = round_shift(2 * times(fine, multiplier), shift - 30, "half_away")
            if not self.has_blocks or a.shape[1:] != b.shape[1:]:
                return twice
            once = kernels.multiply_q31(fine, multiplier, np.int32(0))
            once = jnp.where(shift > 31, round_shift(2 * once, shift - 30, "half_ceil"), twice)
            return jnp.where(host.in_blocks(a.shape, 16), once, twice)

        p, q = (refine(x, self.zero_points[n], *self.inputs[n]) for n, x in enumerate((a, b)))
        return self.output(p + q if self.sign > 0 else p - q)


def _checked(target: str | Target, *grids: Grid) -> Target:
    target, formats = targets.get(target), [grid.format for grid in grids]
    target.require(*formats)
    if target.file == "onnx" and len({format.dtype for format in formats}) > 1:
        raise target.refusal(f"arithmetic that mixes {', '.join(map(str, formats))}")
    if target.file != "tflite" and max(format.bits for format in formats[:2]) > 8:
        raise target.refusal("arithmetic on two tensors of more than 8 bits")
    if any(np.size(grid.scale) > 1 for grid in grids):
        raise target.refusal("arithmetic on tensors with a scale for each channel")
    return target.for_formats(*formats)


def _in_bytes(target: Target, *grids: Grid) -> bool:
    """Whether the 8-bit arithmetic applies. Only TFLite has another."""
    return target.file != "tflite" or are_bytes(*(grid.format for grid in grids))


def _headroom(target: Target, *grids: Grid) -> int:
    """The bits by which TFLite refines the inputs of a sum."""
    return 20 if _in_bytes(target, *grids) else 15


def limits_ratios(target: Target, *grids: Grid) -> bool:
    """Whether arithmetic on these grids goes to XNNPACK, which takes only some ratios of scales."""
    return target.elementwise == "xnnpack" and _in_bytes(target, *grids)


def _require_delegated(target: Target, ratios: Any, least: float, *grids: Grid) -> None:
    """XNNPACK leaves extreme ratios to kernels whose rounding depends on an element's position."""
    if target.elementwise == "xnnpack" and not is_traced(grids):
        found = np.array(ratios(*(np.float32(grid.scale) for grid in grids)))
        if found.min() < least or found.max() >= RATIO_LIMIT:
            raise target.refusal(f"arithmetic whose scale ratios {found} leave [{least}, 256)")


def _within(target: Target, activation: Activation, function: Any) -> Any:
    return lambda *args: np.clip(function(*args), *host.bounds(target.bounds, activation, args[-1]))


def _sum_ratios(headroom: int, a: Any, b: Any, y: Any) -> tuple[Any, Any, Any]:
    """TFLite brings both inputs to one finer scale, adds them, and scales the sum."""
    common = 2 * np.maximum(a, b).astype(np.float64)
    return a / common, b / common, common / (2**headroom * y)


def _add_tflite(sign: int, p: Any, q: Any, a: Grid, b: Grid, out: Grid) -> np.ndarray:
    a_ratio, b_ratio, ratio = _sum_ratios(20, a.scale, b.scale, out.scale)
    p = host.scale_twice(p - a.zero_point << 20, a_ratio)
    q = host.scale_twice(q - b.zero_point << 20, b_ratio)
    return host.scale_twice(p + sign * q, ratio) + out.zero_point


def _xnnpack_factors(sign: int, a: Grid, b: Grid, out: Grid) -> tuple[Any, Any, Any]:
    ratios = np.stack([a.scale / out.scale, b.scale / out.scale])
    shift = np.clip(21 - np.frexp(ratios.max())[1], 0, 62)
    a_factor, b_factor = np.rint(np.ldexp(ratios, shift)).astype(np.int64)
    return a_factor, sign * b_factor, shift


def _add_xnnpack(sign: int, p: Any, q: Any, a: Grid, b: Grid, out: Grid) -> np.ndarray:
    a_factor, b_factor, shift = _xnnpack_factors(sign, a, b, out)
    total = (p - a.zero_point) * a_factor + (q - b.zero_point) * b_factor
    return host.shift_up(total, shift) + out.zero_point


def _xnnpack_plane(target: Target, sign: int, activation: Activation, *grids: Grid) -> Affine:
    """`_add_xnnpack` as a step, which is quicker than a table of it."""
    a, b, out = map(host.typed, grids)
    *factors, shift = _xnnpack_factors(sign, a, b, out)
    addend = (1 << shift.item() >> 1) - factors[0] * a.zero_point - factors[1] * b.zero_point
    low, high = host.bounds(target.bounds, activation, out)
    bounds = np.array(low, out.format.dtype, ndmin=1), np.array(high, out.format.dtype, ndmin=1)
    constants = tuple(map(as_operand, factors)), as_operand(addend), as_operand(shift)
    return Affine(*constants, cast(Int, out.format), bounds, as_operand(out.zero_point))


def _add_mlas(sign: int, p: Any, q: Any, a: Grid, b: Grid, out: Grid) -> np.ndarray:
    a_ratio, b_ratio = a.scale / out.scale, b.scale / out.scale
    a_zero, b_zero, zero = (grid.zero_point.astype(np.float32) for grid in (a, b, out))
    fixed = zero - host.fused(a_ratio, a_zero, b_ratio * b_zero)
    return np.rint(host.fused(p, a_ratio, host.fused(q, b_ratio, fixed)))


def _add_floats(sign: int, p: Any, q: Any, a: Grid, b: Grid, out: Grid) -> np.ndarray:
    return host.quantize("offset_first", host.values(p, a) + sign * host.values(q, b), out)


def _prelu(p: Any, q: Any, x: Grid, slopes: Grid, out: Grid) -> np.ndarray:
    p, q, scale = p - x.zero_point, q - slopes.zero_point, np.float64(x.scale)
    above = host.scale_twice(p, scale / out.scale)
    below = host.scale_twice(p * q, scale * slopes.scale / out.scale)
    return np.where(p >= 0, above, below) + out.zero_point


def _mlas_product_line(a: Grid, b: Grid, out: Grid) -> tuple[Any, Any]:
    return a.scale * b.scale / out.scale, out.zero_point


def _multiply_floats(p: Any, q: Any, a: Grid, b: Grid, out: Grid) -> np.ndarray:
    return host.quantize("offset_first", host.values(p, a) * host.values(q, b), out)


_ADD = {
    "micro": _add_tflite,
    "litert": _add_tflite,
    "xnnpack": _add_xnnpack,
    "mlas": _add_mlas,
    "float": _add_floats,
}
