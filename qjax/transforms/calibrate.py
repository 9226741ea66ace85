"""`calibrate`: setting ranges and correcting biases from sample data."""

import functools
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from qjax import layers
from qjax.layers.ranges import outliers
from qjax.steps import host
from qjax.transforms.observing import arguments_of, layers_by_name, observe

Method = Literal["mse", "percentile", "minmax"]
Ends = tuple[float, float]

# A value's bin is the top half of its float32, so the bins fit any range, 0.8% wide at most, and
# never need to move as more data arrives.
_BINS = 1 << 16
_SHRINKS = np.exp2(np.arange(0, -10, -1 / 16))
# So many examples with the largest values are kept apart, in case they prove to be outliers.
_SUSPECTS = 32


class _Examples(NamedTuple):
    """Rows of extremes, of what rounding the weights adds, and of how many examples each sums."""

    low: np.ndarray
    high: np.ndarray
    error: np.ndarray
    count: np.ndarray

    @property
    def peak(self) -> np.ndarray:
        """The largest size in each row. The error shows an outlier that an activation clipped."""
        return np.max([-self.low, self.high, np.abs(self.error).max(1) / self.count], 0)

    def rows(self, index: np.ndarray) -> "_Examples":
        return _Examples(*(each[index] for each in self))

    def merged(self) -> "_Examples":
        """All rows as one."""
        sums = (each.sum(0, np.float64, keepdims=True) for each in self[2:])
        return _Examples(self.low.min(keepdims=True), self.high.max(keepdims=True), *sums)


class _Seen(NamedTuple):
    """What a layer has made. `heard` counts the examples that are not all zeros.

    `parts` holds the span of each input of a concatenation.
    """

    examples: _Examples
    heard: np.ndarray
    counts: np.ndarray
    parts: np.ndarray

    def join(self, other: "_Seen") -> "_Seen":
        rows = _stacked(self.examples, other.examples)
        order = np.argsort(-rows.peak, kind="stable")
        if len(order) > _SUSPECTS:
            rows = _stacked(rows.rows(order[:_SUSPECTS]), rows.rows(order[_SUSPECTS:]).merged())
        totals = (
            np.add(a, b, dtype=np.float64) for a, b in zip(self[1:3], other[1:3], strict=True)
        )
        return _Seen(rows, *totals, np.maximum(self.parts, other.parts))

    def ordinary(self) -> _Examples:
        """The examples without their outliers."""
        rows = self.examples
        while (is_outlier := outliers(rows.peak, self.heard)).any():
            if rows.count[~is_outlier].sum() < self.heard * 15 / 16 - 1:
                break
            rows = rows.rows(~is_outlier)
        return rows


def _stacked(first: _Examples, second: _Examples) -> _Examples:
    return _Examples(*map(np.concatenate, zip(first, second, strict=True)))


def calibrate(
    model: nnx.Module,
    batches: Iterable[Any],
    *,
    method: Method = "mse",
    percentile: float = 99.99,
    bias_correction: bool = True,
    progress: bool = True,
) -> None:
    """Sets the range of every layer from what it makes of `batches` in float arithmetic.

    It reads the data once and keeps only a histogram for each layer. A range that you gave,
    weights and batch-norm statistics stay as they are, and nothing changes if there is an error.
    The model is left in evaluation mode.

    Args:
        model: From `quantize_model`, or any module made of `qjax.layers`.
        batches: Inputs without labels: each an array, or a tuple of the model's arguments.
        method: `"mse"` gives the least squared error and `"percentile"` clips the rarest
            values, both without the examples that lie far from all others. `"minmax"` spans
            every value.
        percentile: For that method, the share of values that lie inside each end of the range.
        bias_correction: Cancels the mean error of rounding each kernel. A layer that has trained
            is left alone, since it has learned to cancel it.
        progress: Whether a terminal or notebook shows a bar.

    Example:
        >>> layer = qjax.layers.Quantize(target="litert")
        >>> qjax.calibrate(layer, [np.float32([[0, 51]]), np.float32([[255, 9]])], method="minmax")
        >>> layer.output.grid().scale.item()
        1.0
    """
    from rich.console import Console
    from rich.progress import track

    if method not in ("mse", "percentile", "minmax"):
        raise ValueError(f'method must be "mse", "percentile" or "minmax", got {method!r}')
    if not 50 < percentile <= 100:
        raise ValueError(f"percentile must be above 50 and at most 100, got {percentile!r}")
    named = layers_by_name(model)
    measure = functools.partial(_measure, method != "minmax", bias_correction)
    run, console = observe(model, measure, quantized=False), Console(stderr=True)
    is_shown = progress and (console.is_terminal or console.is_jupyter)
    totals: dict[str, _Seen] = {}
    for index, batch in enumerate(
        track(batches, "Calibrating", console=console, disable=not is_shown)
    ):
        arguments = arguments_of(batch)
        arrays = jax.tree.leaves(arguments)
        if not all(each.size for each in arrays) or not any(each.any() for each in arrays):
            continue
        for name, seen in run(*arguments):
            if not np.isfinite(seen.examples.peak).all():
                raise ValueError(f"batch {index} gives NaN or infinity in layer {name!r}")
            totals[name] = totals[name].join(seen) if name in totals else seen
    if not totals:
        raise ValueError(
            "batches is empty or holds only zeros, so the ranges were never set; a generator can "
            "be read only once"
        )

    kept = {
        name: (seen.examples if method == "minmax" else seen.ordinary()).merged()
        for name, seen in totals.items()
    }
    ranges = {
        name: _range(method, percentile, output, kept[name], seen.counts)
        for name, seen in totals.items()
        if (output := named[name].output) and not output.is_given
    }
    ranges = _without_silence(ranges)
    for name, ends in ranges.items():
        if isinstance(layer := named[name], layers.Concatenate):
            layer.require_room(name, totals[name].parts, layer.output.grid_for(*ends).scale)
    for name, rows in kept.items():
        if name in ranges:
            named[name].output.set_range(*ranges[name], is_estimate=True)
        if isinstance(layer := named[name], layers.Linear):
            layer.correct(-rows.error[0] / rows.count)
    model.eval()


def _measure(
    with_histogram: bool,
    with_error: bool,
    layer: layers.Layer,
    inputs: Any,
    real: jax.Array,
    _: Any,
) -> _Seen:
    rows = real.reshape(len(real), -1)
    counts, error, parts = jnp.zeros(()), jnp.zeros((len(rows), 1)), jnp.zeros(0)
    if with_histogram and layer.output:
        bins = lax.bitcast_convert_type(real, jnp.uint32) >> 16
        counts = jnp.bincount(bins.ravel().astype(jnp.int32), length=_BINS)
    if with_error and isinstance(layer, layers.Linear):
        error = layer.rounding_error(inputs[0])
        error = error.mean(range(1, error.ndim - 1))
    if isinstance(layer, layers.Concatenate):
        values = [x.dequantize() for x in inputs]
        parts = jnp.stack([each.max(initial=0) - each.min(initial=0) for each in values])
    # A reduction need not pass on a NaN.
    low, high = rows.min(1), jnp.where(jnp.isnan(rows).any(), jnp.nan, rows.max(1))
    examples = _Examples(low, high, error, jnp.ones(len(rows)))
    return _Seen(examples, ((low != 0) | (high != 0)).sum(), counts, parts)


def _range(
    method: Method,
    percentile: float,
    quantizer: layers.Quantizer,
    examples: _Examples,
    counts: np.ndarray,
) -> Ends:
    low, high = examples.low.item(), examples.high.item()
    if method == "minmax" or (method == "percentile" and percentile == 100):
        return low, high
    (bins,) = np.nonzero(counts)
    middles = (bins.astype(np.uint32) << 16 | 1 << 15).view(np.float32)
    values = np.clip(middles, low, high)
    # What lies more than a bin outside came from an outlier.
    counts = np.where(np.isclose(values, middles, 2**-7, 1e-37), counts[bins], 0)
    if method == "mse":
        return _least_error(quantizer, (low, high), values, counts)
    ends = [100 - percentile, percentile]
    return tuple(np.percentile(values, ends, weights=counts, method="inverted_cdf"))


def _without_silence(ranges: dict[str, Ends]) -> dict[str, Ends]:
    """A layer that made only zeros takes the size of the next, such as the sum that it joins.

    That leaves it room to learn, and keeps the ratios of scales within what runtimes take.
    """
    sizes = [max(-low, high) for low, high in ranges.values()]
    filled, size = {}, next((each for each in reversed(sizes) if each), 1.0)
    for (name, ends), own in reversed([*zip(ranges.items(), sizes, strict=True)]):
        size = own or size
        filled[name] = ends if own else (-size, size)
    return filled


def _least_error(
    quantizer: layers.Quantizer, ends: Ends, values: np.ndarray, counts: np.ndarray
) -> Ends:
    """Draws in both ends together, then each alone."""
    extremes = best = np.array([[min(ends[0], 0)], [max(ends[1], 0)]])
    for moving in ([True, True], [True, False], [False, True]):
        candidates = np.where(np.array(moving)[:, None], extremes * _SHRINKS, best)
        grids = host.typed(quantizer.grid_for(*candidates[..., None]))
        errors = np.float64(host.values(host.quantize("half_even", values, grids), grids)) - values
        best = candidates[:, [np.argmin(errors**2 @ counts)]]
    return best[0].item(), best[1].item()
