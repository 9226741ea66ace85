"""Single kernels on a GPU: each way to convolve, and the ops that memory bounds."""

import contextlib
import functools
import itertools
import math
import statistics

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic.gpu import profiler

import qjax
from benchmarks import timing
from qjax import ops

# The image's size and channels, and the window's size, features, stride and groups.
CONVOLUTIONS = {
    "resnet18": [
        (224, 3, 7, 64, 2, 1),
        (56, 64, 3, 64, 1, 1),
        (28, 128, 3, 128, 1, 1),
        (14, 256, 3, 256, 1, 1),
        (7, 512, 3, 512, 1, 1),
    ],
    "mobilenet_v2": [
        (112, 96, 3, 96, 2, 96),
        (56, 144, 3, 144, 1, 144),
        (112, 16, 1, 96, 1, 1),
        (56, 144, 1, 24, 1, 1),
        (14, 96, 1, 576, 1, 1),
    ],
}
rng = np.random.default_rng(0)


def convolutions(shapes, setup):
    """int8 convolution and requantization, against the slower of the two ceilings."""
    if setup.is_small:
        shapes = [(8, 8, 1, 8, 2, 8 if shapes[0][-1] > 1 else 1)]
    ways = [_ways(setup.batch, *shape) for shape in shapes]
    ceilings = _compile_ceilings(setup)

    def row(shape, compiled, bandwidth, rate):
        size, channels, taps, features, stride, groups = shape
        x = _random((setup.batch, size, size, channels), np.int8)
        expected, seconds = _device_time(compiled.pop("qjax"), x)
        operations = 2 * expected.size * taps**2 * channels // groups
        floor = max(operations / rate, (x.nbytes + expected.nbytes) / bandwidth)
        kind = "depthwise" if groups > 1 else f"→ {features}"
        yield f"{taps}×{taps}/{stride}, {size}×{size}×{channels} {kind}"
        yield from (_microseconds(seconds), f"{floor / seconds:.0%}")
        for call in compiled.values():
            codes, seconds = _device_time(call, x) if call else (expected, None)
            yield _microseconds(seconds) + ("" if jnp.array_equal(codes, expected) else " (wrong)")

    def measure():
        bandwidth, rate = ceilings()
        rows = [row(*each, bandwidth, rate) for each in zip(shapes, ways, strict=True)]
        header = ["µs", "qjax", "of ceiling", "plain XLA", "dot per tap", "cuDNN int8"]
        caption = f"copy {bandwidth / 1e12:.2f} TB/s, int8 matrix product {rate / 1e12:.0f} TOP/s"
        return f"{caption}\n\n{timing.markdown(header, rows)}"

    return measure


def memory_bound(setup):
    """Bytes read and written in a second, against a copy."""

    def threshold(count, axis=-1):
        thresholds = np.sort(rng.integers(-128, 128, (256, count)))
        return functools.partial(ops.multithreshold, thresholds=thresholds, channel_axis=axis)

    def table(dtype, length):
        entries = np.sort(rng.integers(0, 2**16, length).astype(dtype))
        return functools.partial(ops.lookup, table=entries), (64, 64, 256), dtype

    image, sums = ((112, 112, 64), np.int8), ((32, 32, 256), np.int32)
    cases = {
        "multithreshold, 15 a channel": (threshold(15), *sums),
        "multithreshold, 255 a channel": (threshold(255), *sums),
        "the same, channels first": (threshold(255, 1), (256, 32, 32), np.int32),
        "int8 table": table(np.int8, 256),
        "int16 table": table(np.int16, 513),
        "max pool 3×3/2": (lambda x: ops.max_pool(x, 3, 2, "SAME"), *image),
        "average pool 2×2/2": (lambda x: ops.avg_pool(x, 2, 2, rounding="half_away"), *image),
    }
    if setup.is_small:
        cases = {"int8 table": cases["int8 table"]}
    compiled = {
        name: [_compile(function, (setup.batch, *shape), dtype, plain) for plain in (False, True)]
        for name, (function, shape, dtype) in cases.items()
    }
    ceilings = _compile_ceilings(setup)

    def measure():
        (bandwidth, _), rows = ceilings(), []
        for name, (_, shape, dtype) in cases.items():
            x = _random((setup.batch, *shape), dtype)
            (y, seconds), (expected, plain) = (_device_time(call, x) for call in compiled[name])
            assert jnp.array_equal(y, expected), name
            shares = [f"{(x.nbytes + y.nbytes) / t / bandwidth:.0%}" for t in (seconds, plain)]
            rows.append([name, _microseconds(seconds), *shares])
        table = timing.markdown(["op", "µs", "of copy", "plain XLA, of copy"], rows)
        return f"copy {bandwidth / 1e12:.2f} TB/s\n\n{table}"

    return measure


def _ways(batch, size, channels, taps, features, stride, groups):
    weights = rng.integers(-127, 128, (taps, taps, channels // groups, features), np.int8)
    multiplier = rng.integers(2**30, 2**31, features)
    shift, edge = 37 + weights[..., 0].size.bit_length() // 2, taps // 2

    def finish(sums):
        return ops.requantize(sums, multiplier, shift, rounding="double", zero_point=-128)

    def ours(x):
        geometry = {"strides": stride, "padding": edge, "feature_group_count": groups}
        return ops.conv(x, weights, **geometry, epilogue=finish)

    def dot_per_tap(x):
        x = jnp.pad(x, [(0, 0), (edge, edge), (edge, edge), (0, 0)])
        dot = functools.partial(jnp.dot, preferred_element_type=np.int32)
        return finish(
            sum(
                dot(x[:, i : i + size : stride, j : j + size : stride], weights[i, j])
                for i, j in itertools.product(range(taps), repeat=2)
            )
        )

    def cudnn(x):
        """Exact only while each sum stays within 2**24."""
        geometry = {"window_strides": (stride, stride), "padding": [(edge, edge)] * 2}
        layout = ("NHWC", "HWIO", "NHWC")
        sums = lax.conv_general_dilated(
            x, weights, **geometry, dimension_numbers=layout, preferred_element_type=np.float32
        )
        return finish(sums.astype(np.int32))

    compile = functools.partial(_compile, shape=(batch, size, size, channels), dtype=np.int8)
    others = dict.fromkeys([dot_per_tap, cudnn])
    for way in others if groups == 1 else ():
        # XLA refuses some int8 convolutions, which leaves a blank in the table.
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            others[way] = compile(way, plain=True)
    return {"qjax": compile(ours), "plain": compile(ours, plain=True), **others}


def _compile_ceilings(setup):
    """A function that measures bytes copied a second, and int8 operations a second."""
    side = 64 if setup.is_small else 8192
    square, line = (side, side), (4 * side**2,)
    copy = _compile(jnp.invert, line, np.int32)
    product = functools.partial(jnp.einsum, "ik,jk->ij", preferred_element_type=np.int32)
    multiply = _compile(lambda x: product(x, x), square, np.int8)
    return lambda: (
        8 * math.prod(line) / _device_time(copy, _random(line, np.int32))[1],
        2 * side**3 / _device_time(multiply, _random(square, np.int8))[1],
    )


def _compile(function, shape, dtype, plain=False):
    with qjax.portable(plain):
        return jax.jit(function).lower(jax.ShapeDtypeStruct(shape, dtype)).compile()


def _random(shape, dtype):
    """Codes all over int8's range or int16's. A long stretch repeats, to save the host's time."""
    limit = 2**15 if dtype == np.int16 else 128
    return jnp.resize(rng.integers(-limit, limit, 1_000_003, dtype), shape)


def _device_time(call, x):
    """The result, and the median seconds of the call's kernels, without the host's share."""
    if jax.default_backend() == "cpu":
        return timing.first_call(lambda: call(x))
    result, times = profiler.Cupti(finalize=False).measure(call, iterations=5)(x)
    return result, statistics.median(times) / 1e3


def _microseconds(seconds):
    return "" if seconds is None else f"{seconds * 1e6:.0f}"
