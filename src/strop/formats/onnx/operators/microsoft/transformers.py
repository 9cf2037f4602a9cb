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
from strop.operators.sizes.arithmetic import larger
from strop.operators.tape import assume_shape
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
def GroupQueryAttention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_places: Value,
    total: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    places: Value | None = None,
    attention_bias: Value | None = None,
    sink: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    smooth_softmax: int = 0,
    **attrs: Any,
) -> list[Value]:
    _only_defaults(attrs, causal=1, qk_output=0, sliding_window_cache=0, k_quant_type="NONE", v_quant_type="NONE")
    if key is None or value is None:
        packed = a.split_heads(query, num_heads + 2 * kv_num_heads)
        query, key, value = shapes.split(packed, [num_heads, kv_num_heads, kv_num_heads], 1)
    else:
        query, key, value = map(a.split_heads, (query, key, value), (num_heads, kv_num_heads, kv_num_heads))
    count, ends = query.shape[2], shapes.along(last_places, 0, 4) + 1
    keys = larger(p.size_from(total), 0 if past_key is None else past_key.shape[2])
    first = p.equal(p.reshape(total, ()), count)
    starts = p.where(first, 0, ends - count)  # a first prompt is padded at its end
    p.check((starts >= 0) & (ends <= keys), "the sequence lengths do not fit the cache")
    if do_rotary and cos is not None and sin is not None:
        if places is None:
            places = starts[:, 0, 0] + p.iota(count)
        else:  # a first prompt counts on from the very first position
            places = p.where(first, places[0, 0] + p.iota(count, places.dtype), places)
        angles = [gather(table, places)[:, None] for table in (cos, sin)]
        query, key = (a.rotary(x, angles[0], angles[1], bool(rotary_interleaved)) for x in (query, key))
    key, value = (_written(past, new, starts, keys) for past, new in ((past_key, key), (past_value, value)))
    stops = starts + p.iota(count)[:, None] + 1
    firsts, stops = (stops - local_window_size if local_window_size >= 0 else None), p.minimum(stops, ends)
    logits = a.capped(a.scores(query, key, scale or None), softcap)
    if attention_bias is not None:
        logits = a.biased(logits, shapes.pad_axis(attention_bias, -1, 0, keys - attention_bias.shape[-1]))
    seen = p.iota(keys) < stops if firsts is None else (p.iota(keys) < stops) & (p.iota(keys) >= firsts)
    logits = a.biased(logits, a.as_bias(seen, logits))
    if sink is not None or smooth_softmax == 1:  # one more key, whose value is zero
        extra = p.constant(0, logits.dtype) if sink is None else shapes.along(sink, 1, 4)
        logits = p.concat([logits, p.broadcast_to(extra, (*logits.shape[:3], 1))], -1)
    result = a.weigh(shapes.slice_axis(softmax(logits), -1, 0, keys), value)
    blind = stops <= (0 if firsts is None else p.maximum(firsts, 0))
    return [p.where(blind[:, 0], 0, a.merge_heads(result)), key, value]


@microsoft_operator
def RotaryEmbedding(
    x: Value, places: Value, cos: Value, sin: Value, *, num_heads: int = 0, scale: float = 1, **attrs: int
) -> Value:
    if attrs.pop("is_packed_batching", 0):
        raise ModelError("the attribute is_packed_batching is not supported")
    if places.rank < 2:  # only the first position
        places = (p.reshape(places, ()) + p.iota(x.shape[-2], places.dtype))[None]
    heads = num_heads or x.shape[-1] // (2 * cos.shape[-1])
    return standard.RotaryEmbedding(x, cos, sin, places, num_heads=int(heads), **attrs)


def _only_defaults(attrs: dict[str, Any], **defaults: Any) -> None:
    for name, value in attrs.items():
        if name not in defaults or value != defaults[name]:
            raise ModelError(f"the attribute {name}={value!r} is not supported")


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
    **attrs: Any,
) -> tuple[Value, Value]:
    """The result, with its heads merged, and the scores. `before` keys come from earlier calls."""
    _only_defaults(attrs, do_rotary=0, rotary_embedding_dim=0, past_present_share_buffer=0)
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


def _written(past: Value | None, new: Value, starts: Value, length: Dim) -> Value:
    """A cache of `length`, with `new` from each row's start. It is `past` itself, if that is long enough."""
    batch, heads, count, depth = new.shape
    shape = (batch, heads, length, depth)
    cache = p.full(shape, 0, new.dtype) if past is None else shapes.pad_axis(past, 2, 0, length - past.shape[2])
    assume_shape(cache.shape, shape, f"a cache of {list(cache.shape)} does not suit {new.type}")
    places = starts[..., 0] + p.iota(count)
    rows = p.where(places < length, p.reshape(p.iota(batch * heads), (batch, heads, 1)) * length + places, -1)
    return p.reshape(p.put(shapes.flatten(cache, 3), shapes.ravel(rows), shapes.flatten(new, 3)), shape)
