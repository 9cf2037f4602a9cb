"""Non-maximum suppression, and the SSD post-processing that TensorFlow's object detection models end in."""

from __future__ import annotations

from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.tflite.operators.registry import builtin
from strop.formats.tflite.operators.user_defined import flex_options
from strop.ir import Node, Value
from strop.operators import primitives as p
from strop.operators.layers.detection import Kept, non_max_suppression
from strop.operators.numbers import quantized
from strop.operators.tape import assume_at_least
from strop.operators.tensors import indexing, shapes


@builtin("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5", types="float32")
def suppression(node: Node, boxes: Value, scores: Value, most: Value, *settings: Value) -> list[Value]:
    p.check(most >= 0, "the number of boxes to keep cannot be negative")
    overlap, least, *sigma = (p.reshape(setting, ()) for setting in settings)
    kept = non_max_suppression(boxes, scores, p.size_from(most), overlap, least, sigma[0] if sigma else None, True)
    return list(kept) if sigma else [kept.indices, kept.count]


@builtin("custom.TFLite_Detection_PostProcess", types="float32 uint8 int8")
def post_process(node: Node, encodings: Value, scores: Value, anchors: Value) -> list[Value]:
    """A detector's boxes, classes, scores and their number. Rows past that number are zero."""
    options = flex_options(node)
    if encodings.rank != 3 or scores.rank != 3 or encodings.shape[0] != 1:
        raise ModelError(f"expected one image's boxes and scores, not {encodings.type} and {scores.type}")
    assume_at_least(scores.shape[2], options["num_classes"], f"{scores.type} lacks some of the classes")
    boxes = _decode(_real(encodings)[0], _real(anchors), options)
    scores = p.annotate(scores[0, :, -options["num_classes"] :], scores.quantization)
    regular, room = options.get("use_regular_nms"), options["max_classes_per_detection"]
    rows, classes, best, count = (_each_class if regular else _best_classes)(boxes, scores, options)

    def laid_out(x: Value) -> Value:
        """[detection, class, ...] as one list, with `room` entries for each detection."""
        x = p.where(shapes.positions(x, 0) < count, x, 0)
        x = shapes.pad_axis(x, 0, 0, rows.size * (room - 1)) if regular else shapes.pad_axis(x, 1, 0, room - x.shape[1])
        return p.reshape(x, (1, rows.size * room, *x.shape[2:]))

    corners = p.broadcast_to(p.take(boxes, rows)[:, None], (*best.shape, 4))
    return [*map(laid_out, (corners, p.cast(classes, np.float32), best)), p.cast(count, np.float32)[None]]


def _real(x: Value, like: Value | None = None) -> Value:
    return x if x.dtype.kind == "f" else quantized.dequantize(x, *quantized.parameters(x if like is None else like))


def _decode(encodings: Value, anchors: Value, options: dict[str, Any]) -> Value:
    """Boxes as corners, from their offsets to anchors. Both are given as (y, x, height, width)."""
    lows, highs = [], []
    for axis, (place, size) in enumerate((("y_scale", "h_scale"), ("x_scale", "w_scale"))):
        center = encodings[:, axis] / float(options[place]) * anchors[:, axis + 2] + anchors[:, axis]
        half = p.exp(encodings[:, axis + 2] / float(options[size])) * anchors[:, axis + 2] * 0.5
        lows.append(center - half)
        highs.append(center + half)
    return shapes.stack([*lows, *highs], 1)


def _suppress(boxes: Value, scores: Value, most: int, options: dict[str, Any]) -> Kept:
    below = np.nextafter(np.float32(options["nms_score_threshold"]), np.float32(-np.inf))  # the threshold itself passes
    # A subnormal threshold could be read as zero.
    below = min(below, -np.finfo(np.float32).tiny) if abs(below) < np.finfo(np.float32).tiny else below
    return non_max_suppression(boxes, scores, most, float(options["nms_iou_threshold"]), float(below))


def _best_classes(boxes: Value, scores: Value, options: dict[str, Any]) -> list[Value]:
    """Non-maximum suppression over all classes at once.

    Boxes compete by their best score, so only the winners' classes need ranking or dequantising.
    """
    peaks = _real(p.reduce(scores, "max", [1], keepdims=False), scores)
    kept = _suppress(boxes, peaks, options["max_detections"], options)
    count = min(options["max_classes_per_detection"], options["num_classes"])
    best, classes = indexing.top_k(_real(p.take(scores, kept.indices), scores), count)
    return [kept.indices, classes, best, kept.count]


def _each_class(boxes: Value, scores: Value, options: dict[str, Any]) -> list[Value]:
    """Suppression within each class, and then the best of all that are left."""
    most, columns = options["max_detections"], p.transpose(_real(scores), (1, 0))
    each = min(options.get("detections_per_class", 100), most)

    def one_class(i: Value) -> list[Value]:
        kept = _suppress(boxes, p.take(columns, i), each, options)
        return [kept.indices, p.where(p.iota(each) < kept.count, kept.scores, -np.inf)]

    rows, left = map(shapes.ravel, p.repeat(columns.shape[0], one_class, []))
    best, places = indexing.top_k(p.pad(left, [(0, most)], -np.inf), most)
    count = p.reduce(p.cast(best > -np.inf, np.int32), "sum", keepdims=False)
    return [p.take(rows, places), p.div(places, each)[:, None], best[:, None], count]
