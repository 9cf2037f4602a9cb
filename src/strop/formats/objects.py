"""Models that are objects of other libraries, as a graph or the bytes of a file."""

from __future__ import annotations

import sys
from typing import Any

from strop.errors import InputError, ModelError
from strop.ir import Graph


def content_of(model: Any) -> Graph | bytes:
    """For an `onnx.ModelProto`, or PyTorch's `ONNXProgram` or `ExportedProgram`."""
    if _is(model, "torch.export", "ExportedProgram"):
        from strop.formats.aten.fx import read_exported

        return read_exported(model)
    if _is(model, "torch.onnx", "ONNXProgram"):
        model = model.model_proto
    if not _is(model, "onnx", "ModelProto"):
        kinds = "a path, the bytes of a file, a Graph, a ModelProto, an ONNXProgram or an ExportedProgram"
        raise InputError(f"a model is {kinds}, not a {type(model).__name__}")
    from google.protobuf.message import EncodeError

    try:
        return model.SerializeToString()
    except (EncodeError, ValueError) as error:
        raise ModelError(f"a model of over 2 GB must be saved with external data and loaded by path: {error}") from None


def _is(model: Any, module: str, name: str) -> bool:
    """An object's library has been imported, so none need be here."""
    return module in sys.modules and isinstance(model, getattr(sys.modules[module], name))
