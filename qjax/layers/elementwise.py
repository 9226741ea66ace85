"""Layers that quantize, combine or move tensors."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from qjax import steps, targets
from qjax.arrays import checked_on_host, is_traced
from qjax.formats import BIPOLAR, INT8, INT32, TERNARY, Format
from qjax.layers.base import Layer, Run
from qjax.layers.quantizer import Activation, Quantizer
from qjax.layers.ranges import SILENT_SCALE
from qjax.layers.training import Unrounded
from qjax.qarray import Grid, QArray
from qjax.steps import versions


class Quantize(Layer):
    """Brings floats, or a `QArray`, onto a grid of its own. A model starts with one.

    Args:
        format: The codes.
        target: The runtime whose rounding to use.
        activation: `"relu"`, `"relu6"` or real `(low, high)` limits to clip to first.
        range: The real `(low, high)` to span. By default it follows the training batches.
        learn_range: Whether the optimizer adjusts the range. For a model's input that costs the
            first layer one more backward convolution.

    Example:
        >>> pixels = qjax.layers.Quantize(target="litert", range=(0, 1))
        >>> pixels(jnp.array([[0.0, 0.2, 1.0]])).codes.tolist()
        [[-128, -77, 127]]
    """

    takes_floats = True

    def __init__(
        self,
        format: Format = INT8,
        *,
        target: str,
        activation: Activation = None,
        range: tuple[float, float] | None = None,
        learn_range: bool = False,
    ) -> None:
        super().__init__(target, Quantizer(format, target, activation, learn_range))
        if range is not None:
            self.output.set_range(*range)

    def real(self, x: jax.Array) -> jax.Array:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise TypeError(f"{self.label} takes floats or a QArray, got dtype {x.dtype}")
        return x.astype(jnp.float32)

    def exact(self, run: Run, x: Any) -> QArray:
        out, limits = self.out_grid(), self.output.limits
        if not isinstance(x, QArray):
            for name, limit in zip(("maximum", "minimum"), limits, strict=True):
                if math.isfinite(limit):
                    x = run(steps.Arithmetic(name, np.array([limit], np.float32)), None, x)
            return run(steps.Quantize.build(self.target, out), out, x)
        if self.target == "finn" and x.format.bits > 8:
            step = steps.Threshold.build(x.scale, 0.0, out, INT32.max - 1, activation=limits)
            return run(step, out, x)
        if limits != steps.UNBOUNDED:
            names = {each: name for name, each in steps.CLIPS.items()}
            clip = names.get(limits, lambda value: min(max(value, limits[0]), limits[1]))
            out, _ = versions.rectifier(self.target, clip, x.grid, out)
            grid = steps.Table.grid(self.target, clip, x.grid) or out
            x = run(steps.Table.build(self.target, clip, x.grid, grid), grid, x)
            if grid is out:
                return x
        return run(steps.Requantize.build(self.target, x.grid, out), out, x)


class _Binary(Layer):
    def __init__(self, activations: Format, *, target: str, activation: Activation = None) -> None:
        super().__init__(target, Quantizer(activations, target, activation))

    def build(self, *args: Any, **options: Any) -> steps.Step:
        raise NotImplementedError

    def exact(self, run: Run, a: QArray, b: QArray) -> QArray:
        out = self.out_grid()
        step = self.build(self.target, a.grid, b.grid, out, activation=self.output.limits)
        return run(step, out, a, b)


class Add(_Binary):
    """`activation(a + b)` of two `QArray`s that broadcast, as codes of format `activations`.

    Example:
        >>> x = qjax.layers.Quantize(target="litert")(jnp.array([[-1.0, 2.0]]))
        >>> add = qjax.layers.Add(qjax.Int(8), target="litert", activation="relu")
        >>> add(x, x).dequantize().round(2).tolist()
        [[0.0, 4.0]]
    """

    real, build = staticmethod(jnp.add), steps.Add.build


class Subtract(_Binary):
    """`activation(a - b)`, with the arguments of `Add`.

    Example:
        >>> x = qjax.layers.Quantize(target="finn")(jnp.array([[-1.0, 2.0]]))
        >>> qjax.layers.Subtract(qjax.Int(8), target="finn")(x, x[:, ::-1]).dequantize().round()
        Array([[-3.,  3.]], dtype=float32)
    """

    real = staticmethod(jnp.subtract)

    def build(self, *args: Any, **options: Any) -> steps.Step:
        return steps.Add.build(*args, subtract=True, **options)


class Mul(_Binary):
    """`activation(a * b)`, with the arguments of `Add`.

    Example:
        >>> x = qjax.layers.Quantize(target="litert")(jnp.array([[-1.0, 2.0]]))
        >>> qjax.layers.Mul(qjax.Int(8), target="litert")(x, x).dequantize().round().tolist()
        [[1.0, 4.0]]
    """

    real, build = staticmethod(jnp.multiply), steps.Mul.build


class Concatenate(Layer):
    """Brings `QArray`s onto one grid of format `activations`, and joins them along `axis`.

    Once its range is fixed, it refuses a part so small beside the rest that it would be erased.

    Example:
        >>> x = qjax.layers.Quantize(target="litert")(jnp.ones((1, 2)))
        >>> qjax.layers.Concatenate(qjax.Int(8), target="litert")(x, x).shape
        (1, 4)
    """

    def __init__(self, activations: Format, *, target: str, axis: int = -1) -> None:
        super().__init__(target, Quantizer(activations, target))
        self.axis = axis

    def real(self, *values: jax.Array) -> jax.Array:
        if self.axis % values[0].ndim == 0:
            raise ValueError(f"axis={self.axis} is the batch axis, which must stay as it is")
        return jnp.concatenate(values, self.axis)

    def require_room(self, name: str, spans: Sequence[ArrayLike], scale: ArrayLike) -> None:
        """Refuses a step of `scale` that leaves next to no codes to a part with one of `spans`."""
        _require_room(f"layer {name!r}", self.output.format, spans, scale)

    def exact(self, run: Run, *inputs: QArray) -> QArray:
        out, grids = self.out_grid(), [x.grid for x in inputs]
        # In training a part may yet grow. A traced check serves all layers of this shape.
        if self.use_running_average or not is_traced(out, grids):
            label = "a Concatenate layer" if is_traced(out, grids) else self.label
            check = functools.partial(_check_grids, label, out.format)
            out = Grid(checked_on_host(check, out.scale, *grids), out.zero_point, out.format)
        parts = [run(steps.Requantize.build(self.target, x.grid, out), out, x) for x in inputs]
        return run(steps.Concatenate(self.axis), out, *parts)


def _check_grids(label: str, format: Format, scale: np.ndarray, *parts: Grid) -> None:
    """Refuses to erase a part, unless it has only ever been zeros."""
    finer = [x for x in parts if np.all((x.scale != SILENT_SCALE) & (2 * x.scale < scale))]
    spans = [np.max(x.scale) * (x.format.max - x.format.min) for x in finer]
    _require_room(label, format, spans, scale)


def _require_room(label: str, format: Format, spans: Sequence[ArrayLike], scale: ArrayLike) -> None:
    least = 0 if format == BIPOLAR else min(8, math.sqrt(format.levels) / 2)
    for span in map(float, spans):
        if 0 < span < least * scale:
            raise targets.UnsupportedError(
                f"{label} would erase a part whose values span {span:.3g}, since the joined grid "
                f"has steps of {scale:.3g}. Scale the parts alike, or keep this layer and those "
                f"that read it float with qjax.Rule(keep_float=True). For a model's output, "
                f"jnp.concatenate the dequantized parts."
            )


class Move(Layer):
    """Applies a step that only moves codes, such as `steps.Resize` or `steps.DepthToSpace`.

    `steps.Pad` pads with the real value 0. Reshapes, transposes and slices need no layer.

    Example:
        >>> x = qjax.layers.Quantize(target="litert")(jnp.ones((1, 2)))
        >>> qjax.layers.Move(qjax.steps.Pad(((1, 0),)))(x).dequantize().tolist()
        [[0.0, 1.0, 1.0]]
    """

    def __init__(self, step: steps.Step) -> None:
        super().__init__(None)
        step = dataclasses.replace(step, value=None) if isinstance(step, steps.Pad) else step
        # As a pytree it compares by value, so equal moves compile once. Arrays would become state.
        self.step: steps.Step = nnx.static(step) if jax.tree.leaves(step) else nnx.data(step)

    def gives_probabilities(self, *inputs: QArray) -> bool:
        return isinstance(inputs[0], Unrounded)

    def real(self, x: jax.Array) -> jax.Array:
        return self._step(0)(x)

    def exact(self, run: Run, x: QArray) -> QArray:
        if (
            isinstance(self.step, steps.Pad)
            and self.step.mode == "constant"
            and x.format == BIPOLAR
        ):
            raise ValueError("a BIPOLAR input has no code for 0 to pad with; see Conv's pad_value")
        if jnp.size(x.scale) > 1:
            raise ValueError(f"{self.label} needs an input with one scale")
        return run(self._step(x.zero_point), x.grid, x)

    def _step(self, zero: Any) -> steps.Step:
        is_pad = isinstance(self.step, steps.Pad)
        return dataclasses.replace(self.step, value=zero) if is_pad else self.step  # type: ignore[type-var]


class Dropout(nnx.Dropout):
    """`nnx.Dropout` on a `QArray`: dropped codes become the zero point, and the scale grows.

    Example:
        >>> x = qjax.layers.Quantize(target="litert")(jnp.ones((1, 50)))
        >>> y = qjax.layers.Dropout(0.5, rngs=nnx.Rngs(0))(x)
        >>> np.unique(y.dequantize()).tolist()
        [0.0, 2.0]
    """

    def __call__(self, inputs: Any, **options: Any) -> Any:
        ones = jnp.ones_like(inputs.codes, jnp.float32)
        if (factors := super().__call__(ones, **options)) is ones:
            return inputs
        codes = jnp.where(factors > 0, inputs.codes, inputs.zero_point).astype(inputs.codes.dtype)
        format = TERNARY if inputs.format == BIPOLAR else inputs.format
        grid = dataclasses.replace(
            inputs.grid, scale=inputs.scale / (1 - self.rate or 1), format=format
        )
        return QArray.with_gradient(codes, grid, inputs.dequantize() * factors)
