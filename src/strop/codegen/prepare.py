"""Put a graph in the form that one target's kernels take.

Contractions become `matrix` and `depthwise` nodes. Their padding, operand conversion and weight packing are ordinary
nodes, which fold where they are constant and otherwise fuse with their neighbours.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from strop.codegen import narrow, pairing, winograd
from strop.codegen.operands import WHOLE_FLOATS, depthwise_operands
from strop.codegen.packing import pack
from strop.ir import Dim, Graph, Node, TensorType, Value
from strop.ir.dims import estimate, product
from strop.kernels.depthwise import Depthwise
from strop.kernels.zipped import ZippedDepthwise
from strop.operators import primitives as p
from strop.operators.primitives.contraction import is_pointwise
from strop.operators.primitives.reduction import identity
from strop.operators.registry import apply, record
from strop.passes.layout import ALIASES
from strop.passes.rewrite import is_elementwise, made_by, rewrite
from strop.simd.target import Target


def prepare(graph: Graph, target: Target) -> Graph:
    return _packing_early(rewrite(graph, lambda _: partial(_rule, target)))


def _packing_early(graph: Graph) -> Graph:
    """Pack run-time weights as soon as they exist, so that doing so does not cut a chain of bands."""
    early: set[Node | None] = set()
    for node in reversed(graph.nodes):
        if node.op == "store" or node in early:
            early.update([node, *[made_by(x, *ALIASES, "pad", "cast") for x in node.inputs]])
    times: dict[Node | None, int] = {}
    for i, node in enumerate(graph.nodes):
        times[node] = max(times.get(x.producer, -1) for x in node.inputs) if node in early else i
    return replace(graph, nodes=sorted(graph.nodes, key=times.__getitem__))


def _rule(target: Target, node: Node, inputs: list[Value]) -> Value | None:
    attrs = node.attrs
    if node.op in ("contract", "convolve") and 0 in (inputs[0].size, inputs[1].size):
        return p.full(node.output.shape, 0, node.output.dtype)
    if node.op in ("window", "scan", "sort", "scatter") and inputs[0].dtype == np.float16:
        wide = [p.cast(x, np.float32) if x.dtype == np.float16 else x for x in inputs]
        return p.cast(
            _window(*wide, **attrs) if node.op == "window" else apply(node.op, *wide, **attrs), node.output.dtype
        )
    if is_elementwise(node) and (fused := winograd.before_crop(node, inputs)) is not None:
        return fused
    if node.op in ("contract", "convolve") and (paired := pairing.rewritten(target, node, *inputs)) is not None:
        return paired
    match node.op:
        case "contract":
            return _contract(target, node.output.type, inputs[0], inputs[1])
        case "convolve":
            return _convolve(target, node.output.type, inputs[0], inputs[1], **attrs)
        case "window":
            return _window(*inputs, **attrs)
        case "cast" if node.output.dtype == np.float32:
            return _stay_in_floats(inputs[0])
        case "add" if node.output.dtype == np.int32 and inputs[0].shape == node.output.shape:
            return _with_bias(*inputs)
        case "reduce" if node.output.dtype == bool:  # as bytes, which fill vector registers as they fill memory
            return p.cast(apply("reduce", p.cast(inputs[0], np.uint8), **attrs), bool)
        case "pad":
            return _pad(inputs[0], inputs[1], attrs["pads"])
    return None


# (total + correction) - more + bias -> (total + (correction + bias)) - more, so that sums start from both
def _with_bias(x: Value, bias: Value) -> Value | None:
    node = made_by(x, "add", "sub")
    if not node or bias.data is None or bias.size > estimate(x.shape[-1] if x.rank else 1):
        return None
    first, second = node.inputs
    if node.op == "add":
        return (
            first + (second + bias)
            if first.op == "kernel" and "macs" in first.producer.attrs and second.data is not None
            else None
        )
    biased = _with_bias(first, bias) if first.op == "add" else None
    return None if biased is None else biased - second


# float(whole(total) + bias) -> total + float(bias), where that is exact
def _stay_in_floats(x: Value) -> Value | None:
    addition = made_by(x, "add")
    summed, bias = (addition.inputs[0], addition.inputs[1].data) if addition else (x, np.zeros((), x.dtype))
    whole = made_by(summed, "whole")
    if (
        not whole
        or bias is None
        or np.abs(bias.astype(float)).max() + whole.inputs[0].producer.attrs["bound"] >= WHOLE_FLOATS
    ):
        return None
    return whole.inputs[0] + bias.astype(np.float32)


def _pad(x: Value, fill: Value, pads: Any) -> Value:
    earlier = made_by(x, "pad")
    if earlier and earlier.inputs[1] is fill:
        return p.pad(earlier.inputs[0], np.add(np.array(pads, object), earlier.attrs["pads"]).tolist(), fill)
    return p.pad(x, pads, fill)


def _pad_image(x: Value, fill: Any, pads: Any, gap: int = 0) -> Value:
    """`gap` leaves so many elements unused after each pixel."""
    padded = _pad(x, p.reshape(p.as_values(x, fill)[1], ()), ((0, 0), *pads, (0, 0)))
    if not gap or padded.op != "pad" or not padded.producer:
        return padded
    return apply("pad", *padded.producer.inputs, **padded.producer.attrs, gap=gap)[..., : padded.shape[3]]


def _window(x: Value, kind: Any, size: Any, strides: Any, dilations: Any, pads: Any) -> Value:
    return p.window(_pad_image(x, identity(kind, x.dtype), pads), kind, size, strides, dilations)


def _contract(target: Target, type: TensorType, a: Value, b: Value, macs: Dim | None = None) -> Value:
    own = (1,) * (len(type.shape) - b.rank) + b.shape[:-2]
    pixels = product(dim for dim, each in zip(type.shape, own) if each == 1) * type.shape[-2]  # that share weights
    by_channel = p.transpose(b, (*range(b.rank - 2), -1, -2))
    if (sums := narrow.along_depth(target, a, by_channel)) is not None:
        return sums
    packing = pack(target, type.dtype, a, by_channel[..., None, :], pixels)
    macs = type.size * a.shape[-1] if macs is None else macs
    total = packing.kernel(packing.operands.source, *packing.tables, channels=type.shape[-1], macs=macs)
    return packing.operands.corrected(
        total, lambda each: each[..., None, :], lambda: p.reduce(p.cast(a, type.dtype), "sum", [-1])
    )


def _convolve(
    target: Target, type: TensorType, x: Value, weights: Value, groups: int, dtype: Any, **geometry: Any
) -> Value:
    channels, _, _, depth = map(int, weights.shape)
    if depth == 1 and groups > 1:
        return _depthwise(target, type, x, weights, geometry)
    sums = narrow.along_depth(target, x, weights[:, 0, 0]) if groups == 1 and is_pointwise(weights, geometry) else None
    if sums is not None:
        return sums
    if groups == 1 and (count := narrow.pixels_per_vector(target, type, weights, geometry)) > 1:
        wide, spanning = narrow.widened_geometry(type, count, geometry)
        total = _direct(target, wide, x, narrow.widened(weights, count, geometry["strides"][1]), 1, spanning)
        return p.take_slice(p.reshape(total, (*wide.shape[:2], wide.shape[2] * count, channels)), (0,) * 4, type.shape)
    if groups == 1 and (forms := winograd.choose(target, type, x, weights, geometry)):
        return winograd.convolve(forms, type, x, weights, geometry, _pad_image, partial(_contract, target))
    return _direct(target, type, x, weights, groups, geometry)


def _direct(target: Target, type: TensorType, x: Value, weights: Value, groups: int, geometry: dict[str, Any]) -> Value:
    (channels, height, width, depth), dtype = map(int, weights.shape), type.dtype
    # The taps of one row are a single run of memory, unless they are dilated or other groups lie between.
    joined = groups == 1 and (geometry["dilations"][1] == 1 or width == 1)
    taps = (height, width * depth) if joined else (height * width, depth)
    grouped = p.reshape(weights, (groups, channels // groups, *taps))
    packing = pack(target, dtype, x, grouped, product(type.shape[:-1]), offsets=groups == 1)
    source = _pad_image(packing.operands.source, packing.operands.fill, geometry["pads"])
    attrs = {"size": (height, width), "joined": joined, "macs": type.size * height * width * depth}
    total = packing.kernel(
        source,
        *packing.tables,
        channels=channels // groups,
        strides=geometry["strides"],
        dilations=geometry["dilations"],
        **attrs,
    )

    def sums() -> Value:
        each = p.reduce(p.cast(x, dtype), "sum", [-1])
        return each if is_pointwise(weights, geometry) else _window(each, "sum", (height, width), **geometry)

    return packing.operands.corrected(total, lambda each: p.reshape(each, (-1,)), sums)


def _depthwise(target: Target, type: TensorType, x: Value, weights: Value, geometry: dict[str, Any]) -> Value:
    channels, height, width, _ = map(int, weights.shape)
    operands = depthwise_operands(target, type.dtype, x, weights)
    source, kind = operands.source, operands.product
    if copies := channels // int(x.shape[3]) - 1:
        source = p.reshape(p.broadcast_to(source[..., None], (*x.shape, copies + 1)), (*x.shape[:3], channels))
    family = ZippedDepthwise if ZippedDepthwise.suits(target, kind.depth, channels, height, width) else Depthwise
    kernel = family(kind, target.lanes(kind.total), int(operands.weights.shape[3]))
    packed = kernel.pack(operands.weights)
    # Pixels a multiple of 512 bytes apart would compete for a few sets of the cache.
    crowded = channels * source.dtype.itemsize % 512 == 0
    source = _pad_image(source, operands.fill, geometry["pads"], 64 // source.dtype.itemsize * crowded)
    total = kernel(
        source,
        packed,
        size=(height, width),
        strides=geometry["strides"],
        dilations=geometry["dilations"],
        macs=type.size * height * width,
        bound=operands.bound,
    )
    if kind.total != type.dtype:
        total = record("whole", [total], [type], {})[0]
    return operands.corrected(total, lambda each: each)
