"""Any graph to a graph of TOSA operators."""

from __future__ import annotations

from functools import cache

import numpy as np

from strop.errors import ModelError
from strop.formats.tosa.types import TosaType
from strop.formats.tosa.writing import control, elementwise, layers, movement
from strop.formats.tosa.writing.rules import TOSA, stored
from strop.formats.writing.rules import peel
from strop.ir import Graph, Node, TensorType, Value
from strop.operators.tape import Rounding
from strop.passes.layout import sink_layout

XOR = "tosa.bitwise_xor"


def translate(graph: Graph, rounding: Rounding) -> Graph:
    result = TOSA.rewrite(sink_layout(TOSA.decompose(graph, rounding)))
    try:
        result = _in_own_types(result)
    except ModelError as error:
        raise TOSA.refusal(error) from error
    for new, old in zip(result.outputs, graph.outputs):
        new.name = new.name or old.name
    _cancel_flips(result)
    return result


def _in_own_types(graph: Graph) -> Graph:
    convert = cache(_stored)
    result = Graph([*map(convert, graph.inputs)], [*map(convert, graph.outputs)], [])
    for node in graph.nodes:
        attrs = {name: _in_own_types(attr) if isinstance(attr, Graph) else attr for name, attr in node.attrs.items()}
        inputs, outputs = ([*map(convert, side)] for side in (node.inputs, node.outputs))
        result.nodes.append(Node(node.op, inputs, outputs, attrs, node.name))
    return result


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


def _cancel_flips(graph: Graph) -> None:
    """Each unsigned layer flips the top bit of its input and of its output, so between layers the flips cancel."""
    for node in graph.nodes:
        node.inputs = list(map(_unflipped, node.inputs))
    for _ in range(2):  # the second of each pair, and then the first
        used = {value for node in graph.nodes for value in node.inputs}.union(graph.outputs)
        graph.nodes = [node for node in graph.nodes if node.op != XOR or node.output in used]


def _unflipped(x: Value) -> Value:
    """`y`, if `x` is `y ^ c ^ c`."""
    once, second = peel(x, XOR)
    source, first = peel(once, XOR)
    return source if first is not None and first == second else x
