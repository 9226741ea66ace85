"""Each runtime's softmax."""

import functools
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax import kernels, targets
from qjax.arrays import is_traced, on_host
from qjax.formats import Format, Int
from qjax.ops.functions import on_numpy
from qjax.ops.requantize import saturate
from qjax.ops.softmax import distances, softmax_codes, softmax_constants, softmax_grid
from qjax.qarray import Grid
from qjax.steps import activations, host
from qjax.steps.base import Step, static
from qjax.steps.rescale import as_operand, rounded_quotient
from qjax.targets import Target


class Softmax(Step):
    """`softmax(beta * x)` over the last axis.

    Example:
        >>> x, out = qjax.Grid(0.5, 0, qjax.Int(8)), qjax.steps.Softmax.grid(qjax.Int(8))
        >>> qjax.steps.Softmax.build("litert", x, out, 2)(np.int8([[7, 7], [0, 2]])).tolist()
        [[0, 0], [-59, 59]]
    """

    constants: Any
    rule: str = static()
    format: Int = static()
    beta: float = static(default=1.0)

    @classmethod
    def build(
        cls, target: str | Target, x: Grid, out: Grid, classes: int, *, beta: float = 1.0
    ) -> "Softmax":
        """From codes on `x` to codes on `out`, which for TFLite must be `Softmax.grid(format)`."""
        target = targets.get(target)
        target.require(x.format, out.format)
        format = cast(Int, out.format)  # Only "finn" stores others, and it has no softmax.
        rule = "fixed_point" if x.format.bits > 8 else str(target.softmax)
        if (
            not target.softmax
            or x.format.dtype != out.format.dtype
            or (rule == "mlas" and beta != 1)
        ):
            raise target.refusal(f"a softmax from {x.format} to {out.format} with beta {beta}")
        if rule != "mlas" and not is_traced(out):
            activations.require_grid(target, "softmax", out, cls.grid(out.format))
        if rule == "mlas" and not is_traced(out) and out.scale < 2**-16:
            raise target.refusal(f"a softmax with output scale {out.scale}")
        if rule == "fixed_point":
            precision = np.float32 if target.elementwise == "micro" else np.float64
            constants = softmax_constants(x.scale, beta, x.format.dtype, precision)
            return cls(constants, rule, format, beta)
        fill = functools.partial(_exponentials, rule, classes, beta)
        return cls((*on_host(fill, x, out), as_operand(out.zero_point)), rule, format, beta)

    @staticmethod
    def grid(format: Format) -> Grid:
        """The grid that TFLite gives probabilities."""
        return softmax_grid(format.dtype)

    def __call__(self, x: Any) -> jax.Array:
        if self.rule == "fixed_point":
            return saturate(softmax_codes(x, self.constants), self.format)
        *bits, zero_point = self.constants
        table, scale = (each.view(np.float32) for each in bits)
        terms = kernels.pointwise(lambda x: kernels.take(table, distances(x)), x)
        total = _sum_in_order(terms)[..., None]
        if self.rule == "litert":
            total = kernels.pointwise(lambda total: 1 / (total * scale), total)

        def share(terms: jax.Array, total: jax.Array) -> jax.Array:
            if self.rule == "litert":
                return saturate(jnp.int32(lax.round(terms * total)) + zero_point, self.format)
            return saturate(rounded_quotient(terms, total, scale) + zero_point, self.format)

        return kernels.pointwise(share, terms, total)


def _exponentials(rule: str, classes: int, beta: float, x: Grid, out: Grid) -> tuple[Any, Any]:
    """The bits of the term for each distance below the maximum, and of the last factor."""
    x, out, steps = host.typed(x), host.typed(out), np.arange(256, dtype=np.float32)
    if rule == "litert":
        table = on_numpy("exp", np.float32)(-x.scale * np.float32(beta) * steps)
        return host.bits_of(table), host.bits_of(out.scale)
    # ONNX Runtime lifts the terms to just below where their sum would overflow.
    room = on_numpy("log", np.float32)(np.finfo(np.float32).max / np.full(1, classes, np.float32))
    table = np.exp(((np.float64(room) - 5) / x.scale - steps) * x.scale)
    return host.bits_of(table), host.bits_of(np.floor(1 / out.scale))


def _sum_in_order(terms: jax.Array) -> jax.Array:
    """Adds along the last axis from first to last, as a C loop rounds."""
    columns = jnp.moveaxis(terms, -1, 0)
    start = jnp.zeros_like(columns[0])
    return lax.scan(lambda total, each: (total + each, None), start, columns, unroll=16)[0]
