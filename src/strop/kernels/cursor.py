"""A position in a step's index space, from which a kernel loads, evaluates and stores vectors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.ir.dims import Dim
from strop.kernels.instructions import compute
from strop.kernels.step import Step
from strop.kernels.terms import TOTAL, Term
from strop.simd import Function, Index, Vec, join, portable, select

NEAR = 4  # up to this stride, whole vectors are loaded and their lanes picked


@dataclass(frozen=True)
class Lanes:
    """`width` neighbours along `axis`, of which only the first `count` exist, if that is given.

    With an `order`, terms are evaluated with that neighbour in each lane.
    """

    axis: int | None = None
    width: int = 1
    count: Index | None = None
    order: tuple[int, ...] = ()

    def ordered(self, x: Vec) -> Vec:
        return x.shuffle(self.order) if self.order and x.lanes > 1 else x

    def natural(self, x: Vec) -> Vec:
        return x.shuffle(np.argsort(self.order).tolist()) if self.order and x.lanes > 1 else x


SCALAR = Lanes()
Known = dict[Term, Vec]


@dataclass(slots=True)
class Cursor:
    fn: Function
    step: Step
    places: tuple[Any, ...]  # for each view a pointer, or a number if it has no buffer

    def moved(self, axis: int | None, count: Index) -> Cursor:
        if axis is None or (isinstance(count, int) and count == 0):
            return self
        places = list(self.places)
        for i, view in enumerate(self.step.views):
            stride = view.strides[axis]
            if type(stride) is not int:
                places[i] += count * self.fn.size(stride)
            elif stride:
                places[i] += count * stride
        return Cursor(self.fn, self.step, tuple(places))

    def nest(self, axes: Iterable[int], runs: bool = True) -> Iterable[Cursor]:
        """Loop over whole axes. A step with an empty space is never called, but an inner axis may be empty."""
        chosen = list(axes)
        for position in self.fn.nest([self.fn.size(self.step.extents[axis]) for axis in chosen], runs):
            yield self.at(zip(chosen, position))

    def at(self, position: Iterable[tuple[int, Index]]) -> Cursor:
        cursor = self
        for axis, count in position:
            cursor = cursor.moved(axis, count)
        return cursor

    def stride(self, view: int, axis: int | None) -> Dim:
        return 0 if axis is None else self.step.views[view].strides[axis]

    def varying(self, *axes: int | None) -> frozenset[int]:
        """The views that change along any of these axes, and the total."""
        views = range(len(self.step.views))
        return frozenset([TOTAL, *[view for view in views if any(self.stride(view, axis) != 0 for axis in axes)]])

    def hoist(self, term: Term, varying: frozenset[int], lanes: Lanes = SCALAR) -> Known:
        """Evaluate now the parts of `term` that read none of the `varying` views."""
        known: Known = {}
        for each in term.walk():
            if each.reads.isdisjoint(varying):
                self.evaluate(each, lanes, known)
        return known

    def evaluate(self, term: Term, lanes: Lanes, known: Known) -> Vec:
        """The term's value here; a scalar if it is the same in all lanes. What it computes is added to `known`."""
        if term not in known:
            args = [self.evaluate(arg, lanes, known) for arg in term.args]
            if term.op == "constant":
                known[term] = self.fn.constant(term.detail, term.dtype)
            elif term.op == "scalar":
                known[term] = (self.places[term.detail[0]] + term.detail[1]).load_unchanging()
            elif term.op == "load":
                known[term] = lanes.ordered(self.load(term.detail, lanes))
            elif term.op == "gather":
                view, length = term.detail
                by_lane = lanes if self.stride(view, lanes.axis) != 0 else SCALAR
                known[term] = by_lane.ordered(self._gather(view, length, by_lane.natural(args[0]), lanes))
            else:
                known[term] = compute(term, args)
        return known[term]

    def finish(self, lanes: Lanes, known: Mapping[Term, Vec], total: Vec | None = None) -> Vec:
        """The step's result here."""
        totals = {term: total for term in self.step.result.walk() if term.op == "total" and total is not None}
        return self.evaluate(self.step.result, lanes, {**totals, **known}).splat(lanes.width)

    def load(self, view: int, lanes: Lanes, skip: Index = 0) -> Vec:
        fn, place, dtype = self.fn, self.places[view] + skip, self.step.views[view].dtype
        stride = self.stride(view, lanes.axis) if lanes.width > 1 else 0
        if self.step.views[view].buffer is None:
            first = fn.index(place).to(dtype)
            return first if stride == 0 else first + self._lane_offsets(stride, lanes, dtype)
        if stride in (0, 1):
            return place.load() if stride == 0 else place.load(lanes.width, lanes.count)
        if fn.scalable or isinstance(lanes.count, Vec):
            return self._gather(view, None, fn.index(skip), lanes)
        count = lanes.count or lanes.width
        if isinstance(stride, int) and abs(stride) <= NEAR and count == lanes.width:
            return _load_near(place, stride, count)
        return join([(place + i * fn.size(stride)).load() for i in range(count)]).part(0, lanes.width)

    def store(self, value: Vec, lanes: Lanes) -> None:
        stride, value = self.stride(0, lanes.axis), lanes.natural(value)
        if stride == 1 or lanes.width == 1:
            self.places[0].store(value, lanes.count)
            return
        count = lanes.width if lanes.count is None else lanes.count
        for i in range(count if isinstance(count, int) else lanes.width):
            with self.fn.when(count > i):
                (self.places[0] + i * self.fn.size(stride)).store(value.lane(i))

    def store_interleaved(self, rows: Sequence[Vec]) -> None:
        """Lane 0 of every row, then lane 1 of every row, and so on, side by side."""
        width, whole = rows[0].lanes, join(rows)
        picks = [row * width + lane for lane in range(width) for row in range(len(rows))]
        for start in range(0, len(picks), width):
            (self.places[0] + start).store(whole.shuffle(picks[start : start + width]))

    def _lane_offsets(self, stride: Dim, lanes: Lanes, dtype: np.dtype) -> Vec:
        return self.fn.lane_numbers(lanes.width, dtype) * self.fn.index(self.fn.size(stride)).to(dtype)

    def _gather(self, view: int, length: int | None, positions: Vec, lanes: Lanes) -> Vec:
        stride = self.stride(view, lanes.axis) if lanes.width > 1 else 0
        if positions.lanes == 1 and (stride in (0, 1) or not (self.fn.scalable or isinstance(lanes.count, Vec))):
            return self.load(view, lanes, positions.to(self.fn.target.index))
        if stride != 0:
            positions, length = positions + self._lane_offsets(stride, lanes, positions.dtype), None
        if lanes.count is not None:
            positions = select(portable.first_lanes(positions, lanes.width, lanes.count), positions, 0)
        table = self.places[view]
        if table.dtype == bool:
            return self.fn.target.gather(table.to(np.uint8), positions, length).differs(0)
        return self.fn.target.gather(table, positions, length)


def _load_near(place: Any, stride: int, width: int) -> Vec:
    """Every `stride`th element, from whole vectors that stay between the first element and the last."""
    low, length = min(0, stride * (width - 1)), abs(stride) * (width - 1) + 1
    starts = [min(start, length - width) for start in range(0, length, width)]
    whole = join([(place + (low + start)).load(width) for start in starts])
    offsets = [lane * stride - low for lane in range(width)]
    return whole.shuffle([offset // width * width + offset - starts[offset // width] for offset in offsets])
