"""`InferenceSession`: a `Model` with ONNX Runtime's methods."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from threading import Lock, Thread
from typing import Any

import numpy as np

from strop.compat.onnxruntime import tooling
from strop.compat.onnxruntime.binding import IOBinding
from strop.compat.onnxruntime.capi import onnxruntime_pybind11_state as errors
from strop.compat.onnxruntime.description import ModelMetadata, NodeArg
from strop.compat.onnxruntime.environment import PROVIDER, OrtMemoryInfo
from strop.compat.onnxruntime.fallback import OriginalNetwork
from strop.compat.onnxruntime.network import Network, Out, load_options
from strop.compat.onnxruntime.options import RunOptions, SessionOptions
from strop.compat.onnxruntime.values import OrtValue
from strop.compat.standin import warn_of_fallback
from strop.runtime.model import Model

Names = Sequence[str] | None
Providers = Sequence[str | tuple[str, Any]] | None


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
        self._settings, self._more = load_options(options), more
        self._handover = Lock()
        self._spare: OriginalNetwork | None = None
        if options.optimized_model_filepath and tooling.STAND_IN.has_original:
            tooling.original_session(file, options, writes_file=True, **more)
            return  # tools make such a session only for its file, so it is compiled on first use
        if options.enable_profiling or options.optimized_model_filepath:
            warnings.warn("strop writes no profile or optimised model here; see `strop profile`", stacklevel=2)
        self._network = self._open()

    @cached_property
    def _network(self) -> Network | OriginalNetwork:
        return self._open()

    def _open(self) -> Network | OriginalNetwork:
        try:
            return Network(self._file, self._sess_options, self._settings)
        except Exception as cause:  # a fault of strop's own must not stop the program either
            if not tooling.STAND_IN.fallback:
                raise
            try:
                original = OriginalNetwork(self._file, self._sess_options, **self._more)
            except Exception as refusal:
                cause.add_note(f"ONNX Runtime cannot load it either: {refusal}")
                raise cause from cause.__cause__
            warn_of_fallback("ONNX Runtime", cause)
            return original

    def _run_after(self, cause: Exception, failed: Any, names: Names, feed: Mapping[str, Any], out: Out) -> list[Any]:
        """Try on ONNX Runtime a run that has `failed` on strop. If it works there, so do all later runs."""
        if not (tooling.STAND_IN.fallback and isinstance(failed, Network)):
            raise cause
        with self._handover:
            try:
                self._spare = self._spare or OriginalNetwork(failed.file(), self._sess_options, **self._more)
                results = self._spare.run(names, feed, out)
            except Exception:
                raise cause from cause.__cause__  # the input is at fault, and the session stays on strop
            if self._network is failed:
                self._network = self._spare
                warn_of_fallback("ONNX Runtime", cause)
        return results

    @property
    def model(self) -> Model:
        """The strop model underneath."""
        return self._network.model

    @cached_property
    def _inputs_meta(self) -> list[NodeArg]:
        return self._network.description.inputs

    @cached_property
    def _outputs_meta(self) -> list[NodeArg]:
        return self._network.description.outputs

    def run(
        self, output_names: Names, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[np.ndarray]:
        if run_options is not None:
            _check(run_options)
        network = self._network
        try:
            return network.run(output_names, input_feed)
        except Exception as cause:
            return self._run_after(cause, network, output_names, input_feed, None)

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
        network, names, out = self._network, list(outputs), list(outputs.values())
        try:
            results = network.run(names, iobinding.inputs, out)
        except Exception as cause:
            results = self._run_after(cause, network, names, iobinding.inputs, out)
        iobinding.results = dict(zip(names, results))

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
            except Exception as error:  # or the caller would wait for ever
                results, problem = [], str(error)
            callback(results, user_data, problem)

        Thread(target=work).start()

    create_ortvalue_from_shape_and_type = OrtValue.ortvalue_from_shape_and_type

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._network.description.overridable

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        return [OrtMemoryInfo() for _ in self.get_inputs()]

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        return [OrtMemoryInfo() for _ in self.get_outputs()]

    def get_modelmeta(self) -> ModelMetadata:
        return self._network.description.metadata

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
        """Do nothing. This is ONNX Runtime's fallback between providers, and there is only one."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        """The name of the profile, of which there is none."""
        return ""


def _check(options: RunOptions) -> None:
    if options.terminate:
        raise errors.Fail("the run options ask to terminate")
