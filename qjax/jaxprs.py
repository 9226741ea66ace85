"""A jaxpr interpreter whose values and per-equation rule are supplied by the caller."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal


def interpret(
    jaxpr: Any,
    arguments: Sequence[Any],
    apply: Callable[[Any, list[Any]], Sequence[Any]],
    constant: Callable[[Any], Any] = lambda array: array,
) -> list[Any]:
    """The results of calling `apply(equation, inputs)` on each equation in turn.

    The jaxpr may be closed. Its constants and literals pass through `constant`. A broadcast that
    reorders axes arrives as a transpose and a broadcast that does not.
    """
    constants, jaxpr = map(constant, getattr(jaxpr, "consts", ())), getattr(jaxpr, "jaxpr", jaxpr)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(atom: Any) -> Any:
        if isinstance(atom, Literal):
            return constant(np.asarray(atom.val, jnp.result_type(atom.aval)))
        return values[atom]

    for equation in jaxpr.eqns:
        inputs = [read(atom) for atom in equation.invars]
        if (parts := _split_broadcast(equation)) is None:
            results = apply(equation, inputs)
        else:
            results = interpret(parts, inputs, apply, constant)
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _split_broadcast(equation: Any) -> Any:
    """A transpose and an in-order broadcast, as a jaxpr, if the broadcast reorders axes."""
    if equation.primitive.name != "broadcast_in_dim":
        return None
    axes = list(equation.params["broadcast_dimensions"])
    if axes == sorted(axes):
        return None
    ordered = equation.replace(params=equation.params | {"broadcast_dimensions": (*sorted(axes),)})
    order = np.argsort(axes).tolist()
    return jax.make_jaxpr(lambda x: bind(ordered, [x.transpose(order)]))(equation.invars[0].aval)


def keeps_order(name: str, params: Mapping[str, Any]) -> bool:
    """Whether an equation that keeps the element count also keeps their row-major order."""
    is_plain = name == "reshape" and not params.get("dimensions")
    return is_plain or name in ("squeeze", "broadcast_in_dim")


def bind(equation: Any, inputs: Sequence[Any]) -> Sequence[Any]:
    """Runs an equation on arrays."""
    primitive = equation.primitive
    results = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]
