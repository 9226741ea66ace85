"""Elementwise programs on each instruction set."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from qjax import kernels, ops
from qjax.kernels.cpu.operations import EMITTERS
from qjax.kernels.cpu.requantizing import Line
from qjax.kernels.program import OPERATIONS, ROW_REDUCTIONS, TABLE_OPERATIONS
from tests import oracles

pytestmark = pytest.mark.usefixtures("on_each_instruction_set")

ON_NUMBERS = "add sub mul div min max eq ne lt le gt ge"
ON_BITS = "and or xor shift_left shift_right_arithmetic shift_right_logical"


def awkward(dtype):
    if dtype == np.float32:
        halves = [0.49999997, 0.5, 1.5, 2.5, 127.5, 255.5, 8388607.5]
        sizes = [0, 1, 3.3, *halves, 40000, 2**31, 2**32, 1e30, np.inf]
        return np.float32([*sizes, *np.negative(sizes), np.nan])
    limits = np.iinfo(dtype)
    return np.array(
        [*range(-3, 10), 15, 16, 31, 32, 77, limits.min, limits.min + 1, limits.max]
    ).astype(dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.uint32, np.float32])
def test_operations_agree_with_xla_in_the_corners(dtype):
    is_float = dtype == np.float32
    a, b = (each.ravel() for each in np.meshgrid(awkward(dtype), awkward(dtype)))

    def everything(a, b):
        binary = ON_NUMBERS.split() + ([] if is_float else ON_BITS.split())
        unary = (
            ["floor", "ceil", "round_even", "round_away"]
            if is_float
            else ["not", "clz", "population_count"]
        )
        return [
            *(OPERATIONS[name](a, b) for name in binary),
            *(OPERATIONS[name](a) for name in [*unary, "neg"]),
            *(a.astype(other) for other in ("?", "i1", "u1", "i2", "i4", "u4", "f4")),
            *([] if is_float else [lax.mulhi(a, b)]),
            lax.clamp(b, a, a + b),
            jnp.where(a < b, jnp.abs(a), b),
        ]

    results = zip(kernels.pointwise(everything, a, b), jax.jit(everything)(a, b), strict=True)
    for number, (result, expected) in enumerate(results):
        np.testing.assert_array_equal(result, expected, f"result {number}", strict=True)


def test_every_operation_has_an_emitter():
    special = {"convert_element_type", "bitcast_convert_type", *TABLE_OPERATIONS, *ROW_REDUCTIONS}
    assert set(EMITTERS) == set(OPERATIONS) - special


@pytest.mark.parametrize(
    "shape", [(7,), (5, 1), (3, 1, 1), (3, 1, 7), (11, 3, 5, 1), (11, 1, 1, 7)]
)
def test_broadcasting(rng, shape):
    x, y = rng.integers(-99, 99, (11, 3, 5, 7), np.int32), rng.integers(-99, 99, shape, np.int32)
    np.testing.assert_array_equal(kernels.pointwise(lambda x, y: x * y - y, x, y), x * y - y)


def test_channel_sums(rng):
    x = rng.integers(-9, 9, (700, 31, 5)).astype(np.float32)
    doubled, sums = kernels.channel_sums(lambda x: (2 * x, (x, x * x)), x)
    np.testing.assert_array_equal(doubled, 2 * x)
    np.testing.assert_array_equal(sums, [x.sum((0, 1)), (x * x).sum((0, 1))])


@pytest.mark.parametrize("length", [1, 3, 12, 101])
def test_row_reductions(rng, length):
    x = rng.integers(0, 2**31 // length, (70, 3, length), np.uint32)
    x[0] = 2**31 - 1

    def passes(x):
        below = kernels.row_max(x) - x
        total = kernels.row_sum(below >> 1) + 7
        return below ^ total, total, kernels.row_sum(x)

    below = x.max(-1, keepdims=True) - x
    total = (below >> 1).sum(-1, keepdims=True) + 7
    expected = (below ^ total, total, np.minimum(x.sum(-1, keepdims=True), 2**31 - 1))
    for result, wanted in zip(kernels.pointwise(passes, x), expected, strict=True):
        np.testing.assert_array_equal(result, np.uint32(wanted), strict=True)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
def test_clipping_before_narrowing(rng, dtype):
    x, limits = rng.integers(-(2**31), 2**31, 999, np.int32) >> np.arange(999) % 32, np.iinfo(dtype)

    def narrow(x):
        return [jnp.clip(x, limits.min + n, limits.max).astype(dtype) for n in (-1, 0, 1)]

    for n, result in enumerate(kernels.pointwise(narrow, np.int32(x)), -1):
        np.testing.assert_array_equal(result, x.clip(limits.min + n, limits.max).astype(dtype))


@pytest.mark.parametrize(
    ("length", "dtype"),
    [(256, np.int8), (5, np.uint8), (40, np.int8), (300, np.int8), (513, np.int16), (9, bool)],
)
def test_take(rng, length, dtype):
    table, index = (
        rng.integers(0, 2 if dtype is bool else 999, length).astype(dtype),
        np.arange(-9, 600, dtype=np.int32),
    )
    result = kernels.pointwise(lambda index: kernels.take(table, index), index)
    np.testing.assert_array_equal(result, table.take(index, mode="clip"))


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
@pytest.mark.parametrize("features", [3, 5, 12, 40])
def test_take_on_less_than_a_vector(rng, dtype, features):
    table, x = rng.integers(-99, 99, 200).astype(dtype), rng.integers(0, 99, (1, 2), np.int8)
    kernel = rng.integers(0, 2, (2, features), np.int8)
    result = ops.dense(x, kernel, epilogue=lambda sums: kernels.take(table, sums))
    np.testing.assert_array_equal(result, table[np.int32(x) @ kernel])


@pytest.mark.parametrize("length", [1, 17, 255, 300])
def test_count_reached(rng, length):
    thresholds = np.sort(rng.integers(-200, 200, (3, length), np.int32))
    x = np.arange(-210, 210, dtype=np.int32)[:, None].repeat(3, 1)
    result = kernels.pointwise(lambda x: kernels.count_reached(thresholds, x), x)
    np.testing.assert_array_equal(result, (x[..., None] >= thresholds).sum(-1))


@pytest.mark.slow
@pytest.mark.parametrize("rounding", ["half_ceil", "double_ceil", "double"])
@pytest.mark.parametrize(
    ("shifts", "zero_point"), [((33, 42), -128), ((33, 42), 5), ((42, 46), -7), ((44, 50), 100)]
)
def test_requantizing_on_both_sides_of_every_threshold(
    rng, monkeypatch, on_each_instruction_set, rounding, shifts, zero_point
):
    """With few enough bits to drop, AVX-512 does this in floats."""
    multiplier, shift = rng.integers(2**30 + 1, 2**31, 37), rng.integers(*shifts, 37)
    # Round multipliers make many ties, and the largest one a large remainder.
    multiplier[:4] = 3 << 29, 5 << 28, 2**31 - 1, 2**30 + 2**24
    halves = np.arange(-130, 130)[:, None] - zero_point + 0.5
    nudges = np.array([-1, 0, 1])[:, None, None]
    near = np.int64(halves * 2.0**shift / multiplier) + nudges
    far = rng.integers(-(2**31), 2**31, (1, 260, 37)) >> np.arange(260)[:, None] % 12
    sums = np.int32(np.concatenate([near, far]))
    lines, exact = [], Line.exact
    monkeypatch.setattr(Line, "exact", lambda *args: lines.append(exact(*args)) or lines[-1])
    options = {"rounding": rounding, "zero_point": zero_point}
    result = kernels.pointwise(lambda x: ops.requantize(x, multiplier, shift, **options), sums)
    is_in_floats = on_each_instruction_set.rounds_down and shift.max() < 46
    assert any(lines) == is_in_floats
    expected = oracles.requantize(sums, multiplier, shift, rounding, zero_point, -128, 127)
    np.testing.assert_array_equal(result, expected)


def test_convolution_with_an_epilogue(rng):
    x, kernel = (
        rng.integers(-128, 128, (3, 50, 9), np.int8),
        rng.integers(-128, 128, (9, 27), np.int8),
    )
    skip, multiplier = rng.integers(-128, 128, (3, 50, 27), np.int8), rng.integers(2**30, 2**31, 27)
    result = ops.dense(
        x,
        kernel,
        epilogue=lambda sums: ops.requantize(sums + skip, multiplier, 39, rounding="double"),
    )
    sums = x.astype(int) @ kernel + skip
    np.testing.assert_array_equal(
        result, oracles.requantize(sums, multiplier, 39, "double", 0, -128, 127)
    )
