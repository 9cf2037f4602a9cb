"""Elementwise operators, reductions and arithmetic on shapes. Operands of unequal rank broadcast as in NumPy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from strop.formats.tosa.operators.common import (
    ignores_nan,
    operator,
    reduce_extreme,
    refuse_unless_zero,
    scalar,
    unsigned,
)
from strop.ir import Node, Value
from strop.operators import primitives as p
from strop.operators.layers.activations import rsqrt
from strop.operators.numbers.narrow_types import convert, widen
from strop.operators.numbers.quantized import saturate
from strop.operators.registry import is_zero
from strop.operators.tensors.indexing import checked_divisor
from strop.operators.tensors.reductions import argmax, argmin

PLAIN: dict[str, Callable[..., Value]] = {
    "abs": p.absolute,
    "add": p.add,
    "add_shape": p.add,
    "bitwise_and": p.bit_and,
    "bitwise_not": p.bit_not,
    "bitwise_or": p.bit_or,
    "bitwise_xor": p.bit_xor,
    "ceil": p.ceil,
    "clz": p.leading_zeros,
    "cos": p.cos,
    "div_ceil_shape": lambda a, b: p.div(a + b - 1, b),
    "div_floor_shape": p.div,
    "equal": p.equal,
    "erf": p.erf,
    "exp": p.exp,
    "floor": p.floor,
    "greater": lambda a, b: a > b,
    "greater_equal": lambda a, b: a >= b,
    "intdiv": lambda a, b: p.div(a, checked_divisor(b)),
    "log": p.log,
    "logical_and": p.bit_and,
    "logical_left_shift": p.shift_left,
    "logical_not": p.bit_not,
    "logical_or": p.bit_or,
    "logical_right_shift": lambda a, b: p.bitcast(unsigned(a) >> unsigned(b), a.dtype),
    "logical_xor": p.bit_xor,
    "max_shape": p.maximum,
    "min_shape": p.minimum,
    "mod_shape": p.rem,
    "mul_shape": p.mul,
    "pow": p.power,
    "reciprocal": lambda x: p.div(1, x),
    "rsqrt": rsqrt,
    "select": p.where,
    "sigmoid": p.sigmoid,
    "sin": p.sin,
    "sub": p.sub,
    "sub_shape": p.sub,
    "tanh": p.tanh,
}
REDUCTIONS: dict[str, Any] = {"all": "min", "any": "max", "max": "max", "min": "min", "product": "prod", "sum": "sum"}


@operator(*PLAIN)
def plain(node: Node, *operands: Value) -> Value:
    return PLAIN[node.op.removeprefix("tosa.")](*operands)


@operator("maximum", "minimum")
def extreme(node: Node, a: Value, b: Value) -> Value:
    if ignores_nan(node, a):
        a, b = p.where(p.equal(a, a), a, b), p.where(p.equal(b, b), b, a)
    return p.maximum(a, b) if node.op == "tosa.maximum" else p.minimum(a, b)


@operator("clamp")
def clamp(node: Node, x: Value) -> Value:
    low, high = node.attrs["min_val"], node.attrs["max_val"]
    if x.dtype.kind != "f":
        return saturate(x, x.dtype, low, high)
    return p.clamp(p.where(p.equal(x, x), x, low) if ignores_nan(node, x) else x, low, high)


@operator("mul")
def mul(node: Node, a: Value, b: Value, shift: Value) -> Value:
    if a.dtype.kind == "f":
        refuse_unless_zero(shift)
        return a * b
    a, b = p.cast(a, node.output.dtype), p.cast(b, node.output.dtype)
    if is_zero(shift):
        return a * b
    return p.mul_shift(a, b, p.cast(scalar(shift), a.dtype))


@operator("arithmetic_right_shift")
def arithmetic_right_shift(node: Node, x: Value, count: Value) -> Value:
    return (x >> count) + ((x >> (count - 1)) & p.minimum(count, 1)) if node.attrs["round"] else x >> count


@operator("negate")
def negate(node: Node, x: Value, input_zero: Value, output_zero: Value) -> Value:
    if x.dtype.kind == "f" or x.dtype.itemsize >= 4:
        refuse_unless_zero(input_zero, output_zero)
        return -x
    both = p.cast(scalar(input_zero), np.int32) + p.cast(scalar(output_zero), np.int32)
    return saturate(both - p.cast(x, np.int32), x.dtype)


@operator("cast", computes=False)
def cast(node: Node, x: Value) -> Value:
    x, dtype = widen(x), node.output.dtype
    if x.dtype.kind == "f" and dtype.kind in "iu":
        x = p.round_even(x)
    return convert(unsigned(x) if node.attrs.get("input_unsigned") else x, dtype)


@operator(*[f"reduce_{name}" for name in REDUCTIONS])
def reduction(node: Node, x: Value) -> Value:
    kind = REDUCTIONS[node.op.removeprefix("tosa.reduce_")]
    return reduce_extreme(node, x, kind, lambda y: p.reduce(y, kind, [node.attrs["axis"]]))


@operator("argmax", "argmin")
def position_of_extreme(node: Node, x: Value) -> Value:
    axis, kind = node.attrs["axis"], node.op[-3:]
    if ignores_nan(node, x):  # the first element that equals the best number; if there is none, the first of all
        best = reduce_extreme(node, x, kind, lambda y: p.reduce(y, REDUCTIONS[kind], [axis]))
        x, kind = p.cast(p.equal(x, best), np.int8), "max"
    return p.cast((argmax if kind == "max" else argmin)(x, axis), node.output.dtype)
