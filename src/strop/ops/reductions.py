"""Reductions, scans, sorting, segments, softmax and the normalisations."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from strop.ir import Dim, Value
from strop.operators import primitives as p
from strop.operators.layers import normalization
from strop.operators.primitives.reduction import Kind
from strop.operators.tensors import indexing, reductions, shapes
from strop.operators.tensors.shapes import Axes
from strop.ops.meaning import Style
from strop.ops.tensors import ANY, FLOAT, NUMBER, Indices, Mask, Tensor
from strop.ops.wrapper import Public, operator

Reducer = Callable[..., Value]


def _summable(x: Value) -> Value:
    return p.cast(x, np.int32) if x.dtype.kind != "f" and x.dtype.itemsize < 4 else x


def _by(kind: Kind) -> Reducer:
    return lambda x, axes, keepdims: reductions.reduce(
        x if kind in ("max", "min") else _summable(x), kind, axes, keepdims
    )


def _over_axes(name: str, reducer: Reducer, kinds: str, style: Style, what: str) -> Public[..., Tensor]:
    def body(x: Tensor, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
        return reducer(x, axis, keepdims)

    return operator(kinds, style, name=name, doc=f"The {what} over one axis or several; by default, over all.")(body)


def _over_one(name: str, reducer: Reducer, kinds: str, style: Style, what: str) -> Public[..., Tensor]:
    def body(x: Tensor, axis: int = -1, keepdims: bool = False) -> Tensor:
        return reducer(x, None if axis == -1 else axis, keepdims)

    doc = f"The {what} over one axis. As in SHL, axis -1 means all elements."
    return operator(kinds, style, name=name, doc=doc)(body)


sum = _over_axes("sum", _by("sum"), ANY, "computes", "sum")
prod = _over_axes("prod", _by("prod"), NUMBER, "computes", "product")
max = _over_axes("max", _by("max"), NUMBER, "moves", "maximum")
min = _over_axes("min", _by("min"), NUMBER, "moves", "minimum")
mean = _over_axes("mean", reductions.mean, FLOAT, "bounded", "mean")
reduce_sum = _over_one("reduce_sum", _by("sum"), ANY, "computes", "sum")
reduce_prod = _over_one("reduce_prod", _by("prod"), NUMBER, "computes", "product")
reduce_max = _over_one("reduce_max", _by("max"), NUMBER, "moves", "maximum")
reduce_min = _over_one("reduce_min", _by("min"), NUMBER, "moves", "minimum")
reduce_mean = _over_one("reduce_mean", reductions.mean, FLOAT, "bounded", "mean")
reduce_logsumexp = _over_one("reduce_logsumexp", reductions.logsumexp, FLOAT, "computes", "`log(sum(exp(x)))`")


@operator(ANY)
def all(x: Tensor, axis: Axes | None = None, keepdims: bool = False) -> Mask:
    """Whether every element is nonzero, over one axis or several; by default, over all."""
    return reductions.reduce(p.cast(x, bool), "min", axis, keepdims)


@operator(ANY)
def any(x: Tensor, axis: Axes | None = None, keepdims: bool = False) -> Mask:
    """Whether some element is nonzero, over one axis or several; by default, over all."""
    return reductions.reduce(p.cast(x, bool), "max", axis, keepdims)


def _position(find: Reducer, x: Value, axis: int | None, keepdims: bool) -> Value:
    if axis is not None:
        return find(x, axis, keepdims)
    return p.reshape(find(shapes.ravel(x), 0), (1,) * x.rank if keepdims else ())


@operator(NUMBER, "moves")
def argmax(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Indices:
    """The int32 position of the first maximum along `axis`; by default, in the flattened tensor."""
    return _position(reductions.argmax, x, axis, keepdims)


@operator(NUMBER, "moves")
def argmin(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Indices:
    """The int32 position of the first minimum along `axis`; by default, in the flattened tensor."""
    return _position(reductions.argmin, x, axis, keepdims)


@operator(NUMBER, "moves")
def topk(x: Tensor, k: Dim, axis: int = -1, largest: bool = True) -> tuple[Tensor, Indices]:
    """The `k` largest elements, descending, and their int32 positions; the lower position first among equals."""
    return indexing.top_k(x, k, axis, largest)


@operator(NUMBER)
def cumsum(x: Tensor, axis: int = 0, exclusive: bool = False) -> Tensor:
    """The running sum; `exclusive` leaves each element out of its own."""
    return reductions.scan(_summable(x), "sum", axis, exclusive)


@operator(NUMBER)
def cumprod(x: Tensor, axis: int = 0, exclusive: bool = False) -> Tensor:
    """The running product; `exclusive` leaves each element out of its own."""
    return reductions.scan(_summable(x), "prod", axis, exclusive)


def _segment_mean(x: Value, ids: Value, count: Dim) -> Value:
    sizes = indexing.segment(p.full(ids.shape, 1, x.dtype), ids, count, "sum")
    return indexing.segment(x, ids, count, "sum") / shapes.along(p.maximum(sizes, 1), 0, x.rank - ids.rank + 1)


def _segments(name: str, reducer: Reducer, kinds: str, style: Style, what: str, empty: str) -> Public[..., Tensor]:
    def body(x: Tensor, ids: Indices, num_segments: Dim, unsorted: bool = False) -> Tensor:
        if not unsorted:
            flat = shapes.ravel(ids)
            p.check(p.take(flat, p.iota(flat.size) - 1) <= flat, "segment ids must ascend, unless `unsorted` is set")
        return reducer(x, ids, num_segments)

    doc = f"Row s is the {what} of the rows of `x` with id s, or {empty} if there are none."
    return operator(kinds, style, name=name, doc=doc)(body)


def _segment(kind: Kind) -> Reducer:
    return partial(indexing.segment, kind=kind)


segment_sum = _segments("segment_sum", _segment("sum"), NUMBER, "computes", "sum", "0")
segment_prod = _segments("segment_prod", _segment("prod"), NUMBER, "computes", "product", "1")
segment_max = _segments("segment_max", _segment("max"), NUMBER, "moves", "maximum", "the type's lowest number")
segment_min = _segments("segment_min", _segment("min"), NUMBER, "moves", "minimum", "the type's highest number")
segment_mean = _segments("segment_mean", _segment_mean, FLOAT, "bounded", "mean", "0")


@operator()
def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """`exp(x) / sum(exp(x))` along `axis`."""
    return normalization.softmax(x, axis)


@operator()
def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`."""
    return normalization.log_softmax(x, axis)


@operator()
def where_softmax(condition: Mask, x: Tensor, axis: int = -1) -> Tensor:
    """`softmax` without the elements where `condition` is true. A row with none left is NaN."""
    return normalization.softmax(p.where(p.cast(condition, bool), -np.inf, x), axis)


@operator()
def l2_normalization(x: Tensor, epsilon: float = 1e-12, axis: int = -1) -> Tensor:
    """`x / sqrt(sum(x * x) + epsilon)` along `axis`."""
    return normalization.l2_norm(x, axis, epsilon)


@operator()
def layer_norm(
    x: Tensor, gamma: Tensor | None = None, beta: Tensor | None = None, axis: int = -1, epsilon: float = 1e-5
) -> Tensor:
    """`x` at mean 0 and variance 1 over all axes from `axis` on, times `gamma`, plus `beta`."""
    return normalization.layer_norm(x, gamma, beta, range(p.axis_of(axis, x.rank), x.rank), epsilon)


@operator()
def rms_norm(x: Tensor, gamma: Tensor | None = None, axis: int = -1, epsilon: float = 1e-5) -> Tensor:
    """`x` over its root mean square along all axes from `axis` on, times `gamma`."""
    return normalization.rms_norm(x, gamma, range(p.axis_of(axis, x.rank), x.rank), epsilon)


@operator()
def batch_normalization(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    epsilon: float = 1e-5,
) -> Tensor:
    """`(x - mean) / sqrt(variance + epsilon) * gamma + beta`, with the channels on the last axis."""
    return normalization.batch_norm(x, mean, variance, gamma, beta, epsilon)


@operator()
def lrn(x: Tensor, range: int, bias: float = 1.0, alpha: float = 1e-4, beta: float = 0.75, axis: int = 1) -> Tensor:
    """`x / (bias + alpha / range * s) ** beta`, where `s` sums the squares of a window of `range` channels."""
    return normalization.lrn(x, range, bias, alpha / range, beta, axis)
