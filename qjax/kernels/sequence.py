"""A primitive that holds a whole function, so that the CPU can run its kernels back to back."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Primitive
from jax.interpreters import ad, batching, mlir

from qjax.arrays import is_traced
from qjax.promotion import standard_promotion

Function = Callable[..., Sequence[jax.Array]]

sequence_p = Primitive("qjax_sequence")
sequence_p.multiple_results = True


def by_example(function: Function, shared: int = 0) -> Function:
    """Wraps a function whose arguments and results all have a batch of independent examples.

    On a CPU it is traced once, for one example, and a slice of any batch goes through many kernels
    in one call. The kernels run one by one on several devices, under `vmap` or differentiation,
    and if `function` captures traced arrays. Pass those as its last `shared` arguments instead.
    """
    traced = jax.jit(lambda *arrays: list(function(*arrays)))

    def call(*arrays: jax.Array) -> Sequence[jax.Array]:
        own = arrays[: len(arrays) - shared]
        (batch, *others) = {each.shape[0] for each in own} or {0}
        is_plain = isinstance(batch, int) and batch > 0 and not others
        has_mesh = any(not jax.typeof(each).sharding.mesh.empty for each in arrays)
        if not is_plain or has_mesh or jax.default_backend() != "cpu":
            return function(*arrays)
        examples = (jax.ShapeDtypeStruct((1, *each.shape[1:]), each.dtype) for each in own)
        example = traced.trace(*examples, *arrays[len(own) :]).jaxpr
        if is_traced(example.consts) or len(example.in_avals) != len(arrays):
            return function(*arrays)
        if example.effects or not _grouping().follows_inputs(example, shared):
            return function(*arrays)
        return sequence_p.bind(*arrays, function=function, example=example)

    return call


def _grouping() -> Any:
    """Imported late, to keep `import qjax` quick."""
    return importlib.import_module("qjax.kernels.cpu.grouping")


def _evaluate(*operands: jax.Array, function: Function, example: ClosedJaxpr) -> list[jax.Array]:
    return list(function(*operands))


def _result_types(*operands: Any, function: Function, example: ClosedJaxpr) -> list[Any]:
    batch = operands[0].shape[0]
    return [y.update(shape=(batch * y.shape[0], *y.shape[1:])) for y in example.out_avals]


def _batch(operands: Sequence[Any], axes: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    results = jax.vmap(lambda *arrays: _evaluate(*arrays, **params), tuple(axes))(*operands)
    return results, [0] * len(results)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    tangents = list(map(ad.instantiate_zeros, tangents))
    return jax.jvp(lambda *arrays: _evaluate(*arrays, **params), list(primals), tangents)


@standard_promotion
def _lower_for_cpu(ctx: Any, *operands: Any, function: Function, example: ClosedJaxpr) -> Any:
    axes = ctx.module_context.axis_context
    is_alone = not isinstance(axes, mlir.SPMDAxisContext) and axes.num_devices == 1
    if is_alone and not ctx.module_context.lowering_parameters.for_export:
        return mlir.lower_fun(_grouping().run)(ctx, *operands, example=example)
    return mlir.lower_fun(_evaluate)(ctx, *operands, function=function, example=example)


sequence_p.def_impl(_evaluate)
sequence_p.def_abstract_eval(_result_types)
batching.primitive_batchers[sequence_p] = _batch
ad.primitive_jvps[sequence_p] = _jvp
mlir.register_lowering(sequence_p, mlir.lower_fun(_evaluate))
mlir.register_lowering(sequence_p, _lower_for_cpu, platform="cpu")
