"""Whole models: every kind of layer learns, and what was trained is what is frozen."""

import functools
import logging

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import qjax
from qjax import layers, ops
from tests.layers.models import INT8, TARGETS, Residual, assert_freezes, images, train


@functools.cache
def trained(target):
    """Training with batch statistics barely depends on the target, so 8-bit ones share it."""
    if target == "finn":
        model = Residual(target, qjax.Int(2), qjax.Int(2))
    elif target == TARGETS[0]:
        model = Residual(target)
    else:
        return nnx.merge(nnx.graphdef(Residual(target)), nnx.state(trained(TARGETS[0])))
    losses = train(model)
    assert losses[-1] < losses[0] / 3
    return model


@pytest.mark.parametrize("target", TARGETS)
def test_evaluation_and_the_frozen_network_agree_at_every_layer(target):
    model, x = nnx.clone(trained(target)), images(200, seed=100)[0]
    model.eval()

    @jax.jit
    def all_codes(model, x):
        names, codes = {id(m): path[0] for path, m in nnx.iter_modules(model) if path}, {}
        with layers.watching(lambda layer, *seen: codes.update({names[id(layer)]: seen[-1].codes})):
            model(x)
        return codes

    network, expected = qjax.freeze(model, x[:3]), all_codes(model, x)
    frozen = network.intermediates(x)
    assert len(expected) == 5
    for name, codes in expected.items():
        np.testing.assert_array_equal(frozen[name], codes, name)
    assert all(
        np.issubdtype(leaf.dtype, np.integer) for leaf in jax.tree.leaves(network.nodes[1:-1])
    )


def test_training_with_frozen_statistics_differentiates_the_frozen_codes():
    model, x = nnx.clone(trained(TARGETS[0])), images(seed=100)[0]
    model.set_attributes(use_running_average=True)
    before = jax.tree.leaves(nnx.state(model))

    def loss(model):
        y = model(x).dequantize()
        return (y**2).sum(), y

    gradients, y = nnx.jit(nnx.grad(loss, has_aux=True))(model)
    np.testing.assert_array_equal(y, qjax.freeze(model, x)(x))
    assert all(np.any(leaf) for leaf in jax.tree.leaves(gradients))
    assert all(map(np.array_equal, before, jax.tree.leaves(nnx.state(model))))


class Branching(nnx.Module):
    def __init__(self, target="tflite-micro"):
        rngs = nnx.Rngs(0)
        common = {"weights": INT8, "activations": INT8, "target": target, "rngs": rngs}
        self.input = layers.Quantize(target=target)
        self.up = layers.ConvTranspose(3, 6, 2, 2, **common)
        self.table = layers.Table(lambda x: x * jnp.tanh(jax.nn.softplus(x)), INT8, target=target)
        self.pool = layers.AvgPool(3, 2, "SAME", target=target, count_include_pad=True)
        self.mean = layers.Mean(INT8, target=target, keepdims=True)
        self.gate = layers.Table(nnx.sigmoid, INT8, target=target)
        self.mul, self.subtract = (
            layers.Mul(INT8, target=target),
            layers.Subtract(INT8, target=target),
        )
        self.join = layers.Concatenate(INT8, target=target)
        self.clip = layers.Quantize(target=target, activation="relu6")
        self.dropout = layers.Dropout(0.1, rngs=rngs)
        self.head = layers.Dense(72, 4, **common)
        self.softmax = layers.Softmax(target=target)

    def __call__(self, x):
        x = self.input(x)
        y = self.pool(self.table(self.up(x)))
        y = self.subtract(self.mul(y, self.gate(self.mean(y))), y)
        y = self.dropout(self.clip(self.join(y, x)))
        return self.softmax(self.head(y.reshape(len(x.codes), -1)))


def hardware_layers():
    """The layers of a FINN accelerator, from one bit up."""
    rngs, uint2 = nnx.Rngs(0), qjax.Int(2, signed=False)
    conv = functools.partial(layers.Conv, kernel_size=3, target="finn", rngs=rngs)
    binary = {"weights": qjax.BIPOLAR, "batch_norm": True}
    return nnx.Sequential(
        layers.Quantize(target="finn"),
        layers.BatchNorm(3, activations=qjax.Int(4), target="finn"),
        conv(3, 16, activations=qjax.BIPOLAR, estimator=ops.swish_sign, **binary),
        layers.MaxPool(2, 1),
        conv(16, 16, activations=None, pad_value=1, **binary),
        layers.MultiThreshold(16, uint2, scale=0.5),
        layers.SumPool(2, 2, activations=uint2),
        layers.AvgPool(2, 1, target="finn"),
        layers.Mean(qjax.Int(4), target="finn"),
        layers.Dense(16, 4, weights=qjax.TERNARY, activations=None, target="finn", rngs=rngs),
    )


@pytest.mark.slow
@pytest.mark.parametrize("make", [Branching, hardware_layers])
def test_every_kind_of_layer_learns_and_freezes(make):
    model, (x, labels) = make(), images(200, seed=100, shape=(8, 3))
    before = jax.tree.leaves(nnx.state(model, nnx.Param))
    train(model, 60, shape=(8, 3))
    assert not any(map(np.array_equal, before, jax.tree.leaves(nnx.state(model, nnx.Param))))
    network = assert_freezes(model, x)
    assert np.mean(network(x).argmax(-1) == labels) > 0.75
    assert not any(isinstance(node.step, qjax.steps.Function) for node in network.nodes)


def test_learned_thresholds_compare_codes_as_their_real_values_compare(rng):
    x = qjax.QArray(np.arange(-128, 128, dtype=np.int8).reshape(-1, 1), qjax.Grid(0.1, 3, INT8))
    layer = layers.MultiThreshold(1, qjax.Int(4, signed=False))
    thresholds = np.float32([*rng.choice(x.dequantize().ravel(), 12), -99, 99, 0.123])
    layer.thresholds[...] = thresholds[None]
    expected = (np.asarray(x.dequantize()) >= thresholds).sum(-1)
    np.testing.assert_array_equal(layer(x).codes[:, 0], expected)
    np.testing.assert_array_equal(layer(x.dequantize()).codes[:, 0], expected)


def test_a_second_eager_call_compiles_nothing(caplog):
    layer = layers.Quantize(target="litert")
    for _ in range(2):
        layer(np.ones((2, 7), np.float32))
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        layer(np.zeros((2, 7), np.float32))
    assert not caplog.records


class LinenModel(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        wrap = nnx.bridge.to_linen
        options = {"weights": INT8, "activations": INT8, "target": "litert", "batch_norm": True}
        x = wrap(layers.Quantize, target="litert", skip_rng=True)(x, use_running_average=not train)
        return wrap(layers.Dense, 5, 4, **options)(x, use_running_average=not train).dequantize()


def test_layers_train_and_freeze_from_linen():
    model, (x, labels) = LinenModel(), images(64, shape=(5,))
    variables = jax.jit(model.init, static_argnums=2)(jax.random.key(0), x, True)

    @jax.jit
    def step(variables):
        def loss(params):
            y, state = model.apply(variables | {"params": params}, x, True, mutable="batch_stats")
            return optax.softmax_cross_entropy_with_integer_labels(y, labels).mean(), state

        (value, state), gradients = jax.value_and_grad(loss, has_aux=True)(variables["params"])
        params = jax.tree.map(lambda p, g: p - 0.1 * g, variables["params"], gradients)
        return variables | state | {"params": params}, value

    losses = []
    for _ in range(40):
        variables, loss = step(variables)
        losses.append(loss)
    assert losses[-1] < losses[0] / 2
    evaluate = functools.partial(model.apply, variables, train=False)
    np.testing.assert_array_equal(qjax.freeze(evaluate, x)(x), evaluate(x))
