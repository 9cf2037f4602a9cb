"""Operators of TOSA before 1.0, where shapes, zero points and scales were attributes, in their 1.x form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.tosa.types import accumulator, shape_constant
from strop.ir import Node, Value
from strop.operators.registry import constant

RENAMED = {"div": "intdiv", "int_div": "intdiv", "reduce_prod": "reduce_product", "reluN": "clamp"}
SHAPES = {"reshape": ["new_shape"], "slice": ["start", "size"], "tile": ["multiples"]}
SHAPES["resize"] = ["scale", "offset", "border"]
CONVOLUTIONS = ("conv2d", "conv3d", "depthwise_conv2d", "transpose_conv2d")
# How many operands an operator had, and its zero points, each with the tensor whose type it has (-1: the result).
ZERO_POINTS = {
    **dict.fromkeys((*CONVOLUTIONS, "fully_connected"), (3, {"input_zp": 0, "weight_zp": 1})),
    "avg_pool2d": (1, {"input_zp": 0, "output_zp": -1}),
    "matmul": (2, {"a_zp": 0, "b_zp": 1}),
    "negate": (1, {"input_zp": 0, "output_zp": -1}),
    "rescale": (3, {"input_zp": 0, "output_zp": -1}),
}
# Attributes that no operator of 1.x has.
MARKS = {"value", "new_shape", "start", "multiples", "scale", "shift", "min_int", "max_int", "quantization_info"}
FORMER_ATTRIBUTES = MARKS | {key for _, zero_points in ZERO_POINTS.values() for key in zero_points}
FORMER_ATTRIBUTES |= {"size", "offset", "border", "multiplier", "double_round", "min_fp", "max_fp", "pad_const"}


def upgrade(node: Node) -> None:
    """Rewrite the node in place. One that is already in the 1.x form stays as it is."""
    name, attrs = node.op.removeprefix("tosa."), node.attrs
    name = RENAMED.get(name, name)
    node.op = f"tosa.{name}"
    attrs |= attrs.pop("quantization_info", {})
    if name in SHAPES and len(node.inputs) == 1:
        node.inputs += [shape_constant(attrs.pop(key)) for key in SHAPES[name]]
    if name in SPECIAL:
        SPECIAL[name](node, attrs)
    count, zero_points = ZERO_POINTS.get(name, (-1, {}))
    if len(node.inputs) == count:
        tensors = [*node.inputs, node.output]
        node.inputs += [_single(attrs.pop(key, 0), tensors[i]) for key, i in zero_points.items()]
    if name in (*CONVOLUTIONS, "avg_pool2d", "fully_connected"):
        attrs.setdefault("acc_type", {"int64": "i48"}.get(node.output.dtype.name, accumulator(node.output)))


def _single(number: Any, like: Value) -> Value:
    return constant(np.array([number]).astype(like.dtype))


def _data(value: Value) -> np.ndarray:
    if value.data is None:
        raise ModelError(f"{value.name} must be a constant")
    return value.data


def _clamp(node: Node, attrs: dict[str, Any]) -> None:
    if "max_val" in attrs:
        return
    dtype = node.output.dtype
    for end in ("min", "max"):
        integer, real = attrs.pop(f"{end}_int", 0), attrs.pop(f"{end}_fp", 0.0)
        span = np.iinfo(dtype) if dtype.kind in "iu" else None
        attrs[f"{end}_val"] = min(max(integer, span.min), span.max) if span else real


def _mul(node: Node, attrs: dict[str, Any]) -> None:
    if len(node.inputs) == 2:
        node.inputs.append(constant([attrs.pop("shift", 0)], np.int8))


def _negate(node: Node, attrs: dict[str, Any]) -> None:
    if "input1_zp" in attrs:
        attrs["input_zp"] = attrs.pop("input1_zp")


def _pad(node: Node, attrs: dict[str, Any]) -> None:
    x, padding, *fill = node.inputs
    padding = padding if padding.rank == 1 else shape_constant(_data(padding))
    fill = fill or [_single(attrs.pop("input_zp", 0), x)]
    node.inputs = [x, padding, fill[0] if fill[0].rank or fill[0].data is None else constant(fill[0].data[None])]


def _rescale(node: Node, attrs: dict[str, Any]) -> None:
    if "double_round" in attrs:
        attrs["rounding_mode"] = "DOUBLE_ROUND" if attrs.pop("double_round") else "SINGLE_ROUND"
    if len(node.inputs) == 1:
        multiplier = constant(attrs.pop("multiplier"), np.int32 if attrs["scale32"] else np.int16)
        node.inputs += [multiplier, constant(attrs.pop("shift"), np.int8)]
    for side, tensor in (("input", node.inputs[0]), ("output", node.output)):
        attrs.setdefault(f"{side}_unsigned", tensor.dtype.kind == "u")


def _transpose(node: Node, attrs: dict[str, Any]) -> None:
    if len(node.inputs) == 2:
        attrs["perms"] = _data(node.inputs.pop()).tolist()


def _transpose_conv2d(node: Node, attrs: dict[str, Any]) -> None:
    attrs.pop("out_shape", None)
    if set(attrs.get("dilation", ())) <= {1}:
        attrs.pop("dilation", None)


SPECIAL: dict[str, Callable[[Node, dict[str, Any]], None]] = {
    "clamp": _clamp,
    "mul": _mul,
    "negate": _negate,
    "pad": _pad,
    "rescale": _rescale,
    "transpose": _transpose,
    "transpose_conv2d": _transpose_conv2d,
}
