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
from strop.kernels.attention.int16 import VALUE_PEAK, int16_product
from strop.kernels.attention.many import tile_vectors
from strop.kernels.attention.softmax import F32, Scoring
from strop.kernels.matrix.quantize_rows import LEAST, ORDINARY, QuantizeRows
from strop.operators import primitives as p
from strop.operators.registry import apply
from strop.operators.tensors import shapes
from strop.passes.attention import Attention, attention_ending_in
from strop.passes.rewrite import has_operator
from strop.simd.products import Product

NAMES = ["attention/float32", "attention/int16"]
CONVERSION_CYCLES = 6.5  # to bring a vector of a query, a key or a value to int16
ROW_OVERHEAD = 32  # finding a row's scale costs as much as so many more features
LARGEST_SCORE = 150  # that a query's and a key's lengths may allow, in a head that runs on int16
FEWEST_STEPS = 640  # in the mean size of any key's values, likewise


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
    pairs = int16_product(site.target)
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
    if not pairs:
        result = kernels.Attention(scoring, rows, depth)(queries, keys, values, *bias, *ranges, macs=macs)
        return p.reshape(shapes.moveaxis(result, -2, -3), shape)
    # Each head goes to one of two kernels.
    values, quantize = apply("approximate", values), QuantizeRows(pairs)
    peaks = p.reduce(abs(values), "max", [-2])
    suits, scales = _has_small_scores(found) & _has_even_values(values, peaks), p.maximum(peaks / VALUE_PEAK, LEAST)
    operands = quantize(queries), quantize(keys), _in_pairs(values * (1 / scales))
    rounded = kernels.Int16Attention(scoring, rows, depth, gated=True)(*operands, *bias, suits, *ranges, macs=macs)
    plain = kernels.Attention(scoring, rows, depth, gated=True)(queries, keys, values, *bias, ~suits, *ranges)
    heads = int(masks.shape[-3])
    result = p.where(_for_each_head(suits, heads), rounded * _for_each_head(scales, heads), plain)
    return p.reshape(shapes.moveaxis(result, -2, -3), shape)


def _has_small_scores(found: Attention) -> Value:
    """Whether each shared head's scores survive int16. A score's error is the relative error of its weight, and is
    about 1e-5 of the product of its query's and its key's lengths."""
    queries, keys = (p.reduce(p.reduce(x * x, "sum", [-1]), "max", [-2]) for x in (found.queries, found.keys))
    *batch, heads, _, _ = queries.shape
    shared = keys.shape[-3]
    queries = p.reduce(p.reshape(queries, (*batch, shared, heads // shared, 1)), "max", [-2])
    return queries * keys * (found.scale * (found.cap or 1)) ** 2 <= LARGEST_SCORE**2


def _has_even_values(values: Value, peaks: Value) -> Value:
    """Whether the values of every key, hidden or not, span enough of the steps that the largest of all sets."""
    smallest = p.reduce(p.reduce(abs(values), "sum", [-1]), "min", [-2]) / int(values.shape[-1])
    step = p.reduce(peaks, "max", [-1]) / VALUE_PEAK
    return (step * FEWEST_STEPS <= smallest) & (step > ORDINARY[0]) & (step < ORDINARY[1])


def _in_pairs(values: Value) -> Value:
    """Values rounded to int16, with those of each two neighbouring keys in one int32."""
    whole, pairs = p.cast(p.round_even(values), np.int32), ceil_div(values.shape[-2], 2)
    whole = shapes.pad_axis(whole, -2, 0, 2 * pairs - values.shape[-2])
    even, odd = (shapes.slice_axis(whole, -2, first, pairs, 2) for first in (0, 1))
    return even & 0xFFFF | odd << 16


def _for_each_head(scales: Value, heads: int) -> Value:
    """Repeat a tensor of [..., shared heads, 1, features] to [..., 1, heads, features]."""
    *batch, shared, _, features = scales.shape
    return p.reshape(
        p.broadcast_to(scales, (*batch, shared, heads // int(shared), features)), (*batch, 1, heads, features)
    )
