"""Calls of kernels: one step, a thread's part of one, or a chain over bands of rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from strop.codegen.bands import Chain, Link
from strop.codegen.steps import copy_step
from strop.ir import Dim, symbol
from strop.ir.dims import at_least, ceil_div, estimate, product, round_up, symbols_of
from strop.kernels.cursor import Cursor
from strop.kernels.step import Buffer, Step, View
from strop.simd import Function, Index, Module, Pointer
from strop.simd.function import index_max, index_min

FIRST, COUNT = symbol("#first", least=0), symbol("#count")


@dataclass
class Caller:
    """A function that calls kernels, with the base address of each region of memory."""

    module: Module
    fn: Function
    regions: Mapping[str, Pointer]
    kernels: list[str] = field(default_factory=list)  # the symbols that it has called
    shifts: dict[Buffer, Index] = field(default_factory=dict)  # bytes by which windows have moved on

    def place(self, view: View, sizes: Mapping[str, Index] | None = None) -> Any:
        offset, buffer = self.fn.size(view.offset, sizes), view.buffer
        if buffer is None:
            return offset
        if buffer.region == "io":
            return self.regions["io"].load_pointer(int(buffer.position), view.dtype) + offset
        start = self.regions[buffer.region] + (self.fn.size(buffer.position) - self.shifts.get(buffer, 0))
        return (start.to(view.dtype) if buffer.data is None else start.load_pointer(0, view.dtype)) + offset

    def step(self, step: Step, sizes: Mapping[str, Index] | None = None) -> None:
        fn, step = self.fn, step.merged()
        names = sorted(symbols_of([*step.extents, *[stride for view in step.views for stride in view.strides]]))
        self.kernels.append(self._kernel(step, names))
        size = product(step.space)
        with fn.when(at_least(size, 1) or fn.index(fn.size(size, sizes)) > 0):
            values = {**fn.sizes, **(sizes or {})}
            fn.call(f"@{self.kernels[-1]}", *[self.place(view, sizes) for view in step.views], *map(values.get, names))

    def part(self, step: Step, axis: int, part: Index, parts: int) -> None:
        """One of equal parts. The last overlaps its neighbour where it may, so that one kernel serves all."""
        fn, extent, granule = self.fn, step.space[axis], step.kernel.granule(step, axis)
        share = round_up(ceil_div(extent, parts), granule)
        first, rest = fn.index(part) * fn.size(share), extent % share
        if (
            granule == 1
            and step.kernel.overlaps
            and (not isinstance(extent, int) or (share * parts - extent) * 16 <= extent)
        ):
            self.step(step.cut(axis, FIRST, share), {"#first": index_min(first, fn.size(extent - share))})
            return
        with fn.when(first + fn.size(share) <= fn.size(extent)):
            self.step(step.cut(axis, FIRST, share), {"#first": first})
        if rest != 0:
            with fn.when(first.equals(fn.size(extent - rest))):
                self.step(step.cut(axis, extent - rest, rest))

    def chain(self, chain: Chain, part: Index, parts: int) -> None:
        fn, last = self.fn, chain.links[-1]
        share = fn.size(ceil_div(last.rows, parts))
        start, band = part * share, fn.size(chain.band)
        stop = index_min(start + share, fn.size(last.rows))
        for image in fn.nest([fn.size(count) for count in last.images]):
            for t in fn.loop(stop, start - chain.lead, band):
                for buffer, window in chain.windows.items():
                    self.shifts[buffer] = (t * window.reach.slope + window.kept) * fn.size(window.row_bytes)
                for link in chain.links:
                    slope, low, high = link.reach.slope, fn.size(link.reach.low), fn.size(link.reach.high)
                    first = index_max(index_max(t * slope + high, start * slope + low), 0)
                    end = index_min(index_min(t + band, stop) * slope + high, fn.size(link.rows))
                    with fn.when(first < end):
                        self._band(link, image, first, end - first)
                self.shifts.clear()
                with fn.when(t + band < stop):
                    self._slide(chain)

    def _band(self, link: Link, image: Sequence[Index], first: Index, count: Index) -> None:
        step, sizes = (
            link.step.cut(link.axis, FIRST, 1 if link.rows == 1 else COUNT),
            {"#first": first, "#count": count},
        )
        for axis, index in zip(link.image_axes, image):
            step, sizes[f"#image{axis}"] = step.cut(axis, symbol(f"#image{axis}", least=0), 1), index
        self.step(step, sizes)

    def _slide(self, chain: Chain) -> None:
        """Move the rows that the next band needs to the top of each window."""
        for buffer, window in chain.windows.items():
            if window.halo:
                top = View(buffer, np.dtype(np.uint8), 0, (1,))
                source = replace(top, offset=window.reach.slope * chain.band * window.row_bytes)
                self.step(copy_step(source, top, (COUNT,)), {"#count": self.fn.size(window.halo * window.row_bytes)})

    def _kernel(self, step: Step, names: list[str]) -> str:
        target = self.module.target
        fn = Function(target, scalable=step.kernel.is_scalable(step, target))
        places = tuple(fn.pointer_parameter(view.dtype) if view.buffer else fn.parameter() for view in step.views)
        fn.sizes = {name: fn.parameter() for name in names}
        step.kernel.generate(Cursor(fn, step, places))
        return self.module.add(fn, step.kernel.describe(step, target))


def split_axis(step: Step, parts: int) -> int | None:
    """The axis to share among threads: rows, which each thread then keeps from layer to layer, or else channels if
    the weights outweigh the image, so that each thread reads only its share of them."""

    def length(axis: int) -> Dim:
        return estimate(step.space[axis]) // step.kernel.granule(step, axis)

    axes = [axis for axis in range(len(step.space)) if step.kernel.splits and length(axis) > 1]
    axes = [axis for axis in axes if step.kernel.granule(step, axis) == 1 or isinstance(step.space[axis], int)]
    even = [axis for axis in axes if length(axis) >= 6 * parts or length(axis) % parts == 0]
    if step.weights and len(step.space) - 1 in even and step.weights.typical_bytes > 4 * step.views[1].typical_bytes:
        return len(step.space) - 1
    return even[0] if even else max(axes, key=length, default=None)
