"""Keeping a function that was compiled for a model's weights for as long as they stay the same."""

import operator
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

import jax
from flax import nnx

from qjax.arrays import is_traced

Model = TypeVar("Model", bound=nnx.Module)
Compiled = TypeVar("Compiled")

# Weights that serve fewer calls than this do not repay a compilation.
_ENOUGH_CALLS = 16


class _Snapshot(Generic[Compiled]):
    """The objects that a model held at one time.

    Attributes:
        brief: How many snapshots in a row before this one served too few calls.
    """

    def __init__(self, model: nnx.Module, brief: int) -> None:
        nodes = [node for _, node in nnx.iter_graph(model)]
        holders = [vars(node) for node in nodes if isinstance(node, nnx.Module)]
        holders += [node for node in nodes if isinstance(node, dict)]
        self.places = [(each, key) for each in holders for key in each if not key.startswith("_")]
        self.variables = [node for node in nodes if isinstance(node, nnx.Variable)]
        self.contents, self.brief, self.calls = self._read(), brief, 0
        self.compiled: Compiled | None = None
        # NumPy arrays can change in place, and sharded ones would not stay so as constants.
        self.is_constant = all(
            isinstance(x, jax.Array) and not is_traced(x) and len(x.devices()) == 1
            for x in self.contents[len(self.places) :]
        )

    def is_current(self) -> bool:
        return all(map(operator.is_, self.contents, self._read()))

    def _read(self) -> list[object]:
        attributes = [holder.get(key) for holder, key in self.places]
        return attributes + [variable.get_raw_value() for variable in self.variables]


class WhileUnchanged(Generic[Model, Compiled]):
    """Calls `build` on a copy of a model, and again only once the model has changed."""

    def __init__(self, build: Callable[[Model], Compiled]) -> None:
        self._build = build
        self._snapshots = weakref.WeakKeyDictionary[Model, _Snapshot[Compiled]]()

    def __call__(self, model: Model) -> Compiled | None:
        """The result for this model, or `None` while it changes too often to be worth one."""
        last = snapshot = self._snapshots.get(model)
        if snapshot is None or not snapshot.is_current():
            brief = last.brief + 1 if last and last.calls < _ENOUGH_CALLS else 0
            snapshot = self._snapshots[model] = _Snapshot(model, brief)
        snapshot.calls += 1
        is_worthwhile = snapshot.brief < 2 or snapshot.calls >= _ENOUGH_CALLS
        if snapshot.compiled is None and snapshot.is_constant and is_worthwhile:
            snapshot.compiled = self._build(nnx.clone(model))
        return snapshot.compiled
