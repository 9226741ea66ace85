"""Reads an elementwise program as a formula for each piece of its domain.

The program is interpreted on a box of intervals. Where a comparison could go either way, the box
is split at the crossing, so no clamp is missed however far out it lies.
"""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from qjax.transforms.reading.algebra import (
    ONE,
    TOLERANCE,
    Formula,
    Polynomial,
    UnreadableError,
)
from qjax.transforms.reading.values import ELEMENTWISE, RESHAPES, Value

_MOST_PIECES = 64
_UNIT = Formula.of(1)


class Interval(NamedTuple):
    """The numbers strictly between the two ends, or one number if the ends are equal."""

    low: float = -math.inf
    high: float = math.inf

    @property
    def is_point(self) -> bool:
        return self.low == self.high


Box = Mapping[Value, Interval]


def pieces(results: Sequence[Value], domain: Box) -> Iterator[tuple[Box, list[Formula]]]:
    """Each piece of the domain, from low to high, with the results' formulas on it.

    The keys of `domain` are the variables. Raises `UnreadableError` where there is no formula.
    """
    pending = [domain]
    for _ in range(_MOST_PIECES):
        if not pending:
            return
        box = pending.pop()
        try:
            formulas = list(map(_Reader(box).read, results))
        except _Crossing as crossing:
            (variable, at), (low, high) = crossing.args, box[crossing.args[0]]
            parts = (Interval(at, high), Interval(at, at), Interval(low, at))
            pending += [{**box, variable: part} for part in parts]
        else:
            yield box, formulas
    raise UnreadableError


class _Crossing(Exception):
    """A variable, and the value inside its interval at which the formula changes."""


class _Reader:
    def __init__(self, box: Box) -> None:
        self.box = box
        self.known = {
            variable: Formula.of(span.low) if span.is_point else Formula.variable(variable)
            for variable, span in box.items()
        }

    def read(self, value: Value) -> Formula:
        if value not in self.known:
            self.known[value] = self._apply(value)
        return self.known[value]

    def _apply(self, value: Value) -> Formula:
        op = value.op
        if op == "constant" and value.is_uniform:
            return Formula.of(float(value.params["array"].item()))
        if op in RESHAPES or op in ("stop_gradient", "with_slope"):
            return self.read(value.inputs[0])
        if op == "select_n":
            if (which := self.read(value.inputs[0]).constant) is None:
                raise UnreadableError
            return self.read(value.inputs[1 + int(which)])
        if op not in ELEMENTWISE:
            raise UnreadableError
        inputs = [self.read(each) for each in value.inputs]
        if None not in (numbers := [each.constant for each in inputs]):
            arrays = (np.array(n, x.dtype) for n, x in zip(numbers, value.inputs, strict=True))
            with jax.ensure_compile_time_eval():
                return Formula.of(float(value.bind(*arrays, **value.params)))
        if op in _COMPARISONS:
            return Formula.of(_COMPARISONS[op](self._sign(inputs[0] - inputs[1]), 0))
        if value.dtype != np.float32:
            raise UnreadableError
        return self._of_floats(value, *inputs)

    def _of_floats(self, value: Value, x: Formula, *others: Formula) -> Formula:
        op = value.op
        if op in _RULES:
            return _RULES[op](x, *others)
        if op in ("max", "min"):
            return x if (self._sign(x - others[0]) > 0) == (op == "max") else others[0]
        if op == "clamp":
            low, (y, high) = x, others
            y = y if self._sign(y - low) > 0 else low
            return y if self._sign(y - high) < 0 else high
        if op in ("abs", "sign"):
            return Formula.of(self._sign(x)) * (x if op == "abs" else _UNIT)
        if op == "integer_pow":
            return x ** value.params["y"]
        if op == "pow" and (exponent := others[0].constant) is not None:
            return x**exponent
        if op == "pow" and (base := x.constant or 0) > 0:
            return (others[0] * Formula.of(math.log(base))).exp()
        if op == "floor":
            # Only a few steps are read, which is enough for a mask of zeros and ones.
            reached = [n for n in range(-1, 3) if self._sign(x - Formula.of(n)) >= 0]
            if reached and reached[-1] < 2:
                return Formula.of(reached[-1])
        raise UnreadableError

    def _sign(self, formula: Formula) -> int:
        return self._sign_of(formula.numerator) * self._sign_of(formula.denominator)

    def _sign_of(self, polynomial: Polynomial) -> int:
        """The sign of `a * v + b` or `a * exp(k * v) + b` on the box."""
        b, rest = polynomial.get(ONE, 0.0), polynomial.keys() - {ONE}
        if math.isnan(b):
            raise UnreadableError
        if not rest or math.isinf(b):
            return int(np.sign(b))
        a = polynomial[term := rest.pop()]
        if rest or len(term) > 1:
            raise UnreadableError
        ((factor, k),) = term
        if factor.kind == "exp" and a * b >= 0:
            return int(np.sign(a))
        inner, root = (
            (factor.argument, math.log(-b / a) / k) if factor.kind == "exp" else (term, -b / a)
        )
        variable = next((v for v in self.box if inner in Formula.variable(v).numerator), None)
        if variable is None:
            raise UnreadableError
        (low, high), margin = self.box[variable], TOLERANCE * abs(root)
        if low < root - margin and root + margin < high:
            raise _Crossing(variable, root)
        return int(np.sign(a * k)) * (1 if root - margin <= low else -1)


def _logistic(x: Formula) -> Formula:
    return _UNIT / (_UNIT + (-x).exp())


_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_RULES: dict[str, Callable[..., Formula]] = {
    "add": operator.add,
    "add_any": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "convert_element_type": lambda x: x,
    "square": lambda x: x * x,
    "one_minus_square": lambda x: _UNIT - x * x,
    "sqrt": lambda x: x**0.5,
    "rsqrt": lambda x: x**-0.5,
    "exp": Formula.exp,
    "exp2": lambda x: (x * Formula.of(math.log(2))).exp(),
    "log": Formula.log,
    "log1p": lambda x: (x + _UNIT).log(),
    "expm1": lambda x: x.exp() - _UNIT,
    "sinh": lambda x: (x.exp() - (-x).exp()) * Formula.of(0.5),
    "cosh": lambda x: (x.exp() + (-x).exp()) * Formula.of(0.5),
    "logistic": _logistic,
    "tanh": lambda x: _logistic(x + x) * Formula.of(2) - _UNIT,
    "erf": Formula.erf,
    "erfc": lambda x: _UNIT - x.erf(),
}
