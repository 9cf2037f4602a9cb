"""`Interpreter` and `SignatureRunner`, with LiteRT's names, results and exception types."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from strop.compat.litert import fallback
from strop.compat.litert.details import operator_details
from strop.compat.litert.options import DEFAULTS
from strop.compat.litert.subgraph import Memory, Sizes, Subgraph
from strop.errors import ModelError
from strop.runtime.model import Model, load
from strop.runtime.source import Source

SHAPES_KEPT = 16


class OpResolverType(enum.Enum):
    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


def load_delegate(library: str, options: Any = None) -> Any:
    """LiteRT's delegate, for a model that falls back to it. Else it fails, so that a script takes its CPU path."""
    if module := fallback.original("interpreter"):
        return module.load_delegate(library, options)
    raise ValueError(f"Failed to load delegate from {library}: strop runs no delegates")


class Interpreter:
    """LiteRT's interpreter, on strop.

    `OpResolverType.BUILTIN_REF` selects reference rounding. Delegates serve only a model that falls back.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Any = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: Any = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        experimental_disable_delegate_clustering: bool = False,
        experimental_default_delegate_latest_features: bool = False,
        experimental_compress_quantization_zero_points: bool = False,
        experimental_disable_delegate_node_fusion: bool = False,
        experimental_force_delegate_node_profiling: bool = False,
    ) -> None:
        resolver = getattr(experimental_op_resolver_type, "name", "")  # LiteRT's own enum will do too
        if resolver not in OpResolverType.__members__:
            raise ValueError(f"Unrecognized passed in op resolver type: {experimental_op_resolver_type}")
        if num_threads is not None and not (isinstance(num_threads, int) and num_threads >= 1):
            raise ValueError(f"num_threads must be an int of at least 1, not {num_threads!r}")
        if bool(model_path) == bool(model_content):
            raise ValueError("Exactly one of `model_path` and `model_content` must be specified.")
        self._compress = experimental_compress_quantization_zero_points
        try:
            self._source = Source.open(os.path.abspath(model_path) if model_path else memoryview(model_content or b""))
        except ModelError as error:
            raise ValueError(str(error)) from error
        self._original = partial(
            fallback.original_interpreter,
            self._source,
            resolver,
            num_threads=num_threads,
            experimental_delegates=experimental_delegates,
            experimental_preserve_all_tensors=experimental_preserve_all_tensors,
        )
        rounding: Any = "reference" if resolver == "BUILTIN_REF" else "fast"
        self._load: Callable[..., Model] = partial(load, threads=num_threads or 1, rounding=rounding, **DEFAULTS)
        self._resized = lru_cache(SHAPES_KEPT)(self._load_resized)
        self._model: Model | None = None
        try:
            self._start(experimental_preserve_all_tensors)
        except Exception as cause:  # a fault of strop's own must not stop the program either
            self._fall_back(cause)

    def _start(self, preserve: bool) -> None:
        try:
            metadata = self._describe()
        except ModelError as error:
            raise ValueError(str(error)) from error
        if metadata.get("format") not in ("tflite", "circle"):
            raise ValueError("The model is not a TFLite or Circle file; use strop.load for other formats")
        self._signatures, self._memory = metadata["signatures"], Memory(metadata["subgraphs"])
        spare = fallback.Spare(self._original, self._signatures)
        self._subgraphs = [
            Subgraph(i, declared, self._memory, partial(self._open, i), preserve, spare)
            for i, declared in enumerate(metadata["subgraphs"])
        ]
        self._main = self._subgraphs[0]
        self._arrays, self._shapes, self._lent = self._main.arrays, self._main.shapes, self._main.lent

    def _fall_back(self, cause: Exception) -> None:
        if not fallback.is_allowed():
            raise cause
        fallback.hand_over(self, cause, self._original)

    def _describe(self) -> dict[str, Any]:
        """Load the model, and return its metadata.

        A sound file that cannot be compiled as declared fails later, in `allocate_tensors`.
        As in LiteRT, so does one with unknown operators, unless LiteRT is to take all of it now.
        """
        try:
            self._model = self._load(self._source)
        except ModelError:
            return self._source.read(any_operators=not fallback.is_allowed()).metadata
        return self._model.metadata

    def _open(self, subgraph: int, shapes: tuple[Sizes, ...]) -> Model:
        key = next((key for key, each in self._signatures.items() if subgraph and each["subgraph"] == subgraph), None)
        if subgraph and key is None:
            raise ModelError(f"subgraph {subgraph} is not a signature")
        model = self._model.entry(key) if self._model and key is not None else self._model
        if model and all(map(_allows, model.inputs, shapes)):
            return model
        return self._resized(key, shapes)

    def _load_resized(self, key: str | None, shapes: tuple[Sizes, ...]) -> Model:
        graph = self._source.read()
        graph = graph if key is None else graph.entries[key]
        named = {value.name: shape for value, shape in zip(graph.inputs, shapes)}
        return self._load(self._source if key is None else graph, shapes=named)

    def _subgraph(self, index: int) -> Subgraph:
        if not 0 <= index < len(self._subgraphs):
            raise ValueError(f"Invalid subgraph index {index} exceeds max subgraph index {len(self._subgraphs)}")
        return self._subgraphs[index]

    def allocate_tensors(self) -> None:
        self._main.check_unlent()
        self._main.allocate()

    def resize_tensor_input(self, input_index: int, tensor_size: Any, strict: bool = False) -> None:
        shape = np.array(tensor_size, np.int32)
        if shape.ndim != 1:
            raise ValueError(f"Shape should be 1D instead of {shape.ndim}.")
        self._main.resize(input_index, tuple(shape.tolist()), strict)

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        """Copies `value`."""
        old = self._arrays.get(tensor_index)
        if (
            old is not None
            and not self._lent
            and type(value) is np.ndarray
            and value.dtype is old.dtype
            and value.shape == self._shapes.get(tensor_index)
        ):
            self._arrays[tensor_index] = value.copy()
        else:
            self._main.set(tensor_index, value)

    def invoke(self) -> None:
        self._main.invoke()

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> np.ndarray:
        """A copy of any tensor. An inner one is computed on request, from the last run's inputs."""
        array = None if subgraph_index else self._arrays.get(tensor_index)
        return (self._subgraph(subgraph_index).view(tensor_index) if array is None else array).copy()

    def tensor(self, tensor_index: int) -> Callable[[], np.ndarray]:
        """A function that gives the tensor without a copy. As in LiteRT, `invoke` fails while its result lives."""
        return lambda: self._main.lend(tensor_index)

    def reset_all_variables(self) -> None:
        """Reset the state of recurrent layers. As in LiteRT, a model with only resource variables keeps them."""
        for subgraph in self._subgraphs:
            if subgraph.model and self._memory.variable_tensors:
                subgraph.model.reset()

    @property
    def experimental_compress_quantization_zero_points(self) -> bool:
        return self._compress

    def num_subgraphs(self) -> int:
        return len(self._subgraphs)

    def get_input_details(self) -> list[dict[str, Any]]:
        return [self._main.details(i) for i in self._main.inputs]

    def get_output_details(self) -> list[dict[str, Any]]:
        return [self._main.details(i) for i in self._main.outputs]

    def get_tensor_details(self, subgraph_index: int = 0) -> list[dict[str, Any]]:
        subgraph = self._subgraph(subgraph_index)
        return [subgraph.details(i) for i in range(len(subgraph.tensors))]

    def _get_tensor_details(self, tensor_index: int, subgraph_index: int = 0) -> dict[str, Any]:
        subgraph = self._subgraph(subgraph_index)
        return subgraph.details(subgraph.checked(tensor_index))

    def _get_ops_details(self) -> list[dict[str, Any]]:
        return operator_details(self._main.declared)

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            key: {side: sorted(signature[side]) for side in ("inputs", "outputs")}
            for key, signature in self._signatures.items()
        }

    def _get_full_signature_list(self) -> dict[str, dict[str, dict[str, int]]]:
        return {
            key: {side: dict(each[side]) for side in ("inputs", "outputs")} for key, each in self._signatures.items()
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        if signature_key is None and len(self._signatures) == 1:
            (signature_key,) = self._signatures
        if signature_key not in self._signatures:
            raise ValueError(f"Invalid signature_key {signature_key!r}: the model has {list(self._signatures)}")
        signature = self._signatures[signature_key]
        return SignatureRunner(self._subgraphs[signature["subgraph"]], signature)


class SignatureRunner:
    """A signature as a function from inputs by name, of any size, to outputs by name."""

    def __init__(self, subgraph: Subgraph, signature: dict[str, Any]) -> None:
        self._subgraph = subgraph
        self._inputs, self._outputs = (dict(sorted(signature[side].items())) for side in ("inputs", "outputs"))

    def __call__(self, **inputs: Any) -> dict[str, np.ndarray]:
        subgraph = self._subgraph
        if inputs.keys() != self._inputs.keys():
            raise ValueError(f"Invalid inputs for the signature: expected {list(self._inputs)}, got {list(inputs)}")
        for name, value in inputs.items():
            subgraph.resize(self._inputs[name], tuple(value.shape), strict=False)
        subgraph.allocate()
        for name, value in inputs.items():
            subgraph.set(self._inputs[name], value)
        subgraph.invoke()
        return {name: subgraph.arrays[index].copy() for name, index in self._outputs.items()}

    def get_input_details(self) -> dict[str, dict[str, Any]]:
        return {name: self._subgraph.details(index) for name, index in self._inputs.items()}

    def get_output_details(self) -> dict[str, dict[str, Any]]:
        return {name: self._subgraph.details(index) for name, index in self._outputs.items()}


def _allows(spec: Any, shape: Sizes) -> bool:
    if not spec.ranked:
        return True
    return len(shape) == len(spec.shape) and all(
        dim == n or not isinstance(dim, int) for dim, n in zip(spec.shape, shape)
    )
