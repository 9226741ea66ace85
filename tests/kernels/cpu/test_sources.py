"""Each loop nest on each instruction set, on odd shapes, against NumPy."""

import jax
import numpy as np
import pytest

import qjax
from qjax import kernels, ops
from qjax.kernels.cpu import kernel_gradient, winograd
from qjax.kernels.cpu.direct import Direct
from qjax.kernels.cpu.nibbles import Nibbles
from qjax.kernels.cpu.split_lanes import SplitLanes
from qjax.kernels.sources import KernelGradient
from qjax.window import Window
from tests import oracles

pytestmark = pytest.mark.usefixtures("on_each_instruction_set")

INT8, UINT8, INT4 = qjax.Int(8), qjax.Int(8, signed=False), qjax.Int(4)

# The input's shape, the kernel's, strides, dilation, and the formats.
CONVOLUTIONS = {
    "three channels": ((2, 9, 11, 3), (3, 3, 3, 21), 2, 1, UINT8, INT8),
    "pointwise in chunks": ((1, 5, 3, 37), (1, 1, 37, 411), 1, 1, INT8, INT8),
    "strided pointwise": ((2, 7, 6, 9), (1, 1, 9, 5), 2, 1, INT8, UINT8),
    "one pixel": ((1, 1, 131), (1, 131, 70), 1, 1, INT8, INT8),
    "merged groups": ((1, 6, 7, 12), (2, 3, 3, 8), 1, 2, INT8, INT8),
    "odd groups": ((2, 19, 15), (5, 5, 33), 1, 1, qjax.Int(12), INT8),
    "3-D": ((1, 4, 5, 6, 5), (2, 3, 2, 5, 7), 1, 1, INT8, INT8),
    "sums that are widened": ((1, 5, 5, 301), (2, 2, 301, 19), 1, 1, INT4, INT4),
    "binary": ((2, 5, 7, 144), (3, 3, 72, 74), 1, 1, qjax.BIPOLAR, qjax.BIPOLAR),
    "binary, ragged words": ((2, 6, 5, 24), (3, 5, 24, 19), 2, 2, qjax.BIPOLAR, qjax.BIPOLAR),
    "few features": ((1, 9, 9, 75), (3, 3, 75, 7), 2, 1, INT8, INT8),
    "three features": ((2, 6, 7, 70), (3, 2, 70, 3), 1, 1, UINT8, INT8),
    "depthwise in chunks": ((1, 5, 9, 203), (5, 3, 1, 203), 1, 1, INT8, INT8),
    "depthwise in segments": ((1, 3, 150, 40), (3, 3, 1, 40), 1, 1, INT8, INT8),
    "depthwise, 3-D": ((2, 4, 5, 3, 5), (2, 3, 2, 1, 5), 1, 1, UINT8, INT4),
    "depthwise": ((2, 9, 13, 21), (3, 3, 1, 21), 2, 1, UINT8, INT8),
    "depthwise in digits": ((2, 5, 7, 75), (3, 3, 1, 75), 2, 1, INT8, INT8),
    "depthwise in rounds": ((1, 6, 5, 64), (5, 7, 1, 64), 1, 2, UINT8, INT8),
    "depthwise in one digit": ((3, 1, 65), (2, 1, 65), 1, 1, qjax.BIPOLAR, INT4),
    "depthwise, few channels": ((1, 40, 3), (11, 1, 3), 1, 2, INT8, INT8),
    "depthwise, 16 bits": ((1, 6, 6, 17), (5, 5, 1, 17), 1, 1, qjax.Int(16), INT8),
}


def check_conv(x, kernel, stride, dilation, x_format, kernel_format):
    rank, groups = x.ndim - 2, x.shape[-1] // kernel.shape[-2]
    padding, bias = (
        [(taps // 2, taps - 1) for taps in kernel.shape[:rank]],
        np.arange(kernel.shape[-1]),
    )
    result = ops.conv(
        x,
        kernel,
        strides=stride,
        padding=padding,
        kernel_dilation=dilation,
        feature_group_count=groups,
        x_zero_point=1,
        x_format=x_format,
        kernel_format=kernel_format,
        bias=bias,
    )
    expected = oracles.conv(
        x.astype(int) - 1, kernel, [stride] * rank, padding, [dilation] * rank, groups
    )
    np.testing.assert_array_equal(result, expected + bias)


@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_convolution(rng, case):
    x_shape, kernel_shape, *geometry, x_format, kernel_format = CONVOLUTIONS[case]
    x, kernel = (
        oracles.codes(rng, x_format, x_shape),
        oracles.codes(rng, kernel_format, kernel_shape),
    )
    check_conv(x, kernel, *geometry, x_format, kernel_format)


@pytest.mark.parametrize(("x_format", "x", "weight"), [(INT4, 7, -8), (qjax.BIPOLAR, 1, 1)])
def test_narrow_sums_do_not_overflow(x_format, x, weight):
    inputs, kernel = np.full((1, 3, 2400), x, np.int8), np.full((1, 2400, 33), weight, np.int8)
    check_conv(inputs, kernel, 1, 1, x_format, x_format)


@pytest.mark.parametrize("weight", [-128, -120, 119, 127])
def test_depthwise_digits_do_not_overflow(weight):
    x, kernel = np.full((1, 40, 64), 255, np.uint8), np.full((32, 1, 64), weight, np.int8)
    check_conv(x, kernel, 1, 1, UINT8, INT8)


@pytest.mark.parametrize("pad_value", [-1, 0])
def test_packed_bits_in_and_out(rng, pad_value):
    x, kernel = (oracles.codes(rng, qjax.BIPOLAR, s) for s in [(2, 5, 7, 48), (3, 3, 24, 208)])
    bits = ops.binary_conv(
        ops.pack_bits(x),
        ops.pack_kernel(kernel),
        pad_value=pad_value,
        feature_group_count=2,
        epilogue=ops.binarize,
    )
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=pad_value)
    sums = oracles.conv(padded, kernel, (1, 1), [(0, 0)] * 2, (1, 1), 2)
    np.testing.assert_array_equal(bits.words, np.packbits(sums > 0, -1, bitorder="little"))


@pytest.mark.parametrize(
    ("outputs", "x_shape", "kernel_shape", "dilation"),
    [
        (4, (2, 9, 7, 19), (3, 3, 19, 77), 1),
        (4, (1, 30, 10), (3, 5, 6), 3),
        (2, (1, 7, 10, 6), (3, 3, 3, 10), 2),
    ],
)
def test_winograd(rng, monkeypatch, outputs, x_shape, kernel_shape, dilation):
    choices = winograd.Winograd.choices

    def of_one_size(*args):
        return [
            p for p in choices(*args) if {t.outputs for t in p.tiling.transforms} == {1, outputs}
        ]

    monkeypatch.setattr(Direct, "choices", lambda *args: [])
    monkeypatch.setattr(winograd.Winograd, "choices", of_one_size)
    x, kernel = oracles.codes(rng, UINT8, x_shape), oracles.codes(rng, INT8, kernel_shape)
    check_conv(x, kernel, 1, dilation, UINT8, INT8)


@pytest.mark.parametrize(
    ("outputs", "x_shape", "kernel_shape"),
    [
        ((1, 2, 2), (2, 7, 9, 13), (3, 3, 13, 21)),
        ((1, 4, 1), (1, 9, 6, 20), (5, 2, 10, 34)),
        ((1, 1, 4), (1, 6, 11, 7), (3, 7, 7, 16)),
    ],
)
def test_winograd_on_narrow_formats(rng, monkeypatch, outputs, x_shape, kernel_shape):
    """The extreme codes make transformed values as large as they get."""
    choices = winograd.Winograd.choices

    def narrowest(*args):
        plans = [
            p for p in choices(*args) if tuple(t.outputs for t in p.tiling.transforms) == outputs
        ]
        depth = max(p.panels.tile.dot.depth for p in plans)
        return [p for p in plans if p.panels.tile.dot.depth == depth]

    monkeypatch.setattr(Direct, "choices", lambda *args: [])
    monkeypatch.setattr(winograd.Winograd, "choices", narrowest)
    x, kernel = (rng.choice(np.int8([-8, 7]), shape) for shape in (x_shape, kernel_shape))
    check_conv(x, kernel, 1, 1, INT4, INT4)


@pytest.mark.parametrize("encoding", [SplitLanes, Nibbles])
def test_steps_of_eight_channels(rng, monkeypatch, encoding):
    choices = Direct.choices

    def preferring(*args):
        plans = list(choices(*args))
        return [plan for plan in plans if isinstance(plan.panels.encoding, encoding)] or plans

    monkeypatch.setattr(Direct, "choices", preferring)
    x, kernel = oracles.codes(rng, UINT8, (2, 5, 3, 42)), oracles.codes(rng, INT4, (2, 2, 21, 38))
    check_conv(x, kernel, 1, 1, UINT8, INT4)
    x, kernel = np.full((1, 1, 70_000), 255, np.uint8), np.full((1, 70_000, 16), -8, np.int8)
    check_conv(x, kernel, 1, 1, UINT8, INT4)


@pytest.mark.parametrize("channels", [227, 228])
def test_sums_at_the_limit_of_the_large_winograd_tile(channels):
    x, kernel = (
        np.full((2, 12, 12, channels), -128, np.int8),
        np.full((3, 3, channels, 32), -128, np.int8),
    )
    check_conv(x, kernel, 1, 1, INT8, INT8)


@pytest.mark.parametrize(("channels", "features", "groups"), [(5, 21, 1), (3, 4, 3), (1, 1, 19)])
def test_float_convolution_and_kernel_gradient(rng, channels, features, groups):
    # Small integers make every float sum exact.
    x = rng.integers(-4, 5, (3, 21, 15, channels * groups)).astype(np.int8)
    kernel = rng.integers(-4, 5, (3, 3, channels, features * groups)).astype(np.float32)
    window = Window.over(x.shape[1:-1], 3, (1, 2), "SAME")
    geometry = (window.strides, window.padding, window.dilation, groups)
    result = kernels.float_conv(x, kernel, window, groups, zero_point=2)
    np.testing.assert_array_equal(result, oracles.conv(x - 2, kernel, *geometry))

    source = KernelGradient(window, groups)
    operands = (x, rng.integers(-4, 5, result.shape).astype(np.float32), np.float32(2))
    np.testing.assert_array_equal(kernels.fuse(source, operands), jax.jit(source)(*operands))


@pytest.mark.parametrize(("outputs", "groups", "dilation"), [(2, 2, 2), (4, 1, 1)])
def test_winograd_kernel_gradient(rng, monkeypatch, outputs, groups, dilation):
    def cycles(plan, call):
        return (
            1e6
            if plan.tiling and plan.tiling.total("outputs") == outputs**2 and plan.block.count == 6
            else 1e9
        )

    monkeypatch.setattr(kernel_gradient._Plan, "cycles", cycles)
    monkeypatch.delattr(kernel_gradient._Plan, "directly")
    x, gradient = (rng.integers(-1, 2, (3, 7, 9, n)).astype(np.float32) for n in (14, 22))
    source = KernelGradient(Window.over((7, 9), 3, 1, "SAME", dilation), groups)
    operands = (x, gradient, np.float32(1))
    np.testing.assert_array_equal(kernels.fuse(source, operands), jax.jit(source)(*operands))


@pytest.mark.parametrize(
    ("reducer", "shape", "size", "padding"),
    [("max", (2, 9, 11, 35), 3, 1), ("max", (1, 8, 6, 3), 2, 0), ("sum", (3, 13, 12, 19), 12, 0)],
)
def test_pools(rng, reducer, shape, size, padding):
    x, fill = (
        oracles.codes(rng, INT8, shape),
        np.array(-7, np.int8 if reducer == "max" else np.int32),
    )
    pool = kernels.Pool(Window.over(shape[1:-1], size, 2, padding), reducer)
    padded = np.pad(x, [(0, 0), (padding,) * 2, (padding,) * 2, (0, 0)], constant_values=fill)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (1, 2))[:, ::2, ::2]
    np.testing.assert_array_equal(
        kernels.fuse(pool, (x, fill)), getattr(windows, reducer)((-1, -2))
    )
