"""Convolution as a sum over the window's taps, each a shifted slice of the input."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.arrays import Array
from qjax.kernels.sources import Conv, pad

# With up to this many channels in a group, elementwise code beats a matrix product.
_FEW_CHANNELS = 4
# Larger windows run as a loop, which bounds both the program and the patches in memory.
_UNROLLED_TAPS = 49


def has_narrow_groups(conv: Conv, kernel: Array) -> bool:
    """Whether the convolution is depthwise or nearly so, which suits `conv_by_shifts`."""
    return conv.groups > 1 and kernel.shape[-2] <= _FEW_CHANNELS


def conv_by_shifts(
    conv: Conv, x: Array, kernel: Array, zero_point: Array, bias: Array
) -> jax.Array:
    """`conv(x, kernel, zero_point, bias)` in elementwise arithmetic of the result's dtype."""
    centred = pad(jnp.asarray(x, bias.dtype) - zero_point, conv.window, 0)
    sums = slide(shifted_products, conv, centred, jnp.asarray(kernel, bias.dtype))
    return sums + jnp.expand_dims(bias, range(x.ndim - 1))


def slide(products: Callable[..., jax.Array], conv: Conv, x: jax.Array, kernel: Array) -> jax.Array:
    """Convolves padded `x`. `products(groups, slices, weights)` sums the products of some taps."""
    window, rank = conv.window, x.ndim - 2
    # The window's first `looped` axes run in a `scan`, and the others are unrolled.
    looped = next(n for n in range(rank + 1) if math.prod(window.shape[n:]) <= _UNROLLED_TAPS)
    steps = math.prod(window.shape[:looped])
    starts = np.argwhere(np.ones(window.shape)) * window.dilation
    starts = starts.astype(np.int32).reshape(steps, window.taps // steps, rank)
    spans = [size - extent + 1 for size, extent in zip(x.shape[1:-1], window.extent, strict=True)]
    weights = jnp.reshape(kernel, (*starts.shape[:2], *kernel.shape[-2:]))

    def tap(x: jax.Array, at: list[int]) -> jax.Array:
        ends = (x.shape[0], *map(operator.add, at, spans), x.shape[-1])
        return lax.slice(x, (0, *at, 0), ends, (1, *window.strides, 1))

    def part(x: jax.Array, weights: Array) -> jax.Array:
        return products(conv.groups, [tap(x, at) for at in starts[0].tolist()], weights)

    def add_part(total: jax.Array, step: tuple[Array, Array]) -> tuple[jax.Array, None]:
        (at, weights), shifted = step, x
        for axis in range(looped):
            shifted = lax.dynamic_slice_in_dim(shifted, at[axis], spans[axis], axis + 1)
        return total + part(shifted, weights), None

    first = part(x, weights[0])
    return lax.scan(add_part, first, (starts[1:, 0], weights[1:]))[0] if looped else first


def shifted_products(groups: int, taps: list[jax.Array], weights: jax.Array) -> jax.Array:
    """Elementwise multiply-adds, which XLA fuses with the epilogue into a single pass."""
    *pixels, _ = taps[0].shape
    *_, channels, features = weights.shape
    weights = weights.reshape(len(taps), channels, *[1] * len(pixels), groups, features // groups)
    sums = add_all(
        taps[n].reshape(*pixels, groups, channels)[..., c : c + 1] * weights[n, c]
        for n, c in itertools.product(range(len(taps)), range(channels))
    )
    return sums.reshape(*pixels, features)


def add_all(terms: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, terms)
