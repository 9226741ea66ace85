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

from qjax.explicit import by_batch, is_sharded, replicated
from qjax.kernels.lanes import signs
from qjax.kernels.program import Program
from qjax.kernels.sources import Conv, KernelGradient, Source
from qjax.promotion import standard_promotion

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
        params: dict[str, Any] = {"kernel": self}
        if isinstance(self.source, Conv) and self.source.constant:
            # JAX's caches hold a primitive's parameters until a jaxpr among them is collected.
            # This empty one is collected with the equation, which lets the weights be freed.
            params["lease"] = jax.make_jaxpr(lambda: ())()
        return kernel_p.bind(*self._reshard(operands), **params)

    def _reshard(self, operands: Sequence[Any]) -> Sequence[Any]:
        """Reshards explicitly sharded operands: alike on the batch axis, or else replicated."""
        if not is_sharded(operands):
            return operands
        batch = Batch.of(self, [jnp.shape(each) for each in operands])
        split = by_batch({n: operands[n] for n in batch.spanning} if batch else {})
        return [split[n] if n in split else replicated(each) for n, each in enumerate(operands)]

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
        """The same kernel and operands, with packed input bits unpacked to int8 ±1."""
        if not (isinstance(self.source, Conv) and self.source.is_packed):
            return self, tuple(operands)
        source, words = dataclasses.replace(self.source, is_packed=False), operands[0]
        x = signs(words, 8 * words.shape[-1])
        return dataclasses.replace(self, source=source), (x, *operands[1:])

    @standard_promotion
    def define(self, *operands: Any, evaluate: Callable[..., Any] | None = None) -> list[jax.Array]:
        """The portable definition, or the same with `evaluate` in the source's place."""
        own, others = self.split(self.unpacked(operands)[1])
        results = self.program(*([(evaluate or self.source)(*own)] if self.source else []), *others)
        kept = len(results) - self.summed
        return results[:kept] + [each.sum(tuple(range(each.ndim - 1))) for each in results[kept:]]


@dataclasses.dataclass(frozen=True)
class Batch:
    """A kernel's leading axis, along which examples are independent.

    Attributes:
        separable: The operands that may differ from one example to the next.
        spanning: Those of them that have the batch axis, and are not broadcast along it.
    """

    rank: int
    size: int
    separable: list[int]
    spanning: list[int]

    @classmethod
    def of(cls, kernel: Kernel, shapes: Sequence[tuple[int, ...]]) -> "Batch | None":
        """`None` if the only axis is the channels', or if a table differs by example."""
        own, others = kernel.split(range(len(shapes)))
        shape = shapes[0] if own else jnp.broadcast_shapes(*kernel.program.lane_shapes(shapes))
        rank, tables = len(shape), [others[n - bool(own)] for n in kernel.program.tables]
        if rank < 2 or any(len(shapes[n]) > rank and shapes[n][0] > 1 for n in tables):
            return None
        inputs = list(own[: kernel.source.batched]) if kernel.source else []
        lanes = [n for n in others if n not in tables]
        spanning = [n for n in lanes if len(shapes[n]) == rank and shapes[n][0] != 1]
        return cls(rank, shape[0], inputs + lanes, inputs + spanning)


kernel_p = Primitive("qjax_kernel")
kernel_p.multiple_results = True


@kernel_p.def_abstract_eval
def _result_types(*operands: Any, kernel: Kernel, **_: Any) -> list[Any]:
    if all(each.sharding.mesh.empty for each in operands):
        shape, program = kernel.shape(*operands), kernel.program
        shapes, kept = program.output_shapes(shape), len(program.outputs) - kernel.summed
        shapes[kept:] = [shape[-1:]] * kernel.summed
        return list(map(jax.core.ShapedArray, shapes, program.output_dtypes))
    # Tracing the definition gets shardings and `shard_map`'s varying axes right too.
    results = jax.make_jaxpr(kernel.define)(*operands).out_avals
    return [each.update(weak_type=False) for each in results]
