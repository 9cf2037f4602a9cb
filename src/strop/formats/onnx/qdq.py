"""Floats that are known to be integers times a scale.

A QDQ model says "dequantise, compute in float, quantise". Here each such float remembers its integers, so that the
next operator can use those instead. The graph stays as it was read, and floats that nothing uses are never computed.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import numpy as np

from strop.errors import ModelError
from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.numbers import quantized
from strop.operators.numbers.quantized import QuantizedValue, remember, terms_of
from strop.operators.overloads import matmul


def steps(stored: Value, scale: Value | None, zero: Value | None = None) -> QuantizedValue:
    """Integers with the file's parameters, of which either may be left out."""
    if stored.dtype.kind not in "iu":
        raise ModelError(f"expected quantised integers, not {stored.type}")
    scale = p.constant(1, np.float32) if scale is None else p.cast(_scalar_if_single(scale), np.float32)
    return QuantizedValue(stored, scale, p.constant(0, stored.dtype) if zero is None else _scalar_if_single(zero))


def _scalar_if_single(x: Value) -> Value:
    return p.reshape(x, ()) if x.size == 1 else x


def recall(x: Value | None) -> QuantizedValue | None:
    terms = terms_of(x)
    return terms[0] if len(terms) == 1 else None


def recall_bytes(x: Value | None) -> QuantizedValue | None:
    """The bytes behind `x`, if they have one scale and one zero point."""
    found = recall(x)
    return found if found and found.is_bytes and found.per_tensor else None


def quantize(x: Value, scale: Value, zero: Value) -> Value:
    """`x` as integers of the type of `zero`, from its own integers where it has them."""
    scale, zero = p.cast(_scalar_if_single(scale), np.float32), _scalar_if_single(zero)
    terms = terms_of(x)
    if len(terms) == 1 and terms[0].means(scale, zero, zero.dtype):
        return terms[0].stored
    joined = x.producer if x.op == "concat" and scale.rank == zero.rank == 0 else None
    if joined and any(map(recall_bytes, joined.inputs)):  # each part can then be requantised where it is made
        return p.concat([quantize(part, scale, zero) for part in joined.inputs], joined.attrs["axis"])
    if not terms or (len(terms) == 1 and terms[0].is_bytes):
        return quantized.round_into(x / scale, zero, zero.dtype)
    if len(terms) == 1:
        return quantized.requantize_float(terms[0].centered(), terms[0].scale / scale, zero, zero.dtype)
    parts = [p.cast(term.centered(), np.float32) * (term.scale / scale) for term in terms]
    return quantized.round_into(reduce(p.add, parts), zero, zero.dtype)


def quantize_dynamically(x: Value) -> QuantizedValue:
    """`x` quantised to uint8, with a scale and a zero point that just span it and zero."""
    low, high = p.minimum(p.reduce(x, "min", keepdims=False), 0), p.maximum(p.reduce(x, "max", keepdims=False), 0)
    scale = p.where(p.equal(low, high), 1, (high - low) / 255)
    zero = quantized.round_into(-low / scale, 0, np.uint8)
    return QuantizedValue(quantized.round_into(x / scale, zero, np.uint8), scale, zero)


def multiply(a: QuantizedValue, b: QuantizedValue) -> QuantizedValue:
    """`np.matmul`, in int32. `a` may have a scale for each row, and `b` one for each column."""
    return steps(matmul(a.centered(), b.centered(), narrow=False), a.scale * b.scale)


def add(a: Value, b: Value) -> Value:
    """`a + b`. If both have bytes behind them, quantising it will take two products and no division."""
    first, second = recall_bytes(a), recall_bytes(b)
    return remember(a + b, first, second) if first and second else a + b


def whole_bias(bias: Value | None, scale: Value) -> Value | None:
    """The int32 behind a bias, if it has the scale of the sums that it joins."""
    found = recall(bias)
    if not found or found.stored.dtype != np.int32 or found.scale.data is None or scale.data is None:
        return None
    fits = np.allclose(found.scale.data.ravel(), scale.data.ravel(), rtol=1e-6, atol=0)
    return found.centered() if fits else None


def through_float(
    function: Callable[..., Value], operands: list[QuantizedValue], scale: Value, zero: Value | None = None
) -> Value:
    """What a QLinear operator means: `function` between dequantising and quantising."""
    result = function(*[operand.real() for operand in operands])
    return quantize(result, scale, p.constant(0, operands[0].stored.dtype) if zero is None else zero)
