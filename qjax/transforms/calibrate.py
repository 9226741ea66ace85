"""`calibrate`: setting ranges and correcting biases from sample data."""

import functools
from collections.abc import Iterable
from typing import Any, Literal

import jax
import numpy as np
from flax import nnx

from qjax import layers
from qjax.promotion import standard_promotion
from qjax.steps import host
from qjax.transforms.observing import arguments_of, layers_by_name, observe
from qjax.transforms.statistics import Examples, Seen, measure

Method = Literal["mse", "percentile", "minmax"]
Ends = tuple[float, float]

_SHRINKS = np.exp2(np.arange(0, -10, -1 / 16))


@standard_promotion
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
    take = functools.partial(measure, method != "minmax", bias_correction)
    run, console = observe(model, take, quantized=False), Console(stderr=True)
    # An outlier where floats enter is one in all later layers, even if an activation clips it.
    entries = [name for name, layer in named.items() if isinstance(layer, layers.Quantize)]
    is_shown = progress and (console.is_terminal or console.is_jupyter)
    totals: dict[str, Seen] = {}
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
            seen = seen.in_batch(index)
            totals[name] = totals[name].join(seen) if name in totals else seen
        suspects = [n for name in totals.keys() & entries for n in totals[name].examples.suspects()]
        totals = {name: seen.compacted(suspects) for name, seen in totals.items()}
    if not totals:
        raise ValueError(
            "batches is empty or holds only zeros, so the ranges were never set; a generator can "
            "be read only once"
        )

    found = {name: [] if method == "minmax" else seen.outliers() for name, seen in totals.items()}
    common = [number for name in totals.keys() & entries for number in found[name]]
    kept = {name: seen.without([*common, *found[name]]) for name, seen in totals.items()}
    ranges = {
        name: _range(method, percentile, output, kept[name], seen)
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


def _range(
    method: Method,
    percentile: float,
    quantizer: layers.Quantizer,
    examples: Examples,
    seen: Seen,
) -> Ends:
    low, high = examples.low.item(), examples.high.item()
    if method == "minmax" or (method == "percentile" and percentile == 100):
        return low, high
    values, counts = seen.histogram(low, high)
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
