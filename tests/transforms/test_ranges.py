"""Ranges under hard data: outliers, zeros, silent branches and parts of unlike size."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import qjax
from qjax import layers
from tests.interop.onnx.graphs import cleaned, run_onnxruntime, run_qonnx
from tests.interop.tflite.runtimes import Runtime
from tests.transforms.models import INT8, Net, data

X = data(64, 4)


def dense(inputs=4, outputs=4, seed=0, gain=1.0, **options):
    layer = nnx.Linear(inputs, outputs, rngs=nnx.Rngs(seed), **options)
    layer.kernel[...] *= gain
    return layer


def converted(model, x=X, batches=None, **options):
    qmodel = qjax.quantize_model(model, x, **INT8 | options)
    qjax.calibrate(qmodel, [x] if batches is None else batches)
    return qmodel


def decibels(expected, actual):
    return 10 * np.log10(np.square(expected).sum() / np.square(expected - actual).sum())


def assert_runtime_agrees(network, folder):
    is_onnx = network.target in ("onnxruntime", "finn")
    qjax.save(network, path := folder / ("model.onnx" if is_onnx else "model.tflite"))
    if network.target == "finn":
        model = cleaned(path, len(X))[0]
        np.testing.assert_array_equal(run_qonnx(model, [X])[model.graph.output[0].name], network(X))
    elif is_onnx:
        np.testing.assert_array_equal(*run_onnxruntime(path, [X]).values(), network(X))
    else:
        codes = np.asarray(network.intermediates(X)["input"])
        (theirs,) = Runtime(path.read_bytes(), network.target).batch(codes)
        np.testing.assert_array_equal(theirs[:, 0], network.run_integer(codes))


def scale_of(layer):
    return float(layer.output.grid().scale)


@pytest.mark.parametrize(("batch", "spoilers"), [(1, [-1e9]), (16, [3e2, -1e5]), (64, [1e4] * 3)])
def test_outliers_change_neither_ranges_nor_corrections(batch, spoilers):
    model = nnx.Sequential(dense(), nnx.relu6, dense(seed=1))
    x = data(192, 4)
    spoiled = x.copy()
    spoiled[5 : 5 + 50 * len(spoilers) : 50, 1] = spoilers
    qmodel = converted(model, batches=spoiled.reshape(-1, batch, 4))
    assert decibels(model(X), qmodel(X)) > decibels(model(X), converted(model, batches=[x])(X)) - 2


def test_a_long_tail_is_no_outlier(rng):
    x, layer = np.float32(rng.lognormal(size=(4096, 1))), layers.Quantize(target="litert")
    qjax.calibrate(layer, [x])
    assert 255 * scale_of(layer) > 0.9 * x.max()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("spoiled_step", [0, 3])
def test_an_outlier_does_not_move_a_range_in_training(bits, spoiled_step):
    clean, spoiled = (layers.Quantize(qjax.Int(bits), target="litert") for _ in range(2))
    for step in range(5):
        clean(x := data(64, 4, seed=step))
        x[7] *= 1e4 if step == spoiled_step else 1
        spoiled(x)
    assert scale_of(spoiled) == pytest.approx(scale_of(clean), rel=0.1)


def test_a_batch_of_one_has_a_small_say():
    layer = layers.Quantize(target="litert")
    layer(X)
    before = scale_of(layer)
    layer(1e4 * X[:1])
    assert before < scale_of(layer) < 2 * before


def test_zeros_set_no_range_even_behind_a_given_one_and_a_bias():
    options = dict(INT8, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    first, second = (layers.Dense(4, 4, **options) for _ in range(2))
    model = nnx.Sequential(layers.Quantize(target="tflite-micro", range=(-4, 4)), first, second)
    model(0 * X)
    assert not first.output.is_set and not second.output.is_set
    with pytest.raises(ValueError, match="never set"):
        qjax.freeze(model, X)
    with pytest.raises(ValueError, match="only zeros"):
        qjax.calibrate(model, [0 * X])
    model(X)
    before = scale_of(second)
    model(0 * X)
    assert second.output.is_set and scale_of(second) == before


def test_a_given_range_survives_calibration_training_and_a_checkpoint():
    model = nnx.Sequential(dense(), nnx.relu, dense(seed=1))
    saved, restored = (qjax.quantize_model(model, X, **INT8) for _ in range(2))
    saved.layers["layers/0"].output.set_range(0, 0.255)
    nnx.update(restored, nnx.state(saved))
    qjax.calibrate(restored, [X])
    estimate = scale_of(restored.layers["input"])
    qjax.calibrate(restored, [3 * X])
    assert scale_of(restored.layers["input"]) == pytest.approx(3 * estimate, rel=0.02)
    restored.train()
    restored(X)
    assert scale_of(restored.layers["layers/0"]) == pytest.approx(1e-3)


def test_calibration_leaves_evaluation_mode():
    norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    qmodel = converted(nnx.Sequential(dense(), norm, nnx.Dropout(0.5, rngs=nnx.Rngs(0))))
    np.testing.assert_array_equal(qmodel(X + 1), qjax.freeze(qmodel, X)(X + 1))


@pytest.mark.parametrize("method", ["mse", "percentile"])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_calibrated_range_stays_until_batches_do_not_fit_it(method, bits, rng):
    x = np.float32(rng.laplace(size=(128, 64)))
    for factor, stays in ((1.2, True), (0.5, True), (10, False), (0.01, False)):
        layer = layers.Quantize(qjax.Int(bits), target="litert")
        qjax.calibrate(layer, [x], method=method, percentile=99.9)
        before = scale_of(layer)
        layer.train()
        layer(factor * x)
        assert (scale_of(layer) == before) == stays


def residual(gain):
    return Net(
        lambda m, x: x + m.down(nnx.relu(m.up(x))), up=dense(4, 32), down=dense(32, 4, 1, gain)
    )


@nnx.jit
def fit(model, optimizer, x, y):
    optimizer.update(model, nnx.grad(lambda model: jnp.square(model(x) - y).mean())(model))


ADAM = optax.adam(1e-2)


@pytest.mark.parametrize("gain", [0, 1e-5])
def test_a_silent_branch_learns_after_calibration(gain):
    qmodel, y = converted(residual(gain), target="litert"), X + 3 * np.abs(X)
    optimizer = nnx.Optimizer(qmodel, ADAM, wrt=nnx.Param)
    qmodel.train()
    for _ in range(250):
        fit(qmodel, optimizer, X, y)
    assert decibels(y, qjax.freeze(qmodel, X)(X)) > 25


SILENT = {
    "zero kernel": lambda: residual(0),
    "tiny kernel": lambda: residual(1e-5),
    "dead sum": lambda: Net(
        lambda m, x: x + nnx.relu(x - m.a(x)), a=dense(bias_init=lambda *_: jnp.full(4, 20.0))
    ),
    "dead product": lambda: Net(lambda m, x: x + x * m.a(x), a=dense(gain=0)),
}


@pytest.mark.parametrize(
    ("kind", "is_calibrated"), [("zero kernel", False), *((kind, True) for kind in SILENT)]
)
def test_a_silent_branch_runs_in_litert(kind, is_calibrated, tmp_path):
    model = SILENT[kind]()
    qmodel = qjax.quantize_model(model, X, **INT8 | {"target": "litert"})
    qjax.calibrate(qmodel, [X]) if is_calibrated else qmodel(X)
    qmodel.eval()
    network = qjax.freeze(qmodel, X)
    np.testing.assert_array_equal(jax.jit(lambda model: model(X))(qmodel), network(X))
    assert decibels(model(X), network(X)) > 35
    assert_runtime_agrees(network, tmp_path)


def head(finish=lambda m, y: y, gain=200):
    def run(m, x):
        return finish(m, jnp.concatenate([m.boxes(x), nnx.sigmoid(m.scores(x))], -1))

    return Net(run, boxes=dense(gain=gain), scores=dense(4, 2, 1), last=dense(6, 2, 2))


def rearranged(m, y):
    rows = y.reshape(len(y), 1, 6)
    return jnp.concatenate([rows, rows[:, :, ::-1]], 1).transpose(0, 2, 1)[:, :, 0]


@pytest.mark.parametrize("target", ["tflite-micro", "onnxruntime", "finn"])
def test_joined_outputs_keep_their_grids(target, tmp_path):
    model = head(rearranged)
    qmodel = converted(model, target=target)
    network = qjax.freeze(qmodel, X)
    np.testing.assert_array_equal(qmodel(X), network(X))
    assert decibels(model(X)[:, 4:], network(X)[:, 4:]) > 35
    assert_runtime_agrees(network, tmp_path)


def test_outputs_share_a_grid_that_has_a_range():
    qmodel = converted(model := head(gain=20))
    qmodel.layers["boxes_concatenate"].output.set_range(-64, 63.5)
    network = qjax.freeze(qmodel, X)
    np.testing.assert_array_equal(qmodel(X), network(X))
    assert network.integer_outputs[0].scale == pytest.approx(0.5)
    worst = decibels(model(X)[:, 4:], network(X)[:, 4:])
    assert qjax.summary(qmodel, X).rows["boxes_concatenate"].snr == pytest.approx(worst, abs=0.01)


def test_erasing_a_part_is_refused_and_the_named_rule_helps():
    model = head(lambda m, y: m.last(y))
    model.last.kernel[...] *= np.float32([[0]] * 4 + [[1]] * 2)
    qmodel = qjax.quantize_model(model, X, **INT8)
    with pytest.raises(qjax.UnsupportedError, match=r"'boxes_concatenate' would erase.*keep_float"):
        qjax.calibrate(qmodel, [X])
    assert not qmodel.layers["input"].output.is_set
    qmodel(X)
    with pytest.raises(qjax.UnsupportedError, match="'boxes_concatenate' would erase"):
        qjax.freeze(qmodel, X)
    qmodel.eval()
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="would erase"):
        jax.jit(lambda model: model(X))(qmodel).block_until_ready()
    rules = dict.fromkeys(["boxes_concatenate", "last"], qjax.Rule(keep_float=True))
    assert decibels(model(X), converted(model, rules=rules)(X)) > 35


@pytest.mark.parametrize("last", [nnx.sigmoid, lambda x: nnx.softmax(x)[:, ::-1]])
def test_the_logarithm_of_probabilities_trains(last):
    model = nnx.Sequential(dense(gain=4), last)
    qmodel = converted(model)
    qmodel.train()
    step = nnx.jit(nnx.value_and_grad(lambda model: -jnp.log(model(X)[:, 0]).mean()))
    (expected, gradients), (loss, ours) = step(model), step(qmodel)
    np.testing.assert_allclose(loss, expected, rtol=0.02)
    kernels = gradients["layers"][0]["kernel"][...], ours["layers"]["layers/0"]["kernel"][...]
    assert decibels(*kernels) > 20
