"""What a layer's result carries in training besides its codes."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from qjax.arrays import Array
from qjax.layers.ranges import mapped_axes
from qjax.qarray import Grid, QArray


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainingGrid(Grid):
    """A grid that tells later layers about the batch. It survives reshapes and pools.

    Attributes:
        is_blank: The batch entered the model as zeros, as in a shape check, so it sets no range.
        follows_batch: The codes depend on the batch's statistics. No frozen network gives those,
            so later layers round in floats and spare the host a callback.
    """

    is_blank: jax.Array
    follows_batch: bool = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Unrounded(QArray):
    """Codes whose `dequantize` gives the values before rounding, which the carrier holds."""

    def dequantize(self) -> jax.Array:
        return self.carrier

    def rearrange(self, move: Callable[[jax.Array], jax.Array]) -> "Unrounded":
        return Unrounded(**vars(super().rearrange(move)))


def rounded(x: Array | QArray) -> Array | QArray:
    """`x` as a layer computes with it."""
    return QArray(**vars(x)) if isinstance(x, Unrounded) else x


def is_blank(inputs: Sequence[Array | QArray]) -> jax.Array:
    """Whether all these inputs of a layer come from a batch of zeros."""

    def of(x: Array | QArray) -> jax.Array:
        if isinstance(x, QArray) and isinstance(x.grid, TrainingGrid):
            return x.grid.is_blank
        values = lax.stop_gradient(x.dequantize() if isinstance(x, QArray) else x)
        return lax.psum(jnp.any(values != 0).astype(jnp.int32), mapped_axes(values)) == 0

    return functools.reduce(jnp.logical_and, map(of, inputs))
