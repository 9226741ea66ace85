"""Scaling integer sums down to codes, with constants derived as each runtime derives them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qjax import ops
from qjax.arrays import is_traced, namespace, on_host
from qjax.formats import Format, Int
from qjax.kernels.lanes import decompose
from qjax.ops.fixed_point import split
from qjax.qarray import Grid
from qjax.steps import host
from qjax.steps.base import Elementwise, static
from qjax.steps.host import UNBOUNDED, Activation
from qjax.targets import Target


class Rescale(Elementwise):
    """`ops.requantize(x - offset, ...)`, clipped to a fused activation's `bounds` if it has any."""

    multiplier: Any
    shift: Any
    zero_point: Any
    rounding: str = static()
    format: Int = static()
    bounds: tuple[Any, Any] | None = None
    offset: Any = None

    @classmethod
    def build(
        cls,
        target: Target,
        rule: str,
        ratio: Callable[..., Any],
        grids: Sequence[Grid],
        activation: Activation = UNBOUNDED,
        offset: Any = None,
    ) -> "Rescale":
        """Scales by `ratio(*scales)`, a NumPy function of float32 scales, onto the last grid.

        `rule` is a rounding of `ops.requantize`, or `"short"` for the 16-bit multiplier and
        single rounding that TFLite applies to 64-bit sums. `ratio` may return a finished
        `(multiplier, shift)`.
        """
        format = grids[-1].format
        if not isinstance(format, Int):
            raise target.refusal(f"scaling to {format}; use thresholds")

        def constants(*known: Grid) -> Any:
            return _encode(rule, ratio(*(grid.scale for grid in known)))

        (multiplier, shift), bounds = _derive(target, constants, grids, activation)
        rounding = "half_ceil" if rule == "short" else rule
        zero_point = as_operand(grids[-1].zero_point)
        offset = None if offset is None else as_operand(offset)
        return cls(multiplier, shift, zero_point, rounding, format, bounds, offset)

    def apply(self, x: Any) -> jax.Array:
        rounding = self.rounding
        # Where the bounds clip all negative sums, how their ties round cannot matter.
        if rounding == "double" and self.bounds and not is_traced(self.bounds, self.zero_point):
            rounding = "double_ceil" if np.all(self.bounds[0] >= self.zero_point) else rounding
        codes = ops.requantize(
            x if self.offset is None else x.astype(jnp.int32) - self.offset,
            self.multiplier,
            self.shift,
            rounding=rounding,
            zero_point=self.zero_point,
            format=self.format,
        )
        return clip(codes, self.bounds)


class FloatLine(Elementwise):
    """`round(x * ratio + offset)` in float32, within `bounds`. It holds both as their bits."""

    ratio: Any
    offset: Any
    format: Format = static()
    bounds: tuple[Any, Any] | None = None

    @classmethod
    def build(
        cls,
        target: Target,
        line: Callable[..., tuple[Any, Any]],
        grids: Sequence[Grid],
        activation: Activation = UNBOUNDED,
    ) -> "FloatLine":
        """`line(*grids)` gives the ratio and the offset. The last grid is the result's."""
        (ratio, offset), bounds = _derive(
            target, lambda *known: tuple(map(host.bits_of, line(*known))), grids, activation
        )
        return cls(ratio, offset, grids[-1].format, bounds)

    def apply(self, x: Any) -> jax.Array:
        steps = jnp.float32(x) * self.ratio.view(np.float32) + self.offset.view(np.float32)
        whole = jnp.int32(jnp.round(jnp.clip(steps, self.format.min, self.format.max)))
        return clip(whole.astype(self.format.dtype), self.bounds)


def rounded_quotient(a: Any, b: Any, times: Any = 1.0, *, ties_away: bool = False) -> jax.Array:
    """`round(a * times / b)` as float64 gives it, saturated at 2**16, with ties to even or away.

    `a` and `b > 0` are float32, and `times` is a whole number of at most 2**16.
    """
    estimate = jnp.minimum(jnp.abs(a) / b * times, 2.0**16)
    below = jnp.int32(jnp.floor(estimate))
    (top, top_exponent), (bottom, bottom_exponent) = decompose(a), decompose(b)
    left, right = (jnp.maximum(n * (top_exponent - bottom_exponent), 0) for n in (1, -1))
    # Next to a tie, the two sides wrap but their difference is small.
    excess = (2 * top * jnp.int32(times) << left) - ((2 * below + 1) * bottom << right)
    is_near = jnp.abs(estimate - jnp.floor(estimate) - 0.5) < estimate * 2.0**-21
    nearest = below + (excess + (1 if ties_away else below & 1) > 0)
    size = jnp.where(is_near, nearest, jnp.int32(jnp.round(estimate)))
    return jnp.where(a < 0, -size, size)


def clip(codes: jax.Array, bounds: tuple[Any, Any] | None) -> jax.Array:
    return codes if bounds is None else jnp.clip(codes, *bounds)


def as_operand(value: Any) -> Any:
    """An int32 vector. Vectors reach a kernel as operands; scalars would be compiled into it."""
    return namespace(value).array(value, np.int32, ndmin=1)


def _derive(
    target: Target, constants: Callable[..., Any], grids: Sequence[Grid], activation: Activation
) -> tuple[Any, tuple[Any, Any] | None]:
    """`constants(*grids)`, and the activation's bounds unless they are known to clip nothing."""
    format = grids[-1].format

    def both(*known: Grid) -> Any:
        known = tuple(map(host.typed, known))
        limits = host.bounds(target.bounds, activation, known[-1])
        return constants(*known), tuple(np.array(each, format.dtype, ndmin=1) for each in limits)

    results, (low, high) = on_host(both, *grids)
    is_whole = not is_traced(low) and np.all(low == format.min) and np.all(high == format.max)
    return results, None if is_whole or activation == UNBOUNDED else (low, high)


def _encode(rule: str, ratio: Any) -> tuple[Any, np.ndarray]:
    if isinstance(ratio, tuple):
        return as_operand(ratio[0]), as_operand(ratio[1])
    ratio = np.atleast_1d(ratio)
    if rule == "float64":
        fraction, exponent = np.frexp(ratio)
        digits = np.where(exponent < -74, 0, fraction * 2**53).astype(np.int64)
        return ops.Wide.of(digits), np.clip(53 - exponent, 0, 127).astype(np.int32)
    multiplier, shift = split(ratio)
    if rule == "short":
        multiplier, shift = host.shorten(multiplier), np.maximum(shift - 16, 0)
    return multiplier.astype(np.int32), shift.astype(np.int32)
