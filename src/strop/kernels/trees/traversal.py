"""Decision trees, in three ways that give the same bits.

| Way | For | What runs side by side |
|---|---|---|
| Sweep | Many rows, small trees | Rows in the lanes of vectors, which meet every test of a tree and need no gather |
| Walk by rows | Many rows, large trees | Several rows on one run of trees, which stays in cache |
| Walk by runs | The rows left over | Several runs of trees on one row |
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from typing import Any

import numpy as np

from strop.ir import Node, TensorType
from strop.ir.dims import round_up
from strop.kernels.cursor import Cursor
from strop.kernels.instructions import COMBINE
from strop.kernels.kernel import Builder, Kernel, Strides
from strop.kernels.step import Step
from strop.kernels.trees import tables
from strop.kernels.trees.tables import CHAINS, LONGEST, SLOT_BITS
from strop.operators.primitives.forest import Forest
from strop.operators.primitives.reduction import identity
from strop.simd import Index, Pointer, Vec, join, select
from strop.simd.target import Target

VECTORS = 4  # of rows, in a sweep
WALK_CYCLES, SWEEP_CYCLES = 1.6, 1.2  # for one test of a row, and of a vector of rows


@dataclass(frozen=True)
class Trees(Kernel):
    """The space is the rows. The views are the result, the keys, the leaves' values, the records and the runs, and for
    a sweep its steps and its trees. Rows of values and of the result are padded to whole vectors of `width`."""

    forest: Forest = field(compare=False)  # the code depends only on its `kind` and `numbers`
    kind: str
    numbers: int  # in a leaf
    runs: int
    width: int
    lanes: int  # of a sweep, or 0 for none
    steps: float = field(compare=False)
    fixed_axes = 1
    overlaps = False
    takes_tail = False

    def result_type(self, keys: TensorType, values: TensorType, *rest: TensorType) -> TensorType:
        return TensorType(values.dtype, (keys.shape[0], round_up(self.forest.width, self.width)))

    def reference(self, keys: np.ndarray, *rest: Any) -> np.ndarray:
        signed = self.forest.thresholds.dtype
        keys = keys.view(signed) ^ np.iinfo(signed).min
        return np.pad(self.forest.evaluate(keys), [(0, 0), (0, -self.forest.width % self.width)])

    def lay_out(self, step: Builder, node: Node) -> Strides:
        keys, *constants = node.inputs
        step.start(self, keys.shape[:1], (keys.shape[1], node.output.shape[1]))
        step.add(view := step.dense(keys, 1), (*view.strides, 0))
        for table in constants:
            step.add(step.dense(table), (0, 0, 0))
        return lambda strides: strides[:1]

    def describe(self, step: Step, target: Target) -> str:
        return f"{step.views[0].dtype.name}_trees_{'sweep' if self.lanes else 'walk'}"

    def cycles(self, step: Step, target: Target) -> float:
        return step.estimate(step.space[0]) * self.steps * WALK_CYCLES

    def generate(self, at: Cursor) -> None:
        fn, code = at.fn, _Code(self, at)
        rows, tile = fn.size(at.step.space[0]), self.lanes * VECTORS or CHAINS
        for row in at.nest([0]):
            start = fn.constant(identity(self.kind, code.values.dtype).item(), code.values.dtype, self.width)
            for target in fn.loop(fn.size(at.step.inner[1]), step=self.width):
                (row.places[0] + target).store(start)
        whole = rows - rows % tile
        (code.sweep if self.lanes else code.walk_by_rows)(whole)
        for i in fn.loop(rows, whole):
            code.walk_by_runs(at.moved(0, i))


class _Code:
    """`slots` holds, for each chain or row and then for each tree of its run, the tag of the leaf that was reached."""

    def __init__(self, kernel: Trees, at: Cursor) -> None:
        self.kernel, self.at, self.fn = kernel, at, at.fn
        self.values, self.records, self.runs, *self.sweep_tables = at.places[2:]
        self.length = int(round_up(kernel.numbers, kernel.width))  # of a row of values
        self.combine = COMBINE[kernel.kind]
        swept_rows = kernel.lanes * VECTORS if self.length > 1 else 0
        self.slots = at.fn.stack(np.uint32, (LONGEST + 1) * max(CHAINS, swept_rows))

    def field(self, run: Index, word: int) -> Vec:
        return (self.runs + run * 4 + word).load().to(self.fn.target.index)

    def walk_by_runs(self, row: Cursor) -> None:
        for first in self.fn.loop(self.kernel.runs, step=CHAINS):
            starts = self.runs + first * 4
            self.walk([(starts + (4 * i + tables.START)).load() for i in range(CHAINS)], [row.places[1]] * CHAINS)
            for chain in self.fn.loop(CHAINS):
                self.add_leaves(row.places[0], first + chain, self.slots + chain * (LONGEST + 1))

    def walk_by_rows(self, rows: Index) -> None:
        fn = self.fn
        for run in fn.loop(self.kernel.runs):
            with fn.when(self.field(run, tables.COUNT) > 0):
                for first in fn.loop(rows, step=CHAINS):
                    here = self.at.moved(0, first)
                    keys = [here.moved(0, i).places[1] for i in range(CHAINS)]
                    self.walk([self.field(run, tables.START)] * CHAINS, keys)
                    for chain in fn.loop(CHAINS):
                        self.add_leaves(here.moved(0, chain).places[0], run, self.slots + chain * (LONGEST + 1))

    def walk(self, starts: Sequence[Vec], keys: Sequence[Pointer]) -> None:
        """Take each chain from its first record to the end of its run."""
        fn, index, word = self.fn, self.fn.target.index, self.records.dtype
        chains = [fn.var(start.to(index)) for start in starts]
        with fn.forever() as done:
            for _ in range(2):
                for i, (chain, row) in enumerate(zip(chains, keys)):
                    record = (self.records.to(f"V{2 * word.itemsize}") + chain.get()).to(word)
                    tag = (record + tables.TAG).load().to(np.uint32)
                    (self.slots + tag.to(np.uint8).to(index) + i * (LONGEST + 1)).store(tag)
                    key = (row + (record + tables.COLUMN).load().to(index)).load()
                    right = key > (record + tables.THRESHOLD).load()
                    chain.set((record + tables.CHILD).load().to(index) + right.to(index))
            fn.leave(done, reduce(or_, [chain.get() for chain in chains]).equals(0))

    def add_leaves(self, result: Pointer, run: Index, tags: Pointer, stride: int = 1) -> None:
        fn, width = self.fn, self.kernel.width
        result = result + self.field(run, tables.TARGET)
        for start in fn.loop(self.length, step=width):
            total = fn.var((result + start).load(width))
            for tree in fn.loop(self.field(run, tables.COUNT)):
                leaf = ((tags + tree * stride).load() >> SLOT_BITS).to(fn.target.index)
                total.set(self.combine(total.get(), (self.values + start + leaf * self.length).load(width)))
            (result + start).store(total.get())

    def sweep(self, rows: Index) -> None:
        fn, tile, count = self.fn, self.kernel.lanes * VECTORS, int(self.at.step.inner[0])
        columns = fn.stack(signed := self.sweep_tables[0].dtype, count * tile)  # which more targets can compare
        for first in fn.loop(rows, step=tile):
            here = self.at.moved(0, first)
            for i, column in fn.nest([tile, count]):
                key = (here.moved(0, i).places[1] + column).to(signed).load()
                (columns + column * tile + i).store(key ^ int(np.iinfo(signed).min))
            for run in fn.loop(self.kernel.runs):
                (self.sweep_numbers if self.length == 1 else self.sweep_vectors)(here, run, columns)

    def sweep_numbers(self, here: Cursor, run: Index, columns: Pointer) -> None:
        """Leaves of one number are summed in the rows' lanes."""
        fn, lanes = self.fn, self.kernel.lanes
        results = here.places[0] + self.field(run, tables.TARGET)
        places = [results + i * fn.size(here.stride(0, 0)) for i in range(lanes * VECTORS)]
        totals = [fn.var(join([each.load() for each in places[i : i + lanes]])) for i in range(0, len(places), lanes)]
        for tree in fn.loop(self.field(run, tables.COUNT)):
            for total, leaves in zip(totals, self.leaves(self.field(run, tables.FIRST) + tree, columns)):
                total.set(self.combine(total.get(), fn.target.gather(self.values, leaves, None)))
        finished = [total.get() for total in totals]
        for i, place in enumerate(places):
            place.store(finished[i // lanes].lane(i % lanes))

    def sweep_vectors(self, here: Cursor, run: Index, columns: Pointer) -> None:
        fn, lanes = self.fn, self.kernel.lanes
        for tree in fn.loop(self.field(run, tables.COUNT)):
            for i, leaves in enumerate(self.leaves(self.field(run, tables.FIRST) + tree, columns)):
                (self.slots + tree * (lanes * VECTORS) + i * lanes).store(leaves.to(np.int32) << SLOT_BITS)
        for row in fn.loop(lanes * VECTORS):
            self.add_leaves(here.moved(0, row).places[0], run, self.slots + row, lanes * VECTORS)

    def leaves(self, tree: Index, columns: Pointer) -> list[Vec]:
        """The leaf that each row reaches."""
        fn, lanes, index = self.fn, self.kernel.lanes, self.fn.target.index
        steps, spans = self.sweep_tables
        start, end, first = ((spans + tree * 3 + i).load() for i in range(3))
        places = [fn.var(first.to(steps.dtype).splat(lanes)) for _ in range(VECTORS)]
        for i in fn.loop(end.to(index), start.to(index)):
            threshold, column, source, right = ((steps + i * 4 + word).load() for word in range(4))
            keys = columns + column.to(index) * (lanes * VECTORS)
            for j, place in enumerate(places):
                now = place.get()
                place.set(select(now.equals(source) & ((keys + j * lanes).load(lanes) > threshold), right, now))
        return [place.get() for place in places]
