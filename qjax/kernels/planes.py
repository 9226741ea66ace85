"""Integer convolution split into int8 byte planes, since matrix units multiply only int8."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from qjax.arrays import Array, namespace
from qjax.formats import INT8
from qjax.kernels.sources import Conv, pad


def conv_by_bytes(
    conv: Conv,
    multiply: Callable[[Conv, jax.Array, Array], jax.Array],
    x: Array,
    kernel: Array,
    zero_point: Array,
    bias: Array,
) -> jax.Array:
    """`conv(x, kernel, zero_point, bias)`; `multiply` applies an unpadded `Conv` to int8 arrays.

    Partial sums may wrap. Arithmetic is modulo 2**32, so a total that fits int32 is still exact.
    """
    x_planes, offset = _input_planes(conv, pad(x, conv.window, zero_point))
    window = dataclasses.replace(conv.window, padding=((0, 0),) * (x.ndim - 2))
    unpadded = Conv(window, conv.groups, INT8, INT8)
    total = bias - (zero_point - offset) * kernel.reshape(-1, len(bias)).sum(0, np.int32)
    total = jnp.expand_dims(total, range(x.ndim - 1))
    for j, weights in enumerate(kernel_planes(conv, kernel)):
        for i, plane in enumerate(x_planes):
            total = total + (multiply(unpadded, plane, weights) << 8 * (i + j))
    return total


def _input_planes(conv: Conv, x: Array) -> tuple[list[jax.Array], int]:
    """int8 arrays and an offset such that `x == offset + Σ planes[i] * 256**i`."""
    assert conv.x_format is not None
    x = jnp.asarray(x)
    planes, offset = [], 0
    for n in range(x.dtype.itemsize):
        byte = (x >> 8 * n).astype(np.int8)
        if n < x.dtype.itemsize - 1 or conv.x_format.max >> 8 * n > 127:
            # Flipping the top bit turns an unsigned byte into a signed one that is 128 less.
            byte, offset = byte ^ np.int8(-128), offset + (128 << 8 * n)
        planes.append(byte)
    return planes, offset


def kernel_planes(conv: Conv, kernel: Array) -> list[Array]:
    """int8 arrays with `kernel == Σ planes[i] * 256**i`, as few as the weights' range allows."""
    assert conv.kernel_format is not None
    low, high = conv.kernel_format.min, conv.kernel_format.max
    if conv.constant is not None:
        kernel = conv.constant.array
        low, high = int(kernel.min()), int(kernel.max())
    planes = []
    while low < -128 or high > 127:
        planes.append(kernel.astype(np.int8))
        kernel = namespace(kernel).asarray(kernel, np.int32) + 128 >> 8
        low, high = low + 128 >> 8, high + 128 >> 8
    return [*planes, kernel.astype(np.int8)]
