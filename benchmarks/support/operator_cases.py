"""Small generated models: one operator of each family, in TFLite and ONNX, over a range of sizes."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import strop

sys.path.append(str(Path(__file__).parents[2] / "tests" / "support"))
from tflite_models import build, const, op, tensor

Case = tuple[bytes, list[np.ndarray] | None]  # a model's file, and its inputs unless any noise will do
SIZES = [(4, 8), (14, 19), (28, 64), (56, 37), (112, 32)]  # an image's side, and its channels
WINDOW = {"stride_w": 2, "stride_h": 2, "filter_width": 3, "filter_height": 3, "padding": "SAME"}
DENSE = {"stride_w": 1, "stride_h": 1, "padding": "SAME"}
rng = np.random.default_rng(0)


def weights(*shape: int) -> np.ndarray:
    return np.float32(rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:])))


def tflite_case(name: str, dtype: str, side: int, c: int) -> bytes:
    def value(shape: tuple[int, ...] = (), scale: float = 0.05, zero_point: int = 3):
        return tensor(dtype, shape, scale if dtype == "int8" else None, zero_point)

    def trained(*shape: int, axis: int = 0) -> list:
        if dtype == "float32":
            return [weights(*shape), weights(c)]
        scale = np.full(c, 0.01 / np.sqrt(np.prod(shape) / c))
        stored = const(rng.integers(-127, 128, shape, np.int8), scale=scale, axis=axis)
        return [stored, const(rng.integers(-500, 500, c, np.int32), scale=scale * 0.05)]

    x, y = value((1, side, side, c)), value((1, side, side, c))
    unit = partial(value, scale=1 / 256, zero_point=-128)
    result = TFLITE[name](x=x, y=y, out=value(), unit=unit(), trained=trained, side=side, c=c)
    inputs = [v for v in (x, y) if any(v is used for used in result.producer.inputs)]
    # LiteRT hands a node to XNNPACK only if the file declares its result's shape.
    shape = strop.load(build(inputs, [result]), device="reference").outputs[0].shape
    result.type = strop.TensorType(result.dtype, shape, result.quantization)
    return build(inputs, [result])


TFLITE: dict[str, Callable] = {
    "conv3x3": lambda x, out, trained, c, **_: op("CONV_2D", [x, *trained(c, 3, 3, c)], out, **DENSE),
    "conv1x1": lambda x, out, trained, c, **_: op("CONV_2D", [x, *trained(c, 1, 1, c)], out, **DENSE),
    "depthwise": lambda x, out, trained, c, **_: op(
        "DEPTHWISE_CONV_2D", [x, *trained(1, 3, 3, c, axis=3)], out, depth_multiplier=1, **DENSE
    ),
    "dense": lambda x, out, trained, side, c, **_: op("FULLY_CONNECTED", [x, *trained(c, side * c)], out),
    "add": lambda x, y, out, **_: op("ADD", [x, y], out),
    "mul": lambda x, y, out, **_: op("MUL", [x, y], out),
    "sigmoid": lambda x, unit, **_: op("LOGISTIC", [x], unit),
    "softmax": lambda x, unit, **_: op("SOFTMAX", [x], unit, beta=1.0),
    "max_pool": lambda x, out, **_: op("MAX_POOL_2D", [x], out, **WINDOW),
    "average_pool": lambda x, out, **_: op("AVERAGE_POOL_2D", [x], out, **WINDOW),
    "mean": lambda x, out, **_: op("MEAN", [x, [1, 2]], out),
    "reduce_max": lambda x, out, **_: op("REDUCE_MAX", [x, [3]], out),
    "arg_max": lambda x, **_: op("ARG_MAX", [x, 3], tensor(np.int32), output_type="INT32"),
    "transpose": lambda x, out, **_: op("TRANSPOSE", [x, [0, 3, 1, 2]], out),
    "pad": lambda x, out, **_: op("PAD", [x, [[0, 0], [1, 1], [1, 1], [0, 0]]], out),
    "concat": lambda x, y, out, **_: op("CONCATENATION", [x, y], out, axis=3),
    "slice": lambda x, out, side, c, **_: op("SLICE", [x, [0, 1, 1, 1], [1, side - 2, side - 2, c - 2]], out),
    "gather": lambda x, out, side, **_: op("GATHER", [x, np.int32(rng.permutation(side))], out, axis=2),
    "resize": lambda x, out, side, **_: op("RESIZE_BILINEAR", [x, [2 * side] * 2], out, half_pixel_centers=True),
}


def onnx_case(name: str, side: int, c: int) -> bytes:
    operator, operands, attributes = ONNX[name](side, c)
    names = [operand if isinstance(operand, str) else f"c{i}" for i, operand in enumerate(operands)]
    constants = [numpy_helper.from_array(np.asarray(x), n) for n, x in zip(names, operands) if not isinstance(x, str)]
    inputs = [helper.make_tensor_value_info(n, TensorProto.FLOAT, [1, c, side, side]) for n in "xy" if n in names]
    node = helper.make_node(operator, names, ["out", "indices"] if operator == "TopK" else ["out"], **attributes)
    output = helper.make_tensor_value_info("out", TensorProto.FLOAT, None)
    graph = helper.make_graph([node], name, inputs, [output], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9).SerializeToString()


def shuffles(side: int, c: int) -> np.ndarray:
    return rng.random((1, c, side, side)).argsort()


ONNX: dict[str, Callable] = {
    "conv3x3": lambda side, c: ("Conv", ["x", weights(c, c, 3, 3)], {"pads": [1] * 4}),
    "depthwise": lambda side, c: ("Conv", ["x", weights(c, 1, 3, 3)], {"pads": [1] * 4, "group": c}),
    "transposed_conv": lambda side, c: ("ConvTranspose", ["x", weights(c, c, 2, 2)], {"strides": [2, 2]}),
    "matmul": lambda side, c: ("MatMul", ["x", "y"], {}),
    "gelu": lambda side, c: ("Gelu", ["x"], {}),
    "layer_norm": lambda side, c: ("LayerNormalization", ["x", weights(side), weights(side)], {}),
    "max_pool": lambda side, c: ("MaxPool", ["x"], {"kernel_shape": [3, 3], "strides": [2, 2]}),
    "reduce_sum": lambda side, c: ("ReduceSum", ["x", [1]], {}),
    "cumsum": lambda side, c: ("CumSum", ["x", 3], {}),
    "transpose": lambda side, c: ("Transpose", ["x"], {"perm": [0, 2, 3, 1]}),
    "gather_elements": lambda side, c: ("GatherElements", ["x", shuffles(side, c)], {"axis": 3}),
    "scatter": lambda side, c: ("ScatterElements", ["x", shuffles(side, c), "y"], {"axis": 3}),
    "top_k": lambda side, c: ("TopK", ["x", [3]], {}),
}


def _on_noise(make: Callable[..., bytes], *arguments: object) -> Callable[[], Case]:
    return lambda: (make(*arguments), None)


CASES = {
    f"{name}_{dtype}_{side}x{side}x{c}.tflite": _on_noise(tflite_case, name, dtype, side, c)
    for name in TFLITE
    for dtype in ("float32", "int8")
    for side, c in SIZES
}
CASES |= {
    f"{name}_float32_{c}x{side}x{side}.onnx": _on_noise(onnx_case, name, side, c) for name in ONNX for side, c in SIZES
}
