"""Layers that add, subtract or multiply two tensors."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from qjax import steps, targets
from qjax.arrays import namespace
from qjax.formats import Format
from qjax.layers.base import Layer, Run
from qjax.layers.quantizer import Activation, Quantizer
from qjax.qarray import Grid, QArray
from qjax.steps.binary import RATIO_LIMIT, limits_ratios


class _Binary(Layer):
    def __init__(self, activations: Format, *, target: str, activation: Activation = None) -> None:
        super().__init__(target, Quantizer(activations, target, activation))

    def build(self, *args: Any, **options: Any) -> steps.Step:
        raise NotImplementedError

    def within_limits(
        self, run: Run, a: QArray, b: QArray, out: Grid
    ) -> tuple[QArray, QArray, Grid]:
        """The operands and the result's grid, with the ratios of scales that XNNPACK takes.

        Only a silent or nearly silent tensor has others, and nothing changes elsewhere.
        """
        xp = namespace(a.grid, b.grid, out)
        larger = xp.maximum(xp.float32(a.scale), xp.float32(b.scale))
        scale = xp.where(larger >= RATIO_LIMIT * out.scale, larger * (2 / RATIO_LIMIT), out.scale)
        least = scale * np.float32(steps.Add.least_ratio)

        def audible(x: QArray) -> QArray:
            """An operand whose whole range is under a quarter of a step counts as zeros."""
            if xp is not np:
                # While scales are traced, a factor of 0 does the same without a step.
                return QArray(
                    x.codes, Grid(xp.where(x.scale < least, 0, x.scale), x.zero_point, x.format)
                )
            if np.all(x.scale >= least):
                return x
            grid = Grid(least, x.zero_point, x.format)
            return run(steps.Table.build(self.target, lambda _: 0.0, x.grid, grid), grid, x)

        return audible(a), audible(b), Grid(scale, out.zero_point, out.format)

    def exact(self, run: Run, a: QArray, b: QArray) -> QArray:
        out, target = self.out_grid(), targets.get(self.target)
        if limits_ratios(target, a.grid, b.grid, out):
            a, b, out = self.within_limits(run, a, b, out)
        elif target.file == "tflite" and not isinstance(self, Mul):
            finest = steps.Add.finest_scale(target, a.grid, b.grid, out)
            scale = namespace(finest, out).where(out.scale > finest, out.scale, 2 * finest)
            out = Grid(scale, out.zero_point, out.format)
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

    def within_limits(
        self, run: Run, a: QArray, b: QArray, out: Grid
    ) -> tuple[QArray, QArray, Grid]:
        xp, least = namespace(a.grid, b.grid, out), steps.Mul.least_ratio
        unit = xp.float32(a.scale) * xp.float32(b.scale)
        scale = xp.where(unit >= RATIO_LIMIT * out.scale, unit * (2 / RATIO_LIMIT), out.scale)
        scale = xp.where(unit < least * scale, unit / (2 * least), scale)
        return a, b, Grid(scale, out.zero_point, out.format)
