"""Values, nodes and graphs that remember what the file said beyond their meaning, so that it can be written back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from strop.errors import ModelError
from strop.formats.flatbuffer import Table
from strop.ir import Graph, Node, TensorType, Value

T = TypeVar("T")
CUSTOM = "tflite.custom."
# Not an operator of the file: it reads a variable tensor for an operator that does not own it.
VARIABLE = "tflite.VARIABLE"


class FileTensor(Value):
    """A tensor that was read from a file.

    `table` is the file's own record of the tensor. `stored` are the bytes that `original` was decoded from.
    """

    __slots__ = ("original", "stored", "table")

    def __init__(
        self, type: TensorType, index: int | None, table: Table, data: np.ndarray | None = None, stored: Any = b""
    ) -> None:
        super().__init__(type, table["name"] or "", data, index)
        self.table, self.original, self.stored = table, data, stored


@dataclass(eq=False, repr=False)
class FileNode(Node):
    version: int = 1
    intermediates: tuple[int, ...] = ()


@dataclass(eq=False)
class FileGraph(Graph):
    """A graph that was read from a file.

    `tensors` are in the file's order. `attachments` are its named metadata, and `archive` the zip that ends it.
    """

    tensors: list[FileTensor] = field(default_factory=list)
    attachments: dict[str, Any] = field(default_factory=dict)
    archive: Any = b""


def variable_name(subgraph: int, tensor: int) -> str:
    return f"tensor {tensor} of subgraph {subgraph}"


def new_handle() -> Value:
    """A tensor that stands for a resource variable."""
    return FileTensor(TensorType(np.int32, ()), None, {"name": "", "type": "RESOURCE"})


def stored_type(value: Value) -> str:
    """The file's name for the type of one of a node's own tensors: "INT4" where the value holds int8, say."""
    return value.table["type"] if isinstance(value, FileTensor) else value.dtype.name.upper()


def pick(items: Sequence[T] | None, index: int, what: str) -> T:
    if items is None or not 0 <= index < len(items):
        raise ModelError(f"the file refers to {what} {index}, but has {len(items or ())}")
    return items[index]
