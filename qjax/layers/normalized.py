"""From integer sums to codes and back in training, in two passes over the sums each way.

Only the sums are kept for the backward pass, which recomputes the rounding from them. Autodiff
through the same formulas would keep several float copies and make a pass for each.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from qjax import kernels, steps
from qjax.formats import Format, Int, format_of
from qjax.layers.folding import Affine
from qjax.layers.ranges import mapped_axes
from qjax.ops.requantize import ROUNDER, ROUNDER_BITS, saturate
from qjax.qarray import Grid, straight_through, with_slope

Slope = Callable[[jax.Array], jax.Array]


class Normalized(NamedTuple):
    """The values `gain * (sums - center) * spread + offset`; the rest are per feature."""

    sums: Any
    center: jax.Array
    spread: jax.Array
    gain: jax.Array
    offset: jax.Array

    def real(self) -> jax.Array:
        return (self.sums - self.center) * (self.spread * self.gain) + self.offset


@dataclasses.dataclass(frozen=True)
class Rounding:
    """An activation's limits, a format, and the estimator's slope, which `BIPOLAR` must have."""

    limits: steps.Activation
    format: Format
    slope: Slope | None = None

    def __call__(self, values: Normalized, grid: Grid) -> Callable[[jax.Array], tuple[Any, ...]]:
        """A function from sums to their codes less the zero point, with what a gradient needs.

        That is the real values in steps, where those move the codes, and where the sums move them.
        """
        per_step = 1 / grid.scale
        factor, shift = _line(*values[1:], per_step)
        low, high = (jnp.reshape(limit * per_step, -1) for limit in self.limits)
        least, most = (
            jnp.reshape(code - grid.zero_point, -1).astype(jnp.float32)
            for code in (self.format.min, self.format.max)
        )

        def round_sums(sums: jax.Array) -> tuple[Any, ...]:
            ratio = sums.astype(jnp.float32) * factor + shift
            is_active: Any = True
            if self.limits[0] > -math.inf:
                is_active, ratio = ratio > low, jnp.maximum(ratio, low)
            if self.limits[1] < math.inf:
                is_active, ratio = is_active & (ratio < high), jnp.minimum(ratio, high)
            if isinstance(self.format, Int):
                whole = jnp.round(ratio)
                levels = jnp.clip(whole, least, most)
                return levels, ratio, levels == whole, is_active
            return jnp.where(ratio >= 0, 1.0, -1.0), ratio, None, is_active

        return round_sums


# Arithmetic on each feature's numbers goes through `kernels.elementwise`. XLA would compile a
# kernel for every result and every number of features, which slows a step's first call.
@kernels.elementwise
def _line(
    center: jax.Array, spread: jax.Array, gain: jax.Array, offset: jax.Array, per_step: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The factor and the shift that take sums to real values in steps."""
    factor = spread * gain * per_step
    return factor, offset * per_step - center * factor


@kernels.elementwise
def _through_statistics(
    spread: jax.Array, gain: jax.Array, to_offset: jax.Array, moment: jax.Array, share: jax.Array
) -> tuple[jax.Array, ...]:
    """The terms of the sums' gradient under a batch's statistics, and the gain's gradient."""
    factor, to_gain = spread * gain, moment * spread
    return factor, to_offset * share * factor, to_gain * spread * share * factor, to_gain


class Statistics(NamedTuple):
    """A norm's mean and variance, and calibration's correction, which the mean takes over."""

    mean: jax.Array
    variance: jax.Array
    correction: jax.Array


def track(
    sums: jax.Array, unit: jax.Array, affine: Affine, correction: jax.Array, momentum: float
) -> tuple[jax.Array, Affine, Statistics]:
    """The mean of the sums, the norm with the batch's statistics, and the new running ones."""

    def powers(sums: jax.Array) -> tuple[Any, Any]:
        real = sums.astype(jnp.float32)
        return (), (real, real * real)

    totals, share = _totals(powers, sums)[1], jnp.float32(1 / _count(sums))
    parts = unit, affine.gain, affine.bias, affine.mean, affine.variance, correction
    center, mean, variance, *running = _track(
        *totals, share, *lax.stop_gradient(parts), momentum=momentum
    )
    return center, affine._replace(mean=mean, variance=variance), Statistics(*running)


@kernels.elementwise
def _track(
    total: jax.Array, squares: jax.Array, share: jax.Array, *parts: jax.Array, momentum: float
) -> tuple[jax.Array, ...]:
    (unit, gain, bias, *old, correction), center = parts, total * share
    mean = center * jnp.where(gain < 0, -unit, unit) + bias
    variance = jnp.maximum(squares * share - center * center, 0) * (unit * unit)
    running = (a + (1 - momentum) * (b - a) for a, b in zip(old, (mean, variance), strict=True))
    return center, mean, variance, *running, correction * momentum


def round_codes(rounding: Rounding, values: Normalized, grid: Grid) -> jax.Array:
    """The codes of `values` on `grid`."""
    round_sums, zero_point = rounding(values, grid), jnp.reshape(grid.zero_point, -1)
    magic = zero_point.astype(jnp.float32) + ROUNDER

    def codes(sums: jax.Array) -> jax.Array:
        whole = lax.bitcast_convert_type(round_sums(sums)[0] + magic, jnp.int32) - ROUNDER_BITS
        return saturate(whole, format_of(grid.format.dtype))

    return kernels.pointwise(codes, values.sums)


def surrogate(
    rounding: Rounding, is_batch: bool, carrier: jax.Array, values: Normalized, grid: Grid
) -> jax.Array:
    """Zeros with the gradient of the rounded `values`, for `carrier`, gain, offset and scale.

    `carrier` stands for the sums. If `is_batch`, center and spread are their own statistics.
    `values.sums` may be a `jax.tree_util.Partial` that computes them again, given a zero.
    """

    def call(function: Callable[..., jax.Array], fixed: Any, *inputs: jax.Array) -> jax.Array:
        (sums, center, spread, zero_point), (carrier, gain, offset, scale) = fixed, inputs
        values = Normalized(sums, center, spread, gain, offset)
        return function(
            rounding, is_batch, carrier, values, Grid(scale, zero_point, rounding.format)
        )

    functions = (functools.partial(call, each) for each in (_definition, _in_two_passes))
    inputs = (carrier, values.gain, values.offset, grid.scale)
    return kernels.quick_surrogate(*functions, (*values[:3], grid.zero_point), *inputs)


def _definition(
    rounding: Rounding, is_batch: bool, carrier: jax.Array, values: Normalized, grid: Grid
) -> jax.Array:
    """The same surrogate for autodiff, which gives forward mode and higher orders."""
    exact = values.sums(0) if callable(values.sums) else values.sums
    levels, _, is_inside, is_active = rounding(*lax.stop_gradient((values, grid)))(exact)
    sums = straight_through(exact.astype(jnp.float32), carrier)
    center, spread = values.center, values.spread
    if is_batch:

        def mean(x: jax.Array) -> jax.Array:
            return lax.psum(x.sum(range(x.ndim - 1)), mapped_axes(x)) / _count(x)

        center = straight_through(center, mean(sums))
        growth = straight_through(jnp.zeros_like(spread), mean(jnp.square(sums - center)))
        spread *= lax.rsqrt(1 + spread**2 * growth)
    real = values._replace(sums=sums, center=center, spread=spread).real()
    real = jnp.where(is_active, real, jnp.clip(lax.stop_gradient(real), *rounding.limits))
    ratio = real / grid.scale
    if rounding.slope:
        return grid.scale * with_slope(rounding.slope, levels, ratio)
    return grid.scale * straight_through(levels, jnp.where(is_inside, ratio, 0))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _in_two_passes(
    rounding: Rounding, is_batch: bool, carrier: jax.Array, values: Normalized, grid: Grid
) -> jax.Array:
    return jnp.zeros_like(carrier)


def _forward(rounding: Rounding, is_batch: bool, carrier: jax.Array, *saved: Any) -> Any:
    return jnp.zeros_like(carrier), saved


def _backward(rounding: Rounding, is_batch: bool, saved: Any, gradient: jax.Array) -> Any:
    values, grid = saved
    if callable(values.sums):
        # XLA's CPU scheduler ignores barriers, so only a real dependency keeps this from running
        # during the forward pass.
        zero = (gradient[:, *[0] * (gradient.ndim - 1)].sum() > jnp.inf).astype(jnp.int32)
        values = values._replace(sums=values.sums(zero))
    round_sums, factor = rounding(values, grid), values.spread * values.gain

    def terms(sums: jax.Array, gradient: jax.Array) -> tuple[jax.Array, ...]:
        """The gradient for the real values, the centered sums, and the scale's share."""
        levels, ratio, is_inside, is_active = round_sums(sums)
        if rounding.slope:
            passed = gradient * rounding.slope(ratio)
        else:
            passed = jnp.where(is_inside, gradient, 0)
        to_real = passed if is_active is True else jnp.where(is_active, passed, 0)
        return to_real, sums.astype(jnp.float32) - values.center, gradient * levels - passed * ratio

    def first_pass(sums: jax.Array, gradient: jax.Array) -> tuple[Any, Any]:
        to_real, centered, to_scale = terms(sums, gradient)
        return None if is_batch else to_real * factor, (to_real, to_real * centered, to_scale)

    to_sums, (to_offset, moment, to_scale) = _totals(first_pass, values.sums, gradient)
    to_gain = moment * values.spread
    if is_batch:
        share = jnp.float32(1 / _count(values.sums))
        factor, constant, linear, to_gain = _through_statistics(
            values.spread, values.gain, to_offset, moment, share
        )

        def second_pass(sums: jax.Array, gradient: jax.Array) -> jax.Array:
            to_real, centered, _ = terms(sums, gradient)
            return to_real * factor - (centered * linear + constant)

        to_sums = kernels.pointwise(second_pass, values.sums, gradient)
    to_values = Normalized(None, None, None, to_gain, to_offset)  # type: ignore[arg-type]
    return to_sums, to_values, Grid(to_scale.sum(), None, grid.format)


_in_two_passes.defvjp(_forward, _backward)


def _totals(function: Callable[..., Any], sums: jax.Array, *others: jax.Array) -> tuple[Any, Any]:
    results, totals = kernels.channel_sums(function, sums, *others)
    return results, lax.psum(totals, mapped_axes(sums))


def _count(sums: jax.Array) -> int:
    return math.prod([*sums.shape[:-1], *map(lax.axis_size, mapped_axes(sums))]) or 1
