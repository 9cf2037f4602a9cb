"""Float sums in blocks. One running total drifts once it is far larger than its terms."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from strop.ir import Dim
from strop.simd import Function, Index, Var, Vec, select
from strop.simd.function import index_min

LONG_SUM = 1024  # steps of a product that one total may take
RUN = 384  # steps in each block of a longer one; every unrolling divides it
SHORT_RUN = 64  # the same for a reduction, whose result is often the mean of a norm


class Compensated:
    """A sum of any length. After each run, what fits moves from a running total to this one, and the rest stays."""

    def __init__(self, running: Var, high: Var | None = None) -> None:
        like = running.like
        self.running, self.high = running, high or like.fn.var(like.fn.constant(0, like.dtype, like.lanes))

    def carry(self) -> None:
        before, run = self.high.get(), self.running.get()
        self.high.set(after := before + run)
        self.running.set(select(abs(after) < np.inf, run - (after - before), 0.0))

    def get(self) -> Vec:
        return self.high.get() + self.running.get()


class Blocks:
    """Around the loops of a register tile. Beyond `LONG_SUM` steps, its totals are carried to memory after each run."""

    def __init__(self, fn: Function, totals: Sequence[Sequence[Var]], steps: Dim) -> None:
        self.fn, self.is_long = fn, fn.size(steps) > LONG_SUM
        each = [total for row in totals for total in row] if self.is_long is not False else []
        self.sums = [Compensated(total, fn.spilled(total.like)) for total in each]

    def __enter__(self) -> Self:
        for each in self._if_long():
            each.high.set(0.0)
        return self

    def runs(self, count: Index) -> Iterator[tuple[Index, Index]]:
        """Where each run of so many steps begins and ends."""
        if not self.sums:
            yield 0, count
            return
        for begin in self.fn.loop(count, step=RUN):
            yield begin, index_min(begin + RUN, count)
            for each in self._if_long():
                each.carry()

    def __exit__(self, *_: object) -> None:
        for each in self._if_long():
            each.running.set(each.get())

    def _if_long(self) -> Iterator[Compensated]:
        if self.sums:
            with self.fn.when(self.is_long):
                yield from self.sums
