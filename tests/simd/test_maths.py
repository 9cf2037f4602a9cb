"""Vector maths against extended-precision NumPy. STROP_SWEEP sets the number of points."""

import math
import os

import numpy as np
import pytest
import scipy.special

import strop
from strop.operators import primitives as p
from strop.simd.targets import find_target

POINTS = int(os.environ.get("STROP_SWEEP", 1 << 13))
UNARY = {
    name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh")
}
UNARY |= {name: getattr(np, f"arc{name[1:]}") for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")}
UNARY |= {"sigmoid": lambda x: 1 / (1 + np.exp(-x)), "erf": lambda x: scipy.special.erf(x.astype(float))}
BINARY = {"power": np.power, "atan2": np.arctan2, "rem": np.fmod}
# By default, with FMA and the widest vectors, and without either.
TARGETS = os.environ.get("STROP_KERNEL_TARGETS", "host,scalar").split(",")
CASES = [(target, dtype) for target in TARGETS for dtype in (np.dtype(np.float32), np.dtype(np.float64))]


def worst_ulp(name, target, *arrays):
    (got,) = strop.load(strop.trace(getattr(p, name), *arrays), target=target, threads=1).run(*arrays)
    with np.errstate(all="ignore"):
        exact = (UNARY | BINARY)[name](
            *[array.astype(np.longdouble if got.itemsize == 8 else float) for array in arrays]
        )
        rounded = exact.astype(got.dtype)
        ulp = np.spacing(np.minimum(np.abs(rounded), np.finfo(got.dtype).max / 1.5))
        error = np.where(np.isfinite(rounded), np.abs(got - exact) / ulp, np.where(got == rounded, 0, np.inf))
    error = np.where(np.isnan(exact), np.where(np.isnan(got), 0, np.inf), np.nan_to_num(error, nan=np.inf))
    error[(rounded == 0) & (np.signbit(got) != np.signbit(rounded))] = np.inf
    if find_target(target).flushes and got.itemsize == 4:
        error[np.any([(each != 0) & (np.abs(each) < np.finfo("f").tiny) for each in (*arrays, rounded)], 0)] = 0
    worst = error.argmax()
    return float(error[worst]), [array[worst] for array in arrays], got[worst]


def edges(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1 - info.epsneg, 1, 1 + info.eps, 2, 3, 1e10, info.max, np.inf]
    return np.array([*sizes, *np.negative(sizes), np.nan], dtype)


def points(dtype, rng):
    """Every binade, the ranges where the functions bend or overflow, and the neighbours of 1."""
    anything = rng.integers(0, 256, POINTS * dtype.itemsize, np.uint8).view(dtype)
    spans = [rng.uniform(-limit, limit, POINTS) for limit in (0.5, 1, 4, 20, 110, 750)]
    sizes = rng.choice([-1, 1], POINTS) * 2 ** rng.uniform(-30, 32, POINTS)
    return np.concatenate([edges(dtype), anything, *[part.astype(dtype) for part in (*spans, sizes, 1 + sizes)]])


@pytest.mark.parametrize(("target", "dtype"), CASES, ids=str)
@pytest.mark.parametrize("name", UNARY)
def test_one_operand(name, target, dtype):
    x = points(dtype, np.random.default_rng(0))
    if name in ("sin", "cos", "tan"):  # the reduction cancels most at multiples of pi / 2, and at these two
        hardest = 16367173 * 2.0**72 if dtype.itemsize == 4 else 6381956970095103 * 2.0**797
        x = np.concatenate([x, np.array([hardest, *(np.arange(1 << 16) * (math.pi / 2))], dtype)])
    error, *where = worst_ulp(name, target, x)
    assert error <= 4, where


@pytest.mark.parametrize(("target", "dtype"), CASES, ids=str)
@pytest.mark.parametrize("name", BINARY)
def test_two_operands(name, target, dtype):
    rng, span = np.random.default_rng(0), np.log(np.finfo(dtype).max)
    x, y = (points(dtype, rng)[:: 8 if name == "rem" else 1] for _ in "xy")
    with np.errstate(all="ignore"):
        in_range = (rng.uniform(-1.2 * span, span, len(x)) / np.log(np.abs(x))).astype(dtype)
        whole = np.rint(in_range)
    grid = [axis.ravel() for axis in np.meshgrid(edges(dtype), edges(dtype))]
    x, y = np.concatenate([grid[0], x, np.abs(x), x]), np.concatenate([grid[1], y, in_range, whole])
    error, *where = worst_ulp(name, target, x, y)
    assert error <= (0 if name == "rem" else 4), where
