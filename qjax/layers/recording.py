"""While `freeze` traces a model, a layer leaves one equation that holds all its state."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from qjax.formats import INT32
from qjax.qarray import Grid, QArray

is_recording = jax.make_user_context(False)
layer_p = Primitive("qjax_layer")
layer_p.multiple_results = True
layer_p.def_abstract_eval(
    lambda *_, structure, results: [jax.core.ShapedArray(*each) for each in results]
)


def record(layer: Any, inputs: tuple[Any, ...]) -> QArray:
    """Stands for the result of a layer, on inputs that have no gradient."""
    # An example of any type stands for real values.
    inputs = tuple(x if isinstance(x, QArray) else jnp.asarray(x, jnp.float32) for x in inputs)
    shape = jax.eval_shape(lambda: layer.real_of(*inputs)).shape
    format, scales = layer.result_kind(*inputs)
    results = ((shape, format.dtype), (scales, jnp.float32), ((), INT32.dtype))
    leaves, structure = jax.tree.flatten((layer, inputs))
    codes, scale, zero_point = layer_p.bind(*leaves, structure=structure, results=results)
    return QArray(codes, Grid(scale, zero_point, format))
