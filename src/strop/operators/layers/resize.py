"""Resampling, one axis at a time.

Positions and weights are ordinary operators on `iota`: constants for known sizes, and short vectors otherwise.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.ir import Dim, Value
from strop.ir.dims import estimate, exact_quotient, product
from strop.operators import primitives as p
from strop.operators.numbers.quantized import round_into

FEW_TAPS = 4  # up to here each tap is its own read, and the sum is elementwise

NEAREST: dict[str, Callable[[Value], Value]] = {
    "floor": p.floor,
    "ceil": p.ceil,
    "round_prefer_floor": lambda position: p.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: p.floor(position + 0.5),
}


@dataclass(frozen=True)
class Sampling:
    """How to resample, in the words of ONNX's Resize.

    `method` is "nearest", "linear" or "cubic". `coordinates` is "half_pixel", "half_pixel_symmetric",
    "pytorch_half_pixel", "tf_half_pixel_for_nn", "asymmetric", "align_corners" or "tf_crop_and_resize".
    """

    method: str = "linear"
    coordinates: str = "half_pixel"
    nearest: str = "round_prefer_floor"
    cubic_a: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False
    fill: float = 0.0  # where a crop leaves the input
    tie: float = 0.0  # a position this close to the middle of two elements counts as the middle


@dataclass(frozen=True)
class Target:
    """An axis's new size. `scale` is a float32 scalar, if the file has one; `crop` is in fractions of the axis."""

    size: Dim
    scale: Value | None = None
    crop: tuple[Any, Any] = (0.0, 1.0)


def resize(x: Value, sizes: Mapping[int, Dim | Target], sampling: Sampling) -> Value:
    """`x` with a new size along each given axis. Integers are interpolated in float32 and rounded to nearest-even."""
    if sampling.method not in ("nearest", "linear", "cubic") or sampling.nearest not in NEAREST:
        raise ModelError(f"cannot resize by {sampling.method!r} with rounding {sampling.nearest!r}")
    targets = {
        p.axis_of(axis, x.rank): size if isinstance(size, Target) else Target(size)
        for axis, size in sizes.items()
        if size != x.shape[axis]
    }
    if not targets:
        return x

    def turn(axis: int) -> tuple[bool, int]:
        # Shrinking comes first. The largest pass then runs along an outer axis, where it reads whole rows.
        grows = estimate(targets[axis].size) > estimate(x.shape[axis])
        return grows, -axis if grows else axis

    result = x if sampling.method == "nearest" or x.dtype == np.float64 else p.cast(x, np.float32)
    repeats = {axis: times for axis, each in targets.items() if (times := _repeats(x.shape[axis], each, sampling))}
    for axis in sorted(targets.keys() - repeats.keys(), key=turn):
        result = _resize_axis(result, axis, targets[axis], sampling)
    result = _repeated(result, repeats)
    return p.cast(result, x.dtype) if x.dtype.kind == "f" or result.dtype == x.dtype else round_into(result, 0, x.dtype)


def tensorflow_sampling(method: str, align_corners: bool, half_pixel: bool) -> Sampling:
    """The sampling that TensorFlow's and TFLite's two flags mean."""
    if align_corners:
        return Sampling(method, "align_corners", "round_prefer_ceil")
    centred = "tf_half_pixel_for_nn" if method == "nearest" else "half_pixel"
    return Sampling(method, centred if half_pixel else "asymmetric", "floor")


def source_positions(length: Dim, target: Target, coordinates: str) -> Value:
    """Where each output lies on an input axis of `length`, as float32.

    A tie between two neighbours depends on the last bit, so this divides by a scale that is given, as ONNX Runtime
    does, and otherwise multiplies by the step, as TFLite does.
    """
    index, scale = p.cast(p.iota(target.size), np.float32), target.scale
    old, new = as_float32(length), as_float32(target.size)
    gaps = p.maximum(new - 1, 1)

    def spread(steps: Value) -> Value:
        return steps * (old / new) if scale is None else steps / scale

    match coordinates:
        case "asymmetric":
            return spread(index)
        case "tf_half_pixel_for_nn":
            return spread(index + 0.5)
        case "half_pixel":
            return spread(index + 0.5) - 0.5
        case "pytorch_half_pixel":
            return p.where(new > 1, spread(index + 0.5) - 0.5, 0.0)
        case "half_pixel_symmetric":
            return (0.0 if scale is None else old / 2 * (1 - new / (scale * old))) + spread(index + 0.5) - 0.5
        case "align_corners":
            return index * ((old - 1) / gaps) if scale is None else index * (old - 1) / gaps
        case "tf_crop_and_resize":
            start, end = target.crop
            stretched = start * (old - 1) + index * (end - start) * (old - 1) / gaps
            return p.where(new > 1, stretched, (start + end) * (old - 1) / 2)
    raise ModelError(f"unknown coordinate mode {coordinates!r}")


def as_float32(dim: Dim) -> Value:
    """A dimension as a float32 scalar."""
    return p.cast(p.constant(dim, np.int32), np.float32)


def _resize_axis(x: Value, axis: int, target: Target, sampling: Sampling) -> Value:
    length = x.shape[axis]
    where = source_positions(length, target, sampling.coordinates)
    if length == 1 and not sampling.exclude_outside:  # every tap is the one element, and the weights add up to 1
        result = p.broadcast_to(x, (*x.shape[:axis], target.size, *x.shape[axis + 1 :]))
    elif sampling.method != "nearest":
        result = _weighted_sum(x, axis, *_taps(where, length, target, sampling))
    else:
        result = p.take(x, p.cast(_nearest(where, sampling), np.int32), axis)
    if sampling.coordinates != "tf_crop_and_resize":
        return result
    outside = _along((where < 0) | (where > as_float32(length - 1)), x, axis)
    return p.where(outside, p.cast(p.constant(sampling.fill), x.dtype), result)


def _nearest(position: Value, sampling: Sampling) -> Value:
    if sampling.tie:
        middle = p.floor(position) + 0.5
        position = p.where(abs(position - middle) <= sampling.tie, middle, position)
    return NEAREST[sampling.nearest](position)


def _repeated(x: Value, repeats: Mapping[int, int]) -> Value:
    """`x` with its elements repeated along all the axes at once, which is then a single copy."""
    parts = [(dim, repeats[axis]) if axis in repeats else (dim,) for axis, dim in enumerate(x.shape)]
    single = p.reshape(x, [dim for part in parts for dim in (part[0], 1)[: len(part)]])
    return p.reshape(p.broadcast_to(single, [dim for part in parts for dim in part]), [product(part) for part in parts])


def _repeats(length: Dim, target: Target, sampling: Sampling) -> int:
    """How many times nearest sampling repeats every element, or 0 if that is not what it does."""
    times = exact_quotient(target.size, length) if length != 0 and sampling.method == "nearest" else None
    if not isinstance(times, int) or times < 1 or sampling.coordinates == "tf_crop_and_resize":
        return 0
    if not isinstance(length, int):
        if sampling.coordinates == "align_corners":
            return 0
        length = 3  # the other modes are periodic, so a short axis shows the pattern
    where = source_positions(length, Target(length * times, target.scale), sampling.coordinates)
    chosen = p.clamp(_nearest(where, sampling), 0, length - 1).data
    return times if chosen is not None and np.array_equal(chosen, np.arange(length * times) // times) else 0


def _taps(where: Value, length: Dim, target: Target, sampling: Sampling) -> tuple[Value, Value]:
    """Indices and weights, both [taps, outputs]."""
    reach: Dim = 1 if sampling.method == "linear" else 2
    squeeze: Any = 1.0  # antialiasing widens the filter by as much as the axis shrinks
    if sampling.antialias:
        scale = as_float32(target.size) / as_float32(length) if target.scale is None else target.scale
        squeeze = p.where(scale > 0, p.minimum(scale, 1), 1)
        reach = p.size_from(p.cast(p.ceil(reach / p.cast(squeeze, np.float64)), np.int64))
    offsets = (p.iota(2 * reach) + (1 - reach))[:, None]
    indices = p.cast(p.floor(where), np.int32) + offsets
    distance = abs(p.cast(offsets, np.float32) - (where - p.floor(where))) * squeeze
    weights = p.maximum(1 - distance, 0) if sampling.method == "linear" else cubic_weight(distance, sampling.cubic_a)
    if sampling.exclude_outside:
        weights = p.where((indices < 0) | (indices >= length), 0.0, weights)
    if sampling.exclude_outside or sampling.antialias:
        weights = weights / p.reduce(weights, "sum", [0])
    return indices, weights


def cubic_weight(distance: Value, a: float) -> Value:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return p.where(distance <= 1, near, p.where(distance < 2, far, 0.0))


def _weighted_sum(x: Value, axis: int, indices: Value, weights: Value) -> Value:
    weights, taps = _along(p.cast(weights, x.dtype), x, axis), indices.shape[0]
    if not isinstance(taps, int) or taps > FEW_TAPS:
        return p.reduce(p.take(x, indices, axis) * weights, "sum", [axis], keepdims=False)
    total = p.take(x, indices[0], axis) * weights[0]
    for tap in range(1, taps):
        total = p.mul_add(p.take(x, indices[tap], axis), weights[tap], total)
    return total


def _along(vector: Value, x: Value, axis: int) -> Value:
    """`vector` with its last axis lined up with `axis` of `x`."""
    return p.reshape(vector, (*vector.shape, *[1] * (x.rank - 1 - axis)))
