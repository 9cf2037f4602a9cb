"""Circle's own operators."""

from __future__ import annotations

import numpy as np

from strop.errors import ModelError
from strop.formats.tflite.operators.layers import activate, fused, refuse_fused
from strop.formats.tflite.operators.registry import builtin
from strop.ir import Node, Value
from strop.operators import primitives as p
from strop.operators.layers import normalization, recurrent
from strop.operators.numbers import quantized
from strop.operators.numbers.promotion import real
from strop.operators.tensors import indexing, shapes

TYPES = "float32 int8 uint8 int16"


def _stored(x: Value, node: Node) -> Value:
    """A float32 result, activated and in the output's type.

    Circle defines no integer arithmetic for these operators, so quantised ones compute in float32.
    """
    x, output = activate(x, fused(node)), node.output
    return quantized.quantize(x, output.quantization, output.dtype) if output.quantization else x


@builtin("circle.INSTANCE_NORM", types=TYPES)
def instance_norm(node: Node, x: Value, scale: Value, bias: Value) -> Value:
    """Instance normalisation. Rank 4 is channels-last, and rank 3 is [batch, channels, width]."""
    axis = 1 if x.rank == 3 else x.rank - 1
    scale, bias = (shapes.along(real(vector), axis, x.rank) for vector in (scale, bias))
    others = [i for i in range(1, x.rank) if i != axis]
    return _stored(normalization.layer_norm(real(x), scale, bias, others, node.attrs["epsilon"]), node)


@builtin("circle.RMS_NORM", types=TYPES)
def rms_norm(node: Node, x: Value, scale: Value) -> Value:
    return _stored(normalization.rms_norm(real(x), real(scale), -1, node.attrs["epsilon"]), node)


@builtin("circle.ROPE", types=TYPES)
def rope(node: Node, x: Value, sin: Value, cos: Value) -> Value:
    """Rotary position embedding. The tables have an entry for each feature, not each pair."""
    x = real(x)
    neox = node.attrs["mode"] == "GPT_NEOX"
    a, b = shapes.split(x, 2, -1) if neox else (x[..., ::2], x[..., 1::2])
    turned = p.reshape(shapes.stack([-b, a], -2 if neox else -1), x.shape)
    return _stored(x * real(cos) + turned * real(sin), node)


@builtin("circle.GRU", types="float32")
def gru(
    node: Node, x: Value, feed: Value, feed_bias: Value | None, recur: Value, bias: Value | None, state: Value
) -> Value:
    """A GRU over a sequence.

    `x` is [time, batch, features]. As in ONE's interpreter, the weights that it calls hidden_hidden take `x`.
    """
    refuse_fused(node, "TANH")
    projected = recurrent.linear(real(feed), feed_bias)(x)
    first = p.broadcast_to(p.reshape(state, (-1, recur.shape[1])), (x.shape[1], recur.shape[1]))
    every, last = recurrent.over_time(recurrent.gru_cell(recurrent.linear(real(recur), bias)), projected, [first])
    return every if node.attrs["return_sequences"] else last[None]


@builtin("circle.BCQ_FULLY_CONNECTED", types="float32")
def bcq_fully_connected(
    node: Node, x: Value, scales: Value, codes: Value, bias: Value | None, clusters: Value
) -> Value:
    """A fully connected layer with binary-coded weights. `x` is [features, batch], and the result [outputs, batch]."""
    total = p.contract(_binary_coded(scales, codes, clusters, node.attrs["weights_hidden_size"]), x)
    return _stored(total if bias is None else total + shapes.along(bias, 0, 2), node)


@builtin("circle.BCQ_GATHER", types="float32")
def bcq_gather(node: Node, scales: Value, codes: Value, indices: Value, clusters: Value) -> Value:
    table = _binary_coded(scales, codes, clusters, node.attrs["input_hidden_size"])
    return indexing.gather(table, indices, node.attrs["axis"])


def _binary_coded(scales: Value, codes: Value, clusters: Value, width: int) -> Value:
    """A matrix whose every row is a sum of scaled vectors of +1 and -1.

    `clusters` are (vectors per row, rows). A row's vectors follow one another, 32 signs to a word, lowest bit first.
    """
    if codes.dtype != np.int32 or codes.shape != (scales.size, -(-width // 32)):
        raise ModelError(f"codes {codes.type} and scales {scales.type} do not make rows of {width}")
    bits = shapes.flatten(codes[..., None] >> p.iota(32) & 1, 1)[:, :width]
    vectors = p.cast(2 * bits - 1, np.float32) * shapes.along(scales, 0, 2)
    pairs = p.static(clusters).tolist()
    groups = shapes.split(vectors, [each * rows for each, rows in pairs])
    sums = [p.reduce(p.reshape(x, (rows, each, width)), "sum", [1], False) for x, (each, rows) in zip(groups, pairs)]
    return p.concat(sums, 0)
