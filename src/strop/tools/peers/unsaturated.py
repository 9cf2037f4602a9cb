"""An ONNX model rewritten so that ONNX Runtime's integer sums are exact.

On x86 without VNNI, its uint8 by int8 kernels saturate pairs of products at 16 bits. Its uint8 by uint8 kernels do not,
and adding 128 to both the weights and their zero points changes no result.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
from onnx import GraphProto, TensorProto, numpy_helper

# By operator, the positions of the activation's zero point, then of each weight with its own. The activation has no
# zero point where the operator quantises it itself, always to uint8.
OPERANDS: dict[str, tuple[int | None, dict[int, int]]] = {
    "MatMulInteger": (2, {1: 3}),
    "MatMulIntegerToFloat": (4, {1: 5}),
    "QLinearMatMul": (2, {3: 5}),
    "QLinearConv": (2, {3: 5}),
    "QGemm": (2, {3: 5}),
    "QAttention": (6, {1: 7}),
    "DynamicQuantizeMatMul": (None, {1: 3}),
    "DynamicQuantizeLSTM": (None, {1: 9, 2: 11}),
}


def make_weights_unsigned(graph: GraphProto, folder: Path) -> None:
    """Rewrite `graph` in place. `folder` holds its external data."""
    signed = {each.name: each for each in graph.initializer if each.data_type == TensorProto.INT8}
    unsigned = {each.name for each in graph.initializer if each.data_type == TensorProto.UINT8}
    unsigned |= {node.output[2] for node in graph.node if node.op_type == "DynamicQuantizeLinear"}
    shifted: dict[str, TensorProto] = {}
    for node in graph.node:
        activation, weights = OPERANDS.get(node.op_type, (None, {}))
        names, places = dict(enumerate(node.input)), [*weights, *weights.values()]
        if (activation is None or names.get(activation) in unsigned) and all(names.get(i) in signed for i in places):
            for i in places:
                node.input[i] = name = f"{names[i]}+128"
                array = numpy_helper.to_array(signed[names[i]], str(folder))
                shifted[name] = numpy_helper.from_array(np.asarray(array.view(np.uint8) ^ 128), name)
    graph.initializer.extend(shifted.values())
