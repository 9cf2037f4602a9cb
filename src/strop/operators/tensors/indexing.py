"""Reading, writing, choosing and sorting by index. A bad index is an error when the model runs.

With `negative`, indices from -size to -1 count from the end. Indices that come out have the `p.index_type` of
the number of places: int32, but for billions.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from strop.errors import ModelError
from strop.ir import Dim, Shape, Value
from strop.ir.dims import product
from strop.operators import primitives as p
from strop.operators.primitives.inner import size_up_to
from strop.operators.primitives.reduction import Kind, identity
from strop.operators.tape import assume_at_least, assume_equal, assume_shape, current
from strop.operators.tensors import shapes

Combine = Literal["set", "sum", "prod", "max", "min"]


def checked(indices: Value, size: Dim, negative: bool = False) -> Value:
    """The indices as positions in [0, size). Any other is an error when the model runs."""
    indices, dtype, problem = _signed(indices), p.index_type(size), f"an index is out of range for an axis of {size}"
    indices = p.cast(indices, np.promote_types(indices.dtype, dtype))
    if indices.data is not None and not isinstance(size, int):
        low, high = int(indices.data.min(initial=0)), int(indices.data.max(initial=-1))
        assume_at_least(low, -size if negative else 0, problem)
        assume_at_least(size, high + 1, problem)
        negative = low < 0
    else:
        p.check((indices >= (-size if negative else 0)) & (indices < size), problem)
    narrow = p.cast(indices, dtype)
    return p.where(narrow < 0, narrow + size, narrow) if negative else narrow


def _signed(indices: Value) -> Value:
    """Indices in a type that can be compared with any size."""
    if indices.dtype.kind not in "iu":
        raise ModelError(f"indices must be integers, not {indices.dtype.name}")
    return p.cast(indices, np.int32 if np.can_cast(indices.dtype, np.int32) else np.int64)


def checked_divisor(divisor: Value) -> Value:
    """`divisor`, which must have no zero if it is an integer: `p.div(a, checked_divisor(b))`."""
    if divisor.dtype.kind in "iu":
        p.check(p.not_equal(divisor, 0), "integer division by zero")
    return divisor


def gather(x: Value, indices: Value, axis: int = 0, batch_dims: int = 0, negative: bool = False) -> Value:
    """`np.take`; the first `batch_dims` axes of `x` and `indices` correspond."""
    axis = p.axis_of(axis, x.rank)
    if batch_dims < 0:
        batch_dims += indices.rank
    dim, batch = x.shape[axis], _batch(x.shape[:axis], indices.shape, batch_dims)
    indices = checked(indices, dim, negative)
    shape = (*x.shape[:axis], *indices.shape[batch_dims:], *x.shape[axis + 1 :])
    if indices.size == 1 and (fixed := p.known(indices)) is not None:
        return p.reshape(shapes.slice_axis(x, axis, fixed.item(), 1), shape)
    if batch == 1:
        return p.reshape(p.take(x, indices, axis), shape)
    dtype = p.index_type(product(x.shape[: axis + 1]))
    starts = p.reshape(p.iota(product(x.shape[:axis]), dtype) * dim, (batch, product(x.shape[batch_dims:axis]), 1))
    rows = starts + shapes.flatten(p.cast(indices, dtype), batch_dims)[:, None]
    return p.reshape(p.take(shapes.flatten(x, axis + 1), rows), shape)


def row_of(x: Value, index: Value) -> Value:
    """`x[index]` for a scalar that is in range. In a loop it is not copied."""
    if x.shape[0] == 1 or not current().context.looping:
        return x[0] if x.shape[0] == 1 else p.take(x, index)
    return p.reshape(shapes.slice_axis(x, 0, size_up_to(index, x.shape[0] - 1), 1), x.shape[1:])


def _batch(first: Shape, second: Shape, count: int) -> Dim:
    problem = f"{list(first)} and {list(second)} do not share {count} batch axes"
    if not 0 <= count <= min(len(first), len(second)):
        raise ModelError(problem)
    return product(assume_equal(a, b, problem) for a, b in zip(first[:count], second))


def slice_at_run_time(x: Value, axis: int, item: slice) -> Value:
    """Python's slice along one axis, whose bounds may be scalar values. New bounds need no compiling."""
    if current().context.looping:
        return _slice_in_loop(x, axis, item)
    dim = x.shape[axis]
    low, high = (0, dim) if item.step > 0 else (-1, dim - 1)

    def position(index: Any, default: Dim) -> Value:
        if index is None:
            return p.constant(default, p.index_type(dim))
        index = p.cast(p.as_values(index)[0], np.int64)
        return p.cast(p.clamp(p.where(index < 0, index + dim, index), low, high), p.index_type(dim))

    first, last = (low, high) if item.step > 0 else (high, low)
    return p.take(x, shapes.arange(position(item.start, first), position(item.stop, last), item.step), axis)


def _slice_in_loop(x: Value, axis: int, item: slice) -> Value:
    """`slice_at_run_time` as a view, for a loop's body.

    `x[i : i + 1]` is taken to lie inside, so that it keeps a fixed shape.
    """
    start, stop = (p.static_dims(end)[0] if isinstance(end, Value) else end for end in (item.start, item.stop))
    if item.step == 1 and None not in (start, stop) and stop - start == 1:
        return shapes.slice_axis(x, axis, start, 1)
    return x[(*[slice(None)] * axis, slice(start, stop, item.step))]


def gather_nd(x: Value, indices: Value, batch_dims: int = 0, negative: bool = False) -> Value:
    """The slices of `x` at some coordinates.

    The last axis of `indices` holds coordinates in the leading axes of `x`, after its batch axes.
    """
    rows, end = _rows(x, indices, batch_dims, negative)
    return p.reshape(p.take(shapes.flatten(x, end), rows), (*rows.shape, *x.shape[end:]))


def scatter_nd(x: Value, indices: Value, updates: Value, kind: Combine = "set", negative: bool = False) -> Value:
    """A copy of `x`, combined in order with `updates` at the places that `gather_nd` would read."""
    rows, end = _rows(x, indices, 0, negative)
    _same_shape(updates, (*rows.shape, *x.shape[end:]))
    return p.reshape(
        p.put(shapes.flatten(x, end), shapes.ravel(rows), shapes.flatten(updates, rows.rank), kind), x.shape
    )


def update_slice(x: Value, update: Value, starts: Sequence[Dim | Value]) -> Value:
    """`x` with `update` in it, from a position on each axis. Starts are moved so that the update fits."""
    problem = f"cannot write {update.type} into {x.type}"
    assume_equal(update.rank, x.rank, problem)
    # Trailing axes that the update fills make up whole rows.
    end = max((axis + 1 for axis in range(x.rank) if update.shape[axis] != x.shape[axis]), default=0)
    dtype = p.index_type(product(x.shape[:end]))
    rows = p.constant(0, dtype)
    for dim, size, start in zip(x.shape[:end], update.shape, starts):
        assume_at_least(dim, size, problem)
        first = 0 if size == dim else p.cast(p.clamp(p.as_values(start)[0], 0, dim - size), dtype)
        rows = rows[..., None] * dim + first + p.iota(size, dtype)
    rows = p.reshape(rows, [product(update.shape[:end])])
    return p.reshape(p.put(shapes.flatten(x, end), rows, shapes.flatten(update, end)), x.shape)


def _same_shape(updates: Value, shape: Shape) -> None:
    assume_shape(updates.shape, shape, f"expected updates of shape {list(shape)}, not {list(updates.shape)}")


def _rows(x: Value, indices: Value, batch_dims: int, negative: bool) -> tuple[Value, int]:
    """Coordinates as rows of `flatten(x, end)`, and that `end`."""
    if not indices.rank or (end := batch_dims + int(indices.shape[-1])) > x.rank:
        raise ModelError(f"indices of shape {list(indices.shape)} are not coordinates in {list(x.shape)}")
    dtype = p.index_type(product(x.shape[:end]))
    rows = p.iota(_batch(x.shape, indices.shape[:-1], batch_dims), dtype)
    rows = p.reshape(rows, x.shape[:batch_dims] + (1,) * (indices.rank - 1 - batch_dims))
    for dim, coordinate in zip(x.shape[batch_dims:], shapes.unstack(indices, -1)):
        rows = rows * dim + p.cast(checked(coordinate, dim, negative), dtype)
    return p.broadcast_to(rows, indices.shape[:-1]), end


def gather_elements(x: Value, indices: Value, axis: int, negative: bool = False) -> Value:
    """`np.take_along_axis`, without broadcasting."""
    return _take_along(x, checked(indices, x.shape[p.axis_of(axis, x.rank)], negative), axis)


def scatter_elements(
    x: Value, indices: Value, updates: Value, axis: int, kind: Combine = "set", negative: bool = False
) -> Value:
    """A copy of `x`, combined in order with `updates` at the places that `gather_elements` would read."""
    _same_shape(updates, indices.shape)
    places = _places(x, checked(indices, x.shape[p.axis_of(axis, x.rank)], negative), axis)
    return p.reshape(p.put(shapes.ravel(x), shapes.ravel(places), shapes.ravel(updates), kind), x.shape)


def _take_along(x: Value, indices: Value, axis: int) -> Value:
    return p.take(shapes.ravel(x), _places(x, indices, axis))


def _places(x: Value, indices: Value, axis: int) -> Value:
    """Positions along `axis` as positions in the whole of `x`."""
    axis, problem = p.axis_of(axis, x.rank), f"indices of shape {list(indices.shape)} do not suit {list(x.shape)}"
    assume_equal(indices.rank, x.rank, problem)
    dtype = p.index_type(x.size)
    places = p.cast(indices, dtype) * product(x.shape[axis + 1 :])
    for other, dim in enumerate(x.shape):
        if other != axis:
            assume_at_least(dim, indices.shape[other], problem)
            places = places + p.cast(shapes.positions(indices, other), dtype) * product(x.shape[other + 1 :])
    return places


def one_hot(indices: Value, depth: Dim, axis: int = -1, on: Any = 1.0, off: Any = 0.0, negative: bool = False) -> Value:
    """A new axis that is `on` at each index and `off` elsewhere; an index out of range gives all `off`."""
    indices = shapes.expand_dims(_signed(indices), axis)
    indices = p.where(indices < 0, indices + depth, indices) if negative else indices
    hits = p.equal(indices, shapes.along(p.iota(depth, indices.dtype), axis, indices.rank))
    return p.where(hits, *[p.reshape(value, ()) for value in p.as_values(on, off)])


def true_positions(mask: Value) -> Value:
    """`np.flatnonzero`."""
    flat = p.cast(shapes.ravel(mask), bool)
    return first_positions(flat, p.size_from(p.reduce(p.cast(flat, p.index_type(flat.size)), "sum")))


def first_positions(flat: Value, count: Dim) -> Value:
    """The positions of the first `count` truths in a vector, and then zeros."""
    ones = p.cast(flat, p.index_type(flat.size))
    # The falsehoods before a truth write to its slot too, and it overwrites them. So there is no branch to mispredict.
    before = p.scan(ones, "sum", 0) - ones
    slots = p.where(before < p.reduce(ones, "sum"), before, -1)
    return p.put(p.full([count], 0, ones.dtype), slots, p.iota(flat.size, ones.dtype))


def nonzero(x: Value) -> Value:
    """`np.argwhere`: [count, rank] coordinates."""
    rest, coordinates = true_positions(x), []
    for dim in reversed(x.shape[1:]):
        outer = p.div(rest, p.constant(dim, rest.dtype))
        coordinates.append(rest - outer * dim)
        rest = outer
    return p.transpose(shapes.stack([rest, *coordinates[::-1]]), (1, 0))[:, : x.rank]


def compress(x: Value, mask: Value, axis: int = 0) -> Value:
    """The slices along `axis` where `mask`, which may be shorter, is true."""
    return x if x.shape[p.axis_of(axis, x.rank)] == 0 else gather(x, true_positions(mask), axis)


def top_indices(x: Value, count: Dim, axis: int = -1, largest: bool = True) -> Value:
    """The positions of the `count` largest or smallest: the best first, and the lower first among equals."""
    if not largest:
        x = p.where(p.equal(x, x), -x, -np.inf) if x.dtype.kind == "f" else ~x
    return shapes.moveaxis(p.top_indices(shapes.moveaxis(x, axis, -1), count), -1, axis)


def top_k(x: Value, count: Dim, axis: int = -1, largest: bool = True) -> tuple[Value, Value]:
    """The elements at `top_indices`, and those indices."""
    indices = top_indices(x, count, axis, largest)
    return _take_along(x, indices, axis), indices


class Unique(NamedTuple):
    values: Value
    first: Value  # where each value first occurs
    inverse: Value  # which value each element is
    counts: Value


def unique(x: Value, axis: int = 0, ascending: bool = True) -> Unique:
    """The distinct slices along `axis`, ascending or in order of appearance."""
    rows = shapes.flatten(shapes.moveaxis(x, axis, 0), 1)
    count, width = rows.shape
    if count == 0:
        return Unique(x, *[p.iota(0)] * 3)

    def sort_by_column(i: Value, order: Value) -> list[Value]:
        column = p.take(p.take(rows, width - 1 - i, 1), order)
        return [p.take(order, top_indices(column, count, largest=False))]

    (order,) = p.repeat(width, sort_by_column, [p.iota(count)])
    differs = p.not_equal(p.take(rows, order), p.take(rows, p.take(order, p.iota(count) - 1)))
    is_new = p.reduce(differs, "max", [1], keepdims=False) | p.equal(p.iota(count), 0)
    first = p.take(order, true_positions(is_new))
    inverse = p.put(order, order, p.scan(p.cast(is_new, np.int32), "sum", 0) - 1)
    if not ascending:
        first, moved = top_k(first, first.size, largest=False)
        inverse = p.take(p.put(moved, moved, p.iota(first.size)), inverse)
    counts = p.put(p.full(first.shape, 0, np.int32), inverse, p.full([count], 1, np.int32), "sum")
    return Unique(p.take(x, first, axis), first, inverse, counts)


def reverse_sequence(x: Value, lengths: Value, time_axis: int, batch_axis: int) -> Value:
    """The first `lengths[b]` steps of each sequence reversed."""
    steps = shapes.positions(x, time_axis)
    problem = f"{list(lengths.shape)} lengths do not suit batch axis {batch_axis} of {list(x.shape)}"
    if p.axis_of(time_axis, x.rank) == p.axis_of(batch_axis, x.rank):
        raise ModelError(f"axis {time_axis} cannot be both time and batch")
    assume_equal(lengths.size, x.shape[batch_axis], problem)
    ends = shapes.along(checked(lengths, steps.size + 1), batch_axis, x.rank)
    time_axis = p.axis_of(time_axis, x.rank)
    leading = max(time_axis, p.axis_of(batch_axis, x.rank)) + 1  # the other axes move as whole rows
    sources = p.where(steps < ends, ends - 1 - steps, steps)
    sources = p.broadcast_to(shapes.squeeze(sources, range(leading - x.rank, 0)), x.shape[:leading])
    return p.reshape(p.take(shapes.flatten(x, leading), _places(sources, sources, time_axis)), x.shape)


def segment(x: Value, ids: Value, count: Dim, kind: Kind) -> Value:
    """Row s reduces the rows of `x` whose id is s; negative ids are dropped. `ids` has the leading axes of `x`.

    An empty segment gives 0, 1, or the type's lowest or highest finite number.
    """
    ids = _signed(ids)
    _batch(x.shape, ids.shape, ids.rank)
    p.check(ids < count, f"a segment id is not below the number of segments, {count}")
    rows = shapes.flatten(x, ids.rank)
    start = p.full((count, rows.shape[1]), np.nan_to_num(identity(kind, x.dtype)), x.dtype)
    return p.reshape(p.put(start, shapes.ravel(ids), rows, kind), (count, *x.shape[ids.rank :]))


def diagonal_offsets(rows: Dim, columns: Dim) -> Value:
    """int32 [rows, columns]: 0 on the main diagonal, positive above it."""
    return p.iota(columns) - p.iota(rows)[:, None]


def triangle(x: Value, offset: Any = 0, upper: bool = True) -> Value:
    """`np.triu` or `np.tril`; `offset` is a number or a one-element value."""
    edge = p.cast(p.clamp(p.cast(p.reshape(p.as_values(offset)[0], ()), np.int64), -(2**31), 2**31 - 1), np.int32)
    offsets = diagonal_offsets(x.shape[-2], x.shape[-1])
    return p.where(offsets >= edge if upper else offsets <= edge, x, 0)
