"""Activation ranges: the grid that spans one, which examples count, and following the batches."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from qjax import steps
from qjax.arrays import Array, namespace
from qjax.formats import BIPOLAR, Format

# The stored counter is 0 for a range that was never set, and counts up while it follows batches.
# These are its other values. -1 is a range that only `calibrate` changes.
GIVEN = -2.0
UNUSED = -3.0
CALIBRATED = -8.0  # It counts down from here.

# The scale of a layer that has made only zeros.
SILENT_SCALE = 2.0**-16

# Each of the first batches is measured, and after those one batch in this many. Following them
# throughout training keeps low-bit ranges in step with the weights.
_PERIOD = 8


class Range(NamedTuple):
    """The stored state of a range."""

    scale: Array
    zero_point: Array
    batches: Array


class Coding(NamedTuple):
    """What decides the grid for a range: the codes, and the limits of the activation."""

    format: Format
    limits: steps.Activation
    has_zero_point: bool

    def span(self, low: ArrayLike, high: ArrayLike) -> tuple[Array, Array]:
        """The scale and the unrounded zero point that cover a range and zero."""
        xp, format = namespace(low, high), self.format
        low, high = (xp.clip(xp.asarray(end, np.float32), *self.limits) for end in (low, high))
        low, high = xp.minimum(low, 0), xp.maximum(high, 0)
        if self.has_zero_point:
            scale = (high - low) / (format.max - format.min)
        else:
            scale = xp.maximum(high / format.max, low / format.min if format.signed else 0)
        scale = xp.where(scale > 0, xp.maximum(scale, 1e-20), SILENT_SCALE).astype(np.float32)
        return scale, format.min - low / scale if self.has_zero_point else 0 * scale

    @property
    def is_one_sided(self) -> bool:
        return self.limits[0] >= 0 or not self.format.signed


def clip_ratio(format: Format, is_one_sided: bool = False) -> float:
    """A good largest value for a bell-shaped distribution, in units of its mean size."""
    if format == BIPOLAR:
        return 1.0
    return 1.5 * math.sqrt((format.levels - 1) / (1 if is_one_sided else 2))


def mapped_axes(x: Array) -> tuple[str, ...]:
    """The axes of a `shard_map` that split `x`. Statistics are taken over these too."""
    return tuple(sorted(jax.typeof(x).manual_axis_type.varying))


def outliers(peaks: Array, count: ArrayLike, axes: tuple[str, ...] = ()) -> Array:
    """Which examples stand far above the rest, given the largest size in each.

    `count` is the number of examples that are not all zeros; `peaks` may be only the largest ones.
    The gap must be wider among few examples, where chance makes gaps, and for each further outlier.
    """
    xp = namespace(peaks)

    def over_all(reduce: Callable[..., Array], value: Array) -> Array:
        return reduce(value, axes) if axes else value

    gap, top = 2 + 64 / xp.maximum(count, 1), over_all(lax.pmax, peaks.max(initial=0))
    is_high = peaks > top / gap
    found = over_all(lax.psum, is_high.sum(dtype=np.float32))
    rest = over_all(lax.pmax, xp.where(is_high, 0, peaks).max(initial=0))
    return is_high & (rest > 0) & (found <= 1 + count / 32) & (rest < top * gap**-found)


def follow(coding: Coding, old: Range, real: Callable[[], jax.Array], is_blank: ArrayLike) -> Range:
    """The range after a training batch whose values are `real()`, which is called only if due."""
    is_due, counted = _count(old.batches, is_blank)
    skipped = old._replace(batches=counted)
    return lax.cond(is_due, lambda: _update(coding, old, counted, real()), lambda: skipped)


@jax.jit
def _count(batches: jax.Array, is_blank: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whether to measure this batch, and the counter after it."""
    is_active = ((batches >= 0) | (batches <= CALIBRATED)) & ~is_blank
    age = jnp.where(batches < 0, CALIBRATED - batches, batches)
    is_due = is_active & ((age < _PERIOD) | (lax.rem(age, np.float32(_PERIOD)) == 0))
    return is_due, jnp.where(is_active, batches + jnp.sign(batches), batches)


def _update(coding: Coding, old: Range, counted: jax.Array, values: jax.Array) -> Range:
    values, zero = jnp.atleast_1d(values), np.float32(0)
    sizes = lax.max(values, zero) if coding.is_one_sided else lax.abs(values)
    # One reduction of four results is one pass, and one kernel for XLA to compile.
    statistics = lax.reduce(
        (values, values, sizes, lax.sign(sizes)),
        (zero,) * 4,
        _combine,
        range(1, values.ndim),
    )
    return _move(coding, old, counted, *statistics)


def _combine(a: tuple[jax.Array, ...], b: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    return lax.min(a[0], b[0]), lax.max(a[1], b[1]), a[2] + b[2], a[3] + b[3]


@functools.partial(jax.jit, static_argnums=0)
def _move(
    coding: Coding,
    old: Range,
    counted: jax.Array,
    lows: jax.Array,
    highs: jax.Array,
    totals: jax.Array,
    counts: jax.Array,
) -> Range:
    """Takes each example's extremes, and the sum and the number of its sizes that are not zero."""
    axes, format, peaks = mapped_axes(lows), coding.format, jnp.maximum(-lows, highs)
    examples = lax.psum(jnp.sign(peaks).sum(), axes)
    is_outlier = outliers(peaks, examples, axes)
    kept = jnp.where(is_outlier[None], 0, jnp.stack([-lows, highs, totals, counts]))
    extremes, (total, count) = (
        lax.pmax(kept[:2].max(1, initial=0), axes),
        lax.psum(kept[2:].sum(1), axes),
    )
    mean, ratio = total / jnp.maximum(count, 1), clip_ratio(format, coding.is_one_sided)

    # Below 8 bits there are too few codes to spend on the tails.
    below, above = extremes if format.bits >= 8 else jnp.minimum(extremes, ratio * mean)
    scale, zero_point = coding.span(-below, above)

    # A calibrated range stays until it clips the bulk of the values, or wastes most of its codes.
    below, above = jnp.minimum(extremes, min(ratio, 5) * mean)
    low, high = ((code - old.zero_point) * old.scale for code in (format.min, format.max))
    wanted = coding.span(jnp.minimum(low, -below), jnp.maximum(high, above))[0]
    is_calibrated, is_new = old.batches < 0, (old.batches == 0) | (old.scale == SILENT_SCALE)
    is_misfit = (wanted > 2 * old.scale) | (scale < old.scale / 8)

    # A batch of one has nothing to compare its example with, so it gets a small say.
    is_lone = ~is_new & (examples < 2)
    scale = jnp.where(is_lone, jnp.minimum(scale, 4 * old.scale), scale)
    restarts = is_new | is_calibrated
    share = jnp.where(restarts, 1, jnp.maximum(1 / (old.batches + 1), 0.25))
    share = jnp.where(is_lone, jnp.minimum(share, 0.25), share)
    moved = Range(
        (1 - share) * old.scale + share * scale,
        (1 - share) * old.zero_point + share * zero_point,
        jnp.where(restarts, 1, counted),
    )
    # Zeros say nothing of a range, but a layer that makes only those must still freeze.
    is_heard = (examples > 0) & (is_new | ~is_calibrated | is_misfit)
    moves = jnp.isfinite(total + extremes.sum()) & (is_heard | (old.batches == 0))
    return jax.tree.map(functools.partial(jnp.where, moves), moved, old._replace(batches=counted))
