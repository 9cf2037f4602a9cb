"""Branches and loops. Bodies are Python functions of values, and may use values from outside.

As nodes, `if` takes (condition, *captured) and `loop` takes (count, running, *carried, *captured). The body of a
loop maps (iteration, *carried, *captured) to (running, *carried, *stacked).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.ir import Dim, Graph, NeedsFacts, TensorType, Value
from strop.operators.primitives.effects import NeedsCut, static
from strop.operators.primitives.elementwise import cast
from strop.operators.primitives.movement import reshape
from strop.operators.registry import constant, known, record
from strop.operators.tape import assume_equal, current, recording

Body = Callable[..., Sequence[Value]]
FOREVER = np.iinfo(np.int64).max


def cond(condition: Value, if_true: Body, if_false: Body) -> list[Value]:
    """The results of one of two functions. Branches that differ in type specialise the model on the condition."""
    condition = _truth(condition)
    context = current().context
    names, guards = context.names, dict(context.guards)
    if known(condition) is None:
        try:
            return _branch(condition, if_true, if_false)
        except (ModelError, NeedsCut, NeedsFacts):
            # A branch that is never taken may make no sense for these shapes.
            context.names, context.guards = names, guards
    return list((if_true if static(condition) else if_false)())


def repeat(count: Dim, body: Body, carried: Sequence[Value]) -> list[Value]:
    """Run `body(i, *carried)` `count` times, where `i` is an int64 scalar.

    The body returns the next carried values, then any others. The result is the last carried values, then the others
    stacked along a new first axis.
    """
    if count == 1:
        results = body(constant(0, np.int64), *carried)
        return [*results[: len(carried)], *[reshape(x, (1, *x.shape)) for x in results[len(carried) :]]]
    always = constant(True)
    return _loop(constant(count, np.int64), always, lambda *values: [always, *body(*values)], carried, count)


def loop_while(running: Value, body: Body, carried: Sequence[Value], limit: Value | None = None) -> list[Value]:
    """While `running`, at most `limit` times: `running, *carried = body(i, *carried)`. Returns the carried values.

    Raises `NeedsCut` if a carried value changes shape, or if the body needs a run-time value to fix a shape.
    """
    count = constant(FOREVER, np.int64) if limit is None else cast(reshape(limit, ()), np.int64)
    return _loop(count, _truth(running), body, carried, None)


def _truth(x: Value) -> Value:
    assume_equal(x.size, 1, f"a condition must have one element, not {x.type}")
    return cast(reshape(x, ()), bool)


def _plain(x: Value) -> TensorType:
    return TensorType(x.dtype, x.shape)


def _branch(condition: Value, if_true: Body, if_false: Body) -> list[Value]:
    branches = [_trace(function, []) for function in (if_true, if_false)]
    types, others = ([_plain(value) for value in graph.outputs] for graph in branches)
    if types != others:
        raise NeedsCut
    captured = close(branches)
    return record("if", [condition, *captured], types, {"if_true": branches[0], "if_false": branches[1]})


def _loop(count: Value, running: Value, body: Body, carried: Sequence[Value], stacked: Dim | None) -> list[Value]:
    def step(*values: Value) -> list[Value]:
        again, *results = body(*values)
        return [_truth(again), *results]

    types = [_plain(value) for value in carried]
    graph = _trace(step, [TensorType(np.int64, ()), *types])
    results = [_plain(value) for value in graph.outputs[1:]]
    if results[: len(types)] != types or (stacked is None and len(results) != len(types)):
        raise NeedsCut
    types += [TensorType(type.dtype, (stacked, *type.shape)) for type in results[len(types) :]]
    inputs = [count, running, *carried, *close([graph])]
    return record("loop", inputs, types, {"body": graph, "carried": len(carried)})


def _trace(function: Body, types: Sequence[TensorType]) -> Graph:
    outer = current()
    with recording(outer.context, outer.depth + 1) as tape:
        inputs = [Value(type) for type in types]
        return tape.graph(inputs, function(*inputs))


def close(graphs: Sequence[Graph]) -> list[Value]:
    """Give the graphs an extra input for each outer value that any of them uses, and return those values."""
    outer: dict[Value, Any] = {}
    for graph in graphs:
        own = {*graph.inputs, *[value for node in graph.nodes for value in node.outputs]}
        outer.update({value: None for value in graph.values() if value.data is None and value not in own})
    for graph in graphs:
        inner = {value: Value(value.type) for value in outer}
        graph.inputs += inner.values()
        graph.outputs = [inner.get(value, value) for value in graph.outputs]
        for node in graph.nodes:
            node.inputs = [inner.get(value, value) for value in node.inputs]
    return list(outer)
