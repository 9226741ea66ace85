"""What all layers share: an exact forward value, and a surrogate's gradient."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from qjax import targets
from qjax.arrays import is_traced
from qjax.callbacks import with_one_host_call
from qjax.explicit import by_batch, replicated
from qjax.formats import Format
from qjax.kernels.memo import eager_context
from qjax.layers import training, watch
from qjax.layers.quantizer import Quantizer
from qjax.layers.recorder import run_steps
from qjax.layers.recording import is_recording, record
from qjax.promotion import standard_promotion
from qjax.qarray import Grid, QArray, real_values, with_gradient_of
from qjax.steps import Step


class Run(Protocol):
    """Applies a step, whose result is on `grid` or is float. `freeze` records it instead."""

    def __call__(self, step: Step, grid: Grid | None, *inputs: Any) -> Any: ...


class Layer(nnx.Module):
    """A module from `QArray`s to a `QArray`, whose value is that of the steps that it freezes to.

    A subclass gives `real`, the float function whose gradient it takes, and `exact`, its steps.

    Attributes:
        target: The name of the runtime whose codes it gives; `None` if they all agree.
        output: The `Quantizer` of its result; `None` if the result's grid is not learned.
        name: What `freeze` and errors call it. By default that is its path in the model.
        use_running_average: Whether its statistics are frozen; `model.eval()` sets it.

    Example:
        >>> class Flip(qjax.layers.Layer):
        ...     def real(self, x):
        ...         return x[:, ::-1]
        ...
        ...     def exact(self, run, x):
        ...         return run(qjax.steps.Slice(((None, None, -1),)), x.grid, x)
        >>> x = qjax.QArray(jnp.int8([[1, 2]]), qjax.Grid(1.0, 0, qjax.Int(8)))
        >>> Flip(target=None)(x).codes.tolist()
        [[2, 1]]
    """

    takes_floats = False

    def __init__(self, target: str | None, output: Quantizer | None = None) -> None:
        self.target: Any = target and targets.get(target).name
        self.output: Any = nnx.data(output)
        self.name: str | None = None
        self.use_running_average = False

    def real(self, *values: Any, **unused: Any) -> jax.Array:
        """The float function, up to the activation."""
        raise NotImplementedError

    def real_of(self, *inputs: Any, **unused: Any) -> jax.Array:
        """`real` of the inputs' values."""
        return self.real(*(real_values("x", x) for x in inputs))

    def exact(self, run: Run, *inputs: Any, **unused: Any) -> Any:
        """Hands each step to `run`, and returns the last one's result."""
        raise NotImplementedError

    def result_kind(self, *inputs: Any, **unused: Any) -> tuple[Format, tuple[int, ...]]:
        """The result's format, and the shape of its scale."""
        if self.output:
            return self.output.format, ()
        return inputs[0].format, jnp.shape(inputs[0].scale)

    def out_grid(self) -> Grid:
        """The grid of `output`, which must have a range once the statistics are frozen."""
        return self.output.grid(checked=self.use_running_average)

    def forward(self, *inputs: Any, **unused: Any) -> QArray:
        """The result with its gradient. In training, this also updates the statistics."""
        fixed = [detached(x) for x in inputs]
        if self.output and not self.use_running_average:
            self.output.follow(lambda: self.real_of(*fixed), training.is_blank(inputs))
        real = self.real_of(*inputs)
        if self.output and self.follows_batch(*inputs):
            # The steps go unused, but the target's refusals must come before training.
            jax.eval_shape(lambda: self.exact(execute, *fixed))
            rounded = self.output.surrogate(real)
            return QArray(rounded.codes, self.output.grid(), rounded.carrier)
        result = self.exact(execute, *fixed)
        surrogate = self.output.surrogate(real).dequantize() if self.output else real
        return QArray.with_gradient(result.codes, result.grid, surrogate)

    def gives_probabilities(self, *inputs: QArray) -> bool:
        """Whether a loss is likely to take the logarithm of its result, which must not be 0."""
        return False

    def follows_batch(self, *inputs: Any) -> bool:
        """Whether it is training on the result of a norm that used the batch's statistics."""
        grids = (x.grid for x in inputs if isinstance(x, QArray))
        return not self.use_running_average and any(
            isinstance(each, training.TrainingGrid) and each.follows_batch for each in grids
        )

    @standard_promotion
    def __call__(self, *inputs: Any, use_running_average: bool | None = None) -> QArray:
        """Applies the layer. `use_running_average` overrides the attribute for this call."""
        for x in inputs:
            if not isinstance(x, QArray) and not self.takes_floats:
                raise TypeError(
                    f"{self.label} takes QArrays, got {type(x).__name__}; "
                    f"put a qjax.layers.Quantize before it"
                )
        inputs = by_batch(inputs)
        if is_recording.value:
            return record(replicated(self), tuple(map(detached, inputs)))
        is_frozen = self.use_running_average if use_running_average is None else use_running_average
        if (watcher := watch.current.value) is None:
            return self._advance(inputs, bool(is_frozen))
        real = replicated(self).real_of(*inputs)
        real = self.output.activate(real) if self.output else real
        result = (
            self._advance(inputs, bool(is_frozen))
            if watcher.quantized
            else watch.on_fine_grid(real)
        )
        watcher.callback(self, inputs, real, result)
        return result

    def set_view(self, use_running_average: bool | None = None) -> None:
        """Lets `nnx.view` switch between training and evaluation."""
        if use_running_average is not None:
            self.use_running_average = use_running_average

    @property
    def label(self) -> str:
        return f"layer {self.name!r}" if self.name else type(self).__name__

    def _advance(self, inputs: tuple[Any, ...], is_frozen: bool) -> QArray:
        if is_frozen and self.output:
            self.output.require_set(self.label)
        grids = [x.grid for x in inputs if isinstance(x, QArray)]
        if is_frozen and eager_context() is None and not is_traced(self, grids):
            return _with_known_steps(self, inputs)
        result, updates = _forward(_copy(self, is_frozen), inputs)
        for variable, value in zip(
            updates and variables_of(self, nnx.BatchStat), updates, strict=True
        ):
            variable[...] = value
        return result


class _Name(str):
    """A name that errors can show, and that the cache of traced functions ignores."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Name)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return 0


def _copy(layer: Layer, is_frozen: bool) -> Layer:
    """A shallow copy that equals other layers of its kind, so that they share a compilation."""
    copy, name = object.__new__(type(layer)), layer.name and _Name(layer.name)
    vars(copy).update(vars(layer), name=name, use_running_average=is_frozen)
    return copy


@jax.jit
def _forward(layer: Layer, inputs: tuple[Any, ...]) -> tuple[QArray, list[jax.Array]]:
    """Jitted so that eager calls compile once. `layer` is a copy, so its updates are returned."""
    layer, operands = replicated(layer), tuple(map(training.rounded, inputs))
    with jax.named_scope(type(layer).__name__):
        if layer.use_running_average:
            return with_one_host_call(lambda: layer.forward(*operands)), []
        result = layer.forward(*operands)
        flags = training.is_blank(inputs), layer.follows_batch(*inputs)
        grid = training.TrainingGrid(result.scale, result.zero_point, result.format, *flags)
        if layer.gives_probabilities(*inputs):
            result = training.Unrounded(result.codes, grid, layer.real_of(*inputs))
        else:
            result = QArray(result.codes, grid, result.carrier)
    return result, [lax.stop_gradient(each[...]) for each in variables_of(layer, nnx.BatchStat)]


def _with_known_steps(layer: Layer, inputs: tuple[Any, ...]) -> QArray:
    """For a function that closes over a frozen layer: its steps are built once, while tracing."""
    with jax.core.eval_context():
        layer = replicated(_copy(layer, True))
    jax.eval_shape(layer.real_of, *inputs)  # It checks the inputs.
    fixed = [QArray(x.codes, x.grid) if isinstance(x, QArray) else detached(x) for x in inputs]
    (result,) = run_steps(lambda run, *xs: [layer.exact(run, *xs)], layer, fixed)

    def surrogate(*xs: Any) -> jax.Array:
        return _forward(layer, xs)[0].dequantize()

    return QArray(
        result.codes, result.grid, with_gradient_of(surrogate, result.dequantize(), *inputs)
    )


def variables_of(module: nnx.Module, kind: type[nnx.Variable]) -> list[nnx.Variable]:
    """The module's variables of one kind, in the order of its leaves."""
    leaves = jax.tree.leaves(module, is_leaf=lambda node: isinstance(node, nnx.Variable))
    return [leaf for leaf in leaves if isinstance(leaf, kind)]


def execute(step: Step, grid: Grid | None, *inputs: Any) -> Any:
    """The `Run` that computes."""
    result = step(*(x.codes if isinstance(x, QArray) else x for x in inputs))
    return result if grid is None else QArray(result, grid)


def detached(x: Any) -> Any:
    """`x` without a gradient."""
    return lax.stop_gradient(QArray(x.codes, x.grid) if isinstance(x, QArray) else x)
