"""Ranges, bias correction, and weights that break careless folding."""

import weakref

import jax
import numpy as np
import pytest
from flax import nnx

import qjax
from qjax import layers
from tests.layers.models import Residual, assert_freezes, images
from tests.transforms.models import INT8, Net, assert_close, data, evaluated, unsettled


def span(layer):
    grid = layer.output.grid()
    return grid.values(np.array([grid.format.min, grid.format.max]))


def test_minmax_and_percentile_match_numpy(rng):
    batches = np.float32(rng.laplace(1, [[[1]], [[30]], [[0.01]]], (3, 100, 50)))
    layer = layers.Quantize(target="litert")
    qjax.calibrate(layer, batches, method="minmax")
    assert_close(span(layer), np.array([batches.min(), batches.max()]), 0.01)
    qjax.calibrate(layer, batches, method="percentile", percentile=99)
    assert_close(span(layer), np.percentile(batches, [1, 99]), 0.01)


@pytest.mark.parametrize(("bits", "target"), [(2, "finn"), (4, "litert"), (8, "litert")])
def test_least_squared_error_matches_a_search_on_the_data(bits, target, rng):
    x, layer = (
        np.float32(rng.laplace(1, 1, (100, 50))),
        layers.Quantize(qjax.Int(bits), target=target),
    )

    def error(grid):
        scale, zero = np.float32(grid.scale), np.int32(grid.zero_point)
        codes = np.clip(np.rint(x / scale) + zero, grid.format.min, grid.format.max)
        return np.mean(((codes - zero) * scale - x) ** 2)

    shares = np.linspace(0.05, 1, 30)
    best = min(
        error(layer.output.grid_for(x.min() * a, x.max() * b)) for a in shares for b in shares
    )
    qjax.calibrate(layer, [x])
    assert error(layer.output.grid()) < 1.05 * best


def test_a_generator_is_read_once_and_no_batch_is_kept():
    alive = weakref.WeakSet()

    class Batch:
        def __array__(self, dtype=None, copy=None):
            return data(4, 50)

    def batches():
        for _ in range(20):
            assert len(alive) <= 1
            sizes.append(sum(array.nbytes for array in jax.live_arrays()))
            alive.add(batch := Batch())
            yield batch

    layer, sizes = layers.Quantize(target="litert"), []
    qjax.calibrate(layer, stream := batches())
    assert layer.output.is_set
    assert sizes[-1] <= sizes[2]
    with pytest.raises(ValueError, match="batches is empty"):
        qjax.calibrate(layer, stream)


def test_a_hand_written_model_needs_nothing_else():
    model, (x, _) = Residual("litert"), images()
    statistics = np.array(model.stem.norm.mean[...])
    qjax.calibrate(model, [x, x[:0], x[:5]])
    np.testing.assert_array_equal(model.stem.norm.mean[...], statistics)
    assert model.stem.use_running_average
    assert_freezes(model, x)
    assert model.add.output.grid().zero_point == -128
    assert qjax.summary(model, x).rows["head"].snr > 25


def test_bias_correction_cancels_the_mean_error_once():
    model, x = nnx.Linear(64, 8, use_bias=False, rngs=nnx.Rngs(0)), data(200, 64) + 3
    qmodel = qjax.quantize_model(model, x, **INT8 | {"weights": qjax.Int(3), "target": "finn"})
    errors = []
    for is_on in (False, True, True):
        qjax.calibrate(qmodel, [x], bias_correction=is_on)
        errors.append(np.abs((qjax.freeze(qmodel, x)(x) - model(x)).mean(0)).max())
    assert errors[2] == errors[1] < errors[0] / 20


def test_nan_names_the_layer_and_changes_nothing():
    rngs, x = nnx.Rngs(0), data(4, 3)
    model = Net(
        lambda m, x: m.b(m.a(x)), a=nnx.Linear(3, 3, rngs=rngs), b=nnx.Linear(3, 3, rngs=rngs)
    )
    model.b.bias[...] = np.float32([0, np.inf, 0])
    qmodel = qjax.quantize_model(model, x, **INT8)
    with pytest.raises(ValueError, match="batch 0 gives NaN or infinity in layer 'b'"):
        qjax.calibrate(qmodel, [x])
    qmodel.layers["b"].bias[...] = np.zeros(3, np.float32)
    with pytest.raises(ValueError, match="batch 1 gives NaN or infinity in layer 'input'"):
        qjax.calibrate(qmodel, [x, np.where(x == x.max(), np.nan, x)])
    assert not qmodel.layers["input"].output.is_set


@pytest.mark.parametrize(
    ("options", "message"), [({"method": "kl"}, "method"), ({"percentile": 0.999}, "percentile")]
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        qjax.calibrate(layers.Quantize(target="litert"), [data(1, 1)], **options)


def test_a_float_model_is_refused():
    with pytest.raises(TypeError, match="quantize_model"):
        qjax.calibrate(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), [data(1, 1)])


def frozen(model, x, target="tflite-micro"):
    qmodel = qjax.quantize_model(model, x, **INT8 | {"target": target})
    qjax.calibrate(qmodel, [x], method="minmax")
    network = qjax.freeze(qmodel, x)
    assert not any(row.is_float for row in qjax.summary(network).rows.values())
    return qmodel, network


@pytest.mark.parametrize("target", ["tflite-micro", "finn"])
def test_dead_and_tiny_weights(target):
    model, x = nnx.Linear(4, 3, rngs=nnx.Rngs(0)), data(32, 4)
    model.kernel[...] *= np.float32([0, 1e-9, 1])
    model.bias[...] = np.float32([0, 1, 0])
    qmodel, network = frozen(model, x, target)
    assert_close(network(x), model(x), 0.02)
    assert min(network.nodes[1].step.kernel_scale) > 0
    gradients = nnx.grad(lambda model: (model(x) ** 2).sum())(qmodel)
    assert all(np.isfinite(each).all() for each in jax.tree.leaves(gradients))


def test_a_dead_layer_calibrates():
    model, x = nnx.Sequential(nnx.Linear(4, 3, rngs=nnx.Rngs(0)), nnx.relu), data(32, 4)
    model.layers[0].bias[...] -= 100
    qmodel = qjax.quantize_model(model, x, **INT8)
    qjax.calibrate(qmodel, [x])
    assert not qjax.freeze(qmodel, x)(x).any()


def test_each_norm_is_folded_once():
    rngs, x = nnx.Rngs(0), data(32, 3, 3, 4)
    model = Net(
        lambda m, x: m.c(m.dense(m.a(y := m.conv(x)) - m.b(y))),
        conv=nnx.Conv(4, 4, (3, 3), rngs=rngs),
        dense=nnx.Linear(4, 4, rngs=rngs),
        **{name: nnx.BatchNorm(4, rngs=rngs) for name in "abc"},
    )
    unsettled(model).b.scale[...] *= np.float32([-1, -2, 0, 3])
    assert_close(frozen(model, x)[1](x), evaluated(model, x), 0.03)


def test_a_pool_stays_before_a_falling_norm():
    norm = nnx.BatchNorm(2, epsilon=0, rngs=nnx.Rngs(0))
    norm.scale[...], norm.bias[...] = np.float32([-1, 0]), np.float32([2, 2])
    model = nnx.Sequential(lambda x: nnx.max_pool(x, (2,), (2,)), norm, nnx.hard_tanh)
    x = np.float32([[[1, 1], [3, 3]]])
    assert_close(frozen(model, x, "finn")[1](x), np.float32([[[-1, 1]]]), 0.02)


@pytest.mark.parametrize("target", ["litert", "onnxruntime"])
@pytest.mark.parametrize(("counts_padding", "corner"), [(True, 4 / 9), (False, 1)])
def test_padding_in_an_average_keeps_its_meaning(target, counts_padding, corner):
    model = nnx.Sequential(lambda x: nnx.avg_pool(x, (3, 3), None, "SAME", counts_padding))
    x = np.ones((1, 4, 4, 1), np.float32)
    assert frozen(model, x, target)[1](x)[0, 0, 0, 0] == pytest.approx(corner, abs=0.005)
