"""Requantization with a bias after the multiplier, as in ocl-convolution's int8 pipeline."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qjax import kernels
from qjax.arrays import Array, as_integers, require_within
from qjax.formats import INT8, Int
from qjax.ops.entry import op
from qjax.ops.requantize import check_rounding, requantize
from qjax.ops.wide import Wide


@op
def requantize_affine(
    acc: Array,
    multiplier: Any,
    bias: Any,
    shift: Any,
    *,
    rounding: str,
    zero_point: Any = 0,
    format: Int = INT8,
) -> jax.Array:
    """`clip(round((acc * multiplier + bias) / 2**shift) + zero_point)`, with nothing wrapping.

    `bias` holds int32 values that broadcast against `acc`, in units of `2**-shift` of a code. The
    other arguments are those of `requantize`, with a single rounding.

    Example:
        >>> ops.requantize_affine(jnp.int32([10, 11]), 64, 32, 7, rounding="half_even").tolist()
        [5, 6]
    """
    check_rounding(rounding)
    named = {"acc": acc, "multiplier": multiplier, "bias": bias}
    operands = [as_integers(name, value) for name, value in named.items()]
    require_within("multiplier", operands[1], 1 - 2**31, 2**31 - 1)
    try:
        jnp.broadcast_shapes(*(each.shape for each in operands))
    except ValueError:
        shapes = ", ".join(str(each.shape) for each in operands)
        raise ValueError(f"acc, multiplier and bias must broadcast, got shapes {shapes}") from None

    total = _multiply_add(*operands)
    return requantize(total, 1, shift, rounding=rounding, zero_point=zero_point, format=format)


@kernels.elementwise
def _multiply_add(acc: jax.Array, multiplier: jax.Array, bias: jax.Array) -> Wide:
    acc, multiplier = jnp.int32(acc), jnp.int32(multiplier)
    high = kernels.multiply_q31(acc, multiplier, np.int32(0)) >> 1
    return Wide(high, jnp.uint32(acc * multiplier)) + bias
