"""What both forms of attention share: the step's axes and views, how a product becomes a score, and its weight."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from strop.kernels.cursor import Cursor
from strop.kernels.step import Step
from strop.simd import Index, Vec, maths, select
from strop.simd.maths.exponential import halved_exp

RESULT, QUERIES, KEYS, VALUES, BIAS, FIRST, END = 0, 1, 2, 3, 4, -2, -1
F32 = np.dtype(np.float32)
LOWEST = float(np.finfo(F32).min)  # a maximum starts here, since -inf less -inf would be NaN


class Axes(NamedTuple):
    group: int
    query: int
    feature: int
    key: int
    depth: int

    @classmethod
    def of(cls, step: Step) -> Axes:
        return cls(*range(len(step.space) - 3, len(step.space) + 2))


@dataclass(frozen=True)
class Scoring:
    """A score is `product * scale`, or `cap * tanh(product * scale)`, and then the bias."""

    scale: float = 1.0
    cap: float = 0.0
    biased: bool = False
    fills: float | None = None  # a bias this low stands in for the score
    ranged: bool = False
    zeroes_nan: bool = False  # a query whose softmax is NaN, as when it sees no key, gives zeros

    def score(self, product: Vec, bias: Vec | None) -> Vec:
        x, factor = (maths.tanh(product * self.scale), self.cap) if self.cap else (product, self.scale)
        if bias is None:
            return x if factor == 1 else x * factor
        biased = x.mul_add(factor, bias)
        return biased if self.fills is None else select(bias <= self.fills, bias, biased)

    def normalized(self, weighted: Vec, total: Vec) -> Vec:
        return select(total > 0.0, weighted / total, 0.0) if self.zeroes_nan else weighted / total

    def keys_seen(self, at: Cursor) -> tuple[Index, Index]:
        """The first and the end of the keys that the query at this cursor sees."""
        count = at.fn.size(at.step.inner[0])
        if not self.ranged:
            return 0, count
        first, end = (at.places[view].load().to(at.fn.target.index) for view in (FIRST, END))
        return first.max(0), end.min(count)

    def reference(self, products: np.ndarray, *rest: np.ndarray) -> np.ndarray:
        """The softmax's weights, by NumPy."""
        scores = self.cap * np.tanh(products * self.scale) if self.cap else products * self.scale
        if self.biased:  # in float32, whose lowest number swallows any score
            filled = False if self.fills is None else rest[0] <= self.fills
            scores = np.where(filled, rest[0], scores + rest[0]).astype(F32).astype(float)
        if self.ranged:
            places = np.arange(scores.shape[-1])
            scores = np.where((places >= rest[-2]) & (places < rest[-1]), scores, -np.inf)
        powers = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        weights = powers / powers.sum(-1, keepdims=True)
        return np.where(np.isnan(weights), 0, weights) if self.zeroes_nan else weights


def higher(peak: Vec, score: Vec) -> Vec:
    """The larger of the two. A NaN need not win: it spoils its own weight."""
    return select(score > peak, score, peak)


def first_total(at: Cursor) -> Vec:
    """What the sum of weights starts from: 0, or 1 if there are no keys at all, so that the result is not 0 / 0."""
    return at.fn.index(at.fn.size(at.step.inner[0])).equals(0).to(F32)


def headroom(at: Cursor) -> Vec:
    """How often to halve each weight so that they sum to at most 1. Then sums overflow only if a softmax's do."""
    count = at.fn.index(at.fn.size(at.step.inner[0])).to(np.int32).to(F32)
    return ((count.bits(np.int32) >> 23) - 126).max(0).to(F32)


def weight(score: Vec, peak: Vec, halvings: Vec | float = 0.0) -> Vec:
    return halved_exp(score - peak, halvings)
