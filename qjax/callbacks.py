"""Calls of NumPy functions from compiled code, and merging many of them into one."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive
from jax.interpreters import batching, mlir

from qjax import jaxprs
from qjax.explicit import replicated

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True, eq=False)
class HostCall:
    """A NumPy function from arrays to a list of arrays.

    Attributes:
        is_check: It only raises errors, and returns its first argument.
    """

    function: Callable[..., Sequence[np.ndarray]]
    results: Sequence[jax.ShapeDtypeStruct]
    is_check: bool = False

    def bind(self, *arrays: jax.typing.ArrayLike) -> list[jax.Array]:
        return host_p.bind(*arrays, call=self)

    def compute(self, *arrays: jax.Array) -> list[np.ndarray]:
        return list(self.function(*map(np.asarray, arrays)))


def _call_back(*arrays: jax.Array, call: HostCall) -> list[jax.Array]:
    return jax.pure_callback(call.compute, list(call.results), *arrays)


def _call_back_in_place(*arrays: jax.Array, call: HostCall) -> list[jax.Array]:
    """Ten times as quick where the buffers are the host's, since it makes no JAX arrays."""

    def fill(context: object, outputs: Sequence[jax.Array], *values: jax.Array) -> None:
        for output, result in zip(outputs, call.compute(*values), strict=True):
            np.copyto(np.asarray(output), result)

    return buffer_callback(fill, list(call.results))(*arrays)


def _batch(
    arrays: Sequence[jax.Array], axes: Sequence[int | None], *, call: HostCall
) -> tuple[list[jax.Array], list[int]]:
    def one(rows: dict[int, jax.Array]) -> list[jax.Array]:
        return call.bind(*(rows.get(n, array) for n, array in enumerate(arrays)))

    mapped = {n: jnp.moveaxis(arrays[n], at, 0) for n, at in enumerate(axes) if at is not None}
    return lax.map(one, replicated(mapped)), [0] * len(call.results)


host_p = Primitive("qjax_host_call")
host_p.multiple_results = True
host_p.def_impl(lambda *xs, call: jax.device_put(call.compute(*xs)))
host_p.def_abstract_eval(
    lambda *_, call: [jax.core.ShapedArray(each.shape, each.dtype) for each in call.results]
)
batching.primitive_batchers[host_p] = _batch
# As for JAX's own callbacks, each use on a TPU needs channels of its own.
mlir.register_lowering(host_p, mlir.lower_fun(_call_back), cacheable=False)
mlir.register_lowering(host_p, mlir.lower_fun(_call_back_in_place), platform="cpu")


def with_one_host_call(function: Callable[[], Result]) -> Result:
    """`function()`, with its host calls merged into one that remembers its latest results.

    A host call stalls an accelerator. A further one is needed only where the device computes one
    call's argument from another's result.
    """
    closed, shapes = jax.make_jaxpr(function, return_shape=True)()
    schedule = _Schedule(any(not call.is_check for call in _host_calls(closed)))
    results = schedule.add(closed, [])
    tasks = sorted(schedule.tasks, key=lambda task: task.stage)
    for stage, group in itertools.groupby(tasks, key=lambda task: task.stage):
        if stage % 2:
            _run_on_host(list(group))
        else:
            for task in group:
                task.finish(jaxprs.bind(task.equation, list(map(_value, task.inputs))))
    return jax.tree.unflatten(jax.tree.structure(shapes), map(_value, results))


@dataclasses.dataclass(eq=False)
class _Promise:
    """A result of a task. Odd stages run on the host, and even ones on the device."""

    stage: int
    value: object = None


@dataclasses.dataclass
class _Task:
    stage: int
    equation: JaxprEqn
    inputs: Sequence[object]
    outputs: Sequence[_Promise]

    def finish(self, values: Sequence[object]) -> None:
        for promise, value in zip(self.outputs, values, strict=True):
            promise.value = value


class _Schedule:
    """Gives each equation the earliest stage that its inputs allow."""

    def __init__(self, has_derivations: bool) -> None:
        self.tasks: list[_Task] = []
        self.has_derivations = has_derivations

    def add(self, closed: ClosedJaxpr, arguments: Sequence[object]) -> list[object]:
        return jaxprs.interpret(closed, arguments, self._place)

    def _place(self, equation: JaxprEqn, inputs: list[object]) -> Sequence[object]:
        name, is_host = equation.primitive.name, equation.primitive is host_p
        if name == "jit" and _host_calls(equation.params["jaxpr"]):
            return self.add(equation.params["jaxpr"], inputs)
        stage = max((x.stage for x in inputs if isinstance(x, _Promise)), default=0)
        if name == "stop_gradient" and stage % 2:
            return inputs
        stage += stage % 2 != is_host
        outputs = [_Promise(stage) for _ in equation.outvars]
        self.tasks.append(_Task(stage, equation, inputs, outputs))
        # Nothing need wait for a check if other results keep the merged call alive.
        is_idle = is_host and equation.params["call"].is_check and self.has_derivations
        return inputs[:1] if is_idle else outputs


def _run_on_host(tasks: Sequence[_Task]) -> None:
    made = [promise for task in tasks for promise in task.outputs]
    own = set(map(id, made))
    given = {id(x): _value(x) for task in tasks for x in task.inputs if id(x) not in own}
    types = {key: (np.shape(x), jnp.result_type(x)) for key, x in given.items()}
    # The callback outlives the trace, so it holds no tracer.
    calls = [
        (task.equation.params["call"], list(map(id, task.inputs)), list(map(id, task.outputs)))
        for task in tasks
    ]

    # Equal layers share one compiled function, so a call for one layer remembers several.
    @functools.lru_cache(maxsize=max(1, 64 // len(tasks)))
    def compute(*contents: bytes) -> list[np.ndarray]:
        known = {
            key: np.frombuffer(content, dtype).reshape(shape)
            for (key, (shape, dtype)), content in zip(types.items(), contents, strict=True)
        }
        for call, inputs, outputs in calls:
            known.update(zip(outputs, call.function(*(known[key] for key in inputs)), strict=True))
        return [known[key] for *_, outputs in calls for key in outputs]

    results = [each for call, *_ in calls for each in call.results]
    merged = HostCall(lambda *arrays: compute(*(each.tobytes() for each in arrays)), results)
    for promise, value in zip(made, merged.bind(*given.values()), strict=True):
        promise.value = value


def _host_calls(closed: ClosedJaxpr) -> list[HostCall]:
    calls = []
    for equation in closed.eqns:
        if equation.primitive is host_p:
            calls.append(equation.params["call"])
        elif equation.primitive.name == "jit":
            calls += _host_calls(equation.params["jaxpr"])
    return calls


def _value(x: object) -> Any:
    return x.value if isinstance(x, _Promise) else x
