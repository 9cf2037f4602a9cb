"""PyTorch's operators that have a builtin. Each is restated as ONNX's, whose conditions on the builtin then apply."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from strop.formats.aten.arguments import Operand, map_leaves
from strop.formats.tflite.writing import from_onnx
from strop.formats.tflite.writing.emit import softmax
from strop.ir import Node, TensorType, Value
from strop.operators import primitives as p


def builtin_for(node: Node, inputs: Sequence[Value], type: TensorType) -> Value | None:
    """An operand that is not float32 is a size or a factor that varies, which a builtin's options cannot hold."""
    if type.dtype != np.float32 or any(x.dtype != np.float32 for x in inputs):
        return None
    args, kwargs = map_leaves(
        lambda item: inputs[item.index] if isinstance(item, Operand) else item,
        [node.attrs["args"], node.attrs["kwargs"]],
    )
    return BUILTINS[node.op](type, *args, **kwargs)


def _as_onnx(name: str, type: TensorType, *inputs: Value | None, **attrs: Any) -> Value | None:
    return from_onnx.BUILTINS[f"onnx.{name}"](attrs, type, *inputs)


def _softmax(type: TensorType, x: Value, dim: int, *conversion: Any, dtype: Any = None) -> Value | None:
    return softmax(x, p.axis_of(dim, x.rank), type) if x.rank else None


def _leaky_relu(type: TensorType, x: Value, negative_slope: float = 0.01) -> Value | None:
    return _as_onnx("LeakyRelu", type, x, alpha=float(negative_slope))


def _prelu(type: TensorType, x: Value, weight: Value) -> Value | None:
    return _as_onnx("PRelu", type, x, p.reshape(weight, (-1, 1, 1)))


def _adaptive_average(type: TensorType, x: Value, output_size: Sequence[int]) -> Value | None:
    return _as_onnx("GlobalAveragePool", type, x) if x.rank == 4 and type.shape[2:] == (1, 1) else None


def _mean(type: TensorType, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value | None:
    return _as_onnx("ReduceMean", type, x, axes=dim, keepdims=keepdim) if x.rank else None


def _transposed(
    type: TensorType,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    output_padding: Sequence[int] = (0, 0),
    groups: int = 1,
    dilation: Sequence[int] = (1, 1),
) -> Value | None:
    """`output_padding` shows in the result's type."""
    if x.rank != 4 or weight.rank != 4:
        return None
    strides, pads = (np.broadcast_to(each, 2).tolist() for each in (stride, padding))
    return _as_onnx(
        "ConvTranspose", type, x, weight, bias, strides=strides, pads=pads, group=groups, dilations=dilation
    )


def _convolution(
    type: TensorType,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value | None:
    if not transposed:
        return None
    return _transposed(type, x, weight, bias, stride, padding, output_padding, groups, dilation)


def _nearest(type: TensorType, x: Value, sizes: Any, factors: Any) -> Value | None:
    return from_onnx.resize(x, type, "nearest", "asymmetric", "floor") if _is_exact(x, type, factors) else None


def _bilinear(type: TensorType, x: Value, sizes: Any, align_corners: bool, factors: Any) -> Value | None:
    coordinates = "align_corners" if align_corners else "half_pixel"
    return from_onnx.resize(x, type, "linear", coordinates) if _is_exact(x, type, factors) else None


def _is_exact(x: Value, type: TensorType, factors: Sequence[float] | None) -> bool:
    """Whether any factors are the ratios of the sizes, which is where the builtins place their samples."""
    return factors is None or from_onnx.size_ratios(x, type) == list(factors)


BUILTINS: dict[str, Callable[..., Value | None]] = {
    "aten._softmax.default": _softmax,
    "aten.adaptive_avg_pool2d.default": _adaptive_average,
    "aten.conv_transpose2d.input": _transposed,
    "aten.convolution.default": _convolution,
    "aten.gelu.default": partial(_as_onnx, "Gelu"),
    "aten.hardswish.default": partial(_as_onnx, "HardSwish"),
    "aten.leaky_relu.default": _leaky_relu,
    "aten.mean.dim": _mean,
    "aten.prelu.default": _prelu,
    "aten.softmax.int": _softmax,
    "aten.upsample_bilinear2d.vec": _bilinear,
    "aten.upsample_nearest2d.vec": _nearest,
}
