"""Reading channels-last images at computed, fractional coordinates."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np

from strop.ir import Dim, Value
from strop.ir.dims import dim_max, estimate, product
from strop.operators import primitives as p
from strop.operators.layers.resize import cubic_weight
from strop.operators.tape import assume_equal
from strop.operators.tensors import shapes

FAR = 2**30  # coordinates are held within this, so that their neighbours fit in int32


def sample_grid(x: Value, grid: Value, taps: int, border: str, align_corners: bool) -> Value:
    """The last axis of `grid` holds coordinates from -1 to 1, for the image's last axis first."""
    assume_equal(grid.shape[0], x.shape[0], f"{x.type} and {grid.type} differ in batch")
    coordinates = [
        (unit + 1) / 2 * (dim - 1) if align_corners else ((unit + 1) * dim - 1) / 2
        for unit, dim in zip(shapes.unstack(grid, -1)[::-1], x.shape[1:-1], strict=True)
    ]
    return sample(x, coordinates, taps, border)


def sample(x: Value, coordinates: Sequence[Value], taps: int, border: str) -> Value:
    """[N, ..., C]: channels-last images at [N, ...] coordinates, one for each axis, from `taps` pixels along each."""
    rank, count = coordinates[0].rank, len(coordinates)
    # Where most pixels are read, a copy with a margin of zeros is cheaper than a mask, and lies channels-last too.
    margin = int(border == "zeros" and estimate(coordinates[0].size) * taps >= estimate(product(x.shape[:-1])))
    x = p.pad(x, [(0, 0), *[(margin, margin)] * count, (0, 0)])
    places, weights, inside = shapes.along(p.iota(x.shape[0]), 0, rank), [], p.constant(True)
    for axis, (at, dim) in enumerate(zip(coordinates, x.shape[1:-1])):
        at = p.reshape(p.clamp(at, -FAR, FAR), (1,) * count + at.shape)  # the axes of the taps come first
        pixels = p.round_even(at)
        if taps > 1:
            pixels = p.floor(at) + shapes.along(p.iota(taps, at.dtype) - (taps // 2 - 1), axis, count + rank)
            weights.append(1 - abs(at - pixels) if taps == 2 else cubic_weight(abs(at - pixels), -0.75))
        pixels = p.cast(pixels, np.int32) + margin
        inside = inside & (pixels >= 0) & (pixels < dim)
        places = places * dim + _fold(pixels, dim, border)
    terms = p.take(shapes.flatten(x, x.rank - 1), places)
    if weights:
        terms = terms * p.cast(reduce(p.mul, weights), x.dtype)[..., None]
    if border == "zeros" and not margin:
        terms = p.where(inside[..., None], terms, 0)
    return p.reduce(terms, "sum", range(count), keepdims=False)


def _fold(pixels: Value, dim: Dim, border: str) -> Value:
    """Positions brought inside the image."""
    if border in ("zeros", "edge"):
        return p.clamp(pixels, 0, dim - 1)
    period = 2 * dim if border == "symmetric" else dim_max(2 * dim - 2, 1)
    return p.minimum(pixels % period, period - (border == "symmetric") - pixels % period)
