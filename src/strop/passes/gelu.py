"""A quicker error function for the GELU of a network, which adds 1 and so needs only absolute accuracy."""

from __future__ import annotations

import functools

import numpy as np

from strop.ir import Graph, Node, Value
from strop.operators import primitives as p
from strop.operators.registry import apply
from strop.passes.exactness import values_needing_exact_sums
from strop.passes.rewrite import Rule, has_operator, made_by, rewrite
from strop.passes.scales import CONTRACTIONS

# erf(x) / x as a ratio of polynomials in x * x, from the highest power: a minimax fit by Lawson's reweighted least
# squares. It is within 4e-7 in float32, and gives exactly 1 at the limit, with or without a fused multiply-add.
NUMERATOR = (2.1167164e-06, 0.00028582575, 0.0036618446, 0.052444756, 0.18756156, 1.1283791)
DENOMINATOR = (3.8826358e-05, 0.0011433325, 0.014760688, 0.11299861, 0.499555, 1.0)
LIMIT = 3.85


def quicken_gelu(graph: Graph) -> Graph:
    """Use a shorter formula for the error function in a GELU that follows a contraction."""
    return rewrite(graph, _make_rule) if has_operator(graph, "erf") else graph


def _make_rule(graph: Graph) -> Rule:
    summed: set[Value] = set()
    for node in graph.nodes:
        if node.op in CONTRACTIONS or not summed.isdisjoint(node.inputs):
            summed.update(node.outputs)
    summed -= values_needing_exact_sums(graph)

    def rule(node: Node, inputs: list[Value]) -> Value | None:
        if node.op not in ("add", "mul_add") or node.output not in summed or node.output.dtype != np.float32:
            return None
        constants = [x.data.item() for x in inputs if x.data is not None and x.size == 1]
        if constants != ([1] if node.op == "add" else [0.5, 0.5]):
            return None
        return apply(node.op, *[_erf(erf.inputs[0]) if (erf := made_by(x, "erf")) else x for x in inputs])

    return rule


def _erf(x: Value) -> Value:
    x = p.clamp(x, -LIMIT, LIMIT)
    top, bottom = (
        functools.reduce(lambda total, term: p.mul_add(x * x, total, term), terms[1:], p.constant(terms[0], x.dtype))
        for terms in (NUMERATOR, DENOMINATOR)
    )
    return x * top / bottom
