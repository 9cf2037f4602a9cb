"""Layers that remember earlier runs. Each keeps its state, which starts at zero, in variables with the given name."""

from __future__ import annotations

import numpy as np

from strop.errors import ModelError
from strop.ir import Value, Variable
from strop.ir.check import check_type
from strop.ir.types import TensorType
from strop.operators import primitives as p
from strop.operators.tensors import shapes


def latest_rows(rows: Value, length: int, name: str) -> Value:
    """The last `length` rows seen, oldest first, once these [T, D] rows have joined them."""
    variable = _zeros(name, (length, int(rows.shape[1])), rows.dtype)
    window = _shifted(p.read_state(variable), rows)
    p.write_state(variable, window)
    return window


def fsmn(frame: Value, left: Value, right: Value, strides: tuple[int, int], skip: int, length: int, name: str) -> Value:
    """A feedforward sequential memory over the last `length` [1, D] frames, the first `skip` of which are ignored."""
    past, future = int(left.shape[0]), int(right.shape[0])
    if min(past, *strides) < 1 or skip < 0:
        raise ModelError(f"expected a left filter, positive strides and skip >= 0, not {past} rows, {strides}, {skip}")
    frames, counter = _zeros(name, (length, int(frame.shape[1])), frame.dtype), _zeros(f"{name}/runs", (), np.int32)
    runs, history = p.read_state(counter), p.read_state(frames)
    history = p.where(runs >= skip, _shifted(history, frame), history)
    p.write_state(frames, history)
    p.write_state(counter, p.minimum(runs + 1, skip))
    total = p.reduce(shapes.slice_axis(history, 0, 0, past, strides[0]) * left[::-1], "sum", [0])
    if future:
        total += p.reduce(shapes.slice_axis(history, 0, past * strides[0], future, strides[1]) * right, "sum", [0])
    return history[(past - 1) * strides[0]] + total


def _zeros(name: str, shape: tuple[int, ...], dtype: np.typing.DTypeLike) -> Variable:
    check_type(TensorType(dtype, shape), f"state {name!r}")
    return Variable(name, np.zeros(shape, dtype))


def _shifted(window: Value, rows: Value) -> Value:
    return shapes.slice_axis(p.concat([window, rows], 0), 0, rows.shape[0], window.shape[0])
