"""Activations and the other functions of one tensor."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from strop.formats.tflite.operators import tables
from strop.formats.tflite.operators.layers import activate
from strop.formats.tflite.operators.registry import FLOATS, INTEGERS, QUANTIZED, typed
from strop.formats.tflite.operators.scaling import (
    is_quantized,
    output_range,
    product_scale,
    ratio,
    requantize,
    scale_of,
    steps_of,
    store,
    zero_of,
)
from strop.formats.tflite.operators.tables import Function
from strop.ir import Node, Value
from strop.operators import primitives as p
from strop.operators.layers import activations
from strop.operators.numbers import fixed_functions
from strop.operators.numbers.fixed_functions import multiply, multiply_by_power
from strop.operators.numbers.fixed_point import (
    divide_by_power,
    input_radius,
    quantize_multiplier,
    rescale,
    scale_twice,
    short_multiplier,
)
from strop.operators.numbers.quantized import saturate
from strop.operators.tape import rounding


def unary(function: Function, node: Node, x: Value) -> Value:
    return tables.real_function(x, node.output, function) if is_quantized(x) else function(x)


def clamp(activation: str, node: Node, x: Value) -> Value:
    if not is_quantized(x):
        return activate(x, activation)
    if x.quantization == node.output.quantization or (activation, rounding()) == ("RELU6", "micro"):  # never rescales
        return saturate(x, x.dtype, *output_range(x, activation))
    return requantize(steps_of(x), ratio(x, node.output), node.output, activation)


@typed("ABS", FLOATS, "int8 int16", INTEGERS)
def absolute(node: Node, x: Value) -> Value:
    return requantize(abs(steps_of(x)), ratio(x, node.output), node.output) if is_quantized(x) else abs(x)


@typed("NEG", FLOATS, "int8 int16", INTEGERS)
def negate(node: Node, x: Value) -> Value:
    """Negate the stored values, whatever their quantisation."""
    return -x


@typed("LEAKY_RELU", FLOATS, QUANTIZED)
def leaky_relu(node: Node, x: Value) -> Value:
    alpha = np.float32(node.attrs["alpha"])
    if not is_quantized(x):
        return activations.leaky_relu(x, alpha)
    return _two_slopes(x, steps_of(x), float(scale_of(x)) * float(alpha) / float(scale_of(node.output)), node.output)


@typed("PRELU", FLOATS, QUANTIZED)
def prelu(node: Node, x: Value, alpha: Value) -> Value:
    if not is_quantized(x):
        return activations.leaky_relu(x, alpha)
    return _two_slopes(x, steps_of(x) * steps_of(alpha), product_scale(x, alpha, node.output), node.output)


def _two_slopes(x: Value, below: Value, below_scale: Any, output: Value) -> Value:
    steps, scale = steps_of(x), ratio(x, output)
    if rounding() == "fast":
        gain = p.where(steps < 0, np.float32(below_scale), np.float32(scale))
        return store(p.cast(steps if below is steps else p.where(steps < 0, below, steps), np.float32) * gain, output)
    return store(p.where(steps < 0, rescale(below, below_scale), rescale(steps, scale)), output)


@typed("LOGISTIC", FLOATS, QUANTIZED)
def logistic(node: Node, x: Value) -> Value:
    if not is_quantized(x):
        return p.sigmoid(x)
    if x.dtype == np.int16:
        return p.cast(tables.sigmoid16(table_steps(steps_of(x), scale_of(x), [-12])), np.int16)
    if rounding() == "micro":
        return tables.tabulate(x, partial(_fixed_curve, fixed_functions.logistic, 8, node.output))
    return tables.real_function(x, node.output, tables.stepwise_sigmoid)


@typed("TANH", FLOATS, QUANTIZED)
def tanh(node: Node, x: Value) -> Value:
    if is_quantized(x) and x.dtype == np.int16:
        return p.cast(tables.tanh16(table_steps(steps_of(x), scale_of(x), [-12, -11])), np.int16)
    if is_quantized(x) and rounding() == "micro":
        return tables.tabulate(x, partial(_fixed_curve, fixed_functions.tanh, 7, node.output))
    return unary(p.tanh, node, x)


def table_steps(x: Value, scale: np.float32, powers: list[int]) -> Value:
    """int16 steps in the unit of the sigmoid table. A scale near one of these powers of two counts as that power."""
    for power in powers:
        if abs(math.log2(scale) - power) < 1e-3:
            return x * (3 << power + 12)
    multiplier, shift = float(scale) * 3 * 4096, 0
    while multiplier <= 32767 / 2 and shift <= 30:
        multiplier, shift = 2 * multiplier, shift + 1
    return p.mul_shift(x, min(int(multiplier), 2**16 - 1), shift)


def _fixed_curve(curve: Callable[[Value, int], Value], bits: int, output: Value, x: Value) -> Value:
    """TFLite Micro's 8-bit logistic and tanh, which work in Q4.27 and give `bits` fraction bits."""
    steps, (multiplier, shift) = steps_of(x), quantize_multiplier(float(scale_of(x)) * 2**27)
    result = divide_by_power(p.minimum(curve(scale_twice(steps, multiplier, shift), 4), 2**31 - 2), 31 - bits)
    radius = input_radius(4, int(shift))
    return store(p.where(steps <= -radius, -256, p.where(steps >= radius, 256, result)), output)


@typed("HARD_SWISH", FLOATS, "int8 uint8")
def hard_swish(node: Node, x: Value) -> Value:
    return tables.tabulate(x, partial(_hard_swish, node.output)) if is_quantized(x) else activations.hard_swish(x)


def _hard_swish(output: Value, x: Value) -> Value:
    """Hard swish in 16-bit fixed point: the input on the output's scale, times the input over 3, saturated."""
    fine, scale = steps_of(x) << 7, scale_of(x) / 128
    multiplier, shift = map(int, short_multiplier(scale / scale_of(output)))
    gain, exponent = map(int, short_multiplier(scale / np.float32(3 / 32768)))
    gate = multiply(multiply_by_power(fine, min(max(exponent - 1, 0), 15), 15), gain, 15)
    gate = (multiply_by_power(gate, min(exponent, 1), 15) + 2**15) >> 1
    return store(multiply_by_power(p.div(gate * multiply(fine, multiplier, 15), 2**15), min(shift, 15), 15), output)


@typed("GELU", FLOATS, QUANTIZED)
def gelu(node: Node, x: Value) -> Value:
    function = _stepwise_gelu if is_quantized(x) else activations.gelu
    return unary(partial(function, approximate=node.attrs["approximate"]), node, x)


def _stepwise_gelu(x: Value, approximate: bool) -> Value:
    """GELU, rounded at the steps where LiteRT rounds as it fills its table."""
    if approximate:
        return 0.5 * x * (1 + p.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * p.cast(1 + p.erf(p.cast(x * math.sqrt(0.5), np.float64)), np.float32)


@typed("LOG", FLOATS, "int8 int16")
def log(node: Node, x: Value) -> Value:
    if not is_quantized(x):
        return p.log(x)
    least = (np.iinfo(x.dtype).min - zero_of(node.output)) * scale_of(node.output)
    return unary(lambda real: p.where(real > 0, p.log(real), least), node, x)


@typed("SQRT", FLOATS, "int8 int16")
def sqrt(node: Node, x: Value) -> Value:
    if not is_quantized(x):
        return p.sqrt(x)
    p.check(steps_of(x) >= 0, "a quantised square root needs inputs that are not negative")
    root = p.sqrt(p.cast(steps_of(x), np.float32) * scale_of(x))
    return store(p.trunc(root / scale_of(node.output)), node.output)


@typed("RSQRT", FLOATS, "int8 int16")
def rsqrt(node: Node, x: Value) -> Value:
    if not is_quantized(x):
        return activations.rsqrt(x)
    p.check(steps_of(x) >= 0, "a quantised reciprocal square root needs inputs that are not negative")
    if x.dtype == np.int8 or rounding() == "micro":
        return tables.tabulate(x, partial(_rsqrt, node.output))
    return unary(lambda real: p.where(real > 0, activations.rsqrt(real), 32767 * scale_of(node.output)), node, x)


def _rsqrt(output: Value, x: Value) -> Value:
    root, right = fixed_functions.inverse_sqrt(steps_of(x))
    multiplier, shift = quantize_multiplier(1 / (math.sqrt(scale_of(x)) * float(scale_of(output))))
    result = scale_twice(p.mul_shift(root, 1 << 20 - right, 31), multiplier, max(int(shift) - 20, -31))
    return store(p.where(steps_of(x) > 0, result, 2**16), output)


for _name in ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1"):
    typed(_name, FLOATS, QUANTIZED)(partial(clamp, _name))

_FUNCTIONS: dict[str, tuple[Function, str]] = {
    "CEIL": (p.ceil, FLOATS),
    "COS": (p.cos, FLOATS),
    "ELU": (activations.elu, f"{FLOATS} int8"),
    "EXP": (p.exp, f"{FLOATS} int8 int16"),
    "FLOOR": (p.floor, FLOATS),
    "LOGICAL_NOT": (p.bit_not, "bool"),
    "ROUND": (p.round_even, FLOATS),
    "SIGN": (activations.sign, f"{FLOATS} float64 {INTEGERS}"),
    "SIN": (p.sin, FLOATS),
    "SQUARE": (lambda x: x * x, FLOATS),
}
for _name, (_function, _types) in _FUNCTIONS.items():
    typed(_name, _types)(partial(unary, _function))
