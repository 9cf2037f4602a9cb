"""Branches, loops and state as builtins."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from strop.formats.tflite.records import new_handle
from strop.formats.tflite.translation.emit import as_builtins, copy, emit, emit_all, rule
from strop.ir import Graph, Node, Value, Variable
from strop.operators import primitives as p
from strop.operators import shapes
from strop.operators.replay import call
from strop.operators.tape import current, recording


@rule("check")
def check(node: Node, holds: Value) -> None:
    """The format has no assertions."""


def _handle(variable: Variable) -> Value:
    node = Node("tflite.VAR_HANDLE", [], [new_handle()], {"container": None, "shared_name": variable.name})
    current().append(node)
    current().context.shared.setdefault("written variables", {})[variable.name] = variable
    return node.output


@rule("read_state")
def read_state(node: Node) -> Value:
    return emit("READ_VARIABLE", [_handle(node.attrs["variable"])], node.output.type)


@rule("write_state")
def write_state(node: Node, x: Value) -> None:
    emit_all("ASSIGN_VARIABLE", [_handle(node.attrs["variable"]), x], [])


def initialiser() -> list[Node]:
    """The node that gives the variables met so far their first values, if there are any."""
    variables = list(current().context.shared.get("written variables", {}).values())
    with recording() as tape:
        for variable in variables:
            emit_all("ASSIGN_VARIABLE", [_handle(variable), p.constant(variable.initial)], [])
    return [Node("tflite.CALL_ONCE", [], [], {"init_subgraph": Graph([], [], tape.nodes)})] if variables else []


def _subgraph(function: Callable[..., Sequence[Value]], like: Sequence[Value]) -> Graph:
    outer, inputs = current(), [Value(x.type) for x in like]
    with recording(outer.context, outer.depth + 1) as tape:
        graph = as_builtins(tape.graph(inputs, function(*inputs)))
    with recording() as tape:  # an output may be an input only in the same place, and cannot be a constant
        own = [x.producer or inputs[i : i + 1] == [x] for i, x in enumerate(graph.outputs)]
        outputs = [x if own[i] and x not in graph.outputs[:i] else copy(x) for i, x in enumerate(graph.outputs)]
    return Graph(inputs, outputs, graph.nodes + tape.nodes)


@rule("if")
def if_(node: Node, condition: Value, *captured: Value) -> list[Value]:
    first, second = (_subgraph(lambda *xs: call(graph, xs), captured) for graph in node.subgraphs)  # noqa: B023
    return emit_all(
        "IF", [condition, *captured], [x.type for x in node.outputs], then_subgraph=first, else_subgraph=second
    )


@rule("loop")
def loop(node: Node, count: Value, running: Value, *operands: Value) -> list[Value]:
    """WHILE carries (iteration, count, running, *carried, *captured, *stacks)."""
    carried = node.attrs["carried"]

    def step(i: Value, count: Value, _: Value, *values: Value) -> list[Value]:
        again, *results = call(node.attrs["body"], [i, *values[: len(operands)]])
        filled = [
            emit(
                "DYNAMIC_UPDATE_SLICE",
                [stack, row[None], shapes.pad_axis(p.cast(i, np.int32)[None], 0, 0, row.rank)],
                stack.type,
            )
            for stack, row in zip(values[len(operands) :], results[carried:])
        ]
        return [i + 1, count, again, *results[:carried], *values[carried : len(operands)], *filled]

    stacks = [p.full(x.shape, 0, x.dtype) for x in node.outputs[carried:]]
    inputs = [p.constant(0, np.int64), count, running, *operands, *stacks]
    test = _subgraph(lambda i, count, running, *_: [running & (i < count)], inputs)
    results = emit_all(
        "WHILE", inputs, [x.type for x in inputs], cond_subgraph=test, body_subgraph=_subgraph(step, inputs)
    )
    return [*results[3 : 3 + carried], *results[3 + len(operands) :]]
