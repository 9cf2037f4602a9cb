"""Model files to graphs, and back. Each format is a package with `read(data, folder)`."""

from __future__ import annotations

import importlib
from pathlib import Path

from strop.errors import ModelError
from strop.ir import Graph, check_graph
from strop.operators.replay import unknown_operators


def read(data: bytes, folder: Path | None = None, any_operators: bool = False) -> Graph:
    """The graph in a file's bytes. `folder` is where the file lies, for formats that refer to other files."""
    graph = importlib.import_module(f"strop.formats.{detect(data)}").read(data, folder)
    if not any_operators and (missing := unknown_operators(graph)):
        raise ModelError(f"unsupported operators: {', '.join(missing)}")
    check_graph(graph)
    return graph


def detect(data: bytes) -> str:
    if data[4:8] in (b"TFL3", b"CIR0"):
        return "tflite"
    if data[4:8] == b"TOSA":
        return "tosa"
    if data[:1] == b"\x08":
        return "onnx"
    if b"func" in data and b"tosa." in data:
        return "tosa"
    raise ModelError("not a TFLite, Circle, ONNX or TOSA model")
