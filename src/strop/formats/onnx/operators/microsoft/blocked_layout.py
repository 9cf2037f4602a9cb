"""The `com.microsoft.nchwc` operators, which ONNX Runtime writes when it saves a model at `ORT_ENABLE_ALL`.

An image of shape [N, C, H, W] lies in memory as [N, C / block, H, W, block]. The file does not say how large a block
is: like ONNX Runtime, strop takes the size for this CPU, and so runs the files that were saved on its kind.
"""

from __future__ import annotations

import platform
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from strop.formats.onnx.operators import pooling, resize
from strop.formats.onnx.operators.define import define
from strop.formats.onnx.operators.microsoft.fused import FusedConv
from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.tape import assume_equal
from strop.operators.tensors import shapes

blocked_operator = partial(define, domain="com.microsoft.nchwc")


def block_size() -> int:
    from numpy._core._multiarray_umath import __cpu_features__ as features

    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return 8 if is_x86 and not features["AVX512F"] else 16


def _blocks(channels: Any) -> tuple[Any, int]:
    block = block_size()
    problem = "the model was saved at ORT_ENABLE_ALL on another kind of CPU; save it at ORT_ENABLE_EXTENDED"
    assume_equal(channels % block, 0, problem)
    return channels // block, block


def _plain(x: Value) -> Value:
    batch, channels, height, width = x.shape
    count, block = _blocks(channels)
    pixels = p.transpose(p.reshape(x, (batch, count, height, width, block)), (0, 2, 3, 1, 4))
    return shapes.channels_first(p.reshape(pixels, (batch, height, width, channels)))


def _blocked(x: Value) -> Value:
    batch, channels, height, width = x.shape
    pixels = p.reshape(shapes.channels_last(x), (batch, height, width, *_blocks(channels)))
    return p.reshape(p.transpose(pixels, (0, 3, 1, 2, 4)), x.shape)


@blocked_operator
def ReorderInput(x: Value, *, channels_last: int = 0) -> Value:
    x = shapes.channels_first(x) if channels_last else x
    return _blocked(shapes.pad_axis(x, 1, 0, -x.shape[1] % block_size()))


@blocked_operator
def ReorderOutput(x: Value, *, channels: int, channels_last: int = 0) -> Value:
    x = shapes.slice_axis(_plain(x), 1, 0, channels)
    return shapes.channels_last(x) if channels_last else x


@blocked_operator
def Conv(
    x: Value, weights: Value, bias: Value | None = None, residual: Value | None = None, *, group: int = 1, **attrs: Any
) -> Value:
    """A convolution of blocked images.

    Filters of few input channels are blocked only by output channel, and read a plain image unless depthwise.
    """
    outputs, inputs, height, width = weights.shape
    count, block = _blocks(outputs)
    inner = block if int(inputs) >= block else 1
    stored = p.reshape(weights, (count, inputs // inner, height, width, inner, block))
    weights = p.reshape(p.transpose(stored, (0, 5, 1, 4, 2, 3)), weights.shape)
    image = _plain(x) if inner > 1 or group > 1 else x
    image = shapes.slice_axis(image, 1, 0, inputs * group)
    return _blocked(
        FusedConv(image, weights, bias, None if residual is None else _plain(residual), group=group, **attrs)
    )


@blocked_operator
def Upsample(
    x: Value, *, scales: Sequence[int], mode: str = "nearest", coordinate_transformation_mode: str = "asymmetric"
) -> Value:
    options: Any = {"mode": mode, "coordinate_transformation_mode": coordinate_transformation_mode}
    return _blocked(
        resize.Resize(_plain(x), None, p.constant(scales, "float32"), opset=13, nearest_mode="floor", **options)
    )


def _define_pool(pool: Callable[..., Any]) -> None:
    def operator(x: Value, **attrs: Any) -> Value:
        result = pool(_plain(x), **attrs)
        return _blocked(result if isinstance(result, Value) else result[0])

    blocked_operator(operator, pool.__name__)


for each in (pooling.MaxPool, pooling.AveragePool, pooling.GlobalMaxPool, pooling.GlobalAveragePool):
    _define_pool(each)
