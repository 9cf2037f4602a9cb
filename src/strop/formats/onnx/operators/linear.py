"""Matrix products and determinants."""

from __future__ import annotations

import numpy as np

from strop.errors import ModelError
from strop.formats.onnx.operators.define import operator
from strop.ir import Value
from strop.ir.dims import product
from strop.operators import primitives as p
from strop.operators.tape import assume_equal
from strop.operators.tensors import indexing, reductions, shapes


@operator
def MatMul(a: Value, b: Value) -> Value:
    return a @ b


@operator
def Gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if b.rank != 2:
        raise ModelError(f"B must be a matrix, not {b.type}")
    result = _scaled(_transposed(a, transA and a.rank > 1) @ _transposed(b, transB), alpha)
    if c is not None and beta:
        p.broadcast_to(c, result.shape)  # C may not enlarge the result
        addend = _scaled(c, beta)
        dtype = np.promote_types(result.dtype, addend.dtype)
        result = p.cast(result, dtype) + p.cast(addend, dtype)
    return p.cast(result, a.dtype)


def _transposed(x: Value, wanted: int) -> Value:
    return shapes.moveaxis(x, -1, -2) if wanted else x


def _scaled(x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    return (x if x.dtype.kind == "f" else p.cast(x, np.float64)) * factor


@operator
def GroupedMatMul(x: Value, weights: Value, groups: Value, bias: Value | None = None, *, transB: int = 0) -> Value:
    weights = _transposed(weights, transB)
    (rows, _), (count, _, width), (_, choices) = x.shape, weights.shape, groups.shape
    assume_equal(groups.shape[0], rows, f"{x.type} and {groups.type} differ in their rows")
    if groups.size == 0:
        return p.full((rows, choices, width), 0, x.dtype)
    groups = indexing.checked(groups, count)
    (result,) = p.repeat(rows, lambda i: [p.take(x, i) @ p.take(weights, p.take(groups, i))], [])
    return result if bias is None else result + p.take(p.reshape(bias, (count, width)), groups)


def with_pivot(matrices: Value, i: Value) -> tuple[Value, Value]:
    """Each matrix with row `i` swapped for the one, from there down, that is largest in column `i`; and that row."""
    rows = p.iota(matrices.shape[1])
    best = reductions.argmax(p.where(rows >= i, abs(p.take(matrices, i, 2)), -1), 1, keepdims=True)
    order = p.where(p.equal(rows, i), best, p.where(p.equal(rows, best), i, rows))
    return indexing.gather(matrices, order, 1, batch_dims=1), best


@operator
def Det(x: Value) -> Value:
    """The determinant, by Gaussian elimination with partial pivoting."""
    size = assume_equal(x.shape[-1], x.shape[-2], f"{x.type} is not square")
    batch, rows = product(x.shape[:-2]), p.iota(size)

    def eliminate(step: Value, matrices: Value, result: Value) -> list[Value]:
        i = p.cast(step, np.int32)
        matrices, best = with_pivot(matrices, i)
        row = p.take(matrices, i, 1)
        pivot = p.take(row, i, 1)[:, None]
        factors = p.where((rows > i) & p.not_equal(pivot, 0), p.take(matrices, i, 2) / pivot, 0)
        return [matrices - factors[:, :, None] * row[:, None], result * p.where(p.equal(best, i), pivot, -pivot)]

    start = [p.reshape(x, (batch, size, size)), p.full((batch, 1), 1, x.dtype)]
    return p.reshape((p.repeat(size, eliminate, start) if size != 0 else start)[1], x.shape[:-2])
