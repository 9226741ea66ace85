"""The corners of ONNX's operators, against ONNX Runtime at its default optimisation level."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto

import qjax
from tests.interop.onnx.graphs import (
    LEVELS,
    Sketch,
    as_tuple,
    cleaned,
    run_onnxruntime,
    run_qonnx,
)

UNSIGNED = np.uint8(128)


def pair(g, x, scale, zero=UNSIGNED):
    return g.DequantizeLinear(g.QuantizeLinear(x, scale, zero), scale, zero)


def assert_matches(g, outputs, x, folder):
    """The loaded network, and the file that it saves, give what the runtime gives."""
    path = g.save(folder, *outputs)
    expected, net = list(run_onnxruntime(path, [x]).values()), qjax.load(path)
    with qjax.portable():
        results = [as_tuple(net(x))]
    qjax.save(net, path)
    results += [run_onnxruntime(path, [x], level).values() for level in (LEVELS[0], LEVELS[-1])]
    for result in results:
        for name, ours, theirs in zip(outputs, result, expected, strict=True):
            np.testing.assert_array_equal(ours, theirs, name, strict=True)


def test_a_change_of_sign_at_one_scale_clamps(tmp_path):
    g, x = Sketch(), np.arange(-300, 300, dtype=np.float32)[None]
    source = g.input(1, 600)
    signed, unsigned = (pair(g, source, 1.0, each(0)) for each in (np.int8, np.uint8))
    outputs = [pair(g, signed, 1.0, np.uint8(0)), pair(g, unsigned, 1.0, np.int8(0))]
    assert_matches(g, [*outputs, g.Concat(signed, unsigned, axis=1)], x, tmp_path)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_adjacent_quantizers_merge_as_the_optimiser_merges_them(dtype, tmp_path, rng):
    g, outputs, limits = Sketch(), [], np.iinfo(dtype)
    source = g.input("batch", 400)

    def any_pair(x):
        zero = dtype(rng.integers(limits.min + 60, limits.max - 60))
        return pair(g, x, rng.uniform(0.01, 0.05), zero)

    for count in (2, 3, 4, 5):
        outputs.append(source)
        for _ in range(count):
            outputs[-1] = any_pair(outputs[-1])
    outputs += [any_pair(g.Identity(any_pair(source))), any_pair(g.Relu(any_pair(source)))]
    # A pair that something else reads stays.
    outputs += [shared := any_pair(source), any_pair(shared)]
    assert_matches(g, outputs, g.normal(8, 400, scale=2), tmp_path)


@pytest.mark.parametrize("batch", ["batch", 64])
@pytest.mark.parametrize("per_channel", [False, True])
def test_float_biases_are_rounded_as_the_optimiser_rounds_them(batch, per_channel, tmp_path, rng):
    """Scales are powers of two, so that the layers which the runtime leaves in floats are exact."""
    g = Sketch(19)
    source = g.input(batch, 4, 5)

    def weights(*shape, axis):
        scale = 2.0 ** -rng.integers(2, 5, shape[axis] if per_channel else ())
        codes = rng.integers(122, 135, shape, np.uint8)
        return g.DequantizeLinear(codes, scale, np.full(np.shape(scale), UNSIGNED), axis=axis)

    def x(move=lambda x: x):
        return pair(g, move(source), 0.5)

    outputs = [
        g.Conv(x(), weights(3, 4, 2, axis=0), g.normal(3)),
        g.Relu(g.Conv(x(), weights(3, 4, 2, axis=0), g.normal(3))),
        g.ConvTranspose(x(), weights(4, 3, 2, axis=1), g.normal(3)),
        g.Gemm(x(g.Flatten), weights(3, 20, axis=0), g.normal(3), transB=1),
        g.Gemm(x(g.Flatten), weights(20, 3, axis=1), g.normal(3), alpha=0.5),
        g.Gemm(x(g.Flatten), weights(20, 3, axis=1), g.normal(1, 3)),
        g.Add(g.normal(3), g.MatMul(x(g.Flatten), weights(20, 3, axis=1))),
        g.Add(g.MatMul(x(), weights(5, 3, axis=1)), g.normal(3)),
    ]
    outputs = [pair(g, each, 0.125) for each in outputs]
    assert_matches(g, outputs, g.normal(64, 4, 5, scale=2), tmp_path)


@pytest.mark.parametrize("nearest", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
def test_nearest_resizing(nearest, tmp_path):
    g, x = Sketch(19), np.arange(20, dtype=np.uint8).reshape(1, 1, 1, 20)
    source, outputs = g.input(*x.shape, dtype=np.uint8), []
    for rule in ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"):
        options = {"nearest_mode": nearest, "coordinate_transformation_mode": rule}
        sizes = [("", [1, 1, 1, new]) for new in (1, 6, 14, 22, 26, 34, 38, 58)]
        scales = [([1, 1, 1, scale],) for scale in (0.35, 1.04, 1.3, 2.7)]
        outputs += [g.Resize(source, "", *each, **options) for each in (*sizes, *scales)]
    assert_matches(g, [g.DequantizeLinear(g.Concat(*outputs, axis=3), 1.0)], x, tmp_path)


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
def test_same_padding_with_any_stride(mode, tmp_path, rng):
    g, outputs, grid = Sketch(19), [], (1.0, UNSIGNED)
    x = g.input("batch", 2, 12, 11, dtype=np.uint8)
    for taps, strides in [((1, 1), (4, 6)), ((2, 3), (6, 2)), ((1, 2), (3, 7))]:
        options = {"kernel_shape": taps, "strides": strides, "auto_pad": mode}
        kernel = rng.integers(126, 131, (2, 2, *taps), np.uint8)
        real, weights = (g.DequantizeLinear(each, *grid) for each in (x, kernel))
        outputs += [
            g.QLinearConv(x, *grid, kernel, *grid, 8.0, UNSIGNED, **options),
            g.ConvInteger(x, kernel, **options),
            g.MaxPool(x, **options),
            g.QuantizeLinear(g.AveragePool(real, **options), *grid),
            g.ConvTranspose(real, weights, output_padding=[1, 0], **options),
        ]
    assert_matches(g, outputs, rng.integers(0, 256, (2, 2, 12, 11), np.uint8), tmp_path)


def test_slices_that_go_backwards(tmp_path):
    g, x = Sketch(), np.arange(5, dtype=np.uint8)[None]
    source = g.input(1, 5, dtype=np.uint8)
    limits = itertools.product((-9, -2, 3, 9), (-(2**63), -6, 2**31 - 1, 2**63 - 1), (-1, -2, -9))
    outputs = [g.Slice(source, [start], [end], [1], [step]) for start, end, step in limits]
    assert_matches(g, [g.DequantizeLinear(g.Concat(*outputs, axis=1), 1.0)], x, tmp_path)


@pytest.mark.parametrize("fmod", [0, 1])
def test_the_sign_of_a_remainder(fmod, tmp_path):
    g = Sketch()
    rest = g.Cast(g.Mod([-7, 7, -7, 7], [3, -3, -3, 3], fmod=fmod), to=TensorProto.FLOAT)
    outputs = [g.Add(pair(g, g.input(1, 4), 1.0), rest)]
    assert_matches(g, outputs, np.zeros((1, 4), np.float32), tmp_path)


def test_quantizers_compute_in_the_type_that_they_state(tmp_path):
    g, half = Sketch(23), np.float16(0.125)
    x = g.input(1, 999)
    codes = g.QuantizeLinear(x, 0.1, precision=TensorProto.FLOAT, output_dtype=TensorProto.INT8)
    outputs = [codes, g.DequantizeLinear(codes, 0.1, output_dtype=TensorProto.FLOAT)]
    assert_matches(g, outputs, g.normal(1, 999, scale=8), tmp_path)

    outputs = [
        g.QuantizeLinear(x, 0.1, precision=TensorProto.FLOAT16),
        g.QuantizeLinear(x, half),
        g.DequantizeLinear(codes, 0.1, output_dtype=TensorProto.FLOAT16),
        g.DequantizeLinear(codes, half),
    ]
    with pytest.raises(qjax.UnsupportedModelError) as caught:
        qjax.load(g.save(tmp_path, *outputs))
    assert [why for _, why in caught.value.nodes] == [
        "it computes in float16, and qjax in float32"
    ] * 4


@pytest.mark.parametrize(("signed", "narrow"), [(1, 0), (1, 1), (0, 0), (0, 1)])
def test_truncating_to_one_bit(signed, narrow, tmp_path):
    g, x = Sketch(qonnx_version=2), np.arange(-20, 20, dtype=np.float32)[None] / 2
    options = {"signed": signed, "narrow": narrow, "rounding_mode": "FLOOR"}
    path = g.save(tmp_path, g.Trunc(g.input(1, 40), 0.5, 0.0, 8.0, 2.0, 1.0, **options))
    net = qjax.load(path)
    qjax.save(net, saved := tmp_path / "saved.onnx")
    for file in (path, saved):
        model, _ = cleaned(file, 1)
        np.testing.assert_array_equal(net(x), run_qonnx(model, [x])[model.graph.output[0].name])
