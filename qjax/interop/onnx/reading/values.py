"""What a tensor of the file can be while it is read: a constant, or a view of a node's result."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from qjax import steps
from qjax.formats import Format
from qjax.interop.errors import broadcast_shape, require
from qjax.network import Tensor
from qjax.qarray import Grid
from qjax.steps import Step
from qjax.targets import UnsupportedError

Axes = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Coded:
    """A quantized constant: `scale * (codes - zero_point)`, all three of one shape."""

    codes: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray
    format: Format

    @classmethod
    def of(cls, codes: Any, scale: Any, zero_point: Any, format: Format) -> "Coded":
        shape = broadcast_shape(codes.shape, np.shape(scale), np.shape(zero_point))
        codes, scale, zero_point = (
            np.broadcast_to(each, shape) for each in (codes, scale, zero_point)
        )
        return cls(codes, scale, zero_point, format)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape


@dataclasses.dataclass(frozen=True)
class Value:
    """A tensor of the file, which is `chain(source).transpose(order).reshape(shape)`.

    Neither the chain nor the layout costs a node until an operator needs it, so transposes cancel
    and a quantizer can turn the whole chain into thresholds.

    Attributes:
        shape: The shape in the file, for a batch of one.
        chain: Elementwise float steps. If `source` holds codes, the first dequantizes them; with
            no chain, the file's tensor holds the codes themselves.
        fused: Makes the codes of this value on a grid, as ONNX Runtime's integer operator would.
    """

    source: Tensor
    order: Axes
    shape: tuple[int, ...]
    chain: tuple[Step, ...] = ()
    fused: Callable[[Grid], Tensor] | None = None

    @classmethod
    def of(cls, source: Tensor, axes: Sequence[int] | None = None, *chain: Step) -> "Value":
        """The value that `Graph.arrange(value, axes)` would store as `source`."""
        order = tuple(np.argsort(range(len(source.shape)) if axes is None else axes).tolist())
        return cls(source, order, tuple(source.shape[axis] for axis in order), chain)

    @property
    def axes(self) -> Axes:
        """The file's axis that each axis of the source stands for, once it is arranged."""
        return tuple(np.argsort(self.order).tolist())

    @property
    def places(self) -> dict[int, int] | None:
        """The source's axis for each axis longer than 1, unless a reshape splits or joins them."""
        long = [axis for axis, size in enumerate(self.shape) if size > 1]
        stored = [axis for axis in self.order if self.source.shape[axis] > 1]
        is_same = [self.source.shape[a] for a in stored] == [self.shape[a] for a in long]
        return dict(zip(long, stored, strict=True)) if is_same else None

    @property
    def grid(self) -> Grid | None:
        """The grid of the source's codes, if the value is just those codes dequantized."""
        match self.chain:
            case (steps.Dequantize(grid=grid),):
                return grid
        return None

    @property
    def single_grid(self) -> Grid | None:
        """`grid`, if it has one scale and zero point."""
        return self.grid if self.is_uniform else None

    @property
    def is_codes(self) -> bool:
        return self.source.format is not None and not self.chain

    @property
    def is_uniform(self) -> bool:
        """Whether the chain treats all elements alike."""
        return all(leaf.size == 1 for leaf in jax.tree.leaves(self.chain))

    @property
    def is_per_channel(self) -> bool:
        """Whether the chain varies along the source's last axis at most."""
        return all(leaf.ndim <= 1 for leaf in jax.tree.leaves(self.chain))

    def with_batch_axis(self) -> "Value":
        """Puts the batch in front again, if the file has folded it into a longer axis."""
        is_there = self.shape[:1] == (1,)
        return self if is_there else dataclasses.replace(self, shape=(1, *self.shape))

    def over(self, source: Tensor, *chain: Step) -> "Value":
        """The same view of another tensor."""
        return Value(source, self.order, self.shape, chain)

    def then(self, *chain: Step) -> "Value":
        """The value after more float steps. With none, this just checks that it holds floats."""
        if self.is_codes:
            raise UnsupportedError("it works on integer tensors, which qjax only dequantizes")
        return self.over(self.source, *self.chain, *chain)


Known = np.ndarray | Coded


def known(operand: Any) -> np.ndarray:
    """The values of an input that must be constant."""
    if isinstance(operand, Value):
        raise UnsupportedError("it takes a computed tensor where qjax needs a constant")
    if isinstance(operand, Coded):
        return (operand.codes - operand.zero_point).astype(np.float32) * operand.scale
    require(operand is not None, "it lacks an input")
    return np.asarray(operand)


def scalar(operand: Any) -> np.ndarray:
    """An input that must be one constant number."""
    array = known(operand)
    require(array.size == 1, f"it takes a constant of shape {array.shape} for one number")
    return array.reshape(())


def rearranged(operand: Any, move: Callable[[np.ndarray], np.ndarray]) -> Known:
    """Moves the elements of a constant, which stays quantized if it is."""
    if isinstance(operand, Coded):
        codes, scale, zero_point = map(move, (operand.codes, operand.scale, operand.zero_point))
        return Coded(codes, scale, zero_point, operand.format)
    return move(known(operand))


def computed(operand: Any) -> Value:
    """An input that must depend on the model's own."""
    require(operand is not None, "it lacks an input")
    if not isinstance(operand, Value):
        raise UnsupportedError("it takes a constant where qjax needs a computed tensor")
    return operand


def channels_last(rank: int) -> Axes:
    return (0, *range(2, rank), 1) if rank > 1 else (0,)


def unit_grid(format: Format) -> Grid:
    return Grid(np.float32(1), np.int32(0), format)
