"""Recognises clips, activations, norms and softmax by their formulas, however they are written."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from qjax.steps import Activation
from qjax.transforms.reading.algebra import TOLERANCE, Formula, UnreadableError
from qjax.transforms.reading.pieces import Interval, pieces
from qjax.transforms.reading.values import RESHAPES, Program, Value, flatten

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Function = Callable[[jax.Array], jax.Array]
# A function's value and its slope at `_X`. A function with a gradient of its own is another one.
Curve = list[Value]

_X = Value("input", (), np.dtype(np.float32))
_NAMED: dict[str, Function] = {
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "silu": jax.nn.silu,
    "hard_swish": jax.nn.hard_swish,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "elu": jax.nn.elu,
    "exp": jnp.exp,
}


def if_readable(function: Callable[Arguments, Result]) -> Callable[Arguments, Result | None]:
    """Makes a pattern give `None` for a program that has no formula."""

    @functools.wraps(function)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result | None:
        try:
            return function(*args, **kwargs)
        except UnreadableError:
            return None

    return guarded


@if_readable
def as_clip(program: Program) -> Activation | None:
    """The limits, if an elementwise program is a ReLU, another clip or the identity."""
    curve = _curve(program.elementwise)
    formulas = [formula for _, (formula,) in pieces(curve[:1], {_X: Interval()})]
    low, high = (
        end if formula.constant is None else float(np.float32(formula.constant))
        for formula, end in ((formulas[0], -math.inf), (formulas[-1], math.inf))
    )
    if low >= high or not _is_same(curve, _clip_curve(low, high)):
        return None
    return (low, high) if _survives_rounding(curve, _clip_curve(low, high), 1e13, 0) else None


def table_options(program: Program) -> dict[str, Any]:
    """An elementwise program as `layers.Table` takes it: by name, if runtimes know it by one."""
    curve = _curve(program.elementwise)
    for name, function in _NAMED.items():
        known = _named_curve(function)
        if _is_same(curve, known) and _survives_rounding(curve, known, 80, TOLERANCE):
            return {"function": name}
    if alpha := _negative_slope(curve):
        return {"function": "leaky_relu", "alpha": alpha}
    return {"function": program.elementwise}


def table_name(function: Function) -> str:
    """What to call a table: by the activation that it resembles within ±80, if there is one.

    This decides nothing that the layer computes. Checkpoints are keyed by the name.
    """
    points = _sample_points(80)
    found = _sample(_curve(function), points)
    alpha = found[1, 0]
    slopes = np.where(points < 0, alpha, 1)
    for name, known in _NAMED.items():
        if np.allclose(found, _sample(_named_curve(known), points), 1e-5, 1e-5):
            return name
    is_leaky = 0 < alpha < 1 and np.allclose(found, [points * slopes, slopes], 1e-6)
    return "leaky_relu" if is_leaky else "table"


@if_readable
def _negative_slope(curve: Curve) -> float | None:
    """The slope below zero, if the curve is a leaky ReLU."""
    _, (formula,) = next(pieces(curve[:1], {_X: Interval()}))
    alpha = float(np.float32(formula.multiple_of(Formula.variable(_X))))
    leaky = functools.partial(jax.nn.leaky_relu, negative_slope=alpha)
    return alpha if 0 < alpha < 1 and _is_same(curve, _curve(leaky)) else None


def _curve(function: Function) -> Curve:
    def both(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.jvp(function, (x,), (np.float32(1),))

    jaxpr = jax.make_jaxpr(both)(jax.ShapeDtypeStruct((), np.float32))
    return flatten(jaxpr, [_X], gradients=False)


_named_curve = functools.cache(_curve)


@functools.lru_cache
def _clip_curve(low: float, high: float) -> Curve:
    return _curve(lambda x: jnp.where(x < low, low, jnp.where(x > high, high, x)))


@if_readable
def _is_same(ours: Curve, theirs: Curve) -> bool:
    for pair, is_slope in zip(zip(ours, theirs, strict=True), (False, True), strict=True):
        for box, (a, b) in pieces(pair, {_X: Interval()}):
            if not box[_X].is_point and not a.equals(b):
                return False
            # At a corner, any slope will do.
            if box[_X].is_point and not is_slope:
                margin = TOLERANCE * abs(box[_X].low)
                if not np.isclose(a.constant or 0, b.constant or 0, TOLERANCE, margin):
                    return False
    return True


def _survives_rounding(ours: Curve, theirs: Curve, reach: float, margin: float) -> bool:
    """Whether equal formulas are also close in float32, within `±reach`.

    `(x + 1e8) - 1e8` rounds and `sinh(x) / cosh(x)` overflows, so each stays a table of itself.
    """
    found, known = (_sample(curve, _sample_points(reach)) for curve in (ours, theirs))
    return np.allclose(found, known, TOLERANCE, margin)


def _sample_points(reach: float) -> np.ndarray:
    """Dense near zero, and on no round number at which a function might bend."""
    return np.float32(np.sinh(np.linspace(-37, 37.01, 4096)) / 613).clip(-reach, reach)


def _sample(curve: Curve, points: np.ndarray) -> np.ndarray:
    with jax.ensure_compile_time_eval():
        results = [Program([_X], y).elementwise(points) for y in curve]
    return np.array([np.broadcast_to(each, points.shape) for each in results])


def as_norm(x: Value, y: Value, parts: Sequence[Value]) -> tuple[dict[str, Value], float] | None:
    """Each part's role and epsilon, if `y = (x - mean) / sqrt(var + epsilon) * scale + bias`."""
    epsilons = [0.0, *_positive_constants(Program([x, *parts], y))]

    @functools.cache
    def found(var: Value | None) -> Formula | None:
        spans = {each: Interval(0) if each is var else Interval() for each in (x, *parts)}
        return formula_of(y, spans)

    neutral = {"mean": 0, "var": 1, "scale": 1, "bias": 0}
    for order in itertools.permutations(neutral, len(parts)):
        roles = dict(zip(order, parts, strict=True))
        mean, var, scale, bias = (
            Formula.variable(roles[role]) if role in roles else Formula.of(number)
            for role, number in neutral.items()
        )
        for epsilon in epsilons if "var" in roles else [0.0]:
            normal = (Formula.variable(x) - mean) * (var + Formula.of(epsilon)) ** -0.5
            if (formula := found(roles.get("var"))) and formula.equals(normal * scale + bias):
                return roles, epsilon
    return None


@if_readable
def formula_of(result: Value, domain: dict[Value, Interval]) -> Formula | None:
    """The formula for a value, if one holds on the whole domain."""
    box, (formula,) = next(pieces([result], domain))
    return formula if box == domain else None


def is_softmax(program: Program, axis: int) -> bool:
    """Whether it is `e / e.sum(axis)`, where `e` is `exp(x)` or `exp(x - x.max(axis))`."""
    (x,), body = program.arguments, [each for each in program.body if each.is_tensor]
    sums, maxima = ([each for each in body if each.op == op] for op in ("reduce_sum", "reduce_max"))
    if len(sums) != 1 or any(axis not in each.params["axes"] for each in maxima):
        return False
    if not all(_keeps_rows(each, x, axis) for each in body if each.op in RESHAPES):
        return False
    domain = dict.fromkeys([x, *sums, *maxima], Interval())
    terms, result = (formula_of(each, domain) for each in (sums[0].inputs[0], program.result))
    if terms is None or result is None or sums[0].inputs[0].shape != x.shape:
        return False
    logits, total = Formula.variable(x), Formula.variable(sums[0])
    if any(terms.equals((logits - Formula.variable(each)).exp()) for each in maxima):
        # The sum is then at least 1, so a small guard against dividing by zero changes nothing.
        guards = [each for each in _positive_constants(program) if each <= TOLERANCE]
        return any(result.equals(terms / (total + Formula.of(each))) for each in [0, *guards])
    return terms.equals(logits.exp()) and result.equals(terms / total)


def _keeps_rows(move: Value, x: Value, axis: int) -> bool:
    """Whether a reshape or broadcast leaves a row's statistic with that row of `x`."""
    rank = len(x.shape)
    if move.is_reshape:
        return move.size < x.size and (len(move.shape) < rank or move.shape[axis] == 1)
    kept = set(move.params["broadcast_dimensions"]) | {axis}
    return len(move.shape) == len(kept) == rank


def _positive_constants(program: Program) -> list[float]:
    scalars = [each for each in program.body if each.op == "constant" and each.is_uniform]
    return [number for each in scalars if (number := each.params["array"].item()) > 0]
