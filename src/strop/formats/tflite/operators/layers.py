"""What layers share: fused activations, biases and integer products."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.ir import Node, Value
from strop.operators import primitives as p
from strop.operators.numbers.quantized import centered, parameters

CLAMPS = {"NONE": (None, None), "RELU": (0, None), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}


def fused(node: Node) -> str:
    return node.attrs.get("fused_activation_function", "NONE")


def refuse_fused(node: Node, *implied: str) -> None:
    """Refuse a fused activation, for a kernel that has none or only the one that it always applies."""
    if fused(node) not in ("NONE", *implied):
        raise ModelError(f"its fused_activation_function cannot be {fused(node)} on {node.outputs[0].dtype.name}")


def activate(x: Value, activation: str) -> Value:
    """A fused activation on floats or plain integers."""
    if activation == "TANH":
        return p.tanh(x)
    if activation == "SIGN_BIT":
        return p.cast(p.bitcast(x, np.int32) < 0, x.dtype)
    low, high = CLAMPS[activation]
    return p.clamp(x, None if x.dtype.kind == "u" else low, high)


def biased(total: Value, bias: Value | None) -> Value:
    if bias is None:
        return total
    if bias.dtype.kind == "i" and total.dtype.kind == "i":
        wide = np.promote_types(bias.dtype, total.dtype)
        total, bias = p.cast(total, wide), p.cast(bias, wide)
    return total + p.reshape(bias, [total.shape[-1]])


def times_transposed(x: Value, weights: Value, dtype: Any = None) -> Value:
    return p.contract(x, p.transpose(weights, (1, 0)), dtype)


def accumulate(
    product: Callable[..., Value], x: Value, weights: Value, bias: Value | None, wide: bool = False, axis: int = 0
) -> Value:
    """`product(x, weights, dtype=...)` of the centered operands, plus the bias: int64 if `wide`, else int32.

    `axis` is the weights' axis of output channels.
    """
    if x.dtype.kind not in "iu" or weights.dtype.kind not in "iu":
        raise ModelError(f"cannot multiply {x.dtype.name} by {weights.dtype.name} weights")
    fits = all(operand.dtype.itemsize == 1 or not parameters(operand)[1].any() for operand in (x, weights))
    a, b = (centered(operand, dtype=np.int16 if fits else np.int32) for operand in (x, weights))
    if not wide:
        return biased(product(a, b, dtype=np.int32), bias)
    # int64 lanes are slow, and known weights seldom need them.
    others = tuple(i for i in range(b.rank) if i != axis)
    small = fits and b.data is not None and abs(b.data.astype(np.int64)).sum(others).max(initial=0) < 2**16
    return biased(p.cast(product(a, b, dtype=np.int32 if small else np.int64), np.int64), bias)


def sums_wide(node: Node, x: Value, bias: Value | None) -> bool:
    """Whether a layer sums in int64: one on int16 does, unless its bias is int32."""
    narrow = node.attrs.get("quantized_bias_type") == "INT32" if bias is None else bias.dtype == np.int32
    return x.dtype.itemsize == 2 and not narrow
