"""Resizing images. Quantised ones keep the input's scale and zero point."""

from __future__ import annotations

import numpy as np

from strop.errors import ModelError
from strop.formats.tflite.operators.registry import FLOATS, QUANTIZED, typed
from strop.ir import Dim, Node, Value
from strop.operators import primitives as p
from strop.operators.layers.resize import Sampling, Target, as_float32, resize, source_positions, tensorflow_sampling
from strop.operators.tape import assume_at_least, rounding
from strop.operators.tensors.shapes import along

BITS = 10  # in the fraction of a fixed-point position


@typed("RESIZE_NEAREST_NEIGHBOR", FLOATS, QUANTIZED, "uint16 int32 uint32 bool")
def resize_nearest(node: Node, x: Value, size: Value) -> Value:
    sizes = _sizes(x, size)
    if not (node.attrs["align_corners"] and node.attrs["half_pixel_centers"]):
        return resize(x, sizes, _sampling(node, "nearest"))
    for axis, new in sizes.items():
        step = as_float32(x.shape[axis] - 1) / as_float32(new - 1) if new > 1 else as_float32(x.shape[axis])
        x = p.take(x, p.cast((p.cast(p.iota(new), np.float32) + 0.5) * step + 0.5, np.int32), axis)
    return x


@typed("RESIZE_BILINEAR", FLOATS, QUANTIZED)
def resize_bilinear(node: Node, x: Value, size: Value) -> Value:
    sizes, sampling = _sizes(x, size), _sampling(node, "linear")
    if node.attrs["align_corners"] and node.attrs["half_pixel_centers"]:
        raise ModelError("align_corners and half_pixel_centers exclude each other")
    if x.dtype.kind == "f":
        return resize(x, sizes, sampling)
    if x.dtype == np.uint8:  # its kernel works in float32
        places = {
            axis: source_positions(x.shape[axis], Target(new), sampling.coordinates) for axis, new in sizes.items()
        }
        if rounding() != "fast":
            return _four_corners(x, places[1], places[2])
        places = {axis: p.cast(p.round_even(place * 2**BITS), np.int32) for axis, place in places.items()}
    else:
        places = {axis: _fixed_positions(x.shape[axis], new, sampling.coordinates) for axis, new in sizes.items()}
    rows = _blend(x, 2, places[2], np.int32)
    total = _blend(rows, 1, places[1], np.int32 if x.dtype.itemsize == 1 else np.int64)
    if rounding() == "fast":
        return p.cast((total + 2 ** (2 * BITS - 1)) >> 2 * BITS, x.dtype)
    return p.cast((total + (total >> 8 * total.dtype.itemsize - 1) + 2 ** (2 * BITS - 1)) >> 2 * BITS, x.dtype)


def _sizes(x: Value, size: Value) -> dict[int, Dim]:
    sizes = p.static_dims(size)
    problem = f"cannot resize {list(x.shape)} to a height and width of {sizes}"
    if x.rank != 4 or len(sizes) != 2:
        raise ModelError(problem)
    for new in sizes:
        assume_at_least(new, 1, problem)
    return dict(zip((1, 2), sizes))


def _sampling(node: Node, method: str) -> Sampling:
    return tensorflow_sampling(method, node.attrs["align_corners"], node.attrs["half_pixel_centers"])


def _fixed_positions(old: Dim, new: Dim, coordinates: str) -> Value:
    """Source positions in fixed point. The step is rounded first, so they drift by more than the results' last bit."""
    length, count = (old - 1, new - 1) if coordinates == "align_corners" and new > 1 else (old, new)
    step = (length * 2**BITS + count // 2) // count
    return p.iota(new) * step + (step // 2 - 2 ** (BITS - 1) if coordinates == "half_pixel" else 0)


def _blend(x: Value, axis: int, places: Value, dtype: type) -> Value:
    """Linear interpolation along one axis, exact, with `BITS` more bits."""
    first, second = (p.cast(p.take(x, (places >> BITS) + i, axis), dtype) for i in (0, 1))
    return (first << BITS) + (second - first) * along(p.cast(places & 2**BITS - 1, dtype), axis, x.rank)


def _four_corners(x: Value, rows: Value, columns: Value) -> Value:
    """Bilinear interpolation as LiteRT's float32 kernel does it, operation for operation."""
    total = p.constant(0, np.float32)
    for column, across in _neighbours(columns, 2):
        for row, down in _neighbours(rows, 1):
            total = total + p.cast(p.take(p.take(x, column, 2), row, 1), np.float32) * down * across
    return p.cast(total + 0.5, x.dtype)


def _neighbours(places: Value, axis: int) -> list[tuple[Value, Value]]:
    below = p.maximum(p.floor(places), 0)
    part = along(places - below, axis, 4)
    return [(p.cast(below, np.int32), 1 - part), (p.cast(p.ceil(places), np.int32), part)]
