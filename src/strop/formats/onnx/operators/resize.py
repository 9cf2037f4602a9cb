"""Resize, and Upsample before it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.onnx.operators.define import choice, dims, distinct_axes, operator
from strop.ir import Dim, Value
from strop.operators import primitives as p
from strop.operators.layers.resize import Sampling, Target, as_float32, resize
from strop.operators.sizes.sources import Element, sources

EXACT_DENOMINATOR = 64  # scales in such steps multiply any real size without rounding, so sizes can stay symbolic
TIE = 1e-6  # as in ONNX Runtime
POLICIES = {"stretch": None, "not_larger": p.minimum, "not_smaller": p.maximum}


@operator
def Resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    opset: int,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Value:
    if opset < 11:
        return Upsample(x, roi, mode=mode)
    chosen = distinct_axes(x, axes, x.rank if axes is None else len(axes))
    lengths = [x.shape[axis] for axis in chosen]
    if sizes is not None and sizes.size != 0:
        targets = _from_sizes(lengths, dims(sizes), keep_aspect_ratio_policy)
    elif scales is not None:
        targets = _from_scales(lengths, scales)
    else:
        raise ModelError("needs scales or sizes")
    if coordinate_transformation_mode == "tf_crop_and_resize" and roi is not None and roi.size != 0:
        edges = p.reshape(p.cast(roi, np.float32), (2, len(chosen)))
        targets = [_cropped(target, edges[0, i], edges[1, i]) for i, target in enumerate(targets)]
    flags = bool(antialias), bool(exclude_outside)
    sampling = Sampling(mode, coordinate_transformation_mode, nearest_mode, cubic_coeff_a, *flags, extrapolation_value)
    return resize(x, dict(zip(chosen, targets)), replace(sampling, tie=TIE))


@operator
def Upsample(x: Value, scales: Any, *, mode: str = "nearest") -> Value:
    targets = _from_scales(x.shape, scales if isinstance(scales, Value) else p.constant(scales, np.float32))
    for axis, target in enumerate(targets):
        # These old versions round towards the start when they enlarge, and towards the end when they shrink.
        scale = target.scale if isinstance(target, Target) and mode == "nearest" else None
        shrinks = scale is not None and p.static(scale < 1)
        sampling = Sampling(mode.replace("bilinear", "linear"), "asymmetric", "ceil" if shrinks else "floor")
        x = resize(x, {axis: target}, sampling)
    return x


def _from_scales(lengths: Sequence[Dim], scales: Value) -> list[Dim | Target]:
    if scales.shape != (len(lengths),):
        raise ModelError(f"needs {len(lengths)} positive scales, not {scales.type}")
    p.check((scales > 0) & (scales < np.inf), f"needs {len(lengths)} positive scales")
    items = sources(scales).tolist()
    if all(isinstance(item, Element) for item in items):  # the code depends on which axes change, but not by how much
        items = [1 if same else item for item, same in zip(items, p.static(p.equal(scales, 1)))]
    factors = [p.cast(scales[i] if isinstance(x, Element) else p.constant(x), np.float32) for i, x in enumerate(items)]
    return [size if scale.data == 1 else Target(_scaled(size, scale), scale) for size, scale in zip(lengths, factors)]


def _scaled(length: Dim, scale: Value) -> Dim:
    if scale.data is not None and (ratio := scale.data.item().as_integer_ratio())[1] <= EXACT_DENOMINATOR:
        return length * ratio[0] // ratio[1]
    return p.size_from(p.cast(as_float32(length) * scale, np.int64))


def _from_sizes(lengths: Sequence[Dim], sizes: Sequence[Dim], policy: str) -> list[Dim | Target]:
    pick = choice("keep_aspect_ratio_policy", policy, POLICIES)
    scales = [as_float32(size) / as_float32(length) for size, length in zip(sizes, lengths, strict=True)]
    if pick is None:
        return [size if size == length else Target(size, scale) for size, length, scale in zip(sizes, lengths, scales)]
    scale = reduce(pick, scales)
    return [Target(p.size_from(p.cast(scale * as_float32(length) + 0.5, np.int64)), scale) for length in lengths]


def _cropped(target: Dim | Target, start: Value, end: Value) -> Dim | Target:
    if start.data == 0 and end.data == 1:
        return target
    return replace(target if isinstance(target, Target) else Target(target), crop=(start, end))
