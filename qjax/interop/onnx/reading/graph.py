"""The network that a file is being read into."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from qjax import steps
from qjax.formats import INT32, format_of, reach_of
from qjax.interop.errors import broadcast_shape, checked_shape, require
from qjax.interop.onnx.parse import Model
from qjax.interop.onnx.reading.values import Value, known
from qjax.network import Network, Node, Tensor, needed
from qjax.qarray import Grid
from qjax.steps import Step
from qjax.targets import UnsupportedError


class Graph:
    """Collects nodes. Those that no output needs are dropped at the end.

    Attributes:
        batch: The batch size that the file's constants assume.
        has_fixed_batch: Whether the file's inputs state it.
        scope: What new tensors are named after: the operator that is being read.
        unlabelled: Codes whose grid only the operator that reads them will tell.
    """

    def __init__(self, model: Model, target: str) -> None:
        self.model, self.target = model, target
        self.batch, self.scope, self.has_fixed_batch = 1, "", True
        self._nodes: list[Node] = []
        self._inputs: list[Tensor] = []
        self._names: dict[str, str] = {}
        self._reaches: dict[str, int] = {}
        self._labels: dict[str, Grid] = {}
        self.unlabelled: set[str] = set()

    def placeholder(self, name: str, *, is_input: bool = False) -> Value:
        """A tensor that no node makes, of the type that the file declares."""
        declared = self.model.declared.get(name)
        if declared is None or not declared.shape or None in declared.shape[1:]:
            raise UnsupportedError("it needs a batch axis, and a fixed size on every other axis")
        if declared.dtype.name not in ("float32", "int8", "uint8", "int16", "uint16", "int32"):
            raise UnsupportedError(f"it holds {declared.dtype}")
        format = None if declared.dtype == np.float32 else format_of(declared.dtype)
        tensor = Tensor(name, (1, *(size or 1 for size in declared.shape[1:])), format)
        if is_input:
            self.batch = declared.shape[0] or self.batch
            self.has_fixed_batch &= declared.shape[0] is not None
            self._inputs.append(tensor)
            self.unlabelled.add(name)
        return Value.of(tensor)

    def emit(
        self,
        step: Step,
        *inputs: Tensor,
        grid: Grid | None = None,
        shape: Sequence[int] | None = None,
        reach: int | None = None,
    ) -> Tensor:
        """Adds a node whose result holds codes on `grid`, or floats. `reach` bounds its sums."""
        if shape is None and step.is_elementwise:
            shape = broadcast_shape(*(each.shape for each in inputs))
        elif shape is None:
            examples = (jax.ShapeDtypeStruct(each.shape, each.dtype) for each in inputs)
            shape = jax.eval_shape(lambda *values: step(*values), *examples).shape
        name = f"{self.scope}/{type(step).__name__.strip('_')}_{len(self._nodes)}"
        while name in self.model.needed:
            name += "_"
        if 0 in (shape := checked_shape(name, shape)):
            raise UnsupportedError(f"its result has the empty shape {shape}")
        output = Tensor(name, shape) if grid is None else Tensor.on(name, shape, grid)
        self._nodes.append(Node(step, tuple(each.name for each in inputs), output))
        if reach is not None:
            self._reaches[name] = reach
        return output

    def emit_like(self, step: Step, x: Tensor, *others: Tensor, **options: Any) -> Tensor:
        """Adds a node whose result holds the same kind of numbers as `x`."""
        grid = self._labels.get(x.name, x.grid) if x.format else None
        return self.emit(step, x, *others, grid=grid, reach=self._reaches.get(x.name), **options)

    def reach(self, tensor: Tensor) -> int:
        """A bound on the size of a tensor's codes."""
        return self._reaches.get(tensor.name, min(reach_of(tensor.grid.format), INT32.max - 1))

    def labelled(self, codes: Tensor, grid: Grid) -> Tensor:
        """Codes that are recorded as lying on `grid`, which is where a writer looks for it."""
        wanted = Tensor.on(codes.name, codes.shape, grid)
        if codes.name in self.unlabelled or codes.format == INT32 or self.target == "finn":
            self.unlabelled.discard(codes.name)
            self._labels[codes.name] = grid
        if Tensor.on(codes.name, codes.shape, self._labels.get(codes.name, codes.grid)) == wanted:
            return wanted
        return self.emit(steps.Reshape(codes.shape[1:]), codes, grid=grid)

    def applied(self, value: Value) -> Value:
        """The value with its chain turned into nodes."""
        tensor = value.source
        for step in value.chain:
            tensor = self.emit(step, tensor)
        return value.over(tensor)

    def moved(self, step: Step, value: Value, *, keeps_channels: bool = False) -> Value:
        """Runs a step that only moves elements on the source, below the chain where it can."""
        if not (value.is_uniform or (keeps_channels and value.is_per_channel)):
            value = self.applied(value)
        is_layout = isinstance(step, steps.Transpose | steps.Reshape)
        tensor = self.emit_like(step, value.source)
        return Value.of(tensor, None if is_layout else value.axes, *value.chain)

    def arrange(self, value: Value, axes: Sequence[int] | None = None) -> Value:
        """The same value, from a source that is the file's tensor transposed by `axes`.

        By default the axes are those that move the least.
        """
        if not value.shape or value.shape[0] != 1:
            raise UnsupportedError(f"its input, of shape {value.shape}, has no batch axis")
        shape, source = value.shape, value.source
        require(axes is None or len(axes) == len(shape), f"it cannot take the shape {shape}")
        is_view = shape == tuple(source.shape[axis] for axis in value.order)
        if (places := value.places) is None:
            flat = self._permuted(Value.of(source, None, *value.chain), value.order, shape)
            return self.arrange(flat, axes)
        if axes is None:
            least = sorted(range(len(shape)), key=lambda axis: places.get(axis, 0))
            axes = value.axes if is_view else least
        order = [places[axis] for axis in axes if axis in places]
        units = [axis for axis, size in enumerate(source.shape) if size == 1]
        order = [value.order[axis] for axis in axes] if is_view else units + order
        result = self._permuted(value, order, [shape[axis] for axis in axes])
        if result.source is source:
            result = value
        return dataclasses.replace(Value.of(result.source, axes, *result.chain), fused=result.fused)

    def _permuted(self, value: Value, order: Sequence[int], shape: Sequence[int]) -> Value:
        sizes = value.source.shape
        long = [axis for axis in order if sizes[axis] > 1]
        if long != sorted(long):
            value = self.moved(steps.Transpose(tuple(order)), value)
        if value.source.shape != tuple(shape):
            keeps_channels = value.source.shape[-1] == shape[-1]
            value = self.moved(
                steps.Reshape(tuple(shape[1:])), value, keeps_channels=keeps_channels
            )
        return value

    def aligned(self, value: Value, *constants: Any) -> tuple[Any, ...]:
        """The value, then constants that broadcast against it in the file, laid out for it."""
        arrays = [known(each) for each in constants]
        shape = broadcast_shape(value.shape, *(each.shape for each in arrays))
        if math.prod(shape) != math.prod(value.shape):
            raise UnsupportedError("a constant is larger than the tensor that it applies to")
        value = dataclasses.replace(value, shape=shape)
        arrays = [each.ravel()[:1] if np.all(each == each.flat[0]) else each for each in arrays]
        if value.places is None and any(each.size > 1 for each in arrays):
            value = dataclasses.replace(self.arrange(value.with_batch_axis()), shape=shape)

        def laid_out(array: np.ndarray) -> np.ndarray:
            if array.size == 1:
                return array
            array, places = np.array(array, ndmin=len(shape)), value.places or {}
            sizes = np.ones(len(value.source.shape), int)
            sizes[list(places.values())] = [array.shape[axis] for axis in places]
            order = sorted(range(len(shape)), key=lambda axis: places.get(axis, 0))
            return array.transpose(order).reshape(sizes[np.argmax(sizes > 1) :])

        return value, *map(laid_out, arrays)

    def claim(self, name: str, value: Any) -> None:
        """Gives a tensor the file's name for it, if the current operator made its numbers."""
        is_plain = isinstance(value, Value) and (value.grid or not value.chain)
        if is_plain and value.source.name.rpartition("/")[0] == self.scope:
            is_output = name in self.model.outputs
            self._names.setdefault(value.source.name, f"{name}/codes" if is_output else name)

    def network(self, results: Sequence[Tensor]) -> Network:
        """The network whose outputs are `results`, under the file's names for them."""
        names = {each.name: each.name for each in self._inputs}
        for tensor, name in zip(results, self.model.outputs, strict=True):
            names.setdefault(tensor.name, name)
        names = self._names | names

        def renamed(tensor: Tensor) -> Tensor:
            name = names.get(tensor.name, tensor.name)
            if tensor.name in self._labels:
                return Tensor.on(name, tensor.shape, self._labels[tensor.name])
            return dataclasses.replace(tensor, name=name)

        nodes = tuple(
            Node(node.step, tuple(names.get(n, n) for n in node.inputs), renamed(node.output))
            for node in needed(self._nodes, [each.name for each in results])
        )
        outputs = tuple(names[each.name] for each in results)
        return Network(nodes, tuple(map(renamed, self._inputs)), outputs, self.target)
