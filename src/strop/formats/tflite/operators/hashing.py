"""Locality-sensitive hashing, on FarmHash's 64-bit fingerprint."""

from __future__ import annotations

from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.tflite.operators.registry import builtin
from strop.ir import Node, Value
from strop.operators import primitives as p
from strop.operators.numbers.reinterpret import reinterpret
from strop.operators.tensors import shapes

K0, K1, K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F
WORD = 2**64
BYTE = np.dtype(np.uint8)


@builtin("LSH_PROJECTION")
def lsh_projection(node: Node, seeds: Value, x: Value, weights: Value | None = None) -> Value:
    """Locality-sensitive hashing.

    Each seed gives one bit: the sign of the weighted sum of the fingerprints of (seed, row).
    """
    functions, width = seeds.shape
    if seeds.dtype != np.float32 or width > 32 or node.attrs["type"] == "UNKNOWN":
        raise ModelError(f"cannot make a {node.attrs['type']} projection from the seeds {seeds.type}")
    heads = reinterpret(shapes.ravel(seeds), BYTE)[:, None]
    rows = shapes.flatten(p.cast(x, BYTE) if x.dtype == bool else reinterpret(x, BYTE), 1)
    keys = p.concat([p.broadcast_to(part, (seeds.size, x.shape[0], part.shape[-1])) for part in (heads, rows)], -1)
    terms = p.cast(p.bitcast(_fingerprint(keys), np.int64), np.float64)
    total = p.reduce(terms if weights is None else terms * p.cast(weights, np.float64), "sum", [1], keepdims=False)
    bits = p.cast(total > 0, np.int32)
    if node.attrs["type"] == "DENSE":
        return bits
    codes = p.reduce(p.reshape(bits, seeds.shape) << p.iota(width)[::-1], "sum", [1], keepdims=False)
    return codes + (p.iota(functions) << width % 32)


def _turn(x: Value, count: int) -> Value:
    return x >> count | x << 64 - count


def _mix(x: Value) -> Value:
    return x ^ x >> 47


def _pair(a: Value, b: Value, factor: Any) -> Value:
    return _mix((b ^ _mix((a ^ b) * factor)) * factor) * factor


def _fingerprint(keys: Value) -> Value:
    """The fingerprint of the four or more bytes along the last axis."""
    length = int(keys.shape[-1])
    factor = K2 + 2 * length

    def word(at: int, size: int = 8) -> Value:
        return p.cast(reinterpret(keys[..., at % length :][..., :size], np.dtype(f"u{size}")), np.uint64)

    if length < 8:
        return _pair((word(0, 4) << 3) + length, word(-4, 4), factor)
    if length <= 16:
        a, b = word(0) + K2, word(-8)
        return _pair(_turn(b, 37) * factor + a, (_turn(a, 25) + b) * factor, factor)
    if length > 64:
        return _long_fingerprint(word, length)
    a, b, c, d = word(0) * (K1 if length <= 32 else K2), word(8), word(-8) * factor, word(-16) * K2
    y = _turn(a + b, 43) + _turn(c, 30) + d
    z = _pair(y, a + _turn(b + K2, 18) + c, factor)
    if length <= 32:
        return z
    e, f, g, h = word(16) * factor, word(24), (y + word(-32)) * factor, (z + word(-24)) * factor
    return _pair(_turn(e + f, 43) + _turn(g, 30) + h, e + _turn(f + a, 18) + g, factor)


def _long_fingerprint(word: Any, length: int) -> Value:
    def weak(at: int, a: Value, b: Value) -> list[Value]:
        a, last = a + word(at), word(at + 24)
        more = a + word(at + 8) + word(at + 16)
        return [more + last, _turn(b + a + last, 21) + _turn(more, 44) + a]

    zero, y = p.constant(0, np.uint64), p.constant((81 * K1 + 113) % WORD, np.uint64)
    x, z, v, w = word(0) + 81 * K2 % WORD, _mix(y * K2 + 113) * K2, [zero, zero], [zero, zero]
    factor: Any = K1
    for at in [*range(0, (length - 1) // 64 * 64, 64), -64]:
        weight = 1
        if at < 0:  # the last 64 bytes, which may overlap those before
            factor, weight = ((z & 0xFF) << 1) + K1, 9
            v[0] = v[0] + w[0] + (length - 1) % 64
            w[0] = w[0] + (length - 1) % 64 + v[0]
        x = _turn(x + y + v[0] + word(at + 8), 37) * factor ^ w[1] * weight
        y = _turn(y + v[1] + word(at + 48), 42) * factor + v[0] * weight + word(at + 40)
        z = _turn(z + w[0], 33) * factor
        v, w = weak(at, v[1] * factor, x + w[0]), weak(at + 32, z + w[1], y + word(at + 16))
        x, z = z, x
    return _pair(_pair(v[0], w[0], factor) + _mix(y) * K0 + z, _pair(v[1], w[1], factor) + x, factor)
