"""What integer kernels take for granted about scales and zero points, and what is done where a file says otherwise.

A pool passes stored values on, for one, so it takes its output to have its input's scale. Where that is not so, the
node is computed in float32 between a DEQUANTIZE and a QUANTIZE. But a TFLite file that LiteRT runs must give LiteRT's
results, so there a field that LiteRT overlooks is overlooked too, or refused if no converter writes it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple, TypeGuard

import numpy as np

from strop.errors import ModelError
from strop.formats.tflite.operators.scaling import is_quantized
from strop.formats.tflite.records import CUSTOM
from strop.ir import Node, Quantization, TensorType, Value

# These take all their quantised operands and results to share one scale and zero point.
PASSING = """
    AVERAGE_POOL_2D BATCH_TO_SPACE_ND BROADCAST_TO DENSIFY DEPTH_TO_SPACE DILATE DYNAMIC_UPDATE_SLICE EMBEDDING_LOOKUP
    EXPAND_DIMS FILL GATHER GATHER_ND GREATER GREATER_EQUAL LESS LESS_EQUAL MATRIX_SET_DIAG MAXIMUM MAX_POOL_2D MINIMUM
    MIRROR_PAD ONE_HOT PACK PAD PADV2 REDUCE_MAX REDUCE_MIN RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR
    REVERSE_SEQUENCE REVERSE_V2 SELECT SELECT_V2 SLICE SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPARSE_TO_DENSE SPLIT SPLIT_V
    SQUEEZE STRIDED_SLICE TILE TOPK_V2 TRANSPOSE UNIQUE UNPACK
""".split()  # noqa: SIM905
CENTERED = ("MATRIX_DIAG", "NEG", "SCATTER_ND", "ZEROS_LIKE")  # and these, that the zero point is 0
UNSCALED = ("FLOOR_DIV", "FLOOR_MOD")  # and these, that the scale is 1 too
# Of all those, LiteRT refuses these where it is not so. It checks reductions only in int16.
CHECKED = "BATCH_TO_SPACE_ND EXPAND_DIMS FILL MIRROR_PAD PACK SPACE_TO_BATCH_ND UNPACK ZEROS_LIKE".split()  # noqa: SIM905
# The range that a result's type is taken to span.
SPANS = {"SOFTMAX": (0, 1), "LOG_SOFTMAX": (-255 / 16, 1 / 16), "L2_NORMALIZATION": (-1, 1)}
INT16_SPANS = dict.fromkeys(["LOGISTIC", "SOFTMAX", "TANH"], (-1, 1))
INT16_TABLES = ("ELU", "EXP", "GELU", "LOG", "RSQRT")
# The positions of the input and the bias, and the weights' axis of output channels. The weights are at 1.
WEIGHTED = {"CONV_2D": (0, 2, 0), "DEPTHWISE_CONV_2D": (0, 2, 3), "FULLY_CONNECTED": (0, 2, 0)}
WEIGHTED |= {"TRANSPOSE_CONV": (2, 3, 0), "BATCH_MATMUL": (0, 2, -1)}
RECURRENT = ("LSTM", "RNN", "SVDF")  # how the names end of operators that update their variable tensors in place


class Breach(NamedTuple):
    """A scale or zero point that breaks what an integer kernel assumes.

    `in_tflite` is what is done about it in a TFLite file.
    """

    tensor: Value
    field: str
    in_tflite: Literal["float32", "overlook", "refuse"]


def honoring_quantization(node: Node, circle: bool) -> list[Node]:
    """The node, or its float32 form if its integer kernel would overlook a scale or a zero point."""
    if node.op.startswith(CUSTOM) or not (node.inputs and node.outputs):
        return [node]
    op, tolerance = node.op.removeprefix("tflite."), 1e-5 if circle else 1e-3
    breaches = [*_of_passing(op, node, tolerance), *_of_result(op, node, tolerance), *_of_weights(op, node)]
    breaches = [breach for breach in breaches if circle or breach.in_tflite != "overlook"]
    for tensor, field, in_tflite in breaches:
        if in_tflite == "refuse" and (not circle or (op.endswith(RECURRENT) and is_quantized(node.outputs[0]))):
            raise ModelError(f"the {field} of tensor {tensor.name!r} must be 0, since this kernel has no use for one")
    return _in_float32(node) if breaches else [node]


def _of_passing(op: str, node: Node, tolerance: float) -> Iterator[Breach]:
    tensors = [x for x in (*node.inputs, *node.outputs) if x is not None and is_quantized(x)]
    if not tensors or op not in (*PASSING, *CENTERED, *UNSCALED):
        return
    if op.startswith(("LESS", "GREATER")) and tensors[0].dtype.itemsize == 1:  # bytes are compared as real numbers
        return
    first: Any = tensors[0].quantization
    wanted = first if op in PASSING else Quantization(1 if op in UNSCALED else first.scale)
    checked = op in CHECKED or (op.startswith("REDUCE") and tensors[0].dtype == np.int16)
    for x in tensors:
        if field := _difference(x, wanted, tolerance):
            yield Breach(x, field, "float32" if checked else "overlook")


def _of_result(op: str, node: Node, tolerance: float) -> Iterator[Breach]:
    x, y = node.inputs[0], node.outputs[0]
    if x is None or not (is_quantized(x) and is_quantized(y)):
        return
    if span := (INT16_SPANS if x.dtype == np.int16 else SPANS).get(op):
        scale = (span[1] - span[0]) / 256**y.dtype.itemsize
        if field := _difference(y, Quantization(scale, np.iinfo(y.dtype).min - round(span[0] / scale)), tolerance):
            # For these types LiteRT's kernels disagree, and the operator follows the one that `rounding` names.
            disputed = op == "SOFTMAX" and x.dtype.itemsize == 1 and y.dtype != np.int8
            yield Breach(y, field, "overlook" if disputed else "float32")
    elif op in INT16_TABLES and x.dtype == np.int16 and _has_zero_point(y):
        yield Breach(y, "zero_point", "overlook" if op == "GELU" else "float32")


def _of_weights(op: str, node: Node) -> Iterator[Breach]:
    if op.endswith(RECURRENT) and node.attrs.get("kernel_type") != "BASIC":
        constants = [x for i, x in enumerate(node.inputs) if i and i not in node.attrs.get("variables", ())]
        yield from (Breach(x, "zero_point", "refuse") for x in constants if _has_zero_point(x) and x.data is not None)
    if op not in WEIGHTED:
        return
    operands: dict[int, Any] = dict(enumerate(node.inputs))
    x, weights, bias = (operands.get(i) for i in (WEIGHTED[op][0], 1, WEIGHTED[op][1]))
    if x is None or weights is None or not is_quantized(weights) or weights.quantization.block_size:
        return
    axis = weights.rank - 1 - node.attrs["adj_y"] if op == "BATCH_MATMUL" else WEIGHTED[op][2]
    if not weights.quantization.per_tensor and weights.quantization.axis != axis:
        yield Breach(weights, "quantized_dimension", "overlook")
    if x.dtype.kind == "f" and _has_zero_point(weights):
        yield Breach(weights, "zero_point", "refuse" if "CONV" in op else "float32")
    if is_quantized(x) and _has_zero_point(bias):  # its scale is overlooked by ONE's kernels as well as LiteRT's
        yield Breach(bias, "zero_point", "refuse")


def _has_zero_point(x: Value | None) -> TypeGuard[Value]:
    return x is not None and x.quantization is not None and bool(x.quantization.zero_point.any())


def _difference(x: Value, wanted: Quantization, tolerance: float) -> str:
    """The field in which the quantisation of `x` is not the one wanted, if any."""
    given: Any = x.quantization
    comparable = given.per_tensor or wanted.per_tensor or given.scale.shape == wanted.scale.shape
    if not (comparable and (abs(given.scale - wanted.scale) <= tolerance * abs(wanted.scale)).all()):
        return "scale"
    return "zero_point" if (given.zero_point != wanted.zero_point).any() else ""


def _in_float32(node: Node) -> list[Node]:
    def real(x: Any, wanted: bool) -> Any:
        return Value(TensorType(np.float32, x.shape), f"{x.name}/real") if wanted else x

    op = node.op.removeprefix("tflite.")
    has_bias = op in WEIGHTED or op.endswith(RECURRENT)  # elsewhere, a wide integer is an index or a size
    inputs = [real(x, x is not None and bool(x.quantization) and (has_bias or is_quantized(x))) for x in node.inputs]
    outputs = [real(y, is_quantized(y)) for y in node.outputs]
    return [
        *[Node("tflite.DEQUANTIZE", [x], [new], {}, node.name) for x, new in zip(node.inputs, inputs) if new is not x],
        replace(node, inputs=inputs, outputs=outputs),
        *[Node("tflite.QUANTIZE", [new], [y], {}, node.name) for y, new in zip(node.outputs, outputs) if new is not y],
    ]
