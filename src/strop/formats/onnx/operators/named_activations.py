"""Activations that an attribute names, as in recurrent layers and ONNX Runtime's fused operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from strop.formats.onnx.operators.define import choice
from strop.ir import Value
from strop.operators import activations
from strop.operators import primitives as p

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
    "selu": (lambda x, alpha, gamma: activations.elu(x, alpha) * gamma, (1.6732632, 1.050701)),
}


def named(name: str, firsts: Iterator[float], seconds: Iterator[float]) -> Callable[[Value], Value]:
    """The activation `name`. It takes as many parameters as it has from the two supplies."""
    function, defaults = choice("the activation", name.lower(), ACTIVATIONS)
    parameters = [next(supply, default) for supply, default in zip((firsts, seconds), defaults)]
    return lambda x: function(x, *parameters)
