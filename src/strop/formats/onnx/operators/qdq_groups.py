"""Shortcuts that float operators take when their operands were dequantised. Each gives `None` to decline."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from strop.formats.onnx import qdq
from strop.ir import Node, Value
from strop.operators import primitives as p
from strop.operators.tensors import shapes

Plain = Callable[..., Any]  # the operator's own meaning, with the node's attributes applied
MOVERS = "DepthToSpace Expand Flatten Gather Reshape Slice SpaceToDepth Split Squeeze Tile Transpose Unsqueeze"
SHORTCUTS: dict[str, Plain] = {}


def shortcut(*names: str) -> Callable[[Plain], Plain]:
    """Register `function(plain, node, *inputs)` for these operators."""

    def register(function: Plain) -> Plain:
        SHORTCUTS.update({f"onnx.{name}": function for name in names})
        return function

    return register


def apply(plain: Plain, node: Node, *inputs: Value | None) -> Any:
    """The results of `node`: by its operator's shortcut if that accepts these inputs, else by `plain`."""
    if node.op in SHORTCUTS and inputs and qdq.recall(inputs[0]):
        result = SHORTCUTS[node.op](plain, node, *inputs)
        if result is not None:
            return result
    return plain(*inputs)


@shortcut("Conv", "ConvTranspose")
def convolution(plain: Plain, node: Node, x: Value, w: Value, bias: Value | None = None) -> Value | None:
    transposed = node.op == "onnx.ConvTranspose"
    image, weights = qdq.recall_bytes(x), qdq.recall(w)
    if not (image and weights and weights.is_bytes and weights.scales_only(int(transposed))):
        return None
    scale = shapes.ravel(image.scale * weights.scale)
    if transposed and scale.size != 1:
        scale = shapes.tile(scale, [node.attrs.get("group", 1)])
    whole = qdq.whole_bias(bias, scale)
    total = plain(image.centered(), weights.centered(), whole)
    result = qdq.steps(total, shapes.along(scale, 1, x.rank)).real()
    return result if bias is None or whole is not None else result + shapes.along(bias, 1, x.rank)


@shortcut("MatMul")
def matrix_product(plain: Plain, node: Node, a: Value, b: Value) -> Value | None:
    left, right = qdq.recall_bytes(a), qdq.recall(b)
    if not (left and right and right.is_bytes and (right.per_tensor or (b.rank > 1 and right.scales_only(-1)))):
        return None
    return qdq.multiply(left, right).real()


@shortcut("Gemm")
def general_product(plain: Plain, node: Node, a: Value, b: Value, bias: Value | None = None) -> Value | None:
    left, right, attrs = qdq.recall_bytes(a), qdq.recall(b), node.attrs
    if not (left and right and right.is_bytes and a.rank == b.rank == 2):
        return None
    scaled = attrs.get("alpha", 1) != 1 or attrs.get("beta", 1) != 1
    if scaled or not right.scales_only(0 if attrs.get("transB") else 1):
        return None
    total = qdq.multiply(left.transposed(attrs.get("transA")), right.transposed(attrs.get("transB")))
    if (whole := qdq.whole_bias(bias, total.scale)) is not None:
        return total.holding(total.stored + whole).real()
    return total.real() if bias is None else total.real() + bias


@shortcut("Add")
def add(plain: Plain, node: Node, a: Value, b: Value) -> Value | None:
    return qdq.add(a, b)


@shortcut("Relu")
def relu(plain: Plain, node: Node, x: Value) -> Value | None:
    found = qdq.recall(x)
    if not (found and found.keeps_order):
        return None
    return found.holding(p.maximum(found.stored, p.cast(found.zero, found.stored.dtype))).real()


@shortcut(*MOVERS.split(), "MaxPool", "Resize")
def move(plain: Plain, node: Node, x: Value, *rest: Value | None) -> list[Value] | None:
    found = qdq.recall_bytes(x)
    mixes = node.op == "onnx.Resize" and (
        node.attrs.get("mode", "nearest") != "nearest"
        or node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    )
    if not (found and found.keeps_order) or mixes or (node.op == "onnx.MaxPool" and len(node.outputs) > 1):
        return None
    results = plain(found.stored, *rest)
    moved = [results] if isinstance(results, Value) else results[: len(node.outputs)]
    return [found.holding(each).real() for each in moved]


@shortcut("Concat")
def concat(plain: Plain, node: Node, *parts: Value) -> Value | None:
    first, found = qdq.recall_bytes(parts[0]), [*filter(None, map(qdq.recall_bytes, parts))]
    if not first or len(found) < len(parts):
        return None
    alike = all(each.means(first.scale, first.zero, first.stored.dtype) for each in found)
    return first.holding(plain(*[each.stored for each in found])).real() if alike else None
