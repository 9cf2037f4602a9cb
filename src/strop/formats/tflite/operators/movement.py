"""Operators that only move elements."""

from __future__ import annotations

from typing import Any

from strop.formats.tflite.operators.registry import builtin
from strop.ir import Dim, Node, Value
from strop.operators import primitives as p
from strop.operators.tape import assume_equal
from strop.operators.tensors import shapes, space_depth


@builtin("RESHAPE")
def reshape(node: Node, x: Value, shape: Value | None = None) -> Value:
    if shape is not None and shape.rank == 1 and shape.dtype.kind == "i":
        return p.reshape(x, p.static_dims(shape))
    declared = node.attrs["new_shape"]
    # Old converters wrote a scalar's shape as [0].
    if declared is None:
        return p.reshape(x, node.output.shape)
    return p.reshape(x, () if declared == (0,) and x.size == 1 else declared)


@builtin("SQUEEZE")
def squeeze(node: Node, x: Value) -> Value:
    return shapes.squeeze(x, node.attrs["squeeze_dims"] or None)


@builtin("EXPAND_DIMS")
def expand_dims(node: Node, x: Value, axis: Value) -> Value:
    return shapes.expand_dims(x, p.static(axis).item())


@builtin("DENSIFY")
def densify(node: Node, x: Value) -> Value:
    return x  # the reader has expanded it


@builtin("TRANSPOSE")
def transpose(node: Node, x: Value, order: Value) -> Value:
    return p.transpose(x, p.static(order).ravel())


@builtin("PACK")
def pack(node: Node, *parts: Value) -> Value:
    return shapes.stack(parts, node.attrs["axis"])


@builtin("UNPACK")
def unpack(node: Node, x: Value) -> list[Value]:
    count = len(node.outputs)
    assume_equal(x.shape[node.attrs["axis"]], count, f"cannot unpack {x.type} into {count} tensors")
    return shapes.unstack(x, node.attrs["axis"])


@builtin("SPLIT")
def split(node: Node, axis: Value, x: Value) -> list[Value]:
    return shapes.split(x, len(node.outputs), p.static(axis).item())


@builtin("SPLIT_V")
def split_v(node: Node, x: Value, sizes: Value, axis: Value) -> list[Value]:
    assume_equal(sizes.size, len(node.outputs), f"{sizes.size} sizes do not suit {len(node.outputs)} outputs")
    return shapes.split(x, p.static_dims(sizes), p.static(axis).item())


@builtin("TILE")
def tile(node: Node, x: Value, repeats: Value) -> Value:
    return shapes.tile(x, p.static_dims(repeats))


@builtin("BROADCAST_TO")
def broadcast_to(node: Node, x: Value, shape: Value) -> Value:
    return p.broadcast_to(x, p.static_dims(shape))


@builtin("REVERSE_V2")
def reverse(node: Node, x: Value, axes: Value) -> Value:
    return shapes.reverse(x, p.static(axes).ravel())


@builtin("PAD", "PADV2")
def pad(node: Node, x: Value, amounts: Value, fill: Value | None = None) -> Value:
    return p.pad(x, _pairs(amounts), _zero(node) if fill is None else fill)


@builtin("MIRROR_PAD")
def mirror_pad(node: Node, x: Value, amounts: Value) -> Value:
    return shapes.pad(x, _pairs(amounts), node.attrs["mode"].lower())


@builtin("SPACE_TO_DEPTH")
def space_to_depth(node: Node, x: Value) -> Value:
    return space_depth.space_to_depth(x, node.attrs["block_size"])


@builtin("DEPTH_TO_SPACE")
def depth_to_space(node: Node, x: Value) -> Value:
    return space_depth.depth_to_space(x, node.attrs["block_size"])


@builtin("SPACE_TO_BATCH_ND")
def space_to_batch(node: Node, x: Value, sizes: Value, amounts: Value) -> Value:
    return space_depth.space_to_batch(x, p.static(sizes).tolist(), _pairs(amounts), _zero(node))


@builtin("BATCH_TO_SPACE_ND")
def batch_to_space(node: Node, x: Value, sizes: Value, crops: Value) -> Value:
    return space_depth.batch_to_space(x, p.static(sizes).tolist(), _pairs(crops))


def _pairs(amounts: Value) -> list[tuple[Dim, Dim]]:
    flat = p.static_dims(amounts)
    return list(zip(flat[::2], flat[1::2], strict=True))


def _zero(node: Node) -> Any:
    """What stands for 0 in the node's output."""
    quantization = node.output.quantization
    return quantization.zero_point.item() if quantization else 0
