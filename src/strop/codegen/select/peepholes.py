"""Small rewrites of the nodes around kernels, into forms that fuse with them or that the loops can run."""

from __future__ import annotations

import numpy as np

from strop.codegen.contractions.operands import WHOLE_FLOATS
from strop.codegen.contractions.winograd import before_crop
from strop.codegen.select.padding import pad_once
from strop.codegen.select.windows import slide_window
from strop.ir import Node, Value
from strop.ir.dims import estimate
from strop.operators import primitives as p
from strop.operators.registry import apply
from strop.passes.rewrite import is_elementwise, made_by


def peephole(node: Node, inputs: list[Value]) -> Value | None:
    computes = node.op in ("window", "scan", "sort") or (node.op == "scatter" and node.attrs["kind"] != "set")
    if computes and inputs[0].dtype == np.float16:
        return _in_float32(node, inputs)
    if is_elementwise(node) and (fused := before_crop(node, inputs)) is not None:
        return fused
    match node.op:
        case "approximate":
            return inputs[0]
        case "window":
            return slide_window(*inputs, **node.attrs)
        case "cast" if node.output.dtype == np.float32:
            return _stay_in_floats(inputs[0])
        case "add" if node.output.dtype == np.int32 and inputs[0].shape == node.output.shape:
            return _with_bias(*inputs)
        case "reduce" if node.output.dtype == bool:  # as bytes, which fill vector registers as they fill memory
            return p.cast(apply("reduce", p.cast(inputs[0], np.uint8), **node.attrs), bool)
        case "pad":
            return pad_once(inputs[0], inputs[1], node.attrs["pads"])
    return None


def _in_float32(node: Node, inputs: list[Value]) -> Value:
    wide = [p.cast(x, np.float32) if x.dtype == np.float16 else x for x in inputs]
    result = slide_window(*wide, **node.attrs) if node.op == "window" else apply(node.op, *wide, **node.attrs)
    return p.cast(result, node.output.dtype)


# (total + correction) - more + bias -> (total + (correction + bias)) - more, so that sums start from both
def _with_bias(x: Value, bias: Value) -> Value | None:
    node = made_by(x, "add", "sub")
    if not node or bias.data is None or bias.size > estimate(x.shape[-1] if x.rank else 1):
        return None
    first, second = node.inputs
    if node.op == "sub":
        biased = _with_bias(first, bias) if first.op == "add" else None
        return None if biased is None else biased - second
    kernel = made_by(first, "kernel")
    if kernel and "macs" in kernel.attrs and second.data is not None:
        return first + (second + bias)
    return None


# float(whole(total) + bias) -> total + float(bias), where that is exact
def _stay_in_floats(x: Value) -> Value | None:
    addition = made_by(x, "add")
    summed, bias = (addition.inputs[0], addition.inputs[1].data) if addition else (x, np.zeros((), x.dtype))
    whole = made_by(summed, "whole")
    if not whole or bias is None:
        return None
    total = whole.inputs[0]
    if np.abs(bias.astype(float)).max() + total.producer.attrs["bound"] >= WHOLE_FLOATS:
        return None
    return total + bias.astype(np.float32)
