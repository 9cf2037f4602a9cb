"""Dynamic-range layers: float inputs are quantised as the model runs, to meet 8-bit weights."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from strop.formats.tflite.operators.blockwise import compact
from strop.formats.tflite.operators.layers import biased, times_transposed
from strop.formats.tflite.operators.scaling import scales_of
from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.layers.recurrent import Function, linear
from strop.operators.numbers import block_quantized
from strop.operators.numbers.quantized import centered, dequantize


def quantize_input(x: Value, asymmetric: bool, axes: Iterable[int] = (-1,)) -> tuple[Value, Value]:
    """`x` as centered bytes, and their float32 scale, which is shared along `axes`."""
    if not asymmetric:
        reach = p.reduce(abs(x), "max", axes)
        reach = p.where(p.equal(reach, 0), 127.0, reach)
        return centered(_bytes(x * (127 / reach), -127), 0), reach / 127
    codes, zero, scale = _asymmetric(x, axes)
    return centered(codes, zero), scale


def _asymmetric(x: Value, axes: Iterable[int]) -> tuple[Value, Value, Value]:
    """`x` as bytes, with their zero point and their scale."""
    low = p.cast(p.minimum(p.reduce(x, "min", axes), 0), np.float64)
    high = p.cast(p.maximum(p.reduce(x, "max", axes), 0), np.float64)
    scale = p.where(p.equal(low, high), 1.0, (high - low) / 255)
    zero, scale = _bytes(127 - high / scale), p.cast(scale, np.float32)
    return _bytes(x * (1 / scale), offset=p.cast(zero, np.float32)), zero, scale


def times_blocks(x: Value, weights: Value) -> Value:
    """The product with the transpose of weights that have a scale for each block, as one of integers if it can be."""
    codes, zero, scale = _asymmetric(x, [-1])
    blocks, form = compact(weights), weights.quantization
    assert form
    if blocks is None or weights.data is None or weights.shape[1] % form.block_size:
        real = dequantize(weights) if blocks is None else blocks
        return times_transposed(p.cast(centered(codes, zero), np.float32), real) * scale
    # The kernel takes bytes with no zero point, so that comes off afterwards, times the sum of each row of weights.
    sums = weights.data.astype(np.int16).reshape(len(weights.data), -1, form.block_size).sum(-1, np.float64)
    sums = ((sums - form.zero_point * float(form.block_size)) * form.scale).sum(-1).astype(np.float32)
    ones = p.full((*x.shape[:-1], weights.shape[1] // form.block_size), 1, np.float32)
    total = times_transposed(block_quantized.dequantize(codes, ones, 0, bits=8), blocks)
    scale = p.where(p.equal(p.reduce(abs(x), "max", [-1]), 0), 0, scale)  # a row of zeros gives exactly zero
    return (total - p.cast(zero, np.float32) * sums) * scale


def signed(weights: Value) -> Value:
    """Symmetric weights, ready for a product. Old converters labelled their int8 bytes uint8."""
    return centered(p.bitcast(weights, np.int8), 0)


def real_weights(weights: Value) -> Value:
    """Float or symmetric per-tensor weights as float32."""
    return weights if weights.dtype.kind == "f" else p.cast(signed(weights), np.float32) * scales_of(weights)


def restore(total: Value, scale: Value, weight_scales: np.ndarray, bias: Value | None = None) -> Value:
    """The float32 value of a product of quantised inputs and weights."""
    return biased(p.cast(total, np.float32) * (scale * weight_scales), bias)


def dense(weights: Sequence[Value], bias: Value | None, asymmetric: bool) -> Function:
    """One product with several [out, in] matrices side by side: plain if they are float, else dynamic-range."""
    if weights[0].dtype.kind == "f":
        return linear(p.concat(weights, 0), bias)
    scales = np.concatenate([np.broadcast_to(scales_of(matrix), int(matrix.shape[0])) for matrix in weights])
    product = linear(signed(p.concat(weights, 0)))

    def layer(x: Value) -> Value:
        steps, scale = quantize_input(x, asymmetric)
        return restore(product(steps), scale, scales, bias)

    return layer


def _bytes(x: Value, low: int = -128, offset: Value | None = None) -> Value:
    steps = p.round_half_away(x) if offset is None else p.round_half_away(x) + offset
    return p.cast(p.cast(p.clamp(steps, low, 127), np.int32), np.int8)
