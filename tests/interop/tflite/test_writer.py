"""Networks made of steps, saved and run in the real runtimes."""

import math

import jax
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from qjax import Grid, Int, steps
from qjax.interop import UnsupportedModelError
from qjax.interop.tflite import write
from qjax.interop.tflite.decode import decode
from qjax.network import Network, Node, Tensor
from tests.interop.tflite.runtimes import Runtime, assert_same, in_turn, random_codes


class Net:
    """Builds a network whose outputs are the tensors that no node reads."""

    def __init__(self, target, shape, bits=8):
        self.target, self.format, self.rng = target, Int(bits), np.random.default_rng(0)
        self.nodes, self.real = [], Tensor("real", (1, *shape))
        grid = self.grid(8, -2)
        self.x = self.add(steps.Quantize.build(target, grid), [self.real], grid)

    def grid(self, span, zero_point=0):
        zero_point = zero_point if self.format.bits <= 8 else 0
        return Grid(np.float32(span / self.format.levels), np.int32(zero_point), self.format)

    def add(self, step, inputs, grid=None):
        examples = (jax.ShapeDtypeStruct(each.shape, each.dtype) for each in inputs)
        shape, name = jax.eval_shape(step, *examples).shape, f"n{len(self.nodes)}"
        output = Tensor.on(name, shape, grid or inputs[0].grid)
        self.nodes.append(Node(step, tuple(each.name for each in inputs), output))
        return output

    def linear(self, x, shape, has_bias=True, **options):
        kernel = self.rng.integers(-7, 8, shape).astype(np.int8)
        scales = self.rng.uniform(0.1, 0.2, shape[-1]) / math.sqrt(math.prod(shape[:-1]))
        bias = np.float32(self.rng.normal(0, 0.5, shape[-1])) if has_bias else None
        grid, out = Grid(np.float32(scales), 0, Int(4)), self.grid(5, 1)
        step = steps.Linear.build(self.target, x.grid, kernel, grid, bias, out, **options)
        return self.add(step, [x], out)

    def table(self, function, x):
        out = steps.Table.grid(self.target, function, x.grid) or self.grid(5, -3)
        return self.add(steps.Table.build(self.target, function, x.grid, out), [x], out)

    def network(self):
        read = {name for node in self.nodes for name in node.inputs}
        ends = [node.output for node in self.nodes if node.output.name not in read]
        last = [
            Node(steps.Dequantize.build(end.grid), (end.name,), Tensor(f"y_{end.name}", end.shape))
            for end in ends
        ]
        names = tuple(node.output.name for node in last)
        return Network((*self.nodes, *last), (self.real,), names, self.target)


def images(target, bits):
    n = Net(target, (6, 5, 4), bits)
    x = n.linear(n.x, (3, 2, 4, 4), padding=((2, 0), (0, 3)), strides=(1, 2), activation=(-0.5, 2))
    n.linear(x, (2, 2, 1, 8), feature_group_count=4, kernel_dilation=2, activation=(0, 6))
    n.linear(x, (2, 2, 2, 4), has_bias=False, feature_group_count=2)
    n.linear(x, (4, 3), has_bias=False)
    n.add(steps.MaxPool((3, 3), 2, ((1, 1), (2, 0))), [x])
    n.add(steps.Concatenate(1), [x] * 21)
    n.add(steps.Requantize.build(target, x.grid, out := n.grid(5.7, 2)), [x], out)
    return n.network()


def transposed(target, bits):
    n = Net(target, (3, 4, 4), bits)
    n.linear(n.x, (3, 4, 4, 2), transposed=True, strides=2, activation=(0, math.inf))
    n.linear(n.x, (1, 2, 4, 2), transposed=True, strides=3)
    explicit = {"padding": ((0, 3), (4, 1)), "kernel_dilation": (1, 2), "feature_group_count": 2}
    n.linear(n.x, (2, 2, 2, 6), transposed=True, strides=(2, 1), **explicit)
    return n.network()


def sequences(target, bits):
    n = Net(target, (12, 4), bits)
    x = n.linear(n.x, (3, 4, 4), padding=((2, 0),))
    x = n.add(steps.AvgPool.build(target, x.grid, x.grid, 3, 2, "SAME"), [x])
    x = n.add(steps.Resize.nearest((6,), (9,), half_pixel_centers=True), [x])
    x = n.linear(x, (3, 4, 4), transposed=True, strides=2, padding="VALID")
    x = n.add(steps.Slice(((None, None, -2),)), [x])
    out = n.grid(2, 1)
    n.add(steps.Mean.build(target, x.grid, out, x.shape, [1]), [x], out)
    n.add(steps.Add.build(target, x.grid, x.grid, out, activation=(-0.25, 0.5)), [x, x], out)
    return n.network()


def tables(target, bits):
    n = Net(target, (256,), bits)
    for function in ("relu", "relu6", "leaky_relu", "sigmoid", "tanh", "silu"):
        n.table(function, n.x)
    for function in ("hard_swish", "elu", "relu_n1_to_1"):
        n.table(function, n.x)
    if bits <= 8 or target != "tflite-micro":
        for function in ("gelu", "gelu_tanh", "exp", math.sin):
            n.table(function, n.x)
    return n.network()


CASES = [(build, bits) for bits in (4, 8, 12) for build in (tables, images, transposed, sequences)]


@pytest.mark.parametrize(("build", "bits", "target"), in_turn(CASES))
def test_the_runtime_and_the_loaded_file_give_the_networks_codes(build, bits, target, load, rng):
    net = build(target, bits)
    contents, codes = write(net), random_codes(rng, *net.integer_inputs, 24)
    assert_same(net.run_integer(codes), Runtime(contents, target).batch(codes))
    if bits == 4:
        x = np.float32(rng.normal(0, 4, codes.shape))
        for ours, again in zip(net(x), load(contents, target)(x), strict=True):
            np.testing.assert_array_equal(again, ours)


@pytest.mark.parametrize(("bits", "other", "target"), in_turn([(8, 16), (12, 5), (16, 8)]))
def test_any_step_may_change_the_width(bits, other, target, load, rng):
    n = Net(target, (4, 4, 4), bits)
    same = n.linear(n.x, (4, 4))
    n.format = Int(other)
    y, out = n.linear(n.x, (2, 2, 4, 4), activation=(-0.5, 2)), n.grid(7, 3)
    n.linear(n.x, (2, 2, 1, 4), feature_group_count=4, activation=(0, 6))
    n.linear(n.x, (2, 2, 4, 2), transposed=True, strides=2)
    n.linear(n.x, (4, 3), has_bias=False)
    for a, b in [(n.x, same), (n.x, y), (y, n.x)]:
        n.add(steps.Add.build(target, a.grid, b.grid, out, subtract=a is y), [a, b], out)
        n.add(steps.Mul.build(target, a.grid, b.grid, out, activation=(0, 6)), [a, b], out)
    n.add(steps.Mean.build(target, n.x.grid, out, n.x.shape, [1, 2]), [n.x], out)
    n.add(steps.Requantize.build(target, n.x.grid, out), [n.x], out)
    for function in ("relu", "relu6", "leaky_relu", "silu", "hard_swish", "elu", "exp", math.sin):
        n.table(function, n.x)
    net = n.network()
    contents, codes = write(net), random_codes(rng, *net.integer_inputs, 200)
    expected = Runtime(contents, target).batch(codes)
    assert_same(net.run_integer(codes), expected)
    if target == "tflite-micro" and bits == 8:
        assert_same(load(contents, target).run_integer(codes), expected)


def test_litert_can_resize_the_batch(rng):
    net = images("litert", 8)
    codes = random_codes(rng, *net.integer_inputs, 24)
    interpreter = Interpreter(model_content=write(net))
    assert interpreter.get_input_details()[0]["shape_signature"].tolist() == [-1, 6, 5, 4]
    results = interpreter.get_signature_runner()(n0=codes)
    for tensor, expected in zip(net.integer_outputs, net.run_integer(codes), strict=True):
        np.testing.assert_array_equal(results[tensor.name], expected)


def test_constants_are_aligned():
    contents = write(images("tflite-micro", 8))
    start = np.frombuffer(contents, np.uint8).ctypes.data
    constants = [each.data for each in decode(contents).tensors if each.data is not None]
    assert {(each.ctypes.data - start) % 16 for each in constants} == {0}


def test_one_error_names_every_node_that_cannot_be_saved():
    n = Net("tflite-micro", (4, 4, 4, 2))
    x = n.linear(n.x, (1, 1, 1, 2, 2))
    x = n.add(steps.Reshape((16, 8)), [x])
    n.add(steps.Function(abs, "absolute"), [x])
    with pytest.raises(UnsupportedModelError, match=r"3-D.*\n.*absolute") as caught:
        write(n.network())
    assert [name for name, _ in caught.value.nodes] == ["n1", "n3"]


def test_other_targets_are_refused():
    with pytest.raises(ValueError, match=r"'onnxruntime' is saved as \.onnx"):
        write(Net("onnxruntime", (4,)).network())
