"""Pooling. `size` and `stride` are one number or one for each image axis; the stride is the size by default."""

from __future__ import annotations

from collections.abc import Sequence
from types import GenericAlias
from typing import Any

from strop.ir import Dim, Value
from strop.ir.dims import as_dim
from strop.operators import primitives as p
from strop.operators.layers import pooling
from strop.operators.layers.windows import Padding, Steps, Window, sliding
from strop.operators.tensors import reductions
from strop.ops.layouts import image, laid_out
from strop.ops.tensors import NUMBER, Indices, Layout, Tensor
from strop.ops.wrapper import Public, operator


def _over(
    x: Value, axes: int, size: Steps, stride: Steps | None, padding: Padding, ceil_mode: bool, layout: Layout
) -> tuple[Value, Window]:
    x = image(x, layout, axes)
    return x, sliding(x.shape[1:-1], size, size if stride is None else stride, 1, padding, ceil_mode)


def _average(name: str, axes: int, doc: str) -> Public[..., Tensor]:
    def body(
        x: Tensor,
        size: Steps,
        stride: Steps | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = False,
        layout: Layout = "NCHW",
    ) -> Tensor:
        x, window = _over(x, axes, size, stride, padding, ceil_mode, layout)
        return laid_out(pooling.average_pool(x, window, count_include_pad), layout)

    return operator(style="bounded", name=name, doc=doc)(body)


def _peaks(name: str, axes: int, doc: str, *results: Any) -> Public[..., Any]:
    """An operator that gives each window's maximum (`Tensor`), its position (`Indices`), or both."""

    def body(
        x: Tensor,
        size: Steps,
        stride: Steps | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        layout: Layout = "NCHW",
    ) -> Any:
        x, window = _over(x, axes, size, stride, padding, ceil_mode, layout)
        pools = {Tensor: pooling.max_pool, Indices: pooling.argmax_pool}
        return [laid_out(pools[result](x, window), layout) for result in results]

    body.__annotations__["return"] = results[0] if len(results) == 1 else GenericAlias(tuple, results)
    return operator(NUMBER, "moves", name=name, doc=doc)(body)


avgpool2d = _average("avgpool2d", 2, "The mean of each window of an image.")
avgpool3d = _average("avgpool3d", 3, "The mean of each window of a volume.")
maxpool2d = _peaks("maxpool2d", 2, "The maximum of each window of an image.", Tensor)
maxpool3d = _peaks("maxpool3d", 3, "The maximum of each window of a volume.", Tensor)
maxpool2d_locat = _peaks("maxpool2d_locat", 2, "Where each window's first maximum is, as int32 `y * W + x`.", Indices)
pool_with_argmax = _peaks("pool_with_argmax", 2, "Both `maxpool2d` and `maxpool2d_locat`.", Tensor, Indices)


@operator(style="bounded")
def global_avgpool2d(x: Tensor, layout: Layout = "NCHW") -> Tensor:
    """The mean over height and width, which stay as axes of 1."""
    return laid_out(reductions.mean(image(x, layout), (1, 2)), layout)


@operator(style="bounded")
def global_avgpool3d(x: Tensor, layout: Layout = "NCHW") -> Tensor:
    """The mean over depth, height and width, which stay as axes of 1."""
    return laid_out(reductions.mean(image(x, layout, 3), (1, 2, 3)), layout)


@operator(NUMBER, "moves")
def global_maxpool2d(x: Tensor, layout: Layout = "NCHW") -> Tensor:
    """The maximum over height and width, which stay as axes of 1."""
    return laid_out(p.reduce(image(x, layout), "max", (1, 2)), layout)


@operator()
def l2pool(
    x: Tensor,
    size: Steps,
    stride: Steps | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    layout: Layout = "NHWC",
) -> Tensor:
    """The root of the mean square of each window's cells inside the image. NHWC by default."""
    return laid_out(pooling.lp_pool(*_over(x, 2, size, stride, padding, ceil_mode, layout), mean=True), layout)


@operator(NUMBER, "bounded")
def unpooling(x: Tensor, positions: Indices, size: Sequence[Dim], layout: Layout = "NCHW") -> Tensor:
    """An image of zeros of `size`, (height, width), with each element of `x` at its `maxpool2d_locat` position."""
    height, width = map(as_dim, size)
    return laid_out(pooling.unpool(image(x, layout), image(positions, layout), (height, width)), layout)
