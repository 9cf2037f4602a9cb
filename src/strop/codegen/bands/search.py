"""The search for chains of steps that can run in bands; `chain` says what those are."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from strop.codegen.bands.chain import Chain, Link, Reach, RowBuffer
from strop.codegen.bands.costs import BandCosts
from strop.codegen.bands.least_memory import least_memory
from strop.codegen.schedule.items import Item, items_within, views_of
from strop.ir import Dim, Shape, symbol
from strop.ir.dims import dim_max, dim_min, divide, evaluate, product, symbols_of
from strop.ir.inner import inner_symbols
from strop.ir.names import LocalName
from strop.kernels.step import Buffer, Step, View, dense_strides

LONGEST = 32  # steps in a chain

SAMPLES = (1024, 3072, 1031)  # values to try for all symbols; they leave different remainders


def chain_steps(items: Sequence[Item], costs: BandCosts) -> list[Item | Chain]:
    """Group neighbouring steps into the chains that save the most."""
    target, forced = costs.target, costs.settings.forces("bands")
    if costs.settings.skips("bands") or (target.keeps_weights_small and not (forced or target.small_memory)):
        return list(items)
    positions: dict[Buffer | None, list[int]] = defaultdict(list)
    for position, item in enumerate(items):
        for view in (view for inner in items_within(item) for view in views_of(inner)):
            positions[view.buffer].append(position)
    names: dict[Dim, str] = {}
    if target.small_memory and not forced:
        ends = [(end, last) for end, item in enumerate(items) for last in _last_links(item, costs)]
        chains = [each for end, last in ends for each in _chains_ending_at(items, end, last, positions)]
        runs = least_memory(len(items), chains, positions, costs)
        return [_in_scratch(run.chain, names, costs) if run.chain else items[run.start] for run in runs]
    spills = [isinstance(item, Step) and costs.spills(item) for item in items]
    gains, choices = [0.0], []
    for end, item in enumerate(items):
        options: list[tuple[float, int, Item | Chain]] = [(gains[end], end, item)]
        for last in _last_links(item, costs) if any(spills[max(end - LONGEST, 0) : end]) else ():
            for start, chain in _chains_ending_at(items, end, last, positions):
                options.append((gains[start] + costs.tune(chain), start, chain))
        best = max(options, key=lambda option: option[0])
        gains.append(best[0])
        choices.append(best[1:])
    result, end = [], len(items)
    while end:
        end, chosen = choices[end - 1]
        result.append(chosen)
    return [_in_scratch(item, names, costs) if isinstance(item, Chain) else item for item in reversed(result)]


def _row_axes(item: Item) -> list[int]:
    if not isinstance(item, Step) or not item.kernel.splits or inner_symbols(item.extents):
        return []
    return [axis for axis in range(len(item.space) - 1) if item.kernel.granule(item, axis) == 1]


def _last_links(item: Item, costs: BandCosts) -> Iterator[Link]:
    """The ways for a step to end a chain: along the step's first axis that has rows, and along the next if one of those
    outgrows the cache."""
    for axis in _row_axes(item):
        assert isinstance(item, Step)
        if costs.estimate(item.space[axis]) > 1:
            yield Link(item, axis, Reach(1, 0, 0))
            if costs.estimate(product(item.extents[axis + 1 :])) < costs.target.l2_bytes:
                return


def _chains_ending_at(
    items: Sequence[Item], end: int, last: Link, positions: dict[Buffer | None, list[int]]
) -> Iterator[tuple[int, Chain]]:
    links = [last]
    row_buffers: dict[Buffer, RowBuffer] = {}
    for start in range(end - 1, max(end - LONGEST, -1), -1):
        step = items[start]
        if not isinstance(step, Step) or not (buffer := step.views[0].buffer) or buffer.region != "arena":
            return
        # The last step may overwrite a buffer, such as a variable's, that this one has yet to read.
        if positions[buffer][-1] > end or any(view.buffer is last.step.views[0].buffer for view in step.views):
            return
        if not (row_buffer := row_buffers.get(buffer) or _row_buffer(buffer, links)):
            return
        row_buffers[buffer] = row_buffer
        # A step that reads a row buffer here would read a part of it whose other parts are written later.
        if any(view.buffer in row_buffers for view in step.views[1:]):
            return
        if not (link := _writer(step, row_buffer, last.images)):
            return
        links.insert(0, link)
        if all(positions[each][0] >= start for each in row_buffers):
            yield start, Chain(list(links), dict(row_buffers))


def _writer(step: Step, row_buffer: RowBuffer, images: Shape) -> Link | None:
    """The step as a link, if each of its rows is one row of the row buffer."""
    for axis in reversed(_row_axes(step)):
        link, reach = Link(step, axis, row_buffer.reach), row_buffer.reach
        if link.images == images and (written := _rows_of(link, 0)) and written[1:] == (1, 1):
            return replace(link, reach=Reach(reach.slope, reach.low - written[0], reach.high - written[0]))
    return None


def _row_buffer(buffer: Buffer, links: Sequence[Link]) -> RowBuffer | None:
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
    return RowBuffer(Reach(slopes[0], min(lows), max(highs)), min(*followings, max(highs)), row_bytes)


def _is_gathered(step: Step, view: int) -> bool:
    return any(term.op == "gather" and term.detail[0] == view for term in step.terms())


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
    runs_backwards = any(_sample(each, SAMPLES[0]) < 0 for each in view.strides)
    if uneven != 0 or not isinstance(stride, int) or stride < 1 or runs_backwards:
        return None
    # A row buffer has the same height at every image width; a few widths tell it from a view that wraps around rows.
    if any(_sample(row, size) <= 0 for size in SAMPLES):  # its width is a remainder, or the like
        return None
    found = {tuple(_sample(place, size) // _sample(row, size) for place in (rest, rest + span)) for size in SAMPLES}
    top, bottom = found.pop()
    return None if found else (first + top, stride, bottom - top + 1)


def _sample(dim: Dim, size: int) -> int:
    return evaluate(dim, dict.fromkeys(symbols_of([dim]), size))


def _in_scratch(chain: Chain, names: dict[Dim, str], costs: BandCosts) -> Chain:
    """Give each row buffer its memory, of which every thread has its own. `names` are those of varying bands."""
    band, row = chain.band, max((row_buffer.row_bytes for row_buffer in chain.row_buffers.values()), key=costs.estimate)
    if chain.follows_width:
        band = dim_max(dim_min(band * costs.estimate(row) // dim_max(row, 1), chain.links[-1].rows + chain.lead), 1)
    derived: dict[str, Dim] = {}
    if not isinstance(band, int):
        name = names.setdefault(band, LocalName(f"#arena_band{len(names)}"))
        derived[name], band = band, symbol(name)
    buffers = {old: Buffer("scratch", row_buffer.nbytes(band)) for old, row_buffer in chain.row_buffers.items()}

    def moved(view: View, axis: int) -> View:
        if view.buffer not in buffers:
            return view
        return View(buffers[view.buffer], view.dtype, view.offset, (*[0] * axis, *view.strides[axis:]))

    links = [
        replace(link, step=replace(link.step, views=tuple(moved(view, link.axis) for view in link.step.views)))
        for link in chain.links
    ]
    row_buffers = {buffers[old]: each for old, each in chain.row_buffers.items()}
    return Chain(links, row_buffers, band, derived=derived)
