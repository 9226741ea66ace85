"""Traces a model of quantized layers for `freeze`, and checks that one example speaks for all."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.extend.core import ClosedJaxpr
from jax.tree_util import PyTreeDef

from qjax.arrays import as_array
from qjax.layers.base import Layer
from qjax.layers.recording import is_recording, layer_p
from qjax.qarray import QArray, real_values
from qjax.transforms.reading.examples import FIRST_BATCH, find_batch, require_separate
from qjax.transforms.reading.regions import Context
from qjax.transforms.reading.tracing import noting_batch
from qjax.transforms.reading.values import ELEMENTWISE, RESHAPES, Value, ancestors, flatten

_CODES = tuple(map(np.dtype, ("int8", "uint8", "int16", "uint16", "int32")))
_MOVES = RESHAPES | {"transpose", "slice", "rev"}


class TracedModel:
    """A model in evaluation mode, traced so that each layer is one equation.

    An integer input that the model only casts to floats is traced as floats, so that files take it
    as they take any other.

    Attributes:
        dtypes: The type of each leaf of the examples.
    """

    def __init__(self, model: Callable[..., Any], examples: Sequence[Any]) -> None:
        leaves, self._arguments = jax.tree.flatten(examples)
        arrays = [*map(_checked, leaves)]
        self._model, self._shapes = model, [each.shape[1:] for each in arrays]
        self.dtypes = tuple(np.dtype(each.dtype) for each in arrays)
        self._types = [each if each in _CODES else np.dtype(np.float32) for each in self.dtypes]
        if any(each in _CODES for each in self._types):
            inputs, results = self._values(1)
            context = Context(results, {})
            self._types = [
                np.dtype(np.float32) if _is_cast(context, x) else x.dtype for x in inputs
            ]

    def at(self, batch: int) -> tuple[ClosedJaxpr, PyTreeDef]:
        """The trace at a batch size, and the pytree that its results form."""

        def call(*leaves: jax.Array) -> Any:
            results = _evaluating(self._model)(*jax.tree.unflatten(self._arguments, leaves))
            real = functools.partial(real_values, "the model's result")
            return jax.tree.map(real, results, is_leaf=lambda node: isinstance(node, QArray))

        pairs = zip(self._shapes, self._types, strict=True)
        types = [jax.ShapeDtypeStruct((batch, *shape), dtype) for shape, dtype in pairs]
        with is_recording(True):
            jaxpr, results = jax.make_jaxpr(call, return_shape=True)(*types)
        return jaxpr, jax.tree.structure(results)

    def require_separate_examples(self) -> None:
        """Checks that a batch's results are those of its examples, one after another."""

        def results_at(batch: int) -> list[Value]:
            with noting_batch(batch):
                return self._values(batch)[1]

        twins, single = results_at(FIRST_BATCH), results_at(1)
        results = results_at(find_batch(twins))
        for result, run in zip(results, require_separate(results, twins), strict=True):
            rows = result.shape_at(1)[:1]
            if result.is_variable and (result.batch_axes != [0] or run not in (None, *rows)):
                raise ValueError("the model must keep the batch as the first axis of its results")
        shapes = [each.shape_at(1) for each in results]
        if shapes != [each.shape for each in single] or _outline(results) != _outline(single):
            raise ValueError("the model must compute the same for one example as for a batch")

    def _values(self, batch: int) -> tuple[list[Value], list[Value]]:
        jaxpr, marker = self.at(batch)[0], batch * (batch > 1)
        inputs = [Value.input(each, marker) for each in jaxpr.in_avals]
        return inputs, flatten(jaxpr, inputs, gradients=False, batch=marker)


def _checked(example: Any) -> Any:
    array = example if isinstance(example, jax.ShapeDtypeStruct) else as_array("example", example)
    if not array.ndim:
        raise ValueError("example must be an array with the batch as its first axis, got a scalar")
    return array


def _evaluating(model: Any) -> Any:
    """A copy of a module in evaluation mode, whose layers know their paths."""
    if isinstance(model, nnx.Module):
        model = nnx.clone(model)
        model.eval()
        for path, module in nnx.iter_modules(model):
            if isinstance(module, Layer):
                module.name = module.name or "/".join(map(str, path)) or None
    return model


def _is_cast(context: Context, x: Value) -> bool:
    """Whether nothing reads the integers of `x`, moved or not, but to make floats of them."""
    return x.dtype == np.float32 or all(
        user is not None
        and user.op in {*_MOVES, "convert_element_type"}
        and _is_cast(context, user)
        for user in context.users[x]
    )


def _outline(results: Sequence[Value]) -> set[object]:
    """The float arithmetic and the layers of a trace. JAX moves data otherwise at a batch of 1."""
    return {
        (value.op, *(_scalars(each) for each in value.inputs))
        for value in ancestors(results)
        if value.is_variable and value.dtype == np.float32
        if value.op in ELEMENTWISE or value.op == layer_p.name
    }


def _scalars(value: Value) -> frozenset[bytes]:
    """The numbers that a uniform constant is made from."""
    parts = ancestors([value]) if value.is_uniform else []
    return frozenset(each.params["array"].tobytes() for each in parts if each.op == "constant")
