"""A prepared graph as a list of steps over buffers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from strop.codegen.schedule import control, in_place
from strop.codegen.schedule.fuse import COUNTERS, is_per_element, kernel_of
from strop.codegen.schedule.items import Assign, Check, number
from strop.codegen.schedule.places import Places, Schedule, is_same
from strop.codegen.schedule.scalars import learned_scalars, reading_scalars
from strop.codegen.schedule.steps import StepBuilder
from strop.ir import Dim, Graph, Node, Shape, Value
from strop.ir.dims import product
from strop.ir.inner import MISJUDGED, inner_symbols
from strop.kernels import terms
from strop.kernels.loops.general import Loops
from strop.kernels.loops.serial import Scan, Scatter, Sort
from strop.kernels.step import Buffer, Step, View, dense_strides
from strop.kernels.views import aliased, dense_view, is_dense, unaliased
from strop.operators.registry import constant
from strop.passes.layout import ALIASES
from strop.passes.rewrite import made_by
from strop.simd.target import Target


def make_schedule(
    graph: Graph, target: Target, typical: Mapping[str, int] | None = None, loads_scalars: bool = False
) -> Schedule:
    schedule = Schedule(target, dict(typical or {}), loads_scalars)
    io = [dense_view(Buffer("io", v.type.nbytes, i), v) for i, v in enumerate([*graph.inputs, *graph.outputs])]
    inputs, outputs = io[: len(graph.inputs)], io[len(graph.inputs) :]
    scheduler = Scheduler(schedule, graph, inputs)
    scheduler.run(outputs)
    for value, destination in zip(graph.outputs, outputs):
        scheduler.move(value, destination)
    schedule.items = scheduler.items
    return schedule


class Scheduler(Places):
    def run(self, homes: Sequence[View | None]) -> None:
        """Compute the outputs: at `homes` where that is free, and else anywhere."""
        self.place(homes)
        for position, node in enumerate(self.graph.nodes):
            self.position, self.layer = position, node.name
            if self.fused.isdisjoint(node.outputs):
                self.node(node)

    def nested(
        self, graph: Graph, inputs: Sequence[View], homes: Sequence[View | None], owned: Iterable[Buffer]
    ) -> Scheduler:
        body = Scheduler(self.schedule, graph, inputs, owned)
        body.run(homes)
        return body

    def place(self, homes: Sequence[View | None]) -> None:
        """From the outputs back, have each value made where an output, a concatenation or a padding wants it."""
        uses = Counter([*self.graph.outputs, *[value for node in self.graph.nodes for value in node.inputs]])
        for value, view in zip(self.graph.outputs, homes):
            self.offer(value, view)
        for node in reversed(self.graph.nodes):
            if node.op in ("concat", "pad") and not inner_symbols(_joined_sizes(node)):
                for value, view in in_place.parts_of(node, self.home(node.output), self.schedule):
                    self.offer(value, view)
            elif node.op == "scatter" and _is_private(node.inputs[0], uses):
                self.offer(node.inputs[0], self.homes.get(node.output))

    def offer(self, value: Value, view: View | None) -> None:
        node = value.producer
        if node is None or view is None or value in self.homes or inner_symbols([view.offset, *view.strides]):
            return
        if node.op in ("reshape", "transpose"):
            if is_dense(view, value.shape, value.rank - 1):
                self.homes[value] = view  # for a reshape that turns out to need a copy
            self.offer(node.inputs[0], unaliased(node, view))
        elif _writes_through(node, value.shape, view):
            self.homes[value] = view

    def node(self, node: Node) -> None:
        if node.op in ALIASES:
            source = node.inputs[0]
            view = aliased(node, self.view(source))
            if view is None:
                view = self.home(node.output)
                if (inner := unaliased(node, view)) is None:
                    inner = (view := self.fresh(node.output)).with_strides(dense_strides(source.shape))
                self.move(source, inner)
            self.views[node.output] = view
        elif node.op in COUNTERS and len(node.attrs.get("dims", ())) <= 1:
            offset, stride = (node.attrs["dims"][0], 0) if node.op == "dims" else (0, 1)
            self.views[node.output] = View(None, node.output.dtype, offset, (stride,) * node.output.rank)
        elif kernel_of(node) or is_per_element(node):
            self.views[node.output] = self.home(node.output)
            if node.output.size != 0:
                self.add(self.with_scalars_in_memory(StepBuilder(self, node.output, self.home(node.output)).build()))
        else:
            _HANDLERS[node.op](self, node, *node.inputs)

    def with_scalars_in_memory(self, step: Step) -> Step:
        if not self.schedule.loads_scalars or not (scalars := learned_scalars(step)):
            return step
        view = self.view(constant([term.detail for term in scalars], np.float32))
        views = (*step.views, view.with_strides([0] * len(step.extents)))
        return replace(reading_scalars(step, scalars, len(step.views)), views=views)

    def result(self, node: Node) -> View:
        self.views[node.output] = self.home(node.output)
        return self.views[node.output]

    def _dims(self, node: Node) -> None:
        home = self.result(node)
        for i, dim in enumerate(node.attrs["dims"]):
            self.move_view(View(None, home.dtype, dim, ()), View(home.buffer, home.dtype, i, ()), ())

    def _store(self, node: Node, x: Value) -> None:
        self.move(x, self.result(node))

    def _concat(self, node: Node, *_: Value) -> None:
        whole = self.views[node.output] = in_place.to_join(self, node) or self.home(node.output)
        wanted = in_place.parts_of(node, whole, self.schedule)
        parts = [(x, view) for x, view in wanted if not is_same(self.view(x), view, x.shape)]
        sources = [self.apart_from(whole, x) for x, _ in parts]
        for source, (x, view) in zip(sources, parts):
            self.move_view(source, view, x.shape)

    def apart_from(self, written: View, x: Value) -> View:
        """`x`, where writes to the other view cannot disturb it."""
        return self.copy(x) if self.view(x).buffer is written.buffer else self.view(x)

    def _pad(self, node: Node, x: Value, fill: Value) -> None:
        in_place.move_once(self, *next(in_place.parts_of(node, self.result(node), self.schedule)), node.output)
        view, shape = self.home(node.output), list(node.output.shape)  # the last axis may have a gap left unfilled
        for axis, (before, after) in enumerate(node.attrs["pads"]):
            for start, count in ((0, before), (before + x.shape[axis], after)):
                self.fill(view.moved(axis, start), (*shape[:axis], count, *shape[axis + 1 :]), fill)
            view, shape[axis] = view.moved(axis, before), x.shape[axis]

    def fill(self, view: View, shape: Shape, fill: Value) -> None:
        if fill.data is None:
            self.move_view(self.view(fill).with_strides((0,) * len(shape)), view, shape)
        else:
            number = terms.constant(fill.data.view(view.dtype), view.dtype)
            self.add(Step(Loops(), shape, (view,), number, layers=(self.layer,)))

    def _scan(self, node: Node, x: Value) -> None:
        axis = node.attrs["axis"]
        outer, length, columns = product(x.shape[:axis]), x.shape[axis], product(x.shape[axis + 1 :])
        views = [view.with_strides((length * columns, 1, columns)) for view in (self.result(node), self.dense(x))]
        self.serial(Scan(node.attrs["kind"]), (outer, columns), (length,), views)

    def _sort(self, node: Node, x: Value) -> None:
        count, length = node.attrs["count"], x.shape[-1]
        views = [self.result(node).with_strides((count, 0, 0)), self.dense(x).with_strides((length, 0, 0))]
        self.serial(Sort(), (product(x.shape[:-1]),), (count, length), views)

    def _scatter(self, node: Node, x: Value, indices: Value, updates: Value) -> None:
        shared = self.view(x).buffer
        rows, new = (self.copy(y) if self.view(y).buffer is shared else self.dense(y) for y in (indices, updates))
        self.views[node.output], width = in_place.to_update(self, x, node.output), product(x.shape[1:])
        views = [self.views[node.output].with_strides((0, 1)), rows.with_strides((1, 0))]
        views += [new.with_strides((width, 1)), View(None, np.dtype(np.int64), x.shape[0], (0, 0))]
        self.serial(Scatter(node.attrs["kind"]), (indices.shape[0], width), (), views)

    def serial(self, kernel: Scan | Sort | Scatter, space: Shape, inner: Shape, views: list[View]) -> None:
        self.add(Step(kernel, space, tuple(views), terms.total(views[0].dtype), inner, layers=(self.layer,)))

    def variable(self, node: Node, value: Value) -> View:
        variable = node.attrs["variable"]
        return dense_view(self.schedule.variables.setdefault(variable, Buffer("state", variable.type.nbytes)), value)

    def _read_state(self, node: Node) -> None:
        view = self.views[node.output] = self.variable(node, node.output)
        if view.buffer and in_place.is_replaced_next(self.graph, self.position):
            self.owned.add(view.buffer)

    def _write_state(self, node: Node, x: Value) -> None:
        view = self.variable(node, x)
        assert view.buffer
        self.owned.discard(view.buffer)
        if not is_same(self.view(x), view, x.shape):
            self.evict(view.buffer, [x])
            self.move(x, view)

    def _check(self, node: Node, flag: Value) -> None:
        self.items.append(Check(self.dense(flag), node.attrs["problem"]))

    def _assume(self, node: Node) -> None:
        self.items.append(Check(number(node.attrs["margin"]), MISJUDGED))

    def _measure(self, node: Node, x: Value) -> None:
        self.items.append(Assign({node.attrs["name"]: self.view(x)}))

    def _spill(self, node: Node, x: Value) -> None:
        self.check_fit(home := self.result(node), x.shape)
        self.move(x, home.with_strides(dense_strides(x.shape)))

    def _if(self, node: Node, *_: Value) -> None:
        control.branch(self, node)

    def _loop(self, node: Node, *_: Value) -> None:
        control.loop(self, node)


# For the primitives that are not one step with a kernel.
_HANDLERS: dict[str, Callable[..., None]] = {
    "dims": Scheduler._dims,
    "store": Scheduler._store,
    "concat": Scheduler._concat,
    "pad": Scheduler._pad,
    "scan": Scheduler._scan,
    "sort": Scheduler._sort,
    "scatter": Scheduler._scatter,
    "read_state": Scheduler._read_state,
    "write_state": Scheduler._write_state,
    "check": Scheduler._check,
    "assume": Scheduler._assume,
    "measure": Scheduler._measure,
    "spill": Scheduler._spill,
    "if": Scheduler._if,
    "loop": Scheduler._loop,
}


def _writes_through(node: Node, shape: Shape, view: View) -> bool:
    """Whether the view is dense along the axis that the node's vectors will lie along."""
    moved = made_by(node.inputs[0], "transpose") if node.op == "window" else None
    if moved and moved.attrs["order"] == (0, 2, 3, 1) and moved.inputs[0].producer is None and view.strides[2] == 1:
        return True  # a channels-first input is pooled where it lies, along its rows
    return _is_placeable(node) and is_dense(view, shape, 0 if node.op == "scatter" else len(shape) - 1)


def _is_placeable(node: Node) -> bool:
    """Whether the node can write its result through a view that it is given."""
    return node.op in ("concat", "pad", "scatter", "spill") or kernel_of(node) is not None or is_per_element(node)


def _joined_sizes(node: Node) -> list[Dim]:
    """The sizes that decide where the parts lie. If any is inner, `in_place.to_join` chooses the place."""
    values = [node.output, *node.inputs] if node.op == "concat" else [node.output]
    return [dim for value in values for dim in value.shape]


def _is_private(value: Value, uses: Counter[Value]) -> bool:
    """Whether one node alone reads the value, or any that it is a view of."""
    while uses[value] == 1 and value.producer and value.op in ALIASES:
        value = value.producer.inputs[0]
    return uses[value] == 1
