"""Activations that have attributes, and those that an attribute names, as in recurrent and fused layers."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from strop.formats.onnx.operators.define import choice, operator
from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.layers import activations

SELU_ALPHA, SELU_GAMMA = 1.6732631921768188, 1.0507010221481323


@operator
def LeakyRelu(x: Value, *, alpha: float = 0.01) -> Value:
    return activations.leaky_relu(x, alpha)


@operator
def ThresholdedRelu(x: Value, *, alpha: float = 1.0) -> Value:
    return activations.threshold_relu(x, alpha)


@operator
def Elu(x: Value, *, alpha: float = 1.0) -> Value:
    return activations.elu(x, alpha)


@operator
def Selu(x: Value, *, alpha: float = SELU_ALPHA, gamma: float = SELU_GAMMA) -> Value:
    return activations.elu(x, alpha) * gamma


@operator
def Celu(x: Value, *, alpha: float = 1.0) -> Value:
    return p.where(x < 0, p.expm1(x / alpha) * alpha, x)


@operator
def HardSigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return activations.hard_sigmoid(x, alpha, beta)


@operator
def Shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    real = x if x.dtype.kind == "f" else p.cast(x, float)
    return p.cast(p.where(real < -lambd, real + bias, p.where(real > lambd, real - bias, 0)), x.dtype)


@operator
def Gelu(x: Value, *, approximate: str = "none") -> Value:
    return activations.gelu(x, choice("approximate", approximate, {"none": False, "tanh": True}))


@operator
def Swish(x: Value, *, alpha: float = 1.0) -> Value:
    return x * p.sigmoid(x if alpha == 1 else x * alpha)


@operator
def GeGLU(gate: Value, x: Value, *, approximate: str = "none") -> Value:
    return Gelu(gate, approximate=approximate) * x


@operator
def SwiGLU(gate: Value, x: Value, *, alpha: float = 1.0) -> Value:
    return Swish(gate, alpha=alpha) * x


# Each function, and the defaults of its parameters.
ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (activations.relu, ()),
    "tanh": (p.tanh, ()),
    "sigmoid": (p.sigmoid, ()),
    "softsign": (activations.softsign, ()),
    "softplus": (activations.softplus, ()),
    "hardswish": (activations.hard_swish, ()),
    "leakyrelu": (activations.leaky_relu, (0.01,)),
    "thresholdedrelu": (activations.threshold_relu, (1.0,)),
    "elu": (activations.elu, (1.0,)),
    "hardsigmoid": (activations.hard_sigmoid, (0.2, 0.5)),
    "clip": (p.clamp, (-float("inf"), float("inf"))),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: p.tanh(x * beta) * alpha, (1.0, 1.0)),
    "parametricsoftplus": (lambda x, alpha, beta: activations.softplus(x * beta) * alpha, (1.0, 1.0)),
    "selu": (lambda x, alpha, gamma: Selu(x, alpha=alpha, gamma=gamma), (SELU_ALPHA, SELU_GAMMA)),
}


def named(name: str, firsts: Iterator[float], seconds: Iterator[float]) -> Callable[[Value], Value]:
    """The activation `name`. It takes as many parameters as it has from the two supplies."""
    function, defaults = choice("the activation", name.lower(), ACTIVATIONS)
    parameters = [next(supply, default) for supply, default in zip((firsts, seconds), defaults)]
    return lambda x: function(x, *parameters)
