"""Nodes that are written whole: the format's own, and `strop.ops`, ONNX and PyTorch nodes that have a builtin."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from typing import Any

import numpy as np

from strop.formats.tflite.records import CUSTOM
from strop.formats.tflite.writing import from_aten, from_onnx
from strop.formats.tflite.writing.emit import average_pool, emit, softmax
from strop.ir import Graph, Node, Quantization, TensorType, Value
from strop.ir.dims import is_static
from strop.operators import primitives as p
from strop.operators.layers.windows import sliding
from strop.operators.registry import DECOMPOSITIONS, decomposition, record
from strop.operators.tape import current, recording
from strop.operators.tensors import shapes

WHOLE = "whole"
# These depend on what is known while decomposing, so they are always decomposed.
KNOWING = tuple(f"tflite.{name}" for name in ("SHAPE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE"))
SIMPLE = {
    "ops.add": "ADD",
    "ops.sub": "SUB",
    "ops.mul": "MUL",
    "ops.relu": "RELU",
    "ops.relu6": "RELU6",
    "ops.elu": "ELU",
    "ops.gelu": "GELU",
    "ops.hard_swish": "HARD_SWISH",
    "ops.sigmoid": "LOGISTIC",
    "ops.softmax": "SOFTMAX",
}
POOLS = ("ops.avgpool2d", "ops.global_avgpool2d")
FUSING = ("ADD", "SUB", "MUL", "RELU", "RELU6")  # on floats these stay primitives, which can join the layer before


def keep_builtins(graph: Graph, builtins: Container[str]) -> Graph:
    """A copy whose decomposition leaves such nodes as builtins."""
    values = {value: Value(value.type) for node in graph.nodes for value in node.outputs}
    nodes = []
    for node in graph.nodes:
        own = (node.op in builtins or node.op.startswith(CUSTOM)) and not node.subgraphs and node.op not in KNOWING
        whole = own or node.op in (*SIMPLE, *POOLS, "ops.data_convert", *from_onnx.BUILTINS, *from_aten.BUILTINS)
        inputs, outputs = ([values.get(x, x) for x in side] for side in (node.inputs, node.outputs))
        nodes.append(
            Node(WHOLE, inputs, outputs, {"node": node}, node.name)
            if whole
            else replace(node, inputs=inputs, outputs=outputs)
        )
    return replace(graph, outputs=[values.get(x, x) for x in graph.outputs], nodes=nodes)


@decomposition(WHOLE)
def _whole(wrapper: Node, *inputs: Any) -> Any:
    node, tape = wrapper.attrs["node"], current()
    decompose = DECOMPOSITIONS[node.op]
    if all(x is None or p.known(x) is not None for x in inputs):
        return decompose(node, *inputs)
    with recording(tape.context, tape.depth) as trial:
        found = decompose(node, *inputs)
    results = [found] if isinstance(found, Value) else found
    types = [TensorType(new.dtype, new.shape, old.quantization) for new, old in zip(results, node.outputs)]
    builtin: Any
    if any(inner.op == "bind" for inner in trial.nodes):
        builtin = None
    elif node.op.startswith("ops."):
        builtin = _from_library(node, [x for x in inputs if x is not None], types[0])
    elif node.op.startswith("onnx."):
        builtin = from_onnx.builtin_for(node, inputs, types)
    elif node.op.startswith("aten."):
        builtin = from_aten.builtin_for(node, inputs, types[0])
    else:
        builtin = record(node.op, inputs, types, node.attrs)
    if builtin is None:
        tape.nodes += trial.nodes
    return results if builtin is None else builtin


def _from_library(node: Node, inputs: list[Value], type: TensorType) -> Value | None:
    x, types = inputs[0], [*[x.type for x in inputs], type]
    if node.op == "ops.data_convert":
        real, stored = types if type.quantization else types[::-1]
        name = "QUANTIZE" if type.quantization else "DEQUANTIZE"
        return emit(name, inputs, type) if real.dtype == np.float32 and _is_byte(stored) else None
    floats = all(each.dtype == np.float32 for each in types)
    quantized = all(_is_byte(each) and each.dtype == type.dtype for each in types)
    if node.op in POOLS:
        return _pool(node, x, type) if floats or (quantized and x.quantization == type.quantization) else None
    name = SIMPLE[node.op]
    if not (_has_byte_kernel(name, type) if quantized else floats and name not in FUSING):
        return None
    return softmax(x, node.attrs["axis"], type) if name == "SOFTMAX" else emit(name, inputs, type)


def _has_byte_kernel(name: str, result: TensorType) -> bool:
    if name in ("LOGISTIC", "SOFTMAX"):
        return result.quantization == Quantization(1 / 256, np.iinfo(result.dtype).min)
    return name not in ("ELU", "GELU")


def _is_byte(type: TensorType) -> bool:
    return type.dtype in (np.int8, np.uint8) and type.quantization is not None and type.quantization.per_tensor


def _pool(node: Node, x: Value, type: TensorType) -> Value | None:
    attrs, first = node.attrs, node.attrs["layout"] == "NCHW"
    image = shapes.channels_last(x) if first else x
    if "size" not in attrs and not is_static(image.shape[1:3]):
        return None
    size = attrs.get("size", image.shape[1:3])
    window = sliding(
        image.shape[1:3], size, attrs.get("stride") or size, 1, attrs.get("padding", 0), attrs.get("ceil_mode", False)
    )
    result = average_pool(image, window, attrs.get("count_include_pad", False), type.quantization)
    return shapes.channels_first(result) if first and result is not None else result
