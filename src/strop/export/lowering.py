"""Lowering for export, which has no Python to fall back on: one region, for every size that is left open."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from strop.errors import InputError, ModelError
from strop.ir import Graph, Node, Shape
from strop.ir.dims import symbols_of
from strop.ir.facts import Contents, Fact, Facts
from strop.ir.inner import upper_bound
from strop.operators.tape import Rounding
from strop.passes.decompose import Lowered, decompose

REASONS = {"bind": "a shape there depends on the data", "host": "it runs in Python"}


def lower_whole(graph: Graph, rounding: Rounding, shapes: Mapping[str, Shape]) -> Lowered:
    """Lower the graph to one region of primitives.

    A dimension that `shapes` does not give takes the size that the file declares for it, if there is one.
    """
    given = {i: shapes[value.name] for i, value in enumerate(graph.inputs) if value.name in shapes}
    named = symbols_of(dim for shape in shapes.values() for dim in shape)
    usual = {name: size for name, size in graph.usual.items() if name not in named}
    lowered = decompose(graph, rounding, Facts(usual, shapes=given), measures=True)
    if lowered.needs or any(map(_is_unbounded, lowered.graph.walk())):  # unrolled, its sizes may be fixed
        lowered = decompose(graph, rounding, Facts(usual, shapes=given))
    for value in lowered.graph.inputs:
        if not value.type.ranked:
            raise InputError(f"input {value.name!r} is {value.type}: give its shape, as in --shape {value.name}=1,2,3")
    for node in lowered.graph.walk():
        if node.op in REASONS:
            raise ModelError(f"cannot export the node {node.name!r}: {REASONS[node.op]}")
    for i, value in enumerate(graph.inputs):
        if Contents(i) in lowered.needs:
            readers = ", ".join(map(repr, graph.users()[value]))
            raise ModelError(f"cannot export {readers}: a shape depends on the contents of the input {value.name!r}")
    if lowered.needs:
        raise must_be_fixed(lowered.needs)
    return lowered


def _is_unbounded(node: Node) -> bool:
    """Whether only a run can tell how much memory the node needs."""
    stored = () if node.op == "slice" else node.outputs
    return node.op in ("bind", "spill") or any(upper_bound(value.size) is None for value in stored)


def must_be_fixed(names: Iterable[Fact]) -> InputError:
    listed = ", ".join(sorted(map(str, names)))
    return InputError(f"this model's code depends on {listed}: give that a size with --shape")


def open_sizes(shapes: Sequence[Shape]) -> list[str]:
    """The names of the open sizes in the shapes, in the order in which they first occur."""
    return list(dict.fromkeys(name for shape in shapes for dim in shape for name in sorted(symbols_of([dim]))))
