"""A prepared graph as a list of steps over buffers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from strop.codegen.fuse import COUNTERS, fused_values, is_per_element, kernel_of
from strop.codegen.steps import StepBuilder, copy_step
from strop.ir import Dim, Graph, Node, Shape, Value, Variable, symbol
from strop.ir.dims import product
from strop.kernels import terms
from strop.kernels.loops import Loops
from strop.kernels.serial import Scan, Scatter, Sort
from strop.kernels.step import Buffer, Step, View, dense_strides
from strop.kernels.terms import carrier
from strop.kernels.views import aliased, dense_view, is_dense, shifted, unaliased
from strop.passes.layout import ALIASES
from strop.simd.target import Target


@dataclass
class Check:
    """Stop with the status of `problem` unless the flag is set."""

    flag: View
    problem: str


@dataclass
class Branch:
    flag: View
    if_true: list[Item]
    if_false: list[Item]


@dataclass
class Loop:
    """Run `body` with the symbol `counter` from 0 to `count`, while the flag is set."""

    counter: str
    count: View
    flag: View
    body: list[Item]
    stacks: list[View]  # filled a little in every turn


Item: TypeAlias = Step | Check | Branch | Loop


@dataclass
class Schedule:
    target: Target
    items: list[Item] = field(default_factory=list)
    constants: dict[Value, Buffer] = field(default_factory=dict)
    variables: dict[Variable, Buffer] = field(default_factory=dict)
    loops: int = 0


def make_schedule(graph: Graph, target: Target) -> Schedule:
    schedule = Schedule(target)
    io = [dense_view(Buffer("io", v.type.nbytes, i), v) for i, v in enumerate([*graph.inputs, *graph.outputs])]
    schedule.items = _Scheduler(schedule, graph, io[: len(graph.inputs)], io[len(graph.inputs) :]).run()
    return schedule


class _Scheduler:
    def __init__(self, schedule: Schedule, graph: Graph, inputs: Sequence[View], outputs: Sequence[View]) -> None:
        self.schedule, self.graph, self.outputs = schedule, graph, outputs
        self.fused = fused_values(graph, schedule.target)
        self.views: dict[Value, View] = dict(zip(graph.inputs, inputs))
        self.homes: dict[Value, View] = {}
        self.items: list[Item] = []
        self.layer = ""

    def run(self) -> list[Item]:
        self.place()
        for node in self.graph.nodes:
            self.layer = node.name
            if self.fused.isdisjoint(node.outputs):
                self.node(node)
        for value, destination in zip(self.graph.outputs, self.outputs):
            self.move(value, destination)
        return self.items

    def place(self) -> None:
        """From the outputs back, have each value made where an output, a concatenation or a padding wants it."""
        for value, view in zip(self.graph.outputs, self.outputs):
            self.offer(value, view)
        for node in reversed(self.graph.nodes):
            if node.op in ("concat", "pad"):
                for value, view in _parts(node, self.home(node.output)):
                    self.offer(value, view)

    def offer(self, value: Value, view: View | None) -> None:
        node = value.producer
        if node is None or view is None or value in self.homes:
            return
        if node.op in ("reshape", "transpose"):
            if is_dense(view, value.shape, value.rank - 1):
                self.homes[value] = view  # for a reshape that turns out to need a copy
            self.offer(node.inputs[0], unaliased(node, view))
        elif _is_placeable(node) and is_dense(view, value.shape, value.rank - 1):
            self.homes[value] = view

    def home(self, value: Value) -> View:
        if value not in self.homes:
            self.homes[value] = _fresh(value)
        return self.homes[value]

    def view(self, value: Value) -> View:
        if value.data is None:
            return self.views[value]
        if value not in self.schedule.constants:
            self.schedule.constants[value] = Buffer("weights", value.data.nbytes, data=value.data)
        return dense_view(self.schedule.constants[value], value)

    def copy(self, value: Value) -> View:
        destination = _fresh(value)
        self.move(value, destination)
        return destination

    def dense(self, value: Value) -> View:
        return self.view(value) if is_dense(self.view(value), value.shape) else self.copy(value)

    def move(self, value: Value, destination: View) -> None:
        self.move_view(self.view(value), destination, value.shape)

    def move_view(self, source: View, destination: View, shape: Shape) -> None:
        moves = any(a != b and dim != 1 for a, b, dim in zip(source.strides, destination.strides, shape))
        if moves or (source.buffer, source.offset) != (destination.buffer, destination.offset):
            self.add(copy_step(source, destination, shape, self.layer))

    def add(self, step: Step) -> None:
        if 0 not in step.space:
            self.items.append(step)

    def node(self, node: Node) -> None:
        if node.op in ALIASES:
            source = node.inputs[0]
            view = aliased(node, self.view(source))
            if view is None:
                view = self.home(node.output)
                if (inner := unaliased(node, view)) is None:
                    inner = (view := _fresh(node.output)).with_strides(dense_strides(source.shape))
                self.move(source, inner)
            self.views[node.output] = view
        elif node.op in COUNTERS and len(node.attrs.get("dims", ())) <= 1:
            offset, stride = (node.attrs["dims"][0], 0) if node.op == "dims" else (0, 1)
            self.views[node.output] = View(None, node.output.dtype, offset, (stride,) * node.output.rank)
        elif kernel_of(node) or is_per_element(node):
            self.views[node.output] = self.home(node.output)
            if node.output.size != 0:
                self.add(StepBuilder(self, node.output, self.home(node.output)).build())
        else:
            self.views.update({value: self.home(value) for value in node.outputs})
            getattr(self, f"_{node.op}")(node, *node.inputs)

    def _dims(self, node: Node) -> None:
        home = self.home(node.output)
        for i, dim in enumerate(node.attrs["dims"]):
            self.move_view(View(None, home.dtype, dim, ()), View(home.buffer, home.dtype, i, ()), ())

    def _store(self, node: Node, x: Value) -> None:
        self.move(x, self.home(node.output))

    def _concat(self, node: Node, *_: Value) -> None:
        for value, view in _parts(node, self.home(node.output)):
            self.move(value, view)

    def _pad(self, node: Node, x: Value, fill: Value) -> None:
        self._concat(node)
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
        views = [view.with_strides((length * columns, 1, columns)) for view in (self.home(node.output), self.dense(x))]
        self.serial(Scan(node.attrs["kind"]), (outer, columns), (length,), views)

    def _sort(self, node: Node, x: Value) -> None:
        count, length = node.attrs["count"], x.shape[-1]
        views = [self.home(node.output).with_strides((count, 0, 0)), self.dense(x).with_strides((length, 0, 0))]
        self.serial(Sort(), (product(x.shape[:-1]),), (count, length), views)

    def _scatter(self, node: Node, x: Value, indices: Value, updates: Value) -> None:
        result, width = self.home(node.output), product(x.shape[1:])
        self.move(x, result)
        views = [result.with_strides((0, 1)), self.dense(indices).with_strides((1, 0))]
        views += [self.dense(updates).with_strides((width, 1)), View(None, np.dtype(np.int64), x.shape[0], (0, 0))]
        self.serial(Scatter(node.attrs["kind"]), (indices.shape[0], width), (), views)

    def serial(self, kernel: Scan | Sort | Scatter, space: Shape, inner: Shape, views: list[View]) -> None:
        self.add(Step(kernel, space, tuple(views), terms.total(views[0].dtype), inner, layers=(self.layer,)))

    def variable(self, node: Node, value: Value) -> View:
        variable = node.attrs["variable"]
        return dense_view(self.schedule.variables.setdefault(variable, Buffer("state", variable.type.nbytes)), value)

    def _read_state(self, node: Node) -> None:
        self.move_view(self.variable(node, node.output), self.home(node.output), node.output.shape)

    def _write_state(self, node: Node, x: Value) -> None:
        self.move(x, self.variable(node, x))

    def _check(self, node: Node, flag: Value) -> None:
        self.items.append(Check(self.dense(flag), node.attrs["problem"]))

    def _if(self, node: Node, flag: Value, *captured: Value) -> None:
        inputs, outputs = [self.view(value) for value in captured], [self.home(value) for value in node.outputs]
        branches = [_Scheduler(self.schedule, graph, inputs, outputs).run() for graph in node.subgraphs]
        self.items.append(Branch(self.dense(flag), *branches))

    def _loop(self, node: Node, count: Value, running: Value, *operands: Value) -> None:
        """The body writes the next carried values aside, since it may still read the present ones."""
        body, split = node.attrs["body"], node.attrs["carried"]
        self.schedule.loops += 1
        counter = symbol(f"#loop{self.schedule.loops}", least=0)
        flag, carried = self.copy(running), [self.home(value) for value in node.outputs[:split]]
        for value, view in zip(operands, carried):
            self.move(value, view)
        inputs = [View(None, np.dtype(np.int64), counter, ()), *carried, *map(self.view, operands[split:])]
        following = [_fresh(value) for value in node.outputs[:split]]
        stacks = [self.home(value).moved(0, counter) for value in node.outputs[split:]]
        outputs = [flag, *following, *[view.with_strides(view.strides[1:]) for view in stacks]]
        inner = _Scheduler(self.schedule, body, inputs, outputs)
        inner.run()
        for value, source, destination in zip(node.outputs, following, carried):
            inner.move_view(source, destination, value.shape)
        self.items.append(Loop(str(counter), self.dense(count), flag, inner.items, stacks))


def _is_placeable(node: Node) -> bool:
    """Whether the node can write its result through any view with a dense last axis."""
    return node.op in ("concat", "pad", "read_state") or kernel_of(node) is not None or is_per_element(node)


def _fresh(value: Value) -> View:
    return dense_view(Buffer("arena", value.size * carrier(value.dtype).itemsize, shape=value.shape), value)


def _parts(node: Node, whole: View) -> Iterator[tuple[Value, View]]:
    """Where each operand of a concatenation or a padding lies in the result."""
    if node.op == "pad":
        yield node.inputs[0], shifted(whole, [before for before, _ in node.attrs["pads"]])
        return
    start: Dim = 0
    for value in node.inputs:
        yield value, whole.moved(node.attrs["axis"], start)
        start += value.shape[node.attrs["axis"]]


def items_within(item: Item) -> Iterator[Item]:
    """The item, and those in its bodies."""
    yield item
    bodies = item.body if isinstance(item, Loop) else item.if_true + item.if_false if isinstance(item, Branch) else []
    for inner in bodies:
        yield from items_within(inner)


def views_of(item: Item) -> Sequence[View]:
    if isinstance(item, Loop):
        return [item.flag, item.count, *item.stacks]
    return item.views if isinstance(item, Step) else [item.flag]
