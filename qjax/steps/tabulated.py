"""Functions of one or two codes, known by their result for every input.

A runtime's arithmetic is written once, in NumPy, and evaluated on all codes. Where one multiply
for each input and a shift give the very same results, they replace the table.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qjax import kernels
from qjax.arrays import is_traced, on_host
from qjax.formats import Format, Int
from qjax.ops.requantize import saturate
from qjax.qarray import Grid
from qjax.steps import host
from qjax.steps.base import Elementwise, Step, static
from qjax.steps.rescale import as_operand, clip


class Lookup(Elementwise):
    """`table[x - lowest code]`, with one axis of the table for each input."""

    table: Any
    formats: tuple[Format, ...] = static()

    def apply(self, *codes: Any) -> jax.Array:
        index: Any = 0
        for each, format, size in zip(codes, self.formats, self.table.shape, strict=True):
            index = index * size + (each.astype(jnp.int32) - format.min)
        return kernels.take(self.table.reshape(-1), index)


class Affine(Elementwise):
    """`clip((Σ input * multiplier + addend >> shift) + offset)`, in int32."""

    multipliers: tuple[Any, ...]
    addend: Any
    shift: Any
    format: Int = static()
    bounds: tuple[Any, Any] | None = None
    offset: Any = None

    def apply(self, *codes: Any) -> jax.Array:
        total = self.addend
        for each, multiplier in zip(codes, self.multipliers, strict=True):
            total = each.astype(jnp.int32) * multiplier + total
        total = total >> self.shift if self.offset is None else (total >> self.shift) + self.offset
        return clip(saturate(total, self.format), self.bounds)


def tabulate(
    function: Callable[..., np.ndarray],
    grids: Sequence[Grid],
    slopes: Callable[..., Sequence[float]] | None = None,
    *,
    operands: Sequence[Any] = (),
) -> Step:
    """The step that gives `function(*operands, *codes, *grids)`; the last grid is the result's.

    If the function is close to a clipped plane, `slopes(*scales)` says how steep that is.
    """
    *formats, out = (grid.format for grid in grids)
    codes = np.ix_(*map(host.codes_of, formats))

    def fill(operands: Sequence[Any], *known: Grid) -> np.ndarray:
        with np.errstate(all="ignore"):  # Infinities saturate.
            results = function(*operands, *codes, *map(host.typed, known))
        return np.clip(results, out.min, out.max).astype(out.dtype)

    table = on_host(fill, operands, *grids)
    if slopes and isinstance(out, Int) and not is_traced(table):
        scales = (float(np.squeeze(grid.scale)) for grid in grids)
        if plane := _fit_plane(table, codes, slopes(*scales), out):
            return plane
    return Lookup(table, tuple(formats))


def _fit_plane(
    table: np.ndarray, codes: Sequence[np.ndarray], slopes: Sequence[float], format: Int
) -> Affine | None:
    """Searches the multipliers near `slopes` for an `Affine` that equals the whole table."""
    low, high = int(table.min()), int(table.max())
    inputs = np.stack([each.ravel() for each in np.broadcast_arrays(*codes)])
    results = table.ravel().astype(np.int64)
    if low == high:
        return None
    # Each entry but the lowest bounds the addend from below, and each but the highest from above.
    above, below = results > low, results < high
    plane = sum(slope * each for slope, each in zip(slopes, inputs, strict=True))
    gaps = results - plane
    least, most = gaps[above].max(), gaps[below].min() + 1
    shift = 31 - int(np.abs(plane + least).max() + 2).bit_length()
    if not 0 < shift < 31 or least > most + _NEAR:
        return None
    # Only the entries next to a rounding boundary can tell nearby planes apart.
    above, below = above & (gaps > least - _NEAR), below & (gaps + 1 < most + _NEAR)
    nudges = np.array(list(itertools.product(_NUDGES, repeat=len(slopes))))
    candidates = np.rint(np.multiply(slopes, 2**shift)).astype(np.int64) + nudges
    lowest = ((results[above] << shift) - candidates @ inputs[:, above]).max(1)
    highest = ((results[below] + 1 << shift) - candidates @ inputs[:, below]).min(1) - 1
    best = np.argmax(highest - lowest)
    totals = candidates[best] @ inputs + lowest[best]
    if not np.array_equal(np.clip(totals.astype(np.int32) >> shift, low, high), results):
        return None
    is_clipped = not np.array_equal(np.clip(totals >> shift, format.min, format.max), results)
    return Affine(
        tuple(as_operand(each) for each in candidates[best].astype(np.int32)),
        as_operand(lowest[best].astype(np.int32)),
        as_operand(shift),
        format,
        (np.array([low], format.dtype), np.array([high], format.dtype)) if is_clipped else None,
    )


_NEAR = 2.0**-9
_NUDGES = range(-4, 5)
