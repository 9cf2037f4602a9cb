"""Recording builtins."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.tflite.schema import dialect
from strop.formats.writing.driver import Format, rewriting, translated
from strop.formats.writing.rules import Rules
from strop.ir import Dim, Expr, Graph, Quantization, TensorType, Value
from strop.ir.dims import evaluate, is_static, symbols_of
from strop.operators import primitives as p
from strop.operators.layers.windows import Window, sliding
from strop.operators.registry import record
from strop.operators.tape import recording
from strop.operators.tensors import shapes
from strop.passes.rewrite import made_by

TFLITE = Format("TFLite", ("tflite.", "circle."), Rules(), open_sizes=True)
rule = TFLITE.rules.rule


def emit_all(op: str, inputs: Sequence[Any], types: Sequence[TensorType], **options: Any) -> list[Value]:
    """Record a builtin, and give all of its results. A list among the inputs becomes an int32 tensor."""
    circle, name = dialect("circle"), f"tflite.{op}"
    defaults = circle.schema.defaults(circle.options[name][1]) if name in circle.options else {}
    attrs = {key: value for key, value in defaults.items() if "subgraph" not in key} | options
    return record(name, [p.constant(x, np.int32) if isinstance(x, list) else x for x in inputs], types, attrs)


def emit(op: str, inputs: Sequence[Any], type: TensorType, **options: Any) -> Value:
    return emit_all(op, inputs, [type], **options)[0]


def softmax(x: Value, axis: int, type: TensorType) -> Value:
    last = shapes.moveaxis(x, axis, -1)
    result = emit("SOFTMAX", [last], TensorType(x.dtype, last.shape, type.quantization), beta=1.0)
    return shapes.moveaxis(result, -1, axis)


def average_pool(image: Value, window: Window, counts_pads: bool, quantization: Quantization | None) -> Value | None:
    """The builtin pads as "same" does or not at all, and never counts the padding."""
    same = window.margins == sliding(window.extent, window.size, window.strides, pads="same").pads
    padded = window.margins != ((0, 0), (0, 0))
    if padded and (not same or counts_pads):
        return None
    (height, width), (stride_h, stride_w) = window.size, window.strides
    return emit(
        "AVERAGE_POOL_2D",
        [image],
        TensorType(image.dtype, (image.shape[0], *window.output, image.shape[3]), quantization),
        padding="SAME" if padded else "VALID",
        stride_h=stride_h,
        stride_w=stride_w,
        filter_height=height,
        filter_width=width,
    )


def stored_constant(x: Value) -> Value | None:
    """The constant integers behind `x`, if it is a DEQUANTIZE of them."""
    node = made_by(translated(x), "tflite.DEQUANTIZE")
    return node.inputs[0] if node and node.inputs[0].data is not None and node.inputs[0].quantization else None


def marked(x: Value, quantization: Quantization | None) -> Value:
    """The same bytes with another quantisation."""
    x = translated(x)
    if x.data is not None:
        return p.constant(x.data, quantization=quantization)
    return x if x.quantization == quantization else reshaped(x, TensorType(x.dtype, x.shape, quantization))


def copy(x: Value) -> Value:
    return emit("RESHAPE", [x, list(x.shape) if is_static(x.shape) else _shape_of(x)], x.type)


def _shape_of(x: Value) -> Value:
    return emit("SHAPE", [x], TensorType(np.int32, [x.rank]), out_type="INT32")


def reshaped(x: Value, type: TensorType) -> Value:
    open_axes = sum(isinstance(dim, Expr) for dim in type.shape)
    shape = [-1 if isinstance(dim, Expr) and open_axes == 1 and 0 not in type.shape else dim for dim in type.shape]
    return emit("RESHAPE", [x, shape], type)


def size_value(dim: Dim) -> Value:
    """A dimension as an int32 scalar that the model computes."""
    names, bound = symbols_of([dim]), rewriting().sizes
    if unknown := names - bound.keys():
        raise ModelError(f"the size {', '.join(sorted(unknown))}, which no tensor tells")
    sizes = {name: p.cast(bound[name], np.int32) for name in sorted(names)}
    functions = {"floor": _floor_divide, "min": p.minimum, "max": p.maximum}
    return p.as_values(np.int32(0), evaluate(dim, sizes, functions))[1]


def _floor_divide(a: Any, b: Any) -> Value:
    return emit("FLOOR_DIV", p.as_values(a, b), TensorType(np.int32, ()))


def as_builtins(graph: Graph) -> Graph:
    """A graph of primitives as builtins, which read the open sizes from its inputs."""
    places: dict[str, tuple[Value, int]] = {}
    for x in graph.inputs:
        for axis, dim in enumerate(x.shape):
            if isinstance(dim, Expr) and dim.name:
                places.setdefault(dim.name, (x, axis))
    with recording() as tape:
        for name, (x, axis) in places.items():
            size = emit("GATHER", [_shape_of(x), p.constant(axis, np.int32)], TensorType(np.int32, ()))
            record("bind", [size], [], {"name": name})
    return TFLITE.rewrite(replace(graph, nodes=tape.nodes + graph.nodes))
