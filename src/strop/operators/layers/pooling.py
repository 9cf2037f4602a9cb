"""Pooling of channels-last tensors in any number of dimensions, over a `windows.sliding` window."""

from __future__ import annotations

from dataclasses import replace
from math import prod
from typing import Literal

import numpy as np

from strop.ir import Shape, Value
from strop.ir.dims import product
from strop.operators import primitives as p
from strop.operators.layers.windows import Window
from strop.operators.tensors import shapes
from strop.operators.tensors.reductions import is_winner, promote_half
from strop.operators.tensors.space_depth import cell_positions, im2col


def pool(x: Value, kind: Literal["sum", "max"], window: Window) -> Value:
    """The sum or maximum of each window, in the type of `x`. Padding takes no part."""
    size, strides, dilations, margins = window.size, window.strides, window.dilations, window.margins
    if size == window.extent and not _is_padded(window) and set(dilations) == {1}:
        return p.reduce(x, kind, range(1, x.rank - 1))
    if x.rank == 4:
        return p.window(x, kind, size, strides, dilations, margins)
    batch, depth, *rest = x.shape
    if x.rank > 4:  # both reductions are separable: the later axes first, then this one
        planes = p.reshape(x, (batch * depth, *rest))
        x = pool(planes, kind, Window(*[field[1:] for field in vars(window).values()]))
        rest = list(x.shape[1:])
    rows = p.reshape(x, (batch, 1, depth, product(rest)))
    result = p.window(rows, kind, (1, size[0]), (1, strides[0]), (1, dilations[0]), ((0, 0), margins[0]))
    return p.reshape(result, (batch, result.shape[2], *rest))


def _is_padded(window: Window) -> bool:
    return any(pair != (0, 0) for pair in window.margins)


def counts(window: Window, include_pad: bool = False) -> Value:
    """The int32 number of cells in each window, shaped to broadcast against the pooled image."""
    if include_pad:
        extent = tuple(dim + sum(pair) for dim, pair in zip(window.extent, window.pads))
        window = replace(window, extent=extent, pads=((0, 0),) * len(extent))
    if not _is_padded(window):
        return p.constant(prod(window.size), np.int32)
    return pool(p.full((1, *window.extent, 1), 1, np.int32), "sum", window)


def max_pool(x: Value, window: Window) -> Value:
    return pool(x, "max", window)


def average_pool(x: Value, window: Window, include_pad: bool = False) -> Value:
    """The mean of each window, of floats.

    Quantised callers round `pool(x, "sum", window)` over `counts(window)` in their own way.
    """
    total = pool(promote_half(x), "sum", window)
    return p.cast(total * (1 / p.cast(counts(window, include_pad), total.dtype)), x.dtype)


def lp_pool(x: Value, window: Window, power: float = 2, mean: bool = False) -> Value:
    """The root of the sum, or of the mean, of `abs(x) ** power`."""
    powers = abs(promote_half(x)) ** power
    total = average_pool(powers, window) if mean else pool(powers, "sum", window)
    return p.cast(p.sqrt(total) if power == 2 else total ** (1 / power), x.dtype)


def argmax_pool(x: Value, window: Window) -> Value:
    """The int32 position of each window's first maximum, within its channel's flattened image."""
    places = cell_positions(window)
    wins = is_winner(im2col(x, window), shapes.expand_dims(max_pool(x, window), -2)) & (places >= 0)
    return p.reduce(p.where(wins, places, product(window.extent)), "min", [-2], keepdims=False)


def unpool(x: Value, places: Value, extent: Shape) -> Value:
    """Zeros of [N, *extent, C], with each element of `x` written at its place in its channel's flattened image.

    Places outside are skipped, and the last write wins.
    """
    area, channels = product(extent), x.shape[-1]
    dtype = p.index_type(x.shape[0] * area * channels)
    images, pixels, lanes = (p.cast(part, dtype) for part in (shapes.positions(x, 0), places, shapes.positions(x, -1)))
    flat = (images * area + pixels) * channels + lanes
    targets = shapes.ravel(p.where((places >= 0) & (places < area), flat, -1))
    image = p.put(p.full([x.shape[0] * area * channels], 0, x.dtype), targets, shapes.ravel(x))
    return p.reshape(image, (x.shape[0], *extent, channels))
