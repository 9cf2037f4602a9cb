"""Results that take over the buffer of an operand which is no longer needed, so that only what changes is written."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from strop.codegen.schedule.items import Unshared
from strop.codegen.schedule.places import Places, Schedule, is_same, laid_out
from strop.codegen.schedule.steps import copy_step
from strop.ir import Dim, Graph, Node, Value, Variable
from strop.kernels.step import View
from strop.kernels.views import dense_view, is_dense, shifted
from strop.passes.layout import ALIASES


def to_update(places: Places, x: Value, result: Value) -> View:
    """Dense memory that holds `x` and is to hold `result`."""
    view = places.view(x)
    if result in places.homes and is_same(view, places.homes[result], x.shape):
        return places.homes[result]
    if places.is_free(view.buffer) and is_dense(view, x.shape):
        return view
    home = places.home(result)
    move_once(places, x, home, result)
    return home


def move_once(places: Places, x: Value, destination: View, result: Value) -> None:
    """Copy `x` to the start of `result`, unless they are an input and an output that the caller gave one array for."""
    view = places.view(x)
    shareable = _is_whole_io(view, x) and _is_whole_io(destination, result) and not places.living_in(view.buffer)
    if shareable and x.size != 0:
        step = copy_step(view, destination, x.shape, places.layer)
        places.items.append(Unshared(replace(step, typical=places.schedule.typical)))
    else:
        places.move(x, destination)


def _is_whole_io(view: View, x: Value) -> bool:
    buffer = view.buffer
    whole = buffer and buffer.region == "io" and buffer.nbytes == x.type.nbytes and view.offset == 0
    return bool(whole and is_dense(view, x.shape))


def to_join(places: Places, node: Node) -> View | None:
    """A place for a concatenation in which its first part already lies: to extend it, or to replace some of it."""
    first, result = node.inputs[0], node.output
    view = places.view(first)
    if (buffer := view.buffer) is None or buffer not in places.owned or result in places.homes:
        return None
    if places.schedule.growing.get(buffer) == (node.attrs["axis"],):
        whole = laid_out(buffer, result, [node.attrs["axis"]])
        undisturbed = all(_is_part_of(value, first) for value in places.living_in(buffer))
        if not (undisturbed and is_same(view, whole, first.shape) and _may_be_carried(places.graph, result)):
            return None
        places.check_fit(whole, result.shape)
        return whole
    if buffer in places.schedule.growing or buffer.nbytes != result.type.nbytes or not places.is_free(buffer):
        return None
    whole = dense_view(buffer, result)
    return whole if is_same(view, whole, first.shape) else None


def parts_of(node: Node, whole: View, schedule: Schedule) -> Iterator[tuple[Value, View]]:
    """Where each operand of a concatenation or a padding lies in the result."""
    if node.op == "pad":
        yield node.inputs[0], shifted(whole, [before for before, _ in node.attrs["pads"]])
        return
    start: Dim = 0
    for value in node.inputs:
        yield value, whole.moved(node.attrs["axis"], start)
        start = schedule.short(start + value.shape[node.attrs["axis"]])


def _is_part_of(value: Value, whole: Value) -> bool:
    while value is not whole and value.producer and value.op in ALIASES:
        value = value.producer.inputs[0]
    return value is whole


def _may_be_carried(graph: Graph, value: Value) -> bool:
    """Whether a loop may keep this value. A temporary extension must not take the place of the one that it keeps."""
    reached = {value}
    for node in graph.nodes:
        if node.op == "concat" and node.inputs[0] in reached:
            reached.add(node.output)
        elif node.subgraphs and not reached.isdisjoint(node.inputs):
            return True
    return not reached.isdisjoint(graph.outputs)


def variables_used(node: Node, *ops: str) -> set[Variable]:
    """The variables that nodes of these kinds use, in this node and its bodies."""
    return {each.attrs["variable"] for each in Graph([], [], [node]).walk() if each.op in ops}


def is_replaced_next(graph: Graph, position: int) -> bool:
    """Whether the variable that is read at `position` is written whole before anything else looks at it."""
    variable = graph.nodes[position].attrs["variable"]
    users = (node for node in graph.nodes[position + 1 :] if node.subgraphs or "variable" in node.attrs)
    user = next((node for node in users if variable in variables_used(node, "read_state", "write_state")), None)
    return user is not None and user.op == "write_state"
