"""Rules for branches, loops and state."""

from __future__ import annotations

import numpy as np

from strop.formats.tosa.writing.rules import TOSA, emit, rule, stored
from strop.formats.writing.generic import as_while
from strop.ir import Node, Value, Variable
from strop.operators import primitives as p
from strop.operators.registry import record


def _variable(node: Node) -> Variable:
    """The node's variable, in a type that TOSA can store.

    TOSA's variables hold neither bool nor 16-bit integers, but float32 holds those exactly.
    """
    variable = node.attrs["variable"]
    dtype = stored(variable.initial.dtype)
    return Variable(variable.name, variable.initial.astype(np.float32 if dtype in (bool, np.int16) else dtype))


@rule("read_state")
def read_state(node: Node) -> Value:
    variable, dtype = _variable(node), node.output.dtype
    held = variable.initial.dtype if variable.initial.dtype.kind == "f" else dtype
    return p.cast(emit("variable_read", [], held, node.output.shape, variable=variable), dtype)


@rule("write_state")
def write_state(node: Node, x: Value) -> list[Value]:
    variable = _variable(node)
    held = p.cast(x, variable.initial.dtype)
    return record("tosa.variable_write", [held], [], {"variable": variable})


@rule("if")
def branch(node: Node, *inputs: Value) -> list[Value]:
    graphs = {"then_graph": TOSA.rewrite(node.attrs["if_true"]), "else_graph": TOSA.rewrite(node.attrs["if_false"])}
    return record("tosa.cond_if", inputs, [value.type for value in node.outputs], graphs)


@rule("loop")
def loop(node: Node, *inputs: Value) -> list[Value]:
    return as_while(node, inputs, "tosa.while_loop", "cond_graph", "body_graph", TOSA.rewrite)
