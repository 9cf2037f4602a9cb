"""Replace a long elementwise chain from one byte to another by a table of its 256 results."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from strop.ir import Graph, Node, Value
from strop.operators import primitives as p
from strop.operators.registry import PRIMITIVES
from strop.passes.rewrite import is_elementwise, rewrite

LOOK_UP = 20  # what a look-up costs, in simple steps on 32-bit lanes
SIMPLE = {"add", "sub", "mul", "cast", "bitcast", "minimum", "maximum", "round_even", "where", "less", "less_equal"}
SIMPLE |= {"bit_and", "bit_or", "bit_xor", "shift_left", "shift_right", "neg", "absolute"}


class _Function(NamedTuple):
    """A value that depends on `source` alone."""

    source: Value
    table: np.ndarray
    steps: frozenset[Node]


def tabulate_bytes(graph: Graph) -> Graph:
    """Replace long elementwise chains from byte to byte by tables."""
    return rewrite(graph, _Tabulator)


class _Tabulator:
    def __init__(self, graph: Graph) -> None:
        self.functions: dict[Value, _Function] = {}
        self.rebuilt: dict[Value, Value] = {}

    def __call__(self, node: Node, inputs: list[Value]) -> Value | None:
        self.rebuilt.update(zip(node.inputs, inputs))
        function = self.compose(node)
        if function is None:
            return None
        self.functions[node.output] = function
        cost = sum(1 if step.op in SIMPLE else LOOK_UP if step.op == "gather" else 5 for step in function.steps)
        if not _is_byte(node.output) or cost <= LOOK_UP + 2:
            return None
        self.functions[node.output] = function._replace(steps=frozenset([Node("gather", [], [])]))
        return p.take(function.table, p.bitcast(self.rebuilt[function.source], np.uint8))

    def compose(self, node: Node) -> _Function | None:
        is_table = node.op == "gather" and node.inputs[0].data is not None and node.inputs[0].rank == 1
        if not (is_elementwise(node) or is_table):
            return None
        varying = {x: self.function(x) for x in node.inputs[is_table:] if x.data is None or x.size != 1}
        parts = [function for function in varying.values() if function]
        if len(parts) != len(varying) or len({part.source for part in parts}) != 1:
            return None
        if parts[0].source.shape != node.output.shape or sum(len(part.steps) for part in parts) > 500:
            return None
        tables = {x: part.table for x, part in zip(varying, parts)}
        with np.errstate(all="ignore"):
            table = PRIMITIVES[node.op].compute(*[tables.get(x, np.ravel(x.data)) for x in node.inputs], **node.attrs)
        steps = frozenset([node]).union(*[part.steps for part in parts])
        return _Function(parts[0].source, np.asarray(table, node.output.dtype), steps)

    def function(self, x: Value) -> _Function | None:
        if x in self.functions or not _is_byte(x) or x.data is not None:
            return self.functions.get(x)
        return _Function(x, np.arange(256, dtype=np.uint8).view(x.dtype), frozenset())


def _is_byte(x: Value) -> bool:
    return x.dtype in (np.int8, np.uint8)
