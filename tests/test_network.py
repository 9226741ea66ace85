import pickle

import jax
import numpy as np
import pytest

import qjax
from qjax import steps
from qjax.network import Network, Node, Tensor, execute
from tests import oracles

INT8 = qjax.Int(8)
GRID = qjax.Grid(np.float32(0.5), np.int32(0), INT8)
KERNEL = oracles.codes(np.random.default_rng(0), qjax.Int(3), (3, 8, 8))
TARGET = "tflite-micro"


@pytest.fixture(scope="module")
def network():
    """`x + conv(x) / 16` on one grid."""
    conv = steps.Linear.build(TARGET, GRID, KERNEL, qjax.Grid(1 / 16, 0, INT8), None, GRID)

    def node(name, step, *inputs):
        return Node(step, inputs, Tensor.on(name, (1, 9, 8), GRID))

    nodes = (
        node("codes", steps.Quantize.build(TARGET, GRID), "x"),
        node("conv", conv, "codes"),
        node("sum", steps.Add.build(TARGET, GRID, GRID, GRID), "conv", "codes"),
        Node(steps.Dequantize.build(GRID), ("sum",), Tensor("y", (1, 9, 8))),
    )
    return Network(nodes, (Tensor("x", (1, 9, 8)),), ("y",), TARGET)


@pytest.fixture
def case(rng):
    """Input codes, the convolution's codes and the output's."""
    codes = oracles.codes(rng, INT8, (3, 9, 8))
    sums = oracles.conv(codes, KERNEL, (1,), [(1, 1)], (1,))
    conv = oracles.requantize(sums, 2**30, 34, "double", 0, -128, 127)
    return codes, conv, np.clip(conv + codes, -128, 127)


@pytest.mark.usefixtures("both_ways")
def test_values_codes_and_intermediates(network, case):
    codes, conv, output = case
    np.testing.assert_array_equal(network.run_integer(codes), output)
    np.testing.assert_array_equal(network(codes / 2), output / 2)
    intermediates = network.intermediates(codes, integer=True)
    assert list(intermediates) == ["conv", "sum", "y"]
    np.testing.assert_array_equal(intermediates["conv"], conv)


def test_as_an_argument_under_vmap_exported_and_pickled(network, case):
    codes, _, output = case
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 9, 8"), np.int8)
    results = [
        jax.jit(Network.run_integer)(network, codes),
        jax.vmap(network.run_integer)(codes[:, None])[:, 0],
        jax.export.export(jax.jit(network.run_integer))(shape).call(codes),
        pickle.loads(pickle.dumps(network)).run_integer(codes),
    ]
    np.testing.assert_array_equal(results, [output] * len(results))


def test_elementwise_steps_run_inside_the_kernel_before_them(network, case):
    jaxpr = jax.make_jaxpr(lambda x: execute(network.nodes, {"codes": x}, ["sum"]))(case[0])
    assert str(jaxpr).count("qjax_kernel") == 1


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("__call__", [np.zeros((1, 9, 7), np.float32)], r"'x' must have shape \(batch, 9, 8\)"),
        ("__call__", [np.zeros((1, 9, 8), np.int8)], "must hold real values"),
        ("run_integer", [np.zeros((1, 9, 8))], "must hold int8 codes"),
        ("run_integer", [np.full((1, 9, 8), 200, np.uint8)], r"must lie in \[-128, 127\]"),
        ("run_integer", [], "takes 1 input"),
    ],
)
def test_bad_inputs_are_named(network, method, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(network, method)(*arguments)


def test_traced_codes_never_wrap(network, case):
    (codes, _, output), run = case, jax.jit(network.run_integer)
    np.testing.assert_array_equal(run(np.int32(codes)), output)
    with pytest.raises(ValueError, match=r"must lie in \[-128, 127\], got traced uint8"):
        run(np.full(codes.shape, 200, np.uint8))
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="127], got 200"):
        run(np.full(codes.shape, 200, np.int32)).block_until_ready()
