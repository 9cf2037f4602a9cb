"""Linear attention and its gated and delta forms: a matrix of state for each head, updated at each position.

state = exp(decay) * state
state = state + outer(key, rate * (value - key @ state))      or, with no rate, + outer(key, value)
result = query @ state
"""

from __future__ import annotations

from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.layers.attention import weigh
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

    Operands are [batch, heads, time, depth], and `state` is [batch, heads, key depth, value depth]. `rate` has a depth
    of 1, and `decay` that or the keys'. Queries may have more heads, in groups.
    """
    kept = None if decay is None else p.exp(decay)

    def step(time: Value, state: Value) -> list[Value]:
        def now(x: Value) -> Value:
            return p.take(x, time[None], 2)

        written = now(value)
        if kept is not None:
            state = state * shapes.moveaxis(now(kept), -1, -2)
        if rate is not None:
            written = now(rate) * (written - p.contract(now(key), state))
        state = p.mul_add(shapes.moveaxis(now(key), -1, -2), written, state)
        read = weigh(now(query), state)
        return [state, read, state] if every_state else [state, read]

    last, read, *states = p.repeat(query.shape[2], step, [state])
    return [shapes.moveaxis(read[:, :, :, 0], 0, 2), last, *[shapes.moveaxis(every, 0, 1) for every in states]]
