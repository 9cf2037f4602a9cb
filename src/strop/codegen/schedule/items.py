"""What a schedule is made of: steps, and the checks, sizes, branches and loops around them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from strop.ir import Dim
from strop.kernels.step import Step, View


def number(dim: Dim) -> View:
    return View(None, np.dtype(np.int64), dim, ())


@dataclass
class Check:
    """Stop with the status of `problem` unless the flag is set; or, if it is a number, unless that is at least 0."""

    flag: View
    problem: str


@dataclass
class Assign:
    """Give new values to inner sizes, all at once."""

    sizes: dict[str, View]


@dataclass
class Branch:
    """Run one of two bodies. Both end by assigning the inner sizes in `sizes`."""

    flag: View
    if_true: list[Item]
    if_false: list[Item]
    sizes: list[str] = field(default_factory=list)


@dataclass
class Loop:
    """Run `body` with the symbol `counter` from 0 to `count`, while the flag is set. It assigns `sizes` anew."""

    counter: str
    count: View
    flag: View
    body: list[Item]
    kept: list[View]  # what lasts from one turn to the next
    sizes: list[str] = field(default_factory=list)


@dataclass
class Unshared:
    """A copy from an input to an output, which is left out if the caller gives the same memory for both."""

    copy: Step

    def ends(self, inputs: int) -> tuple[int, int]:
        """The numbers of the input and of the output."""
        output, source = (int(view.buffer.position) for view in self.copy.views if view.buffer)
        return source, output - inputs


Item: TypeAlias = Step | Check | Assign | Branch | Loop | Unshared


def bodies_of(item: Item) -> list[Item]:
    match item:
        case Loop():
            return item.body
        case Branch():
            return item.if_true + item.if_false
        case Unshared():
            return [item.copy]
    return []


def items_within(item: Item) -> Iterator[Item]:
    """The item, and those in its bodies."""
    yield item
    for inner in bodies_of(item):
        yield from items_within(inner)


def views_of(item: Item) -> Sequence[View]:
    match item:
        case Step():
            return item.views
        case Loop():
            return [item.flag, item.count, *item.kept]
        case Assign():
            return list(item.sizes.values())
        case Unshared():
            return []
    return [item.flag]
