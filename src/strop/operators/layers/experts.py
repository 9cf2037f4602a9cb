"""A mixture of experts, in which each token goes through only the experts that were chosen for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.primitives.inner import size_up_to
from strop.operators.tensors import shapes

Expert = Callable[[Value], Value]


def mixture(x: Value, chosen: Value, shares: Value, experts: Sequence[Expert]) -> Value:
    """For each token `t`, the sum over `j` of `shares[t, j] * experts[chosen[t, j]](x[t])`.

    `x` is [tokens, width], and an expert maps some of its rows to as many of the same width. An expert runs once, on
    all of its tokens together, and not at all if it has none. Block-quantised weights stay packed if the expert
    itself calls `dequantize`.
    """
    tokens, count = x.shape[0], len(experts)
    hits = p.equal(p.cast(chosen, np.int32), p.iota(count)[:, None, None])  # [experts, tokens, k]
    weights = p.reduce(p.where(hits, shares, 0), "sum", [2], keepdims=False)
    serves = p.reduce(hits, "max", [2], keepdims=False)
    ranks = p.scan(p.cast(serves, np.int32), "sum", 1)
    loads = p.reduce(p.cast(serves, np.int32), "sum", [1], keepdims=False)
    # Each expert's tokens, and then -1, which `take` clamps and `put` skips.
    slots = p.where(serves, p.iota(count)[:, None] * tokens + ranks - 1, -1)
    numbers = p.broadcast_to(p.iota(tokens), (count, tokens))
    queues = p.put(p.full([count * tokens], -1, np.int32), shapes.ravel(slots), shapes.ravel(numbers))
    queues = p.reshape(queues, (count, tokens))

    def add_expert(index: int, trip: Value, total: Value) -> list[Value]:
        rows = shapes.slice_axis(queues[index], 0, 0, size_up_to(loads[index], tokens, least=1))
        results = experts[index](p.take(x, rows)) * p.take(weights[index], rows)[:, None]
        return [p.constant(False), p.put(total, rows, results, "sum")]

    total = p.full(x.shape, 0, x.dtype)
    for index in range(count):  # a loop of one trip or none, which updates `total` where it lies
        (total,) = p.loop_while(loads[index] > 0, partial(add_expert, index), [total])
    return total
