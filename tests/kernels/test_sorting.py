"""The radix sort, against NumPy's stable sort."""

import numpy as np
import pytest
from guarded import KERNEL_TARGETS, check

import strop
from strop.ir import TensorType
from strop.operators import primitives as p


def rows_of(dtype, length, rng):
    """Noise, ties, sorted rows, one value, and a row with its best elements in one group and in its tail."""
    is_float = np.dtype(dtype).kind == "f"
    wide = rng.standard_normal(length) if is_float else rng.integers(0, 256, (length, 8), np.uint8).view(np.int64)[:, 0]
    odd = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1] if is_float else [0, 1, 100, -1]
    periodic = np.where(np.arange(length) % 32 == 5, 9, 0)
    periodic[-2:] = 50
    rows = [wide, rng.choice(odd, length), np.sort(wide), np.sort(wide)[::-1], np.ones(length), periodic]
    return np.stack([row.astype(dtype) for row in rows])


def best_first(x):
    """Largest first, NaN above all, and the lower position first among equals."""
    return x.shape[-1] - 1 - np.argsort(x[:, ::-1], kind="stable")[:, ::-1]


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int8", "uint32", "int64", "uint64", "bool"])
def test_any_count_of_any_length(dtype):
    rng, types = np.random.default_rng(0), (TensorType(dtype, (6, "n")), TensorType("int8", ("k",)))
    model = strop.load(strop.trace(lambda x, wanted: p.top_indices(x, wanted.size), *types), force="sort/radix")
    for length, count in [(2, 1), (17, 17), (64, 1), (130, 9), (1000, 40), (1000, 124), (1000, 1000), (5003, 16)]:
        x = rows_of(dtype, length, rng)
        np.testing.assert_array_equal(model.run(x, np.zeros(count, np.int8))[0], best_first(x)[:, :count])


@pytest.mark.parametrize("target", KERNEL_TARGETS)
def test_between_guard_pages(target):
    x = rows_of("float32", 1003, np.random.default_rng(1))
    check(lambda x: [p.top_indices(x, 30), p.top_indices(x, 1003)], x, target=target)
