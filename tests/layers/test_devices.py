"""Data parallelism, against one device."""

import functools
import socket
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding

import qjax
from qjax import layers, ops
from tests.layers.models import INT8, images, loss_of

pytestmark = pytest.mark.cpu
X, LABELS = images(24, shape=(4, 4, 3))
COMMON = {"weights": INT8, "activations": INT8, "target": "litert"}


def make_model():
    return nnx.Sequential(
        layers.Quantize(target="litert"),
        layers.Conv(3, 4, (3, 3), batch_norm=True, activation="relu", **COMMON, rngs=nnx.Rngs(0)),
        functools.partial(ops.max_pool, window_shape=2, strides=2),
        layers.Mean(INT8, target="litert"),
        layers.Dense(4, 4, **COMMON, rngs=nnx.Rngs(1)),
    )


GRAPH = nnx.graphdef(make_model())


@jax.jit
def step(state, x, labels):
    model = nnx.merge(GRAPH, state, copy=True)
    nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param).update(
        model, nnx.grad(loss_of)(model, x, labels)
    )
    return nnx.state(model)


@jax.jit
def evaluate(state, x):
    return nnx.view(nnx.merge(GRAPH, state), use_running_average=True)(x).dequantize()


@functools.cache
def on_one_device():
    before = jax.device_get(nnx.state(make_model()))
    after = jax.device_get(step(before, X, LABELS))
    network = qjax.freeze(nnx.merge(GRAPH, after), X)
    return before, after, network, np.asarray(network(X))


def check(mesh):
    def place(tree, *spec):
        sharding = NamedSharding(mesh, jax.P(*spec))
        return jax.tree.map(
            lambda a: jax.make_array_from_callback(a.shape, sharding, lambda at: np.asarray(a)[at]),
            tree,
        )

    before, after, network, logits = on_one_device()
    with jax.set_mesh(mesh):
        x, labels = place((X, LABELS), "data")
        compiled = step.lower(place(before), x, labels).compile()
        assert "all-reduce" in compiled.as_text()
        assert "all-gather" not in compiled.as_text()
        stepped = compiled(place(before), x, labels)
        for actual, expected in zip(*map(jax.tree.leaves, (stepped, after)), strict=True):
            for shard in actual.addressable_shards:
                np.testing.assert_allclose(shard.data, expected, rtol=1e-5, atol=1e-6)
        for result in (evaluate(place(after), x), network(x)):
            for shard in result.addressable_shards:
                assert len(shard.data) == len(X) // mesh.size
                np.testing.assert_array_equal(shard.data, logits[shard.index])


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_four_devices_agree_with_one(axis_type):
    check(jax.make_mesh((4,), ("data",), (axis_type,)))


def test_shard_map_agrees_with_one_device():
    def local_step(state, x, labels):
        model = nnx.merge(GRAPH, state, copy=True)
        gradients = nnx.grad(lambda model: jax.lax.pmean(loss_of(model, x, labels), "data"))(model)
        nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param).update(model, gradients)
        return nnx.state(model)

    (before, after, *_), data = on_one_device(), jax.P("data")
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    mapped = jax.shard_map(local_step, mesh=mesh, in_specs=(jax.P(), data, data), out_specs=jax.P())
    stepped = jax.jit(mapped)(before, X, LABELS)
    for actual, expected in zip(*map(jax.tree.leaves, (stepped, after)), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
def test_two_processes_agree_with_one(request):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.layers.distributed", address]
    processes = [
        subprocess.Popen(
            [*command, n], cwd=request.config.rootpath, stderr=subprocess.PIPE, text=True
        )
        for n in "01"
    ]
    try:
        errors = [each.communicate(timeout=300)[1] for each in processes]
    finally:
        for each in processes:
            each.kill()
    assert [each.returncode for each in processes] == [0, 0], errors
