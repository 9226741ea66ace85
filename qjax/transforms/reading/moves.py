"""Patterns that only move elements."""

import math
from typing import Any

import numpy as np

from qjax import steps
from qjax.transforms.reading.activations import channels_last
from qjax.transforms.reading.nodes import Node, batch_first
from qjax.transforms.reading.regions import Context
from qjax.transforms.reading.values import RESHAPES, Program, Value

_SELECTIONS = RESHAPES | {"slice", "dynamic_slice", "split", "rev", "gather", "tile"}


def selection(context: Context, value: Value) -> Node | None:
    """Slices and nearest-neighbour resizing, whether by indexing, gathering or repeating."""

    def admits(each: Value) -> bool:
        is_fixed = all(operand.is_constant for operand in each.inputs[1:])
        return each.op in _SELECTIONS and is_fixed

    for x in reversed(list(context.entries(value, admits))):
        program = Program([x], value)
        if all(each.is_reshape for each in program.body) or x.batch_axes != value.batch_axes:
            continue
        if (sources := _positions(program)) is None:
            continue
        whole = [np.arange(size) for size in x.shape_at(2)]
        untouched = [n for n, each in enumerate(sources) if np.array_equal(each, whole[n])]
        slices: list[Any] = [_as_slice(each) for each in sources]
        if x.batch_axes[0] in untouched and all(slices):
            order = batch_first(x)
            return _move(steps.Slice(tuple(slices[n] for n in order[1:])), value, x, order)
        if takes := channels_last(x, untouched):
            spatial = [[each.shape[axis] for axis in takes[1:-1]] for each in (x, value)]
            for centers in (False, True):
                step = steps.Resize.nearest(*spatial, half_pixel_centers=centers)
                if step.sources == tuple(tuple(sources[axis]) for axis in takes[1:-1]):
                    return _move(step, value, x, takes)
    return None


def layout(context: Context, value: Value) -> Node | None:
    """Reshapes, transposes, padding with zeros, concatenation and dropout."""
    x, params, order = value.tensors[0], value.params, batch_first(value)
    if value.is_reshape:
        # The reshape that ends a repeat belongs to the repeat.
        while x.is_reshape and not selection(context, x):
            x = x.inputs[0]
        if x.shape == value.shape:
            return Node("identity", x, [x])
        if _leading(x) == _leading(value) == value.batch:
            step = steps.Reshape(tuple(value.shape[axis] for axis in order[1:]))
            return Node("move", value, [x], {"step": step}, takes=batch_first(x), gives=order)
    if value.op == "transpose":
        return Node("transpose", value, [x], {"axes": params["permutation"]})
    if value.op == "dropout":
        shared = tuple(order.index(axis) for axis in params["broadcast_dims"])
        options = {"rate": params["rate"], "broadcast_dims": shared}
        return Node("dropout", value, [x], options, takes=order if shared else None)
    fill = value.inputs[1] if value.op == "pad" else None
    if fill and fill.is_uniform and not Program([], fill).evaluate():
        config = np.array(params["padding_config"])[list(order)]
        if config.min() >= 0 and not config[0].any() and not config[:, 2].any():
            widths = tuple(map(tuple, config[1:, :2].tolist()))
            return Node("pad", value, [x], {"step": steps.Pad(widths)}, takes=order)
    if value.op in ("concatenate", "stack") and not value.operands:
        axis = params["dimension" if value.op == "concatenate" else "axis"]
        shape = (*value.shape[:axis], -1, *value.shape[axis + 1 :])
        sources = [each.then(lambda array: array.reshape(shape)) for each in value.inputs]
        if axis != order[0]:
            return Node("concatenate", value, sources, {"axis": axis})
    return None


def _move(step: steps.Step, value: Value, x: Value, takes: tuple[int, ...]) -> Node:
    return Node("move", value, [x], {"step": step}, takes=takes)


def _positions(program: Program) -> list[np.ndarray] | None:
    """The positions that a program of moves reads along each axis, if it treats them apart."""
    shape = program.arguments[0].shape_at(2)
    # Each element holds its own index, as the bits of a normal float, so that none is rounded.
    numbers = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    moved = program.evaluate((numbers + 2**23).view(np.float32), batch=2).view(np.int32) - 2**23
    if moved.ndim != len(shape) or not moved.size or np.any((moved < 0) | (moved >= numbers.size)):
        return None
    lines = [np.moveaxis(moved, axis, 0).reshape(n, -1)[:, 0] for axis, n in enumerate(moved.shape)]
    found = [np.unravel_index(line, shape)[axis] for axis, line in enumerate(lines)]
    return found if np.array_equal(numbers[np.ix_(*found)], moved) else None


def _leading(value: Value) -> int:
    """The number of rows up to and including the batch axis."""
    return math.prod(value.shape[: value.batch_axes[0] + 1])


def _as_slice(line: np.ndarray) -> tuple[int, int | None, int] | None:
    strides = set(np.diff(line).tolist()) or {1}
    if len(strides) > 1 or (stride := strides.pop()) == 0:
        return None
    stop = int(line[-1] + np.sign(stride))
    return int(line[0]), stop if stop >= 0 else None, stride
