"""Whole networks on an accelerator: they train there, and give the CPU's codes."""

import jax
import numpy as np
import pytest
from flax import nnx

import qjax
from qjax.demo import data, recipe
from tests.kernels.gpu.cases import needs_accelerator, on_cpu
from tests.layers import models, zoo

pytestmark = needs_accelerator


def assert_gives_the_cpus_codes(network, x):
    with jax.default_device(jax.devices("cpu")[0]):
        expected, outputs = network.intermediates(x), network(x)
    for name, codes in network.intermediates(x).items():
        assert codes.devices() != expected[name].devices()
        np.testing.assert_array_equal(codes, expected[name], err_msg=name)
    np.testing.assert_array_equal(network(x), outputs)
    with qjax.portable():
        np.testing.assert_array_equal(network(x), outputs)


def assert_freezes_alike_on_the_cpu(model, network, x):
    cpu = jax.devices("cpu")[0]
    with jax.default_device(cpu):
        expected = qjax.freeze(jax.device_put(model, cpu), x).intermediates(x)
    jax.tree.map(np.testing.assert_array_equal, network.intermediates(x), expected)


@pytest.mark.parametrize(
    ("target", "bits"),
    [*((target, 8) for target in models.TARGETS), ("finn", 2), ("tflite-micro", 16)],
)
def test_a_residual_network(target, bits):
    model = models.Residual(target, qjax.Int(min(bits, 8)), qjax.Int(bits))
    losses = models.train(model, count=256)
    assert losses[-1] < losses[0] / 2
    x, _ = models.images(256, seed=100)
    network = models.assert_freezes(model, x)
    assert_gives_the_cpus_codes(network, x)
    assert_freezes_alike_on_the_cpu(model, network, x)


@pytest.mark.parametrize("name", zoo.MODELS)
def test_every_kind_of_layer_and_its_gradient(name):
    model, x = zoo.calibrated(name), zoo.LARGE_X
    network = models.assert_freezes(model, x)
    assert_gives_the_cpus_codes(network, x)
    gradient = jax.grad(lambda x: jax.numpy.sin(network(x)).sum())
    with jax.default_matmul_precision("highest"):
        actual, expected = jax.jit(gradient)(x), np.asarray(on_cpu(gradient, x))
    assert np.linalg.norm(np.asarray(actual) - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("bits", [8, 4, 1])
def test_the_demo(bits):
    training, test = data.digits()
    model = recipe.QuantizedCNN(training.images.shape[1:], 10, bits, nnx.Rngs(0))
    recipe.train(model, training, epochs=10, seed=0)
    network = models.assert_freezes(model, test.images)
    assert recipe.accuracy(np.asarray(network(test.images)), test) > 0.9
    assert_gives_the_cpus_codes(network, test.images)
    assert_freezes_alike_on_the_cpu(model, network, test.images)
