import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import qjax
from qjax import layers, ops
from qjax.layers.weights import quantize_kernel
from tests.layers.models import INT8, assert_freezes

UINT8 = qjax.Int(8, signed=False)


def random_input(rng, shape, format=INT8, zero_point=0, scale=0.02):
    codes = rng.choice(np.arange(format.min, format.max + 1, format.step), shape)
    grid = qjax.Grid(jnp.float32(scale), jnp.int32(zero_point), format)
    return qjax.QArray(jnp.asarray(codes, format.dtype), grid)


def set_norm(norm, rng):
    size = norm.num_features
    norm.scale[...] = jnp.float32([-1.3, 0.0, *rng.uniform(0.5, 2, size - 2)])
    norm.bias[...] = jnp.float32(rng.uniform(0.1, 0.5, size))
    norm.mean[...] = jnp.float32(rng.normal(0, 0.1, size))
    norm.var[...] = jnp.float32(rng.uniform(0.1, 1, size))


def float_surrogate(layer, x):
    """The layer as a textbook writes it, in `jax.lax` and plain autodiff."""
    kernel, quantizer, norm = layer.kernel[...], layer.output, layer.norm
    signs = jnp.where(norm.scale[...] < 0, -1, 1) if norm else 1
    rounded = quantize_kernel(kernel * signs, layer.weights).dequantize() * signs
    kernel = kernel + lax.stop_gradient(rounded - kernel)
    numbers = ("NHWC", "HWIO", "NHWC")
    if isinstance(layer, layers.Dense):
        y = x @ kernel
    elif isinstance(layer, layers.ConvTranspose):
        y = lax.conv_transpose(x, kernel, layer.strides, "SAME")
    else:
        edges = ((0, 0), (1, 1), (1, 1), (0, 0))
        x = jnp.pad(x, edges, constant_values=0.02 * (layer.pad_value or 0))
        groups = layer.feature_group_count
        y = lax.conv_general_dilated(x, kernel, layer.strides, "VALID", None, None, numbers, groups)
    y = y if layer.bias is None else y + layer.bias[...]
    y = norm(y) if norm else y
    if quantizer is None:
        return y
    low, high = quantizer.limits
    y = jnp.where(y <= low, low, jnp.where(y >= high, high, y))
    gain, grid = quantizer.log_gain[...], quantizer.grid()
    scale = grid.scale * 2 ** (gain - lax.stop_gradient(gain))
    if layer.estimator:
        return ops.sign(y / scale, layer.estimator) * scale
    whole = jnp.round(y / scale)
    levels = jnp.clip(whole, grid.format.min - grid.zero_point, grid.format.max - grid.zero_point)
    inside = jnp.where(levels == whole, y / scale, 0)
    return (inside + lax.stop_gradient(levels - inside)) * scale


conv = functools.partial(layers.Conv, 8, 6, (3, 3), padding=1)
BINARY = {"weights": qjax.BIPOLAR, "activations": qjax.BIPOLAR, "target": "finn"}
W8A8 = {"weights": INT8, "activations": INT8, "target": "tflite-micro"}
W3A3 = {"weights": qjax.Int(3), "activations": qjax.Int(3), "target": "finn"}
SUMS = {"weights": qjax.TERNARY, "activations": None, "target": "finn"}
NORM = {"batch_norm": True}
# The layer, its options, the input's format and zero point, and whether statistics are frozen.
CASES = {
    "batch": (conv, W8A8 | NORM | {"activation": "relu6", "use_bias": True}, INT8, -128, False),
    "frozen": (conv, W8A8 | NORM | {"strides": 2, "use_bias": True}, INT8, 5, True),
    "grouped": (
        conv,
        W3A3 | NORM | {"feature_group_count": 2, "activation": "relu"},
        UINT8,
        0,
        False,
    ),
    "binary": (conv, BINARY | NORM | {"pad_value": -1}, qjax.BIPOLAR, 0, False),
    "transposed": (functools.partial(layers.ConvTranspose, 8, 6, (3, 3), 2), W8A8, INT8, 3, False),
    "sums": (functools.partial(layers.Dense, 8, 6), SUMS | NORM, INT8, 0, False),
}


@pytest.mark.parametrize("case", CASES)
def test_gradients_and_statistics_equal_the_float_surrogate(case, rng):
    make, options, format, zero_point, is_frozen = CASES[case]
    layer, x = (
        make(**options, rngs=nnx.Rngs(0)),
        random_input(rng, (3, 5, 5, 8), format, zero_point),
    )
    if layer.norm:
        set_norm(layer.norm, rng)
    if layer.output:
        layer.output.set_range(-1.5, 1.5)
        layer.output.log_gain[...] += 0.3
    layer.set_attributes(use_running_average=is_frozen)

    def quantized(layer, values):
        return layer(qjax.QArray(x.codes, x.grid, values)).dequantize()

    def differentiate(function):
        def loss(layer, values):
            y = function(layer, values)
            return (y * np.random.default_rng(1).normal(size=y.shape)).sum()

        copy = nnx.clone(layer)
        gradients = nnx.jit(nnx.grad(loss, argnums=(0, 1)))(copy, x.dequantize())
        return jax.tree.leaves((gradients, nnx.state(copy.norm or {}, nnx.BatchStat)))

    for actual, expected in zip(
        differentiate(quantized), differentiate(float_surrogate), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * max(np.abs(expected).max(), 0.5))


@pytest.mark.parametrize("target", ["litert", "finn"])
def test_degenerate_channels_keep_their_meaning(target, rng):
    """Negative gain, zero gain, an all-zero channel, and tiny weights beside a bias of 1."""
    dense = layers.Dense(8, 5, **W8A8 | {"target": target}, batch_norm=True, rngs=nnx.Rngs(0))
    set_norm(dense.norm, rng)
    dense.kernel[...] = dense.kernel[...].at[:, 2].set(0).at[:, 3].set(1e-9)
    dense.norm.bias[...] = dense.norm.bias[...].at[3].set(1)
    dense.output.set_range(-4, 4)
    model = nnx.Sequential(layers.Quantize(target=target, range=(-2.56, 2.54)), dense)
    x = np.float32(rng.uniform(-1, 1, (16, 8)))
    network = assert_freezes(model, x)
    np.testing.assert_allclose(network(x), dense.norm(x @ dense.kernel[...]), atol=0.06)
    assert min(network.nodes[1].step.kernel_scale) > 0

    model.train()
    gradients = nnx.jit(nnx.grad(lambda model: (model(x).dequantize() ** 2).sum()))(model)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))


@pytest.mark.parametrize("pad_value", [-1, 0, 1])
def test_the_float_function_pads_as_the_layer_does(pad_value, rng):
    options = {"weights": qjax.BIPOLAR, "activations": None, "use_bias": False, "target": "finn"}
    layer = layers.Conv(2, 3, (3, 2), 2, **options, pad_value=pad_value, rngs=nnx.Rngs(0))
    layer.kernel[...] = jnp.sign(layer.kernel[...])
    x = qjax.QArray(np.int8(rng.choice([-1, 1], (2, 5, 5, 2))), qjax.Grid(0.3, 0, qjax.BIPOLAR))
    np.testing.assert_allclose(layer.real(x.dequantize()), layer(x).dequantize(), atol=1e-5)


@pytest.mark.parametrize(("pad_value", "corner"), [(0, 4), (1, 9), (-1, -1)])
def test_binary_padding(pad_value, corner):
    options = BINARY | {"activations": None, "kernel_init": nnx.initializers.ones}
    layer = layers.Conv(1, 1, (3, 3), **options, pad_value=pad_value, rngs=nnx.Rngs(0))
    network = qjax.freeze(
        nnx.Sequential(layers.Quantize(qjax.BIPOLAR, target="finn", range=(-1, 1)), layer),
        np.ones((1, 3, 3, 1)),
    )
    assert network.run_integer(np.ones((1, 3, 3, 1), np.int8))[0, 0, 0, 0] == corner


def test_a_16_bit_accumulator_cannot_overflow_and_the_weights_keep_their_size():
    options = SUMS | {"weights": INT8, "accumulator_bits": 16}
    dense = layers.Dense(32, 8, **options, rngs=nnx.Rngs(0))
    model = nnx.Sequential(layers.Quantize(UINT8, target="finn", range=(0, 1)), dense)
    step = qjax.freeze(model, np.ones((1, 32))).nodes[1].step
    worst = 255 * np.abs(np.int64(step.kernel)).sum(0)
    assert np.all(worst <= 2**15 - 1)
    assert np.all(worst > 0.9 * 2**15)
    assert np.all(
        np.abs(step.kernel * step.kernel_scale - dense.kernel[...])
        <= np.float32(step.kernel_scale) / 2
    )


@pytest.mark.parametrize("format", [qjax.Int(4), qjax.Int(6), qjax.BIPOLAR])
def test_weight_scales_suit_plain_pruned_and_empty_features(format, rng):
    kernel = np.float32(rng.normal(size=(2000, 3)) * [1, 1, 0])
    kernel[100:, 1] = 0
    rounded = quantize_kernel(kernel, format)
    assert np.all(rounded.scale > 0)
    np.testing.assert_array_equal(quantize_kernel(kernel[::-1], format).scale, rounded.scale)
    if format == qjax.BIPOLAR:
        np.testing.assert_allclose(rounded.scale, np.abs(kernel).mean(0), atol=1e-4)
    else:
        errors = (rounded.dequantize() - kernel)[:100].std(0)
        assert np.all(errors < 2.5 / 2**format.bits)


def test_16_by_8_sums_past_int32(rng):
    wide = {"activations": qjax.Int(16), "kernel_init": nnx.initializers.ones}
    dense = layers.Dense(1000, 2, **W8A8 | wide, rngs=nnx.Rngs(0))
    model = nnx.Sequential(layers.Quantize(qjax.Int(16), target="tflite-micro"), dense)
    x = np.float32(rng.uniform(0.9, 1, (4, 1000)))
    gradients = nnx.jit(nnx.grad(lambda model: model(x).dequantize()[0, 0]))(model)
    np.testing.assert_allclose(gradients["layers"][1]["kernel"][:, 0], x[0], atol=1e-4)
    np.testing.assert_allclose(assert_freezes(model, x)(x)[:, 0], x.sum(1), atol=0.03)


@pytest.mark.cpu
def test_sharding_metadata_reaches_the_parameters():
    names = {"kernel_metadata": {"out_sharding": (None, "model")}}
    with jax.set_mesh(jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Auto,))):
        dense = layers.Dense(4, 4, **W8A8, **names, rngs=nnx.Rngs(0))
    assert dense.kernel[...].sharding.spec == jax.P(None, "model")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "tflite"}, "target must be one of"),
        ({"weights": UINT8}, "weights must be a signed format"),
        ({"weights": qjax.BIPOLAR}, "bipolar weights"),
        ({"activations": 8}, "activations must be a format"),
        ({"activations": None}, "activations=None"),
        ({"activation": nnx.gelu}, "layers.Table"),
        (BINARY | {"activation": "relu"}, "every BIPOLAR code"),
        ({"feature_group_count": 4}, "feature_group_count"),
        ({"strides": (1, 1, 1)}, "strides"),
        ({"pad_value": 2}, "pad_value"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        conv(**W8A8 | options, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("shape", "format", "message"),
    [
        ((1, 4, 4, 8), None, "takes QArrays"),
        ((4, 4, 8), INT8, "kernel_size"),
        ((1, 4, 4, 3), INT8, "3 channels"),
        ((1, 4, 4, 8), qjax.BIPOLAR, "needs pad_value"),
        ((1, 4, 4, 8), qjax.Int(32), "at most 16 bits"),
    ],
)
def test_bad_inputs(shape, format, message):
    x = np.ones(shape, format.dtype if format else np.float32)
    with pytest.raises((TypeError, ValueError), match=message):
        conv(**BINARY, rngs=nnx.Rngs(0))(qjax.QArray(x, qjax.Grid(1.0, 0, format)) if format else x)
