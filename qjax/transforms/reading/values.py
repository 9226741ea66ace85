"""A jaxpr as a flat graph of values, and ways to run a part of it again."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax import jaxprs
from qjax.qarray import straight_through

RESHAPES = frozenset({"reshape", "squeeze", "broadcast_in_dim"})
ELEMENTWISE = frozenset(
    {
        *("add", "add_any", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min"),
        *("clamp", "floor", "ceil", "round", "square", "sqrt", "rsqrt", "cbrt", "pow"),
        *("integer_pow", "exp", "exp2", "expm1", "log", "log2", "log1p", "logistic", "erf", "erfc"),
        *("erf_inv", "sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh"),
        *("asinh", "acosh", "atanh", "lgamma", "digamma", "one_minus_square", "is_finite"),
        *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not", "select_n"),
        *("convert_element_type", "bitcast_convert_type", "shift_right_logical"),
        *("stop_gradient", "with_slope"),
    }
)
_CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call")
_CALLS = ("jit", "closed_call", "remat2", "checkpoint", *_CUSTOM_CALLS)
_HINTS = ("copy", "name", "device_put", "sharding_constraint", "reshard")
_SIZES = ("shape", "new_sizes", "limit_indices", "slice_sizes")
_serials = itertools.count()


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """The result of one primitive, or else an `"input"`, `"leaf"`, `"constant"` or `"key"`.

    A leaf is an array of the model's state, with `params["path"]`.

    Attributes:
        bind: Computes it from its inputs and `params`.
        batch: The batch size of its trace, which divides no other size of the model; 0 if none.
        serial: Grows from inputs to results.
        is_variable: It depends on the model's inputs.
        is_random: It depends on a key, other than through a tensor.
        is_uniform: All its elements are one constant.
        leaves: The paths of the leaves on which it depends, other than through a tensor.
    """

    op: str
    shape: tuple[int, ...]
    dtype: Any
    inputs: tuple["Value", ...] = ()
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    bind: Any = None
    batch: int = 0

    def __post_init__(self) -> None:
        self.batch = max([self.batch, *(each.batch for each in self.inputs)])
        self.serial = next(_serials)
        operands = [each for each in self.inputs if not each.is_tensor]
        self.is_variable: bool = self.op == "input" or any(x.is_variable for x in self.inputs)
        self.is_random: bool = _is_key(self.dtype) or any(x.is_random for x in operands)
        own = [self.params["path"]] if self.op == "leaf" else []
        self.leaves: frozenset[str] = frozenset(own).union(*(x.leaves for x in operands))
        self.is_uniform: bool = (self.op == "constant" and self.params["array"].size == 1) or (
            self.op in ELEMENTWISE | RESHAPES and all(x.is_uniform for x in self.inputs)
        )

    @classmethod
    def constant(cls, array: Any, batch: int = 0) -> "Value":
        if not _is_key(dtype := jnp.result_type(array)):
            array = np.asarray(array, _widened(dtype))
        params = {"array": array}
        return cls("constant", array.shape, array.dtype, (), params, lambda array: array, batch)

    @classmethod
    def leaf(cls, path: str, array: Any) -> "Value":
        return cls("leaf", array.shape, _widened(array.dtype), params={"path": path})

    @classmethod
    def input(cls, like: Any, batch: int) -> "Value":
        return cls("input", like.shape, _widened(like.dtype), batch=batch)

    def then(self, function: Callable[[jax.Array], jax.Array]) -> "Value":
        """The result of a further JAX function."""
        jaxpr = jax.make_jaxpr(function)(jax.ShapeDtypeStruct(self.shape, self.dtype))
        return flatten(jaxpr, [self], batch=self.batch)[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        return not (self.is_variable or self.is_random or self.leaves)

    @property
    def is_reshape(self) -> bool:
        return jaxprs.keeps_order(self.op, self.params) and self.size == self.inputs[0].size

    @property
    def is_tensor(self) -> bool:
        """Whether it is an activation, not a weight or a statistic of the batch."""
        return self.is_variable and bool(self.batch_axes)

    @property
    def batch_axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.shape) if _holds(size, self.batch)]

    def shape_at(self, batch: int) -> tuple[int, ...]:
        """Its shape at another batch size."""
        return _resized("shape", self.shape, self.batch, batch)

    @property
    def tensors(self) -> list["Value"]:
        return [each for each in self.inputs if each.is_tensor]

    @property
    def operands(self) -> list["Value"]:
        """The inputs that are not tensors."""
        return [each for each in self.inputs if not each.is_tensor]


def ancestors(
    values: Iterable[Value],
    stop: Callable[[Value], bool] = lambda _: False,
    inputs_of: Callable[[Value], Iterable[Value]] = lambda value: value.inputs,
) -> list[Value]:
    """`values` and all that they depend on, inputs first; it does not look behind a `stop`."""
    found, pending = set(), list(values)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending.extend(() if stop(value) else inputs_of(value))
    return sorted(found, key=lambda value: value.serial)


def flatten(
    jaxpr: Any, arguments: Sequence[Value], gradients: bool = True, batch: int = 0
) -> list[Value]:
    """The results of a jaxpr, with calls inlined and every float type made float32.

    With `gradients`, an elementwise function keeps a custom derivative.
    """
    apply = functools.partial(_results, gradients=gradients, batch=batch)
    return jaxprs.interpret(jaxpr, arguments, apply, functools.partial(Value.constant, batch=batch))


def _results(equation: Any, inputs: list[Value], gradients: bool, batch: int) -> list[Value]:
    primitive, op = equation.primitive, equation.primitive.name
    if op in _CALLS:
        body = equation.params.get("call_jaxpr") or equation.params["jaxpr"]
        results = flatten(body, inputs, gradients, batch)
        is_custom = gradients and op in _CUSTOM_CALLS
        return _keep_gradient(equation, inputs, results) if is_custom else results
    types = [(tuple(each.aval.shape), _widened(each.aval.dtype)) for each in equation.outvars]
    is_idle = op in (*RESHAPES, "slice", "convert_element_type") and not equation.params.get(
        "dimensions"
    )
    if op in _HINTS or (is_idle and types == [(inputs[0].shape, inputs[0].dtype)]):
        return inputs
    params = {
        name: _widened(param) if isinstance(param, np.dtype) else param
        for name, param in equation.params.items()
    }

    def binder(index: int) -> Callable[..., Any]:
        if primitive.multiple_results:
            return lambda *args, **params: primitive.bind(*args, **params)[index]
        return primitive.bind

    return [
        Value(op, *each, tuple(inputs), params, binder(n), batch) for n, each in enumerate(types)
    ]


def _keep_gradient(equation: Any, inputs: list[Value], results: list[Value]) -> list[Value]:
    """Ties a custom derivative, such as a straight-through one, to an elementwise function."""
    varying = [each for each in inputs if not each.is_uniform]
    if len(varying) != 1 or len(results) != 1:
        return results
    (x,), (y,) = varying, results
    if (x.shape, x.dtype, y.dtype) != (y.shape, np.float32, np.float32):
        return results

    def total(*arrays: jax.Array) -> jax.Array:
        params = equation.primitive.get_bind_params(equation.params)
        return equation.primitive.bind(*arrays, **params)[0].sum()

    def is_elementwise(value: Value) -> bool:
        return Program([x], value).ops <= ELEMENTWISE

    if not is_elementwise(y):
        return results
    types = [jax.ShapeDtypeStruct(each.aval.shape, each.aval.dtype) for each in equation.invars]
    (slope,) = flatten(
        jax.make_jaxpr(jax.grad(total, inputs.index(x)))(*types), inputs, False, x.batch
    )
    if not is_elementwise(slope):
        return results
    return [Value("with_slope", y.shape, y.dtype, (y, x, slope), {}, _with_slope)]


def _with_slope(y: jax.Array, x: jax.Array, slope: jax.Array) -> jax.Array:
    return straight_through(y, x * lax.stop_gradient(slope))


def _is_key(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jax.dtypes.extended)


def _widened(dtype: Any) -> Any:
    return np.dtype(np.float32) if jnp.issubdtype(dtype, jnp.floating) else dtype


class Program:
    """The function that computes `result` from `arguments`."""

    def __init__(self, arguments: Sequence[Value], result: Value) -> None:
        self.arguments, self.result = tuple(arguments), result
        found = ancestors([result], self.arguments.__contains__)
        self.body = [value for value in found if value not in self.arguments]

    def __deepcopy__(self, memo: Any) -> "Program":
        return self

    @property
    def ops(self) -> set[str]:
        """What it does, apart from making scalar constants."""
        return {value.op for value in self.body if not value.is_uniform}

    @property
    def leaves(self) -> set[str]:
        return {value.params["path"] for value in self.body if value.op == "leaf"}

    def __call__(self, *arrays: Any, batch: Any = 1) -> Any:
        """Runs it at any batch size."""
        known = dict(zip(self.arguments, arrays, strict=True))
        for value in self.body:
            params = {
                name: _resized(name, param, value.batch, batch)
                for name, param in value.params.items()
            }
            known[value] = value.bind(*(known[each] for each in value.inputs), **params)
        return known[self.result]

    def evaluate(self, *arrays: np.ndarray, batch: int = 1) -> np.ndarray:
        """Runs it now, even inside a trace."""
        with jax.ensure_compile_time_eval():
            return np.asarray(self(*arrays, batch=batch))

    def elementwise(self, *arrays: Any) -> jax.Array:
        """Runs a program of elementwise operations on arrays of any one shape."""
        known = {
            value: jnp.asarray(array, value.dtype)
            for value, array in zip(self.arguments, arrays, strict=True)
        }
        for value in self.body:
            inputs = [known[each] for each in value.inputs]
            if value.op in RESHAPES:
                known[value] = inputs[0]
            elif value.op == "constant":
                known[value] = value.params["array"].reshape(())
            else:
                known[value] = value.bind(*jnp.broadcast_arrays(*inputs), **value.params)
        return jnp.asarray(known[self.result], jnp.float32)


def _holds(size: int, batch: int) -> bool:
    return bool(size and batch and size % batch == 0)


def _resized(name: str, param: Any, traced: int, batch: Any) -> Any:
    """A parameter from a trace at batch size `traced`, for another batch size."""
    if name in _SIZES and isinstance(param, tuple):
        return tuple(n // traced * batch if _holds(n, traced) else n for n in param)
    if name == "length":
        return _resized("shape", (param,), traced, batch)[0]
    if name == "branches":
        return tuple(_resized("", branch, traced, batch) for branch in param)
    if name == "array" and isinstance(param, np.ndarray):
        # A constant is the same for every example.
        first = tuple(slice(1 if _holds(n, traced) else None) for n in param.shape)
        shape = _resized("shape", param.shape, traced, batch)
        return param if shape == param.shape else jnp.broadcast_to(param[first], shape)
    if not hasattr(param, "in_avals"):
        return param
    # The body of a loop or a branch.
    arguments = [Value.input(each, traced) for each in param.in_avals]
    programs = [Program(arguments, each) for each in flatten(param, arguments, batch=traced)]
    types = [jax.ShapeDtypeStruct(each.shape_at(batch), each.dtype) for each in arguments]
    return jax.make_jaxpr(lambda *args: [run(*args, batch=batch) for run in programs])(*types)
