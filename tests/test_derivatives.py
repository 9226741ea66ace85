"""Forward mode, second derivatives, and the derivatives of frozen and loaded networks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import qjax
from qjax import Grid, Int, layers, ops, steps
from qjax.network import Network, Node, Tensor
from tests.layers import zoo
from tests.ops import cases
from tests.sizes import usual


def like(tree, seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: np.float32(rng.normal(size=np.shape(x))), tree)


def flat(tree):
    return jnp.concatenate([jnp.ravel(each) for each in jax.tree.leaves(tree)])


def assert_near(actual, expected, share):
    assert np.linalg.norm(actual - expected) < share * np.linalg.norm(expected)


def derivatives(loss, point):
    """The gradient and a Hessian product, after checking that every mode agrees on them."""
    direction = like(point, 0)

    @jax.jit
    def all_modes(point):
        gradient, product = jax.jvp(jax.grad(loss), (point,), (direction,))
        slope, other = jax.value_and_grad(lambda p: jax.jvp(loss, (p,), (direction,))[1])(point)
        reverse = jax.grad(lambda p: flat(jax.grad(loss)(p)) @ flat(direction))(point)
        return slope, *map(flat, (gradient, product, other, reverse))

    slope, gradient, product, *others = jax.device_get(all_modes(point))
    assert slope == pytest.approx(float(gradient @ flat(direction)), rel=1e-3, abs=1e-4)
    for other in others:
        assert_near(other, product, 1e-3)
    return gradient, product


@pytest.mark.parametrize("name", usual(cases.DIFFERENTIABLE, "quantized conv"))
def test_every_mode_agrees_on_ops(name):
    function, *operands = cases.DIFFERENTIABLE[name]
    derivatives(lambda operands: cases.loss_of(function)(*operands), operands)


def test_an_estimator_is_differentiated_too():
    curvature = jax.grad(jax.grad(lambda x: ops.sign(x, ops.approx_sign)))
    assert [curvature(x) for x in (-0.25, 0.25, 2.0)] == [2, -2, 0]


@pytest.mark.parametrize("is_training", usual([False, True], True))
def test_a_layer_has_the_float_layers_second_derivatives(is_training):
    """In the input and all weights at once, and through a batch's statistics."""
    rngs, x = nnx.Rngs(0), like(np.empty((16, 3)), 1)
    layer = layers.Dense(
        3, 4, weights=Int(8), activations=Int(8), target="litert", batch_norm=True, rngs=rngs
    )
    layer.output.set_range(-6, 6)
    weights = {"x": x, "kernel": layer.kernel[...] * 3, "scale": np.float32([1, -0.8, 0.5, 0.9])}

    def loss(is_quantized, weights):
        own = nnx.clone(layer)
        own.kernel[...], own.norm.scale[...] = weights["kernel"], weights["scale"]
        if is_quantized:
            codes = ops.quantize(weights["x"], Grid(1 / 32, 0, Int(8)))
            y = own(codes, use_running_average=not is_training).dequantize()
        else:
            y = own.norm(weights["x"] @ weights["kernel"], use_running_average=not is_training)
        return jnp.square(y - like(y, 3)).sum()

    ours = derivatives(lambda weights: loss(True, weights), weights)
    for actual, expected in zip(ours, derivatives(lambda w: loss(False, w), weights), strict=True):
        assert_near(actual, expected, 0.05)


@pytest.mark.parametrize("name", usual(zoo.MODELS, "converted"))
@pytest.mark.parametrize("is_training", usual([False, True], False))
def test_every_mode_agrees_on_layers(name, is_training):
    model = zoo.calibrated(name)
    model.train() if is_training else model.eval()
    graph, parameters, rest = nnx.split(model, nnx.Param, ...)

    def loss(point):
        return jnp.sin(nnx.merge(graph, point[0], rest, copy=True)(point[1])).sum()

    derivatives(loss, (parameters, zoo.X))


@pytest.mark.parametrize("name", usual(zoo.MODELS, "branches"))
def test_a_frozen_network_has_its_models_derivatives(name):
    model = zoo.calibrated(name)
    network, weights = qjax.freeze(model, zoo.X), like(jax.eval_shape(model, zoo.X), 4)

    def gradient_and_product(function):
        gradient = jax.grad(lambda x: jnp.sin(function(x) + weights).sum())
        return jax.jit(lambda x: jax.jvp(gradient, (x,), (like(x, 0),)))(zoo.X)

    # Thresholds and the table of a user's function have lost the function that made them.
    share = {"low bit": 0.5, "moves": 0.2}.get(name, 0.1)
    for actual, expected in zip(*map(gradient_and_product, (network, model)), strict=True):
        assert_near(actual, expected, share)


def test_a_loaded_sine_has_a_cosine_for_its_slope(models):
    network = qjax.load(models / "tflite-micro/hello_world_int8.tflite", target="tflite-micro")
    x = np.float32([[0.5], [2.5], [3.0], [4.0], [5.5]])
    inner = jax.jit(lambda network, x: network(x).sum())
    for slopes in (jax.grad(inner, 1)(network, x), jax.jvp(network, (x,), (np.ones_like(x),))[1]):
        np.testing.assert_allclose(slopes, np.cos(x), atol=0.3)


def one_step(step, out=Grid(1.0, 0, Int(8))):  # noqa: B008
    grid = Grid(1.0, 0, Int(8))
    nodes = (
        Node(steps.Quantize.build("finn", grid), ("x",), Tensor.on("codes", (1, 2), grid)),
        Node(step, ("codes",), Tensor.on("own", (1, 2), out)),
        Node(steps.Dequantize.build(out), ("own",), Tensor("y", (1, 2))),
    )
    network = Network(nodes, (Tensor("x", (1, 2)),), ("y",), "finn")
    return lambda x: network(x).sum()


def test_raw_tables_and_single_thresholds_have_slopes():
    x, squares = np.float32([[-40, 24]]), np.int16(np.arange(-128, 128) ** 2)
    square = one_step(steps.Table.of_entries(squares, Int(8)), Grid(1.0, 0, Int(16)))
    np.testing.assert_allclose(jax.grad(square)(x), 2 * x)
    np.testing.assert_allclose(jax.hessian(square)(x).squeeze(), 2 * np.eye(2))
    step = steps.Threshold(np.int32([[-20], [-20]]), qjax.BIPOLAR, np.int32([1, -1]))
    slopes = jax.grad(one_step(step, Grid(1.0, 0, qjax.BIPOLAR)))(x)
    np.testing.assert_allclose(slopes, [[1, -1]] / np.sqrt(np.mean(x**2)), rtol=1e-6)


@pytest.mark.parametrize(
    ("step", "message"),
    [(steps.TopK(2), "only labels"), (steps.Function(jnp.invert, "invert"), "through 'own'")],
)
def test_a_network_without_a_gradient_says_so(step, message):
    with pytest.raises(TypeError, match=message):
        jax.grad(one_step(step))(np.float32([[1, 2]]))
