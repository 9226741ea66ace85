"""Steps that turn scores into labels."""

from typing import Any

import jax
import jax.numpy as jnp

from qjax import ops
from qjax.arrays import is_integer
from qjax.steps.base import Step, static


class ArgMax(Step):
    """The int32 index of the largest value along `axis`; the lowest index wins a tie."""

    axis: int = static(default=-1)
    keepdims: bool = static(default=False)

    def __call__(self, x: Any) -> jax.Array:
        if is_integer(x) and x.dtype.itemsize < 4 and self.axis in (-1, x.ndim - 1):
            labels = ops.top_labels(x, 1)  # Many times faster than XLA's.
            return labels if self.keepdims else labels[..., 0]
        return jnp.argmax(x, self.axis, keepdims=self.keepdims).astype(jnp.int32)


class TopK(Step):
    """The int32 indices of the `k` largest values along the last axis, best first."""

    k: int = static()

    def __call__(self, x: Any) -> jax.Array:
        return ops.top_labels(x, self.k)
