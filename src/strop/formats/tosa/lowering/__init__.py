"""Any graph to a graph of TOSA operators: decompose it, then apply a rule to each primitive."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from strop.errors import ModelError
from strop.formats.tosa.lowering import control, elementwise, layers, movement
from strop.formats.tosa.lowering.rules import RULES, stored
from strop.formats.tosa.types import TosaType
from strop.ir import Graph, NeedsFacts, Node, TensorType, Value
from strop.ir.dims import is_static
from strop.operators import primitives as p
from strop.operators.replay import call, substitute
from strop.operators.tape import Context, Rounding, recording


def lower(graph: Graph, rounding: Rounding) -> Graph:
    inputs = [Value(substitute(value.type, graph.usual), value.name) for value in graph.inputs]
    for value in inputs:
        if not (value.type.ranked and is_static(value.shape)):
            raise ModelError(f"input {value.name!r} is {value.type}; fix its shape first (strop opt --shape)")
    with recording(Context(rounding, graph.usual)) as tape:
        try:
            primitives = tape.graph(inputs, call(graph, inputs))
        except (NeedsFacts, p.NeedsCut) as error:
            raise ModelError("TOSA cannot express a shape that depends on the contents of a tensor") from error
    try:
        lowered = _lower(primitives)
    except ModelError as error:
        raise ModelError(f"TOSA cannot express {error}") from error
    for new, old in zip(lowered.outputs, graph.outputs):
        new.name = new.name or old.name
    return lowered


def _lower(graph: Graph) -> Graph:
    """Work backwards, so that a rule which takes in the nodes before its own leaves them unused."""
    pending, needed = list(graph.nodes), set(graph.outputs)
    replaced: dict[Value, Value] = {}
    nodes: list[Node] = []
    while pending:
        node = pending.pop()
        if needed.isdisjoint(node.outputs) and not _writes(node):
            continue
        if node.op.startswith("tosa."):
            nodes.append(node)
            needed.update(node.inputs)
            continue
        with recording(Context(layer=node.name)) as tape:
            results = _apply_rule(node)
        pending += tape.nodes
        replaced.update(zip(node.outputs, results, strict=True))
        needed.update(results)
    return _assemble(graph, nodes[::-1], replaced)


def _writes(node: Node) -> bool:
    inner = [each for graph in node.subgraphs for each in graph.walk()]
    return any(each.op in ("write_state", "tosa.variable_write") for each in (node, *inner))


def _apply_rule(node: Node) -> list[Value]:
    try:
        for value in (*node.inputs, *node.outputs):
            if not is_static(value.shape):
                raise ModelError("a shape that depends on the contents of a tensor")
        for rule in RULES.get(node.op, []):
            if (results := rule(node, *node.inputs)) is not None:
                return [results] if isinstance(results, Value) else results
        raise ModelError(f"{node.op} of {', '.join(str(value.type) for value in node.inputs)}")
    except ModelError as error:
        raise ModelError(f"{error}, in layer {node.name!r}" if node.name else error) from error


def _assemble(graph: Graph, nodes: list[Node], replaced: dict[Value, Value]) -> Graph:
    """The nodes over new values, which have the types that TOSA stores."""
    values: dict[Value, Value] = {}

    def final(value: Value) -> Value:
        while value in replaced:
            value = replaced[value]
        if value not in values:
            values[value] = _stored(value)
        return values[value]

    result = Graph(list(map(final, graph.inputs)), [], [])
    for node in nodes:
        inputs = list(map(final, node.inputs))
        if (undone := _undone(node.op, inputs)) is not None:
            values[node.output] = undone
            continue
        attrs = {name: _lower(attr) if isinstance(attr, Graph) else attr for name, attr in node.attrs.items()}
        result.nodes.append(Node(node.op, inputs, list(map(final, node.outputs)), attrs, node.name))
    result.outputs = list(map(final, graph.outputs))
    return replace(result, nodes=_live(result))


def _undone(op: str, inputs: list[Value]) -> Value | None:
    """`x`, for `x ^ c ^ c`: each unsigned layer flips the top bit of its input and of its output."""
    if op != "tosa.bitwise_xor" or inputs[0].op != op:
        return None
    x, mask = inputs[0].producer.inputs  # type: ignore[union-attr]
    same = mask.data is not None and inputs[1].data is not None and np.array_equal(mask.data, inputs[1].data)
    return x if same and x.shape == inputs[0].shape else None


def _live(graph: Graph) -> list[Node]:
    used = {value for node in graph.nodes for value in node.inputs}.union(graph.outputs)
    return [node for node in graph.nodes if node.op != "tosa.bitwise_xor" or node.output in used]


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
