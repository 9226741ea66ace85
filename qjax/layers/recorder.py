"""Building layers' steps first and running them afterwards, as a frozen network runs them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from qjax import kernels
from qjax.arrays import Array, is_traced
from qjax.callbacks import with_one_host_call
from qjax.network import Node, Tensor
from qjax.network.execution import execute
from qjax.qarray import Grid, QArray
from qjax.steps import Step


class Recorder:
    """A `Run` that collects nodes. A `Tensor` stands for each array, or for a `QArray`'s codes."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def __call__(self, step: Step, grid: Grid | None, *inputs: Tensor | QArray) -> Tensor | QArray:
        tensors = list(map(_codes, inputs))
        types = (jax.ShapeDtypeStruct(each.shape, each.dtype) for each in tensors)
        shape = jax.eval_shape(lambda *arrays: step(*arrays), *types).shape
        output = Tensor(str(len(self.nodes)), shape, grid.format if grid else None)
        self.nodes.append(Node(step, tuple(each.name for each in tensors), output))
        return QArray(output, grid) if grid else output


def run_steps(
    build: Callable[..., Sequence[Tensor | QArray]], state: object, inputs: Sequence[Array | QArray]
) -> list[Any]:
    """Computes `build(run, *inputs)`, which hands steps to `run`. It gives no gradient.

    `state` holds all the arrays that `build` reads. If they and the inputs' grids are known, the
    steps are constants of the compiled function. Otherwise one host call derives them all.
    """
    feeds = {f"input {n}": _codes(x) for n, x in enumerate(inputs)}
    tensors = [
        QArray(Tensor(name, x.shape, x.format), x.grid)
        if isinstance(x, QArray)
        else Tensor(name, x.shape)
        for name, x in zip(feeds, inputs, strict=True)
    ]
    names: list[str] = []

    def record() -> tuple[list[Node], list[Grid | None]]:
        results = build(run := Recorder(), *tensors)
        names.extend(_codes(each).name for each in results)
        return run.nodes, [each.grid if isinstance(each, QArray) else None for each in results]

    if is_traced(state, tensors):
        nodes, grids = with_one_host_call(record)
    else:
        with jax.core.eval_context():
            nodes, grids = record()

    leaves, structure = jax.tree.flatten(nodes)
    traced = {n: leaf for n, leaf in enumerate(leaves) if is_traced(leaf)}

    def run_nodes(*arrays: jax.Array) -> Sequence[jax.Array]:
        given = dict(zip(traced, arrays[len(feeds) :], strict=True))
        own = jax.tree.unflatten(structure, (given.get(n, x) for n, x in enumerate(leaves)))
        return execute(own, dict(zip(feeds, arrays, strict=False)), names)

    arrays = *map(jnp.asarray, feeds.values()), *traced.values()
    results = kernels.by_example(run_nodes, shared=len(traced))(*arrays)
    return [QArray(x, grid) if grid else x for x, grid in zip(results, grids, strict=True)]


def _codes(x: Array | Tensor | QArray) -> Any:
    return x.codes if isinstance(x, QArray) else x
