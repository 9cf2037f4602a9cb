"""Special functions of float64 values, from their series and recurrences. All are good to about ten digits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

from strop.ir import Value
from strop.operators import primitives as p

# B2, B4, ..., B16
BERNOULLI = [
    float(Fraction(each)) for each in ("1/6", "-1/30", "1/42", "-1/30", "5/66", "-691/2730", "7/6", "-3617/510")
]
SHIFT = 10  # steps of a recurrence, after which an asymptotic series is exact enough
FRACTION_FROM, FRACTION_TERMS = 2.5, 40  # for the continued fraction of erfcx
SERIES_UP_TO = 16  # for Bessel's functions, whose asymptotic series are good beyond


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    total = p.constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = p.mul_add(total, x, coefficient)
    return total


def _erfcx_of_positive(x: Value) -> Value:
    fraction = x
    for k in range(FRACTION_TERMS, 0, -1):
        fraction = x + (k / 2) / fraction
    return p.where(x < FRACTION_FROM, p.exp(x * x) * (1 - p.erf(x)), 1 / (fraction * math.sqrt(math.pi)))


def erfcx(x: Value) -> Value:
    """`exp(x * x) * erfc(x)`."""
    scaled = _erfcx_of_positive(abs(x))
    return p.where(x < 0, 2 * p.exp(x * x) - scaled, scaled)


def erfc(x: Value) -> Value:
    return p.where(x < FRACTION_FROM, 1 - p.erf(x), p.exp(-x * x) * _erfcx_of_positive(x))


def log_ndtr(x: Value) -> Value:
    """The logarithm of the normal distribution function."""
    t = abs(x) * math.sqrt(0.5)
    scaled = _erfcx_of_positive(t) / 2
    return p.where(x < 0, p.log(scaled) - t * t, p.log1p(-scaled * p.exp(-t * t)))


def _inverse_erfc(tail: Value) -> Value:
    """For a tail from 0 to 1, by Newton's method on the logarithm, from Winitzki's estimate."""
    shape, wide = 0.147, p.log(tail * (2 - tail))
    middle = 2 / (math.pi * shape) + wide / 2
    x = p.sqrt(p.sqrt(middle * middle - wide / shape) - middle)
    for _ in range(3):
        scaled = _erfcx_of_positive(x)
        x = x + (p.log(scaled) - x * x - p.log(tail)) * scaled * (math.sqrt(math.pi) / 2)
    return p.where(p.equal(tail, 0), math.inf, x)


def erfinv(y: Value) -> Value:
    x = _inverse_erfc(1 - abs(y))
    near_zero = y * polynomial(y * y * math.pi, [1, 1 / 12, 7 / 480]) * (math.sqrt(math.pi) / 2)
    return p.where(abs(y) < 0.01, near_zero, p.where(y < 0, -x, x))


def ndtri(y: Value) -> Value:
    """The inverse of the normal distribution function."""
    x = _inverse_erfc(2 * p.minimum(y, 1 - y)) * math.sqrt(2)
    return p.where(p.equal(y, 0.5), 0, p.where(y < 0.5, -x, x))


def _turn(x: Value) -> Value:
    """An angle from -pi/2 to pi/2 with the tangent of `pi * x`."""
    return (x - p.round_even(x)) * math.pi


def lgamma(x: Value) -> Value:
    """By Stirling's series, and by reflection for negative numbers."""
    z = p.where(x < 0, 1 - x, x)
    rising = z
    for k in range(1, SHIFT):
        rising = rising * (z + k)
    far = p.where(z < SHIFT, z + SHIFT, z)
    series = polynomial(1 / (far * far), [b / (2 * k * (2 * k - 1)) for k, b in enumerate(BERNOULLI, 1)]) / far
    result = (far - 0.5) * p.log(far) - far + math.log(2 * math.pi) / 2 + series - p.where(z < SHIFT, p.log(rising), 0)
    result = p.where(x < 0, p.log(math.pi / abs(p.sin(_turn(x)))) - result, result)
    return p.where(p.equal(abs(x), math.inf), math.inf, p.where(p.equal(x, 1) | p.equal(x, 2), 0, result))


def digamma(x: Value) -> Value:
    z = p.where(x < 0, 1 - x, x)
    far = z + SHIFT
    inverse_square = 1 / (far * far)
    series = polynomial(inverse_square, [b / (2 * k) for k, b in enumerate(BERNOULLI, 1)]) * inverse_square
    result = p.log(far) - 0.5 / far - series
    for k in range(SHIFT):
        result = result - 1 / (z + k)
    reflected = p.where(p.equal(x, p.floor(x)), math.nan, result - math.pi / p.tan(_turn(x)))
    return p.where(x < 0, reflected, p.where(p.equal(x, 0), -1 / x, result))


def trigamma(x: Value) -> Value:
    result = hurwitz_zeta(p.constant(2.0, x.dtype), p.where(x < 0, 1 - x, x))
    return p.where(x < 0, (math.pi / p.sin(_turn(x))) ** 2 - result, result)


def hurwitz_zeta(s: Value, q: Value) -> Value:
    """The sum of `(q + k) ** -s` over all k from 0, for `s > 1`, by the Euler-Maclaurin formula."""
    shape = p.broadcast_shapes(s.shape, q.shape)
    whole = (q <= 0) & p.equal(q, p.floor(q))
    undefined = (s < 1) | ((q <= 0) & p.not_equal(s, p.floor(s)))

    def add_term(_: Value, total: Value, z: Value) -> list[Value]:
        near = z < SHIFT
        z, total = p.where(near, z + 1, z), p.where(near, total + p.power(z, -s), total)
        return [p.reduce(z < SHIFT, "max", keepdims=False), total, z]

    start = p.broadcast_to(p.where(whole | undefined, SHIFT, q), shape)
    total, z = p.loop_while(p.constant(True), add_term, [p.full(shape, 0, q.dtype), start])
    power = p.power(z, -s)
    total, factor = total + p.power(z, 1 - s) / (s - 1) + power / 2, power * s / z
    for k, b in enumerate(BERNOULLI, 1):
        total = total + factor * (b / math.factorial(2 * k))
        factor = factor * (s + (2 * k - 1)) * (s + 2 * k) / (z * z)
    return p.where(p.equal(s, 1) | (whole & ~(s < 1)), math.inf, p.where(undefined, math.nan, total))


def scaled_bessel_i(order: int, x: Value) -> Value:
    """`exp(-abs(x))` times the modified Bessel function of the first kind, of order 0 or 1."""
    size = abs(x)
    series = polynomial(x * x / 4, [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(36)])
    terms = [1.0]
    for k in range(1, 20):
        terms.append(terms[-1] * ((2 * k - 1) ** 2 - 4 * order**2) / (8 * k))
    far = polynomial(1 / size, terms) / p.sqrt(2 * math.pi * size)
    if order == 0:
        return p.where(size <= SERIES_UP_TO, series * p.exp(-size), far)
    return p.where(size <= SERIES_UP_TO, series * p.exp(-size) * x / 2, p.where(x < 0, -far, far))
