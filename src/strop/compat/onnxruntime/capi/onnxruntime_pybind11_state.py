"""ONNX Runtime's exceptions, each of which is also one of strop's, and another way to its other names."""

import sys
from typing import Any

from strop.compat.onnxruntime import tooling
from strop.errors import InputError, ModelError, StropError


class InvalidArgument(InputError):
    """An input, or the name of an output, does not suit the model."""


class NoSuchFile(ModelError):
    """The model's file does not exist."""


class InvalidProtobuf(ModelError):
    """The file is not an ONNX model."""


class Fail(StropError):
    """Any other failure."""


class InvalidGraph(Fail, ModelError):
    """The model is inconsistent or unsupported."""


# ONNX Runtime tells these apart by which of its layers noticed; a script that catches any of them means the same.
NotImplemented = InvalidGraph
RuntimeException = EPFail = EngineError = ModelLoaded = NoModel = NotFound = Fail


def __getattr__(name: str) -> Any:
    if not name.startswith("__"):
        if hasattr(package := sys.modules["strop.compat.onnxruntime"], name):
            return getattr(package, name)
        if hasattr(binary := tooling.binary(), name):
            return getattr(binary, name)
    raise AttributeError(f"strop's stand-in for ONNX Runtime has no {name!r}")
