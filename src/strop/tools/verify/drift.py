"""How far the results of a dynamically quantised model may drift although nothing is wrong.

A float that differs in its last place may quantise to the next step, and later layers amplify that. So the model runs
with the input of every such layer moved one way, and then the other, by the error that a float layer is allowed.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from strop.ir import Graph, Node, TensorType, Value
from strop.operators import primitives as p
from strop.operators.registry import decomposition
from strop.runtime.model import load
from strop.tools.peers import Arrays
from strop.tools.verify.compare import FLOAT_TOLERANCE

NUDGE = "verify.nudge"


def quantized_input(node: Node) -> int | None:
    """The position of the float input that a node quantises by its own range, if there is one."""
    if "DynamicQuantize" in node.op or (node.op.endswith("MatMulNBits") and node.attrs.get("accuracy_level") == 4):
        return 0
    operands = {i: x for i, x in enumerate(node.inputs) if x is not None}
    if not any(x.quantization and x.data is not None for x in operands.values()):
        return None
    return next((i for i, x in operands.items() if x.dtype.kind == "f" and x.data is None), None)


def is_dynamic(graph: Graph) -> bool:
    return any(quantized_input(node) is not None for node in graph.nodes)


def nudged_results(graph: Graph, calls: Sequence[Arrays], options: dict[str, Any]) -> list[list[list[np.ndarray]]]:
    """The outputs of each call with the inputs moved one way, and those with them moved the other."""
    model, found = load(_with_nudges(graph), **options), []
    for share in (FLOAT_TOLERANCE, -FLOAT_TOLERANCE):
        model.reset()
        found.append([model.run(*inputs, share) for inputs in calls])
    return found


def _with_nudges(graph: Graph) -> Graph:
    """The graph with one more input: the share of its range by which each tensor is moved."""
    share, nodes = Value(TensorType(np.float32, ()), NUDGE), []
    made: dict[Value, Value] = {}
    for node in graph.nodes:
        inputs = [made.get(x, x) for x in node.inputs]
        if (i := quantized_input(node)) is not None:
            nodes.append(Node(NUDGE, [inputs[i], share], [Value(inputs[i].type)], name=node.name))
            inputs[i] = nodes[-1].output
        made.update({x: Value(x.type, x.name, index=x.index) for x in node.outputs})
        nodes.append(replace(node, inputs=inputs, outputs=[made[x] for x in node.outputs]))
    outputs = [made.get(x, x) for x in graph.outputs]
    return Graph([*graph.inputs, share], outputs, nodes, usual=graph.usual, metadata=graph.metadata)


@decomposition(NUDGE)
def _nudge(node: Node, x: Value, share: Value) -> Value:
    """Move each element by a share of the tensor's range.

    Elements move either way, by a hash of their place: a common offset would add up in the next sum.
    """
    up = p.reshape(p.iota(x.size, np.uint32) * 2654435761 >> 31, x.shape) > 0
    reach = (p.reduce(x, "max") - p.reduce(x, "min")) * p.cast(share, x.dtype)
    return x + p.where(up, reach, -reach)
