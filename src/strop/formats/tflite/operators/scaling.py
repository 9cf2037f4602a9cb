"""A quantised tensor as a number of steps, and the ways back from steps to a stored tensor."""

from __future__ import annotations

from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.tflite.operators.layers import CLAMPS
from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.numbers.fixed_point import rescale, rescale_wide, round_half_away, short_multiplier
from strop.operators.numbers.quantized import centered, parameters, requantize_float, round_into, saturate
from strop.operators.tape import rounding


def is_quantized(x: Value) -> bool:
    return x.dtype.kind in "iu" and x.dtype.itemsize <= 2 and x.quantization is not None


def scales_of(x: Value) -> np.ndarray:
    """The float32 scale as a scalar, or a vector of one for each channel."""
    scales = parameters(x)[0]
    return scales if scales.ndim == 0 else scales.ravel()


def scale_of(x: Value) -> np.float32:
    """The one scale of a tensor. Kernels differ in where they widen it, and the last bit of a multiplier follows."""
    scales = scales_of(x)
    if scales.ndim or not 0 < scales < np.inf:
        raise ModelError(f"tensor {x.name!r} of {x.type} needs one positive scale, not {x.quantization}")
    return np.float32(scales)


def ratio(x: Value, output: Value) -> float:
    """A step of `x` in steps of `output`, in float64."""
    return float(scale_of(x)) / float(scale_of(output))


def zero_of(x: Value) -> int:
    zero, span = parameters(x)[1], np.iinfo(x.dtype)
    if zero.ndim or not span.min <= zero <= span.max:
        raise ModelError(f"tensor {x.name!r} of {x.type} needs one zero point within its type, not {x.quantization}")
    return int(zero)


def steps_of(x: Value) -> Value:
    """`x` less its zero point, as int32."""
    return centered(x, zero_of(x), np.int32)


def output_range(output: Value, activation: str) -> tuple[int, int]:
    """The stored values that a clamping activation leaves."""
    if activation not in CLAMPS:
        raise ModelError(f"a quantised layer cannot have a fused {activation}")
    span = np.iinfo(output.dtype)

    def stored(bound: int) -> int:
        return int(np.clip(round_half_away(bound / scale_of(output)) + zero_of(output), span.min, span.max))

    low, high = CLAMPS[activation]
    return span.min if low is None else stored(low), span.max if high is None else stored(high)


def store(steps: Value, output: Value, activation: str = "NONE") -> Value:
    """A number of the output's steps, as int32 or as a float to round to nearest-even, in the output's type."""
    zero, (low, high) = zero_of(output), output_range(output, activation)
    if steps.dtype.kind == "f":
        return round_into(steps, zero, output.dtype, low, high)
    return saturate(steps, output.dtype, low, high, zero)


def requantize(total: Value, scale: Any, output: Value, activation: str = "NONE") -> Value:
    """An integer total times a real scale, in the output's type, as the rounding in force has it."""
    if rounding() != "fast":
        # Ties up are cheaper, and differ only on negative totals.
        clamps_negatives = output_range(output, activation)[0] >= zero_of(output)
        return store(rescaled(total, scale, clamps_negatives), output, activation)
    if total.dtype == np.int64:  # the reference keeps so few bits of this scale that the true one is a step away
        multiplier, shift = short_multiplier(scale)
        scale = np.ldexp(multiplier, shift - 15)
    return requantize_float(total, scale, zero_of(output), output.dtype, *output_range(output, activation))


def requantize_sum(total: Value, x: Value, output: Value) -> Value:
    """A sum of a few steps of `x`, in the output's type. It gets the extra bits that ADD gives its operands."""
    scale = ratio(x, output)
    if rounding() == "fast":
        return requantize(total, scale, output)
    if rounding() == "micro":  # it starts from a stored 0, not from the zero point
        total = total - zero_of(x)
    # Totals that would overflow with those bits need none.
    fine, coarse = rescale(total << 19, scale / 2**19), rescale(total, scale)
    return store(p.where(abs(total) < 2**12, fine, coarse), output)


def rescaled(total: Value, scale: Any, ties_up: bool = False) -> Value:
    """The reference kernels' scaling of an int32 or int64 total, as int32."""
    return rescale_wide(total, scale) if total.dtype == np.int64 else rescale(total, scale, ties_up)


def product_scale(x: Value, weights: Value, output: Value) -> np.ndarray:
    """What a step of `x` times a step of `weights` is in steps of `output`."""
    return scales_of(weights).astype(np.float64) * scale_of(x) / scale_of(output)
