"""A custom VJP that, unlike `jax.custom_vjp`, keeps forward mode and higher orders working."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from qjax.promotion import standard_promotion
from qjax.qarray import with_gradient_of

Function = Callable[..., jax.Array]

# A JVP, linear in its last operands, the tangents. Its transpose rule calls the custom VJP.
tangent_p = Primitive("qjax_tangent")


def quick_surrogate(definition: Function, quick: Function, fixed: Any, *inputs: Any) -> Any:
    """Zeros with the derivatives of `definition(fixed, *inputs)` for its float `inputs`.

    `quick` must have the same first derivatives, and may be a `jax.custom_vjp`. It alone is traced
    for a plain gradient, and `definition` serves in forward mode and at higher orders. `fixed` is
    a pytree that takes no gradient.
    """
    return _call(definition, quick, lax.stop_gradient(fixed), inputs)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _call(definition: Function, quick: Function, fixed: Any, inputs: tuple[Any, ...]) -> jax.Array:
    return jnp.zeros_like(standard_promotion(quick)(fixed, *inputs))


@_call.defjvp
@standard_promotion
def _call_jvp(definition: Function, quick: Function, primals: Any, tangents: Any) -> Any:
    fixed, inputs = lax.stop_gradient(primals[0]), primals[1]
    value, backward = jax.vjp(functools.partial(quick, fixed), *lax.stop_gradient(inputs))
    operands, structure = jax.tree.flatten((backward, fixed, inputs, tangents[1]))
    tangent = tangent_p.bind(
        *operands, definition=definition, structure=structure, result=jax.typeof(value)
    )
    return with_gradient_of(definition, jnp.zeros_like(value), fixed, *inputs), tangent


@standard_promotion
def _forward(*operands: Any, definition: Function, structure: Any, result: Any) -> jax.Array:
    _, fixed, inputs, tangents = structure.unflatten(operands)
    return jax.jvp(functools.partial(definition, fixed), inputs, tangents)[1]


@standard_promotion
def _backward(
    cotangent: Any, *operands: Any, definition: Function, structure: Any, result: Any
) -> list[jax.Array | None]:
    def defined(cotangent: jax.Array, fixed: Any, *inputs: Any) -> Any:
        return jax.vjp(functools.partial(definition, fixed), *inputs)[1](cotangent)

    backward, fixed, inputs, _ = structure.unflatten(operands)
    cotangent = ad.instantiate_zeros(cotangent)
    # The custom VJP gives the values, and the definition gives their own derivatives.
    values = backward(lax.stop_gradient(cotangent))
    gradients = jax.tree.leaves(with_gradient_of(defined, values, cotangent, fixed, *inputs))
    gradients = [None] * (len(operands) - len(gradients)) + gradients
    return [
        g if ad.is_undefined_primal(x) else None for x, g in zip(operands, gradients, strict=True)
    ]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    tangents = [ad.instantiate_zeros(each) for each in tangents]
    return jax.jvp(functools.partial(_forward, **params), list(primals), tangents)


def _batch(operands: Sequence[Any], axes: Sequence[Any], **params: Any) -> tuple[jax.Array, int]:
    return jax.vmap(functools.partial(_forward, **params), tuple(axes))(*operands), 0


tangent_p.def_impl(_forward)
tangent_p.def_abstract_eval(lambda *_, result, **unused: result)
ad.primitive_jvps[tangent_p] = _jvp
ad.primitive_transposes[tangent_p] = _backward
batching.primitive_batchers[tangent_p] = _batch
mlir.register_lowering(tangent_p, mlir.lower_fun(_forward, multiple_results=False))
