"""Products whose operands or sums are shared out over a whole register tile, and so are written a tile at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np

from strop.simd.function import Function, Pointer
from strop.simd.portable import pieces
from strop.simd.products import Product
from strop.simd.vector import Vec, join

Tile: TypeAlias = list[list[Vec]]
Weights: TypeAlias = Callable[[int, int], Vec]  # of a step, for a column of the sums


@dataclass(frozen=True)
class TileProduct(Product):
    """`multiply` takes up to `steps` steps. Sums may lie otherwise than a tile's rows while they grow."""

    steps: int = 1
    widest: int = 8  # vectors in a tile of one row

    def versions(self, fn: Function) -> list[tuple[Vec | bool, Self]]:
        """The forms that it takes on different machines, each with the condition that chooses it."""
        return [(True, self)]

    def sums_from(self, rows: Tile) -> Tile:
        return rows

    def rows_from(self, sums: Tile, lanes: int) -> Tile:
        return sums

    def multiply(self, sums: Tile, sources: Sequence[Pointer], weights: Weights, steps: int) -> None:
        """`sources` has the start of each row's inputs."""
        cells = list(np.ndindex(len(sums), len(sums[0])))
        if len(sums[0]) >= len(sums):  # keep the shorter side of the tile in registers
            cells.sort(key=lambda cell: cell[1])
        for k in range(steps):
            inputs: dict[int, Vec] = {}
            columns: dict[int, Vec] = {}
            for i, j in cells:
                if j not in columns:
                    columns[j] = weights(k, j)
                if i not in inputs:
                    inputs[i] = self.load_a(sources[i] + k * self.depth, sums[0][0].lanes)
                sums[i][j] = sources[i].fn.target.dot(self, sums[i][j], inputs[i], columns[j])

    def _add(self, sums: Tile, inputs: Sequence[Vec], weights: Sequence[Vec]) -> None:
        for j, i in np.ndindex(len(weights), len(inputs)):
            sums[i][j] = sums[i][j].fn.target.dot(self, sums[i][j], inputs[i], weights[j])


@dataclass(frozen=True)
class ByElement(TileProduct):
    """An instruction that takes its inputs from any lane of a register, so that one load serves several steps."""

    def registers(self, rows: int, vectors: int) -> int:
        return rows * vectors + rows + min(vectors, 4) + self.spare

    def loads(self, rows: int, vectors: int) -> float:
        return rows / self.steps + vectors

    def multiply(self, sums: Tile, sources: Sequence[Pointer], weights: Weights, steps: int) -> None:
        runs, lanes = [self._run(source, steps) for source in sources], sums[0][0].lanes
        for k in range(steps):
            inputs = [run.shuffle([k] * lanes) for run in runs]
            self._add(sums, inputs, [weights(k, j) for j in range(len(sums[0]))])

    def _run(self, source: Pointer, steps: int) -> Vec:
        """A lane for each step."""
        unit = source.dtype if self.depth == 1 else np.dtype(f"i{self.depth}")
        runs = pieces(steps, 1 if self.steps * unit.itemsize < 8 else 0)  # no vector is shorter than 64 bits
        parts = [(source + start * self.depth).load_unaligned(unit, size) for start, size in runs]
        return join(parts).part(0, self.steps)


@dataclass(frozen=True)
class PairsOfBytes(ByElement):
    """Bytes are multiplied into 16 bits, where two steps are added before neighbouring lanes join the sums."""

    sharing: int = 1  # operands of 64 bits that a register holds

    @property
    def is_plain(self) -> bool:
        return False

    def takes(self, weights: np.ndarray | None) -> bool:
        """Whether these weights are safe. Only -128 * -128, twice, overflows."""
        return weights is not None and not ((weights[..., :-2] == -128) & (weights[..., 2:] == -128)).any()

    def registers(self, rows: int, vectors: int) -> int:
        return rows * vectors + -(-(rows + 2 * vectors) // self.sharing) + self.spare

    def as_b(self, weights: Vec) -> Vec:
        return weights

    def multiply(self, sums: Tile, sources: Sequence[Pointer], weights: Weights, steps: int) -> None:
        runs, lanes, target = [self._run(source, steps) for source in sources], sums[0][0].lanes, sources[0].fn.target
        for first in range(0, steps, 2):
            pair = range(first, min(first + 2, steps))
            columns = [[weights(k, j) for k in pair] for j in range(len(sums[0]))]
            for row, run in zip(sums, runs):
                inputs = [run.shuffle([k] * lanes).bits(self.a) for k in pair]
                row[:] = [target.dot_linked(self, total, inputs, column) for total, column in zip(row, columns)]


@dataclass(frozen=True)
class TwoRows(TileProduct):
    """A vector of sums is two rows by two columns. An odd row is paired with itself."""

    @property
    def is_plain(self) -> bool:
        return False

    def registers(self, rows: int, vectors: int) -> int:
        return (rows + rows % 2) * (vectors + 1) + 4

    def multiplies(self, rows: int, vectors: int) -> int:
        return (rows + rows % 2) * vectors

    def loads(self, rows: int, vectors: int) -> float:
        return 1.5 * (rows / self.steps + 2 * vectors)  # such cores multiply faster than they load

    def sums_from(self, rows: Tile) -> Tile:
        pairs = [zip(rows[i], rows[i : i + 2][-1]) for i in range(0, len(rows), 2)]
        return [[half for a, b in pair for half in _halves(a.part(0, 4), b.part(0, 4))] for pair in pairs]

    def rows_from(self, sums: Tile, lanes: int) -> Tile:
        pairs = [[_halves(a, b) for a, b in zip(pair[::2], pair[1::2])] for pair in sums]
        return [list(row) for pair in pairs for row in zip(*pair)]

    def multiply(self, sums: Tile, sources: Sequence[Pointer], weights: Weights, steps: int) -> None:
        runs = [source.load(2 * self.depth, steps * self.depth).bits(self.total) for source in sources]
        pairs = [_halves(runs[i], runs[i : i + 2][-1]) for i in range(0, len(runs), 2)]
        for k in range(steps):
            self._add(sums, [pair[k] for pair in pairs], [weights(k, j) for j in range(len(sums[0]))])


def _halves(a: Vec, b: Vec) -> list[Vec]:
    """The low halves of both, and the high halves."""
    return [a.bits(np.int64).shuffle(picks, b.bits(np.int64)).bits(a.dtype) for picks in ((0, 2), (1, 3))]


@dataclass(frozen=True)
class AcrossLanes(TileProduct):
    """The lanes lie along the depth, and all add into one scalar. A tile is one vector of those."""

    widest: int = 1

    @property
    def is_plain(self) -> bool:
        return False

    def columns(self, lanes: int) -> int:
        return 1

    def registers(self, rows: int, vectors: int) -> int:
        return 2 if rows == vectors == 1 else 1 << 10

    def load_a(self, place: Pointer, lanes: int, fold: int = 1, count: int = 0) -> Vec:
        return place.load(self.depth)

    def as_b(self, weights: Vec) -> Vec:
        return weights

    def sums_from(self, rows: Tile) -> Tile:
        return [[vector.lane(i) for vector in row for i in range(vector.lanes)] for row in rows]

    def rows_from(self, sums: Tile, lanes: int) -> Tile:
        return [[join(row[i : i + lanes]) for i in range(0, len(row), lanes)] for row in sums]
