"""What each layer costs and how much it loses, and each layer's codes."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from qjax import ops, steps
from qjax.network import Network, Node, Tensor
from qjax.promotion import standard_promotion
from qjax.steps import host
from qjax.transforms.freeze import freeze
from qjax.transforms.observing import arguments_of, observe
from qjax.transforms.table import Row, Summary


@standard_promotion
def summary(model: Any, example: Any = None) -> Summary:
    """Each layer's formats, costs, accumulator width, clipped share and signal-to-noise ratio.

    Args:
        model: A quantized NNX module whose ranges are set, or a `Network`.
        example: A batch of real inputs, or a tuple of them, on which to measure clipping and
            noise. A `Network` may go without.

    Example:
        >>> model, x = nnx.Linear(4, 2, rngs=nnx.Rngs(0)), jnp.ones((3, 4))
        >>> int4 = dict(weights=qjax.Int(4), activations=qjax.Int(4), target="finn")
        >>> qmodel = qjax.quantize_model(model, x, **int4)
        >>> qjax.calibrate(qmodel, [x])
        >>> row = qjax.summary(qmodel, x).rows["kernel"]
        >>> row.macs, row.bit_operations, row.weight_bytes
        (8, 256, 4)
    """
    network, references = _frozen(model, example), {}
    codes = {} if example is None else layer_codes(network, example)
    if network is not model:
        calls: collections.Counter[str] = collections.Counter()
        run = observe(model, lambda layer, inputs, real, result: real, quantized=False)
        for name, real in run(*arguments_of(example)):
            references[f"{name}_{calls[name]}" if calls[name] else name] = real
            calls[name] += 1

    rows = {}
    parts: dict[str, list[Node]] = collections.defaultdict(list)
    later = {node.output.name for node in network.nodes}
    for node in network.nodes:
        later.remove(name := node.output.name)
        # A layer of several steps names the earlier ones after itself.
        owner = name.rpartition("/")[0]
        if owner in later and name not in references:
            parts[owner].append(node)
            continue
        row = _row([*parts[name], node], network)
        if name in codes:
            quality = _quality(node, network, codes[name], references.get(name))
            row = dataclasses.replace(row, **quality)
        rows[name] = row
    return Summary(rows)


@standard_promotion
def layer_codes(model: Any, example: Any) -> dict[str, np.ndarray]:
    """The integers that each layer makes of a batch of real inputs, by name.

    They are those of evaluation mode, and the names are those of the tensors in a saved file.
    The arguments are those of `summary`.

    Example:
        >>> model = nnx.Sequential(qjax.layers.Quantize(target="litert", range=(0, 1)))
        >>> qjax.layer_codes(model, jnp.array([[0.0, 1.0]]))
        {'layers/0': array([[-128,  127]], dtype=int8)}
    """
    network = _frozen(model, example)
    found = network.intermediates(*jax.tree.leaves(arguments_of(example)))
    return {name: np.asarray(each) for name, each in found.items() if network.tensors[name].format}


def _frozen(model: Any, example: Any) -> Network:
    if isinstance(model, Network):
        return model
    if example is None:
        raise TypeError("example is required for a model; only a qjax.Network can go without")
    return freeze(model, *arguments_of(example))


def _row(nodes: Sequence[Node], network: Network) -> Row:
    result, costs = nodes[-1].output, dict[str, Any]()
    for node in nodes:
        if node.inputs:
            costs |= _costs(node.step, network.tensors[node.inputs[0]], node.output)
    labels = dict.fromkeys(_label(node.step) for node in nodes)
    is_float = any(
        not isinstance(node.step, steps.Dequantize) and node.output.format is None for node in nodes
    )
    return Row(result.name, ", ".join(labels), result.shape[1:], result.format, is_float, **costs)


def _label(step: steps.Step) -> str:
    match step:
        case steps.Linear():
            return {"transposed": "ConvTranspose"}.get(step.kind, step.kind.title())
        case steps.Table(function=str(name)) | steps.Arithmetic(operation=name):
            return name
    # A target's own variant of a step goes by the public name.
    return next(kind.__name__ for kind in type(step).__mro__ if kind.__name__[0] != "_")


def _costs(step: steps.Step, x: Tensor, result: Tensor) -> dict[str, Any]:
    if isinstance(step, steps.Linear):
        positions = math.prod((x if step.kind == "transposed" else result).shape[1:-1])
        macs, formats = positions * step.kernel.size, (step.x_format, step.kernel_format)
        x_bits, kernel_bits = (each.bits if each else 32 for each in formats)
        return {
            "weights": step.kernel_format,
            "macs": macs,
            "bit_operations": macs * x_bits * kernel_bits,
            "weight_bytes": math.ceil(step.kernel.size * kernel_bits / 8),
            "accumulator_bits": step.x_format and _linear_bits(step),
        }
    if x.format and isinstance(step, steps.Mean):
        taps = math.prod(x.shape[axis] for axis in step.axes)
    elif x.format and isinstance(step, steps.AvgPool | steps.SumPool):
        taps = step.window(x.shape[1:-1]).taps
    else:
        return {}
    return {"accumulator_bits": _bits(np.array([[taps]]), x.format, x.zero_point, None)}


def _linear_bits(step: steps.Linear) -> int:
    rows = _int64(step.kernel).reshape(-1, step.kernel.shape[-1]) - _int64(step.kernel_zero_point)
    return _bits(rows, step.x_format, step.x_zero_point, step.bias)


def _bits(rows: np.ndarray, format: Any, zero_point: Any, bias: Any) -> int:
    """The signed width of a sum of inputs of this format, each times its row, plus the bias."""
    ends = [rows * (code - _int64(zero_point)) for code in (format.min, format.max)]
    low, high = (pick(*ends).sum(0) + _int64(bias) for pick in (np.minimum, np.maximum))
    return int(max(high.max(), -1 - low.min(), 0)).bit_length() + 1


def _int64(value: Any) -> np.ndarray:
    if isinstance(value, ops.Wide):
        return value.to_numpy()
    return np.asarray(0 if value is None else value, np.int64)


def _quality(
    node: Node, network: Network, codes: np.ndarray, reference: np.ndarray | None
) -> dict[str, Any]:
    grid = host.typed(node.output.grid)
    limits = np.array([grid.format.min, grid.format.max])
    if reference is None:
        return {"clipped": np.isin(codes, limits[limits != grid.zero_point]).mean().item()}
    levels = np.float64(reference) / grid.scale + grid.zero_point
    half = grid.format.step / 2
    clipped = (levels < limits[0] - half) | (levels > limits[1] + half)
    parts = [_parts(node, network, each) for each in (reference, host.values(codes, grid))]
    return {"clipped": clipped.mean().item(), "snr": min(map(_decibels, *parts))}


def _parts(node: Node, network: Network, values: np.ndarray) -> list[np.ndarray]:
    """A concatenation's values by input, since a large part would hide a small one's noise."""
    if not isinstance(node.step, steps.Concatenate):
        return [values]
    sizes = [network.tensors[name].shape[node.step.axis] for name in node.inputs]
    return np.split(values, np.cumsum(sizes)[:-1], node.step.axis)


def _decibels(reference: np.ndarray, values: np.ndarray) -> float:
    signal, noise = (np.square(x, dtype=np.float64).sum() for x in (reference, values - reference))
    with np.errstate(divide="ignore"):
        return float(10 * np.log10(signal / noise)) if noise else math.inf
