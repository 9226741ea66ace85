"""Watching what each layer of a model takes and makes."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from qjax.formats import Int
from qjax.layers.training import Unrounded
from qjax.qarray import Grid, QArray


@dataclasses.dataclass(frozen=True, eq=False)
class _Watch:
    callback: Callable[..., None]
    quantized: bool


current = jax.make_user_context(None)


def watching(
    callback: Callable[[Any, tuple[Any, ...], jax.Array, QArray], None], *, quantized: bool = True
) -> contextlib.AbstractContextManager[None]:
    """A context in which each layer calls `callback(layer, inputs, real, result)`.

    `real` is the layer's float function of its inputs, with float weights and running statistics,
    after its activation. With `quantized=False` the model is its float self: it needs no ranges,
    changes no state, and `result` dequantizes to `real`, with codes on a 24-bit grid.

    Example:
        >>> layer, peaks = qjax.layers.Quantize(target="litert", activation="relu6"), []
        >>> with qjax.layers.watching(lambda *seen: peaks.append(seen[2].max()), quantized=False):
        ...     _ = layer(jnp.array([[-1.0, 7.0]]))
        >>> peaks[0].item()
        6.0
    """
    return current(_Watch(callback, quantized))


def on_fine_grid(real: jax.Array) -> QArray:
    """Floats as a `QArray`, so that the code between layers works on them unchanged."""
    fine = Int(24, narrow=True)
    scale = lax.stop_gradient(jnp.maximum(jnp.abs(real).max() / fine.max, 1e-30))
    codes = jnp.round(real / scale).astype(jnp.int32)
    return Unrounded(codes, Grid(scale, 0, fine), real)
