"""Attention with a state of fixed size, and the short convolution that goes before it."""

from __future__ import annotations

import numpy as np

from strop.errors import ModelError
from strop.formats.onnx.operators.convolution import Conv
from strop.formats.onnx.operators.define import choice, exact_operator, operator
from strop.ir import Dim, Value
from strop.operators import primitives as p
from strop.operators.layers import attention as a
from strop.operators.layers.linear_attention import linear_attention
from strop.operators.layers.windows import per_axis, spans
from strop.operators.numbers.halves import stored_as, unrounded
from strop.operators.numbers.narrow_types import convert
from strop.operators.tape import assume_equal
from strop.operators.tensors import shapes

# Whether each rule has a decay, and whether it has a rate.
RULES = {"linear": (False, False), "gated": (True, False), "delta": (False, True), "gated_delta": (True, True)}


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
    if choice("update_rule", update_rule, RULES) != (decay is not None, beta is not None):
        raise ModelError(f"the decay and beta inputs do not suit the update rule {update_rule!r}")
    for x in (key, value, decay, beta):
        if x is not None:
            assume_equal(x.shape[1], query.shape[1], "the inputs differ in length")
    heads = v_num_heads or kv_num_heads
    q, v = _heads(query, q_num_heads, max(heads, q_num_heads)), _heads(value, heads, heads)
    k = _heads(key, key.shape[-1] // q.shape[-1], heads)  # keys may have fewer heads than the state
    shape = (query.shape[0], heads, k.shape[-1], v.shape[-1])
    result, *states = linear_attention(
        q,
        k,
        v,
        p.full(shape, 0, np.float32) if past is None else p.reshape(_single(past), shape),
        None if decay is None else _heads(decay, heads, heads),
        None if beta is None else _heads(beta, beta.shape[-1], heads),
        every_state=outputs > 2,
    )
    result = a.merge_heads(result) * (scale or int(k.shape[-1]) ** -0.5)
    return [stored_as(result, query.dtype), *[stored_as(x, (query if past is None else past).dtype) for x in states]]


@operator
def CausalConvWithState(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    state: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> list[Value]:
    batch, channels, length = x.shape
    kept = spans([int(weights.shape[2])], per_axis(dilation, 1))[0] - 1
    past = p.full((batch, channels, kept), 0, x.dtype) if state is None else p.reshape(state, (batch, channels, kept))
    history = p.concat([past, x], 2)
    y = Conv(history, weights, bias, dilations=dilation, group=int(channels))
    gated = choice("activation", activation, {"none": False, "silu": True, "swish": True})
    return [y * p.sigmoid(y) if gated else y, shapes.slice_axis(history, 2, length, kept)]


def _single(x: Value) -> Value:
    return convert(unrounded(x), np.float32)


def _heads(x: Value, heads: Dim, wanted: int) -> Value:
    """`x` as float32 [batch, wanted, time, depth], with each of its `heads` repeated to fill `wanted`."""
    rows = a.split_heads(_single(x), heads)
    batch, _, time, depth = rows.shape
    copies = p.broadcast_to(rows[:, :, None], (batch, heads, wanted // heads, time, depth))
    return p.reshape(copies, (batch, wanted, time, depth))
