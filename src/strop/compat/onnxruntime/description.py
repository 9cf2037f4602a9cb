"""What a session tells about its model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from strop.compat.onnxruntime.values import type_name
from strop.runtime.binding import Spec
from strop.runtime.model import Model

BOXED = ("seq", "optional")  # a model gives outputs of these types as arrays of objects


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


@dataclass(frozen=True)
class Description:
    inputs: list[NodeArg]
    outputs: list[NodeArg]
    overridable: list[NodeArg]
    metadata: ModelMetadata


def describe(model: Model, overrides: Mapping[str, int]) -> Description:
    """A model as a session describes it. `overrides` gives sizes for some named dimensions."""

    def arguments(side: str, specs: Sequence[Spec]) -> list[NodeArg]:
        return [_argument(declared, spec, overrides) for declared, spec in zip(model.metadata[side], specs)]

    return Description(
        arguments("inputs", model.inputs),
        arguments("outputs", model.outputs),
        [NodeArg(**declared) for declared in model.metadata["overridable"]],
        ModelMetadata(*[model.metadata[field.name] for field in fields(ModelMetadata)]),
    )


def _argument(declared: Mapping[str, Any], spec: Spec, overrides: Mapping[str, int]) -> NodeArg:
    """What the file declares, with the sizes that the graph or the options fix."""
    shape = declared["shape"] or [None] * len(spec.shape)
    if declared["type"].startswith(("map", *BOXED)):
        shape = declared["shape"]
    elif len(shape) == len(spec.shape):
        shape = [found if isinstance(found, int) else dim for dim, found in zip(shape, spec.shape)]
    type = type_name(spec.dtype) if declared["type"] == "unknown" else declared["type"]
    return NodeArg(spec.name, type, [overrides.get(dim, dim) for dim in shape])
