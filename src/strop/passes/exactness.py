"""Where a float result must be the plain sum, because a last-place error there would change an answer.

A method that shares or rescales arithmetic keeps away from such results, and from weights whose sums are exact.
"""

from __future__ import annotations

import numpy as np

from strop.ir import Graph, Node, Value
from strop.operators.registry import PRIMITIVES

# Operators that jump or have a pole, and the operands at which they do.
ABRUPT = dict.fromkeys(["equal", "not_equal", "less", "less_equal", "rem", "bitcast", "sort"], slice(None))
ABRUPT |= dict.fromkeys(["floor", "ceil", "trunc", "round_even", "sqrt", "log", "log1p", "power"], slice(None))
ABRUPT |= {"div": slice(1, 2)}


def delicate_values(graph: Graph) -> set[Value]:
    """Those that go on to a comparison, a floor, a cast to integers, a root, a logarithm or a divisor, with no long
    sum between that would bury their rounding under its own."""
    delicate: set[Value] = set()
    users = graph.users()
    for node in reversed(graph.nodes):
        if node.op in ABRUPT and not _is_rectifier(node, users):
            delicate.update(node.inputs[ABRUPT[node.op]])
        if node.op == "cast" and node.output.dtype.kind in "iub":
            delicate.update(node.inputs)
        if not delicate.isdisjoint(node.outputs) and not _is_sum(node):
            delicate.update(x for x in node.inputs if x.dtype.kind == "f")
    return delicate


def sum_exactly(weights: np.ndarray) -> bool:
    """Whether sums over them may be counts, or hold terms of one sign."""
    if not weights.size or weights.min() >= 0 or weights.max() <= 0:
        return True
    return all(np.array_equal(part, np.round(part)) for part in (weights.flat[:64], weights))


def any_channel_sums_exactly(by_channel: np.ndarray) -> bool:
    """The same for each channel of [channels, depth] that is not all zero."""
    low, high = by_channel.min(1), by_channel.max(1)
    live = (low != 0) | (high != 0)
    ends_whole = by_channel[live & (low == np.round(low)) & (high == np.round(high))]
    return bool((live & ((low >= 0) | (high <= 0))).any() or (ends_whole == np.round(ends_whole)).all(1).any())


def _is_sum(node: Node) -> bool:
    is_contraction = node.op in PRIMITIVES and PRIMITIVES[node.op].family == "contraction"
    return is_contraction or (node.op == "reduce" and node.attrs["kind"] == "sum")


# where(x < 0, f(x), x) does not jump, in any activation that is spelled so
def _is_rectifier(node: Node, users: dict[Value, list[Node]]) -> bool:
    zeros = [x for x in node.inputs if x.data is not None and not x.data.any()]
    if node.op not in ("less", "less_equal") or len(zeros) != 1 or not users[node.output]:
        return False
    (x,) = (each for each in node.inputs if each is not zeros[0])
    sides = [user.inputs[1:] if user.op == "where" else [] for user in users[node.output]]
    return all(x in pair and all(each.data is None for each in pair) for pair in sides)
