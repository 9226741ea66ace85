"""The CPU's plain XLA lowering, against the definition and NumPy."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qjax
from qjax import BIPOLAR, Int, kernels, ops
from qjax.window import Window
from tests import oracles

UINT8 = Int(8, signed=False)
FORMATS = st.sampled_from([Int(8), UINT8, Int(4), BIPOLAR, Int(10), Int(9, signed=False)])


@settings(max_examples=25)
@given(FORMATS, FORMATS, st.booleans(), st.integers(0, 2**31))
def test_any_geometry_equals_the_definition(x_format, kernel_format, is_constant, seed):
    rng = np.random.default_rng(seed)
    rank, groups, channels, features = map(int, rng.integers((0, 1, 1, 1), (4, 4, 7, 4)))
    shape, strides, dilation = (tuple(rng.integers(1, 3, rank).tolist()) for _ in range(3))
    padding = tuple(map(tuple, rng.integers(-1, 3, (rank, 2)).tolist()))
    x = oracles.codes(rng, x_format, (2, *[6] * rank, groups * channels))
    kernel = oracles.codes(rng, kernel_format, (*shape, channels, groups * features))
    constant = kernels.Constant(kernel) if is_constant else None
    window = Window(shape, strides, padding, dilation)
    conv = kernels.Conv(window, groups, x_format, kernel_format, constant)
    operands = (x, kernel, np.int32(x.flat[1]), rng.integers(-999, 999, kernel.shape[-1], "i4"))
    with qjax.portable():
        result = kernels.fuse(conv, operands)
    np.testing.assert_array_equal(result, jax.jit(conv)(*operands))


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize(
    ("taps", "channels", "groups"), [(1, 1025, 1), (1, 5000, 1), (3, 700, 2), (1100, 2, 1)]
)
def test_sums_beyond_float32_are_exact(rng, taps, channels, groups, is_constant):
    x = rng.integers(-128, -125, (3, taps + 1, channels * groups), np.int8)
    kernel = rng.integers(-128, -125, (taps, channels, 4), np.int8)
    x[0], kernel[..., 0] = -128, -128
    x[0, 0, 0] = kernel[0, 0, 0] = -127
    expected = oracles.conv(x, kernel, (1,), [(0, 0)], (1,), groups)
    assert (np.float32(expected) != expected).any()

    @jax.jit
    def convolve(x, traced):
        weights = kernel if is_constant else traced
        return ops.conv(x, weights, padding="VALID", feature_group_count=groups)

    with qjax.portable():
        np.testing.assert_array_equal(convolve(x, kernel), expected)


@pytest.mark.parametrize("groups", [1, 8])
def test_an_export_has_no_integer_or_grouped_convolution(groups):
    kernel = np.ones((3, 3, 8 // groups, 8), np.int8)
    convolve = jax.jit(lambda x: ops.conv(x, kernel, feature_group_count=groups))
    text = jax.export.export(convolve, platforms=["cpu"])(np.ones((1, 5, 5, 8), "i1")).mlir_module()
    lines = [line for line in text.splitlines() if "stablehlo.convolution" in line]
    assert len(lines) == (groups == 1)
    assert all("xf32>" in line for line in lines)
