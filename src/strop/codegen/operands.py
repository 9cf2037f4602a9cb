"""The operands of an integer contraction, in the types that a target multiplies.

The graph holds `(x - x0) * (w - w0)` in 16 bits. For a byte product, the bytes under it are found again, and the
zero points become corrections in the tail: `x * w - x0 * sum(w) - w0 * sum(x - x0)`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.ir import TensorType, Value
from strop.operators import primitives as p
from strop.operators.registry import apply, record
from strop.passes.rewrite import made_by
from strop.simd.target import Product, Target

I16, I32, F32 = map(np.dtype, (np.int16, np.int32, np.float32))
WHOLE_FLOATS = 2**24  # float32 holds every integer below this


@dataclass
class Operands:
    product: Product
    source: Value
    weights: Value
    fill: Any = 0  # what stands for zero in `source`
    bias: Value | None = None  # to add to each sum
    weight_zero: Value | None = None  # one for each channel, or for all
    bound: float | None = None  # on the size of a sum of whole floats

    def corrected(self, total: Value, source_sums: Callable[[], Value] | None) -> Value:
        total = total if self.bias is None else total + self.bias
        return total if self.weight_zero is None or source_sums is None else total - source_sums() * self.weight_zero


def matrix_operands(
    target: Target, total: np.dtype, x: Value, weights: Value, depth_axes: Sequence[int], offsets: bool = True
) -> Operands:
    """For the fastest product that can take them. `offsets` allows weights to keep a zero point."""
    for product in target.products if total == I32 and x.dtype.kind in "iu" else ():
        if product.a == I16 and np.can_cast(x.dtype, I16):
            return Operands(product, p.cast(x, I16), p.cast(weights, I16))
        if product.a.itemsize == 1 and (found := _as_bytes(product, x, weights, depth_axes, offsets)):
            return found
    return Operands(Product(x.dtype, x.dtype, total), x, weights)


def depthwise_operands(target: Target, total: np.dtype, x: Value, weights: Value) -> Operands:
    """Without a byte dot product, bytes are multiplied as floats: that is exact here, and the fastest multiply."""
    first = target.products[0]
    if total == I32 and (first.group == 4 or not target.vector_bytes) and first.a.itemsize == 1:
        found = _as_bytes(first, x, weights, (1, 2, 3), offsets=False)
        if found:
            return found
    if total == I32 and target.vector_bytes and weights.data is not None and bytes_under(x):
        bound = 255 * np.abs(weights.data.astype(float)).sum((1, 2, 3)).max() + 1
        if bound < WHOLE_FLOATS:
            source = record("as_float", [x], [TensorType(F32, x.shape)], {})[0]
            return Operands(Product(F32, F32, F32), source, p.cast(weights, F32), bound=float(bound))
    return Operands(Product(x.dtype, x.dtype, total), x, weights)


def _as_bytes(product: Product, x: Value, weights: Value, depth_axes: Sequence[int], offsets: bool) -> Operands | None:
    sources, filters = bytes_under(x), _constant_bytes(weights, depth_axes) or bytes_under(weights)
    if not sources or not filters:
        return None
    (source, zero), (weights, weight_zero) = _retyped(*sources, product.a), _retyped(*filters, product.b)
    channel_axis = 0 if len(depth_axes) > 1 else -1
    if zero.size != 1 or weight_zero.size not in (1, weights.shape[channel_axis]):
        return None
    if weight_zero.size != 1 and p.broadcast_shapes(weight_zero.shape, (1,) * weights.rank)[channel_axis] == 1:
        return None
    zero, weight_zero = p.reshape(zero, ()), p.reshape(weight_zero, (-1,))
    if not (offsets or _is_zero(weight_zero)):
        return None
    sums = p.reduce(p.cast(weights, I32), "sum", depth_axes, keepdims=channel_axis == -1)
    bias = None if _is_zero(zero) else sums * -zero
    return Operands(
        product, source, weights, p.cast(zero, product.a), bias, None if _is_zero(weight_zero) else weight_zero
    )


def bytes_under(x: Value) -> tuple[Value, Value] | None:
    """(bytes, int32 zero point) whose difference is `x`. The zero point lies in the range of the bytes' type."""
    if x.dtype.itemsize == 1:
        return x, p.constant(0, I32)
    if (node := made_by(x, "cast")) and node.inputs[0].dtype.kind in "iu" and x.dtype.kind == "i":
        return bytes_under(node.inputs[0])
    if (node := made_by(x, "sub")) and (under := bytes_under(node.inputs[0])) and _is_zero(under[1]):
        zero, span = node.inputs[1], np.iinfo(under[0].dtype)
        if zero.data is None:
            fits = (cast := made_by(_unshaped(zero), "cast")) and cast.inputs[0].dtype == under[0].dtype
        else:
            fits = span.min <= zero.data.min() and zero.data.max() <= span.max
        return (under[0], p.cast(zero, I32)) if fits and under[0].shape == x.shape else None
    node = made_by(x, "reshape", "transpose", "slice", "broadcast_to", "pad")
    if not node or not (under := bytes_under(node.inputs[0])) or under[1].size != 1:
        return None
    if node.op == "pad":
        fill = p.cast(under[1], under[0].dtype)
        return (p.pad(under[0], node.attrs["pads"], fill), under[1]) if _is_zero(node.inputs[1]) else None
    return apply(node.op, under[0], **node.attrs), under[1]


def _unshaped(x: Value) -> Value:
    return _unshaped(node.inputs[0]) if (node := made_by(x, "reshape")) else x


def _constant_bytes(weights: Value, depth_axes: Sequence[int]) -> tuple[Value, Value] | None:
    """Constant weights as int8, with the least zero point that makes each channel fit."""
    if weights.data is None:
        return None
    low, high = (pick(weights.data, tuple(depth_axes), keepdims=True).astype(I32) for pick in (np.min, np.max))
    zero = np.maximum(-128 - low, 0) - np.maximum(high - 127, 0)
    if (high - low).max() > 255:
        return None
    return p.constant((weights.data + zero).astype(np.int8)), p.constant(zero if zero.any() else 0, I32)


def _retyped(data: Value, zero: Value, dtype: np.dtype) -> tuple[Value, Value]:
    """Signed bytes as unsigned or the reverse, with the zero point moved to match."""
    if data.dtype == dtype:
        return data, zero
    shift = 128 if dtype.kind == "u" else -128
    return p.cast(p.cast(data, I16) + shift, dtype), zero + shift


def _is_zero(x: Value) -> bool:
    return x.data is not None and not x.data.any()
