"""Operators that read images at computed, fractional coordinates."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from strop.formats.onnx.operators.convolution import biased, check_kernel
from strop.formats.onnx.operators.define import choice, dims, operator
from strop.formats.onnx.operators.pooling import window_of
from strop.ir import Value
from strop.ir.dims import dim_max, product
from strop.operators import primitives as p
from strop.operators.layers.sampling import sample, sample_grid
from strop.operators.tensors import shapes
from strop.operators.tensors.shapes import channels_first, channels_last

TAPS = {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4}


@operator
def GridSample(
    x: Value, grid: Value, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    borders = {"zeros": "zeros", "border": "edge", "reflection": "reflect" if align_corners else "symmetric"}
    taps, border = choice("mode", mode, TAPS), choice("padding_mode", padding_mode, borders)
    return channels_first(sample_grid(channels_last(x), grid, taps, border, bool(align_corners)))


@operator
def AffineGrid(theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    batch, _, *extent = dims(size)
    units = []
    for axis, dim in enumerate(extent):
        steps = p.iota(dim, theta.dtype) * 2
        unit = (steps / dim_max(dim - 1, 1) if align_corners else (steps + 1) / dim) - 1
        units.append(p.broadcast_to(shapes.along(unit, axis, len(extent)), extent))
    points = shapes.flatten(shapes.stack([*units[::-1], p.full(extent, 1, theta.dtype)], -1), len(extent))
    return p.reshape(points @ p.transpose(theta, (0, 2, 1)), (batch, *extent, len(extent)))


@operator
def DeformConv(
    x: Value,
    weights: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Sequence[int] = (),
    **geometry: Any,
) -> Value:
    check_kernel(weights, kernel_shape)
    window = window_of(x, kernel_shape=[int(dim) for dim in weights.shape[2:]], **geometry)
    (batch, channels, *extent), taps, rank = x.shape, prod(window.size), x.rank - 2
    images, shifted = batch * offset_group, []
    offsets = p.reshape(offsets, (images, taps, rank, *window.output))
    for axis, tap in enumerate(np.unravel_index(np.arange(taps), window.size)):
        starts = p.iota(window.output[axis], x.dtype) * window.strides[axis] - window.pads[axis][0]
        reach = shapes.along(p.constant(tap * window.dilations[axis], x.dtype), 0, rank + 1)
        shifted.append(offsets[:, :, axis] + (shapes.along(starts, axis, rank) + reach))
    cells = sample(channels_last(p.reshape(x, (images, channels // offset_group, *extent))), shifted, 2, "zeros")
    cells = cells if mask is None else cells * p.reshape(mask, (*cells.shape[:-1], 1))
    pixels = product(window.output)
    cells = p.transpose(p.reshape(cells, (batch, offset_group, taps, pixels, cells.shape[-1])), (0, 3, 2, 1, 4))
    kernel = p.reshape(channels_last(weights), (weights.shape[0], 1, taps, weights.shape[1]))
    if group == 1:
        result = p.reshape(cells, (batch, pixels, taps * channels)) @ p.transpose(shapes.flatten(kernel, 1), (1, 0))
    else:
        result = p.convolve(p.reshape(cells, (batch, pixels, taps, channels)), kernel, groups=group)
    return biased(p.reshape(result, (batch, *window.output, weights.shape[0])), bias)
