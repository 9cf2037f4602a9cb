"""The float contract, in NumPy alone: values in float64 with the error that each may have, and inputs that test it."""

import itertools
from typing import NamedTuple

import numpy as np

SHARES = {32: 5e-5, 16: 4e-3}  # by precision: of a result's own terms, and of the median such sum
LAST_PLACE = 4 * float(np.finfo("f").eps)
LARGEST = 3e38  # beyond this, whether float32 overflows depends on the order of a sum
KINDS = ("noise", "positive", "outliers", "feature", "nan", "infinity", "no-data", "lowest", "one-hot", "mask", "zeros")


class Bounded(NamedTuple):
    """An infinite `error` allows anything."""

    value: np.ndarray
    error: np.ndarray


def exact(x):
    return Bounded(x.astype(float), np.zeros(x.shape))


@np.errstate(all="ignore")
def summed(linear, x, weights, precision=32):
    """`linear(x, weights)`. Errors that `x` already has are independent, and so add as squares."""
    weights = weights.astype(float)
    value, terms = linear(x.value, weights), linear(np.abs(x.value), np.abs(weights))
    finite = terms[np.isfinite(terms)]
    own = SHARES[precision] * (terms + (np.median(finite) if finite.size else 0))
    inherited = np.sqrt(linear(x.error**2, weights**2)) if x.error.any() else 0
    overflows = linear(np.abs(np.nan_to_num(x.value, posinf=0, neginf=0)), np.abs(weights)) > LARGEST
    unsure = overflows | ~np.isfinite(inherited)
    return Bounded(value, np.where(unsure, np.inf, np.where(np.isfinite(value), own + inherited, 0)))


@np.errstate(all="ignore")
def on_bytes(linear, x, weights):
    """The contract's bound at `precision=8`, where errors follow the lengths of a row and of a channel's weights.

    Whatever reads a NaN or an infinity is NaN.
    """
    x, weights = x.astype(float), weights.astype(float)
    value, squares = linear(x, weights), linear(x * x, np.ones(weights.shape))
    lengths = np.sqrt(squares * linear(np.ones(x.shape), weights**2).max(tuple(range(x.ndim - 1))))
    error = np.where(lengths > LARGEST / 1e3, np.inf, 2e-2 * lengths)
    return Bounded(np.where(np.isfinite(squares), value, np.nan), np.where(np.isfinite(squares), error, 0))


@np.errstate(all="ignore")
def mapped(function, *operands, slope=1.0):
    """An elementwise function that changes by at most `slope` times the change in its operands."""
    value = function(*[x.value for x in operands])
    sizes = sum(np.abs(np.nan_to_num(x.value, posinf=0, neginf=0)) for x in operands) * slope
    error = sum(x.error for x in operands) * slope + LAST_PLACE * sizes
    return Bounded(value, np.where((sizes > LARGEST) | np.isnan(error), np.inf, error) + np.zeros(value.shape))


def convolve(x, weights, strides, dilations, pads, groups=1):
    """Channels last, in any number of dimensions; `weights` is [out, *taps, in / groups]."""
    x, (outs, *taps, ins) = np.pad(x, [(0, 0), *pads, (0, 0)]), weights.shape
    sides = [(n - (k - 1) * d - 1) // s + 1 for n, k, s, d in zip(x.shape[1:], taps, strides, dilations)]
    total = np.zeros((len(x), *sides, groups, outs // groups), x.dtype)
    for tap in np.ndindex(*taps):
        picks = [slice(i * d, i * d + (n - 1) * s + 1, s) for i, d, n, s in zip(tap, dilations, sides, strides)]
        read, w = x[(slice(None), *picks)], weights[(slice(None), *tap)].reshape(groups, -1, ins)
        if ins == 1:
            total += read[..., None] * w[..., 0]
            continue
        for group in range(groups):
            total[..., group, :] += read[..., group * ins : (group + 1) * ins] @ w[group].T
    return total.reshape(len(x), *sides, outs)


def convolve_transposed(x, weights, strides, dilations):
    """A transposed convolution. Each pixel adds its own terms, and no others."""
    taps = weights.shape[1:-1]
    sides = [(n - 1) * s + (k - 1) * d + 1 for n, k, s, d in zip(x.shape[1:], taps, strides, dilations)]
    total = np.zeros((len(x), *sides, len(weights)))
    for tap in itertools.product(*map(range, taps)):
        picks = [slice(i * d, i * d + (n - 1) * s + 1, s) for i, d, n, s in zip(tap, dilations, x.shape[1:], strides)]
        total[(slice(None), *picks)] += x @ weights[(slice(None), *tap)].T
    return total


def assert_meets(got, expected, what=""):
    value, error = expected
    assert got.shape == value.shape, what
    with np.errstate(all="ignore"):
        same = (got == value) | (np.isnan(got) & np.isnan(value)) | (np.abs(got - value) <= error + 1e-44)
    wrong = np.argwhere(~same & np.isfinite(error))
    if len(wrong):
        first = tuple(wrong[0].tolist())
        example = f"at {first}, {got[first]} for {value[first]} +- {error[first]:.2g}"
        raise AssertionError(f"{what}: {len(wrong)} of {got.size} wrong; {example}")


def awkward(rng, shape, kind):
    """A float32 tensor, channels last, of one of the `KINDS`."""
    x = rng.standard_normal(shape, np.float32)
    rows = x.reshape(-1, shape[-1])
    some = rng.integers(len(rows), size=min(-(-len(rows) // 50), 6))
    channel = slice(None) if rng.random() < 0.4 else rng.integers(shape[-1])
    special = {"nan": np.nan, "infinity": rng.choice([np.inf, -np.inf]), "no-data": -9999, "lowest": -3.4e38}
    if kind in special:
        rows[some, channel] = special[kind]
    elif kind == "positive":
        np.maximum(x, 0, out=x)
    elif kind == "outliers":
        spots = rng.integers(x.size, size=x.size // 2000 + 3)
        x.flat[spots] *= 10 ** rng.uniform(1, 6, len(spots))
    elif kind == "feature":
        rows[:, rng.integers(shape[-1], size=rng.integers(1, 4))] *= 1e6
    elif kind == "one-hot":
        rows[:] = np.arange(shape[-1]) == rng.integers(shape[-1], size=(len(rows), 1))
    elif kind in ("mask", "zeros"):
        hole = tuple(slice(start := rng.integers(n), start + n // 2 + 1) for n in shape[:-1])
        x[...] = 1 if kind == "mask" else x
        x[hole] = 0
    return x
