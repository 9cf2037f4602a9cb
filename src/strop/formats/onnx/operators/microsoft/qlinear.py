"""8-bit operators, statically and dynamically quantised."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from strop.formats.onnx import qdq
from strop.formats.onnx.operators import pooling, quantization
from strop.formats.onnx.operators.define import microsoft_operator, quantized_microsoft_operator
from strop.formats.onnx.operators.microsoft.fused import EmbedLayerNormalization
from strop.formats.onnx.operators.normalization import softmax_axes
from strop.formats.onnx.operators.recurrent import lstm
from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.layers.activations import leaky_relu
from strop.operators.layers.normalization import affine, softmax
from strop.operators.layers.pooling import average_pool
from strop.operators.numbers.quantized import QuantizedValue
from strop.operators.tensors import shapes

quantized_microsoft_operator(quantization.QuantizeLinear, widen=False)
quantized_microsoft_operator(quantization.DequantizeLinear, widen=False)


def _qlinear(name: str, count: int, function: Callable[..., Value]) -> None:
    """Define an operator on `count` triples of tensor, scale and zero point, then the result's scale and zero point."""

    def operator(*inputs: Any, **attrs: Any) -> Value:
        return qdq.through_float(partial(function, **attrs), _triples(inputs[: 3 * count]), *inputs[3 * count :])

    quantized_microsoft_operator(operator, name)


def _triples(inputs: tuple[Any, ...]) -> list[QuantizedValue]:
    return [qdq.steps(*inputs[i : i + 3]) for i in range(0, len(inputs), 3)]


def _either_layout(function: Callable[..., Value]) -> Callable[..., Value]:
    """`function` of a channels-first image, with the attribute `channels_last` added."""

    def operator(x: Value, *rest: Any, channels_last: int = 0, **attrs: Any) -> Value:
        result = function(shapes.channels_first(x) if channels_last else x, *rest, **attrs)
        return shapes.channels_last(result) if channels_last else result

    return operator


def _average_pool(x: Value, *, count_include_pad: int = 0, **geometry: Any) -> Value:
    """An average pool that, unlike `AveragePool`, counts as padding the cells that `ceil_mode` adds."""
    window = pooling.window_of(x, **geometry)
    if count_include_pad:
        window = replace(window, pads=window.margins, overhang=(0,) * len(window.size))
    return shapes.channels_first(average_pool(shapes.channels_last(x), window, bool(count_include_pad)))


_qlinear("QLinearAdd", 2, qdq.add)
_qlinear("QLinearMul", 2, p.mul)
_qlinear("QLinearSigmoid", 1, p.sigmoid)
_qlinear("QLinearLeakyRelu", 1, lambda x, alpha=0.01: leaky_relu(x, alpha))
_qlinear("QLinearAveragePool", 1, _either_layout(_average_pool))
_qlinear("QLinearGlobalAveragePool", 1, _either_layout(pooling.GlobalAveragePool))
quantized_microsoft_operator(_either_layout(quantization.QLinearConv), "QLinearConv")


@quantized_microsoft_operator
def QLinearSoftmax(
    x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value, *, opset: int, axis: int = -1
) -> Value:
    axes = softmax_axes(x, axis, opset)
    return qdq.through_float(partial(softmax, axes=axes), [qdq.steps(x, x_scale, x_zero)], scale, zero)


@microsoft_operator
def NhwcMaxPool(x: Value, **attrs: Any) -> Value:
    return shapes.channels_last(pooling.MaxPool(shapes.channels_first(x), **attrs)[0])


@quantized_microsoft_operator
def QLinearConcat(scale: Value, zero: Value, *inputs: Value, axis: int) -> Value:
    return p.concat([qdq.quantize(part.real(), scale, zero) for part in _triples(inputs)], axis)


@quantized_microsoft_operator
def QLinearWhere(condition: Value, *inputs: Value) -> Value:
    return p.where(condition, *[qdq.quantize(part.real(), *inputs[6:]) for part in _triples(inputs[:6])])


@quantized_microsoft_operator
def QGemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    bias: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    left = qdq.steps(a, a_scale * alpha, a_zero).transposed(transA)
    total = qdq.multiply(left, qdq.steps(p.transpose(b, (1, 0)) if transB else b, b_scale, b_zero))
    result = total.holding(affine(total.stored, None, bias)).real()
    return result if scale is None else qdq.quantize(result, scale, p.constant(0, a.dtype) if zero is None else zero)


@quantized_microsoft_operator
def MatMulIntegerToFloat(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    # The optimiser takes the two scales from a product of them, and so may pass the columns' scales first.
    total = qdq.multiply(qdq.steps(a, a_scale, a_zero), qdq.steps(b, b_scale, b_zero))
    return affine(total.real(), None, bias)


@quantized_microsoft_operator
def DynamicQuantizeMatMul(
    a: Value, b: Value, scale: Value, zero: Value | None = None, bias: Value | None = None
) -> Value:
    return affine(qdq.multiply(qdq.quantize_dynamically(a), qdq.steps(b, scale, zero)).real(), None, bias)


@quantized_microsoft_operator
def MatMulInteger16(a: Value, b: Value) -> Value:
    return p.cast(a, np.int32) @ p.cast(b, np.int32)


@quantized_microsoft_operator
def DynamicQuantizeLSTM(x: Value, w: Value, r: Value, *rest: Any, **attrs: Any) -> list[Value]:
    *optional, w_scale, w_zero, r_scale, r_zero = rest

    def products(i: int) -> Any:
        return [
            partial(DynamicQuantizeMatMul, b=weights[i], scale=scale[i], zero=zero[i])
            for weights, scale, zero in ((w, w_scale, w_zero), (r, r_scale, r_zero))
        ]

    return lstm(x, products, r.shape[1], *optional, **attrs)


@quantized_microsoft_operator
def QEmbedLayerNormalization(ids: Value, segment_ids: Value | None, *rest: Any, **attrs: Any) -> list[Value]:
    tables, mask, scales, zeros = rest[:5], rest[5], rest[6:11], rest[11:]
    reals: Any = [
        None if each[0] is None else qdq.steps(*each).real() for each in zip(tables, scales, zeros, strict=True)
    ]
    words, places, segments, gamma, beta = reals
    return EmbedLayerNormalization(ids, segment_ids, words, places, segments, gamma, beta, mask, **attrs)
