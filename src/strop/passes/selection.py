"""Compute only the rows that are wanted: move a slice or a gather up through the row-wise work before it.

    (norm(h + mlp(h)))[:, 0]   ->   norm(g + mlp(g)), where g = h[:, 0]

A value is computed for the selected rows alone if all its users want just those. Working back from the outputs finds
such values. Each use of a selection then rebuilds them, from selected rows of whatever is computed whole.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from strop.ir import Dim, Graph, Node, Value
from strop.ir.dims import estimate
from strop.operators import primitives as p
from strop.operators.tape import current
from strop.operators.tensors import shapes
from strop.passes.layout import ALIASES
from strop.passes.rewrite import Rule, rewrite
from strop.passes.rows import Reads, Rows, on_selected, rows_read

SELECT_EARLY = "select-early"  # its name for `skip`
FEWER = 8  # times the rows that it drops to, for a selection to be worth moving: each operand is then gathered


class Want(NamedTuple):
    """That only some rows of a value are read. Wants with an equal `selection` are for the same ones."""

    selection: Hashable
    rows: Rows


@dataclass
class Wants:
    """The nodes that need compute only some rows, with what each then reads of its operands."""

    nodes: dict[Node, tuple[Want, Reads]] = field(default_factory=dict)
    uses: dict[Node, Sequence[Want | None]] = field(default_factory=dict)  # the nodes at which such wants start


def find_wants(
    graph: Graph,
    wanted_by: Callable[[Node], Sequence[Want | None] | None],
    reads_of: Callable[[Node, Rows], Reads | None] = rows_read,
) -> Wants:
    """`wanted_by` tells what a node that is computed whole wants of each operand, if that is less than all."""
    found = Wants()
    wanted: dict[Value, Want | None] = dict.fromkeys(graph.outputs)
    for node in reversed(graph.nodes):
        want, wants = wanted.get(node.output) if len(node.outputs) == 1 else None, None
        if want and (reads := reads_of(node, want.rows)) is not None:
            found.nodes[node] = want, reads
            wants = [Want(want.selection, rows) if rows and not rows.spread else None for rows in reads]
        elif own := wanted_by(node):
            found.uses[node] = wants = list(own)
        for value, each in zip(node.inputs, wants or [None] * len(node.inputs)):
            wanted[value] = each if wanted.get(value, each) == each else None
    return found


class Selector:
    """Rebuilds values for selected rows."""

    def __init__(self, graph: Graph, wants: Wants) -> None:
        self.wants, self.order = wants, {node: i for i, node in enumerate(graph.nodes)}
        self.renamed: dict[Value, Value] = {}  # the graph's values in a new one, if one is being made
        self.selected: dict[Node, Value] = {}

    def rows_of(self, value: Value, rows: Rows, count: Dim, pick: Callable[[Value, int], Value]) -> Value:
        """`pick` takes the `count` rows along an axis of a new value."""

        def operand(x: Value, own: Rows | None) -> Value:
            if own and x.producer in self.selected:
                return self.selected[x.producer]
            return own.select(self.renamed.get(x, x), pick) if own else self.renamed.get(x, x)

        for node in self._yet_to_build(value):
            want, reads = self.wants.nodes[node]
            inputs = [*map(operand, node.inputs, reads)]
            current().context.layer = node.name
            self.selected[node] = self.build(node, inputs, want.rows.selected_shape(node.output.shape, count))
        return operand(value, rows)

    def build(self, node: Node, inputs: list[Value], shape: tuple[Dim, ...]) -> Value:
        return on_selected(node, inputs, shape)

    def _yet_to_build(self, value: Value) -> list[Node]:
        found: set[Node] = set()
        pending = [value]
        while pending:
            node = pending.pop().producer
            if node and node in self.wants.nodes and node not in self.selected and node not in found:
                found.add(node)
                pending += [x for x, rows in zip(node.inputs, self.wants.nodes[node][1]) if rows]
        return sorted(found, key=self.order.__getitem__)


def select_early(graph: Graph) -> Graph:
    """Bodies of loops and branches are done only if the main graph gains, since a rewrite takes time."""
    does_work = any(node.op not in ALIASES for node in find_wants(graph, _wanted_by).nodes)
    return rewrite(graph, _rule) if does_work else graph


def _wanted_by(node: Node) -> list[Want | None] | None:
    x = node.inputs[0] if node.op in ("slice", "gather") else None
    if x is None or x.producer is None or node.output.size == 0:
        return None
    if node.op == "gather":
        axis, indices = node.attrs["axis"], node.inputs[1]
        is_few = estimate(indices.size) * FEWER <= estimate(x.shape[axis])
        return [Want((indices, x.shape[axis]), Rows((axis,))), None] if is_few and not _is_looked_up(x) else None
    for axis, cut in enumerate(zip(node.attrs["starts"], node.attrs["sizes"], node.attrs["steps"])):
        if estimate(cut[1]) * FEWER <= estimate(x.shape[axis]):
            return [Want((*cut, x.shape[axis]), Rows((axis,)))]
    return None


def _is_looked_up(table: Value) -> bool:
    """Block-quantised tables have a gather of their own, which can share a product's weights."""
    while table.producer and table.op in ALIASES:
        table = table.producer.inputs[0]
    return table.op == "dequantize"


def _rule(graph: Graph) -> Rule:
    selector = Selector(graph, wants := find_wants(graph, _wanted_by))

    def rule(node: Node, inputs: list[Value]) -> Value | None:
        selector.renamed.update(zip(node.inputs, inputs))
        want = wants.uses.get(node, [None])[0]
        if not want or node.inputs[0].producer not in wants.nodes:
            return None
        rows, (axis,) = want.rows, want.rows.axes
        if node.op == "gather":
            indices = shapes.ravel(inputs[1])
            picked = selector.rows_of(node.inputs[0], rows, indices.size, lambda x, at: p.take(x, indices, at))
            return p.reshape(picked, node.output.shape)
        starts, sizes, steps = (list(node.attrs[name]) for name in ("starts", "sizes", "steps"))
        cut = starts[axis], sizes[axis], steps[axis]
        picked = selector.rows_of(node.inputs[0], rows, sizes[axis], lambda x, at: shapes.slice_axis(x, at, *cut))
        starts[axis], steps[axis] = 0, 1
        return p.take_slice(picked, starts, sizes, steps)

    return rule
