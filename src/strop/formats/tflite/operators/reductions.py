"""Reductions along axes, running sums, and the positions of extremes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from strop.formats.tflite.operators.registry import FLOATS, INTEGERS, QUANTIZED, typed
from strop.formats.tflite.operators.scaling import (
    is_quantized,
    ratio,
    requantize,
    requantize_sum,
    scale_of,
    steps_of,
    store,
    zero_of,
)
from strop.ir import Dim, Node, Value
from strop.ir.dims import product
from strop.operators import primitives as p
from strop.operators.layers.resize import as_float32
from strop.operators.numbers.fixed_point import quantize_multiplier, rescale_wide, scale_twice
from strop.operators.primitives.reduction import Kind
from strop.operators.tape import rounding
from strop.operators.tensors import reductions
from strop.operators.tensors.shapes import axes_of


def reduce(kind: Kind, node: Node, x: Value, axes: Value) -> Value:
    return p.reduce(x, kind, _axes(x, axes), node.attrs["keep_dims"])


@typed("SUM", FLOATS, QUANTIZED, INTEGERS, "bool", rounds=False)
def reduce_sum(node: Node, x: Value, axes: Value) -> Value:
    if not is_quantized(x):
        return reduce("max" if x.dtype == bool else "sum", node, x, axes)
    return requantize(_total(node, x, axes)[0], ratio(x, node.output), node.output)


@typed("MEAN", FLOATS, QUANTIZED, INTEGERS, rounds=False)
def mean(node: Node, x: Value, axes: Value) -> Value:
    if not is_quantized(x):
        return reductions.mean(x, _axes(x, axes), node.attrs["keep_dims"])
    (total, count), scale = _total(node, x, axes), ratio(x, node.output)
    if rounding() == "fast":
        return store(p.cast(total, np.float32) * (scale / as_float32(count)), node.output)
    # The count is divided into the multiplier, which truncates.
    count, (multiplier, shift) = max(int(count), 1), map(int, quantize_multiplier(scale))
    room = min(count.bit_length() - 1, 31 + shift)
    return store(scale_twice(total, (multiplier << room) // count, shift - room), node.output)


def _total(node: Node, x: Value, axes: Value) -> tuple[Value, Dim]:
    """The sum of the centered elements, and their number."""
    chosen = _axes(x, axes)
    count = product(x.shape[axis] for axis in chosen)
    return p.reduce(p.cast(x, np.int32), "sum", chosen, node.attrs["keep_dims"]) - zero_of(x) * count, count


@typed("REDUCE_PROD", FLOATS, QUANTIZED, INTEGERS, "bool")
def reduce_product(node: Node, x: Value, axes: Value) -> Value:
    """The product along some axes.

    A quantised product is rescaled after each factor, by an equal share of the whole scale.
    """
    if not is_quantized(x):
        return reduce("min" if x.dtype == bool else "prod", node, x, axes)
    chosen = _axes(x, axes)
    kept = [axis for axis in range(x.rank) if axis not in chosen]
    count = int(product(x.shape[axis] for axis in chosen))
    shape = p.reduce(x, "max", chosen, node.attrs["keep_dims"]).shape
    if not count:
        return store(p.full(shape, 1 / scale_of(node.output), np.float32), node.output)
    factors = p.cast(p.reshape(p.transpose(steps_of(x), [*chosen, *kept]), (count, *shape)), np.int64)
    scale = float(scale_of(x)) / float(scale_of(node.output)) ** (1 / count)

    def step(i: Value, running: Value) -> list[Value]:
        return [p.cast(rescale_wide(running * p.take(factors, i + 1), scale), np.int64)]

    return store(rescale_wide(p.repeat(count - 1, step, [factors[0]])[0], scale), node.output)


@typed("CUMSUM", FLOATS, "int8", INTEGERS)
def cumsum(node: Node, x: Value, axis: Value) -> Value:
    terms = steps_of(x) if is_quantized(x) else x
    totals = reductions.scan(terms, "sum", p.static(axis).item(), node.attrs["exclusive"], node.attrs["reverse"])
    return requantize_sum(totals, x, node.output) if is_quantized(x) else totals


def position(find: Callable[[Value, int], Value], node: Node, x: Value, axis: Value) -> Value:
    return p.cast(find(x, p.static(axis).item()), node.attrs["output_type"].lower())


def _axes(x: Value, axes: Value) -> tuple[int, ...]:
    return axes_of(p.static(axes).ravel().tolist(), x.rank) if x.rank else ()


typed("REDUCE_MAX", FLOATS, QUANTIZED, INTEGERS, "bool")(partial(reduce, "max"))
typed("REDUCE_MIN", FLOATS, QUANTIZED, INTEGERS, "bool")(partial(reduce, "min"))
typed("REDUCE_ANY", "bool")(partial(reduce, "max"))
typed("REDUCE_ALL", "bool")(partial(reduce, "min"))
typed("ARG_MAX", FLOATS, QUANTIZED, INTEGERS, "bool")(partial(position, reductions.argmax))
typed("ARG_MIN", FLOATS, QUANTIZED, INTEGERS, "bool")(partial(position, reductions.argmin))
