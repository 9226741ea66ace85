"""The decorator of public ops, which normalizes shardings and promotion rules."""

import functools
from collections.abc import Callable
from typing import Any

from qjax.explicit import by_batch, replicated
from qjax.promotion import Arguments, Result, standard_promotion


def op(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Shards the first argument by batch, replicates the rest, and uses standard promotion."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **options: Arguments.kwargs) -> Result:
        operands: Any = (*by_batch(args[:1]), *replicated(args[1:]))
        return function(*operands, **replicated(options))

    return standard_promotion(call)
