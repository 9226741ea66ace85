"""Layers that apply a function to each code: tables, softmax, thresholds and labels."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from qjax import ops, steps
from qjax.arrays import on_host
from qjax.formats import INT32, Format, format_of
from qjax.layers.base import Layer, Run
from qjax.layers.quantizer import Quantizer
from qjax.ops.functions import NAMED
from qjax.qarray import Grid, QArray
from qjax.steps import versions

# The functions that runtimes know by name. Flax's `gelu` is the tanh approximation.
_NAMED: dict[str, Callable[..., jax.Array]] = {
    **{name: each.on_device for name, each in NAMED.items()},
    **{
        name: getattr(jax.nn, name) for name in ("relu", "relu6", "leaky_relu", "hard_swish", "elu")
    },
}


class Table(Layer):
    """Any elementwise function, as a table that is rebuilt as its scales are learned.

    Args:
        function: A `jax.numpy` function such as `nnx.silu`, or a name that `steps.Table` knows.
            The gradient is the real function's.
        activations: The result's format, unless the target fixes the result's grid, as TFLite
            does for sigmoid and tanh.
        target: The runtime whose table to give.
        alpha: The slope of `"leaky_relu"` below zero.

    Example:
        >>> x = qjax.layers.Quantize(target="finn")(jnp.array([[0.0, 3.0]]))
        >>> square = qjax.layers.Table(jnp.square, qjax.Int(8), target="finn")
        >>> square(x).dequantize().round().tolist()
        [[0.0, 9.0]]
    """

    def __init__(
        self,
        function: str | Callable[..., Any],
        activations: Format,
        *,
        target: str,
        alpha: float = 0.01,
    ) -> None:
        function = {each: name for name, each in _NAMED.items()}.get(function, function)  # type: ignore[arg-type]
        if not callable(function) and function not in _NAMED:
            raise ValueError(
                f"function must be callable or one of {', '.join(_NAMED)}; got {function!r}"
            )
        self.function, self.alpha = function, alpha
        is_positive = np.nanmin(_samples(_NAMED.get(function, function))[1]) >= 0
        output = Quantizer(activations, target, "relu" if is_positive else None)
        is_fixed = steps.Table.grid(target, function, output.grid_for(0, 1)) is not None
        super().__init__(target, None if is_fixed else output)

    def result_kind(self, x: QArray) -> tuple[Format, tuple[int, ...]]:
        return (steps.Table.grid(self.target, self.function, x.grid) or self.output).format, ()

    def gives_probabilities(self, *inputs: QArray) -> bool:
        return self.function == "sigmoid"

    def real(self, x: jax.Array) -> jax.Array:
        options = {"negative_slope": self.alpha} if self.function == "leaky_relu" else {}
        return _NAMED.get(self.function, self.function)(x, **options)  # type: ignore[operator]

    def exact(self, run: Run, x: QArray) -> QArray:
        function: Any = self.function
        out = steps.Table.grid(self.target, function, x.grid) or self.out_grid()
        out, alpha = versions.rectifier(self.target, function, x.grid, out, self.alpha)
        if callable(function):
            points, values = _samples(function)
            function = functools.partial(np.interp, xp=points, fp=values)
        return run(steps.Table.build(self.target, function, x.grid, out, alpha=alpha), out, x)


@functools.lru_cache(maxsize=64)
def _samples(function: Callable[..., Any]) -> tuple[np.ndarray, np.ndarray]:
    """`function` at each float of 12 significant bits whose size is from 2**-24 to 2**24.

    Tables interpolate these, because a host callback must not call back into JAX.
    """
    sizes = np.arange(127 - 24 << 23, 127 + 24 << 23, 1 << 12, dtype=np.int32).view(np.float32)
    points = np.concatenate([-sizes[::-1], np.zeros(1, np.float32), sizes])
    with jax.ensure_compile_time_eval(), jax.default_device(jax.local_devices(backend="cpu")[0]):
        return np.float64(points), np.float64(function(points))  # type: ignore[return-value]


class Softmax(Layer):
    """The integer softmax of `target` over the last axis, on the grid that TFLite fixes for it.

    Example:
        >>> x = qjax.layers.Quantize(target="tflite-micro")(jnp.ones((1, 2)))
        >>> qjax.layers.Softmax(target="tflite-micro")(x).dequantize().tolist()
        [[0.5, 0.5]]
    """

    def __init__(self, *, target: str) -> None:
        super().__init__(target)

    def result_kind(self, x: QArray) -> tuple[Format, tuple[int, ...]]:
        return format_of(x.format.dtype), ()

    def gives_probabilities(self, *inputs: QArray) -> bool:
        return True

    def real(self, x: jax.Array) -> jax.Array:
        return jax.nn.softmax(x)

    def exact(self, run: Run, x: QArray) -> QArray:
        out = steps.Softmax.grid(self.result_kind(x)[0])
        return run(steps.Softmax.build(self.target, x.grid, out, x.shape[-1]), out, x)


class MultiThreshold(Layer):
    """FINN's activation with learned thresholds: the code counts those that the input reaches.

    The input is floats or a `QArray`, such as the sums of a layer with `activations=None`. The
    gradient is that of `ops.multithreshold`.

    Args:
        num_features: How many channels have thresholds of their own, or 1 to share them.
        activations: The result's format. Its lowest code stands for no threshold reached.
        scale: The real value of one step of the result. The thresholds start halfway between
            the result's values.

    Attributes:
        thresholds: A parameter of real values, `(num_features, levels - 1)`, in any order.

    Example:
        >>> layer = qjax.layers.MultiThreshold(1, qjax.Int(2, signed=False), scale=0.5)
        >>> layer(jnp.array([[0.2, 0.25, 9.0]])).codes.tolist()
        [[0, 1, 3]]
    """

    takes_floats = True

    def __init__(self, num_features: int, activations: Format, *, scale: float = 1.0) -> None:
        super().__init__("finn")
        Grid(scale, 0, activations).checked()
        self.activations, self.scale = activations, scale
        middles = (
            np.arange(activations.min, activations.max, activations.step) + activations.step / 2
        )
        self.thresholds = nnx.Param(jnp.tile(jnp.float32(middles * scale), (num_features, 1)))

    def result_kind(self, x: Any) -> tuple[Format, tuple[int, ...]]:
        return self.activations, ()

    def real(self, x: jax.Array) -> jax.Array:
        step, lowest = (self.scale * n for n in (self.activations.step, self.activations.min))
        return ops.multithreshold(x, self.thresholds[...], float(step), float(lowest))

    def exact(self, run: Run, x: Any) -> QArray:
        thresholds: Any = jax.lax.stop_gradient(self.thresholds[...])
        if isinstance(x, QArray):
            thresholds = on_host(_in_codes, thresholds, x.scale, x.zero_point)
        out = Grid(np.float32(self.scale), np.int32(0), self.activations)
        return run(steps.Threshold(jnp.sort(thresholds), self.activations), out, x)


def _in_codes(thresholds: np.ndarray, scale: np.ndarray, zero_point: np.ndarray) -> np.ndarray:
    """The least codes whose float32 values reach real thresholds."""
    scale = np.float32(scale).reshape(-1, 1)
    steps = np.ceil(np.nan_to_num(np.float64(thresholds) / scale, nan=np.inf)).clip(-(2**32), 2**32)
    steps -= np.float32(steps - 1) * scale >= thresholds
    return np.clip(steps + zero_point.reshape(-1, 1), INT32.min, INT32.max).astype(np.int32)


class TopLabels(Layer):
    """The indices of the `k` largest codes along the last axis, best first, as int32 codes.

    The lower index wins a tie. Labels have no gradient.

    Example:
        >>> x = qjax.layers.Quantize(target="finn")(jnp.array([[1.0, 3.0, 3.0]]))
        >>> qjax.layers.TopLabels(2)(x).codes.tolist()
        [[1, 2]]
    """

    def __init__(self, k: int) -> None:
        super().__init__(None)
        self.k = k

    def result_kind(self, x: QArray) -> tuple[Format, tuple[int, ...]]:
        return INT32, ()

    def real(self, x: jax.Array) -> jax.Array:
        return ops.top_labels(x, self.k).astype(jnp.float32)

    def exact(self, run: Run, x: QArray) -> QArray:
        if jnp.size(x.scale) > 1:
            x = run(steps.Dequantize.build(x.grid), None, x)
        return run(steps.TopK(self.k), Grid(np.float32(1), np.int32(0), INT32), x)
