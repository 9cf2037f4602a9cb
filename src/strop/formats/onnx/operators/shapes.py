"""Operators that read shapes, make tensors from them, or rearrange elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.onnx.operators.define import choice, dims, distinct_axes, exact_operator, ints, operator
from strop.formats.onnx.tensors import dtype_of
from strop.ir import Dim, Expr, Value
from strop.ir.dims import ceil_div, dim_max, dim_min
from strop.operators import primitives as p
from strop.operators.numbers import narrow_types
from strop.operators.tape import assume_at_least, assume_equal
from strop.operators.tensors import indexing, shapes, space_depth


@exact_operator
def Shape(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return p.constant(x.shape[start:end], np.int64)


@exact_operator
def Size(x: Value) -> Value:
    return p.constant(x.size, np.int64)


@exact_operator
def ConstantOfShape(shape: Value, *, value: np.ndarray | None = None) -> Value:
    return p.broadcast_to(p.constant(np.float32(0) if value is None else value.reshape(())), dims(shape))


@exact_operator
def EyeLike(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    ones = p.equal(p.cast(indexing.diagonal_offsets(*x.shape), np.int64), k)
    return narrow_types.convert(ones, x.dtype if dtype is None else dtype_of(dtype))


@operator
def Range(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    return shapes.arange(start, limit, delta)


@exact_operator
def Reshape(x: Value, shape: Any, *, allowzero: int = 0) -> Value:
    wanted = dims(shape)
    for axis, (old, new) in enumerate(zip(x.shape, wanted) if not allowzero else ()):  # a 0 keeps the axis
        if new == 0:
            wanted[axis] = old
        elif isinstance(new, Expr) and new != old:
            assume_at_least(new, dim_min(old, 1), f"cannot reshape {list(x.shape)} to {wanted}")
    if not allowzero and 0 in wanted[x.rank :]:
        raise ModelError(f"{wanted} keeps an axis that {list(x.shape)} lacks")
    return p.reshape(x, wanted)


@exact_operator
def Flatten(x: Value, *, axis: int = 1) -> Value:
    return shapes.flatten(x, axis)


@exact_operator
def Squeeze(x: Value, axes: Any = ()) -> Value:
    return shapes.squeeze(x, ints(axes) or None)


@exact_operator
def Unsqueeze(x: Value, axes: Any) -> Value:
    return shapes.expand_dims(x, ints(axes))


@exact_operator
def Transpose(x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return p.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@exact_operator
def Expand(x: Value, shape: Value) -> Value:
    return p.broadcast_to(x, p.broadcast_shapes(x.shape, tuple(dims(shape))))


@exact_operator
def Tile(x: Value, repeats: Value) -> Value:
    return shapes.tile(x, dims(repeats))


@exact_operator
def Concat(*parts: Value, axis: int) -> Value:
    # Exporters join empty tensors whose other dimensions do not match.
    filled = [part for part in parts if part.rank != parts[0].rank or part.shape[p.axis_of(axis, part.rank)] != 0]
    return p.concat(filled or parts, axis)


@exact_operator
def Split(x: Value, split: Any = (), *, axis: int = 0, num_outputs: int | None = None, outputs: int) -> list[Value]:
    if sizes := dims(split):
        return shapes.split(x, sizes, axis)
    if num_outputs is None:
        return shapes.split(x, outputs, axis)
    if num_outputs != outputs:
        raise ModelError(f"num_outputs is {num_outputs}, but the node has {outputs} outputs")
    return shapes.split(x, [ceil_div(x.shape[p.axis_of(axis, x.rank)], num_outputs)] * (num_outputs - 1) + [-1], axis)


@exact_operator
def Slice(x: Value, starts: Any, ends: Any, axes: Any = None, steps: Value | None = None) -> Value:
    starts, ends = (bound if isinstance(bound, Value) else p.constant(bound, np.int64) for bound in (starts, ends))
    chosen = distinct_axes(x, axes, int(starts.size))
    strides = [1] * len(chosen) if steps is None else ints(steps)
    if set(strides) == {1} and (p.known(starts) is None or p.known(ends) is None):
        for axis, start, end in zip(chosen, shapes.unstack(starts), shapes.unstack(ends), strict=True):
            x = indexing.slice_at_run_time(x, axis, slice(start, end, 1))
        return x
    ranges = {axis: slice(*rest) for axis, *rest in zip(chosen, dims(starts), dims(ends), strides, strict=True)}
    for axis, item in ranges.items():
        if item.step < 0:  # unlike in Python, a start before the first element takes that one
            ranges[axis] = slice(dim_max(item.start, -x.shape[axis]), item.stop, item.step)
    return x[tuple(ranges.get(axis, slice(None)) for axis in range(x.rank))]


@exact_operator
def Pad(x: Value, pads: Any, value: Any = None, axes: Value | None = None, *, mode: Any = "constant") -> Value:
    amounts = dims(pads)
    count = x.rank if axes is None else len(amounts) // 2
    pairs = dict(zip(distinct_axes(x, axes, count), zip(amounts[:count], amounts[count:], strict=True), strict=True))
    choice("mode", mode, dict.fromkeys(["constant", "reflect", "edge", "wrap"]))
    fill = 0 if value is None or getattr(value, "size", 1) == 0 else value
    margins = [pairs.get(axis, (0, 0)) for axis in range(x.rank)]
    if mode == "constant":  # a crop at one end may reach into the padding at the other
        x = p.pad(x, [[dim_max(amount, 0) for amount in pair] for pair in margins], fill)
        margins = [(dim_min(before, 0), dim_min(after, 0)) for before, after in margins]
    return shapes.pad(x, margins, mode, fill)


@exact_operator
def CenterCropPad(x: Value, shape: Value, *, axes: Sequence[int] | None = None) -> Value:
    sizes = dims(shape)
    pads: list[tuple[Dim, Dim]] = [(0, 0)] * x.rank
    for axis, size in zip(distinct_axes(x, axes, len(sizes)), sizes):
        extra = size - x.shape[axis]
        before = dim_max(extra, 0) // 2 - dim_max(-extra, 0) // 2
        pads[axis] = (before, extra - before)
    return shapes.pad(x, pads)


@exact_operator
def DepthToSpace(x: Value, *, blocksize: int, mode: Any = "DCR") -> Value:
    assume_equal(x.rank, 4, f"expected an image of rank 4, not {x.type}")
    return shapes.channels_first(space_depth.depth_to_space(shapes.channels_last(x), blocksize, mode))


@exact_operator
def SpaceToDepth(x: Value, *, blocksize: int, mode: Any = "DCR") -> Value:
    assume_equal(x.rank, 4, f"expected an image of rank 4, not {x.type}")
    return shapes.channels_first(space_depth.space_to_depth(shapes.channels_last(x), blocksize, mode))


@exact_operator
def Trilu(x: Value, k: Any = 0, *, upper: int = 1) -> Value:
    return indexing.triangle(x, k, bool(upper))
