"""Products of matrices and vectors."""

from __future__ import annotations

from typing import Any

from strop.formats.aten.operators.define import define, operand, operator
from strop.formats.aten.operators.reductions import vector_norm
from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.overloads import matmul
from strop.operators.tensors import shapes

define(lambda a, b: matmul(a, b), "mm bmm mv dot vdot matmul")


@operator("linear")
def linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    product = matmul(x, p.transpose(weight, range(weight.rank)[::-1]))
    return product if bias is None else product + bias


def _blend(offset: Value, product: Value, beta: Any, alpha: Any) -> Value:
    """A factor of 0 drops the offset, even if it is NaN."""
    if isinstance(alpha, Value) or alpha != 1:
        product = product * operand(alpha, product.dtype)
    if isinstance(beta, Value) or beta not in (0, 1):
        return product + offset * operand(beta, product.dtype)
    return product + offset if beta else product


@operator("addmm addmv baddbmm")
def addmm(offset: Value, a: Value, b: Value, *, beta: Any = 1, alpha: Any = 1) -> Value:
    return _blend(offset, matmul(a, b), beta, alpha)


@operator("addbmm")
def addbmm(offset: Value, a: Value, b: Value, *, beta: Any = 1, alpha: Any = 1) -> Value:
    return _blend(offset, p.reduce(matmul(a, b), "sum", [0], keepdims=False), beta, alpha)


@operator("_cdist_forward")
def cdist(a: Value, b: Value, order: float, compute_mode: int | None = None) -> Value:
    return vector_norm(a[..., None, :] - b[..., None, :, :], order, -1, dtype=a.dtype)


@operator("_trilinear")
def trilinear(a: Value, b: Value, c: Value, *axes: Any) -> Value:
    """`axes` has those to add to each operand, and then those to sum over."""
    a, b, c = (shapes.expand_dims(x, added) for x, added in zip((a, b, c), axes))
    return p.reduce(a * b * c, "sum", axes[3], keepdims=False)
