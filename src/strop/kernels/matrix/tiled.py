"""The register-tiled kernel for matrix products and dense convolutions.

The space is (pixels..., channels) and the inner axes are (taps..., depth). A tile is some pixels by some vectors of
channels. Weights are packed as [block of channels][taps][depth / group][channel in block][group].

Channels that would leave lanes idle are folded: each takes two or four neighbouring lanes, which sum different steps
of the depth and are added at the end.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from strop.ir import Node, TensorType, Value
from strop.ir.dims import Dim, Expr, at_least, ceil_div, product, round_up
from strop.kernels.accumulate import SOURCE, WEIGHTS, Tail
from strop.kernels.cursor import Cursor, Lanes
from strop.kernels.instructions import cost
from strop.kernels.kernel import Builder, Kernel, Strides
from strop.kernels.long_sums import LONG_SUM, Blocks
from strop.kernels.matrix.costs import Size, best_rows, cover_cycles, fits
from strop.kernels.matrix.encodings import PLAIN, Encoding
from strop.kernels.matrix.prefetch import Prefetch, Stream
from strop.kernels.step import Step, View, dense_strides
from strop.kernels.tiling import next_power, tiles, vector_pieces
from strop.kernels.views import broadcast_strides, is_dense, windows
from strop.operators import primitives as p
from strop.operators.primitives.contraction import NO_PADS, slide
from strop.operators.registry import PRIMITIVES
from strop.simd import Index, Pointer, Var, Vec, join
from strop.simd.function import floor_div, index_min
from strop.simd.products import Product
from strop.simd.target import Target

MOST_VECTORS = 8
FEW_ROWS = 4  # of the tile for a varying number of pixels that turns out small
SURELY_MANY = 256  # typical pixels, which seldom turn out fewer than a tile has
USUAL_BEAMS = 5  # rows of the smaller tile for a decoder's batch
MOST_PAIRED = 3  # vectors of a paired tile, each of which keeps two of weights in registers
BYTE_CYCLES = 1 / 28  # to fetch weights from beyond the first-level cache
FOLD_CYCLES = 1.0  # to add up the lanes of one folded vector


@dataclass(frozen=True)
class Matrix(Kernel):
    product: Product
    lanes: int
    vectors: int
    fold: int = 1  # lanes for each channel
    rest: int = 0  # if given, the last group of the depth has only so many elements
    encoding: Encoding = PLAIN
    often_one_pixel: bool = False  # whether, of a number that varies, one is worth a second form of the code
    decodes: bool = False  # whether a few are too, as a decoder's beams are
    fixed_axes = 1
    weights_view = WEIGHTS
    has_single_form = True  # whether the class can write that form
    tables = 1  # operands that `pack` makes
    trailing_steps = 0  # of the depth, which are not multiplied

    @property
    def block(self) -> int:
        return self.lanes * self.vectors // self.fold

    @property
    def group(self) -> int:
        """Elements of the depth in one step."""
        return self.product.depth * self.fold

    @property
    def step_weights(self) -> int:
        return self.block * self.group

    @property
    def most_blocks(self) -> int:
        """The most blocks of channels in a tile of one pixel."""
        return max(MOST_VECTORS // self.vectors, 1)

    @classmethod
    def options(cls, target: Target, kind: Product, size: Size, folds: bool = True) -> list[Self]:
        """A kernel for each fold, with the block of channels that makes the cheapest tiles."""
        known, widest, options = isinstance(size.channels, int), target.lanes(kind.total), []
        folds = folds and known and isinstance(size.depth, int) and widest >= 8
        # Four sums keep up with weights from the second-level cache, and leave more blocks to share among threads.
        weights = size.taps * size.estimate(size.depth * size.channels) * kind.b.itemsize
        limit = 4 if size.pixels == 1 and weights > target.l2_bytes // 4 else MOST_VECTORS
        limit = MOST_PAIRED if kind.paired else limit
        for fold in (1, 2, 4) if folds else (1,):
            columns = max(size.estimate(size.channels), 1) * fold
            lanes = min(widest, max(next_power(columns), 4)) if known else widest
            most = min(limit, -(-columns // lanes)) if lanes > 1 or known else 1
            fitting = [cls(kind, lanes, n, fold) for n in range(1, most + 1) if fits(target, kind, 1, n)]
            options.append(min(fitting, key=lambda option: option.total_cycles(target, size)))
        return options

    def pack(self, weights: Value) -> list[Value]:
        """The tables that the kernel reads, from weights of [..., channels, taps, depth]."""
        *batch, channels, taps, depth = weights.shape
        block, group, first = self.block, self.group, len(batch)
        spare = [(0, round_up(channels, block) - channels), (0, 0), (0, round_up(depth, group) - depth)]
        padded = p.pad(self.encoding.encode(weights), [(0, 0)] * first + spare)
        split = p.reshape(padded, (*batch, ceil_div(channels, block), block, taps, ceil_div(depth, group), group))
        return [p.transpose(split, (*range(first + 1), first + 2, first + 3, first + 1, first + 4))]

    def unpack(self, depth: int, *tables: np.ndarray) -> np.ndarray:
        """The weights that `pack` was given, with spare channels after them."""
        *batch, blocks, taps, steps, block, group = tables[0].shape
        return np.moveaxis(self.encoding.decode(tables[0]), -2, -4).reshape(
            *batch, blocks * block, taps, steps * group
        )[..., :depth]

    def result_type(self, x: TensorType, table: TensorType, *_: TensorType, channels: Dim, **window: Any) -> TensorType:
        """A product, or with a `window` (size, strides, dilations, joined) a convolution of a padded image."""
        if not window:
            batch = p.broadcast_shapes(x.shape[:-2], table.shape[:-5])
            return TensorType(self.product.total, (*batch, x.shape[-2], channels))
        pixels = slide(x.shape, window["size"], window["strides"], window["dilations"], NO_PADS)
        return TensorType(self.product.total, (*pixels, channels * table.shape[0]))

    def reference(self, x: np.ndarray, *tables: np.ndarray, channels: int, **window: Any) -> np.ndarray:
        if not window:
            weights = self.unpack(x.shape[-1], *tables)[..., :channels, 0, :].swapaxes(-1, -2)
            return PRIMITIVES["contract"].compute(x, weights, self.product.total)
        groups, size = len(tables[0]), window.pop("size")
        depth = x.shape[3] // groups
        weights = self.unpack(depth * size[1] if window.pop("joined") else depth, *tables)[:, :channels]
        filters = weights.reshape(groups * channels, *size, depth)
        return PRIMITIVES["convolve"].compute(x, filters, self.product.total, groups, pads=NO_PADS, **window)

    def lay_out(self, step: Builder, node: Node) -> Strides:
        if "size" in node.attrs:
            return self._lay_out_convolution(step, node)
        (x, *tables), shape, group = node.inputs[: 1 + self.tables], node.output.shape, self.group
        source = self._source(step, x, x.rank - 1 if group > 1 else x.rank, x.shape[-1])
        step.start(self.for_depth(x.shape[-1]), shape, [ceil_div(x.shape[-1], group)])
        pixels = broadcast_strides(source.strides[:-1], x.shape[:-1], len(shape) - 1)
        step.add(source, (*pixels, 0, source.strides[-1] if group == 1 else group))
        for table in tables:
            packed, (per_block, _, per_step) = step.dense(table, table.rank - 5), dense_strides(table.shape)[-5:-2]
            batch = broadcast_strides(packed.strides[:-5], table.shape[:-5], len(shape) - 2)
            step.add(packed, (*batch, 0, per_block // self.block, per_step))
        return tuple

    def _lay_out_convolution(self, step: Builder, node: Node) -> Strides:
        """The space is (image, row, column, group, channel). A row of taps is one run of the depth where it can be."""
        (x, *tables), shape, group = node.inputs[: 1 + self.tables], node.output.shape, self.group
        (height, width), groups = node.attrs["size"], tables[0].shape[0]
        depth, channels, joined = x.shape[3] // groups, shape[3] // groups, node.attrs["joined"]
        inseparable = joined and width > 1 and (depth % group != 0 or len(tables) > 1)
        source = self._source(step, x, 2 if inseparable else 3, depth * width if inseparable else depth)
        *pixels, _, per_row, per_column = windows(source.strides, node.attrs["strides"], node.attrs["dilations"])
        columns = 1 if joined and is_dense(source, x.shape, 2) else width
        run = depth * width // columns
        steps = ceil_div(run, group)
        step.start(self.for_depth(run), (*shape[:3], groups, channels), (height, columns, steps))
        step.add(source, (*pixels, depth, 0, per_row, per_column, group))
        for table in tables:
            per_group, per_block, per_tap, per_step = dense_strides(table.shape)[:4]
            taps = (per_tap, per_step * steps) if joined else (per_tap * width, per_tap)
            step.add(step.dense(table), (0, 0, 0, per_group, per_block // self.block, *taps, per_step))
        return lambda strides: (*strides[:3], strides[3] * channels, strides[3])

    def _source(self, step: Builder, x: Value, first: int, run: Dim) -> View:
        """The view of the inputs. Integers are read in whole groups, past the end of a run."""
        return step.dense(x, first, slack=run % self.group != 0 and x.dtype.kind != "f")

    def for_depth(self, depth: Dim) -> Matrix:
        return replace(self, rest=depth % self.group) if isinstance(depth, int) else self

    def last_run(self, view: int) -> int:
        return self.rest or self.group if view == SOURCE else 1

    def total_cycles(self, target: Target, size: Size) -> float:
        steps = size.taps * -(-size.estimate(size.depth) // self.group)
        vectors = size.planned_pixels * -(-size.estimate(size.channels) * self.fold // self.lanes)
        cycles = steps * self.depth_cycles(target, size)
        return cycles if self.fold == 1 else 1.03 * cycles + vectors * FOLD_CYCLES

    def depth_cycles(self, target: Target, size: Size) -> float:
        """The cycles for one step of depth over the whole result."""
        pixels = size.planned_pixels
        blocks, rest = divmod(-(-size.estimate(size.channels) * self.fold // self.lanes), self.vectors)
        rows = best_rows(target, self.product, self.vectors, pixels if isinstance(size.pixels, int) else None)
        cycles = blocks * cover_cycles(self.product, pixels, rows, self.vectors)
        if rest:  # a narrower block, which is also more code
            cycles += 1.05 * cover_cycles(self.product, pixels, rows, rest)
        return cycles

    def describe(self, step: Step, target: Target) -> str:
        family = "conv" if product(step.inner[:-1]) != 1 else "gemm"
        folded = f"k{self.fold}" if self.fold > 1 else ""
        return f"{self.product.a.name}_{family}_{self._rows(step, target)}x{self.block}{folded}"

    def cycles(self, step: Step, target: Target) -> float:
        """The chooser's cost for the step's product, with its tail and the wait for its weights."""
        pixels, channels = step.estimate(product(step.space[:-1])), step.estimate(step.space[-1])
        taps, depth = step.estimate(product(step.inner[:-1])), step.estimate(step.inner[-1]) * self.group
        arithmetic = self.total_cycles(target, Size(max(pixels, 1), channels, taps, depth, {}))
        tail = pixels * channels / min(self.lanes, target.lanes(self.product.total)) * cost(step.result) / 3
        return max(arithmetic + tail, channels * taps * depth * step.views[WEIGHTS].dtype.itemsize * BYTE_CYCLES)

    def granule(self, step: Step, axis: int) -> int:
        return self.block if axis == len(step.space) - 1 else 1

    def generate(self, at: Cursor) -> None:
        fn, step = at.fn, at.step
        last, pixels = len(step.space) - 1, pixel_axis(step)
        shared = [axis for axis in range(last) if step.views[WEIGHTS].strides[axis] == 0 and axis != pixels]
        for batch in at.nest(axis for axis in range(last) if axis not in shared and axis != pixels):
            if pixels is None or not self._has_short_forms(step, pixels):
                self._by_spans(batch, shared, pixels)
                continue
            length, least = fn.index(fn.size(step.space[pixels])), 1
            size = self._rows(step, fn.target) if self.decodes else 1
            for count in sorted({1, min(USUAL_BEAMS, size), size}):
                with fn.when((length >= least) & (length <= count)):
                    for image in batch.nest(shared):
                        self._few_pixels(image, pixels, count)
                least = count + 1
            with fn.when(length > size):
                self._by_spans(batch, shared, pixels)

    def _has_short_forms(self, step: Step, pixels: int) -> bool:
        """Whether it has code of its own for one pixel and, in a decoder, for those that fill at most one tile."""
        return self.has_single_form and self.often_one_pixel and _may_be_single(step, pixels)

    def _by_spans(self, at: Cursor, shared: Sequence[int], pixels: int | None) -> None:
        """Cover the channels in spans whose weights stay in the second-level cache while all pixels pass."""
        fn, step, last = at.fn, at.step, len(at.step.space) - 1
        channels, even = fn.size(step.space[last]), step.space[last] % self.block == 0
        whole = floor_div(channels, self.block) * self.block
        block_bytes = step.estimate(product(step.inner)) * self.step_weights * step.views[WEIGHTS].dtype.itemsize
        span = self.block * max(1, fn.target.l2_bytes // 4 // max(block_bytes, 1))
        for first in fn.loop(channels, step=span, runs=True):
            following = at.moved(last, index_min(first + span, channels))
            prefetch = Prefetch(following, shared, pixels, self._rows(step, fn.target))
            for image in at.nest(shared):
                for rows in self.pixel_tiles(image, pixels):
                    for start in fn.loop(index_min(first + span, whole), first, self.block, runs=even):
                        self.tile([row.moved(last, start) for row in rows], pixels, self.block, prefetch)
                    if not even:
                        with fn.when(first + span > whole), fn.when(whole < channels):
                            self.tile([row.moved(last, whole) for row in rows], pixels, channels - whole, prefetch)

    def _few_pixels(self, at: Cursor, pixels: int, count: int) -> None:
        """One tile, in which the last pixel repeats, so that the weights pass through the core once."""
        if count == 1:
            return self._one_pixel(at, pixels)
        last, length = len(at.step.space) - 1, at.fn.size(at.step.space[pixels])
        rows = [at.moved(pixels, index_min(i, length - 1)) for i in range(count)]
        whole, rest = divmod(int(at.step.space[last]), self.block)
        for start in at.fn.loop(whole * self.block, step=self.block):
            self.tile([row.moved(last, start) for row in rows], pixels, self.block, Stream(at.moved(last, start)))
        if rest:
            rows = [row.moved(last, whole * self.block) for row in rows]
            self.tile(rows, pixels, rest, Stream(rows[0]))

    def _one_pixel(self, at: Cursor, pixels: int) -> None:
        """Compute one pixel, several blocks at once, since one has too few sums to keep the multipliers busy."""
        last, prefetch = len(at.step.space) - 1, Prefetch(at, (), None, 1)
        blocks, rest = divmod(int(at.step.space[last]), self.block)
        for start, count in tiles(at.fn, blocks, self.most_blocks) if blocks else ():
            self.tile([at.moved(last, start * self.block)], pixels, count * self.block, prefetch)
        if rest:
            self.tile([at.moved(last, blocks * self.block)], pixels, rest, prefetch)

    def _rows(self, step: Step, target: Target) -> int:
        axis = pixel_axis(step)
        if axis is None:
            return 1
        extent = step.space[axis]
        return best_rows(target, self.product, self.vectors, extent if isinstance(extent, int) else None)

    def pixel_tiles(self, at: Cursor, axis: int | None) -> Iterator[list[Cursor]]:
        if axis is None:
            yield [at]
            return
        extent, size = at.step.space[axis], self._rows(at.step, at.fn.target)
        for start, count in tiles(at.fn, extent, size, short=False):
            yield [at.moved(axis, start).moved(axis, i) for i in range(count)]
        is_covered = at_least(extent, size) or (self.decodes and self._has_short_forms(at.step, axis))
        if not isinstance(extent, int) and size > 1 and not is_covered:
            # With fewer pixels than a tile, the last repeats. Where that is unlikely, the least code will do.
            length = at.fn.index(at.fn.size(extent))
            few = 1 if at.step.estimate(extent) >= SURELY_MANY else min(size - 1, FEW_ROWS)
            with at.fn.when(length < size):
                for start in at.fn.loop(length, step=few, runs=True):
                    yield [at.moved(axis, index_min(start + i, length - 1)) for i in range(few)]

    def tile(self, rows: Sequence[Cursor], pixels: int | None, channels: Index, prefetch: Prefetch) -> None:
        fn, step = rows[0].fn, rows[0].step
        last = len(step.space) - 1
        if isinstance(channels, int):
            pieces = vector_pieces(channels, last, self.lanes, fn.target.joins_freely)
        else:
            starts = range(0, self.block, self.lanes)
            pieces = [(start, Lanes(last, self.lanes, channels - start)) for start in starts]
        tail = Tail(rows[0], [pixels], pieces, self.lanes)
        start = first = tail.start(rows[0], self.product.total)
        if self.fold > 1:
            assert isinstance(channels, int)
            first = [fn.constant(0, self.product.total, self.lanes)] * -(-channels * self.fold // self.lanes)
        totals = [[fn.var(vector) for vector in first] for _ in rows]
        self.sum_taps(rows, totals, prefetch)
        sums = [[total.get() for total in row] for row in totals]
        tail.store(rows, self.results(rows, sums, start))

    def results(self, rows: Sequence[Cursor], sums: list[list[Vec]], start: Sequence[Vec]) -> list[list[Vec]]:
        """What the tail gets for each row of a tile."""
        return sums if self.fold == 1 else [self._unfolded(row, start) for row in sums]

    def _unfolded(self, sums: list[Vec], start: Sequence[Vec]) -> list[Vec]:
        """A row's sums, with the lanes of each channel added up."""
        for _ in range(self.fold // 2):
            pairs = [join(sums[i : i + 2]) for i in range(0, len(sums), 2)]
            sums = [x.shuffle(range(0, x.lanes, 2)) + x.shuffle(range(1, x.lanes, 2)) for x in pairs]
        sums = [total.part(0, first.lanes) for total, first in zip(sums, start)]
        return sums if self.product.total.kind == "f" else [total + first for total, first in zip(sums, start)]

    def is_long(self, step: Step) -> bool:
        """Whether one float sum might take so many steps that it drifts."""
        return self.product.total.kind == "f" and not at_least(LONG_SUM, product(step.inner))

    def sum_taps(self, rows: Sequence[Cursor], totals: list[list[Var]], prefetch: Prefetch) -> None:
        fn, step = rows[0].fn, rows[0].step
        axes = range(len(step.space), len(step.extents) - 1)
        with Blocks(fn, totals, product(step.inner) if self.is_long(step) else 0) as blocks:
            for taps in fn.nest([fn.size(extent) for extent in step.inner[:-1]], runs=True):
                self.sum_depth([row.at(zip(axes, taps)) for row in rows], totals, prefetch, blocks)

    def sum_depth(self, rows: Sequence[Cursor], totals: list[list[Var]], prefetch: Prefetch, blocks: Blocks) -> None:
        fn, step = rows[0].fn, rows[0].step
        short = self.rest > 0 and self.product.total.kind == "f"  # zero weights cancel stray integers, but not a NaN
        whole = step.inner[-1] - (1 if short else 0) - self.trailing_steps
        depth, last = len(step.extents) - 1, len(step.space) - 1
        unroll = self.unroll(fn.target, whole, len(rows) * len(totals[0]))
        starts = [rows[0].moved(last, i * self.block) for i in range(-(-len(totals[0]) // self.vectors))]

        def take(first: Index, k: int, count: int = 0) -> None:
            sources = [[row.moved(depth, first).moved(depth, k).places[SOURCE]] for row in rows]
            packed = [block.moved(depth, first).moved(depth, k).places[WEIGHTS] for block in starts]
            self.accumulate(totals, sources, packed, count)

        for begin, end in blocks.runs(fn.size(whole)):
            for first in fn.loop(end, begin, unroll, runs=at_least(whole, 1)):
                prefetch.advance(unroll * self.step_weights)
                for k in range(unroll):
                    take(first, k)
        if short:
            take(0, int(whole), self.rest)

    def unroll(self, target: Target, depth: Dim, size: int) -> int:
        if not isinstance(depth, int) or depth == 0:
            return 1
        # LLVM regroups a longer chain of separate integer additions, and then spills; on RISC-V, the addresses.
        few = self.product.spare or (size > 4 and not target.joins_freely)
        choices = (2,) if few else (depth,) if depth * size <= 60 else (4, 2, 3)
        return next((n for n in choices if depth % n == 0 and (n * size <= 36 or depth * size <= 60)), 1)

    def accumulate(
        self, totals: list[list[Var]], sources: Sequence[Sequence[Pointer]], packed: Sequence[Pointer], count: int = 0
    ) -> None:
        """One step, or linked steps, given each row's inputs and each block's weights. `count` cuts a step short."""
        kind, size = self.product, self.lanes * self.product.depth
        cells = [(i, j) for i in range(len(totals)) for j in range(len(totals[0]))]
        if len(totals[0]) > len(totals):  # keep the shorter side of the tile in registers
            cells.sort(key=lambda cell: cell[1])
        inputs: dict[int, list[Vec]] = {}
        weights: dict[int, list[Vec]] = {}
        for i, j in cells:
            if j not in weights:
                block, vector = divmod(j, self.vectors)
                places = [packed[block] + (link * self.vectors + vector) * size for link in range(len(sources[i]))]
                weights[j] = [self.encoding.load(place, kind, self.lanes) for place in places]
            if i not in inputs:
                inputs[i] = [kind.load_a(place, self.lanes, self.fold, count) for place in sources[i]]
            totals[i][j].set(self.multiply(totals[i][j].get(), inputs[i], weights[j]))

    def multiply(self, total: Vec, inputs: Sequence[Vec], weights: Sequence[Vec]) -> Vec:
        return total.fn.target.dot_linked(self.product, total, inputs, weights)


def _may_be_single(step: Step, pixels: int) -> bool:
    """Whether the step may have one pixel, against constant weights."""
    extent, weights = step.space[pixels], step.views[WEIGHTS].buffer
    varies = isinstance(extent, Expr) and not at_least(extent, 2)
    return varies and isinstance(step.space[-1], int) and weights is not None and weights.region == "weights"


def pixel_axis(step: Step) -> int | None:
    """The axis along which a tile's pixels lie: the last of those that share weights, unless it is very short."""
    shared = [axis for axis in range(len(step.space) - 1) if step.views[WEIGHTS].strides[axis] == 0]
    return max(reversed(shared), key=lambda axis: min(step.estimate(step.space[axis]), 4), default=None)
