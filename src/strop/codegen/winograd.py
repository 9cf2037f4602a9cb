"""3x3 convolutions by Winograd's minimal filtering: transform tiles, multiply matrices, transform back.

A tile of 4x4 results takes 36 products for each pair of channels where the direct way takes 144, and one of 2x2 takes
16 for 36. On integers the transforms are scaled to whole numbers and sums may wrap; the result is still exact.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from strop.codegen.operands import bytes_under
from strop.ir import Node, TensorType, Value
from strop.ir.dims import ceil_div, estimate
from strop.kernels.transform import Transform
from strop.operators import primitives as p
from strop.operators.registry import apply, record
from strop.passes.rewrite import made_by
from strop.simd.target import Target

WEIGHT_BYTES_PER_CYCLE = 4  # transformed weights are larger, and a large model's come from main memory


@dataclass(frozen=True)
class Form:
    """Toom and Cook's construction. `gains` scale the filter's transform at the finite points, and at infinity."""

    points: tuple[float, ...]
    gains: tuple[int, int] = (1, 1)

    @property
    def size(self) -> int:
        return len(self.points) - 1

    @property
    def inwards(self) -> Transform:
        return _transform([[*polyfromroots(roots), 0] for roots in self._others()] + [polyfromroots(self.points)])

    @property
    def outwards(self) -> Transform:
        last = self.gains[0] // self.gains[1]
        return _transform([[*[x**i for x in self.points], last * (i == self.size - 1)] for i in range(self.size)])

    def spread(self, weights: np.ndarray) -> np.ndarray:
        """[out, 3, 3, in] to [point, in, out]."""
        rows = [
            [self.gains[0] * x**k / np.prod(np.subtract(x, roots)) for k in range(3)]
            for x, roots in zip(self.points, self._others())
        ] + [[0, 0, self.gains[1]]]
        flat = weights.transpose(1, 2, 3, 0).reshape(9, -1).astype(np.float32)
        return (np.kron(rows, rows).astype(np.float32) @ flat).reshape(-1, weights.shape[3], len(weights))

    @property
    def shift(self) -> int:
        """The powers of two in what the result was scaled by."""
        return 2 * (self.gains[0] & -self.gains[0]).bit_length() - 2

    def unscaled(self, total: Value) -> Value:
        """An odd factor has an inverse modulo 2**32, so only the powers of two cost range."""
        if total.dtype.kind == "f":
            return total
        return (total * np.uint32(pow(self.gains[0] ** 2 >> self.shift, -1, 2**32)).view(np.int32)) >> self.shift

    def is_exact(self, weights: np.ndarray) -> bool:
        """On centred bytes: whether the transformed weights fit 16 bits, and the scaled result 32."""
        sizes = np.abs(weights.astype(np.int32))
        growth = (self.gains[0] * (3 if self.size == 2 else 1) / 2) ** 2
        return bool(sizes.max() * growth < 2**15 and 255 * int(sizes.sum((1, 2, 3)).max()) << self.shift < 2**31)

    def _others(self) -> list[list[float]]:
        return [[other for other in self.points if other != x] for x in self.points]


FLOAT_FORMS = [Form((0, 1, -1)), Form((0, 0.625, -0.625, 1.5, -1.5))]  # these round far less than the usual 1 and 2
WORD_FORMS = [Form((0, 1, -1), (2, 2)), Form((0, 1, -1, 2, -2), (24, 8))]


def choose(target: Target, type: TensorType, x: Value, weights: Value, geometry: dict[str, Any]) -> Form | None:
    """The form that makes this convolution cheapest, or `None` for the direct way."""
    plain = weights.shape[1:3] == (3, 3) and geometry["strides"] == geometry["dilations"] == (1, 1)
    if not plain or weights.data is None or not target.vector_bytes:
        return None
    if type.dtype == np.float32 and np.isfinite(weights.data).all():
        forms, rate = FLOAT_FORMS, 2.0 * target.lanes(type.dtype)
    elif type.dtype == np.int32 and x.dtype == np.int16 and target.products[0].group == 2 and bytes_under(x):
        forms, rate = [form for form in WORD_FORMS if form.is_exact(weights.data)], 3.0 * target.lanes(type.dtype)
    else:
        return None
    (images, height, width, outs), ins = map(estimate, type.shape), int(weights.shape[3])
    moved = 5 * (-(-ins // target.lanes(x.dtype)) + -(-outs // target.lanes(type.dtype)))

    def cycles(form: Form | None) -> float:
        size, points = (form.size, (form.size + 2) ** 2) if form else (1, 9)
        tiles = images * -(-height // size) * -(-width // size)
        loading = points * ins * outs * x.dtype.itemsize / WEIGHT_BYTES_PER_CYCLE
        products = max(tiles * points * ins * outs / rate, loading) + loading / 4
        return products + tiles * points * moved if form else 0.85 * products

    return min([None, *forms], key=cycles)


def convolve(
    form: Form, type: TensorType, x: Value, weights: Value, pads: Any, pad: Callable, contract: Callable
) -> Value:
    (images, height, width, outs), ins, size = type.shape, x.shape[3], form.size
    down, across, side = ceil_div(height, size), ceil_div(width, size), size + 2
    spare = (down * size - height, across * size - width)
    padded = pad(x, 0, [(before, after + more) for (before, after), more in zip(pads, spare)])
    # A tile's points lie together, so that the three steps can share bands of rows. Each point is a one-row matrix.
    tiles = (images, down, across, side * side, 1)
    spread = record("tiles_in", [padded], [TensorType(x.dtype, (*tiles, ins))], {"kernel": form.inwards, "size": size})
    packed = p.constant(form.spread(p.static(weights)).astype(x.dtype))
    products = contract(TensorType(type.dtype, (*tiles, outs)), spread[0], packed, macs=type.size * 9 * ins)
    whole = TensorType(type.dtype, (images, down * size, across * size, outs))
    total = record("tiles_out", [products], [whole], {"kernel": form.outwards, "size": size})[0]
    return p.take_slice(form.unscaled(total), (0, 0, 0, 0), type.shape)


# f(crop(tiles), c) -> crop(f(tiles, c)) for `c` the same at every pixel, so that the tail fuses
def before_crop(node: Node, inputs: list[Value]) -> Value | None:
    crops = {crop for x in inputs if (crop := made_by(x, "slice")) and _from_tiles(crop.inputs[0])}
    rest = [x for x in inputs if x.producer not in crops]
    if len({(crop.inputs[0].shape, *crop.attrs.values()) for crop in crops}) != 1 or any(
        x.size != x.shape[-1] for x in rest if x.rank
    ):
        return None
    attrs = next(iter(crops)).attrs
    if (
        attrs["sizes"] != node.output.shape
        or attrs["sizes"][3] != next(iter(crops)).inputs[0].shape[3]
        or attrs["steps"][3] != 1
    ):
        return None
    whole = [x.producer.inputs[0] if x.producer and x.producer in crops else x for x in inputs]
    return apply("slice", apply(node.op, *whole, **node.attrs), **attrs)


def _from_tiles(x: Value) -> bool:
    while x.producer and x.op != "tiles_out" and (same := [v for v in x.producer.inputs if v.shape == x.shape]):
        x = same[0]
    return x.op == "tiles_out"


def _transform(matrix: list[Any]) -> Transform:
    return Transform(tuple(tuple(map(float, row)) for row in matrix))
