"""Convolutions. Each turns its images channels-last and back; a pass cancels those transposes."""

from __future__ import annotations

from typing import Any

from strop.errors import ModelError
from strop.formats.aten.operators.define import operator, per_axis
from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.layers import convolution as layers
from strop.operators.tensors.shapes import channels_first, channels_last


@operator("convolution")
def convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Value:
    if x.rank == weight.rank - 1:
        return convolution(x[None], weight, bias, stride, padding, dilation, transposed, output_padding, groups)[0]
    stride, dilation, extra = (per_axis(each, x.rank - 2) for each in (stride, dilation, output_padding))
    pads = padding if isinstance(padding, str) else per_axis(padding, x.rank - 2)
    if not isinstance(pads, str) and any(isinstance(each, int) and each < 0 for each in pads):
        raise ModelError(f"the padding {pads} is negative")
    if transposed:
        filters = layers.outputs_first(weight, int(groups))
        image = layers.convolve_transposed(channels_last(x), filters, stride, dilation, pads, int(groups), extra)
    else:
        image = layers.convolve(channels_last(x), channels_last(weight), stride, dilation, pads, int(groups))
    return channels_first(image if bias is None else image + p.reshape(bias, image.shape[-1:]))


@operator("conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding")
def conv(
    x: Value, weight: Value, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Value:
    return convolution(x, weight, bias, stride, padding, dilation, False, 0, groups)


@operator("conv_transpose1d conv_transpose2d.input conv_transpose3d.input")
def conv_transpose(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Value:
    return convolution(x, weight, bias, stride, padding, dilation, True, output_padding, groups)
