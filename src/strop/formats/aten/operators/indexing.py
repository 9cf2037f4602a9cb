"""Reading and writing by index. An index out of range is an error, as in eager mode."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.aten.operators.define import at_least_vector, define, operand, operator
from strop.ir import Dim, Value
from strop.ir.dims import product
from strop.operators import primitives as p
from strop.operators.primitives.reduction import identity
from strop.operators.tape import assume_shape
from strop.operators.tensors import indexing, shapes
from strop.operators.tensors.indexing import Combine, checked

COMBINE: dict[str | None, Combine] = {
    **{None: "set", "add": "sum", "multiply": "prod"},
    **{"sum": "sum", "mean": "sum", "prod": "prod", "amax": "max", "amin": "min"},
}


@operator("embedding", exact=True)
def embedding(weight: Value, indices: Value, *training: Any, **more: Any) -> Value:
    return indexing.gather(weight, indices)


@operator("index_select", exact=True)
def index_select(x: Value, dim: int, index: Value) -> Value:
    return indexing.gather(at_least_vector(x), at_least_vector(index), dim)


@operator("gather", exact=True)
def gather(x: Value, dim: int, index: Value, *, sparse_grad: bool = False) -> Value:
    if index.size == 0:
        return p.full(index.shape, 0, x.dtype)
    return p.reshape(indexing.gather_elements(at_least_vector(x), at_least_vector(index), dim), index.shape)


define(lambda x, index: indexing.gather(shapes.ravel(x), index, negative=True), "take", exact=True)
define(lambda x: indexing.nonzero(x) if x.rank else indexing.nonzero(x[None])[:, :0], "nonzero")


def _by_axis(x: Value, indices: Sequence[Value | None]) -> dict[int, Value]:
    """Checked positions for each indexed axis. A mask stands for the coordinates of its truths."""
    found: dict[int, Value] = {}
    axis = 0
    for index in indices:
        if index is not None and index.dtype in (bool, np.uint8):
            if index.rank == 0:
                raise ModelError("a mask of rank 0 is not supported")
            assume_shape(index.shape, x.shape[axis : axis + index.rank], f"a mask {index.type} does not suit {x.type}")
            found |= dict(enumerate(shapes.unstack(indexing.nonzero(index), 1), axis))
            axis += index.rank
            continue
        if index is not None:
            found[axis] = checked(index, x.shape[axis], negative=True)
        axis += 1
    return found


def _rows(x: Value, places: dict[int, Value]) -> tuple[Value, Value, list[int]]:
    """`x` with the indexed axes as its first, the positions on that axis, and the order of axes that gives it."""
    order = [*places, *[axis for axis in range(x.rank) if axis not in places]]
    moved, rows = p.transpose(x, order), p.constant(0, np.int32)
    for axis, index in places.items():
        rows = rows * x.shape[axis] + index
    return p.reshape(moved, (product(moved.shape[: len(places)]), *moved.shape[len(places) :])), rows, order


def _result_order(places: dict[int, Value], index_rank: int, rank: int) -> list[int]:
    """The axes of the indices stay where the indexed ones were if those are neighbours, and else come first."""
    first = min(places) if all(b == a + 1 for a, b in pairwise(places)) else 0
    rest = list(range(index_rank, rank))
    return [*rest[:first], *range(index_rank), *rest[first:]]


def _is_grid(places: dict[int, Value]) -> bool:
    """Whether neighbouring axes each have an index that varies along an axis of its own, as in resampling."""
    ranks = [index.rank for index in places.values()]
    lined_up = ranks == list(range(len(places), 0, -1)) and all(b == a + 1 for a, b in pairwise(places))
    return lined_up and all(index.size == index.shape[0] for index in places.values())


@operator("index.Tensor _unsafe_index.Tensor", exact=True)
def index(x: Value, indices: Sequence[Value | None]) -> Value:
    places = _by_axis(x, indices)
    if len(places) == 1 or _is_grid(places):
        for axis, each in reversed(places.items()):
            x = p.take(x, each if len(places) == 1 else shapes.ravel(each), axis)
        return x
    table, rows, _ = _rows(x, places)
    result = p.take(table, rows)
    return p.transpose(result, _result_order(places, rows.rank, result.rank))


@operator("index_put _unsafe_index_put")
def index_put(x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False) -> Value:
    values, mask = operand(values, x.dtype), indices[-1]
    if mask is not None and mask.dtype == bool and values.size == 1 and not accumulate and _all_none(indices[:-1]):
        first = len(indices) - 1
        assume_shape(mask.shape, x.shape[first : first + mask.rank], f"a mask {mask.type} does not suit {x.type}")
        return p.where(p.reshape(mask, mask.shape + (1,) * (x.rank - first - mask.rank)), p.reshape(values, ()), x)
    places = _by_axis(x, indices)
    table, rows, order = _rows(x, places)
    shape = (*rows.shape, *table.shape[1:])
    shown = _result_order(places, rows.rank, len(shape))
    values = shapes.squeeze(values, range(max(values.rank - len(shape), 0)))
    values = p.transpose(p.broadcast_to(values, [shape[axis] for axis in shown]), np.argsort(shown))
    values = p.reshape(values, (rows.size, *table.shape[1:]))
    written = p.put(table, shapes.ravel(rows), values, _kind("sum" if accumulate else None, x))
    return p.transpose(p.reshape(written, [x.shape[axis] for axis in order]), np.argsort(order))


def _all_none(items: Sequence[Any]) -> bool:
    return all(item is None for item in items)


def _kind(name: str | None, x: Value) -> Combine:
    """Truths add up as "any" and multiply as "all"."""
    logical: dict[Combine, Combine] = {"sum": "max", "prod": "min"}
    return logical.get(COMBINE[name], COMBINE[name]) if x.dtype == bool else COMBINE[name]


@operator("scatter_reduce.two scatter.src scatter.value scatter.reduce scatter.value_reduce")
def scatter(
    x: Value, dim: int, index: Value, src: Any, reduce: str | None = None, *, include_self: bool = True
) -> Value:
    if index.size == 0:
        return x
    start, index, kind = at_least_vector(x), at_least_vector(index), _kind(reduce, x)
    src = operand(src, x.dtype)
    src = p.take_slice(src, [0] * src.rank, index.shape) if src.rank else p.broadcast_to(src, index.shape)
    if not include_self:
        start = indexing.scatter_elements(start, index, p.full(index.shape, identity(kind, x.dtype), x.dtype), dim)
    result = indexing.scatter_elements(start, index, src, dim, kind)
    if reduce == "mean":
        own = p.full(start.shape, int(include_self), np.int64)
        counts = indexing.scatter_elements(own, index, p.full(index.shape, 1, np.int64), dim, "sum")
        counts = p.cast(p.maximum(counts, 1), x.dtype)
        result = result / counts if x.dtype.kind == "f" else result // counts
    return result


define(lambda x, dim, index, src: scatter(x, dim, index, src, "sum"), "scatter_add")


@operator("index_reduce")
def index_reduce(
    x: Value, dim: int, index: Value, source: Value, reduce: str | None, *, include_self: bool = True
) -> Value:
    source = at_least_vector(source)
    spread = p.broadcast_to(shapes.along(index, dim, source.rank), source.shape)
    return scatter(x, dim, spread, source, reduce, include_self=include_self)


def _put_slices(x: Value, dim: int, index: Value, source: Value, reduce: str | None) -> Value:
    table, source = (shapes.moveaxis(at_least_vector(each), dim, 0) for each in (x, source))
    places = checked(at_least_vector(index), table.shape[0])
    return shapes.moveaxis(p.put(table, places, source, _kind(reduce, x)), 0, dim)


define(lambda x, dim, index, source: _put_slices(x, dim, index, source, None), "index_copy")


@operator("index_add")
def index_add(x: Value, dim: int, index: Value, source: Value, *, alpha: Any = 1) -> Value:
    scale = operand(alpha, x.dtype)
    return _put_slices(x, dim, index, source & scale if x.dtype == bool else source * scale, "sum")


@operator("put")
def put(x: Value, index: Value, source: Value, accumulate: bool = False) -> Value:
    return p.reshape(index_put(shapes.ravel(x), [shapes.ravel(index)], shapes.ravel(source), accumulate), x.shape)


@operator("masked_select", exact=True)
def masked_select(x: Value, mask: Value) -> Value:
    shape = p.broadcast_shapes(x.shape, mask.shape)
    return indexing.compress(shapes.ravel(p.broadcast_to(x, shape)), p.broadcast_to(mask, shape))


@operator("masked_scatter")
def masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    shape = p.broadcast_shapes(x.shape, mask.shape)
    mask = p.broadcast_to(mask, shape)
    counts = p.scan(p.cast(shapes.ravel(mask), np.int32), "sum", 0)
    p.check(counts <= source.size, "the mask has more truths than the source has elements")
    if source.size == 0:
        return p.broadcast_to(x, shape)
    return p.where(mask, p.take(shapes.ravel(source), p.reshape(counts - 1, shape)), x)


@operator("repeat_interleave.Tensor")
def repeat_interleave(repeats: Value, *, output_size: Dim | None = None) -> Value:
    p.check(repeats >= 0, "a number of repeats is negative")
    total, ends = p.reduce(repeats, "sum"), p.scan(repeats, "sum", 0)
    if output_size is not None:
        p.check(p.equal(total, output_size), "output_size is not the sum of the repeats")
    count = p.size_from(total) if output_size is None else output_size
    return p.scan(p.put(p.full([count], 0, np.int32), ends, p.full(ends.shape, 1, np.int32), "sum"), "sum", 0)


@operator("_embedding_bag _embedding_bag_forward_only embedding_bag embedding_bag.padding_idx")
def embedding_bag(
    weight: Value,
    indices: Value,
    offsets: Value,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Value | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = -1,
) -> list[Value | None]:
    """The modes are sum, mean and maximum. The other results serve only gradients."""
    count = offsets.size - int(include_last_offset)
    ordered = p.concat([offsets[:1] <= 0, offsets[:-1] <= offsets[1:], offsets >= 0, offsets <= indices.size], 0)
    p.check(ordered, "the offsets do not rise from 0 to at most the number of indices")
    starts = p.put(p.full(indices.shape, 0, np.int32), offsets, p.full(offsets.shape, 1, np.int32), "sum")
    bags = p.scan(starts, "sum", 0) - 1
    if padding_idx is not None and padding_idx >= 0:
        bags = p.where(p.equal(indices, padding_idx), -1, bags)
    rows = indexing.gather(weight, indices)
    rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
    kind: Combine = "max" if mode == 2 else "sum"
    result = p.put(p.full((count, weight.shape[1]), identity(kind, rows.dtype), rows.dtype), bags, rows, kind)
    sizes = p.put(p.full([count], 0, rows.dtype), bags, p.full(bags.shape, 1, rows.dtype), "sum")[:, None]
    return [p.where(sizes > 0, result / sizes if mode == 1 else result, 0) if mode else result, None, None, None]
