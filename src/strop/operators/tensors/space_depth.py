"""Rearranging blocks of channels-last images, in any number of dimensions. `blocks` is a size, or one for each axis."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any, Literal

from strop.ir import Dim, Value
from strop.ir.dims import product
from strop.operators import primitives as p
from strop.operators.layers.windows import Steps, Window, pad_pairs, per_axis
from strop.operators.tape import assume_equal
from strop.operators.tensors import shapes

# DCR: the channel is the position in the block times C, plus c. CRD: c times the block's size, plus the position.
Order = Literal["DCR", "CRD"]


def space_to_depth(x: Value, blocks: Steps, order: Order = "DCR") -> Value:
    sizes = per_axis(blocks, x.rank - 2)
    split, outer, inner = _split_space(x, sizes)
    last = split.rank - 1
    moved = p.transpose(split, [0, *outer, *{"DCR": [*inner, last], "CRD": [last, *inner]}[order]])
    return p.reshape(moved, (*moved.shape[: x.rank - 1], x.shape[-1] * prod(sizes)))


def depth_to_space(x: Value, blocks: Steps, order: Order = "DCR") -> Value:
    sizes = per_axis(blocks, x.rank - 2)
    channels, last = _quotient(x.shape[-1], prod(sizes)), x.rank - 1
    if {"DCR": False, "CRD": True}[order]:
        split = shapes.moveaxis(p.reshape(x, (*x.shape[:-1], channels, *sizes)), last, -1)
    else:
        split = p.reshape(x, (*x.shape[:-1], *sizes, channels))
    return _join_space(split, 0, range(1, last), range(last, split.rank - 1))


def space_to_batch(x: Value, blocks: Sequence[int], pads: Iterable[Any], fill: Any = 0) -> Value:
    """`x` with each place in a block moved to the batch axis.

    Axes after those in `blocks` stay whole. The batch is the position in the block times N, plus n.
    """
    sizes = per_axis(blocks, len(blocks))
    rest = x.shape[1 + len(sizes) :]
    padded = p.pad(x, [(0, 0), *pad_pairs(pads, len(sizes)), *[(0, 0)] * len(rest)], fill)
    split, outer, inner = _split_space(padded, sizes)
    moved = p.transpose(split, [*inner, 0, *outer, *range(1 + 2 * len(sizes), split.rank)])
    return p.reshape(moved, (x.shape[0] * prod(sizes), *moved.shape[1 + len(sizes) :]))


def batch_to_space(x: Value, blocks: Sequence[int], crops: Iterable[Any]) -> Value:
    """The inverse of `space_to_batch`."""
    count = len(blocks)
    split = p.reshape(x, (*per_axis(blocks, count), _quotient(x.shape[0], prod(blocks)), *x.shape[1:]))
    joined = _join_space(split, count, range(count + 1, 2 * count + 1), range(count))
    for axis, (before, after) in enumerate(pad_pairs(crops, count), 1):
        joined = shapes.slice_axis(joined, axis, before, joined.shape[axis] - before - after)
    return joined


def _quotient(dim: Dim, size: int) -> Dim:
    assume_equal(dim % size, 0, f"an axis of {dim} does not divide into blocks of {size}")
    return dim // size


def _split_space(x: Value, sizes: Sequence[int]) -> tuple[Value, range, range]:
    """`x` with each image axis as (block, position in it), and where those two kinds of axis are."""
    pairs = [part for dim, size in zip(x.shape[1:], sizes) for part in (_quotient(dim, size), size)]
    split = p.reshape(x, (x.shape[0], *pairs, *x.shape[1 + len(sizes) :]))
    return split, range(1, len(pairs), 2), range(2, len(pairs) + 1, 2)


def _join_space(split: Value, batch: int, outer: range, inner: range) -> Value:
    rest = range(1 + 2 * len(outer), split.rank)
    moved = p.transpose(split, [batch, *[axis for pair in zip(outer, inner) for axis in pair], *rest])
    extent = [split.shape[a] * split.shape[b] for a, b in zip(outer, inner)]
    return p.reshape(moved, (split.shape[batch], *extent, *moved.shape[rest.start :]))


def im2col(x: Value, window: Window, fill: Any = 0) -> Value:
    """The cells of every window: [N, *output, taps, C]."""
    x, count = p.pad(x, [(0, 0), *window.margins, (0, 0)], fill), len(window.size)
    for axis in reversed(range(count)):
        starts = p.iota(window.output[axis])[:, None] * window.strides[axis]
        x = p.take(x, starts + p.iota(window.size[axis]) * window.dilations[axis], axis + 1)
    moved = p.transpose(x, [0, *range(1, 2 * count, 2), *range(2, 2 * count + 1, 2), x.rank - 1])
    return p.reshape(moved, (x.shape[0], *window.output, prod(window.size), x.shape[-1]))


def cell_positions(window: Window) -> Value:
    """[1, *output, taps, 1]: where in the flattened image each window's cells lie; -1 in the padding."""
    return im2col(p.reshape(p.iota(product(window.extent)), (1, *window.extent, 1)), window, -1)


def fold_planes(x: Value, window: Window) -> Value:
    """`col2im` of [planes, *window.size, *window.output] cells, to [planes, *window.extent].

    One axis at a time, each position gathers the whole rows that add to it, so it needs no channels to fill vectors.
    """
    for axis, taps in enumerate(window.size):
        # The axes are: planes, taps still to fold, windows still to fold, positions that are done.
        stride, dilation, windows = window.strides[axis], window.dilations[axis], window.output[axis]
        later = len(window.size) - axis - 1
        planes, others, rest = x.shape[0], x.shape[2 : 2 + later], x.shape[3 + later :]
        positions = p.iota(window.extent[axis]) + window.pads[axis][0]
        tap = p.iota(taps)[:, None]
        if dilation == 1:  # only every `stride`th tap can meet a position
            tap = p.iota(-(-taps // stride))[:, None] * stride + positions % stride
        start = positions - tap * dilation
        meets = (tap < taps) & (start >= 0) & p.equal(start % stride, 0) & (start // stride < windows)
        firsts = p.iota(planes)[:, None, None, None] * taps * product(others) + p.iota(product(others))[:, None]
        rows = (firsts + tap[:, None] * product(others)) * windows + (start // stride)[:, None]
        terms = p.where(meets[:, None, :, None], p.take(shapes.flatten(x, 3 + later), rows), 0)
        total = p.reshape(p.reduce(terms, "sum", [1]), (planes, *others, window.extent[axis], *rest))
        x = shapes.moveaxis(total, 1 + later, -1)
    return x


def col2im(columns: Value, window: Window) -> Value:
    """The adjoint of `im2col`: [N, ..., C] cells added back into an image [N, *window.extent, C]."""
    batch, channels, places = columns.shape[0], columns.shape[-1], shapes.ravel(cell_positions(window))
    cells = shapes.moveaxis(p.reshape(columns, (batch, places.size, channels)), 1, 0)
    image = p.put(p.full((product(window.extent), batch, channels), 0, columns.dtype), places, cells, "sum")
    return p.reshape(shapes.moveaxis(image, 0, 1), (batch, *window.extent, channels))
