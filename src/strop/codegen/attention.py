"""Give attention its own kernel, where the target and the sizes suit it."""

from __future__ import annotations

from functools import partial

from strop.ir import Graph, Value
from strop.ir.dims import product
from strop.kernels import attention as kernel
from strop.kernels.attention.many import tile_vectors
from strop.kernels.attention.softmax import F32, Scoring
from strop.operators import shapes
from strop.passes.attention import Attention, replace_attention
from strop.simd.target import Target


def fuse_attention(graph: Graph, target: Target) -> Graph:
    return graph if target.lanes(F32) == 1 or target.frugal else replace_attention(graph, partial(_fused, target))


def _fused(target: Target, found: Attention) -> Value | None:
    queries, keys, values, masks = found.queries, found.keys, found.values, found.masks
    depths = keys.shape[-1], values.shape[-1]
    if not all(isinstance(depth, int) and 0 < depth <= kernel.DEEPEST for depth in depths) or 0 in masks.shape:
        return None
    bias, ranges = masks.operands()
    if any(x.shape[-3] != 1 for x in ranges):
        return None
    scoring = Scoring(found.scale, found.cap, bool(bias), masks.replaces, bool(ranges), found.zeroes_nan)
    attend = kernel.Attention(scoring, tile_vectors(target) * target.lanes(F32))
    macs = product(masks.shape) * sum(depths)
    return shapes.moveaxis(attend(queries, keys, values, *bias, *ranges, macs=macs), -2, -3)
