"""Bringing an ONNX graph to the opset and the float type that quantised files need."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.ir import UNKNOWN, Graph, Node, Value
from strop.operators.registry import constant
from strop.quantizer.network import private_copy
from strop.quantizer.onnx.nodes import OPSET, make

OLDEST = 7  # before this, operators broadcast in another way
FLOAT, HALF = 1, 10  # ONNX's numbers for these types
# For each operator, the attributes that have become its next inputs, with their type.
NOW_INPUTS: dict[str, tuple[Any, ...]] = {
    "Clip": (np.float32, "min", "max"),
    "Dropout": (np.float32, "ratio"),
    "ReduceSum": (np.int64, "axes"),
    "Slice": (np.int64, "starts", "ends", "axes"),
    "Split": (np.int64, "split"),
    "Squeeze": (np.int64, "axes"),
    "Unsqueeze": (np.int64, "axes"),
}


def upgrade(graph: Graph) -> None:
    """Rewrites, in place, the nodes of older opsets than OPSET."""
    nodes: list[Node] = []
    for node in graph.nodes:
        if node.op.count(".") == 1 and node.attrs.get("opset", OPSET) < OPSET:
            _upgrade(node, nodes)
        else:
            nodes.append(node)
    graph.nodes = nodes


def _upgrade(node: Node, nodes: list[Node]) -> None:
    op, attrs, opset = node.op.removeprefix("onnx."), node.attrs, node.attrs["opset"]
    if opset < OLDEST or (op == "Scan" and opset < 9) or attrs.get("spatial") == 0:
        raise ModelError(f"{node} is of opset {opset}; convert the model to opset {OPSET} with onnx.version_converter")
    attrs["opset"] = OPSET
    attrs.pop("spatial", None)
    for key, attr in attrs.items():
        if isinstance(attr, Graph):
            attrs[key] = private_copy(attr)
            upgrade(attrs[key])
    dtype, *names = NOW_INPUTS.get(op, (None,))
    if attrs.keys() & names:
        node.inputs += [constant(attrs.pop(name), dtype) if name in attrs else None for name in names]
    elif op == "TopK" and "k" in attrs:
        node.inputs.append(constant([attrs.pop("k")], np.int64))
    elif op == "Pad" and "pads" in attrs:
        node.inputs += [constant(attrs.pop("pads"), np.int64), constant(attrs.pop("value", 0), np.float32)]
    elif op == "Scatter":
        node.op = "onnx.ScatterElements"
    elif op in ("Upsample", "Resize") and opset < 11:
        scales = constant(attrs.pop("scales"), np.float32) if "scales" in attrs else node.inputs[1]
        shrinks = scales.data is not None and scales.data.min() < 1
        node.op, node.inputs = "onnx.Resize", [node.inputs[0], None, scales]
        attrs |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "ceil" if shrinks else "floor"}
        attrs["mode"] = attrs.get("mode", "nearest").replace("bilinear", "linear")
    elif op in ("Softmax", "LogSoftmax", "Hardmax") and opset < 13 and attrs.setdefault("axis", 1) != -1:
        x = node.inputs[0]  # these took every axis from that one on
        rows = make(nodes, op, make(nodes, "Flatten", x, axis=attrs["axis"]), axis=-1)
        node = Node("onnx.Reshape", [rows, make(nodes, "Shape", x)], node.outputs, {"opset": OPSET}, node.name)
    nodes.append(node)


def widen_halves(graph: Graph) -> None:
    """Makes a graph compute in float32 where it had float16, in place. Its inputs and outputs keep their types."""
    if any(node.subgraphs for node in graph.nodes):
        return
    nodes: list[Node] = []
    wide: dict[Any, Value] = {x: make(nodes, "Cast", x, to=FLOAT) for x in graph.inputs if x.dtype == np.float16}
    wide |= {x: constant(x.data, np.float32) for x in graph.values() if x.data is not None and x.dtype == np.float16}
    for node in graph.nodes:
        attrs = {key: _widened(key, attr) for key, attr in node.attrs.items()}
        nodes.append(replace(node, inputs=[wide.get(x, x) for x in node.inputs], attrs=attrs))
    for i, x in enumerate(graph.outputs):
        if x.dtype == np.float16 and x.producer:
            narrow = graph.outputs[i] = make(nodes, "Cast", x, to=HALF)
            narrow.name, narrow.type, x.name, x.type = x.name, x.type, "", UNKNOWN
    graph.nodes = nodes


def _widened(name: str, attr: Any) -> Any:
    if isinstance(attr, np.ndarray):
        return attr.astype(np.float32) if attr.dtype == np.float16 else attr
    return FLOAT if name in ("to", "dtype") and attr == HALF else attr
