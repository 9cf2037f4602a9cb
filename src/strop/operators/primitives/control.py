"""Branches and loops. Bodies are Python functions of values, and may use values from outside.

As nodes, `if` takes (condition, *captured) and `loop` takes (count, running, *carried, *captured). The body of a
loop maps (iteration, *carried, *captured) to (running, *carried, *stacked).

Either may have the attribute `varying`: (value, axis) pairs for the inner sizes that it defines. They are those of a
branch's results, and of the carried values in a loop's body; after the loop they are those of its last values.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.ir import Dim, Graph, NeedsFacts, TensorType, Value
from strop.ir.dims import symbols_of
from strop.ir.inner import inner_symbols
from strop.ir.names import InnerName
from strop.operators.primitives.effects import NeedsCut, across_cut, static
from strop.operators.primitives.elementwise import cast
from strop.operators.primitives.inner import looping, new_size
from strop.operators.primitives.movement import reshape
from strop.operators.registry import constant, record
from strop.operators.sizes.arithmetic import alternates, select
from strop.operators.sizes.follow import known
from strop.operators.tape import assume_equal, current, holds, recording

Body = Callable[..., Sequence[Value]]
Varying = dict[tuple[int, int], Dim]  # for some axes of some values, other sizes
FOREVER = np.iinfo(np.int64).max


def cond(condition: Value, if_true: Body, if_false: Body) -> list[Value]:
    """The results of one of two functions.

    A condition on sizes is pinned, so that each plan has only the branch that it takes; but not one that alternates,
    since a few such would need a plan for every combination. Branches that differ in type pin any condition.
    """
    condition = _truth(condition)
    context = current().context
    names, guards = context.names, dict(context.guards)
    truth = known(condition)
    try:
        if truth is None or inner_symbols(truth.flat):
            return _branch(condition, if_true, if_false)
        if context.presumes and alternates(truth.item()):
            return _branch_on_sizes(condition, truth.item(), if_true, if_false)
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

    Raises `NeedsCut` if a carried value changes rank or type, or if the body needs a run-time value to fix one.
    Where the lowering allows no inner sizes, the same goes for shapes.
    """
    count = constant(FOREVER, np.int64) if limit is None else cast(reshape(limit, ()), np.int64)
    return _loop(count, _truth(running), body, carried, None)


def _truth(x: Value) -> Value:
    assume_equal(x.size, 1, f"a condition must have one element, not {x.type}")
    return cast(reshape(x, ()), bool)


def _types(values: Sequence[Value], sizes: Varying) -> list[TensorType]:
    shapes = [[sizes.get((i, axis), dim) for axis, dim in enumerate(x.shape)] for i, x in enumerate(values)]
    return [TensorType(x.dtype, shape) for x, shape in zip(values, shapes)]


def _differences(first: Sequence[Value], second: Sequence[Value], allowed: bool) -> list[tuple[int, int]]:
    """The (value, axis) pairs at which two lists of values differ in shape."""
    pairs = enumerate(zip(first, second))
    found = [(i, axis) for i, (x, y) in pairs for axis, (a, b) in enumerate(zip(x.shape, y.shape)) if a != b]
    if [(x.dtype, x.rank) for x in first] != [(y.dtype, y.rank) for y in second] or (found and not allowed):
        raise NeedsCut
    return found


def _branch(condition: Value, if_true: Body, if_false: Body) -> list[Value]:
    branches = [_trace(function, []) for function in (if_true, if_false)]
    first, second = (graph.outputs for graph in branches)
    sizes: Varying = {place: new_size() for place in _differences(first, second, current().context.looping)}
    attrs = {"if_true": branches[0], "if_false": branches[1]} | _varying(sizes)
    return record("if", [condition, *close(branches)], _types(first, sizes), attrs)


def _branch_on_sizes(condition: Value, truth: Dim, if_true: Body, if_false: Body) -> list[Value]:
    """A real branch on a condition of sizes. Sizes in which the branches differ are expressions of the truth."""
    context = current().context
    earlier, inner = set(context.guards), len(context.inner_sizes)
    branches = [_trace(function, []) for function in (if_true, if_false)]
    # A guard may fail for the branch that is not taken. The cautious plan then pins the condition.
    for margin in context.guards.keys() - earlier:
        context.guards[margin] = context.guards[margin]._replace(optional=True)
    first, second = (graph.outputs for graph in branches)
    places = _differences(first, second, allowed=len(context.inner_sizes) == inner)
    sizes = {(i, axis): select(truth, first[i].shape[axis], second[i].shape[axis]) for i, axis in places}
    attrs = {"if_true": branches[0], "if_false": branches[1]}
    return record("if", [condition, *close(branches)], _types(first, sizes), attrs)


def _varying(sizes: Varying) -> dict[str, Any]:
    return {"varying": tuple(sorted(sizes))} if sizes else {}


def _loop(count: Value, running: Value, body: Body, carried: Sequence[Value], stacked: Dim | None) -> list[Value]:
    context, split = current().context, len(carried)
    names, earlier = context.names, len(context.inner_sizes)
    try:
        graph, sizes = _loop_body(body, carried)
    except ModelError:
        # A body that never runs may make no sense for empty tensors.
        context.names = names + 1
        if stacked is not None or not _has_empty_axes(carried) or static(running & (count > 0)):
            raise
        return list(carried)
    own, rows = set(context.inner_sizes[earlier:]), graph.outputs[1 + split :]
    if (rows and stacked is None) or own & symbols_of(dim for row in rows for dim in row.shape):
        raise NeedsCut
    trips = known(count) if running.data and graph.outputs[0].data else None
    last = sizes | ({} if trips is None else _steady_growth(graph, carried, sizes, trips.item(), own))
    leaves = not context.looping and bool(inner_symbols(last.values()))
    if leaves and current().depth:
        raise NeedsCut
    types = _types(carried, last) + [TensorType(row.dtype, (stacked, *row.shape)) for row in rows]
    attrs = {"body": graph, "carried": split} | _varying(sizes)
    results = record("loop", [count, running, *carried, *close([graph])], types, attrs)
    return across_cut(results) if leaves else results


def _loop_body(body: Body, carried: Sequence[Value]) -> tuple[Graph, Varying]:
    """A loop's body as a graph, and its inner sizes.

    Each axis that a turn changes becomes an inner size, until the body suits every turn.
    """

    def step(*values: Value) -> list[Value]:
        again, *results = body(*values)
        return [_truth(again), *results]

    context, sizes = current().context, Varying()
    names, guards, pruned = context.names, context.guards, False
    while True:
        context.names, context.guards = names, dict(guards)
        with looping():
            graph = _trace(step, [TensorType(np.int64, ()), *_types(carried, sizes)])
        changes = _differences(graph.inputs[1:], graph.outputs[1 : 1 + len(carried)], context.measures)
        if fresh := {place: new_size() for place in changes if place not in sizes}:
            sizes |= fresh
        elif len(changes) < len(sizes) and not pruned:  # an empty first value can make an axis seem to change
            sizes, pruned = {place: sizes[place] for place in changes}, True
        else:
            return graph, sizes


def _steady_growth(body: Graph, carried: Sequence[Value], sizes: Varying, trips: Dim, own: set[str]) -> Varying:
    """The last sizes of the values that gain as much in every turn, along one axis."""
    last: Varying = {}
    for (i, axis), size in sizes.items():
        gain = body.outputs[1 + i].shape[axis] - size
        alone = sum(each == i for each, _ in sizes) == 1
        if alone and own.isdisjoint(symbols_of([gain])) and holds(gain) and holds(trips):
            last[i, axis] = carried[i].shape[axis] + gain * trips
    return last


def _has_empty_axes(carried: Sequence[Value]) -> bool:
    """Whether an input or a carried value has an empty axis, or a size from data has been pinned to 0."""
    context = current().context
    return 0 in context.facts.sizes.values() or any(0 in x.shape for x in [*context.inputs, *carried])


def _trace(function: Body, types: Sequence[TensorType]) -> Graph:
    outer = current()
    with recording(outer.context, outer.depth + 1) as tape:
        inputs = [Value(type) for type in types]
        try:
            return tape.graph(inputs, function(*inputs))
        except NeedsFacts as need:
            if any(isinstance(name, InnerName) for name in need.names):  # no fact can pin what changes within a call
                raise NeedsCut from need
            raise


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
