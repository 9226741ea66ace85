"""Saved files give the same codes in old and new versions of tflite-micro."""

import math

import numpy as np
import pytest
from flax import nnx

import qjax
from qjax import Int, layers
from qjax.interop.tflite.decode import decode
from tests.interop.tflite.runtimes import Runtime

TARGET = "tflite-micro"


def in_old_version(codes, alpha, x, out):
    """RELU or LEAKY_RELU with ratios in float32, in Python's integers."""
    results, limits = [], np.iinfo(out.type)
    for offset in (codes.astype(int) - x.zero_point[0]).tolist():
        fraction, exponent = math.frexp(
            x.scale[0] * np.float32(alpha if offset < 0 else 1) / out.scale[0]
        )
        high = (offset << max(exponent, 0)) * round(fraction * 2**31) + 2**30 >> 31
        shift = max(-exponent, 0)
        results.append(int(math.copysign(abs(high) + (1 << shift >> 1) >> shift, high)))
    return np.clip(results + out.zero_point[0], limits.min, limits.max)


# With equal ranges and a round slope, many 8-bit results lie next to a tie.
@pytest.mark.parametrize(("bits", "top"), [(16, 3.3), (16, 7.1), (8, 5.0), (8, 3.0)])
@pytest.mark.parametrize("kind", ["leaky_relu", "relu", "clip"])
def test_rectifiers_get_scales_at_which_both_versions_agree(kind, bits, top, tmp_path):
    format, path = Int(bits), tmp_path / "model.tflite"
    if kind == "clip":
        layer = layers.Quantize(format, target=TARGET, activation="relu")
    else:
        layer = layers.Table(kind, format, target=TARGET, alpha=0.3)
    layer.output.set_range(-top, top)
    model = nnx.Sequential(layers.Quantize(format, target=TARGET, range=(-5, 5)), layer)
    model.eval()
    codes = np.arange(format.min, format.max + 1).astype(format.dtype)[None]
    net = qjax.freeze(model, np.float32(codes))
    qjax.save(net, path)

    (op,) = decode(path.read_bytes()).operators
    alpha = op.options.alpha if kind == "leaky_relu" else 0
    (new,) = Runtime(path.read_bytes(), TARGET)(codes)
    np.testing.assert_array_equal(new[0], in_old_version(codes[0], alpha, *op.inputs, op.output))
    np.testing.assert_array_equal(new, model(net.integer_inputs[0].grid.values(codes)).codes)
    np.testing.assert_allclose(op.output.scale, layer.output.grid().scale, rtol=1e-3)
    assert alpha == pytest.approx(0.3 * (kind == "leaky_relu"), rel=1e-3)
