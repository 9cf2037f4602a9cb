"""Pooling over windows and over whole images."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.onnx.operators.convolution import padding
from strop.formats.onnx.operators.define import dims, operator
from strop.ir import Value
from strop.ir.dims import product
from strop.operators import primitives as p
from strop.operators.layers import pooling
from strop.operators.layers.windows import Steps, Window, sliding
from strop.operators.tensors import indexing, reductions, shapes
from strop.operators.tensors.shapes import channels_first, channels_last


def window_of(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Steps = 1,
    pads: Sequence[int] = (),
    strides: Steps = 1,
) -> Window:
    """The window that a pool's attributes describe, over the channels-first `x`."""
    return sliding(x.shape[2:], kernel_shape, strides, dilations, padding(auto_pad, pads), bool(ceil_mode))


@operator
def MaxPool(x: Value, *, storage_order: int = 0, outputs: int = 1, **geometry: Any) -> list[Value]:
    window, image = window_of(x, **geometry), channels_last(x)
    result = channels_first(pooling.max_pool(image, window))
    if outputs == 1:
        return [result]
    places, area = channels_first(pooling.argmax_pool(image, window)), product(window.extent)
    if storage_order:  # column-major within each image
        numbered = p.transpose(p.reshape(p.iota(area), window.extent[::-1]), range(x.rank - 2)[::-1])
        places = p.take(shapes.ravel(numbered), places)
    planes = shapes.positions(x, 0) * x.shape[1] + shapes.positions(x, 1)
    return [result, p.cast(planes * area + places, np.int64)]


@operator
def MaxUnpool(x: Value, places: Value, output_shape: Value | None = None, **geometry: Any) -> Value:
    window = window_of(x, **geometry)
    axes = zip(window.extent, window.strides, window.size, window.pads)
    extent = [(dim - 1) * stride + size - sum(pair) for dim, stride, size, pair in axes]
    shape = (*x.shape[:2], *extent) if output_shape is None else dims(output_shape)
    places = indexing.checked(shapes.ravel(places), product(shape))
    return p.reshape(p.put(p.full([product(shape)], 0, x.dtype), places, shapes.ravel(x)), shape)


@operator
def AveragePool(x: Value, *, count_include_pad: int = 0, **geometry: Any) -> Value:
    window = window_of(x, **geometry)
    if count_include_pad and max(window.dilations) > 1 and not shapes.are_equal(sum(window.overhang), 0):
        raise ModelError(
            "ONNX's tests and ONNX Runtime count different cells with dilations, ceil_mode and count_include_pad; "
            "give explicit pads instead of ceil_mode"
        )
    return channels_first(pooling.average_pool(channels_last(x), window, bool(count_include_pad)))


@operator
def LpPool(x: Value, *, p: int = 2, **geometry: Any) -> Value:
    return channels_first(pooling.lp_pool(channels_last(x), window_of(x, **geometry), p))


@operator
def GlobalAveragePool(x: Value) -> Value:
    return channels_first(reductions.mean(channels_last(x), range(1, x.rank - 1)))


@operator
def GlobalMaxPool(x: Value) -> Value:
    return channels_first(reductions.reduce(channels_last(x), "max", range(1, x.rank - 1)))


@operator
def GlobalLpPool(x: Value, *, p: int = 2) -> Value:
    return channels_first(reductions.reduce(abs(channels_last(x)) ** p, "sum", range(1, x.rank - 1)) ** (1 / p))
