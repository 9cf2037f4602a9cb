"""The layers of gated linear-attention decoders, such as Qwen3.5 and Mamba 2."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.onnx.operators import linear_attention as standard
from strop.formats.onnx.operators.define import choice, microsoft_operator
from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.layers.activations import softplus
from strop.operators.layers.normalization import l2_norm, rms_norm
from strop.operators.numbers.halves import stored_as, unrounded
from strop.operators.tensors import shapes

microsoft_operator(standard.LinearAttention, widen=False)


@microsoft_operator
def CausalConvWithState(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    state: Value | None = None,
    *,
    channels_last: int = 0,
    **attrs: Any,
) -> list[Value]:
    if not channels_last:
        return standard.CausalConvWithState(x, weights, bias, state, **attrs)

    def channels_first(x: Value) -> Value:
        return shapes.channels_first(p.reshape(x, (*x.shape[:2], weights.shape[0])))

    past = None if state is None else channels_first(state)
    results = map(shapes.channels_last, standard.CausalConvWithState(channels_first(x), weights, bias, past, **attrs))
    return [p.reshape(y, (*y.shape[:2], *x.shape[2:])) for y in results]


@microsoft_operator
def LinearAttentionGate(a: Value, bias: Value, decay_scale: Value, b: Value | None = None) -> list[Value]:
    decay = decay_scale * softplus(a + bias)
    return [decay] if b is None else [decay, p.sigmoid(b)]


@microsoft_operator
def GatedRMSNorm(x: Value, scale: Value, gate: Value, *, activation: str = "silu", epsilon: float = 1e-5) -> Value:
    groups = p.reshape(x, (*x.shape[:-1], x.shape[-1] // scale.size, scale.size))
    is_silu = choice("activation", activation, {"silu": True, "swish": True, "sigmoid": False})
    factor = gate * p.sigmoid(gate) if is_silu else p.sigmoid(gate)
    return p.reshape(rms_norm(groups, scale, -1, epsilon), x.shape) * factor


@microsoft_operator
def GatedAdd(x: Value, y: Value, gate: Value) -> Value:
    return x + y * gate


@microsoft_operator
def ScaledSiLU(x: Value, scale: Value | None = None, *, alpha: float = 1) -> Value:
    scaled = x * (alpha if scale is None else p.reshape(scale, ()))
    return scaled * p.sigmoid(scaled)


@partial(microsoft_operator, widen=False)
def GatedDeltaNet(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    state: Value | None = None,
    a_log: Value | None = None,
    dt_bias: Value | None = None,
    *,
    update_rule: str = "gated_delta",
    scale: float = 0,
    qk_l2_norm: int = 0,
    beta_activation: str = "none",
    gate_activation: str = "none",
    gate_lower_bound: float = -5,
    chunk_size: int = 0,  # only a hint
) -> list[Value]:
    """`LinearAttention` with an axis for the heads, a transposed state, and its gates' activations inside."""
    dtype = query.dtype
    query, key, value = _split_qkv(unrounded(query), unrounded(key), unrounded(value), state)
    if state is None and query.rank == 3:
        raise ModelError("needs an initial state, or a batch axis, to tell the size of the batch")
    batch, heads = (query if state is None else state).shape[0], int(value.shape[-2])
    if qk_l2_norm:
        query, key = l2_norm(query, epsilon=1e-12), l2_norm(key, epsilon=1e-12)
    if decay is not None:
        decay = p.reshape(unrounded(decay), (*value.shape[:-1], -1))
        decay = _log_decay(decay, a_log, dt_bias, gate_activation, gate_lower_bound)
    if beta is not None and choice("beta_activation", beta_activation, {"none": False, "sigmoid": True}):
        beta = p.sigmoid(unrounded(beta))
    time = query.size // (batch * query.shape[-2] * query.shape[-1])

    def merged(x: Any) -> Any:
        return None if x is None else p.reshape(x, (batch, time, -1))

    result, last = standard.LinearAttention(
        merged(query),
        merged(key),
        merged(value),
        None if state is None else shapes.moveaxis(state, -1, -2),
        merged(decay),
        merged(beta),
        outputs=2,
        q_num_heads=int(query.shape[-2]),
        kv_num_heads=heads,
        scale=scale,
        update_rule=update_rule,
    )
    return [
        stored_as(p.reshape(result, value.shape), dtype),
        shapes.moveaxis(last, -1, -2),
        p.full((batch, 0), 0, np.float32),
    ]


def _split_qkv(query: Value, key: Value | None, value: Value | None, state: Value | None) -> list[Value]:
    if key is not None and value is not None:
        return [query, key, value]
    if state is None:
        raise ModelError("needs an initial state to tell the heads of packed queries, keys and values")
    _, heads, value_depth, key_depth = state.shape
    width = (query.shape[-1] - heads * value_depth) // 2
    parts = zip(shapes.split(query, [width, width, -1], -1), (key_depth, key_depth, value_depth))
    return [p.reshape(x, (*x.shape[:-1], x.shape[-1] // depth, depth)) for x, depth in parts]


def _log_decay(raw: Value, a_log: Value | None, bias: Value | None, activation: str, lowest: float) -> Value:
    """The logarithm of the decay, from a projection of [..., heads, 1 or the keys' depth]."""
    kinds = {"none": None, "softplus": "softplus", "qwen": "softplus", "sigmoid": "sigmoid", "kda": "sigmoid"}
    if (kind := choice("gate_activation", activation, kinds)) is None:
        return raw
    if a_log is None or bias is None:
        raise ModelError(f"the gate_activation {activation!r} needs a_log and dt_bias")
    speed, shifted = p.exp(a_log)[:, None], raw + p.reshape(bias, (a_log.size, -1))
    return -speed * softplus(shifted) if kind == "softplus" else lowest * p.sigmoid(speed * shifted)
