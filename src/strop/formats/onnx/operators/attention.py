"""The standard attention operators."""

from __future__ import annotations

import math
from functools import partial, reduce

import numpy as np
from numpy.typing import DTypeLike

from strop.errors import ModelError
from strop.formats.onnx.operators.define import define, operator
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


def _wide(x: Value, dtype: DTypeLike) -> Value:
    return convert(unrounded(x), dtype)
