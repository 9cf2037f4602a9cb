"""The matrix kernel that follows a list, made from its constant weights, of the steps along the depth to take.

Steps whose weights are all zero are left out. For a product that adds a few bytes in 16 bits before it widens them, the
list links only steps whose sum cannot overflow whatever the input, and takes a step twice where once would.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from strop.kernels.accumulate import SOURCE, WEIGHTS
from strop.kernels.cursor import Cursor
from strop.kernels.matrix import Ahead, Matrix
from strop.kernels.step import Step
from strop.simd import Var
from strop.simd.target import Target

LISTS = 3  # the view with, for each block and tap, the number of entries and then the offsets of their steps
ROUNDS = 16  # of looking for partners


@dataclass(frozen=True)
class ListedMatrix(Matrix):
    def describe(self, step: Step, target: Target) -> str:
        return f"{super().describe(step, target)}_listed"

    def sum_depth(self, rows: Sequence[Cursor], totals: list[list[Var]], ahead: Ahead) -> None:
        fn, kind, places = rows[0].fn, self.product, rows[0].places
        stride = fn.size(rows[0].stride(SOURCE, len(rows[0].step.extents) - 1)) if kind.group == 1 else 1
        for entry in fn.loop(places[LISTS].load().to(fn.target.index)):
            ahead.advance(self.step_weights * 5 // 4)  # lists are stored with room to spare
            listed = places[LISTS] + entry * kind.links
            offsets = [(listed + (1 + link)).load().to(fn.target.index) * stride for link in range(kind.links)]
            sources = [[row.places[SOURCE] + offset for offset in offsets] for row in rows]
            self.accumulate(totals, sources, places[WEIGHTS] + entry * self.step_weights)

    def pack(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[lists, depth, block, group] to weights [lists, entries, links, block, group] and the lists."""
        kind, (count, depth) = self.product, steps.shape[:2]
        pieces, origins = _pieces(steps.reshape(count * depth, -1), kind.limit)
        entries = _link(pieces, origins // depth, kind.limit) if kind.links > 1 else np.arange(len(pieces))[:, None]
        entries = entries[np.argsort(origins[entries[:, 0]], kind="stable")]
        owners = origins[entries[:, 0]] // depth
        lengths = np.bincount(owners, minlength=count)
        places = np.arange(len(entries)) - (np.cumsum(lengths) - lengths)[owners]
        longest = max(lengths.max(), 1)
        weights = np.zeros((count, longest, kind.links, pieces.shape[1]), kind.b)
        weights[owners, places] = np.where(entries[..., None] < 0, 0, pieces[entries])
        offsets = np.zeros((count, longest, kind.links), np.int32)
        offsets[owners, places] = origins[entries] % depth * kind.group
        return weights, np.column_stack([lengths.astype(np.int32), offsets.reshape(count, -1)])


def _pieces(steps: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """The steps that are not zero, as sums of pieces within the limit, and the step that each piece is from."""
    pieces, origins, rest = [steps[:0]], [np.arange(0)], np.arange(len(steps))
    while (live := steps.any(1)).any():
        steps, rest = steps[live], rest[live]
        piece = steps.copy()
        if limit:
            first = piece[:, 0::2] = steps[:, 0::2].clip(-limit, limit - 1)
            piece[:, 1::2] = steps[:, 1::2].clip(-limit - np.minimum(first, 0), limit - np.maximum(first, 1))
        pieces.append(piece)
        origins.append(rest)
        steps = steps - piece if limit else steps[:0]
    return np.concatenate(pieces), np.concatenate(origins)


def _link(pieces: np.ndarray, owners: np.ndarray, limit: int) -> np.ndarray:
    """Pairs of pieces from one list whose sums stay within the limit; -1 for a missing partner."""
    sides = [np.maximum(sign * pieces, 0) for sign in (1, -1)]
    loads = np.hstack([side[:, 0::2] + side[:, 1::2] for side in sides])
    rng, left, pairs = np.random.default_rng(0), np.argsort(owners, kind="stable"), []
    for _ in range(ROUNDS):
        rank = np.arange(len(left)) - np.searchsorted(owners[left], owners[left])
        at = np.flatnonzero((rank[:-1] % 2 == 0) & (rank[1:] > 0))
        at = at[(loads[left[at]] + loads[left[at + 1]] <= limit).all(1)]
        pairs.append(np.column_stack([left[at], left[at + 1]]))
        left = np.delete(left, [at, at + 1])
        left = left[np.argsort(owners[left] + rng.random(len(left)))]
    return np.vstack([*pairs, np.column_stack([left, np.full(len(left), -1)])])
