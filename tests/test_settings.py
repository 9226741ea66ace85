"""Strict promotion, empty batches and symbolic ones, through ops, layers and networks."""

import contextlib

import jax
import numpy as np
import pytest
from flax import nnx

import qjax
from tests.layers import zoo
from tests.ops import cases
from tests.sizes import usual

OPS = cases.EXACT | cases.DIFFERENTIABLE


@contextlib.contextmanager
def strict():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


def assert_same(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.mark.parametrize("name", usual(OPS, "conv", "binary", "many thresholds", "learned table"))
def test_ops_under_strict_promotion(name):
    function, *operands = OPS[name]
    function = cases.with_gradients(function) if name in cases.DIFFERENTIABLE else function
    with strict():
        result = jax.jit(function)(*operands)
    assert_same(result, jax.jit(function)(*operands))


@pytest.mark.parametrize("name", usual(zoo.MODELS, "converted"))
def test_the_whole_way_under_strict_promotion(name, tmp_path):
    with strict():
        model = zoo.calibrated(name)
        network = qjax.freeze(model, zoo.X)
        path = tmp_path / ("m.onnx" if network.target in ("finn", "onnxruntime") else "m.tflite")
        qjax.save(network, path)
        qjax.load(path, target=network.target)
        assert_same(network(zoo.X), model(zoo.X))
        qjax.summary(model, zoo.X)
        jax.jit(jax.grad(lambda x: network(x).sum())).lower(zoo.X)
        model.train()
        nnx.jit(nnx.grad(lambda model: model(zoo.X).sum())).lower(model)


@pytest.mark.parametrize("name", OPS)
def test_ops_on_an_empty_batch(name):
    function, *operands = OPS[name]
    empty = [each[:0] if each.shape == operands[0].shape else each for each in operands]
    expected = jax.eval_shape(function, *operands)
    for result, full in zip(
        *map(jax.tree.leaves, (jax.jit(function)(*empty), expected)), strict=True
    ):
        assert result.dtype == full.dtype
        assert result.shape in ((0, *full.shape[1:]), full.shape[-1:] if full.ndim < 2 else ())
    if name in cases.DIFFERENTIABLE:
        _, gradients = jax.jit(cases.with_gradients(function))(*empty)
        assert not any(map(np.any, gradients))


@pytest.mark.parametrize("name", usual(zoo.MODELS, "branches"))
def test_models_on_an_empty_batch(name):
    model, empty = zoo.calibrated(name), zoo.X[:0]
    network = qjax.freeze(model, zoo.X)
    shape = (0, *jax.eval_shape(network, zoo.X).shape[1:])
    assert network(empty).shape == model(empty).shape == shape
    assert jax.grad(lambda x: network(x).sum())(empty).shape == empty.shape
    model.train()
    gradients = nnx.jit(nnx.grad(lambda model: model(empty).sum()))(model)
    assert not any(map(np.any, jax.tree.leaves(gradients)))
    model.eval()
    assert_same(qjax.freeze(model, zoo.X)(zoo.X), network(zoo.X))


def export(function, x):
    shape = (*jax.export.symbolic_shape("batch"), *x.shape[1:])
    return jax.export.export(jax.jit(function))(jax.ShapeDtypeStruct(shape, x.dtype))


# A table whose scale is traced needs a callback, and the convolution's addend has a fixed batch.
@pytest.mark.parametrize("name", sorted(OPS.keys() - {"learned table", "conv"}))
def test_ops_export_with_a_symbolic_batch(name):
    function, x, *others = OPS[name]
    function = cases.with_gradients(function) if name in cases.DIFFERENTIABLE else function
    exported = export(lambda x: function(x, *others), x)
    if name in usual(cases.EXACT, "many thresholds", "int16 table", "depthwise"):
        assert_same(exported.call(x[:3]), function(x[:3], *others))


@pytest.mark.parametrize("name", usual(zoo.MODELS, "low bit"))
def test_networks_export_with_a_symbolic_batch(name):
    network = qjax.freeze(zoo.calibrated(name), zoo.X)
    assert_same(export(network, zoo.X).call(zoo.X[:3]), network(zoo.X[:3]))
    export(jax.grad(lambda x: network(x).sum()), zoo.X)
