"""GGML's blocks of quantised weights. Each decoder takes [blocks, bytes] and gives a row of float32 for each block."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from strop.errors import ModelError
from strop.ir import Value
from strop.operators import primitives as p

Decoder = Callable[[Value], Value]

NONLINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32)
DOUBLED_FP4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.float32)
HALVED_POWERS = np.float32(2.0 ** np.arange(-128, 128))


def bit_fields(words: Value, bits: int) -> Value:
    """Each word along the last axis as its fields of `bits`, the lowest first."""
    count, rest = divmod(8 * words.dtype.itemsize, bits)
    if rest or count < 1:
        raise ModelError(f"{words.dtype.name} does not divide into fields of {bits} bits")
    fields = words[..., None] >> p.iota(count, words.dtype) * bits & 2**bits - 1
    return p.reshape(fields, (*words.shape[:-1], words.shape[-1] * count))


def _float(blocks: Value, start: int, size: int = 2) -> Value:
    digits = p.cast(blocks[:, start : start + size], f"u{size}") << p.iota(size, f"u{size}") * 8
    return p.cast(p.bitcast(p.reduce(digits, "sum", [1]), f"f{size}"), np.float32)


def _planes(data: Value, bits: int, run: int) -> Value:
    """From each run of bytes, the lowest fields of all of them, then the next, and so on."""
    rows, width = data.shape
    fields = p.reshape(bit_fields(data, bits), (rows, width // run, run, 8 // bits))
    return p.reshape(p.transpose(fields, (0, 1, 3, 2)), (rows, width * 8 // bits))


def _real(codes: Value, middle: int = 0) -> Value:
    return p.cast(codes, np.float32) - middle


def _signed(data: Value) -> Value:
    return _real(p.bitcast(data, np.int8))


def _in_parts(codes: Value, scales: Value, offsets: Value | None = None) -> Value:
    """Equal parts of each row, each times its scale and less its offset."""
    scaled = p.reshape(codes, (*scales.shape, codes.shape[1] // scales.shape[1])) * scales[..., None]
    return scaled if offsets is None else scaled - offsets[..., None]


def _fours(b: Value) -> Value:
    return _planes(b[:, -16:], 4, 16)


def _fives(b: Value) -> Value:
    return _fours(b) | bit_fields(b[:, -20:-16], 1) << 4


def _q2_k(b: Value) -> Value:
    scales, offsets = _float(b, 80) * _real(b[:, :16] & 15), _float(b, 82) * _real(b[:, :16] >> 4)
    return _in_parts(_real(_planes(b[:, 16:80], 2, 32)), scales, offsets)


def _q3_k(b: Value) -> Value:
    codes = _planes(b[:, 32:96], 2, 32) | _planes(b[:, :32], 1, 32) << 2
    scales = _planes(b[:, 96:104], 4, 8) | _planes(b[:, 104:108], 2, 4) << 4
    return _in_parts(_real(codes, 4), _float(b, 108) * _real(scales, 32))


def _q4_k(b: Value, fifth_bits: Value | int = 0) -> Value:
    def factors(start: int, own: Value, low: Value) -> Value:
        # Eight numbers of 6 bits: four in the low bits of their own bytes, and four in what is left over.
        return _float(b, start) * _real(p.concat([own & 63, low | own >> 6 << 4], 1))

    codes = _real(_planes(b[:, -128:], 4, 32) | fifth_bits)
    return _in_parts(codes, factors(0, b[:, 4:8], b[:, 12:16] & 15), factors(2, b[:, 8:12], b[:, 12:16] >> 4))


def _q6_k(b: Value) -> Value:
    codes = _planes(b[:, :128], 4, 64) | _planes(b[:, 128:192], 2, 32) << 4
    return _in_parts(_real(codes, 32), _float(b, 208) * _signed(b[:, 192:208]))


# The weights and the bytes in a block, and its decoder.
FORMATS: dict[str, tuple[int, int, Decoder]] = {
    "q4_0": (32, 18, lambda b: _float(b, 0) * _real(_fours(b), 8)),
    "q4_1": (32, 20, lambda b: _float(b, 0) * _real(_fours(b)) + _float(b, 2)),
    "q5_0": (32, 22, lambda b: _float(b, 0) * _real(_fives(b), 16)),
    "q5_1": (32, 24, lambda b: _float(b, 0) * _real(_fives(b)) + _float(b, 2)),
    "q8_0": (32, 34, lambda b: _float(b, 0) * _signed(b[:, 2:])),
    "q8_1": (32, 36, lambda b: _float(b, 0) * _signed(b[:, 4:])),
    "iq4_nl": (32, 18, lambda b: _float(b, 0) * p.take(NONLINEAR, _fours(b))),
    "mxfp4": (32, 17, lambda b: p.take(HALVED_POWERS, b[:, :1]) * p.take(DOUBLED_FP4, _fours(b))),
    "q2_k": (256, 84, _q2_k),
    "q3_k": (256, 110, _q3_k),
    "q4_k": (256, 144, _q4_k),
    "q5_k": (256, 176, lambda b: _q4_k(b, _planes(b[:, 16:48], 1, 32) << 4)),
    "q6_k": (256, 210, _q6_k),
    "q8_k": (256, 292, lambda b: _float(b, 0, 4) * _signed(b[:, 4:260])),
}
