"""Rules for elementwise primitives. TOSA does integer arithmetic in int32 only."""

from __future__ import annotations

import numpy as np

from strop.formats.tosa.writing import layers, quantized  # noqa: F401 - their rules come first
from strop.formats.tosa.writing.rules import emit, emit_for, rule, single, stored
from strop.formats.writing.rules import operands, peel, uniform
from strop.ir import Node, Value
from strop.operators import primitives as p

SAME = ("add", "sub", "maximum", "minimum", "equal", "floor", "ceil", "exp", "log", "sigmoid", "erf", "sin", "cos")
DIRECT = {name: name for name in (*SAME, "tanh")} | {"absolute": "abs", "leading_zeros": "clz"}


def _is_plain(x: Value) -> bool:
    return x.dtype.kind == "f" or x.dtype in (np.int32, np.int64)


@rule("maximum", "minimum")
def clamp(node: Node, x: Value, bound: Value) -> Value | None:
    if x.dtype == bool:
        return x | bound if node.op == "maximum" else x & bound
    if x.dtype.kind != "f" and x.dtype not in (np.int8, np.int16):
        return None
    least, most = (-np.inf, np.inf) if x.dtype.kind == "f" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    inner, high = peel(node.output, "minimum", most)
    inner, low = peel(inner, "maximum", least)
    return (
        emit_for(node, "clamp", inner, min_val=low, max_val=high) if inner is not node.output and low <= high else None
    )


@rule(*DIRECT)
def direct(node: Node, *inputs: Value) -> Value | None:
    fits = _is_plain(inputs[0]) and (node.op, inputs[0].dtype) != ("leading_zeros", np.int64)
    return emit_for(node, DIRECT[node.op], *inputs) if fits else None


@rule("less", "less_equal")
def compare(node: Node, a: Value, b: Value) -> Value | None:
    return emit_for(node, "greater" if node.op == "less" else "greater_equal", b, a) if _is_plain(a) else None


@rule("bit_and", "bit_or", "bit_xor", "bit_not")
def bitwise(node: Node, *inputs: Value) -> Value:
    return emit_for(node, node.op.replace("bit", "logical" if node.output.dtype == bool else "bitwise"), *inputs)


@rule("where")
def where(node: Node, *inputs: Value) -> Value:
    return emit_for(node, "select", *inputs)


@rule("neg")
def neg(node: Node, x: Value) -> Value | None:
    return emit_for(node, "negate", x, single(0, x.dtype), single(0, x.dtype)) if _is_plain(x) else None


@rule("mul", "mul_shift")
def mul(node: Node, a: Value, b: Value, shift: Value | None = None) -> Value | None:
    count = 0 if shift is None else uniform(shift)
    if count is None or (a.dtype.kind != "f" and a.dtype != np.int32):  # int64 would need its high bits
        return None
    product = emit("mul", [a, b, single(count, np.int8)], a.dtype, p.broadcast_shapes(a.shape, b.shape))
    return p.broadcast_to(product, node.output.shape)


@rule("div")
def div(node: Node, a: Value, b: Value) -> Value | None:
    if a.dtype.kind != "f":
        return emit_for(node, "intdiv", a, b) if _is_plain(a) else None
    if b.data is not None:
        return a * (1 / b)
    (square,) = operands(b, "sqrt") or [None]
    inverse = emit("reciprocal" if square is None else "rsqrt", [b if square is None else square], b.dtype, b.shape)
    return p.broadcast_to(inverse, node.output.shape) if uniform(a) == 1 else a * inverse


@rule("shift_left", "shift_right")
def shift(node: Node, x: Value, count: Value) -> Value | None:
    """An int32 shift by any count, although TOSA takes counts from 0 to 31 only."""
    if x.dtype != np.int32:
        return None
    inside = (count >= 0) & (count <= 31)
    count = p.where(inside, count, 31)
    if node.op == "shift_right":
        return emit_for(node, "arithmetic_right_shift", x, count, round=False)
    shifted = emit_for(node, "logical_left_shift", x, count)
    return shifted if uniform(inside) else p.where(inside, shifted, 0)


@rule("sqrt")
def sqrt(node: Node, x: Value) -> Value:
    return emit_for(node, "reciprocal", emit_for(node, "rsqrt", x))


@rule("power")
def power(node: Node, base: Value, exponent: Value) -> Value:
    """A power of any base, although TOSA's `pow` takes no negative one."""
    whole = p.equal(exponent, p.floor(exponent))
    if uniform(whole) is False:
        return emit_for(node, "pow", base, exponent)
    size, odd = emit_for(node, "pow", abs(base), exponent), p.floor(exponent * 0.5) < exponent * 0.5
    return p.where(base < 0, size * p.where(whole, p.where(odd, p.constant(-1, base.dtype), 1), np.nan), size)


@rule("bitcast")
def bitcast(node: Node, x: Value) -> Value | None:
    return x if stored(x.dtype) == stored(node.output.dtype) else None


@rule("cast")
def cast(node: Node, x: Value) -> Value | None:
    dtype = node.output.dtype
    if x.dtype.kind == "f" and dtype.kind != "f":
        return _cast_float(node, x, dtype)
    if x.dtype.kind == "u" and dtype != bool and (dtype.kind == "f" or dtype.itemsize > x.dtype.itemsize):
        signed = p.cast(p.bitcast(x, stored(x.dtype)), np.int32)
        return p.cast(signed & int(np.iinfo(x.dtype).max), dtype) if x.dtype.itemsize < 4 else None
    if x.dtype == bool and dtype.kind == "f":
        return p.cast(p.cast(x, np.int8), dtype)
    return x if stored(x.dtype) == stored(dtype) else emit_for(node, "cast", x)


def _cast_float(node: Node, x: Value, dtype: np.dtype) -> Value | None:
    """Cast from a float. TOSA rounds to nearest-even, where the primitive truncates."""
    if dtype == bool:
        return p.not_equal(x, 0)
    if dtype.kind == "u":
        return p.cast(p.clamp(p.cast(x, np.int32), 0, np.iinfo(dtype).max), dtype) if dtype.itemsize < 4 else None
    (unrounded,) = operands(x, "round_even") or [x if x.op in ("floor", "ceil", "trunc") else p.trunc(x)]
    return emit_for(node, "cast", unrounded)
