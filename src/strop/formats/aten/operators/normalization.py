"""Softmax and the normalisations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.aten.operators.define import at_least_vector, operand, operator
from strop.ir import Dim, Value
from strop.operators import primitives as p
from strop.operators.layers import normalization as layers
from strop.operators.layers.activations import rsqrt
from strop.operators.tensors import shapes
from strop.operators.tensors.shapes import channels_first, channels_last


@operator("_softmax softmax.int")
def softmax(x: Value, dim: int, conversion: Any = None, *, dtype: np.dtype) -> Value:
    return layers.softmax(at_least_vector(operand(x, dtype)), dim)


@operator("_log_softmax log_softmax.int")
def log_softmax(x: Value, dim: int, conversion: Any = None, *, dtype: np.dtype) -> Value:
    return layers.log_softmax(at_least_vector(operand(x, dtype)), dim)


@operator("_safe_softmax")
def safe_softmax(x: Value, dim: int, conversion: Any = None, *, dtype: np.dtype) -> Value:
    """A row that is all minus infinity gives zeros."""
    x = at_least_vector(operand(x, dtype))
    return p.where(p.equal(p.reduce(x, "max", [dim]), -math.inf), 0, layers.softmax(x, dim))


@operator("native_layer_norm")
def native_layer_norm(x: Value, shape: Sequence[Dim], weight: Any, bias: Any, eps: Any) -> list[Value]:
    axes, eps = range(x.rank - len(shape), x.rank), operand(eps, x.dtype)
    center, variance = layers.moments(x, axes)
    return [layers.layer_norm(x, weight, bias, axes, eps), center, rsqrt(variance + eps)]


@operator("layer_norm")
def layer_norm(
    x: Value, shape: Sequence[Dim], weight: Any = None, bias: Any = None, eps: Any = 1e-5, cudnn_enable: bool = True
) -> Value:
    return native_layer_norm(x, shape, weight, bias, eps)[0]


@operator("rms_norm")
def rms_norm(x: Value, shape: Sequence[Dim], weight: Value | None = None, eps: Any = None) -> Value:
    eps = operand(float(np.finfo(x.dtype).eps) if eps is None else eps, x.dtype)
    return layers.rms_norm(x, weight, range(x.rank - len(shape), x.rank), eps)


@operator("group_norm")
def group_norm(
    x: Value, num_groups: int, weight: Any = None, bias: Any = None, eps: Any = 1e-5, cudnn_enabled: bool = True
) -> Value:
    return channels_first(layers.group_norm(channels_last(x), weight, bias, num_groups, operand(eps, x.dtype)))


@operator("native_group_norm")
def native_group_norm(
    x: Value, weight: Any, bias: Any, batch: Dim, channels: Dim, area: Dim, group: int, eps: Any
) -> list[Value]:
    center, variance = layers.moments(p.reshape(x, (batch, group, channels // group * area)), 2)
    return [group_norm(x, group, weight, bias, eps), center[..., 0], rsqrt(variance[..., 0] + operand(eps, x.dtype))]


@operator("_native_batch_norm_legit_no_training")
def batch_norm_in_inference(
    x: Value, weight: Any, bias: Any, running_mean: Value, running_var: Value, momentum: Any, eps: Any
) -> list[Value | None]:
    image = layers.batch_norm(channels_last(x), running_mean, running_var, weight, bias, operand(eps, x.dtype))
    return [channels_first(image), None, None]


@operator("batch_norm")
def batch_norm(
    x: Value, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: Any, eps: Any, cudnn: bool
) -> Any:
    if training:
        _refuse_updates(mean)
        center, variance = layers.moments(x, [0, *range(2, x.rank)])
        mean, variance = shapes.ravel(center), shapes.ravel(variance)
    return batch_norm_in_inference(x, weight, bias, mean, variance, momentum, eps)[0]


@operator("instance_norm")
def instance_norm(
    x: Value, weight: Any, bias: Any, mean: Any, variance: Any, own: bool, momentum: Any, eps: Any, cudnn: bool
) -> Any:
    if not own:
        return batch_norm_in_inference(x, weight, bias, mean, variance, momentum, eps)[0]
    _refuse_updates(mean)
    return channels_first(layers.layer_norm(channels_last(x), weight, bias, range(1, x.rank - 1), eps))


def _refuse_updates(running_mean: Value | None) -> None:
    if running_mean is not None:
        raise ModelError("it updates its running_mean, as in training; call `eval()` on the module first")
