"""The kernel for Winograd's transforms: `left @ tile @ right.T`, a vector of channels at a time.

The space is (tiles..., row, column, channel) of the result, and the inner axes are the operand tile's.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from strop.ir import Dim, Node, Shape, TensorType, Value
from strop.ir.dims import product
from strop.kernels.accumulate import SOURCE
from strop.kernels.cursor import Cursor, Lanes
from strop.kernels.instructions import cost
from strop.kernels.kernel import Builder, Kernel, Strides
from strop.kernels.step import Step
from strop.kernels.tiling import sweep
from strop.simd import Vec
from strop.simd.target import Target

Rows = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Transform(Kernel):
    left: Rows
    right: Rows
    sizes: tuple[int, ...]  # of a tile of the convolution's results
    dilations: tuple[int, ...]
    fixed_axes = 3

    @classmethod
    def of(cls, matrices: Iterable[np.ndarray], sizes: Sequence[int], dilations: Sequence[int]) -> Self:
        left, right = (tuple(map(tuple, matrix.tolist())) for matrix in matrices)
        return cls(left, right, tuple(sizes), tuple(dilations))

    def by_tile(self, image_strides: Shape) -> Shape:
        """Strides over the five axes of tiles, then over a tile's rows, columns and channels."""
        image, row, column, channel = image_strides
        (height, width), (down, across) = self.sizes, self.dilations
        return image, row * down * height, row, column * across * width, column, row * down, column * across, channel

    def transformed(self, tiles: np.ndarray) -> np.ndarray:
        """The transform by NumPy, of tiles as [..., rows, columns, channels]. Integers wrap."""
        wide = np.float64 if tiles.dtype.kind == "f" else np.int64
        left, right = np.array(self.left, wide), np.array(self.right, wide)
        return np.einsum("ia,...abc,jb->...ijc", left, tiles.astype(wide), right, optimize=True).astype(tiles.dtype)

    @property
    def operands(self) -> tuple[int, int]:
        return len(self.left[0]), len(self.right[0])

    @property
    def results(self) -> tuple[int, int]:
        return len(self.left), len(self.right)

    def describe(self, step: Step, target: Target) -> str:
        return "{}_winograd_{}x{}to{}x{}".format(step.views[SOURCE].dtype.name, *self.operands, *self.results)

    def cycles(self, step: Step, target: Target) -> float:
        return step.estimate(product(step.space)) / target.lanes(step.views[SOURCE].dtype) * (4 + cost(step.result) / 3)

    def granule(self, step: Step, axis: int) -> int:
        return 1 if axis < len(step.space) - 3 else step.estimate(step.space[axis])

    def generate(self, at: Cursor) -> None:
        for tile in at.nest(range(len(at.step.space) - 3)):
            self.tile(tile)

    def tile(self, at: Cursor) -> None:
        channel, width = len(at.step.space) - 1, at.fn.target.lanes(at.step.views[SOURCE].dtype)
        for first, lanes in sweep(at.fn, int(at.step.space[channel]), channel, width, width, True):
            self._vector(at.moved(channel, first), lanes)

    def _vector(self, at: Cursor, lanes: Lanes) -> None:
        row, column, _, source_row, source_column = range(len(at.step.space) - 3, len(at.step.space) + 2)
        columns = []
        for j in range(self.operands[1]):
            places = [at.at([(source_row, i), (source_column, j)]) for i in range(self.operands[0])]
            columns.append(_times(self.left, [place.load(SOURCE, lanes) for place in places]))
        known = at.hoist(at.step.result, at.varying(row, column), lanes)
        for i, vectors in enumerate(zip(*columns)):
            for j, total in enumerate(_times(self.right, vectors)):
                there = at.at([(row, i), (column, j)])
                there.store(there.finish(lanes, known, total), lanes)


@dataclass(frozen=True)
class TilesIn(Transform):
    """The transform from a padded image to [image, down, phase, across, phase, point, 1, channel]."""

    def result_type(self, x: TensorType, tiles: Shape) -> TensorType:
        return TensorType(x.dtype, (*tiles, self.results[0] * self.results[1], 1, x.shape[3]))

    def reference(self, x: np.ndarray, tiles: tuple[int, ...]) -> np.ndarray:
        strides = [int(stride) for stride in self.by_tile(x.strides)]
        gathered = np.lib.stride_tricks.as_strided(x, (*tiles, *self.operands, x.shape[3]), strides)
        return self.transformed(gathered).reshape(*tiles, -1, 1, x.shape[3])

    def lay_out(self, step: Builder, node: Node) -> Strides:
        source, shape = step.dense(node.inputs[0], 3), node.output.shape
        step.start(self, (*shape[:5], *self.results, shape[7]), self.operands)
        *tiles, row, column, channel = self.by_tile(source.strides)
        step.add(source, (*tiles, 0, 0, channel, row, column))
        return lambda s: (*s[:5], s[5] * self.results[1], s[5], s[7])


@dataclass(frozen=True)
class TilesOut(Transform):
    """The transform from the products of each tile's points to an image, which is a whole number of tiles."""

    def result_type(self, x: TensorType) -> TensorType:
        sides = [count * gap * size for count, gap, size in zip(x.shape[1:5:2], self.dilations, self.sizes)]
        return TensorType(x.dtype, (x.shape[0], *sides, x.shape[7]))

    def reference(self, x: np.ndarray) -> np.ndarray:
        return self.as_image(self.transformed(x.reshape(*x.shape[:5], *self.operands, -1)))

    def as_image(self, tiles: np.ndarray) -> np.ndarray:
        moved = tiles.transpose(0, 1, 5, 2, 3, 6, 4, 7)
        return moved.reshape(len(moved), math.prod(moved.shape[1:4]), math.prod(moved.shape[4:7]), moved.shape[7])

    def lay_out(self, step: Builder, node: Node) -> Strides:
        self.start(step, node.inputs[0])
        return self.by_tile

    def start(self, step: Builder, x: Value, *inner: Dim) -> None:
        """Start the step, with any further inner axes, along which the products do not move."""
        source = step.dense(x, 7)
        step.start(self, (*x.shape[:5], *self.results, x.shape[7]), (*self.operands, *inner))
        *tiles, point, _, channel = source.strides
        step.add(source, (*tiles, 0, 0, channel, point * self.operands[1], point, *[0] * len(inner)))


def _times(matrix: Rows, vectors: Sequence[Vec]) -> list[Vec]:
    """`matrix @ vectors`. Rows for opposite points differ only in sign at odd places, so even and odd sums are
    shared."""
    results = []
    for row in matrix:
        (a, even), (b, odd) = (_combine(row[start::2], vectors[start::2] or vectors) for start in (0, 1))
        sign, total = _combine([a, b], [even, odd])
        results.append(total if sign > 0 else -total)
    return results


def _combine(factors: Sequence[float], vectors: Sequence[Vec]) -> tuple[int, Vec]:
    """A weighted sum as (sign, vector); the sign is 0 if there is nothing to add."""
    terms = sorted(((f, v) for f, v in zip(factors, vectors) if f), key=lambda term: (abs(term[0]) != 1, -term[0]))
    if not terms:
        return 0, vectors[0]
    (first, total), sign = terms[0], 1 if terms[0][0] > 0 else -1
    total = total if abs(first) == 1 else total * abs(first)
    for factor, vector in terms[1:]:
        if abs(factor) == 1:
            total = total + vector if factor == sign else total - vector
        else:
            total = vector.mul_add(factor * sign, total)
    return sign, total
