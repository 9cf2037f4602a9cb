"""Any graph as a graph of builtins, so that it can be written.

Nodes that match a builtin become that builtin. The rest are decomposed, and each primitive is then rewritten, as
builtins or as simpler primitives, until only builtins are left.
"""

from __future__ import annotations

from collections.abc import Container

from strop.errors import ModelError
from strop.formats.tflite.translation import control, elementwise, layers, movement
from strop.formats.tflite.translation.composites import keep_builtins
from strop.formats.tflite.translation.emit import as_builtins, copy
from strop.formats.tflite.translation.layouts import sink_transposes
from strop.ir import Graph, NeedsFacts, Value
from strop.operators.primitives import NeedsCut
from strop.operators.replay import call, substitute
from strop.operators.tape import Context, Rounding, recording


def translate(graph: Graph, builtins: Container[str], rounding: Rounding) -> Graph:
    inputs = [Value(substitute(x.type, graph.usual), x.name) for x in graph.inputs]
    if unranked := [x.name for x in inputs if not x.type.ranked]:
        raise ModelError(f"cannot write inputs of unknown rank: {', '.join(unranked)}")
    with recording(Context(rounding, graph.usual)) as tape:
        try:
            primitives = tape.graph(inputs, call(keep_builtins(graph, builtins), inputs))
        except (NeedsFacts, NeedsCut) as error:
            near = f", at or after layer {tape.nodes[-1].name!r}" if tape.nodes else ""
            raise ModelError(
                f"TFLite cannot express a rank, a type or a size that only a run decides{near}; "
                "if the inputs' shapes settle it, save strop.load(model, shapes=...)"
            ) from error
        result = as_builtins(sink_transposes(primitives))
        first = control.initialiser()
    with recording() as tape:
        outputs = list(result.outputs)
        for i, (value, old) in enumerate(zip(outputs, graph.outputs)):
            if value.producer is None or value in outputs[:i]:
                outputs[i] = copy(value)
            outputs[i].name = old.name
    return Graph(result.inputs, outputs, [*first, *result.nodes, *tape.nodes], graph.name)
