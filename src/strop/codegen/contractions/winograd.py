"""Convolutions by Winograd's minimal filtering: transform tiles, multiply matrices, transform back.

A tile of 4x4 results of a 3x3 filter takes 36 products for each pair of channels, where the direct way takes 144. On
integers the transforms are scaled to whole numbers and sums may wrap; the result is still exact. On floats each
tile is checked as it runs, and summed plainly if its pixels differ too much in size.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from strop.codegen.contractions import direct, dynamic_quantized
from strop.codegen.contractions.problem import Candidate, Problem
from strop.codegen.contractions.toom_cook import Form, forms_for
from strop.codegen.select.padding import pad_image
from strop.ir import Node, Shape, TensorType, Value
from strop.ir.dims import ceil_div, product
from strop.kernels.matrix.dynamic_quantized import DynamicQuantizedMatrix
from strop.kernels.winograd.checked_transform import CONTRAST, LEAST_WEIGHT, CheckedTilesOut
from strop.kernels.winograd.pixel_sizes import PixelSizes
from strop.kernels.winograd.transform import TilesIn, TilesOut
from strop.operators import primitives as p
from strop.operators.numbers.quantized import bytes_under
from strop.operators.registry import apply
from strop.passes.exactness import is_live
from strop.passes.rewrite import made_by
from strop.simd.vector import F32

Forms = Sequence[Form]  # for rows and for columns
MOVE_CYCLES = 6.4  # to transform a vector of one point of a tile, store it and load it again
SHALLOW = 1.1  # the cost of products with one tap's depth, which start and finish more often, over that of deep ones
FEWEST_CHANNELS = 12
LOOSER = 64  # the contract at 16 bits allows 80 times the error, which float32 products can spend on contrast
INT16_SPIKE = 48  # over the root of the channels, the `group_contrast` of tiles whose points are rounded to int16
TOWERING = 8  # the most that a filter may weigh, over what is left without its largest weights or taps
IGNORED, MOST_IGNORED = 0.01, 0.02  # a filter under this share of its usual size, and the share of them that may be


def _variants(taps: Sequence[int], dtype: np.dtype) -> dict[str, Forms]:
    """The pairs of forms for a filter, named by the size of their tile of results.

    Rounding errors multiply over the two axes, so only a filter along one axis may use the longest form.
    """
    pairs = itertools.product(*[forms_for(each, dtype) for each in taps])
    return {f"{a.size}x{b.size}": (a, b) for a, b in pairs if 1 in taps or max(a.side, b.side) <= 6}


_FILTERS = [taps for taps in itertools.product(range(1, 8), repeat=2) if taps != (1, 1)]
VARIANTS = sorted({name for taps in _FILTERS for name in _variants(taps, F32)})


def candidates(problem: Problem) -> Iterator[Candidate]:
    window, taps, dtype = problem.window, problem.filter_size, problem.type.dtype
    if not window or window.strides != (1, 1) or problem.groups > 1 or taps == (1, 1):
        return
    if problem.weights.data is None or problem.target.keeps_weights_small or not _suits(problem):
        return
    for variant, forms in _variants(taps, dtype).items():
        yield Candidate(variant, _cycles(problem, forms), partial(_build, problem, forms))


def _suits(problem: Problem) -> bool:
    """Whether the operands suit the method. Transformed bytes need 16 bits. With few channels of floats, the check
    would find quiet groups in any image."""
    return int(problem.weights.shape[3]) >= FEWEST_CHANNELS if problem.is_float else problem.x.dtype == np.int16


def _products(problem: Problem, spread: Value, filters: Value) -> list[Candidate]:
    """The ways to multiply the transformed tiles, cheapest first. Bytes would not survive the transform back."""
    type = TensorType(problem.type.dtype, (*spread.shape[:-1], problem.type.shape[3]))
    settings = replace(problem.settings, precision=max(problem.settings.precision, 16))
    inner = replace(problem, x=spread, weights=filters, window=None, type=type, settings=settings)
    plain = [each for each in direct.candidates(inner) if each.name.startswith(spread.dtype.name)]
    rounded = dynamic_quantized.candidates(inner, checks_rows=False)  # the check of each tile covers them
    return sorted([*plain, *rounded], key=lambda candidate: candidate.cycles)


def _cycles(problem: Problem, forms: Forms) -> float:
    assert problem.window
    (outs, _, _, ins), dtype, lanes = map(int, problem.weights.shape), problem.x.dtype, problem.target.lanes
    points = (*_tiles(problem.type.shape, forms, problem.window.dilations), math.prod(form.side for form in forms))
    filters = p.constant(np.broadcast_to(np.zeros((), dtype), (int(points[-1]), ins, outs)))
    products = _products(problem, Value(TensorType(dtype, (*points, 1, ins))), filters)[0].cycles
    moved = problem.estimate(product(points)) * (-(-ins // lanes(dtype)) + -(-outs // lanes(problem.type.dtype)))
    checking = problem.pass_cycles(problem.x.size) if problem.is_float else 0
    return products * SHALLOW + moved * MOVE_CYCLES + checking


def _build(problem: Problem, forms: Forms) -> Value | None:
    """A tile's points lie together, so that the three steps can share bands of rows. Each is a one-row matrix."""
    assert problem.window
    weights, type, gaps = p.static(problem.weights), problem.type, problem.window.dilations
    if problem.is_float:
        channel_sizes = _channel_sizes(weights) if problem.may_share_arithmetic else None
        if channel_sizes is None or _has_towering_weights(weights, channel_sizes):
            return None
    elif bytes_under(problem.x) is None or not _is_exact(forms, weights):
        return None
    tiles, sizes = _tiles(type.shape, forms, gaps), [form.size for form in forms]
    covered = [count * gap * size for count, gap, size in zip(tiles[1::2], gaps, sizes)]
    pads = [(a, b + more - dim) for (a, b), more, dim in zip(problem.window.pads, covered, type.shape[1:])]
    image = pad_image(problem.x, 0, pads)
    spread = TilesIn.of([form.inwards for form in forms], sizes, gaps)(image, tiles=tiles)
    built = (each.build() for each in _products(problem, spread, _spread_filters(forms, weights)))
    products, outwards = next(each for each in built if each is not None), [form.outwards for form in forms]
    if problem.is_float:
        pixel_sizes = PixelSizes()(image, p.constant(channel_sizes))
        plain = p.constant(weights.transpose(1, 2, 3, 0))
        checked = CheckedTilesOut.of(outwards, sizes, gaps)
        if products.producer and isinstance(products.producer.attrs.get("kernel"), DynamicQuantizedMatrix):
            # On int16, one large channel coarsens all the others.
            checked = replace(checked, group_contrast=INT16_SPIKE / weights.shape[3] ** 0.5)
        elif problem.settings.precision < 32:
            checked = replace(checked, contrast=CONTRAST * LOOSER)
        total = checked(products, image, pixel_sizes, plain, wanted=type.shape[1:3])
    else:
        total = _unscaled(forms, TilesOut.of(outwards, sizes, gaps)(products))
    return p.take_slice(total, (0, 0, 0, 0), type.shape)


def _channel_sizes(weights: np.ndarray) -> np.ndarray | None:
    """How much each input channel counts towards a pixel's size. `None` if many results ignore some."""
    filters = np.abs(weights).sum((1, 2), float)
    if not (usual := np.median(filters.mean(1))):
        return None
    filters /= np.maximum(filters.mean(1, keepdims=True), usual)  # channels far under the median count for little
    sizes, expected = filters.mean(0), np.outer(filters.mean(1), filters.mean(0)) / filters.mean()
    ignored = np.average(filters < IGNORED * expected, weights=np.minimum(expected, np.median(expected[expected > 0])))
    return np.maximum(sizes, LEAST_WEIGHT).astype(np.float32) if ignored <= MOST_IGNORED else None


def _has_towering_weights(weights: np.ndarray, channel_sizes: np.ndarray) -> bool:
    """Whether a few weights or taps of some filter dwarf its others.

    Their rounding reaches every result of a tile, even one for which they meet only zeros or padding.
    """
    sizes = np.abs(weights).reshape(len(weights), -1, weights.shape[3])
    filters = sizes.mean(1)
    live = filters[is_live(filters.mean(1))]
    usual = np.median(live / live.mean(1, keepdims=True), 0)  # of an input channel; one huge weight sways a mean
    sizes = sizes / np.maximum(usual, channel_sizes / TOWERING)
    by_tap = sizes.sum(2)
    whole = by_tap.sum(1)
    without_taps = np.quantile(by_tap, 0.25, 1) * by_tap.shape[1]
    without_weights = np.minimum(sizes, (whole / sizes[0].size)[:, None, None]).sum((1, 2))
    rest = np.minimum(without_taps, without_weights)
    return bool((whole > TOWERING * (rest + np.median(rest))).any())


def _tiles(shape: Shape, forms: Forms, gaps: Sequence[int]) -> Shape:
    """(images, down, phases, across, phases). The tiles of a dilated filter interleave, one for each phase."""
    down, across = (ceil_div(dim, form.size * gap) for dim, form, gap in zip(shape[1:], forms, gaps))
    return shape[0], down, gaps[0], across, gaps[1]


def _spread_filters(forms: Forms, weights: np.ndarray) -> Value:
    """The transformed filters, from [out, height, width, in] to [point, in, out]."""
    both = np.kron(*[form.filters for form in forms]).astype(np.float32)
    spread = both @ weights.transpose(1, 2, 3, 0).reshape(both.shape[1], -1).astype(np.float32)
    return p.constant(spread.astype(weights.dtype).reshape(len(both), weights.shape[3], -1))


def _gain(forms: Forms) -> tuple[int, int]:
    """What integer results come out multiplied by, as an odd factor and a shift."""
    gain = math.prod(form.gains[0] for form in forms)
    return gain // (gain & -gain), (gain & -gain).bit_length() - 1


def _unscaled(forms: Forms, total: Value) -> Value:
    """Integer results without their gain. An odd factor has an inverse modulo 2**32, so only the shift costs range."""
    odd, shift = _gain(forms)
    return (total * np.uint32(pow(odd, -1, 2**32)).view(np.int32)) >> shift if shift else total


def _is_exact(forms: Forms, weights: np.ndarray) -> bool:
    """On centred bytes: whether the transformed weights fit 16 bits, and the results with their gain 32."""
    sizes = np.abs(weights.astype(np.int32))
    peak, total = int(sizes.max()), int(sizes.sum((1, 2, 3)).max())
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
