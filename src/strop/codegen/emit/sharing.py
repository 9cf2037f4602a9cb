"""How a step or a chain is cut into parts for threads.

Each thread starts with an equal run of parts. Large steps have several parts for each thread, so that a fast core can
take some from a slow one. With many threads a second axis is cut too: 64 threads share 14 rows of 16 blocks of channels
as 7 by 8 parts, where the rows alone would occupy 14.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from strop.codegen.bands.chain import Chain
from strop.ir import Dim
from strop.ir.dims import ceil_div, dim_max, dim_min, product
from strop.kernels.step import Step

PART_CYCLES = 1500  # each thread is called in turn, so n of them need n * n times this much work
FINE_CYCLES = 60_000  # the least work in one of a thread's several parts
MOST_EACH = 4  # parts for one thread
FINE_PIXELS = 96  # in a part that shares its weights with others, so that a partly used tile matters little
WASTED_ROWS = 2  # what a part of a chain costs in calls and partly used tiles
FETCH_CYCLES = 1 / 16  # for each byte that a thread reads or writes
MARGIN = 0.85  # a second axis must save this much: it costs threads the rows that they hold in their caches


@dataclass(frozen=True)
class Sharing:
    """How work is cut for threads.

    `cuts` has the number of parts along each axis; the last varies fastest with the part's number.
    A chain's axes are those of its last step.
    """

    threads: int
    cuts: dict[int, Dim]

    @property
    def parts(self) -> Dim:
        return product(self.cuts.values())


ALONE = Sharing(1, {})


def is_one(count: Dim) -> Dim:
    """1 if the count is at most 1, and else 0: a condition, as a dimension."""
    return 1 // dim_max(count, 1)


def threads_for(cycles: float, threads: int) -> int:
    return min(threads, math.isqrt(int(cycles // PART_CYCLES)))


def least_shared_size(step: Step, cycles: float, threads: int) -> int:
    """The size of the step's index space below which a call is quicker without the threads."""
    return int(step.estimate(product(step.extents)) * threads * threads * PART_CYCLES / 2 / cycles)


def share_step(step: Step, cycles: float, threads: int) -> Sharing:
    axes = [axis for axis in range(len(step.space)) if step.kernel.splits and _whole_blocks(step, axis) > 1]
    axes = [axis for axis in axes if step.kernel.granule(step, axis) == 1 or isinstance(step.space[axis], int)]
    if threads < 2 or not axes:
        return ALONE

    def cost(cuts: dict[int, int]) -> float:
        """The cycles of the largest part."""
        shares = {axis: math.ceil((n := _whole_blocks(step, axis)) / count) / n for axis, count in cuts.items()}
        fetched = sum(
            step.typical_bytes(view) * math.prod(share for axis, share in shares.items() if view.strides[axis] != 0)
            for view in step.views
        )
        return cycles * math.prod(shares.values()) + fetched * FETCH_CYCLES

    plain = {_best_axis(step, axes, threads): threads}
    grids = [{a: n, b: threads // n} for a in axes for b in axes if a < b for n in range(2, threads // 2 + 1)]
    grid = min(grids, key=cost, default=plain)
    chosen = grid if cost(grid) < MARGIN * cost(plain) else plain
    cuts: dict[int, Dim] = {axis: _parts_needed(_blocks(step, axis), count) for axis, count in chosen.items()}
    threads, axis = int(product(cuts.values())), max(cuts)
    least = _whole_blocks(step, axis) * FINE_CYCLES * threads / int(cuts[axis]) / cycles
    if step.weights and step.weights.strides[axis] == 0:
        pixels = step.estimate(product(step.space[:-1])) * int(cuts[axis]) / threads
        least = max(least, _whole_blocks(step, axis) * FINE_PIXELS / max(pixels, 1))
    if step.kernel.granule(step, axis) == 1 or step.space[axis] % step.kernel.granule(step, axis) == 0:
        cuts[axis] *= _parts_per_thread(_blocks(step, axis), int(cuts[axis]), least)
    return Sharing(threads, cuts)


def share_chain(chain: Chain, cycles: float, threads: int) -> Sharing:
    """Cut a chain by rows, and by images too where the rows that each part repeats would cost more."""
    last, step = chain.links[-1], chain.links[-1].step
    if threads < 2:
        return ALONE
    image = max(last.image_axes, key=lambda axis: step.estimate(step.space[axis]), default=None)
    images = 1 if image is None else step.space[image]

    def cost(count: int) -> float:
        rows = math.ceil(step.estimate(last.rows) / (threads // count)) + chain.lead + WASTED_ROWS
        return math.ceil(step.estimate(images) / count) * rows * (1 if count > 1 else MARGIN)

    count = min(range(1, max(min(threads, step.estimate(images)), 1) + 1), key=cost)
    rows, count = _parts_needed(last.rows, threads // count), _parts_needed(images, count)
    if image is not None and step.estimate(images) > 1:
        least = step.estimate(images) * FINE_CYCLES * rows / cycles
        return Sharing(rows * count, {last.axis: rows, image: count * _parts_per_thread(images, count, least)})
    # A thread's windows carry over from one of its parts to the next, but only if there is a single image.
    least = max(step.estimate(last.rows) * FINE_CYCLES / cycles, step.estimate(chain.band))
    return Sharing(
        rows, {last.axis: rows * dim_max(_parts_per_thread(last.rows, rows, least) * is_one(product(last.images)), 1)}
    )


def _best_axis(step: Step, axes: list[int], threads: int) -> int:
    """The axis to cut, if only one is.

    That is the rows, which each thread then keeps from layer to layer. If the weights outweigh the image it is the
    channels, so that each thread reads only its share of them.
    """
    even = [
        axis for axis in axes if _whole_blocks(step, axis) >= 6 * threads or _whole_blocks(step, axis) % threads == 0
    ]
    heavy = step.weights and step.typical_bytes(step.weights) > 4 * step.typical_bytes(step.views[1])
    if heavy and len(step.space) - 1 in even:
        return len(step.space) - 1
    return even[0] if even else max(axes, key=lambda axis: _whole_blocks(step, axis))


def _blocks(step: Step, axis: int) -> Dim:
    return ceil_div(step.space[axis], max(step.kernel.granule(step, axis), 1))


def _whole_blocks(step: Step, axis: int) -> int:
    return step.estimate(step.space[axis]) // max(step.kernel.granule(step, axis), 1)


def _parts_needed(length: Dim, count: int) -> int:
    """The fewest parts of `length` that are each no longer than `count` parts would be."""
    return math.ceil(length / math.ceil(length / count)) if isinstance(length, int) and length else count


def _parts_per_thread(length: Dim, threads: int, least: float) -> Dim:
    """How many parts each thread gets along an axis: the most that are `least` long and lose little to rounding."""
    if not isinstance(length, int):
        return dim_max(dim_min(length // (threads * max(math.ceil(least), 32)), MOST_EACH), 1)
    whole = math.ceil(length / threads)
    counts = [n for n in range(2, MOST_EACH + 1) if whole >= n * least and n * math.ceil(whole / n) <= 1.01 * whole]
    return max(counts, default=1)
