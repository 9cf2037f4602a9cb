"""An ONNX model rewritten so that ONNX Runtime's integer sums are exact.

On x86 without VNNI, its uint8 by int8 kernels saturate pairs of products at 16 bits. Its uint8 by uint8 kernels do not,
and adding 128 to both the weights and their zero points changes no result.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper, shape_inference

# By operator, the positions of the activation and its zero point, then of each weight with its own zero point. No
# activation is listed where the operator quantises it itself, always to uint8.
OPERANDS: dict[str, tuple[tuple[int, ...], dict[int, int]]] = {
    "MatMulInteger": ((0, 2), {1: 3}),
    "ConvInteger": ((0, 2), {1: 3}),
    "MatMulIntegerToFloat": ((0, 4), {1: 5}),
    "QLinearMatMul": ((0, 2), {3: 5}),
    "QLinearConv": ((0, 2), {3: 5}),
    "QGemm": ((0, 2), {3: 5}),
    "QAttention": ((0, 6), {1: 7}),
    "DynamicQuantizeMatMul": ((), {1: 3}),
    "DynamicQuantizeLSTM": ((), {1: 9, 2: 11}),
}


def make_weights_unsigned(model: ModelProto) -> None:
    """Rewrite `model` in place, subgraphs included."""
    if not any(node.op_type in OPERANDS for graph in _graphs(model.graph) for node in graph.node):
        return
    if not any(entry.domain in ("", "ai.onnx") for entry in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", 13))
    names = (f"strop.unsigned.{i}" for i in count())
    for graph, types in list(_typed_graphs(model.graph, shape_inference.infer_shapes(model).graph, {})):
        # Nodes are added in place: a copy of a node would detach the subgraphs that are still to be rewritten.
        for position, node in reversed(list(enumerate(graph.node))):
            for added in reversed(_unsign(node, types, names)):
                graph.node.insert(position, added)


def _subgraphs(graph: GraphProto) -> list[GraphProto]:
    return [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for inner in _subgraphs(graph):
        yield from _graphs(inner)


def _typed_graphs(
    graph: GraphProto, inferred: GraphProto, outer: dict[str, int]
) -> Iterator[tuple[GraphProto, dict[str, int]]]:
    """Each graph with the element types of the tensors that it can see. `inferred` is its copy with inner types."""
    declared = [*inferred.input, *inferred.value_info, *inferred.output]
    types = outer | {info.name: info.type.tensor_type.elem_type for info in declared}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    yield graph, types
    for inner, inferred_inner in zip(_subgraphs(graph), _subgraphs(inferred)):
        yield from _typed_graphs(inner, inferred_inner, types)


def _unsign(node: NodeProto, types: dict[str, int], names: Iterator[str]) -> list[NodeProto]:
    """Make `node` read unsigned weights, and return the nodes that compute them."""

    def has_type(positions: tuple[int, ...], wanted: int) -> bool:
        return any(types.get(node.input[i]) == wanted for i in positions if i < len(node.input))

    def add(op: str, *inputs: str, **attributes: object) -> str:
        added.append(helper.make_node(op, inputs, [next(names)], **attributes))  # type: ignore[arg-type]
        return added[-1].output[0]

    def shifted(name: str) -> str:
        if not name:
            return add("Constant", value=numpy_helper.from_array(np.array(128, np.uint8)))
        offset = add("Constant", value=numpy_helper.from_array(np.array(128, np.int32)))
        return add("Cast", add("Add", add("Cast", name, to=TensorProto.INT32), offset), to=TensorProto.UINT8)

    added: list[NodeProto] = []
    activation, weights = OPERANDS.get(node.op_type, ((), {}))
    if activation and not has_type(activation, TensorProto.UINT8):
        return added
    for weight, zero in weights.items():
        if has_type((weight, zero), TensorProto.INT8):
            node.input.extend([""] * (zero + 1 - len(node.input)))
            node.input[weight], node.input[zero] = shifted(node.input[weight]), shifted(node.input[zero])
    return added
