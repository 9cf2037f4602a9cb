"""The ONNX format."""

from __future__ import annotations

from strop.errors import ModelError
from strop.formats.onnx import operators
from strop.formats.onnx.containers import CONTAINER, box_containers
from strop.formats.onnx.reader import read_model
from strop.ir import UNKNOWN, Graph
from strop.storage.external import Folder

PLAIN = {"inputs": ("tensor", "map"), "outputs": ("tensor", "seq(map", "unknown")}


def read(data: bytes, folder: Folder | None = None) -> Graph:
    graph = read_model(data, folder)
    for side in ("inputs", "outputs"):
        for declared in graph.metadata[side]:
            if not (declared["type"].startswith(PLAIN[side]) or CONTAINER.fullmatch(declared["type"])):
                raise ModelError(f"{declared['name']!r} has the type {declared['type']}, which is not supported")
    box_containers(graph)
    if untyped := [value.name for value in graph.inputs if value.type == UNKNOWN]:
        raise ModelError(f"the inputs {untyped} have no element type")
    return graph
