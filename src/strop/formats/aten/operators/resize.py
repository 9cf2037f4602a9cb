"""Resampling of images: to a size, or at the points of a grid."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.aten.operators.define import define, operator
from strop.ir import Dim, Value
from strop.ir.dims import is_static
from strop.operators import primitives as p
from strop.operators.layers.resize import Sampling, Target, resize
from strop.operators.layers.sampling import sample_grid
from strop.operators.tensors.shapes import channels_first, channels_last

NEAREST = Sampling("nearest", "asymmetric", "floor")
NEAREST_EXACT = Sampling("nearest", "tf_half_pixel_for_nn", "floor")
SMOOTHED = Sampling("linear", antialias=True, exclude_outside=True)
SMALL_IMAGE = 128  # height plus width, up to which PyTorch has another kernel for nearest neighbours
INTERPOLATING = {
    "upsample_linear1d": Sampling("linear"),
    "upsample_bilinear2d": Sampling("linear"),
    "upsample_trilinear3d": Sampling("linear"),
    "upsample_bicubic2d": Sampling("cubic"),
    "_upsample_bilinear2d_aa": SMOOTHED,
    "_upsample_bicubic2d_aa": replace(SMOOTHED, method="cubic", cubic_a=-0.5),
}


def _resample(sampling: Sampling, x: Value, sizes: Sequence[Dim] | None, factors: Sequence[Any] | None) -> Value:
    """Factors that are given place the samples, although the sizes that they lead to are rounded down."""
    if x.dtype != np.float32 and (sampling.antialias or (sampling.method != "nearest" and x.dtype.kind != "f")):
        raise ModelError(f"this way of resizing does not take {x.dtype}")
    factors = [*(factors or ()), *[None] * x.rank][: x.rank - 2]
    sizes = sizes or [_scaled(dim, factor) for dim, factor in zip(x.shape[2:], factors)]
    targets: dict[int, Dim | Target] = {}
    for axis, (dim, size, factor) in enumerate(zip(x.shape[2:], sizes, factors, strict=True), 1):
        plain = factor is None or _ignores_factor(sampling, dim, size, sizes)
        targets[axis] = size if plain else Target(size, p.constant(factor, np.float32))
    return channels_first(resize(channels_last(x), targets, sampling))


def _ignores_factor(sampling: Sampling, dim: Dim, size: Dim, sizes: Sequence[Dim]) -> bool:
    """Some of PyTorch's kernels take a short cut along an axis whose size stays or doubles, whatever its factor."""
    if sampling == NEAREST:
        is_small_image = len(sizes) == 2 and is_static(sizes) and sum(sizes) <= SMALL_IMAGE
        return is_small_image and size in (dim, 2 * dim)
    has_short_cut = sampling.method == "linear" or sampling.antialias
    return sampling.coordinates == "align_corners" or (has_short_cut and size == dim)


def _scaled(dim: Dim, factor: Any) -> Dim:
    if float(factor).is_integer():
        return dim * int(factor)
    return p.size_from(p.cast(p.cast(p.constant(dim, np.int64), float) * factor, np.int64))


def _interpolate(sampling: Sampling, x: Value, sizes: Any, align_corners: bool, factors: Any = None) -> Value:
    if align_corners and sampling.antialias:
        raise ModelError("antialiasing with aligned corners is not supported")
    return _resample(replace(sampling, coordinates="align_corners") if align_corners else sampling, x, sizes, factors)


def _interpolate_by_axis(sampling: Sampling, x: Value, sizes: Any, align_corners: bool, *factors: Any) -> Value:
    return _interpolate(sampling, x, sizes, align_corners, factors)


for count in (1, 2, 3):
    define(partial(_resample, NEAREST), f"upsample_nearest{count}d.vec")
    define(partial(_resample, NEAREST_EXACT), f"_upsample_nearest_exact{count}d.vec")
for name, method in INTERPOLATING.items():
    define(partial(_interpolate, method), f"{name}.vec")
    if method.antialias:
        define(partial(_interpolate_by_axis, method), name)


@operator("grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sampler(x: Value, grid: Value, interpolation_mode: int, padding_mode: int, align_corners: bool) -> Value:
    """The modes are linear, nearest and cubic; and zeros, border and reflection."""
    taps = (2, 1, 4)[interpolation_mode]
    border = ("zeros", "edge", "reflect" if align_corners else "symmetric")[padding_mode]
    return channels_first(sample_grid(channels_last(x), grid, taps, border, align_corners))
