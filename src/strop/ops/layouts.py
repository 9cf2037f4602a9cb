"""Between the layout that a user names and the channels-last one in which operators are composed."""

from __future__ import annotations

from strop.errors import ModelError
from strop.ir import Value
from strop.operators.tensors import shapes


def is_channels_first(layout: str) -> bool:
    if layout not in ("NCHW", "NHWC"):
        raise ModelError(f"layout must be 'NCHW' or 'NHWC', not {layout!r}")
    return layout == "NCHW"


def image(x: Value, layout: str, axes: int = 2) -> Value:
    """`x`, which has this many axes besides its batch and channels, with the channels last."""
    if x.rank != axes + 2:
        raise ModelError(f"expected a tensor of rank {axes + 2}, not {x.type}")
    return shapes.channels_last(x) if is_channels_first(layout) else x


def laid_out(x: Value, layout: str) -> Value:
    """The inverse of `image`."""
    return shapes.channels_first(x) if is_channels_first(layout) else x
