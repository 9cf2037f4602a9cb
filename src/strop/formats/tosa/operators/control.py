"""Branches, loops and variables."""

from __future__ import annotations

from strop.formats.tosa.operators.common import operator
from strop.ir import Node, Value
from strop.operators import primitives as p
from strop.operators.replay import call


@operator("cond_if", computes=False)
def cond_if(node: Node, condition: Value, *inputs: Value) -> list[Value]:
    if_true, if_false = node.attrs["then_graph"], node.attrs["else_graph"]
    return p.cond(condition, lambda: call(if_true, inputs, 0), lambda: call(if_false, inputs, 1))


@operator("while_loop", computes=False)
def while_loop(node: Node, *inputs: Value) -> list[Value]:
    def holds(*carried: Value) -> Value:
        (condition,) = call(node.attrs["cond_graph"], carried, 0)
        return condition

    def step(_: Value, *carried: Value) -> list[Value]:
        results = call(node.attrs["body_graph"], carried, 1)
        return [holds(*results), *results]

    return p.loop_while(holds(*inputs), step, inputs)


@operator("variable_read", computes=False)
def variable_read(node: Node) -> Value:
    return p.read_state(node.attrs["variable"])


@operator("variable_write", computes=False)
def variable_write(node: Node, x: Value) -> list[Value]:
    p.write_state(node.attrs["variable"], x)
    return []
