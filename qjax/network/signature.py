"""The pytree structures and dtypes of a frozen network's arguments and results."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from qjax.network.graph import Tensor


@dataclasses.dataclass(frozen=True)
class Signature:
    """The calling convention of the model that a network was frozen from.

    Attributes:
        arguments: The tuple of its arguments, whose leaves are the network's inputs.
        dtypes: The type of each leaf in the example.
        results: What it returns, whose leaves are the network's outputs.
    """

    arguments: PyTreeDef
    dtypes: tuple[np.dtype, ...]
    results: PyTreeDef

    def leaves(self, arguments: tuple[Any, ...]) -> Sequence[Any]:
        """Flattens arguments that have the model's structure, or that are flat already."""
        if self.arguments == _flat(len(self.dtypes)):
            return arguments
        leaves, structure = jax.tree.flatten(arguments)
        if structure not in (self.arguments, _flat(len(leaves))):
            raise TypeError(f"the network takes arguments like {self.arguments}, got {structure}")
        return leaves

    def real_leaves(self, arguments: tuple[Any, ...], inputs: Sequence[Tensor]) -> Sequence[Any]:
        """`leaves`, cast to float32 where the model took integers, such as pixels, as values."""
        leaves = list(self.leaves(arguments))
        for n, (leaf, dtype, tensor) in enumerate(zip(leaves, self.dtypes, inputs, strict=False)):
            if dtype.kind in "biu" and tensor.format is None and hasattr(leaf, "astype"):
                leaves[n] = leaf.astype(np.float32)
        return leaves


@functools.cache
def _flat(count: int) -> PyTreeDef:
    return jax.tree.structure((0,) * count)
