"""Tables, requantization, addition and multiplication against the real runtimes."""

import itertools

import numpy as np
import pytest

from qjax import Grid, steps
from tests.interop.tflite.runtimes import TARGETS
from tests.steps.one_op import (
    DRAWS,
    FUSED,
    INT8,
    INT16,
    INT32,
    UINT8,
    Operand,
    all_codes,
    assert_same,
    random_codes,
    random_grids,
    run_onnx,
    run_tflite,
)

OPERATORS = {
    "relu": "RELU",
    "relu6": "RELU6",
    "relu_n1_to_1": "RELU_N1_TO_1",
    "leaky_relu": "LEAKY_RELU",
    "hard_swish": "HARD_SWISH",
    "sigmoid": "LOGISTIC",
    "tanh": "TANH",
    "elu": "ELU",
    "exp": "EXP",
}
TABLES = [
    (target, name, format)
    for target, name, format in itertools.product(TARGETS, OPERATORS, (INT8, INT16))
    if not (format == INT16 and name in ("relu_n1_to_1", "hard_swish", "elu"))
    and not (target == "tflite-micro" and name in ("relu_n1_to_1", "exp"))
]


@pytest.mark.parametrize(("target", "name", "format"), TABLES, ids=str)
def test_tflite_tables(rng, target, name, format):
    codes = all_codes(format)[None]
    for draw in range(DRAWS * (4 if format == INT8 else 1) // 2):
        x, out = random_grids(rng, [format] * 2, 12 / 2**format.bits)
        if format == INT16 and draw < 2 and target != "litert":
            x = Grid(np.float32(2.0 ** (draw - 12)), 0, format)
        if name != "relu6":
            out = steps.Table.grid(target, name, x) or out
        alpha = float(rng.choice([0.01, 0.1, 0.2, 0.25, -0.3]))
        options = {"table": "LeakyRelu", "alpha": alpha} if name == "leaky_relu" else {}
        operands = [Operand(codes, x, True)]
        expected = run_tflite(target, OPERATORS[name], operands, codes.shape, out, **options)
        assert_same(steps.Table.build(target, name, x, out, alpha=alpha), [codes], expected)


@pytest.mark.parametrize("format", [INT8, INT16], ids=str)
@pytest.mark.parametrize("target", TARGETS)
def test_tflite_silu_is_a_logistic_and_a_product(rng, target, format):
    codes, unit = all_codes(format)[None], steps.Softmax.grid(format)
    for _ in range(DRAWS):
        x, out = random_grids(rng, [format] * 2, 12 / 2**format.bits)
        gate = run_tflite(target, "LOGISTIC", [Operand(codes, x, True)], codes.shape, unit)
        operands = [Operand(codes, x, True), Operand(gate, unit, True)]
        expected = run_tflite(target, "MUL", operands, codes.shape, out, "Mul")
        assert_same(steps.Table.build(target, "silu", x, out), [codes], expected)


@pytest.mark.parametrize("format", [INT8, UINT8], ids=str)
@pytest.mark.parametrize("name", ["sigmoid", "leaky_relu"])
def test_onnxruntime_tables(rng, name, format):
    codes = all_codes(format)
    kind, options = ("Sigmoid", {}) if name == "sigmoid" else ("LeakyRelu", {"alpha": 0.1})
    for _ in range(4 * DRAWS):
        x, out = random_grids(rng, [format] * 2)
        if name == "sigmoid":
            out = Grid(out.scale / 10, format.min, format)
        expected = run_onnx(f"QLinear{kind}", [Operand(codes, x, True), out], **options)
        assert_same(steps.Table.build("onnxruntime", name, x, out, alpha=0.1), [codes], expected)


@pytest.mark.parametrize("name", ["sigmoid", "tanh"])
def test_onnxruntime_approximations_to_the_bit(rng, name):
    x = rng.normal(0, 6, 100_000).astype(np.float32)
    expected = run_onnx(name.title(), [Operand(x, fed=True)], domain="")
    np.testing.assert_array_equal(steps.sigmoids.of_mlas(name, x), expected)


@pytest.mark.parametrize(
    "formats",
    [
        *itertools.product([INT8, INT16], repeat=2),
        (INT8, UINT8),
        (UINT8, INT8),
        (INT16, INT32),
        (INT32, INT16),
    ],
    ids=lambda formats: " to ".join(map(str, formats)),
)
@pytest.mark.parametrize("target", TARGETS)
def test_tflite_requantize(rng, target, formats):
    source, result = formats
    codes = all_codes(source) if source != INT32 else rng.integers(-99999, 99999, 999, np.int32)
    for _ in range(DRAWS):
        x, out = random_grids(rng, formats)
        factor = 2.0 ** (min(source.bits, 16) - min(result.bits, 16))
        out = Grid(x.scale if UINT8 in formats else out.scale * factor, out.zero_point, result)
        operands = ([Operand(codes, x, True)], codes.shape, out)
        if (target, *formats) == ("litert", INT8, INT8):
            # LiteRT 2.5 changed this QUANTIZE, so files hold the operator that it used to equal.
            expected = run_tflite(target, "LEAKY_RELU", *operands, "LeakyRelu", alpha=1.0)
        else:
            expected = run_tflite(target, "QUANTIZE", *operands)
        assert_same(steps.Requantize.build(target, x, out), [codes], expected)


@pytest.mark.parametrize("format", [INT8, UINT8], ids=str)
def test_onnxruntime_concatenation_requantizes(rng, format):
    codes = all_codes(format)
    for _ in range(2 * DRAWS):
        x, out = random_grids(rng, [format] * 2)
        expected = run_onnx("QLinearConcat", [out, Operand(codes, x, True)], axis=0)
        assert_same(steps.Requantize.build("onnxruntime", x, out), [codes], expected)


@pytest.mark.parametrize(
    ("target", "format"),
    [*itertools.product(TARGETS, (INT8, INT16)), ("onnxruntime", INT8), ("onnxruntime", UINT8)],
    ids=str,
)
def test_quantize_and_dequantize(rng, target, format):
    for draw in range(DRAWS):
        (grid,) = random_grids(rng, [format])
        # Halves, and the floats next to them.
        ties = (
            np.float32(rng.integers(-600, 600, (1, 2007) if draw % 2 else (1, 7)) / 2) * grid.scale
        )
        values = (ties.view(np.int32) + rng.integers(0, 2, ties.shape, np.int32)).view(np.float32)
        if target == "onnxruntime":
            codes = run_onnx("QuantizeLinear", [Operand(values, fed=True), grid], domain="")
            back = run_onnx("DequantizeLinear", [Operand(codes, grid, True)], domain="")
        else:
            codes = run_tflite(target, "QUANTIZE", [Operand(values, fed=True)], ties.shape, grid)
            operands = [Operand(codes, grid, True)]
            back = run_tflite(target, "DEQUANTIZE", operands, ties.shape, "float32")
        assert_same(steps.Quantize.build(target, grid), [values], codes)
        assert_same(steps.Dequantize.build(grid), [codes], back)


def operand_pairs(rng, format, broadcast):
    """Every pair of bytes, or as many random words; `broadcast` is the second operand's shape."""
    if format.bits == 8 and broadcast is None:
        return [each[None] for each in np.meshgrid(all_codes(format), all_codes(format))]
    return [random_codes(rng, format, shape) for shape in ((1, 255, 99), broadcast or (1, 255, 99))]


def binary_step(target, kind, a, b, out, **options):
    if kind == "Mul":
        return steps.Mul.build(target, a, b, out, **options)
    return steps.Add.build(target, a, b, out, subtract=kind == "Sub", **options)


def binary_grids(rng, kind, format):
    a, b, out = random_grids(rng, [format] * 3)
    if kind == "Mul":
        scale = a.scale * b.scale * np.float32(rng.integers(1, 9) * 2**format.bits // 25)
        out = Grid(scale, out.zero_point, format)
    return a, b, out


@pytest.mark.parametrize("broadcast", [None, (1, 1, 99)], ids=str)
@pytest.mark.parametrize("format", [INT8, INT16], ids=str)
@pytest.mark.parametrize("kind", ["Add", "Sub", "Mul"])
@pytest.mark.parametrize("target", TARGETS)
def test_tflite_arithmetic(rng, target, kind, format, broadcast):
    p, q = operand_pairs(rng, format, broadcast)
    for draw in range(DRAWS):
        (a, b, out), fused = binary_grids(rng, kind, format), [None, "relu6"][draw % 2]
        if draw == 1:  # This puts ReLU6's limit on a tie.
            factor = np.float32(6 / 50.5) / out.scale
            a = Grid(a.scale * factor, a.zero_point, format)
            b = Grid(b.scale * (1 if kind == "Mul" else factor), b.zero_point, format)
            out = Grid(np.float32(6 / 50.5), out.zero_point // 4 * 2, format)
        operands = [Operand(p, a, True), Operand(q, b, True)]
        options = {"fusedActivationFunction": FUSED[fused]}
        expected = run_tflite(target, kind.upper(), operands, p.shape, out, kind, **options)
        activation = steps.CLIPS.get(fused, steps.UNBOUNDED)
        assert_same(binary_step(target, kind, a, b, out, activation=activation), [p, q], expected)


@pytest.mark.parametrize("broadcast", [None, (1, 1, 99), (1, 255, 1), (1,)], ids=str)
@pytest.mark.parametrize("format", [INT8, UINT8], ids=str)
@pytest.mark.parametrize("kind", ["Add", "Mul"])
def test_onnxruntime_arithmetic(rng, kind, format, broadcast):
    p, q = operand_pairs(rng, format, broadcast)
    for _ in range(DRAWS):
        a, b, out = binary_grids(rng, kind, format)
        expected = run_onnx(f"QLinear{kind}", [Operand(p, a, True), Operand(q, b, True), out])
        assert_same(binary_step("onnxruntime", kind, a, b, out), [p, q], expected)


@pytest.mark.parametrize("target", TARGETS)
def test_tflite_prelu(rng, target):
    codes, slopes = random_codes(rng, INT8, (1, 20, 20, 256)), all_codes(INT8)[None, None]
    for _ in range(DRAWS):
        x, grid, out = random_grids(rng, [INT8] * 3)
        grid = Grid(grid.scale / 8, grid.zero_point, INT8)
        operands = [Operand(codes, x, True), Operand(slopes, grid)]
        expected = run_tflite(target, "PRELU", operands, codes.shape, out)
        assert_same(steps.Prelu.build(target, x, grid, out), [codes, slopes], expected)
