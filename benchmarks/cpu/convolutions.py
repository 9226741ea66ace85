"""Convolutions with bias and requantization against XNNPACK, and binary ones against OpenVINO."""

import dataclasses
import functools
import math
import os
import random
import sys

import jax
import numpy as np

from benchmarks.cpu.case import Case, litert, onnx_runtime
from benchmarks.timing import THREADS, Seconds, waiting
from qjax import Grid, Int, ops, steps
from tests.steps.one_op import INT8, INT32, UINT8, Operand, onnx_file, random_codes, tflite_file


@dataclasses.dataclass(frozen=True)
class Layer:
    """A convolution with `"SAME"` padding. One that is 1-D has a height of 1."""

    x: tuple[int, int, int, int]
    window: tuple[int, int]
    features: int
    stride: int = 1
    groups: int = 1
    dilation: int = 1

    def __str__(self):
        options = {"stride": self.stride, "groups": self.groups, "dilation": self.dilation}
        notes = [f"{name} {value}" for name, value in options.items() if value > 1]
        window, x = ("×".join(map(str, sizes)) for sizes in (self.window, self.x))
        name = ", ".join([window, *notes, f"{x} → {self.features}"])
        return name.replace(f"groups {self.x[-1]},", "depthwise,")

    @property
    def kernel(self):
        return (*self.window, self.x[-1] // self.groups, self.features)

    @property
    def result(self):
        return (self.x[0], *(-(-size // self.stride) for size in self.x[1:3]), self.features)

    @property
    def macs(self):
        return math.prod(self.result) * math.prod(self.kernel[:-1])

    @property
    def geometry(self):
        names = ("strides", "feature_group_count", "kernel_dilation")
        return dict(zip(names, (self.stride, self.groups, self.dilation), strict=True))


LAYERS = [
    Layer((1, 56, 56, 64), (3, 3), 64),
    Layer((8, 14, 14, 256), (3, 3), 256),
    Layer((32, 28, 28, 32), (3, 3), 32),
    Layer((4, 27, 27, 37), (3, 3), 53),
    Layer((8, 28, 28, 128), (1, 1), 256),
    Layer((1, 14, 14, 96), (1, 1), 576),
    Layer((8, 56, 56, 64), (3, 3), 128, stride=2),
    Layer((4, 224, 224, 3), (3, 3), 32, stride=2),
    Layer((1, 224, 224, 3), (7, 7), 64, stride=2),
    Layer((8, 28, 28, 32), (5, 5), 48),
    Layer((16, 1, 500, 40), (1, 9), 64),
    Layer((32, 28, 28, 32), (3, 3), 32, groups=4),
    Layer((8, 28, 28, 128), (3, 3), 128, groups=4),
    Layer((32, 28, 28, 32), (3, 3), 32, dilation=2),
    Layer((8, 56, 56, 128), (3, 3), 128, groups=128),
    Layer((8, 56, 56, 144), (3, 3), 144, stride=2, groups=144),
    Layer((8, 28, 28, 120), (5, 5), 120, groups=120),
]


def int8():
    """8-bit convolution"""
    return {str(layer): functools.partial(_against_xnnpack, layer, 8) for layer in LAYERS}


def low_bit():
    """4-bit and 2-bit convolution"""
    wide = [layer for layer in LAYERS if layer.kernel[2] >= 16]
    chosen = [(4, layer) for layer in wide] + [(2, layer) for layer in wide[::3]]
    return {
        f"{bits} bits, {layer}": functools.partial(_against_xnnpack, layer, bits)
        for bits, layer in chosen
    }


def int8_random():
    """8-bit convolution, random shapes"""
    return {
        str(layer): functools.partial(_against_xnnpack, layer, 8) for layer in _random_layers(40)
    }


def low_bit_random():
    """4-bit convolution, random shapes"""
    return {
        str(layer): functools.partial(_against_xnnpack, layer, 4) for layer in _random_layers(40)
    }


def _random_layers(count):
    """Layers that take about 0.02 to 1 ms. `QJAX_BENCH_SEED` draws others."""
    rng = random.Random(int(os.environ.get("QJAX_BENCH_SEED", 0)))
    widths = [8, 16, 19, 24, 32, 37, 40, 48, 64, 72, 96, 100, 128, 160, 256, 384, 512]
    while count:
        batch, size = rng.choice([1, 1, 2, 4, 8, 16, 32]), rng.choice([7, 10, 14, 20, 28, 38, 56])
        (channels, features), window = (
            rng.choices(widths, k=2),
            rng.choice([(3, 3), (3, 3), (5, 5)]),
        )
        x, stride = (batch, size, size, channels), rng.choice([1, 1, 2])
        layer = rng.choice(
            [
                Layer(x, (3, 3), features),
                Layer(x, (1, 1), features),
                Layer(x, window, features, stride),
                Layer(x, window, channels, stride, groups=channels),
                Layer(x, (3, 3), features, groups=math.gcd(channels, features, 4)),
                Layer((batch, 1, size**2, channels), (1, rng.choice([3, 5, 7, 9])), features),
                Layer((batch, 4 * size, 4 * size, 3), window, min(features, 64), 2),
            ]
        )
        if 2e7 < layer.macs + 32 * math.prod(layer.result) < 8e8:
            count -= 1
            yield layer


def binary():
    """Binary convolution"""
    layers = [
        Layer((1, 56, 56, 64), (3, 3), 64),
        Layer((8, 28, 28, 128), (3, 3), 128),
        Layer((8, 14, 14, 256), (3, 3), 256),
        Layer((8, 28, 28, 256), (1, 1), 256),
        Layer((8, 56, 56, 64), (3, 3), 128, stride=2),
        Layer((8, 28, 28, 72), (5, 5), 40),
    ]
    return {str(layer): functools.partial(_against_openvino, layer) for layer in layers}


def _against_xnnpack(layer, bits):
    rng, format = np.random.default_rng(0), Int(bits)
    codes = random_codes(rng, format, layer.x)
    kernel = random_codes(rng, Int(bits, narrow=True), layer.kernel)
    # These scales spread the results over all the codes.
    spread = math.sqrt(math.prod(layer.kernel[:-1])) * 2**bits / 2
    x, out = Grid(np.float32(0.05), -1, format), Grid(np.float32(0.05), 1, format)
    weights = Grid(np.float32(rng.uniform(0.5, 1.5, layer.features) / spread), 0, format)
    bias = np.int32(rng.normal(0, spread, layer.features))
    step = steps.Linear.build("litert", x, kernel, weights, bias, out, **layer.geometry)

    options = {"strideH": layer.stride, "strideW": layer.stride}
    options |= {"dilationHFactor": layer.dilation, "dilationWFactor": layer.dilation}
    kind, table, stored = "CONV_2D", "Conv2D", Operand(np.moveaxis(kernel, -1, 0), weights)
    if layer.groups == layer.x[-1]:
        kind, table, options["depthMultiplier"] = (
            "DEPTHWISE_CONV_2D",
            "DepthwiseConv2D",
            layer.features // layer.groups,
        )
        stored = Operand(np.moveaxis(kernel, 2, 0), weights, axis=3)
    sums = Grid(x.scale * weights.scale, 0, INT32)
    operands = [Operand(codes, x, True), stored, Operand(bias, sums)]
    call, result = litert(tflite_file(kind, operands, layer.result, out, table, **options), codes)
    case = Case(
        waiting(jax.jit(lambda x: step(x)), codes),
        np.clip(result, format.min, format.max),
        {"XNNPACK": call},
        macs=layer.macs,
        operands="int8" if bits == 8 else "low-bit",
        traffic=codes.size + result.size,
    )

    def qlinear(format):
        """ONNX Runtime's, in its operator's own layout; uint8 inputs saturate without VNNI."""
        offset = format.min - INT8.min
        moved = (np.moveaxis(codes, -1, 1) + np.int32(offset)).astype(format.dtype)
        first, last = (Grid(each.scale, each.zero_point + offset, format) for each in (x, out))
        contents = onnx_file(
            "QLinearConv",
            [
                Operand(moved, first, True),
                Operand(kernel.T.swapaxes(2, 3), weights),
                last,
                Operand(bias),
            ],
            domain="",
            pads=np.transpose(step.window(layer.x[1:3]).padding).ravel().tolist(),
            strides=[layer.stride] * 2,
            dilations=[layer.dilation] * 2,
            group=layer.groups,
        )
        call, result = onnx_runtime(contents, moved)
        return call, result - np.int32(offset)

    if bits == 8:
        (signed, exact), (unsigned, result) = qlinear(INT8), qlinear(UINT8)
        case.peers["ONNX Runtime s8"] = signed
        peers = case.peers if np.array_equal(result, exact) else case.inexact
        peers["ONNX Runtime u8×s8"] = unsigned
    return case


def _against_openvino(layer):
    """Floats in and out. OpenVINO is charged for its two kernels, not for changing layouts."""
    sys.modules["openvino_telemetry"] = None
    import openvino
    from openvino import opset1

    rng = np.random.default_rng(0)
    x, kernel = rng.standard_normal(layer.x, np.float32), rng.random(layer.kernel) < 0.5
    padding = [(size // 2, size // 2) for size in layer.window]
    source = opset1.parameter(np.moveaxis(x, -1, 1).shape, np.float32)
    zero = np.zeros((1, layer.x[-1], 1, 1), np.float32)
    weights = openvino.Tensor(openvino.Type.u1, [layer.features, layer.x[-1], *layer.window])
    weights.data[:] = np.packbits(kernel.transpose(3, 2, 0, 1), bitorder="little")
    node = opset1.binary_convolution(
        opset1.fake_quantize(source, zero, zero, zero, zero + 1, 2),
        openvino.op.Constant(weights),
        [layer.stride] * 2,
        *np.transpose(padding).tolist(),
        [1, 1],
        "xnor-popcount",
        0.0,
    )
    settings = {
        "PERF_COUNT": True,
        "INFERENCE_NUM_THREADS": THREADS,
        "ENABLE_HYPER_THREADING": True,
    }
    model = openvino.Core().compile_model(openvino.Model([node], [source]), "CPU", settings)
    request = model.create_infer_request()
    expected = np.moveaxis(request.infer(np.moveaxis(x, -1, 1).copy())[0], 1, -1)

    def peer():
        request.infer(share_outputs=True)
        own = [each for each in request.profiling_info if each.node_type != "Reorder"]
        return Seconds(sum(each.real_time.total_seconds() for each in own))

    packed, options = ops.pack_kernel(kernel), {"padding": padding, **layer.geometry}
    ours = jax.jit(lambda x: ops.binary_conv(ops.binarize(x), packed, pad_value=0, **options))
    traffic = x.nbytes + expected.nbytes
    return Case(waiting(ours, x), expected, {"OpenVINO": peer}, {}, layer.macs, "binary", traffic)
