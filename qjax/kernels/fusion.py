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
from qjax.kernels.sources import Source

Epilogue = Callable[[Any], Any]

_apply = jax.jit(apply, static_argnums=(0, 1), inline=True)


def then(epilogue: Epilogue | None, result: Any) -> Any:
    """Applies an epilogue, if there is one."""
    return epilogue(result) if epilogue else result


def fuse(source: Source, operands: Sequence[Any], epilogue: Epilogue | None = None) -> Any:
    """`epilogue(source(*operands))`, with the epilogue's elementwise start inside the kernel."""
    result = source.result(*operands)
    if epilogue is None:
        return Kernel(source, Program.identity(result.dtype)).bind(*operands)[0]
    splitter = _Splitter(result.shape, source, operands)
    return splitter.run(epilogue, [result], [splitter.emit("operand", result.dtype, constant=0)])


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
    return splitter.run(function, arrays, arrays, with_sums=True)


@dataclasses.dataclass(frozen=True)
class _Lane:
    """A value inside the kernel."""

    number: int
    operation: str


@dataclasses.dataclass(frozen=True)
class _Literal:
    value: np.ndarray


@dataclasses.dataclass(eq=False)
class _Later:
    """A value that XLA computes after the kernel."""

    value: Any = None


class _Splitter:
    """Walks a jaxpr, running each equation before, inside or after the kernel.

    Arrays computed before it are not broadcast until something needs their full shape.
    """

    def __init__(
        self, shape: tuple[int, ...], source: Source | None = None, operands: Sequence[Any] = ()
    ) -> None:
        self.shape, self.source, self.source_operands = shape, source, operands
        self.instructions: dict[Instruction, _Lane] = {}
        self.operands: list[Any] = []
        self.postponed: list[tuple[Any, list[Any], list[_Later]]] = []
        self.is_differentiable = False

    def run(
        self,
        function: Callable[..., Any],
        examples: Sequence[Any],
        arguments: Sequence[Any],
        with_sums: bool = False,
    ) -> Any:
        # A new function each time, or JAX would reuse a trace whose captured arrays have changed.
        closed, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*examples)
        floats = [
            each for each in (*closed.consts, *self.source_operands, *examples) if is_traced(each)
        ]
        self.is_differentiable = any(jnp.issubdtype(each.dtype, jnp.inexact) for each in floats)
        results = self.walk(closed, arguments)
        kept = len(results) - (len(jax.tree.leaves(shapes[1])) if with_sums else 0)

        needed = results[:kept] + [value for _, inputs, _ in self.postponed for value in inputs]
        stored = list(dict.fromkeys(value for value in needed if isinstance(value, _Lane)))
        summed = [value for value in results[kept:] if isinstance(value, _Lane)]
        outputs = self.launch(stored + summed, len(summed))
        lanes, sums = dict(zip(stored, outputs, strict=False)), iter(outputs[len(stored) :])

        def read(value: Any) -> Any:
            return lanes[value] if isinstance(value, _Lane) else _known(value)

        for equation, inputs, placeholders in self.postponed:
            values = _evaluate(equation, [read(value) for value in inputs])
            for placeholder, value in zip(placeholders, values, strict=True):
                placeholder.value = value

        def finish(n: int, value: Any, shape: tuple[int, ...]) -> Any:
            if n >= kept and isinstance(value, _Lane):
                return next(sums)
            array = _expand(read(value), shape)
            return array.sum(tuple(range(array.ndim - 1))) if n >= kept else array

        leaves, structure = jax.tree.flatten(shapes)
        return jax.tree.unflatten(
            structure, [finish(n, results[n], each.shape) for n, each in enumerate(leaves)]
        )

    def launch(self, outputs: list[_Lane], summed: int) -> list[jax.Array]:
        if not outputs:
            return []
        program = Program(tuple(self.instructions), tuple(lane.number for lane in outputs))
        operands = self.operands
        if self.source is None:
            shapes = program.lane_shapes([jnp.shape(operand) for operand in operands])
            if jnp.broadcast_shapes(*shapes) != self.shape:
                operands = [*operands, jnp.zeros(self.shape, bool)]  # Only sets the shape.
        return Kernel(self.source, program, summed).bind(*self.source_operands, *operands)

    def walk(self, closed: Any, arguments: Sequence[Any]) -> list[Any]:
        return jaxprs.interpret(closed, arguments, self.place, _constant)

    def place(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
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

        waits = any(isinstance(value, _Later) or _is_packed(value) for value in inputs)
        if not waits and self.fits(equation, operation, inputs):
            if operation is None:
                return self.inline(params["kernel"].program, inputs)
            lanes = [self.lane(value) for value in inputs]
            return [self.emit(operation, equation.outvars[0].aval.dtype, lanes)]
        if waits or any(isinstance(value, _Lane) for value in inputs):
            placeholders = [_Later() for _ in equation.outvars]
            self.postponed.append((equation, inputs, placeholders))
            return placeholders
        return _evaluate(equation, [_known(value) for value in inputs])

    def fits(self, equation: Any, operation: str | None, inputs: list[Any]) -> bool:
        """Whether the equation works on arrays of the kernel's shape, in a way that it can."""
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
        has_arrays = not any(isinstance(inputs[n], _Lane | _Literal) for n in tables)
        own = [v for n, v in enumerate(inputs) if n not in tables and not isinstance(v, _Literal)]
        return has_arrays and (jnp.broadcast_shapes(*shapes) == self.shape or self.per_row(own))

    def per_row(self, values: Sequence[Any]) -> bool:
        """Whether these are all in the kernel, with one value for each row."""
        if not values or not all(isinstance(value, _Lane) for value in values):
            return False
        return {value.number for value in values} <= Program(tuple(self.instructions), ()).per_row

    def inline(self, program: Program, operands: Sequence[Any]) -> list[_Lane]:
        lanes: list[_Lane] = []
        for step in program.instructions:
            if step.operation == "operand":
                lanes.append(self.lane(operands[step.constant]))
            else:
                inputs = [lanes[n] for n in step.inputs]
                lanes.append(self.emit(step.operation, step.dtype, inputs, step.constant))
        return [lanes[output] for output in program.outputs]

    def lane(self, value: Any) -> _Lane:
        if isinstance(value, _Lane):
            return value
        if isinstance(value, _Literal):
            return self.emit("literal", value.value.dtype, constant=value.value.tobytes())
        if not any(value is operand for operand in self.operands):
            self.operands.append(value)
        position = next(n for n, operand in enumerate(self.operands) if operand is value)
        return self.emit("operand", jnp.result_type(value), constant=position + bool(self.source))

    def emit(
        self, operation: str, dtype: np.dtype, inputs: Sequence[_Lane] = (), constant: Any = None
    ) -> _Lane:
        numbers = tuple(lane.number for lane in inputs)
        instruction = Instruction(operation, np.dtype(dtype), numbers, constant)
        return self.instructions.setdefault(instruction, _Lane(len(self.instructions), operation))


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


def _constant(value: Any) -> Any:
    return _Literal(value) if type(value) is np.ndarray and not value.ndim else value


def _is_packed(value: Any) -> bool:
    return isinstance(value, _Lane) and value.operation == PACK


def _known(value: Any) -> Any:
    return value.value if isinstance(value, _Literal | _Later) else value


def _expand(value: Any, shape: tuple[int, ...]) -> Any:
    is_ready = isinstance(value, jax.Array) and value.shape == shape
    return value if is_ready else jnp.broadcast_to(value, shape)
