"""The layers at which any quantised model leaves its float original, matched by their tensors' names."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from strop.formats.tflite.writing.from_onnx import PAIR
from strop.ir import Graph, Node, Value
from strop.quantizer.assembly import BALANCED
from strop.tools.quantize.compare import ErrorSums, LayerLoss, Runner
from strop.tools.quantize.samples import Sample

# A quantiser may give no codes to values that these ignore, so their inputs are not compared.
SATURATING = {"Relu", "Clip", "HardSwish", "HardSigmoid", "Sigmoid", "Tanh", "Gelu"}
SATURATING |= {"RELU", "RELU6", "HARD_SWISH", "LOGISTIC", "TANH", "GELU"}


class Result(NamedTuple):
    """A node's result, and what its readers get: in ONNX, the tensor after it is quantised and dequantised."""

    computed: Value
    read: Value


@dataclass
class BalancedSums:
    """For a tensor whose channels, which are first or last, have unknown factors: the error under the best ones."""

    products: dict[int, Any] = field(default_factory=lambda: {1: 0, -1: 0})
    signal: float = 0

    def add(self, found: np.ndarray, wanted: np.ndarray) -> None:
        terms = np.stack([found * found, found * wanted], dtype=np.float64).reshape(2, *np.atleast_2d(found).shape)
        self.signal += np.square(wanted, dtype=np.float64).sum()
        for axis, total in self.products.items():
            by_channel = np.moveaxis(terms, axis + (axis > 0), 1)
            sums = by_channel.reshape(*by_channel.shape[:2], -1).sum(2)
            self.products[axis] = total + sums if np.shape(total) in ((), sums.shape) else np.zeros((2, 0))

    @property
    def error(self) -> float:
        explained = max(np.sum(cross**2 / np.maximum(own, 1e-300)) for own, cross in self.products.values())
        return math.sqrt(max(1 - explained / self.signal, 0))


def compare_layers(quantized: Runner, original: Runner, samples: Iterable[Sample]) -> list[LayerLoss]:
    """A layer adds what the error of its result has beyond that of its inputs."""
    graph = quantized.model.graph
    results, users, theirs = _results_by_name(graph), graph.users(), _results_by_name(original.model.graph)
    names = {
        result: name
        for name, result in results.items()
        if name.removesuffix(BALANCED) in theirs and not _is_saturated(result.read, users)
    }
    measured = _errors(quantized, original, {x.read: name for x, name in names.items()}, theirs, samples)
    by_value = {x.read: x for x in names}
    errors: dict[Value | None, float] = {}
    layers = []
    for node in graph.nodes:
        before = max((errors.get(x, 0.0) for x in node.inputs), default=0.0)
        for x in node.outputs:
            errors[x] = measured.get(x, before)
            if x in measured:
                result, added = by_value[x], math.sqrt(max(errors[x] ** 2 - before**2, 0))
                kind = x.dtype.name if x.quantization else "float32" if x is result.computed else "int8"
                layers.append(LayerLoss(names[result].removesuffix(BALANCED), _op_of(result), kind, added, errors[x]))
    return layers


def _errors(
    quantized: Runner, original: Runner, names: dict[Value, str], theirs: dict[str, Result], samples: Iterable[Sample]
) -> dict[Value, float]:
    sums: dict[Value, Any] = {
        x: BalancedSums() if name.endswith(BALANCED) else ErrorSums() for x, name in names.items()
    }
    wanted = [theirs[name.removesuffix(BALANCED)].read for name in names.values()]
    for sample in samples if names else ():
        ours = quantized.run(sample, list(names))[len(quantized.outputs) :]
        for total, a, b in zip(sums.values(), ours, original.run(sample, wanted)[len(original.outputs) :]):
            if b.dtype.kind == "f" and a.shape == b.shape:  # else sizes and indices, or a name used anew
                total.add(a, b)
    return {x: total.error for x, total in sums.items() if total.signal}


def _results_by_name(graph: Graph) -> dict[str, Result]:
    found = {x.name: Result(x, x) for node in graph.nodes for x in node.outputs if x.name}
    for node in graph.nodes:
        if node.op == PAIR[1] and (first := node.inputs[0].producer) and first.op == PAIR[0]:
            for name in {first.inputs[0].name, node.output.name} & found.keys():
                found[name] = Result(first.inputs[0], node.output)
    return found


def _is_saturated(x: Value, users: dict[Value, list[Node]]) -> bool:
    """Whether only an activation reads it, perhaps after its channels' factors are taken off."""
    for _ in range(3):
        if len(users[x]) != 1:
            return _is_swish(users[x])
        op = users[x][0].op.rpartition(".")[2]
        is_constant_factor = op in ("Mul", "MUL") and users[x][0].inputs[1].data is not None
        if not (is_constant_factor or op == "DEQUANTIZE"):
            return op in SATURATING
        x = users[x][0].output
    return False


def _is_swish(readers: list[Node]) -> bool:
    gates = [node.output for node in readers if node.op in ("onnx.Sigmoid", "tflite.LOGISTIC")]
    return len(readers) == 2 and len(gates) == 1 and any(node.op in ("onnx.Mul", "tflite.MUL") for node in readers)


def _op_of(result: Result) -> str:
    """The operator of the layer that gives a result, before any clamp."""
    node = result.computed.producer
    while node and node.op in ("onnx.Relu", "onnx.Clip") and node.inputs[0].op not in (None, *PAIR):
        node = node.inputs[0].producer
    return node.op.rpartition(".")[2] if node else "input"
