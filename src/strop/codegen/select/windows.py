"""A pool as the windows that cost least. Its padding becomes a node of its own, so that they have no edges.

A 31 x 31 maximum reads 961 cells for each result. Along rows and then columns it reads 62. Along each of those, as the
maximum of 6 neighbours and then of 6 such maxima that lie 5 apart, it reads 24.
"""

from __future__ import annotations

import math
from typing import Any

from strop.codegen.select.padding import pad_image
from strop.ir import Value
from strop.ir.dims import estimate
from strop.operators import primitives as p
from strop.operators.primitives.reduction import identity
from strop.passes.rewrite import made_by

PASS = 4  # what one more pass over the image costs, in cells read for each result
CHANNELS_FIRST = (0, 2, 3, 1)
SHORTEST_ROW = {"max": 16, "sum": 64}  # that is worth pooling along; an average's division then takes a pass of its own


def slide_window(x: Value, kind: Any, size: Any, strides: Any, dilations: Any, pads: Any) -> Value:
    if strides != (1, 1):
        return p.window(pad_image(x, identity(kind, x.dtype), pads), kind, size, strides, dilations)
    moved = made_by(x, "transpose")
    has_long_rows = x.shape[3] != 1 and estimate(x.shape[2]) >= SHORTEST_ROW[kind]
    if moved and moved.attrs["order"] == CHANNELS_FIRST and has_long_rows:
        batch, channels, *extent = (planes := moved.inputs[0]).shape  # each is pooled where it lies, along its rows
        pooled = slide_window(p.reshape(planes, (batch * channels, *extent, 1)), kind, size, strides, dilations, pads)
        return p.transpose(p.reshape(pooled, (batch, channels, *pooled.shape[1:3])), CHANNELS_FIRST)
    x = pad_image(x, identity(kind, x.dtype), pads)
    if size[0] * size[1] <= size[0] + size[1] + PASS and max(size) <= 2 * PASS:
        return p.window(x, kind, size, strides, dilations)
    for taps, apart in _factors(kind, size[0]):
        x = p.window(x, kind, (taps, 1), strides, (apart * dilations[0], 1))
    for taps, apart in _factors(kind, size[1]):
        x = p.window(x, kind, (1, taps), strides, (1, apart * dilations[1]))
    return x


def _factors(kind: str, taps: int) -> list[tuple[int, int]]:
    """Windows along one axis, as (taps, distance between them), that together cover `taps`. Maxima may overlap."""
    apart = math.isqrt(taps)
    outer = taps // apart
    inner = taps - (outer - 1) * apart
    if inner + outer + PASS < taps and (kind == "max" or inner == apart):
        return [(inner, 1), (outer, apart)]
    return [(taps, 1)] if taps > 1 else []
