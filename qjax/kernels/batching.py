"""The kernel primitive under `vmap`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import batching

from qjax.explicit import replicated
from qjax.kernels.primitive import Batch, Kernel, kernel_p
from qjax.promotion import standard_promotion


@standard_promotion
def _batch(
    operands: Sequence[Any], axes: Sequence[Any], *, kernel: Kernel, **_: Any
) -> tuple[Any, Any]:
    """Folds the mapped axis into the batch axis where the weights are shared, and loops if not."""
    mapped = {n: jnp.moveaxis(operands[n], a, 0) for n, a in enumerate(axes) if a is not None}
    shapes = [mapped[n].shape[1:] if n in mapped else jnp.shape(v) for n, v in enumerate(operands)]
    batch, size = Batch.of(kernel, shapes), next(iter(mapped.values())).shape[0]

    def run(replaced: dict[int, Any]) -> list[jax.Array]:
        return kernel.bind(*(replaced.get(n, operand) for n, operand in enumerate(operands)))

    def fold(n: int, batch: Batch) -> jax.Array:
        operand = mapped[n] if n in mapped else jnp.asarray(operands[n])[None]
        operand = lax.expand_dims(operand, range(1, batch.rank + 2 - operand.ndim))
        operand = jnp.broadcast_to(operand, (size, batch.size, *operand.shape[2:]))
        return operand.reshape(size * batch.size, *operand.shape[2:])

    if size == 1:
        results = [each[None] for each in run({n: each[0] for n, each in mapped.items()})]
    elif (
        kernel.source is None
        and not kernel.summed
        and mapped.keys().isdisjoint(kernel.program.tables)
    ):
        # An elementwise kernel just broadcasts over the mapped axis.
        rank = max(map(len, kernel.program.lane_shapes(shapes)))
        results = run(
            {n: lax.expand_dims(v, range(1, rank + 2 - v.ndim)) for n, v in mapped.items()}
        )
    elif batch and not kernel.sums and mapped.keys() <= {*batch.separable}:
        folded = run({n: fold(n, batch) for n in {*mapped, *batch.spanning}})
        results = [each.reshape(size, batch.size, *each.shape[1:]) for each in folded]
    else:
        results = lax.map(run, replicated(mapped))
    return results, [0] * len(results)


batching.primitive_batchers[kernel_p] = _batch
