"""What a kernel computes before its epilogue. Calling a source is its portable definition."""

import dataclasses
import functools
import hashlib
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.arrays import Array, is_integer, is_traced
from qjax.formats import Format
from qjax.kernels.memo import eager_context
from qjax.window import Window


class Constant:
    """Weights that are known at trace time, so that a lowering can pack them once."""

    def __init__(self, array: Array) -> None:
        self.array = np.array(array, order="C")
        data = self.array.view(np.uint8).data  # The buffer protocol has no bfloat16.
        self._key = (self.array.shape, self.array.dtype, hashlib.sha1(data).digest())

    @classmethod
    def if_compiling(cls, array: Array) -> "Constant | None":
        """`None` for traced weights, and in eager calls, where new weights must not recompile."""
        return None if is_traced(array) or eager_context() is not None else cls(array)

    @functools.cached_property
    def range(self) -> tuple[int, int]:
        return int(self.array.min()), int(self.array.max())

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key

    def __repr__(self) -> str:
        return f"Constant({self.array.dtype}{list(self.array.shape)})"


@dataclasses.dataclass(frozen=True)
class Conv:
    """`bias + conv(x - zero_point, kernel)`, padded with zeros. Integer sums are int32.

    The operands are `x` `(batch, *spatial, channels)`, `kernel` `(*window, channels / groups,
    features)`, the scalar `zero_point` and `bias` `(features,)`. The last two have the result's
    dtype; if that is a float, the bias is zero. There may be any number of spatial dimensions, or
    none, and padding may be negative. The formats bound the integers, `zero_point` included; they
    are `None` for floats. If `is_packed`, `x` holds eight bipolar channels to a byte.
    """

    window: Window
    groups: int = 1
    x_format: Format | None = None
    kernel_format: Format | None = None
    constant: Constant | None = None
    precision: lax.Precision | None = None
    is_packed: bool = False
    arity: ClassVar[int] = 4
    batched: ClassVar[int] = 1

    def result(self, x: Any, kernel: Any, zero_point: Any, bias: Any) -> jax.ShapeDtypeStruct:
        spatial = self.window.output_shape(x.shape[1:-1])
        return jax.ShapeDtypeStruct((x.shape[0], *spatial, kernel.shape[-1]), bias.dtype)

    def __call__(self, x: Array, kernel: Array, zero_point: Array, bias: Array) -> jax.Array:
        x, kernel = jnp.asarray(x, bias.dtype), jnp.asarray(kernel, bias.dtype)
        sums = self.convolve(x - zero_point, kernel, precision=self.precision)
        return sums + lax.expand_dims(bias, range(x.ndim - 1))

    def convolve(self, x: jax.Array, kernel: jax.Array, **options: Any) -> jax.Array:
        """The convolution alone, padded with zeros."""
        window = self.window
        if window.taps == self.groups == 1 and not window.is_padded and {*window.strides} <= {1}:
            return jnp.dot(x, kernel.reshape(kernel.shape[-2:]), **options)
        last, spatial = x.ndim - 1, tuple(range(1, x.ndim - 1))
        layout = (0, last, *spatial)
        return lax.conv_general_dilated(
            x,
            kernel,
            window.strides,
            window.padding,
            rhs_dilation=window.dilation,
            dimension_numbers=lax.ConvDimensionNumbers(
                layout, (last, last - 1, *range(last - 1)), layout
            ),
            feature_group_count=self.groups,
            **options,
        )


@dataclasses.dataclass(frozen=True)
class KernelGradient:
    """A float `Conv`'s kernel gradient, from `x`, the result's gradient and the zero point."""

    window: Window
    groups: int
    arity: ClassVar[int] = 3
    batched: ClassVar[int] = 2

    def result(self, x: Any, gradient: Any, zero_point: Any) -> jax.ShapeDtypeStruct:
        shape = (*self.window.shape, x.shape[-1] // self.groups, gradient.shape[-1])
        return jax.ShapeDtypeStruct(shape, gradient.dtype)

    def __call__(self, x: Array, gradient: Array, zero_point: Array) -> jax.Array:
        conv, real = Conv(self.window, self.groups), jnp.asarray(x, gradient.dtype) - zero_point
        # The kernel varies over the gradient's manual axes, and is replicated on explicit ones.
        like = jax.typeof(gradient)
        whole = like.sharding.update(spec=jax.P())
        kernel = like.update(shape=self.result(x, gradient, zero_point).shape, sharding=whole)
        transpose = jax.linear_transpose(lambda k: conv.convolve(real, k), kernel)
        return transpose(gradient)[0]


@dataclasses.dataclass(frozen=True)
class Pool:
    """The `"max"` or `"sum"` of each window of `x`, padded with the scalar `fill`.

    The result has `fill`'s dtype: that of `x` for a maximum, int32 or float32 for a sum.
    """

    window: Window
    reducer: str
    arity: ClassVar[int] = 2
    batched: ClassVar[int] = 1

    def result(self, x: Any, fill: Any) -> jax.ShapeDtypeStruct:
        spatial = self.window.output_shape(x.shape[1:-1])
        return jax.ShapeDtypeStruct((x.shape[0], *spatial, x.shape[-1]), fill.dtype)

    def __call__(self, x: Array, fill: Array) -> jax.Array:
        window = self.window
        lowest = np.iinfo(fill.dtype).min if is_integer(fill) else -np.inf
        return lax.reduce_window(
            pad(jnp.asarray(x, fill.dtype), window, fill),
            np.array(lowest if self.reducer == "max" else 0, fill.dtype),
            lax.max if self.reducer == "max" else lax.add,
            (1, *window.shape, 1),
            (1, *window.strides, 1),
            "VALID",
            window_dilation=(1, *window.dilation, 1),
        )


Source = Conv | KernelGradient | Pool


def pad(x: Array, window: Window, fill: Any) -> jax.Array:
    """Pads `x` with `fill` by the window's padding."""
    edges = [(0, 0, 0), *((low, high, 0) for low, high in window.padding), (0, 0, 0)]
    return lax.pad(x, jnp.asarray(fill).astype(x.dtype), edges)
