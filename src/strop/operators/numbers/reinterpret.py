"""Reading the bytes of a tensor as a type of another width."""

from __future__ import annotations

from functools import reduce

import numpy as np

from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.tape import assume_equal
from strop.operators.tensors import shapes


def reinterpret(x: Value, dtype: np.dtype) -> Value:
    """The same bytes as another type. The narrower of the two types has one more axis, the last."""
    old, new = x.dtype.itemsize, dtype.itemsize
    if old == new:
        return p.bitcast(x, dtype)
    bits = p.cast(x, np.uint8) if x.dtype == bool else p.bitcast(x, f"u{old}")
    if old > new:
        return p.bitcast(p.cast(bits[..., None] >> p.iota(old // new, bits.dtype) * (8 * new), f"u{new}"), dtype)
    assume_equal(x.shape[-1], new // old, f"the last axis of {x.type} does not make one {dtype.name}")
    pieces = [p.cast(piece, f"u{new}") << 8 * old * i for i, piece in enumerate(shapes.unstack(bits, -1))]
    return p.bitcast(reduce(p.bit_or, pieces), dtype)
