"""Quantising an ONNX graph to ONNX: its own operators between QuantizeLinear and DequantizeLinear."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from strop.errors import InputError
from strop.formats.onnx import writer
from strop.formats.onnx.tensors import TYPES
from strop.formats.writing.driver import needed_nodes
from strop.ir import UNKNOWN, Graph, Node, Quantization, TensorType, Value
from strop.operators.registry import constant
from strop.passes.rewrite import made_by
from strop.quantizer.layers import Rounded
from strop.quantizer.network import EVERYTHING, Layer, Role, Shapes, Step
from strop.quantizer.onnx.nodes import DENSE, OPSET, TRANSPOSED, layer_of, make, stored_weights
from strop.quantizer.onnx.opsets import upgrade
from strop.quantizer.onnx.tidy import clip_bounds, tidy
from strop.quantizer.ranges import READS

MOVES = "DepthToSpace Expand Flatten Gather MaxPool Pad Reshape Slice SpaceToDepth Split Squeeze Transpose Unsqueeze"
SUMS = ("Add", "Sub", "AveragePool", "GlobalAveragePool", "ReduceMean")
SPATIAL = ("MaxPool", "AveragePool", "GlobalAveragePool", "Resize")
CURVES = {"HardSwish": "hard_swish", "Sigmoid": "sigmoid", "Tanh": "tanh", "Gelu": "gelu"}
CURVES |= dict.fromkeys(("HardSigmoid", "LeakyRelu", "PRelu", "Softmax", "MatMul", "Exp"), "")
# ONNX Runtime has integer kernels for the others.
NO_KERNEL = (
    "Sub",
    "ReduceMean",
    "ConvTranspose",
    "HardSwish",
    "HardSigmoid",
    "Tanh",
    "Gelu",
    "PRelu",
    "Exp",
    "Softmax",
)


class Onnx:
    """Inner tensors are uint8, for which ONNX Runtime has its fastest kernels."""

    def __init__(self) -> None:
        self.ranks: dict[Node, int] = {}  # of the input of each DENSE

    def prepare(self, graph: Graph) -> Graph:
        if graph.metadata.get("format") != "onnx":
            raise InputError("only an ONNX model can be written as ONNX; end the output in .tflite, .circle or .tosa")
        graph = tidy(graph)
        upgrade(graph)
        opsets = graph.metadata["opsets"]
        graph.metadata["opsets"] = opsets | {"": max(opsets.get("", 0), OPSET)}
        return graph

    def describe(self, step: Step, shapes: Shapes) -> Step:
        node = step.nodes[0]
        if _is_global_average(node, shapes):  # only that has an integer kernel
            node.op, node.inputs, node.attrs = "onnx.GlobalAveragePool", node.inputs[:1], {"opset": OPSET}
        op = step.op
        if node.op != DENSE and node.op != f"onnx.{op}":
            return step
        has_constants = len(step.inputs) < len(node.inputs)
        step = replace(step, has_kernel=op not in NO_KERNEL, keeps_axes=lambda axis: op in SPATIAL and axis == 1)
        if layer := layer_of(node):
            self.ranks[node] = len(shapes[node.inputs[0]])
            return replace(step, role=Role.LAYER, layer=layer, gives_floats=node.op == DENSE)
        if bounds := clip_bounds(node):
            return replace(step, role=Role.CLAMP, bounds=bounds, keeps_axes=lambda axis: True)
        if op == "Concat":
            axis = node.attrs["axis"] % len(shapes[node.output])
            return replace(step, role=Role.JOIN, axis=axis, keeps_axes=lambda axis: True, has_kernel=not has_constants)
        if op in MOVES.split() and step.inputs == node.inputs[:1] and not _pads_with_number(node):
            return replace(step, role=Role.MOVE)
        if (
            op == "Resize"
            and shapes[node.inputs[0]][:2] == shapes[node.output][:2]
            and node.attrs.get("mode") != "cubic"
        ):
            role = Role.MOVE if node.attrs.get("mode", "nearest") == "nearest" else Role.BLEND
            return replace(step, role=role, inputs=step.inputs[:1])
        if op in ("Add", "Sub", "Mul"):
            role = Role.PRODUCT if op == "Mul" else Role.SUM
            return replace(
                step, role=role, keeps_axes=lambda axis: True, has_kernel=step.has_kernel and not has_constants
            )
        if op in SUMS:
            return replace(step, role=Role.SUM)
        if op in CURVES:
            return replace(step, role=Role.CURVE, reads=READS.get(CURVES[op], EVERYTHING))
        return step

    def adds_in_pairs(self, step: Step) -> bool:
        """It does on x86 without VNNI, but for depthwise layers."""
        assert step.layer
        weights = step.layer.weights
        return step.has_kernel and not (weights.shape[-1] == 1 and len(weights) == step.layer.groups > 1)

    def multiply(self, nodes: list[Node], x: Value, factors: np.ndarray | Value) -> Value:
        return make(nodes, "Mul", x, factors)

    def quantize(self, nodes: list[Node], x: Value, grid: Quantization, is_end: bool = False) -> Value:
        dtype = np.int8 if is_end else np.uint8
        own = grid if is_end else Quantization(grid.scale, grid.zero_point + 128)
        stored = make(nodes, "QuantizeLinear", x, *_parameters(own, dtype))
        stored.type = TensorType(dtype, (), own, ranked=False)
        return stored

    def dequantize(self, nodes: list[Node], stored: Value) -> Value:
        own = stored.quantization
        assert own
        if stored.data is not None and own.per_tensor:  # it meets activations
            stored = constant(stored.data.view(np.uint8) ^ 128)
            own = Quantization(own.scale, own.zero_point + 128)
        rounding = made_by(stored, "onnx.QuantizeLinear")
        parameters = rounding.inputs[1:] if rounding else _parameters(own, stored.dtype)
        return make(nodes, "DequantizeLinear", stored, *parameters)

    def layer(self, nodes: list[Node], step: Step, x: Value, weights: Layer | Rounded, step_size: float) -> Value:
        node = step.nodes[0]
        is_matmul = node.op == DENSE and self.ranks[node] != 2
        kernel: Any = stored_weights(node, weights.weights if isinstance(weights, Layer) else weights.codes)
        kernel = np.ascontiguousarray(kernel.T) if is_matmul else kernel
        bias: Any = weights.bias.astype(np.float32)
        if isinstance(weights, Rounded):
            axis = int(is_matmul or node.op == TRANSPOSED)
            zeros = np.zeros(len(weights.scales), np.int8)
            kernel = make(nodes, "DequantizeLinear", kernel, weights.scales, zeros, axis=axis)
            if step_size and not is_matmul:
                unit = weights.scales * np.float32(step_size)
                bias = make(nodes, "DequantizeLinear", np.rint(bias / unit).astype(np.int32), unit, axis=0)
        if is_matmul:
            product = make(nodes, "MatMul", x, kernel)
            return make(nodes, "Add", product, bias) if bias.any() else product
        if node.op == DENSE:
            return make(nodes, "Gemm", x, kernel, bias, transB=1)
        return make(nodes, node.op.removeprefix("onnx."), x, kernel, bias, **node.attrs)

    def finish(self, graph: Graph) -> Graph:
        graph = replace(graph, nodes=needed_nodes(graph.nodes, graph.outputs), metadata=dict(graph.metadata))
        names = {numpy_name: name for name, numpy_name in TYPES.values()}
        for side, values in (("inputs", graph.inputs), ("outputs", graph.outputs)):
            graph.metadata[side] = [
                declared | {"type": f"tensor({names[x.dtype.name]})"} if x.quantization else declared
                for x, declared in zip(values, graph.metadata[side])
            ]
        for node in graph.nodes:
            for x in set(node.outputs).difference(graph.outputs):
                x.type = UNKNOWN  # as if it had been read
        return graph

    def save(self, graph: Graph, original: Graph, path: Path) -> int:
        return writer.save(graph, path)


def _parameters(grid: Quantization, dtype: Any) -> list[Value]:
    return [constant(grid.scale.item(), np.float32), constant(grid.zero_point.item(), dtype)]


def _is_global_average(node: Node, shapes: Shapes) -> bool:
    if node.op != "onnx.ReduceMean" or not node.attrs.get("keepdims", 1) or len(shapes[node.output]) != 4:
        return False
    axes = node.inputs[1].data if node.inputs[1:] else node.attrs.get("axes")
    return axes is not None and sorted(axis % 4 for axis in axes) == [2, 3]


def _pads_with_number(node: Node) -> bool:
    fill = node.inputs[2] if node.op == "onnx.Pad" and len(node.inputs) > 2 else None
    return fill is not None and (fill.data is None or bool(fill.data.any()))
