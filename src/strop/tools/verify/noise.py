"""Random operators. Another runtime draws other numbers, so it is given strop's in place of its own."""

from __future__ import annotations

from strop.ir import Graph, Node, Value

ONNX = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")
TFLITE = ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL")


def is_random(node: Node) -> bool:
    """Whether the format's own runtime draws other numbers here than strop."""
    format, _, op = node.op.partition(".")
    if format == "tflite":
        return op in TFLITE and not (node.attrs["seed"] or node.attrs["seed2"])
    if node.op == "onnx.Dropout" and len(node.inputs) > 2:
        training = node.inputs[2].data
        return training is None or bool(training)
    return format == "onnx" and op in ONNX


def shared_draws(graph: Graph) -> list[Value]:
    """The random tensors that can be made inputs of the file. One inside a subgraph or a function cannot."""
    drawn = [node.output for node in graph.nodes if node.op.removeprefix("onnx.") in ONNX]
    return [value for value in drawn if not value.name.startswith(tuple(graph.metadata.get("calls", ())))]


def unshared_draw(graph: Graph) -> Node | None:
    """A random node whose numbers no other runtime can be given, if there is one."""
    shared = {value.producer for value in shared_draws(graph)}
    return next((node for node in graph.walk() if is_random(node) and node not in shared), None)
