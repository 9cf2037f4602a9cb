"""Stored integers of fewer than 8 bits, the first of them in the lowest bits of a byte."""

from __future__ import annotations

import numpy as np


def unpack_bits(octets: np.ndarray, bits: int, signed: bool = False) -> np.ndarray:
    """A uint8 for each field, or an int8 if the fields are `signed`."""
    if 8 % bits == 0:
        highest = octets[:, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
    else:
        stream = np.unpackbits(octets, count=8 * len(octets) // bits * bits, bitorder="little")
        highest = np.packbits(stream.reshape(-1, bits), axis=1, bitorder="little") << 8 - bits
    return highest.ravel().view(np.int8 if signed else np.uint8) >> 8 - bits


def pack_bits(data: np.ndarray, bits: int) -> bytes:
    """`bits` divides 8."""
    codes = data.astype(np.int8).view(np.uint8).ravel() & (1 << bits) - 1
    codes = np.pad(codes, (0, -codes.size % (8 // bits))).reshape(-1, 8 // bits)
    return np.bitwise_or.reduce(codes << np.arange(0, 8, bits, dtype=np.uint8), axis=1).tobytes()
