"""The promotion rules that qjax's arithmetic is written for."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")


def standard_promotion(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorates a function to run under JAX's default rules, however strict the caller's are.

    It goes on entry points, and on JVP, batching and lowering rules, which JAX calls later.
    """

    @functools.wraps(function)
    def call(*args: Arguments.args, **options: Arguments.kwargs) -> Result:
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return function(*args, **options)

    return call
