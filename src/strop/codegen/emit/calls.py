"""Calls of kernels: one step, a thread's part of one, or a chain over bands of rows."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from strop.codegen.bands.chain import Chain, Link
from strop.codegen.emit.sharing import ALONE, Sharing, is_one
from strop.codegen.schedule.steps import copy_step
from strop.ir import Dim, Expr, symbol
from strop.ir.dims import at_least, ceil_div, product, round_up
from strop.kernels.cursor import Cursor
from strop.kernels.step import Buffer, Step, View
from strop.kernels.terms import Term
from strop.simd import Function, Index, Module, Pointer
from strop.simd.function import index_max, index_min

FIRST, COUNT, DISTANCE = symbol("#first", least=0), symbol("#count"), symbol("#distance")


class Kernels:
    """The kernels of one entry point. Each is generated once, for the first step that needs it."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.called: list[str] = []  # symbols, which the entry point sorts by item
        self._symbols: dict[Hashable, str] = {}
        self._expressions: dict[tuple[Term, Term | None], int] = {}
        self._numbers: dict[Hashable, int] = {}

    def structure(self, step: Step) -> Hashable:
        """All that a kernel may read of its step, which leaves out where the buffers lie."""
        roots = step.result, step.summand
        if roots not in self._expressions:
            self._expressions[roots] = self._numbers.setdefault(_expression(step), len(self._numbers))
        views = [(view.buffer and view.buffer.region == "weights", view.dtype, view.strides) for view in step.views]
        return step.kernel, step.space, step.inner, self._expressions[roots], *views

    def symbol(self, step: Step, names: Sequence[str]) -> str:
        """The step's kernel, which takes a place for each view and then the sizes with these names."""
        key = self.structure(step), *[(step.typical or {}).get(name) for name in names]
        if (symbol := self._symbols.get(key)) is None:
            symbol = self._symbols[key] = self._generate(step, names)
        self.called.append(symbol)
        return symbol

    def _generate(self, step: Step, names: Sequence[str]) -> str:
        target = self.module.target
        fn = Function(target, scalable=step.kernel.is_scalable(step, target))
        places = tuple(fn.pointer_parameter(view.dtype) if view.buffer else fn.parameter() for view in step.views)
        fn.sizes = {name: fn.parameter() for name in names}
        step.kernel.generate(Cursor(fn, step, places))
        return self.module.add(fn, step.kernel.describe(step, target))


def _piece(step: Step, axis: int, length: Dim) -> Step:
    """A part of an axis. If its length varies it is an argument, so that one kernel serves however the axis is cut."""
    first, name = symbol(f"#first{axis}", least=0), f"#length{axis}"
    if isinstance(length, int):
        return step.cut(axis, first, length)
    typical = {**(step.typical or {}), name: step.estimate(length)}
    return replace(step.cut(axis, first, symbol(name)), typical=typical)


def _expression(step: Step) -> Hashable:
    """The step's terms, by value. Of a float's range, kernels read only whether it has NaNs."""
    terms = step.terms()
    number: dict[Term | None, int] = {term: i for i, term in enumerate(terms)}
    return number.get(step.summand), *[
        (t.op, t.dtype, t.span.nan if t.dtype.kind == "f" else t.span, repr(t.detail), *map(number.get, t.args))
        for t in terms
    ]


@dataclass
class Caller:
    """A function that calls kernels. `start` gives the address of a buffer."""

    kernels: Kernels
    fn: Function
    start: Callable[[Buffer], Pointer]
    shifts: dict[Buffer, Index] = field(default_factory=dict)  # bytes by which windows have moved on

    def place(self, view: View, sizes: Mapping[str, Index] | None = None) -> Any:
        """The address at which a view starts, or its number if it has no buffer."""
        offset, buffer = self.fn.size(view.offset, sizes), view.buffer
        if buffer is None:
            return offset
        return (self.start(buffer) + -self.shifts.get(buffer, 0)).to(view.dtype) + offset

    def step(self, step: Step, sizes: Mapping[str, Index] | None = None) -> None:
        """Call the step's kernel, unless its space is empty. `sizes` adds to the function's own."""
        fn, step = self.fn, step.merged()
        dims = [*step.extents, *[stride for view in step.views for stride in view.strides]]
        # In the order of their use, so that kernels which differ only in the sizes' names have the same text.
        names = list({name: None for dim in dims if isinstance(dim, Expr) for name in sorted(dim.symbols)})
        kernel, size = self.kernels.symbol(step, names), product(step.space)
        with fn.when(at_least(size, 1) or fn.index(fn.size(size, sizes)) > 0):
            values = [sizes[name] if sizes and name in sizes else fn.sizes[name] for name in names]
            fn.call(f"@{kernel}", *[self.place(view, sizes) for view in step.views], *values)

    def part(self, step: Step, sharing: Sharing, part: Index) -> None:
        self._cut(step, self._positions(sharing.cuts, part), {})

    def _positions(self, cuts: Mapping[int, Dim], part: Index) -> dict[int, tuple[Index, Dim]]:
        """A part's position along each axis that is cut, and the number of parts along that axis."""
        positions = {}
        for i, (axis, count) in reversed(list(enumerate(cuts.items()))):
            outer = self.fn.index(part) / self.fn.size(count) if i else 0
            positions[axis], part = (part - outer * self.fn.size(count), count), outer
        return positions

    def _cut(self, step: Step, positions: dict[int, tuple[Index, Dim]], sizes: dict[str, Index]) -> None:
        """Call the kernel on one part. The last overlaps its neighbour where it may, so that one kernel serves all."""
        if not positions:
            return self.step(step, sizes)
        (axis, (position, count)), *others = positions.items()
        fn, extent, granule = self.fn, step.space[axis], step.kernel.granule(step, axis)
        share = round_up(ceil_div(extent, count), granule)
        first, rest = fn.index(position) * fn.size(share), extent % share

        def call(start: Index, length: Dim) -> None:
            piece, values = _piece(step, axis, length), {f"#first{axis}": start, f"#length{axis}": fn.size(length)}
            self._cut(piece, dict(others), sizes | values)

        if granule == 1 and step.kernel.overlaps and (not isinstance(extent, int) or -extent % share * 16 <= extent):
            with fn.when(first < fn.size(extent)):
                call(index_min(first, fn.size(extent - share)), share)
            return
        with fn.when(first + fn.size(share) <= fn.size(extent)), fn.when(at_least(share, 1) or fn.size(share) > 0):
            call(first, share)
        if rest != 0:
            with fn.when(first.equals(fn.size(extent - rest))), fn.when(at_least(rest, 1) or fn.size(rest) > 0):
                call(fn.size(extent - rest), rest)

    def chain(self, chain: Chain, sharing: Sharing = ALONE, part: Index = 0, follows: Index = 0) -> None:
        """Run a part of a chain, band by band.

        `follows` is 1 if this thread has just done the part before, whose last rows its windows may still hold.
        """
        fn, last, positions = self.fn, chain.links[-1], self._positions(sharing.cuts, part)

        def span(axis: int) -> tuple[Index, Index]:
            position, count = positions.get(axis, (0, 1))
            share = fn.size(ceil_div(last.step.space[axis], count))
            return position * share, index_min((position + 1) * share, fn.size(last.step.space[axis]))

        (start, stop), images = span(last.axis), list(map(span, last.image_axes))
        carries = list(sharing.cuts) == [last.axis] and sharing.parts != sharing.threads
        lead = chain.lead * (1 - follows * fn.size(is_one(product(last.images)))) if carries else chain.lead
        with fn.when(isinstance(start, int) or start < index_max(stop, 1)):
            for offsets in fn.nest([end - first for first, end in images]):
                image = [first + offset for (first, _), offset in zip(images, offsets)]
                for t in fn.loop(stop, start - lead, band := fn.size(chain.band)):
                    self._bands(chain, image, start, t, end := index_min(t + band, stop))
                    with fn.when(fn.index(end) < (fn.size(last.rows) if carries else stop)):
                        self._slide(chain, end - t)

    def _bands(self, chain: Chain, image: Sequence[Index], start: Index, t: Index, stop: Index) -> None:
        """Take the last step from row `t` to `stop`, in a part that begins at `start`."""
        fn = self.fn
        for buffer, row_buffer in chain.row_buffers.items():
            self.shifts[buffer] = (t * row_buffer.reach.slope + row_buffer.kept) * fn.size(row_buffer.row_bytes)
        for link in chain.links:
            slope, low, high = link.reach.slope, fn.size(link.reach.low), fn.size(link.reach.high)
            first = index_max(index_max(t * slope + high, start * slope + low), 0)
            end = index_min(stop * slope + high, fn.size(link.rows))
            with fn.when(fn.index(first) < end):
                self._band(link, image, first, end - first)
        self.shifts.clear()

    def _band(self, link: Link, image: Sequence[Index], first: Index, count: Index) -> None:
        step, sizes = (
            link.step.cut(link.axis, FIRST, 1 if link.rows == 1 else COUNT),
            {"#first": first, "#count": count},
        )
        for axis, index in zip(link.image_axes, image):
            step, sizes[f"#image{axis}"] = step.cut(axis, symbol(f"#image{axis}", least=0), 1), index
        self.step(step, sizes)

    def _slide(self, chain: Chain, rows: Index) -> None:
        """Move the rows that the next band needs to the top of each window, in pieces that do not overlap."""
        fn = self.fn
        for buffer, row_buffer in chain.row_buffers.items():
            if row_buffer.halo:
                top, row = View(buffer, np.dtype(np.uint8), FIRST, (1,)), fn.size(row_buffer.row_bytes)
                distance, total = rows * row_buffer.reach.slope * row, row_buffer.halo * row
                for done in fn.loop(total, 0, distance):
                    sizes = {"#first": done, "#distance": distance, "#count": index_min(distance, total - done)}
                    self.step(copy_step(replace(top, offset=FIRST + DISTANCE), top, (COUNT,)), sizes)
