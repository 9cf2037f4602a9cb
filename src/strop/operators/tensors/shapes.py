"""Changes of shape and order, which only move elements."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np

from strop.errors import ModelError
from strop.ir import Dim, Value
from strop.ir.dims import as_dim, ceil_div, dim_max, dim_min, product
from strop.operators import primitives as p
from strop.operators.tape import assume_at_least, assume_equal

Axes = int | Iterable[int]
PadMode = Literal["constant", "edge", "reflect", "symmetric", "wrap"]


def axes_of(axes: Axes | None, rank: int) -> tuple[int, ...]:
    """One axis or several, counted from the front, once each and ascending; `None` is all of them."""
    if axes is None:
        return tuple(range(rank))
    return tuple(sorted({p.axis_of(axis, rank) for axis in (axes if isinstance(axes, Iterable) else [axes])}))


def are_equal(a: Dim, b: Dim) -> bool:
    """Whether two sizes are equal. If that depends on the call, the model has a plan for either answer."""
    return bool(p.static(p.equal(p.constant(a), b)))


def squeeze(x: Value, axes: Axes | None = None) -> Value:
    """`x` without these axes of length 1; by default, without all such axes."""
    dropped = [axis for axis in axes_of(axes, x.rank) if axes is not None or are_equal(x.shape[axis], 1)]
    for axis in dropped:
        assume_equal(x.shape[axis], 1, f"cannot squeeze axis {axis} of {list(x.shape)}")
    return p.reshape(x, [dim for axis, dim in enumerate(x.shape) if axis not in dropped])


def expand_dims(x: Value, axes: Axes) -> Value:
    """`x` with axes of length 1 at these positions of the result."""
    wanted = list(axes) if isinstance(axes, Iterable) else [axes]
    added = axes_of(wanted, x.rank + len(wanted))
    if len(added) != len(wanted):
        raise ModelError(f"axes {wanted} repeat")
    shape = list(x.shape)
    for axis in added:
        shape.insert(axis, 1)
    return p.reshape(x, shape)


def moveaxis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    order.insert(p.axis_of(destination, x.rank), order.pop(p.axis_of(source, x.rank)))
    return p.transpose(x, order)


def channels_last(x: Value) -> Value:
    return moveaxis(x, 1, -1)


def channels_first(x: Value) -> Value:
    return moveaxis(x, -1, 1)


def flatten(x: Value, axis: int) -> Value:
    """A matrix with the axes before `axis` as rows and the rest as columns."""
    axis = axis if axis == x.rank else p.axis_of(axis, x.rank)
    return p.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


def ravel(x: Value) -> Value:
    return p.reshape(x, [x.size])


def along(vector: Value, axis: int, rank: int) -> Value:
    """A vector shaped to broadcast along `axis` of a tensor of this rank."""
    return p.reshape(vector, (vector.size,) + (1,) * (rank - 1 - p.axis_of(axis, rank)))


def positions(x: Value, axis: int) -> Value:
    """Each element's position along `axis`, shaped to broadcast against `x`."""
    count = x.shape[p.axis_of(axis, x.rank)]
    return along(p.iota(count, p.index_type(count)), axis, x.rank)


def slice_axis(x: Value, axis: int, start: Dim, size: Dim, step: int = 1) -> Value:
    """`size` elements from `start` along one axis. Nothing is clamped."""
    axis = p.axis_of(axis, x.rank)
    return p.take_slice(x, *zip(*[(start, size, step) if i == axis else (0, dim, 1) for i, dim in enumerate(x.shape)]))


def pad_axis(x: Value, axis: int, before: Dim, after: Dim, fill: Any = 0) -> Value:
    axis = p.axis_of(axis, x.rank)
    return p.pad(x, [(before, after) if i == axis else (0, 0) for i in range(x.rank)], fill)


def stack(parts: Sequence[Any], axis: int = 0) -> Value:
    return p.concat([expand_dims(part, axis) for part in p.as_values(*parts)], axis)


def unstack(x: Value, axis: int = 0) -> list[Value]:
    return [squeeze(slice_axis(x, axis, i, 1), axis) for i in range(x.shape[p.axis_of(axis, x.rank)])]


def split(x: Value, sizes: int | Iterable[Any], axis: int = 0) -> list[Value]:
    """`x` split into this many equal parts, or into parts of these sizes, of which one may be -1."""
    dim = x.shape[p.axis_of(axis, x.rank)]
    lengths = [as_dim(size) for size in sizes] if isinstance(sizes, Iterable) else [dim // sizes] * sizes
    if lengths.count(-1) == 1:
        lengths[lengths.index(-1)] = dim - sum(lengths) - 1
    assume_equal(sum(lengths), dim, f"cannot split axis {axis} of {list(x.shape)} into {sizes}")
    parts: list[Value] = []
    start: Dim = 0
    for length in lengths:
        parts.append(slice_axis(x, axis, start, length))
        start += length
    return parts


def tile(x: Value, repeats: Iterable[Any]) -> Value:
    """`repeats` has a count for each axis."""
    counts = [as_dim(count) for count in repeats]
    if len(counts) != x.rank:
        raise ModelError(f"tiling {list(x.shape)} needs {x.rank} counts, not {counts}")
    pairs = [pair for count, dim in zip(counts, x.shape) for pair in ((1, count), (dim, dim)) if pair[1] != 1]
    copies = p.broadcast_to(p.reshape(x, [old for old, _ in pairs]), [new for _, new in pairs])
    return p.reshape(copies, [count * dim for count, dim in zip(counts, x.shape)])


def reverse(x: Value, axes: Axes | None = None) -> Value:
    flipped = axes_of(axes, x.rank)
    return x[tuple(slice(None, None, -1 if axis in flipped else 1) for axis in range(x.rank))]


def pad(x: Value, pads: Iterable[Iterable[Any]], mode: PadMode = "constant", fill: Any = 0) -> Value:
    """`np.pad`, with a (before, after) pair for each axis. A negative amount crops, before any padding."""
    pairs = [(as_dim(before), as_dim(after)) for before, after in pads]
    if len(pairs) != x.rank:
        raise ModelError(f"padding {list(x.shape)} needs {x.rank} pairs, not {pairs}")
    cuts = [(dim_max(-before, 0), dim_max(-after, 0)) for before, after in pairs]
    x = p.take_slice(x, [cut[0] for cut in cuts], [dim - sum(cut) for dim, cut in zip(x.shape, cuts)])
    pairs = [(before + cut[0], after + cut[1]) for (before, after), cut in zip(pairs, cuts)]
    if mode == "constant":
        return p.pad(x, pairs, fill)
    for axis, (before, after) in reversed(list(enumerate(pairs))):
        head, tail = _border(x, axis, -before, before, mode), _border(x, axis, x.shape[axis], after, mode)
        x = p.concat([*head, x, *tail], axis)
    return x


def _border(x: Value, axis: int, start: Dim, count: Dim, mode: str) -> list[Value]:
    """What lies at `count` positions from `start`, outside `x`."""
    if mode not in ("edge", "reflect", "symmetric", "wrap"):
        raise ModelError(f"unknown padding mode {mode!r}")
    if count == 0:
        return []
    dim, index = x.shape[axis], p.iota(count) + start
    assume_at_least(dim, dim_min(count, 1), f"cannot extend the empty axis {axis} of {list(x.shape)}")
    if dim == 0:
        return []
    if mode != "edge":  # `take` clamps
        period = {"wrap": dim, "symmetric": 2 * dim, "reflect": dim_max(2 * dim - 2, 1)}[mode]
        index = p.rem(index + period * count, period) if not isinstance(period, int) else index % period
        if mode != "wrap":
            index = p.minimum(index, (period - 1 if mode == "symmetric" else period) - index)
    return [p.take(x, index, axis)]


def arange(start: Any, stop: Any, step: Any) -> Value:
    """`np.arange` on numbers, dimensions or one-element values. The length may depend on data."""
    start, stop, step = (p.reshape(x, ()) for x in p.as_values(start, stop, step))
    dtype = start.dtype
    p.check(p.not_equal(step, 0), "a range cannot have a step of 0")
    if dtype.kind == "f":
        start, stop, step = (p.cast(x, np.promote_types(dtype, np.float32)) for x in (start, stop, step))
        count = p.size_from(p.maximum(p.cast(p.ceil((stop - start) / step), np.int64), 0))
    else:
        count = p.size_from(_count(*(p.cast(x, np.int64) for x in (start, stop, step))))
    return p.cast(p.cast(p.iota(count), start.dtype) * step + start, dtype)


def _count(start: Value, stop: Value, step: Value) -> Value:
    span = p.known(stop - start)
    if span is None or step.data is None or step.data == 0:
        return p.maximum(-((start - stop) // step), 0)
    stride = int(step.data)
    return p.constant(dim_max(ceil_div(span.item() * (1 if stride > 0 else -1), abs(stride)), 0))
