"""A frozen network's straight-through derivatives: each step's without rounding, at exact codes.

A rule takes its inputs' codes as floats and gives its output's unrounded codes. A float tensor
counts as codes of scale 1.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from qjax import ops, steps
from qjax.arrays import is_traced
from qjax.explicit import by_batch, replicated
from qjax.formats import BIPOLAR, Format
from qjax.network.execution import execute
from qjax.network.graph import Node, Tensor, needed
from qjax.ops.functions import NAMED
from qjax.qarray import Grid, straight_through, with_gradient_of
from qjax.steps.rescale import Rescale

_MOVES = (
    *(steps.Concatenate, steps.Constant, steps.DepthToSpace, steps.MaxPool, steps.Pad),
    *(steps.Reshape, steps.Resize, steps.Slice, steps.Transpose),
)


def with_derivatives(
    results: Sequence[jax.Array],
    nodes: Sequence[Node],
    inputs: Sequence[Tensor],
    arrays: Sequence[jax.Array],
    names: Sequence[str],
) -> list[jax.Array]:
    """`results`, the named tensors as computed from `arrays`, with the surrogate's derivatives."""
    floats = {name: y for name, y in zip(names, results, strict=True) if y.dtype.kind == "f"}
    # The surrogate is traced later, so it may close over concrete constants but not over tracers.
    leaves, structure = jax.tree.flatten(nodes)
    traced = {n: leaf for n, leaf in enumerate(leaves) if is_traced(leaf)}
    known = [None if n in traced else leaf for n, leaf in enumerate(leaves)]
    wanted = list(floats)

    def surrogate(arrays: Sequence[jax.Array], traced: dict[int, jax.Array]) -> Any:
        nodes = jax.tree.unflatten(structure, (traced.get(n, leaf) for n, leaf in enumerate(known)))
        return _unrounded(
            replicated(nodes), dict(zip(inputs, by_batch(arrays), strict=True)), wanted
        )

    if floats:
        floats = with_gradient_of(surrogate, floats, list(arrays), traced)
    return [floats.get(name, y) for name, y in zip(names, results, strict=True)]


def _unrounded(
    nodes: Sequence[Node], feeds: Mapping[Tensor, jax.Array], names: Sequence[str]
) -> dict[str, jax.Array]:
    """The named tensors' exact values, with the gradients of the steps' rules."""
    tensors = {each.name: each for each in (*feeds, *(node.output for node in nodes))}
    given = {tensor.name: array for tensor, array in feeds.items()}
    nodes = needed(nodes, names, given)
    made = [node.output.name for node in nodes]
    exact = execute(*lax.stop_gradient((nodes, given)), made)
    values = {name: jnp.float32(array) for name, array in given.items()}
    labels: set[str] = set()
    for node, codes in zip(nodes, exact, strict=True):
        step, out, sources = node.step, node.output, [tensors[name] for name in node.inputs]
        values[out.name], operands = jnp.float32(codes), [values[name] for name in node.inputs]
        if isinstance(step, steps.ArgMax | steps.TopK) or (sources and labels >= {*node.inputs}):
            labels.add(out.name)
            continue
        is_plain = isinstance(step, _MOVES) or not any(each.format for each in (*sources, out))
        result = step(*operands) if is_plain else _rule(step, sources, out, *operands)
        values[out.name] = straight_through(values[out.name], jnp.broadcast_to(result, codes.shape))
    if labels >= {*names}:
        raise TypeError(
            f"the network gives only labels ({', '.join(names)}), which have no gradient"
        )
    return {name: values[name] for name in names}


def _real(grid: Tensor | Grid, codes: jax.Array) -> jax.Array:
    return (codes - jnp.asarray(grid.zero_point)) * jnp.asarray(grid.scale)


def _codes(out: Tensor, real: jax.Array, limits: steps.Activation = steps.UNBOUNDED) -> jax.Array:
    """Real values as unrounded codes, with no gradient where the activation or format clips."""
    real = jnp.where((real <= limits[0]) | (real >= limits[1]), lax.stop_gradient(real), real)
    return _saturated(out.format, real / jnp.asarray(out.scale) + out.zero_point)


def _is_inside(format: Format | None, codes: jax.Array) -> jax.Array:
    if format is None:
        return jnp.ones_like(codes, bool)
    margin = 0 if format == BIPOLAR else 0.5
    return (codes >= format.min - margin) & (codes <= format.max + margin)


def _saturated(format: Format | None, codes: jax.Array) -> jax.Array:
    """Stops the gradient where the rounded code would saturate."""
    return jnp.where(_is_inside(format, codes), codes, lax.stop_gradient(codes))


def _float(value: Any) -> jax.Array:
    if isinstance(value, ops.Wide):
        # A signed low word avoids catastrophic cancellation for small negative numbers.
        low = jnp.asarray(value.low).astype(jnp.int32)
        return jnp.float32(value.high + (low < 0)) * 2.0**32 + jnp.float32(low)
    return jnp.float32(0 if value is None else value)


@functools.singledispatch
def _rule(step: steps.Step, inputs: Sequence[Tensor], out: Tensor, *codes: jax.Array) -> jax.Array:
    raise TypeError(
        f"the network has no gradient through {out.name!r}: its step, {type(step).__name__}, "
        f"works on codes and has no float meaning"
    )


@_rule.register
def _quantize(step: steps.Quantize, inputs: Any, out: Tensor, x: jax.Array) -> jax.Array:
    return _saturated(step.grid.format, x / step.grid.scale + step.grid.zero_point)


@_rule.register
def _dequantize(step: steps.Dequantize, inputs: Any, out: Tensor, x: jax.Array) -> jax.Array:
    return _real(step.grid, x)


@_rule.register
def _rescale(step: Rescale, inputs: Any, out: Tensor, x: jax.Array) -> jax.Array:
    ratio = jnp.ldexp(_float(step.multiplier), -jnp.asarray(step.shift))
    return _saturated(step.format, (x - _float(step.offset)) * ratio + step.zero_point)


@_rule.register
def _requantize(step: steps.Requantize, inputs: Any, out: Tensor, x: jax.Array) -> jax.Array:
    if isinstance(step.rule, Rescale):
        return _rescale(step.rule, inputs, out, x)
    return _codes(out, _real(inputs[0], x))


@_rule.register
def _linear(step: steps.Linear, inputs: Any, out: Tensor, x: jax.Array) -> jax.Array:
    kernel = _float(step.kernel) - _float(step.kernel_zero_point)
    names = ("kind", "strides", "padding", "kernel_dilation", "feature_group_count")
    plain = steps.Linear(kernel, **{name: getattr(step, name) for name in names})
    sums = plain(x - _float(step.x_zero_point)) + _float(step.bias)
    if step.output is None:
        return sums
    return _codes(out, _real(out, _rescale(step.output, inputs, out, sums)), step.activation)


@_rule.register
def _add(step: steps.Add, inputs: Any, out: Tensor, *codes: jax.Array) -> jax.Array:
    a, b = map(_real, inputs, codes)
    return _codes(out, a - b if step.subtract else a + b, step.activation)


@_rule.register
def _mul(step: steps.Mul, inputs: Any, out: Tensor, *codes: jax.Array) -> jax.Array:
    a, b = map(_real, inputs, codes)
    return _codes(out, a * b, step.activation)


@_rule.register
def _prelu(step: steps.Prelu, inputs: Any, out: Tensor, *codes: jax.Array) -> jax.Array:
    x, slopes = map(_real, inputs, codes)
    return _codes(out, jnp.where(x >= 0, x, x * slopes))


@_rule.register
def _sum_pool(step: steps.SumPool, inputs: Any, out: Tensor, x: jax.Array) -> jax.Array:
    return ops.sum_pool(x, step.window_shape, step.strides, step.padding)


@_rule.register
def _avg_pool(step: steps.AvgPool, inputs: Any, out: Tensor, x: jax.Array) -> jax.Array:
    return _codes(out, steps.AvgPool.__call__(step, _real(inputs[0], x)))


@_rule.register
def _mean(step: steps.Mean, inputs: Any, out: Tensor, x: jax.Array) -> jax.Array:
    if step.output is None:
        return x.sum(step.axes, keepdims=step.keepdims)
    return _codes(out, _real(inputs[0], x).mean(step.axes, keepdims=step.keepdims))


@_rule.register
def _softmax(step: steps.Softmax, inputs: Any, out: Tensor, x: jax.Array) -> jax.Array:
    return jax.nn.softmax(step.beta * _real(inputs[0], x)) / jnp.asarray(out.scale)


@_rule.register
def _threshold(step: steps.Threshold, inputs: Any, out: Tensor, x: jax.Array) -> jax.Array:
    height = float(step.format.step if step.out_scale is None else step.out_scale)
    x = x if step.signs is None else x * step.signs
    if step.thresholds.shape[-1] > 1:
        return ops.multithreshold(x, step.thresholds, height)
    # A single threshold has no gap to set the ramp's width, so the example's RMS sets it.
    width = jnp.sqrt(jnp.mean(lax.stop_gradient(x) ** 2, range(1, x.ndim), keepdims=True))
    distance = (x - _float(step.thresholds[:, 0])) / jnp.where(width > 0, width, 1)
    return height / 2 * jnp.where(jnp.abs(distance) <= 1, distance, 0)


@_rule.register
def _table(step: steps.Table, inputs: Any, out: Tensor, x: jax.Array) -> jax.Array:
    name, real = step.function, _real(inputs[0], x)
    if name == "identity" or name in steps.CLIPS:
        return _codes(out, real, steps.CLIPS.get(name, steps.UNBOUNDED))
    if name == "leaky_relu":
        return _codes(out, jax.nn.leaky_relu(real, step.alpha))
    if name not in (*NAMED, "hard_swish", "elu"):
        return _finite_difference(0, inputs[0].format, step, x)
    function = NAMED[name].on_device if name in NAMED else getattr(jax.nn, name)
    passes = _is_inside(out.format, _codes(out, function(lax.stop_gradient(real))))
    # The double `where`: an infinite derivative in the saturated region, times zero, would be NaN.
    return _codes(out, function(jnp.where(passes, real, lax.stop_gradient(real))))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _finite_difference(order: int, format: Format, step: steps.Table, x: jax.Array) -> jax.Array:
    """A table's central difference of some order, over enough codes to smooth its rounding."""
    if not order:
        return jnp.float32(step(x.astype(format.dtype)))
    reach = max(format.levels // 64, 1) * format.step * order
    low, high = (jnp.clip(x + side, format.min, format.max) for side in (-reach, reach))
    below, above = (_finite_difference(order - 1, format, step, end) for end in (low, high))
    return (above - below) / (high - low)


@_finite_difference.defjvp
def _difference_jvp(order: int, format: Format, primals: Any, tangents: Any) -> Any:
    value, slope = (_finite_difference(n, format, *primals) for n in (order, order + 1))
    return value, slope * tangents[1]
