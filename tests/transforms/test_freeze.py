import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import qjax
from qjax import layers, ops, steps
from tests.layers.models import INT8, assert_freezes, images
from tests.transforms.models import Net

X = images(5)[0]


def quantizer(target="onnxruntime"):
    return layers.Quantize(target=target, range=(-4, 4))


def kinds(network):
    return [type(node.step) for node in network.nodes]


def test_functional_moves_become_steps():
    def move(x):
        x = ops.max_pool(x, 3, 2, "SAME").transpose(0, 3, 1, 2)[:, 1:, ::2]
        return x.reshape(x.shape[0], -1)

    pad = layers.Move(steps.Pad(((1, 0), (0, 0), (0, 0))))
    network = assert_freezes(nnx.Sequential(quantizer(), pad, move), X)
    moves = [steps.Pad, steps.MaxPool, steps.Transpose, steps.Slice, steps.Reshape]
    assert kinds(network) == [steps.Quantize, *moves, steps.Dequantize]
    assert [node.output.name for node in network.nodes[:3]] == [
        "layers/0",
        "layers/1",
        "layers/1/max_pool",
    ]


def test_float_code_between_layers_is_one_node_that_runs_at_any_batch_size():
    weights = np.float32([1, 2, 4])

    def floats(x):
        values = jnp.moveaxis(x.dequantize(), 0, 2) * weights
        return jnp.abs(values).max(0).swapaxes(0, 1).reshape(x.shape[0], -1)

    network = assert_freezes(nnx.Sequential(quantizer(), floats, quantizer()), X)
    assert kinds(network).count(steps.Function) == 1
    np.testing.assert_array_equal(network(X[:2]), network(X)[:2])


def test_scaling_the_input_becomes_steps_that_files_can_hold():
    def prepare(x):
        return (1 - (x - np.float32([1, 2, 3])) / 3).reshape(len(x), -1)

    network = assert_freezes(nnx.Sequential(prepare, quantizer()), X)
    assert kinds(network)[:5] == [*[steps.Arithmetic] * 3, steps.Reshape, steps.Quantize]


def test_a_broadcast_that_reorders_axes_is_no_reshape():
    def swap(x):
        return jax.lax.broadcast_in_dim(x, x.swapaxes(2, 3).shape, (0, 1, 3, 2))

    assert steps.Transpose in kinds(assert_freezes(nnx.Sequential(swap, quantizer()), X))


def test_other_code_on_codes_is_kept():
    model = nnx.Sequential(
        quantizer(), lambda x: ops.avg_pool(x, 2, 2, rounding="floor"), quantizer()
    )
    assert assert_freezes(model, X).nodes[1].output.format == INT8


class Shared(nnx.Module):
    """Two inputs and outputs, a layer used twice, a constant operand, and inner transforms."""

    def __init__(self):
        self.input, self.add = quantizer(), layers.Add(INT8, target="onnxruntime")
        self.add.output.set_range(-8, 8)
        self.offset = nnx.Param(jnp.ones((1, 1, 1, 3)))

    def __call__(self, a, b):
        total = nnx.remat(lambda model, a, b: model.add(model.input(a), model.input(b)))(self, a, b)
        moved = nnx.jit(lambda model, x: model.add(x, model.input(model.offset[...])))(self, total)
        return total.dequantize(), moved.dequantize()


def test_shared_layers_constants_and_inner_transforms():
    model = Shared()
    network = qjax.freeze(model, X, X)
    assert not model.add.use_running_average
    assert model.add.name is None
    assert {"input", "input_1", "add", "add_1"} < set(network.tensors)
    assert steps.Constant in kinds(network)
    assert_freezes(model, X, -X[::-1])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: x, "exactly one target"),
        (lambda x: quantizer("finn")(quantizer()(x)), "exactly one target"),
        (lambda x: quantizer()(x - x.mean(0)), "reduce_sum.* mixes examples"),
        (lambda x: quantizer()(x).transpose(1, 0, 2, 3), "batch as the first axis"),
        (lambda x: jax.lax.map(lambda row: quantizer()(row).dequantize(), x), "inside scan"),
    ],
)
def test_models_that_cannot_be_frozen(model, message):
    with pytest.raises(ValueError, match=message):
        qjax.freeze(model, X)


def in_a_loop(x):
    return lax.scan(lambda total, row: (total + row,) * 2, jnp.zeros(x.shape[1:]), x)[1]


MIXING = {
    "running sum": lambda x: jnp.cumsum(x, 0),
    "running maximum, transposed": lambda x: lax.cummax(x.T, 3).T,
    "reversed": lambda x: x[::-1],
    "sorted": lambda x: jnp.sort(x, 0),
    "rolled": lambda x: jnp.roll(x, 1, 0),
    "shifted": lambda x: lax.pad(x, 0.0, [(1, -1, 0), *[(0, 0, 0)] * 3]),
    "scrambled": lambda x: x.reshape(-1, len(x)).T.reshape(x.shape),
    "pooled": lambda x: lax.reduce_window(x, 0.0, lax.add, (3, 1, 1, 1), (1,) * 4, "SAME"),
    "gathered": lambda x: x[jnp.zeros(len(x), int)],
    "first zeroed": lambda x: x.at[0].set(0),
    "numbered": lambda x: x + jnp.arange(len(x)).reshape(-1, 1, 1, 1),
    "numbered in NumPy": lambda x: x + np.arange(len(x)).reshape(-1, 1, 1, 1),
    "with noise": lambda x: x + jax.random.normal(jax.random.key(0), x.shape),
    "carried": in_a_loop,
    "inside a branch": lambda x: lax.cond(True, lambda x: x[::-1], lambda x: x, x),
    "transformed": lambda x: jnp.fft.fft(x, axis=0).real,
    "scaled by the size": lambda x: x * len(x),
    "scaled by a count": lambda x: x / jnp.ones(len(x)).sum(),
    "rolled by the size": lambda x: jnp.roll(x, len(x), 1),
}
SEPARATE = {
    "running sum": lambda x: jnp.cumsum(x[:, ::-1], 1),
    "sorted, batch last": lambda x: jnp.sort(x.T, 0).T,
    "folded": lambda x: jnp.sort(x.reshape(-1, 3), 1).reshape(x.shape),
    "picked": lambda x: x[jnp.arange(len(x)), x[:, :, 0, 0].argmax(1)],
    "taken": lambda x: jnp.take_along_axis(x, x.argmin(2, keepdims=True), 2),
    "set": lambda x: x.at[:, 0].set(1) + np.ones((len(x), 1, 1, 3), np.float32),
    "looped over rows": lambda x: in_a_loop(x.swapaxes(0, 1)).swapaxes(0, 1),
    "mapped": lambda x: lax.map(jnp.flip, x),
    "stacked and parted": lambda x: jnp.maximum(*jnp.split(jnp.concatenate([x, -x]) + 1, 2)),
    "product": lambda x: jnp.einsum("bhwc,bhvc->bwv", jnp.round(x), jnp.round(x)),
    "a size like the marker": lambda x: jnp.cumsum(jnp.sign(x[:, 0, 0, :1]).repeat(4099, 1), 1),
}


@pytest.mark.parametrize("case", MIXING)
def test_code_that_mixes_examples_or_uses_the_batch_size_is_refused(case):
    with pytest.raises(ValueError, match=r"mixes the examples|size of the batch"):
        qjax.freeze(nnx.Sequential(MIXING[case], quantizer()), X)
    floats = {"*": qjax.Rule(keep_float=True)}
    options = {"weights": INT8, "activations": INT8, "target": "litert", "rules": floats}
    with pytest.raises(ValueError, match=r"mixes the examples|size of the batch|random numbers"):
        qjax.quantize_model(nnx.Sequential(MIXING[case]), X, **options)


@pytest.mark.parametrize("function", [lambda x: x * min(len(x), 2), lambda x: x[:, :1].squeeze()])
def test_code_that_treats_one_example_otherwise_is_refused(function):
    with pytest.raises(ValueError, match="the same for one example"):
        qjax.freeze(nnx.Sequential(function, quantizer()), X)


def test_a_layer_that_slides_along_the_batch_is_refused():
    def swap(x):
        return x.transpose(1, 0, 2, 3)

    with pytest.raises(ValueError, match="mixes the examples"):
        qjax.freeze(nnx.Sequential(swap, quantizer(), layers.MaxPool(3, 1, "SAME"), swap), X)


@pytest.mark.parametrize("case", SEPARATE)
def test_code_that_keeps_examples_apart_is_kept(case):
    model = nnx.Sequential(SEPARATE[case], quantizer())
    with qjax.portable():
        assert_freezes(model, X)


class Picks(layers.Layer):
    """Returns its input at `gain` times the scale, after no step or one that it ignores."""

    def __init__(self, runs, gain):
        super().__init__(None)
        self.runs, self.gain = runs, gain

    def real(self, x):
        return x * self.gain

    def exact(self, run, x):
        if self.runs:
            run(steps.Slice(((None, None, -1),)), x.grid, x)
        return qjax.QArray(x.codes, qjax.Grid(x.scale * self.gain, x.zero_point, x.format))


@pytest.mark.parametrize(("runs", "gain"), [(False, 1), (True, 1), (False, 4)])
def test_a_layer_may_return_its_input(runs, gain, tmp_path):
    def call(m, x):
        fine, coarse = m.fine(x), m.coarse(x)
        return m.picks(fine).dequantize(), coarse.dequantize()

    coarse = layers.Quantize(target="litert", range=(-99, 99))
    model = Net(call, fine=quantizer("litert"), coarse=coarse, picks=Picks(runs, gain))
    model.eval()
    qjax.save(network := qjax.freeze(model, X), tmp_path / "model.tflite")
    for each in (network, qjax.load(tmp_path / "model.tflite", target="litert")):
        np.testing.assert_array_equal(each(X), model(X))


def test_a_network_takes_and_returns_the_models_pytrees():
    def model(pair, other):
        a, b, c = (quantizer()(x).dequantize() for x in (pair["a"], pair["b"][0] - 1, other))
        return {"z": [a, c], "y": b}

    arguments = {"b": [X], "a": X[:, 0]}, X[::-1]
    network, expected = qjax.freeze(model, arguments), model(*arguments)
    for result in (
        network(*arguments),
        network(*jax.tree.leaves(arguments)),
        jax.jit(lambda network: network(*arguments))(pickle.loads(pickle.dumps(network))),
    ):
        jax.tree.map(np.testing.assert_array_equal, result, expected)
    with pytest.raises(TypeError, match="arguments like"):
        network({"a": X, "c": [X]}, X)


PIXELS = np.uint8(np.abs(X) * 99 % 256)


@pytest.mark.parametrize(
    "prepare",
    [
        lambda x: x.reshape(len(x), -1) / 64,
        lambda x: jnp.float32((x + 200) >> 6),
        lambda x: qjax.QArray(x, qjax.Grid(1 / 64, 9, qjax.Int(8, signed=False))),
    ],
    ids=["cast", "integer arithmetic", "codes"],
)
def test_integer_inputs_keep_their_meaning(prepare):
    assert_freezes(nnx.Sequential(prepare, quantizer()), PIXELS)


def test_a_converted_model_of_pixels_freezes_and_saves(tmp_path):
    model = nnx.Sequential(lambda d: d["image"] / 255, nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
    x = {"image": PIXELS}
    qmodel = qjax.quantize_model(model, x, weights=INT8, activations=INT8, target="litert")
    qjax.calibrate(qmodel, [x])
    qmodel.eval()
    qjax.save(network := qjax.freeze(qmodel, x), tmp_path / "model.tflite")
    np.testing.assert_array_equal(network(x), qmodel(x))
    np.testing.assert_array_equal(network(np.float32(PIXELS)), qmodel(x))


def test_a_diverged_layer_is_named():
    layer = layers.MultiThreshold(1, qjax.TERNARY)
    layer.thresholds[...] *= np.nan
    with pytest.raises(ValueError, match="'layers/0' holds NaN"):
        qjax.freeze(nnx.Sequential(layer), X)


def test_examples_may_be_a_tuple_of_pytrees_of_any_dtype():
    def model(pair, other):
        return quantizer()(pair["a"]), quantizer()(pair["b"] + other)

    network = qjax.freeze(model, ({"a": np.uint8(X), "b": X[:, 0]}, X[:, 0]))
    assert [tensor.shape for tensor in network.inputs] == [(1, 6, 6, 3), (1, 6, 3), (1, 6, 3)]
    with pytest.raises(ValueError, match="batch as its first axis"):
        qjax.freeze(quantizer(), 1.0)
