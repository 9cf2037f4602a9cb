"""Pooling. Quantised averages and maxima keep the input's scale and zero point."""

from __future__ import annotations

import numpy as np

from strop.formats.tflite.operators.layers import activate, fused
from strop.formats.tflite.operators.registry import FLOATS, QUANTIZED, typed
from strop.formats.tflite.operators.scaling import output_range, scale_of, steps_of, store
from strop.ir import Node, Value
from strop.operators import primitives as p
from strop.operators.layers import pooling
from strop.operators.layers.windows import Window, sliding
from strop.operators.numbers.quantized import requantize_float, saturate
from strop.operators.tape import rounding


@typed("MAX_POOL_2D", FLOATS, QUANTIZED)
def max_pool(node: Node, x: Value) -> Value:
    result = pooling.max_pool(x, _window(node, x))
    return activate(result, fused(node)) if x.dtype.kind == "f" else saturate(result, x.dtype, *_range(node))


@typed("AVERAGE_POOL_2D", FLOATS, QUANTIZED)
def average_pool(node: Node, x: Value) -> Value:
    window = _window(node, x)
    if x.dtype.kind == "f":
        return activate(pooling.average_pool(x, window), fused(node))
    total, count = pooling.pool(p.cast(x, np.int32), "sum", window), pooling.counts(window)
    if rounding() == "fast":
        return requantize_float(total, 1 / p.cast(count, np.float32), 0, x.dtype, *_range(node))
    half = count >> 1
    return saturate(p.div(total + p.where(total < 0, -half, half), count), x.dtype, *_range(node))


@typed("L2_POOL_2D", FLOATS, "int8 uint8")
def l2_pool(node: Node, x: Value) -> Value:
    window = _window(node, x)
    if x.dtype.kind == "f":
        return activate(pooling.lp_pool(x, window, mean=True), fused(node))
    total = pooling.pool(steps_of(x) * steps_of(x), "sum", window)
    root = p.sqrt(p.cast(total, np.float32) / p.cast(pooling.counts(window), np.float32))
    return store(p.floor(root * (scale_of(x) / scale_of(node.output)) + 0.5), node.output, fused(node))


def _window(node: Node, x: Value) -> Window:
    attrs = node.attrs
    size, strides = (attrs["filter_height"], attrs["filter_width"]), (attrs["stride_h"], attrs["stride_w"])
    return sliding(x.shape[1:-1], size, strides, pads=attrs["padding"].lower())


def _range(node: Node) -> tuple[int, int]:
    return output_range(node.output, fused(node))
