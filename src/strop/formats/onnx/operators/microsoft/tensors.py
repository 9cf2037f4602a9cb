"""Operators on tensors that the standard lacks, or gained only later. Converters from other frameworks write them."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.onnx.operators import convolution, indexing, linear, sampling
from strop.formats.onnx.operators import shapes as standard
from strop.formats.onnx.operators.define import choice, dims, ints, microsoft_operator
from strop.ir import Dim, Value
from strop.ir.dims import dim_max, product
from strop.operators import primitives as p
from strop.operators.tape import assume_at_least, assume_equal
from strop.operators.tensors import shapes
from strop.operators.tensors.indexing import checked

exact_microsoft_operator = partial(microsoft_operator, widen=False)

exact_microsoft_operator(indexing.GatherND)
exact_microsoft_operator(standard.Pad)
exact_microsoft_operator(standard.Trilu)
microsoft_operator(sampling.GridSample)


@exact_microsoft_operator
def ExpandDims(x: Value, axis: Value) -> Value:
    return shapes.expand_dims(x, ints(axis))


@exact_microsoft_operator
def Range(start: Value, limit: Value, delta: Value | None = None) -> Value:
    return shapes.arange(start, limit, 1 if delta is None else delta)


@microsoft_operator
def Unique(x: Value) -> list[Value]:
    values, _, inverse, counts = indexing.Unique(x, sorted=0)
    return [values, inverse, counts]


@exact_microsoft_operator
def UnfoldTensor(x: Value, *, size: int, dim: int = -1, step: int = 1) -> Value:
    axis = p.axis_of(dim, x.rank)
    assume_at_least(min(size, step), 1, "the size and the step must be positive")
    assume_at_least(x.shape[axis], size, f"axis {axis} of {x.type} is shorter than {size}")
    starts = p.iota((x.shape[axis] - size) // step + 1) * step
    return shapes.moveaxis(p.take(x, starts[:, None] + p.iota(size), axis), axis + 1, -1)


@microsoft_operator
def ConvTransposeWithDynamicPads(
    x: Value, weights: Value, pads: Value | None = None, bias: Value | None = None, **attrs: Any
) -> Value:
    return convolution.ConvTranspose(x, weights, bias, pads=() if pads is None else ints(pads), **attrs)


@microsoft_operator
def CDist(a: Value, b: Value, *, metric: str = "sqeuclidean") -> Value:
    is_root = choice("metric", metric, {"sqeuclidean": False, "euclidean": True})
    lengths = p.reduce(a * a, "sum", [1]) + p.reduce(b * b, "sum", [1], keepdims=False)
    squares = p.maximum(lengths - 2 * (a @ p.transpose(b, (1, 0))), 0)
    return p.sqrt(squares) if is_root else squares


@microsoft_operator
def Inverse(x: Value) -> Value:
    """The inverse of each matrix, by Gauss-Jordan elimination with partial pivoting."""
    size = assume_equal(x.shape[-1], x.shape[-2], f"{x.type} is not square")
    shape, rows = (product(x.shape[:-2]), size, size), p.iota(size)[:, None]

    def eliminate(step: Value, matrices: Value) -> list[Value]:
        i = p.cast(step, np.int32)
        matrices, _ = linear.with_pivot(matrices, i)
        row = p.take(matrices, i[None], 1)
        row = row / p.take(row, i[None], 2)
        return [p.where(p.equal(rows, i), row, matrices - p.take(matrices, i[None], 2) * row)]

    identity = p.broadcast_to(p.cast(p.equal(rows, p.iota(size)), x.dtype), shape)
    (solved,) = p.repeat(size, eliminate, [p.concat([p.reshape(x, shape), identity], 2)])
    return p.reshape(shapes.slice_axis(solved, 2, size, size), x.shape)


@microsoft_operator
def CropAndResize(
    x: Value, boxes: Value, images: Value, size: Value, *, mode: str = "bilinear", extrapolation_value: float = 0
) -> Value:
    """Boxes of images, resized alike.

    A box is (top, left, bottom, right), from 0 at the image's first pixel to 1 at its last.
    """
    is_linear = choice("mode", mode.lower(), {"bilinear": True, "nearest": False})
    batch, channels, height, width = x.shape
    rows, columns = dims(size)
    ys = _crop_positions(boxes[:, 0], boxes[:, 2], rows, height)[:, :, None]
    xs = _crop_positions(boxes[:, 1], boxes[:, 3], columns, width)[:, None]
    pixels = p.reshape(shapes.channels_last(x), (batch * height * width, channels))
    first_rows = checked(images, batch)[:, None, None] * height

    def at(y: Value, x: Value) -> Value:
        return p.take(pixels, (first_rows + p.cast(y, np.int32)) * width + p.cast(x, np.int32))

    def between(sample: Any, position: Value) -> Value:
        low, high = sample(p.floor(position)), sample(p.ceil(position))
        return low + (high - low) * (position - p.floor(position))[..., None]

    if is_linear:
        result = between(lambda y: between(partial(at, y), xs), ys)
    else:
        result = at(p.round_half_away(ys), p.round_half_away(xs))
    inside = (ys >= 0) & (ys <= height - 1) & (xs >= 0) & (xs <= width - 1)
    return shapes.channels_first(p.where(inside[..., None], result, extrapolation_value))


def _crop_positions(start: Value, end: Value, count: Dim, extent: Dim) -> Value:
    """Where each box is sampled along one axis, in pixels. A single sample lies in the middle."""
    start, end, index = start[:, None], end[:, None], p.iota(count)
    last, steps = (p.cast(p.constant(dim), start.dtype) for dim in (extent - 1, dim_max(count - 1, 1)))
    spread = start * last + p.cast(index, start.dtype) * ((end - start) * last / steps)
    spread = p.where(p.equal(index, count - 1), end * last, spread)
    return p.where(p.constant(count) > 1, spread, (start + end) * 0.5 * last)


@microsoft_operator
def NGramRepeatBlock(ids: Value, scores: Value, *, ngram_size: int) -> Value:
    """Bans each token that followed an earlier occurrence of the last `ngram_size - 1` tokens."""
    if ngram_size < 1:
        raise ModelError(f"ngram_size must be positive, not {ngram_size}")
    (batch, length), words = ids.shape, scores.shape[1]
    starts = p.iota(dim_max(length - ngram_size + 1, 0))
    repeats = p.full((batch, starts.size), True, bool)
    for i in range(ngram_size - 1):
        repeats = repeats & p.equal(
            p.take(ids, starts + i, 1), p.take(ids, p.constant([length - ngram_size + 1 + i]), 1)
        )
    followers = checked(p.where(repeats, p.take(ids, starts + ngram_size - 1, 1), 0), words)
    banned = shapes.ravel(p.where(repeats, p.iota(batch)[:, None] * words + followers, -1))
    return p.reshape(p.put(shapes.ravel(scores), banned, p.full(banned.shape, -math.inf, scores.dtype)), scores.shape)
