"""The multiply-accumulate instructions that targets list, and that contraction kernels are built from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.simd.function import Pointer
from strop.simd.vector import F32, Vec, join


@dataclass(frozen=True)
class Product:
    """A small matrix product added to a vector of type `total`: `rows` by `depth` of `a`, times `depth` by
    `columns(lanes)` of `b`. With a depth, operands are passed packed into lanes of the total's type."""

    a: np.dtype
    b: np.dtype
    total: np.dtype
    depth: int = 1
    rows: int = 1
    cycles: float = 0.5  # from one to the next
    latency: float = 4.0  # from one to the next on the same accumulator
    spare: int = 0  # registers that it needs for intermediate results
    links: int = 1  # steps that it takes at once
    limit: int = 0  # if given, on the positive and on the negative `b` that meet in one half of a lane over those steps
    paired: bool = False  # whether adders do a third of the work, by Winograd's inner product

    @property
    def is_plain(self) -> bool:
        """Whether it takes any operands of its types as they are, a vector of sums at a time."""
        return not (self.limit or self.paired)

    @property
    def name(self) -> str:
        depth = f"x{self.depth}" if self.depth > 1 else ""
        rows = f"r{self.rows}" if self.rows > 1 else ""
        return self.a.name + depth + rows

    def columns(self, lanes: int) -> int:
        return lanes // self.rows

    def takes(self, weights: np.ndarray | None) -> bool:
        """Whether it is right for these weights of its type, [..., depth]; `None` if only a run will know them."""
        return True

    def registers(self, rows: int, vectors: int) -> int:
        """The registers for a tile of so many rows by so many vectors of sums. `multiplies` and `loads` count one of
        its steps."""
        return rows * vectors + (min(rows, vectors) + 1) * self.links + self.spare

    def multiplies(self, rows: int, vectors: int) -> int:
        return rows * vectors

    def loads(self, rows: int, vectors: int) -> float:
        return (rows + vectors) * self.links

    def load_a(self, place: Pointer, lanes: int, fold: int = 1, count: int = 0) -> Vec:
        """`fold` steps' inputs, repeated over the lanes. Past `count` they are zero, since a stray NaN would spread."""
        if count:
            inputs = join([(place + i).load() if i < count else place.fn.constant(0, place.dtype) for i in range(fold)])
        elif self.depth > 1:
            inputs = place.load_unaligned(self.total, fold)
        else:
            inputs = place.load(fold).to(self.total)
        return inputs.splat(lanes) if fold == 1 else inputs.shuffle([*range(fold)] * (lanes // fold))

    def as_b(self, weights: Vec) -> Vec:
        """`depth` neighbouring weights for each column, as the instruction takes them."""
        return weights.to(self.b).bits(self.total) if self.depth > 1 else weights.to(self.total)


def integer_product(a: str, b: str, depth: int, **traits: Any) -> Product:
    return Product(np.dtype(a), np.dtype(b), np.dtype(np.int32), depth, **traits)


FLOATS = Product(F32, F32, F32)
