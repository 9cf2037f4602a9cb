"""Sizes that take a detour through floats, such as `int(ceil(float(t) / 8))`, followed as fractions of dimensions.

That is sound while floats round as fractions do. Under `LIMIT`, a number whose denominator is a power of two is exact
in float32. Any other quotient `a / b` is exact if it is whole, and otherwise at least `1 / b` from a whole number,
which two roundings cannot bridge. Whatever else happens to a float is not followed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from strop.ir import Dim, TensorType, Value
from strop.ir.dims import ceil_div, dim_max, dim_min
from strop.operators.sizes.arithmetic import FEW, differs, less, quotient
from strop.operators.tape import SideTable, holds, presume

LIMIT = 1 << 22
FINEST = 1 << 10  # the largest denominator of a constant


class Fraction:
    """`top / bottom` after so many `roundings`, provided that all of `bounded` are within `LIMIT`."""

    def __init__(self, top: Dim, bottom: Dim = 1, roundings: int = 0, bounded: Sequence[Dim] = ()) -> None:
        self.top, self.bottom, self.roundings, self.bounded = top, bottom, roundings, (*bounded, top)


FRACTIONS = SideTable(dict[Value, np.ndarray])  # what some float values are, as object arrays of fractions


class _Lost(Exception):
    """The float may differ from the fraction."""


class Operand(NamedTuple):
    value: Value
    known: np.ndarray | None


def follow(op: str, operands: Sequence[Operand], type: TensorType, move: Callable[..., Any] | None) -> Any:
    """An object array of fractions for a float result, and of dimensions for another; or `None`.

    `move` is the primitive's meaning on arrays, if it only moves elements.
    """
    table = FRACTIONS.get()
    if not isinstance(type.size, int) or type.size > FEW or (type.dtype.kind == "f" and type.dtype.itemsize < 4):
        return None
    if not all(x.value in table or (x.known is not None and x.known.size <= FEW) for x in operands):
        return None
    try:
        arrays = [table[x.value] if x.value in table else _lifted(x, move is None) for x in operands]
        if move is not None:
            return np.array(move(*arrays), object).reshape(type.shape)
        rule = _cast(type.dtype) if op == "cast" else RULES.get(op)
        return None if rule is None else np.array(np.frompyfunc(rule, len(arrays), 1)(*arrays), object)
    except _Lost:
        return None


def _lifted(x: Operand, integers_too: bool) -> Any:
    if x.value.dtype.kind != "f" and not integers_too:
        return x.known
    return np.array(np.frompyfunc(_constant, 1, 1)(x.known), object)


def _constant(number: Any) -> Fraction:
    if not isinstance(number, float):
        return Fraction(number + 0)
    if not math.isfinite(number) or number.as_integer_ratio()[1] > FINEST:
        raise _Lost
    return Fraction(*number.as_integer_ratio())


def _exact(*numbers: Fraction) -> list[Dim]:
    if any(number.roundings for number in numbers):
        raise _Lost
    return [dim for number in numbers for dim in number.bounded]


def _add(a: Fraction, b: Fraction) -> Fraction:
    roundings = a.roundings + b.roundings
    if roundings > 1:
        raise _Lost
    left, right = a.top * b.bottom, b.top * a.bottom
    return Fraction(left + right, a.bottom * b.bottom, 2 * roundings, (*a.bounded, *b.bounded, left, right))


def _neg(a: Fraction) -> Fraction:
    return Fraction(-a.top, a.bottom, a.roundings, a.bounded)


def _div(a: Fraction, b: Fraction) -> Fraction:
    if not holds(b.top - 1):
        raise _Lost
    bottom = a.bottom * b.top
    rounds = not isinstance(bottom, int) or bottom & (bottom - 1) != 0
    return Fraction(a.top * b.bottom, bottom, int(rounds), [*_exact(a, b), bottom])


def _rounded(rule: Callable[[Any, Any], Any]) -> Callable[[Fraction], Fraction]:
    def whole(a: Fraction) -> Fraction:
        if (result := rule(a.top, a.bottom)) is None:
            raise _Lost
        return Fraction(result, bounded=a.bounded)

    return whole


def _picked(rule: Callable[[Dim, Dim], Dim]) -> Callable[[Fraction, Fraction], Fraction]:
    return lambda a, b: Fraction(rule(a.top * b.bottom, b.top * a.bottom), a.bottom * b.bottom, 0, _exact(a, b))


def _compared(rule: Callable[[Dim, Dim], Dim]) -> Callable[[Fraction, Fraction], Dim]:
    return lambda a, b: _dimension(_picked(rule)(a, b))


def _dimension(a: Fraction) -> Dim:
    if not all(presume(LIMIT - dim) and presume(LIMIT + dim) for dim in dict.fromkeys(a.bounded)):
        raise _Lost
    return a.top


def _cast(dtype: np.dtype) -> Callable[[Fraction], Any] | None:
    if dtype.kind == "f":
        return lambda a: Fraction(a.top, a.bottom, 0, _exact(a))
    return (lambda a: _dimension(_rounded(quotient)(a))) if dtype.kind == "i" and dtype.itemsize >= 4 else None


RULES: dict[str, Callable[..., Any]] = {
    "add": _add,
    "sub": lambda a, b: _add(a, _neg(b)),
    "neg": _neg,
    "mul": lambda a, b: Fraction(a.top * b.top, a.bottom * b.bottom, 0, _exact(a, b)),
    "div": _div,
    "floor": _rounded(lambda top, bottom: top // bottom),
    "ceil": _rounded(ceil_div),
    "trunc": _rounded(quotient),
    "minimum": _picked(dim_min),
    "maximum": _picked(dim_max),
    "less": _compared(less),
    "less_equal": _compared(lambda a, b: 1 - less(b, a)),
    "equal": _compared(lambda a, b: 1 - differs(a, b)),
    "not_equal": _compared(differs),
}
