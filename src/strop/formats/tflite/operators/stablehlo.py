"""The StableHLO operators that LiteRT runs, apart from control flow and random bits."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from strop.errors import ModelError
from strop.formats.tflite.operators.registry import builtin
from strop.ir import Dim, Graph, Node, Shape, Value
from strop.ir.dims import dim_max
from strop.operators import primitives as p
from strop.operators.numbers.narrow_types import convert, widen
from strop.operators.primitives.reduction import Kind
from strop.operators.tape import assume_at_least
from strop.operators.tensors import shapes
from strop.operators.tensors.indexing import Combine

NUMBERS = "float32 float16 float64 int8 uint8 int16 uint16 int32 uint32 int64 uint64"
COMBINE: dict[Kind, Callable[..., Value]] = {"sum": p.add, "prod": p.mul, "max": p.maximum, "min": p.minimum}
KINDS: dict[str, Kind] = {"ADD": "sum", "MUL": "prod", "MULTIPLY": "prod", "MAXIMUM": "max", "MINIMUM": "min"}
KINDS |= {"ANY": "max", "LOGICAL_OR": "max", "ALL": "min", "LOGICAL_AND": "min"}
ON_BOOL: dict[Kind, Kind] = {"sum": "max", "prod": "min"}


def _kind(name: str, dtype: np.dtype) -> Kind:
    kind = KINDS.get(name.removeprefix("tflite.").removeprefix("STABLEHLO_"))
    if kind is None:
        raise ModelError(f"cannot combine elements with {name}")
    return ON_BOOL.get(kind, kind) if dtype == bool else kind


def _body_kind(body: Graph, dtype: np.dtype) -> Kind:
    if len(body.nodes) != 1:
        raise ModelError(f"its body must be one operator, not {len(body.nodes)}")
    return _kind(body.nodes[0].op, dtype)


@builtin("STABLEHLO_ADD", "STABLEHLO_MULTIPLY", "STABLEHLO_MAXIMUM", "STABLEHLO_MINIMUM", types=f"{NUMBERS} bool")
def arithmetic(node: Node, a: Value, b: Value) -> Value:
    return convert(COMBINE[_kind(node.op, a.dtype)](widen(a), widen(b)), a.dtype)


@builtin("STABLEHLO_AND", types="int8 int16 int32 bool")
def bit_and(node: Node, a: Value, b: Value) -> Value:
    return a & b


@builtin("STABLEHLO_SHIFT_LEFT", types="int8 int16 int32")
def shift_left(node: Node, a: Value, b: Value) -> Value:
    return a << b


@builtin("DILATE")
def dilate(node: Node, x: Value, factors: Value, fill: Value) -> Value:
    return _dilated(x, p.static(factors).tolist(), fill)


@builtin("STABLEHLO_PAD")
def pad(node: Node, x: Value, fill: Value) -> Value:
    low, high, gaps = (node.attrs[key] or () for key in ("edge_padding_low", "edge_padding_high", "interior_padding"))
    return _padded(_dilated(x, [gap + 1 for gap in gaps], fill), low, high, fill)


def _dilated(x: Value, factors: Sequence[int], fill: Value) -> Value:
    for axis, (dim, factor) in enumerate(zip(x.shape, factors, strict=True)):
        if factor != 1:
            spread = shapes.pad_axis(shapes.expand_dims(x, axis + 1), axis + 1, 0, factor - 1, fill)
            spread = p.reshape(spread, (*x.shape[:axis], dim * factor, *x.shape[axis + 1 :]))
            x = shapes.slice_axis(spread, axis, 0, dim_max((dim - 1) * factor + 1, 0))
    return x


def _padded(x: Value, low: Sequence[int], high: Sequence[int], fill: Value) -> Value:
    """Pad both ends of each axis. A negative amount crops, after any padding of the other end."""
    pairs = list(zip(low, high, strict=True))
    padded = p.pad(x, [(max(before, 0), max(after, 0)) for before, after in pairs], fill)
    return shapes.pad(padded, [(min(before, 0), min(after, 0)) for before, after in pairs], fill=fill)


@builtin("REDUCE_WINDOW", types=f"{NUMBERS} bool")
def reduce_window(node: Node, x: Value, start: Value, *geometry: Value) -> Value:
    sizes, strides, dilations = (p.static(numbers).tolist() for numbers in geometry)
    return _slide(x, start, _kind(node.attrs["reduce_function"], x.dtype), sizes, strides, dilations)


@builtin("STABLEHLO_REDUCE_WINDOW", types=f"{NUMBERS} bool")
def stablehlo_reduce_window(node: Node, x: Value, start: Value) -> Value:
    keys = ("window_dimensions", "window_strides", "window_dilations", "base_dilations")
    sizes, strides, dilations, spread = (node.attrs[key] or (1,) * x.rank for key in keys)
    pads = node.attrs["padding"] or (0, 0) * x.rank
    x = _padded(_dilated(x, spread, start), pads[::2], pads[1::2], start)
    return _slide(x, start, _body_kind(node.attrs["body_subgraph"], x.dtype), sizes, strides, dilations)


def _slide(x: Value, start: Value, kind: Kind, *geometry: Sequence[int]) -> Value:
    """Reduce over a sliding window, one axis at a time, as each of the four reductions allows."""
    for axis, (dim, size, stride, dilation) in enumerate(zip(x.shape, *geometry, strict=True)):
        assume_at_least(min(size, stride, dilation), 1, "sizes, strides and dilations must be positive")
        if (size, stride) != (1, 1):
            count = dim_max((dim - (size - 1) * dilation - 1) // stride + 1, 0)
            cells = p.take(x, p.iota(count)[:, None] * stride + p.iota(size) * dilation, axis)
            x = p.reduce(cells, kind, [axis + 1], keepdims=False)
    return COMBINE[kind](x, p.reshape(start, ()))


@builtin("STABLEHLO_GATHER")
def gather(node: Node, x: Value, indices: Value) -> Value:
    attrs, sizes = node.attrs, node.attrs["slice_sizes"] or ()
    starts, batch = _starts(indices, attrs["index_vector_dim"], attrs["start_index_map"] or ())
    for axis, (dim, size) in enumerate(zip(x.shape, sizes, strict=True)):
        assume_at_least(dim, size, f"slices of {list(sizes)} do not fit in {x.type}")
        if axis in starts:
            starts[axis] = p.clamp(starts[axis], 0, dim - size)
    places = _places(x.shape, starts, batch, sizes, attrs["collapsed_slice_dims"] or (), attrs["offset_dims"] or ())
    return p.take(shapes.ravel(x), places)


@builtin("STABLEHLO_SCATTER", types=f"{NUMBERS} bool")
def scatter(node: Node, x: Value, indices: Value, updates: Value) -> Value:
    """StableHLO's scatter. Updates that fall outside are skipped."""
    attrs, body = node.attrs, node.attrs["update_computation_subgraph"]
    window_axes, dropped = attrs["update_window_dims"] or (), attrs["inserted_window_dims"] or ()
    starts, batch = _starts(indices, attrs["index_vector_dim"], attrs["scatter_dims_to_operand_dims"] or ())
    sizes = [updates.shape[axis] for axis in window_axes]
    for axis in sorted(dropped):
        sizes.insert(axis, 1)
    places = p.broadcast_to(_places(x.shape, starts, batch, sizes, dropped, window_axes), updates.shape)
    kind: Combine = _body_kind(body, x.dtype) if body.nodes else "set"
    return p.reshape(p.put(shapes.ravel(x), shapes.ravel(places), shapes.ravel(updates), kind), x.shape)


def _starts(indices: Value, vector_axis: int, targets: Sequence[int]) -> tuple[dict[int, Value], Shape]:
    """Where slices start along each axis in `targets`, and the shape of those starts."""
    vectors = indices[..., None] if vector_axis == indices.rank else shapes.moveaxis(indices, vector_axis, -1)
    vectors = p.cast(p.clamp(p.cast(vectors, np.int64), -(2**30), 2**30), np.int32)
    return dict(zip(targets, shapes.unstack(vectors, -1), strict=True)), vectors.shape[:-1]


def _places(
    shape: Shape,
    starts: dict[int, Value],
    batch: Shape,
    sizes: Sequence[Dim],
    dropped: Sequence[int],
    window_axes: Sequence[int],
) -> Value:
    """The flat position of every element of every slice, or -1 outside. A slice's own axes go to `window_axes`."""
    flat, inside = p.constant(0, np.int32), p.constant(True)
    for axis, (size, dim) in enumerate(zip(sizes, shape, strict=True)):
        at = shapes.along(p.iota(size), axis, len(sizes))
        if axis in starts:
            at = at + starts[axis][(..., *[None] * len(sizes))]
        flat, inside = flat * dim + at, inside & (at >= 0) & (at < dim)
    places = p.broadcast_to(p.where(inside, flat, -1), (*batch, *sizes))
    places = shapes.squeeze(places, [len(batch) + axis for axis in dropped])
    batch_axes = [axis for axis in range(places.rank) if axis not in window_axes]
    return p.transpose(places, np.argsort([*batch_axes, *window_axes]))
