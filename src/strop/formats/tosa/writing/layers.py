"""Rules for contractions and windows."""

from __future__ import annotations

from typing import Any

import numpy as np

from strop.formats.tosa.types import accumulator
from strop.formats.tosa.writing.quantized import as_bytes, flip
from strop.formats.tosa.writing.rules import emit, emit_for, rule, single
from strop.formats.writing.rules import operands, per_channel
from strop.ir import Node, Value
from strop.operators import primitives as p
from strop.operators.tensors import shapes


def _factors(node: Node, a: Value, b: Value) -> list[Value] | None:
    """Both operands of a product, then their zero points."""
    if a.dtype.kind == "f":
        return [a, b, single(0, a.dtype), single(0, a.dtype)]
    first, second = as_bytes(a), as_bytes(b)
    if not (first and second and node.output.dtype == np.int32):
        return None
    return [first[0], second[0], single(first[1], np.int8), single(second[1], np.int8)]


def _exact(node: Node, x: Value, size: Any, fill: Any = 0) -> tuple[Value, list[int]]:
    """The image and its padding without the end that no window reaches, which TOSA refuses."""
    pad: list[int] = []
    geometry = zip((1, 2), size, *[node.attrs[name] for name in ("strides", "dilations", "pads")])
    for axis, taps, stride, dilation, (before, _) in geometry:
        reach = (node.output.shape[axis] - 1) * stride + (taps - 1) * dilation + 1 - before
        if reach < 1:  # the windows see only padding
            x, before, reach = shapes.pad_axis(x, axis, before, 0, fill), 0, reach + before
        x = shapes.slice_axis(x, axis, 0, min(reach, x.shape[axis]))
        pad += [before, reach - x.shape[axis]]
    return x, pad


@rule("convolve")
def convolve(node: Node, x: Value, weights: Value, bias: Value | None = None) -> Value | None:
    groups, (out, height, width, depth) = node.attrs["groups"], weights.shape
    if (factors := _factors(node, x, weights)) is None:
        return None
    x, weights, *zeros = factors
    x, pad = _exact(node, x, (height, width), zeros[0])
    dtype, op = node.output.dtype, "conv2d"
    bias = p.broadcast_to(single(0, dtype) if bias is None else bias, [out])
    if groups > 1 and depth == 1:
        weights = p.reshape(p.transpose(weights, (1, 2, 0, 3)), (height, width, groups, out // groups))
        op, groups = "depthwise_conv2d", 1
    attrs = {"pad": pad, "stride": list(node.attrs["strides"]), "dilation": list(node.attrs["dilations"])}
    parts = zip(shapes.split(x, groups, 3), shapes.split(weights, groups), shapes.split(bias, groups))
    shape = (*node.output.shape[:3], out // groups)
    return p.concat([emit(op, [*part, *zeros], dtype, shape, **attrs, acc_type=accumulator(x)) for part in parts], 3)


@rule("contract")
def contract(node: Node, a: Value, b: Value, bias: Value | None = None) -> Value | None:
    """A matrix product. With constant weights it is a 1x1 convolution, which is TOSA's fully connected layer."""
    (*batch, rows, columns), dtype = node.output.shape, node.output.dtype
    if (factors := _factors(node, a, b)) is None:
        return None
    a, b, *zeros = factors
    if b.data is not None and b.rank == 2:
        bias = p.broadcast_to(single(0, dtype) if bias is None else bias, [columns])
        image, weights = p.reshape(a, (-1, 1, 1, b.shape[0])), p.transpose(b, (1, 0))[:, None, None]
        attrs = {"pad": [0] * 4, "stride": [1, 1], "dilation": [1, 1], "acc_type": accumulator(a)}
        total = emit("conv2d", [image, weights, bias, *zeros], dtype, (*image.shape[:3], columns), **attrs)
    elif bias is None:
        a, b = (p.reshape(p.broadcast_to(x, (*batch, *x.shape[-2:])), (-1, *x.shape[-2:])) for x in (a, b))
        total = emit("matmul", [a, b, *zeros], dtype, (a.shape[0], rows, columns))
    else:
        return None
    return p.reshape(total, node.output.shape)


@rule("add")
def add_bias(node: Node, total: Value, bias: Value) -> Value | None:
    """contraction + constant vector -> a layer with a bias."""
    (inner,) = operands(total, "reshape") or [total]
    vector = per_channel(bias, total)
    if vector is None or inner.producer is None or inner.op not in ("convolve", "contract"):
        return None
    if inner.shape[-1:] != total.shape[-1:]:
        return None
    a, b = inner.producer.inputs
    layer = (convolve if inner.op == "convolve" else contract)(inner.producer, a, b, p.constant(vector))
    return None if layer is None else p.reshape(layer, total.shape)


@rule("window")
def window(node: Node, x: Value) -> Value | None:
    kind, size, strides, dilations, pads = (node.attrs[k] for k in ("kind", "size", "strides", "dilations", "pads"))
    if kind == "sum" and (x.dtype.kind == "f" or (x.dtype == np.int32 and as_bytes(x))):
        ones = p.full((x.shape[3], *size, 1), 1, x.dtype)
        return p.convolve(x, ones, strides, dilations, pads, int(x.shape[3]))
    if kind == "max" and x.dtype == np.uint8:
        return flip(p.window(flip(x, np.int8), "max", size, strides, dilations, pads), np.uint8)
    poolable = x.dtype.kind == "f" or x.dtype in (np.int8, np.int16)
    if kind == "max" and poolable and dilations == (1, 1) and all(max(pair) < taps for pair, taps in zip(pads, size)):
        x, pad = _exact(node, x, size)
        return emit_for(node, "max_pool2d", x, kernel=list(size), stride=list(strides), pad=pad)
    return None
