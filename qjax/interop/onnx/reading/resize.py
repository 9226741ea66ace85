"""Nearest-neighbour resizing, with ONNX Runtime's float32 coordinates."""

from collections.abc import Callable
from typing import Any

import numpy as np

from qjax.interop.errors import broadcast_shape, require
from qjax.interop.onnx.parse import Operator
from qjax.interop.onnx.reading.graph import Graph
from qjax.interop.onnx.reading.moves import axes_of, file_shape, integers, picked
from qjax.interop.onnx.reading.registry import reads
from qjax.interop.onnx.reading.values import Value, computed, known
from qjax.steps import host
from qjax.targets import UnsupportedError

# From output positions, the scale and both sizes to input coordinates.
_COORDINATES: dict[str, Callable[..., np.ndarray]] = {
    "asymmetric": lambda at, scale, old, new: at / scale,
    "half_pixel": lambda at, scale, old, new: (at + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda at, scale, old, new: ((at + 0.5) / scale - 0.5) * (new > 1),
    "tf_half_pixel_for_nn": lambda at, scale, old, new: (at + 0.5) / scale,
    "align_corners": lambda at, scale, old, new: at * (old - 1) / max(new - 1, 1),
}
_NEAREST: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_ceil": lambda at: np.where(_is_tie(at), np.ceil(at), host.round_away(at)),
    "round_prefer_floor": lambda at: np.where(_is_tie(at), np.floor(at), host.round_away(at)),
}


def _is_tie(at: np.ndarray) -> np.ndarray:
    """ONNX Runtime allows for a little rounding error."""
    return np.abs(at - np.floor(at) - 0.5) <= 1e-6


@reads("Resize", "Upsample")
def _resize(g: Graph, op: Operator, x: Any, *operands: Any) -> Value:
    is_old = op.kind == "Upsample" or g.model.opset < 11
    scales, sizes, *_ = *(operands if is_old else operands[1:]), None, None
    rule = op.get("coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel")
    nearest = op.get("nearest_mode", "floor" if is_old else "round_prefer_floor")
    if op.get("mode", "nearest") != "nearest" or rule not in _COORDINATES:
        raise UnsupportedError("only nearest-neighbour resizing without a crop is exact")
    if op.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise UnsupportedError("it keeps the aspect ratio")

    require(nearest in _NEAREST, f"it has the unknown nearest_mode {nearest!r}")
    shape, positions = file_shape(g, computed(x)), {}
    axes = axes_of(op.get("axes", []) or range(len(shape)), len(shape))
    has_sizes = sizes is not None and known(sizes).size
    amounts = integers(sizes) if has_sizes else op.get("scales", list) if scales is None else scales
    amounts = known(amounts)
    is_valid = amounts.shape == (len(axes),) and np.all((amounts > 0) & (amounts < 2**31))
    require(is_valid, f"it needs a positive scale or size for each of {len(axes)} axes")
    for axis, amount in zip(axes, amounts, strict=True):
        old = shape[axis]
        scale = np.float32(amount) / np.float32(old if has_sizes else 1)
        new = int(amount if has_sizes else scale * old)
        if scale != 1:
            at = np.arange(*g.model.reserve([new]), dtype=np.float32)
            round_off = np.ceil if is_old and scale < 1 else _NEAREST[nearest]
            sources = np.clip(round_off(_COORDINATES[rule](at, scale, old, new)), 0, old - 1)
            positions[axis] = sources.astype(int).tolist()
    # Where no size changes, ONNX Runtime copies its input, whatever the scales.
    is_copy = all(len(sources) == shape[axis] for axis, sources in positions.items())
    return x if is_copy else picked(g, x, positions)


@reads("Expand")
def _expand(g: Graph, op: Operator, x: Any, shape: Any) -> Any:
    wanted = broadcast_shape(file_shape(g, x), integers(shape))
    if not isinstance(x, Value):
        return np.broadcast_to(known(x), g.model.reserve(wanted))
    if len(wanted) > len(x.shape):
        raise UnsupportedError("it adds axes before the batch axis")
    g.model.reserve([sum(wanted)])
    sizes = enumerate(zip(file_shape(g, x), wanted, strict=True))
    positions = {axis: [0] * new for axis, (old, new) in sizes if old != new}
    return picked(g, x, positions) if positions else x
