"""Changes of quantisation, on their own and on the way into a concatenation."""

from __future__ import annotations

import numpy as np

from strop.errors import ModelError
from strop.formats.tflite.operators.layers import activate, fused, refuse_fused
from strop.formats.tflite.operators.registry import FLOATS, INTEGERS, QUANTIZED, typed
from strop.formats.tflite.operators.scaling import is_quantized, ratio, requantize, scale_of, steps_of, store, zero_of
from strop.formats.tflite.records import stored_type
from strop.formats.tflite.storage import PACKED, span_of
from strop.ir import Node, Value
from strop.operators import primitives as p
from strop.operators.numbers import fixed_point, quantized
from strop.operators.tape import rounding


@typed("QUANTIZE", FLOATS, QUANTIZED, "uint16 int32")
def quantize(node: Node, x: Value) -> Value:
    output, stored = node.output, stored_type(node.output)
    if x.dtype.kind != "f":
        return _requantized(x, output)
    scale, zero_point = quantized.parameters(x, output.quantization)
    steps = x * (1 / scale) if rounding() == "fast" else p.round_half_away(x / scale)
    return quantized.round_into(steps, zero_point, output.dtype, *(span_of(stored) if stored in PACKED else ()))


def _requantized(x: Value, output: Value) -> Value:
    if scale_of(x) != scale_of(output):
        scale = ratio(x, output)
        if output.dtype.itemsize > 2:  # more bits than float32 holds
            return store(fixed_point.rescale(steps_of(x), scale), output)
        return requantize(steps_of(x), scale, output)
    shift = zero_of(output) - zero_of(x)
    if x.dtype.itemsize == output.dtype.itemsize == 1 and shift == np.iinfo(output.dtype).min - np.iinfo(x.dtype).min:
        return p.bitcast(p.bitcast(x, np.uint8) ^ 0x80, output.dtype) if shift else x
    return store(steps_of(x), output)


@typed("DEQUANTIZE", "float16 bfloat16", QUANTIZED, "uint16", INTEGERS)
def dequantize(node: Node, x: Value) -> Value:
    return x if x.dtype.kind == "f" else quantized.dequantize(x)


@typed("FAKE_QUANT", FLOATS)
def fake_quant(node: Node, x: Value) -> Value:
    """Rounds to a grid over about [min, max], moved so that zero lies on it."""
    low, high, bits = np.float32(node.attrs["min"]), np.float32(node.attrs["max"]), node.attrs["num_bits"]
    if not (low < high and 2 <= bits <= 16):
        raise ModelError(f"cannot span [{low}, {high}] with {bits} bits")
    first, last = int(node.attrs["narrow_range"]), 2**bits - 1
    scale = (high - low) / (last - first)
    zero = int(np.clip(fixed_point.round_half_away(first - low / scale), first, last))
    low, high = (first - zero) * scale, (last - zero) * scale
    return p.round_half_away((p.clamp(x, low, high) - low) * (1 / scale)) * scale + low


@typed("CONCATENATION", FLOATS, QUANTIZED, INTEGERS, "uint16 uint32 bool")
def concatenation(node: Node, *parts: Value) -> Value:
    output = node.output
    joined = p.concat([_matched(part, output) for part in parts], node.attrs["axis"])
    if is_quantized(output):
        refuse_fused(node)
    return activate(joined, fused(node))


def _matched(x: Value, output: Value) -> Value:
    if not (is_quantized(x) and is_quantized(output)) or x.quantization == output.quantization:
        return x
    scale = scale_of(x) * (1 / scale_of(output))
    steps = p.cast(x, np.float32) * scale + -zero_of(x) * scale
    return store(steps if rounding() == "fast" else p.round_half_away(steps), output)
