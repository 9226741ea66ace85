"""Kernels that run as one call, against the same function outside a sequence and against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import qjax
from qjax import kernels, ops
from qjax.kernels.cpu import chain, isa
from qjax.kernels.cpu.call import count_cores
from tests import oracles

pytestmark = pytest.mark.skipif(
    not isa.supported() or jax.default_backend() != "cpu", reason="needs the CPU's kernels"
)

INT8 = qjax.Int(8)
FIRST, SECOND, LAST = (
    oracles.codes(np.random.default_rng(0), INT8, shape)
    for shape in [(3, 5, 40), (1, 40, 40), (160, 7)]
)


def narrow(sums):
    return (sums >> 9).astype(np.int8)


def residual(x):
    """The first layer's result outlives two others, and a reshaped tensor is also returned."""
    skip = ops.conv(x, FIRST, epilogue=narrow)
    y = ops.conv(
        ops.conv(skip, SECOND, epilogue=narrow), SECOND, epilogue=lambda s: narrow(s) ^ skip
    )
    flat = ops.max_pool(y, 2, 2).reshape(len(x), -1)
    return ops.dense(flat, LAST), flat


def residual_in_numpy(x):
    skip = narrow(oracles.conv(x, FIRST, (1,), [(1, 1)], (1,)))
    y = narrow(narrow(np.int64(skip) @ SECOND[0]).astype(int) @ SECOND[0]) ^ skip
    flat = y.reshape(len(x), 4, 2, 40).max(2).reshape(len(x), -1)
    return np.int64(flat) @ LAST, flat


def compiled(function, x):
    """The function as a sequence, and how many native calls that makes."""
    lowered = jax.jit(kernels.by_example(function)).lower(x)
    return lowered.compile(), lowered.as_text().count("custom_call @qjax_")


@pytest.mark.parametrize(
    ("batch", "plan"),
    [(1, (1, 1, 1)), (23, (5, 3, 1)), (2000, (2000, 1, 3)), (3, (1, 1, 2))],
    ids=str,
)
def test_slices_and_shared_kernels(rng, monkeypatch, batch, plan):
    monkeypatch.setattr(chain, "_choose_slices", lambda *args: plan)
    x = oracles.codes(rng, INT8, (batch, 8, 5))
    run, calls = compiled(residual, x)
    assert calls == 1
    for result, expected in zip(run(x), residual_in_numpy(x), strict=True):
        np.testing.assert_array_equal(result, expected)


def test_gates_and_work_that_no_chain_holds(rng):
    def gated(x):
        y = ops.conv(x, FIRST, epilogue=narrow)
        gate = ops.max_pool(y, 8, 1)
        a = kernels.pointwise(lambda y, gate: y ^ (gate - 3), y, gate)
        b = ops.conv(a[:, ::-1], SECOND, epilogue=lambda sums: narrow(sums) & gate)
        return [a, ops.dense(b.reshape(-1, 160), LAST)]

    x = oracles.codes(rng, INT8, (6, 8, 5))
    with qjax.portable():
        expected = jax.jit(gated)(x)
    run, calls = compiled(gated, x)
    assert calls == 3
    for result, wanted in zip(run(x), expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


MOVES = {
    "concatenate": lambda xp, x: xp.concatenate([x, x[..., 1:2], x[..., :3]], -1),
    "concatenate rows": lambda xp, x: xp.concatenate([x, np.ones(x[:, :1].shape, x.dtype)], 1),
    "pad": lambda xp, x: xp.pad(x, [(0, 0), (2, 0), (1, 3), (0, 5)], constant_values=7),
    "slice": lambda xp, x: (
        x[:, 1:, 2:-1, :-1] if xp is np else lax.slice(x, (0, 1, 2, 0), (len(x), 3, 69, 66))
    ),
    "every other": lambda xp, x: x[..., ::2] if xp is np else lax.slice_in_dim(x, 0, 67, 2, -1),
    "channels last": lambda xp, x: x.transpose(0, 2, 3, 1),
    "swap rows": lambda xp, x: x.transpose(0, 2, 1, 3),
    "repeat pixels": lambda xp, x: xp.repeat(x, 2, 2),
    "repeat channels": lambda xp, x: xp.repeat(x, 3, 3),
    "repeat many": lambda xp, x: xp.repeat(x[:, :1], 9, 3),
}


@pytest.mark.parametrize(("dtype", "plan"), [(np.int8, (2, 2, 1)), (np.float32, (1, 1, 3))])
@pytest.mark.parametrize("move", MOVES)
def test_moves_run_inside_a_chain(rng, monkeypatch, move, dtype, plan):
    def between_kernels(x):
        moved = MOVES[move](jnp, kernels.pointwise(lambda x: x + 1, x))
        return [kernels.pointwise(lambda x: x - 2, moved)]

    monkeypatch.setattr(chain, "_choose_slices", lambda *args: plan)
    x = rng.integers(-99, 99, (5, 3, 70, 67)).astype(dtype)
    run, calls = compiled(between_kernels, x)
    assert calls == 1
    np.testing.assert_array_equal(run(x)[0], MOVES[move](np, x + 1) - 2, strict=True)


def test_a_broadcast_that_reorders_axes_is_no_reshape(rng):
    def swapped(x):
        return [lax.broadcast_in_dim(ops.dense(x, LAST), (len(x), 7, 4), (0, 2, 1))]

    x = oracles.codes(rng, INT8, (3, 4, 160))
    (result,) = compiled(swapped, x)[0](x)
    np.testing.assert_array_equal(result, (np.int64(x) @ LAST).swapaxes(1, 2))


def test_another_batch_size_traces_and_generates_nothing(rng, monkeypatch):
    traces = []
    run = jax.jit(kernels.by_example(lambda x: traces.append(x.shape) or residual(x)))
    monkeypatch.setattr(chain, "_choose_slices", lambda *args: (4, 2, 1))
    run(oracles.codes(rng, INT8, (8, 8, 5)))
    monkeypatch.setattr(chain.cpu, "generate", lambda *args: pytest.fail("generated again"))
    x = oracles.codes(rng, INT8, (19, 8, 5))
    np.testing.assert_array_equal(run(x)[0], residual_in_numpy(x)[0])
    assert traces == [(1, 8, 5)]


def test_memory_does_not_grow_with_the_batch():
    run, _ = compiled(residual, jax.ShapeDtypeStruct((2**20, 8, 5), np.int8))
    assert run.memory_analysis().temp_size_in_bytes < 2**23 * count_cores()


def test_derivatives_and_vmap(rng):
    def loss(x):
        return [jnp.sin(ops.conv(x, np.float32(FIRST) / 99)), ops.top_labels(x, 1)]

    x = rng.normal(size=(2, 3, 8, 5)).astype(np.float32)
    results = [
        jax.jit(jax.vmap(jax.grad(lambda x, f=f: f(x)[0].sum())))(x)
        for f in (loss, kernels.by_example(loss))
    ]
    np.testing.assert_array_equal(*results)
