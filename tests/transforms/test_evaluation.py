"""Evaluation mode: the frozen network's codes, from few host calls and few compilations."""

import functools
import gc
import logging
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import qjax
from qjax import layers
from qjax.arrays import on_host
from qjax.callbacks import with_one_host_call
from tests.transforms.models import INT8, Net, assert_close, data, unsettled

X = data(16, 3, 4)


def gated(m, x):
    x = nnx.relu(m.norm(m.a(x)))
    y = x + x * nnx.sigmoid(m.gate(x.mean(1, keepdims=True)))
    return m.head(m.dropout(jnp.concatenate([y, jnp.square(x)], -1)))


@functools.cache
def calibrated(target):
    rngs = nnx.Rngs(0)
    parts = {name: nnx.Linear(4, 4, rngs=rngs) for name in ("a", "gate")}
    parts |= {"norm": nnx.BatchNorm(4, rngs=rngs), "dropout": nnx.Dropout(0.3, rngs=rngs)}
    model = unsettled(Net(gated, **parts, head=nnx.Linear(8, 4, rngs=rngs)))
    qmodel = qjax.quantize_model(model, X, **INT8 | {"target": target})
    qjax.calibrate(qmodel, [X])
    return qmodel


def host_calls(function, *arguments):
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cpu",))
    return lowered.as_text().count("python_cpu_callback")


def loss(model, x):
    return jnp.square(model(x)).sum()


@pytest.mark.parametrize("target", ["litert", "onnxruntime", "finn"])
def test_evaluation_calls_the_host_once_and_gives_the_frozen_codes(target):
    qmodel = nnx.clone(calibrated(target))
    assert host_calls(lambda model: model(X), qmodel) == 1
    compiled = jax.jit(lambda model: model(X))
    np.testing.assert_array_equal(before := compiled(qmodel), qjax.freeze(qmodel, X)(X))
    qmodel.layers["a"].norm.var[...] *= 2
    assert np.any(compiled(qmodel) != before)
    np.testing.assert_array_equal(compiled(qmodel), qjax.freeze(qmodel, X)(X))


@pytest.mark.cpu
def test_eager_calls_follow_the_weights_and_stop_compiling_for_each_change(caplog):
    model = nnx.Linear(4, 3, rngs=nnx.Rngs(0))
    qmodel = qjax.quantize_model(model, X, **INT8)
    qjax.calibrate(qmodel, [X])
    layer, compilations = qmodel.layers["kernel"], []
    for change in range(5):
        if change % 2:
            layer.kernel = nnx.Param(-layer.kernel[...])
        else:
            layer.kernel[...] *= -1
        caplog.clear()
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            y = qmodel(X)
        compilations.append(caplog.text.count("Compiling"))
        assert_close(y, model(X) if change % 2 else -model(X), 0.3)
    assert compilations[1] and not any(compilations[3:])
    dropped = weakref.ref(qmodel)
    del qmodel
    gc.collect()
    assert dropped() is None


def test_a_function_that_closes_over_the_model_never_calls_the_host():
    qmodel = calibrated("litert")
    options = INT8 | {"activation": "relu", "rngs": nnx.Rngs(0)}
    by_hand = nnx.Sequential(layers.Quantize(target="tflite-micro"), layers.Dense(4, 4, **options))
    qjax.calibrate(by_hand, [X])
    for model, call in (
        (qmodel, lambda x: qmodel(x)),
        (by_hand, lambda x: by_hand(x).dequantize()),
    ):
        assert host_calls(call, X) == 0
        np.testing.assert_array_equal(jax.jit(call)(X), qjax.freeze(model, X)(X))
    slope = jax.grad(lambda x: loss(call, x))
    assert_close(jax.jit(slope)(X), slope(X))
    assert np.any(slope(X))


@pytest.mark.parametrize(("target", "deterministic"), [("litert", True), ("finn", False)])
def test_training_with_frozen_statistics_calls_the_host_once(target, deterministic):
    qmodel = nnx.clone(calibrated(target))
    qmodel.set_attributes(deterministic=deterministic)
    assert host_calls(lambda model: nnx.grad(loss)(nnx.clone(model), X), qmodel) == 1


def test_the_gradient_is_that_of_the_layers_one_by_one():
    def one_by_one(model, x):
        with layers.watching(lambda *_: None):
            return loss(model, x)

    qmodel = calibrated("litert")
    ours, expected = (nnx.jit(nnx.grad(f, argnums=(0, 1)))(qmodel, X) for f in (loss, one_by_one))
    assert_close(ours, expected, 1e-5)


def test_dropout_with_frozen_statistics_draws_new_masks():
    qmodel = nnx.clone(calibrated("litert"))
    qmodel.set_attributes(deterministic=False)
    assert np.any(qmodel(X) != qmodel(X))


def test_a_model_with_float_parts_can_be_closed_over():
    first, last = (nnx.Linear(4, 4, rngs=nnx.Rngs(seed)) for seed in range(2))
    model = nnx.Sequential(first, nnx.Dropout(0.5, rngs=nnx.Rngs(0)), last)
    qmodel = qjax.quantize_model(model, X, **INT8, rules={"layers/2": qjax.Rule(keep_float=True)})
    qjax.calibrate(qmodel, [X])
    assert_close(jax.jit(lambda x: qmodel(x))(X), qjax.freeze(qmodel, X)(X))


def test_merged_host_calls_keep_their_order_and_remember_their_results():
    seen = []

    def double(x):
        seen.append(x.sum())
        return 2 * x

    def chain(x):
        return with_one_host_call(lambda: on_host(double, on_host(double, on_host(double, x)) + 1))

    x, compiled = np.float32([[1, 2], [3, 5]]), jax.jit(chain)
    assert host_calls(chain, x) == 2
    np.testing.assert_array_equal(jax.vmap(chain)(x), 8 * x + 2)
    compiled(x).block_until_ready()
    seen.clear()
    np.testing.assert_array_equal(compiled(x), 8 * x + 2)
    assert not seen
    np.testing.assert_array_equal(compiled(-x), 2 - 8 * x)


def test_equal_layers_compile_once_and_errors_still_name_them(caplog):
    def block(seed):
        linear = nnx.Linear(5, 5, rngs=nnx.Rngs(seed))
        return nnx.Sequential(linear, lambda x: x * jnp.sin(x), lambda x: x[:, ::-1])

    x = data(3, 5)
    qmodel = qjax.quantize_model(nnx.Sequential(*map(block, range(4))), x, **INT8)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        qmodel(x)
    assert caplog.text.count("Compiling jit(_forward)") == 4

    options = {"weights": qjax.BIPOLAR, "activations": None, "target": "finn", "rngs": nnx.Rngs(0)}
    for name in ("first", "second"):
        layer = layers.Conv(1, 1, 3, **options)
        layer.name = name
        with pytest.raises(ValueError, match=f"layer '{name}' pads"):
            layer(qjax.QArray(np.ones((1, 4, 1), np.int8), qjax.Grid(1.0, 0, qjax.BIPOLAR)))
