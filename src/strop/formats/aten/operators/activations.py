"""Activations. PyTorch reduces the rarer ones itself."""

from __future__ import annotations

from typing import Any

from strop.errors import ModelError
from strop.formats.aten.operators.define import define, operator
from strop.formats.aten.operators.elementwise import pointwise
from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.layers import activations
from strop.operators.tensors import shapes

pointwise(activations.relu, "relu")
pointwise(lambda x: p.clamp(x, 0, 6), "relu6")
pointwise(lambda x, min_val=-1, max_val=1: p.clamp(x, min_val, max_val), "hardtanh")
pointwise(lambda x, negative_slope=0.01: activations.leaky_relu(x, negative_slope), "leaky_relu")
pointwise(lambda x: activations.hard_sigmoid(x, 1 / 6, 0.5), "hardsigmoid")
pointwise(activations.hard_swish, "hardswish")
pointwise(lambda x: x * p.sigmoid(x), "silu")
pointwise(lambda x: x * p.tanh(activations.softplus(x)), "mish")
define(activations.leaky_relu, "_prelu_kernel")


@operator("prelu")
def prelu(x: Value, weight: Value) -> Value:
    return activations.leaky_relu(x, shapes.along(weight, 1, x.rank) if x.rank > 1 else p.reshape(weight, ()))


@operator("gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    return activations.gelu(x, {"none": False, "tanh": True}[approximate])


@operator("elu")
def elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return p.where(x > 0, x * scale, p.expm1(x * input_scale) * (alpha * scale))


@operator("softplus")
def softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    return p.where(x * beta > threshold, x, activations.softplus(x * beta) / beta)


@operator("glu")
def glu(x: Value, dim: int = -1) -> Value:
    signal, gate = shapes.split(x, 2, dim)
    return signal * p.sigmoid(gate)


@operator("dropout feature_dropout alpha_dropout feature_alpha_dropout", exact=True)
def dropout(x: Value, probability: Any, train: bool) -> Value:
    if train and probability != 0:
        raise ModelError("dropout draws random numbers in training; call `eval()` on the module first")
    return x
