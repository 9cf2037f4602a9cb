"""Fusion across layers: a chain of steps runs over a band of image rows at a time.

A tensor that only the chain uses then shrinks to a window of a few rows, which stays in cache. When the last step has
reached row `t`, every other step and window has reached `slope * t + high` of its own rows.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from strop.codegen.schedule import Item, items_within, views_of
from strop.ir import Dim
from strop.ir.dims import divide, estimate, evaluate, product, symbols_of
from strop.kernels.step import Buffer, Step, View
from strop.simd.target import Target

LONGEST = 32  # steps in a chain
CALL_CYCLES = 300  # of one step on one band: the call, and a partly used tile
SPILL_CYCLES = 1 / 14  # for each byte that is written and read back past the second-level cache


@dataclass(frozen=True)
class Reach:
    """Rows from `slope * a + low` to `slope * b + high` serve rows `a` to `b` of the chain's result."""

    slope: int
    low: Dim
    high: Dim


@dataclass(frozen=True)
class Window:
    """The rows of a buffer from `slope * t + kept`, which later bands still read."""

    reach: Reach
    kept: int
    row_bytes: Dim

    @property
    def halo(self) -> int:
        return int(self.reach.high) - self.kept

    def nbytes(self, band: int) -> Dim:
        return (self.reach.slope * band + self.halo) * self.row_bytes


@dataclass
class Chain:
    steps: list[Step]
    reaches: list[Reach]
    windows: dict[Buffer, Window]
    band: int = 1

    @property
    def lead(self) -> int:
        """How many rows before its first the last step must pretend to start, so that the windows fill."""
        return max(-(-int(reach.high - reach.low) // reach.slope) for reach in self.reaches)


def parts_of(item: Item | Chain) -> Sequence[Item]:
    return item.steps if isinstance(item, Chain) else [item]


def chain_steps(items: Sequence[Item], target: Target, threads: int) -> list[Item | Chain]:
    """Group neighbouring steps into the chains that save the most."""
    if not target.vector_bytes:
        return list(items)
    positions: dict[Buffer | None, list[int]] = defaultdict(list)
    for position, item in enumerate(items):
        for view in (view for inner in items_within(item) for view in views_of(inner)):
            positions[view.buffer].append(position)
    gains, choices = [0.0], []
    for end, item in enumerate(items):
        options: list[tuple[float, int, Item | Chain]] = [(gains[end], end, item)]
        for start, chain in _chains_ending_at(items, end, positions):
            options.append((gains[start] + _tune(chain, target, threads), start, chain))
        best = max(options, key=lambda option: option[0])
        gains.append(best[0])
        choices.append(best[1:])
    result, end = [], len(items)
    while end:
        end, chosen = choices[end - 1]
        result.append(chosen)
    return [_in_scratch(item) if isinstance(item, Chain) else item for item in reversed(result)]


def _chains_ending_at(
    items: Sequence[Item], end: int, positions: dict[Buffer | None, list[int]]
) -> Iterator[tuple[int, Chain]]:
    last = items[end]
    if not _has_rows(last):
        return
    assert isinstance(last, Step)
    steps, reaches = [last], [Reach(1, 0, 0)]
    windows: dict[Buffer, Window] = {}
    for start in range(end - 1, max(end - LONGEST, -1), -1):
        step = items[start]
        if not isinstance(step, Step) or not _has_rows(step) or step.space[0] != last.space[0]:
            return
        buffer = step.views[0].buffer
        if buffer is None or buffer.region != "arena" or positions[buffer][-1] > end or buffer is last.views[0].buffer:
            return
        window, written = windows.get(buffer) or _window(buffer, steps, reaches), _rows_of(step, step.views[0])
        if not window or not written or written[1:] != (1, 1) or any(view.buffer is buffer for view in step.views[1:]):
            return
        if any(view.buffer in windows for view in step.views[1:]):
            return  # it reads a part of a buffer whose other parts are written later
        windows[buffer], reach = window, window.reach
        steps.insert(0, step)
        reaches.insert(0, Reach(reach.slope, reach.low - written[0], reach.high - written[0]))
        if all(positions[each][0] >= start for each in windows):
            yield start, Chain(list(steps), list(reaches), dict(windows))


def _has_rows(item: Item) -> bool:
    return isinstance(item, Step) and item.kernel.splits and len(item.space) >= 4


def _window(buffer: Buffer, steps: Sequence[Step], reaches: Sequence[Reach]) -> Window | None:
    """What the steps that read a buffer need of it."""
    needs = []
    for step, reach in zip(steps, reaches):
        gathered = {
            term.detail[0]
            for root in (step.result, step.summand)
            if root
            for term in root.walk()
            if term.op == "gather"
        }
        for i, view in enumerate(step.views):
            if view.buffer is buffer:
                rows = _rows_of(step, view)
                if not rows or i in gathered or symbols_of([rows[0], reach.low]):
                    return None
                first, stride, count = int(rows[0]), rows[1], rows[2]
                low, following = int(reach.low) * stride + first, int(reach.high) * stride + first
                needs.append((reach.slope * stride, low, following - stride + count, following))
    if len({need[0] for need in needs}) != 1:
        return None
    slopes, lows, highs, followings = zip(*needs)
    row_bytes = buffer.nbytes // (buffer.shape[0] * buffer.shape[1])
    return Window(Reach(slopes[0], min(lows), max(highs)), min(*followings, max(highs)), row_bytes)


def _rows_of(step: Step, view: View) -> tuple[Dim, int, int] | None:
    """(first, stride, count): row `r` of the step meets `count` rows of the buffer from `first + r * stride`."""
    assert view.buffer
    shape = view.buffer.shape
    row = product(shape[2:])
    if len(shape) < 3 or row == 0 or shape[0] != step.space[0] or (shape[0] != 1 and view.strides[0] != shape[1] * row):
        return None
    (stride, uneven), (first, rest) = divide(view.strides[1], row), divide(view.offset, row)
    span = sum((extent - 1) * each for extent, each in zip(step.extents[2:], view.strides[2:]))
    if uneven != 0 or not isinstance(stride, int) or stride < 1 or any(_sample(each, 1) < 0 for each in view.strides):
        return None
    # A window has the same height at every image width; two widths tell it from a view that wraps around rows.
    found = {(_sample(rest, n) // _sample(row, n), _sample(rest + span, n) // _sample(row, n)) for n in (1, 3)}
    top, bottom = found.pop()
    return None if found else (first + top, stride, bottom - top + 1)


def _sample(dim: Dim, scale: int) -> int:
    return evaluate(dim, dict.fromkeys(symbols_of([dim]), 1024 * scale))


def _tune(chain: Chain, target: Target, threads: int) -> float:
    """Choose the band's height, and return the cycles that the chain should save."""
    rows, room = estimate(chain.steps[-1].space[1]), target.l2_bytes
    outside = {view.buffer for step in chain.steps for view in step.views if view.buffer} - set(chain.windows)
    weights = sum(estimate(buffer.nbytes) for buffer in outside if buffer.region == "weights")
    streamed = (
        sum(estimate(buffer.nbytes // product(buffer.shape[:1])) for buffer in outside if buffer.region != "weights")
        / rows
    )
    fixed = weights + sum(estimate(window.nbytes(0)) for window in chain.windows.values())
    per_row = streamed + sum(estimate(window.nbytes(1) - window.nbytes(0)) for window in chain.windows.values())
    chain.band = int(min(max((room * 0.6 - fixed) // max(per_row, 1), 1), rows))
    if fixed + per_row > room:
        return -1.0
    bands = -(-rows // chain.band) + threads - 1
    sizes = [estimate(buffer.nbytes // buffer.shape[0]) for buffer in chain.windows]
    saved = sum(size * SPILL_CYCLES * min(max(2 * size / threads / room - 0.3, 0), 1) for size in sizes)
    moved = sum(window.halo * estimate(window.row_bytes) for window in chain.windows.values()) / 24
    repeated = sum(
        max(int(reach.high - reach.low), 0)
        * step.kernel.cycles(step.merged(), target)
        / estimate(product(step.space[:2]))
        for step, reach in zip(chain.steps, chain.reaches)
        if threads > 1 and step.macs != 0
    )
    return saved - bands * (moved + CALL_CYCLES * len(chain.steps)) - repeated * (threads - 1)


def _in_scratch(chain: Chain) -> Chain:
    """Give each window its memory, of which every thread has its own."""
    buffers = {old: Buffer("scratch", window.nbytes(chain.band)) for old, window in chain.windows.items()}

    def moved(view: View) -> View:
        if view.buffer not in buffers:
            return view
        return View(buffers[view.buffer], view.dtype, view.offset, (0, *view.strides[1:]))

    steps = [replace(step, views=tuple(map(moved, step.views))) for step in chain.steps]
    return replace(chain, steps=steps, windows={buffers[old]: window for old, window in chain.windows.items()})
