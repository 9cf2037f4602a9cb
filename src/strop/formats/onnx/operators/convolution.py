"""Convolutions. Each turns its images channels-last and back; a pass cancels those transposes."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from strop.errors import ModelError
from strop.formats.onnx.operators.define import choice, dims, ints, operator
from strop.ir import Dim, Value
from strop.ir.dims import estimate
from strop.operators import primitives as p
from strop.operators.layers import convolution
from strop.operators.layers.windows import Padding, Steps, per_axis, sliding
from strop.operators.tensors import space_depth
from strop.operators.tensors.shapes import channels_first, channels_last

SAME = {"SAME_UPPER": "same", "SAME_LOWER": "same_lower"}
FEW_PLANES = 16  # too few to fill a vector


def padding(auto_pad: str, pads: Sequence[int]) -> Padding:
    """ONNX's two padding attributes as the windows take them."""
    explicit = list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True)) or 0
    return choice("auto_pad", auto_pad or "NOTSET", {"NOTSET": explicit, "VALID": 0, **SAME})


def check_kernel(weights: Value, kernel_shape: Sequence[int]) -> None:
    if kernel_shape and tuple(kernel_shape) != tuple(map(int, weights.shape[2:])):
        raise ModelError(f"kernel_shape {list(kernel_shape)} is not that of the weights, {list(weights.shape)}")


def biased(image: Value, bias: Value | None) -> Value:
    """A channels-last result with its bias, as channels-first."""
    return channels_first(image if bias is None else image + p.reshape(bias, image.shape[-1:]))


@operator
def Conv(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Steps = 1,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Steps = 1,
) -> Value:
    check_kernel(weights, kernel_shape)
    x, weights = channels_last(x), channels_last(weights)
    return biased(convolution.convolve(x, weights, strides, dilations, padding(auto_pad, pads), group), bias)


@operator
def ConvTranspose(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Steps = 1,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Any = 0,
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Steps = 1,
) -> Value:
    check_kernel(weights, kernel_shape)
    kernel, extent = [int(taps) for taps in weights.shape[2:]], x.shape[2:]
    weights, crops = convolution.outputs_first(weights, group), padding(auto_pad, pads)
    if output_shape or auto_pad in SAME:
        same = [dim * stride for dim, stride in zip(extent, per_axis(strides, len(extent)))]
        wanted: Sequence[Dim] = output_shape[-len(extent) :] or same
        unpadded = tuple(dim - extra for dim, extra in zip(wanted, output_padding or [0] * len(extent), strict=True))
        crops = convolution.transposed_pads(extent, unpadded, kernel, strides, dilations, auto_pad != "SAME_UPPER")
    image = convolution.convolve_transposed(channels_last(x), weights, strides, dilations, crops, group, output_padding)
    return biased(image, bias)


@operator
def Col2Im(
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Steps = 1,
    pads: Sequence[int] = (),
    strides: Steps = 1,
) -> Value:
    window = sliding(tuple(dims(image_shape)), ints(block_shape), strides, dilations, padding("NOTSET", pads))
    (batch, rows, count), taps = x.shape, prod(window.size)
    if len(window.size) > 1 and estimate(batch * rows) // taps < FEW_PLANES:
        planes = p.reshape(x, (batch * (rows // taps), *window.size, *window.output))
        return p.reshape(space_depth.fold_planes(planes, window), (batch, rows // taps, *window.extent))
    columns = p.transpose(p.reshape(x, (batch, rows // taps, taps, count)), (0, 3, 2, 1))
    return channels_first(space_depth.col2im(columns, window))
