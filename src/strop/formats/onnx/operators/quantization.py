"""The standard quantised operators."""

from __future__ import annotations

from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.onnx import qdq
from strop.formats.onnx.operators.convolution import Conv
from strop.formats.onnx.operators.define import quantized_operator
from strop.formats.onnx.tensors import dtype_of
from strop.ir import Value
from strop.ir.dims import ceil_div
from strop.operators import primitives as p
from strop.operators.numbers import block_quantized
from strop.operators.numbers.halves import stored_as
from strop.operators.numbers.narrow_types import convert, is_narrow_integer, span, widen
from strop.operators.numbers.quantized import QuantizedValue, round_into
from strop.operators.tape import assume_shape
from strop.operators.tensors import shapes


@quantized_operator
def QuantizeLinear(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Value:
    asked = dtype_of(output_dtype) if output_dtype else np.dtype(np.uint8)
    dtype = asked if zero is None else zero.dtype
    usual = scale.dtype if scale.dtype.itemsize > 1 else np.dtype(np.float32)
    work = dtype_of(precision) if precision else usual
    scale = spread(convert(scale, work), x, axis, block_size)
    zero = widen(convert(p.constant(0), dtype)) if zero is None else spread(zero, x, axis, block_size)
    if dtype.kind in "iu" and x.dtype == work == np.float32:
        return qdq.quantize(x, scale, zero)
    ratio = convert(convert(convert(x, work), np.float32) / p.cast(scale, np.float32), work)
    ratio = convert(ratio, np.float32)
    if dtype.kind in "iu" or is_narrow_integer(dtype):
        return convert(round_into(ratio, zero, zero.dtype, *span(dtype)), dtype)
    return convert(p.where(p.equal(zero, 0), ratio, ratio + zero), dtype, bool(saturate))  # adding would lose a -0


@quantized_operator
def DequantizeLinear(
    x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Value:
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    if (weights := compact_blocks(x, scale, zero, axis, block_size)) is not None:
        return stored_as(weights, dtype)
    scale = p.cast(spread(scale, x, axis, block_size), np.float32)
    stored, zero = widen(x), None if zero is None else spread(zero, x, axis, block_size)
    if stored.dtype.kind == "f":
        return stored_as((stored if zero is None else stored - zero) * scale, dtype)
    return stored_as(qdq.steps(stored, scale, zero).real(), dtype)


def compact_blocks(x: Value, scale: Value, zero: Value | None, axis: int, block_size: int) -> Value | None:
    """The real values of a constant matrix of integers in blocks, in the form that keeps them compact."""
    zero = p.constant(0, np.uint8) if zero is None else zero
    is_integer = x.dtype.kind in "iu" or is_narrow_integer(x.dtype)
    if block_size < 1 or x.rank != 2 or x.size == 0 or not is_integer or any(v.data is None for v in (x, scale, zero)):
        return None
    order = (0, 1) if p.axis_of(axis, 2) else (1, 0)
    numbers, scales, zeros = (p.static(widen(each)) for each in (x, scale, zero))
    numbers, scales, zeros = (each.transpose(order) if each.ndim == 2 else each for each in (numbers, scales, zeros))
    if scales.shape != (len(numbers), -(-numbers.shape[1] // block_size)) or zeros.shape not in ((), scales.shape):
        return None
    weights = block_quantized.from_integers(numbers, scales, zeros, block_size)
    return None if weights is None else p.transpose(weights, order)


def spread(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or a zero point, shaped to broadcast against `x`."""
    parameter = widen(parameter)
    if parameter.size == 1:
        return p.reshape(parameter, ())
    axis = p.axis_of(axis, x.rank)
    if block_size < 0:
        raise ModelError(f"block_size cannot be {block_size}")
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    wanted = (*before, ceil_div(length, block_size), *after) if block_size else (length,)
    problem = f"{x.type} needs quantisation parameters of {list(wanted)}, not {list(parameter.shape)}"
    assume_shape(parameter.shape, wanted, problem)
    if block_size and x.data is not None and parameter.data is not None:  # however large, no larger than the weights
        return p.constant(np.take(parameter.data, np.arange(int(length)) // block_size, axis))
    if block_size:
        return p.take(parameter, p.div(p.iota(length), block_size), axis)
    return shapes.along(parameter, axis, x.rank)


@quantized_operator
def DynamicQuantizeLinear(x: Value) -> list[Value]:
    result = qdq.quantize_dynamically(x)
    return [result.stored, result.scale, result.zero]


@quantized_operator
def MatMulInteger(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    return qdq.multiply(_by_row(a, None, a_zero), qdq.steps(b, None, b_zero)).stored


@quantized_operator
def QLinearMatMul(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, scale: Value, zero: Value
) -> Value:
    if a.dtype.kind not in "iu" or b.dtype.kind not in "iu":
        raise ModelError(f"multiplies only integers, not {a.dtype.name} and {b.dtype.name}")
    total = qdq.multiply(_by_row(a, widen(a_scale), a_zero), qdq.steps(b, widen(b_scale), b_zero))
    return qdq.quantize(total.real(), widen(scale), zero)


def _by_row(x: Value, scale: Value | None, zero: Value | None) -> QuantizedValue:
    """A left operand, whose parameters belong to rows if they are vectors."""
    return qdq.steps(x, *[each[:, None] if each is not None and each.rank == 1 else each for each in (scale, zero)])


@quantized_operator
def ConvInteger(x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, **attrs: Any) -> Value:
    return _integer_convolution(x, x_zero, w, w_zero, None, attrs)


@quantized_operator
def QLinearConv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    **attrs: Any,
) -> Value:
    total = _integer_convolution(x, x_zero, w, w_zero, bias, attrs)
    return qdq.quantize(qdq.steps(total, p.reshape(x_scale, ()) * spread(w_scale, total, 1)).real(), scale, zero)


def _integer_convolution(
    x: Value, x_zero: Value | None, w: Value, w_zero: Value | None, bias: Value | None, attrs: dict[str, Any]
) -> Value:
    image = qdq.steps(x, None, None if x_zero is None else p.reshape(x_zero, ()))
    weights = qdq.steps(w, None, None if w_zero is None else spread(w_zero, w, 0))
    return Conv(image.centered(), weights.centered(), bias, **attrs)
