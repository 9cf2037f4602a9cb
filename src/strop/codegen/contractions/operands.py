"""The operands of an integer contraction, in the types that a target multiplies.

The graph holds `(x - x0) * (w - w0)` in 16 bits. For a byte product, the bytes under it are multiplied, and the
zero points become corrections in the tail: `x * w - x0 * sum(w) - w0 * sum(x - x0)`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.numbers.quantized import bytes_under, constant_bytes
from strop.operators.registry import apply, is_zero
from strop.simd.products import Product
from strop.simd.target import Target
from strop.simd.tile_products import TileProduct

I16, I32, F32 = map(np.dtype, (np.int16, np.int32, np.float32))
WHOLE_FLOATS = 2**24  # float32 holds every integer below this


@dataclass
class Operands:
    product: Product
    source: Value
    weights: Value
    fill: Any = 0  # what stands for zero in `source`
    bias: Value | None = None  # to add to each sum: [..., channels]
    weight_zero: Value | None = None  # [..., channels], or one for all
    bound: float | None = None  # on the size of a sum of whole floats

    def corrected(
        self, total: Value, spread: Callable[[Value], Value], source_sums: Callable[[], Value] | None = None
    ) -> Value:
        """`spread` shapes a value for each channel to broadcast against the total."""
        total = total if self.bias is None else total + spread(self.bias)
        if self.weight_zero is None or source_sums is None:
            return total
        return total - source_sums() * (spread(self.weight_zero) if self.weight_zero.rank else self.weight_zero)


def products_for(target: Target, operands: np.dtype, total: np.dtype, tiles: bool = False) -> list[Product]:
    """The plain products that may take such operands, fastest first. The last is sure to.

    `tiles` adds those that only a kernel of whole tiles can use.
    """
    small = operands.kind in "iu" and np.can_cast(operands, I16)
    listed = [each for each in target.products_into(total) if small]
    listed = [each for each in listed if each.is_plain or (tiles and isinstance(each, TileProduct))]
    listed.sort(key=lambda each: each.cycles / each.depth)
    return list(dict.fromkeys([*listed, target.plain_product(operands, total)]))


def matrix_operands(product: Product, x: Value, weights: Value, offsets: bool) -> Operands | None:
    """The operands in the product's types. `weights` is [..., channels, taps, depth]. `offsets` allows them to keep a
    zero point for the tail to undo."""
    if product.a == product.b and np.can_cast(x.dtype, product.a):
        return Operands(product, p.cast(x, product.a), p.cast(weights, product.b))
    return _as_bytes(product, x, weights, offsets)


def limited_operands(product: Product, x: Value, weights: Value) -> Operands | None:
    """The operands for a product with a limit, whose kernel cuts weights of any size into bytes."""
    fits = x.dtype in (np.int8, np.uint8, I16) and np.abs(p.static(weights)).max() <= 255
    return _with_source(product, x, p.cast(weights, I16)) if fits else None


def depthwise_operands(product: Product, x: Value, weights: Value) -> Operands | None:
    """The operands in the product's types. `weights` is [channels, height, width, 1]; in the result, the last axis has
    the parts that add up to each."""
    if product.a == product.b and np.can_cast(x.dtype, product.a) and product.a.kind == x.dtype.kind:
        return Operands(product, p.cast(x, product.a), p.cast(weights, product.b))
    if product.a.itemsize == 1:
        if found := _as_bytes(product, x, weights[..., 0], offsets=False):
            return replace(found, weights=found.weights[..., None])
        return _in_two_parts(product, x, weights[..., 0]) if product.depth > 1 else None
    if product.a != F32 or weights.data is None or not bytes_under(x):
        return None
    bound = 255 * np.abs(weights.data.astype(float)).sum((1, 2, 3)).max() + 1
    return (
        Operands(product, apply("as_float", x), p.cast(weights, F32), bound=float(bound))
        if bound < WHOLE_FLOATS
        else None
    )


def _as_bytes(product: Product, x: Value, weights: Value, offsets: bool) -> Operands | None:
    filters = _constant_bytes(weights) or bytes_under(weights)
    if not filters or (weights.data is None and filters[1].size != 1):
        return None
    weights, zero = _retyped(*filters, product.b)
    found = _with_source(product, x, weights)
    if found and not is_zero(zero):
        found.weight_zero = p.reshape(zero, () if zero.size == 1 else zero.shape[:-2])
    return found if offsets or is_zero(zero) else None


def _in_two_parts(product: Product, x: Value, weights: Value) -> Operands | None:
    """Constant weights as two bytes that add up to each, along a new last axis."""
    if weights.data is None or np.abs(weights.data.astype(I32)).max() > 254:
        return None
    first, found = weights.data.clip(-128, 127), _with_source(product, x, weights)
    return found and replace(found, weights=p.constant(np.stack([first, weights.data - first], -1).astype(product.b)))


def _with_source(product: Product, x: Value, weights: Value) -> Operands | None:
    under = bytes_under(x)
    if not under or under[1].size != 1:
        return None
    source, zero = _retyped(under[0], p.reshape(under[1], ()), product.a)
    bias = None if is_zero(zero) else _channel_sums(weights) * -zero
    return Operands(product, source, weights, p.cast(zero, product.a), bias)


def _channel_sums(weights: Value) -> Value:
    if weights.data is None:
        return p.reduce(p.cast(weights, I32), "sum", (-2, -1), keepdims=False)
    return p.constant(weights.data.sum((-2, -1), I32))  # with no copy in 32 bits


def _constant_bytes(weights: Value) -> tuple[Value, Value] | None:
    """Constant weights as int8, with a zero point for each channel."""
    found = None if weights.data is None else constant_bytes(weights.data, np.int8, (-2, -1))
    return found and (p.constant(found[0]), p.constant(found[1] if found[1].any() else 0, I32))


def _retyped(data: Value, zero: Value, dtype: np.dtype) -> tuple[Value, Value]:
    """Signed bytes as unsigned or the reverse, with the zero point moved to match."""
    if data.dtype == dtype:
        return data, zero
    shift = 128 if dtype.kind == "u" else -128
    return p.cast(p.cast(data, I16) + shift, dtype), zero + shift
