"""Any graph to a graph of TOSA operators."""

from __future__ import annotations

from strop.formats.lowering.rules import peel
from strop.formats.tosa.lowering import control, elementwise, layers, movement
from strop.formats.tosa.lowering.driver import apply_rules
from strop.ir import Graph, Value
from strop.operators.tape import Rounding

XOR = "tosa.bitwise_xor"


def lower(graph: Graph, rounding: Rounding) -> Graph:
    graph = apply_rules(graph, rounding)
    for node in graph.nodes:
        node.inputs = list(map(_unflipped, node.inputs))
    for _ in range(2):  # the second of each pair, and then the first
        used = {value for node in graph.nodes for value in node.inputs}.union(graph.outputs)
        graph.nodes = [node for node in graph.nodes if node.op != XOR or node.output in used]
    return graph


def _unflipped(x: Value) -> Value:
    """`y`, if `x` is `y ^ c ^ c`: each unsigned layer flips the top bit of its input and of its output."""
    once, second = peel(x, XOR)
    source, first = peel(once, XOR)
    return source if first is not None and first == second else x
