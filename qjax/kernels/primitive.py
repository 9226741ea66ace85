"""The primitive behind every fast op.

Its rules are in `batching`, `eager`, `gradients` and `lowering`.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from qjax.kernels.lanes import signs
from qjax.kernels.program import Program
from qjax.kernels.sources import Conv, KernelGradient, Source

_portable = jax.make_user_context(False)


def portable(enabled: bool = True) -> contextlib.AbstractContextManager[None]:
    """A context in which every op runs in plain XLA, without generated kernels.

    Integer results are the same either way. Jitted functions are traced again when it changes.

    Example:
        >>> with qjax.portable():
        ...     ops.dense(jnp.int8([[100]]), jnp.int8([[100]])).item()
        10000
    """
    return _portable(enabled)


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A source, if any, and then an elementwise program whose operand 0 is the source's result.

    Attributes:
        summed: How many of the program's last outputs are summed over all axes but the last.
        is_portable: Whether `portable` was on when the kernel was traced.
    """

    source: Source | None
    program: Program
    summed: int = 0
    is_portable: bool = dataclasses.field(default_factory=lambda: _portable.value)

    def bind(self, *operands: Any) -> list[jax.Array]:
        """Runs the kernel on the source's operands followed by the program's other ones."""
        return kernel_p.bind(*operands, kernel=self)

    def split(self, operands: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        """The source's operands and the program's."""
        arity = self.source.arity if self.source else 0
        return operands[:arity], operands[arity:]

    def shape(self, *operands: Any) -> tuple[int, ...]:
        """The shape over which the program runs."""
        if self.source:
            return self.source.result(*self.split(operands)[0]).shape
        return jnp.broadcast_shapes(*self.program.lane_shapes([each.shape for each in operands]))

    @property
    def sums(self) -> int:
        """How many of the last results are sums over the batch."""
        return 1 if isinstance(self.source, KernelGradient) else self.summed

    def unpacked(self, operands: Sequence[Any]) -> tuple["Kernel", tuple[Any, ...]]:
        """The same kernel and operands, with packed input bits spread out to int8."""
        if not (isinstance(self.source, Conv) and self.source.is_packed):
            return self, tuple(operands)
        source, words = dataclasses.replace(self.source, is_packed=False), operands[0]
        x = signs(words, 8 * words.shape[-1])
        return dataclasses.replace(self, source=source), (x, *operands[1:])

    def define(self, *operands: Any, evaluate: Callable[..., Any] | None = None) -> list[jax.Array]:
        """The portable definition, or the same with `evaluate` in the source's place."""
        own, others = self.split(self.unpacked(operands)[1])
        results = self.program(*([(evaluate or self.source)(*own)] if self.source else []), *others)
        kept = len(results) - self.summed
        return results[:kept] + [each.sum(tuple(range(each.ndim - 1))) for each in results[kept:]]


kernel_p = Primitive("qjax_kernel")
kernel_p.multiple_results = True


@kernel_p.def_abstract_eval
def _result_types(*operands: Any, kernel: Kernel) -> list[Any]:
    if all(each.sharding.mesh.empty for each in operands):
        shape, program = kernel.shape(*operands), kernel.program
        shapes, kept = program.output_shapes(shape), len(program.outputs) - kernel.summed
        shapes[kept:] = [shape[-1:]] * kernel.summed
        return list(map(jax.core.ShapedArray, shapes, program.output_dtypes))
    # Tracing the definition gets shardings and `shard_map`'s varying axes right too.
    results = jax.make_jaxpr(kernel.define)(*operands).out_avals
    return [each.update(weak_type=False) for each in results]
