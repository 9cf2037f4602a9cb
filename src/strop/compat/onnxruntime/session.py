"""`InferenceSession`: a `Model` with ONNX Runtime's methods."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from threading import Thread
from typing import Any

import numpy as np

from strop.compat.onnxruntime.capi import onnxruntime_pybind11_state as errors
from strop.compat.onnxruntime.options import RunOptions, SessionOptions
from strop.compat.onnxruntime.values import IOBinding, OrtValue, type_name
from strop.errors import InputError, ModelError, StropError
from strop.formats.folder import Folder
from strop.runtime.binding import Spec
from strop.runtime.model import Model, load
from strop.runtime.source import Source

PROVIDER = "CPUExecutionProvider"
Names = Sequence[str] | None
Providers = Sequence[str | tuple[str, Any]] | None


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    custom_metadata_map: dict[str, str]
    description: str
    domain: str
    graph_description: str
    graph_name: str
    producer_name: str
    version: int


class InferenceSession:
    """`model` is the strop model underneath."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: Any = None,
        **unused: Any,
    ) -> None:
        self._options = options = sess_options or SessionOptions()
        if options.enable_profiling or options.optimized_model_filepath:
            warnings.warn("strop writes no profile or optimised model here; see `strop profile`", stacklevel=2)
        self.set_providers(providers)
        self.model = _load(path_or_bytes, options)
        self._inputs, self._outputs = (
            [_argument(*pair, options._dimensions) for pair in zip(self.model.metadata[kind], specs)]
            for kind, specs in (("inputs", self.model.inputs), ("outputs", self.model.outputs))
        )
        self._feeds, self._names = ([each.name for each in group] for group in (self._inputs, self._outputs))
        self._positions = {name: i for i, name in enumerate(self._names)}

    def run(
        self, output_names: Names, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[np.ndarray]:
        if run_options is not None and run_options.terminate:
            raise errors.Fail("the run options ask to terminate")
        try:
            arrays = [input_feed[name] for name in self._feeds]  # positional inputs take the model's shortest way in
        except KeyError:
            missing = [name for name in self._feeds if name not in input_feed]
            raise ValueError(f"Required inputs ({missing}) are missing from input feed ({list(input_feed)})") from None
        if len(input_feed) > len(arrays):
            raise errors.InvalidArgument(f"Invalid input name among {list(input_feed)}; the inputs are {self._feeds}")
        try:
            results = self.model.run(*arrays)
        except InputError as error:
            raise errors.InvalidArgument(str(error)) from error
        if not output_names or output_names == self._names:
            return results
        try:
            return [results[self._positions[name]] for name in output_names]
        except KeyError as error:
            raise errors.InvalidArgument(f"Invalid output name: {error}; the outputs are {self._names}") from None

    def run_with_ort_values(
        self, output_names: Names, input_dict_ort_values: Mapping[str, OrtValue], run_options: RunOptions | None = None
    ) -> list[OrtValue]:
        return [OrtValue(array) for array in self.run(output_names, input_dict_ort_values, run_options)]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        iobinding.receive(self.run(list(iobinding.outputs), iobinding.inputs, run_options))

    def run_async(
        self,
        output_names: Names,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[np.ndarray], Any, str], None],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Call `callback(results, user_data, error text)` from another thread."""

        def work() -> None:
            try:
                results, problem = self.run(output_names, input_feed, run_options), ""
            except (StropError, ValueError) as error:
                results, problem = [], str(error)
            callback(results, user_data, problem)

        Thread(target=work).start()

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs

    def get_overridable_initializers(self) -> list[NodeArg]:
        """None: initializers are compiled into the code."""
        return []

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(*[self.model.metadata[field.name] for field in fields(ModelMetadata)])

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(self, providers: Providers = None, provider_options: Any = None) -> None:
        for provider in providers or ():
            if (name := provider if isinstance(provider, str) else provider[0]) != PROVIDER:
                warnings.warn(f"provider {name!r} is not available; strop runs on the CPU", stacklevel=3)

    def disable_fallback(self) -> None:
        """There is one provider, and so nothing to fall back to."""

    enable_fallback = disable_fallback


def _load(source: Any, options: SessionOptions) -> Model:
    if not isinstance(source, str | bytes | os.PathLike):
        raise TypeError(f"Unable to load from type '{type(source)}'")
    if not isinstance(source, bytes) and not os.path.isfile(source):
        raise errors.NoSuchFile(f"there is no file {os.fspath(source)!r}")
    try:
        opened = Source.open(source)
        if folder := options._entries.get("session.model_external_initializers_file_folder_path"):
            opened.folder = Folder(Path(folder))
        model = load(opened, threads=options.intra_op_num_threads or None)
    except ModelError as error:
        readable = _is_onnx(source if isinstance(source, bytes) else Path(source).read_bytes())
        raise (errors.InvalidGraph if readable else errors.InvalidProtobuf)(str(error)) from error
    if model.metadata.get("format") != "onnx":
        raise errors.InvalidProtobuf("this is not an ONNX model; strop.load runs it")
    return model


def _is_onnx(data: bytes) -> bool:
    from strop.formats.onnx.protobuf import parse

    try:
        return parse(memoryview(data), "Model").graph is not None
    except ModelError:
        return False


def _argument(declared: Mapping[str, Any], spec: Spec, overrides: Mapping[str, int]) -> NodeArg:
    """What the file declares, with the sizes that the graph or the options fix."""
    shape = declared["shape"] or [None] * len(spec.shape)
    if len(shape) == len(spec.shape):
        shape = [found if isinstance(found, int) else dim for dim, found in zip(shape, spec.shape)]
    type = type_name(spec.dtype) if declared["type"] == "unknown" else declared["type"]
    return NodeArg(spec.name, type, [overrides.get(dim, dim) for dim in shape])
