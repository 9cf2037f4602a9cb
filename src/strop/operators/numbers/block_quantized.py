"""Numbers of 2 to 8 bits with a scale for each block along the last axis.

They stay the one primitive `dequantize`, which does not fold, until a product or a gather has had the chance to read
the codes themselves. What is left is then `expanded`.

A row of codes is bytes, with the first code in the lowest bits. Codes of 5 or 6 bits lie in two such planes: the row
has the low 4 bits of every code, and then the high bits of every code.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from strop.errors import ModelError
from strop.ir import TensorType, Value
from strop.ir.dims import ceil_div
from strop.operators import primitives as p
from strop.operators.registry import PRIMITIVES, Primitive, apply, is_zero
from strop.operators.replay import compute

BITS = (2, 4, 8)  # those that lie in one plane
PLANES = {2: (2,), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}


class BlockArrays(NamedTuple):
    """The operands of `dequantize`, where they are constant."""

    codes: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray
    offsets: np.ndarray
    scale_units: np.ndarray
    offset_units: np.ndarray


def dequantize(
    codes: Value, scales: Any, zeros: Any, offsets: Any = 0, scale_units: Any = 1, offset_units: Any = 1, *, bits: int
) -> Value:
    """float32 `(code - zero) * (scale * scale_unit) + offset * offset_unit`.

    `codes` are unsigned bytes, or the signed ones of `rounded`. `zeros` have their type. `zeros` and `offsets` are
    scalars, or have an element for each block as `scales` does. Scales and offsets may be int8, with a unit for each
    group of blocks.
    """
    operands = [_numbers(scales), _scalar_if_uniform(_typed(zeros, codes.dtype)), _scalar_if_uniform(_numbers(offsets))]
    units = [_typed(each, np.float32) for each in (scale_units, offset_units)]
    return apply("dequantize", codes, *operands, *units, bits=bits)


def expanded(
    codes: Value, scales: Value, zeros: Value, offsets: Value, scale_units: Value, offset_units: Value, *, bits: int
) -> Value:
    """`dequantize` in other primitives."""
    numbers = _unpacked(codes, bits)
    blocks = p.reshape(numbers, (*scales.shape, numbers.shape[-1] // scales.shape[-1]))

    def for_each_code(x: Value, units: Value | None = None) -> Value:
        real = p.cast(x, np.float32) if units is None else _in_units(p.cast(x, np.float32), units, scales)
        return real[..., None] if real.rank else real

    result = (p.cast(blocks, np.float32) - for_each_code(zeros)) * for_each_code(scales, scale_units)
    return p.reshape(result if is_zero(offsets) else result + for_each_code(offsets, offset_units), numbers.shape)


def bit_fields(words: Value, bits: int) -> Value:
    """Each word along the last axis as its fields of `bits`, the lowest first."""
    count, rest = divmod(8 * words.dtype.itemsize, bits)
    if rest or count < 1:
        raise ModelError(f"{words.dtype.name} does not divide into fields of {bits} bits")
    fields = words[..., None] >> p.iota(count, words.dtype) * bits & 2**bits - 1
    return p.reshape(fields, (*words.shape[:-1], words.shape[-1] * count))


def planes_of(codes: Any, bits: int) -> list[Any]:
    """The low plane of an array or a value of codes, and the high one if there is one."""
    if len(PLANES[bits]) == 1:
        return [codes]
    middle = codes.shape[-1] * 4 // bits
    return [codes[..., :middle], codes[..., middle:]]


def packed(numbers: np.ndarray, bits: int) -> np.ndarray:
    """The codes of `dequantize`, from a byte for each."""
    if len(PLANES[bits]) > 1:
        return np.concatenate([_packed_plane(numbers & 15, 4), _packed_plane(numbers >> 4, bits - 4)], -1)
    return _packed_plane(numbers, bits)


def from_integers(numbers: np.ndarray, scales: np.ndarray, zeros: Any, block: int, offsets: Any = 0) -> Value | None:
    """Constant integers in as few bits as hold them and their zero points, if 8 do. The last block may be short."""
    length, zeros = numbers.shape[-1], np.asarray(zeros)
    block, low, high = min(block, length), min(numbers.min(), zeros.min()), max(numbers.max(), zeros.max())
    spans = [(bits, least) for bits in BITS for least in (0, -(1 << bits - 1)) if block * bits % 32 == 0]
    for bits, least in spans:
        if least <= low and high < least + (1 << bits):
            codes = numbers.astype(np.uint8) + np.uint8(-least)
            codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -length % block)]) if length % block else codes
            zeros = zeros.astype(np.int16) - least
            return dequantize(p.constant(packed(codes, bits)), scales, zeros, offsets, bits=bits)[..., :length]
    return None


def rounded(x: Value, block: int) -> Value:
    """float32 rounded to bytes, with the largest of each block at 127, as a product may then multiply integers."""
    count = ceil_div(x.shape[-1], block)
    blocks = p.reshape(padded(x, count * block), (*x.shape[:-1], count, block))
    largest = p.reduce(abs(blocks), "max", [-1], keepdims=False)
    factor = p.where(largest > 2.0**-120, 127 / largest, 0.0)
    codes = p.cast(p.cast(p.round_even(p.clamp(blocks * factor[..., None], -127.0, 127.0)), np.int32), np.int8)
    return dequantize(p.reshape(codes, (*x.shape[:-1], count * block)), largest / 127, 0, bits=8)[..., : x.shape[-1]]


def padded(x: Value, length: Any) -> Value:
    return p.pad(x, [(0, 0)] * (x.rank - 1) + [(0, length - x.shape[-1])])


def _packed_plane(fields: np.ndarray, bits: int) -> np.ndarray:
    """Neighbouring bytes merge in pairs until they are full."""
    while bits < 8:
        pairs = np.ascontiguousarray(fields).view("<u2")
        fields, bits = (pairs | pairs >> 8 - bits).astype(np.uint8), 2 * bits
    return fields


def _unpacked(codes: Value, bits: int) -> Value:
    if bits == 8:
        return codes
    low, *high = (bit_fields(plane, size) for plane, size in zip(planes_of(codes, bits), PLANES[bits]))
    return low | high[0] << 4 if high else low


def _in_units(x: Value, units: Value, scales: Value) -> Value:
    if units.rank == 0:
        return x if units.data == 1 else x * units
    groups = p.reshape(p.broadcast_to(x, scales.shape), (*units.shape, scales.shape[-1] // units.shape[-1]))
    return p.reshape(groups * units[..., None], scales.shape)


def _typed(given: Any, dtype: Any) -> Value:
    return p.cast(given, dtype) if isinstance(given, Value) else p.constant(given, dtype)


def _numbers(given: Any) -> Value:
    """Scales or offsets: int8 if they are, else float32."""
    is_small = isinstance(given, Value | np.ndarray) and given.dtype == np.int8
    return _typed(given, np.int8 if is_small else np.float32)


def _scalar_if_uniform(value: Value) -> Value:
    data = value.data
    return p.constant(data.flat[0]) if data is not None and data.size and (data == data.flat[0]).all() else value


def _type(
    codes: TensorType, scales: TensorType, zeros: TensorType, offsets: TensorType, *units: TensorType, bits: int
) -> TensorType:
    if bits not in PLANES or codes.dtype not in ((np.uint8, np.int8) if bits == 8 else (np.uint8,)):
        raise ModelError(f"{codes} cannot hold codes of {bits} bits")
    length = codes.shape[-1] * 8 // bits

    def divides(parts: TensorType, count: Any) -> bool:
        return codes.shape[:-1] == parts.shape[:-1] and parts.shape[-1] != 0 and count % parts.shape[-1] == 0

    fits = divides(scales, length) and all(each.shape == () or divides(each, scales.shape[-1]) for each in units)
    if not fits or any(each.shape not in ((), scales.shape) for each in (zeros, offsets)):
        raise ModelError(f"scales {scales} and zero points {zeros} do not suit codes {codes} of {bits} bits")
    return TensorType(np.float32, (*codes.shape[:-1], length))


def _compute(*arrays: np.ndarray, bits: int) -> np.ndarray:
    return compute(lambda *operands: [expanded(*operands, bits=bits)], *arrays)[0]


PRIMITIVES["dequantize"] = Primitive("dequantize", _type, _compute, folds=False)
