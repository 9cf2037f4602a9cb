"""A layer's weights as int8 with a scale for each output channel, and the bias that goes with them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from strop.quantizer.network import Layer
from strop.quantizer.rounding import error_feedback, round_with_feedback
from strop.quantizer.statistics import Moments

LARGEST_CODE = 127
LARGEST_BIAS = 2**30  # in steps, which leaves the sums room in int32
DAMPING = 0.003


class Rounded(NamedTuple):
    """`codes` has the shape of the layer's weights."""

    codes: np.ndarray
    scales: np.ndarray
    bias: np.ndarray


def round_layer(layer: Layer, moments: Moments | None, factors: np.ndarray, input_step: float) -> Rounded:
    """`moments` are those of the input before its channels were multiplied by `factors`."""
    rows = layer.weights.reshape(len(layer.weights), -1)
    scales = np.maximum(np.abs(rows).max(1) / LARGEST_CODE, np.abs(layer.bias) / (LARGEST_BIAS * input_step))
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
    codes = round_with_feedback(weights, by_group, (-LARGEST_CODE, LARGEST_CODE), *error_feedback(second, damping))
    lost = ((weights - codes * by_group) @ mean[..., None].astype(np.float32)).sum(1).ravel()
    return Rounded(moments.joined_weights(codes).astype(np.int8), scales, layer.bias + lost)
