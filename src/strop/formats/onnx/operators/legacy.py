"""Operators that left the standard before opset 10, or never were in it. Older converters wrote them."""

from __future__ import annotations

from collections.abc import Sequence

from strop.errors import ModelError
from strop.formats.onnx.operators.activations import named
from strop.formats.onnx.operators.define import define, exact_operator, operator
from strop.formats.onnx.operators.sequences import Identity
from strop.formats.onnx.operators.shapes import Slice
from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.tensors import shapes

define(Slice, "DynamicSlice", widen=False)
define(Identity, "MemcpyFromHost", widen=False, containers=True)
define(Identity, "MemcpyToHost", widen=False, containers=True)


@operator
def Affine(x: Value, *, alpha: float = 1, beta: float = 0) -> Value:
    return named("Affine", iter([alpha]), iter([beta]))(x)


@operator
def ScaledTanh(x: Value, *, alpha: float, beta: float) -> Value:
    return named("ScaledTanh", iter([alpha]), iter([beta]))(x)


@operator
def ParametricSoftplus(x: Value, *, alpha: float, beta: float) -> Value:
    return named("ParametricSoftplus", iter([alpha]), iter([beta]))(x)


@operator
def Scale(x: Value, *, scale: float = 1) -> Value:
    return x * scale


@operator
def ImageScaler(x: Value, *, scale: float = 1, bias: Sequence[float] = (0,)) -> Value:
    return x * scale + shapes.along(p.constant(bias, x.dtype), 1, x.rank)


@exact_operator
def Crop(x: Value, *, border: Sequence[int], scale: Sequence[int] = ()) -> Value:
    if x.rank != 4 or len(border) != 4:
        raise ModelError(f"needs an image of four axes and four borders, not {x.type} and {list(border)}")
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return shapes.slice_axis(shapes.slice_axis(x, 2, top, height), 3, left, width)
