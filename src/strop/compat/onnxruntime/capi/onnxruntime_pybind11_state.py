"""ONNX Runtime's exceptions. Each is also one of strop's."""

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
RuntimeException = EPFail = Fail
