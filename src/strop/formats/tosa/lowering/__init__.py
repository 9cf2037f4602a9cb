"""Any graph to a graph of TOSA operators."""

from __future__ import annotations

import numpy as np

from strop.errors import ModelError
from strop.formats.lowering import Lowering
from strop.formats.lowering.rules import peel
from strop.formats.tosa.lowering import control, elementwise, layers, movement
from strop.formats.tosa.lowering.rules import RULES, stored
from strop.formats.tosa.types import TosaType
from strop.ir import Graph, TensorType, Value
from strop.operators.tape import Rounding

XOR = "tosa.bitwise_xor"


def lower(graph: Graph, rounding: Rounding) -> Graph:
    graph = Lowering("TOSA", RULES, _stored)(graph, rounding)
    for node in graph.nodes:
        node.inputs = list(map(_unflipped, node.inputs))
    for _ in range(2):  # the second of each pair, and then the first
        used = {value for node in graph.nodes for value in node.inputs}.union(graph.outputs)
        graph.nodes = [node for node in graph.nodes if node.op != XOR or node.output in used]
    return graph


def _unflipped(x: Value) -> Value:
    """`y`, if `x` is `y ^ c ^ c`: each unsigned layer flips the top bit of its input and of its output."""
    once, second = peel(x, XOR)
    source, first = peel(once, XOR)
    return source if first is not None and first == second else x


def _stored(value: Value) -> Value:
    if isinstance(value.type, TosaType) and value.type.element == "shape":
        return value
    dtype, data = stored(value.dtype), value.data
    if value.size == 0:
        raise ModelError(f"an empty tensor ({value.type})")
    if data is not None and data.dtype == np.int64:
        ends = np.iinfo(np.int64)
        if ((data != data.astype(np.int32)) & (data != ends.min) & (data != ends.max)).any():
            raise ModelError("an int64 constant that is too large for int32")
        data = np.clip(data, -(2**31), 2**31 - 1)
    return Value(TensorType(dtype, value.shape), value.name, None if data is None else np.asarray(data.astype(dtype)))
