"""Non-maximum suppression, and pooling over regions of channels-last images.

Regions are [R, 4] rows of (x1, y1, x2, y2), with [R] integer `images` that say which image of the batch each is in.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from strop.ir import Dim, Value
from strop.ir.dims import estimate, round_up
from strop.operators import primitives as p
from strop.operators.primitives.inner import size_up_to
from strop.operators.tape import assume_shape, current
from strop.operators.tensors import shapes
from strop.operators.tensors.indexing import checked, first_positions
from strop.operators.tensors.reductions import argmax, promote_half

ALL = -np.inf  # the threshold that every score passes
BLOCK = 32  # scores that are dismissed together


class Kept(NamedTuple):
    """The int32 indices and the scores of the boxes kept, best first; both are 0 from `count` on."""

    indices: Value
    scores: Value
    count: Value  # type: ignore[assignment]


def non_max_suppression(
    boxes: Value,
    scores: Value,
    most: Dim,
    iou_threshold: Any,
    score_threshold: Any = ALL,
    sigma: Any = None,
    inclusive: bool = False,
) -> Kept:
    """Greedily keep up to `most` of the [n, 4] boxes (two opposite corners) whose score is above the threshold.

    Each one kept drops those whose overlap with it is above `iou_threshold`, or equal to it if `inclusive`. With a
    positive `sigma` it also scales the others' scores by `exp(-overlap**2 / (2 * sigma))`. Thresholds and `sigma`
    are numbers or scalar values. For a batch, or for several classes, call this inside `p.repeat`.
    """
    _check_rows(boxes, scores)
    boxes, scores = promote_half(boxes), promote_half(scores)
    nothing = [p.full([most], 0, np.int32), p.full([most], 0, scores.dtype), p.constant(0, np.int32)]
    if scores.size == 0 or most == 0:
        return Kept(*nothing)
    if current().context.measures and estimate(scores.size) >= BLOCK * 2 and score_threshold is not ALL:
        places = _passing(scores, score_threshold)
        boxes, scores = p.take(boxes, places), p.take(scores, places)
    else:
        places = None
    a, b, c, d = shapes.unstack(boxes, 1)
    sides = [p.minimum(a, c), p.minimum(b, d), p.maximum(a, c), p.maximum(b, d)]
    sides.append((sides[2] - sides[0]) * (sides[3] - sides[1]))

    def keep_best(_: Value, live: Value, indices: Value, kept: Value, count: Value) -> list[Value]:
        best = argmax(live, 0)
        overlap = _overlap(sides, [p.take(side, best) for side in sides])
        too_close = overlap >= iou_threshold if inclusive else overlap > iou_threshold
        dropped = too_close | p.equal(p.iota(live.size), best)
        rest = live if sigma is None else live * p.exp(overlap * overlap * _decay(p.as_values(live, sigma)[1]))
        rest = p.where(~dropped & (rest > score_threshold), rest, -np.inf)
        slot, index = p.equal(p.iota(most), count), best if places is None else p.take(places, best)
        indices, kept = p.where(slot, index, indices), p.where(slot, p.take(live, best), kept)
        return [_any_left(rest), rest, indices, kept, count + 1]

    live = p.where(scores > score_threshold, scores, -np.inf)
    return Kept(*p.loop_while(_any_left(live), keep_best, [live, *nothing], p.constant(most))[1:])


def _passing(scores: Value, threshold: Any) -> Value:
    """The positions of the scores above the threshold, or of one that is not. Most blocks of them have none."""

    def positions(truths: Value) -> Value:
        return first_positions(truths, size_up_to(p.reduce(p.cast(truths, np.int32), "sum"), truths.size, least=1))

    passes = p.reshape(p.pad(scores > threshold, [(0, round_up(scores.size, BLOCK) - scores.size)], False), (-1, BLOCK))
    blocks = positions(p.reduce(passes, "max", [1], keepdims=False))
    members = shapes.ravel(blocks[:, None] * BLOCK + p.iota(BLOCK))
    return p.take(members, positions(shapes.ravel(p.take(passes, blocks))))


def _check_rows(boxes: Value, each: Value) -> None:
    problem = f"expected [n, 4] boxes and [n] numbers for them, not {list(boxes.shape)} and {list(each.shape)}"
    assume_shape(each.shape, (each.size,), problem)
    assume_shape(boxes.shape, (each.size, 4), problem)


def _any_left(live: Value) -> Value:
    return p.reduce(live, "max") > -np.inf


def _decay(sigma: Value) -> Value:
    return p.where(sigma > 0, -0.5 / sigma, 0)


def _overlap(a: Sequence[Value], b: Sequence[Value]) -> Value:
    """Intersection over union of boxes given as (low, low, high, high, area)."""
    height, width = (p.maximum(p.minimum(a[i + 2], b[i + 2]) - p.maximum(a[i], b[i]), 0) for i in (0, 1))
    shared = height * width
    return p.where(shared > 0, shared / (a[4] + b[4] - shared), 0)


def roi_align(
    x: Value,
    regions: Value,
    images: Value,
    size: Sequence[int],
    scale: float = 1,
    ratio: int = 0,
    aligned: bool = False,
    mode: Literal["avg", "max"] = "avg",
) -> Value:
    """[R, *size, C]: the mean of `ratio` by `ratio` bilinear samples in each bin, or of about one a pixel if `ratio`
    is not positive. "max" takes the largest weighted neighbour of any sample instead, as ONNX does.

    `aligned` shifts regions by half a pixel, and lets them be smaller than one.
    """
    _check_rows(regions, images)
    batch, height, width, _ = x.shape
    x1, y1, x2, y2 = shapes.unstack(promote_half(regions) * scale - (0.5 if aligned else 0.0), 1)
    rows, row_weights, rows_used = _samples(y1, y2, size[0], height, ratio, aligned)
    columns, column_weights, columns_used = _samples(x1, x2, size[1], width, ratio, aligned)
    rows = (checked(images, batch)[:, None, None] * height + rows) * width
    pixels = shapes.flatten(promote_half(x), 3)

    def one_region(i: Value) -> list[Value]:
        weights = _grid(p.mul, row_weights, column_weights, i)[..., None]
        terms = p.take(pixels, _grid(p.add, rows, columns, i)) * p.cast(weights, pixels.dtype)
        used = _grid(p.bit_and, rows_used, columns_used, i)[..., None]
        return [_reduce_cells(terms, used, mode) * (4 if mode == "avg" else 1)]  # a sample is four terms

    return _stacked(one_region, images.size, size, x)


def _stacked(one_region: Callable[[Value], list[Value]], count: Dim, size: Sequence[int], x: Value) -> Value:
    """The results of all regions, computed one at a time, which bounds the memory that their cells take."""
    if count == 0:
        return p.full((0, *size, x.shape[-1]), 0, x.dtype)
    return p.cast(p.repeat(count, one_region, [])[0], x.dtype)


def _grid(combine: Any, rows: Value, columns: Value, i: Value) -> Value:
    """Region `i` of [R, bins, cells] rows and columns, as [row bin, column bin, row cell, column cell]."""
    return combine(p.take(rows, i)[:, None, :, None], p.take(columns, i)[None, :, None, :])


def _reduce_cells(cells: Value, used: Value, mode: str) -> Value:
    """The maximum or the mean of the cells used in each bin of a grid; 0 if there are none."""
    count = p.reduce(p.cast(used, cells.dtype), "sum", (2, 3), keepdims=False)
    if mode == "max":
        return p.where(count > 0, p.reduce(p.where(used, cells, -np.inf), "max", (2, 3), keepdims=False), 0)
    return p.reduce(p.where(used, cells, 0), "sum", (2, 3), keepdims=False) / p.maximum(count, 1)


def _largest(counts: Value) -> Dim:
    return p.size_from(p.maximum(p.reduce(p.cast(counts, np.int32), "max"), 1))


def _samples(start: Value, end: Value, bins: int, dim: Dim, ratio: int, aligned: bool) -> tuple[Value, Value, Value]:
    """Along one axis: the pixels that each bin's samples read, their weights, and which samples a region uses."""
    step = (end - start if aligned else p.maximum(end - start, 1)) / bins
    count = p.full(step.shape, ratio, step.dtype) if ratio > 0 else p.maximum(p.ceil(step), 0)
    if ratio <= 0:  # the work would grow with the region's area, without bound
        p.check(end - start <= 4 * dim + 256, "a region is many times larger than the image; is the scale right?")
    numbers = p.iota(ratio if ratio > 0 else _largest(count), step.dtype)
    start, step, wanted = start[:, None, None], step[:, None, None], count[:, None, None]
    at = start + p.iota(bins, step.dtype)[:, None] * step + (numbers + 0.5) * step / wanted
    counted = (at >= -1) & (at <= dim)
    at = p.clamp(at, 0, dim - 1)
    low, fraction = p.cast(at, np.int32), at - p.floor(at)
    weights = [p.where(counted, weight, 0) for weight in (1 - fraction, fraction)]
    return p.concat([low, p.minimum(low + 1, dim - 1)], 2), p.concat(weights, 2), p.concat([numbers < wanted] * 2, 2)


def roi_pool(x: Value, regions: Value, images: Value, size: Sequence[int], scale: float = 1) -> Value:
    """[R, *size, C]: the maximum of each bin of each region, whose scaled corners are rounded; 0 for an empty bin."""
    _check_rows(regions, images)
    x1, y1, x2, y2 = shapes.unstack(p.round_half_away(promote_half(regions) * scale), 1)
    spans = [(y1, p.maximum(y2 - y1 + 1, 1)), (x1, p.maximum(x2 - x1 + 1, 1))]
    return _pool_bins(x[..., None, :], images, spans, size, "max")


def position_sensitive_roi_pool(x: Value, regions: Value, images: Value, bins: int, scale: float = 1) -> Value:
    """R-FCN's pooling, [R, bins, bins, D]: bin (i, j) of output d is a mean in channel `(d * bins + i) * bins + j`."""
    _check_rows(regions, images)
    corners = p.round_half_away(promote_half(regions)) + p.constant([0, 0, 1, 1], promote_half(regions).dtype)
    x1, y1, x2, y2 = shapes.unstack(corners * scale, 1)
    spans = [(y1, p.maximum(y2 - y1, 0.1)), (x1, p.maximum(x2 - x1, 0.1))]
    planes = shapes.moveaxis(p.reshape(x, (*x.shape[:3], x.shape[3] // bins**2, bins**2)), 3, 4)
    return _pool_bins(planes, images, spans, (bins, bins), "avg")


def _pool_bins(x: Value, images: Value, spans: Sequence[tuple[Value, Value]], size: Sequence[int], mode: str) -> Value:
    """`x` is [N, H, W, planes, C], with one plane for all bins or one for each. `spans` are (start, length)."""
    batch, height, width, planes, _ = x.shape
    rows, rows_inside = _cells(*spans[0], size[0], height)
    columns, columns_inside = _cells(*spans[1], size[1], width)
    rows = (checked(images, batch)[:, None, None] * height + rows) * width
    plane = p.reshape(p.iota(size[0] * size[1]) % planes, (*size, 1, 1))
    pixels = shapes.flatten(promote_half(x), 4)

    def one_region(i: Value) -> list[Value]:
        inside = _grid(p.bit_and, rows_inside, columns_inside, i)[..., None]
        return [_reduce_cells(p.take(pixels, _grid(p.add, rows, columns, i) * planes + plane), inside, mode)]

    return _stacked(one_region, images.size, size, x)


def _cells(start: Value, length: Value, bins: int, dim: Dim) -> tuple[Value, Value]:
    """Along one axis, [R, bins, cells]: the pixels from each bin's first, and whether they are in the bin."""
    origin = p.floor(start)[:, None]  # kept apart, so that rounding does not depend on where the region lies
    edges = p.iota(bins + 1, start.dtype) * (length / bins)[:, None] + (start[:, None] - origin)
    first, end = (p.cast(p.clamp(x + origin, 0, dim), np.int32) for x in (p.floor(edges[:, :-1]), p.ceil(edges[:, 1:])))
    cells = first[..., None] + p.iota(_largest(end - first))
    return cells, cells < end[..., None]
