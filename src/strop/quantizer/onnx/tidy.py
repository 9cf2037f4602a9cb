"""Rewrites that leave an ONNX graph's meaning alone, and give it fewer tensors to round.

Exporters spell batch norms, gains and hard-swish out in many ways. Here they go into the layers' weights, or become
one operator.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from strop.formats.writing.driver import needed_nodes
from strop.formats.writing.rules import uniform
from strop.ir import UNKNOWN, Graph, Node, Value
from strop.operators.registry import constant
from strop.passes.rewrite import made_by
from strop.quantizer.folding import fold_constants
from strop.quantizer.network import ONE, private_copy
from strop.quantizer.onnx.nodes import CONV, DENSE, layer_of, make, set_layer
from strop.quantizer.onnx.opsets import widen_halves

Affine = tuple[Value, np.ndarray, np.ndarray]  # x, a and b of a * x + b


def tidy(graph: Graph) -> Graph:
    graph = private_copy(graph)
    widen_halves(graph)
    fold_constants(graph)
    for rule in (_plain, _hard_swish, _into_earlier_layer, _into_later_layer):
        _apply(graph, rule)
    return graph


def _apply(graph: Graph, rule: Any) -> None:
    """`rule(node, nodes, sole)` gives what stands for the node's result, and appends any nodes that make it."""
    sole = {x for x, users in graph.users().items() if len(users) == 1} - set(graph.outputs)
    replaced: dict[Any, Value] = {}
    nodes: list[Node] = []
    for node in graph.nodes:
        node.inputs = [replaced.get(x, x) for x in node.inputs]
        first = len(nodes)
        result = rule(node, nodes, sole) if len(node.outputs) == 1 and node.inputs else None
        if result is None:
            nodes.append(node)
            continue
        for new in nodes[first:]:
            new.name = new.name or node.name
        replaced[node.output] = result
        is_new = result in sole or any(result is new.output for new in nodes[first:])
        if is_new and result.producer:
            result.name, result.type = node.output.name, node.output.type
        if is_new and node.output in sole:
            sole.add(result)
        else:
            sole.discard(result)
    graph.outputs = [replaced.get(x, x) for x in graph.outputs]
    graph.nodes = needed_nodes(nodes, graph.outputs)


def _plain(node: Node, nodes: list[Node], sole: set[Value]) -> Value | None:
    """Identities go, and products with constant matrices become DENSE."""
    x, attrs = node.inputs[0], node.attrs
    if node.op == "onnx.Identity" or (node.op == "onnx.Dropout" and len(node.inputs) < 3):
        return x if x.producer else None
    if node.op not in ("onnx.MatMul", "onnx.Gemm") or attrs.get("transA") or x.data is not None:
        return None
    weights, bias = node.inputs[1].data, node.inputs[2].data if node.inputs[2:] else np.zeros(1, np.float32)
    if weights is None or bias is None or weights.ndim != 2 or weights.dtype != np.float32:
        return None
    weights = weights if attrs.get("transB") else weights.T
    weights = weights * np.float32(attrs["alpha"]) if attrs.get("alpha", 1) != 1 else weights
    if bias.shape[:-1] not in ((), (1,)):
        return None
    bias = np.broadcast_to(bias.ravel() * np.float32(attrs.get("beta", 1)), len(weights))
    nodes.append(Node(DENSE, [x, constant(weights), constant(bias)], [Value(UNKNOWN)]))
    return nodes[-1].output


def _affine(node: Node | None) -> Affine | None:
    """A node's meaning, if it is arithmetic with a finite float32 constant."""
    if node is None or node.op not in ("onnx.Add", "onnx.Sub", "onnx.Mul", "onnx.Div") or "broadcast" in node.attrs:
        return None
    x, other = node.inputs[::-1] if node.inputs[0].data is not None and node.op[5:] in ("Add", "Mul") else node.inputs
    if other.data is None or other.dtype != np.float32 or not np.isfinite(other.data).all():
        return None
    if node.op in ("onnx.Add", "onnx.Sub"):
        return x, np.ones_like(other.data), other.data if node.op == "onnx.Add" else -other.data
    if node.op == "onnx.Div" and not other.data.all():
        return None
    return x, other.data if node.op == "onnx.Mul" else 1 / other.data, np.zeros_like(other.data)


def _scalar_affine(y: Value) -> tuple[Value, float, float]:
    """x, a and b such that `y` is a * x + b, through one node at most."""
    found = _affine(y.producer)
    return (found[0], found[1].item(), found[2].item()) if found and found[1].size == 1 else (y, 1, 0)


def clip_bounds(node: Node) -> tuple[float, float] | None:
    if node.op == "onnx.Relu":
        return 0, np.inf
    if node.op != "onnx.Clip":
        return None
    bounds = [node.attrs.get("min", -np.inf), node.attrs.get("max", np.inf)]
    for i, given in enumerate(node.inputs[1:]):
        bounds[i] = bounds[i] if given is None else uniform(given)
    return None if None in bounds else (bounds[0], bounds[1])


def _gate_gain(gate: Value, x: Value) -> float | None:
    """g, if `gate` is g times the hard sigmoid that hard-swish has."""
    inner, gain, offset = _scalar_affine(gate)
    if (node := made_by(inner, "onnx.HardSigmoid")) and node.inputs[0] is x and not offset:
        slope, middle = node.attrs.get("alpha", 0.2), node.attrs.get("beta", 0.5)
        return gain if np.allclose([slope, middle], [1 / 6, 0.5], 1e-5) else None
    if (node := made_by(inner, "onnx.Clip")) and clip_bounds(node) == (0, 6) and not offset:
        source, *line = _scalar_affine(node.inputs[0])
        return 6 * gain if source is x and line == [1, 3] else None
    return None


def _hard_swish(node: Node, nodes: list[Node], sole: set[Value]) -> Value | None:
    """x * clip(x + 3, 0, 6) / 6 -> HardSwish(x), and likewise with HardSigmoid. Gains that follow merge."""
    if node.op == "onnx.Mul":
        for x, gate in (node.inputs, node.inputs[::-1]):
            if (gain := _gate_gain(gate, x)) is not None:
                return _times(nodes, make(nodes, "HardSwish", x), gain)
    middle, second, offset = _scalar_affine(node.output)
    x, first, earlier_offset = _scalar_affine(middle)
    if x is middle or offset or earlier_offset or middle not in sole or x.op != "onnx.HardSwish":
        return None
    sole.add(x)
    return _times(nodes, x, first * second)


def _times(nodes: list[Node], x: Value, gain: float) -> Value:
    return x if abs(gain - 1) < 1e-5 else make(nodes, "Mul", x, np.float32(gain))


def _for_channels(numbers: np.ndarray, layer_node: Node, channels: int) -> np.ndarray | None:
    """A constant as a vector, if it varies only along the channels of a layer's tensor, and adds no axes to it."""
    rank = 1 if layer_node.op == DENSE else layer_node.inputs[1].rank
    shape = (1,) * (rank - numbers.ndim) + numbers.shape
    fits = numbers.ndim <= rank and numbers.size in (1, channels) and numbers.size == shape[min(1, rank - 1)]
    return np.broadcast_to(numbers.ravel(), channels) if fits else None


def _into_earlier_layer(node: Node, nodes: list[Node], sole: set[Value]) -> Value | None:
    """a * layer(x) + b -> layer(x). A batch norm is that, and a hard sigmoid is that before a clip."""
    found, attrs = _affine(node), node.attrs
    x = found[0] if found else node.inputs[0]
    if x not in sole or x.producer is None or not (layer := layer_of(x.producer)):
        return None
    gain: Any
    offset: Any
    if found:
        gain, offset = (_for_channels(each, x.producer, len(layer.bias)) for each in found[1:])
    elif node.op == "onnx.HardSigmoid":
        gain, offset = ONE * attrs.get("alpha", 0.2), attrs.get("beta", 0.5)
    elif node.op == "onnx.BatchNormalization" and layer.axis == 1 and not attrs.get("training_mode"):
        scale, shift, mean, variance = parts = [each.data for each in node.inputs[1:]]
        if any(part is None or part.ndim != 1 for part in parts):
            return None
        gain = scale / np.sqrt(variance + attrs.get("epsilon", 1e-5))
        offset = shift - mean * gain
    else:
        return None
    if gain is None:
        return None
    layer = layer.scaled(ONE, gain)
    set_layer(x.producer, replace(layer, bias=layer.bias + offset))
    return make(nodes, "Clip", x, np.float32(0), np.float32(1)) if node.op == "onnx.HardSigmoid" else x


def _into_later_layer(node: Node, nodes: list[Node], sole: set[Value]) -> Value | None:
    """layer(a * x + b) -> layer(x). Padding would get no offset, so there it is layer(x + b / a)."""
    if node.op not in (CONV, DENSE) or not (layer := layer_of(node)):
        return None
    x, channels = node.inputs[0], layer.groups * layer.weights.shape[-1]
    gain, offset = np.ones(channels), np.zeros(channels)
    while x in sole and (found := _affine(x.producer)) and found[1].size == 1 and found[1].item() != 0:
        if found[1].ndim > (1 if node.op == DENSE else layer.weights.ndim):
            break
        x, gain, offset = found[0], gain * found[1].item(), offset + gain * found[2].item()
    if x is node.inputs[0] or (gain[0] == 1 and layer.padded):
        return None
    if not layer.padded:
        added = (layer.weights * layer.for_each_weight(offset)).reshape(len(layer.bias), -1).sum(1)
        layer = replace(layer, bias=layer.bias + added)
    elif offset.any():
        x = make(nodes, "Add", x, np.float32(offset[0] / gain[0]))
    nodes.append(replace(node, inputs=[x, *node.inputs[1:]], outputs=[Value(UNKNOWN)]))
    set_layer(nodes[-1], layer.scaled(1 / gain, ONE))
    return nodes[-1].output
