"""The ONNX graph that a network is being written into, and the table of steps that it can hold."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnx
from onnx import helper, numpy_helper

from qjax.formats import reach_of
from qjax.network import Tensor
from qjax.steps import Step
from qjax.targets import UnsupportedError
from qjax.window import Window

Axes = tuple[int, ...]


class Held(NamedTuple):
    """The file's tensor `name` is a network's tensor transposed by `axes`."""

    name: str
    axes: Axes


# A writer takes the builder, the step, its output and its inputs.
Writer = Callable[..., Held]
AnyWriter = TypeVar("AnyWriter", bound=Writer)

WRITERS: dict[tuple[str, type[Step]], Writer] = {}


def writes(*kinds: type[Step], target: str | None = None) -> Callable[[AnyWriter], AnyWriter]:
    """Enters a function as the writer of these steps, for one target or for both."""

    def enter(writer: AnyWriter) -> AnyWriter:
        for each in [target] if target else ["onnxruntime", "finn"]:
            WRITERS.update({(each, kind): writer for kind in kinds})
        return writer

    return enter


def channels_first(rank: int) -> Axes:
    return (0, rank - 1, *range(1, rank - 1)) if rank > 1 else (0,)


def window_attributes(window: Window) -> dict[str, Any]:
    lows, highs = zip(*window.padding, strict=True)
    return {"kernel_shape": window.shape, "strides": window.strides, "pads": lows + highs}


class Builder:
    """Collects nodes. Tensors stay in the layout that they were made in until another is needed.

    Attributes:
        scope: The name of the network's tensor that is being written.
        held: Where the file holds each tensor of the network.
        reaches: Bounds on the size of sums.
        finals: The network's outputs that none of its nodes reads.
        labels: Those of them that are int64 in the file.
    """

    def __init__(self, target: str, reserved: Sequence[str]) -> None:
        self.target, self.scope = target, ""
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self.value_infos: list[onnx.ValueInfoProto] = []
        self.held: dict[str, Held] = {}
        self.reaches: dict[str, int] = {}
        self.finals: set[str] = set()
        self.labels: set[str] = set()
        self._reserved, self._count = set(reserved), 0
        self._transposed: dict[Held, str] = {}

    def op(self, kind: str, *inputs: Any, domain: str = "", **attributes: Any) -> str:
        """Adds a node and returns its output's name. Inputs that are not names are constants."""
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        name = self.fresh(kind)
        self.nodes.append(helper.make_node(kind, names, [name], name, domain=domain, **attributes))
        return name

    def constant(self, value: Any) -> str:
        self.initializers.append(numpy_helper.from_array(np.asarray(value), self.fresh("constant")))
        return self.initializers[-1].name

    def fresh(self, kind: str) -> str:
        self._count += 1
        name = f"{self.scope}/{kind}_{self._count}"
        return self.fresh(kind) if name in self._reserved else name

    def cast(self, name: str, dtype: Any) -> str:
        return self.op("Cast", name, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def get(self, tensor: Tensor, axes: Sequence[int] | None = None) -> Held:
        """A tensor transposed by `axes`, or as the file has it already."""
        held = self.held[tensor.name]
        if axes is None or tuple(axes) == held.axes:
            return held
        order = tuple(map(held.axes.index, axes))
        if (key := Held(held.name, order)) not in self._transposed:
            self._transposed[key] = self.op("Transpose", held.name, perm=order)
        return Held(self._transposed[key], tuple(axes))

    def first(self, tensor: Tensor) -> Held:
        """A tensor with its channels first, as ONNX's windowed operators take it."""
        return self.get(tensor, channels_first(len(tensor.shape)))

    def plain(self, tensor: Tensor) -> Held:
        """A tensor in the network's own layout."""
        return self.get(tensor, range(len(tensor.shape)))

    def together(self, *tensors: Tensor) -> tuple[list[str], Axes]:
        """Several tensors in one layout: a transposed one, if any of them is transposed."""
        if len({len(each.shape) for each in tensors}) > 1:
            raise UnsupportedError("its inputs have different ranks")
        axes = max(self.held[each.name].axes for each in tensors)
        return [self.get(each, axes).name for each in tensors], axes

    def dtype(self, tensor: Tensor) -> np.dtype:
        """The type of a tensor in the file. QONNX keeps integers as floats."""
        return np.dtype(np.float32) if self.target == "finn" else tensor.dtype

    def reach(self, tensor: Tensor) -> int:
        """A bound on the size of a tensor's codes."""
        return self.reaches.get(tensor.name, reach_of(tensor.grid.format))

    def bound(self, sums: Tensor, reach: int) -> None:
        """Notes how large sums can get, which must be exact in float32."""
        self.reaches[sums.name] = reach
        if reach >= 2**24:
            raise UnsupportedError(
                f"its sums can reach {reach}, and the runtime's float32 is exact only to 2**24; "
                f"use fewer bits or fewer taps"
            )

    def is_constant(self, tensor: Tensor) -> bool:
        return any(each.name == self.held[tensor.name].name for each in self.initializers)


def operand(value: Any, axes: Axes, dtype: Any = np.float32) -> np.ndarray:
    """A constant that broadcasts against a network's tensor, laid out as the file holds that."""
    array = np.asarray(value).astype(dtype)
    return (
        array.reshape(()) if array.size == 1 else np.array(array, ndmin=len(axes)).transpose(axes)
    )
