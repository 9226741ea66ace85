"""Transposed convolution by polyphase decomposition: a plain one for each phase of the stride."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qjax.arrays import Array
from qjax.kernels.memo import derived
from qjax.window import Window


def conv_by_phases(
    convolve: Callable[[Array, Window], Any], spatial: Sequence[int], kernel: Array, window: Window
) -> Any:
    """Convolves an input that has `window.strides - 1` zeros between its elements.

    The zeros are never made or multiplied. `convolve(part, window)` convolves the input itself,
    whose spatial shape is `spatial`, with part of the kernel. `window.padding` pads the input
    after it is dilated.
    """
    if not (rank := len(spatial)):
        return convolve(kernel, window)
    sizes = [
        (size - 1) * stride + 1 + low + high - extent + 1
        for size, stride, (low, high), extent in zip(
            spatial, window.strides, window.padding, window.extent, strict=True
        )
    ]
    counts = [-(-size // stride) for size, stride in zip(sizes, window.strides, strict=True)]
    phases = []
    for phase in itertools.product(*map(range, window.strides)):
        chosen, padding, dilation = [], [], []
        for axis in range(rank):
            stride = window.strides[axis]
            reach = [
                phase[axis] + tap * window.dilation[axis] - window.padding[axis][0]
                for tap in range(window.shape[axis])
            ]
            # Only these taps land on real inputs. The others land on the inserted zeros.
            taps = [tap for tap, position in enumerate(reach) if position % stride == 0]
            chosen.append(tuple(taps))
            reads = [reach[tap] // stride for tap in taps] or [0]
            padding.append((-reads[0], counts[axis] + reads[-1] - spatial[axis]))
            dilation.append(reads[1] - reads[0] if len(reads) > 1 else 1)
        part = derived(kernel, tuple(chosen), functools.partial(_take_taps, kernel, chosen))
        phase_window = Window(part.shape[:rank], (1,) * rank, tuple(padding), tuple(dilation))
        phases.append(convolve(part, phase_window))
    return jax.tree.map(lambda *arrays: _interleave(list(arrays), window, sizes), *phases)


def _take_taps(kernel: Array, chosen: Sequence[Sequence[int]]) -> Array:
    for axis, taps in enumerate(chosen):
        # A phase that no tap reaches still needs its bias and epilogue.
        kernel = kernel.take(np.array(taps or [0]), axis) * int(bool(taps))
    return kernel


def _interleave(phases: list[jax.Array], window: Window, sizes: Sequence[int]) -> jax.Array:
    if len(phases) == 1:
        return phases[0]
    batch, *counts, features = phases[0].shape
    for axis in reversed(range(len(sizes))):
        stride = window.strides[axis]
        phases = [
            jnp.stack(phases[n : n + stride], axis + 2) for n in range(0, len(phases), stride)
        ]
    whole = [count * stride for count, stride in zip(counts, window.strides, strict=True)]
    return phases[0].reshape(batch, *whole, features)[(slice(None), *map(slice, sizes))]
