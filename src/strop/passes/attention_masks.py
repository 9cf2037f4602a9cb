"""What is done to attention's scores, as one bias and the range of keys that each query can see."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from strop.ir import Shape, Value
from strop.operators import primitives as p
from strop.passes.rewrite import made_by

HIDDEN = 1e30  # a bias this far below another swallows any score, and leaves its key no weight


@dataclass
class Masks:
    """The masks of one attention, as a bias and a range of keys for each query.

    `shape` is that of the scores. Ranges are int32, and broadcast against them with a last axis of 1.
    """

    shape: Shape
    biases: list[Value] = field(default_factory=list)
    firsts: list[Value] = field(default_factory=list)
    ends: list[Value] = field(default_factory=list)
    fills: float | None = None  # a bias this low stands in for the score, which may be NaN

    @property
    def is_empty(self) -> bool:
        return not (self.biases or self.firsts or self.ends)

    @property
    def is_closed(self) -> bool:
        """Whether a mask has a moderate filler, which any further bias would disguise."""
        return self.fills is not None and self.fills > -HIDDEN

    def add(self, bias: Value) -> bool:
        """Add a bias to the scores. The result is false if the kernel could not follow."""
        choice = made_by(bias, "where")
        if choice and [number_in(x) for x in choice.inputs[1:]] == [0, -np.inf]:
            self._show(choice.inputs[0])
        else:
            self.biases.append(bias)
        return not self.is_closed

    def fill(self, mask: Value, filler: Value, shows: bool) -> bool:
        """Take in `where(mask, scores, filler)` if it `shows`, and else `where(mask, filler, scores)`."""
        number = number_in(filler)
        if number is None or not number < 0 or self.is_closed or (number > -HIDDEN and self.biases):
            return False
        if number > -np.inf and (self.firsts or self.ends):  # it would give weight to keys outside the range
            return False
        shown = reduce(p.add, self.biases) if self.biases else p.constant(0, np.float32)
        self.biases, self.fills = [], None
        self.add(p.where(mask, shown, filler) if shows else p.where(mask, filler, shown))
        self.fills = max(number, -HIDDEN)
        return True

    def _show(self, mask: Value) -> None:
        """Hide the keys where a mask is false. Comparisons with the key's position need no bias."""
        if both := made_by(mask, "bit_and"):
            for each in both.inputs:
                self._show(each)
        elif not self._bound(mask):
            self.biases.append(p.where(mask, np.float32(0), np.float32(-np.inf)))

    def _bound(self, mask: Value) -> bool:
        if not (test := made_by(mask, "less", "less_equal")) or mask.shape[-1:] in ((), (1,)):
            return False
        (low, high), strict = test.inputs, test.op == "less"
        if _counts_keys(low) and high.shape[-1:] in ((), (1,)):
            self.ends.append(self._position(high) + (0 if strict else 1))
        elif _counts_keys(high) and low.shape[-1:] in ((), (1,)):
            self.firsts.append(self._position(low) + (1 if strict else 0))
        else:
            return False
        return True

    def _position(self, x: Value) -> Value:
        return p.cast(p.clamp(x, -1, self.shape[-1]), np.int32)

    def operands(self) -> tuple[list[Value], list[Value]]:
        """The bias, and the first and end, where there are any. All have the scores' rank."""
        firsts, ends, keys = list(self.firsts), list(self.ends), self.shape[-1]
        biases = [self._ranked(reduce(p.add, self.biases))] if self.biases else []
        biases = [p.broadcast_to(x, (*x.shape[:-1], keys)) if x.shape[-1] == 1 else x for x in biases]
        # Looking through a bias pays only if many heads share it. Next to other ranges, its peak may be out of sight.
        if biases and biases[0].shape[-3] == 1 and not self.is_closed and not (firsts or ends):
            seen = ~(biases[0] < p.reduce(biases[0], "max", [-1]) - np.float32(HIDDEN))
            if seen.data is None or not seen.data.all():
                firsts.append(p.reduce(p.where(seen, p.iota(keys), p.constant(keys, np.int32)), "min", [-1]))
                ends.append(p.reduce(p.where(seen, p.iota(keys) + 1, 0), "max", [-1]))
        if not (firsts or ends):
            return biases, []
        first = reduce(p.maximum, firsts or [p.constant(0, np.int32)])
        return biases, [self._ranked(first), self._ranked(reduce(p.minimum, ends or [p.constant(keys, np.int32)]))]

    def _ranked(self, x: Value) -> Value:
        return p.reshape(x, (1,) * (len(self.shape) - x.rank) + x.shape)


def number_in(x: Value) -> float | None:
    return float(x.data.item()) if x.data is not None and x.size == 1 else None


def _counts_keys(x: Value) -> bool:
    """Whether `x` is 0, 1, 2, ... along its last axis, and has no other."""
    if x.rank == 0 or x.size != x.shape[-1] or x.dtype not in (np.int32, np.int64):
        return False
    while (node := made_by(x, "reshape", "cast")) and node.inputs[0].dtype in (np.int32, np.int64):
        x = node.inputs[0]
    return x.op == "iota" or (x.data is not None and np.array_equal(x.data.ravel(), np.arange(x.data.size)))
