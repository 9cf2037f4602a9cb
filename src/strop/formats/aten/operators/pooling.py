"""Pooling over the last `count` axes, with or without a batch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.aten.operators.define import define, per_axis
from strop.ir import Dim, Value
from strop.ir.dims import ceil_div, dim_min, exact_quotient, product
from strop.operators import primitives as p
from strop.operators.layers import pooling
from strop.operators.layers.activations import isnan
from strop.operators.layers.windows import Window, sliding
from strop.operators.primitives.reduction import identity
from strop.operators.tape import assume_at_least
from strop.operators.tensors import reductions, shapes
from strop.operators.tensors.shapes import channels_first, channels_last
from strop.operators.tensors.space_depth import cell_positions, im2col


def _image(x: Value, count: int) -> Value:
    return channels_last(x if x.rank == count + 2 else x[None])


def _like(x: Value, image: Value) -> Value:
    return channels_first(image) if image.rank == x.rank else channels_first(image)[0]


def _window(x: Value, count: int, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Window:
    size, stride, padding, dilation = (per_axis(each, count) for each in (size, stride or size, padding, dilation))
    window = sliding(x.shape[-count:], size, stride, dilation, padding, ceil_mode)
    if any(2 * pad > taps for pad, taps in zip(padding, size)):
        raise ModelError(f"the padding {padding} is more than half of the window {size}")
    for dim in window.output:
        assume_at_least(dim, 1, f"a window of {size} does not fit {list(x.shape)}")
    return window


def _winners(cells: Value, best: Value, places: Value, axes: Sequence[int]) -> Value:
    """The place of each window's first maximum, or of its last NaN. Cells outside have a negative place."""
    first = p.reduce(p.where(p.equal(cells, best) & (places >= 0), places, 2**31 - 1), "min", axes, keepdims=False)
    last_nan = p.reduce(p.where(isnan(cells), places, -1), "max", axes, keepdims=False)
    return p.where(last_nan >= 0, last_nan, first)


def max_pool(
    count: int,
    x: Value,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: Any = False,
) -> Value:
    window = _window(x, count, kernel_size, stride, padding, dilation, ceil_mode)
    return _like(x, pooling.max_pool(_image(x, count), window))


def max_pool_with_indices(
    count: int,
    x: Value,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: Any = False,
) -> list[Value]:
    image, window = _image(x, count), _window(x, count, kernel_size, stride, padding, dilation, ceil_mode)
    best = pooling.max_pool(image, window)
    places = _winners(im2col(image, window), shapes.expand_dims(best, -2), cell_positions(window), [-2])
    return [_like(x, best), _like(x, places)]


def avg_pool(
    count: int,
    x: Value,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    image, window = _image(x, count), _window(x, count, kernel_size, stride, padding, 1, ceil_mode)
    if divisor_override == 0:
        raise ModelError("the divisor is 0")
    divisor = pooling.counts(window, count_include_pad) if divisor_override is None else p.constant(divisor_override)
    return _like(x, p.div(pooling.pool(image, "sum", window), p.cast(divisor, x.dtype)))


def _adaptive_cells(length: Dim, size: Dim) -> tuple[Value, Value]:
    """The positions that each of `size` windows reads, as [size, taps], and whether each is inside its window."""
    steps = p.iota(size, np.int64)[:, None]
    starts, ends = steps * length // size, ((steps + 1) * length + (size - 1)) // size
    places = starts + p.iota(dim_min(ceil_div(length, size) + 1, length), np.int64)
    return p.cast(places, np.int32), places < ends


def adaptive_avg_pool(count: int, x: Value, output_size: Any) -> Value:
    image, sizes = _image(x, count), per_axis(output_size, count)
    if 0 in sizes or x.size == 0:
        return p.full((*x.shape[:-count], *sizes), math.nan, x.dtype)
    if product(sizes) == 1:
        return _like(x, reductions.mean(image, range(1, count + 1)))
    for axis, size in enumerate(sizes, 1):
        shape = image.shape
        if (taps := exact_quotient(shape[axis], size)) is not None:
            cells = p.reshape(image, (*shape[:axis], size, taps, *shape[axis + 1 :]))
            image = reductions.mean(cells, axis + 1, keepdims=False)
        else:
            places, inside = _adaptive_cells(shape[axis], size)
            inside = p.reshape(inside, inside.shape + (1,) * (image.rank - 1 - axis))
            total = p.reduce(p.where(inside, p.take(image, places, axis), 0), "sum", [axis + 1], keepdims=False)
            image = total / p.reduce(p.cast(inside, x.dtype), "sum", [1], keepdims=False)
    return _like(x, image)


def adaptive_max_pool(count: int, x: Value, output_size: Any) -> list[Value]:
    cells, sizes = _image(x, count), per_axis(output_size, count)
    if 0 in sizes:
        return [p.full((*x.shape[:-count], *sizes), 0, x.dtype)] * 2
    places, valid = p.constant(0, np.int32), p.constant(True)
    for i, (length, size) in enumerate(zip(x.shape[-count:], sizes)):
        steps, inside = _adaptive_cells(length, size)
        cells, spread = p.take(cells, steps, 1 + 2 * i), steps.shape + (1,) * (2 * (count - i) - 1)
        places, valid = places * length + p.reshape(steps, spread), valid & p.reshape(inside, spread)
    taps = range(2, 2 * count + 1, 2)
    best = p.reduce(p.where(valid, cells, identity("max", x.dtype)), "max", taps)
    places = _winners(cells, best, p.where(valid, places, -1), taps)
    return [_like(x, shapes.squeeze(best, taps)), _like(x, places)]


for count in (1, 2, 3):
    define(partial(max_pool, count), f"max_pool{count}d")
    define(partial(max_pool_with_indices, count), f"max_pool{count}d_with_indices")
    define(partial(avg_pool, count), f"avg_pool{count}d")
    define(partial(adaptive_avg_pool, count), f"adaptive_avg_pool{count}d _adaptive_avg_pool{count}d")
    define(partial(adaptive_max_pool, count), f"adaptive_max_pool{count}d")
