"""Elementwise primitives and reductions as builtins, exact on integers.

To TFLite, integers under 32 bits are quantised numbers, so plain arithmetic on them is left to the generic rules,
which widen it.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from strop.formats.tflite.writing.emit import emit, emit_all, marked, rule, size_value
from strop.formats.writing.rules import uniform
from strop.ir import Node, TensorType, Value
from strop.operators import primitives as p
from strop.operators.registry import PRIMITIVES, apply
from strop.operators.tensors import shapes

ON_FLOATS = {name: name.upper() for name in ("floor", "ceil", "sqrt", "exp", "log", "sin", "cos", "tanh", "atan2")}
ON_FLOATS |= {"round_even": "ROUND", "sigmoid": "LOGISTIC", "power": "POW"}
ON_INT32 = {"div": "DIV", "absolute": "ABS"}
ON_INT64 = {name: name.upper() for name in ("add", "sub", "mul", "neg", "minimum", "maximum", "less", "less_equal")}
ON_INT64 |= {"equal": "EQUAL", "not_equal": "NOT_EQUAL"}
ON_BOOL = {"bit_and": "LOGICAL_AND", "bit_or": "LOGICAL_OR", "bit_not": "LOGICAL_NOT", "bit_xor": "NOT_EQUAL"}
DIRECT = {"float32": ON_FLOATS | ON_INT32 | ON_INT64, "int32": ON_INT32 | ON_INT64, "int64": ON_INT64, "bool": ON_BOOL}
NUMBERS = ("float32", "int32", "int64")
ELEMENTWISE = [name for name, primitive in PRIMITIVES.items() if primitive.family == "elementwise"]
REDUCTIONS = {"sum": "SUM", "prod": "REDUCE_PROD", "max": "REDUCE_MAX", "min": "REDUCE_MIN"}
POWERS = (1 << np.arange(32)).astype(np.int32)
INVERSES = {
    "asin": lambda x: p.atan2(x, p.sqrt((1 - x) * (1 + x))),
    "acos": lambda x: p.atan2(p.sqrt((1 - x) * (1 + x)), x),
    "atan": lambda x: p.atan2(x, 1),
}


@rule(*ELEMENTWISE)
def flat(node: Node, *inputs: Value) -> Value | None:
    """An elementwise node of over four dimensions, on flat operands: some kernels broadcast in four at most."""
    if node.output.rank <= 4 or len(inputs) == 1:
        return None
    rows = [shapes.ravel(x if x.size == 1 else p.broadcast_to(x, node.output.shape)) for x in inputs]
    return p.reshape(apply(node.op, *rows, **node.attrs), node.output.shape)


@rule(
    *[name for name in ELEMENTWISE if not name.endswith("cast")],
    "window",
    "scan",
    "sort",
    "pad",
    "concat",
    "slice",
    "transpose",
)
def half(node: Node, *inputs: Value) -> Value | None:
    if all(x.dtype != np.float16 for x in inputs):
        return None
    wide = [p.cast(x, np.float32) if x.dtype == np.float16 else x for x in inputs]
    return p.cast(apply(node.op, *wide, **node.attrs), node.output.dtype)


@rule(*DIRECT["float32"], *ON_BOOL)
def direct(node: Node, *inputs: Value) -> Value | None:
    op = DIRECT.get(inputs[0].dtype.name, {}).get(node.op)
    operands = [p.broadcast_to(x, node.output.shape) if op == "ATAN2" else x for x in inputs]
    return emit(op, operands, node.output.type) if op else None


@rule(*INVERSES)
def inverse(node: Node, x: Value) -> Value:
    return INVERSES[node.op](x)


@rule("absolute")
def absolute(node: Node, x: Value) -> Value | None:
    return p.maximum(x, -x) if x.dtype == np.int64 else None


@rule("rem")
def remainder(node: Node, a: Value, b: Value) -> Value | None:
    if a.dtype.name not in NUMBERS:
        return None
    if a.dtype.kind == "f":
        rest = emit("FLOOR_MOD", [abs(a), abs(b)], node.output.type)
        return p.where(a < 0, -rest, rest)
    rest = emit("FLOOR_MOD", [a, abs(b)], node.output.type)  # the least integer has no absolute value
    return p.where(p.where(a < 0, rest > 0, rest < 0), rest - abs(b), rest)


@rule("where")
def where(node: Node, condition: Value, a: Value, b: Value) -> Value:
    return emit("SELECT_V2", [condition, marked(a, None), marked(b, None)], node.output.type)


@rule("erf")
def erf(node: Node, x: Value) -> Value:
    """erf from GELU, which is x * (1 + erf(x / sqrt 2)) / 2; near zero, from its series."""
    size = p.clamp(abs(x), 0.1, 9) * math.sqrt(2)
    far = 1 + 2 * emit("GELU", [-size], size.type) / size
    near = x * (1 - x * x * (1 / 3 - x * x * 0.1)) * (2 / math.sqrt(math.pi))
    return p.where(abs(x) < 0.1, near, p.where(x < 0, -far, far))


def plain_cast(x: Value, dtype: np.dtype) -> Value:
    """A bare CAST, which is right for floats only where they are in the integer type's range."""
    types = {"in_data_type": x.dtype.name.upper(), "out_data_type": dtype.name.upper()}
    return emit("CAST", [x], TensorType(dtype, x.shape), **types)


@rule("cast")
def cast(node: Node, x: Value) -> Value:
    dtype = node.output.dtype
    if x.dtype == np.float16 and dtype != np.float32:
        return p.cast(p.cast(x, np.float32), dtype)
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return plain_cast(x, dtype)
    span = np.iinfo(dtype)
    over = x >= float(span.max)
    held = p.where(p.equal(x, x) & ~over, p.maximum(x, float(span.min)), 0)
    return p.where(over, span.max, plain_cast(held, dtype))


@rule("bitcast")
def bitcast(node: Node, x: Value) -> Value:
    return emit("BITCAST", [x], node.output.type)


@rule("bit_xor", "bit_not", "bit_or", "bit_and")
def bitwise(node: Node, a: Value, b: Any = None) -> Value | None:
    if a.dtype.itemsize > 4:
        return None
    if node.op in ("bit_xor", "bit_not"):
        return emit("BITWISE_XOR", [a, ~p.constant(0, a.dtype) if b is None else b], node.output.type)
    if node.op == "bit_or":
        return a ^ b ^ (a & b)
    operands = [p.broadcast_to(p.cast(x, np.int32), node.output.shape) for x in (a, b)]
    return p.cast(emit("STABLEHLO_AND", operands, TensorType(np.int32, node.output.shape)), a.dtype)


@rule("shift_left", "shift_right")
def shift(node: Node, x: Value, count: Value) -> Value | None:
    if x.dtype not in (np.int32, np.uint32):
        return None
    count = p.cast(count, np.int32)
    count = p.where(count < 0, 32, p.minimum(count, 32))
    if node.op == "shift_left":
        return p.bitcast(p.bitcast(x, np.int32) * p.take(np.append(POWERS, np.int32(0)), count), x.dtype)
    if x.dtype == np.int32:
        return emit("RIGHT_SHIFT", [x, p.minimum(count, 31)], node.output.type)
    signed = p.bitcast(x, np.int32)  # the sign's copies are taken off again
    return p.bitcast((signed >> count) - (signed >> 31 << 32 - count), x.dtype)


@rule("leading_zeros")
def leading_zeros(node: Node, x: Value) -> Value | None:
    if x.dtype != np.int32:
        return None
    return p.where(x < 0, 0, 1 + p.reduce(p.cast(x[..., None] < POWERS[:31], np.int32), "sum", [-1], keepdims=False))


@rule("mul_shift")
def mul_shift(node: Node, x: Value, multiplier: Value, count: Value) -> Value | None:
    """Multiply, then shift right.

    The product is taken in int64, which no operator shifts, and then split into words.
    """
    if x.dtype != np.int32:
        return None
    total = p.cast(x, np.int64) * p.cast(multiplier, np.int64) + p.take(1 << np.arange(63) >> 1, count)
    words = emit("BITCAST", [shapes.ravel(total)], TensorType(np.int32, (total.size, 2)))
    low, high = (p.reshape(word, total.shape) for word in shapes.unstack(words, 1))
    if uniform(count >= 32):
        return high >> count - 32
    both = (high << 32 - count) + p.bitcast(p.bitcast(low, np.uint32) >> p.cast(count, np.uint32), np.int32)
    return both if uniform(count < 32) else p.where(count < 32, both, high >> count - 32)


@rule("reduce", "scan", "sort")
def narrow(node: Node, x: Value) -> Value | None:
    return (
        p.cast(apply(node.op, p.cast(x, np.int32), **node.attrs), node.output.dtype) if x.dtype.itemsize < 4 else None
    )


@rule("reduce")
def reduce(node: Node, x: Value) -> Value | None:
    name, axes = REDUCTIONS[node.attrs["kind"]], list(node.attrs["axes"])
    return emit(name, [x, axes], node.output.type, keep_dims=True) if x.dtype.name in NUMBERS else None


@rule("scan")
def scan(node: Node, x: Value) -> Value | None:
    axis, fits = p.constant(node.attrs["axis"], np.int32), node.attrs["kind"] == "sum" and x.dtype.name in NUMBERS
    return emit("CUMSUM", [x, axis], node.output.type) if fits else None


@rule("sort")
def sort(node: Node, x: Value) -> Value | None:
    types = [TensorType(x.dtype, node.output.shape), node.output.type]
    return emit_all("TOPK_V2", [x, size_value(node.attrs["count"])], types)[1] if x.dtype.name in NUMBERS else None
