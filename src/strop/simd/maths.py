"""Vector maths: one function for each transcendental primitive, under the primitive's name."""

from __future__ import annotations

from strop.simd.vector import F32, I32, Vec


def exp(x: Vec) -> Vec:
    x = x.max(-104.0).min(89.0)
    whole = x.mul_add(1.4426950408889634, 12582912.0)
    n, k = whole - 12582912.0, whole.bits(I32) - 0x4B400000
    r = n.mul_add(-1.428606765330187e-06, n.mul_add(-0.693145751953125, x))
    y = x.like(1 / 5040)
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 0.5, 1.0, 1.0):
        y = y.mul_add(r, coefficient)
    return y * (((k >> 1) + 127) << 23).bits(F32) * ((k - (k >> 1) + 127) << 23).bits(F32)


def sigmoid(x: Vec) -> Vec:
    return 1.0 / (exp(-x) + 1.0)
