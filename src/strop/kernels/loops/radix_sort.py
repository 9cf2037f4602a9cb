"""The largest elements of long rows, in time that grows only with the length.

For the top 50 of 50,000: the row is dealt into 112 groups, and the 50th best of the groups' best elements is a bound
that about 66 elements reach. Only those are sorted, a byte at a time. A full sort skips the bound.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from strop.ir import Node, TensorType
from strop.kernels.cursor import Cursor
from strop.kernels.kernel import Builder, Kernel, Strides
from strop.kernels.loops.serial import sort_key
from strop.kernels.step import Step
from strop.operators.registry import PRIMITIVES
from strop.simd import Function, Index, Pointer, Vec, select
from strop.simd.function import Var
from strop.simd.target import Target
from strop.simd.vector import I32

LANES = 16
DIGITS = 256
U32 = np.dtype(np.uint32)


class RadixSort(Kernel):
    """From [rows, length] and a tensor as long as the number wanted, to int32 [rows, 2 * length].

    Each row of the result starts with the positions that `sort` gives. The rest is working memory.
    """

    overlaps = takes_tail = False

    def result_type(self, x: TensorType, wanted: TensorType) -> TensorType:
        return TensorType(I32, (x.shape[0], 2 * x.shape[1]))

    def reference(self, x: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        return np.pad(PRIMITIVES["sort"].compute(x, wanted.size), [(0, 0), (0, 2 * x.shape[1] - wanted.size)])

    def lay_out(self, step: Builder, node: Node) -> Strides:
        x, wanted = node.inputs
        step.start(self, x.shape[:1], (x.shape[1], wanted.size))
        step.add(view := step.dense(x, 1), (*view.strides, 0))
        return lambda strides: strides[:1]

    def describe(self, step: Step, target: Target) -> str:
        return f"{step.views[1].dtype.name}_radix_sort"

    def cycles(self, step: Step, target: Target) -> float:
        return step.estimate(step.space[0] if step.space else 1) * row_cycles(*map(step.estimate, step.inner))

    def generate(self, at: Cursor) -> None:
        fn = at.fn
        length, count = (fn.index(fn.size(extent)) for extent in at.step.inner)
        for here in at.nest(range(len(at.step.space))):
            with fn.when(count > 0):
                row = _Row(fn, here.places[1], here.places[0], length)
                row.sort(row.choose(count), count)


def row_cycles(length: int, count: int) -> float:
    return 2000 + length / 4 + 25 * min(length, 8 * count)


@dataclass
class _Row:
    fn: Function
    values: Pointer
    slots: Pointer  # two lists of positions, each with room for `length`
    length: Vec

    def rank(self, position: Index, lanes: int = 1) -> Vec:
        """An unsigned integer of at least 32 bits, which is smaller for a larger element."""
        key = sort_key((self.values + position).load(lanes))
        key = key.to(I32) if key.dtype.itemsize < 4 else key
        unsigned = np.dtype(f"u{key.dtype.itemsize}")
        return key.bits(unsigned) ^ int(np.iinfo(key.dtype).max)

    def coarse_rank(self, position: Index, lanes: int = 1) -> Vec:
        rank = self.rank(position, lanes)
        return rank if rank.dtype == U32 else (rank >> 32).to(U32)

    def item(self, slot: Index) -> Vec:
        return (self.slots + slot).load().to(self.fn.target.index)

    def choose(self, count: Vec) -> Vec:
        """List, in order, positions among which the best `count` are. Returns how many."""
        fn, groups, found = self.fn, (2 * count + LANES - 1) & -LANES, self.fn.var(0)
        with fn.when(4 * groups <= self.length):
            bound, whole = self.bound(count, groups), self.length & -LANES
            for start in fn.loop(whole, step=LANES):
                passing = self.coarse_rank(start, LANES) <= bound
                bits = fn.var(fn.pure(f"bitcast {passing.typed} to i{LANES}", np.dtype(np.uint16), 1).to(U32))
                with fn.forever() as done:
                    fn.leave(done, bits.get().equals(0))
                    lowest = bits.get() & -bits.get()
                    lane = 31 - lowest.intrinsic("ctlz", extra=", i1 0")
                    (self.slots + found.get()).store(fn.index(start).to(I32) + lane.bits(I32))
                    found.set(found.get() + 1)
                    bits.set(bits.get() ^ lowest)
            self.list_from(whole, found)
        with fn.when(4 * groups > self.length):
            self.list_from(0, found)
        return found.get()

    def list_from(self, first: Index, found: Var) -> None:
        for position in self.fn.loop(self.length, first):
            (self.slots + found.get()).store(self.fn.index(position).to(I32))
            found.set(found.get() + 1)

    def bound(self, count: Vec, groups: Vec) -> Vec:
        """A coarse rank that at least `count` elements reach. Element `i` is in the group `i % groups`."""
        fn, bests = self.fn, (self.slots + self.length).to(U32)
        for first in fn.loop(groups, step=LANES):
            best = fn.var(self.coarse_rank(first, LANES))
            for start in fn.loop(self.length - LANES + 1, groups + first, groups):
                best.set(best.get().min(self.coarse_rank(start, LANES)))
            (bests + first).store(best.get())
        bound = fn.var(fn.constant(0, U32))
        for i in fn.loop(32):  # bit by bit, the largest number that fewer than `count` are below
            trial = bound.get() | fn.constant(1 << 31, U32) >> fn.index(i).to(U32)
            below = fn.var(fn.constant(0, I32, LANES))
            for first in fn.loop(groups, step=LANES):
                below.set(below.get() + ((bests + first).load(LANES) < trial).to(I32))
            total = fn.target.fold(below.get(), "sum", lambda a, b: a + b)
            bound.set(select(total < count.to(I32), trial, bound.get()))
        return bound.get()

    def sort(self, found: Vec, count: Vec) -> None:
        """Sort the list stably, from the lowest byte up, and leave its best `count` at the start of `slots`."""
        fn, first = self.fn, self.rank(self.item(0))
        varying, source = fn.var(fn.constant(0, first.dtype)), fn.var(0)
        for i in fn.loop(found):
            varying.set(varying.get() | (self.rank(self.item(i)) ^ first))
        for bit in fn.loop(8 * first.dtype.itemsize, step=8):
            shift = fn.index(bit).to(first.dtype)
            with fn.when((varying.get() >> shift & DIGITS - 1).differs(0)):
                self.deal(source.get(), self.length - source.get(), found, shift)
                source.set(self.length - source.get())
        with fn.when(source.get() > 0):
            for i in fn.loop(count):
                (self.slots + i).store((self.slots + self.length + i).load())

    def deal(self, source: Vec, destination: Vec, found: Vec, shift: Vec) -> None:
        """Copy one list to the other, in the order of one byte of the ranks."""
        fn, starts = self.fn, self.fn.stack(I32, DIGITS)

        def start_of(position: Vec) -> Pointer:
            return starts + (self.rank(position) >> shift & DIGITS - 1).to(fn.target.index)

        for digit in fn.loop(DIGITS, step=LANES):
            (starts + digit).store(fn.constant(0, I32, LANES))
        for i in fn.loop(found):
            start = start_of(self.item(source + i))
            start.store(start.load() + 1)
        total = fn.var(fn.constant(0, I32))
        for digit in fn.loop(DIGITS):
            size = (starts + digit).load()
            (starts + digit).store(total.get())
            total.set(total.get() + size)
        for i in fn.loop(found):
            position = self.item(source + i)
            slot = (start := start_of(position)).load()
            (self.slots + destination + slot.to(fn.target.index)).store(position.to(I32))
            start.store(slot + 1)
