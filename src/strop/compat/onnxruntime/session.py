"""`InferenceSession`: a `Model` with ONNX Runtime's methods."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from threading import Thread
from typing import Any

import numpy as np

from strop.compat.onnxruntime import tooling
from strop.compat.onnxruntime.binding import IOBinding
from strop.compat.onnxruntime.capi import onnxruntime_pybind11_state as errors
from strop.compat.onnxruntime.environment import PROVIDER, OrtMemoryInfo
from strop.compat.onnxruntime.network import Network
from strop.compat.onnxruntime.options import RunOptions, SessionOptions
from strop.compat.onnxruntime.values import OrtValue, type_name
from strop.errors import StropError
from strop.runtime.binding import Spec
from strop.runtime.model import Model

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
    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: Any = None,
        **more: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"Unable to load from type '{type(path_or_bytes)}'")
        self._file = file = os.fspath(path_or_bytes)
        self._model_path = file if isinstance(file, str) else None
        self._model_bytes = file if isinstance(file, bytes) else None
        if self._model_bytes is None and not os.path.isfile(file):
            raise errors.NoSuchFile(f"there is no file {file!r}")
        self._sess_options = options = sess_options or SessionOptions()
        self._providers = [PROVIDER]
        self.set_providers(providers or options._providers)
        if options.optimized_model_filepath and (binary := tooling.binary()):
            tooling.write_optimized(binary, file, options, more.get("disabled_optimizers"))
            return  # tools make such a session only for its file, so it is compiled on first use
        if options.enable_profiling or options.optimized_model_filepath:
            warnings.warn("strop writes no profile or optimised model here; see `strop profile`", stacklevel=2)
        self._network = Network(file, options)

    @cached_property
    def _network(self) -> Network:
        return Network(self._file, self._sess_options)

    @cached_property
    def model(self) -> Model:
        """The strop model underneath."""
        return self._network.model

    @cached_property
    def _inputs_meta(self) -> list[NodeArg]:
        return self._arguments("inputs", self.model.inputs)

    @cached_property
    def _outputs_meta(self) -> list[NodeArg]:
        return self._arguments("outputs", self.model.outputs)

    def _arguments(self, kind: str, specs: Sequence[Spec]) -> list[NodeArg]:
        return [_argument(*pair, self._sess_options._dimensions) for pair in zip(self.model.metadata[kind], specs)]

    def run(
        self, output_names: Names, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[np.ndarray]:
        if run_options is not None:
            _check(run_options)
        return self._network.run(output_names, input_feed)

    def run_with_ort_values(
        self, output_names: Names, input_dict_ort_values: Mapping[str, OrtValue], run_options: RunOptions | None = None
    ) -> list[OrtValue]:
        feed = {name: value.numpy() for name, value in input_dict_ort_values.items()}
        return [OrtValue(array) for array in self.run(output_names, feed, run_options)]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if run_options is not None:
            _check(run_options)
        if not (outputs := iobinding.outputs):
            raise errors.InvalidArgument("no output is bound")
        iobinding.results = self._network.run(list(outputs), iobinding.inputs, list(outputs.values()))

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

    create_ortvalue_from_shape_and_type = OrtValue.ortvalue_from_shape_and_type

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [NodeArg(**declared) for declared in self.model.metadata["overridable"]]

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        return [OrtMemoryInfo() for _ in self.get_inputs()]

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        return [OrtMemoryInfo() for _ in self.get_outputs()]

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(*[self.model.metadata[field.name] for field in fields(ModelMetadata)])

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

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

    def end_profiling(self) -> str:
        """The name of the profile, of which there is none."""
        return ""


def _check(options: RunOptions) -> None:
    if options.terminate:
        raise errors.Fail("the run options ask to terminate")


def _argument(declared: Mapping[str, Any], spec: Spec, overrides: Mapping[str, int]) -> NodeArg:
    """What the file declares, with the sizes that the graph or the options fix."""
    shape = declared["shape"] or [None] * len(spec.shape)
    if "map(" in declared["type"]:
        shape = []
    elif len(shape) == len(spec.shape):
        shape = [found if isinstance(found, int) else dim for dim, found in zip(shape, spec.shape)]
    type = type_name(spec.dtype) if declared["type"] == "unknown" else declared["type"]
    return NodeArg(spec.name, type, [overrides.get(dim, dim) for dim in shape])
