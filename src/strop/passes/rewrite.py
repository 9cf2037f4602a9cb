"""The driver of every pass over primitives: a graph is rebuilt node by node, and a rule may replace each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from strop.ir import Graph, Node, Value
from strop.ir.dims import symbols_of
from strop.operators.registry import PRIMITIVES, record, record_again
from strop.operators.tape import current, recording

# Given a node and its rebuilt inputs, a rule returns the result, or `None` to keep the node.
Rule = Callable[[Node, list[Value]], Value | None]


def rewrite(graph: Graph, make_rule: Callable[[Graph], Rule]) -> Graph:
    """Apply a rule to a graph and its subgraphs. Equal nodes merge, and dead ones go."""
    rule = make_rule(graph)
    # A region's inputs have producers outside it, which rules must not see.
    parameters = [Value(value.type, value.name) if value.producer else value for value in graph.inputs]
    values = dict(zip(graph.inputs, parameters))
    with recording() as tape:
        for node in graph.nodes:
            tape.context.layer = node.name
            inputs = [values.get(value, value) for value in node.inputs]
            if (result := rule(node, inputs)) is not None:
                values[node.outputs[0]] = result
            elif node.op in PRIMITIVES or node.op == "dims":
                values[node.outputs[0]] = record_again(node, inputs)
            else:
                values.update(zip(node.outputs, _keep(node, inputs, make_rule)))
        rebuilt = tape.graph(parameters, [values.get(value, value) for value in graph.outputs])
    return replace(graph, inputs=parameters, outputs=rebuilt.outputs, nodes=rebuilt.nodes)


def has_operator(graph: Graph, op: str) -> bool:
    return any(node.op == op for node in graph.walk())


def keep(node: Node, inputs: Sequence[Value]) -> Value:
    """The node as it is, on new inputs."""
    return record_again(node, inputs)


def is_elementwise(node: Node) -> bool:
    return node.op in PRIMITIVES and PRIMITIVES[node.op].family == "elementwise"


def made_by(value: Value, *ops: str) -> Node | None:
    """The value's producer, if it is one of these operators."""
    node = value.producer
    return node if node and node.op in ops else None


def _keep(node: Node, inputs: list[Value], make_rule: Callable[[Graph], Rule]) -> list[Value]:
    """A node with effects or subgraphs, on new inputs and with the rule applied within those."""
    if inputs == node.inputs and not node.subgraphs:
        current().append(node)
        return node.outputs
    attrs = {name: rewrite(attr, make_rule) if isinstance(attr, Graph) else attr for name, attr in node.attrs.items()}
    return record(node.op, inputs, [value.type for value in node.outputs], attrs)


def symbols_in(node: Node) -> set[str]:
    """The symbols in the attributes and results of a primitive."""

    def within(item: Any) -> set[str]:
        return set().union(*map(within, item)) if type(item) is tuple else symbols_of([item])

    return within((*node.attrs.values(), *[value.shape for value in node.outputs]))
