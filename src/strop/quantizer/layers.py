"""A layer's weights as int8 with a scale for each output channel, and the bias that goes with them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from strop.quantizer.network import Layer
from strop.quantizer.rounding import Limits, error_feedback, round_with_feedback
from strop.quantizer.statistics import Moments

LARGEST_CODE = 127
LARGEST_PAIR = 128  # the sum of two codes of one sign, whose products with bytes still fit int16
LARGEST_BIAS = 2**30  # in steps, which leaves the sums room in int32
DAMPING = 0.003


class Rounded(NamedTuple):
    """`codes` has the shape of the layer's weights."""

    codes: np.ndarray
    scales: np.ndarray
    bias: np.ndarray


def round_layer(
    layer: Layer, moments: Moments | None, factors: np.ndarray, input_step: float, in_pairs: bool = False
) -> Rounded:
    """`moments` are those of the input before its channels were multiplied by `factors`.

    With `in_pairs`, a runtime may add the products of each two neighbouring weights in 16 bits, and never saturate.
    """
    rows = layer.weights.reshape(len(layer.weights), -1)
    sizes = np.maximum(_pair_sums(rows), _pair_sums(-rows)) if in_pairs else np.abs(rows)
    scales = np.maximum(sizes.max(1) / LARGEST_CODE, np.abs(layer.bias) / (LARGEST_BIAS * input_step))
    scales = np.maximum(scales, scales.max() * 2**-20 or 1).astype(np.float32)
    steps = scales.reshape(-1, *[1] * (layer.weights.ndim - 1))
    if moments is None or not moments.count:
        return Rounded(np.rint(layer.weights / steps).astype(np.int8), scales, layer.bias)
    one_row = np.broadcast_to(layer.for_each_weight(factors), layer.weights.shape)[:: len(rows) // layer.groups]
    gains = moments.cut_weights(one_row)[..., 0, :]
    mean = moments.sums / moments.count * gains
    second = moments.products / moments.count * (gains[..., None] * gains[..., None, :])
    # Unseen inputs have other means, so errors are made to cancel on the mean too. The bias takes what is left.
    damping = DAMPING + mean.shape[-1] / (4 * moments.count)
    weights = moments.cut_weights(layer.weights)
    by_group = scales.reshape(layer.groups, 1, -1, 1)
    limits: Limits = -LARGEST_CODE, LARGEST_CODE
    if in_pairs:
        nearest = np.rint(rows / scales[:, None])
        below, above = (moments.cut_weights(_room(each).reshape(layer.weights.shape)) for each in (-nearest, nearest))
        limits = -below, above
    codes = round_with_feedback(weights, by_group, limits, *error_feedback(second, damping))
    lost = ((weights - codes * by_group) @ mean[..., None].astype(np.float32)).sum(1).ravel()
    return Rounded(moments.joined_weights(codes).astype(np.int8), scales, layer.bias + lost)


def _pair_sums(rows: np.ndarray) -> np.ndarray:
    """For each weight, the sum of what is positive in it and in the neighbour that it is paired with."""
    positive = np.pad(np.maximum(rows, 0), ((0, 0), (0, rows.shape[1] % 2)))
    return (positive[:, 0::2] + positive[:, 1::2]).repeat(2, 1)[:, : rows.shape[1]]


def _room(codes: np.ndarray) -> np.ndarray:
    """The most that each code may grow to. It shares with its neighbour what their pair has to spare."""
    return np.minimum(np.maximum(codes, 0) + (LARGEST_PAIR - _pair_sums(codes)) // 2, LARGEST_CODE)
