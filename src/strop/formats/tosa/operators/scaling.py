"""Fixed-point scaling and tables."""

from __future__ import annotations

import numpy as np

from strop.errors import ModelError
from strop.formats.tosa.operators.common import operator, scalar, unsigned
from strop.ir import Node, Value
from strop.operators import primitives as p
from strop.operators.numbers.fixed_functions import interpolate
from strop.operators.numbers.fixed_point import divide_by_power, shift_twice
from strop.operators.numbers.quantized import centered, saturate


@operator("rescale")
def rescale(node: Node, x: Value, multiplier: Value, shift: Value, input_zero: Value, output_zero: Value) -> Value:
    mode, dtype = node.attrs["rounding_mode"], node.output.dtype
    if mode not in ("SINGLE_ROUND", "DOUBLE_ROUND", "INEXACT_ROUND") or {x.dtype.kind, dtype.kind} - {"i", "u"}:
        raise ModelError(f"cannot rescale {x.dtype.name} to {dtype.name} with rounding {mode}")
    if node.attrs.get("input_unsigned"):
        x, input_zero = unsigned(x), unsigned(input_zero)
    if node.attrs.get("output_unsigned"):
        output_zero, dtype = unsigned(output_zero), np.dtype(f"u{dtype.itemsize}")
    if not node.attrs["per_channel"]:
        multiplier, shift = scalar(multiplier), scalar(shift)
    p.check((shift >= 0) & (shift <= 62), "a shift must be from 0 to 62")
    wide = np.promote_types(x.dtype, np.int32)
    steps, multiplier, shift = centered(x, scalar(input_zero), wide), p.cast(multiplier, wide), p.cast(shift, wide)
    if wide == np.int64:
        scaled = p.cast((steps * multiplier + (1 << shift >> 1)) >> shift, np.int32)
    else:
        clamps_negatives = output_zero.data is not None and output_zero.data.item() == np.iinfo(dtype).min
        scaled = _scale(steps, multiplier, shift, mode == "DOUBLE_ROUND", ties_up=clamps_negatives)
    return p.bitcast(saturate(scaled, dtype, zero_point=scalar(output_zero)), node.output.dtype)


def _scale(x: Value, multiplier: Value, shift: Value, double_round: bool, ties_up: bool) -> Value:
    """`x * multiplier / 2**shift`. Rounding twice is rounding at bit 31, and then away from zero, or just up."""
    if multiplier.data is None or shift.data is None:
        first = p.minimum(shift, 31) if double_round else shift
        return divide_by_power(p.mul_shift(x, multiplier, first), shift - first)
    if (multiplier.data == 2**30).all() and (shift.data <= 30).all():
        return x << (30 - shift)
    rest = np.maximum(shift.data - 31, 0) * double_round
    return shift_twice(x, multiplier.data, shift.data - rest, rest, ties_up)


@operator("table")
def table(node: Node, x: Value, entries: Value) -> Value:
    if (x.dtype, entries.shape) not in ((np.int8, (256,)), (np.int16, (513,))):
        raise ModelError(f"a table has 256 entries for int8 or 513 for int16, not {entries.type} for {x.dtype.name}")
    wide = p.cast(x, np.int32)
    if x.dtype == np.int8:
        return p.take(entries, wide + 128)
    return interpolate(p.cast(entries, np.int32), (wide >> 7) + 256, wide, 7)
