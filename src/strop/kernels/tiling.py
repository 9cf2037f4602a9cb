"""Ways to cover an axis with vectors or tiles. Each is used as a `for` loop whose body is generated once per shape."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from strop.ir.dims import Dim, at_least
from strop.kernels.cursor import Cursor, Lanes
from strop.simd import Function, Index, Vec, portable, select
from strop.simd.function import index_min

WASTE = 0.04  # the share of work that may be done twice before a second, smaller tile is generated


def next_power(n: int) -> int:
    return 1 << (n - 1).bit_length()


def sweep(fn: Function, extent: Dim, axis: int, lanes: int, block: int, masked: bool) -> Iterator[tuple[Index, Lanes]]:
    """Cover an axis exactly: by `block` elements at a time, then by single vectors, then by part of one."""
    count = fn.size(extent)
    if isinstance(count, int) and not fn.scalable:
        done = count - count % block
        for start in fn.loop(done, step=block):
            yield start, Lanes(axis, block)
        for start, rest in vector_pieces(count - done, axis, lanes):
            yield done + start, rest
        return
    end: Index = 0
    for width in dict.fromkeys([block, lanes]):
        size = fn.elements(width)
        begin, end = end, count - fn.index(count) % size
        for start in fn.loop(end, begin, size):
            yield start, Lanes(axis, width)
        if not fn.scalable and extent % width == 0:  # at every size, so nothing is left
            return
    if lanes > 1 and masked:
        with fn.when(fn.index(end) < count):
            yield end, Lanes(axis, lanes, count - end)
    elif lanes > 1:
        for start in fn.loop(count, end):
            yield start, Lanes(axis, 1)


def vector_pieces(count: int, axis: int, lanes: int, joined: bool = True) -> list[tuple[int, Lanes]]:
    """A known count as runs of whole vectors, each a power of two of them, and then part of a vector."""
    whole = portable.pieces(count // lanes) if joined and lanes > 1 else [(start, 1) for start in range(count // lanes)]
    runs = [(start * lanes, Lanes(axis, size * lanes)) for start, size in whole]
    if rest := count % lanes:
        runs.append((count - rest, Lanes(axis, next_power(rest), None if rest == next_power(rest) else rest)))
    return runs


def tile_sizes(extent: int, size: int) -> list[tuple[int, int]]:
    """(size, how many) of the tiles that cover a known extent. One size alone may overlap at the end."""
    count = -(-extent // size)
    size = -(-extent // count)
    smaller = count * size - extent
    return [(size, count)] if smaller <= WASTE * extent else [(size, count - smaller), (size - 1, smaller)]


def full_tiles(fn: Function, extent: int, size: int) -> Iterator[tuple[Index, int]]:
    """Tiles of one size, which the extent must reach; the last is moved back over its neighbour."""
    for start in fn.loop(extent, step=size):
        yield (index_min(start, extent - size) if extent % size else start), size


def tiles(fn: Function, extent: Dim, size: int, short: bool = True) -> Iterator[tuple[Index, int]]:
    """Cover an axis with (start, size) tiles. The last may be moved back over its neighbour, which is harmless as
    long as a step does not read what it writes.

    Without `short`, a varying axis is skipped when it is shorter than a tile.
    """
    if isinstance(extent, int):
        done = 0
        for each, count in tile_sizes(extent, size):
            stop = done + each * count
            for start in fn.loop(stop, done, each):
                yield (start if stop <= extent else index_min(start, extent - each)), each
            done = stop
        return
    length = fn.index(fn.size(extent))
    with fn.when(at_least(extent, size) or size == 1 or length >= size):
        for start in fn.loop(length, step=size, runs=True):
            yield index_min(start, length - size), size
    if short and not at_least(extent, size) and size > 1:
        with fn.when(length < size):
            for start in fn.loop(length, runs=True):
                yield start, 1


def pass_over_rows(at: Cursor, depth: int, passes: Sequence[Callable[[Cursor], None]]) -> None:
    """Each pass takes some rows in turn, so that the long wait for one row's scale is spent on the others."""
    fn, axis = at.fn, len(at.step.space) - 2
    rows = fn.size(at.step.space[axis]) if axis >= 0 else 1
    size = max(fn.target.l1_bytes // 16 // max(depth, 1), 2)
    for outer in at.nest(range(axis)):
        for first in fn.loop(rows, step=size, runs=True):
            for work in passes:
                for i in fn.loop(index_min(first + size, rows), first, runs=True):
                    work(outer.moved(axis if axis >= 0 else None, i))


def whole_vectors(value: Vec, lanes: Lanes, width: int) -> list[Vec]:
    """What `sweep` gave lanes for, as vectors of one width, with zeros in the lanes that do not exist."""
    if lanes.width >= width and lanes.count is None:
        return value.split(width)
    count = lanes.width if lanes.count is None else lanes.count
    return [select(portable.first_lanes(value, width, count), value.part(0, width), 0)]
