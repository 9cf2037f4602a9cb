"""Float operators fused from standard ones."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from strop.formats.onnx.operators.activations import Swish, named
from strop.formats.onnx.operators.convolution import Conv
from strop.formats.onnx.operators.define import exact_operator, microsoft_operator
from strop.formats.onnx.operators.linear import Gemm
from strop.formats.onnx.operators.normalization import axes_from
from strop.formats.onnx.tensors import dtype_of
from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.layers.activations import gelu, rsqrt
from strop.operators.layers.normalization import affine, layer_norm, moments, rms_norm
from strop.operators.numbers.halves import stored_as, unrounded
from strop.operators.tensors import shapes
from strop.operators.tensors.indexing import gather
from strop.operators.tensors.reductions import mean


@microsoft_operator
def Gelu(x: Value) -> Value:
    return gelu(x)


@microsoft_operator
def BiasGelu(x: Value, bias: Value) -> Value:
    return gelu(x + bias)


@microsoft_operator
def FastGelu(x: Value, bias: Value | None = None) -> Value:
    return gelu(affine(x, None, bias), approximate=True)


@microsoft_operator
def QuickGelu(x: Value, *, alpha: float = 1.702) -> Value:
    return Swish(x, alpha=alpha)


@microsoft_operator
def FusedConv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attrs: Any,
) -> Value:
    result, parameters = affine(Conv(x, w, bias, **attrs), None, residual), iter(activation_params)
    return named(activation, parameters, parameters)(result) if activation else result


@microsoft_operator
def FusedGemm(
    a: Value,
    b: Value,
    bias: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attrs: Any,
) -> Value:
    given = [activation_alpha], [activation_beta, activation_gamma]
    firsts, seconds = (iter([x for x in part if x is not None]) for part in given)
    result = Gemm(a, b, bias, **attrs)
    return named(activation, firsts, seconds)(result) if activation else result


@microsoft_operator
def FusedMatMul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, batch_inside: int, transposed: int) -> Value:
        x = shapes.moveaxis(x, 0, -2) if batch_inside else x
        return shapes.moveaxis(x, -1, -2) if transposed and x.rank > 1 else x

    result = arranged(a, transBatchA, transA) @ arranged(b, transBatchB, transB)
    return result if alpha == 1 else result * alpha


microsoft_operator(FusedMatMul, "TransposeMatMul")


@exact_operator  # ONNX Runtime puts this one in the standard domain
def SimplifiedLayerNormalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    wide, axes = unrounded(x), axes_from(axis, x)
    result = rms_norm(wide, p.cast(unrounded(scale), wide.dtype), axes, epsilon)
    inverse = rsqrt(mean(wide * wide, axes) + epsilon)
    return [stored_as(result, scale.dtype), stored_as(inverse, dtype_of(stash_type))]


@partial(microsoft_operator, widen=False)
def SkipLayerNormalization(
    x: Value, skip: Value, gamma: Value, beta: Value | None = None, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = affine(unrounded(x), None, unrounded(bias)) + unrounded(skip)
    center, variance = moments(total, -1)
    result = layer_norm(total, unrounded(gamma), unrounded(beta), -1, epsilon)
    return _with_statistics(result, center, rsqrt(variance + epsilon), total, x.dtype)


@partial(microsoft_operator, widen=False)
def SkipSimplifiedLayerNormalization(
    x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = affine(unrounded(x), None, unrounded(bias)) + unrounded(skip)
    result, inverse = SimplifiedLayerNormalization(total, unrounded(gamma), epsilon=epsilon)
    return _with_statistics(result, p.full(inverse.shape, 0, inverse.dtype), inverse, total, x.dtype)


def _with_statistics(result: Value, center: Value, inverse: Value, total: Value, dtype: np.dtype) -> list[Value]:
    return [stored_as(result, dtype), p.cast(center, np.float32), p.cast(inverse, np.float32), stored_as(total, dtype)]


@microsoft_operator
def EmbedLayerNormalization(
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    places: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    place_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    batch, length = ids.shape
    total = gather(words, ids) + (
        shapes.slice_axis(places, 0, 0, length) if place_ids is None else gather(places, place_ids)
    )
    if segments is not None and segment_ids is not None:
        total = total + gather(segments, segment_ids)
    seen = p.full((batch, 1), 0, np.int32) if mask is None else p.cast(p.equal(mask, 1), np.int32)
    return [layer_norm(total, gamma, beta, -1, epsilon), p.reduce(seen, "sum", [1], keepdims=False), total]
