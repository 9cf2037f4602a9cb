"""Choosing, finding and ordering elements."""

from __future__ import annotations

import numpy as np

from strop.errors import ModelError
from strop.formats.tflite.operators.registry import builtin
from strop.formats.tflite.storage import dtype_of
from strop.ir import Node, Value
from strop.operators import primitives as p
from strop.operators.tensors import indexing, shapes

ORDERED = "float32 float16 int8 uint8 int16 int32 int64"


@builtin("SELECT")
def select(node: Node, condition: Value, a: Value, b: Value) -> Value:
    """Elements of `a` where the condition holds, else of `b`. A vector of conditions chooses rows."""
    return p.where(shapes.along(condition, 0, a.rank) if condition.rank == 1 and a.rank else condition, a, b)


@builtin("SELECT_V2")
def select_v2(node: Node, condition: Value, a: Value, b: Value) -> Value:
    return p.where(condition, a, b)


@builtin("WHERE", types=f"{ORDERED} uint32 bool")
def where(node: Node, x: Value) -> Value:
    return p.cast(indexing.nonzero(x), np.int64)


@builtin("TOPK_V2", types=ORDERED)
def top_k(node: Node, x: Value, count: Value) -> list[Value]:
    p.check(count >= 0, "k cannot be negative")
    values, indices = indexing.top_k(x, p.size_from(count))
    return [values, _as_index(indices, node.outputs[1].dtype)]


@builtin("UNIQUE", types=ORDERED)
def unique(node: Node, x: Value) -> list[Value]:
    found = indexing.unique(x, ascending=False)
    return [found.values, _as_index(found.inverse, dtype_of(node.attrs["idx_out_type"]))]


@builtin("BUCKETIZE", types="float32 float64 int32 int64")
def bucketize(node: Node, x: Value) -> Value:
    edges = np.array(node.attrs["boundaries"] or (), np.float64 if x.dtype == np.float64 else np.float32)
    if (np.diff(edges) < 0).any():
        raise ModelError("its boundaries do not ascend")
    passed = ~(p.cast(x, edges.dtype)[..., None] < edges)
    return p.reduce(p.cast(passed, np.int32), "sum", [-1], keepdims=False)


def _as_index(indices: Value, dtype: np.dtype) -> Value:
    if dtype.kind != "i":
        raise ModelError(f"indices cannot be {dtype.name}")
    return p.cast(indices, dtype)
