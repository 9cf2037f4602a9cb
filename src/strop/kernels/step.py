"""A step: one call of a kernel over an index space, whose operands are strided views of buffers.

Slices, transposes, broadcasts, padding, concatenation and sliding windows are all offsets and strides here.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Literal

import numpy as np

from strop.ir.dims import Dim, Shape, estimate
from strop.kernels.terms import Term

if TYPE_CHECKING:
    from strop.kernels.kernel import Kernel


@dataclass(eq=False)
class Buffer:
    """Memory. `position` is a byte offset in its region, or for "io" the number of the input or output."""

    region: Literal["arena", "scratch", "weights", "state", "io"]
    nbytes: Dim
    position: Dim = 0
    data: np.ndarray | None = None
    shape: Shape = ()  # of the dense tensor that it was made for


@dataclass(slots=True, unsafe_hash=True)  # never changed, but frozen ones are slow to make
class View:
    """The element at an index is at `offset + sum(index * strides)`. With no buffer, it is that number itself."""

    buffer: Buffer | None
    dtype: np.dtype
    offset: Dim
    strides: Shape

    def moved(self, axis: int, count: Dim) -> View:
        return View(self.buffer, self.dtype, self.offset + count * self.strides[axis], self.strides)

    def with_strides(self, strides: Sequence[Dim]) -> View:
        return View(self.buffer, self.dtype, self.offset, tuple(strides))


def dense_strides(shape: Shape) -> Shape:
    return tuple(accumulate(shape[::-1], operator.mul, initial=1))[-2::-1] if shape else ()


@dataclass(unsafe_hash=True)
class Step:
    """For each index of `space`, accumulate over `inner`, then store `result` through `views[0]`.

    Each view has a stride for every axis of the space, then for every inner axis.
    """

    kernel: Kernel
    space: Shape
    views: tuple[View, ...]
    result: Term
    inner: Shape = ()
    summand: Term | None = None
    layers: tuple[str, ...] = ()
    macs: Dim = 0
    typical: Mapping[str, int] | None = None  # the values of symbols that its code is tuned for

    def estimate(self, dim: Dim) -> int:
        return estimate(dim, self.typical)

    def typical_bytes(self, view: View) -> int:
        """Of the view's whole buffer."""
        return self.estimate(view.buffer.nbytes) if view.buffer else 0

    @property
    def extents(self) -> Shape:
        return self.space + self.inner

    @property
    def weights(self) -> View | None:
        return self.views[self.kernel.weights_view] if self.kernel.weights_view else None

    def terms(self) -> list[Term]:
        """All that its result and its summand are made of, each once."""
        return list(dict.fromkeys(term for root in (self.result, self.summand) if root for term in root.walk()))

    def over(self, space: Sequence[Dim], inner: Sequence[Dim], views: Sequence[View]) -> Step:
        """The same work on other indices."""
        rest = self.summand, self.layers, self.macs, self.typical
        return Step(self.kernel, tuple(space), tuple(views), self.result, tuple(inner), *rest)

    def cut(self, axis: int, start: Dim, count: Dim) -> Step:
        """The part of the space from `start` along one axis."""
        space = (*self.space[:axis], count, *self.space[axis + 1 :])
        return self.over(space, self.inner, [view.moved(axis, start) for view in self.views])

    def merged(self) -> Step:
        """The same work over fewer, longer axes."""
        rank = len(self.space)
        loose = rank - self.kernel.fixed_axes
        space = self._merge(range(loose)) + [(self.space[axis], axis) for axis in range(loose, rank)]
        rest = range(rank, len(self.extents))
        inner = self._merge(rest) if self.kernel.merges_inner else [(self.extents[axis], axis) for axis in rest]
        if len(space) + len(inner) == len(self.extents):
            return self
        axes = [axis for _, axis in space + inner]
        views = [view.with_strides([view.strides[axis] for axis in axes]) for view in self.views]
        return self.over([extent for extent, _ in space], [extent for extent, _ in inner], views)

    def _merge(self, axes: range) -> list[tuple[Dim, int]]:
        """(extent, axis that gives the strides) for each run of axes that every view crosses evenly."""
        runs: list[tuple[Dim, int]] = []
        for axis in axes:
            extent = self.extents[axis]
            if extent == 1:
                continue
            if runs and all(view.strides[runs[-1][1]] == view.strides[axis] * extent for view in self.views):
                extent = runs.pop()[0] * extent
            runs.append((extent, axis))
        return runs
