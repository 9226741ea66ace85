"""The steps that only Arm has, natively or under emulation, against NumPy."""

import numpy as np
import pytest

from qjax import kernels, ops
from qjax.kernels.cpu import compiler, direct, isa, nibbles, smmla
from tests import oracles
from tests.kernels.cpu.test_sources import INT8, UINT8, check_conv

NAMED = {each.name: each for each in isa.INSTRUCTION_SETS}


def on(name):
    def decorate(test):
        only = pytest.mark.parametrize(
            "on_each_instruction_set", [NAMED[name]], indirect=True, ids=[name]
        )
        return only(pytest.mark.usefixtures("on_each_instruction_set")(test))

    return decorate


@pytest.fixture
def steps(monkeypatch):
    """The multiply steps of the direct convolutions that have been generated."""
    generate, dots = direct.Direct.generate, []

    def record(plan, call):
        dots.append(plan.panels.tile.dot)
        return generate(plan, call)

    monkeypatch.setattr(direct.Direct, "generate", record)
    return dots


@on("neon-i8mm")
@pytest.mark.parametrize(
    ("x_shape", "kernel_shape"),
    [
        ((1, 1, 131), (1, 131, 70)),
        ((1, 7, 5, 3), (3, 3, 3, 21)),
        ((3, 5, 15), (2, 5, 33)),
        ((1, 9, 12), (3, 3, 4)),
        ((1, 37, 9), (1, 9, 3)),
    ],
    ids=["one pixel", "three channels", "groups", "merged groups", "three features"],
)
def test_smmla_on_odd_shapes(rng, monkeypatch, steps, x_shape, kernel_shape):
    monkeypatch.setattr(smmla.Pairs.tile, "cycles", lambda tile, *sizes: -1e6 * tile.rows)
    x, kernel = oracles.codes(rng, UINT8, x_shape), oracles.codes(rng, INT8, kernel_shape)
    check_conv(x, kernel, 1, 1, UINT8, INT8)
    assert steps == [isa.SMMLA]


@on("neon-i8mm")
def test_a_long_sum_takes_smmla(rng, steps):
    x, kernel = oracles.codes(rng, INT8, (1, 50, 256)), oracles.codes(rng, INT8, (1, 256, 64))
    check_conv(x, kernel, 1, 1, INT8, INT8)
    assert steps == [isa.SMMLA]


@on("neon")
@pytest.mark.parametrize(("weight", "dtype"), [(-127, np.int8), (-128, np.int16)])
def test_products_of_bytes_are_paired_only_where_they_fit(steps, weight, dtype):
    x, kernel = np.full((9, 70), -128, np.int8), np.full((70, 13), weight, np.int8)
    np.testing.assert_array_equal(ops.dense(x, kernel), np.int64(x) @ kernel)
    assert [dot.x for dot in steps] == [dtype]


@on("neon")
@pytest.mark.parametrize("weight", [-7, -8])
def test_nibbles_that_count_as_the_lowest_byte(monkeypatch, weight):
    monkeypatch.setattr(nibbles.Nibbles.tile, "cycles", lambda *args: -1e6)
    x, kernel = np.full((1, 72), -128, np.int8), np.full((72, 13), weight, np.int8)
    np.testing.assert_array_equal(ops.dense(x, kernel), np.int64(x) @ kernel)


@on("neon")
@pytest.mark.parametrize("channels", [1, 21])
def test_convolution_with_symmetric_weights(rng, channels):
    x = oracles.codes(rng, UINT8, (2, 7, 9, 21))
    kernel = rng.integers(-127, 128, (2, 3, channels, 21), np.int8)
    check_conv(x, kernel, 2, 1, UINT8, INT8)


@on("neon")
@pytest.mark.parametrize("length", [2, 99])
def test_multiply_q31(rng, length):
    a, b = rng.integers(1 - 2**31, 2**31, (2, length), np.int32)
    a[:2], b[:2] = (-(2**31), -3), (1 - 2**31, 2**30)
    addends = np.int32([0, 2**30, 2**30 - 1, 2**31 - 1])
    results = kernels.pointwise(lambda a, b: [kernels.multiply_q31(a, b, n) for n in addends], a, b)
    np.testing.assert_array_equal(results, np.int64(a) * b + addends[:, None] >> 31)


@pytest.mark.skipif(not isa.supported(), reason="needs the CPU's kernels")
@pytest.mark.cpu
def test_a_whole_handler_compiles_for_apple_silicon(rng, monkeypatch):
    class CompiledError(Exception):
        pass

    def compile_all(module):
        for each in module.imports.values():
            compile_all(each)
        objects.append(machine.emit_object(compiler.optimize(module.source, machine)))

    def load(module, _):
        compile_all(module)
        raise CompiledError

    objects, machine = [], compiler.target_machine(NAMED["neon-i8mm"], "arm64-apple-darwin23.0.0")
    monkeypatch.setattr(isa, "supported", lambda: (NAMED["neon-i8mm"],))
    monkeypatch.setattr(compiler, "load", load)
    x, kernel = (oracles.codes(rng, INT8, shape) for shape in [(52, 136), (136, 44)])
    with pytest.raises(CompiledError):
        ops.dense(x, kernel, epilogue=lambda s: ops.requantize(s, 2**30, 40, rounding="double"))
    assert len(objects) > 3
    assert all(each.startswith(b"\xcf\xfa\xed\xfe\x0c\x00\x00\x01") for each in objects)  # Mach-O
