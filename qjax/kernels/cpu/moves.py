"""Data movement (concatenate, pad, slice, transpose, broadcast) as strided copies in a chain."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from qjax.kernels.cpu.blocks import dot, nested
from qjax.kernels.cpu.call import Call
from qjax.kernels.cpu.ir import Pointer, Value, join

_MOST_INTERLEAVED = 4

# An operand's number, a view of it, and the view of the result that it fills. The arrays have one
# more axis than the equation's, for the examples.
Copies = Iterator[tuple[int, np.ndarray, np.ndarray]]


def _along(axis: int, start: int, stop: int | None) -> tuple[slice, ...]:
    return *[slice(None)] * (axis + 1), slice(start, stop)


def _concatenate(y: np.ndarray, *parts: np.ndarray, dimension: int) -> Copies:
    start = 0
    for n, x in enumerate(parts):
        yield n, x, y[_along(dimension, start, start := start + x.shape[dimension + 1])]


def _pad(y: np.ndarray, x: np.ndarray, fill: np.ndarray, padding_config: Any) -> Copies:
    for axis, (low, _, _) in enumerate(padding_config):
        stop = low + x.shape[axis + 1]
        for edge in (y[_along(axis, 0, low)], y[_along(axis, stop, None)]):
            yield 1, np.broadcast_to(fill.reshape(-1, *[1] * (y.ndim - 1)), edge.shape), edge
        y = y[_along(axis, low, stop)]
    yield 0, x, y


def _slice(
    y: np.ndarray, x: np.ndarray, start_indices: Any, limit_indices: Any, strides: Any
) -> Copies:
    steps = strides or [1] * len(start_indices)
    yield 0, x[:, *map(slice, start_indices, limit_indices, steps)], y


def _transpose(y: np.ndarray, x: np.ndarray, permutation: Sequence[int]) -> Copies:
    yield 0, x.transpose(0, *(axis + 1 for axis in permutation)), y


def _broadcast(
    y: np.ndarray, x: np.ndarray, broadcast_dimensions: Sequence[int], **_: Any
) -> Copies:
    new = [axis for axis in range(1, y.ndim) if axis - 1 not in broadcast_dimensions]
    yield 0, np.broadcast_to(np.expand_dims(x, new), y.shape), y


_MOVES: dict[str, Callable[..., Copies]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "pad": _pad,
    "slice": _slice,
    "transpose": _transpose,
}


class _Axis(NamedTuple):
    """An axis of a copy: its size, and its source and target strides in elements."""

    size: int
    source: int
    target: int


def accepts(equation: Any) -> bool:
    """Whether a chain can run it. A transpose must keep the last axis or interleave few planes."""
    name, params = equation.primitive.name, equation.params
    if name == "transpose":
        shape, order = equation.invars[0].aval.shape, params["permutation"]
        is_few = order[-2:-1] == (len(shape) - 1,) and shape[order[-1]] <= _MOST_INTERLEAVED
        return is_few or order[-1:] == (len(shape) - 1,)
    edges = params.get("padding_config", ())
    return name in _MOVES and all(min(low, high) >= 0 == inner for low, high, inner in edges)


def generate(call: Call, equation: Any, operands: Sequence[Any], examples: int) -> list[Any]:
    """Emits the copies. Each operand holds `examples` examples, or one that all of them share."""
    (result,) = (each.aval for each in equation.outvars)
    element = np.dtype(f"u{result.dtype.itemsize}")
    sources = [call.input(each).to(element) for each in operands]
    target = call.output((examples, *result.shape), result.dtype).to(element)
    # These arrays are never touched. NumPy's views of them give the offsets and strides.
    y, *xs = (
        np.broadcast_to(np.empty(size, element).reshape(-1, *aval.shape), (examples, *aval.shape))
        for size, aval in [(examples * result.size, result)]
        + [(x.size, atom.aval) for x, atom in zip(operands, equation.invars, strict=True)]
    )
    workers = call.divide(y.nbytes / 16)[1]
    for n, source, part in _MOVES[equation.primitive.name](y, *xs, **equation.params):
        if part.size:
            starts = sources[n] + _offset(source, xs[n]), target + _offset(part, y)
            _copy(call, *starts, _merged_axes(source, part), workers)
    return call.run(workers, workers)


def _offset(view: np.ndarray, whole: np.ndarray) -> int:
    return (view.ctypes.data - whole.ctypes.data) // view.itemsize


def _merged_axes(source: np.ndarray, target: np.ndarray) -> list[_Axis]:
    axes = [_Axis(1, 0, 0)]
    for size, *strides in zip(target.shape, source.strides, target.strides, strict=True):
        axis = _Axis(size, *(stride // target.itemsize for stride in strides))
        if axes[-1][1:] == (size * axis.source, size * axis.target) or axes[-1].size == 1:
            axes[-1] = axis._replace(size=size * axes[-1].size) if size > 1 else axes[-1]
        elif size > 1:
            axes.append(axis)
    return axes


def _copy(call: Call, source: Pointer, target: Pointer, axes: list[_Axis], tasks: int) -> None:
    """Copies the task's share, by vectors along the last axis or the one before it."""
    code, planes = call.code, _Axis(1, 0, 0)
    if len(axes) > 1 and axes[-1].size <= _MOST_INTERLEAVED and axes[-2][1:] == (1, axes[-1].size):
        *axes, planes = axes
    *outer, run = axes
    is_dense = run.source in (0, 1) and run.target == planes.size
    most = call.isa.vector_bytes // source.element.itemsize if is_dense else 1
    lanes = 1 << min(most, run.size).bit_length() - 1

    def share(count: int) -> Iterator[Value]:
        return code.range(call.task * count // tasks, (call.task + 1) * count // tasks)

    def copy_vector(index: list[Value], number: Value) -> None:
        index = [*index, (number * lanes).minimum(run.size - lanes)]
        first = source + dot(index, [axis.source for axis in axes])
        rows = [
            (first + min(n, planes.size - 1) * planes.source)
            .load(lanes if run.source else 1)
            .resize(lanes)
            for n in range(1 << (planes.size - 1).bit_length())
        ]
        order = np.arange(planes.size * lanes).reshape(planes.size, lanes).T.ravel().tolist()
        (target + dot(index, [axis.target for axis in axes])).store(join(rows).shuffle(order))

    first, *rest = [*(axis.size for axis in outer), math.ceil(run.size / lanes)]
    for start in share(first):
        for others in nested(code, rest):
            *index, number = start, *others
            copy_vector(index, number)
