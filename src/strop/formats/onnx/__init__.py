"""The ONNX format."""

from __future__ import annotations

from strop.errors import ModelError
from strop.formats.onnx import operators
from strop.formats.onnx.reader import read_model
from strop.ir import UNKNOWN, Graph
from strop.storage.external import Folder

PLAIN = {"inputs": ("tensor", "map"), "outputs": ("tensor", "seq(map", "unknown")}


def read(data: bytes, folder: Folder | None = None) -> Graph:
    graph = read_model(data, folder)
    for kind in ("inputs", "outputs"):
        for declared in graph.metadata[kind]:
            if not declared["type"].startswith(PLAIN[kind]):
                raise ModelError(
                    f"{declared['name']!r} has type {declared['type']}, but a model's {kind} must be tensors or maps; "
                    "strop.compat.onnx_backend takes sequences and optionals too"
                )
    if untyped := [value.name for value in graph.inputs if value.type == UNKNOWN]:
        raise ModelError(f"the inputs {untyped} have no element type")
    return graph
