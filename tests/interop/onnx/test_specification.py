"""ONNX's own node tests, for every standard operator that loads."""

import collections
import functools
import warnings

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

import qjax
from qjax.interop.onnx.reading.registry import READERS
from tests.interop.onnx.graphs import as_tuple

OPERATORS = sorted(kind for domain, kind in READERS if not domain)


@functools.cache
def cases():
    found = collections.defaultdict(list)
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        for case in collect_testcases():
            if len(nodes := case.model.graph.node) == 1 and "expanded" not in case.name:
                found[nodes[0].op_type].append(case)
    return found


def array_of(value):
    return (
        numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    )


def as_network(case, is_fed):
    """The case as a file that qjax could load, with its inputs and its expected outputs.

    If `is_fed`, the node's first input is the file's. Otherwise the node works on constants, and
    its results are added to an input of zeros. A quantizer marks the file as quantized.
    """
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    graph, (inputs, expected) = model.graph, ([*map(array_of, each)] for each in case.data_sets[0])
    for value, array in list(zip(graph.input, inputs, strict=True))[is_fed:]:
        graph.initializer.append(numpy_helper.from_array(array, value.name))
    del graph.input[is_fed:]
    graph.initializer.append(numpy_helper.from_array(np.float32(1), "one"))
    graph.node.append(helper.make_node("QuantizeLinear", ["one", "one"], ["unused"]))
    if is_fed:
        return model, inputs[:1], expected
    expected = [np.float32(each)[None] for each in expected]
    for value, array in zip(graph.output, expected, strict=True):
        name, value.name = value.name, f"{value.name} sum"
        graph.input.append(helper.make_tensor_value_info(f"{name} zeros", 1, array.shape))
        graph.node.append(helper.make_node("Cast", [name], [f"{name} real"], to=1))
        graph.node.append(helper.make_node("Add", [f"{name} zeros", f"{name} real"], [value.name]))
    return model, [np.zeros_like(each) for each in expected], expected


def passes(case, is_fed, path):
    """Whether the case loads. If it does, it must give the expected values."""
    model, inputs, expected = as_network(case, is_fed)
    if not all(each.size for each in inputs):  # Exporters write 0 for a size that is open.
        return False
    onnx.save(model, path)
    try:
        net = qjax.load(path)
    except qjax.UnsupportedModelError:
        return False
    with qjax.portable():  # Other tests cover the kernels, which are slower to compile.
        results = as_tuple(net(*inputs))
    for ours, theirs in zip(results, expected, strict=True):
        # A result whose first axis is not the batch keeps one in front.
        assert ours.shape == theirs.shape or ours.size == theirs.size, case.name
        ours = np.reshape(ours, theirs.shape)
        if theirs.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, case.rtol, 1e-6, err_msg=case.name)
        else:
            np.testing.assert_array_equal(ours, theirs, case.name)
    return True


@pytest.mark.slow
@pytest.mark.parametrize("kind", OPERATORS)
def test_each_node_test_passes_or_is_refused(kind, tmp_path):
    results = [
        passes(case, is_fed, tmp_path / "model.onnx")
        for case in cases()[kind]
        if all(each.type.HasField("tensor_type") for each in case.model.graph.input)
        for is_fed in (False, True)[: 1 + bool(case.model.graph.input)]
    ]
    assert any(results)
