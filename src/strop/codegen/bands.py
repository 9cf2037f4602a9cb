"""Fusion across layers: a chain of steps runs over a band of rows at a time. Rows are those of an image, the
samples of a signal or the queries of an attention head; the axes before them are "images", taken one by one.

A tensor that only the chain uses then shrinks to a window of a few rows, which stays in cache. When the last step has
reached row `t`, every other step and window has reached `slope * t + high` of its own rows.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from strop.codegen.items import Item, items_within, views_of
from strop.ir import Dim, Shape, symbol
from strop.ir.dims import dim_max, dim_min, divide, estimate, evaluate, product, symbols_of
from strop.ir.inner import inner_symbols
from strop.kernels.step import Buffer, Step, View, dense_strides
from strop.simd.target import Target

LONGEST = 32  # steps in a chain
CALL_CYCLES = 300  # of one step on one band: the call, and a partly used tile
SPILL_CYCLES = 1 / 14  # for each byte that is written and read back past the second-level cache
LAST_CACHE = 8 << 20  # bytes of a tensor beyond which it goes to main memory, at three times that cost
RELOAD_CYCLES = 1 / 32  # for each byte of weights that every band must fetch again
WASTED_PIXELS = 3  # in the last tile of a band
WHOLE_TILES = 24  # rows that most matrix tiles divide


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

    def nbytes(self, band: Dim) -> Dim:
        return (self.reach.slope * band + self.halo) * self.row_bytes


@dataclass(frozen=True, eq=False)
class Link:
    """A step of a chain, and the axis of its rows."""

    step: Step
    axis: int
    reach: Reach

    @property
    def rows(self) -> Dim:
        return self.step.space[self.axis]

    @property
    def image_axes(self) -> list[int]:
        return [axis for axis in range(self.axis) if self.step.space[axis] != 1]

    @property
    def images(self) -> Shape:
        return tuple(self.step.space[axis] for axis in self.image_axes)


@dataclass
class Chain:
    links: list[Link]
    windows: dict[Buffer, Window]
    band: Dim = 1
    follows_width: bool = False  # whether `band` is for the guessed size of a row, and other sizes scale it
    derived: dict[str, Dim] = field(default_factory=dict)  # the definition of `band`, if that is a symbol

    @property
    def lead(self) -> int:
        """How many rows before its first the last step must pretend to start, so that the windows fill."""
        return max(-(-int(link.reach.high - link.reach.low) // link.reach.slope) for link in self.links)


def parts_of(item: Item | Chain) -> Sequence[Item]:
    return [link.step for link in item.links] if isinstance(item, Chain) else [item]


def chain_steps(items: Sequence[Item], target: Target, threads: int) -> list[Item | Chain]:
    """Group neighbouring steps into the chains that save the most."""
    if not target.vector_bytes:
        return list(items)
    positions: dict[Buffer | None, list[int]] = defaultdict(list)
    for position, item in enumerate(items):
        for view in (view for inner in items_within(item) for view in views_of(inner)):
            positions[view.buffer].append(position)
    room = target.l2_bytes * threads
    spills = [isinstance(item, Step) and _spill_cycles(item.views[0].typical_bytes, 1, room) > 0 for item in items]
    known: dict[int, float] = {}

    def cycles(step: Step) -> float:
        return known.get(id(step)) or known.setdefault(id(step), step.kernel.cycles(step.merged(), target))

    gains, choices = [0.0], []
    for end, item in enumerate(items):
        options: list[tuple[float, int, Item | Chain]] = [(gains[end], end, item)]
        for last in _last_links(item, target) if any(spills[max(end - LONGEST, 0) : end]) else ():
            for start, chain in _chains_ending_at(items, end, last, positions):
                options.append((gains[start] + _tune(chain, target, threads, cycles), start, chain))
        best = max(options, key=lambda option: option[0])
        gains.append(best[0])
        choices.append(best[1:])
    result, end = [], len(items)
    while end:
        end, chosen = choices[end - 1]
        result.append(chosen)
    return [_in_scratch(item, i) if isinstance(item, Chain) else item for i, item in enumerate(reversed(result))]


def _row_axes(item: Item) -> list[int]:
    if not isinstance(item, Step) or not item.kernel.splits or inner_symbols(item.extents):
        return []
    return [axis for axis in range(len(item.space) - 1) if item.kernel.granule(item, axis) == 1]


def _last_links(item: Item, target: Target) -> Iterator[Link]:
    """Along the step's first axis that has rows, and along the next if one of those outgrows the cache."""
    for axis in _row_axes(item):
        assert isinstance(item, Step)
        if estimate(item.space[axis]) > 1:
            yield Link(item, axis, Reach(1, 0, 0))
            if estimate(product(item.extents[axis + 1 :])) < target.l2_bytes:
                return


def _chains_ending_at(
    items: Sequence[Item], end: int, last: Link, positions: dict[Buffer | None, list[int]]
) -> Iterator[tuple[int, Chain]]:
    links = [last]
    windows: dict[Buffer, Window] = {}
    for start in range(end - 1, max(end - LONGEST, -1), -1):
        step = items[start]
        if not isinstance(step, Step) or not (buffer := step.views[0].buffer) or buffer.region != "arena":
            return
        # The last step may overwrite a buffer, such as a variable's, that this one has yet to read.
        if positions[buffer][-1] > end or any(view.buffer is last.step.views[0].buffer for view in step.views):
            return
        if not (window := windows.get(buffer) or _window(buffer, links)):
            return
        windows[buffer] = window
        # A step that reads a window here would read a part of it whose other parts are written later.
        if any(view.buffer in windows for view in step.views[1:]) or not (link := _writer(step, window, last.images)):
            return
        links.insert(0, link)
        if all(positions[each][0] >= start for each in windows):
            yield start, Chain(list(links), dict(windows))


def _writer(step: Step, window: Window, images: Shape) -> Link | None:
    """The step as a link, if each of its rows is one row of the window."""
    for axis in reversed(_row_axes(step)):
        link, reach = Link(step, axis, window.reach), window.reach
        if link.images == images and (written := _rows_of(link, 0)) and written[1:] == (1, 1):
            return replace(link, reach=Reach(reach.slope, reach.low - written[0], reach.high - written[0]))
    return None


def _window(buffer: Buffer, links: Sequence[Link]) -> Window | None:
    """What the steps that read a buffer need of it."""
    needs = []
    for link in links:
        step, reach = link.step, link.reach
        for i in (i for i, view in enumerate(step.views) if view.buffer is buffer):
            rows = _rows_of(link, i)
            if not rows or _is_gathered(step, i) or symbols_of([rows[0], reach.low]):
                return None
            first, stride, count = int(rows[0]), rows[1], rows[2]
            low, following = int(reach.low) * stride + first, int(reach.high) * stride + first
            needs.append((reach.slope * stride, low, following - stride + count, following))
    if len({need[0] for need in needs}) != 1:
        return None
    slopes, lows, highs, followings = zip(*needs)
    row_bytes = buffer.nbytes // product(buffer.shape[: _long_axes(buffer)[len(links[0].images)] + 1])
    return Window(Reach(slopes[0], min(lows), max(highs)), min(*followings, max(highs)), row_bytes)


def _is_gathered(step: Step, view: int) -> bool:
    terms = [term for root in (step.result, step.summand) if root for term in root.walk()]
    return any(term.op == "gather" and term.detail[0] == view for term in terms)


def _long_axes(buffer: Buffer) -> list[int]:
    return [axis for axis, dim in enumerate(buffer.shape) if dim != 1]


def _rows_of(link: Link, position: int) -> tuple[Dim, int, int] | None:
    """(first, stride, count): row `r` of the step meets `count` rows of the buffer from `first + r * stride`."""
    view = link.step.views[position]
    assert view.buffer
    shape, axes, images = view.buffer.shape, _long_axes(view.buffer), link.image_axes
    strides, inner = dense_strides(shape), slice(link.axis + 1, None)
    own = [(link.step.space[axis], view.strides[axis]) for axis in images]
    if len(axes) <= len(images) or 0 in shape or own != [(shape[axis], strides[axis]) for axis in axes[: len(images)]]:
        return None
    row = strides[axes[len(images)]]
    (stride, uneven), (first, rest) = divide(view.strides[link.axis], row), divide(view.offset, row)
    span = sum((extent - 1) * each for extent, each in zip(link.step.extents[inner], view.strides[inner]))
    span += link.step.kernel.last_run(position) - 1
    if uneven != 0 or not isinstance(stride, int) or stride < 1 or any(_sample(each, 1) < 0 for each in view.strides):
        return None
    # A window has the same height at every image width; two widths tell it from a view that wraps around rows.
    found = {(_sample(rest, n) // _sample(row, n), _sample(rest + span, n) // _sample(row, n)) for n in (1, 3)}
    top, bottom = found.pop()
    return None if found else (first + top, stride, bottom - top + 1)


def _sample(dim: Dim, scale: int) -> int:
    return evaluate(dim, dict.fromkeys(symbols_of([dim]), 1024 * scale))


def _tune(chain: Chain, target: Target, threads: int, cycles: Callable[[Step], float]) -> float:
    """Choose the band's height, and return the cycles that the chain should save."""
    last, room, windows = chain.links[-1], target.l2_bytes, chain.windows.values()
    rows, images = estimate(last.rows), max(estimate(product(last.images)), 1)
    shared, streamed = _bytes_outside(chain)
    halos = sum(estimate(window.nbytes(0)) for window in windows)
    per_row = streamed / max(rows, 1) + sum(estimate(window.nbytes(1) - window.nbytes(0)) for window in windows)
    reloads = shared + halos + per_row > room
    band = int(max((room * 0.6 - halos - shared * (not reloads)) // max(per_row, 1), 1))
    if halos + per_row > room:
        return -1.0
    costs = {link: cycles(link.step) / images for link in chain.links if link.step.weights}
    if any(_pixels_in_row(link) < 4 for link in costs):  # a band must then hold whole tiles
        band = min(band, rows)
        chain.band = band = max(band - band % WHOLE_TILES, WHOLE_TILES)
    else:
        chain.band = band
        chain.follows_width = True
    bands = -(-rows // band) + threads - 1
    saved = sum(_spill_cycles(estimate(buffer.nbytes), images, room * threads) for buffer in chain.windows)
    each_band = halos / 24 + CALL_CYCLES * len(chain.links) + reloads * shared * RELOAD_CYCLES
    row_costs = {link: cost / max(estimate(link.rows), 1) for link, cost in costs.items()}
    repeated = sum(max(int(link.reach.high - link.reach.low), 0) * cost for link, cost in row_costs.items())
    each_band += sum(WASTED_PIXELS * cost / max(_pixels_in_row(link), 1) for link, cost in row_costs.items())
    return images * (saved - bands * each_band - repeated * (threads - 1))


def _pixels_in_row(link: Link) -> int:
    """Those that share weights."""
    step, weights = link.step, link.step.weights
    assert weights
    axes = [axis for axis in range(link.axis + 1, len(step.space) - 1) if weights.strides[axis] == 0]
    return estimate(product(step.space[axis] for axis in axes))


def _spill_cycles(nbytes: int, images: int, room: int) -> float:
    return nbytes / images * SPILL_CYCLES * (3 if nbytes > LAST_CACHE else min(max(2 * nbytes / room - 0.3, 0), 1))


def _bytes_outside(chain: Chain) -> tuple[float, float]:
    """For one image, what the chain touches besides its windows: the same for every row, and a part for each."""
    sizes: list[dict[Buffer, float]] = [{}, {}]
    for link in chain.links:
        for view in link.step.views:
            if view.buffer and view.buffer not in chain.windows:
                images = product(link.step.space[axis] for axis in link.image_axes if view.strides[axis] != 0)
                size = estimate(view.buffer.nbytes) / max(estimate(images), 1)
                sizes[view.strides[link.axis] != 0][view.buffer] = size
    return sum(sizes[0].values()), sum(sizes[1].values())


def _in_scratch(chain: Chain, number: int) -> Chain:
    """Give each window its memory, of which every thread has its own."""
    band, row = chain.band, max((window.row_bytes for window in chain.windows.values()), key=estimate)
    if chain.follows_width:
        band = dim_max(dim_min(band * estimate(row) // dim_max(row, 1), chain.links[-1].rows + chain.lead), 1)
    derived: dict[str, Dim] = {}
    if not isinstance(band, int):
        derived[name := f"#arena_band{number}"] = band
        band = symbol(name)
    buffers = {old: Buffer("scratch", window.nbytes(band)) for old, window in chain.windows.items()}

    def moved(view: View, axis: int) -> View:
        if view.buffer not in buffers:
            return view
        return View(buffers[view.buffer], view.dtype, view.offset, (*[0] * axis, *view.strides[axis:]))

    links = [
        replace(link, step=replace(link.step, views=tuple(moved(view, link.axis) for view in link.step.views)))
        for link in chain.links
    ]
    return Chain(links, {buffers[old]: window for old, window in chain.windows.items()}, band, derived=derived)
