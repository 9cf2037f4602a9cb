"""Layers of decoders whose residual is several streams. Streams are [..., branches, width], or flat [..., all]."""

from __future__ import annotations

from strop.formats.onnx.operators.define import microsoft_operator
from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.layers.activations import sign
from strop.operators.layers.normalization import rms_norm
from strop.operators.tensors import shapes


@microsoft_operator
def BranchwiseRMSNorm(x: Value, scale: Value | None = None, *, num_branches: int = 0, epsilon: float = 1e-5) -> Value:
    streams = _grouped(x, num_branches)
    scale = None if scale is None else p.reshape(scale, (-1, streams.shape[-1]))
    return p.reshape(rms_norm(streams, scale, -1, epsilon), x.shape)


@microsoft_operator
def HyperConnectionPreMix(x: Value, gates: Value, *, num_branches: int = 0, reduction_scale: float = 1) -> Value:
    streams = _grouped(x, num_branches)
    return p.reduce(streams * _for_each_branch(gates, streams), "sum", [-2], keepdims=False) * reduction_scale


@microsoft_operator
def HyperConnectionPostMix(
    x: Value, block_output: Value, gates: Value, mixing: Value | None = None, *, num_branches: int = 0
) -> Value:
    streams = _grouped(x, num_branches)
    mixed = streams if mixing is None else shapes.moveaxis(mixing, -1, -2) @ streams
    return p.reshape(mixed + _for_each_branch(gates, streams) * block_output[..., None, :], x.shape)


@microsoft_operator
def EngramGate(
    key: Value,
    query: Value,
    value: Value,
    key_scale: Value,
    query_scale: Value,
    result_scale: Value | None = None,
    *,
    epsilon: float = 1e-5,
) -> list[Value]:
    products = rms_norm(key, key_scale, -1, epsilon) * rms_norm(query, query_scale, -1, epsilon)
    score = p.reduce(products, "sum", [-1]) * int(key.shape[-1]) ** -0.5
    result = p.sigmoid(sign(score) * p.sqrt(p.maximum(abs(score), 1e-6))) * value[..., None, :]
    return [result] if result_scale is None else [result, rms_norm(result, result_scale, -1, epsilon)]


def _grouped(x: Value, branches: int) -> Value:
    return p.reshape(x, (*x.shape[:-1], branches, x.shape[-1] // branches)) if branches else x


def _for_each_branch(gates: Value, streams: Value) -> Value:
    """Gates for each branch or for each feature, shaped to broadcast against the grouped streams."""
    return p.reshape(gates, (*streams.shape[:-1], -1))
