"""Functions of one tensor of codes."""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np

from qjax import ops, targets
from qjax.arrays import is_traced
from qjax.formats import Format, Int
from qjax.ops.functions import fill_on_host
from qjax.ops.requantize import saturate
from qjax.qarray import Grid
from qjax.steps import activations, host
from qjax.steps.activations import CLIPS
from qjax.steps.base import Elementwise, Ruled, static
from qjax.steps.tabulated import Lookup, tabulate
from qjax.targets import Target


class Table(Ruled):
    """A function of each code.

    Attributes:
        function: Its name, or `None` for a user's function or a raw table.
        alpha: The slope of `"leaky_relu"` below zero, if it is known.

    Example:
        >>> grid = qjax.Grid(0.5, 0, qjax.Int(8))
        >>> qjax.steps.Table.build("litert", "relu6", grid, grid)(np.int8([-3, 5, 99])).tolist()
        [0, 5, 12]
    """

    function: str | None = static(default=None)
    alpha: float = static(default=0.0)

    @classmethod
    def build(
        cls,
        target: str | Target,
        function: str | Callable[[float], float],
        x: Grid,
        out: Grid,
        *,
        alpha: Any = 0.01,
    ) -> "Table":
        """Maps codes on `x` to codes on `out`, which must be `Table.grid(...)` if there is one.

        `function` is a key of `CLIPS`, `"identity"`, `"leaky_relu"`, `"hard_swish"`, `"elu"`, a
        name that `ops.make_lut` knows, or a Python function of one float.
        """
        target, name = targets.get(target), function if isinstance(function, str) else None
        if name != "identity":
            target.require(x.format, out.format)
        if x.format.bits > 16 or np.size(x.scale) > 1 or np.size(out.scale) > 1:
            raise target.refusal("a table of more than 16 bits or with a scale for each channel")
        if not is_traced(x, out, alpha):
            activations.check(target, name, alpha, host.typed(x), host.typed(out))
        if activations.interpolates(target, function, x.format, out.format):
            if target.elementwise == "micro":
                raise target.refusal(f"a 16-bit table of {name or 'a function of your own'}")
            stored = (Grid(grid.scale, grid.zero_point, Int(16)) for grid in (x, out))
            table = ops.make_lut(function, *stored, rule=target.table)
            return cls(_Interpolate(table, cast(Int, out.format)), name)
        if callable(function):

            def fill(function: Any, *grids: Grid) -> Any:
                codes = functools.partial(activations.codes, target, function, 0.0)
                return cast(Lookup, tabulate(codes, grids)).table

            return cls.of_entries(fill_on_host(fill, function, x, out), x.format)
        codes = functools.partial(activations.codes, target, function)
        slopes = (lambda x, y: (x / y,)) if name == "identity" or name in CLIPS else None
        rule = tabulate(codes, (x, out), slopes, operands=[alpha])
        is_known = name == "leaky_relu" and not is_traced(alpha)
        return cls(rule, name, float(alpha) if is_known else 0.0)

    @staticmethod
    def grid(target: str | Target, function: Any, x: Grid) -> Grid | None:
        """The output grid that the target's kernel for `function` assumes, if it assumes one."""
        target = targets.get(target)
        if target.elementwise == "micro" and function == "relu6":
            return x
        if target.file == "tflite" and function in ("sigmoid", "tanh"):
            return activations.unit_grid(x.format, signed=function == "tanh")
        return None

    @classmethod
    def of_entries(cls, entries: Any, format: Format) -> "Table":
        """From the result for each integer from `format.min` to `format.max`, in that order."""
        return cls(Lookup(entries, (format,)))

    def entries(self, format: Format) -> np.ndarray:
        """The inverse of `of_entries`, given the input's format."""
        return np.asarray(self(host.codes_of(format).astype(format.dtype)))


class _Interpolate(Elementwise):
    table: Any
    format: Int = static()

    def apply(self, x: Any) -> jax.Array:
        return saturate(ops.lookup(x, self.table), self.format)
