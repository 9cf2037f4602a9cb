"""The family of attention over a paged cache. Without its kernel, it is gathers and plain products."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from strop.codegen.select.chooser import Candidate, Chooser, Site
from strop.ir import Graph, Node, Value
from strop.kernels.attention.paged import PagedAttention
from strop.kernels.attention.softmax import F32, Scoring
from strop.operators.layers.paged_attention import PAGE, expanded
from strop.passes.rewrite import has_operator

NAMES = ["paged-attention"]
ROWS = 6  # of a tile; with 4 vectors they fill 32 registers, and with 2 they fill 16


def select(graph: Graph, chooser: Chooser) -> Graph:
    return chooser.replace(graph, _offers, _expand) if has_operator(graph, "paged_attention") else graph


def _offers(site: Site) -> Iterator[Candidate]:
    if site.node.op != "paged_attention":
        return
    (queries, _, table, _, *bias), scale, cap = site.inputs, site.node.attrs["scale"], site.node.attrs["cap"]
    scoring = Scoring(scale / cap if cap else scale, cap, biased=bool(bias))
    kernel = PagedAttention(scoring, ROWS, vectors=4 if site.target.registers >= 32 else 2)
    macs = 2 * queries.size * table.shape[1] * PAGE
    cycles = site.estimate(macs) / 2 / site.target.lanes(F32)
    yield Candidate("paged-attention", cycles, partial(kernel, *site.inputs, macs=macs))


def _expand(node: Node, inputs: list[Value]) -> Value | None:
    return expanded(*inputs, **node.attrs) if node.op == "paged_attention" else None
