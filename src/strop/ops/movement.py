"""Shapes, slices, blocks and indexing. Sizes may be symbolic dimensions, as in `x.shape`."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from strop.errors import ModelError
from strop.ir import Dim, Expr, Value
from strop.operators import primitives as p
from strop.operators.layers.windows import Padding, Steps, pad_pairs, sliding
from strop.operators.numbers import quantized
from strop.operators.tape import assume_equal
from strop.operators.tensors import indexing, shapes, space_depth
from strop.operators.tensors.shapes import Axes, PadMode
from strop.ops.layouts import image, is_channels_first, laid_out
from strop.ops.tensors import ANY, NUMBER, Indices, Layout, Tensor
from strop.ops.wrapper import operator

Bounds = Sequence[Dim | None]


def _stored(number: float, x: Value) -> Any:
    """A real number as `x` would hold it."""
    return quantized.quantize(p.constant(number, np.float32), x.quantization, x.dtype) if x.quantization else number


def _dims(dims: Dim | Sequence[Dim]) -> Sequence[Dim]:
    return dims if isinstance(dims, Sequence) else [dims]


@operator(ANY, "raw")
def shape(x: Tensor) -> Indices:
    """The dimensions, as an int32 vector."""
    return p.constant(x.shape, np.int32)


@operator(ANY, "raw")
def ndarray_size(x: Tensor) -> Indices:
    """The number of elements, as an int32 vector of one."""
    return p.constant([x.size], np.int32)


@operator(ANY, "moves")
def reshape(x: Tensor, shape: Dim | Sequence[Dim]) -> Tensor:
    """The same elements in another shape, in which one dimension may be -1."""
    return p.reshape(x, _dims(shape))


@operator(ANY, "moves")
def flatten(x: Tensor) -> Tensor:
    """The elements as a vector."""
    return shapes.ravel(x)


@operator(ANY, "moves")
def squeeze(x: Tensor, axis: Axes | None = None) -> Tensor:
    """`x` without these axes of length 1; by default, without all such axes."""
    return shapes.squeeze(x, axis)


@operator(ANY, "moves")
def expand_dims(x: Tensor, axis: Axes) -> Tensor:
    """`x` with axes of length 1 at these positions of the result."""
    return shapes.expand_dims(x, axis)


@operator(ANY, "moves")
def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """The axes in this order; by default, reversed."""
    return p.transpose(x, reversed(range(x.rank)) if axes is None else axes)


@operator(ANY, "moves")
def broadcast_to(x: Tensor, shape: Dim | Sequence[Dim]) -> Tensor:
    """`x` repeated along new leading axes, and along its axes of length 1."""
    return p.broadcast_to(x, _dims(shape))


@operator(ANY, "moves")
def tile(x: Tensor, repeats: Dim | Sequence[Dim]) -> Tensor:
    """`x` repeated whole along each axis, as `np.tile`."""
    counts = _dims(repeats)
    x = shapes.expand_dims(x, range(len(counts) - x.rank))
    return shapes.tile(x, [*[1] * (x.rank - len(counts)), *counts])


@operator(ANY, "moves")
def reverse(x: Tensor, axis: Axes = 0) -> Tensor:
    """`x` backwards along `axis`."""
    return shapes.reverse(x, axis)


@operator(ANY, "moves")
def concat(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """The tensors joined along an axis that they have."""
    return p.concat(tensors, axis)


@operator(ANY, "moves")
def stack(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """The tensors joined along a new axis."""
    return shapes.stack(tensors, axis)


@operator(ANY, "moves")
def unstack(x: Tensor, axis: int = 0) -> list[Tensor]:
    """The slices along `axis`, without it."""
    return shapes.unstack(x, axis)


@operator(ANY, "moves")
def split(x: Tensor, sections: int | Sequence[Dim], axis: int = 0) -> list[Tensor]:
    """This many equal parts, or the parts between these positions, as `np.split`."""
    if not isinstance(sections, Sequence):
        return shapes.split(x, sections, axis)
    before = (builtins.slice(None),) * p.axis_of(axis, x.rank)
    return [x[*before, start:end] for start, end in pairwise([None, *sections, None])]


@operator(ANY, "moves")
def slice(x: Tensor, begin: Bounds, end: Bounds) -> Tensor:
    """`x[begin[0]:end[0], begin[1]:end[1], ...]`."""
    return x[tuple(builtins.slice(*bounds) for bounds in zip(begin, end, strict=True))]


@operator(ANY, "moves")
def strided_slice(x: Tensor, begin: Bounds, end: Bounds, strides: Sequence[int]) -> Tensor:
    """`x[begin[0]:end[0]:strides[0], ...]`; a bound may be `None`."""
    return x[tuple(builtins.slice(*bounds) for bounds in zip(begin, end, strides, strict=True))]


@operator(ANY, "moves")
def crop(x: Tensor, shape: Sequence[Dim], axis: int = 2, offsets: Dim | Sequence[Dim] = 0) -> Tensor:
    """Caffe's Crop: each axis from `axis` on keeps its length in `shape`, from its offset. Earlier axes stay whole."""
    axis, starts = p.axis_of(axis, x.rank), list(_dims(offsets))
    starts *= x.rank - axis if len(starts) == 1 else 1
    return p.take_slice(x, [0] * axis + starts, (*x.shape[:axis], *shape[axis:]))


@operator(ANY, "moves")
def pad(x: Tensor, pads: int | Sequence[Any], mode: PadMode = "constant", value: float = 0) -> Tensor:
    """As `np.pad`, with an amount or a (before, after) pair for each axis. A negative amount crops."""
    return shapes.pad(x, pad_pairs(pads, x.rank), mode, _stored(value, x))


@operator(ANY, "moves")
def shuffle_channel(x: Tensor, groups: int, axis: int = 1) -> Tensor:
    """The channels viewed as [groups, C / groups], transposed and flattened again."""
    axis = p.axis_of(axis, x.rank)
    grouped = p.reshape(x, (*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]))
    return p.reshape(shapes.moveaxis(grouped, axis, axis + 1), x.shape)


@operator(ANY, "moves")
def space_to_depth(x: Tensor, block: int, layout: Layout = "NCHW") -> Tensor:
    """Each square block of pixels as one pixel, whose channel is `(dy * block + dx) * C + c`."""
    return laid_out(space_depth.space_to_depth(image(x, layout), block), layout)


@operator(ANY, "moves")
def depth_to_space(x: Tensor, block: int, layout: Layout = "NCHW") -> Tensor:
    """The inverse of `space_to_depth`."""
    return laid_out(space_depth.depth_to_space(image(x, layout), block), layout)


@operator(ANY, "moves")
def space_to_batch(x: Tensor, block: int, pads: int | Sequence[Any] = 0, layout: Layout = "NCHW") -> Tensor:
    """`space_to_batch_nd` with a square block on the height and width."""
    return laid_out(
        space_depth.space_to_batch(image(x, layout), (block, block), pad_pairs(pads, 2), _stored(0, x)), layout
    )


@operator(ANY, "moves")
def batch_to_space(x: Tensor, block: int, crops: int | Sequence[Any] = 0, layout: Layout = "NCHW") -> Tensor:
    """The inverse of `space_to_batch`."""
    return laid_out(space_depth.batch_to_space(image(x, layout), (block, block), pad_pairs(crops, 2)), layout)


@operator(ANY, "moves")
def space_to_batch_nd(x: Tensor, block: Sequence[int], pads: int | Sequence[Any] = 0) -> Tensor:
    """TFLite's: the axes after the batch are padded and cut into blocks, and each place in a block is more batch."""
    return space_depth.space_to_batch(x, block, pad_pairs(pads, len(block)), _stored(0, x))


@operator(ANY, "moves")
def batch_to_space_nd(x: Tensor, block: Sequence[int], crops: int | Sequence[Any] = 0) -> Tensor:
    """The inverse of `space_to_batch_nd`."""
    return space_depth.batch_to_space(x, block, pad_pairs(crops, len(block)))


@operator(ANY, "moves")
def reorg(x: Tensor, stride: int) -> Tensor:
    """YOLOv2's layer, from [N, C, H, W] to [N, C * stride**2, H / stride, W / stride], in Darknet's order."""
    batch, channels, height, width = x.shape
    spread = p.reshape(x, (batch, channels // stride**2, height * stride, width * stride))
    moved = shapes.channels_first(space_depth.space_to_depth(shapes.channels_last(spread), stride))
    return p.reshape(moved, (batch, channels * stride**2, height // stride, width // stride))


@operator(ANY, "moves")
def im2col(x: Tensor, size: Steps, stride: Steps = 1, padding: Padding = 0, layout: Layout = "NCHW") -> Tensor:
    """The patches, each in the order (c, ky, kx): [C * kh * kw, N * Ho * Wo], or in NHWC its transpose."""
    pixels = image(x, layout)
    cells = space_depth.im2col(pixels, sliding(pixels.shape[1:3], size, stride, 1, padding), _stored(0, x))
    rows = shapes.flatten(shapes.moveaxis(cells, -1, -2), 3)
    return p.transpose(rows, (1, 0)) if is_channels_first(layout) else rows


@operator(NUMBER)
def col2im(
    columns: Tensor, shape: Sequence[Dim], size: Steps, stride: Steps = 1, padding: Padding = 0, layout: Layout = "NCHW"
) -> Tensor:
    """The adjoint of `im2col`: the patches added back into an image of `shape`."""
    first = is_channels_first(layout)
    batch, height, width, channels = (shape[i] for i in ((0, 2, 3, 1) if first else range(4)))
    window = sliding((height, width), size, stride, 1, padding)
    rows, taps = p.transpose(columns, (1, 0) if first else (0, 1)), window.size[0] * window.size[1]
    assume_equal(rows.shape[1], channels * taps, f"{list(columns.shape)} are not patches of {channels} by {taps}")
    cells = shapes.moveaxis(p.reshape(rows, (batch, *window.output, channels, taps)), -1, -2)
    return laid_out(space_depth.col2im(cells, window), layout)


@operator(ANY, "moves")
def gather(x: Tensor, indices: Indices, axis: int = 0) -> Tensor:
    """`np.take`. Negative indices count from the end, and one out of range is an error."""
    return indexing.gather(x, indices, axis, negative=True)


@operator(ANY, "moves")
def gather_nd(x: Tensor, indices: Indices) -> Tensor:
    """The slices of `x` at the coordinates that lie along the last axis of `indices`."""
    return indexing.gather_nd(x, indices, negative=True)


@operator(ANY, "moves")
def scatter_nd(x: Tensor, indices: Indices, updates: Tensor) -> Tensor:
    """A copy of `x` with `updates` written where `gather_nd` would read; the last write wins."""
    return indexing.scatter_nd(x, indices, updates, negative=True)


@operator(ANY)
def one_hot(indices: Indices, depth: Dim, axis: int = -1, dtype: DTypeLike = np.float32) -> Tensor:
    """A new axis of `depth` that is 1 at each index and 0 elsewhere; all 0 for an index out of range."""
    return indexing.one_hot(indices, depth, axis, p.constant(1, dtype), p.constant(0, dtype))


@operator(ANY, "moves")
def sequence_mask(x: Tensor, lengths: Indices, mask_value: float = 0, axis: int = 0) -> Tensor:
    """`x` with `mask_value` from each sequence's length on. Time is `axis`, 0 or 1, and the batch is the other."""
    if axis not in (0, 1):
        raise ModelError(f"the time axis must be 0 or 1, not {axis}")
    ends = shapes.along(p.cast(lengths, np.int32), 1 - axis, x.rank)
    return p.where(shapes.positions(x, axis) < ends, x, _stored(mask_value, x))


@operator(NUMBER)
def arange(
    start: float | Dim, stop: float | Dim | None = None, step: float = 1, dtype: DTypeLike | None = None
) -> Tensor:
    """`np.arange`; by default int32, or float32 if an argument is a float."""
    numbers = (0, start, step) if stop is None else (start, stop, step)
    whole = all(isinstance(number, int | np.integer | Expr) for number in numbers)
    steps = shapes.arange(*[p.constant(number, np.int64 if whole else np.float64) for number in numbers])
    return p.cast(steps, dtype or (np.int32 if whole else np.float32))
