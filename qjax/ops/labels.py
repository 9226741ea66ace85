"""The indices of the largest values, in the order of FINN's LabelSelect."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax import kernels
from qjax.arrays import Array, as_array, is_integer
from qjax.ops.entry import op
from qjax.qarray import QArray

_INDEX_BITS = 16
_MOST_PASSES = 32


@op
def top_labels(x: Array | QArray, k: int) -> jax.Array:
    """The int32 indices of the `k` largest values along the last axis, best first.

    The lower index wins a tie. The type's minimum ranks last and is still returned, as is NaN.

    Example:
        >>> ops.top_labels(jnp.int8([5, -128, 9, 9]), 4).tolist()
        [2, 3, 0, 1]
    """
    if isinstance(x, QArray):
        x = x.codes if jnp.size(x.scale) == jnp.size(x.zero_point) == 1 else x.dequantize()
    x = as_array("x", x)
    if x.ndim == 0 or not isinstance(k, int | np.integer) or not 1 <= k <= x.shape[-1]:
        raise ValueError(
            f"k must be from 1 to the length of x's last axis; got {k!r} for {x.shape}"
        )
    return _top_labels(x, int(k))


@functools.partial(jax.jit, static_argnums=1)
def _top_labels(x: jax.Array, k: int) -> jax.Array:
    length = x.shape[-1]
    is_narrow = x.dtype.itemsize < 4
    if not is_integer(x):
        # XLA's order puts NaN first and -0.0 below 0.0.
        x = jnp.where(x == 0, 0, jnp.where(x == x, x, -jnp.inf))
    if not (is_integer(x) and is_narrow and k <= _MOST_PASSES and length <= 2**_INDEX_BITS):
        # On CPU, only float32 escapes a full sort.
        return lax.top_k(jnp.float32(x) if is_narrow else x, k)[1]
    last = np.uint32(2**_INDEX_BITS - 1)

    def best(x: jax.Array, reversed_indices: jax.Array) -> list[jax.Array]:
        """One pass for each label, over keys with the value high and the reversed index low."""
        keys = jnp.uint32(jnp.int32(x) - np.iinfo(x.dtype).min) << _INDEX_BITS | reversed_indices
        found = [kernels.row_max(keys)]
        for _ in range(k - 1):
            # In unsigned subtraction smaller keys wrap to the top, so this finds the next best.
            found.append(found[-1] + kernels.row_max(keys - found[-1]))
        return [jnp.int32(~key & last) for key in found]

    return jnp.concatenate(kernels.pointwise(best, x, last - np.arange(length, dtype="u4")), -1)
