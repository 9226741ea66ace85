"""Eager calls reuse traces and packed weights, and never stale ones."""

import gc
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from qjax import kernels, ops, steps
from qjax.kernels import eager, fusion, memo
from qjax.kernels.fingerprint import fingerprint

X, KERNEL = np.int8([[1, 2, 3]]), np.int8([[1, 0], [0, 1], [1, 1]])
SUMS = np.int32([[4, 5]])
OFFSET = 0


@pytest.fixture
def counts(monkeypatch):
    """How often an epilogue has been traced, and weights packed."""
    counts = {"split": 0, "_pack": 0}

    def count(owner, name):
        def counted(*args, original=getattr(owner, name), **options):  # noqa: B008
            counts[name] += 1
            return original(*args, **options)

        monkeypatch.setattr(owner, name, counted)

    count(fusion._Splitter, "split")
    count(eager, "_pack")
    return counts


def requantized(sums):
    return ops.requantize(sums, np.int32(2**30), 33, rounding="double", format=qjax.Int(4))


@pytest.mark.cpu
@pytest.mark.parametrize("array", [np.array, jnp.array])
@pytest.mark.parametrize(
    "op",
    [
        lambda x, w, **options: ops.conv(x, w, **options),
        lambda x, w, **options: ops.conv(x, w, kernel_zero_point=3, **options),
        lambda x, w, **options: ops.conv_transpose(x, w, strides=2),
        lambda x, w, **options: ops.binary_conv(
            ops.pack_bits(x), ops.PackedBits(w, 64, -2), pad_value=1, **options
        ),
    ],
)
def test_a_repeated_call_neither_traces_nor_packs(rng, counts, op, array):
    is_binary = "binary_conv" in op.__code__.co_names
    x = rng.integers(-9, 9, (1, 5, 64 if is_binary else 8), np.int8)
    kernel = array(rng.integers(0, 99, (3, 8, 8), np.uint8))
    first = op(x, kernel, epilogue=requantized)
    before = dict(counts)
    assert before["_pack"]
    np.testing.assert_array_equal(op(x, kernel, epilogue=requantized), first)
    assert counts == before


def test_a_new_lambda_of_the_same_code_and_values_is_traced_once(counts):
    for _ in range(3):
        gain = np.float32([2, 3])
        result = ops.dense(X, KERNEL, epilogue=lambda s: jnp.tanh(jnp.float32(s) * gain))  # noqa: B023
        np.testing.assert_allclose(result, np.tanh(SUMS * gain), rtol=1e-6)
    assert counts["split"] == 1


def _plus_global(sums):
    return sums + OFFSET


def test_whatever_an_epilogue_reads_may_change(monkeypatch):
    class Holder:
        value = 0

        def add(self, sums):
            return sums + self.value

        @property
        def computed(self):
            return OFFSET

    number, vector, scalar = 0, np.zeros(2, np.int32), np.zeros((), np.int32)
    items, holder, module = {"a": [0]}, Holder(), types.ModuleType("settings")
    counter, stack, reference = iter(range(3)), [2, 1, 0], jax.new_ref(jnp.int32(0))

    def counting(sums):
        counting.calls += 1
        return sums + counting.calls

    counting.calls = -1
    ufunc = np.frompyfunc(lambda _: number, 1, 1)
    epilogues = [
        lambda s: s + number,
        lambda s: s + vector,
        lambda s: s + scalar,
        lambda s: s + on_device,
        lambda s: s + items["a"][0],
        lambda s: s + holder.value,
        lambda s: s + Holder.value,
        lambda s: s + holder.computed,
        lambda s: s + module.value,
        lambda s: s + (lambda: OFFSET)(),
        lambda s: _plus_global(s),
        lambda s: s + next(counter),
        lambda s: s + stack.pop(),
        lambda s: s + ufunc(0),
        lambda s: s + reference[...],
        holder.add,
        counting,
    ]
    for number in range(3):
        vector[:] = scalar[...] = items["a"][0] = Holder.value = module.value = number
        on_device, reference[...] = jnp.full(2, number), number
        monkeypatch.setitem(globals(), "OFFSET", number)
        results = [ops.dense(X, KERNEL, epilogue=each) for each in epilogues]
        np.testing.assert_array_equal(results, [SUMS + number] * len(epilogues))


def test_a_kept_trace_does_not_see_later_changes_to_its_arrays():
    def add(offsets):
        return ops.dense(X, KERNEL, epilogue=lambda sums: jnp.cumsum(sums + offsets, 1) + offsets)

    offsets = np.int32([7, 8])
    expected = np.asarray(add(offsets))
    offsets[:] = 0
    np.testing.assert_array_equal(add(np.int32([7, 8])), expected)


def test_a_constant_result_may_be_donated():
    scale = jnp.float32([2, 3])
    for _ in range(3):
        _, doubled = ops.dense(X, KERNEL, epilogue=lambda sums: (sums, 2 * scale))
        np.testing.assert_array_equal(doubled, [4, 6])
        doubled.delete()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_float_weights_may_be_closed_over(dtype):
    x, kernel = X.astype(dtype), jnp.asarray(KERNEL, dtype)
    np.testing.assert_array_equal(jax.jit(lambda x: ops.dense(x, kernel))(x), SUMS)


def test_settings_and_unknown_state_are_not_skipped():
    def widened():
        return ops.dense(X, KERNEL, epilogue=lambda sums: sums.astype(int)).dtype

    assert widened() == np.int32
    with jax.enable_x64():
        assert widened() == np.int64
    rng = np.random.default_rng(0)
    assert fingerprint(lambda s: s + rng.random()) is None
    assert fingerprint(lambda s: s + np.random.rand()) is None
    assert len({fingerprint(lambda s, n=n: s * n) for n in (0, 0.0, -0.0, False)}) == 4
    step = steps.Requantize.by_shift(1, "floor", qjax.Int(8))
    assert fingerprint(lambda s: step(s)) is not None


@pytest.mark.usefixtures("both_ways")
@pytest.mark.parametrize("x", [X, X[None]], ids=["matrix", "sequence"])
def test_weights_may_change_in_place(x):
    whole = np.zeros((3, 4), np.int8)
    kernel = whole[:, ::2]
    kernel.flags.writeable = False
    for value in (1, 2, 1):
        whole[2, 2] = value
        np.testing.assert_array_equal(ops.dense(x, kernel).ravel(), [0, 3 * value])
        np.testing.assert_array_equal(ops.dense(x, jnp.array(kernel)).ravel(), [0, 3 * value])


@pytest.mark.parametrize("array", [np.array, jnp.array])
@pytest.mark.cpu
def test_packed_weights_die_with_their_owner(array):
    gc.collect()
    kernel, before = array(KERNEL), set(memo._owners)
    ops.dense(X[None], kernel).block_until_ready()
    assert set(memo._owners) > before
    assert kernels.derived(kernel, "key", list) is kernels.derived(kernel, "key", list)
    reference = weakref.ref(kernel)
    del kernel
    gc.collect()
    assert reference() is None and set(memo._owners) <= before
