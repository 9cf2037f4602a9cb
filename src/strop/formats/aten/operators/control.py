"""Branches, loops, state, and the operators that are left to PyTorch."""

from __future__ import annotations

from strop.ir import Node, Value
from strop.operators import primitives as p
from strop.operators.registry import decomposition
from strop.operators.replay import call
from strop.operators.tensors import loops


@decomposition("aten.cond")
def cond(node: Node, condition: Value, *operands: Value) -> list[Value]:
    if_true, if_false = node.attrs["if_true"], node.attrs["if_false"]
    return p.cond(p.cast(condition, bool), lambda: call(if_true, operands), lambda: call(if_false, operands, 1))


@decomposition("aten.while_loop")
def while_loop(node: Node, *operands: Value) -> list[Value]:
    count = len(node.outputs)

    def step(*values: Value) -> list[Value]:
        carried = call(node.attrs["body"], values, 1)
        return [*call(node.attrs["test"], [*carried, *values[count:]], 2), *carried]

    (running,) = call(node.attrs["test"], operands)
    return loops.while_loop(running, step, operands[:count], operands[count:])


@decomposition("aten.write_state")
def write_state(node: Node, x: Value) -> None:
    p.write_state(node.attrs["variable"], x)


@decomposition("aten.composite")
def composite(node: Node, *inputs: Value) -> list[Value]:
    from strop.formats.aten.composites import lower

    return lower(node, inputs)
