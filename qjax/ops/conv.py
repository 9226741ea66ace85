"""Convolution, transposed convolution and dense layers, on floats, integers and `QArray`s."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from qjax import kernels
from qjax.arrays import Array, as_array, is_integer, namespace
from qjax.formats import BIPOLAR, INT32, TERNARY, Format
from qjax.ops.entry import op
from qjax.ops.sums import Coding, IntegerOperands
from qjax.qarray import Grid, QArray
from qjax.window import Padding, Sizes, Window


@op
def conv(
    x: Array | QArray,
    kernel: Array | QArray,
    *,
    strides: Sizes = 1,
    padding: Padding = "SAME",
    kernel_dilation: Sizes = 1,
    feature_group_count: int = 1,
    x_zero_point: Any = 0,
    kernel_zero_point: Any = 0,
    x_format: Format | None = None,
    kernel_format: Format | None = None,
    bias: Any = None,
    wide: bool = False,
    epilogue: kernels.Epilogue | None = None,
) -> Any:
    """`bias + Σ (x - x_zero_point) * (kernel - kernel_zero_point)` over each window.

    Padded positions add nothing. Integers give exact int32 sums and floats give floats. Two
    `QArray`s give a `QArray` of sums, with the gradient of the float convolution.

    Args:
        x: `(batch, *spatial, channels)`, with 1 to 3 spatial dimensions; 8- or 16-bit if integer.
        kernel: `(*window, channels / feature_group_count, features)`.
        strides: An int, or one for each spatial dimension.
        padding: `"SAME"`, `"VALID"` or a `(low, high)` pair for each spatial dimension.
        kernel_dilation: The spacing of the taps; 1 is dense.
        feature_group_count: How many independent groups the channels form.
        x_zero_point: One of `x`'s codes.
        kernel_zero_point: One of the kernel's codes, or one for each feature.
        x_format: A promise that `x` keeps to these codes. Fewer bits run faster and allow longer
            sums. The default is all that the dtype holds.
        kernel_format: The same for `kernel`.
        bias: `(features,)`. With integers, the caller keeps sum and bias together within int32.
        wide: Return a `Wide` of 64-bit sums. Without it, formats and shapes whose sums could pass
            int32 are refused.
        epilogue: A `jax.numpy` function of the sums, whose result is returned. Its elementwise
            part runs inside the kernel, so the sums never reach memory.

    Returns:
        `(batch, *output spatial, features)`.

    Example:
        >>> x, kernel = jnp.ones((1, 3, 3, 4), jnp.int8), jnp.full((3, 3, 4, 1), 100, jnp.int8)
        >>> ops.conv(x, kernel)[0, 0, :, 0].tolist()
        [1600, 2400, 1600]
    """
    x, kernel = _as_operand("x", x), _as_operand("kernel", kernel)
    spatial, taps = spatial_shapes(x.shape, kernel.shape, feature_group_count)
    window = Window.over(spatial, taps, strides, padding, kernel_dilation)
    coding = Coding(x_zero_point, kernel_zero_point, x_format, kernel_format)
    return _linear(x, kernel, window, feature_group_count, coding, bias, wide, epilogue)


@op
def dense(
    x: Array | QArray,
    kernel: Array | QArray,
    *,
    x_zero_point: Any = 0,
    kernel_zero_point: Any = 0,
    x_format: Format | None = None,
    kernel_format: Format | None = None,
    bias: Any = None,
    wide: bool = False,
    epilogue: kernels.Epilogue | None = None,
) -> Any:
    """`x @ kernel` for `x` `(..., channels)` and `kernel` `(channels, features)`.

    The other arguments are those of `conv`.

    Example:
        >>> ops.dense(jnp.uint8([[255, 255]]), jnp.int8([[127], [127]])).tolist()
        [[64770]]
    """
    x, kernel = _as_operand("x", x), _as_operand("kernel", kernel)
    if kernel.ndim != 2 or x.shape[-1:] != kernel.shape[:1] or 0 in kernel.shape:
        raise ValueError(
            f"kernel must have shape (channels, features) for x of shape (..., channels); "
            f"got kernel {kernel.shape} and x {x.shape}"
        )
    coding = Coding(x_zero_point, kernel_zero_point, x_format, kernel_format)
    if x.ndim == 1:
        row = _linear(_index(x, None), kernel, Window.over((), ()), 1, coding, bias, wide, None)
        return kernels.then(epilogue, _index(row, 0))
    window = Window.over(x.shape[1:-1], 1)
    if axes := (None,) * len(window.shape):
        kernel = kernels.derived(kernel, axes, functools.partial(_index, kernel, axes))
    return _linear(x, kernel, window, 1, coding, bias, wide, epilogue)


@op
def conv_transpose(
    x: Array | QArray,
    kernel: Array | QArray,
    *,
    strides: Sizes = 1,
    padding: Padding = "SAME",
    kernel_dilation: Sizes = 1,
    feature_group_count: int = 1,
    x_zero_point: Any = 0,
    kernel_zero_point: Any = 0,
    x_format: Format | None = None,
    kernel_format: Format | None = None,
    bias: Any = None,
    wide: bool = False,
    epilogue: kernels.Epilogue | None = None,
) -> Any:
    """Transposed convolution, as `lax.conv_transpose` and `nnx.ConvTranspose` define it.

    `x` is dilated by `strides`, padded by `padding` and convolved with `kernel`, which is not
    flipped. The other arguments are those of `conv`.

    Example:
        >>> x, kernel = jnp.int8([[[1], [2]]]), jnp.int8([[[10]], [[1]]])
        >>> ops.conv_transpose(x, kernel, strides=2)[0, :, 0].tolist()
        [1, 10, 2, 20]
    """
    x, kernel = _as_operand("x", x), _as_operand("kernel", kernel)
    spatial, taps = spatial_shapes(x.shape, kernel.shape, feature_group_count)
    window = Window.transposed(spatial, taps, strides, padding, kernel_dilation)
    coding = Coding(x_zero_point, kernel_zero_point, x_format, kernel_format)
    sums = _linear(x, kernel, window, feature_group_count, coding, bias, wide, None, True)
    return kernels.then(epilogue, sums)


def _linear(
    x: Any,
    kernel: Any,
    window: Window,
    groups: int,
    coding: Coding,
    bias: Any,
    wide: bool,
    epilogue: kernels.Epilogue | None,
    transposed: bool = False,
) -> Any:
    def slide(convolve: Callable[..., Any], weights: Array) -> Any:
        if transposed:
            return kernels.conv_by_phases(convolve, x.shape[1:-1], weights, window)
        return convolve(weights, window)

    def on_floats(values: Array, weights: Array) -> jax.Array:
        return slide(functools.partial(kernels.float_conv, values, groups=groups), weights)

    if not any(isinstance(each, QArray) or not is_integer(each) for each in (x, kernel)):
        operands = IntegerOperands.checked(x, kernel, coding, bias, wide)
        if transposed and operands.kernel_format == BIPOLAR:
            # A phase that no tap reaches gets weights of zero.
            operands = dataclasses.replace(operands, kernel_format=TERNARY)
        return slide(functools.partial(operands.sums, groups, epilogue), operands.kernel)

    if not coding.is_default or wide:
        raise ValueError(
            "x_zero_point, kernel_zero_point, x_format, kernel_format and wide are for integer "
            "arrays; floats have no use for them, and a QArray brings its own"
        )
    if isinstance(x, QArray) and isinstance(kernel, QArray):
        if jnp.size(x.scale) > 1:
            raise ValueError(f"x must have a single scale, got shape {jnp.shape(x.scale)}")
        own = Coding(x.zero_point, kernel.zero_point, x.format, kernel.format)
        sums = _linear(x.codes, kernel.codes, window, groups, own, bias, False, None, transposed)
        grid = Grid(kernels.multiply(x.scale, kernel.scale), 0, INT32)
        result = QArray.with_gradient(sums, grid, on_floats(x.dequantize(), kernel.dequantize()))
        return kernels.then(epilogue, result)

    x, kernel = (each.dequantize() if isinstance(each, QArray) else each for each in (x, kernel))
    if not all(jnp.issubdtype(each.dtype, jnp.floating) for each in (x, kernel)):
        raise TypeError(
            f"x and kernel must both hold integers or both floats, got {x.dtype} and {kernel.dtype}"
        )
    dtype = jnp.promote_types(x.dtype, kernel.dtype)
    # `astype` would copy NumPy weights, and eager calls would pack each copy again.
    sums = on_floats(x.astype(dtype), kernel if kernel.dtype == dtype else kernel.astype(dtype))
    return kernels.then(epilogue, sums if bias is None else sums + bias)


def spatial_shapes(
    x_shape: tuple[int, ...], kernel_shape: tuple[int, ...], groups: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Checks ranks, channels and groups, and returns the input's and window's spatial shapes."""
    if not 3 <= len(x_shape) <= 5:
        raise ValueError(
            f"x must have shape (batch, *spatial, channels) with 1 to 3 spatial dimensions, "
            f"got {x_shape}"
        )
    if len(kernel_shape) != len(x_shape) or math.prod(kernel_shape) == 0:
        raise ValueError(
            f"kernel must have shape (*window, channels / groups, features) with "
            f"{len(x_shape) - 2} window dimensions and none empty, got {kernel_shape}"
        )
    channels, features = x_shape[-1], kernel_shape[-1]
    if not isinstance(groups, int) or groups < 1 or channels % groups or features % groups:
        raise ValueError(
            f"feature_group_count must be a positive int that divides x's {channels} channels "
            f"and the kernel's {features} features, got {groups!r}"
        )
    if kernel_shape[-2] * groups != channels:
        raise ValueError(
            f"kernel has {kernel_shape[-2]} input channels, but x has {channels} channels and "
            f"feature_group_count is {groups}"
        )
    return x_shape[1:-1], kernel_shape[:-2]


def _as_operand(name: str, value: Any) -> Any:
    return value if isinstance(value, QArray) else as_array(name, value)


def _index(value: Any, index: Any) -> Any:
    """Adds or drops leading axes, which leaves a scale for each channel valid."""
    if isinstance(value, QArray):
        codes, carrier = _index((value.codes, value.carrier), index)
        return dataclasses.replace(value, codes=codes, carrier=carrier)
    return jax.tree.map(lambda array: namespace(array).array(array)[index], value)
