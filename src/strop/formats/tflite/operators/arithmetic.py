"""Arithmetic, comparisons and logic on two tensors, which broadcast."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from strop.errors import ModelError
from strop.formats.tflite.operators.layers import activate, fused, refuse_fused
from strop.formats.tflite.operators.registry import FLOATS, INTEGERS, QUANTIZED, typed
from strop.formats.tflite.operators.scaling import (
    is_quantized,
    product_scale,
    requantize,
    requantize_sum,
    scale_of,
    steps_of,
    store,
)
from strop.ir import Node, Value
from strop.operators import primitives as p
from strop.operators.numbers import fixed_functions
from strop.operators.numbers.complex_numbers import complex_product
from strop.operators.numbers.fixed_point import divide_by_power, high_mul, quantize_multiplier, rescale
from strop.operators.overloads import floor_divide, floor_mod
from strop.operators.tape import rounding
from strop.operators.tensors.indexing import checked_divisor

Binary = Callable[[Value, Value], Value]


def add_or_subtract(combine: Binary, node: Node, a: Value, b: Value) -> Value:
    if not is_quantized(a):
        return activate(combine(a, b), fused(node))
    output = node.output
    if rounding() == "fast":
        terms = [p.cast(steps_of(x), np.float32) * (scale_of(x) / scale_of(output)) for x in (a, b)]
        return store(combine(*terms), output, fused(node))
    if shifts := _power_of_two_shifts(node, a, b):
        terms = [divide_by_power(steps_of(x), shift) for x, shift in zip((a, b), shifts)]
        return store(combine(*terms), output, fused(node))
    left, right, unit = _on_one_scale(a, b, 20 if a.dtype.itemsize == 1 else 15)
    return requantize(combine(left, right), unit / float(scale_of(output)), output, fused(node))


def _on_one_scale(a: Value, b: Value, bits: int) -> tuple[Value, Value, float]:
    """Both operands as int32 with `bits` more precision, and what one of their units is worth."""
    common = 2 * float(max(scale_of(a), scale_of(b)))

    def scaled(x: Value) -> Value:
        share = float(scale_of(x)) / common
        return steps_of(x) << bits - 1 if share == 0.5 and bits else rescale(steps_of(x) << bits, share)

    return scaled(a), scaled(b), common / 2**bits


def _power_of_two_shifts(node: Node, a: Value, b: Value) -> list[int]:
    """How far to shift each operand right, if LiteRT takes its int16 path for scales that are powers of two."""
    logs = [math.log2(scale_of(x)) for x in (a, b, node.output)]
    allowed = a.dtype == np.int16 and node.attrs["pot_scale_int16"] and rounding() == "reference"
    shifts = [round(logs[2]) - round(log) for log in logs[:2]]
    return shifts if allowed and min(shifts) == 0 and all(abs(log - round(log)) < 1e-3 for log in logs) else []


@typed("MUL", FLOATS, QUANTIZED, INTEGERS, "uint32 complex64")
def multiply(node: Node, a: Value, b: Value) -> Value:
    if a.dtype.kind == "c":
        refuse_fused(node)
        return complex_product(a, b)
    if not is_quantized(a):
        return activate(a * b, fused(node))
    total = steps_of(a) * steps_of(b)
    if node.output.dtype.itemsize < a.dtype.itemsize:  # Q0.15 operands and a Q0.7 result, whatever the scales say
        return store(divide_by_power((total + 2**14) >> 15, 8), node.output, fused(node))
    return requantize(total, product_scale(a, b, node.output), node.output, fused(node))


@typed("DIV", FLOATS, QUANTIZED, INTEGERS)
def divide(node: Node, a: Value, b: Value) -> Value:
    if not is_quantized(a):
        return activate(p.div(a, checked_divisor(b)), fused(node))
    top, bottom = steps_of(a), checked_divisor(steps_of(b))
    scale = float(scale_of(a)) / (float(scale_of(b)) * float(scale_of(node.output)))
    if rounding() == "fast":
        return store(p.cast(top, np.float32) * scale / p.cast(bottom, np.float32), node.output, fused(node))
    top = p.where(bottom < 0, -top, top)
    inverse, right = fixed_functions.reciprocal(abs(bottom))
    headroom = p.leading_zeros(top ^ (top >> 31)) - 1
    multiplier, shift = quantize_multiplier(scale)
    quotient = high_mul(high_mul(top << headroom, inverse), multiplier)
    return store(divide_by_power(quotient, p.maximum(right + headroom - int(shift), 0)), node.output, fused(node))


@typed("SQUARED_DIFFERENCE", FLOATS, "int8 int16", INTEGERS)
def squared_difference(node: Node, a: Value, b: Value) -> Value:
    if not is_quantized(a):
        return (a - b) * (a - b)
    left, right, unit = _on_one_scale(a, b, 7 if a.dtype.itemsize == 1 else 0)
    return requantize((left - right) * (left - right), unit * unit / float(scale_of(node.output)), node.output)


@typed("POW", FLOATS, INTEGERS)
def power(node: Node, base: Value, exponent: Value) -> Value:
    if exponent.dtype.kind == "i":
        p.check(exponent >= 0, "an integer power cannot have a negative exponent")
    return base**exponent


@typed("ADD_N", FLOATS, "int8", INTEGERS)
def add_n(node: Node, *terms: Value) -> Value:
    if not is_quantized(terms[0]):
        return reduce(p.add, terms)
    if any(term.quantization != terms[0].quantization for term in terms):
        raise ModelError("quantised terms must have one scale and zero point")
    return requantize_sum(reduce(p.add, map(steps_of, terms)), terms[0], node.output)


@typed("RIGHT_SHIFT", QUANTIZED, "uint16 uint32", INTEGERS)
def right_shift(node: Node, x: Value, count: Value) -> Value:
    return x >> p.clamp(count, 0, 8 * x.dtype.itemsize - 1)


def compare(test: Binary, node: Node, a: Value, b: Value) -> Value:
    """Quantised operands are compared as real numbers: bytes rounded to 1/256, and int16 on their common scale."""
    if not is_quantized(a):
        return test(a, b)
    if a.dtype.itemsize == 1:
        return test(*[rescale(steps_of(x) << 8, scale_of(x)) for x in (a, b)])
    left, right, _ = _on_one_scale(a, b, 14)
    return test(left, right)


def _plain(function: Binary) -> Callable[..., Value]:
    return lambda node, a, b: function(a, b)


_NUMBERS = (FLOATS, QUANTIZED, INTEGERS)
typed("ADD", *_NUMBERS)(partial(add_or_subtract, p.add))
typed("SUB", *_NUMBERS)(partial(add_or_subtract, p.sub))
typed("EQUAL", *_NUMBERS, "bool")(partial(compare, p.equal))
typed("NOT_EQUAL", *_NUMBERS, "bool")(partial(compare, p.not_equal))
typed("LESS", *_NUMBERS)(partial(compare, p.less))
typed("LESS_EQUAL", *_NUMBERS)(partial(compare, p.less_equal))
typed("GREATER", *_NUMBERS)(partial(compare, lambda a, b: a > b))
typed("GREATER_EQUAL", *_NUMBERS)(partial(compare, lambda a, b: a >= b))
typed("MAXIMUM", *_NUMBERS)(_plain(p.maximum))
typed("MINIMUM", *_NUMBERS)(_plain(p.minimum))
typed("FLOOR_DIV", *_NUMBERS)(_plain(lambda a, b: floor_divide(a, checked_divisor(b))))
typed("FLOOR_MOD", *_NUMBERS)(_plain(lambda a, b: floor_mod(a, checked_divisor(b))))
typed("ATAN2", FLOATS, "float64")(_plain(p.atan2))
typed("LOGICAL_AND", "bool")(_plain(p.bit_and))
typed("LOGICAL_OR", "bool")(_plain(p.bit_or))
typed("BITWISE_XOR", QUANTIZED, "uint16 uint32", INTEGERS)(_plain(p.bit_xor))
