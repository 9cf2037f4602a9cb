"""Reductions and scans beyond the primitives. `axes` is one axis, several, or `None` for all."""

from __future__ import annotations

import numpy as np

from strop.ir import Value
from strop.ir.dims import dim_max, dim_min, product
from strop.operators import primitives as p
from strop.operators.primitives.reduction import Kind, identity
from strop.operators.tape import assume_at_least
from strop.operators.tensors import shapes
from strop.operators.tensors.shapes import Axes

LONG_ROW = 1 << 14


def promote_half(x: Value) -> Value:
    """float16 as float32, so that a composition rounds once; any other type as it is."""
    return p.cast(x, np.float32) if x.dtype == np.float16 else x


def reduce(x: Value, kind: Kind, axes: Axes | None = None, keepdims: bool = True) -> Value:
    return p.reduce(x, kind, shapes.axes_of(axes, x.rank), keepdims)


def mean(x: Value, axes: Axes | None = None, keepdims: bool = True, zero_if_empty: bool = False) -> Value:
    """The mean over these axes. On integers it truncates."""
    count = product(x.shape[axis] for axis in shapes.axes_of(axes, x.rank))
    count = dim_max(count, 1) if zero_if_empty else count
    wide = promote_half(x) if x.dtype.kind == "f" else p.cast(x, np.int32 if x.dtype.itemsize == 1 else np.int64)
    return p.cast(p.div(reduce(wide, "sum", axes, keepdims), count), x.dtype)


def logsumexp(x: Value, axes: Axes | None = None, keepdims: bool = True) -> Value:
    wide = promote_half(x)
    peak = reduce(wide, "max", axes)
    peak = p.where(abs(peak) < np.inf, peak, 0)
    result = p.cast(log_total(wide - peak, axes) + peak, x.dtype)
    return result if keepdims else shapes.squeeze(result, shapes.axes_of(axes, x.rank))


def log_total(shifted: Value, axes: Axes | None) -> Value:
    """`log(sum(exp(shifted)))` where the maximum is 0. Its term of 1 is kept apart, or it would absorb tiny ones."""
    peaks = p.equal(shifted, 0)
    others = reduce(p.where(peaks, 0, p.exp(shifted)), "sum", axes)
    return p.log1p(others + (reduce(p.cast(peaks, shifted.dtype), "sum", axes) - 1))


def argmax(x: Value, axis: int, keepdims: bool = False, last: bool = False) -> Value:
    """The position of the first (or last) largest element. A NaN wins."""
    return _position_of(x, "max", axis, keepdims, last)


def argmin(x: Value, axis: int, keepdims: bool = False, last: bool = False) -> Value:
    """The position of the first (or last) smallest element. A NaN wins."""
    return _position_of(x, "min", axis, keepdims, last)


def is_winner(x: Value, best: Value) -> Value:
    """Where `x` is the maximum or minimum `best` that was taken over it."""
    return p.equal(x, best) | p.not_equal(x, x) if x.dtype.kind == "f" else p.equal(x, best)


def _position_of(x: Value, kind: Kind, axis: int, keepdims: bool, last: bool) -> Value:
    dim = x.shape[p.axis_of(axis, x.rank)]
    assume_at_least(dim, 1, f"axis {axis} of {list(x.shape)} is empty, so it has no {kind}imum")
    if p.axis_of(axis, x.rank) == x.rank - 1 and isinstance(dim, int) and dim >= LONG_ROW:
        block = next((size for size in range(1024, 255, -1) if dim % size == 0), None)
        if block:
            found = _position_by_blocks(p.reshape(x, (-1, dim // block, block)), kind, last)
            return p.reshape(found, (*x.shape[:-1], 1) if keepdims else x.shape[:-1])
    places = p.where(is_winner(x, reduce(x, kind, axis)), shapes.positions(x, axis), 0 if last else dim)
    return reduce(places, "max" if last else "min", axis, keepdims)


def _position_by_blocks(x: Value, kind: Kind, last: bool) -> Value:
    """Find the winning block of each row first, so that only that block is read twice."""
    rows, blocks, size = x.shape
    block = _position_of(reduce(x, kind, 2, keepdims=False), kind, 1, False, last)
    dtype = p.index_type(rows * blocks)
    chosen = p.take(p.reshape(x, (-1, size)), p.iota(rows, dtype) * blocks + p.cast(block, dtype))
    dtype = p.index_type(blocks * size)
    return p.cast(block, dtype) * size + p.cast(_position_of(chosen, kind, 1, False, last), dtype)


def scan(x: Value, kind: Kind, axis: int, exclusive: bool = False, reverse: bool = False) -> Value:
    """The running reduction; `exclusive` leaves each element out of its own result."""
    if reverse:
        return shapes.reverse(scan(shapes.reverse(x, axis), kind, axis, exclusive), axis)
    result = p.cast(p.scan(promote_half(x), kind, axis), x.dtype)
    if not exclusive:
        return result
    dim = x.shape[p.axis_of(axis, x.rank)]
    shift = dim_min(dim, 1)
    return shapes.pad_axis(shapes.slice_axis(result, axis, 0, dim - shift), axis, shift, 0, identity(kind, x.dtype))
