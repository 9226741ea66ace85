"""Runs the jaxpr of one example on a batch: runs of kernels as chains, and the rest by `vmap`."""

import dataclasses
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from qjax import jaxprs
from qjax.arrays import Array
from qjax.kernels import cpu
from qjax.kernels.batching import Batch
from qjax.kernels.cpu import moves
from qjax.kernels.cpu.chain import Arrays, Chain, Link, Tensor
from qjax.kernels.primitive import Kernel, kernel_p
from qjax.kernels.program import Instruction, Program

_LITTLE = 4096  # XLA does better with more elements, as it fuses such equations.


@dataclasses.dataclass(frozen=True)
class _Plan:
    inputs: list[Tensor]
    steps: list[Link | Chain]
    results: list[Tensor]


# A plan holds its chains' code and packed weights, for the next batch size.
_plans: weakref.WeakKeyDictionary[ClosedJaxpr, _Plan] = weakref.WeakKeyDictionary()


def follows_inputs(example: ClosedJaxpr, shared: int) -> bool:
    """Whether every result depends on the inputs, so that its first axis grows with theirs.

    The last `shared` inputs serve all examples. This makes the plan that `run` follows.
    """
    return all(each.is_batched and each.shape for each in _plan(example, shared).results)


def run(*operands: jax.Array, example: ClosedJaxpr) -> list[Array]:
    """The results for a batch. Until the end, each tensor has one more axis for it."""
    plan, batch = _plans[example], len(operands[0])
    arrays: Arrays = {
        tensor: x[:, None] if tensor.is_batched else x
        for tensor, x in zip(plan.inputs, operands, strict=True)
    }
    for step in plan.steps:
        step.run(arrays, batch)
    return [arrays[y].reshape(batch * y.shape[0], *y.shape[1:]) for y in plan.results]


def _plan(example: ClosedJaxpr, shared: int) -> _Plan:
    if example not in _plans:
        links: list[Link] = []
        own = len(example.in_avals) - shared
        inputs = [Tensor(x.shape, x.dtype, n < own) for n, x in enumerate(example.in_avals)]
        results = _flatten(links, example, inputs)
        _plans[example] = _Plan(inputs, _group(links, results), results)
    return _plans[example]


def _group(links: Sequence[Link], results: Sequence[Tensor]) -> list[Link | Chain]:
    """A link that no chain can hold goes before the open chain, unless it needs its results."""
    last_reads = {tensor: n for n, link in enumerate(links) for tensor in link.inputs}
    last_reads |= dict.fromkeys(results, len(links))
    steps: list[Link | Chain] = []
    waiting: list[Link] = []
    made: set[Tensor] = set()

    def close(now: int) -> None:
        kept = [each for link in waiting for each in link.outputs if last_reads.get(each, 0) >= now]
        steps.extend([Chain(waiting.copy(), kept)] if kept else [])
        waiting.clear()
        made.clear()

    for n, link in enumerate(links):
        if (link.is_reshape and link.inputs[0] in made) or _is_chainable(link):
            waiting.append(link)
            made.update(link.outputs)
            continue
        if made.intersection(link.inputs):
            close(n)
        steps.append(link)
    close(len(links))
    return steps


def _flatten(links: list[Link], jaxpr: Any, arguments: Sequence[Tensor]) -> list[Tensor]:
    """Appends the equations, with calls inlined. Derivatives no longer matter in a lowering."""
    return jaxprs.interpret(jaxpr, arguments, functools.partial(_append, links), Tensor.of)


def _append(links: list[Link], equation: Any, inputs: list[Tensor]) -> Sequence[Tensor]:
    name, params = equation.primitive.name, equation.params
    if name in ("jit", "custom_jvp_call"):
        return _flatten(links, params.get("call_jaxpr") or params["jaxpr"], inputs)
    if name == "stop_gradient":
        return inputs
    is_batched = any(each.is_batched for each in inputs)
    outputs = [Tensor(each.aval.shape, each.aval.dtype, is_batched) for each in equation.outvars]
    links.append(Link(_as_kernel(equation) if is_batched else equation, inputs, outputs))
    return outputs


def _as_kernel(equation: Any) -> Any:
    """A little integer arithmetic, such as that on a gate, as a kernel that a chain can hold."""
    name, types = equation.primitive.name, [each.aval for each in equation.invars]
    if name not in ("add", "sub", "mul", "shift_left", "convert_element_type"):
        return equation
    result = equation.outvars[0].aval
    if result.size > _LITTLE or any(each.dtype.kind not in "iu" for each in (*types, result)):
        return equation
    steps = [Instruction("operand", each.dtype, constant=n) for n, each in enumerate(types)]
    program = Program(
        (*steps, Instruction(name, result.dtype, tuple(range(len(steps))))), (len(steps),)
    )
    return equation.replace(primitive=kernel_p, params={"kernel": Kernel(None, program)})


def _is_chainable(link: Link) -> bool:
    """Whether it is a move, or a kernel that takes examples joined along the first axis."""
    if link.equation.primitive is not kernel_p:
        is_move = moves.accepts(link.equation) and not link.is_reshape
        return is_move and link.outputs[0].is_batched and cpu.accepts([*link.inputs, *link.outputs])
    kernel, inputs = link.kernel, link.inputs
    batch = Batch.of(kernel, [each.shape for each in inputs])
    if not batch or kernel.sums or kernel.is_portable or not cpu.accepts(inputs):
        return False
    batched, shape = {n for n, x in enumerate(inputs) if x.is_batched}, kernel.shape(*inputs)
    if not batched or not {*batch.spanning} <= batched <= {*batch.separable}:
        return False
    others = [inputs[n].shape for n in batched if not kernel.source or n >= kernel.source.arity]
    if kernel.source:
        return all(each == shape for each in others)
    return all(len(each) == len(shape) and each[0] == shape[0] for each in others)
