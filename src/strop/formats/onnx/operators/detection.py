"""Non-maximum suppression, pooling over regions, and image decoding."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from strop.errors import InputError
from strop.formats.onnx.operators.define import choice, dims, operator
from strop.ir import TensorType, Value
from strop.ir.dims import at_least, dim_max, dim_min
from strop.operators import primitives as p
from strop.operators.layers import detection
from strop.operators.overloads import END
from strop.operators.tape import assume_equal
from strop.operators.tensors import indexing, shapes
from strop.operators.tensors.shapes import channels_first, channels_last

IMAGE_FORMATS = ["BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP"]


@operator
def NonMaxSuppression(
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    batch, classes, count = scores.shape
    assume_equal(boxes.shape[0], batch, f"{boxes.type} and {scores.type} differ in batch")
    optional = most, iou_threshold, score_threshold  # ONNX Runtime takes an empty one as left out
    most, iou_threshold, score_threshold = (None if x is None or x.size == 0 else x for x in optional)
    (limit,) = [0] if most is None else dims(most)
    limit = count if at_least(limit, END) else dim_min(dim_max(limit, 0), count)
    if limit == 0 or scores.size == 0:
        return p.full((0, 3), 0, np.int64)
    if center_point_box:
        boxes = p.concat([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)
    overlap = 0 if iou_threshold is None else p.reshape(iou_threshold, ())
    least = detection.ALL if score_threshold is None else p.reshape(score_threshold, ())

    def one_class(i: Value) -> list[Value]:
        own, each = indexing.row_of(boxes, i // classes), indexing.row_of(shapes.flatten(scores, 2), i)
        kept = detection.non_max_suppression(own, each, limit, overlap, least)
        return [p.where(p.iota(limit) < kept.count, kept.indices, -1)]

    chosen = shapes.ravel(p.repeat(batch * classes, one_class, [])[0])
    slots = indexing.true_positions(chosen >= 0)
    rows = slots // limit
    return p.cast(shapes.stack([rows // classes, rows % classes, p.take(chosen, slots)], 1), np.int64)


@operator
def RoiAlign(
    x: Value,
    regions: Value,
    images: Value,
    *,
    coordinate_transformation_mode: str = "",
    mode: Any = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Value:
    modes = {"half_pixel": True, "output_half_pixel": False}
    aligned = opset >= 16 and choice("the coordinate mode", coordinate_transformation_mode or "half_pixel", modes)
    mode, size = choice("mode", mode.lower(), {"avg": "avg", "max": "max"}), (output_height, output_width)
    pooled = detection.roi_align(channels_last(x), regions, images, size, spatial_scale, sampling_ratio, aligned, mode)
    return channels_first(pooled)


@operator
def MaxRoiPool(x: Value, regions: Value, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Value:
    images = p.cast(regions[:, 0], np.int32)
    return channels_first(detection.roi_pool(channels_last(x), regions[:, 1:], images, pooled_shape, spatial_scale))


@operator
def ImageDecoder(stream: Value, *, pixel_format: str = "RGB") -> Value:
    mode = choice("pixel_format", pixel_format, {"RGB": "RGB", "BGR": "RGB", "Grayscale": "L"})
    type = TensorType(np.uint8, (p.unknown_size(), p.unknown_size(), len(mode)))
    (image,) = p.host(_decode, [stream, p.constant(len(mode))], [type])
    return image[..., ::-1] if pixel_format == "BGR" else image


def _decode(stream: np.ndarray, channels: np.ndarray) -> np.ndarray:
    from PIL import Image

    try:
        image = Image.open(io.BytesIO(stream.tobytes()), formats=IMAGE_FORMATS)
        return np.atleast_3d(np.asarray(image.convert("RGB" if channels == 3 else "L")))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"ImageDecoder cannot decode the image: {error}") from error
