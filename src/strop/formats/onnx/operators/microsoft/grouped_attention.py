"""`GroupQueryAttention`, which writes each row's new keys and values into a cache at that row's own length."""

from __future__ import annotations

import numpy as np

from strop.errors import ModelError
from strop.formats.onnx.operators.define import choice, microsoft_operator
from strop.ir import Dim, Value
from strop.operators import primitives as p
from strop.operators.layers import attention as a
from strop.operators.layers.normalization import rms_norm, softmax
from strop.operators.numbers.block_quantized import bit_fields
from strop.operators.sizes.arithmetic import larger
from strop.operators.tape import assume_shape
from strop.operators.tensors import shapes
from strop.operators.tensors.indexing import gather

IS_QUANTIZED = {"NONE": False, "PER_TENSOR": True, "PER_CHANNEL": True}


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
    key_scale: Value | None = None,
    value_scale: Value | None = None,
    query_norm: Value | None = None,
    key_norm: Value | None = None,
    counts: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    causal: int = 1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    smooth_softmax: int = 0,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0,
    k_norm_epsilon: float = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 8,
) -> list[Value]:
    query, key, value = _split_heads(query, key, value, num_heads, kv_num_heads)
    if query_norm is not None and key_norm is not None:
        query = rms_norm(query, query_norm, -1, q_norm_epsilon or qk_norm_epsilon)
        key = rms_norm(key, key_norm, -1, k_norm_epsilon or qk_norm_epsilon)
    count, ends = query.shape[2], shapes.along(last_places, 0, 4) + 1
    keys = larger(p.size_from(total), 0 if past_key is None else past_key.shape[2])
    if counts is None:
        is_first = p.equal(p.reshape(total, ()), count)
        starts = p.where(is_first, 0, ends - count)  # a first prompt is padded at its end
    else:
        is_first, starts = p.constant(False), ends - shapes.along(counts, 0, 4)
    p.check((starts >= 0) & (ends <= keys), "the sequence lengths do not fit the cache")
    if do_rotary and cos is not None and sin is not None:
        if places is None:
            places = starts[:, 0, 0] + p.iota(count)
            if counts is not None:  # the padding may lie beyond the tables
                places = p.minimum(places, ends[:, 0, 0] - 1)
        else:  # a first prompt counts on from the very first position
            places = p.where(is_first, places[0, 0] + p.iota(count, places.dtype), places)
        angles = [gather(table, places)[:, None] for table in (cos, sin)]
        query, key = (a.rotary(x, angles[0], angles[1], bool(rotary_interleaved)) for x in (query, key))

    def update(past: Value | None, new: Value, kind: str, step: Value | None) -> tuple[Value, Value]:
        """The cache as it is stored, and as floats."""
        limit = keys if counts is None else ends[..., 0]
        if not choice("the cache's quantisation", kind, IS_QUANTIZED):
            cache = _written(past, new, starts, keys, limit)
            return cache, cache
        if step is None:
            raise ModelError("a quantised cache needs its scales")
        step = step if step.size == 1 else p.reshape(step, (kv_num_heads, 1, new.shape[-1]))
        cache = _written(past, _quantized(new / step, kv_cache_bit_width), starts, keys, limit)
        return cache, _steps(cache, kv_cache_bit_width) * step

    key_cache, key = update(past_key, key, k_quant_type, key_scale)
    value_cache, value = update(past_value, value, v_quant_type, value_scale)
    stops = starts + p.iota(count)[:, None] + 1
    firsts = stops - local_window_size if local_window_size >= 0 else None
    stops = p.minimum(stops, ends) if causal else ends
    logits = a.capped(a.scores(query, key, scale or None), softcap)
    if attention_bias is not None:
        logits = a.biased(logits, shapes.pad_axis(attention_bias, -1, 0, keys - attention_bias.shape[-1]))
    seen = p.iota(keys) < stops if firsts is None else (p.iota(keys) < stops) & (p.iota(keys) >= firsts)
    if sink is None and smooth_softmax == 1:
        sink = p.constant([0], logits.dtype)
    weights = _softmax(a.biased(logits, a.as_bias(seen, logits)), sink)
    blind = stops <= (0 if firsts is None else p.maximum(firsts, 0))
    results = [p.where(blind[:, 0], 0, a.merge_heads(a.weigh(weights, value))), key_cache, value_cache]
    if qk_output:
        results.append(
            shapes.slice_axis(p.where(seen, logits if qk_output == 1 else weights, 0), -1, 0, p.size_from(total))
        )
    return results


def _split_heads(query: Value, key: Value | None, value: Value | None, heads: int, shared_heads: int) -> list[Value]:
    """Queries, keys and values by head. With no keys or values, `query` holds all three."""
    counts = [heads, shared_heads, shared_heads]
    if key is None or value is None:
        return shapes.split(a.split_heads(query, sum(counts)), counts, 1)
    return [*map(a.split_heads, (query, key, value), counts)]


def _softmax(logits: Value, sink: Value | None) -> Value:
    """The weights of the keys. `sink` is each head's score for one more key, whose value is zero."""
    if sink is None:
        return softmax(logits)
    extra = p.broadcast_to(shapes.along(sink, 1, 4), (*logits.shape[:3], 1))
    return shapes.slice_axis(softmax(p.concat([logits, extra], -1)), -1, 0, logits.shape[-1])


def _quantized(steps: Value, bits: int) -> Value:
    """Steps rounded to int8, or to pairs of 4-bit codes in which 8 stands for 0."""
    most = 2 ** (bits - 1)
    codes = p.cast(p.round_even(p.clamp(steps, -most, most - 1)), np.int32)
    if bits == 8:
        return p.cast(codes, np.int8)
    return p.cast(codes[..., 0::2] + 8 | codes[..., 1::2] + 8 << 4, np.uint8)


def _steps(cache: Value, bits: int) -> Value:
    return p.cast(cache, np.float32) if bits == 8 else p.cast(bit_fields(cache, 4), np.float32) - 8


def _written(past: Value | None, new: Value, starts: Value, length: Dim, limit: Dim | Value) -> Value:
    """A cache of `length`, with `new` from each row's start up to `limit`. It is `past` itself, if long enough."""
    batch, heads, count, depth = new.shape
    shape = (batch, heads, length, depth)
    cache = p.full(shape, 0, new.dtype) if past is None else shapes.pad_axis(past, 2, 0, length - past.shape[2])
    assume_shape(cache.shape, shape, f"a cache of {list(cache.shape)} does not suit {new.type}")
    places = starts[..., 0] + p.iota(count)
    rows = p.where(places < limit, p.reshape(p.iota(batch * heads), (batch, heads, 1)) * length + places, -1)
    return p.reshape(p.put(shapes.flatten(cache, 3), shapes.ravel(rows), shapes.flatten(new, 3)), shape)
