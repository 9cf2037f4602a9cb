"""Computing the nodes whose inputs are all constants, so that layers have their weights as plain arrays."""

from __future__ import annotations

from typing import Any

from strop.errors import StropError
from strop.ir import Graph, NeedsFacts, Node, Value
from strop.operators.registry import DECOMPOSITIONS
from strop.operators.tape import recording
from strop.operators.tracing import as_list

FEW = 1024  # elements that a result may have beyond those of its inputs


def fold_constants(graph: Graph) -> None:
    """Changes the graph in place."""
    known: dict[Any, Value] = {}
    kept = []
    for node in graph.nodes:
        node.inputs = [known.get(x, x) for x in node.inputs]
        if not set(node.outputs).isdisjoint(graph.outputs) or not (results := _computed(node)):
            kept.append(node)
        else:
            known |= results
    graph.nodes = kept


def _computed(node: Node) -> dict[Value, Value]:
    given = [x for x in node.inputs if x is not None]
    if not given or any(x.data is None for x in given) or node.subgraphs or node.op not in DECOMPOSITIONS:
        return {}
    try:
        with recording() as tape:
            results = as_list(DECOMPOSITIONS[node.op](node, *node.inputs))
    except (StropError, NeedsFacts):
        return {}
    most = sum(x.size for x in given) + FEW
    if tape.nodes or any(x is None or x.data is None or x.size > most for x in results):
        return {}
    return {old: Value(new.type, old.name, new.data) for old, new in zip(node.outputs, results)}
