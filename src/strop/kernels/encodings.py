"""How packed weights are stored, which may take fewer bytes than the type in which they are multiplied."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from strop.simd import Pointer, Vec
from strop.simd.products import Product
from strop.simd.target import Target


@dataclass(frozen=True)
class Encoding:
    """`stored` is the type in memory, or `None` for the product's own."""

    stored: np.dtype | None = None

    def load(self, place: Pointer, product: Product, lanes: int) -> Vec:
        """The weights for one vector of sums."""
        weights = place.load(product.columns(lanes) * product.depth)
        return product.as_b(place.fn.target.from_half(weights) if self.stored == np.float16 else weights)


PLAIN = Encoding()


def smallest_encoding(target: Target, weights: np.ndarray) -> Encoding:
    """One that holds the weights exactly, and that the target decodes in an instruction."""
    small = {"int16": np.int8, "float32": np.float16 if target.has_half else None}.get(weights.dtype.name)
    parts = np.nditer(weights, ["external_loop", "buffered", "zerosize_ok"], buffersize=1 << 14)  # most fail early
    with np.errstate(all="ignore"):
        exact = small and all(np.array_equal(part.astype(small), part) for part in map(np.asarray, parts))
    return Encoding(np.dtype(small)) if small and exact else PLAIN
