"""Activations that have attributes."""

from __future__ import annotations

from strop.formats.onnx.operators.define import choice, operator
from strop.ir import Value
from strop.operators import activations
from strop.operators import primitives as p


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
def Selu(x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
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
