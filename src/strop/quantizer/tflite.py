"""Quantising to TFLite's builtins, from which Circle and TOSA files are written too."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from strop import formats
from strop.formats.tflite.records import FileGraph
from strop.formats.tflite.writer import as_builtins
from strop.formats.tflite.writing import integer
from strop.formats.tflite.writing.emit import emit
from strop.formats.writing.rules import uniform
from strop.ir import Graph, Node, Quantization, TensorType, Value
from strop.ir.dims import is_static
from strop.operators.registry import constant
from strop.operators.tape import recording
from strop.quantizer.folding import fold_constants
from strop.quantizer.layers import Rounded
from strop.quantizer.network import EVERYTHING, Layer, Role, Shapes, Step, private_copy
from strop.quantizer.onnx.tidy import tidy
from strop.quantizer.ranges import READS

DEPTHWISE, TRANSPOSED = "tflite.DEPTHWISE_CONV_2D", "tflite.TRANSPOSE_CONV"
SPATIAL = ("MAX_POOL_2D", "AVERAGE_POOL_2D", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
CURVES = {"HARD_SWISH": "hard_swish", "LOGISTIC": "sigmoid", "TANH": "tanh", "GELU": "gelu"}


class Tflite:
    def prepare(self, graph: Graph) -> Graph:
        graph = tidy(graph) if graph.metadata.get("format") == "onnx" else graph
        graph = private_copy(as_builtins(replace(graph, entries={})))
        fold_constants(graph)
        graph.nodes = list(map(_as_builtin, graph.nodes))
        return graph

    def describe(self, step: Step, shapes: Shapes) -> Step:
        node = step.nodes[0]
        activation = node.attrs.get("fused_activation_function", "NONE")
        if activation not in ("NONE", *integer.CLAMPS):
            return step
        step = replace(step, bounds=integer.CLAMPS.get(activation, EVERYTHING))
        if bounds := integer.bounds_of(node):
            return replace(step, role=Role.CLAMP, bounds=bounds, keeps_axes=lambda axis: True)
        if node.op in integer.LAYERS:
            layer = _layer_of(node, shapes)
            return replace(step, role=Role.LAYER, layer=layer) if layer else step
        if node.op in integer.JOINS:
            axis = node.attrs["axis"] % len(shapes[node.output]) if step.op == "CONCATENATION" else -1
            return replace(step, role=Role.JOIN, axis=axis, keeps_axes=lambda other: axis >= 0)
        if node.op in integer.MOVES or node.op in integer.BLENDS:
            role = Role.MOVE if node.op in integer.MOVES else Role.BLEND
            return replace(step, role=role, keeps_axes=lambda axis: _keeps(step, shapes, axis))
        if step.op in ("ADD", "SUB", "MUL", "MEAN"):
            role = Role.PRODUCT if step.op == "MUL" else Role.SUM
            return replace(step, role=role, keeps_axes=lambda axis: step.op != "MEAN" or _keeps(step, shapes, axis))
        if node.op in (*integer.RESCALING, *integer.TABLES, *integer.FIXED_RESULTS):
            reads = READS.get(CURVES.get(step.op, ""), EVERYTHING)
            return replace(step, role=Role.CURVE, reads=reads, fixed=integer.FIXED_RESULTS.get(node.op))
        return step

    def adds_in_pairs(self, step: Step) -> bool:
        return False

    def multiply(self, nodes: list[Node], x: Value, factors: np.ndarray | Value) -> Value:
        return _add(nodes, "MUL", [x, factors if isinstance(factors, Value) else constant(factors)], x.type)

    def quantize(self, nodes: list[Node], x: Value, grid: Quantization, is_end: bool = False) -> Value:
        return _add(nodes, "QUANTIZE", [x], TensorType(np.int8, x.shape, grid))

    def dequantize(self, nodes: list[Node], stored: Value) -> Value:
        return _add(nodes, "DEQUANTIZE", [stored], TensorType(np.float32, stored.shape))

    def layer(self, nodes: list[Node], step: Step, x: Value, weights: Layer | Rounded, step_size: float) -> Value:
        node, axis = step.nodes[0], 3 if step.nodes[0].op == DEPTHWISE else 0
        if isinstance(weights, Layer):
            kernel = constant(np.swapaxes(weights.weights, 0, axis))
        else:
            stored = constant(np.swapaxes(weights.codes, 0, axis), quantization=Quantization(weights.scales, 0, axis))
            kernel = self.dequantize(nodes, stored)
        inputs = [node.inputs[0], kernel, x] if node.op == TRANSPOSED else [x, kernel]
        nodes.append(
            replace(node, inputs=[*inputs, constant(weights.bias, np.float32)], outputs=[Value(node.output.type)])
        )
        return nodes[-1].output

    def finish(self, graph: Graph) -> Graph:
        return integer.fuse_quantization(graph)

    def save(self, graph: Graph, original: Graph, path: Path) -> int:
        if isinstance(original, FileGraph):
            graph = _with_records(graph, original)
        formats.save(graph, path)
        return path.stat().st_size


def _with_records(graph: Graph, original: FileGraph) -> Graph:
    """The graph with the original's signature. If its ends have not changed, the labels and scaling hold too."""
    keeps_ends = [x.dtype for x in (*graph.inputs, *graph.outputs)] == [
        x.dtype for x in (*original.inputs, *original.outputs)
    ]
    kept = {name: data for name, data in original.attachments.items() if name == "TFLITE_METADATA" and keeps_ends}
    result = FileGraph(
        graph.inputs, graph.outputs, graph.nodes, graph.name, graph.usual, attachments=kept, archive=original.archive
    )
    ends = {x.index: new for x, new in zip([*original.inputs, *original.outputs], [*graph.inputs, *graph.outputs])}
    for key, signature in original.metadata["signatures"].items():
        if signature["subgraph"] == 0:
            named = {
                side: {name: ends[index] for name, index in signature[side].items()} for side in ("inputs", "outputs")
            }
            result.metadata.setdefault("signatures", {})[key] = named
            result.entries = result.entries | {key: graph}
    return result


def _add(nodes: list[Node], op: str, inputs: list[Any], type: TensorType, **options: Any) -> Value:
    with recording() as tape:
        result = emit(op, inputs, type, **options)
    nodes += tape.nodes
    return result


def _as_builtin(node: Node) -> Node:
    """The node, or one that means the same and has a better integer kernel."""
    if node.op == "tflite.AVERAGE_POOL_2D" and _is_global(node):  # a mean has a scale of its own
        return _instead_of(node, "MEAN", [node.inputs[0], [1, 2]], keep_dims=True)
    if node.op == "tflite.DIV" and node.output.dtype == np.float32 and np.all(divisor := node.inputs[1].data):
        return _instead_of(node, "MUL", [node.inputs[0], constant(1 / divisor)], **node.attrs)
    if node.op != "tflite.custom.Convolution2DTransposeBias" or not is_static(node.output.shape):
        return node
    x, weights, bias = node.inputs
    padding, stride_w, stride_h = np.frombuffer(node.attrs["custom_options"], "<i4", 3).tolist()
    options = {"padding": "SAME" if padding == 1 else "VALID", "stride_h": stride_h, "stride_w": stride_w}
    return _instead_of(node, "TRANSPOSE_CONV", [list(node.output.shape), weights, x, bias], **options)


def _is_global(pool: Node) -> bool:
    attrs = pool.attrs
    covers = pool.inputs[0].shape[1:3] == (attrs["filter_height"], attrs["filter_width"])
    return covers and pool.output.shape[1:3] == (1, 1) and attrs["fused_activation_function"] == "NONE"


def _instead_of(node: Node, op: str, inputs: list[Any], **options: Any) -> Node:
    nodes: list[Node] = []
    _add(nodes, op, inputs, node.output.type, **options)
    return replace(nodes[0], outputs=node.outputs, name=node.name)


def _layer_of(node: Node, shapes: Shapes) -> Layer | None:
    x, weights, bias = integer.layer_operands(node)
    if (
        x not in shapes
        or weights.data is None
        or weights.dtype != np.float32
        or (bias is not None and bias.data is None)
    ):
        return None
    kernel = np.swapaxes(weights.data, 0, 3) if node.op == DEPTHWISE else weights.data
    offsets = np.zeros(len(kernel), np.float32) if bias is None else bias.data.ravel()
    if kernel.ndim == 2:
        return Layer(kernel, offsets, -1)
    dilations = tuple(node.attrs.get(f"dilation_{axis}_factor", 1) for axis in "hw")
    groups = shapes[x][-1] // kernel.shape[-1]
    return Layer(kernel, offsets, -1, groups, dilations, node.attrs["padding"] == "SAME", node.op == TRANSPOSED)


def _keeps(step: Step, shapes: Shapes, axis: int) -> bool:
    node = step.nodes[0]
    before, after = shapes[step.inputs[0]], shapes[step.output]
    if step.op in SPATIAL:
        return axis == 3
    if step.op == "PAD" or (step.op == "PADV2" and uniform(node.inputs[2]) == -np.inf):
        return node.inputs[1].data is not None and node.inputs[1].data[axis, 0] == 0
    if step.op == "MEAN":
        return (
            node.inputs[1].data is not None
            and len(before) == len(after)
            and axis not in node.inputs[1].data % len(before)
        )
    return False
