"""JVP and transpose rules of the kernel primitive. A float convolution's use kernels too."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from qjax.arrays import Array, is_integer, namespace
from qjax.kernels.fusion import fuse
from qjax.kernels.primitive import Kernel, kernel_p
from qjax.kernels.sources import Constant, Conv, KernelGradient
from qjax.kernels.transposed import conv_by_phases
from qjax.promotion import standard_promotion
from qjax.window import Window


def float_conv(
    x: Array,
    kernel: Array,
    window: Window,
    groups: int,
    zero_point: Any = 0,
    precision: lax.Precision | None = lax.Precision.HIGHEST,
) -> jax.Array:
    """The convolution of floats, to any order of derivative.

    `x` may hold integer codes with a `zero_point`. Derivatives have JAX's default precision.
    """
    # Under `shard_map`, the transpose of this cast is what sums a gradient across devices.
    x_axes, kernel_axes = (jax.typeof(each).manual_axis_type.varying for each in (x, kernel))
    if x_axes != kernel_axes:
        x = lax.pcast(x, tuple(kernel_axes - x_axes), to="varying")
        kernel = lax.pcast(kernel, tuple(x_axes - kernel_axes), to="varying")
    zeros = np.zeros(kernel.shape[-1], kernel.dtype)
    conv = Conv(window, groups, constant=Constant.if_compiling(kernel), precision=precision)
    return fuse(
        conv,
        (x, kernel, namespace(zero_point).asarray(zero_point, kernel.dtype).reshape(()), zeros),
    )


def _input_gradient(
    gradient: Array, kernel: Array, spatial: Sequence[int], window: Window, groups: int
) -> jax.Array:
    """A transposed convolution with the kernel flipped, and its channels and features swapped."""
    *taps, channels, features = kernel.shape
    swapped = kernel.reshape(*taps, channels, groups, features // groups).swapaxes(-1, -3)
    flipped = jnp.flip(swapped.reshape(*taps, -1, groups * channels), range(len(taps)))
    padding = tuple(
        (extent - 1 - low, size + low - 1 - (count - 1) * stride)
        for size, count, extent, stride, (low, _) in zip(
            spatial,
            gradient.shape[1:-1],
            window.extent,
            window.strides,
            window.padding,
            strict=True,
        )
    )
    return conv_by_phases(
        lambda part, phase: float_conv(gradient, part, phase, groups, precision=None),
        gradient.shape[1:-1],
        flipped,
        dataclasses.replace(window, padding=padding),
    )


def _bilinear(source: Conv | KernelGradient, x: Array, other: Array, zero_point: Any) -> jax.Array:
    if isinstance(source, Conv):
        return float_conv(x, other, source.window, source.groups, zero_point, None)
    return fuse(source, (x, other, zero_point))


@standard_promotion
def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, kernel: Kernel, **_: Any
) -> tuple[Any, Any]:
    kernel, primals = kernel.unpacked(primals)
    source = kernel.source
    moving = [n for n, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    is_exact = source is not None and is_integer(kernel.split(primals)[0][-1])
    if isinstance(source, Conv | KernelGradient) and not is_exact:
        # Float convolutions have no epilogue or bias, so the product rule is all there is.
        x, other, zero_point = primals[:3]
        pairs = [(tangents[0], other, np.zeros((), other.dtype)), (x, tangents[1], zero_point)]
        first, *others = (_bilinear(source, *pairs[n]) for n in moving)
        return kernel.bind(*primals), [sum(others, first)]

    def define(*values: Any) -> list[jax.Array]:
        changed = dict(zip(moving, values, strict=True))
        operands = [changed.get(n, primal) for n, primal in enumerate(primals)]
        fast = (lambda *own: fuse(source, own)) if source and is_exact else None
        return kernel.define(*operands, evaluate=fast)

    results = jax.jvp(define, [primals[n] for n in moving], [tangents[n] for n in moving])[1]
    return kernel.bind(*primals), results


@standard_promotion
def _transpose(
    cotangents: Sequence[Any], x: Any, other: Any, *constants: Any, kernel: Kernel, **_: Any
) -> Any:
    source, cotangent = kernel.source, ad.instantiate_zeros(cotangents[0])
    assert isinstance(source, Conv | KernelGradient)
    window, groups, rest = source.window, source.groups, [None] * len(constants)
    if ad.is_undefined_primal(x):
        gradient, weights = (cotangent, other) if isinstance(source, Conv) else (other, cotangent)
        return [_input_gradient(gradient, weights, x.aval.shape[1:-1], window, groups), None, *rest]
    adjoint = KernelGradient if isinstance(source, Conv) else Conv
    return [None, _bilinear(adjoint(window, groups), x, cotangent, constants[0]), *rest]


ad.primitive_jvps[kernel_p] = _jvp
ad.primitive_transposes[kernel_p] = _transpose
