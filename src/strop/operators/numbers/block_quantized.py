"""Numbers of 2, 4 or 8 bits with a scale for each block along the last axis.

They stay the one primitive `dequantize`, which does not fold, until a product or a gather has had the chance to read
the codes themselves. What is left is then `expanded`.
"""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.ir import TensorType, Value
from strop.ir.dims import ceil_div
from strop.operators import primitives as p
from strop.operators.numbers.ggml import bit_fields
from strop.operators.registry import PRIMITIVES, Primitive, apply, is_zero
from strop.operators.replay import compute

BITS = (2, 4, 8)


def dequantize(codes: Value, scales: Value, zeros: Any, offsets: Any = 0, *, bits: int) -> Value:
    """float32 `(code - zero) * scale + offset`.

    `codes` are unsigned bytes with the first code in the lowest bits, or the signed ones of `rounded`. `zeros` have
    their type. `zeros` and `offsets` are scalars, or have an element for each block as `scales` does.
    """
    operands = _parameter(scales, np.float32, False), _parameter(zeros, codes.dtype), _parameter(offsets, np.float32)
    return apply("dequantize", codes, *operands, bits=bits)


def expanded(codes: Value, scales: Value, zeros: Value, offsets: Value, *, bits: int) -> Value:
    """`dequantize` in other primitives."""
    numbers = codes if bits == 8 else bit_fields(codes, bits)
    blocks = p.reshape(numbers, (*scales.shape, numbers.shape[-1] // scales.shape[-1]))
    zeros, offsets = (each[..., None] if each.rank else each for each in (zeros, offsets))
    result = (p.cast(blocks, np.float32) - p.cast(zeros, np.float32)) * scales[..., None]
    return p.reshape(result if is_zero(offsets) else result + offsets, numbers.shape)


def from_integers(numbers: np.ndarray, scales: np.ndarray, zeros: Any, block: int, offsets: Any = 0) -> Value | None:
    """Constant integers in as few bits as hold them and their zero points, if 8 do. The last block may be short."""
    length, zeros = numbers.shape[-1], np.asarray(zeros)
    block, low, high = min(block, length), min(numbers.min(), zeros.min()), max(numbers.max(), zeros.max())
    spans = [(bits, least) for bits in BITS for least in (0, -(1 << bits - 1)) if block * bits % 32 == 0]
    for bits, least in spans:
        if least <= low and high < least + (1 << bits):
            codes = numbers.astype(np.uint8) + np.uint8(-least)
            codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -length % block)]) if length % block else codes
            packed = reduce(np.bitwise_or, [codes[..., i :: 8 // bits] << i * bits for i in range(8 // bits)])
            zeros = zeros.astype(np.int16) - least
            return dequantize(p.constant(packed), p.constant(scales), zeros, offsets, bits=bits)[..., :length]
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


def _parameter(given: Any, dtype: Any, may_be_scalar: bool = True) -> Value:
    value = p.cast(given, dtype) if isinstance(given, Value) else p.constant(given, dtype)
    is_uniform = value.data is not None and value.data.size and (value.data == value.data.flat[0]).all()
    return p.constant(value.data.flat[0]) if may_be_scalar and is_uniform and value.data is not None else value


def _type(codes: TensorType, scales: TensorType, zeros: TensorType, offsets: TensorType, bits: int) -> TensorType:
    if bits not in BITS or codes.dtype not in ((np.uint8, np.int8) if bits == 8 else (np.uint8,)):
        raise ModelError(f"{codes} cannot hold codes of {bits} bits")
    length = codes.shape[-1] * (8 // bits)
    fits = codes.shape[:-1] == scales.shape[:-1] and scales.shape[-1] != 0 and length % scales.shape[-1] == 0
    if not fits or any(each.shape not in ((), scales.shape) for each in (zeros, offsets)):
        raise ModelError(f"scales {scales} and zero points {zeros} do not suit codes {codes} of {bits} bits")
    return TensorType(np.float32, (*codes.shape[:-1], length))


def _compute(*arrays: np.ndarray, bits: int) -> np.ndarray:
    return compute(lambda *operands: [expanded(*operands, bits=bits)], *arrays)[0]


PRIMITIVES["dequantize"] = Primitive("dequantize", _type, _compute, folds=False)
