"""Reductions, scans and sorting. Each works in the type of its operand, so cast first to widen."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from strop.errors import ModelError
from strop.ir import Dim, TensorType, Value
from strop.ir.dims import as_dim
from strop.operators.primitives.elementwise import cast, is_native
from strop.operators.primitives.movement import assume_int32_positions, axis_of, reshape
from strop.operators.registry import PRIMITIVES, Primitive, apply
from strop.operators.sizes import arithmetic as sizes
from strop.operators.tape import assume_at_least

Kind = Literal["sum", "prod", "max", "min"]
COMBINE: dict[str, Any] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def identity(kind: str, dtype: np.dtype) -> np.ndarray:
    """The result of reducing no elements."""
    if kind in ("sum", "prod") or dtype == bool:
        return np.array(kind in ("prod", "min"), dtype)
    low, high = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array(low if kind == "max" else high, dtype)


def reduce(x: Value, kind: Kind, axes: Iterable[Any] | None = None, keepdims: bool = True) -> Value:
    """`axes=None` is every axis. On bool, `max` is "any" and `min` is "all". A NaN wins `max` and `min`."""
    chosen = tuple(range(x.rank)) if axes is None else tuple(sorted({axis_of(axis, x.rank) for axis in axes}))
    if x.dtype == np.float16:
        return cast(reduce(cast(x, np.float32), kind, chosen, keepdims), np.float16)
    wide = tuple(axis for axis in chosen if x.shape[axis] != 1)
    result = apply("reduce", x, kind=kind, axes=wide) if wide else x
    return result if keepdims else reshape(result, [dim for axis, dim in enumerate(x.shape) if axis not in chosen])


def _arithmetic(x: TensorType, kind: str = "max") -> TensorType:
    if not is_native(x.dtype) or (x.dtype == bool and kind in ("sum", "prod")):
        raise ModelError(f"cannot take the {kind} of {x.dtype.name}")
    return TensorType(x.dtype, x.shape)


def _reduce_type(x: TensorType, kind: str, axes: tuple[int, ...]) -> TensorType:
    return TensorType(_arithmetic(x, kind).dtype, [1 if axis in axes else dim for axis, dim in enumerate(x.shape)])


def _reduce(x: np.ndarray, kind: str, axes: tuple[int, ...]) -> np.ndarray:
    wide = np.dtype(np.float64) if x.dtype.kind == "f" else x.dtype
    return COMBINE[kind].reduce(x, axes, wide, keepdims=True, initial=identity(kind, wide)).astype(x.dtype)


def _reduce_dims(x: np.ndarray, kind: str, axes: tuple[int, ...]) -> np.ndarray | None:
    if kind in ("sum", "prod"):
        return COMBINE[kind].reduce(x, axes, keepdims=True)
    pick = np.frompyfunc(sizes.larger if kind == "max" else sizes.smaller, 2, 1)
    for axis in axes:
        x = pick.reduce(x, axis, keepdims=True)
    return x


def scan(x: Value, kind: Kind, axis: int) -> Value:
    """The inclusive running reduction along `axis`."""
    return apply("scan", x, kind=kind, axis=axis_of(axis, x.rank))


def top_indices(x: Value, count: Dim) -> Value:
    """int32 positions of the `count` largest elements along the last axis: largest first, NaN above all, and the
    lower position first among equals."""
    return apply("sort", x, count=as_dim(count))


def _sort_type(x: TensorType, count: Dim) -> TensorType:
    problem = f"cannot take the top {count} of {list(x.shape)}"
    assume_at_least(len(_arithmetic(x).shape), 1, problem)
    assume_at_least(count, 0, problem)
    assume_at_least(x.shape[-1], count, problem)
    assume_int32_positions(x.shape[-1])
    return TensorType(np.int32, (*x.shape[:-1], count))


def _sort(x: np.ndarray, count: int) -> np.ndarray:
    ascending = np.argsort(x[..., ::-1], kind="stable")
    return (x.shape[-1] - 1 - ascending[..., ::-1][..., :count]).astype(np.int32)


PRIMITIVES["reduce"] = Primitive("reduction", _reduce_type, _reduce, _reduce_dims)
PRIMITIVES["scan"] = Primitive(
    "scan",
    lambda x, kind, axis: _arithmetic(x, kind),
    lambda x, kind, axis: COMBINE[kind].accumulate(x, axis, x.dtype),
    lambda x, kind, axis: COMBINE[kind].accumulate(x, axis) if kind in ("sum", "prod") else None,
)
PRIMITIVES["sort"] = Primitive("sort", _sort_type, _sort)
