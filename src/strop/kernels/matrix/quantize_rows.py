"""The pass that turns float rows, or an image's windows, into small integers with a scale for each.

A row of the result is its integers, in whole steps of the product, and then a trailer of two steps: an int32 and the
float32 scale. For bytes that number is the zero point. For paired int16 it is the sum of the row's pairs' products.
A NaN or an infinity makes the scale NaN.

With a `RowCheck`, a row that one scale would not serve is marked by a scale of 0, and holds bfloat16 instead:

    row                    scale     elements
    0.5  -1.0   2.0  0.25  1.22e-4   4096  -8192  16383  2048
    0.5  -1.0   2e6  0.25  0         the upper halves of the floats, since int16 would be 0 0 16383 0
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from strop.ir import Dim, Node, Shape, TensorType
from strop.ir.dims import product, round_up
from strop.kernels.cursor import Cursor, Lanes
from strop.kernels.kernel import Builder, Kernel, Strides
from strop.kernels.matrix.pairs import crossed, pair_count
from strop.kernels.step import Step, dense_strides
from strop.kernels.tiling import next_power, sweep, whole_vectors
from strop.kernels.views import windows
from strop.operators.primitives.contraction import NO_PADS, slide
from strop.simd import Index, Pointer, Vec, select
from strop.simd.function import index_min
from strop.simd.products import Product
from strop.simd.target import Target
from strop.simd.vector import F32, I32, fold_each, fold_lanes

SOURCE, FACTORS = 1, 2  # views
# A sum is at most the product of its operands' lengths, so with these neither it nor an input plus a weight overflows.
LENGTH, PEAK = 45_000, 16_383
DEEPEST = 1 << 16  # beyond this, a sum of bytes might overflow, and int16 would be as coarse as bytes
LEAST = 1e-36  # scale, whose inverse is finite
ORDINARY = (1e-15, 1e15)  # of a row's largest element, for its squares to be summed
FIRST_LOOK = 64  # elements of a long row that its check tries first
CACHE_LINE = 64
LARGEST_BFLOAT16 = 0x7F7F0000  # as a float32's bits

Combine = Callable[[Vec, Vec], Vec]


class RowCheck(NamedTuple):
    """A row passes if the sizes of its integers add up to `total`, with none counted for more than `cap`."""

    cap: int
    total: int


def trailer_start(depth: Dim, kind: Product) -> Dim:
    return round_up(depth, kind.depth)


def int16_scales(largest: np.ndarray, length: np.ndarray) -> np.ndarray:
    return np.maximum(np.maximum(length / LENGTH, largest / PEAK), LEAST)


def row_cycles(target: Target, extents: list[int]) -> float:
    return int(product(extents[:-1])) * -(-extents[-1] // target.lanes(F32)) * 3 + 25


@dataclass(frozen=True)
class QuantizeRows(Kernel):
    """The kernel of that pass. With a `window` (size, strides, dilations), its operand is a padded image. A second
    operand, if there is one, has a factor for each element of a row."""

    kind: Product
    check: RowCheck | None = None
    fixed_axes = 1
    merges_inner = True
    overlaps = False
    takes_tail = False

    def pairs(self, depth: Dim) -> int:
        return pair_count(int(depth)) if self.kind.paired else 0

    def result_type(self, x: TensorType, *factors: TensorType, **window: Any) -> TensorType:
        pixels = slide(x.shape, pads=NO_PADS, **window) if window else x.shape[:-1]
        used = trailer_start(x.shape[-1] * product(window.get("size", ())), self.kind) + 2 * self.kind.depth
        return TensorType(self.kind.a, (*pixels, round_up(used, CACHE_LINE // self.kind.a.itemsize)))

    def reference(self, x: np.ndarray, *factors: np.ndarray, **window: Any) -> np.ndarray:
        result = np.zeros(self.result_type(TensorType(F32, x.shape), **window).shape, self.kind.a)
        if window:
            *outer, channel, row, column = windows(x.strides, window["strides"], window["dilations"])
            shape = (*result.shape[:3], *window["size"], x.shape[3])
            x = np.lib.stride_tricks.as_strided(x, shape, (*outer, row, column, channel)).reshape(*shape[:3], -1)  # type: ignore[arg-type]
        floats, depth, span = x * factors[0] if factors else x, x.shape[-1], np.iinfo(self.kind.a)
        x, largest = floats.astype(float), np.abs(floats).max(-1)
        if self.kind.a.itemsize == 2:
            scale, zero = int16_scales(largest, np.linalg.norm(x, axis=-1)), np.zeros(x.shape[:-1])
        else:
            low = x.min(-1, initial=0)
            scale = np.maximum((x.max(-1, initial=0) - low) / 255, LEAST)
            zero = np.rint(-low / scale) + span.min
        steps, scale = x / scale[..., None], np.where(np.isfinite(scale), scale, np.nan)
        result[..., :depth] = np.nan_to_num(np.rint(steps) + zero[..., None]).clip(span.min, span.max)
        number = np.nan_to_num(zero).astype(I32) + crossed(result, self.pairs(depth), np.int32)
        if self.check:
            spread = np.minimum(np.abs(result[..., : depth - depth % 2]), self.check.cap).sum(-1) >= self.check.total
            marked = ~(spread & (largest > ORDINARY[0]) & (largest < ORDINARY[1])) & (largest != 0)
            bits = floats[marked].view(I32)
            result[marked, :depth] = np.where(bits & 0x7FFFFFFF < LARGEST_BFLOAT16, bits + 0x8000, bits) >> 16
            scale[marked] = 0
        start = int(trailer_start(depth, self.kind))
        trailer = np.stack([number, scale.astype(F32).view(I32)], -1)
        result[..., start : start + 2 * self.kind.depth] = trailer.view(self.kind.a)
        return result

    def lay_out(self, step: Builder, node: Node) -> Strides:
        (x, *factors), window, shape = node.inputs, node.attrs, node.output.shape
        source = step.dense(x, x.rank - 1)
        if "size" in window:
            inner = (*window["size"], x.shape[3])
            *pixels, _, row, column = windows(source.strides, window["strides"], window["dilations"])
            strides = (*pixels, 0, row, column, 1)
        else:
            inner, strides = x.shape[-1:], (*source.strides[:-1], 0, 1)
        step.start(self, shape, inner)
        step.add(source, strides)
        for each in factors:
            step.add(step.dense(each), (*[0] * len(shape), *dense_strides(inner)))
        return tuple

    def describe(self, step: Step, target: Target) -> str:
        return f"{self.kind.a.name}_quantize_rows"

    def cycles(self, step: Step, target: Target) -> float:
        return step.estimate(product(step.space[:-1])) * row_cycles(target, [*map(step.estimate, step.inner)] or [1])

    def granule(self, step: Step, axis: int) -> int:
        return step.estimate(step.space[-1]) if axis == len(step.space) - 1 else 1

    def generate(self, at: Cursor) -> None:
        """Rows go in groups that fit the first-level cache, so that one vector finds the scales of a whole group."""
        fn, axis = at.fn, len(at.step.space) - 2
        rows = fn.size(at.step.space[axis]) if axis >= 0 else 1
        fitting = fn.target.l1_bytes // 16 // max(at.step.estimate(product(at.step.inner)), 1)
        size = min(next_power(max(fitting, 2) + 1) // 2, fn.target.lanes(F32))
        if isinstance(rows, int):
            size = min(size, next_power(rows))
        for outer in at.nest(range(axis)):
            for first in fn.loop(rows, step=size, runs=True):
                start = outer.moved(axis if axis >= 0 else None, first)
                group = _Group(self, start, size, index_min(rows - first, size))
                if self.kind.a.itemsize == 2:
                    group.to_int16()
                else:
                    group.to_bytes()


class _Group:
    """The code for `count` neighbouring rows, at most `size`. Its vectors of scales have a lane for each."""

    def __init__(self, kernel: QuantizeRows, at: Cursor, size: int, count: Index) -> None:
        self.kernel, self.at, self.size, self.count = kernel, at, size, count
        self.fn, self.width, self.depth = at.fn, at.fn.target.lanes(F32), product(at.step.inner)

    def to_bytes(self) -> None:
        target, span = self.fn.target, np.iinfo(self.kernel.kind.a)
        low, high = (partial(target.extreme, kind, b_is_number=True) for kind in ("min", "max"))
        bits, least, most = self.reduced(
            (_largest_bits, Vec.max), (partial(reduce, low), low), (partial(reduce, high), high)
        )
        scales = (most * (1 / 255) - least * (1 / 255)).max(LEAST)
        zeros, inverses = self.spilled(target.round_to_int(-least / scales) + span.min), self.spilled(1 / scales)
        scales_or_nan = self.spilled(scales + (bits.bits(F32) - bits.bits(F32)))
        for i, row in self.rows():
            inverse, zero = (inverses + i).load(), (zeros + i).load()
            for place, piece, lanes in self.pieces(row):
                whole = target.round_to_int(piece * inverse) + zero
                (row.places[0] + place).store(target.narrow(whole, 0, span.dtype, span.min, span.max), lanes.count)
            self.store_trailer(row, zero, (scales_or_nan + i).load())

    def to_int16(self) -> None:
        fn, check = self.fn, self.kernel.check
        bits, squares = self.reduced((_largest_bits, Vec.max), (_squares, operator.add))
        largest, root = bits.bits(F32), fn.target.sqrt
        ordinary = (largest > ORDINARY[0]) & (largest < ORDINARY[1])
        length_bound = root(fn.index(fn.size(self.depth)).to(F32)) * (1 / LENGTH) * largest
        scales = select(ordinary, root(squares) * (1 / LENGTH), length_bound).max(largest * (1 / PEAK)).max(LEAST)
        self.convert(self.spilled(1 / scales))
        if check:
            passes = (ordinary & self.passing(check)) | bits.equals(0)
            final = self.spilled(select(passes, scales, 0.0))
        else:
            final = self.spilled(scales + (largest - largest))
        numbers = self.spilled(self.crossed() if self.kernel.kind.paired else fn.constant(0, I32, self.size))
        for i, row in self.rows():
            scale = (final + i).load()
            self.store_trailer(row, (numbers + i).load(), scale)
            if check:
                with fn.when(scale.bits(I32).equals(0), rarely=True):
                    for place, piece, lanes in self.pieces(row, vectors=1):
                        (row.places[0] + place).store(_bfloat16(piece), lanes.count)

    def convert(self, inverses: Pointer) -> None:
        span = np.iinfo(np.int16)
        for i, row in self.rows():
            inverse = (inverses + i).load()
            for place, piece, lanes in self.pieces(row):
                whole = self.fn.target.round_to_int(piece * inverse)
                whole = whole.max(span.min).min(span.max).to(np.int16, fits=True)  # which a pack does in one
                (row.places[0] + place).store(whole, lanes.count)

    def passing(self, check: RowCheck) -> Vec:
        """Which rows pass the check. Most long rows reach its total within their first few elements."""
        depth = int(self.depth)
        if depth < 2 * FIRST_LOOK:
            return self.capped_sizes(check.cap, depth) >= check.total
        sizes = self.fn.var(self.capped_sizes(check.cap, FIRST_LOOK))
        with self.fn.when(fold_lanes(sizes.get(), Vec.min) < check.total):
            sizes.set(self.capped_sizes(check.cap, depth))
        return sizes.get() >= check.total

    def capped_sizes(self, cap: int, count: int) -> Vec:
        """The sum of `min(abs(x), cap)` over each row's first `count` int16, but for a last one with no neighbour."""
        ones = self.fn.constant(0x10001, I32, self.width)

        def operands(pairs: Vec) -> tuple[Vec, Vec]:
            return abs(pairs.bits(np.int16)).min(cap).bits(I32), ones

        return self.dot_products(count // 2, [0], operands)

    def crossed(self) -> Vec:
        """The sum of each row's pairs' products."""
        steps = self.kernel.pairs(self.depth) // 2
        return self.dot_products(steps, [0, steps], lambda first, second: (first, second))

    def dot_products(self, steps: int, starts: Sequence[int], operands: Callable[..., tuple[Vec, Vec]]) -> Vec:
        """A dot product for each row. Its `operands` come from so many steps of the row's int16, from each start."""
        fn, width = self.fn, self.width
        sums = fn.stack(I32, self.size * width)
        for i, row in self.rows():
            total, packed = fn.var(fn.constant(0, I32, width)), row.places[0].to(I32)
            for step, lanes in sweep(fn, steps, 0, width, 4 * width, True):
                runs = [(packed + step + start).load(lanes.width, lanes.count) for start in starts]
                part = fn.constant(0, I32, width)
                for vectors in zip(*[whole_vectors(run, lanes, width) for run in runs]):
                    part = fn.target.dot(self.kernel.kind, part, *operands(*vectors))
                total.set(total.get() + part)
            (sums + i * width).store(total.get())
        return self.folded(sums, operator.add)

    def reduced(self, *parts: tuple[Callable[[list[Vec]], Vec], Combine]) -> list[Vec]:
        """For each part, its result over each row and a zero. A part is a function from some vectors to one, and a
        way to combine what that gives."""
        fn, width = self.fn, self.width
        starts = [function([fn.constant(0, F32, width)]) for function, _ in parts]
        partials = [fn.stack(start.dtype, self.size * width) for start in starts]
        for i, row in self.rows():
            totals = [fn.var(start) for start in starts]
            for _, piece, lanes in self.pieces(row):
                vectors = whole_vectors(piece, lanes, width)
                for total, (function, combine) in zip(totals, parts):
                    total.set(combine(total.get(), function(vectors)))
            for place, total in zip(partials, totals):
                (place + i * width).store(total.get())
        return [self.folded(place, combine) for place, (_, combine) in zip(partials, parts)]

    def folded(self, vectors: Pointer, combine: Combine) -> Vec:
        """From a vector for each row, a lane for each. Lanes past `count` hold any value."""
        return fold_each([(vectors + i * self.width).load(self.width) for i in range(self.size)], combine)

    def spilled(self, lanes: Vec) -> Pointer:
        """The vector in memory, where a loop over the rows can index it."""
        place = self.fn.stack(lanes.dtype, self.size)
        place.store(lanes)
        return place

    def rows(self) -> Iterator[tuple[Index, Cursor]]:
        axis = len(self.at.step.space) - 2
        for i in self.fn.loop(self.count, runs=True):
            yield i, self.at.moved(axis if axis >= 0 else None, i)

    def pieces(self, row: Cursor, vectors: int = 4) -> Iterator[tuple[Index, Vec, Lanes]]:
        """A row's floats, times their factors, and where each piece lies in it."""
        fn, step = self.fn, row.step
        inner: Shape = step.inner or (1,)
        last = len(step.extents) - 1 if step.inner else None
        for taps in fn.nest([fn.size(extent) for extent in inner[:-1]], runs=True):
            run = row.at(zip(range(len(step.space), len(step.extents)), taps))
            place = sum(tap * fn.size(stride) for tap, stride in zip(taps, dense_strides(inner)))
            for start, lanes in sweep(fn, inner[-1], last, self.width, vectors * self.width, True):  # type: ignore[arg-type]
                here = run.moved(last, start)
                piece = here.load(SOURCE, lanes)
                if len(step.views) > FACTORS:
                    piece *= here.load(FACTORS, lanes)
                yield place + start, piece.splat(lanes.width), lanes

    def store_trailer(self, row: Cursor, number: Vec, scale: Vec) -> None:
        start = row.places[0] + self.fn.size(trailer_start(self.depth, self.kernel.kind))
        start.to(I32).store(number)
        (start.to(F32) + 1).store(scale)


def _size_bits(x: Vec) -> Vec:
    """The bits of `abs(x)`, which order as sizes do, with NaN above all."""
    return abs(x).bits(I32)


def _largest_bits(vectors: list[Vec]) -> Vec:
    return reduce(Vec.max, map(_size_bits, vectors))


def _squares(vectors: list[Vec]) -> Vec:
    total = vectors[0] * vectors[0]
    for x in vectors[1:]:
        total = x.mul_add(x, total)
    return total


def _bfloat16(x: Vec) -> Vec:
    """The nearest, as int16, but never rounded up to infinity."""
    bits = x.bits(I32)
    return (select(_size_bits(x) < LARGEST_BFLOAT16, bits + 0x8000, bits) >> 16).to(np.int16, fits=True)
