"""Primitives that only move elements: the indexed copies. They take any element type."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from strop.errors import ModelError
from strop.ir import Dim, Quantization, Shape, TensorType, Value
from strop.ir.dims import as_dim, bounds, product
from strop.ir.inner import upper_bound
from strop.operators.primitives.elementwise import as_values
from strop.operators.registry import PRIMITIVES, Primitive, apply, constant
from strop.operators.sizes.broadcasting import stretches
from strop.operators.tape import assume_at_least, assume_equal

MOST_INT32 = 2**31 - 1


def axis_of(axis: Any, rank: int) -> int:
    """`axis` counted from the front."""
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for rank {rank}")
    return int(axis) % rank


def as_shape(dims: Iterable[Any]) -> Shape:
    return tuple(map(as_dim, dims))


def annotate(x: Value, quantization: Quantization | None) -> Value:
    """`x` marked with a quantisation. Primitives ignore the mark, and their results have none."""
    return x if x.quantization == quantization else apply("annotate", x, quantization=quantization)


def reshape(x: Value, shape: Iterable[Any]) -> Value:
    """The elements of `x` in another shape. One dimension may be -1."""
    dims = as_shape(shape)
    if dims.count(-1) == 1:
        rest = product(dim for dim in dims if dim != -1)
        if rest == 0:
            raise ModelError(f"cannot reshape {list(x.shape)} to {list(dims)}")
        dims = tuple(x.size // rest if dim == -1 else dim for dim in dims)
    return x if dims == x.shape else apply("reshape", x, shape=dims)


def _reshape_type(x: TensorType, shape: Shape) -> TensorType:
    problem = f"cannot reshape {list(x.shape)} to {list(shape)}"
    for dim in shape:
        assume_at_least(dim, 0, problem)
    assume_equal(x.size, product(shape), problem)
    return TensorType(x.dtype, shape)


def transpose(x: Value, order: Iterable[Any]) -> Value:
    axes = tuple(axis_of(axis, x.rank) for axis in order)
    return x if axes == tuple(range(x.rank)) else apply("transpose", x, order=axes)


def _transpose_type(x: TensorType, order: tuple[int, ...]) -> TensorType:
    if sorted(order) != list(range(len(x.shape))):
        raise ModelError(f"{list(order)} is not a permutation of {len(x.shape)} axes")
    return TensorType(x.dtype, [x.shape[axis] for axis in order])


def broadcast_to(x: Value, shape: Iterable[Any]) -> Value:
    dims = as_shape(shape)
    return x if dims == x.shape else apply("broadcast_to", x, shape=dims)


def _broadcast_type(x: TensorType, shape: Shape) -> TensorType:
    problem = f"cannot broadcast {list(x.shape)} to {list(shape)}"
    assume_at_least(len(shape), len(x.shape), problem)
    for dim in shape:
        assume_at_least(dim, 0, problem)
    for dim, wanted in zip(x.shape[::-1], shape[::-1]):
        if dim != 1 and not stretches(dim, wanted):
            assume_equal(dim, wanted, problem, broadcasts=True)
    return TensorType(x.dtype, shape)


def full(shape: Iterable[Any], fill: Any, dtype: DTypeLike) -> Value:
    return broadcast_to(constant(fill, dtype), shape)


def take_slice(x: Value, starts: Iterable[Any], sizes: Iterable[Any], steps: Iterable[Any] | None = None) -> Value:
    """Along each axis, `size` elements from `start`, `step` apart. Nothing is clamped; `x[a:b:c]` does that."""
    first, shape = as_shape(starts), as_shape(sizes)
    strides = (1,) * x.rank if steps is None else tuple(map(int, steps))
    if shape == x.shape and first == (0,) * x.rank and strides == (1,) * x.rank:
        return x
    return apply("slice", x, starts=first, sizes=shape, steps=strides)


def _slice_type(x: TensorType, starts: Shape, sizes: Shape, steps: tuple[int, ...]) -> TensorType:
    problem = f"{list(sizes)} elements from {list(starts)} by steps of {list(steps)} do not fit in {list(x.shape)}"
    if not len(x.shape) == len(starts) == len(sizes) == len(steps) or 0 in steps:
        raise ModelError(problem)
    for dim, start, size, step in zip(x.shape, starts, sizes, steps):
        assume_at_least(size, 0, problem)
        if size != 0:
            low, high = (start, start + (size - 1) * step)[:: 1 if step > 0 else -1]
            assume_at_least(low, 0, problem)
            assume_at_least(dim - 1, high, problem)
    return TensorType(x.dtype, sizes)


def _slice(x: np.ndarray, starts: Sequence[int], sizes: Sequence[int], steps: Sequence[int]) -> np.ndarray:
    stepped = x[tuple(slice(start, None, step) for start, step in zip(starts, steps))]
    return stepped[tuple(map(slice, sizes))]


def pad(x: Value, pads: Iterable[Iterable[Any]], fill: Any = 0) -> Value:
    """`pads` is a (before, after) pair for each axis, none negative; `fill` has one element."""
    pairs = tuple(map(as_shape, pads))
    if pairs == ((0, 0),) * x.rank:
        return x
    return apply("pad", x, reshape(as_values(x, fill)[1], ()), pads=pairs)


def _pad_type(x: TensorType, fill: TensorType, pads: tuple[Shape, ...], gap: int = 0) -> TensorType:
    """`gap` more elements, which may hold anything, end the last axis."""
    if len(pads) != len(x.shape) or any(len(pair) != 2 for pair in pads) or fill.dtype != x.dtype:
        raise ModelError(f"cannot pad {x} by {pads} with {fill.dtype.name}")
    for amount in (amount for pair in pads for amount in pair):
        assume_at_least(amount, 0, f"padding {pads} is negative")
    return TensorType(x.dtype, _padded_shape(x.shape, pads, gap))


def _padded_shape(shape: Sequence[Any], pads: Sequence[Sequence[Any]], gap: int) -> list[Any]:
    *outer, last = (before + dim + after for dim, (before, after) in zip(shape, pads))
    return [*outer, last + gap]


def _pad(x: np.ndarray, fill: np.ndarray, pads: Sequence[Sequence[int]], gap: int = 0) -> np.ndarray:
    result = np.full(_padded_shape(x.shape, pads, gap), fill, x.dtype)
    result[tuple(slice(before, before + dim) for dim, (before, _) in zip(x.shape, pads))] = x
    return result


def concat(parts: Sequence[Any], axis: int) -> Value:
    values = as_values(*parts)
    if not values:
        raise ModelError("concat needs at least one tensor")
    axis = axis_of(axis, values[0].rank)
    return values[0] if len(values) == 1 else apply("concat", *values, axis=axis)


def _concat_type(*parts: TensorType, axis: int) -> TensorType:
    shape: list[Dim] = list(parts[0].shape)
    for part in parts[1:]:
        problem = f"cannot join {parts[0]} and {part} along axis {axis}"
        if part.dtype != parts[0].dtype or len(part.shape) != len(shape):
            raise ModelError(problem)
        for i, dim in enumerate(part.shape):
            if i != axis:
                shape[i] = assume_equal(shape[i], dim, problem)
    shape[axis] = _sum([part.shape[axis] for part in parts])
    return TensorType(parts[0].dtype, shape)


def _sum(dims: Sequence[Dim]) -> Dim:
    """The sum of the sizes, taken by halves, since each partial sum of expressions costs as much as it has terms."""
    half = len(dims) // 2
    return _sum(dims[:half]) + _sum(dims[half:]) if half else dims[0]


def iota(count: Dim, dtype: DTypeLike = np.int32) -> Value:
    """0, 1, ..., count - 1."""
    return apply("iota", count=as_dim(count), dtype=np.dtype(dtype))


def _iota_type(count: Dim, dtype: np.dtype) -> TensorType:
    if dtype == np.int32:
        assume_int32_positions(count)
    return TensorType(dtype, [count])


def index_type(count: Dim) -> np.dtype:
    """The type for positions among `count` elements: int32 where that will do, since it is faster.

    An open count is taken to be small. If it is not, the plan for that call has it fixed, and gets int64 here.
    """
    if bounds(count)[0] > MOST_INT32:
        return np.dtype(np.int64)
    assume_int32_positions(count)
    return np.dtype(np.int32)


def assume_int32_positions(count: Dim) -> None:
    # What has no bound lies in a loop's memory, and a guard on it would make every call one that may be retried.
    if (most := upper_bound(count)) is not None:
        assume_at_least(MOST_INT32, most, f"{count} elements are too many for this operator's int32 positions")


def _define(name: str, infer: Callable[..., TensorType], compute: Callable[..., Any]) -> None:
    PRIMITIVES[name] = Primitive("movement", infer, compute, on_dims=compute)


_define("annotate", lambda x, quantization: TensorType(x.dtype, x.shape, quantization), lambda x, quantization: x)
_define("reshape", _reshape_type, lambda x, shape: x.reshape(shape))
_define("transpose", _transpose_type, lambda x, order: x.transpose(order))
_define("broadcast_to", _broadcast_type, lambda x, shape: np.broadcast_to(x, shape))
_define("slice", _slice_type, _slice)
_define("pad", _pad_type, _pad)
_define("concat", _concat_type, lambda *parts, axis: np.concatenate(parts, axis))
_define("iota", _iota_type, lambda count, dtype: np.arange(count).astype(dtype))
