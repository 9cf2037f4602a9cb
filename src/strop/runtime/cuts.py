"""Sizes that need no tensor's work are found at the start of a call, so that they do not cut the model in two."""

from __future__ import annotations

from strop.ir import Graph, Node, Value
from strop.ir.dims import symbols_of
from strop.ir.facts import Contents, Fact
from strop.operators.registry import PRIMITIVES
from strop.operators.sizes.sources import SMALL
from strop.passes.decompose import names_bound_by
from strop.passes.rewrite import symbols_in


def sizes_first(graph: Graph) -> list[Node]:
    """The nodes, starting with those that derive sizes from sizes and small inputs, in as few rounds as can be."""
    rounds = dict.fromkeys(graph.inputs, 0)
    ready: dict[Fact, int] = dict.fromkeys(symbols_of(dim for value in graph.inputs for dim in value.shape), 0)
    light: dict[Node, int] = {}
    if not any(node.op == "bind" for node in graph.nodes):
        return graph.nodes
    for node in graph.nodes:
        if not (node.op in PRIMITIVES or node.op in ("dims", "check", "bind")) or not all(map(_is_small, node.outputs)):
            continue
        waits = [rounds.get(value) for value in node.inputs if value.data is None]
        waits += [ready.get(name) for name in symbols_in(node)]
        if None not in waits:
            light[node] = max(filter(None, waits), default=0)
            rounds.update(dict.fromkeys(node.outputs, light[node]))
            ready.update(dict.fromkeys(names_bound_by(node), light[node] + 1))
    early: list[Node] = []
    needed: set[Value] = set()
    for node in reversed(light):  # a check that comes before a size may be what makes it sound
        if node.op == "bind" or (node.op == "check" and early) or not needed.isdisjoint(node.outputs):
            early.append(node)
            needed.update(node.inputs)
    early.reverse()
    first = dict.fromkeys(sorted(early, key=lambda node: (light[node], node.op == "bind")))
    return [*first, *[node for node in graph.nodes if node not in first]]


def origins(graph: Graph) -> dict[Fact, frozenset[Fact]]:
    """For each name that a cut binds, the inputs' contents and symbols from which its value comes."""
    values = {value: frozenset[Fact]([Contents(i)]) for i, value in enumerate(graph.inputs)}
    found: dict[Fact, frozenset[Fact]] = {}
    for node in graph.nodes if any(map(names_bound_by, graph.nodes)) else ():
        sizes = [found.get(name, [name]) for name in symbols_in(node) - names_bound_by(node)]
        own = frozenset[Fact]().union(*sizes, *[values.get(value, ()) for value in node.inputs])
        values.update(dict.fromkeys(node.outputs, own))
        found.update(dict.fromkeys(names_bound_by(node), own))
    return found


def _is_small(x: Value) -> bool:
    return isinstance(x.size, int) and x.size <= SMALL
