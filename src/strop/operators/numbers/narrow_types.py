"""Conversions to and from the types that primitives only move: bfloat16, and floats and integers of 8 bits or fewer.

Each element fills one `ml_dtypes` item, in its low bits. Conversions are tables and bit arithmetic, so they run
natively and fuse with their neighbours.
"""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from strop.errors import ModelError
from strop.ir import Value
from strop.operators import primitives as p

PowerRounding = Literal["up", "down", "nearest"]
FRACTION_BITS, BIAS, MAGNITUDE = 23, 127, 0x7FFFFFFF  # of float32


def convert(x: Value, dtype: DTypeLike, saturate: bool = False, power_rounding: PowerRounding = "up") -> Value:
    """`p.cast` for every real type. Floats round to nearest-even and integers wrap.

    With `saturate`, what is too large for a float8 type becomes its largest number, not infinity or NaN.
    `power_rounding` is for float8_e8m0fnu, which holds only powers of two.
    """
    dtype = np.dtype(dtype)
    if x.dtype == dtype:
        return x
    x = widen(x)
    if p.is_native(dtype):
        return p.cast(x, dtype)
    if is_narrow_integer(dtype):
        if x.dtype.kind == "f":  # as in ml_dtypes, a float that does not fit becomes 0
            low, high = span(dtype)
            x = p.cast(p.where((x > low - 1) & (x < high + 1), x, 0), np.int32)
        bits = p.cast(x, np.uint8) & 2 ** _info(dtype).bits - 1
    elif dtype.name == "bfloat16":
        bits = _bfloat16_bits(_to_float32(x))
    elif dtype.name == "float8_e8m0fnu":
        bits = _power_bits(_to_float32(x), saturate, power_rounding)
    else:
        bits = _float_bits(_to_float32(x), dtype, saturate)
    return p.bitcast(p.cast(bits, f"u{dtype.itemsize}"), dtype)


def widen(x: Value) -> Value:
    """The same numbers in a type that primitives compute in: float32, int8 or uint8 if `x` is narrow."""
    if p.is_native(x.dtype):
        return x
    spare = 8 - _info(x.dtype).bits
    if is_narrow_integer(x.dtype):
        return p.bitcast(x, np.int8 if _info(x.dtype).min else np.uint8) << spare >> spare
    if x.dtype.name == "bfloat16":
        return p.bitcast(p.cast(p.bitcast(x, np.uint16), np.int32) << 16, np.float32)
    with np.errstate(invalid="ignore"):
        return p.take(np.arange(256, dtype=np.uint8).view(x.dtype).astype(np.float32), p.bitcast(x, np.uint8))


def is_narrow_integer(dtype: np.dtype) -> bool:
    return dtype.name in ("int2", "uint2", "int4", "uint4")


def bit_width(dtype: np.dtype) -> int:
    return 8 * dtype.itemsize if dtype.type.__module__ == "numpy" else int(_info(dtype).bits)


def span(dtype: DTypeLike) -> tuple[Any, Any]:
    """The least and greatest finite numbers of any real type."""
    info = _info(np.dtype(dtype))
    number = float if hasattr(info, "eps") else int
    return number(info.min), number(info.max)


def _info(dtype: np.dtype) -> Any:
    if dtype.kind in "cbOSU":
        raise ModelError(f"cannot convert to or from {dtype.name}")
    if dtype.kind in "iu":
        return np.iinfo(dtype)
    import ml_dtypes

    return ml_dtypes.iinfo(dtype) if is_narrow_integer(dtype) else ml_dtypes.finfo(dtype)


def _to_float32(x: Value) -> Value:
    """`x` as float32. float64 rounds to odd, so that rounding again gives what one rounding would."""
    single = p.cast(x, np.float32)
    if x.dtype != np.float64:
        return single
    back = p.cast(single, np.float64)
    toward_zero = p.bitcast(single, np.int32) - p.cast(abs(back) > abs(x), np.int32)
    return p.bitcast(toward_zero | p.cast(p.not_equal(back, x), np.int32), np.float32)


def _shift_to_even(bits: Value, count: int) -> Value:
    return (bits + (2 ** (count - 1) - 1) + (bits >> count & 1)) >> count


def _bfloat16_bits(x: Value) -> Value:
    bits = p.bitcast(x, np.int32)
    return p.where(p.equal(x, x), _shift_to_even(bits, 16), bits >> 16 | 0x40)


def _float_bits(x: Value, dtype: np.dtype, saturate: bool) -> Value:
    info, bits = _info(dtype), p.bitcast(x, np.int32)
    with np.errstate(all="ignore"):
        largest, infinity, nan, minus_zero = (
            np.array([info.max, np.inf, np.nan, -0.0], np.float32).astype(dtype).view(np.uint8)
        )
    normal = _shift_to_even(bits & MAGNITUDE, FRACTION_BITS - info.nmant) - (BIAS + info.minexp - 1 << info.nmant)
    subnormal = p.cast(p.round_even(abs(x) * (1 / float(info.smallest_subnormal))), np.int32)
    code = p.where(abs(x) < float(info.smallest_normal), subnormal, normal)
    code = p.where(code > int(largest), int(largest if saturate else infinity), code)
    negative = bits < 0 if minus_zero else (bits < 0) & (code > 0)
    code = p.where(negative, code | 1 << info.bits - 1, code)
    return p.where(p.equal(x, x), code, int(nan))


def _power_bits(x: Value, saturate: bool, rounding: PowerRounding) -> Value:
    carry = {"up": 2**FRACTION_BITS - 1, "nearest": 2 ** (FRACTION_BITS - 1), "down": 0}[rounding]
    least = 2.0**-BIAS  # has code 0, though float32 holds it as a subnormal
    code = p.where(abs(x) <= least, 0, ((p.bitcast(x, np.int32) & MAGNITUDE) + carry) >> FRACTION_BITS)
    code = p.minimum(code, 254) if saturate else p.where(abs(x) < least, 255, code)
    return p.where(p.equal(x, x), code, 255)
