"""The matrices of Winograd's minimal filtering along one axis, by Toom and Cook's construction."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

# Points of interpolation besides infinity, and gains. Those for floats round far less than the usual 1 and 2.
FOR_FLOATS = [((0, 1, -1), (1, 1)), ((0, 0.625, -0.625, 1.5, -1.5), (1, 1)), ((0, 0.5, -0.5, 1, -1, 2, -2), (1, 1))]
FOR_INTEGERS = [((0, 1, -1), (2, 2)), ((0, 1, -1, 2, -2), (24, 8))]


@dataclass(frozen=True)
class Form:
    """`size` results of a filter with `taps`, from `side` products. With no points, it changes nothing.

    `gains` scale the filter's transform to whole numbers, at the finite points and at infinity. Results come out
    multiplied by the first.
    """

    taps: int
    points: tuple[float, ...] = ()
    gains: tuple[int, int] = (1, 1)

    @property
    def side(self) -> int:
        return len(self.points) + 1

    @property
    def size(self) -> int:
        return self.side - self.taps + 1

    @property
    def inwards(self) -> np.ndarray:
        return np.array([[*polyfromroots(self._others(x)), 0] for x in self.points] + [polyfromroots(self.points)])

    @property
    def filters(self) -> np.ndarray:
        scales = [self.gains[0] / np.prod(np.subtract(x, self._others(x))) for x in self.points]
        return self._powers(self.taps) * np.array([*scales, self.gains[1]])[:, None]

    @property
    def outwards(self) -> np.ndarray:
        return self._powers(self.size).T * [*[1] * len(self.points), self.gains[0] // self.gains[1]]

    def _powers(self, count: int) -> np.ndarray:
        return np.vstack([np.vander(self.points, count, increasing=True), np.eye(count)[-1]])

    def _others(self, x: float) -> list[float]:
        return [other for other in self.points if other != x]


def forms_for(taps: int, dtype: np.dtype) -> list[Form]:
    if taps == 1:
        return [Form(1)]
    return [Form(taps, *each) for each in (FOR_FLOATS if dtype.kind == "f" else FOR_INTEGERS) if len(each[0]) >= taps]
