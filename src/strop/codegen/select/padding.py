"""Padding as a node of its own, so that kernels have no edges. Its operand is made straight inside it."""

from __future__ import annotations

from typing import Any

import numpy as np

from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.registry import apply
from strop.passes.rewrite import made_by


# pad(pad(x, a), b) -> pad(x, a + b)
def pad_once(x: Value, fill: Value, pads: Any) -> Value:
    earlier = made_by(x, "pad")
    if earlier and earlier.inputs[1] is fill:
        return p.pad(earlier.inputs[0], np.add(np.array(pads, object), earlier.attrs["pads"]).tolist(), fill)
    return p.pad(x, pads, fill)


def pad_image(x: Value, fill: Any, pads: Any, gap: int = 0) -> Value:
    """`gap` leaves so many elements unused after each pixel."""
    padded = pad_once(x, p.reshape(p.as_values(x, fill)[1], ()), ((0, 0), *pads, (0, 0)))
    if not gap or not (node := made_by(padded, "pad")):
        return padded
    return apply("pad", *node.inputs, **node.attrs, gap=gap)[..., : padded.shape[3]]
