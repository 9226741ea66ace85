"""Operators that move elements, on constants and on computed tensors alike."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from qjax import steps
from qjax.formats import BIPOLAR, TERNARY, Int, format_of
from qjax.interop.errors import InvalidModelError, axis_of, checked_shape, require
from qjax.interop.onnx.floats import holding
from qjax.interop.onnx.parse import QONNX_DOMAIN, Operator
from qjax.interop.onnx.reading.graph import Graph
from qjax.interop.onnx.reading.quantizers import is_on, linear_codes
from qjax.interop.onnx.reading.registry import reads
from qjax.interop.onnx.reading.values import Value, computed, known, rearranged, scalar, unit_grid
from qjax.network import Tensor
from qjax.qarray import Grid
from qjax.steps import host
from qjax.targets import UnsupportedError

_PAD_MODES = ("constant", "reflect", "edge", "wrap")


@reads("Identity", "Dropout")
@reads("DebugMarker", domain=QONNX_DOMAIN)
def _identity(g: Graph, op: Operator, x: Any, ratio: Any = None, training: Any = None) -> Any:
    if training is not None and scalar(training) and (ratio is None or scalar(ratio)):
        raise UnsupportedError("it is in training mode")
    return x


@reads("Reshape")
def _reshape(g: Graph, op: Operator, x: Any, shape: Any) -> Any:
    old, new = file_shape(g, x), integers(shape)
    if not op.get("allowzero", 0):
        new = [size or old[axis_of(axis, len(old))] for axis, size in enumerate(new)]
    if -1 in new and 0 not in new:
        new[new.index(-1)] = math.prod(old) // -math.prod(new)
    return _viewed(g, x, new)


@reads("Flatten")
def _flatten(g: Graph, op: Operator, x: Any) -> Any:
    shape, axis = file_shape(g, x), op.get("axis", 1)
    return _viewed(g, x, (math.prod(shape[:axis]), math.prod(shape[axis:])))


@reads("Squeeze")
def _squeeze(g: Graph, op: Operator, x: Any, axes: Any = None) -> Any:
    shape, first = file_shape(g, x), int(isinstance(x, Value))
    units = [axis for axis in range(first, len(shape)) if shape[axis] == 1]
    dropped = [axis_of(axis, len(shape)) for axis in listed(op, "axes", axes) or units]
    return _viewed(g, x, [size for axis, size in enumerate(shape) if axis not in dropped])


@reads("Unsqueeze")
def _unsqueeze(g: Graph, op: Operator, x: Any, axes: Any = None) -> Any:
    shape, listing = list(file_shape(g, x)), listed(op, "axes", axes)
    for axis in sorted(axes_of(listing, len(shape) + len(listing))):
        shape.insert(axis, 1)
    return _viewed(g, x, shape)


@reads("Transpose")
def _transpose(g: Graph, op: Operator, x: Any) -> Any:
    order = op.get("perm", list(range(len(x.shape)))[::-1])
    if sorted(order) != list(range(len(x.shape))):
        raise InvalidModelError(f"{order} is no order of the axes of shape {x.shape}")
    if not isinstance(x, Value):
        return rearranged(x, lambda array: array.transpose(order))
    x = g.arrange(x)
    if order[0] != 0:
        raise UnsupportedError("it moves the batch axis")
    shape, axes = (tuple(each[axis] for axis in order) for each in (x.shape, x.order))
    return dataclasses.replace(x, shape=shape, order=axes)


@reads("Slice")
def _slice(g: Graph, op: Operator, x: Any, *limits: Any) -> Any:
    names = ("starts", "ends", "axes", "steps")
    given = dict(zip(names, limits, strict=False))
    starts, ends, axes, strides = (listed(op, name, given.get(name)) for name in names)
    shape, strides = file_shape(g, x), strides or [1] * len(starts)
    axes, index = axes_of(axes or range(len(starts)), len(shape)), [slice(None)] * len(shape)
    require(len(starts) == len(ends) == len(axes) == len(strides), "its lists differ in length")
    require(all(strides), "it has a step of 0")
    for axis, start, end, stride in zip(axes, starts, ends, strides, strict=True):
        # Going backwards, a start before the axis is its first element, where Python takes none.
        # ONNX Runtime also reads the largest integers as an open end in either direction.
        is_open = end in (2**31 - 1, 2**63 - 1)
        index[axis] = slice(max(start, -shape[axis]), None if is_open else end, stride)
    return _sliced(g, x, index)


@reads("Split")
def _split(g: Graph, op: Operator, x: Any, sizes: Any = None) -> tuple[Any, ...]:
    axis, count = axis_of(op.get("axis", 0), len(x.shape)), len(op.outputs)
    size, lengths = file_shape(g, x)[axis], listed(op, "split", sizes)
    fits = len(lengths) == count and sum(lengths) == size and min(lengths) >= 0
    require(fits or not lengths, f"it cannot split {size} into {count} parts of {lengths}")
    ends = np.cumsum([0, *(lengths or [-(-size // count)] * count)])
    parts = [slice(int(ends[n]), int(ends[n + 1])) for n in range(count)]
    every = range(len(x.shape))
    return tuple(
        _sliced(g, x, [part if each == axis else slice(None) for each in every]) for part in parts
    )


@reads("Gather")
def _gather(g: Graph, op: Operator, x: Any, indices: Any) -> Any:
    if isinstance(indices, Value):
        return _looked_up(g, known(x), indices)
    axis, indices = axis_of(op.get("axis", 0), len(x.shape)), known(indices)
    size = file_shape(g, x)[axis]
    require(indices.dtype.kind == "i", f"its indices are {indices.dtype}")
    require(np.all((-size <= indices) & (indices < size)), f"its indices leave an axis of {size}")
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if not isinstance(x, Value):
        g.model.reserve(shape)
        return rearranged(x, lambda array: np.take(array, indices, axis))
    positions = (indices.ravel().astype(int) % size).tolist()
    return dataclasses.replace(picked(g, x, {axis: positions}), shape=shape)


@reads("Pad")
def _pad(
    g: Graph, op: Operator, x: Any, pads: Any = None, fill: Any = None, axes: Any = None
) -> Any:
    x, mode, pads = g.arrange(computed(x)), op.get("mode", "constant"), listed(op, "pads", pads)
    half, widths = len(pads) // 2, [(0, 0)] * len(x.shape)
    axes = axes_of(listed(op, "axes", axes) or range(len(x.shape)), len(x.shape))
    require(len(pads) == 2 * len(axes), f"it has {len(pads)} pads for {len(axes)} axes")
    for n, axis in enumerate(axes):
        widths[axis] = (pads[n], pads[half + n])
    if mode not in _PAD_MODES or min(pads) < 0 or any(widths[0]):
        raise UnsupportedError("it crops, pads the batch axis or has an unknown mode")
    checked_shape("result", [size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)])
    stored = tuple(widths[axis] for axis in x.axes[1:])
    if mode != "constant":
        g.model.reserve((max(pads), 2**10))
        return g.moved(steps.Pad(stored, mode=mode), x, keeps_channels=not any(stored[-1]))
    value = scalar(op.get("value", 0.0) if fill is None else fill)
    grid = x.single_grid if any(stored[-1]) else x.grid
    if grid is None or value != 0 or not grid.format.min <= grid.zero_point <= grid.format.max:
        x = g.applied(x)
        return g.moved(steps.Pad(stored, value.astype(x.source.dtype)), x)
    step = steps.Pad(stored, grid.zero_point.astype(x.source.dtype).reshape(()))
    if grid.format is not BIPOLAR:
        return g.moved(step, x, keeps_channels=True)
    grid = dataclasses.replace(grid, format=TERNARY)
    return Value.of(g.emit(step, x.source, grid=grid), x.axes, steps.Dequantize.build(grid))


@reads("Concat")
def _concatenate(g: Graph, op: Operator, *parts: Any) -> Any:
    require(parts and all(each is not None for each in parts), "it lacks an input")
    axis, shapes = (
        axis_of(op.get("axis", int), len(parts[0].shape)),
        [file_shape(g, each) for each in parts],
    )
    rest = {(len(shape), *shape[:axis], *shape[axis + 1 :]) for shape in shapes}
    require(len(rest) == 1, f"it cannot join shapes {shapes} along axis {axis}")
    leader = next((each for each in parts if isinstance(each, Value)), None)
    if leader is None:
        g.model.reserve([sum(math.prod(each.shape) for each in parts)])
        return np.concatenate([known(each) for each in parts], axis)
    if axis == 0:
        raise UnsupportedError("it works along the batch axis")
    axes = g.arrange(leader).axes
    values = [
        g.arrange(each if isinstance(each, Value) else _constant(g, each), axes) for each in parts
    ]
    join = steps.Concatenate(axes.index(axis))

    first, grid = values[0], values[0].single_grid
    if all(each.is_codes and each.source.dtype == first.source.dtype for each in values):
        return Value.of(g.emit_like(join, *(each.source for each in values)), axes)
    if grid and all(is_on(each, grid) for each in values):
        reach = max(g.reach(each.source) for each in values)
        codes = g.emit(join, *(each.source for each in values), grid=grid, reach=reach)
        return Value.of(codes, axes, *first.chain)
    y = Value.of(g.emit(join, *(g.applied(each.then()).source for each in values)), axes)

    def fused(out: Grid) -> Tensor:
        return g.emit(join, *(linear_codes(g, each, out) for each in values), grid=out)

    return dataclasses.replace(y, fused=fused) if g.target == "onnxruntime" else y


@reads("DepthToSpace")
def _depth_to_space(g: Graph, op: Operator, x: Any) -> Value:
    mode = "CRD" if op.get("mode", "DCR") == "CRD" else "DCR"
    x, block = g.arrange(computed(x), (0, 2, 3, 1)), op.get("blocksize", int)
    require(
        block > 0 and x.shape[1] % block**2 == 0, f"it spreads {x.shape} over blocks of {block}"
    )
    return g.moved(steps.DepthToSpace(block, mode), x)


def picked(g: Graph, x: Value, positions: Mapping[int, Sequence[int]]) -> Value:
    """Reads the listed positions along some of the file's axes."""
    if 0 in positions:
        raise UnsupportedError("it works along the batch axis")
    x = g.arrange(x)
    axes = list(x.axes[1:])
    while axes and axes[-1] not in positions:
        axes.pop()
    g.model.reserve([sum(x.shape[axis] for axis in axes)])
    sources = tuple(tuple(positions.get(axis, range(x.shape[axis]))) for axis in axes)
    return g.moved(steps.Resize(sources), x, keeps_channels=x.axes[-1] not in positions)


def _constant(g: Graph, operand: Any) -> Value:
    """A constant with a batch axis of one, as a node."""
    array = known(operand)
    if array.dtype == np.float32:
        return Value.of(g.emit(steps.Constant(array), shape=array.shape))
    grid = unit_grid(_format_of(array))
    return Value.of(g.emit(steps.Constant(array), grid=grid, shape=array.shape))


def _format_of(array: np.ndarray) -> Int:
    if array.dtype not in (np.int8, np.uint8, np.int16, np.uint16, np.int32):
        raise UnsupportedError(f"it computes with a constant of type {array.dtype}")
    return format_of(array.dtype)


def axes_of(axes: Sequence[int], rank: int) -> list[int]:
    """Distinct axes, counted from the front."""
    found = [axis_of(axis, rank) for axis in axes]
    require(len(set(found)) == len(found), f"it lists an axis twice in {axes}")
    return found


def file_shape(g: Graph, x: Any) -> tuple[int, ...]:
    """The shape at the batch size that the file's constants assume."""
    if isinstance(x, Value) and not x.shape:
        raise UnsupportedError("its input has no batch axis")
    return (g.batch * x.shape[0], *x.shape[1:]) if isinstance(x, Value) else x.shape


def integers(operand: Any) -> list[int]:
    """A constant that lists one or two integers for each axis."""
    if (array := known(operand)).size > 128:
        raise InvalidModelError(f"it lists {array.size} sizes or axes")
    require(array.dtype.kind in "iu" or not array.size, f"it lists sizes or axes as {array.dtype}")
    return array.astype(np.int64).ravel().tolist()


def listed(op: Operator, name: str, operand: Any) -> list[int]:
    """Integers that older operator sets give as an attribute, and newer ones as an input."""
    return op.get(name, []) if operand is None else integers(operand)


def _viewed(g: Graph, x: Any, shape: Sequence[int]) -> Any:
    if min(shape, default=1) < 0 or math.prod(shape) != math.prod(file_shape(g, x)):
        raise InvalidModelError(f"it reshapes {file_shape(g, x)} to {tuple(shape)}")
    shape = checked_shape("result", shape)
    if not isinstance(x, Value):
        return rearranged(x, lambda array: array.reshape(shape))
    if not shape or shape[0] % g.batch:
        raise UnsupportedError("it mixes the examples of a batch")
    return dataclasses.replace(x, shape=(shape[0] // g.batch, *shape[1:]))


def _sliced(g: Graph, x: Any, index: Sequence[slice]) -> Any:
    if not isinstance(x, Value):
        return rearranged(x, lambda array: array[tuple(index)])
    x = g.arrange(x)
    kept = [range(size)[each] for size, each in zip(file_shape(g, x), index, strict=True)]
    if kept[0] != range(g.batch):
        raise UnsupportedError("it works along the batch axis")
    if not all(kept):
        raise UnsupportedError("its result is empty")
    # A step beyond the axis takes one element, and may not fit 32 bits.
    spans = [
        r if len(r) > 1 else range(r[0], r[0] + 1) for r in (kept[axis] for axis in x.axes[1:])
    ]
    if not spans:
        return x
    step = steps.Slice(tuple((r.start, r.stop if r.stop >= 0 else None, r.step) for r in spans))
    return g.moved(step, x, keeps_channels=spans[-1] == range(x.source.shape[-1]))


def _looked_up(g: Graph, table: np.ndarray, index: Value) -> Value:
    """Gather from a constant table of whole numbers."""
    format = index.source.format
    if format is None or index.chain or format.bits > 16 or table.ndim != 1 or np.any(table % 1):
        raise UnsupportedError("it must index a vector of integers with at most 16 bits")
    require(len(table), "its table is empty")
    if np.abs(table).max() >= 2**31:
        raise UnsupportedError("its table does not fit int32")
    # A short table serves indices that were clipped to it; the runtime refuses any others.
    entries = table.take(host.codes_of(format), mode="wrap")
    is_real = table.dtype == np.float32
    out = holding(int(entries.min()), int(entries.max())) if is_real else _format_of(table)
    step = steps.Table.of_entries(entries.astype(out.dtype), format)
    codes = g.emit(step, index.source, grid=unit_grid(out))
    g.unlabelled.add(codes.name)
    return index.over(codes, *[steps.Dequantize.build(unit_grid(out))] * is_real)
