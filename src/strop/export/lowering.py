"""Lowering for export, which has no Python to fall back on: one region, with every shape fixed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from strop.errors import InputError, ModelError
from strop.ir import Graph
from strop.ir.dims import is_static
from strop.ir.facts import input_fact, shape_fact
from strop.operators.tape import Rounding
from strop.passes.decompose import decompose

REASONS = {"bind": "a shape there depends on the data", "host": "it runs in Python"}


def lower_whole(graph: Graph, rounding: Rounding, shapes: Mapping[str, Sequence[int]]) -> Graph:
    """A dimension that `shapes` leaves open takes the size that the file declares for it."""
    given = {shape_fact(i): tuple(shapes[value.name]) for i, value in enumerate(graph.inputs) if value.name in shapes}
    lowered = decompose(graph, rounding, {**graph.usual, **given})
    for value in lowered.graph.inputs:
        if not (value.type.ranked and is_static(value.shape)):
            raise InputError(f"input {value.name!r} is {value.type}: fix its shape, as in --shape {value.name}=1,2,3")
    for node in lowered.graph.walk():
        if node.op in REASONS:
            raise ModelError(f"cannot export the node {node.name!r}: {REASONS[node.op]}")
    for i, value in enumerate(graph.inputs):
        if input_fact(i) in lowered.needs:
            readers = ", ".join(map(repr, graph.users()[value]))
            raise ModelError(f"cannot export {readers}: a shape depends on the contents of the input {value.name!r}")
    return lowered.graph
