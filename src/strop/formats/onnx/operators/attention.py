"""The standard attention operators."""

from __future__ import annotations

import math
from functools import partial, reduce

import numpy as np
from numpy.typing import DTypeLike

from strop.errors import ModelError
from strop.formats.onnx.operators.define import choice, define, exact_operator, operator
from strop.formats.onnx.tensors import dtype_of
from strop.ir import Graph, Value
from strop.ir.dims import dim_max
from strop.operators import primitives as p
from strop.operators.layers import attention as a
from strop.operators.layers.normalization import softmax
from strop.operators.numbers.halves import stored_as, unrounded
from strop.operators.numbers.narrow_types import convert
from strop.operators.replay import call
from strop.operators.tape import assume_equal
from strop.operators.tensors import shapes
from strop.operators.tensors.indexing import gather


@operator
def Attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Value]:
    merged = query.rank == 3
    if merged:
        query, key, value = map(a.split_heads, (query, key, value), (q_num_heads, kv_num_heads, kv_num_heads))
    offset = p.constant(0 if past_key is None else past_key.shape[2], np.int32)
    key, value = extend_cache(key, value, past_key, past_value)
    queries, keys = query.shape[2], key.shape[2]
    masks = []
    if mask is not None:
        masks.append(shapes.pad_axis(a.as_bias(mask, query), -1, 0, dim_max(keys - mask.shape[-1], 0), -math.inf))
    if lengths is not None:
        ends = shapes.along(p.cast(lengths, np.int32), 0, 4)
        masks.append(p.iota(keys) < ends)
        offset = ends - queries if past_key is None else offset
    back, ahead = (None if size < 0 else size for size in (left_window_size, 0 if is_causal else right_window_size))
    if (back, ahead) != (None, None):
        masks.append(a.band_mask(queries, keys, offset, back, ahead))
    bias = reduce(p.add, [a.as_bias(each, query) for each in masks]) if masks else None
    stages = [a.scores(query, key, scale)]
    stages.append(a.capped(stages[-1], softcap))
    stages.append(a.biased(stages[-1], bias))
    weights = p.cast(softmax(_precise(stages[-1], softmax_precision)), query.dtype)
    stages.append(a.unless_blind(weights, bias))
    result = a.unless_blind(a.weigh(weights, value), bias)
    return [a.merge_heads(result) if merged else result, key, value, dict(enumerate(stages))[qk_matmul_output_mode]]


def extend_cache(key: Value, value: Value, past_key: Value | None, past_value: Value | None) -> tuple[Value, Value]:
    if past_key is None and past_value is None:
        return key, value
    if past_key is None or past_value is None:
        raise ModelError("needs past keys and past values together")
    return p.concat([past_key, key], 2), p.concat([past_value, value], 2)


@partial(define, domain="ai.onnx.preview", widen=False)
def FlexAttention(
    query: Value,
    key: Value,
    value: Value,
    *outer: Value,
    captured: int = 0,
    score_mod: Graph | None = None,
    prob_mod: Graph | None = None,
    scale: float | None = None,
    softmax_precision: int = 0,
) -> Value:
    work = np.dtype(np.float64 if query.dtype == np.float64 else np.float32)
    shown = dtype_of(softmax_precision) if softmax_precision else work

    def modified(x: Value, graph: Graph | None, branch: int) -> Value:
        if graph is None:
            return x
        (result,) = call(graph, [convert(x, shown), *outer], branch)
        return p.reshape(convert(result, work), x.shape)

    logits = modified(a.scores(_wide(query, work), _wide(key, work), scale), score_mod, 0)
    return stored_as(a.weigh(modified(softmax(logits), prob_mod, 1), _wide(value, work)), value.dtype)


@exact_operator
def LinearAttention(
    query: Value,
    key: Value,
    value: Value,
    past: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    outputs: int,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    scale: float = 0,
    update_rule: str = "gated_delta",
    chunk_size: int = 0,  # only a hint
) -> list[Value]:
    rules = {"linear": (0, 0), "gated": (1, 0), "delta": (0, 1), "gated_delta": (1, 1)}
    if choice("update_rule", update_rule, rules) != (decay is not None, beta is not None):
        raise ModelError(f"the decay and beta inputs do not suit the update rule {update_rule!r}")
    heads = v_num_heads or kv_num_heads
    q, k = _by_time(query, q_num_heads, max(heads, q_num_heads)), _by_time(key, kv_num_heads, heads)
    v = _by_time(value, heads, heads)
    kept = None if decay is None else p.exp(_by_time(decay, heads, heads))
    rate = None if beta is None else _by_time(beta, int(beta.shape[-1]), heads)

    def step(time: Value, state: Value) -> list[Value]:
        row, written = p.take(k, time), p.take(v, time)
        if kept is not None:
            state = state * shapes.moveaxis(p.take(kept, time), -1, -2)
        if rate is not None:
            written = p.take(rate, time) * (written - p.contract(row, state))
        state = p.mul_add(shapes.moveaxis(row, -1, -2), written, state)
        return [state, a.weigh(p.take(q, time), state), *[state] * (outputs > 2)]

    shape = (query.shape[0], heads, k.shape[-1], v.shape[-1])
    start = p.full(shape, 0, np.float32) if past is None else p.reshape(_wide(past), shape)
    for x in (key, value, decay, beta):
        if x is not None:
            assume_equal(x.shape[1], query.shape[1], "the inputs differ in length")
    last, read, *states = p.repeat(query.shape[1], step, [start])
    result = a.merge_heads(shapes.moveaxis(read[:, :, :, 0], 0, 2)) * (scale or int(k.shape[-1]) ** -0.5)
    states = [last, *[shapes.moveaxis(every, 0, 1) for every in states]]
    return [stored_as(result, query.dtype), *[stored_as(x, (query if past is None else past).dtype) for x in states]]


@operator
def RotaryEmbedding(
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    rotary_embedding_dim: int = 0,
    num_heads: int = 0,
) -> Value:
    heads = a.split_heads(x, num_heads) if x.rank == 3 else x
    turned = rotary_embedding_dim or heads.shape[-1]
    assume_equal(cos.shape[-1], turned // 2, f"angles of {cos.type} do not turn {turned} features")
    cos, sin = ((table if positions is None else gather(table, positions))[:, None] for table in (cos, sin))
    result = a.rotary(heads, cos, sin, bool(interleaved))
    return a.merge_heads(result) if x.rank == 3 else result


def _precise(logits: Value, precision: int) -> Value:
    return p.cast(logits, np.float64) if precision and dtype_of(precision) == np.float64 else logits


def _wide(x: Value, dtype: DTypeLike = np.float32) -> Value:
    return convert(unrounded(x), dtype)


def _by_time(x: Value, heads: int, wanted: int) -> Value:
    """float32 [time, batch, wanted, 1, depth], with each of the `heads` repeated to fill `wanted`."""
    rows = shapes.moveaxis(a.split_heads(_wide(x), heads), 2, 0)[:, :, :, None]
    copies = p.broadcast_to(rows, (*rows.shape[:3], wanted // heads, rows.shape[4]))
    return p.reshape(copies, (*rows.shape[:2], wanted, 1, rows.shape[4]))
