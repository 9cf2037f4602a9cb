"""What the arithmetic builtins share: their types, fused activations, integer products and requantisation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from strop.errors import ModelError
from strop.formats.tflite.operators.registry import builtin
from strop.ir import Node, Value
from strop.operators import primitives as p
from strop.operators.fixed_point import rescale, rescale_wide, round_half_away, short_multiplier
from strop.operators.narrow_types import convert
from strop.operators.quantized import centered, parameters, requantize_float, round_into, saturate
from strop.operators.tape import rounding

F = TypeVar("F", bound=Callable[..., Any])
FLOATS, QUANTIZED, INTEGERS = "float32 float16 bfloat16", "int8 uint8 int16", "int32 int64"
CLAMPS = {"NONE": (None, None), "RELU": (0, None), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}


def typed(name: str, *types: str, operand: int = 0) -> Callable[[F], F]:
    """Register a builtin that takes these types as its main `operand`. It computes 16-bit floats in float32."""
    accepted = " ".join(types).split()

    def register(function: F) -> F:
        @builtin(name, types=" ".join(accepted))
        def checked(node: Node, *inputs: Any) -> Any:
            if inputs[operand].dtype.name not in accepted:
                raise ModelError(f"takes {', '.join(accepted)}, not {inputs[operand].dtype.name}")
            result = function(node, *[convert(x, np.float32) if x is not None and _is_half(x) else x for x in inputs])
            return _declared(result, node.output) if isinstance(result, Value) else result

        return function

    return register


def _declared(result: Value, output: Value) -> Value:
    if result.dtype == np.float32 and _is_half(output):
        return convert(result, output.dtype)
    if result.dtype != output.dtype:
        raise ModelError(f"gives {result.dtype.name}, but its output is declared as {output.dtype.name}")
    return result


def _is_half(x: Value) -> bool:
    return x.dtype.name in ("float16", "bfloat16")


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


def fused(node: Node) -> str:
    return node.attrs.get("fused_activation_function", "NONE")


def activate(x: Value, activation: str) -> Value:
    """A fused activation on floats or plain integers."""
    if activation == "TANH":
        return p.tanh(x)
    if activation == "SIGN_BIT":
        return p.cast(p.bitcast(x, np.int32) < 0, x.dtype)
    low, high = CLAMPS[activation]
    return p.clamp(x, None if x.dtype.kind == "u" else low, high)


def biased(total: Value, bias: Value | None) -> Value:
    if bias is None:
        return total
    if bias.dtype.kind == "i" and total.dtype.kind == "i":
        wide = np.promote_types(bias.dtype, total.dtype)
        total, bias = p.cast(total, wide), p.cast(bias, wide)
    return total + p.reshape(bias, [total.shape[-1]])


def output_range(output: Value, activation: str) -> tuple[int, int]:
    """The stored values that a clamping activation leaves."""
    if activation not in CLAMPS:
        raise ModelError(f"a quantised layer cannot have a fused {activation}")
    span = np.iinfo(output.dtype)
    low, high = (
        end
        if bound is None
        else np.clip(round_half_away(bound / scale_of(output)) + zero_of(output), span.min, span.max)
        for bound, end in zip(CLAMPS[activation], (span.min, span.max))
    )
    return int(low), int(high)


def store(steps: Value, output: Value, activation: str = "NONE") -> Value:
    """A number of the output's steps, as int32 or as a float to round to nearest-even, in the output's type."""
    zero, (low, high) = zero_of(output), output_range(output, activation)
    if steps.dtype.kind == "f":
        return round_into(steps, zero, output.dtype, low, high)
    return saturate(steps + zero if zero else steps, output.dtype, low, high)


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


def accumulate(
    product: Callable[..., Value], x: Value, weights: Value, bias: Value | None, wide: bool = False, axis: int = 0
) -> Value:
    """`product(x, weights, dtype=...)` of the centered operands, plus the bias: int64 if `wide`, else int32.

    `axis` is the weights' axis of output channels.
    """
    if x.dtype.kind not in "iu" or weights.dtype.kind not in "iu":
        raise ModelError(f"cannot multiply {x.dtype.name} by {weights.dtype.name} weights")
    fits = all(operand.dtype.itemsize == 1 or not parameters(operand)[1].any() for operand in (x, weights))
    a, b = (centered(operand, dtype=np.int16 if fits else np.int32) for operand in (x, weights))
    if not wide:
        return biased(product(a, b, dtype=np.int32), bias)
    # int64 lanes are slow, and known weights seldom need them.
    others = tuple(i for i in range(b.rank) if i != axis)
    small = fits and b.data is not None and abs(b.data.astype(np.int64)).sum(others).max(initial=0) < 2**16
    return biased(p.cast(product(a, b, dtype=np.int32 if small else np.int64), np.int64), bias)


def sums_wide(node: Node, x: Value, bias: Value | None) -> bool:
    """Whether a layer sums in int64: one on int16 does, unless its bias is int32."""
    narrow = node.attrs.get("quantized_bias_type") == "INT32" if bias is None else bias.dtype == np.int32
    return x.dtype.itemsize == 2 and not narrow
