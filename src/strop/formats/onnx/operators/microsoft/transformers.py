"""Fused attention layers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.onnx import qdq
from strop.formats.onnx.operators import attention as standard
from strop.formats.onnx.operators.define import microsoft_operator, quantized_microsoft_operator
from strop.ir import Dim, Value
from strop.operators import primitives as p
from strop.operators.layers import attention as a
from strop.operators.layers.normalization import affine, softmax
from strop.operators.tensors import shapes
from strop.operators.tensors.indexing import gather


@microsoft_operator
def Attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    **attrs: Any,
) -> list[Value]:
    return _self_attention(affine(x @ weights, None, bias), mask, past, attention_bias, **attrs)


@quantized_microsoft_operator
def QAttention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    **attrs: Any,
) -> list[Value]:
    projected = qdq.multiply(qdq.steps(x, x_scale, x_zero), qdq.steps(weights, weight_scale, weight_zero))
    return _self_attention(projected.real() + bias, mask, past, None, **attrs)


@microsoft_operator
def MultiHeadAttention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *,
    num_heads: int,
    **attrs: Any,
) -> list[Value]:
    if key is None or value is None:  # [batch, positions, heads, parts, depth] holds several operands
        packed = query if key is None else key
        parts = [p.reshape(x, (*x.shape[:2], -1)) for x in shapes.unstack(packed, 3)]
        query, key, value = parts if key is None else (query, *parts)
    width = query.shape[-1]
    biases: Any = [None] * 3 if bias is None else shapes.split(bias, [width, width, -1])
    # Keys and values that come already split into heads have had their biases added.
    query, key, value = (
        x if x.rank == 4 else a.split_heads(affine(x, None, offset), num_heads)
        for x, offset in zip((query, key, value), biases)
    )
    key, value = standard.extend_cache(key, value, past_key, past_value)
    before = 0 if past_key is None else past_key.shape[2]
    result, logits = _attend(query, key, value, mask, attention_bias, before, **attrs)
    return [result, key, value, logits]


@microsoft_operator
def RotaryEmbedding(
    x: Value, places: Value, cos: Value, sin: Value, *, num_heads: int = 0, scale: float = 1, **attrs: int
) -> Value:
    if places.rank < 2:  # only the first position
        places = (p.reshape(places, ()) + p.iota(x.shape[-2], places.dtype))[None]
    heads = num_heads or x.shape[-1] // (2 * cos.shape[-1])
    return standard.RotaryEmbedding(x, cos, sin, places, num_heads=int(heads), **attrs)


@microsoft_operator
def MRotaryEmbedding(
    x: Value,
    places: Value,
    cos: Value,
    sin: Value,
    *,
    mrope_section: Sequence[int],
    mrope_layout: int = 0,
    num_heads: int = 0,
    scale: float = 1,
    **attrs: int,
) -> Value:
    """Rotary embedding for images and video.

    A token has a position in time, height and width, and each pair of features turns by one of the three.
    """
    streams = np.repeat([0, 1, 2], mrope_section)
    if mrope_layout:
        streams[:] = 0
        for stream in (1, 2):
            streams[stream : 3 * mrope_section[stream] : 3] = stream

    def angles(table: Value) -> Value:
        time, height, width = shapes.unstack(gather(table, places))
        return p.where(streams == 0, time, p.where(streams == 1, height, width)) * scale

    heads = num_heads or x.shape[-1] // (2 * cos.shape[-1])
    return standard.RotaryEmbedding(x, angles(cos), angles(sin), None, num_heads=int(heads), **attrs)


def _self_attention(
    projected: Value,
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    **attrs: Any,
) -> list[Any]:
    query, key, value = (a.split_heads(x, num_heads) for x in shapes.split(projected, qkv_hidden_sizes or 3, -1))
    if past is not None:
        key, value = standard.extend_cache(key, value, *shapes.unstack(past))
    result, _ = _attend(query, key, value, mask, bias, key.shape[2] - query.shape[2], **attrs)
    return [result, shapes.stack([key, value])] if key.shape == value.shape else [result]


def _attend(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    bias: Value | None,
    before: Dim,
    *,
    unidirectional: int = 0,
    scale: float = 0,
    mask_filter_value: float = -10000,
) -> tuple[Value, Value]:
    """The result, with its heads merged, and the scores. `before` keys come from earlier calls."""
    batch, _, queries, _ = query.shape
    keys = key.shape[2]
    biases = [] if bias is None else [bias]
    if mask is not None:
        biases.append(a.as_bias(_visible(mask, batch, keys), query, mask_filter_value))
    if unidirectional:
        seen = a.band_mask(queries, keys, before)
        if before + queries != keys:  # in ONNX Runtime the last query sees every key
            seen = seen | p.equal(p.iota(queries), queries - 1)[:, None]
        biases.append(a.as_bias(seen, query, float(np.finfo(np.float32).min)))
    logits = a.biased(a.scores(query, key, scale or None), reduce(p.add, biases) if biases else None)
    return a.merge_heads(a.weigh(softmax(logits), value)), logits


def _visible(mask: Value, batch: Dim, keys: Dim) -> Value:
    """Which keys a mask shows. A vector has each row's end, and then perhaps each row's start."""
    if mask.rank in (2, 3):
        return (mask[:, None, None] if mask.rank == 2 else mask[:, None]) > 0
    if mask.rank != 1:
        raise ModelError(f"a mask of {mask.type} is not supported")
    if shapes.are_equal(mask.size, batch):
        return p.iota(keys) < shapes.along(mask, 0, 4)
    ends, starts = (shapes.along(part, 0, 4) for part in shapes.split(mask, [batch, batch]))
    return (p.iota(keys) < ends) & (p.iota(keys) >= starts)
