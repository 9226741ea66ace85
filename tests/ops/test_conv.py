import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import qjax
from qjax import ops
from tests import oracles

INT8 = qjax.Int(8)
FORMATS = st.sampled_from([INT8, qjax.Int(8, signed=False), qjax.Int(3), qjax.BIPOLAR])


@st.composite
def geometries(draw):
    """The input's shape, the kernel's, and the options."""
    rank, groups = draw(st.integers(1, 3)), draw(st.sampled_from([1, 1, 2, 5]))

    def sizes(most):
        return draw(st.tuples(*[st.integers(1, most)] * rank))

    window, dilation, spare = sizes(4), sizes(2), sizes(24 // rank)
    spatial = [(k - 1) * d + n for k, d, n in zip(window, dilation, spare, strict=True)]
    channels, features = draw(st.integers(1, 20)), draw(st.integers(1, 40))
    options = {
        "strides": sizes(3),
        "padding": [(low - 1, high - 1) for low, high in zip(sizes(4), sizes(4), strict=True)],
        "kernel_dilation": dilation,
        "feature_group_count": groups,
    }
    x_shape = (draw(st.integers(1, 3)), *spatial, channels * groups)
    return x_shape, (*window, channels, features * groups), options


@settings(max_examples=25)
@given(geometries(), FORMATS, FORMATS, st.booleans())
def test_random_geometry(geometry, x_format, kernel_format, has_zero_points):
    (x_shape, kernel_shape, options), rng = geometry, np.random.default_rng(0)
    x, kernel = (
        oracles.codes(rng, x_format, x_shape),
        oracles.codes(rng, kernel_format, kernel_shape),
    )
    x_zero, kernel_zero = (
        has_zero_points * x_format.max,
        has_zero_points * kernel.reshape(-1, kernel_shape[-1])[0],
    )
    conv = functools.partial(
        ops.conv,
        x_zero_point=x_zero,
        kernel_zero_point=kernel_zero,
        x_format=x_format,
        kernel_format=kernel_format,
        **options,
    )
    expected = oracles.conv(
        x.astype(int) - x_zero, kernel.astype(int) - kernel_zero, *options.values()
    )
    np.testing.assert_array_equal(jax.jit(lambda x: conv(x, kernel))(x), expected)
    np.testing.assert_array_equal(jax.jit(conv)(x, kernel), expected)
    with qjax.portable():
        np.testing.assert_array_equal(jax.jit(conv)(x, kernel), expected)


@settings(max_examples=8)
@given(geometries())
def test_float_gradients_are_those_of_lax(geometry):
    (x_shape, kernel_shape, options), rng = geometry, np.random.default_rng(0)
    # Small integers make every float sum exact.
    x, kernel = (rng.integers(-2, 3, shape).astype(np.float32) for shape in (x_shape, kernel_shape))
    spatial = "HWD"[: x.ndim - 2]
    strides, padding, dilation, groups = options.values()
    layouts = (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C")

    def reference(x, kernel):
        return lax.conv_general_dilated(
            x, kernel, strides, padding, None, dilation, layouts, groups
        )

    def derivatives(conv, x, kernel):
        result, pull_back = jax.vjp(conv, x, kernel)
        return result, *pull_back(result % 3), jax.jvp(conv, (x, kernel), (x % 2, kernel % 2))[1]

    ours, theirs = (
        jax.jit(derivatives, static_argnums=0)(f, x, kernel)
        for f in (functools.partial(ops.conv, **options), reference)
    )
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


def test_second_derivatives(rng):
    x, kernel = (rng.integers(-2, 3, shape).astype(np.float32) for shape in [(1, 5, 2), (2, 2, 3)])

    def reference(x, kernel):
        return lax.conv_general_dilated(
            x, kernel, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")
        )

    def second(conv):
        first = jax.grad(lambda *args: (conv(*args) ** 2).sum(), (0, 1))
        return jax.jit(jax.grad(lambda *args: sum((g**2).sum() for g in first(*args)), (0, 1)))(
            x, kernel
        )

    jax.tree.map(np.testing.assert_array_equal, second(ops.conv), second(reference))


@pytest.mark.usefixtures("both_ways")
class TestPitfalls:
    def test_sums_pass_what_float32_holds(self):
        ones = np.full((1, 1041), 127, np.int8)
        assert ops.dense(ones, ones.T) == 16790289

    def test_no_16_bit_saturation(self):
        assert ops.dense(np.uint8([255, 255]), np.int8([[127], [127]])) == 64770

    def test_floats_keep_their_precision(self):
        assert ops.dense(np.float32([[2049]]), np.float32([[1]])) == 2049

    def test_int32_convolution(self):
        block = np.full((3, 3, 4), 127, np.int8)
        assert ops.conv(block[None], block[..., None], padding="VALID") == 580644

    def test_no_rare_off_by_one(self, rng):
        x, kernel = (
            oracles.codes(rng, INT8, (2, 30, 30, 8)),
            oracles.codes(rng, INT8, (3, 3, 8, 32)),
        )
        multiplier = rng.integers(2**30, 2**31, 32)
        result = ops.conv(
            x, kernel, epilogue=lambda sums: ops.requantize(sums, multiplier, 40, rounding="double")
        )
        sums = oracles.conv(x, kernel, (1, 1), [(1, 1)] * 2, (1, 1))
        np.testing.assert_array_equal(
            result, oracles.requantize(sums, multiplier, 40, "double", 0, -128, 127)
        )


@pytest.mark.usefixtures("both_ways")
@pytest.mark.parametrize(
    ("strides", "padding", "dilation"),
    [((2, 3), "SAME", 1), ((4, 2), "VALID", 2), ((2, 1), [(0, 3), (2, 1)], 1)],
)
def test_transposed(rng, strides, padding, dilation):
    x, kernel = oracles.codes(rng, INT8, (2, 4, 5, 3)), oracles.codes(rng, INT8, (3, 2, 3, 5))
    result = jax.jit(
        lambda x: ops.conv_transpose(
            x,
            kernel,
            strides=strides,
            padding=padding,
            kernel_dilation=dilation,
            x_zero_point=9,
            bias=np.arange(5),
        )
    )(x)
    expected = lax.conv_transpose(
        x - np.float32(9),
        np.float32(kernel),
        strides,
        padding,
        (dilation,) * 2,
        precision="highest",
    )
    np.testing.assert_array_equal(result, expected + np.arange(5))


@pytest.mark.usefixtures("both_ways")
def test_sums_past_int32_are_wide_or_refused(rng):
    x, kernel = oracles.codes(rng, qjax.Int(16), (3, 2000)), oracles.codes(rng, INT8, (2000, 4))
    x[0], kernel[:, 0], bias = -32768, -128, np.int64([2**40, -(2**40), 0, 5])
    with pytest.raises(ValueError, match="could overflow int32; pass wide=True"):
        ops.dense(x, kernel)
    result = ops.dense(x, kernel, x_zero_point=300, bias=bias, wide=True)
    np.testing.assert_array_equal(result.to_numpy(), (x.astype(int) - 300) @ kernel + bias)


@pytest.mark.usefixtures("both_ways")
def test_quantized_arrays_have_the_float_gradient(rng):
    x_grid, kernel_grid = qjax.Grid(0.5, 3, INT8), qjax.Grid(np.float32([1, 2, 4]), 0, INT8)
    x_codes, kernel_codes = oracles.codes(rng, INT8, (2, 7, 4)), oracles.codes(rng, INT8, (3, 4, 3))
    values = x_grid.values(x_codes), kernel_grid.values(kernel_codes)

    def total(x, kernel):
        operands = qjax.QArray(x_codes, x_grid, x), qjax.QArray(kernel_codes, kernel_grid, kernel)
        return ops.conv(*operands).dequantize().sum()

    expected = jax.jit(jax.value_and_grad(lambda *args: ops.conv(*args).sum(), (0, 1)))(*values)
    jax.tree.map(
        np.testing.assert_array_equal, jax.jit(jax.value_and_grad(total, (0, 1)))(*values), expected
    )


class TestTransformations:
    """One convolution with a residual in its epilogue, under each of JAX's transformations."""

    rng = np.random.default_rng(1)
    x, kernel = oracles.codes(rng, INT8, (4, 6, 7, 8)), oracles.codes(rng, INT8, (3, 3, 4, 8))
    sums = oracles.conv(x, kernel, (1, 1), [(1, 1)] * 2, (1, 1), 2)
    expected = oracles.requantize(sums + x, 3, 11, "half_even", 0, -128, 127)

    @staticmethod
    def conv(x, kernel=kernel):
        return ops.conv(
            x,
            kernel,
            feature_group_count=2,
            epilogue=lambda sums: ops.requantize(sums + x, 3, 11, rounding="half_even"),
        )

    def test_vmap_over_inputs(self):
        np.testing.assert_array_equal(
            jax.vmap(self.conv, 1, 1)(self.x[:, None])[:, 0], self.expected
        )
        np.testing.assert_array_equal(jax.vmap(self.conv)(self.x[:, None])[:, 0], self.expected)

    def test_vmap_over_kernels(self):
        results = jax.vmap(self.conv, (None, 0))(self.x, np.stack([0 * self.kernel, self.kernel]))
        np.testing.assert_array_equal(results[1], self.expected)

    def test_with_jit_disabled(self):
        with jax.disable_jit():
            np.testing.assert_array_equal(self.conv(self.x), self.expected)

    def test_in_64_bit_mode(self):
        with jax.enable_x64():
            np.testing.assert_array_equal(jax.jit(self.conv)(self.x), self.expected)

    def test_scan(self):
        np.testing.assert_array_equal(lax.map(self.conv, self.x[:, None])[:, 0], self.expected)

    def test_export_with_any_batch_size(self):
        shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 6, 7, 8"), np.int8)
        exported = jax.export.export(jax.jit(self.conv), platforms=["cpu", "cuda", "tpu"])(shape)
        np.testing.assert_array_equal(exported.call(self.x), self.expected)

    @pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
    @pytest.mark.cpu
    def test_two_device_mesh(self, axis_type):
        mesh = jax.make_mesh((2,), ("data",), (axis_type,), devices=jax.devices("cpu")[:2])
        x = jax.device_put(self.x, NamedSharding(mesh, P("data")))
        with jax.set_mesh(mesh):
            for conv in (
                self.conv,
                jax.shard_map(self.conv, in_specs=P("data"), out_specs=P("data")),
            ):
                compiled = jax.jit(conv).lower(x).compile()
                assert "all-gather" not in compiled.as_text()
                assert 'custom_call_target="qjax_' in compiled.as_text()
                np.testing.assert_array_equal(compiled(x), self.expected)

    @pytest.mark.cpu
    def test_gradients_on_a_mesh(self):
        mesh = jax.make_mesh(
            (2, 2), ("data", "model"), (AxisType.Auto,) * 2, devices=jax.devices("cpu")
        )
        x, kernel = np.float32(self.x % 3), np.float32(self.kernel % 3)
        gradients = jax.jit(
            jax.grad(lambda *args: (ops.conv(*args, feature_group_count=2) ** 2).sum(), (0, 1))
        )
        sharded = jax.device_put(x, NamedSharding(mesh, P("data")))
        assert "all-gather" not in gradients.lower(sharded, kernel).compile().as_text()
        jax.tree.map(
            np.testing.assert_array_equal, gradients(sharded, kernel), gradients(x, kernel)
        )

    @pytest.mark.cpu
    def test_the_switch_chooses_the_lowering(self):
        def custom_calls():
            lowered = jax.jit(self.conv).trace(self.x).lower(lowering_platforms=("cpu",))
            return lowered.as_text().count("custom_call @qjax_")

        assert custom_calls() == 1
        with qjax.portable():
            assert custom_calls() == 0


@pytest.mark.usefixtures("both_ways")
def test_any_function_can_be_an_epilogue(rng):
    x, kernel = oracles.codes(rng, INT8, (5, 9)), oracles.codes(rng, INT8, (9, 20))

    def epilogue(sums):
        halved = sums >> 1
        return {"best": halved.argmax(-1), "rest": (halved - halved.max(0)) % 7, "same": sums}

    expected = epilogue(x.astype(np.int32) @ kernel)
    jax.tree.map(np.testing.assert_array_equal, ops.dense(x, kernel, epilogue=epilogue), expected)


def test_gradient_through_an_epilogue(rng):
    x, kernel = oracles.codes(rng, qjax.Int(4), (5, 9)), oracles.codes(rng, qjax.Int(4), (9, 20))

    def total(scale):
        return ops.dense(x, kernel, epilogue=lambda sums: jax.nn.relu(sums * scale)).sum()

    assert jax.jit(jax.grad(total))(2.0) == np.maximum(x.astype(int) @ kernel, 0).sum()


def test_wide_dtypes_need_known_values_or_a_format():
    x, kernel = np.int64([[200, 3]]), np.int64([[-300], [1]])
    assert ops.dense(x, kernel) == -59997
    with pytest.raises(TypeError, match="x must have an 8- or 16-bit dtype when it is traced"):
        jax.jit(ops.dense)(x, kernel)


def test_binary_transposed_with_gaps(rng):
    x, kernel = (oracles.codes(rng, qjax.BIPOLAR, shape) for shape in [(1, 50, 64), (1, 64, 64)])
    result = ops.conv_transpose(
        x, kernel, strides=2, x_format=qjax.BIPOLAR, kernel_format=qjax.BIPOLAR
    )
    np.testing.assert_array_equal(result[:, ::2], x.astype(int) @ kernel[0])
    assert not result[:, 1::2].any()


def test_empty_batch():
    assert ops.conv(np.ones((0, 4, 3), np.int8), np.ones((3, 3, 2), np.int8)).shape == (0, 4, 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": jnp.ones((5, 4), jnp.int8)}, "x must have shape"),
        ({"x": np.full((1, 5, 5, 4), 70000)}, "x must fit in 16 bits"),
        ({"x": np.zeros((1, 5, 5, 4), np.int8), "x_format": qjax.BIPOLAR}, "only -1 and"),
        ({"x": np.ones((1, 5, 5, 4))}, "x and kernel must both"),
        ({"x": "image"}, "x must be an array"),
        ({"kernel": np.ones((3, 4, 6), np.int8)}, "kernel must have shape"),
        ({"kernel": np.ones((3, 3, 5, 6), np.int8)}, "kernel has 5 input channels"),
        ({"feature_group_count": 3}, "feature_group_count must"),
        ({"strides": 0}, "strides must"),
        ({"kernel_dilation": (1, 2, 3)}, "kernel_dilation must"),
        ({"padding": "FULL"}, "padding must"),
        ({"padding": "VALID", "kernel_dilation": 3}, "does not fit x's spatial shape"),
        ({"x_zero_point": 200}, "x_zero_point must lie in"),
        ({"kernel_zero_point": np.zeros(5, int)}, "kernel_zero_point must be"),
        ({"x_format": qjax.Int(2)}, "x_format is int2"),
        ({"bias": np.ones(5, int)}, "bias must have shape"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = {"x": np.full((1, 5, 5, 4), 3, np.int8), "kernel": np.ones((3, 3, 4, 6), np.int8)}
    with pytest.raises((TypeError, ValueError), match=message):
        ops.conv(**arguments | change)
