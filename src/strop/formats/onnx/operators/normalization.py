"""Softmax and the normalisations."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from strop.errors import ModelError
from strop.formats.onnx.operators.define import exact_operator, operator
from strop.formats.onnx.tensors import dtype_of
from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.layers import normalization
from strop.operators.layers.activations import rsqrt
from strop.operators.numbers.halves import stored_as, unrounded
from strop.operators.tensors import reductions, shapes


def axes_from(axis: int, x: Value) -> range:
    return range(p.axis_of(axis, x.rank), x.rank)


def stashed(stash_type: int, *operands: Value) -> list[Value]:
    """The operands in the type that a norm computes in: float64 if anything asks for it, and else float32."""
    dtype = np.result_type(
        np.float64 if dtype_of(stash_type) == np.float64 else np.float32, *[x.dtype for x in operands]
    )
    return [p.cast(x, dtype) for x in operands]


def softmax_axes(x: Value, axis: int | None, opset: int) -> Sequence[int]:
    """The axes of a softmax: before opset 13, every axis from `axis` on."""
    if opset < 13:
        return axes_from(1 if axis is None else axis, x)
    return [-1 if axis is None else axis]


@operator
def Softmax(x: Value, *, axis: int | None = None, opset: int) -> Value:
    return normalization.softmax(x, softmax_axes(x, axis, opset))


@operator
def LogSoftmax(x: Value, *, axis: int | None = None, opset: int) -> Value:
    return normalization.log_softmax(x, softmax_axes(x, axis, opset))


@operator
def Hardmax(x: Value, *, axis: int | None = None, opset: int) -> Value:
    if x.size == 0:
        return x
    axis = softmax_axes(x, axis, opset)[0]
    rows, axis = (shapes.flatten(x, axis), 1) if opset < 13 else (x, axis)
    hits = p.equal(reductions.argmax(rows, axis, keepdims=True), shapes.positions(rows, axis))
    return p.reshape(p.cast(hits, x.dtype), x.shape)


@operator
def BatchNormalization(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> list[Value]:
    used, running = [mean, variance], []
    if training_mode:
        used = [shapes.ravel(each) for each in normalization.moments(x, [0, *range(2, x.rank)])]
        running = [old * momentum + p.cast(new, old.dtype) * (1 - momentum) for old, new in zip((mean, variance), used)]
    mean, variance, scale, bias = (_per_channel(each, x) if spatial else each for each in (*used, scale, bias))
    return [normalization.batch_norm(x, mean, variance, scale, bias, epsilon), *running]


def _per_channel(vector: Value, x: Value) -> Value:
    if x.rank < 2:
        return p.reshape(vector, ())
    return shapes.along(p.reshape(vector, [x.shape[1]]), 1, x.rank)


@operator
def InstanceNormalization(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    scale, bias = (p.reshape(each, (-1, *[1] * (x.rank - 2))) for each in (scale, bias))
    return normalization.layer_norm(x, scale, bias, range(2, x.rank), epsilon)


@operator
def GroupNormalization(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1, opset: int
) -> Value:
    if opset < 21:  # one scale and bias for each group
        groups = p.iota(x.shape[1]) // (x.shape[1] // num_groups)
        scale, bias = (p.take(p.reshape(each, [num_groups]), groups) for each in (scale, bias))
    wide, scale, bias = stashed(stash_type, shapes.channels_last(x), scale, bias)
    return p.cast(shapes.channels_first(normalization.group_norm(wide, scale, bias, num_groups, epsilon)), x.dtype)


@exact_operator
def LayerNormalization(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    dtype = np.float64 if x.dtype == np.float64 else np.float32
    wide, axes = p.cast(unrounded(x), dtype), axes_from(axis, x)
    mean, variance = normalization.moments(wide, axes)
    bias = None if bias is None else p.cast(unrounded(bias), dtype)
    result = normalization.layer_norm(wide, p.cast(unrounded(scale), dtype), bias, axes, epsilon)
    stash = dtype_of(stash_type)
    return [stored_as(result, x.dtype), stored_as(mean, stash), stored_as(rsqrt(variance + epsilon), stash)]


@operator
def RMSNormalization(x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Value:
    wide, gain = stashed(stash_type, x, scale)
    return p.cast(normalization.rms_norm(wide, gain, axes_from(axis, x), epsilon), scale.dtype)


@operator
def MeanVarianceNormalization(
    x: Value,
    *,
    opset: int,
    axes: Sequence[int] = (0, 2, 3),
    epsilon: float = 1e-9,
    across_channels: int = 0,
    normalize_variance: int = 1,
) -> Value:
    if opset < 9 and across_channels:
        axes = ()
    mean, variance = normalization.moments(x, axes or range(x.rank))
    return (x - mean) / (p.sqrt(variance) + epsilon) if normalize_variance else x - mean


@operator
def LpNormalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    return _unit_length(x, axis, p)


def _unit_length(x: Value, axis: int, order: int) -> Value:
    if order not in (1, 2):
        raise ModelError(f"p must be 1 or 2, not {order}")
    length = p.reduce(abs(x), "sum", [axis]) if order == 1 else p.sqrt(p.reduce(x * x, "sum", [axis]))
    return p.where(p.equal(length, 0), 0, x / length)


@operator
def LRN(x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    return shapes.channels_first(normalization.lrn(shapes.channels_last(x), size, bias, alpha / size, beta))
