"""The declared types of a model's inputs and outputs."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.onnx.protobuf import Message
from strop.formats.onnx.tensors import TYPES, dtype_of
from strop.ir import UNKNOWN, Dim, Graph, Node, TensorType, symbol

ANONYMOUS = ("", "?", "-1", "*", "None")


class Symbols:
    """Gives each varying dimension a plain identifier. Dimensions share one only if the file names them alike."""

    def __init__(self, emptiable: Collection[Any] = ()) -> None:
        self.emptiable = emptiable
        self.names: dict[Any, str] = {}
        self.taken: set[str] = set()

    def type(self, info: Message) -> TensorType:
        """The type of a tensor or a map; `UNKNOWN` for a sequence, an optional or an undeclared type."""
        tensor = info.type and info.type.tensor_type
        if info.type and info.type.map_type:
            return _map_type(info.type.map_type.value_type)
        if not tensor or not tensor.elem_type:
            return UNKNOWN
        try:
            dtype = dtype_of(tensor.elem_type)
        except ModelError as error:
            raise ModelError(f"tensor {info.name!r}: {error}") from error
        if tensor.shape is None:
            return TensorType(dtype, (), ranked=False)
        return TensorType(dtype, [self._dim(_spelled(dim), info.name, i) for i, dim in enumerate(tensor.shape.dim)])

    def _dim(self, spelled: int | str | None, tensor: str, axis: int) -> Dim:
        if isinstance(spelled, int):
            return spelled
        if (key := _key(spelled, tensor, axis)) not in self.names:
            text = key if isinstance(key, str) else f"{tensor}_{axis}"
            name = re.sub(r"^(?=\d)|\W", "_", str(text), flags=re.ASCII)
            while name in self.taken:
                name = f"{name}_{len(self.names)}"
            self.names[key] = name
            self.taken.add(name)
        return symbol(self.names[key], least=int(key not in self.emptiable))


def cache_lengths(graph: Graph, inputs: Sequence[Message]) -> set[Any]:
    """The open sizes along which the model only extends its inputs. A cache starts empty, so the code must allow 0."""
    users = graph.users()
    extended: dict[Any, bool] = {}
    for value, info in zip(graph.inputs, inputs):
        shape = describe(info)["shape"]
        axes = {_extended_axis(node, len(shape)) for node in users.get(value, ()) if node.op != "onnx.Shape"}
        for axis, spelled in enumerate(shape):
            key = _key(spelled, info.name, axis)
            extended[key] = extended.get(key, True) and axes in ({axis}, {axis - len(shape)})
    return {key for key, only in extended.items() if only}


def _extended_axis(node: Node, rank: int) -> Any:
    if node.op == "onnx.Concat":
        return axis if isinstance(axis := node.attrs.get("axis"), int) else None
    return -2 if node.op.endswith("Attention") and rank > 3 and len(node.outputs) > 1 else None


def _key(spelled: int | str | None, tensor: str, axis: int) -> Any:
    return (tensor, axis) if spelled in (None, *ANONYMOUS) else spelled


def describe(info: Message) -> dict[str, Any]:
    """Name, type and shape as the file declares them, spelled as ONNX Runtime does."""
    tensor = info.type and info.type.tensor_type
    dims = tensor.shape.dim if tensor and tensor.shape else ()
    return {"name": info.name, "type": type_name(info.type), "shape": [_spelled(dim) for dim in dims]}


def type_name(type: Message | None) -> str:
    if type and type.tensor_type:
        return f"tensor({_element_name(type.tensor_type.elem_type)})"
    if type and type.map_type:
        return f"map({_element_name(type.map_type.key_type)},{type_name(type.map_type.value_type)})"
    if type and type.opaque_type:
        return "opaque"
    if type and type.sparse_tensor_type:
        return f"sparse_tensor({_element_name(type.sparse_tensor_type.elem_type)})"
    if type and (container := type.sequence_type or type.optional_type):
        return f"{'seq' if type.sequence_type else 'optional'}({type_name(container.elem_type)})"
    return "unknown"


def _element_name(number: int) -> str:
    return TYPES.get(number, ["undefined"])[0]


def _map_type(values: Message | None) -> TensorType:
    """The type of a map: one object, whose dtype notes that of the map's values."""
    if not values or not values.tensor_type:
        raise ModelError(f"a map of {type_name(values)} is not supported")
    return TensorType(np.dtype(object, metadata={"values": dtype_of(values.tensor_type.elem_type)}), ())


def _spelled(dim: Message) -> int | str | None:
    return dim.dim_value if dim.dim_value is not None and dim.dim_value >= 0 else dim.dim_param or None
