"""The pass that turns float rows, or an image's windows, into small integers with a scale for each.

A row of the result is its integers, in whole steps of the product, and then two steps that hold an int32 and the
float32 scale. For bytes that number is the zero point. For paired words it is the sum of the row's pairs' products.
A NaN or an infinity makes the scale NaN.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from strop.ir import Dim, Node, Shape, TensorType
from strop.ir.dims import product, round_up
from strop.kernels.cursor import Cursor, Lanes
from strop.kernels.kernel import Builder, Kernel, Strides
from strop.kernels.matrix.pairs import crossed, pair_count
from strop.kernels.step import Step, dense_strides
from strop.kernels.tiling import pass_over_rows, sweep, whole_vectors
from strop.kernels.views import windows
from strop.operators.primitives.contraction import NO_PADS, slide
from strop.simd import Index, Pointer, Vec, select
from strop.simd.products import Product
from strop.simd.target import Target
from strop.simd.vector import F32, I32, fold_lanes

# A sum is at most the product of its operands' lengths, so with these neither it nor an input plus a weight overflows.
LENGTH, PEAK = 45_000, 16_383
DEEPEST = 1 << 16  # beyond this, a sum of bytes might overflow, and words would be as coarse as bytes
LEAST = 1e-36  # scale, whose inverse is finite
ORDINARY = (1e-15, 1e15)  # of a row's largest element, for its squares to be summed
CACHE_LINE = 64


def trailer_start(depth: Dim, kind: Product) -> Dim:
    return round_up(depth, kind.depth)


def word_scales(largest: np.ndarray, length: np.ndarray) -> np.ndarray:
    return np.maximum(np.maximum(length / LENGTH, largest / PEAK), LEAST)


@dataclass(frozen=True)
class QuantizeRows(Kernel):
    """With a `window` (size, strides, dilations), its operand is a padded image."""

    kind: Product
    fixed_axes = 1
    merges_inner = True
    overlaps = False
    takes_tail = False

    def pairs(self, depth: Dim) -> int:
        return pair_count(int(depth)) if self.kind.paired else 0

    def result_type(self, x: TensorType, **window: Any) -> TensorType:
        pixels = slide(x.shape, pads=NO_PADS, **window) if window else x.shape[:-1]
        used = trailer_start(x.shape[-1] * product(window.get("size", ())), self.kind) + 2 * self.kind.depth
        return TensorType(self.kind.a, (*pixels, round_up(used, CACHE_LINE // self.kind.a.itemsize)))

    def reference(self, x: np.ndarray, **window: Any) -> np.ndarray:
        result = np.zeros(self.result_type(TensorType(F32, x.shape), **window).shape, self.kind.a)
        if window:
            *outer, channel, row, column = windows(x.strides, window["strides"], window["dilations"])
            shape = (*result.shape[:3], *window["size"], x.shape[3])
            x = np.lib.stride_tricks.as_strided(x, shape, (*outer, row, column, channel)).reshape(*shape[:3], -1)  # type: ignore[arg-type]
        x, depth = x.astype(float), x.shape[-1]
        if self.kind.a.itemsize == 2:
            scale, zero = word_scales(np.abs(x).max(-1), np.linalg.norm(x, axis=-1)), np.zeros(x.shape[:-1])
        else:
            low = x.min(-1, initial=0)
            scale = np.maximum((x.max(-1, initial=0) - low) / 255, LEAST)
            zero = np.rint(-low / scale) + np.iinfo(self.kind.a).min
        span = np.iinfo(self.kind.a)
        result[..., :depth] = np.nan_to_num(np.rint(x / scale[..., None]) + zero[..., None]).clip(span.min, span.max)
        number = np.nan_to_num(zero).astype(I32) + crossed(result, self.pairs(depth), np.int32)
        trailer = np.stack([number, np.where(np.isfinite(scale), scale, np.nan).astype(F32).view(I32)], -1)
        start = int(trailer_start(depth, self.kind))
        result[..., start : start + 2 * self.kind.depth] = trailer.view(self.kind.a)
        return result

    def lay_out(self, step: Builder, node: Node) -> Strides:
        (x,), window = node.inputs, node.attrs
        source = step.dense(x, x.rank - 1)
        if "size" in window:
            *pixels, _, row, column = windows(source.strides, window["strides"], window["dilations"])
            step.start(self, node.output.shape, (*window["size"], x.shape[3]))
            step.add(source, (*pixels, 0, row, column, 1))
        else:
            step.start(self, node.output.shape, x.shape[-1:])
            step.add(source, (*source.strides[:-1], 0, 1))
        return tuple

    def describe(self, step: Step, target: Target) -> str:
        return f"{self.kind.a.name}_quantize_rows"

    def cycles(self, step: Step, target: Target) -> float:
        return step.estimate(product(step.space[:-1])) * row_cycles(target, [*map(step.estimate, step.inner)] or [1])

    def granule(self, step: Step, axis: int) -> int:
        return step.estimate(step.space[-1]) if axis == len(step.space) - 1 else 1

    def generate(self, at: Cursor) -> None:
        measure = self._measure_words if self.kind.a.itemsize == 2 else self._measure_bytes
        passes = [measure, self._convert, *[self._cross] * self.kind.paired]
        pass_over_rows(at, at.step.estimate(product(at.step.inner)), passes)

    def _trailer(self, at: Cursor) -> tuple[Pointer, Pointer]:
        start = at.places[0] + at.fn.size(trailer_start(product(at.step.inner), self.kind))
        return start.to(I32), start.to(F32) + 1

    def _pieces(self, at: Cursor, vectors: int) -> Iterator[tuple[Index, Vec, Lanes]]:
        """A row's floats, and where each piece lies in it."""
        fn, step, width = at.fn, at.step, at.fn.target.lanes(F32)
        inner: Shape = step.inner or (1,)
        last = len(step.extents) - 1 if step.inner else None
        for taps in fn.nest([fn.size(extent) for extent in inner[:-1]], runs=True):
            run = at.at(zip(range(len(step.space), len(step.extents)), taps))
            place = sum(tap * fn.size(stride) for tap, stride in zip(taps, dense_strides(inner)))
            for start, lanes in sweep(fn, inner[-1], last, width, vectors * width, True):  # type: ignore[arg-type]
                yield place + start, run.moved(last, start).load(1, lanes).splat(lanes.width), lanes

    def _reduced(self, at: Cursor, *parts: tuple[Callable[[Vec], Vec], Callable[[Vec, Vec], Vec]]) -> list[Vec]:
        """For each (function, way to combine), its result over the row and a zero."""
        width = at.fn.target.lanes(F32)
        totals = [at.fn.var(function(at.fn.constant(0, F32, width))) for function, _ in parts]
        for _, piece, lanes in self._pieces(at, 4):
            vectors = whole_vectors(piece, lanes, width)
            for total, (function, combine) in zip(totals, parts):
                total.set(combine(total.get(), reduce(combine, map(function, vectors))))
        return [fold_lanes(total.get(), combine) for total, (_, combine) in zip(totals, parts)]

    def _measure_words(self, at: Cursor) -> None:
        bits, squares = self._reduced(at, (_size_bits, Vec.max), (lambda x: x * x, operator.add))
        largest, root = bits.bits(F32), at.fn.target.sqrt
        ordinary = (largest > ORDINARY[0]) & (largest < ORDINARY[1])
        most = root(at.fn.index(at.fn.size(product(at.step.inner))).to(F32)) * (1 / LENGTH) * largest
        scale = select(ordinary, root(squares) * (1 / LENGTH), most).max(largest * (1 / PEAK))
        number, place = self._trailer(at)
        number.store(0)
        place.store(scale.max(LEAST) + (largest - largest))

    def _measure_bytes(self, at: Cursor) -> None:
        low, high = (partial(at.fn.target.extreme, kind, b_is_number=True) for kind in ("min", "max"))
        bits, least, most = self._reduced(at, (_size_bits, Vec.max), (lambda x: x, low), (lambda x: x, high))
        scale = (most * (1 / 255) - least * (1 / 255)).max(LEAST)
        number, place = self._trailer(at)
        number.store(at.fn.target.round_to_int(-least / scale) + int(np.iinfo(self.kind.a).min))
        place.store(scale + (bits.bits(F32) - bits.bits(F32)))

    def _convert(self, at: Cursor) -> None:
        target, dtype, (number, scale) = at.fn.target, self.kind.a, self._trailer(at)
        inverse, zero, span = 1 / scale.load(), number.load(), np.iinfo(dtype)
        for place, piece, lanes in self._pieces(at, 4):
            whole = target.round_to_int(piece * inverse)
            if dtype.itemsize == 1:
                whole = target.narrow(whole + zero, 0, dtype, span.min, span.max)
            else:
                whole = whole.max(span.min).min(span.max).to(dtype, fits=True)  # which a pack does in one
            (at.places[0] + place).store(whole, lanes.count)

    def _cross(self, at: Cursor) -> None:
        fn, pairs, width = at.fn, self.pairs(product(at.step.inner)), at.fn.target.lanes(I32)
        total, words = fn.var(fn.constant(0, I32, width)), at.places[0].to(I32)
        for start, lanes in sweep(fn, pairs // 2, 0, width, 2 * width, True):
            halves = [(words + start + skip).load(lanes.width, lanes.count) for skip in (0, pairs // 2)]
            for a, b in zip(*[whole_vectors(half, lanes, width) for half in halves]):
                total.set(fn.target.dot(self.kind, total.get(), a, b))
        self._trailer(at)[0].store(fold_lanes(total.get(), operator.add))


def row_cycles(target: Target, extents: list[int]) -> float:
    return int(product(extents[:-1])) * -(-extents[-1] // target.lanes(F32)) * 3 + 25


def _size_bits(x: Vec) -> Vec:
    """They order as sizes do, with NaN above all."""
    return abs(x).bits(I32)
