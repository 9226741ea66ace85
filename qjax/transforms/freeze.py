"""From a trained model to a `Network`, by tracing it for one example."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from qjax import jaxprs, steps
from qjax.arrays import is_integer
from qjax.formats import format_of
from qjax.layers.base import Layer, execute
from qjax.layers.recording import layer_p
from qjax.network import Network, Node, Signature, Tensor, needed
from qjax.promotion import standard_promotion
from qjax.qarray import Grid, QArray
from qjax.steps import host
from qjax.transforms.between import (
    Pending,
    float_chain,
    function_of,
    is_float_join,
    move_of,
    varies,
)
from qjax.transforms.model import QuantizedModel
from qjax.transforms.traced import TracedModel


@standard_promotion
def freeze(model: Callable[..., Any], *examples: Any) -> Network:
    """The integer network that gives the codes of `model` in evaluation mode, at any batch size.

    The code between layers counts. Reshapes, transposes, slices, `ops.max_pool` and float
    arithmetic with constants become steps that files can hold. Anything else is kept as a
    traced function, which must treat each example alone and alike in any batch. A returned
    `QArray` is dequantized. The model is not changed.

    Args:
        model: An `nnx.Module` or any function that calls `qjax.layers`, such as a Linen `apply`.
        examples: The model's arguments, or one tuple of them: arrays with the batch first, or
            pytrees of them. Only shapes and types are read.

    Returns:
        A network that takes and returns the same pytrees as the model. It also takes the
        leaves as separate arguments.

    Example:
        >>> model = nnx.Sequential(qjax.layers.Quantize(target="litert", range=(0, 255)))
        >>> qjax.freeze(model, jnp.zeros((1, 2)))(jnp.array([[7.3, 300.0]])).tolist()
        [[7.0, 255.0]]
    """
    if len(examples) == 1 and isinstance(examples[0], tuple):
        examples = examples[0]
    source, builder = TracedModel(model, examples), _Builder()
    traced, structure = source.at(1)
    inputs = [builder.input(aval) for aval in traced.in_avals]
    results = _walk(traced, inputs, builder.apply)
    outputs = tuple(builder.tensor(value).name for value in results)
    if len(builder.targets) != 1:
        raise ValueError(
            f"model must call layers of exactly one target, got {sorted(builder.targets)}; "
            f"qjax.quantize_model makes such a model from a float one"
        )
    # quantize_model has checked its own.
    if type(model) is not QuantizedModel:
        source.require_separate_examples()
    signature = Signature(jax.tree.structure(examples), source.dtypes, structure)
    nodes, (target,) = tuple(needed(builder.nodes, outputs)), builder.targets
    return Network(nodes, tuple(builder.inputs.values()), outputs, target, signature)


def _walk(closed: Any, arguments: Sequence[Any], apply: Callable[..., Sequence[Any]]) -> list[Any]:
    """Interprets a jaxpr by `apply(equation, inputs)`, going into the functions that it calls."""

    def inline(equation: Any, inputs: list[Any]) -> Sequence[Any]:
        name, params = equation.primitive.name, equation.params
        is_call = name in ("jit", "checkpoint", "remat2") or "call_jaxpr" in params
        if is_call and not _is_dequantize(equation):
            return _walk(params.get("call_jaxpr") or params["jaxpr"], inputs, apply)
        if name in ("stop_gradient", "copy", "sharding_constraint", "name"):
            return inputs
        return apply(equation, inputs)

    return jaxprs.interpret(closed, arguments, inline)


class _Builder:
    """Collects nodes. A value is a `Tensor`, a `Pending` or a known array."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.inputs: dict[str, Tensor] = {}
        self.targets: set[str] = set()
        self.names: set[str] = set()
        self.order = itertools.count()

    def input(self, aval: Any) -> Tensor:
        name, format = self.unique("x"), format_of(aval.dtype) if is_integer(aval) else None
        return self.inputs.setdefault(name, Tensor(name, aval.shape, format))

    def apply(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        if equation.primitive is layer_p:
            layer, arguments = jax.tree.unflatten(equation.params["structure"], inputs)
            return jax.tree.leaves(self.call_layer(layer, arguments))
        if layer_p.name in str(equation.params):
            raise ValueError(
                f"the model calls a layer inside {equation.primitive.name}, which a frozen "
                f"network cannot hold; use a Python loop or condition"
            )
        if not varies(inputs):
            return jaxprs.bind(equation, inputs)
        # A reader may have given an input its grid since then.
        inputs = [self.inputs.get(x.name, x) if isinstance(x, Tensor) else x for x in inputs]
        (x, *rest), shape = inputs, equation.outvars[0].aval.shape
        if _is_dequantize(equation) and not varies(rest) and math.prod(np.shape(rest[0])[:-1]) == 1:
            grid = Grid(rest[0], rest[1], format_of(equation.invars[0].aval.dtype))
            x = self.tensor(x, grid)
            dequantize = steps.Dequantize.build(Grid(grid.scale, grid.zero_point, x.grid.format))
            return [self.add(dequantize, [x], shape, None)]
        if is_float_join(equation, inputs):
            join = steps.Concatenate(equation.params["dimension"])
            return [self.add(join, list(map(self.tensor, inputs)), shape, None)]
        if (
            isinstance(x, Tensor)
            and isinstance(x.scale, float)
            and (step := move_of(equation, rest))
        ):
            return [self.add(step, [x], shape, x.grid if x.format else None)]
        return [
            Pending(next(self.order), equation, inputs, n) for n in range(len(equation.outvars))
        ]

    def call_layer(self, layer: Layer, arguments: Sequence[Any]) -> QArray:
        self.targets |= {layer.target} - {None}
        if varies(jax.tree.leaves(layer)):
            raise ValueError(f"the parameters of {layer.label} must not depend on the input")
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(layer)):
            raise ValueError(f"{layer.label} holds NaN or infinity; did its training diverge?")
        if layer.output:
            layer.output.require_set(layer.label)
        if not varies(jax.tree.leaves(arguments)):
            return layer.exact(execute, *arguments)
        name = self.unique(layer.name or _snake_case(layer))

        def run(step: steps.Step, grid: Grid | None, *inputs: Any) -> Any:
            tensors = [x.codes if isinstance(x, QArray) else x for x in inputs]
            types = (jax.ShapeDtypeStruct(each.shape, each.dtype) for each in tensors)
            shape = jax.eval_shape(lambda *values: step(*values), *types).shape
            tensor = self.add(step, tensors, shape, grid, name)
            return tensor if grid is None else QArray(tensor, grid)

        inputs = [
            QArray(self.tensor(x.codes, x.grid), x.grid)
            if isinstance(x, QArray)
            else self.tensor(x)
            for x in arguments
        ]
        start = len(self.nodes)
        result = layer.exact(run, *inputs)
        # The tensor that it returns may be an input, or come from any of its steps.
        tensor = self.tensor(result.codes, result.grid)
        if len(self.nodes) > start and (last := self.nodes[-1]).output is tensor:
            tensor = dataclasses.replace(tensor, name=name)
            self.nodes[-1] = dataclasses.replace(last, output=tensor)
        return QArray(tensor, result.grid)

    def tensor(self, value: Any, grid: Grid | None = None) -> Tensor:
        """The tensor that holds `value`, whose reader says which grid it is on."""
        if isinstance(value, Tensor):
            return self.relabelled(self.inputs.get(value.name, value), grid)
        if not isinstance(value, Pending):
            return self.add(steps.Constant(np.asarray(value)), [], np.shape(value), grid)
        if value.tensor is None:
            aval = value.equation.outvars[value.index].aval
            if grid is None and is_integer(aval):
                grid = Grid(1.0, 0, format_of(aval.dtype))
            if chain := float_chain(value):
                tensor, links = chain
                for step, shape in links:
                    value.tensor = tensor = self.add(step, [tensor], shape, None)
                return tensor
            value.tensor = self.add(*function_of(value), aval.shape, grid)
        return self.relabelled(value.tensor, grid)

    def relabelled(self, tensor: Tensor, grid: Grid | None) -> Tensor:
        """The same codes, recorded as lying on `grid`. Files store a tensor's scale with it."""
        if grid is None or tensor.format is None or host.same_grid(tensor.grid, grid):
            return tensor
        if tensor.name in self.inputs and not any(tensor.name in n.inputs for n in self.nodes):
            self.inputs[tensor.name] = Tensor.on(tensor.name, tensor.shape, grid)
            return self.inputs[tensor.name]
        format, step = tensor.format, steps.Step()
        if format.bits > 16:
            step = steps.Reshape(tensor.shape[1:])
        else:
            step = steps.Table.of_entries(host.codes_of(format).astype(format.dtype), format)
        return self.add(step, [tensor], tensor.shape, Grid(grid.scale, grid.zero_point, format))

    def add(
        self,
        step: steps.Step,
        inputs: Sequence[Tensor],
        shape: tuple[int, ...],
        grid: Grid | None,
        owner: str | None = None,
    ) -> Tensor:
        """Appends a node, named after the layer that it is part of or else after what it reads."""
        owners = [owner] if owner else [each.name for each in inputs[:1]]
        name = self.unique("/".join([*owners, _snake_case(step)]))
        output = Tensor(name, shape) if grid is None else Tensor.on(name, shape, grid)
        self.nodes.append(Node(step, tuple(each.name for each in inputs), output))
        return output

    def unique(self, name: str) -> str:
        candidates = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(1)))
        self.names.add(name := next(each for each in candidates if each not in self.names))
        return name


def _is_dequantize(equation: Any) -> bool:
    return equation.primitive.name == "jit" and equation.params["name"] == "_dequantize"


def _snake_case(instance: Any) -> str:
    name = type(instance).__name__
    return "".join(f"_{c.lower()}" if c.isupper() else c for c in name).lstrip("_")
