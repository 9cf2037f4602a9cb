"""Dynamic-range layers: float inputs are quantised as the model runs, to meet 8-bit weights."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from strop.formats.tflite.operators.layers import biased
from strop.formats.tflite.operators.scaling import scales_of
from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.layers.recurrent import Function, linear
from strop.operators.numbers.quantized import centered


def quantize_input(x: Value, asymmetric: bool, axes: Iterable[int] = (-1,)) -> tuple[Value, Value]:
    """`x` as centered bytes, and their float32 scale, which is shared along `axes`."""
    if not asymmetric:
        reach = p.reduce(abs(x), "max", axes)
        reach = p.where(p.equal(reach, 0), 127.0, reach)
        return centered(_bytes(x * (127 / reach), -127), 0), reach / 127
    low = p.cast(p.minimum(p.reduce(x, "min", axes), 0), np.float64)
    high = p.cast(p.maximum(p.reduce(x, "max", axes), 0), np.float64)
    scale = p.where(p.equal(low, high), 1.0, (high - low) / 255)
    zero, scale = _bytes(127 - high / scale), p.cast(scale, np.float32)
    return centered(_bytes(x * (1 / scale), offset=p.cast(zero, np.float32)), zero), scale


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
