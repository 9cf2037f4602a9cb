"""Primitives that move elements as builtins. A quantisation that holds for a whole tensor moves with them."""

from __future__ import annotations

import numpy as np

from strop.formats.tflite.writing.emit import emit, marked, reshaped, rule, size_value, stored_constant
from strop.formats.writing.driver import translated
from strop.ir import Graph, Node, Quantization, TensorType, Value
from strop.ir.dims import product
from strop.operators import primitives as p
from strop.operators.registry import apply
from strop.operators.tape import recording
from strop.operators.tensors import shapes

COMBINERS = {
    "sum": "STABLEHLO_ADD",
    "prod": "STABLEHLO_MULTIPLY",
    "max": "STABLEHLO_MAXIMUM",
    "min": "STABLEHLO_MINIMUM",
}


def _moved(node: Node, x: Value) -> TensorType:
    own = translated(x).quantization
    return TensorType(x.dtype, node.output.shape, own if own and own.per_tensor else None)


@rule("annotate")
def annotate(node: Node, x: Value) -> Value:
    return marked(x, node.output.quantization)


@rule("reshape", "transpose")
def moved_weights(node: Node, x: Value) -> Value | None:
    """Dequantised constants are moved while they are integers, so that a layer finds them next to it."""
    stored = stored_constant(x)
    if stored is None or stored.quantization is None or stored.quantization.block_size:
        return None
    own, axis, shape = stored.quantization, stored.quantization.axis, node.output.shape
    if node.op == "transpose":
        axes = [node.attrs["order"].index(axis)]
    else:
        before = product(x.shape[:axis])
        axes = [i for i, dim in enumerate(shape) if dim == own.scale.size and product(shape[:i]) == before]
    if not (axes or own.per_tensor):
        return None
    quantization = Quantization(own.scale, own.zero_point, 0 if own.per_tensor else axes[0])
    moved = p.constant(apply(node.op, stored, **node.attrs).data, quantization=quantization)
    return emit("DEQUANTIZE", [moved], node.output.type)


@rule("reshape")
def reshape(node: Node, x: Value) -> Value:
    return reshaped(x, _moved(node, x))


@rule("transpose")
def transpose(node: Node, x: Value) -> Value:
    return emit("TRANSPOSE", [x, list(node.attrs["order"])], _moved(node, x))


@rule("broadcast_to")
def broadcast_to(node: Node, x: Value) -> Value:
    return emit("BROADCAST_TO", [x, list(node.output.shape)], _moved(node, x))


@rule("slice")
def slice_(node: Node, x: Value) -> Value:
    starts, sizes, steps = (list(node.attrs[key]) for key in ("starts", "sizes", "steps"))
    if set(steps) == {1}:
        return emit("SLICE", [x, starts, [-1 if n == dim else n for n, dim in zip(sizes, x.shape)]], _moved(node, x))
    # Backwards, an end is counted from the end of the axis, since one before the start has no other spelling.
    ends = [start + size * step for start, size, step in zip(starts, sizes, steps)]
    ends = [end - dim if step < 0 else end for end, step, dim in zip(ends, steps, x.shape)]
    return emit("STRIDED_SLICE", [x, starts, ends, steps], _moved(node, x))


@rule("pad")
def pad(node: Node, x: Value, fill: Value) -> Value:
    if x.dtype == bool:
        return p.cast(p.pad(p.cast(x, np.int32), node.attrs["pads"], p.cast(fill, np.int32)), bool)
    type, amounts = _moved(node, x), [list(pair) for pair in node.attrs["pads"]]
    if fill.data is not None and fill.data == (type.quantization.zero_point.item() if type.quantization else 0):
        return emit("PAD", [x, amounts], type)
    return emit("PADV2", [x, amounts, marked(fill, type.quantization)], type)


@rule("concat")
def concat(node: Node, *parts: Value) -> Value:
    type = _moved(node, parts[0])
    return emit(
        "CONCATENATION", [marked(x, type.quantization) for x in parts if x.size != 0], type, axis=node.attrs["axis"]
    )


@rule("gather")
def gather(node: Node, x: Value, indices: Value) -> Value:
    axis = node.attrs["axis"]
    held = p.clamp(p.cast(indices, np.int32 if indices.dtype.itemsize < 4 else indices.dtype), 0, x.shape[axis] - 1)
    return emit("GATHER", [x, held], _moved(node, x), axis=axis)


@rule("scatter")
def scatter(node: Node, x: Value, indices: Value, updates: Value) -> Value:
    pair, kind = [Value(TensorType(x.dtype, ())) for _ in range(2)], node.attrs["kind"]
    with recording() as tape:
        combined = pair[1] if kind == "set" else emit(COMBINERS[kind], pair, pair[0].type)
    return emit(
        "STABLEHLO_SCATTER",
        [x, p.cast(indices, np.int64)[:, None], updates],
        node.output.type,
        update_window_dims=tuple(range(1, x.rank)),
        inserted_window_dims=(0,),
        scatter_dims_to_operand_dims=(0,),
        index_vector_dim=1,
        update_computation_subgraph=Graph(pair, [combined], tape.nodes),
    )


@rule("iota")
def iota(node: Node) -> Value:
    bounds = [size_value(dim) for dim in (0, node.attrs["count"], 1)]
    return p.cast(emit("RANGE", bounds, TensorType(np.int32, node.output.shape)), node.output.dtype)


@rule("dims")
def dims(node: Node) -> Value:
    sizes = [size_value(dim) for dim in node.attrs["dims"]]
    return p.cast(p.reshape(shapes.stack(sizes), node.output.shape), node.output.dtype)
