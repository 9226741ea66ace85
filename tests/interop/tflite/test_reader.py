"""Files as converters write them, against the real runtimes."""

import jax
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from qjax import steps
from qjax.interop import InvalidModelError, UnsupportedModelError
from qjax.interop.tflite import write
from tests.interop.tflite.files import File
from tests.interop.tflite.runtimes import Runtime, assert_same, edited, in_turn, random_codes

SAME, VALID = schema.Padding.SAME, schema.Padding.VALID
RELU, RELU_N1_TO_1, RELU6 = 1, 2, 3


def sliding(padding, down, across, activation=0):
    return {
        "padding": padding,
        "strideH": down,
        "strideW": across,
        "fusedActivationFunction": activation,
    }


def convolutions(f):
    x = f.input((1, 7, 6, 4))
    padded = f.op("PAD", [x, [[0, 0], [2, 0], [1, 3], [0, 0]]], (1, 9, 10, 4), "Pad")

    def conv(x, kernel, shape, **options):
        return f.op(
            "CONV_2D", [x, *f.weights(kernel)], f.tensor(shape, 0.04, 7), "Conv2D", **options
        )

    return [
        conv(x, (5, 3, 2, 4), (1, 4, 6, 5), **sliding(SAME, 2, 1, RELU)),
        conv(x, (6, 2, 3, 2), (1, 5, 4, 6), **sliding(VALID, 1, 1), dilationHFactor=2),
        conv(padded, (3, 3, 3, 4), (1, 5, 5, 3), **sliding(SAME, 2, 2, RELU_N1_TO_1)),
        f.op(
            "DEPTHWISE_CONV_2D",
            [x, *f.weights((1, 3, 2, 8), axis=3)],
            f.tensor((1, 7, 3, 8), 0.04, -100),
            "DepthwiseConv2D",
            depthMultiplier=2,
            **sliding(SAME, 1, 2, RELU6),
        ),
    ]


def transposed_convolutions(f):
    x = f.input((1, 3, 4, 4))

    def spread(taps, size, **options):
        (kernel, bias), shape = f.weights((3, *taps, 4)), (1, *size, 3)
        out = f.tensor(shape, 0.03, 2)
        return f.op("TRANSPOSE_CONV", [shape, kernel, x, bias], out, "TransposeConv", **options)

    return [
        spread((3, 4), (6, 8), **sliding(SAME, 2, 2, RELU)),
        spread((3, 3), (5, 12), **sliding(SAME, 2, 3)),
        spread((3, 2), (8, 8), **sliding(VALID, 2, 2)),
    ]


def dense_layers(f):
    x = f.input((1, 3, 8))

    def dense(parameters, shape, **options):
        out = f.tensor(shape, 0.03, 4)
        return f.op("FULLY_CONNECTED", [x, *parameters], out, "FullyConnected", **options)

    return [
        dense(f.weights((5, 24)), (1, 5), fusedActivationFunction=RELU),
        dense(f.weights((5, 8), per_channel=False), (1, 3, 5), keepNumDims=True),
        dense([f.weights((5, 8), per_channel=False)[0], None], (3, 5)),
    ]


def reductions(f):
    x = f.input((1, 5, 6, 4))
    window = {"filterHeight": 3, "filterWidth": 2}
    return [
        f.op("MAX_POOL_2D", [x], (1, 3, 3, 4), "Pool2D", **window, **sliding(SAME, 2, 2, RELU6)),
        f.op("AVERAGE_POOL_2D", [x], (1, 5, 3, 4), "Pool2D", **window, **sliding(SAME, 1, 2, RELU)),
        f.op("MEAN", [x, [1, 2]], f.tensor((1, 4), 0.02, 9), "Reducer"),
        f.op("MEAN", [x, [2, -3]], f.tensor((1, 1, 1, 4), 0.02, 9), "Reducer", keepDims=True),
        f.op("MEAN", [x, -1], f.tensor((1, 5, 6), 0.03), "Reducer"),
    ]


def eight_bit_only(f):
    x, probabilities = f.input((1, 5, 6, 4)), f.tensor((1, 5, 6, 4), 1 / 256, -128)
    scores = f.op("REDUCE_MAX", [x, [1, 2]], (1, 4), "Reducer")
    flat = f.op("SQUEEZE", [scores], (4,), "Squeeze")
    return [
        f.op("PRELU", [x, f.codes((1, 1, 4), 0.004, 9)], f.tensor(x.shape, 0.04, -20)),
        f.op("SOFTMAX", [x], probabilities, "Softmax", beta=0.7),
        f.op("SOFTMAX", [flat], f.like(probabilities, (4,)), "Softmax", beta=1.0),
        f.op("ARG_MAX", [x, 2], f.tensor((1, 5, 4), type="int32"), "ArgMax", outputType=2),
    ]


def broadcasts(f):
    x, y = f.input((1, 3, 5, 4)), f.input((1, 4), 0.03, 11)
    out, shape = lambda: f.tensor(x.shape, 0.07, -9), x.shape
    return [
        f.op("ADD", [x, y], out(), "Add", fusedActivationFunction=RELU, potScaleInt16=False),
        f.op("SUB", [f.codes((5, 1), 0.02, 5), x], out(), "Sub", potScaleInt16=False),
        f.op("MUL", [x, f.codes((), 0.01)], out(), "Mul", fusedActivationFunction=RELU6),
        f.op("MAXIMUM", [x, f.codes((4,), 0.05, -3)], shape, "MaximumMinimum"),
        f.op("MINIMUM", [x, f.codes((1,), 0.05, -3)], shape, "MaximumMinimum"),
    ]


def activations(f):
    x, fine = f.input((1, 512)), 1 + (f.type == "int16")
    return [
        f.op("RELU", [x], f.tensor(x.shape, 0.03, -128)),
        f.op("RELU6", [x], x.shape),
        f.op("LEAKY_RELU", [x], f.tensor(x.shape, 0.04, -50), "LeakyRelu", alpha=0.2),
        f.op("LOGISTIC", [x], f.tensor(x.shape, fine / 256, -128)),
        f.op("TANH", [x], f.tensor(x.shape, 1 / 128)),
        f.op("QUANTIZE", [x], f.tensor(x.shape, 0.035, 20)),
        *(
            f.op(kind, [x], f.tensor(x.shape, 0.03, -90))
            for kind in ("HARD_SWISH", "ELU")
            if fine == 1
        ),
    ]


def movement(f):
    x = f.input((1, 4, 6, 8))
    halves = f.op("SPLIT", [-1, x], [f.like(x, (1, 4, 6, 4)) for _ in "ab"], "Split", numSplits=2)
    parts = [f.like(x, (1, 4, size, 8)) for size in (1, 5)]
    rows = f.op("UNPACK", [x], [f.like(x, (1, 6, 8)) for _ in "abcd"], "Unpack", num=4, axis=1)
    widths, masks = [[0, 0], [1, 0], [2, 1], [0, 3]], {"beginMask": 1, "endMask": 5}
    fill = f.codes((1,), 0.05, -3)
    return [
        *f.op("SPLIT_V", [x, [1, 5], 2], parts, "SplitV", numSplits=2),
        f.op("CONCATENATION", halves[::-1], (1, 8, 6, 4), "Concatenation", axis=-3),
        f.op("PACK", [rows[3], rows[0]], (1, 6, 2, 8), "Pack", valuesCount=2, axis=2),
        f.op("TRANSPOSE", [x, [0, 3, 1, 2]], (1, 8, 4, 6), "Transpose"),
        f.op("PAD", [x, widths], (1, 5, 9, 11), "Pad"),
        f.op("PADV2", [x, widths, fill], (1, 5, 9, 11), "PadV2"),
        f.op("SLICE", [x, [0, 1, 2, 0], [1, -1, 3, 8]], (1, 3, 3, 8), "Slice"),
        f.op(
            "STRIDED_SLICE",
            [x, [0, -1, 4, 1], [0, 0, 0, 99], [1, 1, -2, 3]],
            (1, 3, 3),
            "StridedSlice",
            shrinkAxisMask=2,
            **masks,
        ),
        f.op("EXPAND_DIMS", [rows[1], -2], (1, 6, 1, 8), "ExpandDims"),
        f.op("RESIZE_NEAREST_NEIGHBOR", [x, [7, 12]], (1, 7, 12, 8), "ResizeNearestNeighbor"),
        *(
            f.op(
                "RESIZE_NEAREST_NEIGHBOR", [x, [7, 4]], (1, 7, 4, 8), "ResizeNearestNeighbor", **on
            )
            for on in ({"alignCorners": True}, {"halfPixelCenters": True})
        ),
    ]


def first_axis_is_not_the_batch(f):
    x = f.input((1, 4, 6, 8))
    rows = f.op("RESHAPE", [x, [-1, 8]], (24, 8), "Reshape")
    both = f.op("CONCATENATION", [x, x], (2, 4, 6, 8), "Concatenation", axis=0)
    bias = f.codes((24, 1), 0.02)
    return [
        f.op("TRANSPOSE", [rows, [1, 0]], (8, 24), "Transpose"),
        f.op("TRANSPOSE", [x, [1, 0, 3, 2]], (4, 1, 8, 6), "Transpose"),
        f.op("ADD", [rows, bias], f.tensor((24, 8), 0.06), "Add"),
        f.op("SLICE", [both, [1, 0, 0, 0], [1, 2, 6, 8]], (1, 2, 6, 8), "Slice"),
        f.op("DEPTH_TO_SPACE", [x], (1, 8, 12, 2), "DepthToSpace", blockSize=2),
        f.op("MIRROR_PAD", [x, [[0, 0], [1, 2], [0, 3], [0, 0]]], (1, 7, 9, 8), "MirrorPad"),
    ]


def dynamic_batch(f):
    """What Keras's Flatten becomes."""
    x = f.input((1, 3, 4), dynamic=(0,))
    sizes = f.op("SHAPE", [x], f.tensor((3,), type="int32"), "Shape", outType=2)
    batch = f.op("STRIDED_SLICE", [sizes, [0], [1], [1]], (), "StridedSlice", shrinkAxisMask=1)
    shape = f.op("PACK", [batch, 12], (2,), "Pack", valuesCount=2)
    return [f.op("RESHAPE", [x, shape], (1, 12), "Reshape")]


def unsigned_ends(f):
    codes = f.op(
        "QUANTIZE", [f.input((1, 64), 0.05, 125, type="uint8")], f.tensor((1, 64), 0.05, -3)
    )
    return [f.op("QUANTIZE", [codes], f.tensor((1, 64), 0.05, 125, "uint8"))]


BOTH_WIDTHS = (convolutions, transposed_convolutions, dense_layers, reductions, broadcasts)
GRAPHS = [
    *(
        (graph, type)
        for graph in (*BOTH_WIDTHS, activations, movement)
        for type in ("int8", "int16")
    ),
    *(
        (graph, "int8")
        for graph in (eight_bit_only, first_axis_is_not_the_batch, dynamic_batch, unsigned_ends)
    ),
]


@pytest.mark.parametrize(("graph", "type", "target"), in_turn(GRAPHS))
def test_codes_equal_the_runtimes_before_and_after_saving(graph, type, target, load, rng):
    file = File(type)
    contents = file.contents(*graph(file))
    net = load(contents, target)
    codes = [random_codes(rng, tensor, 24) for tensor in net.integer_inputs]
    results = net.run_integer(*codes)
    assert_same(results, Runtime(contents, target).batch(*codes))
    assert_same(results, Runtime(write(net), target).batch(*codes))


@pytest.mark.parametrize("target", ["litert-reference", "litert"])
def test_operators_that_only_litert_has(target, load, rng):
    f = File()
    x = f.input((1, 2, 256), 0.02)
    ellipsis = {"ellipsisMask": 2, "newAxisMask": 1}
    contents = f.contents(
        *(
            f.op(kind, [x], f.tensor(x.shape, 0.011, -9))
            for kind in ("RELU_N1_TO_1", "RELU_0_TO_1")
        ),
        *(f.op("GELU", [x], x.shape, "Gelu", approximate=each) for each in (False, True)),
        f.op("EXP", [x], f.tensor(x.shape, 0.04, -128)),
        f.op("ARG_MAX", [x, -1], f.tensor((1, 2), type="int64"), "ArgMax", outputType=4),
        f.op(
            "STRIDED_SLICE",
            [x, [0, 0, 3], [0, 0, 9], [1] * 3],
            (1, 1, 2, 6),
            "StridedSlice",
            **ellipsis,
        ),
    )
    net = load(contents, target)
    codes = random_codes(rng, *net.integer_inputs, 24)
    assert_same(net.run_integer(codes), Runtime(contents, target).batch(codes))
    with pytest.raises(UnsupportedModelError, match=r"5 node.*\n.*tflite-micro has no"):
        load(contents, "tflite-micro")


def small(f, x):
    shape = (x.shape[0], 5)
    return f.op(
        "FULLY_CONNECTED", [x, *f.weights((5, 8))], f.tensor(shape, 0.03, 4), "FullyConnected"
    )


def test_float_ends_and_real_values(target, load, rng):
    plain, floats = File(), File()
    contents = plain.contents(small(plain, plain.input((1, 8))))
    codes = floats.op("QUANTIZE", [floats.input((1, 8), None, type="float32")], plain.inputs[0])
    floats.operators += plain.operators
    out = floats.op("DEQUANTIZE", plain.operators[0].outputs, floats.tensor((1, 5), type="float32"))
    x = np.float32(rng.integers(-300, 300, (64, 8)) / 2 * codes.scale)
    expected = Runtime(floats.contents(out), target).batch(x)
    for each in (contents, floats.contents(out)):
        net = load(each, target)
        assert_same(net(x), expected)
        assert [tensor.dtype for tensor in (*net.integer_inputs, *net.integer_outputs)] == [
            "int8"
        ] * 2


def test_a_file_saved_with_a_batch_runs_at_any_other(load, rng):
    f = File()
    x = f.input((4, 3, 8))
    rows = f.op(
        "FULLY_CONNECTED", [x, *f.weights((5, 8))], f.tensor((12, 5), 0.03), "FullyConnected"
    )
    contents = f.contents(f.op("RESHAPE", [rows, [4, 15]], (4, 15), "Reshape"))
    net = load(contents)
    codes = random_codes(rng, *net.integer_inputs, 4)
    (expected,) = Runtime(contents, "tflite-micro")(codes)
    np.testing.assert_array_equal(jax.jit(net.run_integer)(codes[:3]), expected[:3])
    mixed = f.op("MEAN", [x, 0], (3, 8), "Reducer")
    with pytest.raises(UnsupportedModelError, match="across the 4 examples"):
        load(f.contents(mixed))


@pytest.mark.parametrize("shape", [(), (3,)])
def test_a_constant_output_gets_a_batch_axis(shape, load):
    f = File()
    constant = f.codes(shape, 0.5, 0)
    net = load(f.contents(small(f, f.input((1, 8))), constant))
    _, values = net(np.zeros((1, 8), np.float32))
    np.testing.assert_array_equal(values, np.float32(constant.data[None]) / 2, strict=True)
    assert net.tensors[net.outputs[1]].shape == (1, *shape)


def one_layer(f, kind, per_channel=True, change=lambda kernel, bias: bias, **options):
    """A file of one layer with weights. `change` may edit them, and returns the bias to use."""
    x, shape = f.input((1, 20, 20, 8)), (1, 20, 20, 8)
    axis, taps, table = {
        "CONV_2D": (0, (8, 2, 2, 8), "Conv2D"),
        "DEPTHWISE_CONV_2D": (3, (1, 2, 2, 8), "DepthwiseConv2D"),
        "TRANSPOSE_CONV": (0, (8, 2, 2, 8), "TransposeConv"),
        "FULLY_CONNECTED": (0, (8, 8), "FullyConnected"),
    }[kind]
    kernel, bias = f.weights(taps, axis, per_channel)
    bias = change(kernel, bias)
    options |= {"keepNumDims": True} if len(taps) == 2 else sliding(SAME, 1, 1)
    options |= {"depthMultiplier": 1} if axis else {}
    inputs = [shape, kernel, x, bias] if kind == "TRANSPOSE_CONV" else [x, kernel, bias]
    return f.contents(f.op(kind, inputs, f.tensor(shape, 0.04, 1), table, **options))


def assert_loads_exactly(contents, target, load, rng):
    net = load(contents, target)
    codes = random_codes(rng, *net.integer_inputs, 8)
    assert_same(net.run_integer(codes), Runtime(contents, target).batch(codes))


# LiteRT refuses the cases that are left out.
@pytest.mark.parametrize(
    ("kind", "type", "per_channel", "target"),
    [
        ("CONV_2D", "int8", True, "tflite-micro"),
        ("CONV_2D", "int16", False, "tflite-micro"),
        ("DEPTHWISE_CONV_2D", "int16", True, "litert"),
        ("DEPTHWISE_CONV_2D", "int8", False, "litert-reference"),
        ("TRANSPOSE_CONV", "int16", True, "litert"),
        ("TRANSPOSE_CONV", "int8", False, "tflite-micro"),
        ("FULLY_CONNECTED", "int8", True, "litert-reference"),
        ("FULLY_CONNECTED", "int16", True, "litert"),
        ("FULLY_CONNECTED", "int8", False, "tflite-micro"),
        ("FULLY_CONNECTED", "int8", False, "litert-reference"),
        *in_turn([("FULLY_CONNECTED", "int16", False)] * 3),
    ],
)
def test_a_kernels_zero_point_counts_only_where_the_runtime_reads_it(
    kind, type, per_channel, target, load, rng
):
    def change(kernel, bias):
        kernel.zero_point = 5 + np.arange(kernel.scale.size)
        return None if (kind, type) == ("FULLY_CONNECTED", "int16") else bias

    assert_loads_exactly(one_layer(File(type), kind, per_channel, change), target, load, rng)


def test_xnnpack_declines_a_kernel_with_a_zero_point(load):
    def change(kernel, bias):
        kernel.zero_point += 1
        return bias

    with pytest.raises(UnsupportedModelError, match="a kernel with a zero point"):
        load(one_layer(File(), "DEPTHWISE_CONV_2D", change=change), "litert")


@pytest.mark.parametrize("stated", [schema.TensorType.INT32, schema.TensorType.INT64])
@pytest.mark.parametrize(
    ("kind", "target"),
    [
        *in_turn([("FULLY_CONNECTED",)] * 3),
        ("CONV_2D", "tflite-micro"),
        ("TRANSPOSE_CONV", "tflite-micro"),
    ],
)
def test_without_a_bias_its_stated_type_selects_the_kernel(kind, stated, target, load, rng):
    contents = one_layer(File("int16"), kind, change=lambda *_: None, quantizedBiasType=stated)
    assert_loads_exactly(contents, target, load, rng)


def test_only_tflite_micro_takes_a_bias_of_another_type_than_stated(load, rng):
    contents = one_layer(File("int16"), "CONV_2D", quantizedBiasType=schema.TensorType.INT32)
    assert_loads_exactly(contents, "tflite-micro", load, rng)
    with pytest.raises(InvalidModelError, match="quantized_bias_type is int32"):
        load(contents, "litert")


def test_constants_may_lie_after_the_flatbuffer(load, rng):
    f, tail = File(), bytearray()
    contents = f.contents(small(f, f.input((1, 8))))

    def move(model):
        for buffer in model.buffers[1:]:
            buffer.offset, buffer.size = 4096 + len(tail), len(buffer.data)
            tail.extend(buffer.data.tobytes())
            buffer.data = None

    net = load(edited(contents, move).ljust(4096) + tail)
    codes = random_codes(rng, *net.integer_inputs, 8)
    assert_same(net.run_integer(codes), Runtime(contents, "tflite-micro").batch(codes))


def test_tensors_may_share_a_name(load, rng):
    f = File()
    outputs = [small(f, f.input((1, 8), name="x")) for _ in range(2)]
    outputs[0].name, outputs[1].name = "x", "x:real"
    net = load(contents := f.contents(*outputs))
    codes = [random_codes(rng, tensor, 8) for tensor in net.integer_inputs]
    assert_same(net.run_integer(*codes), Runtime(contents, "tflite-micro").batch(*codes))


def test_a_convolution_takes_over_the_pad_before_it(load):
    f = File()
    net = load(f.contents(*convolutions(f)))
    assert not any(isinstance(node.step, steps.Pad) for node in net.nodes)


def test_one_error_names_every_unsupported_node(load):
    f = File()
    x = f.input((1, 8))
    sine = f.op("SIN", [x], f.tensor((1, 8), 0.01, name="sine"))
    real = f.op("DEQUANTIZE", [sine], f.tensor((1, 8), type="float32"))
    kernel = f.tensor((5, 8), type="float32", data=np.ones((5, 8)))
    dense = f.op("FULLY_CONNECTED", [real, kernel], f.tensor((1, 5), type="float32", name="float"))
    joined = f.op(
        "CONCATENATION", [x, sine], f.tensor((1, 16), 0.05, name="join"), "Concatenation", axis=1
    )
    with pytest.raises(UnsupportedModelError, match=r"'sine' \(SIN\)") as caught:
        load(f.contents(dense, joined, small(f, sine)))
    assert [name for name, _ in caught.value.nodes] == ["sine", "float", "join"]


def test_an_input_of_open_size_is_refused(load):
    f = File()
    with pytest.raises(UnsupportedModelError, match="leaves its size open"):
        load(f.contents(f.op("RELU", [f.input((1, 1, 4), dynamic=(0, 1))], (1, 1, 4))))


@pytest.mark.parametrize("target", [None, "onnxruntime", "tflite"])
def test_a_target_is_required(target, load):
    with pytest.raises(ValueError, match="needs a target, one of 'tflite-micro'"):
        load(b"", target)
