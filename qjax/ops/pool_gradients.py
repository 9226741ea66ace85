"""Surrogates that have the derivatives of pooling, in a form that XLA runs quickly.

XLA's own rules scatter each gradient into its window. Here each input gathers from the few windows
that cover it, which is one pass of slices and selects.
"""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax import kernels
from qjax.kernels.sources import pad
from qjax.window import Window

# Past this many unrolled terms, compile time outweighs the gain over XLA's own rule.
_MOST_TERMS = 81
_NO_TAP = 255


def sum_surrogate(window: Window, x: jax.Array) -> jax.Array:
    """The sum of each window."""
    if math.prod(len(lags) for _, lags in _blocks(window, x.shape)) > _MOST_TERMS:
        return kernels.Pool(window, "sum")(x, np.zeros((), x.dtype))
    return _select(window, x, None)


def max_surrogate(window: Window, x: jax.Array, keys: jax.Array, maxima: jax.Array) -> jax.Array:
    """The first element of `x` in each window whose key is the window's maximum."""
    if window.taps > _MOST_TERMS:
        return kernels.Pool(window, "max")(x, np.array(-np.inf, x.dtype))
    keys = pad(keys, window, 0)
    is_inside = np.pad(np.ones((*x.shape[1:-1], 1), bool), [*window.padding, (0, 0)])
    winners = jnp.full(maxima.shape, _NO_TAP, np.uint8)
    for tap, starts in reversed(list(enumerate(np.ndindex(window.shape)))):
        ends = np.add(starts, np.subtract(maxima.shape[1:-1], 1) * window.strides + 1)
        own = lax.slice(
            keys, (0, *starts, 0), (x.shape[0], *ends, x.shape[-1]), (1, *window.strides, 1)
        )
        wins = own == maxima
        if not (inside := is_inside[*map(slice, starts, ends, window.strides)]).all():
            wins &= inside[None]
        winners = jnp.where(wins, tap, winners)
    # The kernel is a fusion barrier: XLA would repeat each window's argmax for every input in it.
    return _select(window, x, kernels.pointwise(lambda tap: jnp.minimum(tap, window.taps), winners))


def _blocks(window: Window, shape: tuple[int, ...]) -> list[tuple[int, range]]:
    """Cuts each spatial dimension into blocks of one stride.

    Returns their length, and each `lag` for which window `n - lag` overlaps block `n`.
    """
    spatial, blocks = shape[1:-1], []
    for size, count, taps, stride, (low, _) in zip(
        spatial,
        window.output_shape(spatial),
        window.shape,
        window.strides,
        window.padding,
        strict=True,
    ):
        lags = range(-((low + stride - 1) // stride), (taps - 1 - low) // stride + 1)
        blocks.append((stride, lags) if count > 1 else (size, range(1)))
    return blocks


def _select(window: Window, x: jax.Array, winners: jax.Array | None) -> jax.Array:
    """Sums each window's winning tap, or all of its taps, as the transpose of `spread`."""
    batch, *spatial, channels = x.shape
    steps, lags = zip(*_blocks(window, x.shape), strict=True)
    counts, blocks = window.output_shape(spatial), -(-np.array(spatial) // steps)
    edges = [(own[-1], m - own[0] - n, 0) for own, m, n in zip(lags, blocks, counts, strict=True)]
    lows = [low for low, _ in window.padding]
    phases = tuple(range(2, 2 * len(spatial) + 1, 2))

    def padded(array: jax.Array) -> jax.Array:
        return lax.pad(array, np.zeros((), array.dtype), [(0, 0, 0), *edges, (0, 0, 0)])

    def spread(gradient: jax.Array) -> jax.Array:
        gradient, chosen, total = padded(gradient), None if winners is None else padded(winners), []
        for lag in itertools.product(*lags):
            starts = np.subtract([own[-1] for own in lags], lag)
            bounds = (0, *starts, 0), (batch, *(starts + blocks), channels)
            # Where each position of a block lies in the window that is `lag` behind it.
            places = np.moveaxis(np.indices(steps), 0, -1) + np.multiply(lag, steps) + lows
            places = np.expand_dims(places, (0, *np.subtract(phases, 1), -2))
            receives: Any = np.all((places >= 0) & (places < window.shape), -1)
            if chosen is not None:
                taps = np.ravel_multi_index(tuple(np.moveaxis(places, -1, 0)), window.shape, "clip")
                taps = np.where(receives, taps, _NO_TAP).astype(np.uint8)
                receives = jnp.expand_dims(lax.slice(chosen, *bounds), phases) == taps
            total.append(
                jnp.where(receives, jnp.expand_dims(lax.slice(gradient, *bounds), phases), 0)
            )
        whole = sum(total[1:], total[0])
        # One axis at a time, which is all that explicit sharding can follow.
        for axis in range(1, x.ndim - 1):
            whole = lax.collapse(whole, axis, axis + 2)
        return lax.slice(whole, (0,) * x.ndim, x.shape)

    result = jax.typeof(x).update(shape=(batch, *counts, channels))
    return jax.linear_transpose(spread, result)(x)[0]
