"""How readers and writers refuse a model."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from qjax.targets import UnsupportedError
from qjax.window import Window, WindowError

# XLA and the runtimes index with 32 bits.
MAX_ELEMENTS = 2**31 - 1


class InvalidModelError(ValueError):
    """The file is truncated, corrupt or contradicts itself."""


class UnsupportedModelError(UnsupportedError):
    """The model has nodes that qjax cannot load or save exactly.

    Attributes:
        nodes: The name of each such node, with the reason.
    """

    nodes: tuple[tuple[str, str], ...] = ()


class Refusals:
    """Collects the nodes that cannot be translated, so that one error names them all.

    Example:
        >>> from qjax.interop.errors import Refusals
        >>> refusals = Refusals()
        >>> with refusals.at("lstm_1", "LSTM"):
        ...     raise qjax.UnsupportedError("qjax has no such operation")
        >>> refusals.check("load this model")
        Traceback (most recent call last):
        qjax.interop.errors.UnsupportedModelError: cannot load this model, because of 1 node(s):
          'lstm_1' (LSTM): qjax has no such operation
    """

    def __init__(self) -> None:
        self._found: list[tuple[str, str, str]] = []

    @contextlib.contextmanager
    def at(self, name: str, kind: str) -> Iterator[None]:
        """Notes an `UnsupportedError` against a node, and carries on.

        An `InvalidModelError` ends the work at once, with the node's name added. Any other
        exception is a fault in qjax, and passes unchanged.
        """
        try:
            yield
        except InvalidModelError as error:
            raise InvalidModelError(f"node {name!r} ({kind}): {error}") from error
        except UnsupportedError as error:
            self._found.append((name, kind, str(error)))

    def check(self, action: str) -> None:
        """Raises `UnsupportedModelError` if any node was refused."""
        if self._found:
            lines = "".join(f"\n  {name!r} ({kind}): {why}" for name, kind, why in self._found)
            error = UnsupportedModelError(
                f"cannot {action}, because of {len(self._found)} node(s):{lines}"
            )
            error.nodes = tuple((name, why) for name, _, why in self._found)
            raise error


def require(condition: object, problem: str) -> None:
    """Raises `InvalidModelError` unless the file meets a condition of its format."""
    if not condition:
        raise InvalidModelError(problem)


def axis_of(axis: int, rank: int) -> int:
    """An axis from a file, counted from the front."""
    require(-rank <= axis < rank, f"axis {axis} does not exist in {rank} dimensions")
    return axis % rank


def broadcast_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    """The shape that a node's operands broadcast to."""
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    sizes = [set(column) - {1} or {1} for column in columns]
    require(all(len(each) == 1 for each in sizes), f"the shapes {shapes} do not broadcast")
    return checked_shape("result", [each.pop() for each in reversed(sizes)])


def checked_window(*geometry: Any) -> Window:
    """`Window.over`, for a geometry that a file gives."""
    try:
        return Window.over(*geometry)
    except WindowError as error:
        raise InvalidModelError(str(error)) from None


def checked_shape(name: str, shape: Sequence[int]) -> tuple[int, ...]:
    """The shape that a file gives a tensor, unless no tensor can have it."""
    sizes = tuple(map(int, shape[:65]))
    if (
        len(sizes) > 64
        or min(sizes, default=0) < 0
        or math.prod(filter(None, sizes)) > MAX_ELEMENTS
    ):
        raise InvalidModelError(f"tensor {name!r} has the impossible shape {sizes}")
    return sizes
