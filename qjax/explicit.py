"""Operands on a mesh with explicit axes, where a sharding is part of an array's type.

JAX refuses to slice, contract or reshape most sharded axes there. Ops and layers therefore gather
every axis but the batch before they start.
"""

from typing import Any, TypeVar

import jax

Tree = TypeVar("Tree")


def is_sharded(tree: object) -> bool:
    """Whether any array in `tree` is split over an explicit axis."""
    return any(isinstance(x, jax.Array) and any(_spec(x)) for x in jax.tree.leaves(tree))


def replicated(tree: Tree) -> Tree:
    """`tree` with each explicitly sharded array replicated."""
    if not is_sharded(tree):
        return tree
    return jax.tree.map(lambda x: _resharded(x, x, None) if is_sharded(x) else x, tree)


def by_batch(tree: Tree) -> Tree:
    """Shards the arrays of highest rank alike on the batch axis, and replicates all else."""
    if not is_sharded(tree):
        return tree
    arrays = [each for each in jax.tree.leaves(tree) if isinstance(each, jax.Array)]
    rank = max(each.ndim for each in arrays)

    def has_batch(x: object) -> bool:
        return isinstance(x, jax.Array) and x.ndim == rank > 1 and x.shape[0] != 1

    # The first array that is sharded on its batch axis decides the mesh axes for all.
    leader = next((x for x in arrays if has_batch(x) and _spec(x)[0]), None)
    if leader is None:
        return replicated(tree)
    names = _spec(leader)[0]
    return jax.tree.map(
        lambda x: _resharded(x, leader, names) if has_batch(x) else replicated(x), tree
    )


def gather(table: jax.Array, index: jax.Array) -> jax.Array:
    """`table[index]` for a 1-D table and indices inside it, sharded as the indices are."""
    sharding = jax.typeof(index).sharding if is_sharded(index) else None
    return table.at[index].get(mode="promise_in_bounds", out_sharding=sharding)


def _spec(x: jax.Array) -> jax.P:
    return jax.typeof(x).sharding.spec


def _resharded(x: jax.Array, like: jax.Array, names: object) -> jax.Array:
    """`x` on the mesh of `like`, with its first axis split over `names`."""
    spec = jax.P(names, *[None] * (x.ndim - 1))
    if _spec(x) == spec:
        return x
    sharding: Any = (
        jax.typeof(like).sharding if isinstance(like, jax.core.Tracer) else like.sharding
    )
    return jax.reshard(x, jax.NamedSharding(sharding.mesh, spec))
