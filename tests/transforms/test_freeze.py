import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import qjax
from qjax import layers, ops, steps
from tests.layers.models import INT8, assert_freezes, images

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
