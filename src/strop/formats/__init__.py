"""Model files to graphs, and back. Each format is a package with `read(data, folder)`."""

from __future__ import annotations

import importlib
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from strop.errors import InputError, ModelError
from strop.files import write_whole
from strop.ir import Expr, Graph, check_graph
from strop.storage.external import Folder

IDENTIFIERS = {b"TFL3": "tflite", b"CIR0": "tflite", b"TOSA": "tosa"}
# The tags of a ModelProto's fields. Nearly every writer starts with ir_version, but the order is free.
ONNX_START = re.compile(rb"[\x08\x12\x1a\x22\x28\x32\x3a\x42\x72]|[\xa2\xca\xd2]\x01")
# A zip archive whose first member is one that `torch.export.save` writes, and `torch.save` does not.
PT2_START = re.compile(
    rb"(?s)PK\x03\x04.{26}[^/\x00]{0,255}/(data/(weights|constants|aotinductor|sample_inputs)/|models/|extra/|archive_)"
)
BINARY = re.compile(rb"[\x00-\x08\x0e-\x1f]")
MISTAKES = {
    rb"\s*\Z": "it is empty",
    rb"version https://git-lfs": "it is a Git LFS pointer; fetch the model itself with `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)": "it is an HTML or XML page; download the raw file instead",
    rb"(?s).{0,4}PK\x03\x04": "it is a zip archive; unpack it, or export it first if it is a PyTorch or Keras model",
    rb"\x1f\x8b": "it is compressed with gzip; unpack it",
    rb"(?s).{257}ustar": "it is a tar archive; unpack it",
    rb"\x89HDF": "it is a Keras HDF5 model; convert it to TFLite or ONNX",
    rb"\x80[\x02-\x05]": "it is a Python pickle; export the model to ONNX",
    rb"GGUF": "it is a GGUF file",
    rb"(?s).{4}ORTM": "it is in ONNX Runtime's own format; use the .onnx file that it was made from",
    rb'(?s).{4}\x00{4}\{"': "it is a safetensors file, which has weights but no graph",
    rb"ML\xefR": "it is MLIR bytecode; print it as text with `mlir-opt`",
    rb"\x93NUMPY|\x89PNG|\xff\xd8\xff|RIFF": "it is an array, an image or a sound; the model comes before its inputs",
}
TOSA_SUFFIXES = (".tosa", ".mlir")
SUFFIXES = (".tflite", ".circle", *TOSA_SUFFIXES)


def read(data: bytes | memoryview, folder: Folder | None = None, any_operators: bool = False) -> Graph:
    """The graph in a file's bytes. `folder` has the other files that it refers to."""
    return checked(_package(detect(data)).read(data, folder), any_operators)


def checked(graph: Graph, any_operators: bool = False) -> Graph:
    """`graph`, if it is well formed and strop knows all of its operators."""
    from strop.operators.replay import unknown_operators

    entries = [graph, *[entry for entry in graph.entries.values() if entry.nodes is not graph.nodes]]
    if not any_operators and (missing := sorted({op for entry in entries for op in unknown_operators(entry)})):
        raise ModelError(
            "; ".join([f"unsupported operators: {', '.join(missing)}", *graph.metadata.get("remedies", ())])
        )
    for entry in entries:
        check_graph(entry)
    return graph


def detect(data: bytes | memoryview) -> str:
    """The package that reads these bytes: "tflite" (for Circle too), "onnx", "tosa" or "aten" (for .pt2)."""
    if name := IDENTIFIERS.get(bytes(data[4:8])):
        return name
    if PT2_START.match(data):
        return "aten"
    for pattern, mistake in MISTAKES.items():
        if re.match(pattern, data):
            raise ModelError(f"not a model: {mistake}")
    if ONNX_START.match(data) and BINARY.search(data):
        return "onnx"
    if re.search(rb'\bfunc(\s+(\w+\s+)?@|")', data):
        return "tosa"
    raise ModelError("not a TFLite, Circle, ONNX, TOSA or .pt2 model")


def save(model: Any, path: str | os.PathLike[str], rounding: str = "reference") -> None:
    """Write a `Graph` or a `Model` as .tflite, .circle, .tosa or .mlir, by the path's extension.

    Sizes that `load` was given in `shapes` are written in place of the graph's symbols. `rounding` says which
    integer results quantised layers are to give where they are written as other operators.
    """
    if (suffix := Path(path).suffix.lower()) not in SUFFIXES:
        raise InputError(f"cannot tell a format from {os.fspath(path)!r}: end it in one of {', '.join(SUFFIXES)}")
    graph = getattr(model, "graph", model)
    if not isinstance(graph, Graph):
        raise InputError(f"expected a Graph or a Model to save, not {type(model).__name__}")
    pairs = [pair for old, new in zip(graph.inputs, model.inputs) for pair in zip(old.shape, new.shape)]
    fixed = {dim.name: size for dim, size in pairs if isinstance(dim, Expr) and dim.name and isinstance(size, int)}
    graph = replace(graph, usual=graph.usual | fixed)
    if suffix in TOSA_SUFFIXES:
        write_whole(path, _package("tosa").write(graph, text=suffix == ".mlir", rounding=rounding))
    else:
        write_whole(path, _package("tflite").write(graph, circle=suffix == ".circle", rounding=rounding))


def _package(name: str) -> Any:
    return importlib.import_module(f"strop.formats.{name}")
