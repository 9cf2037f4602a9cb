"""Mixtures of experts, in floats or in a few bits, and a router for them."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.onnx.operators.define import choice, microsoft_operator
from strop.formats.onnx.operators.microsoft.blockwise import MatMulNBits
from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.layers.activations import gelu, relu
from strop.operators.layers.experts import mixture
from strop.operators.layers.normalization import softmax
from strop.operators.numbers.block_quantized import bit_fields
from strop.operators.tape import assume_shape
from strop.operators.tensors import indexing, shapes

Layer = Callable[[int, Value], Value]  # one of an expert's products: its number and its rows to the result
ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "relu": relu,
    "gelu": partial(gelu, approximate=True),
    "silu": lambda x: x * p.sigmoid(x),
    "identity": lambda x: x,
    "relu2": lambda x: relu(x) * relu(x),
}


@microsoft_operator
def MoE(
    x: Value,
    logits: Value,
    up: Value,
    up_bias: Value | None,
    down: Value,
    down_bias: Value | None = None,
    linear: Value | None = None,
    linear_bias: Value | None = None,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    **activation: Any,
) -> Value:
    def layer(weights: Value, bias: Value | None) -> Layer:
        return lambda expert, rows: _biased(rows @ p.transpose(weights[expert], (1, 0)), bias, expert)

    best, chosen = indexing.top_k(logits, k)
    shares = softmax(best) if normalize_routing_weights else indexing.gather_elements(softmax(logits), chosen, -1)
    layers = layer(up, up_bias), layer(down, down_bias), None if linear is None else layer(linear, linear_bias)
    return _mix(x, logits, chosen, shares, up.shape[0], partial(_expert, *layers, **activation))


@microsoft_operator
def QMoE(
    x: Value,
    logits: Value,
    up: Value,
    up_scales: Value,
    up_bias: Value | None,
    down: Value,
    down_scales: Value,
    down_bias: Value | None = None,
    linear: Value | None = None,
    linear_scales: Value | None = None,
    linear_bias: Value | None = None,
    up_zeros: Value | None = None,
    down_zeros: Value | None = None,
    linear_zeros: Value | None = None,
    router_weights: Value | None = None,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    block_size: int = 0,
    accuracy_level: int = 0,
    weights_prepacked: int = -1,
    **activation: Any,
) -> Value:
    if weights_prepacked == 1:
        raise ModelError("its weights are packed for a GPU")

    def layer(codes: Value, scales: Any, zeros: Value | None, bias: Value | None, bits: int) -> Layer:
        return partial(
            _block_product, codes, scales, zeros, bias, bits or expert_weight_bits, block_size, accuracy_level
        )

    best, chosen = indexing.top_k(logits, k)
    if router_weights is None:  # ONNX Runtime normalises these whatever the attribute says
        shares = softmax(best)
    else:
        shares = indexing.gather_elements(router_weights, chosen, -1)
        if normalize_routing_weights:
            total = p.reduce(shares, "sum", [-1])
            shares = p.where(p.equal(total, 0), 0, shares / total)
    layers = (
        layer(up, up_scales, up_zeros, up_bias, fc1_expert_weight_bits),
        layer(down, down_scales, down_zeros, down_bias, fc2_expert_weight_bits),
        None if linear is None else layer(linear, linear_scales, linear_zeros, linear_bias, fc3_expert_weight_bits),
    )
    return _mix(x, logits, chosen, shares, up.shape[0], partial(_expert, *layers, **activation))


@microsoft_operator
def MoEGroupRouter(
    logits: Value,
    bias: Value,
    projection: Value | None = None,
    *,
    top_k: int,
    n_group: int = 1,
    topk_group: int = 1,
    group_topk: int = 2,
    router_sentinel: float = -10000,
) -> list[Value]:
    logits = shapes.flatten(logits, logits.rank - 1)
    gates = p.sigmoid(logits if projection is None else logits @ p.transpose(projection, (1, 0)))
    scores = gates + bias
    tokens, count = scores.shape
    groups = p.reshape(scores, (tokens, n_group, count // n_group))
    strengths = p.reduce(indexing.top_k(groups, min(group_topk, int(count) // n_group))[0], "sum", [-1], keepdims=False)
    allowed = p.reshape(p.where(_among_top(strengths, topk_group)[..., None], groups, -math.inf), scores.shape)
    routed = p.where(_among_top(allowed, top_k), p.log(p.maximum(gates, 1e-20)), router_sentinel)
    return [routed, scores, gates]


def _among_top(x: Value, count: int) -> Value:
    """Whether each element is one of the `count` largest of its row."""
    hits = p.equal(indexing.top_indices(x, count)[..., None], p.iota(x.shape[-1]))
    return p.reduce(hits, "max", [-2], keepdims=False)


def _mix(x: Value, logits: Value, chosen: Value, shares: Value, count: Any, expert: Layer) -> Value:
    rows = shapes.flatten(x, x.rank - 1)
    assume_shape(logits.shape, (rows.shape[0], count), f"{logits.type} does not route {x.type} to {count} experts")
    return p.reshape(mixture(rows, chosen, shares, [partial(expert, i) for i in range(count)]), x.shape)


def _expert(
    up: Layer,
    down: Layer,
    linear: Layer | None,
    expert: int,
    rows: Value,
    *,
    activation_type: str = "relu",
    activation_alpha: float = 1,
    activation_beta: float = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
) -> Value:
    """One expert's network. The factor beside its gate comes from `linear`, or else from the same product."""
    gate, factor = up(expert, rows), None if linear is None else linear(expert, rows)
    if activation_type in ("swiglu", "geglu") and factor is None:
        gate, factor = shapes.split(gate, 2, -1) if swiglu_fusion == 2 else (gate[:, 0::2], gate[:, 1::2])
    if activation_type == "swiglu" and factor is not None:
        gate, factor = p.minimum(gate, swiglu_limit), p.clamp(factor, -swiglu_limit, swiglu_limit)
        return down(expert, gate * p.sigmoid(gate * activation_alpha) * (factor + activation_beta))
    hidden = choice("activation_type", activation_type, ACTIVATIONS | {"geglu": ACTIVATIONS["gelu"]})(gate)
    return down(expert, hidden if factor is None else hidden * factor)


def _block_product(
    codes: Value,
    scales: Value,
    zeros: Value | None,
    bias: Value | None,
    bits: int,
    block: int,
    accuracy: int,
    expert: int,
    rows: Value,
) -> Value:
    depth, width = int(rows.shape[-1]), int(codes.shape[1])
    if bits not in (2, 4, 8) or codes.dtype != np.uint8:
        raise ModelError(f"experts of {bits} bits in {codes.type} are not supported")
    own_zeros = None if zeros is None else zeros[expert]
    if scales.rank == 2:  # one scale for each channel, whose zero points share bytes across channels
        block, accuracy = depth, 0
        own_zeros = None if own_zeros is None else p.cast(bit_fields(own_zeros, bits)[:width], rows.dtype)
    sizes: Any = {"K": depth, "N": width, "bits": bits, "block_size": block or depth // int(scales.shape[-1])}
    return _biased(
        MatMulNBits(rows, codes[expert], scales[expert], own_zeros, accuracy_level=accuracy, **sizes), bias, expert
    )


def _biased(x: Value, biases: Value | None, expert: int) -> Value:
    return x if biases is None else x + biases[expert]
