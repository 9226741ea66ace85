"""Layers that quantize, move or drop out tensors."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from qjax import steps
from qjax.formats import BIPOLAR, INT8, INT32, TERNARY, Format
from qjax.layers.base import Layer, Run
from qjax.layers.quantizer import Activation, Quantizer
from qjax.layers.training import Unrounded
from qjax.promotion import standard_promotion
from qjax.qarray import QArray
from qjax.steps import versions
from qjax.targets import UnsupportedError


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
            raise UnsupportedError(
                "a BIPOLAR input has no code for 0 to pad with; see Conv's pad_value"
            )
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

    @standard_promotion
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
