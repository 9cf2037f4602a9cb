"""Quantised arithmetic as ordinary integer and float arithmetic, shared by every format.

A quantised layer is `contraction(centered(x), centered(w)) + bias`, then one of the requantisations here.
Each records a late primitive, which writers and the choice of kernels read through `bytes_under` and its attributes.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from strop.errors import ModelError
from strop.ir import Quantization, Value
from strop.operators import primitives as p
from strop.operators.primitives import quantization as late
from strop.operators.registry import apply, is_zero
from strop.operators.tape import SideTable

MOVES = ("annotate", "reshape", "transpose", "slice", "broadcast_to", "pad")


@dataclass(frozen=True)
class QuantizedValue:
    """`(stored - zero) * scale`. `scale` is float32; it and `zero` broadcast against `stored`."""

    stored: Value
    scale: Value
    zero: Value

    @property
    def is_bytes(self) -> bool:
        return self.stored.dtype.itemsize == 1

    @property
    def per_tensor(self) -> bool:
        return self.scale.rank == self.zero.rank == 0

    @property
    def keeps_order(self) -> bool:
        """Whether a larger integer is known to mean a larger number."""
        return self.scale.data is not None and bool((self.scale.data > 0).all())

    def scales_only(self, axis: int) -> bool:
        """Whether the scale is the same everywhere but along `axis`."""
        axis = p.axis_of(axis, self.stored.rank) - self.stored.rank
        return all(dim == 1 for i, dim in enumerate(self.scale.shape, -self.scale.rank) if i != axis)

    def means(self, scale: Value, zero: Value, dtype: DTypeLike) -> bool:
        """Whether the integers are already those that this quantisation gives."""
        return self.stored.dtype == dtype and _same(self.scale, scale) and _same(self.zero, zero)

    def centered(self) -> Value:
        return centered(self.stored, self.zero)

    def real(self) -> Value:
        return remember(dequantize(self.stored, self.scale, self.zero), self)

    def holding(self, stored: Value) -> QuantizedValue:
        return replace(self, stored=stored)

    def transposed(self, wanted: object = True) -> QuantizedValue:
        """A matrix transposed, if `wanted`."""
        if not wanted:
            return self
        parts = (self.stored, self.scale, self.zero)
        return QuantizedValue(*[p.transpose(x[None] if x.rank == 1 else x, (1, 0)) if x.rank else x for x in parts])


TERMS = SideTable(dict[Value | None, tuple[QuantizedValue, ...]])


def remember(x: Value, *terms: QuantizedValue) -> Value:
    """Note that `x` is the sum of `terms`."""
    TERMS.get()[x] = terms
    return x


def terms_of(x: Value | None) -> tuple[QuantizedValue, ...]:
    """What `x` is known to be the sum of, if anything."""
    return TERMS.get().get(x, ())


def parameters(x: Value, quantization: Quantization | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Scale and zero point, shaped to broadcast against `x`."""
    quantization = quantization or x.quantization
    if quantization is None:
        raise ModelError(f"tensor {x.name!r} of {x.type} has no quantisation parameters")
    pair = (quantization.scale, quantization.zero_point)
    if quantization.per_tensor:
        return pair[0].reshape(()), pair[1].reshape(())
    axis = p.axis_of(quantization.axis, x.rank)
    if quantization.block_size:
        blocks = np.arange(int(x.shape[axis])) // quantization.block_size
        return np.take(pair[0], blocks, axis), np.take(pair[1], blocks, axis)
    if pair[0].size != x.shape[axis]:
        raise ModelError(f"tensor {x.name!r} of {x.type} has {pair[0].size} scales for axis {axis}")
    shape = (-1,) + (1,) * (x.rank - 1 - axis)
    return pair[0].reshape(shape), pair[1].reshape(shape)


def centered(x: Value, zero_point: Any = None, dtype: DTypeLike | None = None) -> Value:
    """`x - zero_point` in a type that holds it: int16 for bytes, else int32. By default, its own zero point."""
    dtype = dtype or (np.int16 if x.dtype.itemsize == 1 else np.int32)
    zero = _value(parameters(x)[1] if zero_point is None else zero_point)
    return p.cast(x, dtype) if is_zero(zero) else late.center(x, zero, dtype=np.dtype(dtype))


def bytes_under(x: Value) -> tuple[Value, Value] | None:
    """(bytes, int32 zero point) whose difference is `x`. The zero point lies in the range of the bytes' type.

    Whatever has moved the elements since they were centered moves the bytes instead.
    """
    node = x.producer
    if x.dtype in (np.int8, np.uint8):
        return x, p.constant(0, np.int32)
    if node is None or x.dtype.kind != "i":
        return None
    if node.op == "cast":
        return bytes_under(node.inputs[0])
    if node.op in ("center", "sub"):  # a graph may also widen its bytes and subtract by itself
        stored, zero = _widened_bytes(node.inputs[0]), node.inputs[1]
        if stored is None or stored.shape != x.shape or not _lies_in(zero, stored.dtype):
            return None
        return stored, p.cast(zero, np.int32)
    if node.op not in MOVES or not (under := bytes_under(node.inputs[0])) or under[1].size != 1:
        return None
    stored, zero = under
    if node.op == "pad":
        fill = p.cast(zero, stored.dtype)
        return (p.pad(stored, node.attrs["pads"], fill), zero) if is_zero(node.inputs[1]) else None
    return stored if node.op == "annotate" else apply(node.op, stored, **node.attrs), zero


def _widened_bytes(x: Value) -> Value | None:
    """The bytes that `x` equals. It looks through no subtraction, of which a chain may be very long."""
    source = x
    while source.dtype.itemsize > 1 and source.producer and source.op in ("cast", *MOVES):
        source = source.producer.inputs[0]
    under = bytes_under(x) if source.dtype.itemsize == 1 else None
    return None if under is None else under[0]


def _lies_in(zero: Value, dtype: np.dtype) -> bool:
    if zero.data is not None:
        return bool((zero.data == zero.data.astype(dtype)).all())
    return (own := _widened_bytes(zero)) is not None and own.dtype == dtype


def constant_bytes(data: np.ndarray, dtype: DTypeLike, axes: Any = None) -> tuple[np.ndarray, np.ndarray] | None:
    """Whole numbers as bytes, and the least zero point that makes them fit; one for all that differ only in `axes`."""
    span = np.iinfo(np.dtype(dtype).name)
    low, high = (pick(data, axes, keepdims=axes is not None).astype(np.int64) for pick in (np.min, np.max))
    zero = np.maximum(span.min - low, 0) - np.maximum(high - span.max, 0)
    if (high - low).max() > 255 or abs(zero).max() > 2**15:
        return None
    stored = data.astype(dtype)  # both may wrap, and then their sum wraps back
    if zero.any():
        stored += zero.astype(dtype)
    return stored, zero


def dequantize(x: Value, scale: Any = None, zero_point: Any = None) -> Value:
    """float32 `(x - zero_point) * scale`; by default with the value's own parameters."""
    if scale is None:
        scale, zero_point = parameters(x)
    steps = centered(x, 0 if zero_point is None else zero_point, np.int64 if x.dtype.itemsize > 4 else np.int32)
    return p.cast(steps, np.float32) * _as(scale, np.float32)


def round_into(
    steps: Value, zero_point: Any, dtype: DTypeLike, low: int | None = None, high: int | None = None
) -> Value:
    """Float `steps` rounded to nearest-even, plus the zero point, held in [low, high] or the type's range."""
    return late.round_into(steps, _value(zero_point), **_range(dtype, low, high))


def saturate(x: Value, dtype: DTypeLike, low: int | None = None, high: int | None = None, zero_point: Any = 0) -> Value:
    """An integer plus the zero point, held in [low, high], by default the range of `dtype`, and narrowed to it."""
    return late.saturate(x, _value(zero_point), **_range(dtype, low, high))


def quantize(x: Value, quantization: Quantization, dtype: DTypeLike) -> Value:
    """`x / scale` to the nearest integer (ties to even), plus the zero point, saturated."""
    scale, zero_point = parameters(x, quantization)
    return p.annotate(round_into(p.cast(x, np.float32) / scale, zero_point, dtype), quantization)


def requantize_float(
    total: Value, scale: Any, zero_point: Any, dtype: DTypeLike, low: int | None = None, high: int | None = None
) -> Value:
    """The "fast" rounding: an integer total times a float32 scale, to nearest-even."""
    scale = _as(scale, np.float32)
    return late.requantize(total, scale, _value(zero_point), **_range(dtype, low, high), ties="even")


def requantize_double(
    total: Value, scale: Any, zero_point: Any, dtype: DTypeLike, low: int | None = None, high: int | None = None
) -> Value:
    """An integer total times a float64 scale, with ties going away from zero."""
    scale = _as(scale, np.float64)
    return late.requantize(total, scale, _value(zero_point), **_range(dtype, low, high), ties="away")


def _value(operand: Any) -> Value:
    return operand if isinstance(operand, Value) else p.constant(operand)


def _as(operand: Any, dtype: DTypeLike) -> Value:
    return p.cast(_value(operand), dtype)


def _range(dtype: DTypeLike, low: int | None, high: int | None) -> dict[str, Any]:
    span = np.iinfo(np.dtype(dtype).name)
    low, high = span.min if low is None else low, span.max if high is None else high
    return {"dtype": np.dtype(dtype), "low": int(low), "high": int(high)}


def _same(a: Value, b: Value) -> bool:
    return a is b or (a.data is not None and b.data is not None and np.array_equal(a.data, b.data))
