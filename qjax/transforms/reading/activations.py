"""Patterns without weights: functions of one tensor, arithmetic on two, and pools."""

import math

import numpy as np

from qjax.transforms.reading import functions
from qjax.transforms.reading.nodes import Node, Order, batch_first
from qjax.transforms.reading.regions import Context
from qjax.transforms.reading.values import ELEMENTWISE, RESHAPES, Program, Value
from qjax.transforms.reading.weighted import is_affine

_SUMS = ("reduce_sum", "reduce_window_sum")


def function(context: Context, value: Value) -> Node | None:
    """The longest elementwise function of one tensor: a clip if it is one, or else a table."""

    def admits(each: Value) -> bool:
        is_plain = each.op in ELEMENTWISE and all(x.is_uniform for x in each.operands)
        return is_plain and not average(context, each)

    x = value.tensors[0]
    if value.op == "convert_element_type" and (x.op, value.dtype) == ("input", np.float32):
        return Node("identity", x, [x])
    entries = [x for x in context.entries(value, admits) if x.dtype == np.float32]
    if not entries:
        return None
    x = entries[-1]
    if clip := functions.as_clip(Program([x], value)):
        return Node("identity", x, [x], clip=clip)
    # A clip that comes first stays apart, to join the layer before it.
    x = next((each for each in entries[:-1] if functions.as_clip(Program([x], each))), x)
    program = Program([x], value)
    if program.ops == {"stop_gradient"}:
        return Node("stop_gradient", value, [x])
    return Node("table", value, [x], functions.table_options(program))


def arithmetic(context: Context, value: Value) -> Node | None:
    kind = {"add": "add", "sub": "subtract", "mul": "mul"}.get(value.op)
    if not kind or value.operands:
        return None
    # The layers broadcast by themselves.
    sources = [
        x.inputs[0] if x.op == "broadcast_in_dim" and len(x.inputs[0].shape) == len(x.shape) else x
        for x in value.inputs
    ]
    return Node(kind, value, sources)


def statistic(context: Context, value: Value) -> Node | None:
    """A tensor that is adjusted by its own sum of exponentials or of squares."""
    tail = context.entries(value, lambda each: is_affine(each) or each.is_reshape)
    core = [value, *tail][-1]
    if len(set(core.tensors)) != 2 or Program([core], value).leaves & {*context.momenta}:
        return None
    admitted = ELEMENTWISE | RESHAPES | {"reduce_sum", "reduce_max", "tile"}
    entries = context.entries(core, lambda each: each.op in admitted)
    x = next(entries, None)
    if x and x.op == "exp":
        x = next(entries, x)
    if x and x.op == "sub" and not x.operands and x.inputs[1].size < x.size:
        x = next(entries, x)
    if not x or x.size != value.size or "reduce_sum" not in (program := Program([x], value)).ops:
        return None
    sums = [each for each in program.body if each.op == "reduce_sum"]
    if "exp" in program.ops and core is value:
        axes = sums[0].params["axes"]
        if x.shape == value.shape and len(axes) == 1 and functions.is_softmax(program, axes[0]):
            return Node("softmax", value, [x], takes=batch_first(x, last=axes))
        if "log" in program.ops:
            return Node("log_softmax", value, [x], problem="a log softmax")
    if program.ops & {"sqrt", "rsqrt", "pow"}:
        problem = "a norm by each example's own statistics, such as layer norm"
        return Node("normalize", value, [x], problem=problem)
    return None


def average(context: Context, value: Value) -> Node | None:
    """A sum over axes or windows, divided by the number of its terms."""
    if value.op not in ("div", "mul") or not is_affine(value) or not value.operands[0].is_constant:
        return None
    total = value.tensors[0]
    total = total.inputs[0] if total.is_reshape else total
    if total.op not in _SUMS or not total.is_tensor:
        return None
    divisor = Program([], value.operands[0]).evaluate() ** (1 if value.op == "div" else -1.0)
    is_plain = np.allclose(divisor, _terms(total), rtol=1e-6)
    if total.op == "reduce_sum":
        return _over_axes("mean", value, total) if is_plain else None
    ones = np.ones(total.inputs[0].shape_at(1), np.float32)
    node = _over_windows("avg_pool", value, total) if total.shape == value.shape else None
    if node and (is_plain or np.allclose(divisor, Program(node.sources, total).evaluate(ones))):
        node.options["count_include_pad"] = is_plain
        return node
    return None


def pool(context: Context, value: Value) -> Node | None:
    """A maximum, or a sum, which is a multiple of an average."""
    if value.op in _SUMS:
        mean = value.then(lambda total: total / _terms(value))
        program = Program([mean], mean.then(lambda x: x * _terms(value)))
        is_known = average(context, mean)
        return is_known and Node("table", program.result, [mean], {"function": program.elementwise})
    if value.op == "reduce_window_max":
        return _over_windows("max_pool", value, value)
    if value.op == "reduce_max":
        node = _over_axes("max_pool", value, value)
        assert node.view
        node.options = {"window_shape": node.view[:-1], "strides": node.view[:-1]}
        return node
    return None


def channels_last(x: Value, untouched: list[int]) -> Order | None:
    """The layout for an operation on the spatial axes, given the axes that it leaves alone."""
    channels = [axis for axis in untouched if axis not in x.batch_axes]
    return batch_first(x, last=channels[-1:]) if channels and x.batch_axes[0] in untouched else None


def _terms(total: Value) -> int:
    if total.op == "reduce_sum":
        return total.inputs[0].size // total.size
    return math.prod(total.params["window_dimensions"])


def _over_axes(kind: str, value: Value, reduction: Value) -> Node:
    """Runtimes reduce over two spatial axes, so the input is seen as an image."""
    x, axes = reduction.inputs[0], sorted(reduction.params["axes"])
    batch, *kept = (axis for axis in batch_first(x) if axis not in axes)
    sizes = [x.shape[axis] for axis in axes]
    window = sizes if len(sizes) <= 2 else [math.prod(sizes[:-1]), sizes[-1]]
    view = (*window, math.prod(x.shape[axis] for axis in kept))
    options = {"keepdims": len(value.shape) == len(x.shape)}
    takes, gives = (batch, *axes, *kept), batch_first(value)
    return Node(kind, value, [x], options, takes=takes, gives=gives, view=view)


def _over_windows(kind: str, value: Value, reduction: Value) -> Node | None:
    x, params = reduction.inputs[0], reduction.params
    geometry = {
        "window_shape": params["window_dimensions"],
        "strides": params["window_strides"],
        "padding": [(int(low), int(high)) for low, high in params["padding"]],
    }
    by_axis = enumerate(zip(*geometry.values(), strict=True))
    takes = channels_last(x, [axis for axis, each in by_axis if each == (1, 1, (0, 0))])
    if not takes or len(takes) not in (3, 4, 5) or np.min(geometry["padding"]) < 0:
        return None
    if max(*params["base_dilation"], *params["window_dilation"]) > 1:
        return None
    options = {name: tuple(each[axis] for axis in takes[1:-1]) for name, each in geometry.items()}
    return Node(kind, value, [x], options, takes=takes)
