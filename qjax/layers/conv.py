"""The geometries of `Linear`: convolution, transposed convolution, dense and a lone batch norm."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from qjax import kernels, steps
from qjax.arrays import Array
from qjax.formats import BIPOLAR, INT8
from qjax.layers.base import Run
from qjax.layers.linear import Linear
from qjax.qarray import QArray
from qjax.window import Padding, Sizes, Window, padding_pairs, per_dimension


class Dense(Linear):
    """`(..., in_features)` to `(..., out_features)`. The options are those of `Linear`.

    Example:
        >>> int8 = dict(activations=qjax.Int(8), target="litert")
        >>> dense = qjax.layers.Dense(4, 2, weights=qjax.Int(8), **int8, rngs=nnx.Rngs(0))
        >>> dense(qjax.layers.Quantize(target="litert")(jnp.ones((3, 4)))).shape
        (3, 2)
    """

    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__((in_features, out_features), **options)


class _Windowed(Linear):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        strides: Sizes = 1,
        *,
        padding: Padding = "SAME",
        kernel_dilation: Sizes = 1,
        feature_group_count: int = 1,
        **options: Any,
    ) -> None:
        rank, groups = 1 if isinstance(kernel_size, int) else len(kernel_size), feature_group_count
        if (
            not isinstance(groups, int)
            or groups < 1
            or in_features % groups
            or out_features % groups
        ):
            raise ValueError(
                f"feature_group_count must be a positive int that divides in_features and "
                f"out_features ({in_features} and {out_features}), got {groups!r}"
            )
        self.kernel_size = per_dimension("kernel_size", kernel_size, rank)
        self.strides = per_dimension("strides", strides, rank)
        self.padding = padding if padding in ("SAME", "VALID") else padding_pairs(padding, rank)
        self.kernel_dilation = per_dimension("kernel_dilation", kernel_dilation, rank)
        self.feature_group_count = groups
        super().__init__((*self.kernel_size, in_features // groups, out_features), **options)

    def geometry(self, x: Any) -> dict[str, Any]:
        names = ("strides", "padding", "kernel_dilation", "feature_group_count")
        return {name: getattr(self, name) for name in names}


class Conv(_Windowed):
    """A convolution from `(batch, *spatial, in_features)`, with the arguments of `nnx.Conv`.

    The other options are those of `Linear`, and `pad_value`: what a `BIPOLAR` input is padded
    with, -1, 0 or 1. Conventions differ, so it is required wherever such an input is padded.

    Example:
        >>> formats = dict(weights=qjax.Int(4), activations=qjax.Int(4), target="finn")
        >>> conv = qjax.layers.Conv(
        ...     3, 8, (3, 3), batch_norm=True, activation="relu", **formats, rngs=nnx.Rngs(0)
        ... )
        >>> y = conv(qjax.layers.Quantize(target="finn")(jnp.ones((2, 5, 5, 3))))
        >>> y.shape, str(y.format)
        ((2, 5, 5, 8), 'uint4')
    """

    def __init__(self, *args: Any, pad_value: int | None = None, **options: Any) -> None:
        if pad_value not in (None, -1, 0, 1):
            raise ValueError(f"pad_value must be -1, 0 or 1, got {pad_value!r}")
        super().__init__(*args, **options)
        self.pad_value = pad_value

    def geometry(self, x: Any) -> dict[str, Any]:
        return super().geometry(x) | ({"padding": "VALID"} if self.pad_value else {})

    def padded(self, run: Run, x: QArray) -> QArray:
        if self.pad_value and x.format != BIPOLAR:
            raise ValueError(f"pad_value={self.pad_value} is for BIPOLAR inputs, got {x.format}")
        window = self._window(x, self.padding)
        if self.pad_value is None and x.format == BIPOLAR and window.is_padded:
            raise ValueError(
                f"{self.label} pads a BIPOLAR input, so it needs pad_value: -1, 0 or 1"
            )
        if not (self.pad_value and window.is_padded):
            return x
        return run(steps.Pad((*window.padding, (0, 0)), self.pad_value), x.grid, x)

    def convolve(self, x: Any, kernel: jax.Array) -> jax.Array:
        if not isinstance(x, QArray):
            return super().convolve(self._padded_floats(x) if self.pad_value else x, kernel)
        window = self._window(x, self.geometry(x)["padding"])
        return kernels.float_conv(x.codes, kernel, window, self.feature_group_count, x.zero_point)

    def _padded_floats(self, x: jax.Array) -> jax.Array:
        """Pads with `pad_value` steps. A bipolar grid's step is the mean size of its values."""
        step = jnp.abs(lax.stop_gradient(x)).mean(range(1, x.ndim), keepdims=True)
        widths = ((0, 0), *self._window(x, self.padding).padding, (0, 0))
        is_padding = np.pad(np.zeros((1, *x.shape[1:-1], 1), x.dtype), widths, constant_values=1)
        return jnp.pad(x, widths) + step * (is_padding * self.pad_value)

    def _window(self, x: Array | QArray, padding: Any) -> Window:
        if len(x.shape) != len(self.kernel_size) + 2:
            raise ValueError(
                f"{self.label} has kernel_size {self.kernel_size}, so x must have shape (batch, "
                f"*spatial, channels) with as many spatial dimensions; got {x.shape}"
            )
        spatial = x.shape[1:-1]
        return Window.over(spatial, self.kernel_size, self.strides, padding, self.kernel_dilation)


class ConvTranspose(_Windowed):
    """A transposed convolution, as `nnx.ConvTranspose`. The other options are those of `Linear`.

    Example:
        >>> formats = dict(weights=qjax.Int(8), activations=qjax.Int(8), target="tflite-micro")
        >>> up = qjax.layers.ConvTranspose(3, 2, 3, strides=2, **formats, rngs=nnx.Rngs(0))
        >>> up(qjax.layers.Quantize(target="tflite-micro")(jnp.ones((1, 4, 3)))).shape
        (1, 8, 2)
    """

    def geometry(self, x: Any) -> dict[str, Any]:
        return super().geometry(x) | {"transposed": True}


class BatchNorm(Linear):
    """A batch norm with no kernel before it to fold into. It freezes to a diagonal kernel.

    Args:
        norm: The number of features, or an `nnx.BatchNorm` whose settings and state to use.
        options: `activations`, `target` and `activation`, as in `Linear`.

    Example:
        >>> norm = qjax.layers.BatchNorm(1, activations=qjax.BIPOLAR, target="finn")
        >>> norm(qjax.layers.Quantize(target="finn")(jnp.array([[3.0], [5.0]]))).codes.tolist()
        [[-1], [1]]
    """

    def __init__(self, norm: int | nnx.BatchNorm, *, rngs: Any = None, **options: Any) -> None:
        features, given = (norm, True) if isinstance(norm, int) else (norm.num_features, norm)
        super().__init__((1, features), weights=INT8, batch_norm=given, **options, rngs=nnx.Rngs(0))
        self.kernel = None

    def geometry(self, x: Any) -> dict[str, Any]:
        return {"feature_group_count": self.norm.num_features} if len(x.shape) > 2 else {}

    def float_kernel(self, x: Any) -> jax.Array:
        rank, features = len(x.shape), self.norm.num_features
        return jnp.ones((1,) * (rank - 1) + (features,)) if rank > 2 else jnp.eye(features)
