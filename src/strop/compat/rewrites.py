"""Changes to an ONNX graph that the drop-ins ask for, as rewrites of its `Source`."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.ir import Graph, TensorType, Value


@dataclass(frozen=True)
class Selected:
    """A rewrite that keeps only the outputs at these positions, and the nodes that they need."""

    positions: tuple[int, ...]

    def __call__(self, graph: Graph) -> Graph:
        from strop.operators.tape import live_nodes

        outputs = [graph.outputs[i] for i in self.positions]
        metadata = graph.metadata | {"outputs": [graph.metadata["outputs"][i] for i in self.positions]}
        return replace(graph, outputs=outputs, nodes=live_nodes(graph.nodes, outputs), metadata=metadata)


@dataclass(frozen=True)
class Overridden:
    """A rewrite that makes these initializers further inputs, each with its declared shape."""

    names: tuple[str, ...]

    def __call__(self, graph: Graph) -> Graph:
        from strop.formats.onnx.tensors import dtype_named

        stored, declared = _initializers(graph), {each["name"]: each for each in graph.metadata["overridable"]}
        for position, name in enumerate(self.names, len(graph.inputs)):
            shape = declared[name]["shape"]
            unread = Value(TensorType(dtype_named(declared[name]["type"]), ()), name)
            value = stored.get(name, unread)
            dims = [dim if isinstance(dim, int) else f"input{position}_{axis}" for axis, dim in enumerate(shape)]
            value.data, value.type = None, TensorType(value.dtype, dims or value.shape)
            graph.inputs.append(value)
        _capture(graph)
        return graph


@dataclass(eq=False, repr=False)
class Replaced:
    """The initializers with these names have other values. The cache knows the copies kept here by their contents."""

    arrays: Mapping[Any, np.ndarray]
    brings_weights = True

    def __post_init__(self) -> None:
        self.arrays = {name: np.array(array, order="C") for name, array in self.arrays.items()}
        self.key = [
            (name, array.dtype, array.shape, hashlib.sha256(array.reshape(-1).view(np.uint8).data).hexdigest())
            for name, array in self.arrays.items()
        ]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.key})"

    def __call__(self, graph: Graph) -> Graph:
        stored = _initializers(graph)
        for name in self.arrays.keys() & stored.keys():  # one set of options may serve several models
            value, array = stored[name], self.arrays[name]
            if (array.dtype, array.shape) != (value.dtype, value.shape):
                raise ModelError(f"initializer {name!r} is {value.type}, not {TensorType(array.dtype, array.shape)}")
            value.data = array
        return graph


def _initializers(graph: Graph) -> dict[str, Value]:
    inner = [value for node in graph.walk() for body in node.subgraphs for value in body.values()]
    return {value.name: value for value in [*inner, *graph.values()] if value.data is not None}


def _capture(graph: Graph) -> None:
    """Pass to subgraphs what they read as constants and no longer can."""
    from strop.operators.primitives.control import close

    for node in graph.nodes:
        if node.subgraphs:
            for body in node.subgraphs:
                _capture(body)
            captured = close(node.subgraphs)
            node.inputs += captured
            node.attrs["captured"] += len(captured)
