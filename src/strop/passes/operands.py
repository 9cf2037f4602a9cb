"""Move work on a float contraction's operand to where there is less of it. Results move by a rounding error."""

from __future__ import annotations

import functools

import numpy as np

from strop.ir import Graph, Node, Value
from strop.ir.dims import estimate
from strop.operators import primitives as p
from strop.operators.primitives.contraction import is_pointwise
from strop.operators.registry import apply
from strop.passes.attention import reduces_last_axis
from strop.passes.attention_masks import number_in
from strop.passes.exactness import values_needing_exact_sums
from strop.passes.rewrite import made_by, rewrite

LONGEST_ROW_BITS = 20  # for a row whose length varies


def lighten_operands(graph: Graph) -> Graph:
    """Move scales and repetitions of a float contraction's operand to its result."""
    return rewrite(graph, lambda each: functools.partial(_rule, each.users(), values_needing_exact_sums(each)))


def _rule(users: dict[Value, list[Node]], exact: set[Value], node: Node, inputs: list[Value]) -> Value | None:
    if node.op not in ("contract", "convolve") or node.output.dtype != np.float32:
        return None
    x, weights = inputs
    if node.op == "contract":
        scaled = made_by(x, "mul")
        if not scaled or len(users[node.inputs[0]]) != 1 or node.output in exact:
            return None
        return _scale_result(scaled.inputs[0], scaled.inputs[1], weights)
    if weights.data is None or node.attrs["groups"] != 1 or not is_pointwise(weights, node.attrs):
        return None
    return _before_repeating(x, weights)


# (e * (1 / sum(e))) @ b -> (e @ b) * (1 / sum(e)), for e = exp(x - max(x)): a softmax in attention
def _scale_result(powers: Value, scale: Value, b: Value) -> Value | None:
    if not _is_softmax(powers, scale) or estimate(b.shape[-1]) > estimate(b.shape[-2]):
        return None
    # Each power is at most 1. Scaled to sum to at most 1, their products overflow only if the softmax's do.
    count = powers.shape[-1]
    shares = powers * 2.0 ** -(count.bit_length() if isinstance(count, int) else LONGEST_ROW_BITS)
    return p.contract(shares, b) * (1 / p.reduce(shares, "sum", [-1]))


def _is_softmax(powers: Value, scale: Value) -> bool:
    """Whether `powers * scale` is a softmax along the last axis, with its maximum subtracted."""
    exp, inverse = made_by(powers, "exp"), made_by(scale, "div")
    shift = made_by(exp.inputs[0], "sub") if exp else None
    if not shift or not inverse or number_in(inverse.inputs[0]) != 1:
        return False
    scores, peak = shift.inputs
    return reduces_last_axis(peak, "max", scores) and reduces_last_axis(inverse.inputs[1], "sum", powers)


# convolve(concat(repeat(a), b), w) -> repeat(convolve(a, w1)) + convolve(b, w2): pooled or upsampled features
def _before_repeating(x: Value, weights: Value) -> Value | None:
    joined = made_by(x, "concat")
    parts = joined.inputs if joined and joined.attrs["axis"] == 3 else [x]
    owners = np.repeat(np.arange(len(parts)), [int(part.shape[3]) for part in parts])
    repeats = {i: moves for i, part in enumerate(parts) if (moves := _repetition(part))}
    if not repeats:
        return None
    sums = []
    if rest := [i for i in range(len(parts)) if i not in repeats]:
        own = p.static(weights)[..., np.isin(owners, rest)]
        sums.append(p.convolve(p.concat([parts[i] for i in rest], 3), p.constant(own)))
    for i, moves in repeats.items():
        total = p.convolve(moves[0].inputs[0], p.constant(p.static(weights)[..., owners == i]))
        for move in moves:
            total = apply(move.op, total, shape=(*move.output.shape[:-1], weights.shape[0]))
        sums.append(total)
    return functools.reduce(p.add, sums)


def _repetition(x: Value) -> list[Node]:
    """The moves, from the first, that make `x` by repeating the pixels of a smaller image."""
    moves: list[Node] = []
    source = x
    while (move := made_by(source, "reshape", "broadcast_to")) and move.inputs[0].shape[-1:] == x.shape[-1:]:
        moves.insert(0, move)
        source = move.inputs[0]
    while moves and moves[0].inputs[0].rank != 4:
        del moves[0]
    return moves if moves and moves[0].inputs[0].size != x.size else []
