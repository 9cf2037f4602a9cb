"""Fusion across layers: a chain of steps runs over a band of rows at a time. Rows are those of an image, the
samples of a signal or the queries of an attention head; the axes before them are "images", taken one by one.

A tensor that only the chain uses then shrinks to a buffer of a few rows, which stays in cache. When the last step has
reached row `t`, every other step and row buffer has reached `slope * t + high` of its own rows.

For a 1x1 layer that writes A, and a 3x3 layer of stride 2 that reads it, in bands of 2 rows of the result:

    rows of the result    rows of A that they read    A's buffer holds       the 1x1 layer writes
    (none, to fill it)                                 . . . . 0             0
    0 1                   0 to 4                       0 1 2 3 4             1 to 4
    2 3                   4 to 8                       4 5 6 7 8             5 to 8

So the reach of A has slope 2, low 0 and high 1. Its halo is the one row that slides to the top between bands.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from strop.codegen.schedule.items import Item
from strop.ir import Dim, Shape
from strop.kernels.step import Buffer, Step


@dataclass(frozen=True)
class Reach:
    """Rows from `slope * a + low` to `slope * b + high` serve rows `a` to `b` of the chain's result."""

    slope: int
    low: Dim
    high: Dim


@dataclass(frozen=True)
class RowBuffer:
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
    row_buffers: dict[Buffer, RowBuffer]
    band: Dim = 1
    follows_width: bool = False  # whether `band` is for the guessed size of a row, and other sizes scale it
    derived: dict[str, Dim] = field(default_factory=dict)  # the definition of `band`, if that is a symbol

    @property
    def lead(self) -> int:
        """How many rows before its first the last step must pretend to start, so that the row buffers fill."""
        return max(-(-int(link.reach.high - link.reach.low) // link.reach.slope) for link in self.links)


def parts_of(item: Item | Chain) -> Sequence[Item]:
    return [link.step for link in item.links] if isinstance(item, Chain) else [item]
