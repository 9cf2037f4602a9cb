"""Fold constant scales and offsets that follow a float contraction: batch norms, gains, divisions.

These rewrites move results by a rounding error, so they touch only values that came through a contraction, whose order
of summation is already free, and none that `exactness` protects.
Float steps inside integer operators are left exactly as written.
"""

from __future__ import annotations

import numpy as np

from strop.ir import Graph, Node, Value
from strop.operators import primitives as p
from strop.operators.registry import apply
from strop.passes.exactness import sum_exactly, values_needing_exact_sums
from strop.passes.rewrite import is_elementwise, keep, made_by, rewrite

CONTRACTIONS = ("convolve", "contract")
ROUNDINGS = ("floor", "ceil", "trunc", "round_even")


def fold_scales(graph: Graph) -> Graph:
    """Fold constant scales and offsets into the float contraction before them."""
    return rewrite(graph, _Folder)


class _Folder:
    def __init__(self, graph: Graph) -> None:
        users = graph.users()
        self.shared = {value for value in users if len(users[value]) > 1} | set(graph.outputs)
        self.inexact: set[Value] = set()
        self.sole: set[Value] = set()  # rebuilt values that have one use
        exact = values_needing_exact_sums(graph)
        for node in graph.nodes:
            floats = all(value.dtype == np.float32 for value in node.outputs) and node.op not in ROUNDINGS
            if node.op in CONTRACTIONS:
                inexact = not any(x.data is not None and sum_exactly(x.data) for x in node.inputs)
            else:
                inexact = not self.inexact.isdisjoint(node.inputs)
            if floats and inexact:
                self.inexact.update(node.outputs)
        self.inexact -= exact

    def __call__(self, node: Node, inputs: list[Value]) -> Value | None:
        if not (is_elementwise(node) or node.op in CONTRACTIONS) or node.output not in self.inexact:
            return None
        result = self.folded(node.op, inputs)
        result = keep(node, inputs) if result is None else result
        if node.output not in self.shared:
            self.sole.add(result)
        return result

    def folded(self, op: str, inputs: list[Value]) -> Value | None:
        if op not in ("add", "sub", "mul", "div"):
            return None
        x, other = inputs[::-1] if op in ("add", "mul") and inputs[0].data is not None else inputs
        if (
            other.data is None
            or not _is_moderate(other.data, op)
            or p.broadcast_shapes(x.shape, other.shape) != x.shape
        ):
            return None
        if op in ("add", "sub"):
            return self.shifted(x, other.data if op == "add" else -other.data)
        return self.scaled(x, other.data if op == "mul" else 1 / other.data)

    def step(self, x: Value, op: str) -> tuple[Value, np.ndarray] | None:
        """(y, c) if `x` is `op(y, constant c)` and has no other use."""
        node = made_by(x, op) if x in self.sole else None
        return (node.inputs[0], node.inputs[1].data) if node and node.inputs[1].data is not None else None

    def shifted(self, x: Value, offset: np.ndarray) -> Value:
        if (earlier := self.step(x, "add")) and earlier[0].op in CONTRACTIONS:
            return earlier[0] + (earlier[1] + offset)
        if earlier := self.step(x, "mul"):
            return p.mul_add(*earlier, offset)
        return x + offset

    def scaled(self, x: Value, scale: np.ndarray) -> Value:
        if (weighted := self.into_weights(x, scale)) is not None:
            return weighted
        if (earlier := self.step(x, "add")) and (weighted := self.into_weights(earlier[0], scale)) is not None:
            self.sole.add(weighted)
            return weighted + earlier[1] * scale
        if earlier := self.step(x, "mul"):
            return earlier[0] * (earlier[1] * scale)
        return x * scale

    def into_weights(self, x: Value, scale: np.ndarray) -> Value | None:
        node = made_by(x, *CONTRACTIONS) if x in self.sole else None
        if not node or node.inputs[1].data is None or any(dim != 1 for dim in scale.shape[:-1]):
            return None
        per_channel = scale.reshape((-1, 1, 1, 1) if node.op == "convolve" else -1)
        return apply(node.op, node.inputs[0], p.constant(node.inputs[1].data * per_channel), **node.attrs)


def _is_moderate(data: np.ndarray, op: str) -> bool:
    """Whether folding it can neither overflow nor hide an infinity."""
    size = np.abs(data)
    return bool(np.all(size < 1e6) and (op != "div" or np.all(size > 1e-6)))
