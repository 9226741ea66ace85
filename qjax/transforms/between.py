"""The code between a model's layers as steps: moves, float arithmetic, or a traced function."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from qjax import jaxprs, kernels, steps
from qjax.kernels.primitive import kernel_p
from qjax.network import Tensor

_ARITHMETIC = {"add": "add", "sub": "subtract", "mul": "multiply", "div": "divide"}


@dataclasses.dataclass(eq=False)
class Pending:
    """A result of an equation that has no step. It joins a traced function once it is needed."""

    order: int
    equation: Any
    inputs: Sequence[Any]
    index: int
    tensor: Tensor | None = None


def move_of(equation: Any, others: Sequence[Any]) -> steps.Step | None:
    """The step for an equation that moves or pools its first input, if there is one."""
    name, params = equation.primitive.name, equation.params
    before, after = equation.invars[0].aval, equation.outvars[0].aval
    if varies(others) or not before.shape[:1] == after.shape[:1] == (1,):
        return None
    if jaxprs.keeps_order(name, params) and before.size == after.size:
        return steps.Reshape(after.shape[1:])
    if name == "transpose" and params["permutation"][0] == 0:
        return steps.Transpose(tuple(params["permutation"]))
    if name == "slice":
        strides = params["strides"] or (1,) * before.ndim
        bounds = zip(params["start_indices"], params["limit_indices"], strides, strict=True)
        return steps.Slice(tuple(bounds)[1:])
    if name == "rev" and 0 not in params["dimensions"]:
        strides = [-1 if axis in params["dimensions"] else 1 for axis in range(1, before.ndim)]
        return steps.Slice(tuple((None, None, stride) for stride in strides))
    is_bare = equation.primitive is kernel_p and len(params["kernel"].program.instructions) == 1
    if (
        is_bare
        and isinstance(pool := params["kernel"].source, kernels.Pool)
        and pool.reducer == "max"
    ):
        return steps.MaxPool(pool.window.shape, pool.window.strides, pool.window.padding)
    return None


def is_float_join(equation: Any, inputs: Sequence[Any]) -> bool:
    """Whether it concatenates floats that all come from the input, within each example."""
    result = equation.outvars[0].aval
    return (
        equation.primitive.name == "concatenate"
        and (result.dtype, result.shape[0]) == (np.float32, 1)
        and all(varies([each]) for each in inputs)
    )


def _arithmetic(equation: Any, inputs: Sequence[Any]) -> steps.Step | None:
    """The step for an equation between floats and a constant, if there is one."""
    operation = _ARITHMETIC.get(equation.primitive.name)
    if operation is None or all(varies([each]) for each in inputs):
        return None
    is_first = not varies(inputs[:1])
    constant = np.array(inputs[not is_first], ndmin=1)
    if equation.invars[is_first].aval.shape != equation.outvars[0].aval.shape:
        return None
    if operation == "divide" and not is_first:
        # That is what XLA makes of it in the model.
        return steps.Arithmetic("multiply", 1 / constant)
    return steps.Arithmetic(operation, constant, is_first)


def float_chain(value: Any) -> tuple[Tensor, list[tuple[steps.Step, tuple[int, ...]]]] | None:
    """Steps and their shapes from one float tensor to `value`, such as those of `x / 255 - 1`."""
    links = []
    while isinstance(value, Pending):
        equation, inputs = value.equation, value.inputs
        result = equation.outvars[0].aval
        step = _arithmetic(equation, inputs) or move_of(equation, inputs[1:])
        if step is None or result.dtype != np.float32:
            return None
        links.append((step, result.shape))
        value = next(each for each in inputs if varies([each]))
    return value, links[::-1]


def function_of(result: Pending) -> tuple[steps.Function, list[Tensor]]:
    """One step for all the equations between some tensors and `result`, and those tensors."""
    found: dict[int, Any] = {}
    stack = [result]
    while stack:
        if id(value := stack.pop()) not in found:
            found[id(value)] = value
            stack.extend(value.inputs if isinstance(value, Pending) else ())
    pending = sorted((v for v in found.values() if isinstance(v, Pending)), key=lambda v: v.order)
    tensors = [v for v in found.values() if isinstance(v, Tensor)]
    arrays = [v for v in found.values() if not varies([v]) and np.ndim(v)]

    def one_example(constants: Sequence[Any], inputs: Sequence[Any]) -> jax.Array:
        values = dict(zip(map(id, [*arrays, *tensors]), [*constants, *inputs], strict=True))
        for each in pending:
            operands = [values.get(id(value), value) for value in each.inputs]
            values[id(each)] = jaxprs.bind(each.equation, operands)[each.index]
        return values[id(result)]

    def function(*arguments: Any) -> jax.Array:
        constants, inputs = arguments[: len(arrays)], arguments[len(arrays) :]
        batch = inputs[0].shape[0] // tensors[0].shape[0]
        examples = [x.reshape(batch, *t.shape) for x, t in zip(inputs, tensors, strict=True)]
        y = jax.vmap(functools.partial(one_example, constants))(examples)
        return y.reshape(batch * y.shape[1], *y.shape[2:])

    names = dict.fromkeys(each.equation.primitive.name for each in pending)
    return steps.Function(function, ", ".join(names), tuple(arrays)), tensors


def varies(values: Sequence[Any]) -> bool:
    return any(isinstance(value, Tensor | Pending) for value in values)
