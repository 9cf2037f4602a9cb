"""Finding zero points and rescales again in decomposed integer arithmetic."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from strop.formats.tosa.writing.rules import emit, rule, single
from strop.formats.writing.rules import operands, peel, per_channel
from strop.ir import Node, Value
from strop.operators import fixed_point
from strop.operators import primitives as p
from strop.operators.activations import round_half_away
from strop.operators.quantized import saturate
from strop.operators.registry import apply

ROUNDING_STEPS = ("add", "shift_right")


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
        low, high = int(x.data.min()), int(x.data.max())
        zero = 0 if low >= -128 and high <= 127 else max(-128 - low, -128)
        fits = zero <= min(127 - high, 127)
        return (p.constant(x.data.astype(np.int64) + zero, np.int8), zero) if fits else None
    if x.dtype.kind not in "iu":
        return None
    if x.producer and x.op in ("transpose", "reshape") and x.dtype.itemsize > 1:  # move the bytes instead
        found = as_bytes(x.producer.inputs[0])
        return found and (apply(x.producer.op, found[0], **x.producer.attrs), found[1])
    source, zero = peel(_unwidened(x), "sub", 0)
    if source.dtype.itemsize == 1 or source.dtype.kind == "u":  # the subtraction would wrap
        source, zero = x, 0
    source = _unwidened(source)
    if source.dtype not in (np.int8, np.uint8) or not np.iinfo(source.dtype).min <= zero <= np.iinfo(source.dtype).max:
        return None
    return (source, zero) if source.dtype == np.int8 else (flip(source, np.int8), zero - 128)


def _unwidened(x: Value) -> Value:
    """`x` before the casts that changed no number."""
    while True:
        (source,) = operands(x, "cast") or operands(x, "annotate") or [None]
        if source is None or source.dtype.kind not in "iu" or not np.can_cast(source.dtype, x.dtype):
            return x
        x = source


def scaling_of(y: Value, ties_up: bool = False) -> Scaling | None:
    """The scaling that gives `y`, if it is a `mul_shift` by constants, perhaps with a `divide_by_power` after it."""
    product, right = y, p.constant(0, np.int32)
    for _ in range(8):
        if product.producer is None or product.op not in ROUNDING_STEPS:
            break
        first, second = product.producer.inputs
        right = right + second if product.op == "shift_right" and second.data is not None else right
        product = first
    if (
        product.op != "mul_shift"
        or y.dtype != np.int32
        or not _same(fixed_point.divide_by_power(product, right.data, ties_up), y)
    ):
        return None
    x, multiplier, shift = operands(product, "mul_shift")
    twice = y is not product
    if x.shape != y.shape or shift.data is None or (twice and (shift.data != 31).any()):
        return None
    shift = shift + right
    for inner, left in filter(None, [operands(x, "shift_left")]):  # part of the scale, unless it rounds twice
        if left.data is not None and inner.shape == x.shape and not np.any(left.data * right.data):
            x, shift = inner, shift - left
    multipliers, shifts = per_channel(multiplier, x), per_channel(shift, x)
    if multipliers is None or shifts is None or multipliers.min() < 0 or shifts.min() < 2 or shifts.max() > 62:
        return None
    # TOSA wants x below 2**(shift - 1), and a channel that is scaled to nothing may have a huge bias.
    multipliers, shifts = np.broadcast_arrays(multipliers, np.where(multipliers, shifts, 62))
    return Scaling(x, multipliers, shifts, twice)


def _same(a: Value, b: Value) -> bool:
    """Whether two elementwise expressions are alike down to the values that they share."""
    if a is b or (a.data is not None and b.data is not None):
        return a is b or (a.size in (1, b.size) and bool(np.all(a.data == b.data)))
    if not (a.producer and b.producer and a.op == b.op and a.dtype == b.dtype):
        return False
    return all(map(_same, a.producer.inputs, b.producer.inputs))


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


@rule("cast")
def requantize(node: Node, held: Value) -> Value | None:
    """cast(clamp(scaled + zero point)) -> rescale, and a clamp if the range is narrower than the type's."""
    dtype = node.output.dtype
    if dtype not in (np.int8, np.uint8, np.int16):
        return None
    total, high = peel(held, "minimum", np.inf)
    total, low = peel(total, "maximum", -np.inf)
    scaled, zero = peel(total, "add", 0)
    # The two ways of rounding ties differ only below zero, which the clamp may hide.
    span, scaling = np.iinfo(dtype), scaling_of(scaled) or (low >= zero and scaling_of(scaled, ties_up=True))
    if not (scaling and span.min <= low <= high <= span.max and span.min <= zero <= span.max):
        return None
    if dtype == np.int16 and zero:
        return None
    offset: Any = 128 * (dtype == np.uint8)
    y = _rescale(scaling, np.int8 if offset else dtype, zero - offset)
    if (low, high) != (span.min, span.max):
        y = emit("clamp", [y], y.dtype, y.shape, min_val=low - offset, max_val=high - offset)
    return flip(y, dtype) if offset else y


@rule("cast")
def requantize_float64(node: Node, x: Value) -> Value | None:
    """Bytes from an int32 total that is scaled in float64 and rounded away from zero, in integer arithmetic."""
    steps, zero = peel(x, "add", 0)
    for op in ("cast", "round_even"):
        (steps,) = operands(steps, op) or [steps]
    steps, high = peel(steps, "minimum")
    steps, low = peel(steps, "maximum")
    scaled, _ = operands((operands(steps, "trunc") or [steps])[0], "add") or [steps, steps]
    wide, factor = operands(scaled, "mul") or [scaled, scaled]
    (total,) = operands(wide, "cast") or [wide]
    scale = per_channel(factor, total)
    if (total.dtype, wide.dtype, node.output.dtype.itemsize) != (np.int32, np.float64, 1) or None in (low, high):
        return None
    if scale is None or not np.all((scale > 0) & (scale < 2**20)) or not _same(round_half_away(scaled), steps):
        return None
    low, high = int(low), int(high)
    return saturate(_round_exactly(total, scale, low, high) + zero, node.output.dtype, low + zero, high + zero)


def _round_exactly(total: Value, scale: np.ndarray, low: int, high: int) -> Value:
    """A 31-bit multiplier nearly always steps at the same totals. Where it does not, a table corrects it."""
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


@rule("shift_right", "mul_shift")
def scale(node: Node, *_: Value) -> Value | None:
    """A rescale to int32, where `mul` with its one shift would not do."""
    scaling = scaling_of(node.output)
    return _rescale(scaling, np.int32) if scaling and (scaling.twice or scaling.shift.size > 1) else None


@rule("shift_left", "sub", "cast")
def widen_bytes(node: Node, *_: Value) -> Value | None:
    """(bytes - zero point) << count -> rescale."""
    x, count = peel(node.output, "shift_left", 0)
    found = as_bytes(x) if x.dtype == np.int32 and 0 <= count <= 21 else None
    if found is None or not (count or found[1]):
        return None
    return _rescale(Scaling(x, np.array([2**30]), np.array([30 - count])), np.int32)
