"""3x3 convolutions by Winograd's minimal filtering: transform tiles, multiply matrices, transform back.

A tile of 4x4 results takes 36 products for each pair of channels where the direct way takes 144. On integers the 2x2
form (16 for 36) is exact.
"""

from __future__ import annotations

from collections.abc import Callable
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

# Points of interpolation, besides infinity. The second set rounds far less than the usual 1 and 2.
POINTS: dict[int, tuple[float, ...]] = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
WEIGHT_BYTES_PER_CYCLE = 4  # transformed weights are larger, and a large model's come from main memory


def tile_size(target: Target, type: TensorType, x: Value, weights: Value, geometry: dict[str, Any]) -> int | None:
    """The side of the tiles that make this convolution cheapest, or `None` for the direct way."""
    plain = weights.shape[1:3] == (3, 3) and geometry["strides"] == geometry["dilations"] == (1, 1)
    if not plain or weights.data is None or not target.vector_bytes:
        return None
    if type.dtype == np.float32 and np.isfinite(weights.data).all():
        sizes, rate = [2, 4], 2.0 * target.lanes(type.dtype)
    elif type.dtype == np.int32 and x.dtype == np.int16 and target.products[0].group == 2 and _fits(x, weights.data):
        sizes, rate = [2], 3.0 * target.lanes(type.dtype)
    else:
        return None
    (images, height, width, outs), ins = map(estimate, type.shape), int(weights.shape[3])

    def cycles(tiles: int, points: int, moved: float) -> float:
        loading = points * ins * outs * x.dtype.itemsize / WEIGHT_BYTES_PER_CYCLE
        return max(tiles * points * ins * outs / rate, loading) + loading / 4 + tiles * points * moved

    moved = 5 * (-(-ins // target.lanes(x.dtype)) + -(-outs // target.lanes(type.dtype)))
    costs = {size: cycles(images * -(-height // size) * -(-width // size), (size + 2) ** 2, moved) for size in sizes}
    best = min(costs, key=costs.__getitem__)
    return best if costs[best] < 0.85 * cycles(images * height * width, 9, 0) else None


def convolve(
    type: TensorType,
    x: Value,
    weights: Value,
    pads: Any,
    size: int,
    pad: Callable[..., Value],
    contract: Callable[..., Value],
) -> Value:
    (images, height, width, outs), ins, points = type.shape, weights.shape[3], (size + 2) ** 2
    down, across = ceil_div(height, size), ceil_div(width, size)
    inwards, filters, outwards = _matrices(size)
    padded = pad(
        x,
        0,
        [
            (before, after + tiles * size - dim)
            for (before, after), tiles, dim in zip(pads, (down, across), (height, width))
        ],
    )
    tiles = TensorType(x.dtype, (size + 2, size + 2, images, down, across, ins))
    spread = record("tiles_in", [padded], [tiles], {"kernel": Transform(inwards), "size": size})[0]
    integer = type.dtype.kind == "i"
    both = (np.kron(filters, filters) * (4 if integer else 1)).astype(np.float32)
    assert weights.data is not None
    spread_weights = both @ weights.data.transpose(1, 2, 3, 0).reshape(9, -1).astype(np.float32)
    packed = p.constant(spread_weights.astype(x.dtype).reshape(points, int(ins), -1))
    by_point = p.reshape(spread, (points, images * down * across, ins))
    products = contract(
        TensorType(type.dtype, (points, images * down * across, outs)), by_point, packed, macs=type.size * 9 * ins
    )
    gathered = p.reshape(products, (*tiles.shape[:-1], outs))
    whole = TensorType(type.dtype, (images, down * size, across * size, outs))
    total = record("tiles_out", [gathered], [whole], {"kernel": Transform(outwards), "size": size})[0]
    return p.take_slice(total >> 2 if integer else total, (0, 0, 0, 0), type.shape)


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


def _fits(x: Value, weights: np.ndarray) -> bool:
    """Whether transformed operands fit 16 bits, and four times any result 32."""
    sizes = np.abs(weights.astype(np.int32))
    return bool(bytes_under(x) and sizes.max() <= 255 and 4 * 255 * int(sizes.sum((1, 2, 3)).max()) < 2**31)


def _matrices(size: int) -> tuple[Any, np.ndarray, Any]:
    """Toom and Cook's construction: the transforms of the input, the filter and the result."""
    points = POINTS[size]
    others = [[other for other in points if other != point] for point in points]
    inwards = [[*polyfromroots(roots), 0] for roots in others] + [polyfromroots(points)]
    filters = [
        [point**k / np.prod(np.subtract(point, roots)) for k in range(3)] for point, roots in zip(points, others)
    ]
    outwards = [[*[point**i for point in points], i == size - 1] for i in range(size)]
    return _numbers(inwards), np.array([*filters, [0, 0, 1]]), _numbers(outwards)


def _numbers(matrix: list[Any]) -> tuple[tuple[float, ...], ...]:
    return tuple(tuple(map(float, row)) for row in matrix)
