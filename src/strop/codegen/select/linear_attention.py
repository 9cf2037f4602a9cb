"""The family of linear attention. Without its kernel, it is a loop of plain products."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from strop.codegen.select.chooser import Candidate, Chooser, Site
from strop.ir import Graph
from strop.ir.dims import is_static
from strop.kernels.attention.linear import LinearAttention
from strop.operators.layers import linear_attention  # noqa: F401  (it defines the primitive)
from strop.passes.rewrite import has_operator
from strop.simd.vector import F32

NAMES = ["linear-attention"]
STRIP_BYTES = 32 << 10  # of stack, which should fit in the first-level cache


def select(graph: Graph, chooser: Chooser) -> Graph:
    return chooser.replace(graph, _offers) if has_operator(graph, "linear_attention") else graph


def _offers(site: Site) -> Iterator[Candidate]:
    if site.node.op != "linear_attention":
        return
    (query, _, value, state, *_), target = site.inputs, site.target
    if not is_static([query.shape[2], *state.shape[2:]]) or target.lanes(F32) == 1:
        return
    # Each vector of a strip takes a register for each query, for what is written and for what is recalled.
    in_registers = (target.registers - 4) // (int(query.shape[2]) + 2)
    in_cache = STRIP_BYTES // max(int(state.shape[2]) * target.vector_bytes, 1)
    if vectors := next((count for count in (4, 2, 1) if count <= min(in_registers, in_cache)), 0):
        macs = 3 * query.size * value.shape[-1]
        kernel = LinearAttention(site.node.attrs["is_delta"], vectors)
        cycles = site.estimate(macs) / target.lanes(F32)
        yield Candidate("linear-attention", cycles, partial(kernel, *site.inputs, macs=macs))
