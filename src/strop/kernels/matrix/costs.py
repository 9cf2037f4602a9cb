"""What the register tiles of a matrix product cost, from which their size is chosen."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from strop.ir.dims import Dim, estimate
from strop.kernels.tiling import tile_sizes
from strop.simd.products import Product
from strop.simd.target import Target

MOST_ROWS = 12
MANY_PIXELS = 24  # what tiles are chosen for, at least, where the number varies


class Size(NamedTuple):
    """The size of a product: the pixels that share weights, and those weights."""

    pixels: Dim
    channels: Dim
    taps: int
    depth: Dim
    typical: Mapping[str, int]

    def estimate(self, dim: Dim) -> int:
        return estimate(dim, self.typical)

    @property
    def planned_pixels(self) -> int:
        return max(self.estimate(self.pixels), 1 if isinstance(self.pixels, int) else MANY_PIXELS)


def fits(target: Target, kind: Product, rows: int, vectors: int) -> bool:
    return kind.registers(rows, vectors) <= target.registers


def _tile_cycles(kind: Product, rows: int, vectors: int) -> float:
    """A tile's cycles for one step of depth: the busiest of multipliers, load ports and the accumulator chain, and some
    overhead."""
    return (
        max(kind.multiplies(rows, vectors) * kind.cycles, kind.loads(rows, vectors) / 2, kind.latency)
        + 0.05 * rows
        + 0.15 * vectors
        + 0.2
    )


@lru_cache(maxsize=4096)
def cover_cycles(kind: Product, pixels: int, rows: int, vectors: int) -> float:
    return sum(count * _tile_cycles(kind, size, vectors) for size, count in tile_sizes(pixels, rows))


def best_rows(target: Target, kind: Product, vectors: int, pixels: int | None) -> int:
    return _best_rows(target.registers, kind, vectors, pixels)


@lru_cache(maxsize=4096)
def _best_rows(registers: int, kind: Product, vectors: int, pixels: int | None) -> int:
    sizes = [rows for rows in range(1, MOST_ROWS + 1) if rows == 1 or kind.registers(rows, vectors) <= registers]
    if pixels is None:
        return max(size for size in sizes if size in (1, 2, 3, 4, 6, 8))  # others would waste more of the last tile
    return tile_sizes(pixels, min(sizes, key=lambda rows: cover_cycles(kind, pixels, rows, vectors)))[0][0]
