"""Images and detection. Regions are [R, 5] rows of (batch index, x1, y1, x2, y2)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from strop.errors import ModelError
from strop.ir import Dim, Value
from strop.ir.dims import as_dim, dim_min
from strop.operators import primitives as p
from strop.operators.layers import detection
from strop.operators.layers import resize as resampling
from strop.operators.layers.windows import Steps, per_axis
from strop.operators.tape import assume_equal
from strop.operators.tensors import indexing, shapes
from strop.ops.layouts import image, is_channels_first, laid_out
from strop.ops.tensors import NUMBER, Indices, Layout, Tensor
from strop.ops.wrapper import operator


@operator(NUMBER, "bounded")
def resize(
    x: Tensor,
    size: Sequence[Dim],
    method: Literal["bilinear", "nearest"] = "bilinear",
    align_corners: bool = False,
    half_pixel: bool = False,
    layout: Layout = "NCHW",
) -> Tensor:
    """The image at `size`, (height, width). By default output pixel i is read at `i * in / out`."""
    if method not in ("bilinear", "nearest") or x.rank != 4:
        raise ModelError(f"expected an image of rank 4 and 'bilinear' or 'nearest', not {x.type} and {method!r}")
    sampling = resampling.tensorflow_sampling(method.removeprefix("bi"), align_corners, half_pixel)
    axes = (2, 3) if is_channels_first(layout) else (1, 2)
    return resampling.resize(x, dict(zip(axes, map(as_dim, size), strict=True)), sampling)


@operator()
def yuv_rgb_scale(x: Tensor) -> Tensor:
    """YUV to RGB along the last axis, with no scaling or offset."""
    y, u, v = shapes.unstack(x, -1)
    return shapes.stack([y + v * 1.13988303, y - u * 0.394642334 - v * 0.58062185, y + u * 2.03206185], -1)


def _regions(regions: Value) -> tuple[Value, Value]:
    """The corners, and the image that each region is in."""
    if regions.shape[1:] != (5,):
        raise ModelError(f"expected regions of shape [R, 5], not {list(regions.shape)}")
    return regions[:, 1:], p.cast(regions[:, 0], np.int32)


@operator()
def roipool(x: Tensor, regions: Tensor, size: Steps, scale: float = 1.0, layout: Layout = "NCHW") -> Tensor:
    """[R, C, *size]: the maximum of each bin of each region, scaled and rounded to pixels; 0 for an empty bin."""
    return laid_out(detection.roi_pool(image(x, layout), *_regions(regions), per_axis(size, 2), scale), layout)


@operator()
def roi_align(
    x: Tensor, regions: Tensor, size: Steps, scale: float = 1.0, ratio: int = -1, layout: Layout = "NCHW"
) -> Tensor:
    """[R, C, *size]: the mean of `ratio**2` bilinear samples a bin; if `ratio` <= 0, of about one a pixel."""
    return laid_out(detection.roi_align(image(x, layout), *_regions(regions), per_axis(size, 2), scale, ratio), layout)


@operator()
def psroipooling(x: Tensor, regions: Tensor, output_dim: int, group_size: int, scale: float = 1.0) -> Tensor:
    """R-FCN's pooling of [N, D * g * g, H, W] to [R, D, g, g]: each bin is a mean in a channel of its own."""
    pixels, wanted = image(x, "NCHW"), output_dim * group_size**2
    assume_equal(pixels.shape[3], wanted, f"expected {wanted} channels, not {x.type}")
    return shapes.channels_first(detection.position_sensitive_roi_pool(pixels, *_regions(regions), group_size, scale))


@operator()
def non_max_suppression(
    boxes: Tensor, scores: Tensor, max_output: Dim, iou_threshold: float = 0.5, fill: int = 0
) -> Indices:
    """The int32 indices of the [n, 4] boxes kept, best first, then `fill` up to `max_output`.

    Greedily by score, each box kept drops those that overlap it by more than `iou_threshold`.
    """
    kept = detection.non_max_suppression(boxes, scores, max_output, iou_threshold)
    return p.where(p.iota(max_output) < kept.count, kept.indices, fill)


@operator()
def proposal(
    scores: Tensor,
    deltas: Tensor,
    info: Tensor,
    scales: Sequence[float] = (4, 8, 16, 32),
    ratios: Sequence[float] = (0.5, 1, 2),
    stride: int = 16,
    pre_n: int = 6000,
    post_n: int = 300,
    iou_threshold: float = 0.7,
    min_size: float = 16,
    iou_loss: bool = False,
) -> Tensor:
    """Faster R-CNN's [N * post_n, 5] regions, as MXNet's MultiProposal gives them.

    `scores` is [N, 2A, H, W] and `deltas` [N, 4A, H, W], for A anchors; `info` is [N, 3], each image's height, width
    and scale. Of the best `pre_n` boxes, those that survive suppression are repeated up to `post_n`.
    """
    anchors, scores = _anchors(scales, ratios, stride), image(scores, "NCHW")
    batch, rows, columns, channels = scores.shape
    count = len(anchors)
    assume_equal(channels, 2 * count, f"{count} anchors need {2 * count} channels of scores, not {channels}")
    row, column = p.iota(rows, scores.dtype)[:, None, None], p.iota(columns, scores.dtype)[:, None]
    height, width, scale = shapes.unstack(p.reshape(info, (batch, 1, 1, 1, 3)), -1)
    dx, dy, dw, dh = shapes.unstack(p.reshape(image(deltas, "NCHW"), (batch, rows, columns, count, 4)), -1)
    ax1, ay1, ax2, ay2 = anchors.astype(scores.dtype).T
    x1, x2 = _moved(column * stride + ax1, column * stride + ax2, dx, dw, width, iou_loss)
    y1, y2 = _moved(row * stride + ay1, row * stride + ay2, dy, dh, height, iou_loss)
    least = scale * min_size
    small = (x2 - x1 + 1 < least) | (y2 - y1 + 1 < least)
    growth = p.where(small, least / 2, 0)
    padding = (row >= p.trunc(height / stride)) | (column >= p.trunc(width / stride))
    ranks = shapes.flatten(p.where(small | padding, -1, scores[..., count:]), 1)
    boxes = p.reshape(shapes.stack([x1 - growth, y1 - growth, x2 + growth, y2 + growth], -1), (*ranks.shape, 4))

    def one_image(i: Value) -> list[Value]:
        best, order = indexing.top_k(p.take(ranks, i), dim_min(pre_n, ranks.shape[1]) if pre_n > 0 else ranks.shape[1])
        chosen = p.take(p.take(boxes, i), order)
        with_last_pixel = chosen + p.constant([0, 0, 1, 1], boxes.dtype)
        kept = detection.non_max_suppression(with_last_pixel, best, post_n, iou_threshold)
        survivors = p.take(chosen, p.take(kept.indices, p.rem(p.iota(post_n), kept.count)))
        return [p.concat([p.broadcast_to(p.cast(i, boxes.dtype), (post_n, 1)), survivors], 1)]

    return shapes.flatten(p.repeat(batch, one_image, [])[0], 2)


def _anchors(scales: Sequence[float], ratios: Sequence[float], stride: int) -> np.ndarray:
    """[A, 4] boxes around the first cell, ratio by ratio."""
    widths = np.floor(np.sqrt(np.floor(stride**2 / np.array(ratios))) + 0.5)
    sizes = np.stack([widths, np.floor(widths * ratios + 0.5)], -1)[:, None] * np.array(scales)[:, None]
    reach = (sizes.reshape(-1, 2) - 1) / 2
    return (stride - 1) / 2 + np.hstack([-reach, reach])


def _moved(low: Value, high: Value, first: Value, second: Value, limit: Value, iou_loss: bool) -> list[Value]:
    """An anchor's two edges along one axis after its deltas, clipped to the image."""
    if iou_loss:
        edges = [low + first, high + second]
    else:
        length = high - low + 1
        center, reach = first * length + (low + (length - 1) * 0.5), (p.exp(second) * length - 1) * 0.5
        edges = [center - reach, center + reach]
    return [p.maximum(p.minimum(edge, limit - 1), 0) for edge in edges]
