"""Gathers, scatters, selection and sorting."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.onnx.operators.define import choice, define, dims, exact_operator, operator
from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.tape import assume_at_least
from strop.operators.tensors import indexing, shapes

REDUCTIONS = {"none": "set", "add": "sum", "mul": "prod", "max": "max", "min": "min", "mean": "mean"}


@exact_operator
def Gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return indexing.gather(x, indices, axis, negative=True)


@exact_operator
def GatherElements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return indexing.gather_elements(x, indices, axis, negative=True)


@exact_operator
def GatherND(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return indexing.gather_nd(x, indices, batch_dims, negative=True)


@operator
def ScatterElements(x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none") -> Value:
    return _scatter(
        lambda a, b, kind: indexing.scatter_elements(a, indices, b, axis, kind, True), x, updates, reduction
    )


define(ScatterElements, "Scatter")


@operator
def ScatterND(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    return _scatter(lambda a, b, kind: indexing.scatter_nd(a, indices, b, kind, True), x, updates, reduction)


def _scatter(scatter: Callable[[Value, Value, Any], Value], x: Value, updates: Value, reduction: str) -> Value:
    kind = choice("reduction", reduction, REDUCTIONS)
    if x.dtype == bool:
        kind = {"sum": "max", "prod": "min"}.get(kind, kind)
    if kind != "mean":
        return scatter(x, updates, kind)
    wide = x.dtype if x.dtype.kind == "f" else np.dtype(f"{x.dtype.kind}8")
    total = scatter(p.cast(x, wide), p.cast(updates, wide), "sum")
    count = scatter(p.full(x.shape, 1, wide), p.full(updates.shape, 1, wide), "sum")
    return total / count if wide.kind == "f" else p.cast(total // count, x.dtype)


@exact_operator
def TensorScatter(
    cache: Value, update: Value, starts: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    if (axis := p.axis_of(axis, cache.rank)) == 0:
        raise ModelError("the sequence axis cannot be the batch axis")
    length, count = cache.shape[axis], update.shape[axis]
    assume_at_least(length, count, f"{update.type} does not fit in {cache.type}")
    places = p.cast(shapes.positions(update, axis), np.int64)
    if starts is not None:
        places = places + shapes.along(starts, 0, cache.rank)
    if choice("mode", mode, {"linear": False, "circular": True}):
        places = places % length
    return indexing.scatter_elements(cache, p.broadcast_to(places, update.shape), update, axis)


@exact_operator
def OneHot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    (count,), (off, on) = dims(p.cast(depth, np.int64)), shapes.unstack(values)
    return indexing.one_hot(p.cast(indices, np.int64), count, axis, on, off, negative=True)


@exact_operator
def ReverseSequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    return indexing.reverse_sequence(x, lengths, time_axis, batch_axis)


@exact_operator
def Compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    return indexing.compress(shapes.ravel(x) if axis is None else x, condition, axis or 0)


@operator
def NonZero(x: Value) -> Value:
    return p.cast(p.transpose(indexing.nonzero(x), (1, 0)), np.int64)


@operator
def TopK(x: Value, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Value]:
    (count,) = dims(k)
    values, indices = indexing.top_k(x, count, axis, bool(largest))
    return [values, p.cast(indices, np.int64)]


@operator
def Unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    values, *indices = indexing.unique(shapes.ravel(x) if axis is None else x, axis or 0, bool(sorted))
    return [values, *[p.cast(each, np.int64) for each in indices]]
