"""Linear attention and its gated and delta forms: a matrix of state for each head, updated at each position.

    state = exp(decay) * state
    state = state + outer(key, rate * (value - key @ state))      or, with no rate, + outer(key, value)
    result = query @ state

It stays the one primitive `linear_attention` until a kernel has had the chance to take it, and is else a loop.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from strop.ir import TensorType, Value
from strop.operators import primitives as p
from strop.operators.registry import PRIMITIVES, Primitive, apply
from strop.operators.tape import assume_equal, assume_shape
from strop.operators.tensors import shapes


def linear_attention(
    query: Value,
    key: Value,
    value: Value,
    state: Value,
    decay: Value | None = None,
    rate: Value | None = None,
    every_state: bool = False,
) -> list[Value]:
    """The results and the last state; with `every_state`, also the state after each position, on axis 1.

    Operands are float32 [batch, heads, time, depth], and `state` is [batch, heads, key depth, value depth]. `rate` has
    a depth of 1, and `decay` that or the keys'. Queries may have more heads, in groups.
    """
    (batch, heads, depth, width), (_, query_heads, time, _) = state.shape, query.shape
    assume_equal(query_heads % heads, 0, f"{query_heads} query heads cannot share {heads} states")
    one = p.full((1, 1, 1, 1), 1, np.float32)
    grouped = p.reshape(query, (batch, heads, query_heads // heads, time, depth))
    operands = grouped, key, value, state, one if decay is None else p.exp(decay), one if rate is None else rate
    if every_state:
        last, reads, states = _loop(operands, rate is not None)
        return [p.reshape(reads, (batch, query_heads, time, width)), last, shapes.moveaxis(states, 0, 1)]
    last, reads = shapes.split(apply("linear_attention", *operands, is_delta=rate is not None), [depth, -1], 2)
    return [p.reshape(reads, (batch, query_heads, time, width)), last]


def _loop(operands: Sequence[Value], is_delta: bool) -> list[Value]:
    """The last state, the results as [batch, heads, queries of a head * time, depth], and all the states."""
    query, key, value, state, kept, rate = operands

    def step(time: Value, state: Value) -> list[Value]:
        def now(x: Value) -> Value:
            return p.take(x, time[None], 2)

        state, written = state * shapes.moveaxis(now(kept), -1, -2), now(value)
        if is_delta:
            written = now(rate) * (written - p.contract(now(key), state))
        state = p.mul_add(shapes.moveaxis(now(key), -1, -2), written, state)
        return [state, p.contract(p.take(query, time, 3), state), state]

    batch, heads, groups, time, _ = query.shape
    last, reads, states = p.repeat(time, step, [state])
    return [last, p.reshape(shapes.moveaxis(reads, 0, 3), (batch, heads, groups * time, value.shape[-1])), states]


def _expanded(*operands: Value, is_delta: bool) -> Value:
    return p.concat(_loop(operands, is_delta)[:2], 2)


def _type(
    query: TensorType, key: TensorType, value: TensorType, state: TensorType, *factors: TensorType, is_delta: bool
) -> TensorType:
    """For each head, the rows of its last state and then those of its results."""
    (batch, heads, groups, time, depth), width = query.shape, state.shape[-1]
    problem = f"keys {key}, values {value} and gates {list(factors)} do not suit the state {state}"
    assume_shape(key.shape, (batch, heads, time, depth), problem)
    assume_shape(value.shape, (batch, heads, time, width), problem)
    for factor, most in zip(factors, (depth, 1)):
        wanted = tuple(1 if dim == 1 else full for dim, full in zip(factor.shape, (batch, heads, time, most)))
        assume_shape(factor.shape, wanted, problem)
    return TensorType(np.float32, (batch, heads, depth + groups * time, width))


def _compute(*operands: np.ndarray, is_delta: bool) -> np.ndarray:
    query, key, value, state, kept, rate = (x.astype(np.float64) for x in operands)
    kept, rate = (np.broadcast_to(x, (*key.shape[:3], x.shape[3])) for x in (kept, rate))
    reads = np.empty((*query.shape[:4], value.shape[3]))
    for t in range(key.shape[2]):
        state, written = state * kept[:, :, t, :, None], value[:, :, t, None]
        if is_delta:
            written = rate[:, :, t, None] * (written - key[:, :, t, None] @ state)
        state = state + key[:, :, t, :, None] * written
        reads[:, :, :, t] = query[:, :, :, t] @ state
    rows = reads.reshape(*state.shape[:2], query.shape[2] * query.shape[3], value.shape[3])
    return np.concatenate([state, rows], 2).astype(np.float32)


PRIMITIVES["linear_attention"] = Primitive("linear_attention", _type, _compute)
p.EXPANSIONS["linear_attention"] = _expanded
