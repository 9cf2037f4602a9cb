"""Convolutions: float, quantised and dynamic-range."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.tflite.operators import hybrid
from strop.formats.tflite.operators.layers import accumulate, activate, biased, fused, sums_wide
from strop.formats.tflite.operators.registry import FLOATS, QUANTIZED, typed
from strop.formats.tflite.operators.scaling import product_scale, requantize, scales_of
from strop.ir import Node, Value
from strop.operators import primitives as p
from strop.operators.layers.convolution import convolve, convolve_transposed
from strop.operators.layers.windows import sliding, spans
from strop.operators.tape import assume_equal


@typed("CONV_2D", FLOATS, QUANTIZED)
def conv_2d(node: Node, x: Value, weights: Value, bias: Value | None = None) -> Value:
    groups = int(x.shape[-1] // weights.shape[-1]) if x.shape[-1] != weights.shape[-1] else 1
    asymmetric = groups > 1 or (weights.dtype == np.int8 and np.ptp(scales_of(weights)) > 0)
    return _layer(node, partial(convolve, **_geometry(node, "hw"), groups=groups), x, weights, bias, asymmetric)


@typed("DEPTHWISE_CONV_2D", FLOATS, QUANTIZED)
def depthwise_conv_2d(node: Node, x: Value, weights: Value, bias: Value | None = None) -> Value:
    assume_equal(weights.shape[0], 1, f"depthwise weights are [1, height, width, out], not {list(weights.shape)}")

    def product(image: Value, kernel: Value, dtype: Any = None) -> Value:
        kernel = p.transpose(kernel, (3, 1, 2, 0))
        return convolve(image, kernel, **_geometry(node, "hw"), groups=int(x.shape[-1]), dtype=dtype)

    return _layer(node, product, x, weights, bias, axis=3)


@typed("CONV_3D", FLOATS)
def conv_3d(node: Node, x: Value, weights: Value, bias: Value | None = None) -> Value:
    return _layer(node, partial(convolve, **_geometry(node, "dhw")), x, p.transpose(weights, (4, 0, 1, 2, 3)), bias)


@typed("TRANSPOSE_CONV", FLOATS, QUANTIZED, operand=2)
def transpose_conv(node: Node, shape: Value, weights: Value, x: Value, bias: Value | None = None) -> Value:
    return _layer(node, _transposed(node, "hw", shape, x, weights), x, weights, bias)


@typed("CONV_3D_TRANSPOSE", FLOATS, operand=2)
def conv_3d_transpose(node: Node, shape: Value, weights: Value, x: Value, bias: Value | None = None) -> Value:
    weights = p.transpose(weights, (3, 0, 1, 2, 4))
    return _layer(node, _transposed(node, "dhw", shape, x, weights), x, weights, bias)


def _geometry(node: Node, axes: str) -> dict[str, Any]:
    return {
        "strides": [node.attrs[f"stride_{axis}"] for axis in axes],
        "dilations": [node.attrs.get(f"dilation_{axis}_factor", 1) for axis in axes],
        "pads": node.attrs["padding"].lower(),
    }


def _transposed(node: Node, axes: str, shape: Value, x: Value, weights: Value) -> Callable[..., Value]:
    """The transpose of the convolution that would take an image of `shape`, cropped or padded to that shape."""
    wanted, geometry = p.static_dims(shape), _geometry(node, axes)
    if not len(wanted) == x.rank == len(axes) + 2:
        raise ModelError(f"cannot make an image of {wanted} from {list(x.shape)}")
    # The batch is the input's, as in LiteRT's default kernel.
    assume_equal(wanted[-1], weights.shape[0], f"the channels of {wanted} do not suit {weights.type}")
    forward = sliding(tuple(wanted[1:-1]), map(int, weights.shape[1:-1]), **geometry)
    parts = zip(x.shape[1:], forward.strides, spans(forward.size, forward.dilations), forward.pads, forward.extent)
    geometry["pads"] = [
        (before, (dim - 1) * step + span - before - size) for dim, step, span, (before, _), size in parts
    ]
    return partial(convolve_transposed, **geometry)


def _layer(
    node: Node,
    product: Callable[..., Value],
    x: Value,
    weights: Value,
    bias: Value | None,
    asymmetric: Any = True,
    axis: int = 0,
) -> Value:
    if x.dtype.kind != "f":
        total = accumulate(product, x, weights, bias, sums_wide(node, x, bias), axis)
        return requantize(total, product_scale(x, weights, node.output), node.output, fused(node))
    if weights.dtype.kind == "f":
        return activate(biased(product(x, weights), bias), fused(node))
    steps, scale = hybrid.quantize_input(x, asymmetric, range(1, x.rank))
    total = product(steps, hybrid.signed(weights))
    return activate(hybrid.restore(total, scale, scales_of(weights), bias), fused(node))
