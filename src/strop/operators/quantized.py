"""Quantised arithmetic as ordinary integer and float arithmetic, shared by every format.

A quantised layer is `contraction(centered(x), centered(w)) + bias`, then one of the requantisations here.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from strop.errors import ModelError
from strop.ir import Quantization, Value
from strop.operators import primitives as p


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
    zero = _as(parameters(x)[1] if zero_point is None else zero_point, dtype)
    if zero.data is not None and not zero.data.any():
        return p.cast(x, dtype)
    return p.cast(x, dtype) - zero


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
    low, high = _span(dtype, low, high)
    wide = np.int32 if np.dtype(dtype).itemsize < 4 else np.int64
    zero = _as(zero_point, wide)
    if zero.data is None and np.dtype(dtype).itemsize == 1 and zero_point.dtype == dtype:
        # Constant bounds tell kernels that the conversion cannot overflow.
        return saturate(p.cast(p.round_even(p.clamp(steps, -256.0, 256.0)), wide) + zero, dtype, low, high)
    held = p.clamp(steps, p.cast(low - zero, steps.dtype), p.cast(high - zero, steps.dtype))
    result = p.cast(p.round_even(held), wide) + zero
    return p.cast(result if wide == np.int32 else p.clamp(result, low, high), dtype)


def saturate(x: Value, dtype: DTypeLike, low: int | None = None, high: int | None = None) -> Value:
    """An integer held in [low, high], by default the range of `dtype`, and narrowed to it."""
    low, high = _span(dtype, low, high)
    own = np.iinfo(x.dtype)
    return p.cast(p.clamp(x, low if low > own.min else None, high if high < own.max else None), dtype)


def quantize(x: Value, quantization: Quantization, dtype: DTypeLike) -> Value:
    """`x / scale` to the nearest integer (ties to even), plus the zero point, saturated."""
    scale, zero_point = parameters(x, quantization)
    return p.annotate(round_into(p.cast(x, np.float32) / scale, zero_point, dtype), quantization)


def requantize_float(
    total: Value, scale: Any, zero_point: Any, dtype: DTypeLike, low: int | None = None, high: int | None = None
) -> Value:
    """The "fast" rounding: an integer total times a float32 scale, to nearest-even."""
    return round_into(p.cast(total, np.float32) * _as(scale, np.float32), zero_point, dtype, low, high)


def _as(operand: Any, dtype: DTypeLike) -> Value:
    return p.cast(operand if isinstance(operand, Value) else p.constant(operand), dtype)


def _span(dtype: DTypeLike, low: int | None, high: int | None) -> tuple[int, int]:
    span = np.iinfo(np.dtype(dtype).name)
    return int(span.min if low is None else low), int(span.max if high is None else high)
