"""Generated kernels inside XLA: threads, caches and memory."""

import concurrent.futures
import gc
import os
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest

import qjax
from qjax import kernels, ops
from qjax.kernels.cpu import compiler, isa
from qjax.kernels.cpu.assembly import Module
from tests import oracles

pytestmark = pytest.mark.skipif(
    not isa.supported() or jax.default_backend() != "cpu", reason="needs the CPU's kernels"
)

PROGRAM = """
import jax, numpy as np
from qjax import kernels, ops
rng = np.random.default_rng(0)
x, kernel = rng.integers(-128, 128, (900, 64), np.int8), rng.integers(-128, 128, (64, 64), np.int8)
many = jax.jit(lambda x: sum(ops.dense(x >> n, kernel) for n in range(8)))
expected = sum((x >> n).astype(int) @ kernel for n in range(8))
assert all((many(x) == expected).all() for _ in range(20))
"""


def run_program(prelude="", **environment):
    command = [sys.executable, "-c", prelude + PROGRAM]
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_eight_threads_with_many_independent_kernels(rng):
    kernel = oracles.codes(rng, qjax.Int(8), (3, 3, 16, 16))
    inputs = oracles.codes(rng, qjax.Int(8), (8, 4, 20, 20, 16))
    run = jax.jit(lambda x: sum(ops.conv(x >> n, kernel) for n in range(8)))

    def agrees(x):
        total = sum((x >> n).astype(int) for n in range(8))
        expected = oracles.conv(total, kernel, (1, 1), [(1, 1)] * 2, (1, 1))
        return all(np.array_equal(run(x), expected) for _ in range(30))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert all(pool.map(agrees, inputs))


@pytest.mark.skipif(sys.platform != "linux", reason="sets the CPU affinity")
def test_one_core():
    # The kernels are planned for 16 cores, so they ask the pool for threads that it lacks.
    run_program(
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
        "from qjax.kernels.cpu import call; call.count_cores = lambda: 16"
    )


def test_persistent_compilation_cache(tmp_path):
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_LOG_COMPILES": "1",
    }
    hit = "Persistent compilation cache hit for 'jit__lambda"
    assert hit not in run_program(**settings)
    assert hit in run_program(**settings)


def test_eager_calls_with_new_values_do_not_compile(rng, monkeypatch):
    def run():
        x, kernel = (oracles.codes(rng, qjax.Int(8), shape) for shape in [(1, 9, 5), (3, 5, 13)])
        multiplier, zero_point = rng.integers(2**30, 2**31, 13), int(rng.integers(-9, 9))
        return ops.conv(
            x,
            kernel,
            x_zero_point=zero_point,
            epilogue=lambda sums: ops.requantize(
                sums, multiplier, 40, rounding="double", zero_point=zero_point
            ),
        )

    run()
    monkeypatch.setattr(isa, "supported", lambda: pytest.fail("lowered again"))
    assert run().shape == (1, 9, 13)


def test_kernels_of_one_shape_share_their_code(rng, monkeypatch):
    def run():
        kernel = oracles.codes(rng, qjax.Int(8), (67, 30))
        return jax.jit(lambda x: ops.dense(x, kernel))(np.ones((5, 67), np.int8)), kernel

    run()
    monkeypatch.setattr(compiler, "optimize", lambda *args: pytest.fail("compiled again"))
    result, kernel = run()
    np.testing.assert_array_equal(result[0], kernel.sum(0))


def test_working_memory_does_not_grow_with_the_batch():
    def temporary_bytes(batch):
        conv = jax.jit(lambda x: ops.conv(x, np.ones((5, 5, 16, 16), np.int8)))
        compiled = conv.lower(jax.ShapeDtypeStruct((batch, 64, 64, 16), np.int8)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(640) < 2**20 * os.cpu_count()


def test_unknown_cpu_gets_the_portable_definition(monkeypatch):
    monkeypatch.setattr(isa, "supported", tuple)
    dense = jax.jit(lambda x: ops.dense(x, np.full((71, 2), 3, np.int8)))
    assert "custom_call" not in dense.lower(np.ones((3, 71), np.int8)).as_text()
    assert (dense(np.ones((3, 71), np.int8)) == 213).all()


def test_weights_are_freed_with_their_function(rng):
    def count_weights():
        gc.collect()
        return sum(type(each) is kernels.Constant for each in gc.get_objects())

    before, x = count_weights(), np.ones((2, 64), np.int8)
    for wrap in (lambda function: function, kernels.by_example):
        kernel = oracles.codes(rng, qjax.Int(8), (64, 9))
        dense = jax.jit(wrap(lambda x, kernel=kernel: [ops.dense(x, kernel)]))
        np.testing.assert_array_equal(dense(x)[0][0], kernel.sum(0))
        assert count_weights() > before
        del dense
        assert count_weights() <= before


def test_first_calls_from_several_threads():
    gate = threading.Barrier(4)

    def first_call(_):
        gate.wait()
        dense = jax.jit(lambda x: ops.dense(x, np.ones((83, 23), np.int8)))
        return dense(np.ones((3, 83), np.int8))[0, 0]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(first_call, range(4))) == [83] * 4


@pytest.mark.parametrize("machine", isa.INSTRUCTION_SETS, ids=lambda each: each.name)
def test_targets_have_plain_names(machine):
    """MLIR quotes any other name, which would hide the call from a search for `@qjax_`."""
    call = jax.ffi.ffi_call(Module(machine.name).name, jax.ShapeDtypeStruct((1,), np.int8))
    assert "custom_call @qjax_" in jax.jit(call).lower().as_text()
