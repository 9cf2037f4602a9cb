"""ONNX's operators that have a builtin, on which TFLite's runtimes have integer kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from strop.formats.onnx.operators.pooling import window_of
from strop.formats.tflite.writing.emit import average_pool, emit, softmax
from strop.ir import Graph, Node, Quantization, TensorType, Value
from strop.ir.dims import is_static
from strop.operators import primitives as p
from strop.operators.numbers.quantized import dequantize
from strop.operators.registry import decomposition
from strop.operators.tensors.shapes import channels_first, channels_last

PAIR = ("onnx.QuantizeLinear", "onnx.DequantizeLinear")
CONVERT = "convert_bytes"
ELEMENTWISE = tuple(f"tflite.{name}" for name in ("QUANTIZE", "DEQUANTIZE", "HARD_SWISH", "LEAKY_RELU", "GELU"))
BUILTINS: dict[str, Callable[..., Value | None]] = {}


def builtin_for(node: Node, inputs: Sequence[Any], types: Sequence[TensorType]) -> Value | None:
    """`types` are those of the node's results."""
    fits = inputs[0].dtype == types[0].dtype == np.float32
    return BUILTINS[node.op](node.attrs, types[0], *inputs) if fits else None


def _builtin(*names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        BUILTINS.update({f"onnx.{name}": function for name in names})
        return function

    return register


@_builtin("HardSwish")
def _hard_swish(attrs: dict[str, Any], type: TensorType, x: Value) -> Value:
    return emit("HARD_SWISH", [x], type)


@_builtin("LeakyRelu")
def _leaky_relu(attrs: dict[str, Any], type: TensorType, x: Value) -> Value:
    return emit("LEAKY_RELU", [x], type, alpha=attrs.get("alpha", 0.01))


@_builtin("Gelu")
def _gelu(attrs: dict[str, Any], type: TensorType, x: Value) -> Value:
    return emit("GELU", [x], type, approximate=attrs.get("approximate") == "tanh")


@_builtin("PRelu")
def _prelu(attrs: dict[str, Any], type: TensorType, x: Value, slope: Value) -> Value | None:
    if slope.data is not None and slope.size == 1:
        return emit("LEAKY_RELU", [x], type, alpha=slope.data.item())
    if x.rank != 4 or slope.data is None or slope.shape[-3:] != (x.shape[1], 1, 1):
        return None
    image = channels_last(x)
    return channels_first(emit("PRELU", [image, p.reshape(slope, (1, 1, -1))], TensorType(x.dtype, image.shape)))


@_builtin("Softmax")
def _softmax(attrs: dict[str, Any], type: TensorType, x: Value) -> Value | None:
    axis = p.axis_of(attrs.get("axis", -1 if attrs["opset"] >= 13 else 1), x.rank)
    return softmax(x, axis, type) if attrs["opset"] >= 13 or axis == x.rank - 1 else None


@_builtin("GlobalAveragePool")
def _global_average(attrs: dict[str, Any], type: TensorType, x: Value) -> Value:
    image, axes = channels_last(x), list(range(1, x.rank - 1))
    kept = TensorType(x.dtype, (x.shape[0], *[1] * len(axes), x.shape[1]))
    return channels_first(emit("MEAN", [image, axes], kept, keep_dims=True))


@_builtin("ReduceMean")
def _mean(attrs: dict[str, Any], type: TensorType, x: Value, given: Value | None = None) -> Value | None:
    listed = attrs.get("axes") if given is None else given.data
    if listed is None or not len(listed):
        return None
    axes = sorted({p.axis_of(axis, x.rank) for axis in listed})
    if x.rank > 2 and axes == list(range(2, x.rank)):
        return p.reshape(_global_average(attrs, type, x), type.shape)
    return emit("MEAN", [x, axes], type, keep_dims=bool(attrs.get("keepdims", 1)))


@_builtin("AveragePool")
def _average_pool(attrs: dict[str, Any], type: TensorType, x: Value) -> Value | None:
    window = window_of(x, **{key: attr for key, attr in attrs.items() if key not in ("opset", "count_include_pad")})
    if tuple(window.dilations) != (1, 1):
        return None
    result = average_pool(channels_last(x), window, bool(attrs.get("count_include_pad")), None)
    return None if result is None else channels_first(result)


@_builtin("Resize", "Upsample")
def _resize(attrs: dict[str, Any], type: TensorType, x: Value, *rest: Value | None) -> Value | None:
    """One whose scales, if it has any, give its size exactly."""
    if (ratios := size_ratios(x, type)) is None:
        return None
    is_old = attrs["opset"] < 11
    scales: Any = getattr(rest[0 if is_old else 1], "data", None) if rest else attrs.get("scales")
    by_sizes = len(rest) > 2 and attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    if not (by_sizes or np.array_equal(scales, [1, 1, *ratios])) or attrs.get("antialias"):
        return None
    coordinates = "asymmetric" if is_old else attrs.get("coordinate_transformation_mode", "half_pixel")
    if coordinates == "pytorch_half_pixel" and 1 not in type.shape[2:]:
        coordinates = "half_pixel"
    rounding = "floor" if is_old else attrs.get("nearest_mode", "round")[:5]
    return resize(x, type, attrs.get("mode", "nearest"), coordinates, rounding)


def size_ratios(x: Value, type: TensorType) -> list[float] | None:
    """How many times an image's height and width grow, if they are fixed and its other sizes stay."""
    if x.rank != 4 or x.shape[:2] != type.shape[:2] or not is_static((*x.shape[2:], *type.shape[2:])):
        return None
    return [int(new) / int(old) for new, old in zip(type.shape[2:], x.shape[2:])]


def resize(x: Value, type: TensorType, mode: str, coordinates: str, rounding: str = "floor") -> Value | None:
    """An image that grows a whole number of times, or is blended to any size. The options have ONNX's names."""
    if (ratios := size_ratios(x, type)) is None:
        return None
    repeats = (coordinates, rounding) in (("asymmetric", "floor"), ("half_pixel", "round"))
    if mode == "nearest" and repeats and all(ratio.is_integer() for ratio in ratios):
        name, options = "RESIZE_NEAREST_NEIGHBOR", {"half_pixel_centers": True}  # no position is then near an edge
    elif mode == "linear" and coordinates in ("asymmetric", "half_pixel", "align_corners"):
        name = "RESIZE_BILINEAR"
        options = {"align_corners": coordinates == "align_corners", "half_pixel_centers": coordinates == "half_pixel"}
    else:
        return None
    return channels_first(emit(name, [channels_last(x), list(type.shape[2:])], _image(type), **options))


@_builtin("ConvTranspose")
def _transposed(attrs: dict[str, Any], type: TensorType, x: Value, weights: Value, bias: Any = None) -> Value | None:
    """The builtin crops as "same" padding does, or not at all. Any other crop is a slice of its result."""
    usual = attrs.get("group", 1) == 1 and set(attrs.get("dilations", [1])) == {1} and "output_shape" not in attrs
    if x.rank != 4 or not usual or attrs.get("auto_pad", "NOTSET") != "NOTSET":
        return None
    strides, before = attrs.get("strides", (1, 1)), tuple(attrs.get("pads", (0, 0))[:2])
    excess = [int(taps) - stride for taps, stride in zip(weights.shape[2:], strides)]
    added = [new - old * stride for new, old, stride in zip(type.shape[2:], x.shape[2:], strides)]
    same = added == [0, 0] and before == tuple(max(each, 0) // 2 for each in excess)
    whole = [old * stride + extra for old, stride, extra in zip(x.shape[2:], strides, excess)]
    ends = [start + size for start, size in zip(before, type.shape[2:])]
    is_inside = is_static((*ends, *whole)) and min(before) >= 0 and all(end <= size for end, size in zip(ends, whole))
    if not (same or is_inside or (added == excess and before == (0, 0))):
        return None
    image = _image(type if same else TensorType(type.dtype, (*type.shape[:2], *whole)))
    inputs = [list(image.shape), p.transpose(weights, (1, 2, 3, 0)), channels_last(x)]
    options = {"padding": "SAME" if same else "VALID", "stride_h": strides[0], "stride_w": strides[1]}
    result = emit("TRANSPOSE_CONV", inputs if bias is None else [*inputs, bias], image, **options)
    if result.shape != _image(type).shape:
        result = p.take_slice(result, [0, *before, 0], _image(type).shape)
    return channels_first(result)


def _image(type: TensorType) -> TensorType:
    return TensorType(type.dtype, (type.shape[0], *type.shape[2:], type.shape[1]))


def is_plain_qdq(graph: Graph) -> bool:
    """Whether the graph is float operators between conversions that TFLite has: of activations to bytes with one
    scale, and of constants from integers, which for weights are symmetric."""
    pairs = [node for node in graph.nodes if node.op in PAIR]
    users = graph.users()
    converts_only = all(user.op == PAIR[1] for node in pairs if node.op == PAIR[0] for user in users[node.output])
    return bool(pairs) and converts_only and all(_is_plain(node, users[node.output]) for node in pairs)


def _is_plain(node: Node, users: list[Node]) -> bool:
    x, *parameters = node.inputs
    if any(each.data is None for each in parameters) or node.attrs.keys() - {"opset", "axis", "saturate"}:
        return False
    dtype, quantization = _stored_type(node)
    if parameters[0].dtype != np.float32 or not (quantization.scale > 0).all():
        return False
    if x.data is None or node.op == PAIR[0]:
        return dtype in (np.int8, np.uint8) and quantization.per_tensor and x.data is None
    if any(user.op in ("onnx.Conv", "onnx.ConvTranspose", "onnx.Gemm", "onnx.MatMul") for user in users):
        return dtype in (np.int8, np.int32) and not quantization.zero_point.any()
    return dtype in (np.int8, np.uint8, np.int32)


def _stored_type(node: Node) -> tuple[np.dtype, Quantization]:
    x, scale, *zero = node.inputs
    dtype = zero[0].dtype if zero else x.dtype if node.op == PAIR[1] and x.type.ranked else np.dtype(np.uint8)
    axis = node.attrs.get("axis", 1) % x.rank if x.data is not None and scale.size > 1 else 0
    return dtype, Quantization(scale.data.ravel(), zero[0].data.ravel() if zero else 0, axis)


def with_pairs(graph: Graph) -> Graph:
    """A plain QDQ graph whose decomposition keeps its conversions as QUANTIZE and DEQUANTIZE."""
    values = {value: Value(value.type) for node in graph.nodes for value in node.outputs}
    nodes = []
    for node in graph.nodes:
        if node.op == PAIR[1] and (x := node.inputs[0]) in graph.inputs:
            values.setdefault(x, Value(TensorType(x.dtype, x.shape, _stored_type(node)[1]), x.name))
    for node in graph.nodes:
        inputs, outputs = ([values.get(x, x) for x in side] for side in (node.inputs, node.outputs))
        if node.op in PAIR:
            nodes.append(Node(CONVERT, inputs[:1], outputs, {"node": node}, node.name))
        else:
            nodes.append(replace(node, inputs=inputs, outputs=outputs))
    inputs, outputs = ([values.get(x, x) for x in side] for side in (graph.inputs, graph.outputs))
    return replace(graph, inputs=inputs, outputs=outputs, nodes=nodes)


@decomposition(CONVERT)
def _convert(wrapper: Node, x: Value) -> Value:
    node = wrapper.attrs["node"]
    dtype, quantization = _stored_type(node)
    if node.op == PAIR[0]:
        return emit("QUANTIZE", [x], TensorType(dtype, x.shape, quantization))
    if x.dtype == np.int32:  # a bias, which is rounded to the same integers again
        return dequantize(p.annotate(x, quantization))
    return emit("DEQUANTIZE", [p.annotate(x, quantization)], TensorType(np.float32, x.shape))
