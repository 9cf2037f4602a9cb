"""Spell out block-quantised values, for whatever cannot read their codes."""

from __future__ import annotations

from strop.ir import Graph, Node, Value
from strop.operators.numbers.block_quantized import expanded
from strop.operators.registry import PRIMITIVES, apply
from strop.passes.rewrite import has_operator, rewrite


def expand_blocks(graph: Graph) -> Graph:
    return rewrite(graph, lambda _: _expand) if has_operator(graph, "dequantize") else graph


def _expand(node: Node, inputs: list[Value]) -> Value | None:
    if node.op == "dequantize":
        return expanded(*inputs, **node.attrs)
    has_become_constant = node.op in PRIMITIVES and inputs != node.inputs and all(x.data is not None for x in inputs)
    return apply(node.op, *inputs, **node.attrs) if has_become_constant else None
