"""The network that grows as a file's operators are read.

A network's first axis is the batch, but a file's tensors may have any shape. One whose first axis
is not the batch, or is worked along, is *lifted*: in the network it has an extra axis in front.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence

from qjax import steps
from qjax.interop.errors import InvalidModelError, broadcast_shape, checked_shape
from qjax.interop.tflite.model import FileTensor, Model
from qjax.network import Node, Tensor
from qjax.targets import UnsupportedError

Shape = tuple[int, ...]


class Reading:
    """Nodes so far, and the network's tensor for each of the file's.

    Attributes:
        batch: The batch size that the file was saved with.
        shared: The inputs that have no batch axis, and so serve every example.
    """

    def __init__(self, model: Model, target: str) -> None:
        self.target = target
        self.batch = math.prod(max((each.shape for each in model.inputs), key=len)[:1])
        self.shared = {each for each in model.inputs if each.shape[:1] != (self.batch,)}
        self.nodes: dict[str, Node] = {}
        self.values: dict[FileTensor, Tensor] = {}
        self._names = {each.name for each in model.tensors}

    def fresh(self, name: str) -> str:
        """A name like `name` that no tensor has."""
        while name in self._names:
            name = f"{name}{len(self._names)}"
        self._names.add(name)
        return name

    def add(self, step: steps.Step, inputs: Iterable[Tensor], output: Tensor) -> Tensor:
        self.nodes[output.name] = Node(step, tuple(each.name for each in inputs), output)
        return output

    def describe(self, tensor: FileTensor, shape: Shape) -> Tensor:
        """The network's account of a file's tensor."""
        if 0 in shape:
            raise UnsupportedError(f"tensor {tensor.name!r} is empty")
        if tensor.format and tensor.scale.size:
            return Tensor.on(tensor.name, shape, tensor.grid)
        return Tensor(tensor.name, shape, tensor.format)

    def per_example(self, shape: Shape, lift: bool = False) -> Shape:
        """The shape in the network of a tensor that has `shape` in the file."""
        if not self.lifts(shape) and not lift:
            return (1, *shape[1:])
        if self.batch == 1:
            return (1, *shape)
        if not shape or shape[0] % self.batch:
            raise UnsupportedError(f"shape {shape} mixes the {self.batch} examples of a batch")
        return (1, shape[0] // self.batch, *shape[1:])

    def lifts(self, shape: Shape, axes: Iterable[int] = ()) -> bool:
        """Whether work along `axes` of such a tensor needs it lifted."""
        if 0 in axes and self.batch > 1:
            raise UnsupportedError(f"it works across the {self.batch} examples of a batch")
        return 0 in axes or shape[:1] != (self.batch,)

    def fetch(self, tensor: FileTensor, shape: Shape | None = None, lift: bool = False) -> Tensor:
        """The value of `tensor` as if the file had reshaped it to `shape`."""
        shape = tensor.shape if shape is None else shape
        if tensor.data is not None:
            if self.batch > 1 and shape[:1] != (1,):
                raise UnsupportedError(f"constant {tensor.name!r} has a batch axis")
            value = tensor.data.reshape((1,) * lift + shape)
            found = self.describe(tensor, value.shape)
            found = dataclasses.replace(found, name=self.fresh(tensor.name))
            return self.add(steps.Constant(value.astype(found.dtype)), [], found)
        if tensor in self.shared:
            raise UnsupportedError(f"input {tensor.name!r} has no batch axis")
        if tensor.obstacle:
            raise UnsupportedError(f"tensor {tensor.name!r} {tensor.obstacle}")
        if tensor not in self.values:
            raise InvalidModelError(f"it reads tensor {tensor.name!r}, which nothing has written")
        return self._reshaped(self.values[tensor], self.per_example(shape, lift))

    def broadcast(self, tensors: Sequence[FileTensor]) -> tuple[list[Tensor], Shape]:
        """The operands of an elementwise operator, and the shape of its result."""
        shape = broadcast_shape(*(each.shape for each in tensors))
        lift, operands = self.lifts(shape), []
        has_batch = any(each.data is None and each not in self.shared for each in tensors)
        for tensor in tensors:
            padded = (1,) * (len(shape) - len(tensor.shape)) + tensor.shape
            if tensor in self.shared and has_batch and (lift or padded[0] == 1):
                operands.append(self.values[tensor])
            elif tensor.data is None and self.batch > 1 and padded[:1] != shape[:1]:
                raise UnsupportedError("it broadcasts along the batch")
            else:
                operands.append(self.fetch(tensor, padded, lift))
        return operands, shape

    def emit(
        self,
        step: steps.Step,
        inputs: Sequence[Tensor],
        output: FileTensor,
        shape: Shape,
        lift: bool = False,
        reshape: Shape | None = None,
    ) -> None:
        """Makes `output` the result of `step`, which has `shape` until it is given `reshape`."""
        self.settle(output, shape if reshape is None else reshape)
        final = self.describe(output, self.per_example(output.shape))
        made = dataclasses.replace(final, shape=self.per_example(shape, lift))
        if made != final:
            inputs = [self.add(step, inputs, dataclasses.replace(made, name=self.fresh(made.name)))]
            step = steps.Reshape(final.shape[1:])
        self.values[output] = self.add(step, inputs, final)

    def settle(self, output: FileTensor, shape: Shape) -> None:
        """Records the shape that an operator gives `output`, which the file must not contradict."""
        if output in self.values or output.data is not None:
            raise InvalidModelError(f"it writes tensor {output.name!r}, which has a value already")
        stated = output.shape or shape
        if len(stated) != len(shape) or any(
            size != shape[axis] for axis, size in enumerate(stated) if axis not in output.dynamic
        ):
            raise InvalidModelError(f"it gives {output.name!r} the shape {shape}, not {stated}")
        output.shape = checked_shape(output.name, shape)

    def _reshaped(self, tensor: Tensor, shape: Shape) -> Tensor:
        if tensor.shape == shape:
            return tensor
        output = dataclasses.replace(tensor, name=self.fresh(tensor.name), shape=shape)
        return self.add(steps.Reshape(shape[1:]), [tensor], output)


def require_alike(*tensors: FileTensor) -> None:
    """Operators that copy codes must not change what they mean."""
    if (
        len({(each.format, *each.scale.tolist(), *each.zero_point.tolist()) for each in tensors})
        > 1
    ):
        raise UnsupportedError("its tensors differ in type, scale or zero point")
