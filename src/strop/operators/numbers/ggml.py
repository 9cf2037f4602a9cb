"""GGML's blocks of quantised weights, as GGUF and Circle files hold them.

A format's reader takes [blocks, bytes] and finds the fields of each block, without multiplying them out.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.numbers import block_quantized
from strop.operators.numbers.block_quantized import BlockArrays
from strop.operators.replay import compute

NONLINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
DOUBLED_FP4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])
HALVED_POWERS = np.float32(2.0 ** np.arange(-128, 128))
FIFTH_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], 1, bitorder="little") << 4  # for each byte
CHUNK = 1 << 21  # weights that are unpacked at a time


class Fields(NamedTuple):
    """The operands of `block_quantized.dequantize`, with a row for each block and a byte for each code."""

    codes: Value
    scales: Value
    offsets: Value | None = None
    scale_units: Value | None = None
    offset_units: Value | None = None


class Format(NamedTuple):
    weights: int  # in a block
    size: int  # of a block, in bytes
    bits: int  # that hold a code in memory
    zero: int  # the code that stands for 0
    read: Callable[[Value], Fields]

    def decode(self, blocks: Value) -> Value:
        """A row of float32 for each block."""
        codes, scales, offsets, scale_units, offset_units = self.operands(blocks)
        zero = p.constant(self.zero, np.uint8)
        return block_quantized.expanded(codes, scales, zero, offsets, scale_units, offset_units, bits=8)

    def unpack(self, rows: np.ndarray) -> BlockArrays:
        """A matrix whose rows, given as bytes, are whole blocks. Its codes stay as small as they are."""
        count = max(CHUNK * self.size // (self.weights * rows.shape[1]), 1)
        parts = [self._unpack_rows(rows[start : start + count]) for start in range(0, len(rows), count)]
        codes, scales, *rest = (np.concatenate(each) if each[0].ndim else each[0] for each in zip(*parts))
        return BlockArrays(codes, scales, np.array(self.zero, np.uint8), *rest)

    def _unpack_rows(self, rows: np.ndarray) -> list[np.ndarray]:
        fields = compute(self.operands, rows.reshape(-1, self.size))
        codes, *rest = (each.reshape(len(rows), -1) if each.ndim else each for each in fields)
        return [block_quantized.packed(codes, self.bits), *rest]

    def operands(self, blocks: Value) -> list[Value]:
        codes, scales, *rest = self.read(blocks)
        absent = [p.constant(number, np.float32) for number in (0, 1, 1)]
        return [codes, scales, *[default if given is None else given for given, default in zip(rest, absent)]]


def _float(blocks: Value, start: int, size: int = 2) -> Value:
    digits = [p.cast(blocks[:, start + i : start + i + 1], f"u{size}") << 8 * i for i in range(size)]
    return p.cast(p.bitcast(sum(digits[1:], digits[0]), f"f{size}"), np.float32)


def _planes(data: Value, bits: int, run: int) -> Value:
    """From each run of bytes, the lowest fields of all of them, then the next, and so on."""
    rows, width = data.shape
    runs = p.reshape(data, (rows, width // run, run))
    fields = p.concat([runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)], 2)
    return p.reshape(fields, (rows, width * 8 // bits))


def _small(numbers: Value) -> Value:
    return p.bitcast(numbers, np.int8)


def _fours(blocks: Value) -> Value:
    return _planes(blocks[:, -16:], 4, 16)


def _fives(blocks: Value) -> Value:
    fifths = p.take(FIFTH_BITS, blocks[:, -20:-16])
    return _fours(blocks) | p.reshape(fifths, (blocks.shape[0], 32))


def _looked_up(table: np.ndarray, zero: int, blocks: Value) -> Value:
    return p.take((table + zero).astype(np.uint8), _fours(blocks))


def _q2_k(blocks: Value) -> Fields:
    scales, offsets = _small(blocks[:, :16] & 15), _small(blocks[:, :16] >> 4)
    return Fields(_planes(blocks[:, 16:80], 2, 32), scales, offsets, _float(blocks, 80), -_float(blocks, 82))


def _q3_k(blocks: Value) -> Fields:
    codes = _planes(blocks[:, 32:96], 2, 32) | _planes(blocks[:, :32], 1, 32) << 2
    scales = _planes(blocks[:, 96:104], 4, 8) | _planes(blocks[:, 104:108], 2, 4) << 4
    return Fields(codes, _small(scales) - 32, scale_units=_float(blocks, 108))


def _q4_k(blocks: Value) -> Fields:
    def sixes(own: Value, low: Value) -> Value:
        # Eight numbers of 6 bits: four in the low bits of their own bytes, and four in what is left over.
        return _small(p.concat([own & 63, low | own >> 6 << 4], 1))

    scales, offsets = sixes(blocks[:, 4:8], blocks[:, 12:16] & 15), sixes(blocks[:, 8:12], blocks[:, 12:16] >> 4)
    return Fields(_planes(blocks[:, -128:], 4, 32), scales, offsets, _float(blocks, 0), -_float(blocks, 2))


def _q5_k(blocks: Value) -> Fields:
    fields = _q4_k(blocks)
    return fields._replace(codes=fields.codes | _planes(blocks[:, 16:48], 1, 32) << 4)


def _q6_k(blocks: Value) -> Fields:
    codes = _planes(blocks[:, :128], 4, 64) | _planes(blocks[:, 128:192], 2, 32) << 4
    return Fields(codes, _small(blocks[:, 192:208]), scale_units=_float(blocks, 208))


FORMATS = {
    "q4_0": Format(32, 18, 4, 8, lambda b: Fields(_fours(b), _float(b, 0))),
    "q4_1": Format(32, 20, 4, 0, lambda b: Fields(_fours(b), _float(b, 0), _float(b, 2))),
    "q5_0": Format(32, 22, 5, 16, lambda b: Fields(_fives(b), _float(b, 0))),
    "q5_1": Format(32, 24, 5, 0, lambda b: Fields(_fives(b), _float(b, 0), _float(b, 2))),
    "q8_0": Format(32, 34, 8, 128, lambda b: Fields(b[:, 2:] ^ 128, _float(b, 0))),
    "q8_1": Format(32, 36, 8, 128, lambda b: Fields(b[:, 4:] ^ 128, _float(b, 0))),
    "iq4_nl": Format(32, 18, 8, 128, lambda b: Fields(_looked_up(NONLINEAR, 128, b), _float(b, 0))),
    "mxfp4": Format(32, 17, 5, 16, lambda b: Fields(_looked_up(DOUBLED_FP4, 16, b), p.take(HALVED_POWERS, b[:, :1]))),
    "q2_k": Format(256, 84, 2, 0, _q2_k),
    "q3_k": Format(256, 110, 4, 4, _q3_k),
    "q4_k": Format(256, 144, 4, 0, _q4_k),
    "q5_k": Format(256, 176, 5, 0, _q5_k),
    "q6_k": Format(256, 210, 6, 32, _q6_k),
    "q8_k": Format(256, 292, 8, 128, lambda b: Fields(b[:, 4:260] ^ 128, _float(b, 0, 4))),
}
