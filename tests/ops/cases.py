"""Every op, with operands whose sizes any mesh of four devices divides."""

import jax
import jax.numpy as jnp
import numpy as np

from qjax import Grid, Int, QArray, ops

INT8 = Int(8)
_rng = np.random.default_rng(0)


def _codes(*shape, dtype=np.int8):
    return _rng.integers(-128, 128, shape).astype(dtype)


def _floats(*shape):
    return np.float32(_rng.normal(size=shape))


X, REAL, KERNEL = _codes(4, 4, 4, 8), _floats(4, 4, 4, 8), _codes(2, 2, 8, 8)
SCALES, BIAS = np.float32(_rng.uniform(0.01, 0.03, 8)), _codes(8, dtype=np.int32)


def _quantized(x, scale=0.02):
    return ops.quantize(x, Grid(scale, 0, INT8))


def _residual(x, kernel, other, bias):
    def finish(sums):
        codes = ops.requantize(sums, 2**30, 39, rounding="double")
        return jnp.int32(codes) + jnp.int32(other)

    return ops.conv(x, kernel, bias=bias, x_zero_point=3, epilogue=finish)


def _binary(x, kernel, thresholds):
    bits = ops.binary_conv(
        ops.pack_bits(x),
        ops.pack_kernel(kernel),
        pad_value=1,
        epilogue=lambda sums: ops.binarize(sums, thresholds // 32),
    )
    return ops.unpack_bits(ops.max_pool(bits, 2, 2))


def _a2q(x, kernel, scales):
    weights = ops.quantize_a2q(kernel, Grid(scales, 0, INT8), accumulator_bits=16, x_format=INT8)
    return ops.dense(_quantized(x), weights)


# Each is a function and its operands, the first of which has the batch.
EXACT = {
    "conv": (_residual, X, KERNEL, _codes(4, 4, 4, 8), BIAS),
    "depthwise": (lambda x, k: ops.conv(x, k, feature_group_count=8), X, _codes(4, 2, 1, 8)),
    "grouped": (lambda x, k: ops.conv(x, k, feature_group_count=2), _codes(4, 4, 16), KERNEL[0]),
    "transposed": (lambda x, k: ops.conv_transpose(x, k, strides=2), X, KERNEL),
    "dense": (lambda x, k, z: ops.dense(x, k, kernel_zero_point=z), X[0, 0], KERNEL[0, 0], BIAS),
    "wide": (lambda x, k: ops.dense(x, k, wide=True), np.int16(X[0]) * 99, KERNEL[0, 0]),
    "binary": (_binary, X, KERNEL, BIAS),
    "requantize": (lambda x, m: ops.requantize(x, m, 7, rounding="half_even"), X, BIAS),
    "affine": (lambda x, m, b: ops.requantize_affine(x, m, b, 7, rounding="floor"), X, BIAS, BIAS),
    "few thresholds": (ops.multithreshold, X, _codes(8, 4)),
    "many thresholds": (ops.multithreshold, X, _codes(8, 40)),
    "max_pool": (lambda x: ops.max_pool(x, 3, 2, "SAME"), X),
    "avg_pool": (
        lambda x: ops.avg_pool(x, 3, 1, "SAME", rounding="half_away", count_include_pad=False),
        X,
    ),
    "int32 avg_pool": (lambda x: ops.avg_pool(x, 2, 2, rounding="floor"), np.int32(X) << 20),
    "shift_pool": (lambda x: ops.quant_avg_pool(x, 2, 2, in_bits=8, out_bits=4), X),
    "global_sum_pool": (ops.global_sum_pool, X),
    "relu": (ops.relu, X, BIAS),
    "lookup": (ops.lookup, X, _codes(256)),
    "int16 table": (lambda x: ops.lut_exp(x, 1e-4, 1e-3, target="litert"), np.int16(X) * 99),
    "softmax": (lambda x: ops.softmax(x, 0.05), X),
    "int16 softmax": (lambda x: ops.softmax(x, 1e-4), np.int16(X[0]) * 99),
    "top_labels": (lambda x: (ops.top_labels(x, 3), ops.top_labels(jnp.float32(x), 2)), X),
}
DIFFERENTIABLE = {
    "quantize": (_quantized, REAL, SCALES),
    "float conv": (lambda x, k, b: ops.conv(x, k, strides=2, bias=b), REAL, KERNEL / 99, SCALES),
    "quantized conv": (lambda x, k: ops.conv(_quantized(x), _quantized(k)), REAL, KERNEL / 99),
    "a2q": (_a2q, REAL[0, 0], KERNEL[0, 0] / 99, SCALES),
    "sign conv": (lambda x, k: ops.binary_conv(x, k, pad_value=-1), REAL, KERNEL / 99),
    "ternarize": (lambda x, t: ops.ternarize(x, t) + ops.sign(x), REAL, SCALES),
    "learned thresholds": (ops.multithreshold, REAL, _floats(8, 4)),
    "float pools": (lambda x: ops.max_pool(ops.avg_pool(x, 2, 1, rounding=None), 2, 1), REAL),
    "quantized pools": (
        lambda x: ops.global_sum_pool(ops.max_pool(ops.relu(_quantized(x), 1), 3, 2, "SAME")),
        REAL,
    ),
    "learned table": (
        lambda x, s: ops.apply_lut(
            _quantized(x, s.mean()), "tanh", Grid(0.01, 0, INT8), rule="litert"
        ),
        REAL,
        SCALES,
    ),
    "quantized softmax": (lambda x: ops.softmax(_quantized(x)), REAL),
}
DIFFERENTIABLE = {
    name: (function, *map(np.float32, operands))
    for name, (function, *operands) in DIFFERENTIABLE.items()
}


def loss_of(function):
    """A scalar function of the operands whose second derivatives are not all zero."""

    def loss(*operands):
        y = function(*operands)
        return jnp.sin(y.dequantize() if isinstance(y, QArray) else y).sum()

    return loss


def with_gradients(function):
    """A function that returns the loss and its gradient for each operand."""
    return lambda *operands: jax.value_and_grad(loss_of(function), range(len(operands)))(*operands)
