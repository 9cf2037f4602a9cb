"""Convolutions of channels-last tensors in any number of dimensions, on floats or on centered integers.

Weights are [out, *kernel, in / groups]. `dtype` is the type of an integer sum, as in `p.convolve`.
"""

from __future__ import annotations

from functools import reduce
from itertools import groupby
from math import gcd, prod

import numpy as np
from numpy.typing import DTypeLike

from strop.errors import ModelError
from strop.ir import Dim, Shape, Value
from strop.ir.dims import ceil_div, dim_max
from strop.operators import primitives as p
from strop.operators.layers.windows import Padding, Pads, Steps, pad_pairs, per_axis, sliding, spans, split_padding
from strop.operators.tape import assume_at_least
from strop.operators.tensors import shapes
from strop.operators.tensors.reductions import promote_half
from strop.operators.tensors.space_depth import depth_to_space

Run = tuple[range, range]  # phases of a transposed convolution, and their taps


def convolve(
    x: Value,
    weights: Value,
    strides: Steps = 1,
    dilations: Steps = 1,
    pads: Padding = 0,
    groups: int = 1,
    dtype: DTypeLike | None = None,
) -> Value:
    window = sliding(x.shape[1:-1], _kernel(x, weights), strides, dilations, pads)
    steps, gaps, pairs = window.strides, window.dilations, window.pads
    if x.rank == 4:
        return p.convolve(x, weights, steps, gaps, pairs, groups, dtype)
    if x.rank == 3:
        return p.convolve(x[:, None], weights[:, None], (1, *steps), (1, *gaps), ((0, 0), *pairs), groups, dtype)[:, 0]
    # Each tap along the first axis is a convolution over the others, with that axis as more batch.
    padded, depth = shapes.pad_axis(promote_half(x), 1, *pairs[0]), window.output[0]
    parts = []
    for tap in range(window.size[0]):
        planes = shapes.slice_axis(padded, 1, tap * gaps[0], depth, steps[0])
        planes = p.reshape(planes, (x.shape[0] * depth, *x.shape[2:]))
        parts.append(convolve(planes, promote_half(weights)[:, tap], steps[1:], gaps[1:], pairs[1:], groups, dtype))
    total = p.reshape(reduce(p.add, parts), (x.shape[0], *window.output, weights.shape[0]))
    return p.cast(total, dtype or x.dtype) if x.dtype.kind == "f" else total


def transposed_pads(
    extent: Shape, wanted: Shape, size: Steps, strides: Steps = 1, dilations: Steps = 1, more_before: bool = False
) -> Pads:
    """The padding with which a transposed convolution of `extent` gives `wanted`. Any shortfall is added after."""
    taps, steps, gaps = (per_axis(numbers, len(extent)) for numbers in (size, strides, dilations))
    totals = [(dim - 1) * step + span - out for dim, step, span, out in zip(extent, steps, spans(taps, gaps), wanted)]
    befores = [split_padding(dim_max(total, 0), more_before)[0] for total in totals]
    return tuple((before, total - before) for before, total in zip(befores, totals))


def outputs_first(weights: Value, groups: int) -> Value:
    """A transposed convolution's channels-first weights, [in, out / groups, *kernel], in the order used here."""
    inputs, outputs, *kernel = weights.shape
    grouped = shapes.moveaxis(p.reshape(weights, (groups, inputs // groups, outputs, *kernel)), 1, -1)
    return p.reshape(grouped, (groups * outputs, *kernel, inputs // groups))


def convolve_transposed(
    x: Value,
    weights: Value,
    strides: Steps = 1,
    dilations: Steps = 1,
    pads: Padding = 0,
    groups: int = 1,
    output_padding: int | tuple[int, ...] | list[int] = 0,
    dtype: DTypeLike | None = None,
) -> Value:
    """`y[i * stride + k * dilation - before] += x[i] * weights[k]`. `pads` crop the result, and may be negative;
    "same" makes it `stride` times as large as `x`.

    Outputs at one position modulo the stride meet the same few taps, so each such phase is a block of channels
    in one ordinary convolution.
    """
    kernel, extent = _kernel(x, weights), x.shape[1:-1]
    steps, gaps = per_axis(strides, len(extent)), per_axis(dilations, len(extent))
    if isinstance(pads, str) and pads in ("same", "same_lower"):
        wanted = tuple(dim * step for dim, step in zip(extent, steps))
        pads = transposed_pads(extent, wanted, kernel, steps, gaps, pads == "same_lower")
    crops, extras = pad_pairs(pads, len(extent)), pad_pairs(output_padding, len(extent))
    margins: list[tuple[Dim, Dim]] = []
    kept: list[tuple[Dim, Dim]] = []
    for dim, span, step, (before, after), (extra, _) in zip(extent, spans(kernel, gaps), steps, crops, extras):
        size = (dim - 1) * step + span - before - after + extra
        assume_at_least(size, 1, f"padding {crops} leaves nothing of the transposed convolution of {list(x.shape)}")
        margins.append((ceil_div(span, step) - 1 - before // step, (before + size - 1) // step - (dim - 1)))
        kept.append((before % step, size))
    x = shapes.pad(x, [(0, 0), *[(-dim_max(-a, 0), -dim_max(-b, 0)) for a, b in margins], (0, 0)])
    filters, border = _phase_weights(weights, steps, gaps, groups), [(dim_max(a, 0), dim_max(b, 0)) for a, b in margins]
    if (
        groups == 1
        and filters.shape[1:-1] == (1, 1)
        and border == [(0, 0)] * 2
        and int(filters.shape[0]) >= 8 * steps[0]
    ):
        image = _spread_pixels(x, filters, *steps, dtype=dtype)
    else:
        dilations = [gap if step == 1 else 1 for step, gap in zip(steps, gaps)]
        runs = [_phase_runs(*each) for each in zip(kernel, steps, gaps)]
        if x.dtype.kind == "f" and any(len(each) > 1 for each in runs):
            phases = _by_runs(shapes.pad(x, [(0, 0), *border, (0, 0)]), filters, runs, dilations, groups, dtype)
        else:
            phases = convolve(x, filters, 1, dilations, border, groups, dtype)
        image = depth_to_space(phases, steps, "DCR" if groups == 1 else "CRD")
    return p.take_slice(image, *zip((0, image.shape[0]), *kept, (0, image.shape[-1])))


def _phase_runs(taps: int, stride: int, dilation: int) -> list[Run]:
    """Along one axis, neighbouring phases that use the same taps of the filter from `_phase_weights`."""
    gap = dilation if stride > 1 else 1
    starts = np.arange(-(-((taps - 1) * gap + 1) // stride))[::-1] * stride

    def used(phase: int) -> range:
        own = np.flatnonzero(((starts + phase) % gap == 0) & (starts + phase < taps * gap)).tolist()
        return range(own[0], own[-1] + 1, gap // gcd(gap, stride)) if own else range(0)

    runs = [(list(phases), own) for own, phases in groupby(range(stride), used)]
    return [(range(phases[0], phases[-1] + 1), own) for phases, own in runs]


def _by_runs(
    x: Value, filters: Value, runs: list[list[Run]], dilations: list[int], groups: int, dtype: DTypeLike | None
) -> Value:
    """One convolution for each run of phases, without the taps that it lacks: as zeros they would spread NaN."""
    steps = [each[-1][0].stop for each in runs]
    sides = [dim - (taps - 1) * gap for dim, taps, gap in zip(x.shape[1:], filters.shape[1:-1], dilations)]
    out, before = filters.shape[0] // prod(steps), int(groups > 1)
    split = p.reshape(filters, (*([out, *steps] if before else [*steps, out]), *filters.shape[1:]))

    def part(*chosen: Run) -> Value:
        if (axis := len(chosen)) < len(runs):
            return p.concat([part(*chosen, run) for run in runs[axis]], 1 + len(runs) + before + axis)
        own, image = split, x
        for i, ((phases, taps), side, gap) in enumerate(zip(chosen, sides, dilations)):
            own = shapes.slice_axis(own, before + i, phases.start, len(phases))
            own = shapes.slice_axis(own, len(runs) + 1 + i, taps.start, len(taps), taps.step)
            image = shapes.slice_axis(image, 1 + i, taps.start * gap, side + max(len(taps) - 1, 0) * taps.step * gap)
        channels, gaps = own.shape[: len(runs) + 1], [taps.step * gap for (_, taps), gap in zip(chosen, dilations)]
        if own.size == 0:
            return p.full((x.shape[0], *sides, *channels), 0, dtype or x.dtype)
        total = convolve(image, p.reshape(own, (-1, *own.shape[len(runs) + 1 :])), 1, gaps, 0, groups, dtype)
        return p.reshape(total, (x.shape[0], *sides, *channels))

    return p.reshape(part(), (x.shape[0], *sides, filters.shape[0]))


def _spread_pixels(x: Value, filters: Value, *steps: int, dtype: DTypeLike | None) -> Value:
    """Where each pixel makes a block of its own, a product for each row of the block gives the image in order."""
    by_row = p.transpose(p.reshape(filters, (steps[0], -1, filters.shape[-1])), (0, 2, 1))
    shape = (x.shape[0], x.shape[1] * steps[0], x.shape[2] * steps[1], by_row.shape[2] // steps[1])
    return p.reshape(p.contract(x[:, :, None], by_row, dtype), shape)


def _kernel(x: Value, weights: Value) -> list[int]:
    if not x.rank == weights.rank >= 3:
        raise ModelError(f"weights {list(weights.shape)} do not suit an image of {list(x.shape)}")
    return [int(taps) for taps in weights.shape[1:-1]]


def _phase_weights(weights: Value, strides: tuple[int, ...], dilations: tuple[int, ...], groups: int) -> Value:
    """Tap `t * stride + r` becomes tap `t`, counted backwards, of phase `r`."""
    out, depth, count = weights.shape[0], weights.shape[-1], len(strides)
    for axis in range(count, 0, -1):
        stride, taps = strides[axis - 1], int(weights.shape[axis])
        gap = dilations[axis - 1] if stride > 1 else 1
        reach = p.iota(ceil_div((taps - 1) * gap + 1, stride))[::-1, None] * stride + p.iota(stride)
        tap = p.where(p.equal(reach % gap, 0), reach // gap, taps)  # from `taps` on, the zero added here
        weights = p.take(shapes.pad_axis(weights, axis, 0, 1), tap, axis)
    phase_axes, tap_axes = range(2, 2 * count + 1, 2), range(1, 2 * count, 2)
    moved = p.transpose(weights, [*([*phase_axes, 0] if groups == 1 else [0, *phase_axes]), *tap_axes, -1])
    return p.reshape(moved, (out * prod(strides), *moved.shape[count + 1 : -1], depth))
