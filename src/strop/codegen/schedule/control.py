"""The schedules of branches and loops. A body may overwrite the buffers that nothing needs after it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from strop.codegen.schedule.in_place import variables_used
from strop.codegen.schedule.items import Assign, Branch, Loop, number
from strop.codegen.schedule.places import is_same, laid_out
from strop.ir import Node, Value, symbol
from strop.ir.inner import LOOP_CAPACITY, inner_symbols
from strop.ir.names import LocalName
from strop.kernels.step import Buffer, View

if TYPE_CHECKING:
    from strop.codegen.schedule.scheduler import Scheduler

Varying = Sequence[tuple[int, int]]  # (which value, axis)


def branch(outer: Scheduler, node: Node) -> None:
    """Schedule an `if`. A result that both bodies leave in one place stays there."""
    _save_variables(outer, node)
    flag, inputs = outer.dense(node.inputs[0]), [outer.view(value) for value in node.inputs[1:]]
    owned = [view.buffer for view in inputs if view.buffer and outer.is_free(view.buffer)]
    homes = [None if inner_symbols(value.shape) else outer.home(value) for value in node.outputs]
    bodies = [outer.nested(graph, inputs, homes, owned) for graph in node.subgraphs]
    varying = node.attrs.get("varying", ())
    for body in bodies:
        body.items += _assignment(node.outputs, body.graph.outputs, varying)
    for i, value in enumerate(node.outputs):
        views = [body.view(body.graph.outputs[i]) for body in bodies]
        if views[0] == views[1] and views[0].buffer:
            outer.views[value] = views[0]
            continue
        home = outer.views[value] = homes[i] or laid_out(outer.buffer_for(value), value, ())
        for body, view in zip(bodies, views):
            if homes[i] is None:
                body.check_fit(home, value.shape)
            body.move_view(view, home, body.graph.outputs[i].shape)
    outer.items.append(Branch(flag, bodies[0].items, bodies[1].items, _names(node.outputs, varying)))


def loop(outer: Scheduler, node: Node) -> None:
    _save_variables(outer, node)
    graph, split, varying = node.attrs["body"], node.attrs["carried"], node.attrs.get("varying", ())
    count, running, *operands = node.inputs
    present, following = graph.inputs[1 : 1 + split], graph.outputs[1 : 1 + split]
    axes = [tuple(axis for each, axis in varying if each == i) for i in range(split)]
    outer.schedule.loops += 1
    counter, flag = symbol(LocalName(f"#loop{outer.schedule.loops}"), least=0), outer.copy(running)
    buffers = [_first_turn(outer, node, i, axes[i]) for i in range(split)]
    outer.items += _assignment(present, operands, varying)

    carried = [laid_out(*each) for each in zip(buffers, present, axes)]
    stacks = [outer.home(value).moved(0, counter) for value in node.outputs[split:]]
    rows = [view.with_strides(view.strides[1:]) for view in stacks]
    inputs = [number(counter), *carried, *map(outer.view, operands[split:])]
    body = outer.nested(graph, inputs, [flag, *[None] * split, *rows], buffers)
    for value, view in zip([graph.outputs[0], *graph.outputs[1 + split :]], [flag, *rows]):
        body.move(value, view)
    _next_turn(body, following, [laid_out(*each) for each in zip(buffers, following, axes)], axes)
    body.items += _assignment(present, following, varying)

    outer.views.update(zip(node.outputs, [laid_out(*each) for each in zip(buffers, node.outputs, axes)]))
    outer.views.update({value: outer.home(value) for value in node.outputs[split:]})
    for buffer in buffers:
        if buffer.nbytes != LOOP_CAPACITY:  # it is full now
            outer.schedule.growing.pop(buffer, None)
    kept = [*carried, *stacks]
    outer.items.append(Loop(str(counter), outer.dense(count), flag, body.items, kept, _names(present, varying)))


def _first_turn(outer: Scheduler, node: Node, i: int, axes: tuple[int, ...]) -> Buffer:
    """The buffer of a carried value, with its first value in it."""
    first = node.inputs[2 + i]
    view, growing = outer.view(first), outer.schedule.growing
    if (buffer := view.buffer) and outer.is_free(buffer) and growing.get(buffer, ()) == axes:
        alone = sum(outer.view(value).buffer is buffer for value in node.inputs) == 1
        has_room = not axes or buffer.nbytes == LOOP_CAPACITY
        if alone and has_room and is_same(view, laid_out(buffer, first, axes), first.shape):
            return buffer
    buffer = outer.buffer_for(node.outputs[i])
    place = laid_out(buffer, first, axes)
    if axes or buffer.nbytes == LOOP_CAPACITY:
        outer.check_fit(place, first.shape)
    if axes:
        growing[buffer] = axes
    outer.move(first, place)
    return buffer


def _next_turn(body: Scheduler, values: Sequence[Value], places: Sequence[View], axes: Sequence[Sequence[int]]) -> None:
    """Move the carried values to their places. Any that lie in a buffer about to be overwritten are copied first."""
    buffers = [place.buffer for place in places]
    moves = [each for each in zip(values, places, axes) if not is_same(body.view(each[0]), each[1], each[0].shape)]
    sources = [body.copy(value) if body.view(value).buffer in buffers else body.view(value) for value, _, _ in moves]
    for source, (value, place, resized) in zip(sources, moves):
        if resized:
            body.check_fit(place, value.shape)
        body.move_view(source, place, value.shape)


def _save_variables(outer: Scheduler, node: Node) -> None:
    for variable in variables_used(node, "write_state") & outer.schedule.variables.keys():
        outer.evict(outer.schedule.variables[variable], node.inputs)


def _names(values: Sequence[Value], varying: Varying) -> list[str]:
    return [str(values[i].shape[axis]) for i, axis in varying]


def _assignment(named: Sequence[Value], sources: Sequence[Value], varying: Varying) -> list[Assign]:
    sizes = [number(sources[i].shape[axis]) for i, axis in varying]
    return [Assign(dict(zip(_names(named, varying), sizes)))] if varying else []
