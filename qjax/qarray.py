"""The quantized array, and the straight-through rule that lets gradients cross it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from qjax.arrays import Array, as_array, as_integers, is_traced, namespace, require_within
from qjax.formats import BIPOLAR, Format
from qjax.promotion import standard_promotion

Tree = TypeVar("Tree")


@jax.custom_jvp
def straight_through(value: jax.Array, surrogate: jax.Array) -> jax.Array:
    """Returns `value`, bit for bit, with the gradient of `surrogate`.

    Example:
        >>> jax.grad(lambda x: ops.straight_through(jnp.round(x), x))(0.3).item()
        1.0
    """
    return value


straight_through.defjvp(
    lambda primals, tangents: (straight_through(*primals), tangents[1].astype(primals[0].dtype))
)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_gradient_of(surrogate: Callable[..., Tree], value: Tree, *args: Any) -> Tree:
    """`straight_through(value, surrogate(*args))`, calling `surrogate` only to differentiate."""
    return value


@with_gradient_of.defjvp
@standard_promotion
def _surrogate_jvp(surrogate: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    tangent = jax.jvp(surrogate, primals[1:], tangents[1:])[1]
    tangent = jax.tree.map(lambda each, value: each.astype(value.dtype), tangent, primals[0])
    return with_gradient_of(surrogate, *primals), tangent


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_slope(
    slope: Callable[[jax.Array], jax.Array], value: jax.Array, x: jax.Array
) -> jax.Array:
    """`value`, as an elementwise function of `x` whose derivative is `slope(x)`."""
    return value


@with_slope.defjvp
@standard_promotion
def _slope_jvp(slope: Callable[[jax.Array], jax.Array], primals: Any, tangents: Any) -> Any:
    value, x = primals
    return with_slope(slope, value, x), (slope(x) * tangents[1]).astype(value.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Grid:
    """What codes mean: code `q` stands for `scale * (q - zero_point)`.

    Attributes:
        scale: A positive float32 scalar, or one for each channel (the last axis).
        zero_point: An integer of the same shape, or a scalar.
        format: The codes that may occur.

    Example:
        >>> qjax.Grid(0.5, 1, qjax.Int(8)).values(np.int8([1, 4])).tolist()
        [0.0, 1.5]
    """

    scale: Any
    zero_point: Any
    format: Format = dataclasses.field(metadata={"static": True})

    def values(self, codes: Array) -> jax.Array:
        """The float32 values of `codes`."""
        return _dequantize(codes, self.scale, self.zero_point)

    def checked(self, name: str = "grid") -> "Grid":
        """Validates concrete values, and casts the scale to float32 and the zero point to int32."""
        if not isinstance(self.format, Format):
            raise TypeError(f"{name}.format must be a qjax.Int or BIPOLAR, got {self.format!r}")
        scale = as_array(f"{name}.scale", self.scale)
        zero_point = as_integers(f"{name}.zero_point", self.zero_point)
        scale = namespace(scale).asarray(scale, np.float32)
        if not is_traced(scale) and not np.all(is_valid := (scale > 0) & (scale < np.inf)):
            raise ValueError(f"{name}.scale must be positive and finite, got {scale[~is_valid][0]}")
        reach = 0 if self.format == BIPOLAR else 2 ** max(self.format.bits, 16)
        require_within(f"{name}.zero_point", zero_point, -reach, reach)
        return Grid(scale, namespace(zero_point).asarray(zero_point, np.int32), self.format)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class QArray:
    """Integer codes on a grid, with a float carrier for the gradient.

    Integers carry no gradient, so ops compute their result from `codes` and differentiate a float
    surrogate through `carrier`. Under `jit`, a carrier that no gradient needs is never computed.

    Attributes:
        codes: An array of `grid.format.dtype`.
        grid: The scale, zero point and format.
        carrier: The float values through which gradients flow; `None` if there are none.

    Example:
        >>> qjax.QArray(jnp.int8([1, 4]), qjax.Grid(0.5, 1, qjax.Int(8))).dequantize().tolist()
        [0.0, 1.5]
    """

    codes: Any
    grid: Grid
    carrier: Any = None

    @classmethod
    def with_gradient(cls, codes: Array, grid: Grid, surrogate: jax.Array) -> "QArray":
        """Codes whose real values take the gradient of `surrogate`."""
        return cls(codes, grid, straight_through(grid.values(codes), surrogate))

    @property
    def scale(self) -> Any:
        return self.grid.scale

    @property
    def zero_point(self) -> Any:
        return self.grid.zero_point

    @property
    def format(self) -> Format:
        return self.grid.format

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def ndim(self) -> int:
        return self.codes.ndim

    def dequantize(self) -> jax.Array:
        """The float32 values; gradients flow back through the carrier."""
        values = self.grid.values(self.codes)
        return values if self.carrier is None else straight_through(values, self.carrier)

    def rearrange(self, move: Callable[[Any], Any]) -> "QArray":
        """Applies a function that only moves elements, such as a reshape or a slice."""
        if jnp.size(self.scale) > 1 or jnp.size(self.zero_point) > 1:
            raise ValueError(
                "a QArray with one scale for each channel cannot be rearranged; "
                "requantize or dequantize it first"
            )
        carrier = None if self.carrier is None else move(self.carrier)
        return QArray(move(self.codes), self.grid, carrier)

    def reshape(self, *shape: Any) -> "QArray":
        return self.rearrange(lambda array: array.reshape(*shape))

    def transpose(self, *axes: Any) -> "QArray":
        return self.rearrange(lambda array: array.transpose(*axes))

    def __getitem__(self, index: Any) -> "QArray":
        return self.rearrange(lambda array: array[index])


@jax.jit
@standard_promotion
def _dequantize(codes: Array, scale: Any, zero_point: Any) -> jax.Array:
    """Jitted so that `freeze` can find it by name in a jaxpr."""
    offsets = jnp.asarray(codes, jnp.int32) - jnp.asarray(zero_point, jnp.int32)
    return offsets.astype(jnp.float32) * jnp.asarray(scale, jnp.float32)


def real_values(name: str, x: Any) -> Array:
    """A `QArray`'s values, or any other argument as an array."""
    return x.dequantize() if isinstance(x, QArray) else as_array(name, x)
