"""Concatenation, which must not erase a part whose values are much smaller than the rest."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qjax import steps, targets
from qjax.arrays import Array, checked_on_host, is_traced
from qjax.formats import BIPOLAR, Format
from qjax.layers.base import Layer, Run
from qjax.layers.quantizer import Quantizer
from qjax.layers.ranges import CALIBRATED, SILENT_SCALE, UNUSED
from qjax.qarray import Grid, QArray


class Concatenate(Layer):
    """Brings `QArray`s onto one grid of format `activations`, and joins them along `axis`.

    Outside training mode it refuses a part so small beside the rest that it would be erased, unless
    you gave its range.

    With `is_output` it returns real values, and each part keeps its own grid. It then rounds them
    to one grid only if that has a range, from `set_range` or a checkpoint.

    Example:
        >>> x = qjax.layers.Quantize(target="litert")(jnp.ones((1, 2)))
        >>> qjax.layers.Concatenate(qjax.Int(8), target="litert")(x, x).shape
        (1, 4)
    """

    def __init__(
        self, activations: Format, *, target: str, axis: int = -1, is_output: bool = False
    ) -> None:
        super().__init__(target, Quantizer(activations, target))
        self.axis, self.is_output = axis, is_output
        if is_output:
            self.output.batches[...] = jnp.float32(UNUSED)

    def __call__(self, *inputs: Array | QArray, use_running_average: bool | None = None) -> Any:
        join = functools.partial(super().__call__, use_running_average=use_running_average)
        if not self.is_output:
            return join(*inputs)
        apart, batches = self.real_of(*inputs), self.output.batches.get_value()
        is_unused = not is_traced(batches) and np.asarray(batches) == UNUSED
        if is_unused or not all(isinstance(x, QArray) for x in inputs):
            return apart
        joined = join(*inputs).dequantize()
        return jnp.where(batches == UNUSED, apart, joined) if is_traced(batches) else joined

    def real(self, *values: jax.Array) -> jax.Array:
        if self.axis % values[0].ndim == 0:
            raise ValueError(f"axis={self.axis} is the batch axis, which must stay as it is")
        return jnp.concatenate(values, self.axis)

    def require_room(self, name: str, spans: Iterable[float], scale: float) -> None:
        """Refuses a step of `scale` that leaves next to no codes to a part with one of `spans`."""
        _require_room(f"layer {name!r}", self.output.format, spans, scale)

    def exact(self, run: Run, *inputs: QArray) -> QArray:
        out, grids = self.out_grid(), [x.grid for x in inputs]
        # In training a part may yet grow. A traced check serves all layers of this shape.
        if not self.is_output and (self.use_running_average or not is_traced(out, grids)):
            label = "a Concatenate layer" if is_traced(out, grids) else self.label
            check = functools.partial(_check_grids, label, out.format)
            scale = checked_on_host(check, out.scale, self.output.batches[...], *grids)
            out = Grid(scale, out.zero_point, out.format)
        parts = [run(steps.Requantize.build(self.target, x.grid, out), out, x) for x in inputs]
        return run(steps.Concatenate(self.axis), out, *parts)


def _check_grids(
    label: str, format: Format, scale: np.ndarray, batches: np.ndarray, *parts: Grid
) -> None:
    """Refuses to erase a part, unless it has only ever been zeros or the range was fixed."""
    if CALIBRATED < batches < 0:
        return
    finer = [x for x in parts if np.all((x.scale != SILENT_SCALE) & (2 * x.scale < scale))]
    spans = [np.max(x.scale) * (x.format.max - x.format.min) for x in finer]
    _require_room(label, format, spans, scale.item())


def _require_room(label: str, format: Format, spans: Iterable[float], scale: float) -> None:
    least = 0 if format == BIPOLAR else min(8, math.sqrt(format.levels) / 2)
    for span in spans:
        if 0 < span < least * scale:
            raise targets.UnsupportedError(
                f"{label} would erase a part whose values span {span:.3g}, since the joined grid "
                f"has steps of {scale:.3g}. Scale the parts alike, or keep this layer and those "
                f"that read it float with qjax.Rule(keep_float=True). For a model's output, "
                f"give a hand-written layer is_output=True."
            )
