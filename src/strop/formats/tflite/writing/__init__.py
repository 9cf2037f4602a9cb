"""Any graph as a graph of builtins, so that it can be written.

Nodes that match a builtin become that builtin. The rest are decomposed, and each primitive is then translated, as
builtins or as simpler primitives, until only builtins are left.
"""

from __future__ import annotations

from collections.abc import Container

from strop.formats.tflite.writing import control, elementwise, from_onnx, layers, movement
from strop.formats.tflite.writing.composites import keep_builtins
from strop.formats.tflite.writing.emit import TFLITE, as_builtins, copy
from strop.formats.tflite.writing.integer import fuse_quantization
from strop.ir import Graph
from strop.operators.tape import Rounding, recording
from strop.passes.layout import sink_layout


def translate(graph: Graph, builtins: Container[str], rounding: Rounding) -> Graph:
    is_qdq = from_onnx.is_plain_qdq(graph)
    decomposed = TFLITE.decompose(keep_builtins(from_onnx.with_pairs(graph) if is_qdq else graph, builtins), rounding)
    primitives = sink_layout(decomposed, keeps_marks=True, elementwise=from_onnx.ELEMENTWISE)
    result = as_builtins(primitives)
    if is_qdq:
        result = fuse_quantization(result)
    with recording() as tape:
        outputs = list(result.outputs)
        for i, (value, old) in enumerate(zip(outputs, graph.outputs)):
            if value.producer is None or value in outputs[:i]:
                outputs[i] = copy(value)
            outputs[i].name = old.name
    return Graph(result.inputs, outputs, [*control.initialiser(primitives), *result.nodes, *tape.nodes], graph.name)
