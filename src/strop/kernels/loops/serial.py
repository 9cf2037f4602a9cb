"""Kernels in which each element depends on those before it: scan, scatter and sort. Operands are dense."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from strop.kernels.cursor import Cursor, Lanes
from strop.kernels.instructions import COMBINE
from strop.kernels.kernel import Kernel
from strop.kernels.tiling import sweep
from strop.operators.primitives.reduction import identity
from strop.simd import Function, Index, Pointer, Vec, select

FEW = 8  # results of a sort that stay in registers


def _along(at: Cursor, axis: int) -> Iterator[tuple[Index, Lanes]]:
    dtype = at.step.views[0].dtype
    lanes = at.fn.target.lanes(dtype)
    return sweep(at.fn, at.step.extents[axis], axis, lanes, lanes, at.fn.target.has_masks(dtype))


@dataclass(frozen=True)
class Scan(Kernel):
    """The space is (outer, columns), the inner axis is the one scanned, and view 1 is the operand."""

    kind: str
    fixed_axes = 2

    def generate(self, at: Cursor) -> None:
        dtype = at.step.views[0].dtype
        for outer in at.nest([0]):
            for start, lanes in _along(outer, 1):
                total = at.fn.var(at.fn.constant(identity(self.kind, dtype).item(), dtype, lanes.width))
                for here in outer.moved(1, start).nest([2], runs=False):
                    total.set(COMBINE[self.kind](total.get(), here.load(1, lanes)))
                    here.store(total.get(), lanes)


@dataclass(frozen=True)
class Scatter(Kernel):
    """The space is (updates, width). View 0 is the first row of the result, 1 the indices, 2 the updates, and
    3 the number of rows."""

    kind: str
    fixed_axes = 2
    splits = False

    def generate(self, at: Cursor) -> None:
        fn = at.fn
        for update in at.nest([0]):
            row = update.places[1].load().to(np.int64)
            with fn.when((row >= 0) & (row < fn.index(at.places[3]).to(np.int64))):
                destination = update.places[0] + row.to(fn.target.index) * fn.size(at.step.space[1])
                for start, lanes in _along(update, 1):
                    value = update.moved(1, start).load(2, lanes)
                    if self.kind != "set":
                        value = COMBINE[self.kind]((destination + start).load(lanes.width, lanes.count), value)
                    (destination + start).store(value.splat(lanes.width), lanes.count)


class Sort(Kernel):
    """The space is the rows and the inner axes are (results, length). View 1 is the operand.

    The result is kept in registers, or as a heap with its worst element on top,
    so most of a long row costs one comparison each.
    """

    overlaps = False

    def generate(self, at: Cursor) -> None:
        count, length = (at.fn.size(extent) for extent in at.step.inner)
        for row in at.nest(range(len(at.step.space))):
            heap = _Heap(at.fn, row.places[0], row.places[1])
            if isinstance(count, int) and 0 < count <= FEW and heap.values.dtype.itemsize <= 4:
                _keep_in_registers(heap, count, length)
            else:
                with at.fn.when(at.fn.index(count) > 0):
                    heap.keep(at.fn.index(count), length)


def sort_key(value: Vec) -> Vec:
    """An integer that orders as the value does, with NaN above all and the two zeros equal."""
    if value.dtype.kind != "f":
        return value
    bits = np.dtype(f"i{value.dtype.itemsize}")
    size = abs(value).bits(bits)
    return select(value.is_nan(), np.iinfo(bits).max, select(value < 0, -size, size))


def _keep_in_registers(heap: _Heap, count: int, length: Index) -> None:
    """Find a few largest elements without a heap. Each element is one number, its key above its inverted position, that
    sinks through a sorted list."""
    fn = heap.fn
    best = [fn.var(fn.constant(np.iinfo(np.int64).min, np.int64)) for _ in range(count)]
    for i in fn.loop(length):
        key = heap.key(i)
        signed = key.to(np.int64) - 2**31 if key.dtype == np.uint32 else key.to(np.int64)
        rank = signed << 32 | (~fn.index(i).to(np.uint32)).to(np.int64)
        with fn.when(rank > best[-1].get()):
            for slot in best:
                rank, higher = rank.min(slot.get()), rank.max(slot.get())
                slot.set(higher)
    for i, slot in enumerate(best):
        (heap.slots + i).store(~slot.get().to(np.int32))


@dataclass
class _Heap:
    fn: Function
    slots: Pointer
    values: Pointer

    def keep(self, count: Vec, length: Index) -> None:
        fn = self.fn
        for i in fn.loop(count):
            (self.slots + i).store(fn.index(i).to(np.int32))
        for i in fn.loop(count >> 1):
            hole = (count >> 1) - 1 - i
            self.sink(self.item(hole), hole, count)
        worst = fn.var(self.key(self.item(0)))
        for i in fn.loop(length, count):
            with fn.when(self.key(i) > worst.get()):
                self.sink(i, 0, count)
                worst.set(self.key(self.item(0)))
        for i in fn.loop(count - 1):
            end = count - 1 - i
            displaced = self.item(end)
            (self.slots + end).store(self.slots.load())
            self.sink(displaced, 0, end)

    def item(self, slot: Index) -> Vec:
        return (self.slots + slot).load().to(self.fn.target.index)

    def key(self, item: Index) -> Vec:
        return sort_key((self.values + item).load())

    def is_worse(self, a: Vec, b: Vec) -> Vec:
        first, second = self.key(a), self.key(b)
        return (first < second) | (first.equals(second) & (a > b))

    def sink(self, item: Index, hole: Index, size: Vec) -> None:
        """Put `item` where it belongs, at or below the empty slot `hole`."""
        fn = self.fn
        slot = fn.var(hole)
        with fn.forever() as done:
            left = slot.get() * 2 + 1
            fn.leave(done, left >= size)
            right = (left + 1).min(size - 1)
            child = select(self.is_worse(self.item(right), self.item(left)), right, left)
            fn.leave(done, self.is_worse(fn.index(item), self.item(child)))
            (self.slots + slot.get()).store((self.slots + child).load())
            slot.set(child)
        (self.slots + slot.get()).store(fn.index(item).to(np.int32))
