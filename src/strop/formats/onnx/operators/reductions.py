"""Reductions, positions of extremes, and running totals."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from strop.formats.onnx.operators.define import define, ints, operator
from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.tensors import reductions, shapes


def _sum(x: Value, axes: Any, keepdims: bool) -> Value:
    return reductions.reduce(x, "sum", axes, keepdims)


def _in_floats(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda x, *rest: p.cast(function(x if x.dtype.kind == "f" else p.cast(x, np.float64), *rest), x.dtype)


# Each takes (x, axes, keepdims).
REDUCTIONS: dict[str, Callable[..., Value]] = {
    "L1": lambda x, *over: _sum(abs(x), *over),
    "L2": _in_floats(lambda x, *over: p.sqrt(_sum(x * x, *over))),
    "LogSum": _in_floats(lambda x, *over: p.log(_sum(x, *over))),
    "LogSumExp": _in_floats(reductions.logsumexp),
    "Max": lambda x, *over: reductions.reduce(x, "max", *over),
    "Mean": partial(reductions.mean, zero_if_empty=True),  # as in ONNX Runtime
    "Min": lambda x, *over: reductions.reduce(x, "min", *over),
    "Prod": lambda x, *over: reductions.reduce(x, "prod", *over),
    "Sum": _sum,
    "SumSquare": lambda x, *over: _sum(x * x, *over),
}


def _reduce(
    function: Callable[..., Value], x: Value, axes: Any = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    return function(x, ints(axes) or (() if noop_with_empty_axes else None), bool(keepdims))


def _position(
    function: Callable[..., Value], x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    return p.cast(function(x, axis, bool(keepdims), bool(select_last_index)), np.int64)


def _running(kind: Any, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    (chosen,) = ints(axis)
    return reductions.scan(x, kind, chosen, bool(exclusive), bool(reverse))


for name, function in REDUCTIONS.items():
    define(partial(_reduce, function), f"Reduce{name}")
define(partial(_position, reductions.argmax), "ArgMax")
define(partial(_position, reductions.argmin), "ArgMin")
define(partial(_running, "sum"), "CumSum")
define(partial(_running, "prod"), "CumProd")


@operator
def LogCumSumExp(x: Value, *, axis: int = 0) -> Value:
    slices = shapes.moveaxis(x, axis, 0)

    def add(i: Value, total: Value) -> list[Value]:
        high, low = p.maximum(total, p.take(slices, i)), p.minimum(total, p.take(slices, i))
        return [p.where(abs(high) < np.inf, high + p.log1p(p.exp(low - high)), high)] * 2

    if x.size == 0:
        return x
    return shapes.moveaxis(p.repeat(slices.shape[0], add, [p.full(slices.shape[1:], -np.inf, x.dtype)])[1], 0, axis)
