"""The parts of scaled dot-product attention, and rotary embedding, on [batch, heads, positions, depth].

Keys and values may have fewer heads than queries: then each serves a group of neighbouring query heads.
"""

from __future__ import annotations

import math
from typing import Any

from strop.errors import ModelError
from strop.ir import Dim, Value
from strop.operators import primitives as p
from strop.operators.tape import assume_equal
from strop.operators.tensors import shapes


def scores(query: Value, key: Value, scale: float | None = None) -> Value:
    """The scaled products of queries and keys, [batch, heads, queries, keys].

    The scale is by default one over the root of the depth.
    """
    return weigh(query, p.transpose(key, (0, 1, 3, 2))) * (int(query.shape[-1]) ** -0.5 if scale is None else scale)


def weigh(x: Value, shared: Value) -> Value:
    """`x @ shared`, where each head of `shared` serves a group of the heads of `x`."""
    batch, heads, rows, depth = x.shape
    groups = shared.shape[1]
    assume_equal(heads % groups, 0, f"{heads} query heads cannot share {groups} key and value heads")
    result = p.contract(p.reshape(x, (batch, groups, heads // groups * rows, depth)), shared)
    return p.reshape(result, (result.shape[0], heads, rows, shared.shape[3]))


def capped(logits: Value, softcap: float) -> Value:
    return p.tanh(logits / softcap) * softcap if softcap > 0 else logits


def as_bias(mask: Value, like: Value, hidden: float = -math.inf) -> Value:
    """A mask as something to add to scores of the type of `like`. A bool is true where a key may be seen."""
    return p.where(mask, p.constant(0, like.dtype), hidden) if mask.dtype == bool else p.cast(mask, like.dtype)


def biased(logits: Value, bias: Value | None) -> Value:
    return logits if bias is None else p.reshape(logits + bias, logits.shape)  # the bias must not widen the scores


def unless_blind(rows: Value, bias: Value | None) -> Value:
    """`rows` with zeros for each query from which the bias hides every key."""
    return rows if bias is None else p.where(p.equal(p.reduce(bias, "max", [-1]), -math.inf), 0, rows)


def band_mask(queries: Dim, keys: Dim, offset: Any = 0, back: int | None = None, ahead: int | None = 0) -> Value:
    """Whether query `i` sees key `j`, from `back` before position `i + offset` to `ahead` after; `None` is no limit.

    By default it is the causal mask. An int32 `offset` broadcasts against [queries, keys].
    """
    lead = p.iota(keys) - (p.iota(queries)[:, None] + offset)
    if back is None:
        return p.full(lead.shape, True, bool) if ahead is None else lead <= ahead
    return lead >= -back if ahead is None else (lead >= -back) & (lead <= ahead)


def split_heads(x: Value, heads: Dim) -> Value:
    """[batch, positions, heads * depth] as [batch, heads, positions, depth]."""
    batch, positions, width = x.shape
    return p.transpose(p.reshape(x, (batch, positions, heads, width // heads)), (0, 2, 1, 3))


def merge_heads(x: Value) -> Value:
    batch, heads, positions, depth = x.shape
    return p.reshape(p.transpose(x, (0, 2, 1, 3)), (batch, positions, heads * depth))


def rotary(x: Value, cos: Value, sin: Value, interleaved: bool = False) -> Value:
    """Turn pairs of features by angles that broadcast against `x`; features past the last pair stay as they are.

    A pair is two neighbours if `interleaved`, else one feature from each half.
    """
    pairs = cos.shape[-1]
    if 2 * pairs > x.shape[-1]:
        raise ModelError(f"cannot turn {pairs} pairs among the features of {x.type}")
    second, step = (1, 2) if interleaved else (pairs, 1)
    a, b = (shapes.slice_axis(x, -1, start, pairs, step) for start in (0, second))
    turned = shapes.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2)
    turned = p.reshape(turned, (*x.shape[:-1], 2 * pairs))
    return turned if 2 * pairs == x.shape[-1] else p.concat([turned, x[..., 2 * pairs :]], -1)
