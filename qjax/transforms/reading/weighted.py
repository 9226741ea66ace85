"""Patterns that hold weights: convolutions, dense layers and norms."""

import math

import jax
import numpy as np

from qjax.transforms.reading import functions
from qjax.transforms.reading.nodes import (
    Node,
    Norm,
    batch_first,
    is_weight,
    unbroadcast,
    varying_axes,
)
from qjax.transforms.reading.regions import Context
from qjax.transforms.reading.values import ELEMENTWISE, RESHAPES, Program, Value, ancestors


def linear(context: Context, value: Value) -> Node | None:
    """A convolution or a product with a matrix, and the bias that follows it."""
    has_bias = value.op == "add" and len(value.tensors) == 1
    product = value.tensors[0] if has_bias else value
    read = {"conv_general_dilated": _conv, "dot_general": _dense}.get(product.op)
    if not read or len(product.tensors) != 1 or not (node := read(product)):
        return None
    if node.kind != "dense" and len(product.shape) not in (3, 4, 5):
        node.problem = "a convolution without 1 to 3 spatial axes"
    elif node.kind != "dense" and np.min(node.options["padding"]) < 0:
        node.problem = "a convolution with negative padding"
    if not is_weight(product.operands[0]):
        node.problem = "a kernel that is computed from its parameters"
    if has_bias:
        (bias,), features = value.operands, node.weights["kernel"].shape[-1]
        fits = (
            varying_axes(bias) in ([], [node.feature_axis]) and unbroadcast(bias).size == features
        )
        if not (fits and is_weight(unbroadcast(bias)) and context.users[product] == {value}):
            return None
        node.result, node.weights["bias"] = value, _flat(bias)
    return node


def _conv(value: Value) -> Node | None:
    (x, kernel), params = value.inputs, value.params
    takes, (features, channels, *window), gives = params["dimension_numbers"]
    strides, spread = params["window_strides"], params["lhs_dilation"]
    is_transposed = max(spread, default=1) > 1
    if x.batch_axes != [takes[0]] or params["batch_group_count"] > 1:
        return None
    if is_transposed and max(strides) > 1:
        return None
    options = {
        "strides": tuple(spread if is_transposed else strides),
        "padding": tuple((int(low), int(high)) for low, high in params["padding"]),
        "kernel_dilation": tuple(params["rhs_dilation"]),
        "feature_group_count": params["feature_group_count"],
    }
    return Node(
        "conv_transpose" if is_transposed else "conv",
        value,
        [x],
        options,
        {"kernel": kernel.then(lambda array: array.transpose(*window, channels, features))},
        takes=(takes[0], *takes[2:], takes[1]),
        gives=(gives[0], *gives[2:], gives[1]),
    )


def _dense(value: Value) -> Node | None:
    (x,), (kernel,) = value.tensors, value.operands
    summed, paired = value.params["dimension_numbers"]
    is_left = value.inputs[0] is x
    ours, theirs = summed if is_left else summed[::-1]
    if paired[0] or not ours or x.batch_axes[0] in ours:
        return None
    takes = batch_first(x, last=ours)
    kept = takes[: -len(ours)]
    free = [axis for axis in range(len(kernel.shape)) if axis not in theirs]
    channels = math.prod(x.shape[axis] for axis in ours)
    # The result has the left operand's other axes, then the right one's.
    x_start, kernel_start = (0, len(kept)) if is_left else (len(free), 0)
    return Node(
        "dense",
        value,
        [x],
        weights={
            "kernel": kernel.then(lambda w: w.transpose(*theirs, *free).reshape(channels, -1))
        },
        takes=takes,
        gives=(
            *(x_start + sorted(kept).index(axis) for axis in kept),
            *range(kernel_start, kernel_start + len(free)),
        ),
        view=(*(x.shape[axis] for axis in kept[1:]), channels),
    )


def is_affine(value: Value) -> bool:
    """Whether it adds to one tensor or scales it."""
    is_linear = value.op in ("add", "sub", "mul") or (
        value.op == "div" and value.inputs[0].is_tensor
    )
    return is_linear and len(value.tensors) == 1 and value.tensors[0].shape == value.shape


def norm(context: Context, value: Value) -> Node | None:
    """A batch norm in any of its algebraic forms, or a plainer scale and offset by channel."""
    for x in reversed(list(context.entries(value, is_affine))):
        chain = [each for each in Program([x], value).body if each.is_tensor]
        operands = [each.operands[0] for each in chain if not each.operands[0].is_uniform]
        axes = {axis for operand in operands for axis in varying_axes(operand)}
        if not operands or len(axes) > 1 or axes & {*value.batch_axes}:
            continue
        # With one channel, nothing varies.
        axis = max(axes or batch_first(value)[-1:])
        if found := _norm(context, x, value, operands, value.shape[axis]):
            return Node("identity", x, [x], norm=found, takes=batch_first(value, last=[axis]))
    return None


def _norm(context: Context, x: Value, y: Value, operands: list[Value], width: int) -> Norm | None:
    def is_part(value: Value) -> bool:
        return not value.is_uniform and value.size == width and is_weight(value)

    parts = [each for each in ancestors(operands, is_part) if is_part(each)]
    program = Program([x, *parts], y)
    if not program.ops <= ELEMENTWISE | RESHAPES:
        return None
    if all(part.is_constant for part in parts):
        vectors = [Program([], part).evaluate().ravel() for part in parts]
        # Each step is affine in `x`. A large input keeps the offset's rounding out of the gain.
        with jax.ensure_compile_time_eval():
            offset, far = (
                np.asarray(program.elementwise(np.full(width, at), *vectors)) for at in (0, 2.0**20)
            )
        return Norm(
            {"scale": Value.constant((far - offset) / 2**20), "bias": Value.constant(offset)}
        )
    if not (found := functions.as_norm(x, y, parts)):
        return None
    roles, epsilon = found
    running = {role: path for role in roles for path in roles[role].leaves & {*context.momenta}}
    momenta = {context.momenta[path] for path in running.values()}
    if running and (running.keys() != {"mean", "var"} or len(momenta) > 1 or None in momenta):
        return None
    return Norm({role: _flat(roles[role]) for role in roles}, epsilon, next(iter(momenta), None))


def _flat(value: Value) -> Value:
    return unbroadcast(value).then(lambda array: array.ravel())
