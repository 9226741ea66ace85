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

from qjax import kernels, steps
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


def outlier_gap(examples: Array) -> Array:
    """How many times larger than all others an outlier is. Among few examples chance makes gaps."""
    return 2 + 64 / namespace(examples).maximum(examples, 1)


def are_outliers(found: Array, top: Array, rest: Array, examples: Array) -> Array:
    """Whether the `found` examples within a gap of the largest size, `top`, are outliers.

    `rest` is the largest size in any other, and `examples` counts all that are not zeros. Each
    further outlier needs a further gap, so that a rare kind of example keeps its range.
    """
    return (
        (rest > 0) & (found <= 1 + examples / 32) & (rest < top * outlier_gap(examples) ** -found)
    )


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


class _Sizes(NamedTuple):
    """The largest sizes below and above zero, and the sum and number of those that are not zero."""

    below: jax.Array
    above: jax.Array
    total: jax.Array
    nonzero: jax.Array

    @property
    def peak(self) -> jax.Array:
        return lax.max(self.below, self.above)


def _update(coding: Coding, old: Range, counted: jax.Array, values: jax.Array) -> Range:
    rows = lax.collapse(values, 1) if values.ndim > 1 else values.reshape(-1, 1)
    drops_sign = coding.limits[0] < 0 and not coding.format.signed
    sizes = jnp.maximum(rows, 0) if drops_sign else jnp.abs(rows)
    below, above = -rows.min(1, initial=0), rows.max(1, initial=0)
    if coding.format.bits < 8:
        nonzero = (sizes > 0).sum(1, np.float32)
    else:
        # Here the mean size only shows a gross misfit, so a guess saves a pass.
        nonzero = jnp.full_like(above, rows.shape[1] / (1 + coding.is_one_sided))
    return _follow_examples(coding, old, counted, _Sizes(below, above, sizes.sum(1), nonzero))


@functools.partial(jax.jit, static_argnums=0)
def _follow_examples(coding: Coding, old: Range, counted: jax.Array, each: _Sizes) -> Range:
    axes, table = mapped_axes(each.total), jnp.stack([*each, lax.sign(each.peak)])

    def pooled(is_kept: jax.Array) -> tuple[_Sizes, jax.Array]:
        """The sizes of some examples together, and how many of them are not zeros."""
        rows = jnp.where(is_kept, table, 0)
        *sums, examples = lax.psum(rows[2:].sum(1), axes)
        return _Sizes(*lax.pmax(rows[:2].max(1, initial=0), axes), *sums), examples

    whole, examples = pooled(jnp.array(True))
    rest, others = pooled(each.peak <= whole.peak / outlier_gap(examples))
    is_spoiled = are_outliers(examples - others, whole.peak, rest.peak, examples)
    operands = jax.tree.map(jnp.ravel, (old, counted, examples, is_spoiled, rest, whole))
    leaves, structure = jax.tree.flatten(operands)
    new = kernels.pointwise(lambda *x: _moved(coding, *jax.tree.unflatten(structure, x)), *leaves)
    return jax.tree.map(jnp.squeeze, new)


def _moved(
    coding: Coding,
    old: Range,
    counted: jax.Array,
    examples: jax.Array,
    is_spoiled: jax.Array,
    rest: _Sizes,
    whole: _Sizes,
) -> Range:
    seen, format = (
        jax.tree.map(functools.partial(jnp.where, is_spoiled), rest, whole),
        coding.format,
    )
    mean, ratio = seen.total / jnp.maximum(seen.nonzero, 1), clip_ratio(format, coding.is_one_sided)

    def within(top: ArrayLike) -> tuple[jax.Array, jax.Array]:
        return -jnp.minimum(seen.below, top), jnp.minimum(seen.above, top)

    # Below 8 bits there are too few codes to spend on the tails.
    scale, zero_point = coding.span(*within(math.inf if format.bits >= 8 else ratio * mean))

    # A calibrated range stays until it clips the bulk of the values, or wastes most of its codes.
    bulk = within(min(ratio, 5) * mean)
    low, high = ((code - old.zero_point) * old.scale for code in (format.min, format.max))
    wanted = coding.span(jnp.minimum(low, bulk[0]), jnp.maximum(high, bulk[1]))[0]
    is_calibrated, is_new = old.batches < 0, (old.batches == 0) | (old.scale == SILENT_SCALE)
    is_misfit = (wanted > 2 * old.scale) | (8 * scale < old.scale)

    # A batch of one has nothing to compare its example with, so it gets a small say.
    is_lone = ~is_new & (examples < 2)
    scale = jnp.where(is_lone, jnp.minimum(scale, 4 * old.scale), scale)
    restarts = is_new | is_calibrated
    share = jnp.where(restarts, 1, jnp.maximum(1 / (old.batches + 1), 0.25))
    share = jnp.where(is_lone, 0.25, share)
    moved = Range(
        (1 - share) * old.scale + share * scale,
        (1 - share) * old.zero_point + share * zero_point,
        jnp.where(restarts, 1, counted),
    )
    # Zeros say nothing of a range, but a layer that makes only those must still freeze.
    is_heard = (examples > 0) & (is_new | ~is_calibrated | is_misfit)
    is_finite = whole.total + whole.below + whole.above < math.inf
    moves = is_finite & (is_heard | (old.batches == 0))
    return jax.tree.map(functools.partial(jnp.where, moves), moved, old._replace(batches=counted))
