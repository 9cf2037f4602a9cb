"""What strop cannot run, on the installed LiteRT."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from strop.compat.standin import StandIn, warn_of_fallback
from strop.runtime.source import Source

LITERT, TFLITE_RUNTIME = StandIn("ai_edge_litert", "2.4.1"), StandIn("tflite_runtime", "2.14.0")


def is_allowed() -> bool:
    return LITERT.fallback or TFLITE_RUNTIME.fallback


def original(module: str) -> Any:
    """A module of the installed runtime, or `None` unless `install` allows falling back on one."""
    if LITERT.fallback:
        return LITERT.original(module)
    if TFLITE_RUNTIME.fallback and module == "interpreter":
        return TFLITE_RUNTIME.original(module)
    return None


def original_interpreter(source: Source, resolver: str, **options: Any) -> Any:
    """LiteRT's interpreter for a model. Options that are off are left out, since older releases lack some."""
    module = original("interpreter")
    given = {name: option for name, option in options.items() if option}
    return module.Interpreter(
        model_content=source.file_bytes(), experimental_op_resolver_type=module.OpResolverType[resolver], **given
    )


def hand_over(ours: object, cause: Exception, make_theirs: Callable[[], Any]) -> Any:
    """Give `ours`, which failed to load, the methods of LiteRT's object. Raises `cause` if LiteRT refuses too."""
    try:
        theirs = make_theirs()
    except Exception as refusal:
        cause.add_note(f"LiteRT cannot load it either: {refusal}")
        raise cause from cause.__cause__
    warn_of_fallback("LiteRT", cause)
    for name in dir(type(theirs)):
        if not name.startswith("__") and callable(method := getattr(theirs, name)):
            setattr(ours, name, method)
    return theirs


class Spare:
    """LiteRT's interpreter for a model that strop has loaded, made only when a resize or a run fails."""

    def __init__(self, make: Callable[[], Any], signatures: Mapping[str, Any]) -> None:
        self._make, self._signatures = make, signatures
        self._interpreter: Any = None
        self.in_use = False  # once it is, it runs every subgraph that is allocated later or has state

    def model(self, subgraph: int, declared: Mapping[str, Any], shapes: Mapping[int, Any]) -> OriginalModel:
        """One subgraph, allocated for these shapes of its inputs."""
        self._interpreter = self._interpreter or self._make()
        return OriginalModel(self._interpreter, subgraph, declared, shapes, self._signatures)

    def take_over(self, cause: Exception) -> None:
        if not self.in_use:
            self.in_use = True
            warn_of_fallback("LiteRT", cause)


class OriginalModel:
    """A subgraph of LiteRT's interpreter, with as much of the interface of a `Model` as a `Subgraph` needs."""

    native = False

    def __init__(
        self,
        interpreter: Any,
        subgraph: int,
        declared: Mapping[str, Any],
        shapes: Mapping[int, Any],
        signatures: Mapping[str, Any],
    ) -> None:
        self._interpreter, self._subgraph, self._signatures = interpreter, subgraph, signatures
        self._inputs, self._outputs = declared["inputs"], declared["outputs"]
        if not subgraph:  # the others are allocated by their signatures' runners
            for index, shape in shapes.items():
                interpreter.resize_tensor_input(index, list(shape))
            interpreter.allocate_tensors()

    def run(self, *inputs: np.ndarray, out: Sequence[np.ndarray | None] | None = None) -> list[np.ndarray]:
        given = dict(zip(self._inputs, inputs))
        if self._subgraph:
            key = next(key for key, each in self._signatures.items() if each["subgraph"] == self._subgraph)
            named = {name: given[index] for name, index in self._signatures[key]["inputs"].items()}
            self._interpreter.get_signature_runner(key)(**named)  # not kept: LiteRT cannot allocate while one lives
        else:
            for index, array in given.items():
                self._interpreter.set_tensor(index, array)
            self._interpreter.invoke()
        results = [self.tensor(index) for index in self._outputs]
        for result, buffer in zip(results, out or ()):
            if buffer is not None:
                buffer[...] = result
        return results

    def reset(self) -> None:
        self._interpreter.reset_all_variables()

    def tensor(self, index: int) -> np.ndarray:
        return self._interpreter.get_tensor(index, self._subgraph)

    def shape(self, index: int) -> tuple[int, ...]:
        return tuple(self._interpreter._get_tensor_details(index, self._subgraph)["shape"].tolist())
