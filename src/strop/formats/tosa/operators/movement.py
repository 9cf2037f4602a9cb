"""Operators that move elements."""

from __future__ import annotations

import numpy as np

from strop.formats.tosa.operators.common import operator, pairs
from strop.ir import Node, Value
from strop.operators import primitives as p
from strop.operators.tensors import indexing, shapes


@operator("identity", computes=False)
def identity(node: Node, x: Value) -> Value:
    return x


@operator("dim", computes=False)
def dim(node: Node, x: Value) -> Value:
    return p.constant([x.shape[node.attrs["axis"]]], np.int64)


@operator("concat", "concat_shape", computes=False)
def concat(node: Node, *parts: Value) -> Value:
    return p.concat(parts, node.attrs.get("axis", 0))


@operator("pad", computes=False)
def pad(node: Node, x: Value, padding: Value, fill: Value) -> Value:
    return p.pad(x, pairs(p.static_dims(padding)), fill)


@operator("reshape", computes=False)
def reshape(node: Node, x: Value, shape: Value) -> Value:
    return p.reshape(x, p.static_dims(shape))


@operator("reverse", computes=False)
def reverse(node: Node, x: Value) -> Value:
    return shapes.reverse(x, node.attrs["axis"])


@operator("slice", "slice_shape", computes=False)
def take_slice(node: Node, x: Value, start: Value, size: Value) -> Value:
    starts, sizes = p.static_dims(start), p.static_dims(size)
    spans = zip(x.shape, starts, sizes, strict=True)
    return p.take_slice(x, starts, [dim - first if count == -1 else count for dim, first, count in spans])


@operator("tile", computes=False)
def tile(node: Node, x: Value, multiples: Value) -> Value:
    return shapes.tile(x, p.static_dims(multiples))


@operator("transpose", computes=False)
def transpose(node: Node, x: Value) -> Value:
    return p.transpose(x, node.attrs["perms"])


@operator("gather", computes=False)
def gather(node: Node, values: Value, indices: Value) -> Value:
    return indexing.gather(values, indices, axis=1, batch_dims=1)


@operator("scatter", computes=False)
def scatter(node: Node, values: Value, indices: Value, updates: Value) -> Value:
    batch, count, _ = values.shape
    rows = indexing.checked(indices, count) + p.iota(batch)[:, None] * count
    return p.reshape(p.put(shapes.flatten(values, 2), shapes.ravel(rows), shapes.flatten(updates, 2)), values.shape)
