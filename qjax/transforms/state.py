"""Copying a float model's weights and statistics, with what is shared still shared."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from qjax.targets import UnsupportedError
from qjax.transforms.reading.nodes import Norm, leaves_of
from qjax.transforms.reading.tracing import Variables
from qjax.transforms.reading.values import RESHAPES, Program, Value


class Copier:
    """Makes one new variable for each of the original's."""

    def __init__(self, variables: Variables) -> None:
        self._originals = variables
        self._copies: dict[str, tuple[object, nnx.Variable]] = {}

    def weight(self, value: Value, kind: type[nnx.Variable] | None = None) -> nnx.Variable:
        """The variable for a constant, or for a leaf in the layout that `value` gives it.

        It is of the original's kind unless that is given, or the model stops its gradient.
        """
        leaves = leaves_of([value])
        program = Program(leaves, value)
        if not leaves:
            return nnx.Variable(jnp.array(program()))
        path = leaves[0].params["path"]
        original = self._originals[path]
        moves = [(each.op, each.params) for each in program.body if each.op not in RESHAPES]
        if path not in self._copies:
            # A copy of its own, since a training step may donate it.
            array = jnp.array(program(jnp.asarray(original[...], leaves[0].dtype)), copy=True)
            kind = nnx.Variable if "stop_gradient" in program.ops else kind or type(original)
            keeps_axes = array.shape == original.shape and not moves and kind is type(original)
            copy = jax.tree.map(lambda _: array, original) if keeps_axes else kind(array)
            self._copies[path] = (value.shape, moves), copy
        layout, copy = self._copies[path]
        if layout != (value.shape, moves):
            raise UnsupportedError(
                f"{path} is shared with another layer that arranges it differently"
            )
        return copy

    def norm(self, norm: Norm | None) -> nnx.BatchNorm | None:
        """A stock batch norm. Statistics that training leaves alone are not `nnx.BatchStat`s."""
        if norm is None:
            return None
        (features,) = next(iter(norm.parts.values())).shape
        module = nnx.BatchNorm(
            features,
            momentum=norm.momentum or 0.0,
            epsilon=norm.epsilon,
            use_scale="scale" in norm.parts,
            use_bias="bias" in norm.parts,
            rngs=nnx.Rngs(0),
        )
        statistic: Any = nnx.Variable if norm.momentum is None else nnx.BatchStat
        module.mean, module.var = statistic(module.mean[...]), statistic(module.var[...])
        for role, part in norm.parts.items():
            is_statistic = role in ("mean", "var") and "var" in norm.parts
            setattr(module, role, self.weight(part, statistic if is_statistic else None))
        return module
