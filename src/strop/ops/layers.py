"""Convolutions and dense layers. On 8-bit operands they sum in integers, and requantise once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from strop.errors import ModelError
from strop.ir import Quantization, Value
from strop.operators import primitives as p
from strop.operators.layers import convolution
from strop.operators.layers.windows import Padding, Steps
from strop.operators.numbers import quantized
from strop.operators.numbers.promotion import common_type, real
from strop.operators.overloads import matmul as matrix_product
from strop.operators.tape import assume_equal
from strop.operators.tensors import shapes
from strop.operators.tensors.reductions import promote_half
from strop.ops.layouts import image, is_channels_first, laid_out
from strop.ops.meaning import stored_type
from strop.ops.tensors import NUMBER, Layout, Tensor
from strop.ops.wrapper import Public, operator

Limits = tuple[float | None, float | None]
LINEAR, RELU, RELU6 = (None, None), (0, None), (0, 6)


@dataclass
class _Layer:
    """`product(x, weights)` has its channels last; in `weights` they lie along `axis`."""

    product: Callable[[Value, Value], Value]
    axis: int | None
    limits: Limits
    quantization: Quantization | None
    dtype: DTypeLike | None

    def __call__(self, x: Value, weights: Value, bias: Value | None) -> Value:
        if self._is_integer(x, weights):
            return self._on_integers(x, weights, bias)
        x, weights = real(x), real(weights)
        dtype = common_type([x, weights])
        total = self.product(promote_half(p.cast(x, dtype)), promote_half(p.cast(weights, dtype)))
        total = p.clamp(_biased(total, None if bias is None else p.cast(real(bias), total.dtype)), *self.limits)
        return p.cast(total, dtype) if dtype.kind == "f" else total

    def _is_integer(self, x: Value, weights: Value) -> bool:
        own, theirs = x.quantization, weights.quantization
        if not (own and theirs and own.per_tensor and x.dtype.itemsize == weights.dtype.itemsize == 1):
            return False
        return theirs.per_tensor or (not theirs.block_size and p.axis_of(theirs.axis, weights.rank) == self.axis)

    def _on_integers(self, x: Value, weights: Value, bias: Value | None) -> Value:
        total = self.product(quantized.centered(x), quantized.centered(weights))
        scale = (quantized.parameters(x)[0] * quantized.parameters(weights)[0].astype(np.float64)).squeeze()
        if bias is not None and (bias.quantization or bias.dtype.kind == "f"):
            bias = p.round_even(p.cast(real(bias), np.float32) / scale.astype(np.float32))
        total = _biased(total, None if bias is None else p.cast(bias, np.int32))
        if self.quantization is None or not self.quantization.per_tensor:
            return p.clamp(p.cast(total, np.float32) * scale.astype(np.float32), *self.limits)
        step, zero = self.quantization.scale.item(), self.quantization.zero_point.item()
        dtype = np.dtype(self.dtype or stored_type([x]))
        span = np.iinfo(dtype.name)
        low, high = (n if n is None else min(max(round(n / step) + zero, span.min), span.max) for n in self.limits)
        return p.annotate(quantized.requantize_float(total, scale / step, zero, dtype, low, high), self.quantization)


def _biased(total: Value, bias: Value | None) -> Value:
    if bias is None:
        return total
    assume_equal(bias.size, total.shape[-1], f"a bias of {list(bias.shape)} does not suit {total.shape[-1]} channels")
    return total + shapes.ravel(bias)


def _convolution(name: str, axes: int, doc: str, limits: Limits = LINEAR) -> Public[..., Tensor]:
    depthwise, transposed = name.startswith("depthwise"), "deconv" in name
    usual_groups = None if name.startswith(("depthwise", "group")) else 1

    def body(
        x: Tensor,
        weights: Tensor,
        bias: Tensor | None = None,
        stride: Steps = 1,
        padding: Padding = 0,
        dilation: Steps = 1,
        groups: int | None = usual_groups,
        layout: Layout = "NCHW",
        output_padding: int | tuple[int, ...] = 0,
        *,
        output_quantization: Quantization | None = None,
        output_dtype: DTypeLike | None = None,
    ) -> Tensor:
        first = is_channels_first(layout)

        def product(x: Value, weights: Value) -> Value:
            x, weights = image(x, layout, axes), image(weights, layout, axes)
            if depthwise and not first:
                weights = p.transpose(weights, [-1, *range(1, weights.rank - 1), 0])
            count = int(x.shape[-1] if depthwise else groups or x.shape[-1] // weights.shape[-1])
            if not transposed:
                if output_padding:
                    raise ModelError("only a transposed convolution takes output_padding")
                return convolution.convolve(x, weights, stride, dilation, padding, count)
            weights = convolution.outputs_first(shapes.channels_first(weights), count) if first else weights
            return convolution.convolve_transposed(x, weights, stride, dilation, padding, count, output_padding)

        if transposed and first:
            axis = 0 if depthwise and weights.shape[1] == 1 else 1 if groups == 1 else None
        else:
            axis = axes + 1 if depthwise and not first else 0
        result = _Layer(product, axis, limits, output_quantization, output_dtype)(x, weights, bias)
        return p.annotate(laid_out(result, layout), result.quantization)

    return operator(NUMBER, "raw", name=name, doc=doc)(body)


conv1d = _convolution("conv1d", 1, "A convolution of [N, C, W] with weights [out, C / groups, kw].")
conv2d = _convolution(
    "conv2d", 2, "A convolution with weights [out, C / groups, kh, kw]; in NHWC, [out, kh, kw, C / groups]."
)
conv2d_relu = _convolution("conv2d_relu", 2, "`conv2d`, then `relu`.", RELU)
conv2d_relu6 = _convolution("conv2d_relu6", 2, "`conv2d`, then `relu6`.", RELU6)
conv3d = _convolution("conv3d", 3, "A convolution of [N, C, D, H, W] with weights [out, C / groups, kd, kh, kw].")
group_conv2d = _convolution("group_conv2d", 2, "`conv2d` in as many groups as the shapes imply.")
group_conv2d_relu = _convolution("group_conv2d_relu", 2, "`group_conv2d`, then `relu`.", RELU)
depthwise_conv1d = _convolution("depthwise_conv1d", 1, "`conv1d` of each channel alone, with weights [C * m, 1, kw].")
depthwise_conv2d = _convolution(
    "depthwise_conv2d",
    2,
    "`conv2d` of each channel alone. Weights are [C * m, 1, kh, kw]; in NHWC, [1, kh, kw, C * m].",
)
depthwise_conv2d_relu = _convolution("depthwise_conv2d_relu", 2, "`depthwise_conv2d`, then `relu`.", RELU)
depthwise_conv2d_relu6 = _convolution("depthwise_conv2d_relu6", 2, "`depthwise_conv2d`, then `relu6`.", RELU6)
deconv2d = _convolution(
    "deconv2d", 2, "The transpose of `conv2d`. Weights are [C, out / groups, kh, kw]; in NHWC, as for `conv2d`."
)
deconv3d = _convolution("deconv3d", 3, "The transpose of `conv3d`, with weights [C, out / groups, kd, kh, kw].")
depthwise_deconv2d = _convolution(
    "depthwise_deconv2d",
    2,
    "`deconv2d` of each channel alone. Weights are [C, m, kh, kw]; in NHWC, [1, kh, kw, C * m].",
)


def dense(x: Value, weights: Value) -> Value:
    """[..., K] times [M, K] transposed."""
    if weights.rank != 2:
        raise ModelError(f"expected weights [out, in], not {weights.type}")
    rows = p.contract(shapes.flatten(x, -1), p.transpose(weights, (1, 0)))
    return p.reshape(rows, (*x.shape[:-1], weights.shape[0]))


def _fullyconnected(name: str, doc: str, limits: Limits) -> Public[..., Tensor]:
    def body(
        x: Tensor,
        weights: Tensor,
        bias: Tensor | None = None,
        *,
        output_quantization: Quantization | None = None,
        output_dtype: DTypeLike | None = None,
    ) -> Tensor:
        return _Layer(dense, 0, limits, output_quantization, output_dtype)(x, weights, bias)

    return operator(NUMBER, "raw", name=name, doc=doc)(body)


fullyconnected = _fullyconnected("fullyconnected", "`x @ weights.T + bias`, with weights [out, in].", LINEAR)
fullyconnected_relu = _fullyconnected("fullyconnected_relu", "`fullyconnected`, then `relu`.", RELU)


@operator(NUMBER, "raw")
def matmul(
    a: Tensor,
    b: Tensor,
    transpose_a: bool = False,
    transpose_b: bool = False,
    *,
    output_quantization: Quantization | None = None,
    output_dtype: DTypeLike | None = None,
) -> Tensor:
    """`a @ b`, as in NumPy, after swapping the last two axes of either. Narrow integers sum in int32."""

    def product(a: Value, b: Value) -> Value:
        a, b = (shapes.moveaxis(x, -1, -2) if swap else x for x, swap in ((a, transpose_a), (b, transpose_b)))
        return matrix_product(a, b, narrow=False)

    axis = None
    if b.rank > 1:
        axis = b.rank - 2 if transpose_b else b.rank - 1
    return _Layer(product, axis, LINEAR, output_quantization, output_dtype)(a, b, None)
