"""Rules for primitives that move, index and reduce."""

from __future__ import annotations

import numpy as np

from strop.formats.tosa.types import shape_constant
from strop.formats.tosa.writing.quantized import as_bytes
from strop.formats.tosa.writing.rules import emit, emit_for, rule
from strop.formats.writing.rules import operands, peel
from strop.ir import Node, Value
from strop.ir.dims import product
from strop.operators import primitives as p
from strop.operators.tensors import shapes


@rule("reshape")
def reshape(node: Node, x: Value) -> Value:
    while inner := operands(x, "reshape") or operands(x, "annotate"):
        (x,) = inner
    return x if x.shape == node.output.shape else emit_for(node, "reshape", x, shape_constant(node.output.shape))


@rule("transpose")
def transpose(node: Node, x: Value) -> Value:
    order = node.attrs["order"]
    if x.producer and x.op == "transpose":
        return p.transpose(x.producer.inputs[0], [x.producer.attrs["order"][axis] for axis in order])
    return emit_for(node, "transpose", x, perms=list(order))


@rule("broadcast_to")
def broadcast_to(node: Node, x: Value) -> Value:
    x = p.reshape(x, (1,) * (node.output.rank - x.rank) + x.shape)
    copies = [new // old for new, old in zip(node.output.shape, x.shape)]
    return x if x.shape == node.output.shape else emit_for(node, "tile", x, shape_constant(copies))


@rule("slice")
def take_slice(node: Node, x: Value) -> Value:
    starts, sizes, steps = (node.attrs[name] for name in ("starts", "sizes", "steps"))
    axis = next((axis for axis, step in enumerate(steps) if step != 1), None)
    if axis is None and x.producer and x.op == "slice" and set(x.producer.attrs["steps"]) == {1}:
        return p.take_slice(x.producer.inputs[0], np.add(starts, x.producer.attrs["starts"]), sizes)
    if axis is None:
        return emit_for(node, "slice", x, shape_constant(starts), shape_constant(sizes))
    start, size, step = starts[axis], sizes[axis], steps[axis]
    if step < 0:
        x = shapes.slice_axis(
            emit("reverse", [x], x.dtype, x.shape, axis=axis), axis, x.shape[axis] - 1 - start, size, -step
        )
    else:  # the first element of each of `size` rows of `step`
        rows = shapes.pad_axis(shapes.slice_axis(x, axis, start, (size - 1) * step + 1), axis, 0, step - 1)
        rows = p.reshape(rows, (product(x.shape[:axis]) * size, step, -1))
        x = p.reshape(rows[:, :1], (*x.shape[:axis], size, *x.shape[axis + 1 :]))
    return p.take_slice(
        x, *zip(*[(0, size, 1) if i == axis else each for i, each in enumerate(zip(starts, sizes, steps))])
    )


@rule("pad")
def pad(node: Node, x: Value, fill: Value) -> Value:
    return emit_for(node, "pad", x, shape_constant(node.attrs["pads"]), p.reshape(fill, [1]))


@rule("concat")
def concat(node: Node, *parts: Value) -> Value:
    return emit_for(node, "concat", *[part for part in parts if part.size], axis=node.attrs["axis"])


@rule("gather")
def table(node: Node, entries: Value, indices: Value) -> Value | None:
    """A gather from a constant table of bytes, indexed by a byte, as TOSA's `table`."""
    if entries.data is None or entries.rank != 1 or entries.dtype not in (np.int8, np.uint8):
        return None
    source, offset = peel(indices, "add", 0) if indices.dtype.itemsize > 1 else (indices, 0)
    if (found := as_bytes(source)) is None:
        return None
    every = entries.data.take(np.arange(-128, 128) - found[1] + offset, mode="clip")
    return emit_for(node, "table", found[0], p.constant(every))


@rule("gather")
def gather(node: Node, x: Value, indices: Value) -> Value:
    axis = node.attrs["axis"]
    if x.dtype == bool:
        return p.cast(p.take(p.cast(x, np.int8), indices, axis), bool)
    batch, depth = product(x.shape[:axis]), product(x.shape[axis + 1 :])
    rows = p.clamp(p.cast(shapes.ravel(indices), np.int32), 0, x.shape[axis] - 1)
    inputs = [p.reshape(x, (batch, x.shape[axis], depth)), p.broadcast_to(rows, (batch, rows.size))]
    return p.reshape(emit("gather", inputs, x.dtype, (batch, rows.size, depth)), node.output.shape)


@rule("reduce")
def reduce(node: Node, x: Value) -> Value | None:
    kind, name = node.attrs["kind"], node.attrs["kind"].replace("prod", "product")
    if x.dtype == bool:
        name = "any" if kind == "max" else "all"
    elif x.dtype.kind in "iu" and kind == "prod":
        for axis in node.attrs["axes"]:
            x = shapes.slice_axis(p.scan(x, kind, axis), axis, x.shape[axis] - 1, 1)
        return x
    elif x.dtype.kind == "u" or (x.dtype.kind == "i" and kind == "sum" and x.dtype.itemsize < 4):
        return (
            p.cast(p.reduce(p.cast(x, np.int32), kind, node.attrs["axes"]), x.dtype) if x.dtype.itemsize < 4 else None
        )
    for axis in node.attrs["axes"]:
        x = emit(f"reduce_{name}", [x], x.dtype, (*x.shape[:axis], 1, *x.shape[axis + 1 :]), axis=axis)
    return x
