import ml_dtypes
import numpy as np
import pytest

import strop
from strop.operators.numbers.narrow_types import convert

FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
FINITE = ["float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"]
INTEGERS = ["int4", "uint4", "int2", "uint2"]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(params=["native", "reference"])
def converted(request):
    def run(x, dtype, **options):
        graph = strop.trace(lambda value: convert(value, dtype, **options), x)
        return strop.load(graph, device=request.param).run(x)[0]

    return run


def every(name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    bits = (ml_dtypes.iinfo if name in INTEGERS else ml_dtypes.finfo)(dtype).bits
    return np.arange(2**bits, dtype=f"u{dtype.itemsize}").view(dtype)


def around_ties(name):
    """Every number of the type, every tie between two, and the float32 neighbours of those."""
    exact = np.unique(every(name).astype(np.float32))
    points = np.concatenate([exact, exact[1:] / 2 + exact[:-1] / 2, exact * 1.1, np.float32([np.inf, -np.inf, -0.0])])
    points = np.concatenate(
        [points, np.nextafter(points, np.float32(np.inf)), np.nextafter(points, np.float32(-np.inf))]
    )
    return points


def assert_same_numbers(got, expected):
    assert got.dtype == expected.dtype
    got, expected = got.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


@pytest.mark.parametrize("name", ["bfloat16", "float8_e8m0fnu", *FLOAT8, *FINITE, *INTEGERS])
def test_every_number_widens(converted, name):
    assert_same_numbers(converted(every(name), np.float32), every(name).astype(np.float32))


@pytest.mark.parametrize("name", ["bfloat16", *FLOAT8, *FINITE])
def test_floats_round_to_nearest_even(converted, name):
    x, dtype = around_ties(name), every(name).dtype
    assert_same_numbers(converted(x, dtype), x.astype(dtype))


@pytest.mark.parametrize("name", FLOAT8)
def test_saturation(converted, name):
    x, dtype = around_ties(name), every(name).dtype
    top = float(ml_dtypes.finfo(dtype).max)
    assert_same_numbers(converted(x, dtype, saturate=True), np.clip(x, -top, top).astype(dtype))


def test_float64_rounds_once(converted):
    tie = 1 + 2.0**-8
    got = converted(np.array([tie - 1e-12, tie, tie + 1e-12, 1e300]), ml_dtypes.bfloat16)
    assert got.astype(float).tolist() == [1, 1, 1 + 2.0**-7, np.inf]


@pytest.mark.parametrize("name", INTEGERS)
def test_integers_wrap(converted, name):
    x, dtype = np.arange(-40, 40, dtype=np.int32), every(name).dtype
    assert_same_numbers(converted(x, dtype), x.astype(dtype))


@pytest.mark.parametrize(
    ("rounding", "expected"), [("up", [1, 2, 2, 4]), ("down", [1, 1, 1, 2]), ("nearest", [1, 1, 2, 2])]
)
def test_powers_of_two(converted, rounding, expected):
    x = np.float32([1, 1.25, 1.5, 2.5, 0, np.inf])
    got = converted(x, ml_dtypes.float8_e8m0fnu, saturate=True, power_rounding=rounding)
    assert got.astype(float).tolist() == [*expected, 2.0**-127, 2.0**127]
