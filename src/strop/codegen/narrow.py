"""Float layers with too few channels to fill a vector: the lanes go along the pixels, or along the depth."""

from __future__ import annotations

from typing import Any

import numpy as np

from strop.ir import TensorType, Value
from strop.ir.dims import ceil_div, estimate, product
from strop.kernels.matrix import Matrix
from strop.kernels.matrix_costs import Size
from strop.operators import primitives as p
from strop.simd.products import Product
from strop.simd.target import Target


def pixels_per_vector(target: Target, type: TensorType, weights: Value, geometry: dict[str, Any]) -> int:
    """How many neighbours in a row are best computed as the channels of one pixel, by a filter that spans them all."""
    if type.dtype.kind != "f" or weights.data is None or geometry["dilations"][1] != 1:
        return 1
    (channels, height, taps, depth), kind = map(int, weights.shape), Product(type.dtype, type.dtype, type.dtype)
    rows, stride = estimate(product(type.shape[:2])), geometry["strides"][1]

    def cycles(count: int) -> float:
        pixels = rows * -(-estimate(type.shape[2]) // count)
        size = Size(pixels, channels * count, height, (taps + (count - 1) * stride) * depth)
        return Matrix.choose(target, kind, size).total_cycles(target, size) * (1 if count == 1 else 1.25)

    return min(range(1, max(target.lanes(type.dtype) // channels, 1) + 1), key=cycles)


def widened(weights: Value, count: int, stride: int) -> Value:
    """The filter of `count` neighbours: copies of the weights, each moved on by the stride."""
    gaps = [(i * stride, (count - 1 - i) * stride) for i in range(count)]
    return p.concat([p.pad(weights, ((0, 0), (0, 0), gap, (0, 0))) for gap in gaps], 0)


def widened_geometry(type: TensorType, count: int, geometry: dict[str, Any]) -> tuple[TensorType, dict[str, Any]]:
    """The result's type and the geometry for that filter. The row is padded to a whole number of groups."""
    (images, height, width, channels), (down, across) = type.shape, geometry["strides"]
    groups, (rows, (left, right)) = ceil_div(width, count), geometry["pads"]
    pads = (rows, (left, right + (groups * count - width) * across))
    wide = TensorType(type.dtype, (images, height, groups, count * channels))
    return wide, geometry | {"strides": (down, across * count), "pads": pads}


def along_depth(target: Target, a: Value, by_channel: Value) -> Value | None:
    """[..., M, K] times [..., N, K] as N sums along the depth, if that is long and N is 1 or 2."""
    channels, depth = by_channel.shape[-2:]
    lanes = target.lanes(a.dtype)
    if a.dtype != np.float32 or channels not in (1, 2) or lanes < 4 or estimate(depth) < 2 * lanes * int(channels):
        return None
    return p.reduce(a[..., None, :] * by_channel[..., None, :, :], "sum", [-1], keepdims=False)
