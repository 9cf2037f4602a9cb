"""How packed weights are stored, which may take fewer bytes than the type in which they are multiplied."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from strop.ir import Value
from strop.operators import primitives as p
from strop.simd import Pointer, Vec
from strop.simd.products import Product
from strop.simd.target import Target


@dataclass(frozen=True)
class Encoding:
    """`stored` is the type in memory, or `None` for the product's own."""

    stored: np.dtype | None = None

    def encode(self, weights: Value) -> Value:
        return p.cast(weights, self.stored or weights.dtype)

    def decode(self, table: np.ndarray) -> np.ndarray:
        return table

    def decoded(self, numbers: Value) -> Value:
        """Stored float weights as float32 again, in the graph."""
        return p.cast(numbers, np.float32)

    def load(self, place: Pointer, product: Product, lanes: int) -> Vec:
        """The weights for one vector of sums."""
        return product.as_b(self.widen(place.load(product.columns(lanes) * product.depth)))

    def widen(self, weights: Vec) -> Vec:
        return weights.fn.target.from_half(weights) if self.stored == np.float16 else weights


@dataclass(frozen=True)
class HighHalves(Encoding):
    """bfloat16, in which most language models are trained: the upper 16 bits of each float32."""

    def encode(self, weights: Value) -> Value:
        return p.constant(np.array(p.static(weights)[..., None].view("<u2")[..., 1], order="K"))

    def decode(self, table: np.ndarray) -> np.ndarray:
        return (table.astype(np.uint32) << 16).view(np.float32)

    def decoded(self, numbers: Value) -> Value:
        return p.bitcast(p.cast(numbers, np.uint32) << 16, np.float32)

    def widen(self, weights: Vec) -> Vec:
        return (weights.to(np.uint32) << 16).bits(np.float32)


PLAIN, BFLOAT16 = Encoding(), HighHalves(np.dtype(np.uint16))


def smallest_encoding(target: Target, weights: np.ndarray) -> Encoding:
    """An encoding that holds the weights exactly, and that the target decodes in an instruction or two."""
    is_float = weights.dtype == np.float32
    if is_float and target.vector_bytes and _holds(weights, lambda part: not (part.view(np.uint32) << 16).any()):
        return BFLOAT16
    small = np.int8 if weights.dtype == np.int16 else np.float16 if is_float and target.has_half else None
    with np.errstate(all="ignore"):
        exact = small and _holds(weights, lambda part: np.array_equal(part.astype(small), part))
    return Encoding(np.dtype(small)) if small and exact else PLAIN


def _holds(weights: np.ndarray, test: Callable[[np.ndarray], bool]) -> bool:
    """Whether the test holds for all the weights. It goes part by part, since most weights fail at once."""
    parts = np.nditer(weights, ["external_loop", "buffered", "zerosize_ok"], buffersize=1 << 15)
    return all(test(np.asarray(part)) for part in parts)
