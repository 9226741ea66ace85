"""Exact integer convolution in plain XLA, for any GPU.

XLA has no int32 convolution there, and cuDNN's int8 one returns float32. Its int8 `dot_general`
and its elementwise int32 arithmetic are exact.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.arrays import Array
from qjax.kernels.planes import conv_by_bytes
from qjax.kernels.sources import Conv, pad
from qjax.kernels.taps import add_all, conv_by_shifts, has_narrow_groups, shifted_products, slide

# A matrix unit may saturate, not wrap. A sum of this many int8 products does neither.
_LONGEST_DOT = 2**16


def integer_conv(conv: Conv, x: Array, kernel: Array, zero_point: Array, bias: Array) -> jax.Array:
    """`conv(x, kernel, zero_point, bias)` on integers."""
    if has_narrow_groups(conv, kernel):
        return conv_by_shifts(conv, x, kernel, zero_point, bias)
    multiply = functools.partial(slide, _patch_products)
    return conv_by_bytes(conv, multiply, x, kernel, zero_point, bias)


def sums_of_zeros(
    conv: Conv, shape: tuple[int, ...], kernel: Array, zero_point: Array, bias: Array
) -> Array:
    """What `conv` gives for an `x` of this shape whose codes are 0, in a shape that broadcasts."""
    totals = kernel.sum(-2, np.int32, keepdims=True)
    if not conv.window.is_padded:
        return bias - zero_point * totals.reshape(-1, len(bias)).sum(0, np.int32)
    # The barrier spares XLA from folding these sums at compile time, which is slow.
    image = jnp.broadcast_to(-lax.optimization_barrier(zero_point), (1, *shape[1:-1], 1))
    sums = slide(shifted_products, Conv(conv.window), pad(image, conv.window, 0), totals)
    return sums[0] + jnp.expand_dims(bias, range(len(shape) - 2))


def _patch_products(groups: int, taps: list[jax.Array], weights: jax.Array) -> jax.Array:
    """One int8 matrix product for each group, of all the taps side by side."""
    *pixels, _ = taps[0].shape
    *_, channels, features = weights.shape
    patches = jnp.concatenate([tap.reshape(*pixels, groups, channels) for tap in taps], -1)
    weights = weights.reshape(-1, groups, features // groups)
    sums = add_all(
        jnp.einsum(
            "...gk,kgf->...gf",
            patches[..., start : start + _LONGEST_DOT],
            weights[start : start + _LONGEST_DOT],
            preferred_element_type=np.int32,
        )
        for start in range(0, len(weights), _LONGEST_DOT)
    )
    return sums.reshape(*pixels, features)
