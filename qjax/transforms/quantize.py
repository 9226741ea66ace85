"""`quantize_model`: building layers for the nodes of a float model."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from qjax import layers, steps, targets
from qjax.arrays import as_array
from qjax.formats import Format
from qjax.promotion import standard_promotion
from qjax.qarray import QArray
from qjax.transforms.model import Apply, Call, Float, Plan, QuantizedModel
from qjax.transforms.reading.graph import MOVES, Graph, read, readers, unused
from qjax.transforms.reading.nodes import Node, Order, batch_first
from qjax.transforms.rules import Rule, assign, require_formats
from qjax.transforms.state import Copier


@standard_promotion
def quantize_model(
    model: Any,
    example: Any,
    *,
    weights: Format,
    activations: Format,
    target: str,
    inputs: Format | None = None,
    rules: Mapping[str, Rule] | None = None,
    params: Any = None,
    rngs: nnx.Rngs | None = None,
) -> QuantizedModel:
    """Rebuilds a float model from quantized layers, with copies of its weights and statistics.

    Args:
        model: An NNX module, a Linen module or a function `model(params, *inputs)`.
        example: An input with the batch as its first axis, or a tuple of the model's arguments.
            Only shapes and types matter.
        weights: The format of kernels.
        activations: The format of the layers' results. The model's outputs, and results that
            only enter a table, a norm or a float layer, get at least 8 bits.
        target: The runtime whose codes to give.
        inputs: The format of the model's inputs: 8 bits, or `activations` if that is as wide.
        rules: A `Rule` for each layer path or glob pattern; later ones win. A path also matches
            all that lies under it.
        params: The variables of a Linen module, or the first argument of a function.
        rngs: The source of dropout masks; by default `nnx.Rngs(0)`.

    Returns:
        A module whose ranges `calibrate` or training will set. It is in evaluation mode if
        `model` is an NNX module in that mode.

    Raises:
        targets.UnsupportedError: It names each layer that `target` cannot run in integers.

    Example:
        >>> model, x = nnx.Linear(4, 2, rngs=nnx.Rngs(0)), jnp.ones((3, 4))
        >>> int8 = dict(weights=qjax.Int(8), activations=qjax.Int(8), target="tflite-micro")
        >>> qmodel = qjax.quantize_model(model, x, **int8)
        >>> qjax.calibrate(qmodel, [x], progress=False)
        >>> bool(jnp.allclose(qmodel(x), model(x), atol=0.05))
        True
    """
    runtime, default = targets.get(target), Rule(weights=weights, activations=activations)
    require_formats(weights=weights, activations=activations, inputs=inputs or activations)
    runtime.require(weights, weights=True)
    runtime.require(activations)
    arguments = jax.tree.map(_typed, example if isinstance(example, tuple) else (example,))
    graph = read(model, params, arguments)
    formats = assign(graph, default, inputs, rules or {}, runtime)
    builder = _Builder(graph, formats, runtime.name, nnx.Rngs(0) if rngs is None else rngs)
    result = builder.build(jax.tree.structure(arguments))
    if isinstance(model, nnx.Module) and _is_evaluating(model):
        result.eval()
    return result


def _typed(x: Any) -> Any:
    x = x if isinstance(x, jax.ShapeDtypeStruct) else as_array("example", x)
    if not x.shape:
        raise ValueError(
            "example must hold arrays with the batch as their first axis, got a scalar"
        )
    return x


def _is_evaluating(model: nnx.Module) -> bool:
    modules = [vars(module) for _, module in nnx.iter_modules(model)]
    modes = [
        each.get(name) for each in modules for name in ("use_running_average", "deterministic")
    ]
    return any(mode is True for mode in modes) and not any(mode is False for mode in modes)


@dataclasses.dataclass(frozen=True)
class _Result:
    """A named result, and the order in which it holds the axes of the original's tensor."""

    name: str
    order: Order


class _Builder:
    """Adds layers one by one, and tries each on the types of its inputs."""

    def __init__(self, graph: Graph, rules: dict[Node, Rule], target: str, rngs: nnx.Rngs) -> None:
        self.graph, self.rules, self.target, self.rngs = graph, rules, target, rngs
        self.copier, self.readers = Copier(graph.variables), readers(graph.nodes, graph.outputs)
        self.layers: dict[str, nnx.Module] = {}
        self.added: dict[Call, Call] = {}
        self.functions: dict[Hashable, Callable[[jax.Array], jax.Array]] = {}
        self.types: dict[str, Any] = {}
        self.results: dict[Node, _Result] = {}

    def build(self, arguments: Any) -> QuantizedModel:
        inputs, problems = [], []
        for node in self.graph.nodes:
            if node.kind == "input":
                name, shape = f"{node.name} (float)", node.result.shape[1:]
                inputs.append((name, shape))
                self.types[name] = jax.ShapeDtypeStruct((1, *shape), jnp.float32)
                self.results[node] = _Result(name, batch_first(node.result))
                continue
            try:
                self.results[node] = self._node(node)
            except targets.UnsupportedError as error:
                problems.append(f"\n  {node.name}: {error}")
                self.results[node] = self._placeholder(node)
        if problems:
            raise targets.UnsupportedError(
                f"target {self.target!r} cannot run these layers in integers:{''.join(problems)}\n"
                f"Change the model, or pass rules={{name: qjax.Rule(keep_float=True)}} for each."
            )
        outputs = [
            self._read(each, tuple(range(len(each.result.shape)))) for each in self.graph.outputs
        ]
        calls = tuple(self.added.values())
        plan = Plan(tuple(inputs), calls, tuple(outputs), arguments, self.graph.structure)
        return QuantizedModel(self.layers, plan)

    def _node(self, node: Node) -> _Result:
        first, is_float = self.results[node.inputs[0]], self.rules[node].keep_float
        # Floats stay floats through a move, but a file's input is quantized before anything else.
        codes = node.kind not in MOVES or (node.inputs[0].kind == "input" and not is_float)
        if node.kind == "transpose":
            # Nothing moves until a layer needs its axes in some order.
            name = self._read(node.inputs[0], first.order, codes)
            return _Result(name, tuple(node.options["axes"].index(axis) for axis in first.order))
        if is_float and node.kind not in MOVES:
            sources = [self._read(each, batch_first(each.result)) for each in node.inputs]
            weights = {leaf.params["path"]: self.copier.weight(leaf) for leaf in node.leaves}
            kept = Float(node, weights, self.copier.norm(node.norm))
            return _Result(self._add(node.name, kept, sources), kept.gives)
        if node.problem:
            raise targets.UnsupportedError(f"there is no integer form of {node.problem}")

        takes = node.takes or first.order
        if node.kind == "concatenate" and self._is_returned(node):
            return self._join_outputs(node, takes)
        sources = [self._read(each, takes, codes) for each in node.inputs]
        if node.view:
            sources = [self._reshape(f"{node.name}_view", sources[0], node.view)]
        if isinstance(self.types[sources[0]], QArray):
            layer = self._layer(node, takes)
        elif node.kind == "dropout":
            layer = nnx.Dropout(**node.options, rngs=self.rngs)
        else:
            layer = Apply(node.options.get("step", lax.stop_gradient))
        name, gives = self._add(node.name, layer, sources), node.gives or takes
        shape = tuple(node.result.shape[axis] for axis in gives[1:])
        return _Result(self._reshape(f"{node.name}_reshape", name, shape), gives)

    def _is_returned(self, node: Node) -> bool:
        """Whether its result is only returned, perhaps rearranged or joined to others."""

        def passes_on(reader: Node) -> bool:
            is_move = isinstance(reader.options.get("step"), steps.Reshape | steps.Slice)
            is_plain = is_move or reader.kind in ("transpose", "concatenate")
            return is_plain and self._is_returned(reader)

        return node.clip == steps.UNBOUNDED and all(
            each is None or passes_on(each) for each in self.readers[node]
        )

    def _join_outputs(self, node: Node, order: Order) -> _Result:
        sources = [self._read(each, order, not self._is_joined(each)) for each in node.inputs]
        format, axis = self.rules[node].activations, order.index(node.options["axis"])
        assert format, "only a layer with weights can have none"
        layer = layers.Concatenate(format, target=self.target, axis=axis, is_output=True)
        return _Result(self._add(node.name, layer, sources), order)

    def _is_joined(self, node: Node) -> bool:
        """Whether it holds outputs that are joined already."""
        if node.kind in MOVES:
            return self._is_joined(node.inputs[0])
        return node.kind == "concatenate" and self._is_returned(node)

    def _layer(self, node: Node, order: Order) -> nnx.Module:
        rule, options, kind = self.rules[node], node.options, node.kind
        common: dict[str, Any] = {"activations": rule.activations, "target": self.target}
        clipped: dict[str, Any] = common | {
            "activation": None if node.clip == steps.UNBOUNDED else node.clip
        }
        norm = self.copier.norm(node.norm)
        if node.weights:
            options = options | clipped | {"weights": rule.weights, "batch_norm": norm or False}
            return self._linear(node, options)
        match kind:
            case "identity" if norm:
                return layers.BatchNorm(norm, **clipped)
            case "identity":
                return layers.Quantize(clipped.pop("activations"), **clipped, learn_range=True)
            case "add" | "subtract" | "mul":
                return getattr(layers, kind.title())(**clipped)
            case "table" if callable(function := options["function"]):
                # One object for equal functions lets their layers share a compilation.
                traced = jax.make_jaxpr(lambda x: jax.jvp(function, [x], [x]))(jnp.float32(0))
                key = str(traced), *(np.asarray(each).tobytes() for each in traced.consts)
                return layers.Table(self.functions.setdefault(key, function), **common)
            case "table" | "mean":
                return getattr(layers, kind.title())(**options, **common)
            case "concatenate":
                return layers.Concatenate(**common, axis=order.index(options["axis"]))
            case "max_pool":
                return layers.MaxPool(**options)
            case "avg_pool":
                return layers.AvgPool(**options, target=self.target)
            case "softmax":
                return layers.Softmax(target=self.target)
            case "dropout":
                return layers.Dropout(**options, rngs=self.rngs)
            case "stop_gradient":
                return Apply(lax.stop_gradient)
        return layers.Move(options["step"])

    def _linear(self, node: Node, options: dict[str, Any]) -> layers.Linear:
        copies = {role: self.copier.weight(value) for role, value in node.weights.items()}
        *window, channels, features = copies["kernel"].shape
        options |= {"use_bias": False, "kernel_init": lambda *_: 0.0, "rngs": nnx.Rngs(0)}
        channels *= options.get("feature_group_count", 1)
        if node.kind == "dense":
            layer: layers.Linear = layers.Dense(channels, features, **options)
        elif node.kind == "conv":
            layer = layers.Conv(channels, features, window, **options, pad_value=0)
        else:
            layer = layers.ConvTranspose(channels, features, window, **options)
        layer.kernel, layer.bias = copies["kernel"], nnx.data(copies.get("bias"))
        return layer

    def _read(self, node: Node, order: Order, codes: bool = False) -> str:
        """The name of a node's result with its axes in `order`, and quantized if `codes`."""
        name, held = dataclasses.astuple(self.results[node])
        if codes and not isinstance(self.types[name], QArray):
            is_input = node.kind == "input"
            format, clip = self.rules[node].activations, node.clip
            assert format, "only a last layer has none, and no layer reads it"
            layer = layers.Quantize(
                format, target=self.target, activation=clip, learn_range=not is_input
            )
            name = self._add(node.name if is_input else f"{name}_quantize", layer, [name])
        axes = tuple(held.index(axis) for axis in order)
        if held != order:
            suffix = "".join(map(str, axes))
            name = self._move(f"{name}_transpose{suffix}", name, steps.Transpose(axes))
        return name

    def _reshape(self, name: str, source: str, shape: tuple[int, ...]) -> str:
        is_ready = self.types[source].shape[1:] == shape
        return source if is_ready else self._move(name, source, steps.Reshape(shape))

    def _move(self, name: str, source: str, step: steps.Step) -> str:
        is_codes = isinstance(self.types[source], QArray)
        return self._add(name, layers.Move(step) if is_codes else Apply(step), [source])

    def _add(self, name: str, layer: Any, sources: list[str]) -> str:
        """Adds a layer unless it is there already, and returns the name that it has."""
        if (wanted := Call(name, tuple(sources))) not in self.added:
            name = unused(name, self.types)
            if isinstance(layer, layers.Layer):
                layer.name = name
            types = [self.types[source] for source in sources]
            self.types[name] = jax.eval_shape(_evaluate, layer, *types)
            self.layers[name], self.added[wanted] = layer, wanted._replace(layer=name)
        return self.added[wanted].layer

    def _placeholder(self, node: Node) -> _Result:
        """Stands in for a refused layer, so that those after it are tried too."""
        order, node.clip = batch_first(node.result), steps.UNBOUNDED
        shape = tuple(node.result.shape_at(1)[axis] for axis in order)
        self.types[node.name] = jax.ShapeDtypeStruct(shape, jnp.float32)
        return _Result(node.name, order)


def _evaluate(layer: nnx.Module, *inputs: Any) -> Any:
    layer.eval()
    return layer(*inputs)
