"""Convolutions, products, pooling, resizing and Fourier transforms."""

from __future__ import annotations

from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.tosa.operators.common import operator, pairs, reduce_extreme, refuse_unless_zero, scalar
from strop.ir import Node, Value
from strop.operators import primitives as p
from strop.operators.layers import pooling
from strop.operators.layers.convolution import convolve, convolve_transposed
from strop.operators.layers.signal import fft2
from strop.operators.layers.windows import sliding
from strop.operators.numbers.quantized import centered, saturate
from strop.operators.tensors import shapes
from strop.operators.tensors.reductions import promote_half


def _factors(node: Node, a: Value, a_zero: Value, b: Value, b_zero: Value) -> tuple[Value, Value, Any]:
    """The operands of a product, ready to multiply, and the type of its sums."""
    if a.dtype.kind == "f":
        refuse_unless_zero(a_zero, b_zero)
        return promote_half(a), promote_half(b), np.float32
    # Only 8-bit tensors have zero points, so 16 bits hold every operand.
    return centered(a, scalar(a_zero), np.int16), centered(b, scalar(b_zero), np.int16), node.output.dtype


def _rounded(node: Node, x: Value) -> Value:
    """The result in the node's type. Float16 operators work in float32, and round once."""
    return p.cast(x, np.float16) if node.output.dtype == np.float16 else x


@operator("conv2d", "conv3d", "depthwise_conv2d", "transpose_conv2d", "fully_connected")
def convolution(node: Node, x: Value, weights: Value, bias: Value, x_zero: Value, weight_zero: Value) -> Value:
    attrs, groups = node.attrs, 1
    if node.op == "tosa.depthwise_conv2d":
        height, width, channels, copies = weights.shape
        weights = p.transpose(p.reshape(weights, (height, width, channels * copies, 1)), (2, 0, 1, 3))
        groups = int(channels)
    x, weights, dtype = _factors(node, x, x_zero, weights, weight_zero)
    if node.op == "tosa.fully_connected":
        total = p.contract(x, p.transpose(weights, (1, 0)), dtype)
    elif node.op == "tosa.transpose_conv2d":
        crops = pairs([-amount for amount in attrs["out_pad"]])
        total = convolve_transposed(x, weights, attrs["stride"], pads=crops, dtype=dtype)
    else:
        total = convolve(x, weights, attrs["stride"], attrs["dilation"], pairs(attrs["pad"]), groups, dtype)
    return _rounded(node, total + promote_half(bias))


@operator("matmul")
def matmul(node: Node, a: Value, b: Value, a_zero: Value, b_zero: Value) -> Value:
    return _rounded(node, p.contract(*_factors(node, a, a_zero, b, b_zero)))


def _pool(node: Node, x: Value, kind: Any) -> Value:
    return p.window(x, kind, node.attrs["kernel"], node.attrs["stride"], pads=pairs(node.attrs["pad"]))


@operator("max_pool2d")
def max_pool(node: Node, x: Value) -> Value:
    return reduce_extreme(node, x, "max", lambda y: _pool(node, y, "max"))


@operator("avg_pool2d")
def average_pool(node: Node, x: Value, input_zero: Value, output_zero: Value) -> Value:
    window = sliding(x.shape[1:3], node.attrs["kernel"], node.attrs["stride"], pads=pairs(node.attrs["pad"]))
    counts = pooling.counts(window)
    if x.dtype.kind == "f":
        refuse_unless_zero(input_zero, output_zero)
        return _rounded(node, _pool(node, promote_half(x), "sum") / p.cast(counts, np.float32))
    # The specification divides by multiplying with a 31-bit reciprocal, rounded up.
    bits = 32 - p.leading_zeros(counts - 1)
    multiplier = p.cast(p.div(2**30 + 1 << p.cast(bits, np.int64), p.cast(counts, np.int64)), np.int32)
    mean = p.mul_shift(_pool(node, centered(x, scalar(input_zero), np.int32), "sum"), multiplier, bits + 30)
    return saturate(mean, x.dtype, zero_point=scalar(output_zero))


@operator("resize")
def resize(node: Node, x: Value, scale: Value, offset: Value, border: Value) -> Value:
    mode, is_float = node.attrs["mode"], x.dtype.kind == "f"
    if mode not in ("BILINEAR", "NEAREST_NEIGHBOR") or x.rank != 4:
        raise ModelError(f"cannot resize {x.type} in mode {mode}")
    if mode == "BILINEAR":
        x = promote_half(x) if is_float else p.cast(x, node.output.dtype)
    geometry = zip((1, 2), pairs(p.static_dims(scale)), p.static_dims(offset), p.static_dims(border), strict=True)
    for axis, (unit, step), start, extra in geometry:
        if unit < 1 or step < 1:
            raise ModelError(f"a scale of {unit}/{step} is not positive")
        places = p.iota(((x.shape[axis] - 1) * unit - start + extra) // step + 1) * step + start
        lower, rest = places // unit, places % unit
        if mode == "BILINEAR":  # integer results keep the factor `unit`
            share, whole = shapes.along(p.cast(rest, x.dtype), axis, 4), unit
            share, whole = (share / unit, 1) if is_float else (share, whole)
            x = p.take(x, lower, axis) * (whole - share) + p.take(x, lower + 1, axis) * share
        else:
            x = p.take(x, lower + p.cast(2 * rest >= unit, np.int32), axis)
    return _rounded(node, x)


@operator("fft2d")
def fft2d(node: Node, real: Value, imaginary: Value) -> list[Value]:
    # Exchanging the parts before and after gives the inverse transform, unscaled as TOSA's is.
    order = -1 if node.attrs["inverse"] else 1
    real, imaginary = (real, imaginary)[::order]
    return list(fft2(real, imaginary))[::order]


@operator("rfft2d")
def rfft2d(node: Node, x: Value) -> list[Value]:
    return list(fft2(x, count=int(x.shape[-1]) // 2 + 1))
