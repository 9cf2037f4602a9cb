"""The declared types of a model's inputs and outputs."""

from __future__ import annotations

import re
from typing import Any

from strop.errors import ModelError
from strop.formats.onnx.protobuf import Message
from strop.formats.onnx.tensors import STRING, TYPES, dtype_of
from strop.ir import UNKNOWN, Dim, TensorType, symbol

ANONYMOUS = ("", "?", "-1", "*", "None")


class Symbols:
    """Gives each varying dimension a plain identifier. Dimensions share one only if the file names them alike."""

    def __init__(self) -> None:
        self.names: dict[Any, str] = {}
        self.taken: set[str] = set()

    def type(self, info: Message) -> TensorType:
        """The type of a tensor; `UNKNOWN` for a sequence, an optional or an undeclared type."""
        tensor = info.type and info.type.tensor_type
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
        key, text = ((tensor, axis), f"{tensor}_{axis}") if spelled in (None, *ANONYMOUS) else (spelled, spelled)
        if key not in self.names:
            name = re.sub(r"^(?=\d)|\W", "_", str(text), flags=re.ASCII)
            while name in self.taken:
                name = f"{name}_{len(self.names)}"
            self.names[key] = name
            self.taken.add(name)
        return symbol(self.names[key])


def describe(info: Message) -> dict[str, Any]:
    """Name, type and shape as the file declares them, spelled as ONNX Runtime does."""
    tensor = info.type and info.type.tensor_type
    dims = tensor.shape.dim if tensor and tensor.shape else ()
    return {"name": info.name, "type": type_name(info.type), "shape": [_spelled(dim) for dim in dims]}


def type_name(type: Message | None) -> str:
    if type and type.tensor_type:
        number = type.tensor_type.elem_type
        return f"tensor({'string' if number == STRING else TYPES.get(number, ['undefined'])[0]})"
    if type and (container := type.sequence_type or type.optional_type):
        return f"{'seq' if type.sequence_type else 'optional'}({type_name(container.elem_type)})"
    return "unknown"


def _spelled(dim: Message) -> int | str | None:
    return dim.dim_value if dim.dim_value is not None and dim.dim_value >= 0 else dim.dim_param or None
