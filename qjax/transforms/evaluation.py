"""Running a converted model whose statistics are frozen, at about its frozen network's speed."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from flax import nnx
from jax.custom_derivatives import SymbolicZero

from qjax import layers, steps
from qjax.arrays import is_traced
from qjax.callbacks import with_one_host_call
from qjax.explicit import by_batch, replicated
from qjax.kernels.memo import eager_context
from qjax.layers import watch
from qjax.layers.base import Run, variables_of
from qjax.layers.recorder import run_steps
from qjax.layers.recording import is_recording
from qjax.network import Tensor
from qjax.qarray import QArray, real_values
from qjax.transforms.reuse import WhileUnchanged

if TYPE_CHECKING:
    from qjax.transforms.model import QuantizedModel

Arrays = Sequence[jax.Array]


def runs_whole(model: "QuantizedModel") -> bool:
    """Whether no statistic moves and nothing observes the layers, so that they can run as one."""
    if is_recording.value or watch.current.value is not None:
        return False
    parts = (
        getattr(layer, "norm", None) if not isinstance(layer, layers.Layer) else layer
        for layer in model.layers.values()
    )
    return all(getattr(part, "use_running_average", True) for part in parts)


def evaluate(model: "QuantizedModel", inputs: Arrays) -> Arrays:
    """The outputs, from at most one host call, with the gradient of the layers' surrogates."""
    if not all(map(_is_steps, model.layers.values())):
        _require_ranges(model)
        outputs, counts = _by_layers_compiled(model, inputs)
        for variable, count in zip(_counters(model), counts, strict=True):
            variable[...] = count
        return outputs
    is_eager = eager_context() is not None
    # An accelerator compiles for much longer, and gains less from constant weights.
    if is_eager and jax.default_backend() == "cpu" and (frozen := _frozen(model)):
        return frozen(inputs)
    _require_ranges(model)
    state, structure = jax.tree.flatten(model)
    if is_eager or is_traced(state):
        return _fused_compiled(structure, state, inputs)
    return _with_constants(model, inputs)


def _with_constants(model: "QuantizedModel", inputs: Arrays) -> Arrays:
    """Known weights become constants, so this runs the steps of the frozen network."""
    with jax.core.eval_context():
        whole = replicated(model)
    return _fused(lambda _: whole, [], by_batch(inputs))


@WhileUnchanged
def _frozen(model: "QuantizedModel") -> Callable[[Arrays], Arrays]:
    _require_ranges(model)
    return jax.jit(functools.partial(_with_constants, model))


def _require_ranges(model: "QuantizedModel") -> None:
    for layer in model.layers.values():
        if isinstance(layer, layers.Layer) and layer.output:
            layer.output.require_set(layer.label)


def _is_steps(layer: nnx.Module) -> bool:
    if isinstance(layer, layers.Dropout):
        return bool(layer.deterministic)
    return isinstance(layer, layers.Layer) and not getattr(layer, "is_output", False)


def _counters(model: "QuantizedModel") -> list[nnx.Variable]:
    """Those of the random streams that dropout is drawing from."""
    dropouts = (
        layer for _, layer in sorted(model.layers.items()) if isinstance(layer, nnx.Dropout)
    )
    active = (layer for layer in dropouts if not layer.deterministic)
    return [counter for layer in active for counter in variables_of(layer, nnx.RngCount)]


def _by_layers(model: "QuantizedModel", inputs: Arrays) -> tuple[Arrays, Arrays]:
    """The outputs, and the counters of dropout's random streams."""

    def run() -> tuple[Arrays, Arrays]:
        copy = jax.tree.map(lambda leaf: leaf, model)
        outputs = copy.plan.run(lambda name, *xs: copy.layers[name](*xs), inputs)
        counts = [variable[...] for variable in _counters(copy)]
        return [jnp.asarray(real_values("the model's result", each)) for each in outputs], counts

    return with_one_host_call(run)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fused(restore: Callable[[Arrays], "QuantizedModel"], state: Arrays, inputs: Arrays) -> Arrays:
    model = restore(state)

    def build(run: Run, *tensors: Tensor) -> list[Tensor]:
        def call(name: str, *xs: Tensor | QArray) -> Tensor | QArray:
            layer = model.layers[name]
            return layer.exact(run, *xs) if isinstance(layer, layers.Layer) else xs[0]

        return [
            run(steps.Dequantize.build(y.grid), None, y) if isinstance(y, QArray) else y
            for y in model.plan.run(call, tensors)
        ]

    return run_steps(build, state, inputs)


@functools.partial(_fused.defjvp, symbolic_zeros=True)
def _fused_jvp(
    restore: Callable[[Arrays], "QuantizedModel"],
    primals: tuple[Arrays, Arrays],
    tangents: tuple[Arrays, Arrays],
) -> tuple[Arrays, Arrays]:
    leaves, structure = jax.tree.flatten(primals)
    moving = {
        n: each
        for n, each in enumerate(jax.tree.leaves(tangents))
        if not isinstance(each, SymbolicZero)
    }

    def of_moving(values: dict[int, jax.Array]) -> Arrays:
        state, inputs = jax.tree.unflatten(
            structure, [values.get(n, leaf) for n, leaf in enumerate(leaves)]
        )
        return _by_layers(restore(state), inputs)[0]

    return jax.jvp(of_moving, [{n: leaves[n] for n in moving}], [moving])


_by_layers_compiled = jax.jit(_by_layers)


@functools.partial(jax.jit, static_argnums=0)
def _fused_compiled(structure: Hashable, state: Arrays, inputs: Arrays) -> Arrays:
    restore = functools.partial(jax.tree.unflatten, structure)
    return _fused(restore, replicated(state), by_batch(inputs))
