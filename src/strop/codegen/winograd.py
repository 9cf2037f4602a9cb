"""Convolutions by Winograd's minimal filtering: transform tiles, multiply matrices, transform back.

A tile of 4x4 results of a 3x3 filter takes 36 products for each pair of channels, where the direct way takes 144. On
integers the transforms are scaled to whole numbers and sums may wrap; the result is still exact.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from strop.codegen.operands import bytes_under
from strop.codegen.toom_cook import Form, forms_for
from strop.ir import Node, Shape, TensorType, Value
from strop.ir.dims import ceil_div, estimate, product
from strop.kernels.transform import TilesIn, TilesOut
from strop.operators import primitives as p
from strop.operators.registry import apply
from strop.passes.rewrite import made_by
from strop.simd.products import Product
from strop.simd.target import Target

Forms = Sequence[Form]  # for rows and for columns
WEIGHT_BYTES_PER_CYCLE = 4  # transformed weights are larger, and a large model's come from main memory


def choose(target: Target, type: TensorType, x: Value, weights: Value, geometry: dict[str, Any]) -> Forms | None:
    """The forms that make this convolution cheapest, or `None` for the direct way."""
    if geometry["strides"] != (1, 1) or weights.data is None or not target.vector_bytes:
        return None
    (outs, *taps, ins), data = weights.data.shape, weights.data
    options = list(itertools.product(*[forms_for(each, type.dtype) for each in taps])) if taps != [1, 1] else []
    # Rounding errors multiply over the two axes, so only a filter along one may use the longest form.
    options = [forms for forms in options if 1 in taps or max(form.side for form in forms) <= 6]
    words = next((each for each in target.products if each.a == np.int16 and each.depth == 2), None)
    if options and type.dtype == np.float32 and np.isfinite(data).all():
        direct = spread = Product(type.dtype, type.dtype, type.dtype)
    elif options and type.dtype == np.int32 and x.dtype == np.int16 and words and bytes_under(x):
        sizes = np.abs(data.astype(np.int32))
        peak, total = int(sizes.max()), int(sizes.sum((1, 2, 3)).max())
        options, direct, spread = (
            [forms for forms in options if _is_exact(forms, peak, total)],
            target.products[1],
            words,
        )
    else:
        return None
    moved = 5 * (-(-ins // target.lanes(x.dtype)) + -(-outs // target.lanes(type.dtype)))

    def cycles(forms: Forms | None) -> float:
        points = math.prod([form.side for form in forms] if forms else taps)
        tiles = estimate(product(_tiles(type.shape, forms, geometry["dilations"]) if forms else type.shape[:3]))
        kind = spread if forms else direct
        rate = target.lanes(type.dtype) * kind.depth / kind.cycles
        loading = points * ins * outs * kind.b.itemsize / WEIGHT_BYTES_PER_CYCLE
        products = max(tiles * points * ins * outs / rate, loading) + loading / 4
        return products + tiles * points * moved if forms else 0.85 * products

    return min([None, *options], key=cycles)


def convolve(
    forms: Forms, type: TensorType, x: Value, weights: Value, geometry: Any, pad: Callable, contract: Callable
) -> Value:
    """A tile's points lie together, so that the three steps can share bands of rows. Each is a one-row matrix."""
    (outs, *taps, ins), gaps = p.static(weights).shape, geometry["dilations"]
    tiles, attrs = _tiles(type.shape, forms, gaps), {"sizes": tuple(form.size for form in forms), "dilations": gaps}
    covered = [count * gap * form.size for count, gap, form in zip(tiles[1::2], gaps, forms)]
    pads = [(a, b + more - dim) for (a, b), more, dim in zip(geometry["pads"], covered, type.shape[1:])]
    points = (*tiles, math.prod(form.side for form in forms), 1)
    spread = TilesIn.of([form.inwards for form in forms], **attrs)(pad(x, 0, pads), tiles=tiles)
    filters = _spread_filters(forms, p.static(weights))
    products = contract(TensorType(type.dtype, (*points, outs)), spread, filters, type.size * math.prod(taps) * ins)
    total = TilesOut.of([form.outwards for form in forms], **attrs)(products)
    return p.take_slice(_unscaled(forms, total), (0, 0, 0, 0), type.shape)


def _tiles(shape: Shape, forms: Forms, gaps: Sequence[int]) -> Shape:
    """(images, down, phases, across, phases). The tiles of a dilated filter interleave, one for each phase."""
    down, across = (ceil_div(dim, form.size * gap) for dim, form, gap in zip(shape[1:], forms, gaps))
    return shape[0], down, gaps[0], across, gaps[1]


def _spread_filters(forms: Forms, weights: np.ndarray) -> Value:
    """[out, height, width, in] to [point, in, out]."""
    both = np.kron(*[form.filters for form in forms]).astype(np.float32)
    spread = both @ weights.transpose(1, 2, 3, 0).reshape(both.shape[1], -1).astype(np.float32)
    return p.constant(spread.astype(weights.dtype).reshape(len(both), weights.shape[3], -1))


def _gain(forms: Forms) -> tuple[int, int]:
    """What integer results come out multiplied by, as an odd factor and a shift."""
    gain = math.prod(form.gains[0] for form in forms)
    return gain // (gain & -gain), (gain & -gain).bit_length() - 1


def _unscaled(forms: Forms, total: Value) -> Value:
    """An odd factor has an inverse modulo 2**32, so only the shift costs range."""
    odd, shift = _gain(forms)
    return (total * np.uint32(pow(odd, -1, 2**32)).view(np.int32)) >> shift if shift else total


def _is_exact(forms: Forms, peak: int, total: int) -> bool:
    """On centred bytes, for weights of this largest size and sum of sizes: whether all fits 16 bits and then 32."""
    growth = math.prod(np.abs(form.filters).sum(1).max() for form in forms)
    return peak * growth < 2**15 and 255 * total << _gain(forms)[1] < 2**31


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
    while (
        x.producer
        and not isinstance(x.producer.attrs.get("kernel"), TilesOut)
        and (same := [v for v in x.producer.inputs if v.shape == x.shape])
    ):
        x = same[0]
    return x.producer is not None and isinstance(x.producer.attrs.get("kernel"), TilesOut)
