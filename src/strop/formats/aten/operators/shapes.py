"""Views and other operators that only move elements."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.aten.operators.define import axis_of, define, operand, operator
from strop.ir import Dim, Node, Value
from strop.ir.dims import ceil_div, dim_max, dim_min, product
from strop.operators import primitives as p
from strop.operators.overloads import from_front, slice_range
from strop.operators.tape import assume_at_least
from strop.operators.tensors import indexing, shapes
from strop.operators.tensors.shapes import PadMode

moves = partial(operator, exact=True)
PAD_MODES: dict[str, PadMode] = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}

moves("alias clone contiguous detach lift_fresh lift_fresh_copy resolve_conj resolve_neg")(lambda x: x)
moves("view _unsafe_view reshape")(lambda x, size: p.reshape(x, size))
moves("view_as reshape_as")(lambda x, other: p.reshape(x, other.shape))
moves("expand_as")(lambda x, other: p.broadcast_to(x, other.shape))
moves("permute")(lambda x, dims: p.transpose(x, dims))
moves("t numpy_T")(lambda x: p.transpose(x, range(x.rank)[::-1]))
moves("unsqueeze")(lambda x, dim: shapes.expand_dims(x, dim))
moves("flip")(lambda x, dims: shapes.reverse(x, dims) if x.rank else x)
moves("unbind.int")(lambda x, dim=0: shapes.unstack(x, dim))
moves("split_with_sizes")(lambda x, split_sizes, dim=0: shapes.split(x, split_sizes, dim))
moves("triu")(lambda x, diagonal=0: indexing.triangle(x, p.constant(diagonal, np.int64)))
moves("tril")(lambda x, diagonal=0: indexing.triangle(x, p.constant(diagonal, np.int64), upper=False))


@moves("view.dtype")
def view_as_type(x: Value, _: Any, *, dtype: np.dtype) -> Value:
    return p.bitcast(x, dtype)


@moves("flatten.using_ints")
def flatten(x: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    first, end = axis_of(x, start_dim), axis_of(x, end_dim) + 1
    return p.reshape(x, (*x.shape[:first], product(x.shape[first:end]), *x.shape[end:]))


@moves("unflatten.int")
def unflatten(x: Value, dim: int, sizes: Sequence[Dim]) -> Value:
    axis = axis_of(x, dim)
    sizes = [x.shape[axis] // -product(sizes) if size == -1 else size for size in sizes]
    return p.reshape(x, (*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))


@moves("expand broadcast_to")
def expand(x: Value, size: Sequence[Dim], *, implicit: bool = False) -> Value:
    return p.broadcast_to(x, [x.shape[axis] if dim == -1 else dim for axis, dim in enumerate(size, -len(size))])


@moves("transpose.int")
def transpose(x: Value, dim0: int, dim1: int) -> Value:
    swaps = {axis_of(x, dim0): axis_of(x, dim1), axis_of(x, dim1): axis_of(x, dim0)}
    return p.transpose(x, [swaps.get(axis, axis) for axis in range(x.rank)])


@moves("squeeze squeeze.dim squeeze.dims")
def squeeze(x: Value, dim: Any = None, *, node: Node) -> Value:
    """It drops the axes that PyTorch traced as 1, not those that are 1 in this call."""
    axes = shapes.axes_of(dim, x.rank) if x.rank else ()
    return shapes.squeeze(x, [axis for axis in axes if node.inputs[0].shape[axis] == 1])


@moves("slice.Tensor")
def slice_(x: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Value:
    return shapes.slice_axis(x, dim, *slice_range(x.shape[dim], start, end, step))


@moves("narrow")
def narrow(x: Value, dim: int, start: Dim, length: Dim) -> Value:
    return shapes.slice_axis(x, dim, from_front(start, x.shape[dim]), length)


@moves("select.int")
def select(x: Value, dim: int, index: Dim) -> Value:
    return shapes.squeeze(narrow(x, dim, index, 1), dim)


@moves("split.Tensor")
def split(x: Value, split_size: Dim, dim: int = 0, *, node: Node) -> list[Value]:
    whole = len(node.outputs) - 1
    rest = x.shape[dim] - whole * split_size
    assume_at_least(split_size, rest, f"{x.shape[dim]} elements make more than {whole + 1} parts of {split_size}")
    return shapes.split(x, [*[split_size] * whole, rest], dim)


@moves("chunk")
def chunk(x: Value, chunks: int, dim: int = 0, *, node: Node) -> list[Value]:
    return split(x, ceil_div(x.shape[dim], chunks), dim, node=node)


@operator("cat concat concatenate")
def cat(tensors: Sequence[Value], dim: int = 0, *, dtype: np.dtype) -> Value:
    """An empty vector may be joined to a tensor of any shape."""
    parts = [x for x in tensors if x.shape != (0,)]
    return p.concat([operand(x, dtype) for x in parts], dim) if parts else tensors[0]


@operator("stack")
def stack(tensors: Sequence[Value], dim: int = 0, *, dtype: np.dtype) -> Value:
    return shapes.stack([operand(x, dtype) for x in tensors], dim)


@moves("repeat")
def repeat(x: Value, repeats: Sequence[Dim]) -> Value:
    return shapes.tile(p.reshape(x, (1,) * (len(repeats) - x.rank) + x.shape), repeats)


@moves("roll")
def roll(x: Value, shifts: Sequence[Dim], dims: Sequence[int] = ()) -> Value:
    if not dims:
        return p.reshape(roll(shapes.ravel(x), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        length = x.shape[dim]
        moved = shift % length if length != 0 else 0
        if isinstance(moved, int):
            x = p.concat(shapes.split(x, [length - moved, moved], dim)[::-1], dim)
        else:
            x = p.take(x, p.rem(p.iota(length) + (length - moved), length), dim)
    return x


@moves("pad")
def pad(x: Value, pad: Sequence[Dim], mode: str = "constant", value: Any = None) -> Value:
    """`pad` starts at the last axis. A negative amount crops what the other side's padding has extended."""
    pairs = [(0, 0)] * (x.rank - len(pad) // 2) + list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    if mode == "reflect":
        for dim, pair in zip(x.shape, pairs):
            if pair != (0, 0):
                assume_at_least(dim - 1, dim_max(*pair), f"cannot reflect an axis of {dim} by {pair}")
    fill = 0 if value is None or value == 0 else operand(value, x.dtype)
    if mode == "circular":
        return shapes.pad(x, pairs, "wrap")
    grown = shapes.pad(x, [(dim_max(a, 0), dim_max(b, 0)) for a, b in pairs], PAD_MODES[mode], fill)
    return shapes.pad(grown, [(dim_min(a, 0), dim_min(b, 0)) for a, b in pairs], "constant", fill)


moves("constant_pad_nd")(lambda x, amounts, value=0: pad(x, amounts, "constant", value))
define(lambda x, amounts: pad(x, amounts, "reflect"), "reflection_pad1d reflection_pad2d reflection_pad3d")
define(lambda x, amounts: pad(x, amounts, "replicate"), "replication_pad1d replication_pad2d replication_pad3d")


@moves("diagonal")
def diagonal(x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    planes = [axis_of(x, dim1), axis_of(x, dim2)]
    x = p.transpose(x, [axis for axis in range(x.rank) if axis not in planes] + planes)
    rows, columns = x.shape[-2:]
    count = dim_max(dim_min(rows - max(-offset, 0), columns - max(offset, 0)), 0)
    if count == 0:
        return p.full((*x.shape[:-2], 0), 0, x.dtype)
    first = offset if offset >= 0 else -offset * columns
    return p.take(flatten(x, -2), p.iota(count) * (columns + 1) + first, -1)


@moves("unfold")
def unfold(x: Value, dimension: int, size: Dim, step: Dim) -> Value:
    if x.rank == 0:
        return x[None][:size]
    axis = axis_of(x, dimension)
    starts = p.iota((x.shape[axis] - size) // step + 1) * step
    return shapes.moveaxis(p.take(x, starts[:, None] + p.iota(size), axis), axis + 1, -1)


@moves("as_strided")
def as_strided(x: Value, size: Sequence[Dim], stride: Sequence[Dim], storage_offset: Dim | None = None) -> Value:
    """Of a tensor whose axes are in the order of its memory, all of which it fills; the builder sees to that."""
    first = 0 if storage_offset is None else storage_offset
    last = first + sum((dim - 1) * step for dim, step in zip(size, stride, strict=True))
    if product(size) != 0:
        assume_at_least(x.size - 1, last, f"{list(size)} elements {list(stride)} apart do not lie in {x.type}")
    steps = [shapes.along(p.iota(dim) * step, axis, len(size)) for axis, (dim, step) in enumerate(zip(size, stride))]
    return p.take(shapes.ravel(x), reduce(p.add, steps, p.constant(first, np.int32)))


@moves("strop.positions")
def positions(x: Value) -> Value:
    return p.reshape(p.iota(x.size), x.shape)


@moves("strop.write")
def write(x: Value, places: Value, values: Value) -> Value:
    """A copy of `x` with `values` at these `positions`."""
    values = p.broadcast_to(operand(values, x.dtype), places.shape)
    return p.reshape(p.put(shapes.ravel(x), shapes.ravel(places), shapes.ravel(values)), x.shape)


@moves("slice_scatter")
def slice_scatter(x: Value, src: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Value:
    length = x.shape[dim]
    first, count, step = slice_range(length, start, end, step)
    src = operand(src, x.dtype)
    if count == 0 or (count == length and step == 1):
        return x if count == 0 else src
    if step == 1 and isinstance(first, int) and isinstance(length - count, int):
        before, _, after = shapes.split(x, [first, count, length - first - count], dim)
        return p.concat([part for part in (before, src, after) if part.shape[dim] != 0], dim)
    offset = p.iota(length) - first
    inside = (offset >= 0) & (offset < count * step) & p.equal(offset % step, 0)
    return p.where(shapes.along(inside, dim, x.rank), p.take(src, offset // step, dim), x)


@moves("select_scatter")
def select_scatter(x: Value, src: Value, dim: int, index: Dim) -> Value:
    first = from_front(index, x.shape[dim])
    return slice_scatter(x, shapes.expand_dims(src, axis_of(x, dim)), dim, first, first + 1)


@moves("diagonal_scatter")
def diagonal_scatter(x: Value, src: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    return write(x, diagonal(positions(x), offset, dim1, dim2), src)


@moves("copy")
def copy(x: Value, src: Any, non_blocking: bool = False) -> Value:
    if isinstance(src, Value) and src.dtype != x.dtype and "c" in (src.dtype.kind, x.dtype.kind):
        raise ModelError("complex numbers are not supported")
    return p.broadcast_to(operand(src, x.dtype), x.shape)
