"""Elementwise primitives and reductions as builtins."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.tflite.translation.emit import emit, emit_all, marked, rule, size_value
from strop.ir import Node, TensorType, Value
from strop.operators import primitives as p
from strop.operators.activations import sign
from strop.operators.registry import apply

FLOAT, NARROW, NUMBER = ("float32",), ("float32", "int32"), ("float32", "int32", "int64")
# For each primitive: its builtin, and the types in which that is plain arithmetic.
BUILTINS: dict[str, tuple[str, tuple[str, ...]]] = {
    **{name: (name.upper(), NUMBER) for name in ("add", "sub", "mul", "neg", "minimum", "maximum")},
    **{name: (name.upper(), NUMBER) for name in ("equal", "not_equal", "less", "less_equal")},
    **{name: (name.upper(), FLOAT) for name in ("floor", "ceil", "sqrt", "exp", "log", "sin", "cos", "tanh", "atan2")},
    "div": ("DIV", NARROW),
    "absolute": ("ABS", NARROW),
    "round_even": ("ROUND", FLOAT),
    "power": ("POW", FLOAT),
    "sigmoid": ("LOGISTIC", FLOAT),
    "bit_and": ("STABLEHLO_AND", ("int32",)),
    "bit_xor": ("BITWISE_XOR", ("int32",)),
    "shift_left": ("STABLEHLO_SHIFT_LEFT", ("int32",)),
    "shift_right": ("RIGHT_SHIFT", ("int32",)),
}
LOGIC = {"bit_and": "LOGICAL_AND", "minimum": "LOGICAL_AND", "bit_or": "LOGICAL_OR", "maximum": "LOGICAL_OR"}
SAME_SHAPES = ("ATAN2", "STABLEHLO_AND", "STABLEHLO_SHIFT_LEFT")
REDUCTIONS = {"sum": "SUM", "prod": "REDUCE_PROD", "max": "REDUCE_MAX", "min": "REDUCE_MIN"}


def _erf(x: Value) -> Value:
    scaled = p.cast(p.clamp(x, -6, 6) * math.sqrt(2), np.float32)
    ratio = p.cast(2 * emit("GELU", [scaled], scaled.type) / scaled - 1, x.dtype)
    return p.where(abs(x) < 0.01, x * (1 - x * x / 3) * (2 / math.sqrt(math.pi)), ratio)


def _remainder(a: Value, b: Value) -> Value:
    a, b = (p.cast(x, _working_type(x.dtype, NUMBER)) for x in (a, b))
    rest = emit("FLOOR_MOD", [abs(a), abs(b)], TensorType(a.dtype, p.broadcast_shapes(a.shape, b.shape)))
    return p.where(a < 0, -rest, rest)


FORMULAS: dict[str, Callable[..., Value]] = {
    "mul_add": lambda a, b, c: a * b + c,
    "rem": _remainder,
    "bit_or": lambda a, b: a ^ b ^ (a & b),
    "bit_not": lambda x: x ^ ~np.zeros((), x.dtype),
    "trunc": lambda x: p.where(x < 0, p.ceil(x), p.floor(x)),
    "expm1": lambda x: p.where(abs(x) < 0.5, p.tanh(x / 2) * (p.exp(x) + 1), p.exp(x) - 1),
    "log1p": lambda x: p.where(abs(x) < 0.01, x * (1 - x * (1 / 2 - x * (1 / 3 - x / 4))), p.log(1 + x)),
    "erf": _erf,
    "tan": lambda x: p.sin(x) / p.cos(x),
    "asin": lambda x: p.atan2(x, p.sqrt((1 - x) * (1 + x))),
    "acos": lambda x: p.atan2(p.sqrt((1 - x) * (1 + x)), x),
    "atan": lambda x: p.atan2(x, 1),
    "sinh": lambda x: p.tanh(x) * p.cosh(x),
    "cosh": lambda x: (p.exp(x) + p.exp(-x)) / 2,
    "asinh": lambda x: sign(x) * p.log1p(abs(x) + x * (x / (1 + p.sqrt(1 + x * x)))),
    "acosh": lambda x: p.log(x + p.sqrt(x - 1) * p.sqrt(x + 1)),
    "atanh": lambda x: (p.log1p(x) - p.log1p(-x)) / 2,
}


def _working_type(dtype: np.dtype, accepted: Sequence[str]) -> np.dtype:
    """To TFLite, integers under 32 bits are quantised numbers, so plain arithmetic on them widens first."""
    for name in accepted:
        if np.can_cast(dtype, name) and (dtype.kind == "f") == (name == "float32"):
            return np.dtype(name)
    raise ModelError(f"no builtin computes it on {dtype.name}")


@rule(*BUILTINS, *FORMULAS)
def elementwise(node: Node, *inputs: Value) -> Value:
    dtype, result = inputs[0].dtype, node.output.type
    if dtype == bool and node.op in (*LOGIC, "bit_not"):
        return emit(LOGIC.get(node.op, "LOGICAL_NOT"), inputs, result)
    if node.op in FORMULAS:
        return p.cast(FORMULAS[node.op](*inputs), result.dtype)
    if node.op == "absolute" and dtype == np.int64:
        return p.maximum(inputs[0], -inputs[0])
    name, accepted = BUILTINS[node.op]
    if (working := _working_type(dtype, accepted)) != dtype:
        return p.cast(apply(node.op, *[p.cast(x, working) for x in inputs]), result.dtype)
    return emit(name, [p.broadcast_to(x, result.shape) if name in SAME_SHAPES else x for x in inputs], result)


@rule("where")
def where(node: Node, condition: Value, a: Value, b: Value) -> Value:
    return emit("SELECT_V2", [condition, marked(a, None), marked(b, None)], node.output.type)


@rule("cast", "bitcast")
def convert(node: Node, x: Value) -> Value:
    types = {"in_data_type": x.dtype.name.upper(), "out_data_type": node.output.dtype.name.upper()}
    return emit(node.op.upper(), [x], node.output.type, **(types if node.op == "cast" else {}))


def widened(function: Callable[..., Value], x: Value, accepted: Sequence[str] = NUMBER) -> Value:
    return p.cast(function(p.cast(x, _working_type(x.dtype, accepted))), x.dtype)


@rule("reduce")
def reduce(node: Node, x: Value) -> Value:
    name, axes, shape = REDUCTIONS[node.attrs["kind"]], list(node.attrs["axes"]), node.output.shape
    return widened(lambda x: emit(name, [x, axes], TensorType(x.dtype, shape), keep_dims=True), x)


@rule("scan")
def scan(node: Node, x: Value) -> Value:
    if node.attrs["kind"] != "sum":
        raise ModelError(f"no builtin computes a running {node.attrs['kind']}")
    return widened(lambda x: emit("CUMSUM", [x, p.constant(node.attrs["axis"], np.int32)], x.type), x)


@rule("sort")
def sort(node: Node, x: Value) -> Value:
    x = p.cast(x, _working_type(x.dtype, NUMBER))
    types: list[Any] = [TensorType(x.dtype, node.output.shape), node.output.type]
    return emit_all("TOPK_V2", [x, size_value(node.attrs["count"])], types)[1]
