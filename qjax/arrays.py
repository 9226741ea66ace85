"""Taking arrays from users, and working on constants with NumPy."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from qjax.callbacks import HostCall
from qjax.formats import BIPOLAR, Format

# NumPy arrays stay NumPy arrays, so that constants are known while a function is traced.
Array = jax.Array | np.ndarray
Result = TypeVar("Result")


def is_traced(*trees: Any) -> bool:
    """Whether any leaf's value is unknown because JAX is tracing it."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree_util.tree_leaves(trees))


def namespace(*trees: Any) -> Any:
    """NumPy if every leaf is known, else `jax.numpy`."""
    return jnp if is_traced(*trees) else np


def is_integer(array: Array) -> bool:
    return array.dtype.kind in "iu"


def as_array(name: str, value: Any) -> Array:
    """Makes a 32-bit array of `value`, refusing the integers that JAX would silently wrap."""
    if isinstance(value, jax.Array):
        return value
    if type(value) is int and abs(value) < 2**31:
        return np.array(value, np.int32)
    if is_traced(value):
        return jnp.asarray(value)
    array = np.asarray(value)
    if not (array.dtype.kind in "biuf" or jnp.issubdtype(array.dtype, jnp.number)):
        raise TypeError(f"{name} must be an array of numbers, got {type(value).__name__}")
    if array.dtype == np.float64:
        return array.astype(np.float32)
    if array.dtype.itemsize == 8 and is_integer(array):
        require_within(name, array, -(2**31), 2**31 - 1)
        return array.astype(np.int32)
    return array


def as_integers(name: str, value: Any) -> Array:
    """Like `as_array`, for an argument that must hold integers of at most 32 bits."""
    array = as_array(name, value)
    if not is_integer(array) or array.dtype.itemsize > 4 or array.dtype == np.uint32:
        raise TypeError(f"{name} must hold integers that fit int32, got dtype {array.dtype}")
    return array


def require_within(name: str, value: Any, low: int, high: int) -> None:
    """Checks the range of `value`, if it is known."""
    if is_traced(value) or (array := np.asarray(value)).size == 0:
        return
    for extreme in map(int, array.flat if array.size == 1 else (array.min(), array.max())):
        if not low <= extreme <= high:
            raise ValueError(f"{name} must lie in [{low}, {high}], got {extreme}")


def require_codes(name: str, value: Any, format: Format) -> None:
    """Checks that `value` keeps to a format, if it is known."""
    require_within(name, value, format.min, format.max)
    if format == BIPOLAR and not is_traced(value) and not np.asarray(value).all():
        raise ValueError(f"{name} must hold only -1 and +1, got 0")


def on_host(function: Callable[..., Result], *args: Any) -> Result:
    """Calls a NumPy function of arrays now, or by callback if they are traced.

    This is how constants are derived once: float64 and the C library's functions give the same
    bits eagerly, under `jit` and on any device. No gradient flows through the call. The result's
    shapes are found by calling `function` on ones, and its arrays must have at most 32 bits.
    """
    return _call_on_host(function, args, is_check=False)


def checked_on_host(check: Callable[..., None], value: Array, *args: Any) -> Array:
    """Returns `value` once `check(value, *args)`, a NumPy function, has raised no error."""

    def passing(known: np.ndarray, *others: Any) -> np.ndarray:
        check(known, *others)
        return known

    return _call_on_host(passing, (value, *args), is_check=True)


def _call_on_host(function: Callable[..., Result], args: Any, is_check: bool) -> Result:
    leaves, structure = jax.tree.flatten(args)
    if not is_traced(leaves):
        return function(*jax.tree.unflatten(structure, map(np.asarray, leaves)))
    leaves = [jax.lax.stop_gradient(x) if is_traced(x) else jnp.asarray(x) for x in leaves]
    example = function(*jax.tree.unflatten(structure, [np.ones(x.shape, x.dtype) for x in leaves]))
    results, result_structure = jax.tree.flatten(example)
    types = [jax.ShapeDtypeStruct(np.shape(each), np.asarray(each).dtype) for each in results]

    def flat(*arrays: np.ndarray) -> list[np.ndarray]:
        result = function(*jax.tree.unflatten(structure, arrays))
        return list(map(np.asarray, jax.tree.leaves(result)))

    return jax.tree.unflatten(result_structure, HostCall(flat, types, is_check).bind(*leaves))
