"""Values of ±1 packed into bits, and OpenVINO's binary convolution on them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qjax import kernels
from qjax.arrays import Array, as_array, namespace
from qjax.explicit import by_batch, replicated
from qjax.formats import BIPOLAR
from qjax.ops.conv import conv, spatial_shapes
from qjax.ops.entry import op
from qjax.ops.quantize import quantize
from qjax.qarray import Grid, QArray, real_values
from qjax.window import Padding, Sizes, Window


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PackedBits:
    """Values of ±1, eight channels to a byte, least significant bit first. A set bit is +1.

    Attributes:
        words: uint8. Bits past the last channel are 0.
        channels: How many values lie along the packed axis.
        axis: The packed axis: -1 for activations, -2 for a kernel.

    Example:
        >>> ops.pack_bits(jnp.ones((2, 33))).shape
        (2, 33)
    """

    words: Any
    channels: int = dataclasses.field(metadata={"static": True})
    axis: int = dataclasses.field(default=-1, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values."""
        shape = list(self.words.shape)
        shape[self.axis] = self.channels
        return tuple(shape)

    @property
    def ndim(self) -> int:
        return self.words.ndim


@op
def pack_bits(x: Array | QArray) -> PackedBits:
    """Packs the last axis. `x >= 0` and `True` are +1; unsigned integers are refused.

    Example:
        >>> ops.pack_bits(jnp.array([0.0, -0.0, -3.0, 2.0])).words.tolist()
        [11]
    """
    return _pack("x", x, -1)


def pack_kernel(kernel: Array | QArray) -> PackedBits:
    """Packs the input channels of a kernel `(*window, channels / groups, features)`.

    Example:
        >>> ops.pack_kernel(np.ones((3, 3, 20, 5))).words.shape
        (3, 3, 3, 5)
    """
    return _pack("kernel", replicated(kernel), -2)


def unpack_bits(bits: PackedBits) -> Array:
    """The values of `pack_bits` or `pack_kernel`, as int8 -1 and +1.

    Example:
        >>> ops.unpack_bits(ops.pack_bits(jnp.array([True, False]))).tolist()
        [1, -1]
    """
    if not isinstance(bits, PackedBits):
        raise TypeError(f"bits must come from pack_bits or pack_kernel, got {type(bits).__name__}")
    words = by_batch(bits.words) if bits.axis == -1 else replicated(bits.words)
    return kernels.signs(words, bits.channels, bits.axis)


@op
def binarize(x: Array, thresholds: Any = 0, mask: Any = True) -> PackedBits:
    """OpenVINO's last post-op: `(x > thresholds) == mask`, packed. The comparison is strict.

    Args:
        x: `(..., channels)`.
        thresholds: A scalar, or one for each channel.
        mask: Booleans likewise. Where it is false, the bit is set if `x` is not above.

    Example:
        >>> ops.unpack_bits(ops.binarize(jnp.int32([1, 1]), 1, np.array([True, False]))).tolist()
        [-1, 1]
    """
    x, thresholds, mask = (
        as_array("x", x),
        as_array("thresholds", thresholds),
        as_array("mask", mask),
    )
    for name, value in {"thresholds": thresholds, "mask": mask}.items():
        if value.shape not in ((), (1,), x.shape[-1:]):
            raise ValueError(
                f"{name} must be a scalar or of shape {x.shape[-1:]}, got {value.shape}"
            )
    if mask.dtype != bool:
        raise TypeError(f"mask must hold booleans, got dtype {mask.dtype}")
    # Scalars would be baked into the kernel as literals, so each new value would recompile it.
    return _binarize(x, thresholds.reshape(-1), mask.reshape(-1))


@kernels.elementwise
def _binarize(x: jax.Array, thresholds: jax.Array, mask: jax.Array) -> PackedBits:
    return pack_bits((x > thresholds) == mask)


@op
def binary_conv(
    bits: PackedBits | QArray | Array,
    packed_kernel: PackedBits | QArray | Array,
    *,
    pad_value: int,
    strides: Sizes = 1,
    padding: Padding = "SAME",
    kernel_dilation: Sizes = 1,
    feature_group_count: int = 1,
    epilogue: kernels.Epilogue | None = None,
) -> Any:
    """The convolution of ±1 values: matching bits minus differing bits, as int32.

    To train, pass both operands unpacked. `BIPOLAR` `QArray`s give a `QArray` of the same sums,
    and floats give the sums of their signs as floats, with the clipped estimator's gradient.

    Args:
        bits: `(batch, *spatial, channels)` from `pack_bits`, with 1 to 3 spatial dimensions.
        packed_kernel: `(*window, channels / groups, features)` from `pack_kernel`.
        pad_value: What padded positions hold: -1, +1, or 0 to leave them out.
        strides: As in `conv`, like `padding`, `kernel_dilation` and `feature_group_count`.
        epilogue: A `jax.numpy` function of the sums. End it with `binarize` to stay packed.

    Example:
        >>> x, kernel = ops.pack_bits(np.ones((1, 3, 3, 1))), ops.pack_kernel(np.ones((3, 3, 1, 1)))
        >>> [ops.binary_conv(x, kernel, pad_value=p)[0, 0, 0, 0].item() for p in (0, 1, -1)]
        [4, 9, -1]
    """
    if pad_value not in (-1, 0, 1):
        raise ValueError(f"pad_value must be -1, 0 or 1, got {pad_value!r}")
    if isinstance(bits, PackedBits) or isinstance(packed_kernel, PackedBits):
        x, kernel = _packed("bits", bits, -1), _packed("packed_kernel", packed_kernel, -2)
        spatial, taps = spatial_shapes(x.shape, kernel.shape, feature_group_count)
        window = Window.over(spatial, taps, strides, padding, kernel_dilation)
        return _convolve_packed(x, kernel, window, feature_group_count, int(pad_value), epilogue)

    signs, weights = _bipolar("bits", bits), _bipolar("packed_kernel", packed_kernel)
    if pad_value:
        spatial, taps = spatial_shapes(signs.shape, weights.shape, feature_group_count)
        edges = Window.over(spatial, taps, strides, padding, kernel_dilation).padding
        signs, padding = _pad(signs, [(0, 0), *edges, (0, 0)], int(pad_value)), "VALID"
    sums = conv(
        signs,
        weights,
        strides=strides,
        padding=padding,
        kernel_dilation=kernel_dilation,
        feature_group_count=feature_group_count,
    )
    sums = sums if isinstance(bits, QArray) else sums.dequantize()
    return kernels.then(epilogue, sums)


def _convolve_packed(
    x: PackedBits,
    packed_kernel: PackedBits,
    window: Window,
    groups: int,
    pad_value: int,
    epilogue: kernels.Epilogue | None,
) -> Any:
    def unpack() -> tuple[Array, Array]:
        kernel = unpack_bits(packed_kernel)
        return kernel, kernel.sum(tuple(range(kernel.ndim - 1)), np.int32)

    kernel, totals = kernels.derived(packed_kernel.words, packed_kernel.shape, unpack)
    is_packed = packed_kernel.channels % 8 == 0
    constant = kernels.Constant.if_compiling(kernel)
    source = kernels.Conv(window, groups, BIPOLAR, BIPOLAR, constant, is_packed=is_packed)
    # Padding holds the zero point, which the bias then adds back to every tap.
    bias = pad_value * totals
    codes = x.words if is_packed else unpack_bits(x)
    return kernels.fuse(source, (codes, kernel, np.int32(pad_value), bias), epilogue)


def _pack(name: str, x: Any, axis: int) -> PackedBits:
    x = x.codes if isinstance(x, QArray) and x.format == BIPOLAR else real_values(name, x)
    if jnp.issubdtype(x.dtype, jnp.unsignedinteger):
        raise TypeError(f"{name} is {x.dtype}, so every value would be +1; pass `{name} > 0`")
    if x.ndim < -axis:
        raise ValueError(f"{name} must have at least {-axis} dimensions, got shape {x.shape}")

    if axis == -1:
        words = _pack_channels(x)
    else:
        words = namespace(x).packbits(_is_set(x), axis, bitorder="little")
    return PackedBits(words, x.shape[axis], axis)


def _is_set(x: Array) -> Array:
    return x if x.dtype == bool else x >= 0


@kernels.elementwise
def _pack_channels(x: jax.Array) -> jax.Array:
    return kernels.pack(_is_set(x))


def _packed(name: str, bits: Any, axis: int) -> PackedBits:
    if not isinstance(bits, PackedBits) or bits.axis != axis:
        raise TypeError(f"{name} must come from {'pack_bits' if axis == -1 else 'pack_kernel'}")
    return bits


def _bipolar(name: str, x: Any) -> QArray:
    if isinstance(x, QArray):
        if x.format != BIPOLAR:
            raise TypeError(f"{name} must be BIPOLAR, got a QArray of {x.format}")
        return x
    if not jnp.issubdtype((x := as_array(name, x)).dtype, jnp.floating):
        raise TypeError(f"{name} must be packed, floats or a QArray, got dtype {x.dtype}")
    return quantize(x, Grid(1.0, 0, BIPOLAR))


def _pad(x: QArray, edges: list[tuple[int, int]], code: int) -> QArray:
    values = jnp.pad(x.dequantize(), edges, constant_values=code * jnp.squeeze(x.scale))
    return QArray(jnp.pad(x.codes, edges, constant_values=code), x.grid, values)
