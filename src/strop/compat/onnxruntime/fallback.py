"""A model that strop cannot run, on the installed ONNX Runtime."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, NoReturn

from strop.compat.onnxruntime import tooling
from strop.compat.onnxruntime.capi import onnxruntime_pybind11_state as errors
from strop.compat.onnxruntime.description import Description, ModelMetadata, NodeArg
from strop.compat.onnxruntime.network import Out
from strop.compat.onnxruntime.options import SessionOptions
from strop.compat.onnxruntime.values import OrtValue


class OriginalNetwork:
    """ONNX Runtime's session behind the interface of a `Network`."""

    def __init__(self, file: str | bytes, options: SessionOptions, **more: Any) -> None:
        self._session = session = tooling.original_session(file, options, **more)
        sides = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
        inputs, outputs, overridable = ([NodeArg(x.name, x.type, x.shape) for x in side] for side in sides)
        metadata = ModelMetadata(*[getattr(session.get_modelmeta(), field.name) for field in fields(ModelMetadata)])
        self.description = Description(inputs, outputs, overridable, metadata)

    @property
    def model(self) -> NoReturn:
        raise errors.Fail("ONNX Runtime runs this session, so it has no strop model")

    def run(self, names: Sequence[str] | None, feed: Mapping[str, Any], out: Out = None) -> list[Any]:
        arrays = {name: item.numpy() if isinstance(item, OrtValue) else item for name, item in feed.items()}
        try:
            results = self._session.run(names, arrays)
        except Exception as error:  # the program catches the stand-in's class of the same name
            if ours := vars(errors).get(type(error).__name__):
                raise ours(str(error)) from error
            raise
        for i, bound in enumerate(out or ()):
            if bound is not None:
                OrtValue(bound).update_inplace(results[i])
                results[i] = bound
        return results
