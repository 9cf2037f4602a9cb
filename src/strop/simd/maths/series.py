"""Polynomials and double-word arithmetic, which the functions are built from."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from strop.simd.portable import bits_of, fraction_bits
from strop.simd.vector import F32, Vec

T = TypeVar("T")


def by_type(x: Vec, single: T, double: T) -> T:
    return single if x.dtype == F32 else double


def polynomial(x: Vec, coefficients: Sequence[float]) -> Vec:
    """A polynomial's value, by Horner's rule; the constant term comes first."""
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.mul_add(x, coefficient)
    return result


def fit(term: Callable[[int], float], low: float, high: float, count: int) -> list[float]:
    """`count` coefficients that match the power series of `term` at the Chebyshev nodes of an interval.

    It is close to the minimax fit. Dividing by one node after another gives the Newton form, which is multiplied out.
    """
    series = [term(k) for k in range(48)]
    nodes = [(low + high + (high - low) * math.cos(math.pi * (i + 0.5) / count)) / 2 for i in range(count)]
    for i, node in enumerate(nodes):
        for k in reversed(range(i, len(series) - 1)):
            series[k] += node * series[k + 1]
    for i in reversed(range(count)):
        for k in range(i, count - 1):
            series[k] -= nodes[i] * series[k + 1]
    return series[:count]


def odd_series(x: Vec, term: Callable[[int], float], limit: float, count: int) -> Vec:
    """x + term(1) x**3 + term(2) x**5 + ..., for |x| up to `limit`."""
    square = x * x
    return (x * square).mul_add(polynomial(square, fit(lambda k: term(k + 1), 0, limit**2, count)), x)


@functools.cache
def tangent_term(k: int) -> float:
    """The coefficient of x**(2k + 1) in tan(x), from tan' = 1 + tan**2."""
    return math.fsum(tangent_term(i) * tangent_term(k - 1 - i) for i in range(k)) / (2 * k + 1) if k else 1.0


def _halves(x: Vec) -> tuple[Vec, Vec]:
    """Two numbers of half the precision that sum to `x`."""
    dropped = fraction_bits(x) // 2 + 1
    high = ((bits_of(x) + (1 << dropped - 1)) & -(1 << dropped)).bits(x.dtype)
    return high, x - high


@dataclass(frozen=True)
class Pair:
    """A number of twice the precision: the sum of `high` and a much smaller `low`."""

    high: Vec
    low: Vec

    @staticmethod
    def constant(like: Vec, high: float, low: float) -> Pair:
        """A constant, from the high and the low float64 that sum to it."""
        rounded = float(np.array(high, like.dtype))
        return Pair(like.like(rounded), like.like(high - rounded + low))

    @staticmethod
    def sum(larger: Vec, smaller: Vec) -> Pair:
        high = larger + smaller
        return Pair(high, smaller - (high - larger))

    @staticmethod
    def product(a: Vec, b: Vec) -> Pair:
        high = a * b
        if a.fn.target.has_fma:
            return Pair(high, a.mul_add(b, -high))
        (a1, a2), (b1, b2) = _halves(a), _halves(b)
        return Pair(high, a1 * b1 - high + a1 * b2 + a2 * b1 + a2 * b2)

    def __add__(self, smaller: Pair) -> Pair:
        total = Pair.sum(self.high, smaller.high)
        return Pair(total.high, total.low + self.low + smaller.low)

    def __mul__(self, other: Pair) -> Pair:
        product = Pair.product(self.high, other.high)
        return Pair(product.high, self.high.mul_add(other.low, self.low.mul_add(other.high, product.low)))
