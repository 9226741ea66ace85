"""Networks trained in qjax, saved, and run in the real runtimes."""

import functools

import jax
import numpy as np
import onnx
import pytest
from flax import nnx
from qonnx.util.inference_cost import inference_cost

import qjax
from qjax import BIPOLAR, TERNARY, Int, layers, steps
from qjax.network import Node, Tensor
from tests.interop.onnx.graphs import LEVELS, as_tuple, cleaned, run_onnxruntime, run_qonnx
from tests.layers.models import Residual, images, train

UINT8, UINT4 = Int(8, signed=False), Int(4, signed=False)


def binary():
    common = {"weights": BIPOLAR, "target": "finn", "rngs": nnx.Rngs(0)}
    conv = functools.partial(layers.Conv, activations=BIPOLAR, batch_norm=True, **common)
    return nnx.Sequential(
        layers.Quantize(target="finn"),
        conv(3, 8, (3, 3)),
        conv(8, 8, (3, 3), pad_value=1),
        layers.MaxPool(2, 2),
        lambda x: x.reshape(x.shape[0], -1),
        layers.Dense(72, 4, activations=None, **common),
    )


class Assorted(nnx.Module):
    """The layers that `Residual` lacks, with two outputs."""

    def __init__(self, target, weights, activations, gates):
        common = {"weights": weights, "target": target, "rngs": nnx.Rngs(0)}
        self.input = layers.Quantize(activations, target=target)
        self.up = layers.ConvTranspose(3, 5, (3, 2), strides=2, activations=activations, **common)
        self.silu = layers.Table(nnx.silu, activations, target=target)
        self.mean = layers.Mean(activations, target=target, keepdims=True)
        self.excite = layers.Dense(5, 5, activations=activations, **common)
        self.sigmoid = layers.Table("sigmoid", activations, target=target)
        self.mul = layers.Mul(activations, target=target)
        self.pool = layers.AvgPool(3, 2, "SAME", target=target, count_include_pad=True)
        self.join = layers.Concatenate(activations, target=target)
        self.conv = layers.Conv(8, 4, (2, 3), kernel_dilation=(2, 1), activations=gates, **common)
        self.grow = layers.Move(steps.Resize.nearest((3, 6), (6, 12)))
        self.head = layers.Conv(
            4, 2, (1, 1), activations=None if target == "finn" else UINT8, **common
        )

    def __call__(self, x):
        x = self.input(x)
        y = self.silu(self.up(x))
        y = self.pool(self.mul(self.sigmoid(self.excite(self.mean(y))), y))
        y = self.conv(self.join(y, x))
        return self.head(self.grow(y[:, 1::2])), y


def frozen(model, x):
    model.eval()
    return qjax.freeze(model, x[:1])


def check(net, path, *inputs):
    """Saves a network and checks the file in its runtime, and as qjax loads it."""
    qjax.save(net, path)
    onnx.checker.check_model(path)
    ours, back = as_tuple(net(*inputs)), qjax.load(path)
    if net.target == "finn":
        model, _ = cleaned(path, len(inputs[0]))
        tensors = run_qonnx(model, inputs)
        runs = [[tensors[each.name] for each in model.graph.output]]
    else:
        runs = [run_onnxruntime(path, inputs, level).values() for level in LEVELS]
        check_operand_types(onnx.load(path))
    for results in (*runs, as_tuple(back(*inputs))):
        for result, expected in zip(results, ours, strict=True):
            np.testing.assert_array_equal(result, expected)
            assert len(np.unique(expected)) > 1

    def interface(net):
        ends = (*net.integer_inputs, *net.integer_outputs)
        return net.target, net.inputs, net.outputs, [(t.shape, t.dtype, t.zero_point) for t in ends]

    assert interface(back) == interface(net)
    assert back.integer_inputs[0].scale == net.integer_inputs[0].scale


def check_operand_types(model):
    """ONNX Runtime's kernel for mixed operands saturates on CPUs without VNNI."""
    types = {each.name: each.data_type for each in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type in ("QLinearConv", "QLinearMatMul", "QGemm"):
            assert types[node.input[2]] == types[node.input[3]]
        assert node.op_type not in ("Conv", "MatMul", "Gemm")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "macs"),
    [
        (lambda: Residual("onnxruntime"), None),
        (lambda: Residual("finn", TERNARY, Int(4)), 36 * 8 * (27 + 9) + 72 * 4),
        (binary, 36 * 8 * (27 + 72) + 72 * 4),
    ],
    ids=["residual", "residual-finn", "binary-finn"],
)
def test_trained_networks(tmp_path, build, macs):
    model, (x, _) = build(), images(64, seed=99)
    train(model, steps=10)
    check(frozen(model, x), tmp_path / "net.onnx", x)
    if macs:
        cost = inference_cost(str(tmp_path / "net.onnx"), discount_sparsity=False)["total_cost"]
        assert cost["total_macs"] == macs
        assert not any("FLOAT" in name for name in cost if name.startswith("op_mac"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "weights", "activations", "last"),
    [
        ("onnxruntime", Int(4), UINT8, Int(5)),
        ("finn", Int(3), Int(6), UINT4),
    ],
    ids=str,
)
def test_other_layers(tmp_path, target, weights, activations, last):
    model, (x, _) = Assorted(target, weights, activations, last), images(32)
    nnx.jit(lambda model, x: model(x))(model, x)
    check(frozen(model, x), tmp_path / "net.onnx", x)


def chain(target, first, *stages):
    """A network of steps in a row. Each stage is a step and the grid of its result."""
    nodes, tensor = [], first
    for n, (step, grid) in enumerate(stages):
        shape = jax.eval_shape(step, np.zeros(tensor.shape, tensor.dtype)).shape
        output = Tensor.on(f"t{n}", shape, grid) if grid else Tensor(f"t{n}", shape)
        nodes.append(Node(step, (tensor.name,), tensor := output))
    return qjax.Network(tuple(nodes), (first,), (tensor.name,), target)


def test_the_optimiser_cannot_merge_adjacent_quantizers(tmp_path):
    coarse, fine = qjax.Grid(0.3, 1, Int(8)), qjax.Grid(0.07, -5, Int(8))
    stages = [
        stage
        for grid in (coarse, fine)
        for stage in (
            (steps.Quantize.build("onnxruntime", grid), grid),
            (steps.Dequantize.build(grid), None),
        )
    ]
    net = chain("onnxruntime", Tensor("x", (1, 50)), *stages)
    check(net, tmp_path / "net.onnx", np.linspace(-9, 9, 1000, dtype=np.float32).reshape(-1, 50))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("kernel_shape", [(64, 16), (3, 64, 16)])
def test_full_range_products_do_not_saturate(tmp_path, rng, dtype, kernel_shape):
    limits = np.iinfo(dtype)
    x = qjax.Grid(1.0, limits.min, qjax.formats.format_of(dtype))
    out = qjax.Grid(2.0**13 * len(kernel_shape), limits.min, x.format)
    kernel, bias = rng.integers(100, 128, kernel_shape, np.int8), np.arange(16, dtype=np.int32)
    layer = steps.Linear.build("onnxruntime", x, kernel, qjax.Grid(1.0, 0, Int(8)), bias, out)
    shape = (5, 64)[-len(kernel_shape) + 1 :]
    net = chain("onnxruntime", Tensor.on("x", (1, *shape), x), (layer, out))
    check(net, tmp_path / "net.onnx", rng.integers(limits.max - 40, limits.max, (9, *shape), dtype))


def test_one_error_names_every_node_that_cannot_be_saved(tmp_path):
    grid, sums = qjax.Grid(1.0, 0, Int(8)), qjax.Grid(1.0, 0, Int(32))
    long = steps.Linear.build("finn", grid, np.full((1041, 2), 127, np.int8), grid, None, None)
    net = chain(
        "finn",
        Tensor.on("x", (1, 1041), grid),
        (long, sums),
        (steps.Dequantize.build(sums), None),
        (steps.Function(jax.numpy.sin, "sin"), None),
    )
    with pytest.raises(qjax.UnsupportedModelError, match=r"(?s)'t0'.*2\*\*24.*'t2'.*'sin'"):
        qjax.save(net, tmp_path / "net.onnx")
    with pytest.raises(ValueError, match=r"must end in \.tflite"):
        qjax.save(chain("litert", net.inputs[0]), tmp_path / "net.onnx")
    assert not list(tmp_path.iterdir())
