"""Activations and other elementwise functions beyond the primitives. Parameters are numbers or values."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.tensors.reductions import promote_half


def relu(x: Value) -> Value:
    return p.maximum(x, 0)


def leaky_relu(x: Value, slope: Any) -> Value:
    """`x`, with its negative elements multiplied by the slope.

    With a tensor of slopes, which broadcasts, this is PReLU.
    """
    return p.where(x < 0, x * slope, x)


def threshold_relu(x: Value, threshold: Any) -> Value:
    return p.where(x > threshold, x, 0)


def elu(x: Value, alpha: Any = 1) -> Value:
    negative = p.expm1(x)
    return p.where(x < 0, negative if isinstance(alpha, int | float) and alpha == 1 else negative * alpha, x)


def gelu(x: Value, approximate: bool = False) -> Value:
    """GELU, with the error function, or approximated with tanh."""
    wide = promote_half(x)
    if approximate:  # (1 + tanh(y)) / 2 is sigmoid(2y)
        gain = 2 * math.sqrt(2 / math.pi)
        return p.cast(wide * p.sigmoid(wide * p.mul_add(wide * wide, 0.044715 * gain, gain)), x.dtype)
    return p.cast(wide * p.mul_add(p.erf(wide * math.sqrt(0.5)), 0.5, 0.5), x.dtype)


def hard_sigmoid(x: Value, alpha: Any = 0.2, beta: Any = 0.5) -> Value:
    return p.clamp(p.mul_add(x, alpha, beta), 0, 1)


def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, 1 / 6, 0.5)


def softplus(x: Value) -> Value:
    wide = promote_half(x)
    return p.cast(relu(wide) + p.log1p(p.exp(-abs(wide))), x.dtype)


def softsign(x: Value) -> Value:
    return x / (abs(x) + 1)


def rsqrt(x: Value) -> Value:
    return 1 / p.sqrt(x)


def sign(x: Value) -> Value:
    """-1, 0 or 1; NaN stays NaN."""
    return p.minimum(x, 1) if x.dtype.kind == "u" else p.where(x > 0, 1, p.where(x < 0, -1, x))


def isnan(x: Value) -> Value:
    return p.not_equal(x, x)


def isinf(x: Value) -> Value:
    return p.equal(abs(x), np.inf)
