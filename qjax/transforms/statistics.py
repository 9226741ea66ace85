"""What calibration keeps of a layer's values, in bounded memory, and leaving out outliers."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax import layers
from qjax.explicit import replicated
from qjax.layers.ranges import are_outliers, outlier_gap
from qjax.qarray import QArray, real_values

# A value's bin is the top half of its float32, so the bins fit any range, 0.8% wide at most, and
# never need to move as more data arrives.
_BINS = 1 << 16
# So many examples with the largest values are kept apart, in case they prove to be outliers.
_SUSPECTS = 32


class Examples(NamedTuple):
    """A row for each example, or for several that were merged.

    Attributes:
        number: Tells examples apart, and is the same in all layers; -1 for a merged row.
        error: What rounding the weights adds to each feature, summed over `count` examples.
    """

    number: np.ndarray
    low: np.ndarray
    high: np.ndarray
    error: np.ndarray
    count: np.ndarray  # type: ignore[assignment]

    @property
    def peak(self) -> np.ndarray:
        return np.maximum(-self.low, self.high)

    def rows(self, index: np.ndarray) -> "Examples":
        return Examples(*(each[index] for each in self))

    def then(self, other: "Examples") -> "Examples":
        return Examples(*map(np.concatenate, zip(self, other, strict=True)))

    def merged(self) -> "Examples":
        ends = self.low.min(keepdims=True), self.high.max(keepdims=True)
        sums = (each.sum(0, np.float64, keepdims=True) for each in (self.error, self.count))
        return Examples(np.array([-1]), *ends, *sums)

    def suspects(self) -> np.ndarray:
        """The numbers of the examples with the largest values."""
        return self.number[np.argsort(-self.peak, kind="stable")[:_SUSPECTS]]


class Seen(NamedTuple):
    """What a layer has made.

    Attributes:
        heard: How many of the examples were not all zeros.
        counts: The histogram.
        parts: The span of each input, if it is a concatenation.
    """

    examples: Examples
    heard: np.ndarray
    counts: np.ndarray
    parts: np.ndarray

    def in_batch(self, index: int) -> "Seen":
        numbers = np.arange(len(self.examples.low), dtype=np.int64) + (index << 32)
        return self._replace(examples=self.examples._replace(number=numbers))

    def join(self, other: "Seen") -> "Seen":
        heard = np.add(self.heard, other.heard, dtype=np.float64)
        counts = np.add(self.counts, other.counts, dtype=np.float64)
        parts = np.maximum(self.parts, other.parts)
        return Seen(self.examples.then(other.examples), heard, counts, parts)

    def compacted(self, kept: Sequence[int]) -> "Seen":
        """With one row for all examples but its own suspects and those numbered in `kept`."""
        rows = self.examples
        is_kept = np.isin(rows.number, [*kept, *rows.suspects()]) & (rows.number >= 0)
        if is_kept.all():
            return self
        return self._replace(examples=rows.rows(is_kept).then(rows.rows(~is_kept).merged()))

    def outliers(self) -> list[int]:
        """The numbers of the few examples that stand far above the rest."""
        rows, found = self.examples, list[int]()
        while len(found) <= self.heard / 16:
            top = rows.peak.max()
            is_high = rows.peak > top / outlier_gap(self.heard)
            high, rows = rows.number[is_high], rows.rows(~is_high)
            rest = rows.peak.max(initial=0)
            if -1 in high or not are_outliers(is_high.sum(dtype=np.float64), top, rest, self.heard):
                break
            found.extend(high)
        return found

    def without(self, numbers: Sequence[int]) -> Examples:
        """All other examples as one row."""
        is_left = ~np.isin(self.examples.number, numbers)
        return (self.examples.rows(is_left) if is_left.any() else self.examples).merged()

    def histogram(self, low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
        """The middles of the bins in a range that hold anything, and their counts."""
        (bins,) = np.nonzero(self.counts)
        middles = (bins.astype(np.uint32) << 16 | 1 << 15).view(np.float32)
        values = np.clip(middles, low, high)
        is_inside = np.isclose(values, middles, 2**-7, 1e-37)
        return values[is_inside], self.counts[bins[is_inside]]


def measure(
    with_histogram: bool,
    with_error: bool,
    layer: layers.Layer,
    inputs: tuple[jax.Array | QArray, ...],
    real: jax.Array,
    result: QArray,
) -> Seen:
    """One batch's statistics, from the arguments of a `layers.watching` callback."""
    rows = real.reshape(len(real), -1)
    counts, error, parts = jnp.zeros(()), jnp.zeros((len(rows), 1)), jnp.zeros(0)
    if with_histogram and layer.output:
        bins = lax.bitcast_convert_type(real, jnp.uint32) >> 16
        counts = jnp.bincount(bins.ravel().astype(jnp.int32), length=_BINS)
    if with_error and isinstance(layer, layers.Linear):
        error = replicated(layer).rounding_error(inputs[0])
        error = error.mean(range(1, error.ndim - 1))
    if isinstance(layer, layers.Concatenate):
        values = [real_values("x", x) for x in inputs]
        parts = jnp.stack([each.max(initial=0) - each.min(initial=0) for each in values])
    # A reduction need not pass on a NaN.
    low, high = rows.min(1), jnp.where(jnp.isnan(rows).any(), jnp.nan, rows.max(1))
    examples = Examples(jnp.arange(len(rows)), low, high, error, jnp.ones(len(rows)))  # type: ignore[arg-type]
    return Seen(examples, ((low != 0) | (high != 0)).sum(), counts, parts)  # type: ignore[arg-type]
