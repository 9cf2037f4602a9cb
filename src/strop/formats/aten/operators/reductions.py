"""Reductions and scans. No axes, or an empty list of them, means all."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from strop.formats.aten.operators.define import at_least_vector, axis_of, define, operand, operator
from strop.ir import Value
from strop.ir.dims import product
from strop.operators import primitives as p
from strop.operators.primitives.reduction import Kind
from strop.operators.tape import assume_at_least
from strop.operators.tensors import reductions, shapes


def axes_of(x: Value, dim: Any) -> tuple[int, ...]:
    return shapes.axes_of(None if dim == [] else dim, x.rank) if x.rank else ()


def _reduce(kind: Kind, x: Value, dim: Any = None, keepdim: bool = False, *, dtype: np.dtype) -> Value:
    if dtype == bool:
        kind = "max" if kind in ("sum", "max") else "min"
    return p.reduce(operand(x, dtype), kind, axes_of(x, dim), keepdim)


def _extreme(kind: Kind, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    for axis in axes_of(x, dim):
        assume_at_least(x.shape[axis], 1, f"axis {axis} of {list(x.shape)} is empty, so it has no {kind}imum")
    return p.reduce(x, kind, axes_of(x, dim), keepdim)


def _truth(kind: Kind, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return p.reduce(p.cast(x, bool), kind, () if dim == [] else axes_of(x, dim), keepdim)


def _position(kind: Kind, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    find = reductions.argmax if kind == "max" else reductions.argmin
    if dim is None or x.rank == 0:
        return p.reshape(find(shapes.ravel(x), 0), (1,) * x.rank if keepdim else ())
    return find(x, dim, keepdim)


def _extreme_and_position(kind: Kind, x: Value, dim: int, keepdim: bool = False) -> list[Value]:
    return [_extreme(kind, x, dim, keepdim), _position(kind, x, dim, keepdim)]


def _scan(kind: Kind, x: Value, dim: int, *, dtype: np.dtype) -> Value:
    return p.scan(at_least_vector(operand(x, dtype)), kind, dim)


def _running_extreme(kind: Kind, x: Value, dim: int) -> list[Value]:
    """Among equals, the last has the position."""
    x = at_least_vector(x)
    best = p.scan(x, kind, dim)
    return [best, p.scan(p.where(reductions.is_winner(x, best), shapes.positions(x, dim), 0), "max", dim)]


define(partial(_reduce, "sum"), "sum sum.dim_IntList")
define(partial(_reduce, "prod"), "prod prod.dim_int")
define(partial(_truth, "max"), "any any.dim any.dims")
define(partial(_truth, "min"), "all all.dim all.dims")
define(partial(_scan, "sum"), "cumsum")
define(partial(_scan, "prod"), "cumprod")
for name in ("max", "min"):
    kind: Any = name
    define(partial(_extreme, kind), f"{name} a{name}")
    define(partial(_position, kind), f"arg{name}")
    define(partial(_extreme_and_position, kind), f"{name}.dim")
    define(partial(_running_extreme, kind), f"cum{name}")


@operator("mean mean.dim")
def mean(x: Value, dim: Any = None, keepdim: bool = False, *, dtype: np.dtype) -> Value:
    return reductions.mean(operand(x, dtype), axes_of(x, dim), keepdim)


@operator("logsumexp")
def logsumexp(x: Value, dim: Any, keepdim: bool = False, *, dtype: np.dtype) -> Value:
    return reductions.logsumexp(operand(x, dtype), axes_of(x, dim), keepdim)


@operator("logcumsumexp")
def logcumsumexp(x: Value, dim: int) -> Value:
    """Each step adds in the partial sums from twice as far back as the last."""
    x = at_least_vector(x)
    axis = axis_of(x, dim)

    def step(reach: Value, sums: Value) -> list[Value]:
        places = p.iota(x.shape[axis], np.int64) - reach
        earlier = p.where(shapes.along(places >= 0, axis, x.rank), p.take(sums, places, axis), -math.inf)
        high, low = p.maximum(sums, earlier), p.minimum(sums, earlier)
        total = p.where(p.equal(high, low), high + math.log(2), high + p.log1p(p.exp(low - high)))
        return [reach * 2 < x.shape[axis], reach * 2, total]

    first = p.constant(1, np.int64)
    return p.loop_while(first < x.shape[axis], lambda _, *carried: step(*carried), [first, x])[1]


@operator("var_mean.correction")
def var_mean(x: Value, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> list[Value]:
    axes = axes_of(x, dim)
    center = reductions.mean(x, axes)
    count = operand(product(x.shape[axis] for axis in axes), x.dtype)
    freedom = p.maximum(count - operand(1 if correction is None else correction, x.dtype), 0)
    variance = p.reduce((x - center) * (x - center), "sum", axes, keepdim) / freedom
    return [variance, p.reshape(center, variance.shape)]


@operator("var.correction")
def var(x: Value, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Value:
    return var_mean(x, dim, correction=correction, keepdim=keepdim)[0]


@operator("linalg_vector_norm")
def vector_norm(x: Value, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: np.dtype) -> Value:
    x, axes = abs(operand(x, dtype)), axes_of(x, dim)
    if math.isinf(ord):
        return _extreme("max" if ord > 0 else "min", x, dim, keepdim)
    if ord == 0:
        return p.reduce(p.cast(p.not_equal(x, 0), dtype), "sum", axes, keepdim)
    total = p.reduce(x**ord, "sum", axes, keepdim)
    return p.sqrt(total) if ord == 2 else total ** (1 / ord)
