"""Lowering a graph as read to primitives, under what is known of its inputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from strop.errors import ModelError
from strop.ir import Expr, Graph, NeedsFacts, TensorType, Value
from strop.ir.facts import input_fact, shape_fact
from strop.operators import primitives as p
from strop.operators.replay import call, substitute
from strop.operators.tape import Context, Rounding, live_nodes, recording


@dataclass
class Lowered:
    """A graph of primitives, right wherever all `guards` are non-negative.

    If lowering stopped for want of the facts in `needs`, the graph has no outputs and only finds those facts.
    """

    graph: Graph
    guards: list[Expr]
    needs: frozenset[str] = frozenset()


def decompose(graph: Graph, rounding: Rounding = "fast", facts: Mapping[str, Any] | None = None) -> Lowered:
    facts = facts or {}
    context = Context(rounding, facts)
    inputs = [Value(_input_type(value, i, facts), value.name) for i, value in enumerate(graph.inputs)]
    if unranked := [shape_fact(i) for i, value in enumerate(inputs) if not value.type.ranked]:
        return Lowered(Graph(inputs, [], []), [], frozenset(unranked))
    context.shared["inputs"] = {value: i for i, value in enumerate(inputs)}
    pinned = [
        p.constant(facts[input_fact(i)], quantization=value.quantization) if input_fact(i) in facts else value
        for i, value in enumerate(inputs)
    ]
    with recording(context) as tape:
        try:
            return Lowered(tape.graph(inputs, call(graph, pinned)), list(context.guards))
        except NeedsFacts as need:
            return probe(Lowered(Graph(inputs, [], tape.nodes), list(context.guards)), need.names)
        except p.NeedsCut as error:
            raise ModelError("a loop's tensors change shape as it runs, which is not supported here") from error


def probe(lowered: Lowered, needs: frozenset[str]) -> Lowered:
    """The part of a graph that runs before all of `needs` are known."""
    nodes = lowered.graph.nodes
    last = max((i for i, node in enumerate(nodes) if needs & names_bound_by(node)), default=-1)
    return Lowered(Graph(lowered.graph.inputs, [], live_nodes(nodes[: last + 1], [])), lowered.guards, needs)


def names_bound_by(node: Any) -> set[str]:
    if node.op == "bind":
        return {node.attrs["name"]}
    shapes = [value.shape for value in node.outputs] if node.op == "host" else []
    return {dim.name for shape in shapes for dim in shape if isinstance(dim, Expr) and dim.name and dim.name[0] == "#"}


def _input_type(value: Value, position: int, facts: Mapping[str, Any]) -> TensorType:
    if shape_fact(position) in facts:
        return TensorType(value.dtype, facts[shape_fact(position)], value.quantization)
    return substitute(value.type, facts)
