"""Give attention its own kernel, where the target and the sizes suit it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from strop.ir import Graph, Shape, Value
from strop.ir.dims import ceil_div, estimate, product
from strop.kernels import attention as kernel
from strop.kernels.attention.many import tile_vectors
from strop.kernels.attention.softmax import F32, Scoring
from strop.kernels.attention.words import VALUE_PEAK, word_product
from strop.kernels.matrix.quantize_rows import LEAST, QuantizeRows
from strop.operators import primitives as p
from strop.operators.tensors import shapes
from strop.passes.attention import Attention, replace_attention
from strop.settings import Settings
from strop.simd.products import Product
from strop.simd.target import Target

WORDS_FROM = 4096  # keys times depth; with fewer, finding the words costs what they save


def fuse_attention(graph: Graph, target: Target, settings: Settings, typical: Mapping[str, int]) -> Graph:
    if target.lanes(F32) == 1 or target.frugal or settings.skips("attention"):
        return graph
    words = None if settings.precision == 32 or settings.skips("attention/words") else word_product(target)
    return replace_attention(graph, partial(_fused, tile_vectors(target) * target.lanes(F32), words, typical))


def _fused(rows: int, words: Product | None, typical: Mapping[str, int], found: Attention) -> Value | None:
    queries, keys, values, masks = found.queries, found.keys, found.values, found.masks
    depths = [depth for depth in (keys.shape[-1], values.shape[-1]) if isinstance(depth, int)]
    if len(depths) < 2 or not all(0 < depth <= kernel.DEEPEST for depth in depths) or 0 in masks.shape:
        return None
    bias, ranges = masks.operands()
    if any(x.shape[-3] != 1 for x in ranges):
        return None
    scoring = Scoring(found.scale, found.cap, bool(bias), masks.fills, bool(ranges), found.zeroes_nan)
    macs = product(masks.shape) * sum(depths)
    if words and _suits_words(masks.shape[-2:], depths, typical):
        (pairs, scales), quantize = _paired_words(values), QuantizeRows(words)
        attend = kernel.WordAttention(scoring, rows, depths[0])
        result = attend(quantize(queries), quantize(keys), pairs, *bias, *ranges, macs=macs)
        return shapes.moveaxis(result * _for_each_head(scales, int(masks.shape[-3])), -2, -3)
    result = kernel.Attention(scoring, rows, depths[0])(queries, keys, values, *bias, *ranges, macs=macs)
    return shapes.moveaxis(result, -2, -3)


def _suits_words(lengths: Shape, depths: Sequence[int], typical: Mapping[str, int]) -> bool:
    """Not over a cache, which would be converted whole for each token."""
    many_queries = lengths[0] == lengths[1] or isinstance(lengths[0], int)
    shortest = min(estimate(length, typical) for length in lengths)
    return many_queries and shortest * min(depths) >= WORDS_FROM and not any(depth % 2 for depth in depths)


def _paired_words(values: Value) -> tuple[Value, Value]:
    """Those of each two keys in one int32, and a scale for each feature of each head."""
    scales = p.maximum(p.reduce(abs(values), "max", [-2]) / VALUE_PEAK, LEAST)
    whole = p.cast(p.round_even(values * (1 / scales)), np.int32)
    pairs = ceil_div(values.shape[-2], 2)
    whole = shapes.pad_axis(whole, -2, 0, 2 * pairs - values.shape[-2])
    even, odd = (shapes.slice_axis(whole, -2, first, pairs, 2) for first in (0, 1))
    return even & 0xFFFF | odd << 16, scales


def _for_each_head(scales: Value, heads: int) -> Value:
    """From [..., shared heads, 1, features] to [..., 1, heads, features]."""
    *batch, shared, _, features = scales.shape
    return p.reshape(
        p.broadcast_to(scales, (*batch, shared, heads // int(shared), features)), (*batch, 1, heads, features)
    )
