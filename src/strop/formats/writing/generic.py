"""Primitives in terms of simpler primitives, for where a format has no rule of its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from strop.formats.writing.rules import Rules
from strop.ir import Graph, Node, Value
from strop.operators import primitives as p
from strop.operators.primitives.reduction import identity
from strop.operators.registry import apply, record
from strop.operators.replay import call
from strop.operators.tensors import shapes
from strop.operators.tracing import trace

GENERIC = Rules()
rule = GENERIC.rule

COMBINE: dict[str, Any] = {"sum": p.add, "prod": p.mul, "max": p.maximum, "min": p.minimum}


@rule("annotate")
def annotate(node: Node, x: Value) -> Value:
    return x


@rule(*p.EXPANSIONS)
def expanded(node: Node, *inputs: Value) -> Value:
    return p.EXPANSIONS[node.op](*inputs, **node.attrs)


ARITHMETIC = ("add", "sub", "mul", "div", "rem", "neg", "absolute", "minimum", "maximum", "equal", "less", "less_equal")


@rule(*ARITHMETIC, "shift_left", "shift_right", "leading_zeros", "mul_shift")
def widened(node: Node, *inputs: Value) -> Value | None:
    """Arithmetic on bool, 8 and 16 bits is done in int32."""
    dtype = inputs[0].dtype
    if dtype.kind == "f" or dtype.itemsize >= 4:
        return None
    result = apply(node.op, *[p.cast(x, np.int32) for x in inputs])
    if node.op == "leading_zeros":
        result = p.maximum(result - (32 - 8 * dtype.itemsize), 0)
    return p.cast(result, node.output.dtype)


@rule("rem")
def rem(node: Node, a: Value, b: Value) -> Value:
    if a.dtype == np.int64:
        return p.cast(p.rem(p.cast(a, np.int32), p.cast(b, np.int32)), np.int64)
    if a.dtype.kind != "f":
        return a - p.div(a, b) * b
    return p.where(abs(a) < abs(b), a, a - p.trunc(a / b) * b)  # an infinite `b` would give NaN


def _round_even(x: Value) -> Value:
    whole = float(2 ** np.finfo(x.dtype).nmant)  # from here on there are no fractions, so the sum rounds
    size = abs(x) + whole - whole
    return p.where(abs(x) < whole, p.where(x < 0, -size, size), x)


def _log1p(x: Value) -> Value:
    near = 1 + x  # the quotient makes up for this sum's rounding
    return p.where(p.equal(near, 1) | p.equal(x, np.inf), x, p.log(near) * (x / (near - 1)))


def _expm1(x: Value) -> Value:
    half = p.tanh(x * 0.5)
    return p.where(abs(x) < 1, 2 * half / (1 - half), p.exp(x) - 1)


def _asinh(x: Value) -> Value:
    large = float(2 ** (np.finfo(x.dtype).nmant // 2 + 1))  # from here on 1 is lost beside a square, which may overflow
    size = p.where(abs(x) < large, p.log1p(abs(x) + x * x / (1 + p.sqrt(1 + x * x))), p.log(abs(x)) + math.log(2))
    return p.where(x < 0, -size, size)


FORMULAS: dict[str, Callable[..., Value]] = {
    "acosh": lambda x: p.log(x + p.sqrt(x - 1) * p.sqrt(x + 1)),
    "asinh": _asinh,
    "atanh": lambda x: (p.log1p(x) - p.log1p(-x)) * 0.5,
    "cosh": lambda x: (p.exp(x) + p.exp(-x)) * 0.5,
    "expm1": _expm1,
    "log1p": _log1p,
    "mul_add": lambda a, b, c: a * b + c,
    "not_equal": lambda a, b: ~p.equal(a, b),
    "round_even": _round_even,
    "sinh": lambda x: (p.expm1(x) - p.expm1(-x)) * 0.5,
    "tan": lambda x: p.sin(x) / p.cos(x),
    "trunc": lambda x: p.where(x < 0, p.ceil(x), p.floor(x)),
}


@rule(*FORMULAS)
def formula(node: Node, *inputs: Value) -> Value:
    return FORMULAS[node.op](*inputs)


@rule("scatter")
def scatter(node: Node, x: Value, indices: Value, updates: Value) -> Value:
    """Formats' scatters take no index twice, so each row looks for its own updates."""
    kind, count = node.attrs["kind"], x.shape[0]
    hits = p.equal(p.iota(count)[:, None], p.cast(indices, np.int32))
    if kind == "set":
        last = p.reduce(p.where(hits, p.iota(indices.size) + count, p.iota(count)[:, None]), "max", [1], keepdims=False)
        return p.take(p.concat([x, updates], 0), last)
    chosen = p.where(p.reshape(hits, hits.shape + (1,) * (x.rank - 1)), updates, identity(kind, x.dtype))
    return COMBINE[kind](x, p.reduce(chosen, kind, [1], keepdims=False))


@rule("scan")
def scan(node: Node, x: Value) -> Value:
    """Each step doubles the number of elements that every result covers."""
    kind, axis = node.attrs["kind"], node.attrs["axis"]
    length = int(x.shape[axis])
    for step in range((length - 1).bit_length()):
        earlier = shapes.slice_axis(x, axis, 0, length - 2**step)
        x = COMBINE[kind](x, shapes.pad_axis(earlier, axis, 2**step, 0, identity(kind, x.dtype)))
    return x


@rule("sort")
def sort(node: Node, x: Value) -> Value:
    """An element's place is the number of those that come before it."""
    positions = p.iota(x.shape[-1])
    own, other, earlier = x[..., None], x[..., None, :], positions < positions[:, None]
    ahead = p.where(earlier, other >= own, other > own)
    if x.dtype.kind == "f":
        ahead = p.where(p.equal(other, other), ahead, earlier | p.equal(own, own))
    places = p.reduce(p.cast(ahead, np.int32), "sum", [-1])
    wanted = p.equal(places, p.iota(node.attrs["count"]))
    return p.reduce(p.where(wanted, positions[:, None], 0), "max", [-2], keepdims=False)


@rule("window")
def window(node: Node, x: Value) -> Value:
    kind, size, strides, dilations, pads = (node.attrs[k] for k in ("kind", "size", "strides", "dilations", "pads"))
    x = p.pad(x, [(0, 0), *pads, (0, 0)], identity(kind, x.dtype))
    for axis, taps, stride, dilation in zip((1, 2), size, strides, dilations):
        views = [shapes.slice_axis(x, axis, tap * dilation, node.output.shape[axis], stride) for tap in range(taps)]
        x = reduce(COMBINE[kind], views)
    return x


@rule("contract")
def contract(node: Node, a: Value, b: Value) -> Value:
    a, b = p.cast(a, node.output.dtype), p.cast(b, node.output.dtype)
    return p.reduce(a[..., None] * b[..., None, :, :], "sum", [-2], keepdims=False)


def as_while(
    node: Node, operands: Sequence[Value], op: str, test: str, body: str, rewrite: Callable[[Graph], Graph]
) -> list[Value]:
    """A loop as an `op` that carries everything: the counter, stacked results, and what it uses from outside."""
    count, running, *rest = operands
    carried, stacks = node.attrs["carried"], node.outputs[node.attrs["carried"] :]

    def step(i: Value, limit: Value, _: Value, *values: Value) -> list[Value]:
        again, *results = call(node.attrs["body"], [i, *values[: len(rest)]])
        filled = [
            p.where(shapes.along(p.equal(p.iota(stack.shape[0], np.int64), i), 0, stack.rank), row, stack)
            for row, stack in zip(results[carried:], values[len(rest) :])
        ]
        return [i + 1, limit, again, *results[:carried], *values[carried : len(rest)], *filled]

    inputs = [p.constant(0, np.int64), count, running, *rest, *[p.full(x.shape, 0, x.dtype) for x in stacks]]
    graphs = {
        test: rewrite(trace(lambda i, limit, again, *_: again & (i < limit), *inputs)),
        body: rewrite(trace(step, *inputs)),
    }
    results = record(op, inputs, [value.type for value in inputs], graphs)[3:]
    return [*results[:carried], *results[len(rest) :]]
