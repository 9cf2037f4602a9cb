"""Scaled dot-product attention."""

from __future__ import annotations

from functools import reduce
from typing import Any

from strop.errors import ModelError
from strop.formats.aten.operators.define import operand, operator
from strop.ir import Value
from strop.ir.dims import product
from strop.operators import primitives as p
from strop.operators.layers import attention as a
from strop.operators.layers.normalization import softmax
from strop.operators.tensors.reductions import logsumexp


@operator("_scaled_dot_product_flash_attention_for_cpu")
def attention_and_totals(
    query: Value,
    key: Value,
    value: Value,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    attn_mask: Value | None = None,
    scale: Any = None,
) -> list[Value]:
    """On [batch, heads, positions, depth]. A query that sees no key gives zeros."""
    if dropout_p != 0:
        raise ModelError("dropout draws random numbers")
    masks = [] if attn_mask is None else [attn_mask]
    masks += [a.band_mask(query.shape[2], key.shape[2])] if is_causal else []
    bias = reduce(p.add, [a.as_bias(each, query) for each in masks]) if masks else None
    if scale is None:
        scale = 1 / p.sqrt(operand(query.shape[-1], query.dtype))
    logits = a.biased(a.weigh(query, p.transpose(key, (0, 1, 3, 2))) * operand(scale, query.dtype), bias)
    result = a.unless_blind(a.weigh(softmax(logits), value), None if attn_mask is None else bias)
    return [result, logsumexp(logits, -1, keepdims=False)]


@operator("scaled_dot_product_attention")
def attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Value:
    rank = max(query.rank, key.rank, value.rank)
    query, key, value = (p.reshape(x, (1,) * (max(rank, 4) - x.rank) + x.shape) for x in (query, key, value))
    batch = p.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])

    def merged(x: Value) -> Value:
        x = p.reshape(x, (1,) * (3 - x.rank) + x.shape)
        return p.reshape(p.broadcast_to(x, batch + x.shape[-3:]), (product(batch), *x.shape[-3:]))

    mask = merged(attn_mask) if attn_mask is not None and rank > 4 else attn_mask
    operands = merged(query), merged(key), merged(value)
    result = attention_and_totals(*operands, dropout_p, is_causal, attn_mask=mask, scale=scale)[0]
    return p.reshape(result, (*batch, *result.shape[1:])[-rank:])
