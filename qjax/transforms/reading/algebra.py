"""Ratios of polynomials, in a normal form that tells whether two formulas are the same.

A polynomial's factors are variables, exponentials, logarithms, error functions and roots. Since
`exp(a + b)` is stored as `exp(a) * exp(b)`, each way to write a sigmoid gives an equal ratio.
"""

import collections
import dataclasses
import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

# How far a model's constants, such as 0.166667 or 0.7978846, may lie from the true ones.
TOLERANCE = 1e-5
_MOST_TERMS = 200


class UnreadableError(Exception):
    """A formula has no normal form here."""


class Factor(NamedTuple):
    """A `"variable"` and its name, or `"exp"`, `"log"`, `"erf"` or `"root"` and its argument."""

    kind: str
    argument: Hashable


Monomial = frozenset[tuple[Factor, float]]
Polynomial = dict[Monomial, float]
ONE: Monomial = frozenset()


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """`numerator / denominator`."""

    numerator: Polynomial
    denominator: Polynomial = dataclasses.field(default_factory=lambda: {ONE: 1.0})

    @classmethod
    def of(cls, number: float) -> "Formula":
        return cls({ONE: number} if number else {})

    @classmethod
    def variable(cls, name: Hashable) -> "Formula":
        return _power(Factor("variable", name), 1)

    @property
    def constant(self) -> float | None:
        """Its value, if it has no variable."""
        if self.denominator.keys() == {ONE} and self.numerator.keys() <= {ONE}:
            return self.numerator.get(ONE, 0.0) / self.denominator[ONE]
        return None

    def __add__(self, other: "Formula") -> "Formula":
        if self.denominator == other.denominator:
            terms = [*self.numerator.items(), *other.numerator.items()]
            return Formula(_collect(terms), self.denominator)
        bottom = _product(self.denominator, other.denominator)
        return Formula(_collect(self._cross_sum(other)), _collect(bottom))

    def __neg__(self) -> "Formula":
        return self * Formula.of(-1)

    def __sub__(self, other: "Formula") -> "Formula":
        return self + -other

    def __mul__(self, other: "Formula") -> "Formula":
        top, bottom = (
            _collect(_product(*pair))
            for pair in ((self.numerator, other.numerator), (self.denominator, other.denominator))
        )
        return Formula(top, bottom) if top else Formula.of(0)

    def __truediv__(self, other: "Formula") -> "Formula":
        if not other.numerator:
            raise UnreadableError
        if divisor := other.constant:
            return self * Formula.of(1 / divisor)
        return self * Formula(other.denominator, other.numerator)

    def __pow__(self, exponent: float) -> "Formula":
        """A fractional power is taken of a positive formula."""
        if exponent < 0:
            return Formula.of(1) / self**-exponent
        if exponent % 1 == 0 and exponent <= 8:
            return math.prod([self] * int(exponent), start=Formula.of(1))
        top, bottom = (
            Formula.of(1) if each == {ONE: 1} else _power(Factor("root", _key(each)), exponent)
            for each in (self.numerator, self.denominator)
        )
        return top / bottom

    def exp(self) -> "Formula":
        terms = self._polynomial()
        factors = (_exponential(each, size) for each, size in terms.items() if each)
        if abs(terms.get(ONE, 0)) > 80:
            raise UnreadableError
        return math.prod(factors, start=Formula.of(math.exp(terms.get(ONE, 0))))

    def log(self) -> "Formula":
        return _power(Factor("log", _key(self._polynomial())), 1)

    def erf(self) -> "Formula":
        terms = self._polynomial()
        if all(size < 0 for size in terms.values()):
            return -_power(Factor("erf", _key((-self)._polynomial())), 1)
        return _power(Factor("erf", _key(terms)), 1)

    def equals(self, other: "Formula") -> bool:
        """Whether the two are the same function, up to the rounding of their constants."""
        return not _collect(self._cross_sum(-other), TOLERANCE)

    def multiple_of(self, variable: "Formula") -> float:
        """The coefficient of a variable's own term."""
        (monomial,) = variable.numerator
        return self._polynomial().get(monomial, 0.0)

    def _cross_sum(self, other: "Formula") -> list[tuple[Monomial, float]]:
        return _product(self.numerator, other.denominator) + _product(
            other.numerator, self.denominator
        )

    def _polynomial(self) -> Polynomial:
        if self.denominator.keys() != {ONE}:
            raise UnreadableError
        return {each: size / self.denominator[ONE] for each, size in self.numerator.items()}


def _power(factor: Factor, exponent: float) -> Formula:
    return Formula({frozenset({(factor, _rounded(exponent))}): 1.0})


def _exponential(monomial: Monomial, size: float) -> Formula:
    """`exp(size * monomial)`."""
    match [*monomial]:
        case [(Factor("log", frozenset() as terms), 1)]:
            return Formula(dict(terms)) ** size
    return _power(Factor("exp", monomial), size)


def _rounded(number: float) -> float:
    """Numbers inside a factor are compared by hash, to five digits."""
    return float(f"{number:.5g}")


def _key(polynomial: Polynomial) -> Hashable:
    return frozenset((monomial, _rounded(size)) for monomial, size in polynomial.items())


def _product(p: Polynomial, q: Polynomial) -> list[tuple[Monomial, float]]:
    def times(a: Monomial, b: Monomial) -> Monomial:
        powers = dict(a)
        for factor, power in b:
            powers[factor] = _rounded(powers.get(factor, 0) + power)
        return frozenset(each for each in powers.items() if each[1])

    return [(times(a, b), m * n) for a, m in p.items() for b, n in q.items()]


def _collect(terms: Iterable[tuple[Monomial, float]], tolerance: float = 1e-12) -> Polynomial:
    """Adds like terms, and drops those that cancel."""
    groups = collections.defaultdict(list)
    for monomial, size in terms:
        groups[monomial].append(size)
    if len(groups) > _MOST_TERMS:
        raise UnreadableError
    return {
        monomial: total
        for monomial, sizes in groups.items()
        if not math.isfinite(total := sum(sizes)) or abs(total) > tolerance * max(map(abs, sizes))
    }
