"""What every operation of a frozen network has in common."""

import dataclasses
from typing import Any, ClassVar, dataclass_transform

import jax

from qjax import kernels
from qjax.arrays import is_traced
from qjax.promotion import standard_promotion


def static(**options: Any) -> Any:
    """Marks a field of a `Step` as hashable metadata, not an array."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
class Step:
    """One operation on codes. A subclass is a frozen dataclass and a pytree of its constants.

    Layers build steps to evaluate, `freeze` and `load` collect them, and `save` writes them.
    Every array that a step takes or returns has the batch as its first axis, of any size.

    Attributes:
        is_elementwise: The step can run in the epilogue of the one before it.
        takes_epilogue: `__call__` accepts `epilogue=`, a function to apply to its result.
    """

    is_elementwise: ClassVar[bool] = False
    takes_epilogue: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))
        if "__call__" in vars(cls):
            cls.__call__ = standard_promotion(cls.__call__)  # type: ignore[method-assign]

    def __call__(self, *inputs: Any, **options: Any) -> jax.Array:
        raise NotImplementedError


class Elementwise(Step):
    """A step that runs as one kernel, or within the epilogue of another."""

    is_elementwise = True

    def apply(self, *inputs: Any) -> jax.Array:
        """The arithmetic, in `jax.numpy`."""
        raise NotImplementedError

    def __call__(self, *inputs: Any) -> jax.Array:
        # A trace can use what it knows of the constants; an eager call must not compile for each.
        return (_run if is_traced(inputs) else _run_compiled)(self, *inputs)


def _run(step: Elementwise, *inputs: Any) -> jax.Array:
    return kernels.pointwise(step.apply, *inputs)


_run_compiled = jax.jit(_run)


class Ruled(Step):
    """An elementwise operation whose arithmetic is another step, which its target chose."""

    rule: Step
    is_elementwise = True

    def __call__(self, *inputs: Any) -> jax.Array:
        return self.rule(*inputs)
