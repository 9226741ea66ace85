"""Chooses scales at which old and new versions of tflite-micro give the same codes.

Until at least August 2026, it divides the scales of ReLU and leaky ReLU in float32. Later versions
divide in float64, as `qjax.steps` does. Devices run both.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from qjax import targets
from qjax.arrays import on_host
from qjax.ops.fixed_point import split
from qjax.qarray import Grid
from qjax.steps import host

# About one float32 in 128 gives both versions the same 31-bit multiplier.
_CANDIDATES = 2**14


def rectifier(
    target: str, function: object, x: Grid, out: Grid, alpha: float = 0.0
) -> tuple[Grid, ArrayLike]:
    """The output grid and the slope to build a `Table` of `function` with.

    They change only if the versions would disagree, and then by a few parts in 100,000.
    """
    if targets.get(target).elementwise != "micro" or function not in ("relu", "leaky_relu"):
        return out, alpha
    scale, slope = on_host(_settled, x, out, np.float32(alpha if function == "leaky_relu" else 0))
    return dataclasses.replace(out, scale=scale), slope


def _settled(x: Grid, out: Grid, slope: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    x, out, scale = host.typed(x), host.typed(out), np.asarray(out.scale, np.float32)
    offsets = host.codes_of(x.format) - x.zero_point
    ratios = _ratios(x.scale, np.where(offsets < 0, slope, np.float32(1)), out.scale)
    old, new = (
        np.clip(host.scale_twice(offsets, each) + out.zero_point, out.format.min, out.format.max)
        for each in ratios
    )
    if np.array_equal(old, new):
        return scale, slope
    scale = _first(scale, lambda scales: _ratios(x.scale, np.float32(1), scales))
    return scale, _first(slope, lambda slopes: _ratios(x.scale, slopes, scale))


def _ratios(x: Any, slope: Any, out: Any) -> tuple[np.ndarray, np.ndarray]:
    return x * slope / out, np.float64(x) * slope / out


def _first(
    start: np.ndarray, ratios: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
) -> np.ndarray:
    """The first float32 from `start` on whose two `ratios` have the same multiplier."""
    candidates = (host.bits_of(start) + np.arange(_CANDIDATES, dtype=np.int32)).view(np.float32)
    old, new = map(split, ratios(candidates))
    return candidates[np.equal(old, new).all(0).argmax()].reshape(np.shape(start))
