"""Making ONNX nodes, and seeing those with weights as layers."""

from __future__ import annotations

from typing import Any

import numpy as np

from strop.ir import UNKNOWN, Node, Value
from strop.operators import primitives as p
from strop.operators.overloads import matmul
from strop.operators.registry import constant, decomposition
from strop.quantizer.network import Layer

OPSET = 14  # the first that has both HardSwish and a scale for each channel
# Gemm, or MatMul and the addition after it, until they are written: an input, weights [outputs, inputs] and a bias.
DENSE = "quantizer.Dense"
CONV, TRANSPOSED = "onnx.Conv", "onnx.ConvTranspose"


@decomposition(DENSE)
def _dense(node: Node, x: Value, weights: Value, bias: Value) -> Value:
    return matmul(x, p.transpose(weights, (1, 0))) + bias


def make(nodes: list[Node], op: str, *inputs: Any, **attrs: Any) -> Value:
    """Appends a node with one result. Inputs that are arrays become constants."""
    operands = [x if x is None or isinstance(x, Value) else constant(x) for x in inputs]
    nodes.append(Node(f"onnx.{op}", operands, [Value(UNKNOWN)], {"opset": OPSET} | attrs))
    return nodes[-1].output


def layer_of(node: Node) -> Layer | None:
    if node.op not in (DENSE, CONV, TRANSPOSED):
        return None
    x, *constants = node.inputs
    if x.data is not None or any(each.data is None or each.dtype != np.float32 for each in constants):
        return None
    weights, groups = constants[0].data, node.attrs.get("group", 1)
    if node.op == TRANSPOSED and groups != 1:
        return None
    weights = np.moveaxis(weights, 0, -1) if node.op == TRANSPOSED else np.moveaxis(weights, 1, -1)
    bias = constants[1].data if constants[1:] else np.zeros(len(weights), np.float32)
    if node.op == DENSE:
        return Layer(weights, bias, -1)
    dilations = tuple(node.attrs.get("dilations", [1] * (weights.ndim - 2)))
    padded = any(node.attrs.get("pads", ())) or node.attrs.get("auto_pad", "").startswith("SAME")
    return Layer(weights, bias, 1, groups, dilations, padded, node.op == TRANSPOSED)


def stored_weights(node: Node, weights: np.ndarray) -> np.ndarray:
    """A layer's weights in the order that the node has them."""
    return np.ascontiguousarray(np.moveaxis(weights, -1, 0 if node.op == TRANSPOSED else 1))


def set_layer(node: Node, layer: Layer) -> None:
    node.inputs[1:] = constant(stored_weights(node, layer.weights)), constant(layer.bias, np.float32)
