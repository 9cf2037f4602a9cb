"""The search for the rows of a product that a faster method has left to the plain sum."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from strop.kernels.cursor import Cursor
from strop.simd import Index, Vec, select


def any_marked(at: Cursor, is_marked: Callable[[Cursor], Vec]) -> Vec:
    """Whether any row of the step is marked, by a quicker loop than the search."""
    found = at.fn.var(at.fn.constant(False, bool))
    for row in at.nest(range(len(at.step.space) - 1)):
        found.set(found.get() | is_marked(row))
    return found.get()


def marked_rows(at: Cursor, axis: int | None, is_marked: Callable[[Cursor], Vec], size: int) -> Iterator[list[Index]]:
    """A loop over groups of `size` marked rows, wherever they lie along an axis. A short last group repeats a row."""
    fn = at.fn
    count = 1 if axis is None else fn.size(at.step.space[axis])
    marked, found = fn.stack(fn.target.index, size), fn.var(0)
    for row in fn.loop(count, runs=True):
        (marked + found.get()).store(fn.index(row))
        waiting = found.get() + is_marked(at.moved(axis, row)).to(fn.target.index)
        found.set(waiting)
        with fn.when(waiting >= select(fn.index(row) + 1 < count, size, 1)):
            yield [(marked + (waiting - 1).min(i)).load() for i in range(size)]
            found.set(0)
