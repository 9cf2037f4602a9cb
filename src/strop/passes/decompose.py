"""Lowering a graph as read to primitives, under what is known of its inputs."""

from __future__ import annotations

from dataclasses import dataclass, replace

from strop.errors import ModelError
from strop.ir import Expr, Graph, NeedsFacts, Node, TensorType, Value
from strop.ir.facts import NO_FACTS, Fact, Facts, Guard, InputShape
from strop.ir.names import DataName
from strop.operators import primitives as p
from strop.operators.replay import call, substitute
from strop.operators.tape import Context, Rounding, live_nodes, recording
from strop.passes.objects import objects_in_python


@dataclass
class Lowered:
    """A graph of primitives, right wherever all `guards` are non-negative.

    If lowering stopped for want of the facts in `needs`, the graph has no outputs and only finds those facts.
    """

    graph: Graph
    guards: dict[Expr, Guard]
    need: NeedsFacts | None = None

    @property
    def needs(self) -> frozenset[Fact]:
        return self.need.names if self.need else frozenset()


def decompose(
    graph: Graph,
    rounding: Rounding = "fast",
    facts: Facts = NO_FACTS,
    presumes: bool = False,
    measures: bool = False,
    may_cut: bool = False,
) -> Lowered:
    """The graph in primitives, under these facts.

    With `presumes` it may add optional guards, which the caller must test, and with `may_cut` cuts that it could do
    without. With `measures` it may use inner sizes, which need no unrolling and no cut.
    """
    context = Context(rounding, facts, presumes=presumes, measures=measures, may_cut=may_cut)
    inputs = [Value(_input_type(value, i, facts), value.name) for i, value in enumerate(graph.inputs)]
    if unranked := [InputShape(i) for i, value in enumerate(inputs) if not value.type.ranked]:
        return Lowered(Graph(inputs, [], []), {}, NeedsFacts(unranked))
    context.inputs = {value: i for i, value in enumerate(inputs)}
    pinned = [
        p.constant(facts.contents[i], quantization=value.quantization) if i in facts.contents else value
        for i, value in enumerate(inputs)
    ]
    with recording(context) as tape:
        try:
            return Lowered(objects_in_python(tape.graph(inputs, call(graph, pinned))), context.guards)
        except NeedsFacts as need:
            found = probe(Lowered(Graph(inputs, [], tape.nodes), context.guards), need)
            return replace(found, graph=objects_in_python(found.graph))
        except p.NeedsCut as error:
            raise ModelError("a loop's tensors change shape as it runs, which is not supported here") from error


def probe(lowered: Lowered, need: NeedsFacts) -> Lowered:
    """The part of a graph that runs before all that is needed is known."""
    nodes = lowered.graph.nodes
    last = max((i for i, node in enumerate(nodes) if need.names & names_bound_by(node)), default=-1)
    return Lowered(Graph(lowered.graph.inputs, [], live_nodes(nodes[: last + 1], [])), lowered.guards, need)


def names_bound_by(node: Node) -> set[Fact]:
    """The sizes and contents that a run finds at this node."""
    if node.op == "bind":
        return {node.attrs["name"]}
    if node.op != "host":
        return set()
    dims = [dim for value in node.outputs for dim in value.shape if isinstance(dim, Expr)]
    return {dim.name for dim in dims if isinstance(dim.name, DataName)}


def _input_type(value: Value, position: int, facts: Facts) -> TensorType:
    shape = facts.shapes.get(position)
    return substitute(value.type if shape is None else TensorType(value.dtype, shape, value.quantization), facts.sizes)
