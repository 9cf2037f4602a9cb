"""The order of a prepared graph's nodes."""

from __future__ import annotations

from dataclasses import replace

from strop.ir import Graph, Node
from strop.passes.layout import ALIASES
from strop.passes.rewrite import made_by


def pack_early(graph: Graph) -> Graph:
    """Pack run-time weights as soon as they exist, so that doing so does not cut a chain of bands."""
    early: set[Node | None] = set()
    for node in reversed(graph.nodes):
        if node.op == "measure":  # nothing may pass the node that defines a size
            return graph
        if node.op == "store" or node in early:
            early.update([node, *[made_by(x, *ALIASES, "pad", "cast") for x in node.inputs]])
    times: dict[Node | None, int] = {}
    for i, node in enumerate(graph.nodes):
        times[node] = max(times.get(x.producer, -1) for x in node.inputs) if node in early else i
    return replace(graph, nodes=sorted(graph.nodes, key=times.__getitem__))
