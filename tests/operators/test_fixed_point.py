"""Fixed-point scaling against exact fractions, and the elementary functions against floating point."""

import math
from fractions import Fraction

import numpy as np
import pytest

from strop.operators.numbers import fixed_functions, fixed_point
from strop.operators.replay import compute

RNG = np.random.default_rng(0)
TOTALS = np.int32([*range(-40, 40), -(2**31) + 1, 2**31 - 1, *RNG.integers(-(2**31), 2**31, 200)])


def on(array, function, *arguments):
    return compute(lambda x: [function(x, *arguments)], array)[0]


def up(x):
    return math.floor(x + Fraction(1, 2))


def away(x):
    return up(x) if x >= 0 else -up(-x)


def test_multipliers():
    multipliers, shifts = fixed_point.quantize_multiplier([1, 0.75, 1 - 2**-40, 2**-32, 2**-33, 0, -0.375])
    assert multipliers.tolist() == [2**30, 3 * 2**29, 2**30, 2**30, 0, 0, -3 * 2**29]
    assert shifts.tolist() == [1, 0, 1, -31, 0, 0, -1]


@pytest.mark.parametrize("multiplier", [2**30, 1518500250, 2**31 - 1])
def test_one_rounding_and_two(multiplier):
    shifts = np.int32([0, -1, -2, -9, -30, -31])
    exact = [Fraction(int(total) * multiplier, 2**31) for total in TOTALS]
    for function, arguments, rule in [
        (fixed_point.scale_once, (), lambda x, power: up(x / power)),
        (fixed_point.scale_twice, (), lambda x, power: away(Fraction(up(x), power))),
        (fixed_point.scale_twice, (True,), lambda x, power: up(Fraction(up(x), power))),
    ]:
        expected = np.array([[rule(x, 2 ** -int(shift)) for shift in shifts] for x in exact])
        np.testing.assert_array_equal(on(TOTALS[:, None], function, multiplier, shifts, *arguments), expected)
        for shift, column in zip(shifts, expected.T):
            np.testing.assert_array_equal(on(TOTALS, function, multiplier, shift, *arguments), column)


@pytest.mark.parametrize(("width", "tolerance"), [(31, 1e-6), (15, 8e-4)])
@pytest.mark.parametrize("integer_bits", [0, 3, 6])
def test_curves(width, tolerance, integer_bits):
    stored = np.linspace(1 - 2**width, 2**width - 1, 2001).astype(np.int32)
    real = stored / 2 ** (width - integer_bits)
    for function, x, expected in [
        (fixed_functions.exp_negative, -abs(stored), np.exp(-abs(real))),
        (fixed_functions.logistic, stored, 1 / (1 + np.exp(-real))),
        (fixed_functions.tanh, stored, np.tanh(real)),
    ]:
        np.testing.assert_allclose(on(x, function, integer_bits, width) / 2**width, expected, atol=tolerance)


def test_inverses_and_logarithms():
    x = np.geomspace(1, 2**31 - 1, 500).astype(np.int32)
    for function, expected in [(fixed_functions.reciprocal, 1 / x), (fixed_functions.inverse_sqrt, x**-0.5)]:
        multiplier, shift = compute(function, x)
        np.testing.assert_allclose(multiplier / 2.0 ** (31 + shift), expected, rtol=1e-5)
    x = x[x >= 2**19]
    np.testing.assert_allclose(on(x, fixed_functions.log, 12) / 2**26, np.log(x / 2**19), atol=1e-6)
