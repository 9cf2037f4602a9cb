"""Dimensions: integers, or integer polynomials over symbols, floor divisions, minima and maxima.

`==` compares structure. Any other question that the symbols' ranges cannot settle (`<`, `int()`, `bool()`) raises
`NeedsFacts`, which the runtime answers by compiling again with those symbols pinned.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from strop.ir.memo import RESULTS, Immutable, keep, remembered

FEW_TERMS = 5  # longer sums, and longer texts, get only the bounds of their terms: cases multiply
SHORT_TEXT = 160


class NeedsFacts(Exception):
    """Compilation cannot go on until the named symbols or values are known.

    `names` are of the type `facts.Fact`. `sizes` are expressions of them whose values would be enough, and `node`
    is the one that asks.
    """

    def __init__(self, names: Iterable[Any], sizes: Iterable[Expr] = ()) -> None:
        self.names, self.sizes, self.node = frozenset(names), tuple(sizes), ""
        super().__init__(f"depends on {', '.join(sorted(map(str, self.names)))}, known only at run time")


class Atom(NamedTuple):
    """A factor: the symbol `first` with least value `second`, or `kind` applied to two dimensions."""

    text: str  # first, so that atoms sort by it
    kind: str
    first: Any
    second: Any


Term: TypeAlias = tuple[Atom, ...]

_expressions: dict[Hashable, Expr] = {}  # equal ones are one object, so that `memo` knows them again


class Expr(Immutable):
    """A dimension that is not a plain integer. Build one from `symbol` with arithmetic."""

    __array_ufunc__ = None  # NumPy scalars defer to the reflected methods below

    def __init__(self, terms: Mapping[Term, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=_term_order) if len(terms) > 1 else terms)
        self.text = " + ".join([_term_text(*item) for item in self.terms.items()]).replace("+ -", "- ")

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.text == other.text

    @remembered
    def __add__(self, other: Dim) -> Dim:
        if not _is_dim(other):
            return NotImplemented
        if type(other) is int and other == 0:
            return self
        terms = dict(self.terms)
        for term, factor in _terms(other).items():
            terms[term] = terms.get(term, 0) + factor
        return _polynomial(terms)

    @remembered
    def __mul__(self, other: Dim) -> Dim:
        if not _is_dim(other):
            return NotImplemented
        if type(other) is int:  # most products are of strides and unit axes
            return self if other == 1 else _polynomial({term: a * other for term, a in self.terms.items()})
        terms: dict[Term, int] = {}
        for left, a in self.terms.items():
            for right, b in _terms(other).items():
                term = tuple(sorted(left + right, key=lambda atom: atom.text))
                terms[term] = terms.get(term, 0) + a * b
        return _polynomial(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    @remembered
    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_div(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_div(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __lt__(self, other: Dim) -> bool:
        return _is_negative(self - other)

    def __gt__(self, other: Dim) -> bool:
        return _is_negative(other - self)

    def __le__(self, other: Dim) -> bool:
        return not self > other

    def __ge__(self, other: Dim) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return self > 0 or self < 0

    def __index__(self) -> int:
        raise NeedsFacts(self.symbols, [self])

    @cached_property
    def symbols(self) -> frozenset[str]:
        found: set[str] = set()
        for atom in {atom for term in self.terms for atom in term}:
            found |= {atom.first} if atom.kind == "symbol" else symbols_of([atom.first, atom.second])
        return frozenset(found)

    @cached_property
    def bounds(self) -> tuple[float, float]:
        """The least and greatest values: what the terms allow one by one, or less where they cancel."""
        low, high = self._term_bounds()
        if low < 0 < high and 1 < len(self.terms) <= FEW_TERMS and all(len(term) < 2 for term in self.terms):
            least, most = _linear_bounds(self)
            return max(low, least), min(high, most)
        return low, high

    @cached_property
    def symbolic_part(self) -> str:
        """The text of all terms but the constant."""
        return " + ".join(_term_text(*item) for item in self.terms.items() if item[0])

    def _term_bounds(self) -> tuple[float, float]:
        low: float = 0  # an integer until it is infinite, since floats would round large sizes
        high: float = 0
        for term, factor in self.terms.items():
            span: tuple[float, float] = (factor, factor)
            for atom in term:
                corners = [a * b if a and b else 0 for a in span for b in _atom_bounds(atom)]
                span = (min(corners), max(corners))
            low, high = low + span[0], high + span[1]
        return low, high

    @property
    def name(self) -> str | None:
        """The symbol's name, if this is a bare symbol."""
        return next(iter(self.symbols)) if self.symbols == {self.text} else None


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]


def symbol(name: str, least: int = 1) -> Expr:
    """An unknown integer that is at least `least`."""
    return _expression({(Atom(name, "symbol", name, least),): 1})


def as_dim(value: Any) -> Dim:
    """`value` as a Python integer or an expression; a string names a symbol."""
    if isinstance(value, str):
        return symbol(value)
    return value if isinstance(value, Expr) else operator.index(value)


def bounds(dim: Dim) -> tuple[float, float]:
    return dim.bounds if isinstance(dim, Expr) else (dim, dim)


def constant_term(dim: Dim) -> int:
    return _terms(dim).get((), 0)


def at_least(dim: Dim, least: Dim) -> bool:
    """Whether `dim >= least` for every value of the symbols."""
    return bounds(dim - least)[0] >= 0


@remembered
def dim_min(a: Dim, b: Dim) -> Dim:
    return a if at_least(b, a) else b if at_least(a, b) else _apply("min", *sorted((a, b), key=str))


@remembered
def dim_max(a: Dim, b: Dim) -> Dim:
    return a if at_least(a, b) else b if at_least(b, a) else _apply("max", *sorted((a, b), key=str))


def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def round_up(a: Dim, step: int) -> Dim:
    return ceil_div(a, step) * step


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def symbols_of(dims: Iterable[Any]) -> set[str]:
    return {name for dim in dims if isinstance(dim, Expr) for name in dim.symbols}


def is_static(dims: Iterable[Dim]) -> bool:
    return not any(isinstance(dim, Expr) for dim in dims)


def estimate(dim: Dim, typical: Mapping[str, int] | None = None) -> int:
    """A plausible size, for choices that affect only speed. A symbol with no `typical` value counts as 64."""
    if not isinstance(dim, Expr):
        return dim
    values = {name: typical.get(name, 64) if typical else 64 for name in dim.symbols}
    key = id(dim), *values.values()
    return (RESULTS.get(key) or keep(RESULTS, key, (max(evaluate(dim, values), 1), dim)))[0]


def _quotient(a: Dim, b: Dim) -> Dim:
    """`a // b`. As in generated code, a divisor of 0 counts as 1: only an empty tensor or a guess gives one."""
    return a if b == 0 else a // b


FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {"floor": _quotient, "min": dim_min, "max": dim_max}


def evaluate(
    dim: Dim, values: Mapping[str, Any], functions: Mapping[str, Callable[[Any, Any], Any]] = FUNCTIONS
) -> Any:
    """Substitute `values` for symbols; the rest stay. With other `functions` it evaluates over any ring."""
    if not isinstance(dim, Expr):
        return dim
    total: Any = 0
    for term, factor in dim.terms.items():
        part: Any = factor
        for _, kind, first, second in term:
            if kind == "symbol":
                part = part * (values[first] if first in values else symbol(first, second))
            else:
                part = part * functions[kind](evaluate(first, values, functions), evaluate(second, values, functions))
        total = total + part
    return total


def _is_dim(value: Any) -> bool:
    return isinstance(value, Expr) or (hasattr(value, "__index__") and not getattr(value, "ndim", 0))


def _terms(dim: Dim) -> Mapping[Term, int]:
    return dim.terms if isinstance(dim, Expr) else {(): operator.index(dim)}


def _expression(terms: Mapping[Term, int]) -> Expr:
    """The one object for these terms. It keeps alive the operands whose ids are in its key."""
    key = frozenset((factor, *map(_identity, term)) for term, factor in terms.items())
    found = _expressions.get(key)
    return keep(_expressions, key, Expr(terms)) if found is None else found


def _identity(atom: Atom) -> tuple[Any, ...]:
    if atom.kind == "symbol":
        return atom.text, type(atom.first), atom.second
    return atom.text, *[id(operand) for operand in (atom.first, atom.second) if isinstance(operand, Expr)]


def _polynomial(terms: Mapping[Term, int]) -> Dim:
    kept = {term: factor for term, factor in terms.items() if factor}
    return _expression(kept) if any(kept) else kept.get((), 0)


def _term_order(item: tuple[Term, int]) -> tuple[bool, list[str]]:
    return not item[0], [atom.text for atom in item[0]]


def _term_text(term: Term, factor: int) -> str:
    if len(term) == 1:
        return term[0].text if factor == 1 else f"{factor}*{term[0].text}"
    texts = [atom.text for atom in term]
    return "*".join(texts if factor == 1 and term else [str(factor), *texts])


def _apply(kind: str, a: Dim, b: Dim) -> Expr:
    text = f"(({a}) // {b if isinstance(b, int) else f'({b})'})" if kind == "floor" else f"{kind}({a}, {b})"
    return _expression({(Atom(text, kind, a, b),): 1})


def _is_negative(dim: Dim) -> bool:
    low, high = bounds(dim)
    if low < 0 <= high:
        raise NeedsFacts(symbols_of([dim]))
    return high < 0


def _atom_bounds(atom: Atom) -> tuple[float, float]:
    if atom.kind == "symbol":
        return atom.second, math.inf
    (a_low, a_high), (b_low, b_high) = bounds(atom.first), bounds(atom.second)
    if atom.kind != "floor":
        pick = min if atom.kind == "min" else max
        return pick(a_low, b_low), pick(a_high, b_high)
    if b_low != b_high or b_low <= 0:
        return (0, a_high) if a_low >= 0 and b_low >= 0 else (-math.inf, math.inf)
    return (a_low if math.isinf(a_low) else a_low // b_low), (a_high if math.isinf(a_high) else a_high // b_low)


def _linear_bounds(dim: Expr) -> tuple[float, float]:
    """The bounds of a sum, with its longest factor taken apart: `a // b` is `(a - r) / b`, and a minimum has cases."""
    (atom,) = max(dim.terms, key=lambda term: (bool(term) and term[0].kind != "symbol", len(term and term[0].text)))
    if (
        atom.kind == "symbol"
        or len(atom.text) > SHORT_TEXT
        or (atom.kind == "floor" and not isinstance(atom.second, int))
    ):
        return -math.inf, math.inf
    factor = dim.terms[atom,]
    rest = _polynomial({**dim.terms, (atom,): 0})
    if atom.kind != "floor":
        lows, highs = zip(*[bounds(rest + factor * case) for case in (atom.first, atom.second)])
        pick = max if (atom.kind == "max") == (factor > 0) else min
        return pick(lows), pick(highs)
    divisor, lost = atom.second, factor * (atom.second - 1)
    low, high = bounds(rest * divisor + factor * atom.first)
    low, high = low - max(lost, 0), high - min(lost, 0)
    return (low if math.isinf(low) else -(-low // divisor)), (high if math.isinf(high) else high // divisor)


@remembered
def _floor_div(a: Dim, b: Dim) -> Dim:
    if isinstance(b, Expr):
        quotient = exact_quotient(a, b)
        return _apply("floor", a, b) if quotient is None else quotient
    b = operator.index(b)
    if b < 0:
        return -a // -b
    if (uneven := [factor for term, factor in _terms(a).items() if term and factor % b]) and max(uneven) < 0:
        return -((b - 1 - a) // b)  # one form for every way to round up
    whole = _polynomial({term: factor // b for term, factor in _terms(a).items()})
    rest = a - whole * b
    if not isinstance(rest, Expr):
        return whole
    common = math.gcd(b, *(factor for term, factor in rest.terms.items() if term))
    rest, b = _polynomial({term: factor // common for term, factor in rest.terms.items()}), b // common
    for term, factor in _terms(rest).items():
        # (x // c + y) // b is (x + c*y) // (b*c): chains of strided layers stay flat.
        if factor == 1 and len(term) == 1 and term[0].kind == "floor" and isinstance(term[0].second, int):
            inner = term[0]
            return whole + (inner.first + (rest - Expr({term: 1})) * inner.second) // (b * inner.second)
    return whole + _apply("floor", rest, b)


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """`a / b` if the polynomial `b` divides `a`."""
    quotient, rest = divide(a, b)
    return quotient if rest == 0 else None


@remembered
def divide(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """Polynomial long division: `(q, r)` with `a = q*b + r`."""

    def leading(dim: Dim) -> tuple[Term, int]:
        return max(_terms(dim).items(), key=lambda item: (len(item[0]), [atom.text for atom in reversed(item[0])]))

    divisor, scale = leading(b)
    quotient: Dim = 0
    rest: Dim = 0
    while a != 0:
        term, factor = leading(a)
        left = list(term)
        for atom in divisor:
            if atom in left:
                left.remove(atom)
        fits = len(left) == len(term) - len(divisor) and scale != 0 and factor // scale != 0
        if fits and (factor % scale == 0 or not term):
            step = _polynomial({tuple(left): factor // scale})
            quotient, a = quotient + step, a - step * b
        else:
            part = _polynomial({term: factor})
            rest, a = rest + part, a - part
    return quotient, rest
