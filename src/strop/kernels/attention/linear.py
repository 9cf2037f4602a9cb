"""Linear attention. The columns of a state are independent, so a strip of them stays in the first-level cache while
all the positions pass over it. One pass updates the strip, reads the result, and recalls the next position's key."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from strop.ir import Node, TensorType
from strop.ir.dims import product
from strop.kernels.cursor import Cursor, Lanes
from strop.kernels.kernel import Builder, Kernel, Strides
from strop.kernels.step import Step
from strop.kernels.tiling import sweep
from strop.operators.registry import PRIMITIVES
from strop.simd import Index, Pointer, Vec
from strop.simd.target import Target
from strop.simd.vector import F32

RESULT, QUERY, KEY, VALUE, STATE, KEPT, RATE = range(7)  # the views


@dataclass(frozen=True)
class LinearAttention(Kernel):
    """The primitive `linear_attention`, on strips of so many `vectors`. The space is (batch, heads), and the inner
    axes are (queries of a head, time, key depth, value depth)."""

    is_delta: bool
    vectors: int
    takes_tail = False

    def result_type(self, *operands: TensorType) -> TensorType:
        return PRIMITIVES["linear_attention"].infer(*operands, is_delta=self.is_delta)

    def reference(self, *operands: np.ndarray) -> np.ndarray:
        return PRIMITIVES["linear_attention"].compute(*operands, is_delta=self.is_delta)

    def lay_out(self, step: Builder, node: Node) -> Strides:
        query, key, value, state, kept, rate = node.inputs
        step.start(self, query.shape[:2], (*query.shape[2:], value.shape[-1]))
        step.add(view := step.dense(query, query.rank), (*view.strides, 0))
        step.add(view := step.dense(key, key.rank), (*view.strides[:2], 0, *view.strides[2:], 0))
        step.add(view := step.dense(value, 3), (*view.strides[:2], 0, view.strides[2], 0, 1))
        step.add(view := step.dense(state, 3), (*view.strides[:2], 0, 0, view.strides[2], 1))
        for factor in (kept, rate):
            view = step.dense(factor, factor.rank)
            strides = [0 if dim == 1 else stride for dim, stride in zip(factor.shape, view.strides)]
            step.add(view, (*strides[:2], 0, *strides[2:], 0))
        return lambda strides: strides[:2]

    def describe(self, step: Step, target: Target) -> str:
        return f"float32_linear_attention_{'delta_' if self.is_delta else ''}u{self.vectors * target.lanes(F32)}"

    def cycles(self, step: Step, target: Target) -> float:
        return 2 * step.estimate(product(step.extents)) / target.lanes(F32)

    def generate(self, at: Cursor) -> None:
        first, lanes = len(at.step.space), at.fn.target.lanes(F32)
        width = self.vectors * lanes
        strip = at.fn.stack(F32, int(at.step.inner[2]) * width)
        for head in at.nest(range(first)):
            for start, part in sweep(at.fn, at.step.inner[3], first + 3, lanes, width, masked=True):
                _Strip(head.moved(first + 3, start), head.places[RESULT] + start, strip, part, self.is_delta).run()


@dataclass
class _Strip:
    at: Cursor
    result: Pointer  # at the strip's first column
    state: Pointer  # its working copy
    part: Lanes
    is_delta: bool

    def __post_init__(self) -> None:
        self.fn, self.group_axis = self.at.fn, len(self.at.step.space)
        self.time_axis, self.depth_axis = self.group_axis + 1, self.group_axis + 2
        groups, time, depth, columns = self.at.step.inner
        self.groups, self.time, self.depth, self.columns = int(groups), self.fn.size(time), int(depth), int(columns)
        self.zero = self.fn.constant(0, F32, self.part.width)
        self.recalled = self.fn.var(self.zero)  # key @ (kept * state), for the position that comes next

    def run(self) -> None:
        fn, width = self.fn, self.part.width
        with fn.when(fn.index(self.time) < 1):
            for i in fn.loop(self.depth):
                (self.result + i * self.columns).store(self.past_row(i), self.part.count)
        with fn.when(fn.index(self.time) > 0):
            for i in fn.loop(self.depth):
                (self.state + i * width).store(row := self.past_row(i))
                if self.is_delta:
                    self.recall(self.at, i, row)
            for t in fn.loop(self.time - 1):
                self.advance(t, is_last=False)
            self.advance(self.time - 1, is_last=True)

    def past_row(self, i: Index) -> Vec:
        return self.at.moved(self.depth_axis, i).load(STATE, self.part)

    def recall(self, now: Cursor, i: Index, row: Vec) -> None:
        """Add row `i` of the state to what the position `now` recalls."""
        here = now.moved(self.depth_axis, i)
        self.recalled.set(row.mul_add(here.places[KEY].load() * here.places[KEPT].load(), self.recalled.get()))

    def advance(self, t: Index, is_last: bool) -> None:
        """Take in one position. The last leaves the state in the result."""
        fn, width, now = self.fn, self.part.width, self.at.moved(self.time_axis, t)
        written = now.load(VALUE, self.part)
        if self.is_delta:
            written = (written - self.recalled.get()) * now.places[RATE].load()
            self.recalled.set(self.zero)
        reads = [fn.var(self.zero) for _ in range(self.groups)]
        for i in fn.loop(self.depth):
            here, place = now.moved(self.depth_axis, i), self.state + i * width
            row = written.mul_add(here.places[KEY].load(), place.load(width) * here.places[KEPT].load())
            if is_last:
                (self.result + i * self.columns).store(row, self.part.count)
            else:
                place.store(row)
            for group, read in enumerate(reads):
                read.set(row.mul_add(here.moved(self.group_axis, group).places[QUERY].load(), read.get()))
            if self.is_delta and not is_last:
                self.recall(now.moved(self.time_axis, 1), i, row)
        for group, read in enumerate(reads):
            (self.result + (self.depth + group * self.time + t) * self.columns).store(read.get(), self.part.count)
