"""Reads and writes at computed positions. Neither can leave its tensor; use `check` to refuse bad indices."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from strop.errors import ModelError
from strop.ir import TensorType, Value
from strop.ir.dims import dim_min, is_static
from strop.operators.primitives.effects import check
from strop.operators.primitives.elementwise import as_values, is_native
from strop.operators.primitives.movement import axis_of, full
from strop.operators.primitives.reduction import COMBINE
from strop.operators.registry import PRIMITIVES, Primitive, apply, constant
from strop.operators.tape import assume_at_least, assume_equal, current


def take(x: Any, indices: Any, axis: int = 0) -> Value:
    """`np.take`, with indices clamped to the axis. It fuses with elementwise neighbours, so it serves as a table."""
    (table,), (places,) = as_values(x), as_values(indices)
    axis = axis_of(axis, table.rank)
    if table.shape[axis] == 0 and current().depth:  # in a body that may never run
        check(constant(places.size, np.int64) < 1, f"cannot gather from the empty axis {axis} of {table.type}")
        return full((*table.shape[:axis], *places.shape, *table.shape[axis + 1 :]), 0, table.dtype)
    return apply("gather", table, places, axis=axis)


def _gather_type(x: TensorType, indices: TensorType, axis: int) -> TensorType:
    if indices.dtype.kind not in "iu":
        raise ModelError(f"indices must be integers, not {indices.dtype.name}")
    assume_at_least(x.shape[axis], dim_min(indices.size, 1), f"cannot gather from the empty axis {axis} of {x}")
    return TensorType(x.dtype, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _gather(x: np.ndarray, indices: np.ndarray, axis: int) -> np.ndarray:
    return np.take(x, indices.astype(np.int64), axis, mode="clip")


def put(x: Value, indices: Any, updates: Value, kind: Literal["set", "sum", "prod", "max", "min"] = "set") -> Value:
    """A copy of `x` in which row `indices[i]` is combined with `updates[i]`, in order. Indices outside are skipped."""
    return apply("scatter", x, *as_values(indices), updates, kind=kind)


def _scatter_type(x: TensorType, indices: TensorType, updates: TensorType, kind: str) -> TensorType:
    problem = f"cannot scatter {updates} into {x} at indices {indices}"
    ranks_fit = len(indices.shape) == 1 and len(x.shape) == len(updates.shape) > 0
    types_fit = indices.dtype.kind in "iu" and x.dtype == updates.dtype and (kind == "set" or is_native(x.dtype))
    if not (ranks_fit and types_fit):
        raise ModelError(problem)
    for dim, wanted in zip(updates.shape, (*indices.shape, *x.shape[1:])):
        assume_equal(dim, wanted, problem)
    return TensorType(x.dtype, x.shape)


def _scatter(x: np.ndarray, indices: np.ndarray, updates: np.ndarray, kind: str) -> np.ndarray:
    result, inside = x.copy(), (indices >= 0) & (indices < len(x))
    if kind == "set":
        result[indices[inside]] = updates[inside]
    else:
        COMBINE[kind].at(result, indices[inside], updates[inside])
    return result


def _gather_dims(x: np.ndarray, indices: np.ndarray, axis: int) -> np.ndarray | None:
    return _gather(x, indices, axis) if is_static(indices.flat) else None


def _scatter_dims(x: np.ndarray, indices: np.ndarray, updates: np.ndarray, kind: str) -> np.ndarray | None:
    plain = is_static(indices.flat) and kind in ("set", "sum", "prod")
    return _scatter(x, indices.astype(np.int64), updates, kind) if plain else None


PRIMITIVES["gather"] = Primitive("gather", _gather_type, _gather, _gather_dims)
PRIMITIVES["scatter"] = Primitive("scatter", _scatter_type, _scatter, _scatter_dims)
