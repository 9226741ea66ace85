"""From a float model to a file, and what a converted model is like to train."""

import os
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import qjax
from tests.interop.onnx import graphs
from tests.interop.tflite.runtimes import Runtime, assert_same
from tests.layers.models import ADAM, TARGETS, images
from tests.transforms.models import (
    INT8,
    MLP,
    Keywords,
    MobileNet,
    Net,
    ResNet,
    assert_close,
    data,
    evaluated,
    kinds,
    unsettled,
)

MODELS = (ResNet, MobileNet, Keywords, MLP)
PAIRS = [(model, target) for model in MODELS for target in TARGETS]
if "QJAX_TEST_INPUTS" not in os.environ:
    PAIRS = list(zip(MODELS, ("finn", "litert", "onnxruntime", "tflite-micro"), strict=True))
CHECKPOINT = Path(__file__).with_name("checkpoint")


@nnx.jit
def train_step(model, optimizer, x, labels):
    def loss_of(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(x), labels).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


def train(model, optimizer, seeds, shape=MLP.shape):
    return [train_step(model, optimizer, *images(seed=n, shape=shape)).item() for n in seeds]


def converted(kind=MLP, seed=0, **options):
    qmodel = qjax.quantize_model(kind(nnx.Rngs(seed)), data(1, *kind.shape), **INT8 | options)
    return qmodel, nnx.Optimizer(qmodel, ADAM, wrt=nnx.Param)


def assert_runtime_agrees(network, x, folder):
    file = qjax.targets.get(network.target).file
    path = folder / ("model.tflite" if file == "tflite" else "model.onnx")
    qjax.save(network, path)
    if file == "tflite":
        codes = np.asarray(network.intermediates(x)[network.integer_inputs[0].name])
        expected = Runtime(path.read_bytes(), network.target).batch(codes)
        assert_same(network.run_integer(codes), expected)
    elif file == "onnx":
        np.testing.assert_array_equal(network(x), *graphs.run_onnxruntime(path, [x]).values())
    else:
        model, _ = graphs.cleaned(path, len(x))
        expected = graphs.run_qonnx(model, [x])[model.graph.output[0].name]
        np.testing.assert_array_equal(network(x), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "target"), PAIRS)
def test_evaluation_the_frozen_network_and_the_runtime_agree(kind, target, tmp_path):
    format = qjax.Int(4 if target == "finn" else 8)
    qmodel, optimizer = converted(kind, weights=format, activations=format, target=target)
    qjax.calibrate(qmodel, [images(shape=kind.shape)[0]])
    losses = train(qmodel, optimizer, range(30), kind.shape)
    assert np.mean(losses[-5:]) < 0.8 * losses[0]

    x, _ = images(200, seed=99, shape=kind.shape)
    network = qjax.freeze(qmodel, x[:1])
    assert not any(row.is_float for row in qjax.summary(network).rows.values())
    np.testing.assert_array_equal(network(x), evaluated(qmodel, x))
    assert len(np.unique(network(x))) > 50
    assert_runtime_agrees(network, x, tmp_path)


@pytest.mark.parametrize("products", [129, 256, 700])
def test_16_bit_layers_take_long_sums(products, tmp_path):
    model, x = nnx.Linear(products, 3, rngs=nnx.Rngs(0)), data(16, products)
    qmodel = qjax.quantize_model(model, x, **INT8 | {"activations": qjax.Int(16)})
    if products == 256:
        qjax.calibrate(qmodel, [x])
        assert_close(evaluated(qmodel, x), model(x), 0.02)
        assert_runtime_agrees(qjax.freeze(qmodel, x), x, tmp_path)


def test_a_faint_16_bit_sum_of_8_bit_tensors_runs(tmp_path):
    model, x = Net(lambda _, x: jnp.clip(x - x[:, ::-1], 0, 1e-3)), data(64, 8)
    qmodel = qjax.quantize_model(
        model, x, **INT8, rules={"*subtract": qjax.Rule(activations=qjax.Int(16))}
    )
    qjax.calibrate(qmodel, [x])
    np.testing.assert_array_equal((network := qjax.freeze(qmodel, x))(x), evaluated(qmodel, x))
    assert_runtime_agrees(network, x, tmp_path)


def test_the_original_is_untouched_and_shares_no_memory():
    model = unsettled(MLP(nnx.Rngs(0)))
    graph, before = nnx.graphdef(model), jax.tree.map(jnp.copy, nnx.state(model))
    qmodel = qjax.quantize_model(model, data(1, *MLP.shape), **INT8)
    np.testing.assert_array_equal(
        qmodel.layers["layers/1"].kernel[...], model.layers[1].kernel[...]
    )
    for array in jax.tree.leaves(nnx.state(qmodel)):
        array.delete()
    assert nnx.graphdef(model) == graph
    assert jax.tree.all(jax.tree.map(lambda a, b: (a == b).all(), nnx.state(model), before))


def test_the_mode_carries_over():
    model, x = MLP(nnx.Rngs(0)), data(1, *MLP.shape)
    model.eval()
    with pytest.raises(ValueError, match="range of layer 'input' was never set"):
        qjax.quantize_model(model, x, **INT8)(x)


def test_freezing_needs_ranges():
    with pytest.raises(ValueError, match="range of layer 'input' was never set"):
        qjax.freeze(converted()[0], data(1, *MLP.shape))


def restored(path):
    """A model and its optimizer, built without computing anything and filled from a checkpoint."""
    graph, abstract = nnx.split(nnx.eval_shape(lambda: converted(seed=1)))
    device = jnp.zeros(()).sharding
    abstract = jax.tree.map(lambda each: each.update(sharding=device), abstract)
    return nnx.merge(graph, ocp.StandardCheckpointer().restore(path, abstract))


def test_training_resumes_from_a_checkpoint_with_identical_results(tmp_path):
    qmodel, optimizer = converted()
    qjax.calibrate(qmodel, [images(shape=MLP.shape)[0]])
    qmodel.train()
    train(qmodel, optimizer, range(5))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "5", nnx.state((qmodel, optimizer)))
    resumed = restored(tmp_path / "5")
    assert train(*resumed, range(5, 15)) == train(qmodel, optimizer, range(5, 15))
    same = jax.tree.map(lambda a, b: (a == b).all(), nnx.state(resumed[0]), nnx.state(qmodel))
    assert jax.tree.all(same)


def test_a_checkpoint_of_the_first_release_opens(tmp_path):
    qmodel, optimizer = restored(shutil.copytree(CHECKPOINT, tmp_path / "old"))
    x = np.linspace(-2, 2, 24, dtype=np.float32).reshape(2, *MLP.shape)
    assert qjax.layer_codes(qmodel, x)["layers/5"].tolist() == [
        [9, 16, -13, 12],
        [-25, -95, -23, 11],
    ]
    assert optimizer.step[...] == 5
    assert np.isfinite(train(qmodel, optimizer, [5]))


@pytest.mark.cpu
def test_a_data_parallel_step_equals_that_on_one_device():
    alone, together, batch = converted(), converted(), images(shape=MLP.shape)
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
    state = jax.device_put(nnx.state(together), jax.NamedSharding(mesh, jax.P()))
    nnx.update(together, state)
    shards = jax.device_put(batch, jax.NamedSharding(mesh, jax.P("data")))
    qjax.calibrate(alone[0], batch[:1])
    qjax.calibrate(together[0], shards[:1])
    for _ in range(2):
        assert_close(train_step(*together, *shards), train_step(*alone, *batch), 1e-3)


def test_shared_and_float_layers_train_and_freeze():
    rngs, x = nnx.Rngs(0), images(shape=(4,))[0]
    model = Net(
        lambda m, x: m.head(m.norm(nnx.relu(m.twice(nnx.relu(m.twice(x)))))),
        twice=nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)),
        norm=nnx.LayerNorm(4, rngs=rngs),
        head=nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)),
    )
    rules = dict.fromkeys(["norm", "head"], qjax.Rule(keep_float=True))
    qmodel = qjax.quantize_model(model, x, **INT8, rules=rules)
    assert kinds(qmodel) == "Quantize Dense Dense Float Float"
    train(qmodel, nnx.Optimizer(qmodel, ADAM, wrt=nnx.Param), range(3), (4,))
    layers = qmodel.layers
    assert layers["twice/layers/0"].kernel is layers["twice/layers/0_2"].kernel
    assert np.all(layers["norm"].weights["norm/scale"][...] != 1)
    assert np.all(layers["head/layers/0"].norm.mean[...] != 0)
    network = qjax.freeze(qmodel, x)
    assert_close(network(x[:7]), evaluated(qmodel, x[:7]))
    assert "[float]" in str(qjax.summary(network))


def formats(qmodel):
    """Each layer's weight format, if it has one, and its result's."""
    return {
        name: " ".join(
            map(
                str,
                filter(
                    None, [getattr(layer, "weights", None), layer.output and layer.output.format]
                ),
            )
        )
        for name, layer in qmodel.layers.items()
        if isinstance(layer, qjax.layers.Linear) or getattr(layer, "output", None)
    }


def test_formats_follow_rules_and_signs():
    rules = {
        "s*": qjax.Rule(weights=qjax.Int(8), activations=qjax.Int(6)),
        "second": qjax.Rule(weights=qjax.TERNARY),
        "shortcut/norm": qjax.Rule(activations=qjax.Int(5, signed=False)),
        "head": qjax.Rule(weights=qjax.Int(8)),
    }
    options = {"weights": qjax.Int(3), "activations": qjax.Int(4), "target": "finn"}
    assert formats(converted(ResNet, **options, rules=rules)[0]) == {
        "input": "int8",
        "stem/conv": "int8 uint6",
        "first/conv": "int3 uint4",
        "second/conv": "int2 narrow int6",
        "shortcut/conv": "int8 int5",
        "second/conv_add": "uint6",
        "second/conv_mean": "uint6",
        "head": "int8",
    }


def test_inputs_and_outputs_are_not_narrowed():
    qmodel, _ = converted(activations=qjax.Int(2), inputs=qjax.Int(7))
    assert formats(qmodel) == {"input": "int7", "layers/1": "int8 int2", "layers/5": "int8 int8"}


def test_a_binary_network_freezes(tmp_path):
    rngs, x = nnx.Rngs(0), data(16, 5, 5, 2)
    convs = [nnx.Conv(2, 8, (3, 3), rngs=rngs), nnx.hard_tanh, nnx.Conv(8, 3, (3, 3), rngs=rngs)]
    options = {"weights": qjax.BIPOLAR, "activations": qjax.BIPOLAR, "target": "finn"}
    qmodel = qjax.quantize_model(nnx.Sequential(*convs), x, **options)
    qjax.calibrate(qmodel, [x])
    assert np.unique(qjax.layer_codes(qmodel, x)["layers/0"]).tolist() == [-1, 1]
    assert_runtime_agrees(qjax.freeze(qmodel, x), x, tmp_path)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rules": {"layer/1": qjax.Rule()}}, ValueError, "'layer/1' matches no layer.*layers/1"),
        ({"rules": {"layers/1": qjax.Int(8)}}, TypeError, "rules must map"),
        ({"weights": 8}, TypeError, "weights must be a format"),
        ({"inputs": 8}, TypeError, "inputs must be a format"),
        ({"target": "tflite"}, ValueError, "target must be one of"),
        ({"weights": qjax.BIPOLAR}, qjax.UnsupportedError, "bipolar weights"),
        ({"params": {}}, TypeError, "params"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        converted(**options)


def test_bad_inputs():
    qmodel, _ = converted()
    with pytest.raises(ValueError, match=r"shape \(batch, 3, 4\), got \(3, 4\)"):
        qmodel(data(3, 4))
    with pytest.raises(TypeError, match="arguments like its example"):
        qmodel(*images(shape=MLP.shape))
