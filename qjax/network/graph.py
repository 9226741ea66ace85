"""The tensors and nodes that a frozen network is made of."""

import dataclasses
from collections.abc import Container, Iterable, Sequence

import jax
import numpy as np

from qjax.formats import Format, format_of
from qjax.qarray import Grid
from qjax.steps.base import Step, static

Floats = float | tuple[float, ...]


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A named value in a network.

    Attributes:
        shape: The shape for one example, batch axis included; that axis grows with the batch.
        format: The codes that it holds, or `None` if it holds float32.
        scale: The real distance between adjacent codes, or a tuple of them along the last axis.
        zero_point: The code that stands for zero.
    """

    name: str
    shape: tuple[int, ...]
    format: Format | None = None
    scale: Floats = 1.0
    zero_point: int = 0

    @classmethod
    def on(cls, name: str, shape: Sequence[int], grid: Grid) -> "Tensor":
        """A tensor of codes on a grid whose values are known."""
        scales = np.asarray(grid.scale, np.float32).ravel().tolist()
        scale = scales[0] if len(scales) == 1 else tuple(scales)
        return cls(name, tuple(shape), grid.format, scale, np.asarray(grid.zero_point).item())

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32) if self.format is None else self.format.dtype

    @property
    def fills_dtype(self) -> bool:
        """Whether every value of its dtype is valid."""
        return self.format is None or self.format == format_of(self.dtype)

    @property
    def grid(self) -> Grid:
        if self.format is None:
            raise ValueError(f"tensor {self.name!r} holds floats, so it has no grid")
        return Grid(np.asarray(self.scale, np.float32), np.int32(self.zero_point), self.format)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A step, the names of the tensors that it reads, and the tensor that it produces."""

    step: Step
    inputs: tuple[str, ...] = static()
    output: Tensor = static()


def needed(nodes: Sequence[Node], names: Iterable[str], given: Container[str] = ()) -> list[Node]:
    """The nodes that the named tensors depend on, in order, stopping at the `given` ones."""
    found, wanted = [], set(names)
    for node in reversed(nodes):
        if node.output.name in wanted and node.output.name not in given:
            found.append(node)
            wanted.update(node.inputs)
    return found[::-1]
