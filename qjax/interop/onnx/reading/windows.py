"""Reads the attributes that place a sliding window."""

import dataclasses
from collections.abc import Sequence

from qjax import steps
from qjax.interop.errors import checked_shape, checked_window, require
from qjax.interop.onnx.parse import Operator
from qjax.interop.onnx.reading.graph import Graph
from qjax.interop.onnx.reading.values import Value
from qjax.targets import UnsupportedError
from qjax.window import Window


def windowed(g: Graph, op: Operator, x: Value, shape: Sequence[int]) -> tuple[Value, Window]:
    """The window of a convolution or pool, and the arranged input from where the window starts."""
    spatial = x.source.shape[1:-1]
    window = _window_of(op, spatial, shape)
    padded = [size + sum(pair) for size, pair in zip(spatial, window.padding, strict=True)]
    checked_shape("padded input", padded)
    starts = [max(-low, 0) for low, _ in window.padding]
    if not any(starts):
        return x, window
    step = steps.Slice(tuple((start, None, 1) for start in [*starts, 0]))
    padding = tuple((max(low, 0), high) for low, high in window.padding)
    return g.moved(step, x, keeps_channels=True), dataclasses.replace(window, padding=padding)


def _window_of(op: Operator, spatial: Sequence[int], shape: Sequence[int]) -> Window:
    """`ceil_mode` becomes more padding, and "SAME" can give negative padding."""
    strides, dilation = op.get("strides", []) or 1, op.get("dilations", []) or 1
    mode = op.get("auto_pad", "NOTSET")
    if mode.startswith("SAME"):
        window, pairs = checked_window(spatial, shape, strides, "SAME", dilation), []
        for size, extent, stride in zip(spatial, window.extent, window.strides, strict=True):
            total = extent - 1 - (size - 1) % stride
            # ONNX Runtime halves even a negative total, towards zero; in a convolution, one more.
            low = int((total + (mode == "SAME_LOWER") + (total < 0 and op.kind == "Conv")) / 2)
            pairs.append((low, max(total - low, 0)))
        return dataclasses.replace(window, padding=tuple(pairs))
    padding = pads_of(op, len(spatial))
    if op.get("ceil_mode", 0):
        window = checked_window(spatial, shape, strides, "SAME", dilation)
        for axis, (size, extent) in enumerate(zip(spatial, window.extent, strict=True)):
            (low, high), stride = padding[axis], window.strides[axis]
            extra = (extent - size - low - high) % stride
            # A window never starts in the padding past the end.
            padding[axis] = (low, high + extra * (high + extra < extent))
    return checked_window(spatial, shape, strides, padding, dilation)


def transposed_window_of(op: Operator, spatial: Sequence[int], shape: Sequence[int]) -> Window:
    """The window of ConvTranspose, as it slides over the spread input. Padding may be negative."""
    strides, dilation = op.get("strides", []) or 1, op.get("dilations", []) or 1
    window, rank = checked_window(spatial, shape, strides, "SAME", dilation), len(spatial)
    mode, pads = op.get("auto_pad", "NOTSET"), pads_of(op, rank)
    extras, wanted = op.get("output_padding", [0] * rank), op.get("output_shape", [])[-rank:]
    require(len(extras) == rank and len(wanted) in (0, rank), f"it must have {rank} spatial sizes")
    padding = []
    for axis, (size, extent) in enumerate(zip(spatial, window.extent, strict=True)):
        low, high = pads[axis]
        whole = window.strides[axis] * (size - 1) + extras[axis] + extent
        if wanted or mode.startswith("SAME"):
            # "SAME" only crops: after a stride above the window, ONNX Runtime's result is short.
            total = whole - (wanted[axis] if wanted else min(size * window.strides[axis], whole))
            low = max(total // 2 if mode == "SAME_UPPER" else total - total // 2, 0)
            high = total - low
        require(min(low, extras[axis]) >= 0 and low + high < whole, "its padding is impossible")
        padding.append((extent - 1 - low, extent - 1 - high + extras[axis]))
    return dataclasses.replace(window, padding=tuple(padding))


def require_spatial(x: Value) -> None:
    require(len(x.shape) > 2, f"its input, of shape {x.shape}, has no spatial axis")
    if len(x.shape) > 5:
        raise UnsupportedError("it has more than 3 spatial axes")


def pads_of(op: Operator, rank: int) -> list[tuple[int, int]]:
    pads = op.get("pads", []) or [0] * 2 * rank
    require(len(pads) == 2 * rank, f"it must have {2 * rank} pads")
    return list(zip(pads[:rank], pads[rank:], strict=True))
