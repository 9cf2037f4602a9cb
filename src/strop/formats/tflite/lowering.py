"""Any graph to a graph of TFLite operators, exact on integers.

The result has no quantised operators: TFLite's would round differently from most graphs that come here.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from strop.errors import ModelError
from strop.formats.lowering import Lowering
from strop.formats.lowering.generic import as_while
from strop.formats.lowering.rules import Rules, operands, peel, uniform
from strop.ir import Graph, Node, TensorType, Value
from strop.operators import primitives as p
from strop.operators import shapes
from strop.operators.registry import PRIMITIVES, apply, record
from strop.operators.tape import Rounding

RULES = Rules()
rule = RULES.rule

ON_FLOATS = {name: name.upper() for name in ("floor", "ceil", "sqrt", "exp", "log", "sin", "cos", "tanh", "atan2")}
ON_FLOATS |= {"round_even": "ROUND", "sigmoid": "LOGISTIC", "power": "POW"}
ON_INT32 = {"div": "DIV", "absolute": "ABS"}
ON_INT64 = {name: name.upper() for name in ("add", "sub", "mul", "neg", "minimum", "maximum", "less", "less_equal")}
ON_INT64 |= {"equal": "EQUAL", "not_equal": "NOT_EQUAL"}
ON_BOOL = {"bit_and": "LOGICAL_AND", "bit_or": "LOGICAL_OR", "bit_not": "LOGICAL_NOT", "bit_xor": "NOT_EQUAL"}
DIRECT = {"float32": ON_FLOATS | ON_INT32 | ON_INT64, "int32": ON_INT32 | ON_INT64, "int64": ON_INT64, "bool": ON_BOOL}
ELEMENTWISE = [name for name, primitive in PRIMITIVES.items() if primitive.family == "elementwise"]
REDUCTIONS = {"sum": "SUM", "prod": "REDUCE_PROD", "max": "REDUCE_MAX", "min": "REDUCE_MIN"}
POWERS = (1 << np.arange(32)).astype(np.int32)
EXACT = 2**24  # float32 holds every integer up to this


def lower(graph: Graph, rounding: Rounding = "reference") -> Graph:
    """The graph itself if it is all TFLite's operators already."""
    if all(node.op.startswith("tflite.") for node in graph.walk()):
        return graph
    return Lowering("TFLite", RULES, lambda x: Value(TensorType(x.dtype, x.shape), x.name, x.data))(graph, rounding)


def _emit(op: str, inputs: Sequence[Any], dtype: DTypeLike, shape: Any, **attrs: Any) -> Value:
    """Lists among the inputs become int32 constants."""
    values = [x if isinstance(x, Value) else p.constant(x, np.int32) for x in inputs]
    return record(f"tflite.{op}", values, [TensorType(dtype, shape)], attrs)[0]


def _like(node: Node, op: str, *inputs: Any, **attrs: Any) -> Value:
    return _emit(op, inputs, node.output.dtype, node.output.shape, **attrs)


@rule(*ELEMENTWISE)
def flat(node: Node, *inputs: Value) -> Value | None:
    """Some kernels broadcast in four dimensions at most."""
    if node.output.rank <= 4:
        return None
    rows = [shapes.ravel(x if x.size == 1 else p.broadcast_to(x, node.output.shape)) for x in inputs]
    return p.reshape(apply(node.op, *rows, **node.attrs), node.output.shape)


@rule(*[name for name in ELEMENTWISE if not name.endswith("cast")], "window", "pad", "concat", "slice", "transpose")
def half(node: Node, *inputs: Value) -> Value | None:
    if all(x.dtype != np.float16 for x in inputs):
        return None
    wide = [p.cast(x, np.float32) if x.dtype == np.float16 else x for x in inputs]
    return p.cast(apply(node.op, *wide, **node.attrs), node.output.dtype)


@rule(*DIRECT["float32"], *ON_BOOL)
def direct(node: Node, *inputs: Value) -> Value | None:
    op = DIRECT.get(inputs[0].dtype.name, {}).get(node.op)
    return _like(node, op, *inputs) if op else None


@rule("where")
def where(node: Node, *inputs: Value) -> Value:
    return _like(node, "SELECT_V2", *inputs)


@rule("erf")
def erf(node: Node, x: Value) -> Value:
    """From GELU, which is x * (1 + erf(x / sqrt 2)) / 2; near zero, from the series."""
    size = p.clamp(abs(x), 0.1, 9) * 2**0.5
    far = 1 + 2 * _like(node, "GELU", -size) / size
    return p.where(abs(x) < 0.1, x * (1 - x * x * (1 / 3 - x * x * 0.1)) * (2 / np.pi**0.5), p.where(x < 0, -far, far))


@rule("cast")
def cast(node: Node, x: Value) -> Value:
    dtype = node.output.dtype
    if x.dtype == np.float16 and dtype != np.float32:
        return p.cast(p.cast(x, np.float32), dtype)
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return _like(node, "CAST", x)
    span = np.iinfo(dtype)
    over = x >= float(span.max)
    held = p.where(p.equal(x, x) & ~over, p.maximum(x, float(span.min)), 0)
    return p.where(over, span.max, _like(node, "CAST", held))


@rule("bitcast")
def bitcast(node: Node, x: Value) -> Value:
    return _like(node, "BITCAST", x)


@rule("bit_xor", "bit_not", "bit_or", "bit_and")
def bitwise(node: Node, a: Value, b: Any = None) -> Value | None:
    """TFLite has only exclusive or."""
    if a.dtype.itemsize > 4:
        return None
    if node.op in ("bit_xor", "bit_not"):
        return _like(node, "BITWISE_XOR", a, ~p.constant(0, a.dtype) if b is None else b)
    if node.op == "bit_or":
        return a ^ b ^ (a & b)
    mask = uniform(b)
    if mask and mask > 0 and not mask & (mask + 1) and a.shape == node.output.shape:
        return a ^ (a >> mask.bit_length() << mask.bit_length())
    first, second = (p.cast(x, np.int32)[..., None] >> np.arange(32, dtype=np.int32) & 1 for x in (a, b))
    return p.cast(p.reduce(first * second * POWERS, "sum", [-1], keepdims=False), a.dtype)


@rule("shift_left", "shift_right")
def shift(node: Node, x: Value, count: Value) -> Value | None:
    if x.dtype not in (np.int32, np.uint32):
        return None
    count = p.cast(count, np.int32)
    count = p.where(count < 0, 32, p.minimum(count, 32))
    if node.op == "shift_left":
        return p.bitcast(p.bitcast(x, np.int32) * p.take(np.append(POWERS, np.int32(0)), count), x.dtype)
    if x.dtype == np.int32:
        return _like(node, "RIGHT_SHIFT", x, p.minimum(count, 31))
    signed = p.bitcast(x, np.int32)  # the sign's copies are taken off again
    return p.bitcast((signed >> count) - (signed >> 31 << 32 - count), x.dtype)


@rule("leading_zeros")
def leading_zeros(node: Node, x: Value) -> Value | None:
    if x.dtype != np.int32:
        return None
    return p.where(x < 0, 0, 1 + p.reduce(p.cast(x[..., None] < POWERS[:31], np.int32), "sum", [-1], keepdims=False))


@rule("mul_shift")
def mul_shift(node: Node, x: Value, multiplier: Value, count: Value) -> Value | None:
    """The product is taken in int64, which no operator shifts, and then split into words."""
    if x.dtype != np.int32:
        return None
    total = p.cast(x, np.int64) * p.cast(multiplier, np.int64) + p.take(1 << np.arange(63) >> 1, count)
    words = _emit("BITCAST", [shapes.ravel(total)], np.int32, (total.size, 2))
    low, high = (p.reshape(word, total.shape) for word in shapes.unstack(words, 1))
    if uniform(count >= 32):
        return high >> count - 32
    both = (high << 32 - count) + p.bitcast(p.bitcast(low, np.uint32) >> p.cast(count, np.uint32), np.int32)
    return both if uniform(count < 32) else p.where(count < 32, both, high >> count - 32)


@rule("reshape")
def reshape(node: Node, x: Value) -> Value:
    return _like(node, "RESHAPE", x, node.output.shape)


@rule("transpose")
def transpose(node: Node, x: Value) -> Value:
    return _like(node, "TRANSPOSE", x, node.attrs["order"])


@rule("broadcast_to")
def broadcast_to(node: Node, x: Value) -> Value:
    return _like(node, "BROADCAST_TO", x, node.output.shape)


@rule("slice")
def take_slice(node: Node, x: Value) -> Value:
    starts, sizes, steps = (np.array(node.attrs[name]) for name in ("starts", "sizes", "steps"))
    ends = starts + sizes * steps
    return _like(node, "STRIDED_SLICE", x, starts, ends, steps, end_mask=int((ends < 0) @ POWERS[: x.rank]))


@rule("pad")
def pad(node: Node, x: Value, fill: Value) -> Value:
    return _like(node, "PADV2", x, node.attrs["pads"], fill)


@rule("concat")
def concat(node: Node, *parts: Value) -> Value:
    return _like(node, "CONCATENATION", *[part for part in parts if part.size], axis=node.attrs["axis"])


@rule("gather")
def gather(node: Node, x: Value, indices: Value) -> Value:
    axis = node.attrs["axis"]
    return _like(node, "GATHER", x, p.clamp(p.cast(indices, np.int32), 0, x.shape[axis] - 1), axis=axis)


@rule("reduce")
def reduce(node: Node, x: Value) -> Value:
    kind, axes = node.attrs["kind"], node.attrs["axes"]
    if x.dtype.itemsize < 4:
        return p.cast(p.reduce(p.cast(x, np.int32), kind, axes), x.dtype)
    return _like(node, REDUCTIONS[kind], x, axes, keep_dims=True)


def _magnitude(x: Value) -> int:
    """A bound on the size of an integer tensor's elements."""
    if x.data is not None:
        return int(np.abs(x.data.astype(np.int64)).max())
    most = int(np.iinfo(x.dtype).max) + 1 if x.dtype.kind in "iu" else 2**63
    if x.op in ("cast", "annotate", "sub"):
        return min(most, sum(map(_magnitude, operands(x, x.op))))
    source, count = peel(x, "shift_right", 0)
    mask = peel(x, "bit_and", -1)[1]
    return (_magnitude(source) >> count) + 1 if count > 0 else mask if mask >= 0 else most


@rule("convolve", "contract")
def in_floats(node: Node, a: Value, b: Value) -> Value | None:
    """Integer products are summed in float32, a few bits of each operand at a time if the sums could round."""
    if a.dtype.kind == "f":
        return None
    if (a.shape[-1] if node.op == "contract" else b.size // b.shape[0]) * _magnitude(a) * _magnitude(b) <= EXACT:
        floats = apply(node.op, p.cast(a, np.float32), p.cast(b, np.float32), **node.attrs | {"dtype": np.dtype("f")})
        return _like(node, "CAST", floats)
    split = b if _magnitude(b) >= min(_magnitude(a), 16) else a
    if (bits := _magnitude(split).bit_length() // 2) < 2:
        raise ModelError("so long a sum of integer products")
    high, low = (
        apply(node.op, *((a, part) if split is b else (part, b)), **node.attrs)
        for part in (split >> bits, split & 2**bits - 1)
    )
    return high * 2**bits + low


@rule("contract")
def contract(node: Node, a: Value, b: Value) -> Value:
    if b.data is not None and b.rank == 2:
        weights, bias = p.transpose(b, (1, 0)), p.full(b.shape[1:], 0, b.dtype)
        return _like(node, "FULLY_CONNECTED", a, weights, bias, keep_num_dims=True)
    return _like(node, "BATCH_MATMUL", a, b)


def _sliding(node: Node, x: Value, fill: float) -> tuple[Value, dict[str, Any]]:
    (stride_h, stride_w), pads = node.attrs["strides"], node.attrs["pads"]
    return p.pad(x, [(0, 0), *pads, (0, 0)], fill), {"padding": "VALID", "stride_h": stride_h, "stride_w": stride_w}


@rule("convolve")
def convolve(node: Node, x: Value, weights: Value) -> Value:
    x, attrs = _sliding(node, x, 0)
    attrs["dilation_h_factor"], attrs["dilation_w_factor"] = node.attrs["dilations"]
    bias, groups = p.full(weights.shape[:1], 0, x.dtype), node.attrs["groups"]
    if groups == 1 or weights.shape[3] != 1:
        return _like(node, "CONV_2D", x, weights, bias, **attrs)
    attrs["depth_multiplier"] = weights.shape[0] // groups
    return _like(node, "DEPTHWISE_CONV_2D", x, p.transpose(weights, (3, 1, 2, 0)), bias, **attrs)


@rule("window")
def window(node: Node, x: Value) -> Value | None:
    if x.dtype != np.float32 or node.attrs["dilations"] != (1, 1):
        return None
    (height, width), is_max = node.attrs["size"], node.attrs["kind"] == "max"
    x, attrs = _sliding(node, x, -np.inf if is_max else 0)
    pooled = _like(
        node, "MAX_POOL_2D" if is_max else "AVERAGE_POOL_2D", x, filter_height=height, filter_width=width, **attrs
    )
    return pooled if is_max else pooled * (height * width)


@rule("if")
def branch(node: Node, *inputs: Value) -> list[Value]:
    graphs = {"then_subgraph": node.attrs["if_true"], "else_subgraph": node.attrs["if_false"]}
    return record("tflite.IF", inputs, [value.type for value in node.outputs], graphs)


@rule("loop")
def loop(node: Node, *_: Value) -> list[Value]:
    return as_while(node, "tflite.WHILE", "cond_subgraph", "body_subgraph")
