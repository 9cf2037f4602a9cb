"""The family of attention: one kernel from queries, keys and values to the result, in float32 or on int16.

Attention that gets no offer stays as two products with a softmax between them.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from strop.codegen.select.chooser import Candidate, Chooser, Site
from strop.ir import Graph, Shape, Value
from strop.ir.dims import ceil_div, product
from strop.kernels import attention as kernels
from strop.kernels.attention.many import tile_vectors
from strop.kernels.attention.softmax import F32, Scoring
from strop.kernels.attention.words import VALUE_PEAK, word_product
from strop.kernels.matrix.quantize_rows import LEAST, QuantizeRows
from strop.operators import primitives as p
from strop.operators.tensors import shapes
from strop.passes.attention import Attention, attention_ending_in
from strop.passes.rewrite import has_operator
from strop.simd.products import Product

NAMES = ["attention/float32", "attention/int16"]
CONVERSION_CYCLES = 6.5  # to bring a vector of a query, a key or a value to int16
ROW_OVERHEAD = 32  # finding a row's scale costs as much as so many more features


def select(graph: Graph, chooser: Chooser) -> Graph:
    target = chooser.target
    if target.lanes(F32) == 1 or target.keeps_weights_small or not has_operator(graph, "exp"):
        return graph
    return chooser.replace(graph, _offers)


def _offers(site: Site) -> Iterator[Candidate]:
    found = attention_ending_in(site.node, site.inputs, site.uses.users, site.uses.graph.outputs)
    if not found or 0 in found.masks.shape:
        return
    depth, features = found.keys.shape[-1], found.values.shape[-1]
    if not all(isinstance(size, int) and 0 < size <= kernels.DEEPEST for size in (depth, features)):
        return
    lanes, depth, features = site.target.lanes(F32), int(depth), int(features)
    *outer, queries, keys = found.masks.shape
    if site.workload.decodes and not isinstance(queries, int):
        queries = 1
    heads, queries, keys = map(site.estimate, (product(outer), queries, keys))
    cycles = heads * queries * keys * kernels.score_cycles(depth, features, lanes)
    build = partial(_build, found, tile_vectors(site.target) * lanes, site.node.output.shape)
    yield Candidate("attention/float32", cycles, partial(build, None))
    pairs = word_product(site.target)
    if pairs and site.settings.precision < 32 and depth % 2 == features % 2 == 0:
        converting = heads * (queries + 2 * keys) * (depth + ROW_OVERHEAD) * CONVERSION_CYCLES / lanes
        yield Candidate("attention/int16", cycles * kernels.INT16_SHARE + converting, partial(build, pairs))


def _build(found: Attention, rows: int, shape: Shape, pairs: Product | None) -> Value | None:
    """`rows` is the queries in a tile, and `pairs` the product of int16, if that is wanted."""
    queries, keys, values, masks = found.queries, found.keys, found.values, found.masks
    bias, ranges = masks.operands()
    if any(x.shape[-3] != 1 for x in ranges):
        return None
    scoring = Scoring(found.scale, found.cap, bool(bias), masks.fills, bool(ranges), found.zeroes_nan)
    depth = int(keys.shape[-1])
    macs = product(masks.shape) * (depth + values.shape[-1])
    if pairs:
        (values, scales), quantize = _paired_words(values), QuantizeRows(pairs)
        attend = kernels.WordAttention(scoring, rows, depth)
        result = attend(quantize(queries), quantize(keys), values, *bias, *ranges, macs=macs)
        result *= _for_each_head(scales, int(masks.shape[-3]))
    else:
        result = kernels.Attention(scoring, rows, depth)(queries, keys, values, *bias, *ranges, macs=macs)
    return p.reshape(shapes.moveaxis(result, -2, -3), shape)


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
