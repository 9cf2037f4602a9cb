"""Slices. Where their bounds are computed as the model runs, they are gathers, so new bounds need no new code."""

from __future__ import annotations

from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.tflite.operators.registry import builtin
from strop.ir import Dim, Node, Value
from strop.operators import primitives as p
from strop.operators.overloads import from_front
from strop.operators.tape import assume_equal, current
from strop.operators.tensors import indexing, shapes


def _elements(vector: Value, count: Dim) -> list[Any]:
    """A vector's elements: dimensions if they are known, else scalar values."""
    assume_equal(vector.size, count, f"expected {count} numbers for a slice, not {vector.type}")
    if current().context.looping:
        return p.static_dims(vector)
    known = p.known(vector)
    return shapes.unstack(shapes.ravel(vector)) if known is None else known.ravel().tolist()


@builtin("SLICE")
def slice_(node: Node, x: Value, begin: Value, sizes: Value) -> Value:
    for axis, (dim, start, size) in enumerate(zip(x.shape, _elements(begin, x.rank), _elements(sizes, x.rank))):
        if isinstance(size, Value) or (size == -1 and isinstance(start, Value)):
            first, wanted = p.as_values(start, size)
            size = p.where(p.equal(wanted, -1), dim - first, wanted)
            p.check((size >= 0) & (size <= dim), f"a slice does not fit in an axis of {dim}")
            size = p.size_from(size)
        if isinstance(start, Value):
            p.check((start >= 0) & (start <= dim - size), f"a slice does not fit in an axis of {dim}")
            x = x if size == dim else p.take(x, p.iota(size) + p.cast(start, np.int32), axis)
        else:
            x = shapes.slice_axis(x, axis, start, dim - start if size == -1 else size)
    return x


@builtin("STRIDED_SLICE")
def strided_slice(node: Node, x: Value, begin: Value, end: Value, strides: Value) -> Value:
    steps = p.static(strides).ravel().tolist()
    key: list[Any] = []
    for i, (start, stop, step) in enumerate(zip(_elements(begin, len(steps)), _elements(end, len(steps)), steps)):
        ellipsis, new, shrink, open_start, open_stop = (
            node.attrs[f"{name}_mask"] >> i & 1 for name in ("ellipsis", "new_axis", "shrink_axis", "begin", "end")
        )
        start = None if open_start else start
        if ellipsis or new:
            key.append(... if ellipsis else None)
        elif shrink:
            first = 0 if step > 0 else -1
            key.append(first if start is None else start)
        else:
            if node.attrs["offset"] and not open_stop:
                stop = _stop_after(start, stop, x.shape[i], step)
            key.append(slice(start, None if open_stop else stop, step))
    return _subscript(x, key)


def _stop_after(start: Any, length: Any, dim: Dim, step: int) -> Any:
    if start is None:
        return length + (0 if step > 0 else dim - 1)
    return length + (p.where(start < 0, start + dim, start) if isinstance(start, Value) else from_front(start, dim))


def _subscript(x: Value, key: list[Any]) -> Value:
    """`x[key]`, where indices and bounds may be values."""
    if sum(item is ... for item in key) > 1:
        raise ModelError("a slice can have only one ellipsis")
    spare, axis = x.rank - sum(item is not None and item is not ... for item in key), 0
    for i, item in enumerate(key):
        if isinstance(item, Value):
            x, key[i] = indexing.gather(x, item[None], axis, negative=True), 0
        elif isinstance(item, slice) and (isinstance(item.start, Value) or isinstance(item.stop, Value)):
            x, key[i] = indexing.slice_at_run_time(x, axis, item), slice(None)
        axis += spare if item is ... else item is not None
    return x[tuple(key)]


@builtin("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(node: Node, x: Value, update: Value, starts: Value) -> Value:
    assume_equal(starts.size, x.rank, f"cannot write {update.type} into {x.type} at {starts.type}")
    return indexing.update_slice(x, update, shapes.unstack(shapes.ravel(starts)))
