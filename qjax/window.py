"""The geometry of a sliding window, shared by convolution and pooling."""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

Sizes = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]


class WindowError(ValueError):
    """The sizes, strides or padding of a window are impossible."""


@dataclasses.dataclass(frozen=True)
class Window:
    """A window's size, strides, `(low, high)` padding and dilation in each spatial dimension."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]

    @classmethod
    def over(
        cls,
        spatial: Sequence[int],
        shape: Sizes,
        strides: Sizes = 1,
        padding: Padding = "VALID",
        dilation: Sizes = 1,
    ) -> "Window":
        """Checks a user's arguments and resolves them for an input of size `spatial`."""
        rank = len(spatial)
        window = cls(
            per_dimension("window_shape", shape, rank),
            per_dimension("strides", strides, rank),
            ((0, 0),) * rank,
            per_dimension("kernel_dilation", dilation, rank),
        )
        if padding in ("SAME", "VALID"):
            padding = _named_padding(tuple(spatial), window.extent, window.strides, padding)
        window = dataclasses.replace(window, padding=padding_pairs(padding, rank))
        if any(size < 1 for size in window.output_shape(spatial)):
            raise WindowError(
                f"the window spans {window.extent}, which does not fit x's spatial shape "
                f"{tuple(spatial)} with padding {window.padding}"
            )
        return window

    @classmethod
    def transposed(
        cls, spatial: Sequence[int], shape: Sizes, strides: Sizes, padding: Padding, dilation: Sizes
    ) -> "Window":
        """Like `over`, for `lax.conv_transpose`: `strides` dilate the input before it is padded."""
        steps = per_dimension("strides", strides, len(spatial))
        if padding in ("SAME", "VALID"):
            pairs = []
            extents = cls.over(spatial, shape, 1, "SAME", dilation).extent
            for extent, step in zip(extents, steps, strict=True):
                total = extent + step - 2 + (0 if padding == "SAME" else max(extent - step, 0))
                low = extent - 1 if padding == "VALID" or step >= extent else -(-total // 2)
                pairs.append((low, total - low))
            padding = pairs
        spread = [(size - 1) * step + 1 for size, step in zip(spatial, steps, strict=True)]
        return dataclasses.replace(cls.over(spread, shape, 1, padding, dilation), strides=steps)

    @property
    def taps(self) -> int:
        """The number of positions in the window."""
        return math.prod(self.shape)

    @property
    def extent(self) -> tuple[int, ...]:
        """The input positions that one window spans."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.shape, self.dilation, strict=True))

    @property
    def is_padded(self) -> bool:
        return any(low or high for low, high in self.padding)

    def output_shape(self, spatial: Sequence[int]) -> tuple[int, ...]:
        return tuple(
            (size + low + high - extent) // stride + 1
            for size, (low, high), extent, stride in zip(
                spatial, self.padding, self.extent, self.strides, strict=True
            )
        )


_named_padding = functools.lru_cache(lax.padtype_to_pads)


def hashable(sizes: Any) -> Any:
    """Sizes or padding with tuples in place of lists, to serve as static metadata."""
    return tuple(map(hashable, sizes)) if isinstance(sizes, list | tuple) else sizes


def per_dimension(name: str, sizes: Any, rank: int) -> tuple[int, ...]:
    """One positive int for each spatial dimension."""
    values = tuple(sizes) if hasattr(sizes, "__len__") else (sizes,) * rank
    if len(values) != rank or not all(isinstance(v, int | np.integer) and v > 0 for v in values):
        raise WindowError(f"{name} must be a positive int or {rank} of them, got {sizes!r}")
    return tuple(map(int, values))


def padding_pairs(padding: Any, rank: int) -> tuple[tuple[int, int], ...]:
    """One `(low, high)` pair for each spatial dimension; an int pads both sides, as in Flax."""
    problem = WindowError(
        f'padding must be "SAME", "VALID" or {rank} (low, high) pairs of non-negative ints, '
        f"got {padding!r}"
    )
    try:
        entries = [padding] * rank if isinstance(padding, int) else padding
        sides = [(entry, entry) if isinstance(entry, int) else entry for entry in entries]
        pairs = tuple((operator.index(low), operator.index(high)) for low, high in sides)
    except (TypeError, ValueError):
        raise problem from None
    if len(pairs) != rank or any(min(pair) < 0 for pair in pairs):
        raise problem
    return pairs
