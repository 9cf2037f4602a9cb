"""Whether a converter has baked a batch of 1 into a model's constants."""

from __future__ import annotations

from strop.formats.tflite.records import CUSTOM
from strop.ir import Graph, Node, Value


def has_fixed_batch(graph: Graph) -> bool:
    """Whether the inputs lead with 1, and some node would fail or mix up samples if they led with more."""
    if not all(x.rank > 1 and graph.usual.get(str(x.shape[0]), x.shape[0]) == 1 for x in graph.inputs):
        return False
    declared_open, varying = any(x.shape[0] != 1 for x in graph.inputs), set(graph.inputs)
    for node in graph.nodes:
        if not varying.isdisjoint(node.inputs) and node.op != "tflite.SHAPE":
            if _needs_one(node, declared_open):
                return True
            varying.update(node.outputs)
    return False


def _numbers(node: Node, position: int) -> list[int]:
    x: Value | None = node.inputs[position] if position < len(node.inputs) else None
    return [] if x is None or x.data is None else x.data.ravel().tolist()


def _needs_one(node: Node, declared_open: bool) -> bool:
    """Whether the node needs a batch of 1.

    Where the file says that the first axis may vary, only a node that would fail counts.
    """
    match node.op.removeprefix("tflite."):
        case "RESHAPE":
            computed = len(node.inputs) > 1 and node.inputs[1] is not None and node.inputs[1].data is None
            shape = [] if computed else _numbers(node, 1) or node.attrs["new_shape"] or []
            return bool(shape) and (-1 not in shape or (shape[0] == 1 and not declared_open))
        case "TRANSPOSE_CONV":
            return _numbers(node, 0)[:1] == [1]
        case "SLICE":
            return _numbers(node, 2)[:1] == [1] and not declared_open
        case "STRIDED_SLICE":
            return _numbers(node, 2)[:1] == [1] and not node.attrs["end_mask"] & 1 and not declared_open
    return node.op == f"{CUSTOM}TFLite_Detection_PostProcess"
