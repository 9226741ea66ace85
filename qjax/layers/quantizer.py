"""The grid of a layer's result: how its range is found, learned and stored."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import ArrayLike

from qjax import kernels, ops, steps, targets
from qjax.arrays import checked_on_host, is_traced, namespace
from qjax.formats import BIPOLAR, Format, Int
from qjax.layers import ranges
from qjax.qarray import Grid, QArray, straight_through

Activation = str | Callable[..., Any] | tuple[float | None, float | None] | None


class Quantizer(nnx.Module):
    """An activation function and the grid that its result is rounded to.

    The scale is `scale * 2**log_gain`. The first factor follows the training batches unless
    `set_range` fixes it; the optimizer learns the second, which matters most at the lowest widths.

    Args:
        format: After a ReLU, a target without zero points gets its unsigned counterpart.
        target: Decides whether there is a zero point.
        activation: `"relu"`, `"relu6"` or real `(low, high)` limits, with `None` for an open end.
        learned: Whether there is a `log_gain`.

    Attributes:
        scale: The real value of one step, before the gain.
        zero_point: The code of zero, as a float that is rounded on use.
        batches: How many batches it has followed; negative after `set_range` or calibration.
        log_gain: The learned factor's base-2 logarithm, or `None`.

    Example:
        >>> quantizer = qjax.layers.Quantizer(qjax.Int(4), "finn", "relu")
        >>> quantizer.set_range(0.0, 7.5)
        >>> str(quantizer.format), quantizer.grid().scale.item()
        ('uint4', 0.5)
    """

    def __init__(
        self, format: Format, target: str, activation: Activation = None, learned: bool = True
    ) -> None:
        if not isinstance(format, Format) or format.bits > 16:
            raise TypeError(f"activations must be a format of at most 16 bits, got {format!r}")
        runtime, self.limits = targets.get(target), _limits(activation)
        runtime.require(format)
        if format == BIPOLAR and self.limits[0] >= 0:
            raise targets.UnsupportedError(
                f"activation={activation!r} would make every BIPOLAR code +1"
            )
        if runtime.activations is None and self.limits[0] >= 0 and format.signed:
            format = Int(format.bits, signed=False)
        self.format = format
        self.has_zero_point = runtime.activations is not None and format.bits <= 8
        self.scale = nnx.BatchStat(jnp.ones((), jnp.float32))
        self.zero_point = nnx.BatchStat(jnp.zeros((), jnp.float32))
        self.batches = nnx.BatchStat(jnp.zeros((), jnp.float32))
        self.log_gain = nnx.Param(jnp.zeros((), jnp.float32)) if learned else nnx.data(None)

    @property
    def is_set(self) -> bool:
        """Whether training or `set_range` has given it a range."""
        return bool(self.batches[...] != 0)

    @property
    def is_given(self) -> bool:
        """Whether the user has decided its range, so that calibration leaves it alone."""
        return float(self.batches[...]) in (ranges.GIVEN, ranges.UNUSED)

    @property
    def coding(self) -> ranges.Coding:
        return ranges.Coding(self.format, self.limits, self.has_zero_point)

    def require_set(self, label: str) -> None:
        """Raises an error about `label` if the range is known not to be set."""
        if not is_traced(batches := self.batches.get_value()):
            _require_batches(label, np.asarray(batches))

    def set_range(self, low: float, high: float, *, is_estimate: bool = False) -> None:
        """Spans these real values and zero. The range stops following batches, but still learns.

        An estimate, such as calibration's, gives way to training batches that do not fit it.
        """
        if not -math.inf < low <= high < math.inf:
            raise ValueError(f"low and high must be finite and in order, got {low} and {high}")
        grid = self.grid_for(low, high)
        values = (
            grid.scale,
            grid.zero_point,
            ranges.CALIBRATED if is_estimate else ranges.GIVEN,
            0,
        )
        for variable, value in zip(
            (self.scale, self.zero_point, self.batches, self.log_gain), values, strict=True
        ):
            if variable is not None:
                variable[...] = jnp.zeros_like(variable[...]) + np.float32(value)

    def grid_for(self, low: Any, high: Any) -> Grid:
        """The grid that `set_range` would give. The arguments may be arrays of candidates."""
        scale, zero_point = self.coding.span(low, high)
        return Grid(scale, namespace(zero_point).round(zero_point).astype(np.int32), self.format)

    def grid(self, checked: bool = False) -> Grid:
        """The grid now, with no gradient. If `checked`, it fails at run time without a range."""
        grid = lax.stop_gradient(self.learned_grid())
        scale = checked_on_host(_check, grid.scale, self.batches[...]) if checked else grid.scale
        return Grid(scale, grid.zero_point, self.format)

    def learned_grid(self) -> Grid:
        """The same grid, with the gradient of its scale."""
        scale, zero_point = lax.stop_gradient((self.scale[...], self.zero_point[...]))
        scale = scale if self.log_gain is None else _amplify(scale, self.log_gain[...])
        return Grid(scale, jnp.round(zero_point).astype(jnp.int32), self.format)

    def activate(self, real: jax.Array) -> jax.Array:
        """Clips to the activation's limits. As with ReLU, a value at a limit gets no gradient."""
        low, high = self.limits
        real = real if low == -math.inf else jnp.where(real <= low, low, real)
        return real if high == math.inf else jnp.where(real >= high, high, real)

    def surrogate(self, real: jax.Array) -> QArray:
        """The activation and the rounding in floats, with straight-through gradients."""
        return ops.quantize(self.activate(real), self.learned_grid())

    def follow(self, real: Callable[[], jax.Array], is_blank: ArrayLike = False) -> None:
        """Counts a training batch, and moves the range towards that of `real()` if it is due.

        A blank batch, which entered the model as zeros, does not count.
        """
        variables = (self.scale, self.zero_point, self.batches)
        old = ranges.Range(*(lax.stop_gradient(each[...]) for each in variables))
        new = ranges.follow(
            self.coding, old, lambda: self.activate(lax.stop_gradient(real())), is_blank
        )
        for variable, value in zip(variables, new, strict=True):
            variable[...] = value


@jax.jit
def _amplify(scale: jax.Array, log_gain: jax.Array) -> jax.Array:
    """`scale * 2**log_gain`, with the power interpolated linearly between whole exponents.

    That is a float's own layout, so unlike `exp2` it has the same bits everywhere.
    """
    bits = (jnp.clip(log_gain, -40, 40) * 2**23).astype(jnp.int32) + (127 << 23)
    exact = kernels.multiply(scale, lax.bitcast_convert_type(bits, jnp.float32))
    change = log_gain - lax.stop_gradient(log_gain)
    return straight_through(exact, lax.stop_gradient(exact) * jnp.exp2(change))


def _limits(activation: Activation) -> steps.Activation:
    if activation is None:
        return steps.UNBOUNDED
    name = {jax.nn.relu: "relu", jax.nn.relu6: "relu6"}.get(activation, activation)  # type: ignore[arg-type]
    if name in steps.CLIPS:
        return steps.CLIPS[name]
    if isinstance(activation, tuple) and len(activation) == 2:
        low, high = activation
        limits = (
            -math.inf if low is None else float(low),
            math.inf if high is None else float(high),
        )
        if limits[0] < limits[1]:
            return limits
    raise ValueError(
        f'activation must be "relu", "relu6", rising (low, high) limits or None, got '
        f"{activation!r}; other functions are a qjax.layers.Table after the layer"
    )


def _require_batches(label: str, batches: np.ndarray) -> None:
    if batches == 0:
        raise ValueError(
            f"the range of {label} was never set: train the model, or call qjax.calibrate, on "
            f"finite values that are not all zeros first"
        )


def _check(scale: np.ndarray, batches: np.ndarray) -> None:
    _require_batches("a layer", batches)
