"""Softmax and the normalisations. Images are channels-last; `scale` and `bias` broadcast, and may be `None`."""

from __future__ import annotations

from typing import Any

from strop.ir import Value
from strop.ir.dims import product
from strop.operators import primitives as p
from strop.operators.layers.activations import rsqrt
from strop.operators.tensors.reductions import log_total, mean, promote_half, reduce
from strop.operators.tensors.shapes import Axes


def softmax(x: Value, axes: Axes = -1, beta: float = 1) -> Value:
    """The softmax of `beta * x`."""
    powers = p.exp(_from_peak(x, axes, beta))
    return p.cast(powers * (1 / reduce(powers, "sum", axes)), x.dtype)


def log_softmax(x: Value, axes: Axes = -1) -> Value:
    shifted = _from_peak(x, axes, 1)
    return p.cast(shifted - log_total(shifted, axes), x.dtype)


def _from_peak(x: Value, axes: Axes, beta: float) -> Value:
    shifted = promote_half(x) - reduce(promote_half(x), "max" if beta >= 0 else "min", axes)
    return shifted if beta == 1 else shifted * beta


def moments(x: Value, axes: Axes) -> tuple[Value, Value]:
    """The mean and the variance, with `axes` kept, in float32 at least."""
    center = mean(promote_half(x), axes)
    deviation = promote_half(x) - center
    return center, mean(deviation * deviation, axes)


def affine(x: Value, scale: Value | None, bias: Value | None) -> Value:
    """`x * scale + bias`, in the type of `x`."""
    scale, bias = (None if operand is None else p.cast(operand, x.dtype) for operand in (scale, bias))
    if scale is None:
        return x if bias is None else x + bias
    return x * scale if bias is None else p.mul_add(x, scale, bias)


def layer_norm(x: Value, scale: Value | None, bias: Value | None, axes: Axes = -1, epsilon: Any = 1e-5) -> Value:
    center, variance = moments(x, axes)
    return p.cast(affine((promote_half(x) - center) * rsqrt(variance + epsilon), scale, bias), x.dtype)


def rms_norm(x: Value, scale: Value | None, axes: Axes = -1, epsilon: Any = 1e-5) -> Value:
    wide = promote_half(x)
    return p.cast(affine(wide * rsqrt(mean(wide * wide, axes) + epsilon), scale, None), x.dtype)


def group_norm(x: Value, scale: Value | None, bias: Value | None, groups: int, epsilon: Any = 1e-5) -> Value:
    """Normalise each group of channels. `scale` and `bias` are per channel."""
    batch, channels = x.shape[0], x.shape[-1]
    pixels = p.reshape(promote_half(x), (batch, product(x.shape[1:-1]), channels))

    def group_mean(terms: Value) -> Value:
        """For each channel, its group's mean. The pixels go first, so that vectors lie along all the channels."""
        by_channel = p.reshape(mean(terms, 1), (batch, 1, groups, channels // groups))
        return p.reshape(p.broadcast_to(mean(by_channel, -1), by_channel.shape), (batch, 1, channels))

    deviation = pixels - group_mean(pixels)
    normalized = deviation * rsqrt(group_mean(deviation * deviation) + epsilon)
    return p.cast(affine(p.reshape(normalized, x.shape), scale, bias), x.dtype)


def batch_norm(
    x: Value, center: Value, variance: Value, scale: Value | None, bias: Value | None, epsilon: Any = 1e-5
) -> Value:
    """Batch normalisation in its inference form: one multiply-add when the statistics are constants."""
    wide = promote_half(x)
    gain = affine(rsqrt(p.cast(variance, wide.dtype) + epsilon), scale, None)
    return p.cast(affine(wide, gain, affine(-gain, center, bias)), x.dtype)


def l2_norm(x: Value, axes: Axes = -1, epsilon: float = 0, floor: float = 0) -> Value:
    """`x / max(sqrt(sum(x * x) + epsilon), floor)`."""
    wide = promote_half(x)
    length = p.sqrt(reduce(wide * wide, "sum", axes) + epsilon)
    return p.cast(wide / p.maximum(length, floor), x.dtype)


def lrn(x: Value, size: int, bias: float, alpha: float, beta: float, axis: int = -1) -> Value:
    """`x / (bias + alpha * s) ** beta`, where `s` sums the squares of `size` neighbours along `axis`."""
    wide, axis = promote_half(x), p.axis_of(axis, x.rank)
    squares = p.reshape(wide * wide, (product(x.shape[:axis]), 1, x.shape[axis], product(x.shape[axis + 1 :])))
    total = p.window(squares, "sum", (1, size), pads=((0, 0), ((size - 1) // 2, size // 2)))
    return p.cast(wide * p.power(p.mul_add(p.reshape(total, x.shape), alpha, bias), -beta), x.dtype)
