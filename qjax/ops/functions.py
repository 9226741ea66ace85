"""The functions behind lookup tables: on the host to fill a table, and in JAX for gradients."""

import contextlib
import ctypes
import ctypes.util
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax import kernels
from qjax.arrays import Array, is_traced, on_host

RealFunction = str | Callable[[Any], Any]


@functools.cache
def _c_function(name: str, dtype: np.dtype) -> Callable[..., np.ndarray]:
    real = np.ctypeslib.as_ctypes_type(dtype)
    library = ctypes.CDLL(ctypes.util.find_library("m") or "ucrtbase")
    function = ctypes.CFUNCTYPE(real, real)((name + "f" * (dtype == np.float32), library))
    return np.vectorize(function, [dtype])


def _c(name: str, x: np.ndarray) -> np.ndarray:
    """The C library's function, which runtimes call. NumPy's and XLA's differ in the last bit."""
    return _c_function(name, x.dtype)(x)


def _gelu_tanh(x: np.ndarray) -> np.ndarray:
    return 0.5 * x * (1 + _c("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


class _Named(NamedTuple):
    on_numpy: Callable[[np.ndarray], np.ndarray]
    on_device: Callable[[jax.Array], jax.Array]


NAMED = {
    "exp": _Named(lambda x: _c("exp", x), jnp.exp),
    "log": _Named(lambda x: _c("log", np.maximum(x, 0)), jnp.log),
    "rsqrt": _Named(lambda x: 1 / np.sqrt(np.where(x > 0, x, 0)), lax.rsqrt),
    "sigmoid": _Named(lambda x: 1 / (1 + _c("exp", -x)), jax.nn.sigmoid),
    "tanh": _Named(lambda x: _c("tanh", x), jnp.tanh),
    "gelu": _Named(
        lambda x: 0.5 * x * _c("erfc", x * -math.sqrt(0.5)),
        functools.partial(jax.nn.gelu, approximate=False),
    ),
    "gelu_tanh": _Named(_gelu_tanh, jax.nn.gelu),
    "silu": _Named(lambda x: x / (1 + _c("exp", -x)), jax.nn.silu),
}


def on_numpy(function: RealFunction, precision: Any) -> Callable[[np.ndarray], np.ndarray]:
    """`function` on NumPy arrays, with results of `precision`."""
    if not callable(function):
        return lambda x: _named(function).on_numpy(x.astype(precision))

    def evaluate(x: np.ndarray) -> np.ndarray:
        with jax.ensure_compile_time_eval():
            return np.array([_at(function, each) for each in x.tolist()], precision)

    return evaluate


def _at(function: Callable[[Any], Any], x: float) -> Any:
    try:
        return float(function(x))
    except (OverflowError, ZeroDivisionError):
        return math.inf
    except ValueError:  # How `math` says that `x` is outside its domain.
        return math.nan


@dataclasses.dataclass(frozen=True)
class _WithoutJax:
    """A function that is known to be safe in a host callback."""

    function: Callable[[float], Any]

    def __call__(self, x: float) -> Any:
        return self.function(x)


def fill_on_host(fill: Callable[..., np.ndarray], function: RealFunction, *grids: Any) -> Array:
    """`on_host` of `fill(function, *grids)`, where `function` may call JAX.

    A callback that calls JAX can deadlock. So one run of `fill` collects the points that it asks
    for, the device evaluates them, and a second run replays those values. Concrete grids take the
    same path, so eager and jitted tables agree bit for bit.
    """
    if not callable(function) or isinstance(function, _WithoutJax):
        return on_host(functools.partial(fill, function), *grids)
    if not _calls_jax(function):
        return on_host(functools.partial(fill, _WithoutJax(function)), *grids)

    def collect(*known: Any) -> np.ndarray:
        points: list[float] = []
        fill(_WithoutJax(lambda x: points.append(x) or 0.0), *known)  # type: ignore[func-returns-value]
        return np.array(points, np.float32)

    def replay(values: np.ndarray, *known: Any) -> np.ndarray:
        remaining = iter(values.tolist())
        return fill(_WithoutJax(lambda x: next(remaining)), *known)

    points = on_host(collect, *grids)
    try:
        with contextlib.nullcontext() if is_traced(points) else jax.ensure_compile_time_eval():
            values = kernels.pointwise(lambda x: jnp.float32(jax.vmap(function)(x)), points)
    except jax.errors.JAXTypeError as error:
        if not is_traced(points):
            return on_host(functools.partial(fill, _WithoutJax(function)), *grids)
        raise TypeError(
            "function calls JAX but cannot be traced, so it cannot fill a table whose scale is "
            "traced; write it in jax.numpy alone, or in math and NumPy alone"
        ) from error
    return on_host(replay, values, *grids)


def _calls_jax(function: Callable[[Any], Any]) -> bool:
    """Whether it calls JAX, probed at Python floats of both signs and many magnitudes."""
    points = [0.0, *(factor * 2.0**n for n in range(-10, 11) for factor in (1, -1, 1.5, -1.5))]
    try:
        return bool(jax.make_jaxpr(lambda: [_at(function, x) for x in points])().eqns)
    except jax.errors.JAXTypeError:  # The result was traced, so it is no Python float.
        return True


def on_device(function: RealFunction) -> Callable[[jax.Array], jax.Array]:
    return function if callable(function) else _named(function).on_device


def _named(name: str) -> _Named:
    if name not in NAMED:
        raise ValueError(f"function must be callable or one of {', '.join(NAMED)}; got {name!r}")
    return NAMED[name]
