"""Reading and writing at indices, and sums over segments."""

from __future__ import annotations

import numpy as np

from strop.formats.tflite.operators.blockwise import compact
from strop.formats.tflite.operators.registry import builtin
from strop.ir import Node, Value
from strop.operators import primitives as p
from strop.operators.primitives.reduction import Kind
from strop.operators.tensors import indexing, shapes

SEGMENTS: dict[str, Kind] = {
    "UNSORTED_SEGMENT_SUM": "sum",
    "UNSORTED_SEGMENT_PROD": "prod",
    "UNSORTED_SEGMENT_MAX": "max",
    "UNSORTED_SEGMENT_MIN": "min",
}


@builtin("GATHER")
def gather(node: Node, x: Value, indices: Value) -> Value:
    if x.dtype.kind == "f" and (blocks := compact(x)) is not None:
        x = blocks
    return indexing.gather(x, indices, node.attrs["axis"], node.attrs["batch_dims"])


@builtin("GATHER_ND")
def gather_nd(node: Node, x: Value, indices: Value) -> Value:
    return indexing.gather_nd(x, indices)


@builtin("SCATTER_ND", types="float32 int8 uint8 int32 int64 bool")
def scatter_nd(node: Node, indices: Value, updates: Value, shape: Value) -> Value:
    zeros = p.full(p.static_dims(shape), 0, updates.dtype)
    return indexing.scatter_nd(zeros, indices, updates, "max" if updates.dtype == bool else "sum")


@builtin("SPARSE_TO_DENSE")
def sparse_to_dense(node: Node, indices: Value, shape: Value, values: Value, default: Value) -> Value:
    coordinates = indices if indices.rank == 2 else shapes.ravel(indices)[:, None]
    background = p.broadcast_to(p.reshape(default, ()), p.static_dims(shape))
    return indexing.scatter_nd(background, coordinates, p.broadcast_to(values, coordinates.shape[:1]))


@builtin("REVERSE_SEQUENCE")
def reverse_sequence(node: Node, x: Value, lengths: Value) -> Value:
    return indexing.reverse_sequence(x, lengths, node.attrs["seq_dim"], node.attrs["batch_dim"])


@builtin("SEGMENT_SUM", types="float32 int32")
def segment_sum(node: Node, x: Value, ids: Value) -> Value:
    p.check(ids >= p.pad(ids, [(1, 0)])[:-1], "segment ids must ascend from 0")
    return indexing.segment(x, ids, p.size_from(p.maximum(p.reduce(ids, "max"), -1) + 1), "sum")


@builtin(*SEGMENTS, types="float32 int32")
def unsorted_segment(node: Node, x: Value, ids: Value, count: Value) -> Value:
    return indexing.segment(x, ids, p.static_dims(count)[0], SEGMENTS[node.op.removeprefix("tflite.")])


@builtin("EMBEDDING_LOOKUP_SPARSE", types="float32")
def embedding_lookup_sparse(node: Node, ids: Value, places: Value, shape: Value, weights: Value, table: Value) -> Value:
    """Weighted rows of `table`, combined along the last axis of the sparse tensor that holds their ids."""
    bags, rows = p.static_dims(shape)[:-1], indexing.gather(table, ids)

    def total(terms: Value) -> Value:
        return indexing.scatter_nd(p.full((*bags, *terms.shape[1:]), 0, np.float32), places[:, :-1], terms, "sum")

    weights = shapes.along(weights, 0, rows.rank)
    result = total(rows * weights)
    if node.attrs["combiner"] == "SUM":
        return result
    norm = total(weights) if node.attrs["combiner"] == "MEAN" else p.sqrt(total(weights * weights))
    return p.where(total(p.full(weights.shape, 1, np.float32)) > 0, result / norm, 0)
