"""The general kernel: an expression at each index, optionally reduced over inner axes.

It serves elementwise chains, copies, transposes, gathers, pooling and reductions, and picks the axis to lay
along the vector from the strides that it finds.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from strop.ir import Node, symbol
from strop.ir.dims import Dim, at_least, is_static, product
from strop.kernels.cursor import NEAR, SCALAR, Cursor, Known, Lanes
from strop.kernels.instructions import cost
from strop.kernels.kernel import Builder, Kernel, Strides
from strop.kernels.long_sums import SHORT_RUN, Compensated
from strop.kernels.loops import strategies
from strop.kernels.loops.nan_watch import NanWatch
from strop.kernels.step import Step
from strop.kernels.tiling import full_tiles, next_power, sweep, tiles
from strop.kernels.views import windows
from strop.operators.primitives.reduction import identity
from strop.simd import Index, Vec, portable, select
from strop.simd.function import index_min
from strop.simd.target import Target
from strop.simd.vector import transposed

UNROLLED = 16  # inner indices up to which a reduction has no loop

VECTORS = 4  # per iteration of light work, each with an accumulator. `strop kernels bench` ranks the choices.


@dataclass(frozen=True)
class Loops(Kernel):
    """`vectors` per iteration, their `lanes` and the `accumulators` are chosen from the step unless they are given."""

    kind: str = ""  # the reduction, if any
    vectors: int = 0
    accumulators: int = 0
    lanes: int = 0
    strategy: str = ""  # one of those in `kernels.loops.strategies`
    merges_inner = True
    fuses_operand = True

    def lay_out(self, step: Builder, node: Node) -> Strides:
        """Lay out a `reduce` or a `window`. Those primitives have their own types and meanings."""
        (x,), attrs = node.inputs, node.attrs
        if node.op == "window":
            step.start(self, node.output.shape, attrs["size"])
            step.summand(x, lambda strides: windows(strides, attrs["strides"], attrs["dilations"]))
        else:
            axes = attrs["axes"]
            step.start(self, node.output.shape, [x.shape[axis] for axis in axes])
            step.summand(x, lambda s: [0 if i in axes else n for i, n in enumerate(s)] + [s[axis] for axis in axes])
        return tuple

    def describe(self, step: Step, target: Target) -> str:
        family = self.kind or {"load": "copy", "constant": "fill"}.get(step.result.op, "map")
        return f"{step.views[0].dtype.name}_{family}_u{_Layout(self, step, target).block}"

    def cycles(self, step: Step, target: Target) -> float:
        layout = _Layout(self, step, target)
        return step.estimate(product(step.extents)) * layout.cost(layout.axis) / 2

    def is_scalable(self, step: Step, target: Target) -> bool:
        """Strides and transposes move lanes by position, which needs a fixed width."""
        layout = _Layout(self, step, target) if target.scalable else None
        return bool(layout and layout.axis is not None and layout.rows is None and layout.is_contiguous(layout.axis))

    def generate(self, at: Cursor) -> None:
        at = replace(at, step=strategies.rewritten(at.step, self.strategy))
        step, layout = at.step, _Layout(self, at.step, at.fn.target)
        kept = [axis for axis in range(len(step.space)) if axis not in (layout.axis, layout.rows)]
        for here in at.nest(kept):
            if layout.axis is None:
                self._produce(here, SCALAR, {})
            elif layout.axis >= len(step.space):
                here.store(here.finish(SCALAR, {}, self._reduce_along(here, layout, layout.axis)), SCALAR)
            elif layout.rows is None:
                known = here.hoist(step.result, here.varying(layout.axis))
                for there, lanes in layout.sweep(here, layout.axis):
                    if layout.lanes > 1:
                        self._produce(there, lanes, known)
                    else:  # unrolled scalars must not turn into a vector
                        for i in range(lanes.width):
                            self._produce(there.moved(layout.axis, i), Lanes(layout.axis), known)
            else:
                self._by_rows(here, layout, layout.axis, layout.rows)

    def _produce(self, at: Cursor, lanes: Lanes, known: Known) -> None:
        at.store(at.finish(lanes, known, self._reduce_across(at, lanes) if self.kind else None), lanes)

    def _by_rows(self, at: Cursor, layout: _Layout, axis: int, across: int) -> None:
        """Compute several rows at once, so that operands which lie along the other axis move as whole vectors."""
        extent = at.step.space[across]
        size = int(extent) if layout.interleaves else layout.lanes
        cover = (
            full_tiles(at.fn, extent, size)
            if isinstance(extent, int) and extent >= size
            else tiles(at.fn, extent, size)
        )
        for first, count in cover:
            for here, lanes in layout.sweep(at.moved(across, first), axis):
                whole = lanes.count is None and lanes.width > 1
                known: list[Known] = [{} for _ in range(count)]
                for term in at.step.result.walk() if whole and count > lanes.width // 2 and count > 2 else ():
                    if term.op == "load" and layout.is_crosswise(term.detail, axis, across) and count <= lanes.width:
                        part = Lanes(across, lanes.width, count)
                        columns = [here.moved(axis, i).load(term.detail, part) for i in range(lanes.width)]
                        for row, vector in zip(known, transposed(columns)):
                            row[term] = vector
                rows = [here.moved(across, i).finish(lanes, known[i]) for i in range(count)]
                if whole and layout.interleaves:
                    here.store_interleaved(rows)
                else:
                    for i, value in enumerate(rows):
                        here.moved(across, i).store(value, lanes)

    def _start(self, at: Cursor, width: int) -> Vec:
        assert at.step.summand
        return at.fn.constant(identity(self.kind, at.step.summand.dtype).item(), at.step.summand.dtype, width)

    def _reduce_across(self, at: Cursor, lanes: Lanes) -> Vec:
        """Reduce with another result in each lane."""
        step, combine = at.step, strategies.combiner(self.kind, self.strategy)
        assert step.summand
        axes = range(len(step.space), len(step.extents))
        known = at.hoist(step.summand, at.varying(*axes), lanes)
        if is_static(step.inner) and 0 < product(step.inner) <= UNROLLED:
            places = [at.at(zip(axes, index)) for index in np.ndindex(*map(int, step.inner))]
            return reduce(combine, [place.evaluate(step.summand, lanes, dict(known)) for place in places])
        total = at.fn.var(self._start(at, lanes.width))
        sums = [Compensated(total)] if self._is_long(step, 1) else []
        for outer in at.nest(axes[:-1], at_least(product(step.inner), 1)):
            for run in _runs(outer, axes[-1], SHORT_RUN, sums):
                for here in run.nest(axes[-1:], at_least(step.inner[-1], 1)):
                    total.set(combine(total.get(), here.evaluate(step.summand, lanes, dict(known))))
        return (sums[0] if sums else total).get()

    def _is_long(self, step: Step, width: int) -> bool:
        """Whether it is a float sum of which `width` lanes might each take enough terms to drift."""
        is_float = step.summand is not None and step.summand.dtype.kind == "f"
        return self.kind == "sum" and is_float and not at_least(SHORT_RUN * width, product(step.inner))

    def _watches_nan(self, step: Step, target: Target) -> bool:
        may_be_nan = step.summand is not None and step.summand.span.nan
        return self.kind in ("min", "max") and may_be_nan and not (self.strategy or target.has_maximum)

    def _reduce_along(self, at: Cursor, layout: _Layout, axis: int) -> Vec:
        """The lanes are parts of one result."""
        fn, step, combine = at.fn, at.step, strategies.combiner(self.kind, self.strategy)
        assert step.summand
        start, width = self._start(at, layout.lanes), layout.lanes
        totals = [fn.var(start) for _ in range(layout.accumulators)]
        single = fn.var(self._start(at, 1))
        others = [each for each in range(len(step.space), len(step.extents)) if each != axis]
        sums = [Compensated(each) for each in (*totals, single)] if self._is_long(step, width * len(totals)) else []
        run = SHORT_RUN * fn.elements(width) * len(totals)
        watch = NanWatch(start) if self._watches_nan(step, fn.target) else None
        quick = strategies.combiner(self.kind, "pminmax") if watch else combine

        def take(values: Iterable[Vec]) -> None:
            taken = []
            for total, value in zip(itertools.cycle(totals), values):
                total.set(quick(total.get(), value))
                taken.append(value)
            if watch:
                watch.note([value.splat(width) for value in taken])

        outers = at.nest(others, at_least(product(step.inner), 1))
        for here in (each for outer in outers for each in _runs(outer, axis, run, sums)):
            known = here.hoist(step.summand, here.varying(axis))
            for there, lanes in layout.sweep(here, axis):
                if lanes.width == 1 < width:
                    single.set(combine(single.get(), there.evaluate(step.summand, lanes, dict(known))))
                elif lanes.width <= width:
                    part = Lanes(
                        axis, width, lanes.width if lanes.count is None and lanes.width < width else lanes.count
                    )
                    value = there.evaluate(step.summand, part, dict(known))
                    if part.count is not None:
                        value = select(portable.first_lanes(value, width, part.count), value, start)
                    take([value])
                else:
                    pieces = (there.moved(axis, i * fn.elements(width)) for i in range(lanes.width // width))
                    take(piece.evaluate(step.summand, Lanes(axis, width), dict(known)) for piece in pieces)
        *vectors, rest = [each.get() for each in sums or (*totals, single)]
        vector = watch.kept_in(reduce(quick, vectors)) if watch else reduce(combine, vectors)
        return combine(fn.target.fold(vector, self.kind, combine), rest) if width > 1 else vector


def _runs(at: Cursor, axis: int, size: Index, sums: Sequence[Compensated]) -> Iterator[Cursor]:
    """Cursors whose steps have only a run of an inner axis. Sums are carried after each."""
    fn, extent = at.fn, at.step.extents[axis]
    if not sums or (isinstance(size, int) and at_least(size, extent)):
        yield at
    else:
        inner, count = list(at.step.inner), fn.size(extent)
        inner[axis - len(at.step.space)] = symbol("#run")
        for first in fn.loop(count, step=size):
            fn.sizes["#run"] = index_min(count - first, size)
            yield replace(at.moved(axis, first), step=replace(at.step, inner=tuple(inner)))
            for each in sums:
                each.carry()
        return
    for each in sums:
        each.carry()


class _Layout:
    """How a step's axes map to vectors: `axis` lies along the lanes, and `rows` of another may go with it."""

    def __init__(self, kernel: Loops, step: Step, target: Target) -> None:
        self.step, self.target = step, target
        self.body = step.summand or step.result
        self.terms = [*step.result.walk(), *(step.summand.walk() if step.summand else ())]
        self.work = cost(self.body)
        self.lanes = kernel.lanes or min(target.lanes(term.dtype) for term in self.terms)
        self.axis = min(reversed(range(len(step.extents))), key=self.cost, default=None)
        self.rows, self.interleaves = None, False
        if self.axis is not None and not kernel.kind and self.lanes > 1:
            self.interleaves = self.is_interleaved(self.axis)
            self.rows = len(step.space) - 1 if self.interleaves else self.crosswise_axis(self.axis)
        extent = None if self.axis is None else step.extents[self.axis]
        if self.rows is not None:
            self.lanes = min(
                self.lanes, 16 if self.interleaves or self.is_large_byte_transpose(self.axis, self.rows) else 8
            )
        elif isinstance(extent, int) and not kernel.vectors:
            self.lanes = min(self.lanes, next_power(max(extent, 1)))
        vectors = kernel.vectors or self._vectors(VECTORS)
        self.block, self.accumulators = self.lanes * vectors, kernel.accumulators or min(vectors, VECTORS)

    def _vectors(self, most: int) -> int:
        if self.rows is not None or self.lanes == 1 or self.axis is None or not self.is_contiguous(self.axis):
            return 1
        if any(term.op == "gather" and term.dtype.itemsize == 1 for term in self.terms):  # shuffles take whole vectors
            return max(self.target.lanes(np.dtype(np.uint8)) // self.lanes, most)
        unrolled = self.step.estimate(product(self.step.inner)) if self.axis < len(self.step.space) else 1
        work = self.work * (unrolled if unrolled <= UNROLLED else 1)
        return most if work <= 12 else min(most, 2) if work <= 60 else 1

    def sweep(self, at: Cursor, axis: int) -> Iterable[tuple[Cursor, Lanes]]:
        in_memory = [view for view in self.step.views if view.buffer and view.strides[axis] != 0]
        masked = self.is_contiguous(axis) and all(self.target.has_masks(view.dtype) for view in in_memory)
        for start, lanes in sweep(at.fn, at.step.extents[axis], axis, self.lanes, self.block, masked):
            yield at.moved(axis, start), lanes

    def is_contiguous(self, axis: int) -> bool:
        return all(view.strides[axis] in (0, 1) for view in self.step.views if view.buffer)

    def is_interleaved(self, axis: int) -> bool:
        """Whether the output's last axis is a few elements that lie between neighbours along `axis`."""
        last, strides = len(self.step.space) - 1, self.step.views[0].strides
        short = axis < last and _is_near(self.step.space[last]) and not self.step.summand
        return short and strides[last] == 1 and strides[axis] == self.step.space[last]

    def is_large_byte_transpose(self, *axes: int | None) -> bool:
        sides = [self.step.estimate(self.step.extents[axis]) for axis in axes if axis is not None]
        return min(sides) >= 16 and all(term.dtype.itemsize == 1 for term in self.terms)

    def is_crosswise(self, view: int, axis: int, across: int) -> bool:
        strides = self.step.views[view].strides
        return not _is_near(strides[axis]) and strides[across] == 1 and self.step.views[view].buffer is not None

    def crosswise_axis(self, axis: int) -> int | None:
        loads = [term.detail for term in self.terms if term.op == "load"] if self.work <= 40 else []
        wide = [across for across, extent in enumerate(self.step.space) if self.step.estimate(extent) > NEAR]
        return next((across for across in wide for view in loads if self.is_crosswise(view, axis, across)), None)

    def cost(self, axis: int | None) -> float:
        """Instructions for each index if `axis` lies along the lanes."""
        if axis is None:
            return self.work
        step = self.step
        extent = max(step.estimate(step.extents[axis]), 1)
        used = extent / -(-extent // self.lanes)
        inner = max(step.estimate(product(step.inner)), 1)
        across = None if step.summand else self.crosswise_axis(axis)
        varying = {i for i, view in enumerate(step.views) if view.strides[axis] != 0}
        total = self.work + 2 * used * sum(t.op == "gather" and bool(t.args[0].reads & varying) for t in self.terms)
        for i in varying:
            stride = step.views[i].strides[axis]
            if stride == 1 or step.views[i].buffer is None:
                continue
            if i == 0:
                total += 3 if self.is_interleaved(axis) else 3 * used / inner
            elif across is not None and self.is_crosswise(i, axis, across):
                total += 3
            else:
                total += abs(int(stride)) + 1 if _is_near(stride) else 2 * used
        return total / used + ((8 + cost(step.result)) / inner if axis >= len(step.space) else 0)


def _is_near(dim: Dim) -> bool:
    return isinstance(dim, int) and abs(dim) <= NEAR
