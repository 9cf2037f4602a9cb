"""Float builtins between DEQUANTIZE and QUANTIZE become the same builtins on int8.

A graph means the same before and after, but for rounding. Whatever has no integer kernel stays in float.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from strop.formats.tflite.writing.emit import emit
from strop.formats.writing.driver import needed_nodes
from strop.ir import Graph, Node, Quantization, TensorType, Value
from strop.operators.numbers.quantized import dequantize, parameters
from strop.operators.registry import DECOMPOSITIONS, constant
from strop.operators.replay import compute
from strop.operators.tape import Context, recording


def _builtins(names: str) -> frozenset[str]:
    return frozenset(f"tflite.{name}" for name in names.split())


# These give elements of one operand, or zeros, so they keep its quantisation.
MOVES = _builtins(
    "DEPTH_TO_SPACE EXPAND_DIMS GATHER MAX_POOL_2D MIRROR_PAD PAD PADV2 REDUCE_MAX RESHAPE RESIZE_NEAREST_NEIGHBOR "
    "SLICE SPACE_TO_DEPTH SPLIT SPLIT_V SQUEEZE STRIDED_SLICE TRANSPOSE UNPACK BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND"
)
BLENDS = _builtins("AVERAGE_POOL_2D RESIZE_BILINEAR")  # these keep it too, but round
JOINS = _builtins("CONCATENATION PACK")
# For each layer, the places among its operands of its input, its weights and its bias.
LAYERS = dict.fromkeys(_builtins("CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED"), (0, 1, 2))
LAYERS["tflite.TRANSPOSE_CONV"] = (2, 1, 3)
RESCALING = _builtins("ADD BATCH_MATMUL HARD_SWISH LEAKY_RELU MEAN MUL PRELU SQUARED_DIFFERENCE SUB SUM")
TABLES = _builtins("ELU EXP GELU")  # TFLite Micro has no int8 kernels for these
FIXED_RESULTS = {
    "tflite.LOGISTIC": Quantization(1 / 256, -128),
    "tflite.SOFTMAX": Quantization(1 / 256, -128),
    "tflite.TANH": Quantization(1 / 128, 0),
}
CLAMPS = {"RELU": (0, np.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}


def bounds_of(node: Node) -> tuple[float, float] | None:
    """The interval to which a node holds its first operand, if that is all that it does."""
    if node.op in ("tflite.MAXIMUM", "tflite.MINIMUM"):
        bound = node.inputs[1].data
        if bound is None or bound.size != 1 or bound.ndim > node.inputs[0].rank:
            return None
        return (bound.item(), np.inf) if node.op == "tflite.MAXIMUM" else (-np.inf, bound.item())
    return CLAMPS.get(node.op.removeprefix("tflite."))


def layer_operands(node: Node) -> list[Any]:
    """The input, the weights, and the bias or `None`."""
    return [node.inputs[i] if i < len(node.inputs) else None for i in LAYERS[node.op]]


def fuse_quantization(graph: Graph) -> Graph:
    fusion = _Fusion(graph)
    for node in graph.nodes:
        fusion.visit(node)
    outputs = [fusion.replaced.get(x, x) for x in graph.outputs]
    return replace(graph, outputs=outputs, nodes=needed_nodes(fusion.nodes, outputs))


class _Fusion:
    """Keeps every float node, and adds integer ones beside them. The floats that nothing reads are then dropped."""

    def __init__(self, graph: Graph) -> None:
        self.shared = {x for x, users in graph.users().items() if len(users) > 1} | set(graph.outputs)
        self.nodes: list[Node] = []
        self.replaced: dict[Value, Value] = {}
        self.signed: dict[Value, Value] = {}  # for unsigned bytes, signed ones that mean the same
        self.stored: dict[Value, Value] = {}  # for floats, int8 that mean the same

    def visit(self, node: Node) -> None:
        x = node.inputs[0] if node.inputs else None
        if node.op == "tflite.QUANTIZE" and x is not None and x.dtype == np.float32 and _is_bytes(node.output):
            result = self.signed[node.output] = self.quantized(x, _signed_quantization(node.output), node.name)
            if node.output.dtype == np.int8:
                self.replaced[node.output] = result
                result.name = node.output.name or result.name
            else:
                self.nodes.append(Node(node.op, [result], node.outputs, {}, node.name))
        elif node.op == "tflite.DEQUANTIZE" and x is not None and _is_bytes(x):
            self.stored[node.output] = self.as_signed(x, node.name)
            self.nodes.append(Node(node.op, [self.stored[node.output]], node.outputs, {}, node.name))
        else:
            node.inputs = [self.replaced.get(each, each) for each in node.inputs]
            self.nodes.append(node)
            self.follow_move(node)

    def as_signed(self, x: Value, layer: str) -> Value:
        if x in self.signed or x.dtype == np.int8:
            return self.signed.get(x, x)
        if x.data is not None:
            return constant((x.data ^ 128).view(np.int8), quantization=_signed_quantization(x))
        return self.signed.setdefault(x, self.convert(x, _signed_quantization(x), layer))

    def follow_move(self, node: Node) -> None:
        source = next(iter(_floats(node)), None)
        if node.op in MOVES and source in self.stored and (own := self.stored[source].quantization) and own.per_tensor:
            operands = {x: self.quantized(x, own, node.name) for x in _floats(node)}
            self.stored.update(zip(node.outputs, self.integer(node, operands, own)))

    def quantized(self, x: Value, wanted: Quantization, layer: str) -> Value:
        """`x` as int8 with that quantisation, made in integers if it can be."""
        if x.data is not None:
            steps = np.rint(x.data / wanted.scale.item()) + wanted.zero_point.item()
            return constant(steps.clip(-128, 127).astype(np.int8), quantization=wanted)
        found = self.stored.get(x)
        if found is None and x.producer and len(x.producer.outputs) == 1 and x not in self.shared:
            found = self.fused(x.producer, wanted)
        if found is not None and found.quantization == wanted:
            return found
        return self.convert(x if found is None or found.data is not None else found, wanted, layer)

    def fused(self, node: Node, wanted: Quantization) -> Value | None:
        """The node's result from an integer builtin, with the quantisation that is wanted if it has the choice."""
        bounds = bounds_of(node)
        if bounds and _is_implied(bounds, wanted):
            return self.quantized(node.inputs[0], wanted, node.name)
        if bounds or node.op in MOVES or node.op in JOINS:  # rounding first gives the same
            operands = {x: self.quantized(x, wanted, node.name) for x in _floats(node)}
            return self.integer(node, operands, wanted)[0]
        if node.op in LAYERS:
            return self.layer(node, wanted)
        operands = {x: self.stored[x] for x in _floats(node) if x in self.stored}
        if not operands or len(operands) < len(set(_floats(node))) or not all(map(_has_one_scale, operands.values())):
            return None
        if node.op in RESCALING:
            return self.integer(node, operands, wanted)[0]
        if node.op in TABLES:
            return self.looked_up(node, operands[node.inputs[0]], wanted)
        own = operands[node.inputs[0]].quantization if node.op in BLENDS else FIXED_RESULTS.get(node.op)
        is_fine_enough = own is not None and own.scale.item() <= 2 * wanted.scale.item()
        return self.integer(node, operands, own)[0] if is_fine_enough else None

    def looked_up(self, node: Node, stored: Value, wanted: Quantization) -> Value:
        every = constant(np.arange(-128, 128), np.int8, stored.quantization)
        (results,) = compute(lambda: [DECOMPOSITIONS[node.op](node, dequantize(every))])
        table, indices = self.quantized(constant(results), wanted, node.name), TensorType(np.int32, stored.shape)
        with recording(Context(layer=node.name)) as tape:
            wide = emit("CAST", [stored], indices, in_data_type="INT8", out_data_type="INT32")
            places = emit("ADD", [wide, constant(128, np.int32)], indices)
            result = emit("GATHER", [table, places], TensorType(np.int8, stored.shape, wanted))
        self.nodes += tape.nodes
        return result

    def layer(self, node: Node, wanted: Quantization) -> Value | None:
        x, weights, bias = layer_operands(node)
        operands: dict[Any, Any] = {x: self.stored.get(x), weights: self.stored.get(weights)}
        if None in operands.values() or operands[weights].data is None or (bias is not None and bias.data is None):
            return None
        own, axis = operands[weights].quantization, 3 if node.op == "tflite.DEPTHWISE_CONV_2D" else 0
        if own.zero_point.any() or own.block_size or not (own.per_tensor or own.axis == axis):
            return None
        if bias is not None:
            unit = Quantization(own.scale * operands[x].quantization.scale)
            steps = np.rint(bias.data.astype(np.float64) / parameters(bias, unit)[0])
            if np.abs(steps).max() >= 2**31:
                return None
            operands[bias] = constant(steps, np.int32, unit)
        return self.integer(node, operands, wanted)[0]

    def integer(self, node: Node, operands: dict[Value, Value], quantization: Quantization | None) -> list[Value]:
        outputs = [Value(TensorType(np.int8, x.shape, quantization), x.name) for x in node.outputs]
        self.nodes.append(Node(node.op, [operands.get(x, x) for x in node.inputs], outputs, node.attrs, node.name))
        return outputs

    def convert(self, x: Value, quantization: Quantization, layer: str) -> Value:
        output = Value(TensorType(np.int8, x.shape, quantization))
        self.nodes.append(Node("tflite.QUANTIZE", [x], [output], {}, layer))
        return output


def _floats(node: Node) -> list[Value]:
    return [x for x in node.inputs if x is not None and x.dtype == np.float32]


def _is_bytes(x: Value) -> bool:
    return x.dtype in (np.int8, np.uint8) and x.quantization is not None


def _has_one_scale(x: Value) -> bool:
    return x.quantization is not None and x.quantization.per_tensor


def _signed_quantization(x: Any) -> Quantization:
    own = x.quantization
    return own if x.dtype == np.int8 else Quantization(own.scale, own.zero_point - 128, own.axis)


def _is_implied(bounds: tuple[float, float], quantization: Quantization) -> bool:
    """Whether saturating to int8 already holds numbers within the bounds."""
    low, high = np.rint(np.array(bounds) / quantization.scale.item()) + quantization.zero_point.item()
    return bool(low <= -128 and high >= 127)
