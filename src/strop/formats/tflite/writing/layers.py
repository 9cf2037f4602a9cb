"""Contractions and windows as builtins, with the bias, activation and requantisation that follow them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.tflite.writing.elementwise import plain_cast
from strop.formats.tflite.writing.emit import emit, rule, stored_constant
from strop.formats.writing.driver import only_user, translated
from strop.formats.writing.rules import per_channel, uniform
from strop.ir import Node, Quantization, TensorType, Value
from strop.operators import primitives as p
from strop.operators.layers.windows import sliding
from strop.operators.numbers.quantized import MOVES, bytes_under, constant_bytes
from strop.operators.primitives.reduction import identity
from strop.operators.registry import apply
from strop.passes.rewrite import made_by

EXACT = 2**24  # float32 holds every integer up to here
ACTIVATIONS = {(0, None): "RELU", (0, 6): "RELU6", (-1, 1): "RELU_N1_TO_1"}


@dataclass
class _Tail:
    """Follows a chain of nodes, each of which is the only user of the one before."""

    value: Value

    def skip(self, op: str) -> Node | None:
        node = only_user(self.value)
        if node is None or node.op != op or node.output.shape != self.value.shape:
            return None
        self.value = node.output
        return node

    def per_channel(self, op: str, scalar: bool = False) -> Any:
        """The constant operand of the next node, if that is an `op` with one number, or one for each channel."""
        node = only_user(self.value)
        data = per_channel(node.inputs[1], self.value) if node and node.op == op else None
        if data is None or (scalar and data.size > 1) or not self.skip(op):
            return None
        return data.item() if scalar else np.broadcast_to(data, int(self.value.shape[-1]))


@rule("convolve", "contract")
def contraction(node: Node, x: Value, weights: Value) -> Any:
    if x.dtype.kind != "f":
        return _quantized(node) or _exactly_in_floats(node, x, weights)
    if x.dtype != np.float32:
        return None
    is_constant = weights.data is not None or stored_constant(weights) is not None
    if node.op == "contract" and not (is_constant and weights.rank == 2):
        return emit("BATCH_MATMUL", [x, weights], node.output.type)
    tail = _Tail(node.output)
    bias, unclamped = tail.per_channel("add"), tail.value
    activation = ACTIVATIONS.get((tail.per_channel("maximum", True), tail.per_channel("minimum", True)), "NONE")
    bias = p.constant(np.zeros(node.output.shape[-1:]) if bias is None else bias, np.float32)
    weights = weights if node.op == "convolve" else p.transpose(weights, (1, 0))
    result = _layer(node, x, weights, bias, node.output.type, activation)
    return dict.fromkeys(_between(node, unclamped if activation == "NONE" else tail.value), result)


def _between(node: Node, end: Value) -> list[Value]:
    """The results that a fused builtin does away with."""
    chain = [node.output]
    while chain[-1] is not end and (user := only_user(chain[-1])):
        chain.append(user.output)
    return chain


def _layer(node: Node, x: Value, weights: Value, bias: Value, type: TensorType, activation: str) -> Value:
    """A fully connected or convolution builtin. `weights` have their output channels first."""
    if node.op == "contract":
        return emit(
            "FULLY_CONNECTED", [x, weights, bias], type, keep_num_dims=x.rank > 2, fused_activation_function=activation
        )
    x, options = _window_options(node, x, weights.shape[1:3], x.quantization.zero_point.item() if x.quantization else 0)
    dilation_h, dilation_w = node.attrs["dilations"]
    options |= {
        "dilation_h_factor": dilation_h,
        "dilation_w_factor": dilation_w,
        "fused_activation_function": activation,
    }
    if weights.shape[3] != 1 or node.attrs["groups"] == 1:
        return emit("CONV_2D", [x, weights, bias], type, **options)
    own = weights.quantization
    weights = p.annotate(p.transpose(weights, (3, 1, 2, 0)), own and Quantization(own.scale, own.zero_point, 3))
    multiplier = weights.shape[3] // node.attrs["groups"]
    return emit("DEPTHWISE_CONV_2D", [x, weights, bias], type, depth_multiplier=multiplier, **options)


def _window_options(node: Node, x: Value, size: Any, fill: Any) -> tuple[Value, dict[str, Any]]:
    """`x`, padded if "same" is not what the node asks for, and the options for what is left."""
    pads, strides = node.attrs["pads"], node.attrs["strides"]
    same = (
        pads != ((0, 0), (0, 0)) and pads == sliding(x.shape[1:3], size, strides, node.attrs["dilations"], "same").pads
    )
    options = {"padding": "SAME" if same else "VALID", "stride_h": strides[0], "stride_w": strides[1]}
    return x if same else p.pad(x, [(0, 0), *pads, (0, 0)], fill), options


def _quantized(node: Node) -> dict[Value, Value] | None:
    """Match one quantised layer: centered bytes, a constant product, a bias, perhaps a ReLU, and a `requantize`."""
    under, weights, tail = bytes_under(node.inputs[0]), node.inputs[1].data, _Tail(node.output)
    if under is None or weights is None or (node.op == "contract" and weights.ndim > 2):
        return None
    source, zero = under[0], uniform(under[1])
    bias, least = tail.per_channel("add"), tail.per_channel("maximum", True)
    last = tail.skip("requantize")
    if last is None or last.attrs["ties"] != "even" or last.output.dtype.itemsize > 1 or least not in (None, 0):
        return None
    ratio, offset = per_channel(last.inputs[1], last.output), uniform(last.inputs[2])
    if ratio is None or None in (zero, offset) or not (ratio > 0).all():
        return None
    tail.skip("annotate")
    before, after = Quantization(_step(source), zero), Quantization(_step(tail.value), offset)
    scales = np.broadcast_to(ratio, int(node.output.shape[-1])).astype(np.float64) * after.scale / before.scale
    weights = weights if node.op == "convolve" else weights.T
    stored = _stored_weights(weights, scales, source.dtype)
    if stored is None and (stored := _stored_weights(weights, scales, np.dtype(np.int8))) is None:
        return None
    low, high = max(last.attrs["low"], offset) if least == 0 else last.attrs["low"], last.attrs["high"]
    type = TensorType(last.output.dtype, node.output.shape, after)
    result = _byte_layer(node, p.annotate(source, before), stored, bias, type, (low, high))
    return dict.fromkeys(_between(node, tail.value), result)


def _byte_layer(node: Node, x: Any, weights: Any, bias: Any, type: Any, limits: tuple[int, int]) -> Value:
    """A quantised layer as a builtin.

    A builtin's bytes are all signed or all unsigned, so the input and the result may be converted.
    """
    span, zero, step = np.iinfo(type.dtype), type.quantization.zero_point.item(), type.quantization.scale.item()
    fits = {"NONE": (span.min, span.max), "RELU": (zero, span.max), "RELU6": (zero, zero + round(6 / step))}
    activation = next((name for name, pair in fits.items() if pair == limits), None)
    unit = Quantization(weights.quantization.scale * x.quantization.scale)
    bias = p.constant(np.zeros(type.shape[-1]) if bias is None else bias, np.int32, unit)
    x = _converted(x, _signed_as(x.type, weights.dtype))
    y = _converted(_layer(node, x, weights, bias, _signed_as(type, weights.dtype), activation or "NONE"), type)
    return y if activation else p.annotate(p.clamp(y, *limits), type.quantization)


def _signed_as(type: Any, dtype: np.dtype) -> TensorType:
    shift = np.iinfo(dtype).min - np.iinfo(type.dtype).min
    return TensorType(dtype, type.shape, Quantization(type.quantization.scale, type.quantization.zero_point + shift))


def _converted(x: Value, type: TensorType) -> Value:
    return x if x.dtype == type.dtype else emit("QUANTIZE", [x], type)


def _step(x: Value) -> float:
    """The scale that a tensor had before it was moved, or else 1."""
    while not (own := translated(x).quantization) and (move := made_by(x, *MOVES)):
        x = move.inputs[0]
    return own.scale.item() if own and own.per_tensor else 1


def _stored_weights(weights: np.ndarray, scales: np.ndarray, dtype: np.dtype) -> Value | None:
    """Weights as a builtin takes them, or `None`: int8 ones must be symmetric, and uint8 ones have one scale."""
    scales, found = scales[:1] if (scales == scales[0]).all() else scales, constant_bytes(weights, dtype)
    if found is None or not (found[1] == 0 if dtype == np.int8 else len(scales) == 1 and 0 <= found[1] <= 255):
        return None
    return p.constant(found[0], quantization=Quantization(scales, found[1]))


def _exactly_in_floats(node: Node, x: Value, weights: Value) -> Value | None:
    """An integer product, computed in float32.

    No builtin gives integer sums, but float32 ones are exact if taken a few bits of each operand at a time.
    """
    terms = math.prod(map(int, weights.shape[1:] if node.op == "convolve" else weights.shape[-2:-1]))

    def total(operands: list[Value], bounds: list[int]) -> Value:
        if terms * bounds[0] * bounds[1] <= EXACT:
            floats = (p.cast(operand, np.float32) for operand in operands)
            return plain_cast(
                apply(node.op, *floats, **node.attrs | {"dtype": np.dtype(np.float32)}), node.output.dtype
            )
        side = int(bounds[1] >= min(bounds[0], 16))  # weights by choice, since their parts are constants
        if (bits := bounds[side].bit_length() // 2) < 2:
            raise ModelError("so long a sum of integer products")
        parts = [(operands[side] >> bits, (bounds[side] >> bits) + 1), (operands[side] & 2**bits - 1, 2**bits)]
        high, low = (
            total([operands[0], part], [bounds[0], bound]) if side else total([part, operands[1]], [bound, bounds[1]])
            for part, bound in parts
        )
        return high * 2**bits + low

    bounds = [_largest(operand) for operand in node.inputs]
    return None if node.op == "contract" and max(bounds) > 2**17 else total([x, weights], bounds)


def _largest(x: Value) -> int:
    """A bound on the magnitude of integers."""
    if x.data is not None:
        return int(np.abs(x.data.astype(np.int64)).max(initial=0))
    limit = 2 ** (8 * x.dtype.itemsize)
    if x.producer and x.op in ("sub", "cast", "center", *MOVES):
        return min(limit, sum(limit if v.dtype.kind == "f" else _largest(v) for v in x.producer.inputs))
    return limit


@rule("window")
def window(node: Node, x: Value) -> Value | None:
    kind, size, dilations = (node.attrs[key] for key in ("kind", "size", "dilations"))
    geometry = {key: node.attrs[key] for key in ("strides", "dilations", "pads")}
    if kind == "sum" and x.dtype == np.float32:
        return p.convolve(x, p.full((int(x.shape[3]), *size, 1), 1, x.dtype), groups=int(x.shape[3]), **geometry)
    x = translated(x)  # with the quantisation that has moved along with it
    if kind == "max" and dilations == (1, 1) and (x.dtype == np.float32 or x.quantization):
        x, options = _window_options(node, x, size, identity(kind, x.dtype))
        type = TensorType(x.dtype, node.output.shape, x.quantization)
        return emit("MAX_POOL_2D", [x], type, filter_height=size[0], filter_width=size[1], **options)
    return None
