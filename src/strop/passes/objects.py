"""Primitives on strings and maps become calls of NumPy, which move to the start or the end of the graph if they can.

A model with strings only at its edges is then one region of generated code between them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.ir import Graph, Node, Value
from strop.ir.dims import symbols_of
from strop.operators.registry import PRIMITIVES
from strop.operators.replay import substitute
from strop.passes.rewrite import symbols_in


@dataclass(frozen=True)
class NumPyStep:
    """A primitive, or else a function, with its constant operands filled in. `None` stands for the others."""

    op: str | Callable[..., Any]
    attrs: Mapping[str, Any]
    operands: tuple[np.ndarray | None, ...]

    def at(self, sizes: Mapping[str, int]) -> Callable[..., Any]:
        """The function of the other operands, for these sizes."""
        attrs = {name: substitute(attr, sizes) for name, attr in self.attrs.items()}
        function = partial(PRIMITIVES[self.op].compute if isinstance(self.op, str) else self.op, **attrs)
        if all(operand is None for operand in self.operands):
            return function
        leading = [operand for operand in self.operands if operand is not None]
        if all(operand is not None for operand in self.operands[: len(leading)]):
            return partial(function, *leading)

        def call(*given: np.ndarray) -> Any:
            rest = iter(given)
            return function(*[next(rest) if operand is None else operand for operand in self.operands])

        return call


def has_objects(node: Node) -> bool:
    return any(value.dtype.hasobject for value in (*node.inputs, *node.outputs))


def objects_in_python(graph: Graph) -> Graph:
    if not any(map(has_objects, graph.walk())) and not any(value.dtype.hasobject for value in graph.outputs):
        return graph
    nodes, outputs = list(graph.nodes), []
    for value in graph.outputs:
        if value.dtype.hasobject and (value.producer is None or value in outputs):  # each output is a new array
            nodes.append(Node("host", [value], [value := Value(value.type)], {"function": np.ndarray.copy}))
        outputs.append(value)
    known = symbols_of(dim for value in graph.inputs for dim in value.shape)
    first, rest = _split_off_first(nodes, known)
    middle, last = _split_off_last(rest, known)
    ordered = [_in_python(node) if has_objects(node) else node for node in (*first, *middle, *last)]
    return replace(graph, nodes=ordered, outputs=outputs)


def _split_off_first(nodes: list[Node], known: set[str]) -> tuple[list[Node], list[Node]]:
    """The nodes on objects that need nothing from generated code, and the rest.

    The sizes that they find are added to `known`.
    """
    first: dict[Node | None, None] = {None: None}
    elsewhere = {node.attrs["name"] for node in nodes if node.op == "bind"}
    for node in nodes:
        sizes = symbols_in(node)
        if has_objects(node) and all(x.producer in first for x in node.inputs) and not sizes & elsewhere:
            first[node] = None
            known |= sizes
        else:
            elsewhere |= sizes - known
    return list(filter(None, first)), [node for node in nodes if node not in first]


def _split_off_last(nodes: list[Node], known: set[str]) -> tuple[list[Node], list[Node]]:
    """The rest, and the nodes on objects that generated code needs nothing from."""
    last: dict[Node, None] = {}
    needed: set[Value] = set()
    for node in reversed(nodes):
        if has_objects(node) and needed.isdisjoint(node.outputs) and symbols_in(node) <= known:
            last[node] = None
        else:
            needed.update(node.inputs)
    return [node for node in nodes if node not in last], list(reversed(last))


def _in_python(node: Node) -> Node:
    if node.op != "host" and node.op not in PRIMITIVES:
        raise ModelError(f"{node}: strings and maps cannot pass through a loop, a branch or state")
    op, attrs = (node.attrs["function"], {}) if node.op == "host" else (node.op, node.attrs)
    step = NumPyStep(op, attrs, tuple(value.data for value in node.inputs))
    return Node(
        "host", [value for value in node.inputs if value.data is None], node.outputs, {"function": step}, node.name
    )
