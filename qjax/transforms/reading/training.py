"""What a model does only in training: dropout, and the updating of running statistics."""

import collections
import dataclasses

import numpy as np

from qjax.transforms.reading.algebra import Formula
from qjax.transforms.reading.functions import formula_of, if_readable
from qjax.transforms.reading.pieces import Interval, pieces
from qjax.transforms.reading.tracing import Trace
from qjax.transforms.reading.values import ELEMENTWISE, RESHAPES, Program, Value, ancestors


def with_dropout(evaluation: Trace, training: Trace) -> list[Value]:
    """The outputs of evaluation, with a `"dropout"` value wherever training has one.

    The two traces are walked side by side. Any other difference between their tensors is an
    error, because the quantized model would silently train in another way.
    """
    if training.structure != evaluation.structure:
        raise _difference("returns other outputs")
    twins = dict(zip(training.outputs, evaluation.outputs, strict=True))
    dropouts = {}
    for value in reversed(ancestors(training.outputs)):
        if (twin := twins.get(value)) is None or value.op == "input" or not value.is_tensor:
            continue
        if any(each.is_random for each in twin.operands):
            raise ValueError("model draws random numbers in evaluation mode, so it cannot freeze")
        if dropout := _dropout(value):
            dropouts[value] = dropout
            twins[dropout.inputs[0]] = twin
            continue
        if _outline(value) != _outline(twin):
            raise _difference(f"computes {value.op} where evaluation computes {twin.op}")
        for ours, theirs in zip(value.inputs, twin.inputs, strict=True):
            if ours.is_tensor:
                twins[ours] = theirs
            elif ours.is_random:
                raise _difference("uses random numbers")
            elif ours.is_variable and not (
                theirs.is_variable or theirs.leaves & {*training.updates}
            ):
                raise _difference("uses statistics of the batch and keeps no running ones")

    merged: dict[Value, Value] = {}
    for value in sorted(twins, key=lambda value: value.serial):
        twin = twins[value]
        if value in dropouts:
            source = merged[dropouts[value].inputs[0]]
            merged[value] = dataclasses.replace(dropouts[value], inputs=(source,))
        elif twin.op == "input" or not twin.is_tensor:
            merged[value] = twin
        else:
            pairs = zip(value.inputs, twin.inputs, strict=True)
            inputs = tuple(merged[ours] if ours.is_tensor else theirs for ours, theirs in pairs)
            merged[value] = dataclasses.replace(twin, inputs=inputs)
    return [merged[value] for value in training.outputs]


def momentum(path: str, update: Value) -> float | None:
    """The share of a leaf that each call keeps, if its update is a moving average."""
    parts = ancestors([update], lambda part: path not in part.leaves)
    old = [part for part in parts if part.op == "leaf" and path in part.leaves]
    # A shared norm takes in one statistic of the batch for each call.
    seen = [part for part in parts if part.is_variable and path not in part.leaves]
    program = Program([*old, *seen], update)
    if not seen or not program.ops <= ELEMENTWISE | RESHAPES:
        return None
    kept = _share(update, old[0], seen) if len(old) == 1 else None
    return round(kept ** (1 / len(seen)), 6) if kept is not None and 0 <= kept <= 1 else None


@if_readable
def _share(update: Value, old: Value, seen: list[Value]) -> float | None:
    """The coefficient of `old`, if `update` is a weighted sum of it and of `seen`."""
    formula = formula_of(update, dict.fromkeys([old, *seen], Interval()))
    if formula is None:
        return None
    variables = [Formula.variable(each) for each in (old, *seen)]
    terms = (each * Formula.of(formula.multiple_of(each)) for each in variables)
    return formula.multiple_of(variables[0]) if formula.equals(sum(terms, Formula.of(0))) else None


def _outline(value: Value) -> tuple[object, ...]:
    return value.op, value.shape, [each.is_tensor for each in value.inputs]


def _dropout(value: Value) -> Value | None:
    """Recognises the last of up to three operations that zero some elements and scale the rest."""
    x = value
    for _ in range(3):
        if x.op not in ELEMENTWISE or len(set(x.tensors)) != 1:
            return None
        x = x.tensors[0]
        parts = Program([x], value).body
        bits = [part for part in parts if part.op == "random_bits"]
        program = Program([x, *bits], value)
        if len(bits) != 1 or not program.ops <= ELEMENTWISE | RESHAPES:
            continue
        if gain := _dropout_gain(program):
            masks = [
                each
                for each in (*bits, *program.body)
                if each.is_random and len(each.shape) == len(x.shape)
            ]
            shared = [axis for axis, size in enumerate(masks[0].shape) if size < x.shape[axis]]
            params = {"rate": round(1 - 1 / gain, 6), "broadcast_dims": tuple(shared)}
            return Value("dropout", x.shape, x.dtype, (x,), params)
    return None


@if_readable
def _dropout_gain(program: Program) -> float | None:
    """The gain, if a program of `x` and random bits gives `gain * x` one time in `gain`, or 0."""
    x, draw = program.arguments
    span = Interval(0, np.iinfo(draw.dtype).max + 1)
    for each in program.body:
        # This is how `jax.random.uniform` fills the mantissa of a float in [1, 2).
        if each.op == "bitcast_convert_type" and each.inputs[0].op == "or":
            draw, span = each, Interval(1, 2)
    shares, variable = collections.defaultdict[float, float](float), Formula.variable(x)
    for box, (formula,) in pieces([program.result], {x: Interval(), draw: span}):
        gain = formula.multiple_of(variable)
        if box[x] != Interval() or not formula.equals(variable * Formula.of(gain)):
            return None
        shares[gain] += (box[draw].high - box[draw].low) / (span.high - span.low)
    gains = [gain for gain, share in shares.items() if gain and share]
    return (
        gains[0]
        if len(gains) == 1 and gains[0] > 1 and abs(shares[gains[0]] - 1 / gains[0]) < 0.01
        else None
    )


def _difference(what: str) -> ValueError:
    return ValueError(
        f"in training mode, model {what}; only dropout and batch norm may differ from evaluation. "
        f"Move the rest out of the model, into the training step"
    )
