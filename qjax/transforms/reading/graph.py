"""From a model's two traces to named nodes, each with its norm and its clip."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from qjax.steps import UNBOUNDED
from qjax.transforms.reading import activations, functions, moves, training, weighted
from qjax.transforms.reading.examples import require_separate
from qjax.transforms.reading.nodes import Node, batch_first, leaves_of
from qjax.transforms.reading.regions import Context
from qjax.transforms.reading.tracing import Variables, trace
from qjax.transforms.reading.values import ELEMENTWISE, Value, ancestors

# The first that matches a value wins.
_PATTERNS = (
    activations.statistic,
    weighted.linear,
    activations.average,
    weighted.norm,
    activations.function,
    activations.arithmetic,
    activations.pool,
    moves.selection,
    moves.layout,
)
LINEAR = ("conv", "conv_transpose", "dense")
_CLIPPED = (*LINEAR, "identity", "add", "subtract", "mul")
# These keep their input's codes.
MOVES = ("move", "transpose", "pad", "dropout", "stop_gradient")


@dataclasses.dataclass(frozen=True)
class Graph:
    """A float model. `nodes` can run in order, and begin with the inputs."""

    variables: Variables
    nodes: list[Node]
    outputs: list[Node]
    structure: Any


def read(model: Any, params: Any, arguments: tuple[Any, ...]) -> Graph:
    """Traces a model and recognises its layers."""
    variables, evaluation, in_training, resized = trace(model, params, arguments)
    results = training.with_dropout(evaluation, in_training)
    if not results or not all(value.is_variable for value in results):
        raise ValueError("every output of model must be an array that depends on its inputs")
    require_separate(evaluation.outputs, resized.outputs)
    momenta = {path: training.momentum(path, new) for path, new in in_training.updates.items()}
    context = Context(results, momenta)

    made = {
        value: Node("input", value, [], gives=batch_first(value)) for value in evaluation.inputs
    }
    nodes, found, pending = list(made.values()), [], set(results)
    while pending := pending - made.keys():
        value = max(pending, key=lambda each: each.serial)
        matches = (pattern(context, value) for pattern in _PATTERNS)
        made[value] = next(filter(None, matches), None) or _unsupported(context, value)
        found.append(made[value])
        pending.update(made[value].sources)
    for node in reversed(found):
        node.inputs = [made[source] for source in node.sources]
        nodes.append(node)
        for path in {leaf.params["path"] for leaf in node.leaves} & momenta.keys():
            raise ValueError(
                f"model updates {path} in training, and not as the mean or variance of a batch norm"
            )
    outputs = [made[value] for value in results]
    _fuse(nodes, outputs)
    _name(nodes)
    return Graph(variables, nodes, outputs, evaluation.structure)


def readers(nodes: Sequence[Node], outputs: Sequence[Node]) -> dict[Node, list[Node | None]]:
    """The nodes that read each node, and `None` if the model returns it."""
    found: dict[Node, list[Node | None]] = {node: [None] * outputs.count(node) for node in nodes}
    for node in nodes:
        for each in node.inputs:
            found[each].append(node)
    return found


def _unsupported(context: Context, value: Value) -> Node:
    """One operation or one elementwise function, with whatever makes its masks and indices."""

    def is_source(each: Value) -> bool:
        return (
            each is not value and each.is_tensor and (each.dtype == np.float32 or not each.inputs)
        )

    entry = next(context.entries(value, lambda each: each.op in ELEMENTWISE), None)
    found = ancestors([entry or value], is_source)
    sources = [each for each in found if is_source(each)]
    return Node(value.op, value, sources, problem=f"the operation {value.op!r} as it is used here")


def _fuse(nodes: list[Node], outputs: list[Node]) -> None:
    """Moves padding into convolutions, and norms and clips into the nodes before them."""
    reading = readers(nodes, outputs)

    def bypass(node: Node) -> None:
        (source,) = node.inputs
        nodes.remove(node)
        reading[source].remove(node)
        reading[source] += reading[node]
        for each in (outputs if reader is None else reader.inputs for reader in reading[node]):
            each[each.index(node)] = source

    def lone_source(node: Node) -> Node | None:
        return node.inputs[0] if len(reading[node.inputs[0]]) == 1 else None

    for node in list(nodes):
        if node.kind == "conv" and (pad := lone_source(node)) and _absorb_padding(node, pad):
            bypass(pad)
        elif node.kind == "identity":
            absorb = _absorb_norm if node.norm else _absorb_clip
            if (not node.norm and node.clip == UNBOUNDED) or absorb(node, lone_source):
                bypass(node)


def _absorb_norm(node: Node, lone_source: Callable[[Node], Node | None]) -> bool:
    """Gives a norm to the layer with weights whose features it scales."""
    axis, source = (node.takes or ())[-1], lone_source(node)
    while source and source.kind == "transpose":
        axis, source = source.options["axes"][axis], lone_source(source)
    if not source or source.norm or source.clip != UNBOUNDED or source.feature_axis != axis:
        return False
    source.norm = node.norm
    return True


def _absorb_clip(node: Node, lone_source: Callable[[Node], Node | None]) -> bool:
    """Gives a clip to the layer before it, past whatever gives the same in either order."""
    passes = ("move", "transpose", "max_pool", *["dropout"] * (node.clip == (0, math.inf)))
    source = lone_source(node)
    while source and source.kind in passes:
        source = lone_source(source)
    if not source or source.clip != UNBOUNDED or not (source.problem or source.kind in _CLIPPED):
        return False
    source.clip = node.clip
    return True


def _absorb_padding(conv: Node, pad: Node) -> bool:
    """Adds zeros around the spatial axes to a convolution's own padding."""
    if pad.kind != "pad" or not pad.takes or not conv.takes:
        return False
    widths = dict(zip(pad.takes[1:], pad.options["step"].widths, strict=True))
    if any(widths[conv.takes[-1]]):
        return False
    total = np.add(conv.options["padding"], [widths[axis] for axis in conv.takes[1:-1]])
    conv.options["padding"], conv.sources = tuple(map(tuple, total.tolist())), pad.sources
    return True


def _name(nodes: Sequence[Node]) -> None:
    """Names a node by the module that holds its weights, or else after the layer before it."""
    paths = {node: paths_of(node) for node in nodes}
    firsts = {each[0] for each in paths.values() if each}
    modules = collections.Counter(path.rpartition("/")[0] for path in firsts)
    inputs = [node for node in nodes if node.kind == "input"]
    # For each node, its distance from the inputs and the last layer with weights on that route.
    anchors: dict[Node, tuple[int, str]] = {}
    taken: set[str] = set()
    for node in nodes:
        if node.kind == "input":
            depth, anchor = 0, "input" if len(inputs) == 1 else f"input_{inputs.index(node)}"
            name = anchor
        else:
            depth, anchor = max((anchors[each] for each in node.inputs), key=lambda each: each[0])
            name = f"{anchor}_{_label(node)}"
        if paths[node]:
            module = paths[node][0].rpartition("/")[0]
            name = anchor = module if module and modules[module] == 1 else paths[node][0]
        node.name = unused(name, taken)
        taken.add(node.name)
        anchors[node] = depth + bool(paths[node]), node.name if paths[node] else anchor


def unused(name: str, taken: Container[str]) -> str:
    numbered = (f"{name}_{count}" for count in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)


def paths_of(node: Node) -> list[str]:
    """The paths of a node's weights: its kernel first, and its norm's last."""
    groups = [leaves_of(list(node.weights.values())[:1]), node.leaves]
    groups.append(leaves_of(node.norm.parts.values() if node.norm else ()))
    return [path for group in groups for path in sorted(each.params["path"] for each in group)]


def _label(node: Node) -> str:
    if node.kind == "identity":
        return "norm" if node.norm else "clip"
    function = node.options.get("function")
    return functions.table_name(function) if callable(function) else function or node.kind
