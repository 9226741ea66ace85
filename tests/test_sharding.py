"""Ops, layers and networks give one device's result under any sharding of any operand."""

import functools
import zlib

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType

import qjax
from tests.layers import zoo
from tests.ops import cases
from tests.sizes import TRIALS, usual

pytestmark = pytest.mark.cpu


def trials(names, chosen):
    """The chosen names, on one kind of mesh after the other; all of them if `TRIALS` is set."""
    kinds = ("Explicit", "Auto")
    if TRIALS:
        return [(name, kind, n) for name in names for kind in kinds for n in range(TRIALS)]
    return [(name, kinds[n % 2], 0) for n, name in enumerate(chosen)]


def make_mesh(kind):
    return jax.make_mesh((2, 2), ("a", "b"), (AxisType[kind],) * 2)


def scatter(tree, mesh, *seed):
    """Splits each array's axes at random, among those that the mesh's axes divide."""
    rng = np.random.default_rng(zlib.crc32(repr(seed).encode()))

    def place(array):
        names = [()] * np.ndim(array)
        for name in rng.permutation(mesh.axis_names).tolist():
            free = [n for n, size in enumerate(np.shape(array)) if size % (2 << len(names[n])) == 0]
            if free and rng.random() < 0.85:
                names[rng.choice(free)] += (name,)
        return jax.device_put(array, jax.NamedSharding(mesh, jax.P(*(n or None for n in names))))

    return jax.tree.map(place, tree)


def check(function, operands, kind, seed, compare):
    expected, mesh = jax.jit(function)(*operands), make_mesh(kind)
    with jax.set_mesh(mesh):
        result = jax.jit(function)(*scatter(operands, mesh, seed))
    jax.tree.map(compare, *jax.device_get((result, expected)))


@pytest.mark.parametrize(("name", "kind", "trial"), trials(cases.EXACT, cases.EXACT))
def test_integer_ops(name, kind, trial):
    function, *operands = cases.EXACT[name]
    check(function, operands, kind, (name, trial), np.testing.assert_array_equal)


@pytest.mark.parametrize(
    ("name", "kind", "trial"), trials(cases.DIFFERENTIABLE, ["quantized pools", "quantized conv"])
)
def test_gradients(name, kind, trial):
    function, *operands = cases.DIFFERENTIABLE[name]
    close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-3)
    check(cases.with_gradients(function), operands, kind, (name, trial), close)


def loss(model, x):
    return jax.numpy.sin(model(x)).mean()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind", "trial"), trials(zoo.MODELS, ["converted"]))
def test_layers_and_networks(name, kind, trial):
    model = zoo.calibrated(name)
    network, (graph, state) = qjax.freeze(model, zoo.X), nnx.split(model)

    def evaluate(state, network, x):
        return nnx.merge(graph, state)(x), network(x)

    def train(state, x):
        model = nnx.merge(graph, state, copy=True)
        model.train()
        return nnx.grad(loss)(model, x), nnx.state(model)

    check(evaluate, (state, network, zoo.X), kind, (name, trial), np.testing.assert_array_equal)
    with jax.set_mesh(mesh := make_mesh(kind)):
        closed_over, x = nnx.merge(graph, scatter(state, mesh, trial)), scatter(zoo.X, mesh, trial)
        results = jax.jit(lambda x: closed_over(x))(x), qjax.freeze(closed_over, x)(x)
    np.testing.assert_array_equal(results, [network(zoo.X)] * 2)
    close = functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-4)
    check(train, (state, zoo.X), kind, (name, trial), close)


@pytest.mark.slow
@pytest.mark.parametrize("kind", usual(["Explicit", "Auto"], "Explicit"))
def test_kernel_metadata_from_training_to_freezing(kind):
    def run(**metadata):
        int8 = {"weights": zoo.INT8, "activations": zoo.INT8, "target": "litert"}
        model = nnx.Sequential(
            qjax.layers.Quantize(target="litert"),
            qjax.layers.Dense(4, 8, rngs=nnx.Rngs(0), **int8, **metadata),
            qjax.QArray.dequantize,
        )
        optimizer, x = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param), zoo.X[:, 0, 0]
        qjax.calibrate(model, [x])
        model.train()
        nnx.jit(lambda model, own: own.update(model, nnx.grad(loss)(model, x)))(model, optimizer)
        model.eval()
        np.testing.assert_array_equal(qjax.freeze(model, x)(x), model(x))
        return model.layers[1].kernel[...]

    expected = run()
    with jax.set_mesh(make_mesh(kind)):
        kernel = run(
            kernel_metadata={"out_sharding": ("a", "b")}, bias_metadata={"out_sharding": ("b",)}
        )
    assert kernel.sharding.spec == jax.P("a", "b")
    np.testing.assert_allclose(kernel, expected, atol=1e-6)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("name", usual(["conv", "softmax", "many thresholds"], "conv"))
def test_eager_and_mapped_calls(name, kind):
    (function, *operands), mesh = cases.EXACT[name], make_mesh(kind)
    expected = function(*operands)
    stacked = np.stack([operands[0]] * 2)
    for trial in range(TRIALS or 1):
        np.testing.assert_array_equal(function(*scatter(operands, mesh, name, trial)), expected)
        with jax.set_mesh(mesh):
            x = scatter(stacked, mesh, name, trial)
            mapped = jax.jit(jax.vmap(lambda x: function(x, *operands[1:])))(x)
        np.testing.assert_array_equal(mapped, [expected] * 2)


def test_weights_may_be_mapped_over_a_sharded_axis():
    x, kernels = cases.X[:2, 0], cases.KERNEL[0]
    with jax.set_mesh(make_mesh("Explicit")):
        result = jax.vmap(qjax.ops.dense)(*jax.device_put((x, kernels), jax.P("a")))
    np.testing.assert_array_equal(result, np.int32(x) @ kernels)


@pytest.mark.parametrize("spec", [jax.P("b"), jax.P(("a", "b")), jax.P("b", None, None, "a")])
def test_a_split_batch_is_never_gathered(spec):
    x = jax.device_put(cases.X, jax.NamedSharding(make_mesh("Auto"), spec))
    result = jax.jit(lambda x: qjax.ops.conv(x, cases.KERNEL))(x)
    assert result.sharding.spec[0] == spec[0]
