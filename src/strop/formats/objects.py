"""Models that are objects of other libraries, as the bytes of an ONNX file."""

from __future__ import annotations

import logging
import sys
import warnings
from typing import Any

from strop.errors import InputError, ModelError, StropError

OPSET = 23  # the first with attention as one operator


def onnx_bytes(model: Any) -> bytes:
    """For an `onnx.ModelProto`, or PyTorch's `ONNXProgram` or `ExportedProgram`."""
    if _is(model, "torch.export", "ExportedProgram"):
        model = export_onnx(model)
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


def export_onnx(program: Any) -> Any:
    """An `ONNXProgram` for an `ExportedProgram`, by PyTorch's own exporter."""
    import torch

    logging.getLogger("torch.onnx._internal.exporter._registration").addFilter(_is_news)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of PyTorch's calls to itself
            exported = torch.onnx.export(program, dynamo=True, opset_version=OPSET, optimize=False, verbose=False)
    except ImportError as error:
        raise StropError(f"PyTorch's exporter needs {error.name}: install strop's `torch` extra") from error
    except torch.onnx.OnnxExporterError as error:
        raise ModelError(f"PyTorch cannot export it to ONNX: {error.__cause__ or error}") from error
    signature = exported.exported_program.graph_signature
    if changed := [*signature.buffers_to_mutate.values(), *signature.user_inputs_to_mutate.values()]:
        raise ModelError(f"it changes {', '.join(changed)} in place, which an ONNX model cannot")
    return exported


def _is_news(record: logging.LogRecord) -> bool:
    """Every export says four times that torchvision is not installed."""
    return "torchvision is not installed" not in record.getMessage()


def _is(model: Any, module: str, name: str) -> bool:
    """An object's library has been imported, so none need be here."""
    return module in sys.modules and isinstance(model, getattr(sys.modules[module], name))
