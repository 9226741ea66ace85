"""Eager evaluation of the kernel primitive. On a CPU, packed weights are cached between calls."""

import functools
import importlib
from typing import Any

import jax
from jax.extend.core import Literal, jaxpr_as_fun
from jax.interpreters import xla

from qjax.kernels.memo import derived
from qjax.kernels.primitive import Kernel, kernel_p
from qjax.kernels.sources import Conv
from qjax.promotion import standard_promotion


def _evaluate(*operands: Any, kernel: Kernel, **_: Any) -> list[jax.Array]:
    if not (isinstance(kernel.source, Conv) and _is_on_one_cpu(operands)):
        return xla.apply_primitive(kernel_p, *operands, kernel=kernel)
    key = (kernel, *[(each.shape, each.dtype) for each in operands])
    packed = derived(operands[1], key, lambda: _pack(kernel, *operands))
    return _run(kernel, packed, *operands)


def _is_on_one_cpu(operands: tuple[Any, ...]) -> bool:
    shardings = [each.sharding for each in operands if isinstance(each, jax.Array)]
    is_alone = all(isinstance(each, jax.sharding.SingleDeviceSharding) for each in shardings)
    return is_alone and jax.default_backend() == "cpu" and jax.sharding.get_abstract_mesh().empty


@functools.partial(jax.jit, static_argnums=0)
@standard_promotion
def _lower(kernel: Kernel, *operands: jax.Array) -> list[jax.Array]:
    cpu = importlib.import_module("qjax.kernels.cpu")
    return cpu.lower(kernel, not kernel.is_portable, *operands)


def _split(kernel: Kernel, operands: tuple[jax.Array, ...]) -> tuple[Any, list[Any], list[Any]]:
    """Partially evaluates the lowering: the equations that depend only on the weights pack them.

    Returns the jaxpr, its other equations, and the packed variables that those read.
    """
    closed = _lower.trace(kernel, *operands).jaxpr
    first, weights, *others = closed.jaxpr.invars
    varying, packing, rest = {first, *others}, {weights}, []
    for equation in closed.eqns:
        inputs = {atom for atom in equation.invars if not isinstance(atom, Literal)}
        if inputs & varying:
            varying.update(equation.outvars)
        elif inputs & packing:
            packing.update(equation.outvars)
            continue
        rest.append(equation)
    packing.remove(weights)
    read = (atom for equation in rest for atom in equation.invars if not isinstance(atom, Literal))
    return closed, rest, [atom for atom in dict.fromkeys(read) if atom in packing]


@functools.partial(jax.jit, static_argnums=0)
def _pack(kernel: Kernel, *operands: jax.Array) -> list[jax.Array]:
    closed, _, packed = _split(kernel, operands)
    return jaxpr_as_fun(closed.replace(jaxpr=closed.jaxpr.replace(outvars=packed)))(*operands)


@functools.partial(jax.jit, static_argnums=0)
def _run(kernel: Kernel, packed: list[jax.Array], *operands: jax.Array) -> list[jax.Array]:
    closed, rest, variables = _split(kernel, operands)
    jaxpr = closed.jaxpr.replace(invars=[*closed.jaxpr.invars, *variables], eqns=rest)
    return jaxpr_as_fun(closed.replace(jaxpr=jaxpr))(*operands, *packed)


kernel_p.def_impl(_evaluate)
