"""The memory of a paged cache. Sequences share the pages of a common prefix, and a page is free once none holds it."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from strop.operators.layers.paged_attention import PAGE
from strop.storage.memory import aligned_bytes

LEAST_PAGES = 128  # of a pool; those that were never written take no memory


class Page:
    """`number` is its place in the pool, which may change. `filled` counts the positions that anyone has written."""

    __slots__ = ("__weakref__", "filled", "number")

    def __init__(self, number: int) -> None:
        self.number, self.filled = number, 0


class Pages(NamedTuple):
    """A sequence of `length` positions. It never changes, so a copy costs nothing."""

    pages: tuple[Page, ...] = ()
    length: int = 0

    def cut(self, length: int) -> Pages:
        return Pages(self.pages[: -(-length // PAGE)], length)

    def slots(self, start: int) -> list[int]:
        """Where its positions from `start` on lie."""
        return [self.pages[position // PAGE].number * PAGE + position % PAGE for position in range(start, self.length)]


class Pool:
    """An array of pages for each layer. Hold `lock` from extending a sequence until the arrays have been written."""

    def __init__(self, layers: int, page_shape: Sequence[int], dtype: np.dtype) -> None:
        self.arrays = [np.empty((0, *page_shape), dtype) for _ in range(layers)]
        self.page_bytes = layers * math.prod(page_shape) * dtype.itemsize
        self.lock = threading.Lock()
        self._live: weakref.WeakSet[Page] = weakref.WeakSet()

    @property
    def capacity(self) -> int:
        return min(map(len, self.arrays))

    def extended(self, sequence: Pages, count: int) -> Pages:
        """With room for more positions. Its last page is copied if someone has already written further in it."""
        pages, used, length = list(sequence.pages), sequence.length % PAGE, sequence.length + count
        if used and pages[-1].filled > used:
            (own,) = self._new_pages(1)
            for array in self.arrays:
                array[own.number] = array[pages[-1].number]
            pages[-1] = own
        if missing := -(-length // PAGE) - len(pages):
            pages += self._new_pages(missing)
        for i in range(sequence.length // PAGE, len(pages)):
            pages[i].filled = min(length - i * PAGE, PAGE)
        return Pages(tuple(pages), length)

    def trim(self) -> None:
        """Give memory back if most pages are free, unless the pool is in use."""
        if self.capacity > max(4 * len(self._live), LEAST_PAGES) and self.lock.acquire(blocking=False):
            try:
                self._shrink(list(self._live))
            except MemoryError:
                pass  # the larger arrays still serve
            finally:
                self.lock.release()

    def _new_pages(self, count: int) -> list[Page]:
        taken = {page.number for page in self._live}
        if len(taken) + count > self.capacity:
            self._resize(max(2 * self.capacity, len(taken) + count, LEAST_PAGES), max(taken, default=-1) + 1)
        free = (number for number in range(self.capacity) if number not in taken)
        pages = [Page(next(free)) for _ in range(count)]
        self._live.update(pages)
        return pages

    def _shrink(self, live: list[Page]) -> None:
        """The pages that lie high move into the gaps first."""
        gaps = set(range(len(live))) - {page.number for page in live}
        for page in live:
            if page.number >= len(live):
                gap = gaps.pop()
                for array in self.arrays:
                    array[gap] = array[page.number]
                page.number = gap
        self._resize(max(2 * len(live), LEAST_PAGES), len(live))

    def _resize(self, capacity: int, used: int) -> None:
        """Layer by layer, so that little memory is held twice. If memory runs out, all go back to one size."""
        try:
            for i, old in enumerate(self.arrays):
                shape = (capacity, *old.shape[1:])
                new = aligned_bytes(math.prod(shape) * old.itemsize, zeroed=True).view(old.dtype).reshape(shape)
                new[:used] = old[:used]
                self.arrays[i] = new
        finally:
            capacity = self.capacity
            self.arrays = [array[:capacity] for array in self.arrays]


def table_of(sequences: Sequence[Pages]) -> np.ndarray:
    """The numbers of their pages. Its width is a power of two, so that few calls bring a new shape."""
    width = 1 << (max(len(each.pages) for each in sequences) - 1).bit_length()
    table = np.zeros((len(sequences), width), np.int32)
    for row, sequence in zip(table, sequences):
        row[: len(sequence.pages)] = [page.number for page in sequence.pages]
    return table
