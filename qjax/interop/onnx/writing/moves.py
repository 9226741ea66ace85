"""Steps that move or select elements, which both kinds of file write alike."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qjax import steps
from qjax.interop.onnx.writing.builder import Builder, Held, window_attributes, writes
from qjax.network import Tensor
from qjax.targets import UnsupportedError


@writes(steps.Constant)
def _constant(b: Builder, step: steps.Constant, out: Tensor) -> Held:
    return Held(b.constant(np.asarray(step.value, b.dtype(out))), tuple(range(len(out.shape))))


@writes(steps.Reshape)
def _reshape(b: Builder, step: steps.Reshape, out: Tensor, x: Tensor) -> Held:
    if x.shape == out.shape:
        return b.get(x)
    held = b.get(x)
    long = [axis for axis in held.axes if x.shape[axis] > 1]
    name = held.name if long == sorted(long) else b.plain(x).name
    shape = [-1, *out.shape[1:]]
    return Held(b.op("Reshape", name, shape), tuple(range(len(out.shape))))


@writes(steps.Transpose)
def _transpose(b: Builder, step: steps.Transpose, out: Tensor, x: Tensor) -> Held:
    name, axes = b.get(x)
    return Held(name, tuple(map(step.axes.index, axes)))


@writes(steps.Pad)
def _pad(b: Builder, step: steps.Pad, out: Tensor, x: Tensor) -> Held:
    if step.mode not in ("constant", "reflect", "edge"):
        raise UnsupportedError(f"ONNX has no padding mode {step.mode!r}")
    name, axes = b.get(x)
    widths = [((0, 0), *step.widths)[axis] for axis in axes]
    return Held(pad(b, name, widths, np.asarray(step.value, b.dtype(x)), step.mode), axes)


@writes(steps.Slice)
def _slice(b: Builder, step: steps.Slice, out: Tensor, x: Tensor) -> Held:
    name, axes = b.get(x)
    for axis, limits in enumerate(step.slices, start=1):
        kept = range(size := x.shape[axis])[slice(*limits)]
        if kept != range(size):
            stop = kept.stop if kept.stop >= 0 else -size - 1
            name = b.op("Slice", name, [kept.start], [stop], [axes.index(axis)], [kept.step])
    return Held(name, axes)


@writes(steps.Concatenate)
def _concatenate(b: Builder, step: steps.Concatenate, out: Tensor, *inputs: Tensor) -> Held:
    if any(b.is_constant(each) for each in inputs):
        raise UnsupportedError("it joins a constant, which would not grow with the batch")
    names, axes = b.together(*inputs)
    return Held(b.op("Concat", *names, axis=axes.index(step.axis % len(axes))), axes)


@writes(steps.Resize)
def _resize(b: Builder, step: steps.Resize, out: Tensor, x: Tensor) -> Held:
    name, axes = b.first(x)
    times = [new // old for old, new in zip(x.shape, out.shape, strict=True)]
    is_repeat = times[-1] == 1 and all(
        np.array_equal(source, np.repeat(range(x.shape[axis]), times[axis]))
        for axis, source in enumerate(step.sources, start=1)
    )
    if is_repeat:
        scales = np.array([times[axis] for axis in axes], np.float32)
        rules = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return Held(b.op("Resize", name, scales[:0], scales, mode="nearest", **rules), axes)
    for axis, source in enumerate(step.sources, start=1):
        name = b.op("Gather", name, source, axis=axes.index(axis))
    return Held(name, axes)


@writes(steps.DepthToSpace)
def _depth_to_space(b: Builder, step: steps.DepthToSpace, out: Tensor, x: Tensor) -> Held:
    name, axes = b.first(x)
    return Held(b.op("DepthToSpace", name, blocksize=step.block, mode=step.mode), axes)


@writes(steps.MaxPool)
def _max_pool(b: Builder, step: steps.MaxPool, out: Tensor, x: Tensor) -> Held:
    name, axes = b.first(x)
    return Held(b.op("MaxPool", name, **window_attributes(step.window(x.shape[1:-1]))), axes)


@writes(steps.ArgMax)
def _argmax(b: Builder, step: steps.ArgMax, out: Tensor, x: Tensor) -> Held:
    name, axes = b.get(x) if step.keepdims else b.plain(x)
    name = b.op("ArgMax", name, axis=axes.index(step.axis % len(axes)), keepdims=int(step.keepdims))
    return Held(_as_labels(b, name, out), axes[: len(out.shape)])


@writes(steps.TopK)
def _top_k(b: Builder, step: steps.TopK, out: Tensor, x: Tensor) -> Held:
    name, axes = b.plain(x)
    name = name if b.dtype(x) == np.float32 else b.cast(name, np.int32)
    labels = b.op("TopK", name, [step.k], axis=-1, largest=1, sorted=1)
    b.nodes[-1].output.insert(0, b.fresh("values"))
    return Held(_as_labels(b, labels, out), axes)


def _as_labels(b: Builder, name: str, out: Tensor) -> str:
    """Labels leave the file as ONNX makes them, in int64."""
    if out.name not in b.finals:
        return b.cast(name, b.dtype(out))
    b.labels.add(out.name)
    return name


def pad(
    b: Builder, name: str, widths: Sequence[Sequence[int]], value: Any, mode: str = "constant"
) -> str:
    return b.op("Pad", name, np.transpose(widths).ravel(), value.reshape(()), mode=mode)


def look_up(b: Builder, name: str, entries: np.ndarray, lowest: int) -> str:
    """`entries[codes - lowest]`. Negative codes index the table from its end."""
    return b.op("Gather", np.roll(entries, lowest), b.cast(name, np.int32))
