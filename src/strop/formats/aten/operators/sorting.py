"""Sorting, and the statistics of order. NaN counts as the largest number, and every sort is stable."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.aten.operators.define import at_least_vector, define, operand, operator
from strop.formats.aten.operators.elementwise import common_type
from strop.ir import Dim, Value
from strop.operators import primitives as p
from strop.operators.layers.activations import isnan
from strop.operators.tape import assume_at_least
from strop.operators.tensors import indexing, reductions, shapes


@operator("topk")
def topk(x: Value, k: Dim, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Value]:
    x = at_least_vector(x)
    keys = p.cast(x, np.uint8) if x.dtype == bool else x
    if not largest and x.dtype.kind == "f":
        keys = _ranks(x)
    places = indexing.top_indices(keys, k, dim, largest)
    return [indexing.gather_elements(x, places, dim), places]


def _ranks(x: Value) -> Value:
    """Integers in the order of these floats, with NaN above infinity."""
    bits = p.bitcast(abs(x), f"i{x.dtype.itemsize}")
    return p.where(isnan(x), np.iinfo(bits.dtype).max, p.where(x < 0, -bits, bits))


@operator("sort sort.stable")
def sort(x: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> list[Value]:
    return topk(x, at_least_vector(x).shape[dim], dim, descending)


def _at_rank(x: Value, rank: Value, dim: int, keepdim: bool) -> list[Value]:
    """The elements that sorting would put at `rank`, which has 1 for that axis, and their positions."""
    x = at_least_vector(x)
    assume_at_least(x.shape[dim], 1, f"axis {dim} of {list(x.shape)} is empty")
    rank = p.broadcast_to(rank, shapes.slice_axis(x, dim, 0, 1).shape)
    found = [indexing.gather_elements(each, rank, dim) for each in sort(x, dim)]
    return found if keepdim else [shapes.squeeze(each, dim) for each in found]


@operator("kthvalue")
def kthvalue(x: Value, k: Dim, dim: int = -1, keepdim: bool = False) -> list[Value]:
    return _at_rank(x, p.constant(k - 1, np.int32), dim, keepdim)


def _median(skips_nan: bool, x: Value, dim: int, keepdim: bool = False) -> list[Value]:
    """The lower of two middles. Unless it is skipped, the first NaN wins."""
    x = at_least_vector(x)
    numbers = p.reduce(p.cast(~isnan(x), np.int32), "sum", [dim])
    middle = p.maximum(numbers - 1, 0) // 2
    return _at_rank(x, middle if skips_nan else p.where(numbers < x.shape[dim], numbers, middle), dim, keepdim)


define(partial(_median, False), "median.dim")
define(partial(_median, True), "nanmedian.dim")
define(lambda x: _median(False, shapes.ravel(x), 0)[0], "median")
define(lambda x: _median(True, shapes.ravel(x), 0)[0], "nanmedian")


@operator("mode")
def mode(x: Value, dim: int = -1, keepdim: bool = False) -> list[Value]:
    """The smallest of the most frequent, at its last position."""
    x = at_least_vector(x)
    ordered, steps = sort(x, dim)[0], shapes.positions(x, dim)
    starts = p.where(p.equal(ordered, p.take(ordered, p.iota(x.shape[dim]) - 1, dim)), 0, steps)
    return _at_rank(x, reductions.argmax(steps - p.scan(starts, "max", dim), dim, keepdims=True), dim, keepdim)


@operator("searchsorted.Tensor searchsorted.Scalar", sizes=False)
def searchsorted(
    sequence: Value,
    x: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    """A binary search, with one step for each bit of the length."""
    dtype = common_type(sequence, x)
    sequence, x = operand(sequence, dtype), operand(x, dtype)
    sequence = sequence if sorter is None else indexing.gather_elements(sequence, sorter, -1)
    length, table = sequence.shape[-1], shapes.ravel(sequence)
    low, high = p.full(x.shape, 0, np.int32), p.full(x.shape, length, np.int32)
    if 0 in (x.size, length):
        return low
    rows = p.reshape(p.iota(table.size // length) * length, (*sequence.shape[:-1], 1) if sequence.rank > 1 else ())

    def step(_: Value, low: Value, high: Value) -> list[Value]:
        middle = (low + high) >> 1
        seen = p.take(table, rows + middle)
        after = ~(seen > x if right or side == "right" else seen >= x) & (low < high)
        low, high = p.where(after, middle + 1, low), p.where(after, high, middle)
        return [p.reduce(low < high, "max", keepdims=False), low, high]

    return p.loop_while(p.constant(True), step, [low, high])[0]


@operator("bucketize.Tensor bucketize.Scalar", sizes=False)
def bucketize(x: Any, boundaries: Value, *, out_int32: bool = False, right: bool = False) -> Value:
    if boundaries.rank != 1:
        raise ModelError(f"the boundaries must be a vector, not {boundaries.type}")
    return searchsorted(boundaries, x, right=right)
