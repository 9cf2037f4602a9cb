"""Custom operators that published models use: MediaPipe's three, and TensorFlow's matrix products."""

from __future__ import annotations

import struct

import numpy as np

from strop.errors import ModelError
from strop.formats.tflite.operators.layers import activate, biased
from strop.formats.tflite.operators.registry import builtin
from strop.formats.tflite.operators.user_defined import flex_options
from strop.ir import Node, Value
from strop.ir.dims import dim_max, dim_min, is_static
from strop.operators import primitives as p
from strop.operators.layers import pooling, windows
from strop.operators.layers.convolution import convolve_transposed, transposed_pads
from strop.operators.tensors import shapes
from strop.operators.tensors.reductions import argmax
from strop.operators.tensors.space_depth import im2col

# MediaPipe's options are the bytes of LiteRT's own C structures.
PADDINGS: dict[int, windows.Padding] = {1: "same", 2: "valid"}
ACTIVATIONS = dict(enumerate(["NONE", "RELU", "RELU_N1_TO_1", "RELU6"]))


def _integers(node: Node, count: int) -> tuple[int, ...]:
    options = node.attrs["custom_options"]
    if len(options) < 4 * count:
        raise ModelError(f"expected {4 * count} bytes of options, not {len(options)}")
    return struct.unpack_from(f"<{count}i", options)


@builtin("custom.Convolution2DTransposeBias", types="float32")
def transposed_convolution(node: Node, x: Value, weights: Value, bias: Value) -> Value:
    padding, stride_w, stride_h = _integers(node, 3)
    strides, extent, kernel = (stride_h, stride_w), x.shape[1:3], tuple(map(int, weights.shape[1:3]))
    if PADDINGS[padding] == "valid":
        return biased(convolve_transposed(x, weights, strides), bias)
    # Several sizes suit "same" padding. XNNPACK takes the declared one, and MediaPipe's kernel works out its own.
    wanted = node.output.shape[1:3]
    if extent != node.inputs[0].shape[1:3] or node.output.rank != 4 or not is_static(extent):
        wanted = tuple(
            (n - 1) * step + dim_min(taps, (n - 1) % step + 1) for n, taps, step in zip(extent, kernel, strides)
        )
    return biased(convolve_transposed(x, weights, strides, pads=transposed_pads(extent, wanted, kernel, strides)), bias)


@builtin("custom.MaxPoolingWithArgmax2D", types="float32")
def max_pool_with_argmax(node: Node, x: Value) -> list[Value]:
    """Each window's maximum, and its position.

    A position within the window is a float, with 0.1 added so that it survives truncation.
    """
    padding, stride_w, stride_h, width, height, activation = _integers(node, 6)
    window = windows.sliding(x.shape[1:3], (height, width), (stride_h, stride_w), pads=PADDINGS[padding])
    places = p.cast(argmax(im2col(x, window, -np.inf), -2), node.outputs[1].dtype)
    largest = activate(pooling.max_pool(x, window), ACTIVATIONS[activation])
    return [largest, places + 0.1 if places.dtype.kind == "f" else places]


@builtin("custom.MaxUnpooling2D", types="float32")
def max_unpool(node: Node, x: Value, places: Value) -> Value:
    _, stride_w, stride_h, width, height = _integers(node, 5)
    sizes, strides = windows.per_axis((height, width), 2), windows.per_axis((stride_h, stride_w), 2)
    extent, within = (x.shape[1] * height, x.shape[2] * width), p.cast(places, np.int32)
    coordinates = []
    for axis, offset in enumerate((p.div(within, width), p.rem(within, width))):
        before = dim_max((x.shape[axis + 1] - 1) * strides[axis] + sizes[axis] - extent[axis], 0) // 2
        coordinates.append(shapes.positions(x, axis + 1) * strides[axis] - before + offset)
    row, column = coordinates
    return pooling.unpool(x, p.where((column >= 0) & (column < extent[1]), row * extent[1] + column, -1), extent)


@builtin("custom.BatchMatMulV2", "custom.MatMul", types="float32 int32")
def matmul(node: Node, a: Value, b: Value) -> Value:
    options = flex_options(node)
    keys = ("transpose_a", "transpose_b") if node.op.endswith(".MatMul") else ("adj_x", "adj_y")
    a, b = (shapes.moveaxis(x, -1, -2) if options.get(key) else x for x, key in zip((a, b), keys))
    return a @ b
