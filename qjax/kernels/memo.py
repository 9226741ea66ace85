"""Caches for eager calls, such as that of values derived from an array of weights."""

import dataclasses
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import numpy as np

from qjax.arrays import Array, is_traced

Result = TypeVar("Result")

_traces = itertools.count()
# Each retrace takes the next number. It is in the shape, which is read without a device sync.
_trace_number = jax.jit(lambda: np.zeros((0, next(_traces)), np.int8))


def eager_context() -> int | None:
    """A number that changes with any setting that would make `jax.jit` trace again.

    It is `None` inside a staging trace, such as that of `jax.jit`.
    """
    number = _trace_number()
    return None if isinstance(number, jax.core.Tracer) else number.shape[1]


class Recent(dict[Hashable, Any]):
    """A dictionary that drops its oldest entry when it is full."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.lock = capacity, threading.Lock()

    def add(self, key: Hashable, value: Result) -> Result:
        with self.lock:
            self[key] = value
            if len(self) > self.capacity:
                del self[next(iter(self))]
        return value


@dataclasses.dataclass
class _Owner:
    """An array's cached results and, to detect mutation, a snapshot of a NumPy array's bytes."""

    reference: weakref.ref[Any]
    contents: tuple[Any, ...]
    results: Recent


_owners: dict[int, _Owner] = {}


def derived(array: Array, key: Hashable, derive: Callable[[], Result]) -> Result:
    """`derive()`, cached in eager calls until `array` is freed or mutated.

    The result must depend on `array` and `key` alone, and must not be a view of `array`.
    """
    if not isinstance(array, Array) or is_traced(array) or (context := eager_context()) is None:
        return derive()
    contents: tuple[Any, ...] = ()
    if isinstance(array, np.ndarray):
        contents = (array.shape, array.dtype, np.ravel(array).view(np.uint8).data)
    number, forget = id(array), _owners.pop
    if (owner := _owners.get(number)) is None or owner.contents != contents:
        # A bytearray compares with a buffer by `memcmp`.
        copy = contents and (*contents[:-1], bytearray(contents[-1]))
        reference = weakref.ref(array, lambda _: forget(number, None))
        owner = _owners[number] = _Owner(reference, copy, Recent(16))
    result = owner.results.get((key, context))
    return owner.results.add((key, context), derive()) if result is None else result
