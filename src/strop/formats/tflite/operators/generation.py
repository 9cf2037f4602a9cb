"""Tensors made from shapes and from a few numbers."""

from __future__ import annotations

import numpy as np

from strop.formats.tflite.operators.registry import builtin
from strop.formats.tflite.storage import dtype_of
from strop.ir import Node, Value
from strop.ir.dims import dim_min
from strop.operators import primitives as p
from strop.operators.tape import assume_equal
from strop.operators.tensors import indexing, shapes


@builtin("SHAPE")
def shape(node: Node, x: Value) -> Value:
    return p.constant(x.shape, np.int64 if dtype_of(node.attrs["out_type"]) == np.int64 else np.int32)


@builtin("RANK")
def rank(node: Node, x: Value) -> Value:
    return p.constant(x.rank, np.int32)


@builtin("BROADCAST_ARGS", types="int32 int64")
def broadcast_args(node: Node, a: Value, b: Value) -> Value:
    return p.constant(p.broadcast_shapes(tuple(p.static_dims(a)), tuple(p.static_dims(b))), a.dtype)


@builtin("FILL")
def fill(node: Node, shape: Value, value: Value) -> Value:
    return p.broadcast_to(p.reshape(value, ()), p.static_dims(shape))


@builtin("ZEROS_LIKE")
def zeros_like(node: Node, x: Value) -> Value:
    return p.full(x.shape, 0, x.dtype)


@builtin("RANGE", types="float32 int32 int64")
def range_(node: Node, start: Value, stop: Value, step: Value) -> Value:
    return shapes.arange(start, stop, step)


@builtin("ONE_HOT")
def one_hot(node: Node, indices: Value, depth: Value, on: Value, off: Value) -> Value:
    return indexing.one_hot(indices, p.static_dims(depth)[0], node.attrs["axis"], on, off)


@builtin("MATRIX_DIAG")
def matrix_diag(node: Node, diagonal: Value) -> Value:
    size = diagonal.shape[-1]
    return p.where(p.equal(indexing.diagonal_offsets(size, size), 0), diagonal[..., None], 0)


@builtin("MATRIX_SET_DIAG")
def matrix_set_diag(node: Node, x: Value, diagonal: Value) -> Value:
    *batch, rows, columns = x.shape
    assume_equal(diagonal.shape[-1], dim_min(rows, columns), f"{diagonal.type} is not a diagonal of {x.type}")
    each_row = p.take(p.reshape(diagonal, (*batch, diagonal.shape[-1])), p.iota(rows)[:, None], -1)
    return p.where(p.equal(indexing.diagonal_offsets(rows, columns), 0), each_row, x)
