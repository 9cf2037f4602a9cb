"""Keeping NaN beside a running minimum or maximum, on targets where no one instruction does.

The extreme passes over NaN, and a second vector notes it. One comparison tests two vectors, and is off the chain of
extremes, so neither waits for the other.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce

import numpy as np

from strop.simd import Vec, select
from strop.simd.vector import BOOL


class NanWatch:
    """A mask that holds all ones, which is a NaN, in each lane that has met one."""

    def __init__(self, like: Vec) -> None:
        self.bits = np.dtype(f"i{like.dtype.itemsize}")
        self.seen = like.fn.var(like.like(0.0).splat(like.lanes))

    def note(self, values: Sequence[Vec]) -> None:
        pairs = [(values[i], values[i : i + 2][-1]) for i in range(0, len(values), 2)]
        tests = [a.fn.pure(f"fcmp uno {a}, {b.name}", BOOL, a.lanes) for a, b in pairs]
        marks = reduce(operator.or_, [select(test, test.fn.constant(-1, self.bits), 0) for test in tests])
        self.seen.set(self.kept_in(marks.bits(values[0].dtype)))

    def kept_in(self, x: Vec) -> Vec:
        return (x.bits(self.bits) | self.seen.get().bits(self.bits)).bits(x.dtype)
