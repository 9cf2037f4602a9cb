"""Any graph to TOSA's operators: decompose it, then apply a rule to each primitive."""

from __future__ import annotations

import numpy as np

from strop.errors import ModelError
from strop.formats.lowering.generic import GENERIC
from strop.formats.tosa.lowering.rules import RULES, stored
from strop.formats.tosa.types import TosaType
from strop.ir import Graph, NeedsFacts, Node, TensorType, Value
from strop.ir.dims import is_static
from strop.operators import primitives as p
from strop.operators.replay import call, substitute
from strop.operators.tape import Context, Rounding, recording

WRITES = ("write_state", "tosa.variable_write")


def apply_rules(graph: Graph, rounding: Rounding) -> Graph:
    primitives = _decompose(graph, rounding)
    try:
        lowered = _lower(primitives)
    except ModelError as error:
        raise ModelError(f"TOSA cannot express {error}") from error
    for new, old in zip(lowered.outputs, graph.outputs):
        new.name = new.name or old.name
    return lowered


def _decompose(graph: Graph, rounding: Rounding) -> Graph:
    inputs = [Value(substitute(value.type, graph.usual), value.name) for value in graph.inputs]
    for value in inputs:
        if not (value.type.ranked and is_static(value.shape)):
            raise ModelError(f"input {value.name!r} is {value.type}; fix its shape first (strop opt --shape)")
    with recording(Context(rounding, graph.usual)) as tape:
        try:
            return tape.graph(inputs, call(graph, inputs))
        except (NeedsFacts, p.NeedsCut) as error:
            raise ModelError("TOSA cannot express a shape that depends on the contents of a tensor") from error


def _lower(graph: Graph) -> Graph:
    """Work backwards, so that a rule which takes in the nodes before its own leaves them unused."""
    pending, needed = list(graph.nodes), set(graph.outputs)
    replaced: dict[Value, Value] = {}
    nodes: list[Node] = []
    while pending:
        node = pending.pop()
        if needed.isdisjoint(node.outputs) and not any(each.op in WRITES for each in Graph([], [], [node]).walk()):
            continue
        if node.op.startswith("tosa."):
            nodes.append(node)
            needed.update(node.inputs)
            continue
        with recording(Context(layer=node.name)) as tape:
            results = _apply(node)
        pending += tape.nodes
        replaced.update(zip(node.outputs, results, strict=True))
        needed.update(results)
    return _assemble(graph, nodes[::-1], replaced)


def _apply(node: Node) -> list[Value]:
    try:
        if not all(is_static(value.shape) for value in (*node.inputs, *node.outputs)):
            raise ModelError("a shape that depends on the contents of a tensor")
        for rule in (*RULES.get(node.op, ()), *GENERIC.get(node.op, ())):
            if (results := rule(node, *node.inputs)) is not None:
                return [results] if isinstance(results, Value) else results
        raise ModelError(f"{node.op} of {', '.join(str(value.type) for value in node.inputs)}")
    except ModelError as error:
        raise ModelError(f"{error}, in layer {node.name!r}" if node.name else error) from error


def _assemble(graph: Graph, nodes: list[Node], replaced: dict[Value, Value]) -> Graph:
    values: dict[Value, Value] = {}

    def final(value: Value) -> Value:
        while value in replaced:
            value = replaced[value]
        if value not in values:
            values[value] = _stored(value)
        return values[value]

    result = Graph(list(map(final, graph.inputs)), list(map(final, graph.outputs)), [])
    for node in nodes:
        attrs = {name: _lower(attr) if isinstance(attr, Graph) else attr for name, attr in node.attrs.items()}
        result.nodes.append(Node(node.op, [*map(final, node.inputs)], [*map(final, node.outputs)], attrs, node.name))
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
