"""Running a large batch on a CPU a slice at a time, so that activations stay in its cache."""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.arrays import is_traced, runs_on_one_cpu
from qjax.network.execution import execute
from qjax.network.graph import Node, needed
from qjax.steps import Function

# The size of a slice's largest tensor. From 32 MB, the C library also maps memory anew each call.
_SLICE_BYTES = 12 * 2**20


def execute_in_slices(
    nodes: Sequence[Node], feeds: Mapping[str, jax.Array], names: Sequence[str]
) -> tuple[jax.Array, ...]:
    """The results of `execute`."""
    batches, nodes = {each.shape[0] for each in feeds.values()}, needed(nodes, names, feeds)
    if len(batches) != 1 or not isinstance(batch := batches.pop(), int) or not _can_slice(nodes):
        return execute(nodes, feeds, names)
    largest = max((math.prod(n.output.shape) * n.output.dtype.itemsize for n in nodes), default=0)
    count = min(batch * largest // _SLICE_BYTES, batch // 2)
    if count < 2:
        return execute(nodes, feeds, names)
    size = math.ceil(batch / count)

    def run(start: jax.Array) -> tuple[jax.Array, ...]:
        # The last slice steps back to be full.
        sliced = {name: lax.dynamic_slice_in_dim(x, start, size) for name, x in feeds.items()}
        return execute(nodes, sliced, names)

    def join(slices: jax.Array) -> jax.Array:
        if slices.shape[1] != size:  # No input decides it.
            return slices[0]
        return jnp.concatenate([lax.collapse(slices[:-1], 0, 2), slices[-1, -batch % size :]])

    return tuple(map(join, lax.map(run, np.arange(0, batch, size, dtype=np.int32))))


def _can_slice(nodes: Sequence[Node]) -> bool:
    """Several devices would share the batch, and traced weights would be packed for each slice."""
    return (
        runs_on_one_cpu()
        and not is_traced(nodes)
        and all(node.output.shape[:1] == (1,) for node in nodes)
        and not any(isinstance(node.step, Function) for node in nodes)
    )
