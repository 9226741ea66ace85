"""The steps for operators that only move codes, and the sizes that a file computes for them."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qjax import steps
from qjax.interop.errors import InvalidModelError, axis_of, require
from qjax.interop.tflite.model import MIRRORS, FileTensor, Operator
from qjax.interop.tflite.reading import Reading, Shape, require_alike
from qjax.targets import UnsupportedError

MAX_RESIZE = 2**16


def reshape(graph: Reading, op: Operator) -> None:
    (x,), out = op.operands(1), op.output
    shape, size = list(x.shape), math.prod(x.shape)
    if op.kind == "EXPAND_DIMS":
        shape.insert(axis_of(op.operands(2)[1].integers(1)[0], len(shape) + 1), 1)
    elif op.kind == "SQUEEZE":
        chosen = op.options_of("Squeeze").squeezeDims
        axes = [] if chosen is None else [axis_of(int(axis), len(shape)) for axis in chosen[:64]]
        shape = [n for axis, n in enumerate(shape) if n != 1 or (axes and axis not in axes)]
    elif (sizes := op.optional(1)) and len(sizes.shape) == 1:
        shape = sizes.integers()
        known = math.prod(each for each in shape if each != -1)
        shape = [size // max(known, 1) if each == -1 else each for each in shape]
    else:
        shape = list(out.shape)
    if math.prod(shape) != size:
        raise InvalidModelError(f"it cannot reshape {x.shape} to {tuple(shape)}")
    source, step = _copied(graph, x, out), steps.Reshape(graph.per_example(tuple(shape))[1:])
    graph.emit(step, [source], out, tuple(shape))


def transpose(graph: Reading, op: Operator) -> None:
    x, order = op.operands(2)
    axes = [axis_of(axis, len(x.shape)) for axis in order.integers(len(x.shape))]
    if len(set(axes)) < len(axes):
        raise InvalidModelError(f"{axes} is not a permutation")
    lift = graph.lifts(x.shape, [axis for place, axis in enumerate(axes) if place != axis])
    step = steps.Transpose((0, *(axis + 1 for axis in axes)) if lift else tuple(axes))
    shape = tuple(x.shape[axis] for axis in axes)
    graph.emit(step, [_copied(graph, x, op.output, lift)], op.output, shape, lift)


def pad(graph: Reading, op: Operator) -> None:
    x, amounts = op.operands(2)
    flat = amounts.integers(2 * len(x.shape))
    widths = tuple(zip(flat[::2], flat[1::2], strict=True))
    if min(flat, default=0) < 0:
        raise InvalidModelError(f"its padding {widths} is negative")
    lift = graph.lifts(x.shape, [axis for axis, pair in enumerate(widths) if any(pair)])
    source, inner = _copied(graph, x, op.output, lift), widths[not lift :]
    if op.kind == "MIRROR_PAD":
        mode = MIRRORS.get(op.options_of("MirrorPad").mode)
        limits = [size - (mode == "reflect") for size in x.shape]
        if not mode or any(max(pair) > limit for pair, limit in zip(widths, limits, strict=True)):
            raise InvalidModelError(f"it cannot mirror shape {x.shape} by {widths}")
        step = steps.Pad(inner, mode=mode)
    elif fill := op.optional(2):
        require(fill.constant().size == 1, f"it pads with a value of shape {fill.shape}")
        require_alike(fill, op.output)
        step = steps.Pad(inner, np.asarray(fill.constant().item(), source.dtype))
    else:
        step = steps.Pad(inner, np.asarray(source.zero_point, source.dtype))
    shape = tuple(size + sum(pair) for size, pair in zip(x.shape, widths, strict=True))
    graph.emit(step, [source], op.output, shape, lift)


def concatenate(graph: Reading, op: Operator) -> None:
    tensors, is_pack = op.operands(), op.kind == "PACK"
    options = op.options_of(op.kind.title())
    if not is_pack and options.fusedActivationFunction:
        raise UnsupportedError("it has a fused activation")
    axis = axis_of(options.axis, len(tensors[0].shape) + is_pack)
    shapes = [each.shape[:axis] + (1,) * is_pack + each.shape[axis:] for each in tensors]
    if len({(len(shape), *shape[:axis], *shape[axis + 1 :]) for shape in shapes}) > 1:
        raise InvalidModelError(f"it cannot join shapes {shapes} along axis {axis}")
    require_alike(*tensors, op.output)
    lift = graph.lifts(shapes[0], [axis])
    sources = [graph.fetch(*each, lift) for each in zip(tensors, shapes, strict=True)]
    shape = (*shapes[0][:axis], sum(each[axis] for each in shapes), *shapes[0][axis + 1 :])
    graph.emit(steps.Concatenate(axis + lift), sources, op.output, shape, lift)


def strided_slice(graph: Reading, op: Operator) -> None:
    _index(graph, op.operands(1)[0], _strided_index(op), op.output)


def plain_slice(graph: Reading, op: Operator) -> None:
    x, *bounds = op.operands(3)
    starts, sizes = (each.integers(len(x.shape)) for each in bounds)
    index = []
    for start, size, whole in zip(starts, sizes, x.shape, strict=True):
        index.append(slice(start, whole if size == -1 else start + size))
        if not 0 <= start <= index[-1].stop <= whole:
            raise InvalidModelError(f"a slice of {sizes} from {starts} leaves shape {x.shape}")
    _index(graph, x, index, op.output)


def split(graph: Reading, op: Operator) -> None:
    count = len(op.outputs)
    if op.kind == "UNPACK":
        (x,), axis = op.operands(1), op.options_of("Unpack").axis
    else:
        which, *_, x = op.operands(2) if op.kind == "SPLIT" else op.operands(3)[::-1]
        (axis,) = which.integers(1)
    axis = axis_of(axis, len(x.shape))
    whole = x.shape[axis]
    sizes = [1 if op.kind == "UNPACK" else whole // count] * count
    if op.kind == "SPLIT_V":
        sizes = op.operands(2)[1].integers(count)
        sizes = [whole - sum(sizes) - 1 if size == -1 else size for size in sizes]
    if sum(sizes) != whole or min(sizes) < 0:
        raise InvalidModelError(f"it cannot split axis {axis} of {x.shape} into {count}")
    for out, size, stop in zip(op.outputs, sizes, itertools.accumulate(sizes), strict=True):
        part = stop - 1 if op.kind == "UNPACK" else slice(stop - size, stop)
        _index(graph, x, [*[slice(None)] * axis, part], out)


def resize(graph: Reading, op: Operator) -> None:
    (x, sizes), options = op.operands(2), op.options_of("ResizeNearestNeighbor")
    size, source = sizes.integers(2), _copied(graph, x, op.output)
    if len(x.shape) != 4 or graph.lifts(x.shape) or not 0 < min(size) <= max(size) <= MAX_RESIZE:
        raise UnsupportedError(f"it resizes {x.shape} to {size}; the limit is {MAX_RESIZE}")
    step = steps.Resize.nearest(
        x.shape[1:3],
        size,
        align_corners=options.alignCorners,
        half_pixel_centers=options.halfPixelCenters,
    )
    graph.emit(step, [source], op.output, (x.shape[0], *size, x.shape[3]))


def depth_to_space(graph: Reading, op: Operator) -> None:
    (x,), block = op.operands(1), op.options_of("DepthToSpace").blockSize
    if len(x.shape) != 4 or graph.lifts(x.shape) or block < 1 or x.shape[3] % block**2:
        raise UnsupportedError(f"it spreads shape {x.shape} over blocks of {block}")
    batch, height, width, depth = x.shape
    shape = (batch, height * block, width * block, depth // block**2)
    graph.emit(steps.DepthToSpace(block), [_copied(graph, x, op.output)], op.output, shape)


def fold_sizes(graph: Reading, op: Operator) -> bool:
    """Evaluates an operator on a few known integers, such as `SHAPE` gives, if that is what it is.

    A file with a dynamic batch works out the argument of a `RESHAPE` like this.
    """
    if op.kind not in _ON_SIZES or op.output.type not in ("int32", "int64"):
        return False
    tensors = op.operands()
    if op.kind != "SHAPE" and not all(each.holds_sizes for each in tensors):
        return False
    count, fold = _ON_SIZES[op.kind]
    arrays = [each.data for each in op.operands(count)]
    try:
        value = np.asarray(fold(op, *arrays), op.output.type)
    except (InvalidModelError, UnsupportedError):
        raise
    except (IndexError, ValueError) as error:  # NumPy checks the file's indices and shapes.
        raise InvalidModelError(str(error)) from None
    graph.settle(op.output, value.shape)
    op.output.data = value
    return True


def _copied(graph: Reading, x: FileTensor, out: FileTensor, lift: bool = False) -> Any:
    require_alike(x, out)
    return graph.fetch(x, lift=lift)


def _strided_index(op: Operator) -> list[Any]:
    """The NumPy index that a `STRIDED_SLICE` stands for."""
    (_, *tensors), options, index = op.operands(4), op.options_of("StridedSlice"), list[Any]()
    bounds = [each.integers(tensors[0].constant().size) for each in tensors]
    if options.offset:
        raise UnsupportedError("its ends are offsets")
    for place, (start, stop, stride) in enumerate(zip(*bounds, strict=True)):
        bit = 1 << place
        start = None if options.beginMask & bit else start
        if options.ellipsisMask & bit or options.newAxisMask & bit:
            index.append(... if options.ellipsisMask & bit else None)
        elif options.shrinkAxisMask & bit:
            index.append(start or 0)
        else:
            index.append(slice(start, None if options.endMask & bit else stop, stride))
    return index


def _index(graph: Reading, x: FileTensor, index: Sequence[Any], out: FileTensor) -> None:
    """`x[index]`: a slice, then a reshape if the index adds or drops axes."""

    def shape_after(index: Sequence[Any]) -> Shape:
        try:
            return np.broadcast_to(0, x.shape)[tuple(index)].shape
        except (IndexError, ValueError) as error:
            raise InvalidModelError(str(error)) from None

    final = shape_after(index)
    parts = [slice(i, i + 1 or None) if isinstance(i, int) else i for i in index if i is not None]
    at = parts.index(...) if ... in parts else len(parts)
    parts[at : at + 1] = [slice(None)] * (len(x.shape) - len(parts) + (... in parts))
    whole = [range(size) for size in x.shape]
    lift = graph.lifts(x.shape, [i for i, each in enumerate(whole) if each[parts[i]] != each])
    step = steps.Slice(tuple((each.start, each.stop, each.step) for each in parts[not lift :]))
    graph.emit(step, [_copied(graph, x, out, lift)], out, shape_after(parts), lift, final)


# How many operands each takes, or `None` for any number, and its function.
_ON_SIZES: dict[str, tuple[int | None, Callable[..., Any]]] = {
    "SHAPE": (1, lambda op, _: op.inputs[0].shape),
    "STRIDED_SLICE": (1, lambda op, x: x[tuple(_strided_index(op))]),
    "GATHER": (2, lambda op, x, index: x[index]),
    "PACK": (None, lambda op, *sizes: np.stack(sizes, op.options_of("Pack").axis)),
    "CONCATENATION": (None, lambda op, *sizes: np.concatenate(sizes)),
    "RESHAPE": (1, lambda op, x: x.reshape(op.output.shape)),
    "REDUCE_PROD": (1, lambda op, x: x.prod(keepdims=op.options_of("Reducer").keepDims)),
    "ADD": (2, lambda op, a, b: a + b),
    "SUB": (2, lambda op, a, b: a - b),
    "MUL": (2, lambda op, a, b: a * b),
    "CAST": (1, lambda op, x: x),
}

READERS: dict[str, Callable[[Reading, Operator], None]] = {
    "TRANSPOSE": transpose,
    "SLICE": plain_slice,
    "STRIDED_SLICE": strided_slice,
    "RESIZE_NEAREST_NEIGHBOR": resize,
    "DEPTH_TO_SPACE": depth_to_space,
    **dict.fromkeys(("RESHAPE", "SQUEEZE", "EXPAND_DIMS"), reshape),
    **dict.fromkeys(("PAD", "PADV2", "MIRROR_PAD"), pad),
    **dict.fromkeys(("CONCATENATION", "PACK"), concatenate),
    **dict.fromkeys(("SPLIT", "SPLIT_V", "UNPACK"), split),
}
