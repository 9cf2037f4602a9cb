"""Where a float result must be the plain sum, because a last-place error there would change an answer.

A method that shares or rescales arithmetic keeps away from such results, and from weights whose sums are exact.
"""

from __future__ import annotations

import math

import numpy as np

from strop.ir import Graph, Node, Value
from strop.operators.registry import PRIMITIVES, is_zero

DEAD = 2.0**-24  # of the median channel; what such a one adds to an error is far under the contract's median term
JUMPS = {"equal", "not_equal", "less", "less_equal", "sort", "forest"}
JUMPS |= {"floor", "ceil", "trunc", "round_even", "rem", "bitcast"}
# For each with a pole, the operand that has it, and the least value at which that is well away.
POLES = {"div": (1, 0.5), "sqrt": (0, 0.5), "log": (0, 0.5), "power": (0, 0.5), "log1p": (0, -0.5)}


def values_needing_exact_sums(graph: Graph) -> set[Value]:
    """The values that go on to a comparison, a floor, a cast to integers, a root, a logarithm or a divisor, with no
    long sum between that would bury their rounding under its own."""
    exact: set[Value] = set()
    users = graph.users()
    for node in reversed(graph.nodes):
        jumps = node.op in JUMPS or (node.op == "cast" and node.output.dtype.kind in "iub")
        if jumps and not _is_rectifier(node, users):
            exact.update(node.inputs)
        if node.op in POLES and _least(x := node.inputs[POLES[node.op][0]]) < POLES[node.op][1]:
            exact.add(x)
        if not exact.isdisjoint(node.outputs) and not _is_sum(node) and node.op != "approximate":
            exact.update(x for x in node.inputs if x.dtype.kind == "f")
    return exact


def sum_exactly(weights: np.ndarray) -> bool:
    """Whether sums over these weights may be counts, or hold terms of one sign."""
    if not weights.size or weights.min() >= 0 or weights.max() <= 0:
        return True
    return all(np.array_equal(part, np.round(part)) for part in (weights.flat[:64], weights))


def any_channel_sums_exactly(by_channel: np.ndarray) -> bool:
    """Whether `sum_exactly` holds for any channel of [channels, depth] that training has not left dead."""
    low, high = by_channel.min(1), by_channel.max(1)
    live = is_live(np.maximum(-low, high))
    ends_whole = by_channel[live & (low == np.round(low)) & (high == np.round(high))]
    return bool((live & ((low >= 0) | (high <= 0))).any() or (ends_whole == np.round(ends_whole)).all(1).any())


def is_live(sizes: np.ndarray) -> np.ndarray:
    """Which channels count. Weight decay leaves unused ones at sizes such as 1e-30, with no pattern to speak of."""
    return sizes > np.median(sizes) * DEAD


def _least(x: Value, depth: int = 12) -> float:
    """A lower bound, good enough to tell that `1 + exp(x)` or a polynomial in `x * x` is never small."""
    if x.data is not None:
        return float(x.data.min()) if x.data.size else 0
    node = x.producer if depth else None
    if node and (node.op in ("exp", "absolute") or (node.op == "mul" and node.inputs[0] is node.inputs[1])):
        return 0
    if not node or node.op not in ("add", "mul_add"):
        return -math.inf
    *factors, last = (_least(each, depth - 1) for each in node.inputs)
    return math.prod(factors) + last if min(factors) >= 0 else -math.inf


def _is_sum(node: Node) -> bool:
    is_contraction = node.op in PRIMITIVES and PRIMITIVES[node.op].family == "contraction"
    return is_contraction or (node.op == "reduce" and node.attrs["kind"] == "sum")


# where(x < 0, f(x), x) does not jump, in any activation that is spelled so
def _is_rectifier(node: Node, users: dict[Value, list[Node]]) -> bool:
    zeros = [x for x in node.inputs if is_zero(x)]
    if node.op not in ("less", "less_equal") or len(zeros) != 1 or not users[node.output]:
        return False
    (x,) = (each for each in node.inputs if each is not zeros[0])
    sides = [user.inputs[1:] if user.op == "where" else [] for user in users[node.output]]
    return all(x in pair and all(each.data is None for each in pair) for pair in sides)
