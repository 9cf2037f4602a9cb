"""Where the values of one graph lie while it is scheduled, and which of those places may be overwritten."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from strop.codegen.schedule.fuse import fused_values
from strop.codegen.schedule.items import Check, Item, number
from strop.codegen.schedule.steps import copy_step
from strop.ir import Dim, Expr, Graph, Shape, Value, Variable, symbol
from strop.ir.dims import at_least, estimate, product
from strop.ir.inner import LOOP_CAPACITY, MISJUDGED, OVER_CAPACITY, inner_symbols, upper_bound
from strop.ir.names import InnerName, LocalName
from strop.kernels.step import Buffer, Step, View
from strop.kernels.terms import carrier
from strop.kernels.views import dense_view, is_dense
from strop.simd.target import Target

FEW_SYMBOLS = 8


@dataclass
class Schedule:
    target: Target
    typical: dict[str, int]
    loads_scalars: bool  # see `scalars`
    items: list[Item] = field(default_factory=list)
    constants: dict[Value, Buffer] = field(default_factory=dict)
    variables: dict[Variable, Buffer] = field(default_factory=dict)
    growing: dict[Buffer, tuple[int, ...]] = field(default_factory=dict)  # the axes along which loops resize each
    loops: int = 0
    names: dict[Dim, Dim] = field(default_factory=dict)  # a symbol for each long size, in the order of their making

    def short(self, dim: Dim) -> Dim:
        """`dim`, or a symbol for it if it has many. Or each part of a long concatenation would take them all."""
        if not isinstance(dim, Expr) or len(dim.symbols) <= FEW_SYMBOLS:
            return dim
        if dim not in self.names:
            if not at_least(dim, 0) or not all(self._is_known_at_entry(name) for name in dim.symbols):
                return dim
            name = LocalName(f"#sum{len(self.names)}")
            self.typical[name] = estimate(dim, self.typical)
            self.names[dim] = symbol(name, least=int(dim.bounds[0]))
        return self.names[dim]

    def shortened(self, view: View) -> View:
        return replace(view, offset=self.short(view.offset), strides=tuple(map(self.short, view.strides)))

    def _is_known_at_entry(self, name: str) -> bool:
        """Inner sizes and the counters of loops are not."""
        return name in self.typical if isinstance(name, LocalName) else not isinstance(name, InnerName)


class Places:
    """The views of one graph's values.

    `owned` are the buffers that no enclosing graph will read again, except through this one's results.
    """

    def __init__(self, schedule: Schedule, graph: Graph, inputs: Sequence[View], owned: Iterable[Buffer] = ()) -> None:
        self.schedule, self.graph, self.owned = schedule, graph, set(owned)
        self.fused = fused_values(graph, schedule.target)
        self.views: dict[Value, View] = dict(zip(graph.inputs, inputs))
        self.homes: dict[Value, View] = {}  # where values are to be made
        self.items: list[Item] = []
        self.layer, self.position = "", 0  # of the node being scheduled
        self.last_read = _last_reads(graph, self.fused)

    def view(self, value: Value) -> View:
        if value.data is None:
            return self.views[value]
        if value not in self.schedule.constants:
            self.schedule.constants[value] = Buffer("weights", value.data.nbytes, data=value.data)
        return dense_view(self.schedule.constants[value], value)

    def home(self, value: Value) -> View:
        if value not in self.homes:
            self.homes[value] = self.fresh(value)
        return self.homes[value]

    def fresh(self, value: Value) -> View:
        view = dense_view(self.buffer_for(value), value)
        if view.buffer and view.buffer.nbytes == LOOP_CAPACITY:
            self.check_fit(view, value.shape)
        return view

    def buffer_for(self, value: Value) -> Buffer:
        most = upper_bound(value.size * carrier(value.dtype).itemsize)
        buffer = Buffer("arena", LOOP_CAPACITY if most is None else most, shape=value.shape)
        self.owned.add(buffer)
        return buffer

    def check_fit(self, view: View, shape: Shape) -> None:
        """Add checks that a tensor of this shape fits the view's buffer.

        They go axis by axis and divide, since a product of sizes that come from data could overflow.
        """
        assert view.buffer
        sizes = [dim for dim in shape if inner_symbols([dim])]
        unit, space = product(dim for dim in shape if dim not in sizes) * view.dtype.itemsize, view.buffer.nbytes
        for dim in (sizes or [1]) if unit != 0 else ():
            if not at_least(spare := space // unit - dim, 0):
                self.items.append(Check(number(spare), OVER_CAPACITY if space == LOOP_CAPACITY else MISJUDGED))
            unit *= dim

    def copy(self, value: Value) -> View:
        destination = self.fresh(value)
        self.move(value, destination)
        return destination

    def dense(self, value: Value) -> View:
        return self.view(value) if is_dense(self.view(value), value.shape) else self.copy(value)

    def move(self, value: Value, destination: View) -> None:
        self.move_view(self.view(value), destination, value.shape)

    def move_view(self, source: View, destination: View, shape: Shape) -> None:
        if not is_same(source, destination, shape):
            self.add(copy_step(source, destination, shape, self.layer))

    def add(self, step: Step) -> None:
        if 0 not in step.space:
            schedule = self.schedule
            space, views = tuple(map(schedule.short, step.space)), tuple(map(schedule.shortened, step.views))
            self.items.append(replace(step, space=space, views=views, typical=schedule.typical))

    def living_in(self, buffer: Buffer | None) -> list[Value]:
        """The values in the buffer that are read after this node."""
        inside = [value for value, view in self.views.items() if view.buffer is buffer]
        return [value for value in inside if self.last_read.get(value, -1) > self.position]

    def is_free(self, buffer: Buffer | None) -> bool:
        """Whether this node may overwrite the buffer."""
        return buffer in self.owned and not self.living_in(buffer)

    def evict(self, buffer: Buffer, needed_now: Iterable[Value] = ()) -> None:
        """Before a variable is overwritten, move what is still needed of it to the arena."""
        needed = [*self.living_in(buffer), *[x for x in needed_now if self.view(x).buffer is buffer]]
        if needed:
            whole = self.view(needed[0])
            whole, count = replace(whole, offset=0, strides=(1,)), buffer.nbytes // whole.dtype.itemsize
            spare = Buffer("arena", buffer.nbytes, shape=(count,))
            self.move_view(whole, replace(whole, buffer=spare), (count,))
            self.views.update({value: replace(self.views[value], buffer=spare) for value in needed})


def is_same(first: View, second: View, shape: Shape) -> bool:
    """Whether two views of this shape show the same elements."""
    strides = all(a == b or dim == 1 for a, b, dim in zip(first.strides, second.strides, shape))
    return strides and (first.buffer, first.offset) == (second.buffer, second.offset)


def laid_out(buffer: Buffer, value: Value, outermost: Sequence[int]) -> View:
    """A dense view with some axes first in memory, so that elements stay in place as the first of those grows."""
    order = [*outermost, *[axis for axis in range(value.rank) if axis not in outermost]]
    strides: list[Dim] = [
        product(value.shape[later] for later in order[order.index(axis) + 1 :]) for axis in range(value.rank)
    ]
    return dense_view(buffer, value).with_strides(strides)


def _last_reads(graph: Graph, fused: set[Value]) -> dict[Value, int]:
    """The position of the last node that reads each value. The operands of a fused value are read when it is."""
    last = dict.fromkeys(graph.outputs, len(graph.nodes))
    for position, node in reversed(list(enumerate(graph.nodes))):
        moment = position if fused.isdisjoint(node.outputs) else last.get(node.output, position)
        last.update({value: max(last.get(value, 0), moment) for value in node.inputs})
    return last
