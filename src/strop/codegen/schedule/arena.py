"""Where each buffer lies. Buffers whose lives do not overlap share the arena's memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from strop.codegen.bands.chain import Chain, parts_of
from strop.codegen.schedule.items import Branch, Item, Loop, views_of
from strop.ir import Dim, symbol
from strop.ir.dims import dim_max, estimate, round_up
from strop.ir.names import LocalName
from strop.kernels.step import Buffer
from strop.storage.memory import ALIGNMENT, aligned_bytes

SLACK = 64  # a product's last group may read a few bytes past its tensor
SHARED = 16 << 10  # bytes from which a constant is worth sharing among programs
ADDRESS = 8
PERIOD = 64  # moments, by which lives are sorted to find those that overlap


@dataclass
class Arena:
    """The layout of a call's working memory.

    `derived` defines further symbols, each from those before it. Every thread has `scratch_bytes` from `scratch`.
    """

    derived: dict[str, Dim] = field(default_factory=dict)
    scratch: Dim = 0
    scratch_bytes: Dim = 0
    nbytes: Dim = 0

    def name(self, dim: Dim) -> Dim:
        """A symbol for `dim`, so that expressions built on it stay short."""
        if isinstance(dim, int):
            return dim
        name = LocalName(f"#arena{len(self.derived)}")
        self.derived[name] = dim
        return symbol(name, least=0)


def plan_arena(items: Sequence[Item | Chain], threads: int, typical: Mapping[str, int] | None = None) -> Arena:
    lives = _Lives(items).spans
    arena = Arena()
    fixed = {buffer: life for buffer, life in lives.items() if isinstance(buffer.nbytes, int)}
    arena.scratch = _place_varying(
        {b: life for b, life in lives.items() if b not in fixed}, _place_fixed(fixed), arena, typical
    )
    for chain in (item for item in items if isinstance(item, Chain)):
        arena.derived |= chain.derived
        arena.scratch_bytes = arena.name(dim_max(arena.scratch_bytes, side_by_side(chain.row_buffers)))
    arena.nbytes = arena.scratch + arena.scratch_bytes * threads + SLACK
    return arena


def side_by_side(buffers: Iterable[Buffer], alignment: int = ALIGNMENT) -> Dim:
    end: Dim = 0
    for buffer in buffers:
        buffer.position, end = end, end + round_up(buffer.nbytes, alignment)
    return end


def pack_weights(buffers: Sequence[Buffer], external_weights: bool) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """One block with the constants in it, in the order of use.

    With `external_weights`, the block has only room for the address of a large one, which keeps its `data` and is
    returned by that place.
    """
    large = {buffer for buffer in buffers if external_weights and int(buffer.nbytes) >= SHARED}
    end = int(side_by_side(buffer for buffer in buffers if buffer not in large))
    block = aligned_bytes(end + ADDRESS * len(large), zeroed=True)
    for buffer in buffers:
        assert buffer.data is not None
        if buffer in large:
            buffer.position, end = end, end + ADDRESS
        else:
            np.ndarray(buffer.data.shape, buffer.data.dtype, block, int(buffer.position))[...] = buffer.data
            buffer.data = None
    return block, {int(buffer.position): buffer.data for buffer in buffers if buffer.data is not None}


class _Lives:
    """The first and last moment at which each arena buffer is used."""

    def __init__(self, items: Sequence[Item | Chain]) -> None:
        self.spans: dict[Buffer, tuple[int, int]] = {}
        self.now = 0
        self.visit(items)

    def visit(self, items: Sequence[Item | Chain]) -> None:
        for item in items:
            self.now = began = self.now + 1
            self.touch(view.buffer for part in parts_of(item) for view in views_of(part))
            if isinstance(item, Branch):
                self.visit(item.if_true + item.if_false)
            elif isinstance(item, Loop):
                self.visit(item.body)
                self.touch([buffer for buffer, (first, last) in self.spans.items() if first <= began <= last])

    def touch(self, buffers: Iterable[Buffer | None]) -> None:
        for buffer in buffers:
            if buffer and buffer.region == "arena":
                self.spans[buffer] = (self.spans.get(buffer, (self.now,))[0], self.now)


def _place_fixed(lives: dict[Buffer, tuple[int, int]]) -> int:
    """Place the buffers of known size, and give the bytes that they need.

    They go largest first; or, if that needs less, outwards in time from the largest, which suits a chain of layers.
    """
    by_size = sorted(lives, key=lambda buffer: -int(buffer.nbytes))
    by_time = sorted(by_size, key=lambda buffer: abs(lives[buffer][0] - lives[by_size[0]][0]))
    top, offsets = min(_offsets(by_size, lives), _offsets(by_time, lives), key=lambda placed: placed[0])
    for buffer, offset in offsets.items():
        buffer.position = offset
    return top


def _offsets(buffers: Sequence[Buffer], lives: dict[Buffer, tuple[int, int]]) -> tuple[int, dict[Buffer, int]]:
    """The bytes needed, and the offsets, if each buffer in turn takes the lowest that is free for its whole life."""
    alive = defaultdict[int, list[tuple[int, int, int, int]]](list)  # by period: bytes from and to, moments from and to
    top, offsets = 0, {}
    for buffer in buffers:
        size, (first, last), offset = int(round_up(buffer.nbytes, ALIGNMENT)), lives[buffer], 0
        periods = [alive[period] for period in range(first // PERIOD, last // PERIOD + 1)]
        taken = {
            (start, stop) for each in periods for start, stop, born, dies in each if born <= last and first <= dies
        }
        for start, stop in sorted(taken):
            if start >= offset + size:
                break
            offset = max(offset, stop)
        for each in periods:
            each.append((offset, offset + size, first, last))
        offsets[buffer], top = offset, max(top, offset + size)
    return top, offsets


def _place_varying(
    lives: dict[Buffer, tuple[int, int]], start: Dim, arena: Arena, typical: Mapping[str, int] | None
) -> Dim:
    """Place the buffers whose sizes vary from `start` on, and give their end.

    No order of their sizes holds for all shapes, so they take turns in slots, each as large as its largest buffer.
    """
    slots: list[list[Buffer]] = []
    for buffer, (first, _) in lives.items():
        free = [slot for slot in slots if lives[slot[-1]][1] < first]
        size = estimate(buffer.nbytes, typical)
        if free:
            min(free, key=lambda slot: abs(estimate(slot[0].nbytes, typical) - size)).append(buffer)
        else:
            slots.append([buffer])
    for slot in slots:
        for buffer in slot:
            buffer.position = start
        sizes = dict.fromkeys(buffer.nbytes for buffer in slot)
        start = arena.name(start + round_up(reduce(lambda a, b: arena.name(dim_max(a, b)), sizes), ALIGNMENT))
    return start
