"""A primitive that holds a whole function, so that the CPU can run its kernels back to back."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from qjax.arrays import is_traced

sequence_p = Primitive("qjax_sequence")
sequence_p.multiple_results = True


def in_sequence(function: Callable[..., Sequence[jax.Array]], *arrays: Any) -> Sequence[jax.Array]:
    """`function(*arrays)`. On a CPU, a slice of the batch may go through many kernels in one call.

    The kernels run one by one on several devices, under `vmap` or differentiation, and if
    `function` captures traced arrays.
    """
    if jax.default_backend() != "cpu":
        return function(*arrays)
    jaxpr = jax.make_jaxpr(lambda *values: list(function(*values)))(*arrays)
    if is_traced(jaxpr.consts):
        return jaxpr_as_fun(jaxpr)(*arrays)
    return sequence_p.bind(*arrays, jaxpr=jaxpr)


def _evaluate(*operands: Any, jaxpr: Any) -> list[Any]:
    return jaxpr_as_fun(jaxpr)(*operands)


def _batch(operands: Sequence[Any], axes: Sequence[Any], *, jaxpr: Any) -> tuple[Any, Any]:
    results = jax.vmap(jaxpr_as_fun(jaxpr), tuple(axes))(*operands)
    return results, [0] * len(results)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: Any) -> tuple[Any, Any]:
    return jax.jvp(jaxpr_as_fun(jaxpr), list(primals), list(map(ad.instantiate_zeros, tangents)))


def _lower_for_cpu(ctx: Any, *operands: Any, jaxpr: Any) -> Any:
    axes = ctx.module_context.axis_context
    is_alone = not isinstance(axes, mlir.SPMDAxisContext) and axes.num_devices == 1
    is_native = is_alone and not ctx.module_context.lowering_parameters.for_export
    run = importlib.import_module("qjax.kernels.cpu.grouping").run if is_native else _evaluate
    return mlir.lower_fun(run)(ctx, *operands, jaxpr=jaxpr)


sequence_p.def_impl(_evaluate)
sequence_p.def_abstract_eval(lambda *_, jaxpr: jaxpr.out_avals)
batching.primitive_batchers[sequence_p] = _batch
ad.primitive_jvps[sequence_p] = _jvp
mlir.register_lowering(sequence_p, mlir.lower_fun(_evaluate))
mlir.register_lowering(sequence_p, _lower_for_cpu, platform="cpu")
