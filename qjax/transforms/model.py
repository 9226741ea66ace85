"""The module that `quantize_model` returns, and its float layers."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from qjax.arrays import as_array
from qjax.promotion import standard_promotion
from qjax.qarray import real_values
from qjax.steps import UNBOUNDED
from qjax.transforms.evaluation import evaluate, runs_whole
from qjax.transforms.reading.nodes import Node, Order, batch_first
from qjax.transforms.reading.values import Program


class Call(NamedTuple):
    """A layer's name, which is also that of its result, and the names of its inputs."""

    layer: str
    inputs: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a model's layers connect.

    Attributes:
        inputs: The name of each input array, and its shape without the batch.
        arguments: The pytree that the inputs form.
        results: The pytree that the outputs form.
    """

    inputs: tuple[tuple[str, tuple[int, ...]], ...]
    calls: tuple[Call, ...]
    outputs: tuple[str, ...]
    arguments: Any
    results: Any

    def run(self, call: Callable[..., Any], inputs: Sequence[Any]) -> list[Any]:
        """The outputs, from `call(name, *inputs)` for each layer in turn."""
        values = {name: x for (name, _), x in zip(self.inputs, inputs, strict=True)}
        for layer, sources in self.calls:
            values[layer] = call(layer, *(values[name] for name in sources))
        return [values[name] for name in self.outputs]


class QuantizedModel(nnx.Module):
    """A float model rebuilt from `qjax.layers`. It takes and returns real values, as that did.

    Attributes:
        layers: The layers by name. Rules, summaries and frozen networks use the same names.

    Example:
        >>> int8 = dict(weights=qjax.Int(8), activations=qjax.Int(8), target="litert")
        >>> model = nnx.Sequential(nnx.Linear(4, 2, rngs=nnx.Rngs(0)), nnx.relu)
        >>> list(qjax.quantize_model(model, jnp.ones((1, 4)), **int8).layers)
        ['input', 'layers/0']
    """

    def __init__(self, layers: Mapping[str, nnx.Module], plan: Plan) -> None:
        self.layers = nnx.data(dict(layers))
        self.plan = plan

    @standard_promotion
    def __call__(self, *inputs: Any) -> Any:
        arrays, structure = jax.tree.flatten(inputs)
        if structure != self.plan.arguments:
            raise TypeError(
                f"the model takes arguments like its example, {self.plan.arguments}, "
                f"got {structure}"
            )
        values = []
        for (_, shape), given in zip(self.plan.inputs, arrays, strict=True):
            array = as_array("each input", given)
            if array.shape[1:] != shape or not array.ndim:
                expected = ", ".join(["batch", *map(str, shape)])
                raise ValueError(
                    f"the model's input must have shape ({expected}), got {array.shape}"
                )
            values.append(jnp.asarray(array, jnp.float32))
        if runs_whole(self):
            return self.plan.results.unflatten(evaluate(self, values))
        outputs = self.plan.run(lambda name, *xs: self.layers[name](*xs), values)
        return self.plan.results.unflatten(real_values("the model's result", y) for y in outputs)


class Float(nnx.Module):
    """A node of the original model, run in float32. Its inputs have the batch first.

    Attributes:
        weights: Its variables, by their paths in the original.
        gives: The order of the axes of its result.
    """

    def __init__(
        self, node: Node, weights: Mapping[str, nnx.Variable], norm: nnx.BatchNorm | None
    ) -> None:
        self.weights, self.norm, self.clip = nnx.data(dict(weights)), nnx.data(norm), node.clip
        self.gives: Order = (norm and (node.gives or node.takes)) or batch_first(node.result)
        self.program = Program([*node.sources, *node.leaves], node.result)

    def __call__(self, *inputs: Any) -> jax.Array:
        sources, leaves = (
            self.program.arguments[: len(inputs)],
            self.program.arguments[len(inputs) :],
        )
        arrays = [
            real_values("x", x).transpose(inverse(batch_first(source))).astype(source.dtype)
            for x, source in zip(inputs, sources, strict=True)
        ]
        arrays += [self.weights[leaf.params["path"]][...] for leaf in leaves]
        rows = sources[0].shape_at(1)[sources[0].batch_axes[0]]
        y = self.program(*arrays, batch=inputs[0].shape[0] // rows)
        y = y.transpose(self.gives).astype(jnp.float32)
        if self.norm:
            is_fixed = not isinstance(self.norm.mean, nnx.BatchStat)
            y = self.norm(y, use_running_average=is_fixed or None)
        return y if self.clip == UNBOUNDED else jnp.clip(y, *self.clip)


class Apply(nnx.Module):
    """A function without state, such as a move of floats."""

    def __init__(self, function: Any) -> None:
        self.function = nnx.static(function)

    def __call__(self, x: Any) -> Any:
        return self.function(x)


def inverse(order: Sequence[int]) -> Order:
    return tuple(np.argsort(order).tolist())
