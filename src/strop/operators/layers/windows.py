"""The geometry of a window that slides over the middle axes of a channels-last tensor, in any number of dimensions."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from strop.errors import ModelError
from strop.ir import Dim, Shape
from strop.ir.dims import as_dim, ceil_div, dim_max, dim_min

Steps = int | Iterable[int]  # one for all axes, or one for each
Pads = tuple[tuple[Dim, Dim], ...]
# "same" puts an odd cell after the image, and "same_lower" before it. Else amounts, or (before, after) pairs.
Padding = Literal["valid", "same", "same_lower"] | int | Iterable[Any]


@dataclass(frozen=True)
class Window:
    """A window that slides over an image.

    `extent` is the image's size. `overhang` is how far ceil mode lets the last window pass the padding.
    """

    extent: Shape
    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: Pads
    overhang: Shape

    @property
    def margins(self) -> Pads:
        """Padding and overhang together."""
        return tuple((before, after + more) for (before, after), more in zip(self.pads, self.overhang))

    @property
    def output(self) -> Shape:
        parts = zip(self.extent, self.margins, spans(self.size, self.dilations), self.strides)
        return tuple((dim + sum(pair) - span) // stride + 1 for dim, pair, span, stride in parts)


def sliding(
    extent: Shape, size: Steps, strides: Steps = 1, dilations: Steps = 1, pads: Padding = 0, ceil_mode: bool = False
) -> Window:
    """A window over an image of size `extent`, which is `x.shape[1:-1]`."""
    taps, steps, gaps = (per_axis(numbers, len(extent)) for numbers in (size, strides, dilations))
    axes = list(zip(extent, spans(taps, gaps), steps))
    if isinstance(pads, str) and pads in ("same", "same_lower"):
        pairs = tuple(split_padding(_same_total(*axis), pads == "same_lower") for axis in axes)
    else:
        pairs = pad_pairs(pads, len(extent))
    overhang = tuple(_overhang(*axis, *pair) if ceil_mode else 0 for axis, pair in zip(axes, pairs))
    return Window(tuple(extent), taps, steps, gaps, pairs, overhang)


def per_axis(numbers: Steps, rank: int) -> tuple[int, ...]:
    """A positive integer for each of `rank` axes."""
    each = tuple(map(int, numbers)) if isinstance(numbers, Iterable) else (int(numbers),) * rank
    if len(each) != rank or min(each, default=0) < 1:
        raise ModelError(f"expected a positive size or step for each of {rank} image axes, not {list(each)}")
    return each


def pad_pairs(pads: Padding, rank: int) -> Pads:
    if isinstance(pads, str) and pads != "valid":
        raise ModelError(f"unknown padding {pads!r}")
    items: Iterable[Any] = (
        [0] * rank if isinstance(pads, str) else pads if isinstance(pads, Iterable) else [pads] * rank
    )
    pairs = [tuple(map(as_dim, item if isinstance(item, Iterable) else (item, item))) for item in items]
    if len(pairs) != rank or any(len(pair) != 2 for pair in pairs):
        raise ModelError(f"expected an amount or a (before, after) pair for each of {rank} axes, not {pads}")
    return tuple((before, after) for before, after in pairs)


def spans(size: Iterable[int], dilations: Iterable[int]) -> list[int]:
    return [(taps - 1) * dilation + 1 for taps, dilation in zip(size, dilations)]


def split_padding(total: Dim, more_before: bool = False) -> tuple[Dim, Dim]:
    before = (total + 1) // 2 if more_before else total // 2
    return before, total - before


def _same_total(dim: Dim, span: int, stride: int) -> Dim:
    total = (ceil_div(dim, stride) - 1) * stride + span - dim
    if span >= stride:
        return total
    return 0 if span == 1 else dim_max(total, 0)


def _overhang(dim: Dim, span: int, stride: int, before: Dim, after: Dim) -> Dim:
    # The last window must start inside the image or the padding before it.
    last = dim_min(ceil_div(dim + before + after - span, stride), (dim + before - 1) // stride)
    return dim_max(last * stride + span - (dim + before + after), 0)
