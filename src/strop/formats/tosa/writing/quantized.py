"""Zero points and rescales."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from strop.formats.tosa.writing.rules import emit, rule, single
from strop.formats.writing.rules import peel, per_channel, uniform
from strop.ir import Node, Value
from strop.operators import primitives as p
from strop.operators.numbers import fixed_point
from strop.operators.numbers.quantized import bytes_under, constant_bytes, saturate
from strop.passes.rewrite import made_by


class Scaling(NamedTuple):
    """`x * multiplier / 2**shift`, as TOSA's rescale has it."""

    x: Value
    multiplier: np.ndarray
    shift: np.ndarray
    twice: bool = False


def flip(x: Value, dtype: DTypeLike) -> Value:
    """uint8 as the int8 that is 128 less, or back."""
    return emit("bitwise_xor", [x, p.constant(-128, np.int8)], dtype, x.shape)


def as_bytes(x: Value) -> tuple[Value, int] | None:
    """An int8 tensor and a zero point whose difference is `x`."""
    if x.data is not None:
        found = constant_bytes(x.data, np.int8)
        return (p.constant(found[0]), int(found[1])) if found and -128 <= found[1] <= 127 else None
    under = bytes_under(x)
    if under is None or (zero := uniform(under[1])) is None:
        return None
    return (under[0], zero) if under[0].dtype == np.int8 else (flip(under[0], np.int8), zero - 128)


def scaling_of(y: Value, ties_up: bool = False) -> Scaling | None:
    """The scaling by constants that gives `y`. With `ties_up`, the way in which negative ties go does not matter."""
    node = made_by(y, "mul_shift", "rescale")
    if node is None or y.dtype != np.int32 or (node.attrs.get("ties") == "up" and not ties_up):
        return None
    twice, (x, multiplier, shift, second) = node.op == "rescale", (*node.inputs, p.constant(0, np.int32))[:4]
    if x.shape != y.shape or shift.data is None or np.any((shift.data != 31) & (second.data != 0)):
        return None
    shift = shift + second
    if left := made_by(x, "shift_left"):  # part of the scale, unless it rounds twice
        inner, count = left.inputs
        if count.data is not None and inner.shape == x.shape and not np.any(count.data * second.data):
            x, shift = inner, shift - count
    multipliers, shifts = per_channel(multiplier, x), per_channel(shift, x)
    if multipliers is None or shifts is None or multipliers.min() < 0 or shifts.min() < 2 or shifts.max() > 62:
        return None
    # TOSA wants x below 2**(shift - 1), and a channel that is scaled to nothing may have a huge bias.
    multipliers, shifts = np.broadcast_arrays(multipliers, np.where(multipliers, shifts, 62))
    return Scaling(x, multipliers, shifts, twice)


def _rescale(scaling: Scaling, dtype: DTypeLike, output_zero: int = 0) -> Value:
    x, input_zero = as_bytes(scaling.x) or (scaling.x, 0)
    scale = p.constant(scaling.multiplier, np.int32), p.constant(scaling.shift, np.int8)
    return emit(
        "rescale",
        [x, *scale, single(input_zero, x.dtype), single(output_zero, dtype)],
        dtype,
        x.shape,
        scale32=True,
        rounding_mode="DOUBLE_ROUND" if scaling.twice else "SINGLE_ROUND",
        per_channel=scaling.shift.size > 1,
        input_unsigned=False,
        output_unsigned=False,
    )


@rule("saturate")
def saturated(node: Node, scaled: Value, zero_point: Value) -> Value | None:
    """A rescale, and a clamp if the range is narrower than the type's."""
    dtype, low, high, zero = node.output.dtype, node.attrs["low"], node.attrs["high"], uniform(zero_point)
    if dtype not in (np.int8, np.uint8, np.int16) or zero is None or (dtype == np.int16 and zero):
        return None
    span, scaling = np.iinfo(dtype), scaling_of(scaled, ties_up=low >= zero)
    if not (scaling and span.min <= low <= high <= span.max and span.min <= zero <= span.max):
        return None
    offset: Any = 128 if dtype == np.uint8 else 0
    y = _rescale(scaling, np.int8 if offset else dtype, zero - offset)
    if (low, high) != (span.min, span.max):
        y = emit("clamp", [y], y.dtype, y.shape, min_val=low - offset, max_val=high - offset)
    return flip(y, dtype) if offset else y


@rule("requantize")
def requantize_double(node: Node, total: Value, factor: Value, zero_point: Value) -> Value | None:
    """Bytes from an int32 total that is scaled in float64 and rounded away from zero, in integer arithmetic."""
    scale, zero, attrs = per_channel(factor, total), uniform(zero_point), node.attrs
    if (total.dtype, factor.dtype, attrs["ties"], node.output.dtype.itemsize) != (np.int32, np.float64, "away", 1):
        return None
    if scale is None or zero is None or not np.all((scale > 0) & (scale < 2**20)):
        return None
    steps = _round_exactly(total, scale, attrs["low"] - zero, attrs["high"] - zero)
    return saturate(steps, node.output.dtype, attrs["low"], attrs["high"], zero)


def _round_exactly(total: Value, scale: np.ndarray, low: int, high: int) -> Value:
    """Scale and round a total exactly as float64 would.

    A 31-bit multiplier nearly always steps at the same totals. Where it does not, a table corrects it.
    """
    multiplier, shift = fixed_point.quantize_multiplier(scale)
    levels = np.arange(low, high + 2)[:, None]
    edges = np.ceil((levels - 0.5) / scale).clip(2 - 2**31, 2**31 - 3) - 1  # the least total that gives each level
    for _ in range(2):
        edges += fixed_point.round_half_away(edges * scale) < levels
    edges = edges.astype(np.int32)
    at, below = (fixed_point.scale_once(p.constant(near[1:-1]), multiplier, shift).data for near in (edges, edges - 1))
    estimate = fixed_point.scale_once(total, multiplier, shift)
    if np.all((np.asarray(below) < levels[1:-1]) & (np.asarray(at) >= levels[1:-1])):
        return estimate
    estimate = p.clamp(estimate, low, high)
    places = (estimate - low) * scale.size + p.iota(scale.size)
    start, end = p.take(edges[:-1].ravel(), places), p.take(edges[1:].ravel(), places)
    return estimate + p.cast(total >= end, np.int32) - p.cast(total < start, np.int32)


@rule("rescale", "mul_shift")
def scale(node: Node, *_: Value) -> Value | None:
    """A rescale to int32, where `mul` with its one shift would not do."""
    scaling = scaling_of(node.output)
    return _rescale(scaling, np.int32) if scaling and (scaling.twice or scaling.shift.size > 1) else None


@rule("shift_left", "center", "sub", "cast")
def widen_bytes(node: Node, *_: Value) -> Value | None:
    """(bytes - zero point) << count -> rescale."""
    x, count = peel(node.output, "shift_left", 0)
    found = as_bytes(x) if x.dtype == np.int32 and 0 <= count <= 21 else None
    if found is None or not (count or found[1]):
        return None
    return _rescale(Scaling(x, np.array([2**30]), np.array([30 - count])), np.int32)
