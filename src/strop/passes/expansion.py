"""Spell out the named steps of quantised arithmetic, but for the operands of products, which kernels take as bytes."""

from __future__ import annotations

from collections.abc import Container

from strop.ir import Graph, Node, Value
from strop.operators import primitives as p
from strop.operators.numbers.quantized import MOVES
from strop.passes.rewrite import made_by, rewrite


def expand_tails(graph: Graph) -> Graph:
    return _expand(graph, _centered_operands(graph))


def expand_all(graph: Graph) -> Graph:
    """Spell out every named quantised step. This comes after the kernels have been chosen."""
    return _expand(graph, ())


def _expand(graph: Graph, kept: Container[Node]) -> Graph:
    def is_due(node: Node) -> bool:
        return node.op in p.EXPANSIONS and node not in kept

    def rule(node: Node, inputs: list[Value]) -> Value | None:
        return p.EXPANSIONS[node.op](*inputs, **node.attrs) if is_due(node) else None

    return rewrite(graph, lambda _: rule) if any(map(is_due, graph.walk())) else graph


def _centered_operands(graph: Graph) -> set[Node]:
    found = set()
    for x in (x for node in graph.walk() if node.op in ("contract", "convolve") for x in node.inputs):
        while move := made_by(x, "cast", *MOVES):
            x = move.inputs[0]
        if center := made_by(x, "center"):
            found.add(center)
    return found
