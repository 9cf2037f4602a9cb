"""Rules for branches, loops and state."""

from __future__ import annotations

import numpy as np

from strop.formats.tosa.lowering.rules import emit, rule, stored
from strop.ir import Node, Value, Variable
from strop.operators import primitives as p
from strop.operators import shapes
from strop.operators.registry import record
from strop.operators.replay import call
from strop.operators.tracing import trace


def _variable(node: Node) -> Variable:
    variable = node.attrs["variable"]
    return Variable(variable.name, variable.initial.astype(stored(variable.initial.dtype)))


@rule("read_state")
def read_state(node: Node) -> Value:
    return emit("variable_read", [], node.output.dtype, node.output.shape, variable=_variable(node))


@rule("write_state")
def write_state(node: Node, x: Value) -> list[Value]:
    return record("tosa.variable_write", [x], [], {"variable": _variable(node)})


@rule("if")
def branch(node: Node, *inputs: Value) -> list[Value]:
    graphs = {"then_graph": node.attrs["if_true"], "else_graph": node.attrs["if_false"]}
    return record("tosa.cond_if", inputs, [value.type for value in node.outputs], graphs)


@rule("loop")
def loop(node: Node, count: Value, running: Value, *rest: Value) -> list[Value]:
    """A TOSA loop carries everything: the counter, the stacked results, and what the body uses from outside."""
    carried, stacks = node.attrs["carried"], node.outputs[node.attrs["carried"] :]

    def step(i: Value, limit: Value, _: Value, *values: Value) -> list[Value]:
        again, *results = call(node.attrs["body"], [i, *values[: len(rest)]])
        filled = [
            p.where(shapes.along(p.equal(p.iota(stack.shape[0], np.int64), i), 0, stack.rank), row, stack)
            for row, stack in zip(results[carried:], values[len(rest) :])
        ]
        return [i + 1, limit, again, *results[:carried], *values[carried : len(rest)], *filled]

    inputs = [p.constant(0, np.int64), count, running, *rest, *[p.full(x.shape, 0, x.dtype) for x in stacks]]
    graphs = {
        "cond_graph": trace(lambda i, limit, again, *_: again & (i < limit), *inputs),
        "body_graph": trace(step, *inputs),
    }
    results = record("tosa.while_loop", inputs, [value.type for value in inputs], graphs)[3:]
    return [*results[:carried], *results[len(rest) :]]
