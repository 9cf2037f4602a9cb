"""Attention over keys and values that lie in pages, so that sequences of any lengths share one call and one pool.

A pool is [pages, heads, 2, PAGE * depth]. A page holds `PAGE` neighbouring positions of a sequence: first their keys as
[depth, PAGE], and then their values as [PAGE, depth]. It is float32 or float16.

Row `s` of the table lists the pages of sequence `s`, and each query has a span: its sequence, and the first and the end
of the positions that it sees. Here two sequences share their first page, and each has one query:

    table = [[4, 0],      spans = [[0, 0, 20],    page 4, and 4 positions of page 0
             [4, 7]]               [1, 8, 17]]    the second half of page 4, and 1 position of page 7
"""

from __future__ import annotations

import numpy as np

from strop.errors import ModelError
from strop.ir import Dim, TensorType, Value
from strop.operators import primitives as p
from strop.operators.layers import attention
from strop.operators.layers.normalization import softmax
from strop.operators.registry import PRIMITIVES, Primitive, apply
from strop.operators.replay import compute
from strop.operators.tape import assume_equal
from strop.operators.tensors import shapes

PAGE = 16
LARGEST_HALF = float(np.finfo(np.float16).max)


def pool_shape(pages: Dim | str, heads: int, depth: int) -> tuple[Dim | str, ...]:
    return pages, heads, 2, PAGE * depth


def stored(pool: Value, slots: Value, keys: Value, values: Value) -> Value:
    """The pool with new keys and values, each [tokens, heads, depth]. A token's slot is `page * PAGE + position`."""
    _, heads, depth = keys.shape
    slots = p.cast(slots, np.int64)[:, None]
    halves, position = (p.div(slots, PAGE) * heads + p.iota(heads, np.int64)) * 2, p.rem(slots, PAGE)
    key_places = (halves * (PAGE * depth) + position)[..., None] + p.iota(depth, np.int64) * PAGE
    with_keys = p.put(shapes.ravel(pool), shapes.ravel(key_places), shapes.ravel(_encoded(keys, pool.dtype)))
    value_rows = shapes.ravel((halves + 1) * PAGE + position)
    rows = p.reshape(with_keys, (pool.size // depth, depth))
    return p.reshape(p.put(rows, value_rows, shapes.flatten(_encoded(values, pool.dtype), 2)), pool.shape)


def stored_in_pages(pool: Value, pages: Value, keys: Value, values: Value) -> Value:
    """The pool with a whole sequence's keys and values in these pages, which is quicker than slot by slot."""
    (count,), (length, heads, depth) = pages.shape, keys.shape
    halves = []
    for x, order in ((keys, (0, 2, 3, 1)), (values, (0, 2, 1, 3))):
        padded = shapes.pad_axis(_encoded(x, pool.dtype), 0, 0, count * PAGE - length)
        by_page = p.transpose(p.reshape(padded, (count, PAGE, heads, depth)), order)
        halves.append(p.reshape(by_page, (count, heads, PAGE * depth)))
    return p.put(pool, pages, shapes.stack(halves, 2))


def attend(
    queries: Value, pool: Value, table: Value, spans: Value, scale: float, cap: float = 0.0, bias: Value | None = None
) -> Value:
    """[tokens, heads, depth], as the queries are. Each head of the pool serves a group of neighbouring query heads.

    A score is `product * scale`, held softly within `cap` if that is given, plus the `bias`, which is
    [tokens, heads, positions in a row of the table]. No span may be empty.
    """
    operands = [queries, pool, table, spans] if bias is None else [queries, pool, table, spans, bias]
    return apply("paged_attention", *operands, scale=float(scale), cap=float(cap))


def expanded(
    queries: Value, pool: Value, table: Value, spans: Value, bias: Value | None = None, *, scale: float, cap: float
) -> Value:
    """`attend` in other primitives, which copy each query's keys and values."""
    (count, _, depth), shared, pages = queries.shape, pool.shape[1], table.shape[1]
    own = p.cast(p.take(pool, p.take(table, spans[:, 0])), np.float32)
    keys = p.transpose(p.reshape(own[:, :, :, 0], (count, pages, shared, depth, PAGE)), (0, 2, 1, 4, 3))
    values = p.transpose(p.reshape(own[:, :, :, 1], (count, pages, shared, PAGE, depth)), (0, 2, 1, 3, 4))
    keys, values = (p.reshape(x, (count, shared, pages * PAGE, depth)) for x in (keys, values))
    positions = p.iota(pages * PAGE)
    seen = (positions >= spans[:, 1:2]) & (positions < spans[:, 2:3])
    scores = attention.capped(attention.scores(queries[:, :, None], keys, scale), cap)
    scores = p.where(seen[:, None, None], scores if bias is None else scores + bias[:, :, None], -np.inf)
    return p.reshape(attention.weigh(softmax(scores), p.where(seen[:, None, :, None], values, 0.0)), queries.shape)


def _encoded(x: Value, dtype: np.dtype) -> Value:
    return x if dtype == np.float32 else p.cast(p.clamp(x, -LARGEST_HALF, LARGEST_HALF), dtype)


def _type(
    queries: TensorType, pool: TensorType, table: TensorType, spans: TensorType, *bias: TensorType, **_: float
) -> TensorType:
    count, heads, depth = queries.shape
    fits = pool.shape[2:] == (2, PAGE * depth) and heads % pool.shape[1] == 0 and pool.dtype in (np.float32, np.float16)
    if not fits or (queries.dtype, table.dtype, spans.dtype) != (np.float32, np.int32, np.int32):
        raise ModelError(f"queries {queries} cannot read the pool {pool} through {table} and {spans}")
    wanted = [(spans, (count, 3)), *[(each, (count, heads, table.shape[1] * PAGE)) for each in bias]]
    for operand, shape in wanted:
        for given, size in zip(operand.shape, shape, strict=True):
            assume_equal(given, size, f"{operand} does not suit queries {queries}")
    return TensorType(np.float32, queries.shape)


def _compute(*arrays: np.ndarray, scale: float, cap: float) -> np.ndarray:
    return compute(lambda *operands: [expanded(*operands, scale=scale, cap=cap)], *arrays)[0]


PRIMITIVES["paged_attention"] = Primitive("attention", _type, _compute)
