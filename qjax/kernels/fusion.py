"""Splits a `jax.numpy` function into the part that a kernel can run and the part left to XLA."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax import jaxprs
from qjax.arrays import is_traced
from qjax.kernels.fingerprint import LARGEST_ARRAY_BYTES, fingerprint
from qjax.kernels.memo import Recent, derived, eager_context
from qjax.kernels.primitive import Kernel, kernel_p
from qjax.kernels.program import (
    DTYPES,
    OPERATIONS,
    PACK,
    TABLE_OPERATIONS,
    Instruction,
    Program,
    apply,
)
from qjax.kernels.sources import Conv, Source

Epilogue = Callable[[Any], Any]

_apply = jax.jit(apply, static_argnums=(0, 1), inline=True)
# Traced epilogues of eager calls.
_plans = Recent(256)


def then(epilogue: Epilogue | None, result: Any) -> Any:
    """Applies an epilogue, if there is one."""
    return epilogue(result) if epilogue else result


def fuse(source: Source, operands: Sequence[Any], epilogue: Epilogue | None = None) -> Any:
    """`epilogue(source(*operands))`, with the epilogue's elementwise prefix fused in."""
    result = source.result(*operands)
    context = None if is_traced(operands) else eager_context()
    if context is not None and isinstance(source, Conv) and isinstance(operands[1], np.ndarray):
        # Packed weights are cached by array identity, and JAX would make a new array on each call.
        x, weights, *others = operands
        operands = (x, derived(weights, _device_copy, lambda: _device_copy(weights)), *others)
    if epilogue is None:
        return Kernel(source, Program.identity(result.dtype)).bind(*operands)[0]
    if context is None or (computed := fingerprint(epilogue)) is None:
        return _Splitter(result.shape, source).split(epilogue, [result], operands)(*operands)
    key = (context, source, result.shape, result.dtype, computed)
    if (plan := _plans.get(key)) is None:
        plan = _Splitter(result.shape, source, copies=True).split(epilogue, [result], operands)
        # An epilogue that mutates the state it reads is not cached.
        if plan.is_worth_keeping and fingerprint(epilogue) == computed:
            _plans.add(key, plan)
    return plan.with_fresh_results()(*operands)


def pointwise(function: Callable[..., Any], *arrays: Any) -> Any:
    """`function(*arrays)` in one pass over arrays that broadcast to the result's shape.

    Float32 operations are rounded one by one on every platform, eagerly and under `jit`. Called
    within an epilogue, it becomes part of that epilogue, unless it uses `row_max` or `row_sum`.
    """
    return channel_sums(lambda *values: (function(*values), ()), *arrays)[0]


def elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a function of arrays and hashable keywords, to run as `pointwise` does.

    It is traced once for each shape and set of keywords, which makes eager calls quick.
    """

    @functools.partial(jax.jit, static_argnums=0, inline=True)
    def run(options: tuple[tuple[str, Any], ...], *arrays: Any) -> Any:
        return pointwise(functools.partial(function, **dict(options)), *arrays)

    return functools.wraps(function)(
        lambda *arrays, **options: run(tuple(options.items()), *arrays)
    )


def channel_sums(function: Callable[..., tuple[Any, Any]], *arrays: Any) -> tuple[Any, Any]:
    """Like `pointwise` for a function that returns `(results, terms)`.

    Each float32 array in `terms` is summed over all axes but the last, in no fixed order.
    """
    splitter = _Splitter(jnp.broadcast_shapes(*map(jnp.shape, arrays)))
    return splitter.split(function, arrays, with_sums=True)()


@dataclasses.dataclass(frozen=True)
class _InKernel:
    """A value computed inside the kernel, by the program's instruction `number`."""

    number: int
    operation: str


@dataclasses.dataclass(frozen=True)
class _Literal:
    value: np.ndarray


class _AfterKernel:
    """A value that XLA computes after the kernel."""


@dataclasses.dataclass(frozen=True)
class _Plan:
    """A function after the split. Calling it on the source's operands gives the function's result.

    Attributes:
        operands: The program's operands, which follow the source's.
        stored: The kernel's elementwise outputs. Its summed outputs follow them.
        postponed: Each equation to run after the kernel, with its inputs and outputs.
        results: The function's flattened results, of which the first `kept` are not summed.
        shapes: The results' pytree of shapes and dtypes.
    """

    kernel: Kernel | None
    operands: list[Any]
    stored: list[_InKernel]
    postponed: list[tuple[Any, list[Any], list[_AfterKernel]]]
    results: list[Any]
    kept: int
    shapes: Any
    has_effects: bool

    @property
    def is_worth_keeping(self) -> bool:
        held = jax.tree.leaves((self.operands, self.results, [each[1] for each in self.postponed]))
        sizes = (getattr(each, "nbytes", 0) for each in held)
        return not self.has_effects and max(sizes, default=0) <= LARGEST_ARRAY_BYTES

    def with_fresh_results(self) -> "_Plan":
        """Copies the results that are constants, since the caller may donate them."""
        results = [jnp.copy(each) if isinstance(each, jax.Array) else each for each in self.results]
        return dataclasses.replace(self, results=results)

    def __call__(self, *source_operands: Any) -> Any:
        outputs = self.kernel.bind(*source_operands, *self.operands) if self.kernel else []
        values: dict[_InKernel | _AfterKernel, Any] = dict(zip(self.stored, outputs, strict=False))
        sums = iter(outputs[len(self.stored) :])

        def read(value: Any) -> Any:
            return values[value] if isinstance(value, _InKernel | _AfterKernel) else _known(value)

        for equation, inputs, placeholders in self.postponed:
            results = _evaluate(equation, [read(value) for value in inputs])
            values.update(zip(placeholders, results, strict=True))

        def finish(n: int, value: Any, shape: tuple[int, ...]) -> Any:
            if n >= self.kept and isinstance(value, _InKernel):
                return next(sums)
            array = _expand(read(value), shape)
            return array.sum(tuple(range(array.ndim - 1))) if n >= self.kept else array

        leaves, structure = jax.tree.flatten(self.shapes)
        return jax.tree.unflatten(
            structure, [finish(n, self.results[n], each.shape) for n, each in enumerate(leaves)]
        )


class _Splitter:
    """Walks a jaxpr, running each equation before, inside or after the kernel.

    Arrays computed before it are not broadcast until something needs their full shape. With
    `copies`, the plan shares no memory with the NumPy arrays that the function captured.
    """

    def __init__(
        self, shape: tuple[int, ...], source: Source | None = None, copies: bool = False
    ) -> None:
        self.shape, self.source, self.copies = shape, source, copies
        self.instructions: dict[Instruction, _InKernel] = {}
        self.operands: list[Any] = []
        self.postponed: list[tuple[Any, list[Any], list[_AfterKernel]]] = []
        self.is_differentiable = False

    def split(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        source_operands: Sequence[Any] = (),
        with_sums: bool = False,
    ) -> _Plan:
        """Traces and splits `function`. With a source, its argument is the source's result type."""
        # A new function each time, or JAX would reuse a trace whose captured arrays have changed.
        closed, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(
            *arguments
        )
        traced = filter(is_traced, (*closed.consts, *source_operands, *arguments))
        self.is_differentiable = any(jnp.issubdtype(each.dtype, jnp.inexact) for each in traced)
        if self.source:
            arguments = [self.emit("operand", arguments[0].dtype, constant=0)]
        results = self.walk(closed, arguments)
        kept = len(results) - (len(jax.tree.leaves(shapes[1])) if with_sums else 0)

        needed = results[:kept] + [value for _, inputs, _ in self.postponed for value in inputs]
        stored = list(dict.fromkeys(value for value in needed if isinstance(value, _InKernel)))
        summed = [value for value in results[kept:] if isinstance(value, _InKernel)]
        kernel, operands = self.kernel(stored + summed, len(summed))
        return _Plan(
            kernel, operands, stored, self.postponed, results, kept, shapes, bool(closed.effects)
        )

    def kernel(self, outputs: list[_InKernel], summed: int) -> tuple[Kernel | None, list[Any]]:
        """The kernel that computes `outputs`, and its program's operands."""
        if not outputs:
            return None, []
        program = Program(tuple(self.instructions), tuple(lane.number for lane in outputs))
        operands = self.operands
        if self.source is None:
            shapes = program.lane_shapes([jnp.shape(operand) for operand in operands])
            if jnp.broadcast_shapes(*shapes) != self.shape:
                operands = [*operands, jnp.zeros(self.shape, bool)]  # Only sets the shape.
        return Kernel(self.source, program, summed), operands

    def walk(self, closed: Any, arguments: Sequence[Any]) -> list[Any]:
        return jaxprs.interpret(closed, arguments, self.place, self.constant)

    def constant(self, value: Any) -> Any:
        if type(value) is np.ndarray and not value.ndim:
            return _Literal(value.copy())
        return _device_copy(value) if self.copies and not isinstance(value, jax.Array) else value

    def place(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        """Runs the equation now, adds it to the program, or postpones it until after the kernel."""
        name, params = equation.primitive.name, equation.params
        operation = _operation(equation)
        if name in ("pvary", "copy"):
            return inputs
        if name == "jit" and operation is None:
            return self.walk(params["jaxpr"], inputs)
        if name == "custom_jvp_call" and not self.is_differentiable:
            return self.walk(params["call_jaxpr"], inputs)
        if name in ("broadcast_in_dim", "convert_element_type") and isinstance(inputs[0], _Literal):
            return [_Literal(inputs[0].value.astype(equation.outvars[0].aval.dtype))]

        waits = any(isinstance(value, _AfterKernel) or _is_packed(value) for value in inputs)
        if not waits and self.fits(equation, operation, inputs):
            if operation is None:
                return self.inline(params["kernel"].program, inputs)
            lanes = [self.lane(value) for value in inputs]
            return [self.emit(operation, equation.outvars[0].aval.dtype, lanes)]
        if waits or any(isinstance(value, _InKernel) for value in inputs):
            placeholders = [_AfterKernel() for _ in equation.outvars]
            self.postponed.append((equation, inputs, placeholders))
            return placeholders
        return _evaluate(equation, [_known(value) for value in inputs])

    def fits(self, equation: Any, operation: str | None, inputs: list[Any]) -> bool:
        """Whether the kernel supports the equation, and it has the kernel's or a row's shape."""
        shapes = [atom.aval.shape for atom in equation.invars]
        if equation.primitive is kernel_p:
            kernel = equation.params["kernel"]
            if kernel.source or kernel.summed or kernel.program.per_row:
                return False
            tables, packs, shapes = (
                kernel.program.tables,
                kernel.program.packs,
                kernel.program.lane_shapes(shapes),
            )
        elif operation in TABLE_OPERATIONS:
            tables, packs, shapes = {0: operation}, False, [shapes[0][:-1], shapes[1]]
        elif operation:
            tables, packs = {}, operation == PACK
        else:
            return False
        # Each group of features must fill whole bytes.
        if packs and (not self.shape or self.shape[-1] % (8 * getattr(self.source, "groups", 1))):
            return False
        has_arrays = not any(isinstance(inputs[n], _InKernel | _Literal) for n in tables)
        own = [v for n, v in enumerate(inputs) if n not in tables and not isinstance(v, _Literal)]
        return has_arrays and (jnp.broadcast_shapes(*shapes) == self.shape or self.per_row(own))

    def per_row(self, values: Sequence[Any]) -> bool:
        """Whether these are all in the kernel, with one value for each row."""
        if not values or not all(isinstance(value, _InKernel) for value in values):
            return False
        return {value.number for value in values} <= Program(tuple(self.instructions), ()).per_row

    def inline(self, program: Program, operands: Sequence[Any]) -> list[_InKernel]:
        """Appends the program of a nested elementwise kernel."""
        lanes: list[_InKernel] = []
        for step in program.instructions:
            if step.operation == "operand":
                lanes.append(self.lane(operands[step.constant]))
            else:
                inputs = [lanes[n] for n in step.inputs]
                lanes.append(self.emit(step.operation, step.dtype, inputs, step.constant))
        return [lanes[output] for output in program.outputs]

    def lane(self, value: Any) -> _InKernel:
        """`value` inside the kernel, as a new literal or operand if need be."""
        if isinstance(value, _InKernel):
            return value
        if isinstance(value, _Literal):
            return self.emit("literal", value.value.dtype, constant=value.value.tobytes())
        if not any(value is operand for operand in self.operands):
            self.operands.append(value)
        position = next(n for n, operand in enumerate(self.operands) if operand is value)
        return self.emit("operand", jnp.result_type(value), constant=position + bool(self.source))

    def emit(
        self,
        operation: str,
        dtype: np.dtype,
        inputs: Sequence[_InKernel] = (),
        constant: Any = None,
    ) -> _InKernel:
        """Appends an instruction, or reuses an equal one (common subexpression elimination)."""
        numbers = tuple(lane.number for lane in inputs)
        instruction = Instruction(operation, np.dtype(dtype), numbers, constant)
        return self.instructions.setdefault(
            instruction, _InKernel(len(self.instructions), operation)
        )


def _operation(equation: Any) -> str | None:
    """The equation's name in `OPERATIONS`, if a kernel can run it."""
    name, params = equation.primitive.name, equation.params
    if name == "jit" and params["name"].startswith("qjax_"):
        name = params["name"]
    elif name == "round":
        is_even = params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
        name = "round_even" if is_even else "round_away"
    if name not in OPERATIONS or params.get("out_dtype") is not None:
        return None
    types = [atom.aval for atom in (*equation.invars, *equation.outvars)]
    if name == "bitcast_convert_type" and types[0].shape != types[1].shape:
        return None
    return name if all(each.dtype in DTYPES for each in types) else None


def _evaluate(equation: Any, inputs: list[Any]) -> Sequence[Any]:
    """Runs an equation outside the kernel, with the rounding that it would have inside."""
    primitive, params = equation.primitive, equation.params
    if primitive.name == "broadcast_in_dim":
        rank, axes = len(params["shape"]), params["broadcast_dimensions"]
        if axes == tuple(range(rank - len(axes), rank)):
            return inputs
    if (operation := _operation(equation)) and operation not in (*TABLE_OPERATIONS, PACK):
        return [_apply(operation, equation.outvars[0].aval.dtype, inputs)]
    inputs = [_expand(v, atom.aval.shape) for v, atom in zip(inputs, equation.invars, strict=True)]
    return jaxprs.bind(equation, inputs)


def _device_copy(array: np.ndarray) -> jax.Array:
    return jax.device_put(np.array(array))  # On a CPU, `device_put` may alias its argument.


def _is_packed(value: Any) -> bool:
    return isinstance(value, _InKernel) and value.operation == PACK


def _known(value: Any) -> Any:
    return value.value if isinstance(value, _Literal) else value


def _expand(value: Any, shape: tuple[int, ...]) -> Any:
    is_ready = isinstance(value, (jax.Array, jax.Ref)) and value.shape == shape
    return value if is_ready else jnp.broadcast_to(value, shape)
