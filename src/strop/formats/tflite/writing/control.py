"""Branches, loops and state as builtins."""

from __future__ import annotations

from strop.formats.tflite.records import new_handle
from strop.formats.tflite.writing.emit import as_builtins, copy, emit, emit_all, rule
from strop.formats.writing.driver import translated
from strop.formats.writing.generic import as_while
from strop.ir import Graph, Node, Value, Variable
from strop.operators import primitives as p
from strop.operators.tape import current, recording


def _handle(variable: Variable) -> Value:
    node = Node("tflite.VAR_HANDLE", [], [new_handle()], {"container": None, "shared_name": variable.name})
    current().append(node)
    return node.output


@rule("read_state")
def read_state(node: Node) -> Value:
    return emit("READ_VARIABLE", [_handle(node.attrs["variable"])], node.output.type)


@rule("write_state")
def write_state(node: Node, x: Value) -> list[Value]:
    return emit_all("ASSIGN_VARIABLE", [_handle(node.attrs["variable"]), x], [])


def initialiser(primitives: Graph) -> list[Node]:
    """The node that gives a graph's variables their first values, if there are any."""
    variables = dict.fromkeys(node.attrs["variable"] for node in primitives.walk() if "variable" in node.attrs)
    with recording() as tape:
        for variable in variables:
            emit_all("ASSIGN_VARIABLE", [_handle(variable), p.constant(variable.initial)], [])
    return [Node("tflite.CALL_ONCE", [], [], {"init_subgraph": Graph([], [], tape.nodes)})] if variables else []


def _as_subgraph(graph: Graph) -> Graph:
    """The graph as builtins, with a copy for each output that is a constant, a repeat or another place's input."""
    graph = as_builtins(graph)
    with recording() as tape:
        own = [x.producer or graph.inputs[i : i + 1] == [x] for i, x in enumerate(graph.outputs)]
        outputs = [x if own[i] and x not in graph.outputs[:i] else copy(x) for i, x in enumerate(graph.outputs)]
    return Graph(graph.inputs, outputs, graph.nodes + tape.nodes)


@rule("if")
def if_(node: Node, *inputs: Value) -> list[Value]:
    first, second = map(_as_subgraph, node.subgraphs)
    return emit_all("IF", inputs, [x.type for x in node.outputs], then_subgraph=first, else_subgraph=second)


@rule("loop")
def loop(node: Node, *inputs: Value) -> list[Value]:
    operands = list(map(translated, inputs))  # so that the subgraphs' inputs have the same quantisation
    return as_while(node, operands, "tflite.WHILE", "cond_subgraph", "body_subgraph", _as_subgraph)
