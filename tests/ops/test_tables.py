import math
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ethosu.vela import lut as vela
from ethosu.vela.data_type import DataType

import qjax
from qjax import Grid, Int, ops
from qjax.steps import Table
from tests.steps.one_op import INT8, INT16, UINT8, Operand, all_codes, run_tflite


def grid_pairs(rng, format, count=50):
    """Inputs that reach 1 to 12, and outputs that hold from a tenth of the result to all of it."""
    for _ in range(count):
        reach = rng.uniform(1, 12)
        top = math.exp(reach * rng.uniform(0.1, 1))
        zero_points = rng.integers(format.min, format.max + 1, 2) * (format.bits == 8)
        scales = np.float32([reach, top]) / format.max
        yield [Grid(*pair, format) for pair in zip(scales, zero_points, strict=True)]


def lut_exp(x, source, result, target):
    zero_points = {"in_zero_point": source.zero_point, "out_zero_point": result.zero_point}
    return ops.lut_exp(x, source.scale, result.scale, target=target, **zero_points)


@pytest.mark.parametrize("format", [INT8, INT16])
@pytest.mark.parametrize("target", ["litert-reference", "litert"])
def test_exp_matches_litert(rng, format, target):
    x = all_codes(format)
    for source, result in grid_pairs(rng, format):
        expected = run_tflite(target, "EXP", [Operand(x, source, fed=True)], x.shape, result)
        np.testing.assert_array_equal(lut_exp(x, source, result, target), expected, strict=True)


@pytest.mark.parametrize("format", [INT8, UINT8, INT16])
def test_exp_matches_vela(rng, format, monkeypatch):
    monkeypatch.setattr(vela, "convert_to_lut", lambda op, values, name: np.int64(values))
    x, dtype = all_codes(format), getattr(DataType, format.dtype.name)

    def tensor(grid):
        numbers = types.SimpleNamespace(scale_f32=grid.scale, zero_point=grid.zero_point)
        return types.SimpleNamespace(quantization=numbers, dtype=dtype)

    for source, result in grid_pairs(rng, format):
        op = types.SimpleNamespace(ifm=tensor(source), ofm=tensor(result))
        if format.bits == 8:
            expected = vela.create_lut_8bit_op(op, math.exp, "exp")
        else:
            words = vela.create_lut_int16_op(op, math.exp, "exp")
            slope, base = np.repeat(np.divmod(words, 2**16), 128, axis=1)
            expected = base + (slope * (x & 127) + 64) // 128
        np.testing.assert_array_equal(lut_exp(x, source, result, "vela-legacy"), expected)


def test_packed_words_match_vela_on_negative_bases(monkeypatch):
    monkeypatch.setattr(vela, "convert_to_lut", lambda op, values, name: np.int64(values))
    grid = Grid(np.float32(1 / 9000), np.int64(0), INT16)
    numbers = types.SimpleNamespace(scale_f32=grid.scale, zero_point=grid.zero_point)
    tensor = types.SimpleNamespace(quantization=numbers)
    words = vela.create_lut_int16_op(types.SimpleNamespace(ifm=tensor, ofm=tensor), math.sin, "sin")
    table = ops.make_lut(math.sin, grid, grid, rule="vela-legacy")
    np.testing.assert_array_equal(ops.pack_lut(table, borrow=True), words.astype(np.uint32))
    base, slope = ops.pack_lut(table).view("<i2").reshape(512, 2).T
    np.testing.assert_array_equal([base, slope], [table[:-1], np.diff(table)])


@pytest.mark.parametrize(
    ("name", "kind", "format", "options"),
    [
        ("log", "LOG", INT8, {}),
        ("log", "LOG", INT16, {}),
        ("rsqrt", "RSQRT", INT16, {}),
        ("tanh", "TANH", INT8, {}),
        ("sigmoid", "LOGISTIC", INT8, {}),
        ("gelu", "GELU", INT8, {"table": "Gelu"}),
        ("gelu", "GELU", INT16, {"table": "Gelu"}),
        ("gelu_tanh", "GELU", INT8, {"table": "Gelu", "approximate": True}),
        ("gelu_tanh", "GELU", INT16, {"table": "Gelu", "approximate": True}),
    ],
)
def test_other_functions_match_litert(rng, name, kind, format, options):
    x = all_codes(format)
    x = x[x >= 0] if name == "rsqrt" else x
    for source, result in grid_pairs(rng, format, 20):
        result = Grid(source.scale * np.float32(rng.uniform(0.3, 2)), result.zero_point, format)
        result = {"tanh": Grid(2**-7, 0, INT8), "sigmoid": Grid(2**-8, -128, INT8)}.get(
            name, result
        )
        operands = [Operand(x, source, fed=True)]
        expected = run_tflite("litert-reference", kind, operands, x.shape, result, **options)
        table = ops.make_lut(name, source, result, rule="litert")
        np.testing.assert_array_equal(ops.lookup(x, table), expected)


def test_a_16_bit_table_is_not_all_zeros():
    grid = Grid(1 / 4096, 0, INT16)
    assert ops.lookup(np.int16(0), ops.make_lut("sigmoid", grid, grid, rule="litert")) == 2048


@pytest.mark.parametrize("format", [INT8, INT16])
def test_float32_overflow_gives_what_litert_gives(format):
    x, source, result = all_codes(format), Grid(120 / format.max, 0, format), Grid(0.1, 0, format)
    operands = [Operand(x, source, fed=True)]
    expected = run_tflite("litert-reference", "EXP", operands, x.shape, result)
    np.testing.assert_array_equal(lut_exp(x, source, result, "litert-reference"), expected)


@pytest.mark.usefixtures("both_ways")
@pytest.mark.parametrize("function", [math.exp, jnp.exp])
def test_python_functions_may_overflow(function):
    x, grid = all_codes(INT8), Grid(20.0, 0, INT8)
    codes = ops.lookup(x, ops.make_lut(function, grid, grid, rule="vela-legacy"))
    np.testing.assert_array_equal(codes, 127 * (x > 0))


@pytest.mark.parametrize("format", [Int(6), INT16])
@pytest.mark.parametrize(("function", "real"), [("silu", jax.nn.silu), (jnp.sin, jnp.sin)])
def test_a_table_trains_with_its_scales(format, function, real):
    x, scales = jnp.linspace(-3, 3, 41), jnp.array([4, 0.9]) / format.max

    def run(x, scales):
        q = ops.quantize(x, Grid(scales[0], 0, format))
        y = ops.apply_lut(q, function, Grid(scales[1], 0, format), rule="litert")
        return y.dequantize().sum(), (q.dequantize(), y.codes)

    (to_x, to_scales), (values, codes) = jax.jit(jax.grad(run, (0, 1), has_aux=True))(x, scales)
    np.testing.assert_array_equal(codes, run(x, scales)[1][1])
    steps = real(values) / scales[1]
    passes = (steps >= format.min - 0.5) & (steps <= format.max + 0.5)
    np.testing.assert_allclose(to_x, jax.vmap(jax.grad(real))(values) * passes, atol=1e-6)
    np.testing.assert_allclose(to_scales[1], (codes - steps * passes).sum(), atol=0.1)


@pytest.mark.parametrize("name", ["log", "rsqrt", "exp"])
def test_gradients_are_finite_outside_the_domain(name):
    def loss(x, scale):
        q = ops.quantize(x, Grid(1.0, 0, INT8))
        return ops.apply_lut(q, name, Grid(scale, 0, INT8), rule="litert").dequantize().sum()

    gradients = jax.jit(jax.grad(loss, (0, 1)))(jnp.array([-3.0, 0.0, 1.0, 120.0]), 0.1)
    assert all(np.isfinite(each).all() for each in gradients)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.lut_exp(np.int32([1]), 1, 1, target="litert"), "x must hold int8"),
        (lambda: ops.lut_exp(np.int8([1]), 1, 1, target="vela"), "target must be"),
        (lambda: ops.lut_exp(np.int8([1]), -1, 1, target="litert"), "scale must be positive"),
        (
            lambda: ops.lut_exp(np.int16([1]), 1, 1, target="litert", out_zero_point=3),
            "zero_point must be 0",
        ),
        (lambda: ops.lookup(np.int16([1]), np.zeros(256, np.int16)), "table must have shape"),
        (lambda: ops.make_lut("cos", *[Grid(1, 0, INT8)] * 2, rule="litert"), "function must be"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("format", [qjax.Int(8), qjax.Int(16)])
def test_a_jax_function_never_runs_in_a_host_callback(format):
    calls = []

    def function(x):
        calls.append(x)
        return jnp.tanh(x * x / 3 + x) * 2

    def tables(scale):
        grids = qjax.Grid(scale, 0, format), qjax.Grid(2.5 / format.max, 0, format)
        return ops.make_lut(function, *grids, rule="litert"), Table.build(
            "litert", function, *grids
        )

    scale = np.float32(4 / format.max)
    compiled = jax.jit(tables).lower(scale).compile()
    calls.clear()
    results = jax.block_until_ready(compiled(scale))
    assert not calls
    jax.tree.map(np.testing.assert_array_equal, results, tables(scale))
    x = np.linspace(format.min, format.max + (format.bits > 8), len(results[0])) * scale
    expected = np.tanh(x * x / 3 + x) * 2 / 2.5 * format.max
    np.testing.assert_allclose(results[0], expected, atol=0.51 if format.bits == 8 else 3)


def test_a_jax_function_that_cannot_be_traced_needs_known_scales():
    def table(scale):
        grid = qjax.Grid(scale, 0, qjax.Int(8))
        return ops.make_lut(lambda x: jnp.sqrt(x) if x > 0 else 0, grid, grid, rule="litert")

    assert table(1.0)[[0, 128 + 49]].tolist() == [0, 7]
    with pytest.raises(TypeError, match="calls JAX but cannot be traced"):
        jax.jit(table)(1.0)
